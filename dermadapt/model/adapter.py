"""The one LightningModule: a predictor, trained on the source and aligned by strategies."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import IO, Self, TypedDict, Unpack

import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dermadapt.data.batches import Batch, Samples
from dermadapt.data.datamodule import DomainDataModule
from dermadapt.data.pixels import Picture
from dermadapt.data.spec import InputSpec
from dermadapt.data.splits import ImageSet, describe
from dermadapt.data.views import check_views
from dermadapt.errors import DivergedError, InputError, check_at_least
from dermadapt.files import StrPath
from dermadapt.model import checkpoint as checkpoints
from dermadapt.model import scoring, settings
from dermadapt.model.backbones import DEFAULT_BACKBONE, Backbone, as_backbones, described
from dermadapt.model.batch_norm import KeepBatchNorm
from dermadapt.model.callbacks import KeepRandomState, LossWatch, seed_step
from dermadapt.model.checkpoint import Checkpoint, MapLocation
from dermadapt.model.distributed import IdleParameters, broadcast_buffers
from dermadapt.model.encoder import Encoder
from dermadapt.model.metrics import labelled_scores, validation_scores
from dermadapt.model.optimizers import OptimizerFactory, build_optimizer, change_learning_rate
from dermadapt.model.precision import BFLOAT16_NOTICE, check_weight_precision, has_bfloat16_units
from dermadapt.model.predictor import Predictor
from dermadapt.model.schedules import Timeline, check_length_is_stated, inverse_decay, run_length
from dermadapt.plain import plain, plain_arguments
from dermadapt.progress import log_info
from dermadapt.strategies import Context, Neck, Outputs, Strategy, Survey
from dermadapt.strategies.combination import Combination

# These decide the layers. The other arguments are read when a fit starts.
_FIXED = ("strategy", "backbone", "backbones", "pretrained", "trainable_blocks", "views", "neck")


class AdapterOptions(TypedDict, total=False):
    """The arguments of `DomainAdapter`."""

    strategy: Strategy | list[Strategy] | None
    backbone: str | Backbone | list[Backbone | str] | nn.Module
    pretrained: bool | str | Path
    trainable_blocks: int | None
    views: Sequence[str]
    neck: Neck | None
    optimizer: OptimizerFactory | None
    lr: float | None
    backbone_lr_scale: float
    schedule: Callable[[float], float]
    label_smoothing: float
    cpu_bfloat16: bool | None


class DomainAdapter(LightningModule):
    """Trains a classifier on the source while strategies adapt it to the target.

    The defaults are the recipe of Chamarthi et al., 2024. The layers are built when a fit starts,
    since the classes come from the data.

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
        backbone_lr_scale: The backbone's learning rate as a fraction of that.
        schedule: Maps the fraction of a phase that is done to a factor on the learning rate.
        label_smoothing: The fraction of each source label that is spread over all classes.
        cpu_bfloat16: On a CPU with bfloat16 units, use them for a timm backbone's training passes
            where the Trainer would use float32. Weights, neck, head, losses and scoring stay in
            float32. It is off in Python, and on in a command that is given no precision.

    Attributes:
        predictor: The model itself, once it is built or loaded.
        predictions: After `trainer.predict`, a row for each target image in the input's order.
        latest_losses: The last training step's weighted losses, by name.
    """

    predictor: Predictor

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
        cpu_bfloat16: bool | None = None,
    ) -> None:
        super().__init__()
        check_at_least(0, trainable_blocks=trainable_blocks)
        if trainable_blocks is None and check_views(views) != ("plain",):
            raise InputError("Views belong to a frozen prefix. Set trainable_blocks, or omit them.")
        self.strategies = Combination(strategy)
        self.backbones, self.pretrained = as_backbones(backbone), pretrained
        self.trainable_blocks, self.views = trainable_blocks, check_views(views)
        self.neck = neck or self.strategies.neck() or Neck()
        self.optimizer, self.schedule = optimizer, schedule
        self.lr, self.backbone_lr_scale = lr, backbone_lr_scale
        self.label_smoothing, self.cpu_bfloat16 = label_smoothing, cpu_bfloat16
        self._check_training_settings()
        self._save_hyperparameters()
        self.predictions: pd.DataFrame | None = None
        self.latest_losses: dict[str, Tensor] = {}
        self._asked = {
            "backbones": list(map(described, self.backbones)),
            "trainable_blocks": trainable_blocks,
            "views": list(self.views),
            "neck": neck and asdict(neck),
        }
        self._target_size: int | None = None
        self._strategies_are_new = False
        self._settings: dict[str, object] = {}
        self._collectors: dict[int, scoring.Collector] = {}
        self.register_state_dict_post_hook(_describe_layers)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_match_described_layers)  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and "_asked" in vars(self):
            raise InputError(
                f"{name} decides the model's layers, so it cannot be set. Make a new DomainAdapter."
                " To keep the weights, use DomainAdapter.from_predictor(model.predictor, ...)."
            )
        super().__setattr__(name, value)  # type: ignore[arg-type]

    @property
    def lr(self) -> float | None:
        """The learning rate, which is also `hparams.lr`. A new value acts from the next step on."""
        return self.hparams.get("lr")

    @lr.setter
    def lr(self, lr: float | None) -> None:
        check_at_least(0, lr=lr)
        self.hparams["lr"] = plain(lr)

    def _check_training_settings(self) -> None:
        check_at_least(0, backbone_lr_scale=self.backbone_lr_scale)
        if not 0 <= self.label_smoothing < 1:
            raise InputError(f"label_smoothing must be in [0, 1), not {self.label_smoothing}.")

    def _save_hyperparameters(self, data: DomainDataModule | None = None) -> None:
        # Outside `__init__`, where Lightning would also collect the arguments, which hold modules.
        self.save_hyperparameters(settings.hyperparameters(self, data))

    # Making a model

    @classmethod
    def from_predictor(cls, predictor: Predictor, **options: Unpack[AdapterOptions]) -> Self:
        """Make a module around a trained model, to score it or to train it further.

        Args:
            predictor: The model. It is not copied, so a fit changes it.
            **options: The constructor's arguments. The predictor brings the layers.
        """
        model = cls(**options)
        model._use(predictor)
        model._warn_of_unused_neck()
        return model.train(predictor.training)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath | IO[bytes],
        map_location: MapLocation = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **options: Unpack[AdapterOptions],
    ) -> Self:
        """Load a model offline and without its strategy's code.

        Args:
            checkpoint_path: A file from `fit` or `adapt`, as a path, a URL or an open file.
            map_location: The device, in any form that `torch.load` takes. By default, the CPU.
            hparams_file: Must be `None`, since the checkpoint describes the model.
            strict: If false, missing and unexpected weights give a warning and not an error.
            weights_only: Ignored. Only plain data is ever loaded.
            **options: The constructor's arguments, such as a `strategy` to train further with. If
                the model was trained on your own module, pass one of its shape as `backbone`.

        Returns:
            The model, in evaluation mode.
        """
        if hparams_file is not None:
            raise InputError(
                "hparams_file cannot apply, since the checkpoint describes the model. "
                "Leave it out, and pass settings such as lr by name."
            )
        model = cls(**options)
        own, is_strict = model._own_modules(), strict is not False
        model._use(checkpoints.load_predictor(checkpoint_path, own, map_location, is_strict))
        model._warn_of_unused_neck()
        return model.eval()

    def build(self, data: DomainDataModule, encoder: Encoder | None = None) -> Self:
        """Create the layers that do not exist yet. `fit` does this by itself.

        Args:
            data: Gives the classes, the image size, the target's size, and the seed.
            encoder: Backbones that are already built, so that many runs load their weights once.
                This model trains a copy.

        Returns:
            This model.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(data.seed)
            if not self.is_built:
                classes, size = data.classes, data.image_size
                if encoder is None:
                    encoder = Encoder(self.backbones, self.pretrained, self.trainable_blocks, size)
                else:
                    encoder = encoder.copy()
                self._use(Predictor(encoder, classes, self.neck, self.views))
            target_size = len(data.target or ())
            if not self._strategies_are_new or target_size != self._target_size:
                self._set_up_strategies(target_size)
        return self

    def _use(self, predictor: Predictor) -> None:
        """Take a predictor as the model, and its architecture as this module's settings."""
        settings.check_none_overridden(self._asked, predictor.describe())
        self.predictor = predictor
        encoder = predictor.network.encoder
        vars(self).update(
            backbones=encoder.backbones,
            trainable_blocks=encoder.trainable_blocks,
            views=predictor.views,
            neck=predictor.neck,
        )
        self.to(predictor.device)
        self._save_hyperparameters()

    def _set_up_strategies(self, target_size: int) -> None:
        network = self.predictor.network
        context = Context(network.feature_width, network.head.out_features, target_size, network)
        for strategy in self.strategies.each():
            strategy.setup(context)
        self._target_size, self._strategies_are_new = target_size, True

    def _warn_of_unused_neck(self) -> None:
        if self._asked["neck"] is None and self.strategies.neck() not in (None, self.neck):
            warnings.warn(
                f"{' with '.join(self.strategies)} prescribes {self.strategies.neck()}, but the "
                f"model keeps its own neck, {self.neck}, since its head was trained on that. For a "
                "new neck and head, use DomainAdapter(strategy, backbone=model.backbone).",
                stacklevel=3,
            )

    def _own_modules(self) -> list[nn.Module]:
        return [one for one in self.backbones if isinstance(one, nn.Module)]

    # Using a model

    @property
    def is_built(self) -> bool:
        """Whether the layers exist: after `build`, the start of a fit, or loading."""
        return hasattr(self, "predictor")

    @property
    def backbone(self) -> nn.Module:
        """The timm model or your own module. For a list of backbones, a `ModuleList` of them."""
        if not self.is_built and len(self.backbones) == len(self._own_modules()) == 1:
            return self._own_modules()[0]
        return self._built_predictor().network.encoder.backbone

    @property
    def input_spec(self) -> InputSpec:
        """What this model needs from a `DomainDataModule`."""
        if self.is_built:
            spec = self.predictor.input_spec
        else:
            spec = InputSpec(views=() if self.trainable_blocks is None else self.views)
        return replace(
            spec,
            uses_target=any(one.uses_target for one in self.strategies.each()),
            uses_second_view=any(one.uses_second_view for one in self.strategies.each()),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Compute logits.

        Args:
            images: `uint8` pixels, shape (n, 3, side, side). For gradients with respect to them,
                give the same values, from 0 to 255, as floats.

        Returns:
            Shape (n, classes).
        """
        return self._built_predictor().logits(images)

    def features(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Compute the features that the head sees, in evaluation mode.

        Args:
            images: Paths or PIL images of any size, or one of them.

        Returns:
            A float32 tensor on the CPU, shape (n, feature_width).
        """
        return self._built_predictor().features(images)

    def _built_predictor(self) -> Predictor:
        if not self.is_built:
            raise InputError(
                "The model is untrained. Fit it, load a checkpoint, or call build(data)."
            )
        return self.predictor

    # Starting and ending a run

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

    @property
    def data(self) -> DomainDataModule:
        """The DataModule of the run in progress."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DomainDataModule):
            raise InputError("Pass a DomainDataModule, as in trainer.fit(model, data).")
        return data

    def configure_callbacks(self) -> list[Callback]:
        # The last hook on every rank before callbacks such as weight averaging copy the module.
        if self.trainer.state.fn == "fit":
            self.build(self.data)
        present = {type(callback) for callback in getattr(self.trainer, "callbacks", [])}
        ours = KeepRandomState, LossWatch, KeepBatchNorm
        return [kind() for kind in ours if kind not in present]

    def setup(self, stage: str) -> None:
        checkpoints.use_whole_writes(self.trainer)
        if stage == "fit":
            self.build(self.data)
        self._check_precision()
        if stage == "fit":
            self._prepare_to_train(self.data, self.trainer.strategy.root_device)

    def _check_precision(self) -> None:
        parts = self.predictor.float32_parts() if self.is_built else []
        if self.trainer.state.fn == "fit":
            parts += [
                f"{name}'s state" for name, one in self.strategies.items() if one.state_dict()
            ]
        check_weight_precision(self.trainer.precision, parts)

    def _prepare_to_train(self, data: DomainDataModule, device: torch.device) -> None:
        self._check_training_settings()
        splits, network = data.splits, self.predictor.network
        self._log_info(*describe(splits.summary))
        if self.predictor.is_calibrated:
            rank_zero_warn(
                "Training changes the model's scores, so its calibration and threshold are gone. "
                "It now predicts the most probable class. Use adapt for a calibrated model."
            )
        self.predictor.start_training(splits.trained_on)
        if not (self.training and self.predictor.training):
            self.train()
        network.encoder.use_layout_for(device)
        if network.needs_statistics:
            self.predictor.to(device)
            network.fit_statistics(data.weighted_source(self.input_spec))
        network.trains_in_bfloat16 = self.uses_bfloat16(device, self.trainer.precision)
        if network.trains_in_bfloat16:
            self._log_info(BFLOAT16_NOTICE)
        steps = run_length(self.trainer, data.steps_per_epoch)
        self.timeline = Timeline(self.strategies.phases, steps)
        self._settings = {}
        self._save_hyperparameters(data)

    def uses_bfloat16(self, device: torch.device, precision: str) -> bool:
        """Whether `cpu_bfloat16` takes effect on this machine."""
        return (
            bool(self.cpu_bfloat16)
            and (device.type, precision) == ("cpu", "32-true")
            and self.trainable_blocks != 0
            and not self._own_modules()
            and has_bfloat16_units()
        )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        network, timeline, schedule = self.predictor.network, self.timeline, self.schedule
        # Lightning cannot clip gradients that a fused optimiser unscales itself.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        new_layers = [network.neck, network.head, self.strategies]
        optimizer = build_optimizer(
            self.optimizer, network.encoder, new_layers, self.lr, self.backbone_lr_scale, fused
        )
        scheduler = LambdaLR(optimizer, lambda step: timeline.lr_factor(step, schedule))
        current = settings.training_settings(self, optimizer, self.data)
        settings.check_same_settings(self._settings, current)
        self._settings, self._scheduled_lr = current, self.lr
        is_ddp = isinstance(self.trainer.strategy, DDPStrategy)
        self._idle = IdleParameters(self) if is_ddp else None
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def teardown(self, stage: str) -> None:
        if self.trainer.precision == "bf16-true":
            self.float()  # Or the next run, and any export, would stay in bfloat16.

    def _log_info(self, *lines: str) -> None:
        if self.trainer.is_global_zero:
            log_info(*lines)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        if watch := LossWatch.of(self.trainer):
            watch.check(self.trainer)
        checkpoint[checkpoints.KEY] = checkpoints.header(self._built_predictor())
        checkpoint[settings.SETTINGS_KEY] = self._settings
        # They are for loggers. `LightningCLI` would take them for the constructor's arguments.
        for key in (self.CHECKPOINT_HYPER_PARAMS_KEY, self.CHECKPOINT_HYPER_PARAMS_NAME):
            checkpoint.pop(key, None)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self.trainer.state.fn != "fit":
            self._use(checkpoints.restore_predictor(checkpoint, self._own_modules()))
            self._check_precision()
            checkpoint["state_dict"] = self.state_dict()
            return
        header, current = checkpoints.stored_header(checkpoint), self.state_dict()
        if "optimizer_states" not in checkpoint:
            raise InputError(
                "This checkpoint holds only a model, so it cannot be resumed. Omit it."
            )
        settings.check_same_architecture(header, self.predictor.describe())
        checkpoint["state_dict"] = checkpoints.stored_weights(checkpoint, self.predictor, current)
        settings.check_same_shapes(checkpoint["state_dict"], current)
        self._settings = checkpoint.get(settings.SETTINGS_KEY, {})
        for encoder in (module for module in self.modules() if isinstance(module, Encoder)):
            encoder.class_token_only = header["class_token_only"]

    # Training

    def on_train_start(self) -> None:
        self._strategies_are_new = False

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        seed_step(self.device, batch.seed)
        if self.lr is not None and self.lr != self._scheduled_lr:
            encoder, self._scheduled_lr = self.predictor.network.encoder, self.lr
            change_learning_rate(self.lr_schedulers(), encoder, self.lr, self.backbone_lr_scale)
        phase, progress, is_first = self.timeline.at(self.global_step)
        starts_phase = is_first and batch_idx % self.trainer.accumulate_grad_batches == 0
        starts_epoch = batch.number % self.trainer.num_training_batches == 0
        for strategy in self.strategies.each():
            strategy.progress = progress
        if starts_phase or starts_epoch:
            broadcast_buffers(self)
            survey = Survey(
                cache(lambda: self._survey(self.data.splits.unlabelled)),
                cache(lambda: self._survey(self.data.splits.validation)),
            )
            for strategy in self.strategies.each():
                if starts_phase:
                    strategy.start_phase(phase, self.predictor.network)
                if starts_epoch or phase.adapts:
                    strategy.start_epoch(survey)

    def _survey(self, images: ImageSet) -> Outputs:
        if not len(images):
            raise InputError("There are no held-out images. Raise validation_share above 0.")
        batch_size = 2 * self.data.batch_size
        return scoring.outputs_of(self.predictor, images, batch_size, True, self.trainer)

    def training_step(self, batch: Batch) -> Tensor:
        phase = self.timeline.at(self.global_step).phase
        source, target = self._run_network(batch, phase.adapts)
        losses = {} if target is None else self.strategies.losses(source, target)
        if phase.supervised:
            each = F.cross_entropy(
                source.logits.float(),
                batch.source.labels,
                reduction="none",
                label_smoothing=self.label_smoothing,
            )
            losses["classification"] = (each * self.strategies.source_weights(source)).mean()
        total = torch.stack(list(losses.values())).sum()
        self.latest_losses = {name: loss.detach() for name, loss in losses.items()}
        logged = {"train/loss": total, **{f"train/{name}": x for name, x in losses.items()}}
        self.log_dict(logged, batch_size=len(source.logits))
        return self._idle.include(total) if self._idle else total

    def _run_network(self, batch: Batch, adapts: bool) -> tuple[Outputs, Outputs | None]:
        network, source, target = self.predictor.network, batch.source, batch.target
        if target is None or not adapts:
            return _outputs(source, *network(source.images)), None
        source_network = self.strategies.source_network(network)
        if source_network is not network:
            return (
                _outputs(source, *source_network(source.images)),
                _outputs(target, *network(target.images)),
            )
        # Both domains in one batch, so that they share BatchNorm's statistics, as in the study.
        features, logits = network(torch.cat([source.images, target.images]))
        n = len(source.images)
        return (
            _outputs(source, features[:n], logits[:n]),
            _outputs(target, features[n:], logits[n:]),
        )

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._idle:
            self._idle.clear_gradients()
        if not self.timeline.at(self.global_step).phase.supervised:
            self.predictor.network.head.zero_grad(set_to_none=True)

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer | LightningOptimizer,
        optimizer_closure: Callable[[], object] | None = None,
    ) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        for strategy in self.strategies.each():
            strategy.after_step(self.predictor.network)

    def on_train_epoch_end(self) -> None:
        broadcast_buffers(self)

    # Scoring: each image counts once, in float32, on any number of devices.

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            loaders = self.trainer.val_dataloaders
            for loader in loaders if isinstance(loaders, list) else [loaders]:
                scoring.images_of(loader, self._built_predictor())
        self._collectors = {}
        broadcast_buffers(self)

    def validation_step(self, batch: Samples, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._collect(batch, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        try:
            found = self._gathered()
        except DivergedError:
            if LossWatch.of(self.trainer):
                raise
            return  # The learning rate finder, which is meant to diverge, has set callbacks aside.
        source = next((outputs for outputs in found if outputs.labels is not None), None)
        target = next((outputs for outputs in found if outputs.labels is None), None)
        self._log_scores("val", validation_scores(self.predictor, source, target))

    def on_test_start(self) -> None:
        loader, self._collectors = self.trainer.test_dataloaders, {}
        scoring.images_of(loader, self._built_predictor())
        self._log_info(*describe(loader.splits.summary[-1:]))  # type: ignore[union-attr]

    def test_step(self, batch: Samples, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._collect(batch)

    def on_test_epoch_end(self) -> None:
        outputs, _, warning = self._screened(self.trainer.test_dataloaders)
        if scores := labelled_scores(self.predictor, outputs.logits, outputs.labels, warning):
            self._log_scores("target", scores)
        else:
            rank_zero_warn("No target image has a label to score. Use predict for predictions.")

    def on_predict_start(self) -> None:
        self._collectors, self.predictions = {}, None
        scoring.images_of(self.trainer.predict_dataloaders, self._built_predictor(), False)

    def predict_step(self, batch: Samples, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The batch's probabilities. Afterwards, `predictions` has the table of all images."""
        return self._collect(batch).logits.softmax(1)

    def on_predict_epoch_end(self) -> None:
        outputs, images, warning = self._screened(self.trainer.predict_dataloaders)
        self.predictions = self.predictor.table(list(images.names), outputs.logits, warning)

    def _collect(self, batch: Samples, loader: int = 0) -> Outputs:
        outputs = scoring.scored(self.predictor, batch)
        self._collectors.setdefault(loader, scoring.Collector()).add(outputs)
        return outputs

    def _gathered(self) -> list[Outputs]:
        collectors, self._collectors = self._collectors, {}
        return [collector.gather(self.trainer) for collector in collectors.values()]

    def _screened(self, loader: object) -> tuple[Outputs, ImageSet, Tensor]:
        """The outputs for one loader, their images, and the number of each one's warning."""
        (outputs,) = self._gathered()
        images = scoring.matching(scoring.images_of(loader, self.predictor, False), outputs)
        return outputs, images, scoring.warnings_of(self.predictor, images)

    def _log_scores(self, prefix: str, scores: dict[str, float]) -> None:
        # Every rank has the same values, so their maximum is exact.
        named = {f"{prefix}/{name}": value for name, value in scores.items()}
        self.log_dict(named, sync_dist=True, reduce_fx="max")


def _outputs(samples: Samples, features: Tensor, logits: Tensor) -> Outputs:
    return Outputs(features, logits, **samples._asdict())


# A state dict describes its layers in torch's metadata. The main process of `ddp_spawn` gets
# nothing else back, and has neither built the layers nor seen the data.


def _describe_layers(
    model: DomainAdapter, _state: object, _prefix: str, metadata: dict[str, object]
) -> None:
    if model.is_built:
        metadata[checkpoints.KEY] = checkpoints.header(model.predictor)
        metadata["target_size"] = model._target_size


def _match_described_layers(
    model: DomainAdapter, _state: object, _prefix: str, metadata: Checkpoint, *_more: object
) -> None:
    if (header := metadata.get(checkpoints.KEY)) is None:
        if not model.is_built:
            raise InputError("The model has no layers to load into. Call build(data) first.")
    elif model.is_built:
        model.predictor.adopt(header)
    else:
        model._use(checkpoints.blank_predictor(header, model._own_modules()))
    if (size := metadata.get("target_size")) not in (None, model._target_size):
        with torch.random.fork_rng(devices=[]):
            model._set_up_strategies(size)
    model._strategies_are_new = False
