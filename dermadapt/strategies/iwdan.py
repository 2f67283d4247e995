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
    """DANN with the source reweighted to the target's class mix (Tachet des Combes et al., 2020).

    Aligning a balanced source with a target that is 4% melanoma forces nevi onto melanomas. Here
    the discriminator sees the source in the target's mix, estimated each epoch without labels.
    The classification loss stays balanced.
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
        share = self.mix[source.labels] / alike
        weights = torch.cat([share / share.mean(), share.new_ones(len(target.features))])
        reversal = ramp(self.progress)
        return self.discriminator.loss(source.features, target.features, reversal, weights)
