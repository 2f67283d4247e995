"""Distances between two sets of images."""

import numpy as np
from scipy.spatial.distance import jensenshannon

from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.scores import ranking_scores

LEVELS = 8
_FOLDS = 5


def colour_histogram(picture: Integers) -> Floats:
    """The fraction of a `uint8` picture's pixels in each cell of an 8 x 8 x 8 grid over RGB."""
    cells = (picture.reshape(-1, 3) // (256 // LEVELS)) @ np.array([LEVELS**2, LEVELS, 1])
    return np.bincount(cells, minlength=LEVELS**3) / len(cells)


def colour_divergence(first: Floats, second: Floats) -> float:
    """The Jensen-Shannon divergence, in bits, between two sets' mean colour histograms."""
    return float(np.nan_to_num(jensenshannon(first.mean(0), second.mean(0), base=2)) ** 2)


def cosine_similarity(first: Floats, second: Floats) -> float:
    """The mean cosine over all pairs of one unit-length feature vector from each set."""
    return float(first.mean(0) @ second.mean(0))


def domain_scores(
    first: Floats, second: Floats, first_groups: Integers, second_groups: Integers
) -> tuple[Floats, Floats]:
    """Each set's scores from a linear domain classifier that never saw the image's group.

    The classifier is a ridge regression on standardised features, with both sets weighted alike.
    """
    features = np.concatenate([first, second])
    is_second = np.repeat([0, 1], [len(first), len(second)])
    groups = 2 * np.concatenate([first_groups, second_groups]) + is_second
    standard = (features - features.mean(0)) / (features.std(0) + 1e-6)
    kernel = (standard @ standard.T / standard.shape[1] + 1).astype(np.float64)
    # Folds take each set's groups in turn, so that every fold has the same balance.
    _, first_rows, numbers = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(len(first_rows))
    order = shuffled[np.argsort(is_second[first_rows][shuffled], kind="stable")]
    fold = np.argsort(order)[numbers] % _FOLDS
    scores = np.zeros(len(features))
    for held in (fold == number for number in range(_FOLDS)):
        known = is_second[~held]
        ridge = np.diag(2 * np.bincount(known, minlength=2)[known] / len(known))
        weights = np.linalg.solve(kernel[~held][:, ~held] + ridge, 2.0 * known - 1)
        scores[held] = kernel[held][:, ~held] @ weights
    return scores[: len(first)], scores[len(first) :]


def domain_auroc(first: Floats, second: Floats) -> float:
    """How well two sets' `domain_scores` tell them apart."""
    is_second = np.repeat([False, True], [len(first), len(second)])
    return ranking_scores(is_second, np.concatenate([first, second]))[0]
