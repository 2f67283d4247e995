"""Jin, Wang, Long and Wang, "Minimum Class Confusion for Versatile Domain Adaptation"."""

from torch import Tensor

from dermadapt.errors import check_at_least
from dermadapt.losses import mcc
from dermadapt.strategies.base import Outputs, Strategy


class MCC(Strategy):
    """Makes target predictions confuse the classes less (Jin et al., ECCV 2020).

    Args:
        weight: The factor on the loss.
        temperature: Softens the predictions first.
    """

    def __init__(self, weight: float = 1.0, temperature: float = 2.5) -> None:
        super().__init__(weight)
        check_at_least(0.01, temperature=temperature)
        self.temperature = temperature

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return mcc(target.logits, self.temperature)
