"""Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation", 2016."""

from torch import Tensor

from dermadapt import Outputs, Strategy


def covariance(features: Tensor) -> Tensor:
    # Not `torch.cov`, whose checks make every step wait for the GPU.
    centred = features - features.mean(0)
    return centred.T @ centred / (len(features) - 1)


class DeepCORAL(Strategy):
    """Matches the covariance of the two domains' features."""

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        gap = covariance(source.features) - covariance(target.features)
        return gap.square().mean() / 4
