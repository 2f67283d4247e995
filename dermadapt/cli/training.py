"""`fit`, `validate`, `test` and `predict`, on `LightningCLI`."""

import logging
import os
from itertools import count
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from lightning.pytorch.cli import (
    ArgsType,
    LightningArgumentParser,
    LightningCLI,
    SaveConfigCallback,
)

from dermadapt.cli.options import Arguments
from dermadapt.cli.terminal import show
from dermadapt.data.datamodule import DomainDataModule
from dermadapt.errors import InputError
from dermadapt.files import ResultFile, write_table
from dermadapt.model.adapter import DomainAdapter
from dermadapt.workflows.configs import ConfigParser, complete_training, explained, make_importable
from dermadapt.workflows.training import interruptible


def run_lightning(arguments: list[str]) -> int:
    """Parse a Lightning command, and run it."""
    make_importable(Path.cwd())
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)
    with interruptible():
        _Commands(Arguments.read(arguments))
    return 0


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: For seamless" not in record.getMessage()


class _Commands(LightningCLI):
    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        super().__init__(
            DomainAdapter,
            DomainDataModule,
            args=arguments.words,
            parser_class=ConfigParser,
            parser_kwargs={"prog": "dermadapt"},
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=_SaveConfig,
            save_config_kwargs={"save_to_log_dir": False},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.arguments.words[0] == "predict":
            parser.add_argument("--out", type=str, default="predictions.csv", help="A CSV file.")
            parser.add_argument("--overwrite", action="store_true", help="Replace --out.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        # Lightning would next read settings from the checkpoint and import the classes they name.
        self.checkpoint = self.config[self.config.subcommand].pop("ckpt_path")

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        config.ckpt_path = self.checkpoint
        if self.subcommand == "fit":
            complete_training(config)
            return
        self.save_config_callback = None
        if config.ckpt_path is None:
            raise InputError(f"{self.subcommand} needs a trained model. Give it with --ckpt_path.")
        if self.subcommand == "predict":
            inputs = [
                config.ckpt_path,
                config.data.source,
                config.data.target,
                self.arguments.configs,
            ]
            self.result = ResultFile(config.out, config.overwrite, inputs)

    def instantiate_classes(self) -> None:
        with explained():
            super().instantiate_classes()
        assert self.subcommand is not None
        self.arguments.refuse_unused(self.subcommand, self.config[self.subcommand], self.model)

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        settings = self.config_init[self.subcommand].trainer
        given = settings.callbacks or []
        callbacks = [*given] if isinstance(given, list) else [given]
        if self.subcommand != "fit" and settings.logger is None:
            kwargs["logger"] = False
        if self.subcommand == "predict":
            callbacks.append(_PredictionWriter(self.result))
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if settings.enable_progress_bar is not False and not has_bar and not settings.barebones:
            callbacks.append(_Bar())
        return super().instantiate_trainer(**kwargs, callbacks=callbacks)

    def after_fit(self) -> None:
        path = getattr(self.trainer.checkpoint_callback, "best_model_path", "")
        if path and self.trainer.is_global_zero:
            show(f"Checkpoint: {path}")


class _SaveConfig(SaveConfigCallback):
    """Saves the config as UTF-8 under a free name. Without a logger, the folder is the user's."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = trainer.log_dir or ""  # Every rank must ask, since the answer is broadcast.
        super().setup(trainer, pl_module, stage)

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        storage = get_filesystem(self.folder)
        names = (f"config-v{number}.yaml" if number else "config.yaml" for number in count())
        paths = (os.path.join(self.folder, name) for name in names)
        path = next(path for path in paths if not storage.lexists(path))
        storage.makedirs(self.folder, exist_ok=True)
        storage.pipe_file(path, self.parser.dump(self.config, skip_unset=False).encode())
        show(f"Config: {path}")


class _Bar(RichProgressBar):
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        # Lightning shows "Epoch 1/-2" for a run whose length is in steps.
        if trainer.max_epochs == -1 and self.progress and self.train_progress_bar_id is not None:
            title = f"Epoch {trainer.current_epoch}".ljust(len(self.validation_description))
            self.progress.update(self.train_progress_bar_id, description=title)

    def get_metrics(
        self, trainer: Trainer, pl_module: LightningModule
    ) -> dict[str, int | str | float | dict[str, float]]:
        metrics = super().get_metrics(trainer, pl_module)
        return {name: value for name, value in metrics.items() if name != "v_num"}


class _PredictionWriter(Callback):
    def __init__(self, result: ResultFile) -> None:
        self.result = result

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, DomainAdapter)
        if (target := pl_module.data.target) is not None:
            self.result.protect(list(target.rows["path"]))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            with self.result.writing() as scratch:
                write_table(scratch, pl_module.predictions)
            show(f"Wrote {self.result.path}")
