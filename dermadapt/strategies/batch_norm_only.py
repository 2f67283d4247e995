"""A control that shows what an alignment loss adds."""

from torch import Tensor

from dermadapt.strategies.base import Outputs, Strategy


class BatchNormOnly(Strategy):
    """Passes the target through the network with no alignment loss.

    Every other method does that too, and it already adapts BatchNorm's statistics.
    """

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return source.logits.new_zeros(())
