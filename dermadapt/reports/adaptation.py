"""The report of `adapt`, for a reader who is no engineer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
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
        predictions: The table in `predictions.csv`.
        risk: What the threshold is compared with, for each of its rows.
        labels: Their class numbers, negative where there is none to score.
        logits: Each candidate's calibrated logits for them.
        features: Features of some source images, and of some target images.
        source_labels: The class numbers of those source images.
        picture: Gives the pixels of a target row.
    """

    metrics: dict[str, Any]
    predictions: pd.DataFrame
    risk: Floats
    labels: Integers
    logits: dict[str, Floats]
    features: list[Floats]
    source_labels: Integers
    picture: Callable[[int], Any]

    @property
    def chosen_logits(self) -> Floats:
        """The logits of the model that was kept."""
        return self.logits[self.metrics["chosen"]]

    @property
    def detected(self) -> list[int]:
        """The columns of the classes that the threshold is about."""
        return [self.metrics["classes"].index(name) for name in self.metrics["detected"]]

    @property
    def subject(self) -> str:
        """What the threshold is about, in a word."""
        return " or ".join(self.metrics["detected"])


def adaptation_page(evidence: Evidence) -> str:
    """The whole page."""
    with styled():
        return render(
            "adaptation.html",
            **{key: value for key, value in evidence.metrics.items() if key != "version"},
            subject=evidence.subject,
            curves=_curves(evidence),
            spread=_spread(evidence),
            embedding=_embedding(evidence),
            galleries=_galleries(evidence),
        )


def _curves(evidence: Evidence) -> Figure | None:
    known = evidence.labels >= 0
    truth = np.isin(evidence.labels[known], evidence.detected)
    if truth.all() or not truth.any():
        return None
    figure = Figure((9.6, 3.2))
    roc, precision, calibration = figure.subplots(1, 3)
    for name, logits in evidence.logits.items():
        style = {"label": name, "color": BLUE if name == evidence.metrics["chosen"] else GREY}
        odds = log_odds(logits[known], evidence.detected)
        roc.plot(*roc_curve(truth, odds)[:2], **style)
        precision.step(*precision_recall_curve(truth, odds)[1::-1], where="post", **style)
        bins = np.array_split(odds.argsort(), np.clip(len(odds) // 30, 2, 8))
        stated, seen = [expit(odds[b]).mean() for b in bins], [truth[b].mean() for b in bins]
        calibration.plot(stated, seen, "o-", markersize=4, **style)
    flagged = evidence.predictions["flagged"].to_numpy()[known]
    roc.plot(flagged[~truth].mean(), flagged[truth].mean(), "o", color=ORANGE, label="threshold")
    roc.set(title="ROC", xlabel="false alarms (1 − specificity)", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="sensitivity", ylabel="precision")
    calibration.set(title="Calibration", xlabel="stated probability", ylabel="fraction observed")
    precision.axhline(truth.mean(), color=GREY, linestyle=":")
    for axes in (roc, calibration):
        axes.axline((0, 0), slope=1, color=GREY, linestyle=":")
    for axes in (roc, precision, calibration):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    roc.legend(loc="lower right")
    return figure


def _spread(evidence: Evidence) -> Figure | None:
    if not evidence.detected:
        return None
    figure = Figure((4.8, 3.4))
    axes = figure.subplots()
    axes.hist(evidence.risk, np.linspace(0, 1, 41).tolist(), color=BLUE)
    axes.axvline(evidence.metrics["threshold"], color=ORANGE, label="flagged from here up")
    axes.set(xlabel=f"probability of {evidence.subject}", ylabel="images")
    axes.legend()
    return figure


def _embedding(evidence: Evidence) -> Figure:
    joined = np.concatenate(evidence.features)
    left, sizes, _ = randomized_svd(joined - joined.mean(0), 2, random_state=0)
    source, target = np.split(left * sizes, [len(evidence.features[0])])
    is_positive = np.isin(evidence.source_labels, evidence.detected)
    figure = Figure((4.8, 3.4))
    axes = figure.subplots()
    for label, points, colour in [
        ("source", source[~is_positive], GREY),
        (f"source: {evidence.subject}", source[is_positive], ORANGE),
        ("this clinic", target, BLUE),
    ]:
        if len(points):
            axes.scatter(points[:, 0], points[:, -1], 9, colour, alpha=0.55, lw=0, label=label)
    axes.set(xticks=[], yticks=[])
    axes.legend(markerscale=2)
    return figure


def _galleries(evidence: Evidence) -> dict[str, list[dict[str, Any]]]:
    logits, classes, table = (
        evidence.chosen_logits,
        evidence.metrics["classes"],
        evidence.predictions,
    )
    probabilities, is_warned = softmax(logits, axis=1), (table["warning"] != "").to_numpy()
    if evidence.detected:
        odds = logit(evidence.risk)
        nearness = np.abs(odds - logit(evidence.metrics["threshold"]))
        orders = {"most suspicious": (-odds).argsort(), "least certain": nearness.argsort()}
    else:
        orders = {"least certain": probabilities.max(1).argsort()}
    shown = {title: order[~is_warned[order]] for title, order in orders.items()}

    def card(row: int) -> dict[str, Any]:
        column = max(evidence.detected or range(len(classes)), key=lambda c: probabilities[row, c])
        return {
            "name": table["image"].iloc[row],
            "pixels": evidence.picture(row),
            "about": classes[column],
            "probability": float(probabilities[row, column]),
            "warning": table["warning"].iloc[row],
            "label": classes[evidence.labels[row]] if evidence.labels[row] >= 0 else None,
        }

    galleries = {"warned": np.flatnonzero(is_warned), **shown}
    return {
        t: [card(row) for row in rows[:_THUMBNAILS]] for t, rows in galleries.items() if len(rows)
    }
