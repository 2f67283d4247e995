"""A control that shows what an alignment loss adds."""

from torch import Tensor

from dermadapt.strategies.base import Outputs, Strategy


class BatchNormOnly(Strategy):
    """A control: the target passes through the network, and the loss is zero.

    That alone adapts BatchNorm's statistics, much as in
    [Li et al., 2016](https://arxiv.org/abs/1603.04779). Every adapting strategy has this effect,
    so compare with this one to see what its loss adds.

    Args:
        weight: Has no effect.
    """

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return source.logits.new_zeros(())
