"""French, Mackiewicz and Fisher, "Self-ensembling for Visual Domain Adaptation", 2018."""

from torch import Tensor, nn
from torch.nn import functional as F

from dermadapt import Context, Outputs, Strategy
from dermadapt.strategies import FrozenCopy


class MeanTeacher(Strategy):
    """The network learns what a moving average of itself says about another view of the image.

    Args:
        weight: The factor on the loss.
        momentum: The fraction of its own weights that the teacher keeps at each step.
    """

    uses_second_view = True

    def __init__(self, weight: float = 3.0, momentum: float = 0.99) -> None:
        super().__init__(weight)
        self.momentum = momentum

    def setup(self, context: Context) -> None:
        self.teacher = FrozenCopy(context.network)

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        _, teacher_logits = self.teacher(target.second_view)
        # An untrained teacher has nothing to teach, so its say grows with the run.
        return self.progress * F.mse_loss(target.logits.softmax(1), teacher_logits.softmax(1))

    def after_step(self, network: nn.Module) -> None:
        self.teacher.follow(network, self.momentum)
