"""The numbers that validation and testing log."""

from torch import Tensor

from dermadapt.evaluation import criteria
from dermadapt.evaluation.scores import score
from dermadapt.model.predictor import Predictor
from dermadapt.strategies import Outputs


def labelled_scores(
    predictor: Predictor, logits: Tensor, labels: Tensor | None
) -> dict[str, float]:
    """Scores at the predictor's own threshold. Empty if no image has a label."""
    if labels is None or not (labels >= 0).any():
        return {}
    logits, classes = logits.float().cpu(), predictor.classes
    called = predictor.decide(logits)[1].numpy()
    return score(
        logits.numpy(), labels.cpu().numpy(), classes.names, classes.positive_index, called
    )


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
