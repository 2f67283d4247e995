"""Tzeng, Hoffman, Saenko and Darrell, "Adversarial Discriminative Domain Adaptation"."""

from torch import Tensor, nn

from dermadapt.strategies.base import Context, Outputs, Phase
from dermadapt.strategies.dann import DANN
from dermadapt.strategies.parts import WARM_START, FrozenCopy, ramp


class ADDA(DANN):
    """Adversarial discriminative domain adaptation: train on the source, then align the target.

    In the second phase, a frozen copy of the network encodes the source and the head stays fixed.
    The live network sees only the target, and its only loss is the domain discriminator's
    cross-entropy. From [Tzeng et al., 2017](https://arxiv.org/abs/1702.05464).

    Args:
        weight: The factor on the loss.
        hidden: The width of the discriminator's two hidden layers.
        warm_start: The fraction of the run that trains on the source.
    """

    def __init__(
        self, weight: float = 1.0, hidden: int = 1024, warm_start: float = WARM_START
    ) -> None:
        super().__init__(weight, hidden)
        self.phases = (Phase(warm_start, adapts=False), Phase(1 - warm_start, supervised=False))

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.source_encoder = FrozenCopy(context.network)

    def start_phase(self, phase: Phase, network: nn.Module) -> None:
        self.source_encoder.follow(network)

    def source_network(self, network: nn.Module) -> nn.Module:
        return self.source_encoder

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        return self.discriminator.loss(source.features, target.features, 2 * ramp(self.progress))
