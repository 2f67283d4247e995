"""Scores against labels. A score that the labels leave undefined is NaN, never 0."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax
from torchmetrics.functional.classification import multiclass_confusion_matrix

from dermadapt.evaluation import Floats, Integers


def log_odds(logits: Floats, columns: int | Sequence[int]) -> Floats:
    """Some classes against the rest. Unlike probabilities, these do not tie when saturated."""
    inside = logits[:, columns] if np.ndim(columns) == 0 else logsumexp(logits[:, columns], axis=1)
    odds: Floats = inside - logsumexp(np.delete(logits, columns, axis=1), axis=1)
    return odds


def ranking_scores(truth: NDArray[np.bool_], ranking: Floats) -> tuple[float, float]:
    """AUROC and average precision, as scikit-learn defines them, from one sort.

    Benchmarks and bootstraps call this thousands of times, where scikit-learn's checks of its
    input would take most of the time.

    >>> ranking_scores(np.array([False, True, False, True]), np.array([0.1, 0.4, 0.5, 0.8]))
    (0.75, 0.8333333333333333)
    """
    if truth.all() or not truth.any() or np.isnan(ranking).any():
        return math.nan, math.nan
    level = np.unique(-ranking, return_inverse=True)[1]
    hits, misses = np.bincount(level, truth), np.bincount(level, ~truth)
    found = hits.cumsum()
    auroc = (misses * (found - hits / 2)).sum() / (found[-1] * misses.sum())
    return float(auroc), float((hits * found / (found + misses.cumsum())).sum() / found[-1])


def score(
    logits: Floats,
    labels: Integers,
    classes: Sequence[str],
    positive: int | None,
    predictions: Integers | None = None,
) -> dict[str, float]:
    """Score the images whose label is not negative.

    `auroc`, `auprc`, `sensitivity`, `specificity` and `brier` are the positive class's against the
    rest, or the mean over classes if none is positive. With more than two classes, each class's
    AUROC and AUPRC are given too. `predictions` default to the most probable class.
    """
    known = labels >= 0
    predictions = (logits.argmax(1) if predictions is None else predictions)[known]
    logits, labels = logits[known].astype(np.float64), labels[known]
    pair = torch.from_numpy(predictions), torch.from_numpy(labels)
    confusion = multiclass_confusion_matrix(*pair, len(classes), validate_args=False).numpy()
    each = [_against_rest(logits, labels == c, confusion, c) for c in range(len(classes))]
    macro = {name: _mean([scores[name] for scores in each]) for name in each[0]}
    result = {**(macro if positive is None else each[positive])}
    result["balanced_accuracy"] = macro["sensitivity"] if len(set(labels)) > 1 else math.nan
    if len(classes) > 2:
        for name, scores in [("macro", macro), *zip(classes, each, strict=True)]:
            result |= {f"auroc_{name}": scores["auroc"], f"auprc_{name}": scores["auprc"]}
    return result


def flagging_groups(
    labels: Integers, classes: Sequence[str], positive: int | None, detected: Sequence[int]
) -> dict[str, NDArray[np.bool_]]:
    """The images that each score of flagging is a fraction of.

    `specificity` is over the labelled images of no detected class, `sensitivity` over the positive
    class, or every detected one if there is none, and `sensitivity_NAME` over each of several.
    """
    is_case = np.isin(labels, detected)
    groups = {
        "sensitivity": is_case if positive is None else labels == positive,
        "specificity": ~is_case & (labels >= 0),
    }
    if len(detected) > 1:
        groups |= {f"sensitivity_{classes[column]}": labels == column for column in detected}
    return groups


def _against_rest(
    logits: Floats, truth: NDArray[np.bool_], confusion: Integers, column: int
) -> dict[str, float]:
    auroc, auprc = ranking_scores(truth, log_odds(logits, column))
    hits, called = int(confusion[column, column]), int(confusion[:, column].sum())
    positives, negatives = int(truth.sum()), int((~truth).sum())
    return {
        "auroc": auroc,
        "auprc": auprc,
        "sensitivity": hits / positives if positives else math.nan,
        "specificity": 1 - (called - hits) / negatives if negatives else math.nan,
        "brier": _mean((softmax(logits, axis=1)[:, column] - truth) ** 2),
    }


def _mean(values: Sequence[float] | NDArray[np.generic]) -> float:
    array = np.asarray(values, np.float64)
    defined = array[~np.isnan(array)]
    return float(defined.mean()) if len(defined) else math.nan
