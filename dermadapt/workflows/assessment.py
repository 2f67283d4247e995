"""Scores a finished model at its own threshold."""

from typing import Any

import numpy as np
import torch

from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.intervals import bootstrap
from dermadapt.evaluation.scores import score
from dermadapt.model.predictor import Predictor

_DRAWS, _FEWEST_DRAWS, _BUDGET = 1000, 200, 2_000_000


def assess(
    predictor: Predictor, logits: Floats, labels: Integers, lesions: Integers | None = None
) -> dict[str, Any] | None:
    """Scores of the labelled images, or `None` if there are none.

    Given each image's lesion, adds 95% bootstrap `intervals` over lesions.
    """
    known = np.flatnonzero(labels >= 0)
    if not len(known):
        return None
    called, classes = predictor.decide(torch.from_numpy(logits))[1].numpy(), predictor.classes

    def scores(rows: Integers) -> dict[str, float]:
        return score(
            logits[rows], labels[rows], classes.names, classes.positive_index, called[rows]
        )

    result: dict[str, Any] = {"images": len(known), **scores(known)}
    if lesions is not None:
        draws = int(np.clip(_BUDGET // logits[known].size, _FEWEST_DRAWS, _DRAWS))
        result["intervals"] = bootstrap(lambda rows: scores(known[rows]), lesions[known], draws)
    return result
