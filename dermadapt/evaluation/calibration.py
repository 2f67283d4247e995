"""Turns logits into probabilities that mean something."""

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
