"""A model's scores at its own threshold, and how certain they are."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dermadapt.data.splits import LabelledImageSet
from dermadapt.evaluation import Integers, criteria
from dermadapt.evaluation.intervals import bootstrap, exact_interval
from dermadapt.evaluation.scores import flagging_groups, score
from dermadapt.model.predictor import Predictor
from dermadapt.strategies import Outputs

_DRAWS, _FEWEST_DRAWS, _BUDGET = 1000, 200, 2_000_000


def labelled_scores(
    predictor: Predictor, logits: Tensor, labels: Tensor | None, warning: Tensor | None = None
) -> dict[str, float]:
    """Scores at the predictor's own threshold. Empty if no image has a label.

    An image counts as flagged if any detected class is called, or if it has a `warning`.
    """
    if labels is None or not (labels >= 0).any():
        return {}
    logits, truth = logits.float().cpu(), labels.cpu().numpy()
    found = predictor.decide(logits, warning)
    called, detected = found.prediction.numpy(), predictor.detected_columns
    names, positive = predictor.classes.names, predictor.classes.positive_index
    scores = score(logits.numpy(), truth, names, positive, called)
    if detected:
        flagged = np.isin(called, detected) | (found.warning > 0).numpy()
        is_right = flagged == np.isin(truth, detected)
        for name, rows in flagging_groups(truth, names, positive, detected).items():
            scores[name] = float(is_right[rows].mean()) if rows.any() else math.nan
    return scores


def validation_scores(
    predictor: Predictor, source: Outputs | None, target: Outputs | None
) -> dict[str, float]:
    """Scores on the held-out source, and criteria on the target that need none of its labels."""
    values = {}
    if source is not None and source.labels is not None:
        logits, labels = source.logits.float().cpu().numpy(), source.labels.cpu().numpy()
        values = labelled_scores(predictor, source.logits, source.labels)
        values["likelihood"] = criteria.balanced_likelihood(logits, labels)
    if target is not None:
        target_logits = target.logits.float().cpu().numpy()
        values["information"] = criteria.information(target_logits)
    return values


def assess(
    predictor: Predictor, logits: Tensor, warning: Tensor, images: LabelledImageSet
) -> dict[str, Any] | None:
    """Scores of the labelled images with their 95% `intervals`, or `None` if there are none.

    Sensitivity and specificity have exact intervals over lesions. The others resample patients,
    or lesions where no patient is known.
    """
    known = np.flatnonzero(images.labels >= 0)
    if not len(known):
        return None
    labels = torch.tensor(images.labels)

    def scores_of(places: Integers) -> dict[str, float]:
        rows = torch.from_numpy(known[places])
        return labelled_scores(predictor, logits[rows], labels[rows], warning[rows])

    scores = scores_of(np.arange(len(known)))
    draws = int(np.clip(_BUDGET // (len(known) * logits.shape[1]), _FEWEST_DRAWS, _DRAWS))
    intervals = bootstrap(scores_of, images.groups[known], draws)
    intervals |= _exact_intervals(predictor, scores, intervals, images.take(known))
    return {"images": len(known), **scores, "intervals": intervals}


def _exact_intervals(
    predictor: Predictor,
    scores: dict[str, float],
    resampled: dict[str, tuple[float, float]],
    images: LabelledImageSet,
) -> dict[str, tuple[float, float]]:
    labels, classes = images.labels, predictor.classes
    # Resampling cannot show an error that never happened. So an interval that reaches 0 or 1 is
    # made as wide as that of a fraction of the rarest class's lesions.
    fewest = min(len(set(images.lesions[labels == label])) for label in set(labels))
    exact = {}
    for name, (low, high) in resampled.items():
        if name != "brier" and (low <= 0 or high >= 1):
            bounds = exact_interval(scores[name], fewest)
            exact[name] = min(low, bounds[0]), max(high, bounds[1])
    if detected := predictor.detected_columns:
        groups = flagging_groups(labels, classes.names, classes.positive_index, detected)
        for name, rows in groups.items():
            exact[name] = exact_interval(scores[name], len(set(images.lesions[rows])))
    return exact
