"""Turns logits into probabilities that mean something, and chooses a threshold."""

import math

import numpy as np
from sklearn.linear_model import LogisticRegression

from dermadapt.evaluation import Floats, Integers


def fit_calibration(logits: Floats, labels: Integers) -> tuple[Floats, Floats]:
    """A `scale` and `offset` that calibrate `logits @ scale + offset` for equally common classes.

    Adding the log of a class mix to the offset then calibrates for that mix.
    """
    classes = logits.shape[1]
    # Only differences between logits carry meaning.
    centring = np.eye(classes) - 1 / classes
    centred = logits @ centring
    mean, spread = centred.mean(0), centred.std(0) + 1e-12
    fitted = LogisticRegression(class_weight="balanced", max_iter=1000)
    fitted.fit((centred - mean) / spread, labels)
    weights, bias = fitted.coef_.T / spread[:, None], fitted.intercept_
    if classes == 2:
        weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
    return centring @ weights, bias - mean @ weights


def threshold_for(positives: Floats, sensitivity: float) -> float:
    """A cut on log-odds that at least `sensitivity` of new positives are expected to reach.

    A new positive is equally likely to fall into any of the n + 1 gaps between the n known ones.
    With too few to promise that much, the cut is the lowest of them.

    >>> round(threshold_for(np.arange(1.0, 100.0), 0.95), 2)
    5.0
    """
    missed = math.floor((1 - sensitivity) * (len(positives) + 1) + 1e-9)
    lowest_kept = float(np.sort(positives)[min(max(missed, 1), len(positives)) - 1])
    # A hair lower, so that rounding cannot drop the image that set the cut.
    return lowest_kept - 1e-4
