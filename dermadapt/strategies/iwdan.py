"""Tachet des Combes et al., "Domain Adaptation with Conditional Distribution Matching"."""

import torch
from torch import Tensor

from dermadapt.evaluation.prevalence import matched_mix
from dermadapt.strategies.base import Context, Outputs, Survey
from dermadapt.strategies.dann import DANN
from dermadapt.strategies.parts import ramp

# No class is ever weighted out entirely, since the estimate can be wrong.
_FLOOR = 0.02


class IWDAN(DANN):
    """Importance-weighted DANN, for a target whose class proportions differ from the source's.

    Aligning a balanced source with a target that is 4% melanoma forces nevi onto melanomas. So the
    loss is DANN's with the source reweighted to the target's proportions, which are estimated each
    epoch without labels. The classification loss stays balanced. From
    [Tachet des Combes et al., 2020](https://arxiv.org/abs/2003.04475).

    Args:
        weight: The factor on the loss.
        hidden: The width of the discriminator's two hidden layers.
    """

    mix: Tensor

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.register_buffer("mix", torch.ones(context.num_classes) / context.num_classes)

    def start_epoch(self, survey: Survey) -> None:
        if self.progress > 0:
            source, target = survey.validation(), survey.target()
            assert source.labels is not None
            arrays = (x.cpu().numpy() for x in (source.logits, source.labels, target.logits))
            estimate = torch.from_numpy(matched_mix(*arrays)).to(self.mix)
            self.mix.lerp_(estimate.clamp_min(_FLOOR), 0.5)

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        assert source.labels is not None
        alike = (source.labels[:, None] == source.labels).sum(1)
        importance = self.mix[source.labels] / alike
        weights = torch.cat(
            [importance / importance.mean(), importance.new_ones(len(target.features))]
        )
        reversal = ramp(self.progress)
        return self.discriminator.loss(source.features, target.features, reversal, weights)
