"""Long, Cao, Wang and Jordan, "Learning Transferable Features with Deep Adaptation Networks"."""

from torch import Tensor

from dermadapt.losses import mmd
from dermadapt.strategies.base import Neck, Outputs, Strategy


class DAN(Strategy):
    """Deep adaptation network: matches the distributions of the two domains' features.

    The loss is `losses.mmd`. From [Long et al., 2015](https://arxiv.org/abs/1502.02791).

    Args:
        weight: The factor on the loss.
        linear: Use the noisy linear-time estimator, as the study did.
    """

    neck = Neck(batch_norm=False, dropout=0.5)

    def __init__(self, weight: float = 1.0, linear: bool = False) -> None:
        super().__init__(weight)
        self.linear = linear

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return mmd(source.features, target.features, linear=self.linear)
