"""What a stock Trainer needs in order to run any strategy quickly, repeatably and safely."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from dermadapt.errors import DivergedError, short_list
from dermadapt.model.checkpoint import read_checkpoint, write_checkpoint
from dermadapt.model.speed import keeping_memory


class RunSupport(Callback):
    """Adjusts the Trainer and the process for the length of a run."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.enter_context(keeping_memory())
        if isinstance(trainer.strategy, DDPStrategy):
            # Phases leave layers idle, and so may any user's strategy.
            trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _WholeCheckpoints()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._undo.close()


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning moves a checkpoint in from the temporary folder, which across disks is a copy."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_checkpoint(path, checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if "://" in str(path) or kwargs.get("weights_only") is False:
            return super().load_checkpoint(path, *args, **kwargs)
        return read_checkpoint(path)


class LossWatch:
    """Reads the losses back from the device, and stops a run if one is no longer finite.

    Attributes:
        latest: The losses of the last step that was read, and their sum as `loss`.
    """

    # Reading a loss back from a GPU stalls it, so there losses are looked at this many at a time.
    _STEPS = 50

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._unchecked: list[tuple[int, dict[str, Tensor]]] = []

    def add(self, step: int, losses: dict[str, Tensor]) -> None:
        """Note a step's losses."""
        self._unchecked.append((step, {name: loss.detach() for name, loss in losses.items()}))
        if next(iter(losses.values())).is_cpu or len(self._unchecked) >= self._STEPS:
            self.check()

    def check(self) -> None:
        """Raise if any loss noted so far is NaN or infinite."""
        steps, self._unchecked = self._unchecked, []
        tensors = [loss for _, losses in steps for loss in losses.values()]
        values = iter(torch.stack(tensors).tolist() if tensors else [])
        for step, losses in steps:
            read = {name: next(values) for name in losses}
            if names := [name for name, loss in read.items() if not math.isfinite(loss)]:
                raise DivergedError(
                    f"The loss ({short_list(names)}) became NaN or infinite at step {step}, so the "
                    "run was stopped. Lower the learning rate or the strategy's weight."
                )
            self.latest = {"loss": sum(read.values()), **read}


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generators that a step on this device draws from."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` is a hundred times slower.
    else:
        torch.manual_seed(seed)


def share_buffers(module: LightningModule) -> None:
    """Give every rank the first one's buffers now, as DDP would before the next step."""
    if module.trainer.world_size > 1 and module.trainer.state.fn == "fit":
        for buffer in module.buffers():
            torch.distributed.broadcast(buffer, 0)
