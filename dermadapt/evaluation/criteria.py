"""Criteria that judge a model on a target without its labels. For each, higher is better."""

import numpy as np
from scipy.special import entr, log_softmax, softmax
from scipy.stats import rankdata

from dermadapt.evaluation import Floats, Integers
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


def balanced_likelihood(logits: Floats, labels: Integers) -> float:
    """The log-likelihood of held-out source labels, with every class counting the same."""
    likelihood = log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    return float(np.average(likelihood, weights=1 / np.bincount(labels)[labels]))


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
