"""Protects BatchNorm layers from three of Lightning's features."""

import torch
from lightning import Callback, LightningModule, Trainer
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import Tensor, nn

from dermadapt.errors import InputError

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_KINDS = (*_PLAIN, nn.SyncBatchNorm)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class KeepBatchNorm(Callback):
    """Undoes what a Trainer's settings do to BatchNorm by accident.

    - `sync_batchnorm` replaces every such layer by torch's own, which drops the activation inside
      timm's. Those become timm's synchronised kind, and frozen ones stay as they were.
    - `StochasticWeightAveraging` resets all statistics to estimate them again, which a frozen
      layer never does.
    - In 16-bit mixed precision, a step that overflows is skipped, but has spoiled the statistics.
    """

    def __init__(self) -> None:
        self._originals: dict[str, nn.Module] = {}
        self._frozen: list[tuple[nn.Module, Tensor, Tensor]] = []
        self._training: list[nn.Module] = []
        self._before_step = torch.empty(0)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        layers = pl_module.named_modules() if stage == "fit" else ()
        self._originals = {name: layer for name, layer in layers if isinstance(layer, _KINDS)}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget_unconverted(pl_module)
        for name, synchronised in self._restore_originals(pl_module).items():
            original = self._originals[name]
            if not synchronised.training:
                continue
            if type(original).forward is BatchNormAct2d.forward:
                pl_module.set_submodule(name, convert_sync_batchnorm(original))
            elif type(original) in _KINDS:
                pl_module.set_submodule(name, synchronised)
            else:
                raise InputError(
                    f"sync_batchnorm would change what {type(original).__name__} computes. "
                    "Leave sync_batchnorm out."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        layers = [m for m in pl_module.modules() if isinstance(m, _KINDS) and m.track_running_stats]
        self._frozen = [(m, *_moments([m])) for m in layers if not m.training]  # type: ignore[misc]
        self._training = [m for m in layers if m.training] if trainer.scaler else []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging resets a layer by giving it new tensors, so the old ones are intact.
        for layer, mean, variance in self._frozen:
            layer.running_mean, layer.running_var = mean, variance

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._training:
            self._before_step = torch.cat(_moments(self._training))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if moments := _moments(self._training):
            # Decided on the device, since reading the answer would stall every step.
            updated = torch.cat(moments)
            kept = torch.where(updated.isfinite().all(), updated, self._before_step)
            for moment, values in zip(moments, kept.split(list(map(len, moments))), strict=True):
                moment.copy_(values)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._restore_originals(pl_module)
        self._originals, self._frozen, self._training = {}, [], []

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._forget_unconverted(pl_module)
        was_synchronised = bool(self._restore_originals(pl_module))
        if was_synchronised and "only work with GPU" in str(exception):
            raise InputError("sync_batchnorm needs CUDA devices. Leave it out.") from exception

    def _forget_unconverted(self, module: nn.Module) -> None:
        """Other callbacks may replace layers on purpose, and that is left as it is."""
        converted = {n for n, m in module.named_modules() if isinstance(m, nn.SyncBatchNorm)}
        self._originals = {n: layer for n, layer in self._originals.items() if n in converted}

    def _restore_originals(self, module: nn.Module) -> dict[str, nn.Module]:
        """Put the model's own layers back, with the latest statistics. Gives those taken out."""
        replaced = {}
        for name, original in self._originals.items():
            if (current := module.get_submodule(name)) is not original:
                for statistic in _STATISTICS:
                    setattr(original, statistic, getattr(current, statistic))
                module.set_submodule(name, original)
                replaced[name] = current
        return replaced


def _moments(layers: list[nn.Module]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in _STATISTICS[:2]]
