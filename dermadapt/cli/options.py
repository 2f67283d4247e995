"""Prepares the arguments of `fit`, `validate`, `test` and `predict`, and refuses unused ones."""

import json
from argparse import SUPPRESS, ArgumentParser
from dataclasses import dataclass
from pathlib import Path

import yaml
from jsonargparse import Namespace

from dermadapt.cli.arguments import add_classes, add_reading
from dermadapt.errors import InputError
from dermadapt.model.adapter import DomainAdapter
from dermadapt.model.checkpoint import read_checkpoint
from dermadapt.model.settings import SETTINGS_KEY
from dermadapt.workflows.configs import read_yaml

_SECTIONS = ("model", "data", "trainer")
_TRAINING = [
    *("model.strategy", "model.pretrained", "model.optimizer", "model.lr", "model.schedule"),
    *("model.backbone_lr_scale", "model.label_smoothing", "model.cpu_bfloat16"),
    *("data.steps_per_epoch", "data.augment", "data.balance"),
]
_TRAINING += [
    *("trainer.max_epochs", "trainer.min_epochs", "trainer.max_steps", "trainer.min_steps"),
    *("trainer.max_time", "trainer.limit_train_batches", "trainer.accumulate_grad_batches"),
    *("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm", "trainer.sync_batchnorm"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch"),
    *("trainer.num_sanity_val_steps", "trainer.reload_dataloaders_every_n_epochs"),
    *("trainer.enable_checkpointing", "trainer.enable_model_summary"),
]
_VALIDATION = ["data.validation_share", "data.max_per_class", "data.max_target"]
_VALIDATION += ["trainer.limit_val_batches", "trainer.overfit_batches"]
_TEST, _PREDICT = "trainer.limit_test_batches", "trainer.limit_predict_batches"
_UNUSED = {
    "validate": [*_TRAINING, _TEST, _PREDICT],
    "test": [*_TRAINING, *_VALIDATION, _PREDICT],
    "predict": [*_TRAINING, *_VALIDATION, _TEST, "data.fold", "data.folds"],
}


@dataclass(frozen=True)
class Arguments:
    """A command line, ready for `LightningCLI`.

    Attributes:
        words: The arguments, with short options spelled out and each config file as its contents.
        typed: The options that were given on the command line itself, without their dashes.
        configs: The config files.
    """

    words: list[str]
    typed: list[str]
    configs: list[Path]

    @classmethod
    def read(cls, given: list[str]) -> "Arguments":
        """Read config files here, since the parser's own reader takes only UTF-8 and YAML 1.1."""
        words = _spelled_out(given)
        typed = [word[2:].partition("=")[0].rstrip("+") for word in words if word.startswith("--")]
        if given[0] != "predict" and {"out", "overwrite"} & set(typed):
            raise InputError(
                "Only predict takes --out and --overwrite. For a folder of logs and checkpoints, "
                "use --trainer.default_root_dir. For a file of predictions, use classify."
            )
        configs: list[Path] = []
        for place, word in enumerate(words):
            option, equals, value = word.partition("=")
            is_config = option == "-c" or (len(option) > 4 and "--config".startswith(option))
            if is_config or (option.removeprefix("--") in _SECTIONS and word.startswith("--")):
                at = place if equals else min(place + 1, len(words) - 1)
                value = value if equals else words[at]
                if not value.lstrip().startswith(("{", "-")):
                    text = _contents(Path(value), given[0], configs)
                    words[at] = f"{option}={text}" if equals else text
        return cls(words, typed, configs)

    def refuse_unused(self, command: str, config: Namespace, model: DomainAdapter) -> None:
        """Refuse a typed option that would do nothing, unless it is true of the checkpoint.

        A config file may hold such settings, since one file serves all four commands.
        """
        idle = "data.folds" if config.data.fold is None else "data.validation_share"
        if idle in self.typed and command != "predict":
            pair = "needs" if config.data.fold is None else "has no effect beside"
            raise InputError(f"--{idle} {pair} --data.fold. Leave it out, or change that.")
        for option in self.typed:
            name = ".".join(option.split(".")[:2])
            if command == "fit" and name in (_TEST, _PREDICT):
                raise InputError(f"--{option} has no effect on fit. Leave it out.")
            if name not in _UNUSED.get(command, ()):
                continue
            value = list(model.strategies) if name == "model.strategy" else config[name]
            if name.startswith(("model.pretrained", "trainer.")) and value in (False, None):
                continue  # It asks for something not to happen, and that does not happen.
            if _trained_with(config.ckpt_path).get(option, ...) != value:
                raise InputError(
                    f"--{option} has no effect on {command}, which uses the checkpoint as it was "
                    "trained. Leave it out, or give it to fit."
                )


def _trained_with(path: str) -> dict[str, object]:
    """The options that a checkpoint records, with their values."""
    checkpoint = read_checkpoint(path, mmap=True)
    epochs, steps = checkpoint.get("epoch", -1) + 1, checkpoint.get("global_step")
    length = {"trainer.max_epochs": epochs, "trainer.max_steps": steps}
    return {**length, **checkpoint.get(SETTINGS_KEY, {})}


def _spelled_out(arguments: list[str]) -> list[str]:
    """Let `--seed 1` and `--classes a b` mean here what they mean to the other commands."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, argument_default=SUPPRESS)
    add_classes(parser)
    add_reading(parser)
    short, rest = parser.parse_known_args(arguments)
    spelled = (json.dumps(v) if isinstance(v, list | dict) else v for v in vars(short).values())
    return [*rest, *(f"--data.{k}={v}" for k, v in zip(vars(short), spelled, strict=True))]


def _contents(file: Path, command: str, read: list[Path]) -> str:
    """A config as one YAML mapping. Each file that it takes is added to `read`."""
    read.append(file)
    if not (settings := read_yaml(file)):
        raise InputError(f"{file} is empty. Add settings to it, or leave --config out.")
    for section in _SECTIONS:
        if isinstance(name := settings.get(section), str):
            read.append(file.expanduser().parent / name)
            settings[section] = read_yaml(read[-1])
        elif name is None:  # A heading with no lines below it.
            settings.pop(section, None)
    if command != "predict":
        # The configs that `fit` saved with its first checkpoints list these defaults of `predict`.
        defaults = {"out": "predictions.csv", "overwrite": False}
        settings = {
            key: value for key, value in settings.items() if defaults.get(key, ...) != value
        }
    return yaml.safe_dump(settings, default_flow_style=True, sort_keys=False)
