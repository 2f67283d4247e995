"""What DDP needs in order to run any strategy under its default settings."""

import torch
from lightning import LightningModule
from torch import Tensor, nn


class IdleParameters:
    """Lets layers sit a step out, as they do in phases. DDP waits for a gradient from every one.

    Idle parameters get a gradient of zero, which is removed again before the optimiser's step.
    Otherwise weight decay and momentum would move them.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parameters = [one for one in module.parameters() if one.requires_grad]
        self._used: set[Tensor] = set()

    def include(self, loss: Tensor) -> Tensor:
        """The same loss, as a function of every parameter."""
        used = _leaves(loss)
        self._used |= used
        idle = [one.sum() for one in self._parameters if one not in used]
        return loss + 0 * torch.stack(idle).sum() if idle else loss

    def clear_gradients(self) -> None:
        """Remove the gradient of each parameter that no rank used since the last call."""
        is_used = [one in self._used for one in self._parameters]
        self._used = set()
        counts = torch.tensor(is_used).int().to(self._parameters[0].device, non_blocking=True)
        torch.distributed.all_reduce(counts)
        if not all(is_used):  # Only then is it worth waiting for the device.
            for parameter, count in zip(self._parameters, counts.tolist(), strict=True):
                if count == 0:
                    parameter.grad = None


def _leaves(loss: Tensor) -> set[Tensor]:
    """The tensors to which `backward` would give a gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def broadcast_buffers(module: LightningModule) -> None:
    """Give every rank the first one's buffers now, as DDP would before the next step."""
    if module.trainer.world_size > 1 and module.trainer.state.fn == "fit":
        for buffer in module.buffers():
            torch.distributed.broadcast(buffer, 0)
