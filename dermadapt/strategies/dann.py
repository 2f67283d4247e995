"""Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation"."""

from torch import Tensor

from dermadapt.errors import check_at_least
from dermadapt.strategies.base import Context, Outputs, Strategy
from dermadapt.strategies.parts import Discriminator, ramp


class DANN(Strategy):
    """Domain-adversarial training: features learn to fool a domain discriminator.

    The loss is the discriminator's cross-entropy, behind a gradient reversal that grows over the
    run. From [Ganin and Lempitsky, 2015](https://arxiv.org/abs/1409.7495).

    Args:
        weight: The factor on the loss.
        hidden: The width of the discriminator's two hidden layers.
    """

    def __init__(self, weight: float = 1.0, hidden: int = 1024) -> None:
        super().__init__(weight)
        check_at_least(1, hidden=hidden)
        self.hidden = hidden

    def setup(self, context: Context) -> None:
        self.discriminator = Discriminator(context.feature_width, self.hidden)

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return self.discriminator.loss(source.features, target.features, ramp(self.progress))
