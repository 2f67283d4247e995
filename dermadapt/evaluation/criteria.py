"""Criteria that judge a model on a target without its labels. For each, higher is better."""

import numpy as np
from scipy.special import entr, log_softmax, softmax
from scipy.stats import rankdata

from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.distances import domain_scores
from dermadapt.evaluation.scores import log_odds


def information(logits: Floats) -> float:
    """The mutual information of image and prediction: each sure, all varied (Shi and Sha, 2012)."""
    probabilities = softmax(logits, axis=1)
    return float(entr(probabilities.mean(0)).sum() - entr(probabilities).sum(1).mean())


def neighbourhood_density(logits: Floats, temperature: float = 0.05) -> float:
    """The mean entropy of each prediction's similarities to the others (Saito et al., 2021)."""
    probabilities = softmax(logits, axis=1)
    unit = probabilities / np.linalg.norm(probabilities, axis=1, keepdims=True)
    similarity = unit @ unit.T / temperature
    np.fill_diagonal(similarity, -1e4)
    return float(entr(softmax(similarity, axis=1)).sum(1).mean())


def balanced_likelihood(logits: Floats, labels: Integers, weights: Floats | None = None) -> float:
    """The log-likelihood of held-out source labels, with every class counting the same."""
    likelihood = log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    weights = np.ones(len(labels)) if weights is None else weights
    return float(np.average(likelihood, weights=weights / np.bincount(labels, weights)[labels]))


def expected_auroc(ranking: Floats, probabilities: Floats) -> float:
    """The AUROC of a ranking, if each image is positive with the given probability."""
    level = np.unique(ranking, return_inverse=True)[1]
    positive, negative = np.bincount(level, probabilities), np.bincount(level, 1 - probabilities)
    return float(positive @ (negative.cumsum() - negative / 2) / (positive.sum() * negative.sum()))


def agreement(candidates: Floats) -> Floats:
    """How closely each candidate ranks the images as all of them do together.

    After Hu et al. (2024), who choose the model nearest to the candidates' ensemble.

    Args:
        candidates: Logits, shape (candidates, images, classes).
    """
    columns = range(candidates.shape[2])
    odds = np.array([[log_odds(logits, c) for c in columns] for logits in candidates])
    ranks = rankdata(odds, axis=2) / odds.shape[2]
    closeness: Floats = -np.square(ranks - ranks.mean(0)).mean((1, 2))
    return closeness


def weighted_likelihood(
    logits: Floats, labels: Integers, features: Floats, target_features: Floats
) -> float:
    """`balanced_likelihood`, with more weight on source images that resemble the target.

    This is importance-weighted validation (Sugiyama et al., 2007).
    """
    # Each image is a group of its own.
    groups = np.split(np.arange(len(features) + len(target_features)), [len(features)])
    resemblance = domain_scores(features, target_features, groups[0], groups[1])[0]
    # The scores estimate 2 p - 1, where p is the probability of being from the target.
    probability = np.clip((resemblance + 1) / 2, 0.05, 0.95)
    return balanced_likelihood(logits, labels, probability / (1 - probability))
