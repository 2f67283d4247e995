"""Jin, Wang, Long and Wang, "Minimum Class Confusion for Versatile Domain Adaptation"."""

from torch import Tensor

from dermadapt.errors import check_at_least
from dermadapt.losses import mcc
from dermadapt.strategies.base import Outputs, Strategy


class MCC(Strategy):
    """Minimum class confusion: makes each target prediction commit to one class.

    The loss is `losses.mcc`. From [Jin et al., 2020](https://arxiv.org/abs/1912.03699).

    Args:
        weight: The factor on the loss.
        temperature: The logits are divided by this before the softmax.
    """

    def __init__(self, weight: float = 1.0, temperature: float = 2.5) -> None:
        super().__init__(weight)
        check_at_least(0.01, temperature=temperature)
        self.temperature = temperature

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return mcc(target.logits, self.temperature)
