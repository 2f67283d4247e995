"""Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation", 2016."""

from torch import Tensor

from dermadapt import Outputs, Strategy


class DeepCORAL(Strategy):
    """Matches the covariance of the two domains' features."""

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        gap = source.features.T.cov() - target.features.T.cov()
        return gap.square().mean() / 4
