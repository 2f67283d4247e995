"""Long, Cao, Wang and Jordan, "Conditional Adversarial Domain Adaptation"."""

import torch
from torch import Tensor

from dermadapt.losses import certainty_weights, multilinear_map
from dermadapt.strategies.base import Context, Outputs
from dermadapt.strategies.dann import DANN
from dermadapt.strategies.parts import Discriminator, ramp

_PROJECTED = 1024


class CDAN(DANN):
    """Conditional adversarial adaptation: DANN whose discriminator also sees the predictions.

    The loss is the discriminator's cross-entropy on the outer product of predictions and features.
    From [Long et al., 2018](https://arxiv.org/abs/1705.10667).

    Args:
        weight: The factor on the loss.
        hidden: The width of the discriminator's two hidden layers.
        entropy: Give more weight to samples whose predictions are confident.
        randomized: Use a fixed random projection of the product, which suits many classes.
    """

    feature_map: Tensor
    class_map: Tensor

    def __init__(
        self,
        weight: float = 1.0,
        hidden: int = 1024,
        entropy: bool = False,
        randomized: bool = False,
    ) -> None:
        super().__init__(weight, hidden)
        self.entropy, self.randomized = entropy, randomized

    def setup(self, context: Context) -> None:
        width = _PROJECTED if self.randomized else context.feature_width * context.num_classes
        self.discriminator = Discriminator(width, self.hidden)
        if self.randomized:
            self.register_buffer("feature_map", torch.randn(context.feature_width, width))
            self.register_buffer("class_map", torch.randn(context.num_classes, width))

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        logits = torch.cat([source.logits, target.logits])
        weights = certainty_weights(logits) if self.entropy else None
        joints = self._joint(source), self._joint(target)
        return self.discriminator.loss(*joints, ramp(self.progress), weights)

    def _joint(self, outputs: Outputs) -> Tensor:
        if not self.randomized:
            return multilinear_map(outputs.features, outputs.logits)
        classes = outputs.logits.detach().softmax(1) @ self.class_map
        return (outputs.features @ self.feature_map * classes).div(_PROJECTED**0.5)
