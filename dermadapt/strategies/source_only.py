"""No adaptation: the study's baseline, "Src"."""

from torch import Tensor

from dermadapt.strategies.base import Outputs, Strategy


class SourceOnly(Strategy):
    """The baseline: trains on the source alone. Target images never enter the network.

    Args:
        weight: Has no effect, since the alignment loss is zero.
    """

    uses_target = False

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return source.logits.new_zeros(())
