"""Long, Zhu, Wang and Jordan, "Deep Transfer Learning with Joint Adaptation Networks"."""

from torch import Tensor

from dermadapt.losses import jmmd
from dermadapt.strategies.base import Neck, Outputs, Strategy


class JAN(Strategy):
    """Joint adaptation network: matches the joint distributions of features and predictions.

    The loss is `losses.jmmd`. From [Long et al., 2017](https://arxiv.org/abs/1605.06636).

    Args:
        weight: The factor on the loss.
    """

    neck = Neck(dropout=0.5)

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return jmmd(source.features, target.features, source.logits, target.logits)
