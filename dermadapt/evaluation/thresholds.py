"""Cuts on log-odds that keep a sensitivity: on labelled images, and on unlabelled ones."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from dermadapt.evaluation import Floats

# What is assumed of a clinic without labels. Both are on the cautious side: the more cases, and
# the weaker the scores, the more cases lie among the lowest scores.
_PREVALENCE = 0.3
_STRENGTH = 0.8
# A hair lower, so that rounding cannot drop the image that set the cut.
_HAIR = 1e-4


def threshold_for(positives: Floats, sensitivity: float) -> float:
    """A cut on log-odds that at least `sensitivity` of new positives are expected to reach.

    A new positive is equally likely to fall into any of the n + 1 gaps between the n known ones.
    With too few to promise that much, the cut is the lowest of them.

    >>> round(threshold_for(np.arange(1.0, 100.0), 0.95), 2)
    5.0
    """
    missed = math.floor((1 - sensitivity) * (len(positives) + 1) + 1e-9)
    return float(np.sort(positives)[min(max(missed, 1), len(positives)) - 1]) - _HAIR


def cautious_probabilities(odds: Floats) -> Floats:
    """Each image's chance of being a case, from how its log-odds stand among its clinic's.

    Another camera moves all of a clinic's scores alike, so their common level is not used.
    """
    weakened = _STRENGTH * (odds - odds.mean()).astype(np.float64)
    reach = np.abs(weakened).max() + 10
    level = brentq(lambda shift: expit(weakened + shift).mean() - _PREVALENCE, -reach, reach)
    probabilities: Floats = expit(weakened + level)
    return probabilities


def unlabelled_threshold(odds: Floats, kinds: Floats, sensitivity: float) -> float:
    """The highest cut that keeps `sensitivity` of the expected cases of every kind.

    Args:
        odds: The log-odds that each of a clinic's images is a case, shape (n,).
        kinds: The probability of each kind of case, given that it is one, shape (n, kinds).
        sensitivity: The fraction of each kind to keep.
    """
    order = odds.argsort()
    missed = (cautious_probabilities(odds)[:, None] * kinds)[order].cumsum(0)
    too_many = (missed >= (1 - sensitivity) * missed[-1]).any(1)
    return float(odds[order][too_many.argmax()]) - _HAIR
