"""Xu, Li, Yang and Lin, "Larger Norm More Transferable"."""

from torch import Tensor

from dermadapt.losses import afn, entropy
from dermadapt.strategies.base import Neck, Outputs, Strategy


class AFN(Strategy):
    """Adaptive feature norm: makes the features of both domains longer, step by step.

    The loss is `losses.afn` of each domain. Its value is constant, and only its gradient matters.
    From [Xu et al., 2019](https://arxiv.org/abs/1811.07456).

    Args:
        weight: The factor on the loss.
        entropy: Also minimise the target's entropy, with a factor of twice `weight`.
    """

    neck = Neck(width=1000, dropout=0.5, keep_norm=True)

    def __init__(self, weight: float = 0.05, entropy: bool = False) -> None:
        super().__init__(weight)
        self.entropy = entropy

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        norms = afn(source.features) + afn(target.features)
        return norms + 2 * entropy(target.logits).mean() if self.entropy else norms
