"""`fit`, `validate`, `test` and `predict`, on `LightningCLI`."""

import json
import logging
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from lightning.pytorch.cli import LightningCLI

from dermadapt.cli.arguments import add_classes, add_reading
from dermadapt.cli.terminal import show
from dermadapt.data.datamodule import DomainDataModule
from dermadapt.errors import InputError
from dermadapt.files import ResultFile, write_table
from dermadapt.model.adapter import DomainAdapter
from dermadapt.workflows.configs import ConfigParser, complete_training, explained, make_importable


def run_lightning(arguments: list[str]) -> int:
    """Parse a Lightning command, and run it."""
    make_importable(Path.cwd())
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)
    _Commands(
        DomainAdapter,
        DomainDataModule,
        args=_spelled_out(arguments),
        parser_class=ConfigParser,
        parser_kwargs={"prog": "dermadapt"},
        seed_everything_default=0,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
        save_config_kwargs={"overwrite": True},
    )
    return 0


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: For seamless" not in record.getMessage()


def _spelled_out(arguments: list[str]) -> list[str]:
    """Let `--seed 1` and `--classes a b` mean here what they mean to the other commands."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, argument_default=SUPPRESS)
    add_classes(parser)
    add_reading(parser)
    short, rest = parser.parse_known_args(arguments)
    spelled = (json.dumps(v) if isinstance(v, list) else v for v in vars(short).values())
    return [*rest, *(f"--data.{k}={v}" for k, v in zip(vars(short), spelled, strict=True))]


class _Commands(LightningCLI):
    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.add_argument("--out", type=str, default="predictions.csv", help="For predict.")
        parser.add_argument("--overwrite", action="store_true", help="Let predict replace --out.")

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
            inputs = [config.ckpt_path, config.data.source, config.data.target]
            self.result = ResultFile(config.out, config.overwrite, inputs)

    def instantiate_classes(self) -> None:
        with explained():
            super().instantiate_classes()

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

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            with self.result.writing() as scratch:
                write_table(scratch, pl_module.predictions)
            show(f"Wrote {self.result.path}")
