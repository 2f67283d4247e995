"""Chen, Wang, Long and Wang, "Transferability vs. Discriminability"."""

from torch import Tensor

from dermadapt.losses import bsp
from dermadapt.strategies.base import Outputs, Phase
from dermadapt.strategies.dann import DANN
from dermadapt.strategies.parts import WARM_START


class BSP(DANN):
    """Batch spectral penalization: DANN, with a penalty on each batch's largest singular value.

    The loss is DANN's plus `penalty` times `losses.bsp`. From
    [Chen et al., 2019](https://proceedings.mlr.press/v97/chen19i.html).

    Args:
        weight: The factor on the whole loss.
        hidden: The width of the discriminator's two hidden layers.
        penalty: The factor on the spectral penalty within the loss.
        warm_start: The fraction of the run that first trains on the source alone, at a tenth of
            the learning rate.
    """

    def __init__(
        self,
        weight: float = 1.0,
        hidden: int = 1024,
        penalty: float = 2e-4,
        warm_start: float = WARM_START,
    ) -> None:
        super().__init__(weight, hidden)
        self.penalty = penalty
        self.phases = (Phase(warm_start, adapts=False, rate=0.1), Phase(1 - warm_start))

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return super().loss(source, target) + self.penalty * bsp(source.features, target.features)
