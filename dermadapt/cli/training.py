"""`fit`, `validate`, `test` and `predict`, on `LightningCLI`."""

import logging
import os
from itertools import count
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from lightning.pytorch.cli import LightningCLI, SaveConfigCallback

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
        )

    def add_arguments_to_parser(self, parser: Any) -> None:
        if self.arguments.words[0] == "predict":
            parser.add_argument("--out", type=str, default="predictions.csv", help="A CSV file.")
            parser.add_argument("--overwrite", action="store_true", help="Replace --out.")

    def _parse_ckpt_path(self) -> None:
        """A checkpoint has no say in the settings, or in what is imported."""

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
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

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        if self.subcommand != "fit" and config["logger"] is None:
            config["logger"] = False
        if self.subcommand == "predict":
            callbacks.append(_PredictionWriter(self.result))
        given = (
            config["callbacks"] if isinstance(config["callbacks"], list) else [config["callbacks"]]
        )
        has_bar = any(isinstance(callback, ProgressBar) for callback in given)
        if config["enable_progress_bar"] is not False and not has_bar and not config["barebones"]:
            callbacks.append(_Bar())
        return super()._instantiate_trainer(config, callbacks)

    def after_fit(self) -> None:
        path = getattr(self.trainer.checkpoint_callback, "best_model_path", "")
        if path and self.trainer.is_global_zero:
            show(f"Checkpoint: {path}")


class _SaveConfig(SaveConfigCallback):
    """Saves the config under a free name. Without a logger, its folder is the user's own."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir or ""
        names = (f"config-v{number}.yaml" if number else "config.yaml" for number in count())
        self.config_filename = next(n for n in names if not os.path.lexists(Path(folder, n)))
        self.overwrite = "://" in folder
        super().setup(trainer, pl_module, stage)
        if trainer.is_global_zero:
            show(f"Config: {os.path.join(folder, self.config_filename)}")


class _Bar(RichProgressBar):
    def _get_train_description(self, current_epoch: int) -> str:
        # Lightning shows "Epoch 1/-2" for a run whose length is in steps.
        return super()._get_train_description(current_epoch).replace("/-2", "")

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        return {name: value for name, value in metrics.items() if name != "v_num"}


class _PredictionWriter(Callback):
    def __init__(self, result: ResultFile) -> None:
        self.result = result

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, DomainAdapter) and pl_module.data.target is not None
        self.result.protect(list(pl_module.data.target.rows["path"]))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            with self.result.writing() as scratch:
                write_table(scratch, pl_module.predictions)
            show(f"Wrote {self.result.path}")
