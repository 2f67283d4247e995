"""The report of `adapt`, for a reader who is no engineer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit, logit, softmax
from sklearn.metrics import precision_recall_curve, roc_curve
from sklearn.utils.extmath import randomized_svd

from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.scores import log_odds
from dermadapt.reports.pages import BLUE, GREY, ORANGE, render, styled

_THUMBNAILS = 12


@dataclass(frozen=True)
class Evidence:
    """All that the report shows.

    Attributes:
        metrics: The contents of `metrics.json`.
        images: The target's names.
        labels: Their class numbers, negative where there is none to score.
        logits: Each candidate's calibrated logits for them.
        features: Features of some source images, and of some target images.
        source_labels: The class numbers of those source images.
        picture: Gives the pixels of a target row.
    """

    metrics: dict[str, Any]
    images: list[str]
    labels: Integers
    logits: dict[str, Floats]
    features: list[Floats]
    source_labels: Integers | None
    picture: Callable[[int], Any]

    @property
    def chosen_logits(self) -> Floats:
        """The logits of the model that was kept."""
        return self.logits[self.metrics["chosen"]]

    @property
    def positive(self) -> int | None:
        """The positive class's column."""
        name = self.metrics["positive"]
        return None if name is None else int(self.metrics["classes"].index(name))


def adaptation_page(evidence: Evidence) -> str:
    """The whole page."""
    with styled():
        return render(
            "adaptation.html",
            **{key: value for key, value in evidence.metrics.items() if key != "version"},
            curves=_curves(evidence),
            spread=_spread(evidence),
            embedding=_embedding(evidence),
            galleries=_galleries(evidence),
        )


def _curves(evidence: Evidence) -> Figure | None:
    known, positive = evidence.labels >= 0, evidence.positive
    truth = evidence.labels[known] == positive
    if positive is None or truth.all() or not truth.any():
        return None
    figure = Figure((9.6, 3.2))
    roc, precision, calibration = figure.subplots(1, 3)
    for name, logits in evidence.logits.items():
        style = {"label": name, "color": BLUE if name == evidence.metrics["chosen"] else GREY}
        odds = log_odds(logits[known], positive)
        roc.plot(*roc_curve(truth, odds)[:2], **style)
        precision.step(*precision_recall_curve(truth, odds)[1::-1], where="post", **style)
        bins = np.array_split(odds.argsort(), np.clip(len(odds) // 30, 2, 8))
        stated, seen = [expit(odds[b]).mean() for b in bins], [truth[b].mean() for b in bins]
        calibration.plot(stated, seen, "o-", markersize=4, **style)
    scores = evidence.metrics["target"]
    roc.plot(1 - scores["specificity"], scores["sensitivity"], "o", color=ORANGE, label="threshold")
    roc.set(title="ROC", xlabel="false alarms (1 − specificity)", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="sensitivity", ylabel="precision")
    calibration.set(title="Calibration", xlabel="stated probability", ylabel="share observed")
    precision.axhline(truth.mean(), color=GREY, linestyle=":")
    for axes in (roc, calibration):
        axes.axline((0, 0), slope=1, color=GREY, linestyle=":")
    for axes in (roc, precision, calibration):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    roc.legend(loc="lower right")
    return figure


def _spread(evidence: Evidence) -> Figure | None:
    if evidence.positive is None:
        return None
    figure = Figure((4.8, 3.4))
    axes = figure.subplots()
    probabilities = softmax(evidence.chosen_logits, axis=1)[:, evidence.positive]
    axes.hist(probabilities, np.linspace(0, 1, 41).tolist(), color=BLUE)
    axes.axvline(evidence.metrics["threshold"], color=ORANGE, label="flagged from here up")
    axes.set(xlabel=f"probability of {evidence.metrics['positive']}", ylabel="images")
    axes.legend()
    return figure


def _embedding(evidence: Evidence) -> Figure:
    joined = np.concatenate(evidence.features)
    left, sizes, _ = randomized_svd(joined - joined.mean(0), 2, random_state=0)
    source, target = np.split(left * sizes, [len(evidence.features[0])])
    is_positive = np.asarray(evidence.source_labels) == evidence.positive
    figure = Figure((4.8, 3.4))
    axes = figure.subplots()
    for label, points, colour in [
        ("source", source[~is_positive], GREY),
        (f"source: {evidence.metrics['positive']}", source[is_positive], ORANGE),
        ("this clinic", target, BLUE),
    ]:
        if len(points):
            axes.scatter(points[:, 0], points[:, -1], 9, colour, alpha=0.55, lw=0, label=label)
    axes.set(xticks=[], yticks=[])
    axes.legend(markerscale=2)
    return figure


def _galleries(evidence: Evidence) -> dict[str, list[dict[str, Any]]]:
    logits, positive, classes = (
        evidence.chosen_logits,
        evidence.positive,
        evidence.metrics["classes"],
    )
    probabilities = softmax(logits, axis=1)
    if positive is None:
        orders = {"least certain": probabilities.max(1).argsort()}
    else:
        odds = log_odds(logits, positive)
        nearness = np.abs(odds - logit(evidence.metrics["threshold"]))
        orders = {"most suspicious": (-odds).argsort(), "least certain": nearness.argsort()}

    def card(row: int) -> dict[str, Any]:
        shown = int(probabilities[row].argmax()) if positive is None else positive
        return {
            "name": evidence.images[row],
            "pixels": evidence.picture(row),
            "about": classes[shown],
            "probability": float(probabilities[row, shown]),
            "label": classes[evidence.labels[row]] if evidence.labels[row] >= 0 else None,
        }

    return {title: [card(row) for row in order[:_THUMBNAILS]] for title, order in orders.items()}
