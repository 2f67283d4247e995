"""The one LightningModule: a predictor, trained on the source and aligned by strategies."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from dermadapt.data.batches import Batch
from dermadapt.data.datamodule import DomainDataModule, Needs
from dermadapt.data.splits import describe
from dermadapt.errors import InputError, check_at_least
from dermadapt.files import StrPath
from dermadapt.model import checkpoint as checkpoints
from dermadapt.model import resuming
from dermadapt.model.backbones import Backbone
from dermadapt.model.blueprint import DEFAULT_BACKBONE, Blueprint
from dermadapt.model.network import Standardise
from dermadapt.model.optimizers import Optimization
from dermadapt.model.outputs import as_outputs, joint_pass
from dermadapt.model.schedules import Timeline, check_length_is_stated, inverse_decay, run_length
from dermadapt.model.scoring import Scoring
from dermadapt.model.speed import has_bfloat16_units
from dermadapt.model.support import LossWatch, RunSupport, seed_device, share_buffers
from dermadapt.plain import plain_arguments
from dermadapt.strategies import Context, Neck, Outputs, Phase, Strategy, Survey
from dermadapt.strategies.combination import Combination


class DomainAdapter(Scoring):
    """Trains a classifier on the source while strategies adapt it to the target.

    The defaults are the study's recipe. Layers are built when the data's classes are known.

    Args:
        strategy: A strategy, or a list whose losses add up. By default, no adaptation.
        backbone: A timm name, a `Backbone`, your own module, or a list to put side by side.
        pretrained: Whether to fetch timm's weights, or a file or folder to take them from.
        trainable_blocks: Train only this many of the last blocks of a ViT, or stages of a ResNet
            or ConvNeXt, and cache the outputs of the rest. Zero freezes any backbone whole.
        views: With a frozen prefix, the fixed views that training draws from and prediction
            averages over.
        neck: The layers before the head. By default, those that the strategy prescribes.
        optimizer: Makes an optimiser from parameter groups. By default, the study's SGD.
        lr: The learning rate. By default the optimiser's own, which is 0.01 for the study's.
        backbone_lr_scale: The backbone's rate as a share of that.
        schedule: Maps the share of a phase that is done to a factor on the rate.
        label_smoothing: The share of each source label that is spread over all classes.
        cpu_bfloat16: Under a Trainer's default precision, on a processor with bfloat16 units, run
            a timm backbone's training passes in them, much as cuDNN uses TF32. Weights, neck,
            head, losses and all scoring stay in float32.
    """

    @plain_arguments
    def __init__(
        self,
        strategy: Strategy | list[Strategy] | None = None,
        backbone: str | Backbone | list[Backbone | str] | nn.Module = DEFAULT_BACKBONE,
        pretrained: bool | str | Path = True,
        trainable_blocks: int | None = None,
        views: Sequence[str] = ("plain",),
        neck: Neck | None = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,  # type: ignore[type-arg]
        lr: float | None = None,
        backbone_lr_scale: float = 0.1,
        schedule: Callable[[float], float] = inverse_decay,
        label_smoothing: float = 0.0,
        cpu_bfloat16: bool = True,
    ) -> None:
        super().__init__()
        check_at_least(0, lr=lr, backbone_lr_scale=backbone_lr_scale)
        if not 0 <= label_smoothing < 1:
            raise InputError(f"label_smoothing must be in [0, 1), not {label_smoothing}.")
        self.strategies = Combination(strategy)
        self._default_neck = Neck() if neck else self.strategies.neck()
        neck = neck or self._default_neck
        self.blueprint = Blueprint.of(backbone, pretrained, trainable_blocks, views, neck)
        self.optimization = Optimization(optimizer, lr, backbone_lr_scale, schedule)
        self.label_smoothing, self.cpu_bfloat16 = label_smoothing, cpu_bfloat16
        self._target_size: int | None = None
        self._settings: dict[str, object] = {}
        self._phase = Phase()
        self._watch = LossWatch()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: StrPath, map_location: Any = None, **settings: Any
    ) -> Self:
        """Load a model to predict or score with, offline and without its strategy's code.

        If it was trained on your own module, pass one of the same shape as `backbone`.
        """
        settings.pop("weights_only", None)  # Lightning's own argument. Here it always holds.
        model = cls(**settings)
        model.predictor = checkpoints.load_predictor(checkpoint_path, model.blueprint.own_modules())
        model.blueprint.check_agrees(model.predictor, model._default_neck)
        return model.to(map_location or "cpu").eval()

    @property
    def trainer(self) -> Trainer:
        """The attached Trainer."""
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # The only hook before Lightning turns a missing length into 1,000 epochs.
        if trainer is not None and trainer.state.fn == "fit":
            check_length_is_stated(trainer)
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    # Building and loading

    def setup(self, stage: str) -> None:
        if stage != "fit":
            if self.is_built:
                self._tell_data()
            return
        data, self._settings = self.data, {}
        self._tell_data()
        self._log_info(describe(data.splits.summary))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(data.seed)
            if not self.is_built:
                self._build_predictor(data)
            self._build_strategies(len(data.target or ()))
        self.predictor.calibrate(torch.eye(len(data.classes.names)), 0, None)
        self.predictor.trained_on |= data.source_marks()
        self._tell_data()
        self.timeline = Timeline(
            self.strategies.phases, run_length(self.trainer, data.steps_per_epoch)
        )
        if not self.training:
            self.train()

    def _build_predictor(self, data: DomainDataModule) -> None:
        self.predictor = self.blueprint.build(data.classes, data.image_size)
        network = self.predictor.network
        if isinstance(network.standardise, Standardise):
            self.predictor.to(self.trainer.strategy.root_device)
            self._tell_data()
            network.standardise.fit((network.backbone(x), w) for x, w in data.weighted_source())

    def _build_strategies(self, target_size: int) -> None:
        network = self.predictor.network
        if target_size != self._target_size:
            self._target_size = target_size
            context = Context(
                network.feature_width, network.head.out_features, target_size, network
            )
            for strategy in self.strategies.each():
                strategy.setup(context)

    def _tell_data(self) -> None:
        needs = Needs(
            target=any(s.uses_target for s in self.strategies.each()),
            second_view=any(s.uses_second_view for s in self.strategies.each()),
            frozen=self.blueprint.trainable_blocks is not None,
        )
        if self.is_built:
            self.predictor.serve(self.data, needs)
        else:
            self.data.serve(needs)

    def get_extra_state(self) -> Tensor:
        """Lets a state dict rebuild the layers, which `ddp_spawn`'s main process never built."""
        header = checkpoints.header(self.predictor) if self.is_built else None
        text = json.dumps([header, self._target_size])
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: `load_state_dict` has already used it."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load weights, building the layers first if they do not exist yet."""
        if not self.is_built:
            header, target_size = json.loads(state_dict["_extra_state"].cpu().numpy().tobytes())
            stored = {checkpoints.KEY: header, "state_dict": state_dict}
            self.predictor = checkpoints.restore_predictor(stored, self.blueprint.own_modules())
            self._build_strategies(target_size or 0)
        return super().load_state_dict(state_dict, strict, assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._watch.check()
        checkpoint[checkpoints.KEY] = checkpoints.header(self.predictor)
        checkpoint[resuming.SETTINGS_KEY] = self._settings

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit":
            resuming.check_same_layers(checkpoint, self.predictor, self.state_dict())
            self._settings = checkpoint.get(resuming.SETTINGS_KEY, {})
            return
        self.predictor = checkpoints.restore_predictor(checkpoint, self.blueprint.own_modules())
        self.blueprint.check_agrees(self.predictor, self._default_neck)
        checkpoint["state_dict"] = self.state_dict()
        self._tell_data()

    def configure_callbacks(self) -> list[Callback]:
        present = any(isinstance(c, RunSupport) for c in getattr(self.trainer, "callbacks", []))
        return [] if present else [RunSupport()]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        network = self.predictor.network
        # Lightning cannot clip gradients that a fused optimiser unscales itself.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        optimizer, scheduler = self.optimization.build(
            network.backbone, [network.neck, network.head, self.strategies], self.timeline, fused
        )
        current = resuming.training_settings(
            self.strategies, self.optimization, optimizer, self.data
        ) | {"model.label_smoothing": self.label_smoothing}
        resuming.check_same_settings(self._settings, current)
        self._settings = current
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    # Training

    def uses_bfloat16(self, device: torch.device, precision: str) -> bool:
        """Whether `cpu_bfloat16` takes effect on this machine."""
        return (
            self.cpu_bfloat16
            and (device.type, precision) == ("cpu", "32-true")
            and self.blueprint.trainable_blocks != 0
            and not self.blueprint.own_modules()
            and has_bfloat16_units()
        )

    def on_fit_start(self) -> None:
        self.predictor.network.trains_in_bfloat16 = self.uses_bfloat16(
            self.device, self.trainer.precision
        )
        if self.predictor.network.trains_in_bfloat16:
            self._log_info(
                ["The backbone trains in bfloat16. For float32, set cpu_bfloat16 to false."]
            )

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        seed_device(self.device, batch.seed)
        self._phase, progress, is_first = self.timeline.at(self.global_step)
        starts_phase = is_first and batch_idx % self.trainer.accumulate_grad_batches == 0
        starts_epoch = batch.number % self.trainer.num_training_batches == 0
        for strategy in self.strategies.each():
            strategy.progress = progress
        if starts_phase or starts_epoch:
            share_buffers(self)
            survey = Survey(
                cache(lambda: self.outputs_for(self.data.splits.unlabelled)),
                cache(lambda: self.outputs_for(self.data.splits.validation)),
            )
            for strategy in self.strategies.each():
                if starts_phase:
                    strategy.start_phase(self._phase, self.predictor.network)
                if starts_epoch or self._phase.adapts:
                    strategy.start_epoch(survey)

    def training_step(self, batch: Batch) -> Tensor:
        source, target = self._run_network(batch)
        losses = {} if target is None else self.strategies.losses(source, target)
        if self._phase.supervised:
            assert source.labels is not None
            each = F.cross_entropy(
                source.logits.float(),
                source.labels,
                reduction="none",
                label_smoothing=self.label_smoothing,
            )
            losses["classification"] = (each * self.strategies.source_weights(source)).mean()
        total = torch.stack(list(losses.values())).sum()
        self._watch.add(self.global_step, losses)
        logged = {"train/loss": total, **{f"train/{name}": x for name, x in losses.items()}}
        self.log_dict(logged, batch_size=len(source.logits))
        # Not by `prog_bar=True`, which reads every loss back from the device at every step.
        self.trainer.progress_bar_metrics.update(self._watch.latest)
        return total

    def _run_network(self, batch: Batch) -> tuple[Outputs, Outputs | None]:
        network, source, target = self.predictor.network, batch.source, batch.target
        if target is None or not self._phase.adapts:
            return as_outputs(source, *network(source.images)), None
        source_network = self.strategies.source_network(network)
        if source_network is network:
            return joint_pass(network, source, target)
        return (
            as_outputs(source, *source_network(source.images)),
            as_outputs(target, *network(target.images)),
        )

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if not self._phase.supervised:
            self.predictor.network.head.zero_grad(set_to_none=True)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        for strategy in self.strategies.each():
            strategy.after_step(self.predictor.network)

    def on_train_epoch_end(self) -> None:
        self._watch.check()
        share_buffers(self)
