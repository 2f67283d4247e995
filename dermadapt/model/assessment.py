"""Scores a finished model at its own threshold, and says how certain the scores are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dermadapt.data.splits import ImageSet
from dermadapt.evaluation import Integers
from dermadapt.evaluation.intervals import bootstrap, exact_interval
from dermadapt.evaluation.scores import flagging_groups
from dermadapt.model.metrics import labelled_scores
from dermadapt.model.predictor import Predictor

_DRAWS, _FEWEST_DRAWS, _BUDGET = 1000, 200, 2_000_000


def assess(
    predictor: Predictor, logits: Tensor, warning: Tensor, images: ImageSet
) -> dict[str, Any] | None:
    """Scores of the labelled images with their 95% `intervals`, or `None` if there are none.

    Sensitivity and specificity have exact intervals over lesions. The others resample patients,
    or lesions where no patient is known.
    """
    assert images.labels is not None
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
    images: ImageSet,
) -> dict[str, tuple[float, float]]:
    labels, classes = images.labels, predictor.classes
    assert labels is not None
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
