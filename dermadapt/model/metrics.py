"""The numbers that validation and testing log."""

import math

import numpy as np
from torch import Tensor

from dermadapt.evaluation import criteria
from dermadapt.evaluation.scores import flagging_groups, score
from dermadapt.model.predictor import Predictor
from dermadapt.strategies import Outputs


def labelled_scores(
    predictor: Predictor, logits: Tensor, labels: Tensor | None, warning: Tensor | None = None
) -> dict[str, float]:
    """Scores at the predictor's own threshold. Empty if no image has a label.

    An image counts as flagged if any detected class is called, or if it has a `warning`.
    """
    if labels is None or not (labels >= 0).any():
        return {}
    logits, truth = logits.float().cpu(), labels.cpu().numpy()
    found = predictor.decide(logits, warning)
    called, detected = found.prediction.numpy(), predictor.detected_columns
    names, positive = predictor.classes.names, predictor.classes.positive_index
    scores = score(logits.numpy(), truth, names, positive, called)
    if detected:
        flagged = np.isin(called, detected) | (found.warning > 0).numpy()
        is_right = flagged == np.isin(truth, detected)
        for name, rows in flagging_groups(truth, names, positive, detected).items():
            scores[name] = float(is_right[rows].mean()) if rows.any() else math.nan
    return scores


def validation_scores(
    predictor: Predictor, source: Outputs | None, target: Outputs | None
) -> dict[str, float]:
    """Scores on the held-out source, and criteria on the target that need none of its labels."""
    values = {}
    if source is not None and source.labels is not None:
        logits, labels = source.logits.float().cpu().numpy(), source.labels.cpu().numpy()
        values = labelled_scores(predictor, source.logits, source.labels)
        values["likelihood"] = criteria.balanced_likelihood(logits, labels)
    if target is not None:
        target_logits = target.logits.float().cpu().numpy()
        values["information"] = criteria.information(target_logits)
    return values
