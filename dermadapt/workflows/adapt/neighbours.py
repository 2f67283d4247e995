"""Adapts a head so that similar target images score alike, as far as that is seen to be safe.

The penalty is that of Laplacian-regularised least squares (Belkin et al., JMLR 2006). It pulls two
neighbours towards each other, so unlike a vote it favours no class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.criteria import expected_auroc
from dermadapt.evaluation.scores import log_odds
from dermadapt.evaluation.thresholds import cautious_probabilities
from dermadapt.strategies.neighbours import nearest_rows
from dermadapt.workflows.recipe import Recipe

TOLERATED_LOSS = 0.001
_NEIGHBOURS = 15


@dataclass(frozen=True)
class HarmCheck:
    """A weight on the neighbours' agreement, and its `expected_change` of the target's AUROC."""

    weight: float
    expected_change: float

    @property
    def passed(self) -> bool:
        """Whether adapting with this weight is taken to be safe."""
        return self.expected_change >= -TOLERATED_LOSS


def neighbour_penalties(features: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """For each backbone, the matrix of the mean squared difference between mutual neighbours."""
    count = len(features)
    nearest = nearest_rows(features, min(_NEIGHBOURS, count - 1))
    linked = torch.zeros(count, count).scatter_(1, nearest, 1.0)
    linked = linked * linked.T
    laplacian = (linked.sum(1).diag() - linked).div_(_NEIGHBOURS * count).to_sparse()
    centred = (own - own.mean(0) for own in features.split(list(widths), 1))
    return [own.T @ (laplacian @ own) for own in centred]


def strongest_safe_weight(
    logits_at: Callable[[float], Floats], lesions: Integers, columns: Sequence[int], recipe: Recipe
) -> HarmCheck:
    """Halve the weight until the check passes. `logits_at` gives the target's for a weight."""
    before = logits_at(0)
    for step in range(recipe.steps):
        weight = recipe.neighbour_weight * 0.5**step
        check = HarmCheck(weight, expected_change(before, logits_at(weight), lesions, columns))
        if check.passed:
            break
    return check


def expected_change(
    before: Floats, after: Floats, lesions: Integers, columns: Sequence[int]
) -> float:
    """The worst change in a class's AUROC on the target, if the unadapted model is right.

    "Right" is its calibrated opinion of each lesion, over all the lesion's photographs. Reordering
    lesions then counts as harm, and bringing one lesion's photographs together as gain.

    Args:
        before: The target's calibrated logits without adaptation.
        after: The same with it.
        lesions: Each image's lesion.
        columns: The classes to watch.
    """
    changes = []
    for column in columns:
        old, new = log_odds(before, column), log_odds(after, column)
        chances = cautious_probabilities(pd.Series(old).groupby(lesions).transform("mean").values)
        changes.append(expected_auroc(new, chances) - expected_auroc(old, chances))
    return float(np.min(changes))
