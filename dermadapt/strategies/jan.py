"""Long, Zhu, Wang and Jordan, "Deep Transfer Learning with Joint Adaptation Networks"."""

from torch import Tensor

from dermadapt.losses import jmmd
from dermadapt.strategies.base import Neck, Outputs, Strategy


class JAN(Strategy):
    """Matches the joint distribution of features and predictions (Long et al., ICML 2017)."""

    neck = Neck(dropout=0.5)

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return jmmd(source.features, target.features, source.logits, target.logits)
