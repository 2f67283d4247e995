"""Callbacks that a `DomainAdapter` adds to any Trainer, to keep the user's process and run safe."""

import math
from contextlib import ExitStack

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from dermadapt.errors import DivergedError, short_list


def seed_step(device: torch.device, seed: int) -> None:
    """Seed the generators that a step on this device draws from, and no others."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class KeepRandomState(Callback):
    """Gives the user's generators back after a fit, whose every step seeds them."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            device = trainer.strategy.root_device
            others = [] if device.type == "cpu" else [device]
            self._undo.enter_context(torch.random.fork_rng(others, device_type=device.type))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._undo.close()


class LossWatch(Callback):
    """Shows the module's `latest_losses`, and stops the run if one is no longer finite.

    In 16-bit mixed precision the gradient scaler skips such a step, so only a streak of them does.
    """

    # Reading a loss back from a GPU stalls it, so there losses are read this many steps at a time.
    _READ_EVERY = 50
    _LONGEST_STREAK = 20

    def __init__(self) -> None:
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._steps = self._streak = 0

    @classmethod
    def of(cls, trainer: Trainer) -> "LossWatch | None":
        """The one among a Trainer's callbacks."""
        return next((c for c in getattr(trainer, "callbacks", []) if isinstance(c, cls)), None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unread, self._steps, self._streak = [], 0, 0

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._unread.append((trainer.global_step, getattr(pl_module, "latest_losses", {})))
        if loss.is_cpu or len(self._unread) >= self._READ_EVERY:
            self.check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._streak == self._steps > 0:
            raise DivergedError(
                "The loss was NaN or infinite at every step, so nothing was learned. "
                "Use bf16-mixed or 32-true."
            )

    def check(self, trainer: Trainer) -> None:
        """Read the losses that were noted since the last time, and raise if the run diverged."""
        unread, self._unread = self._unread, []
        tensors = [loss for _, losses in unread for loss in losses.values()]
        values = iter(torch.stack(tensors).tolist() if tensors else [])
        for step, losses in unread:
            read = {name: next(values) for name in losses}
            broken = [name for name, loss in read.items() if not math.isfinite(loss)]
            self._steps, self._streak = self._steps + 1, self._streak + 1 if broken else 0
            if self._streak > (self._LONGEST_STREAK if trainer.scaler else 0):
                raise DivergedError(
                    f"The loss ({short_list(broken)}) became NaN or infinite at step {step}, so "
                    "the run was stopped. Lower the learning rate or the strategy's weight."
                )
            # Not by `prog_bar=True`, which reads every loss back from the device at every step.
            trainer.progress_bar_metrics.update({"loss": sum(read.values()), **read})
