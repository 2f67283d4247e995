"""Reads YAML configs, and turns the parser's complaints into one clear error."""

import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser

from dermadapt.errors import InputError, short_list
from dermadapt.files import StrPath, existing
from dermadapt.model.schedules import STUDY_EPOCHS
from dermadapt.strategies.combination import built_in
from dermadapt.text import read_text

T = TypeVar("T")
Settings = dict[str, Any]
"""A config or one of its sections, before its types are checked."""


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them, and refuses a repeated key.

    To PyYAML, `12:00:00` is 43200, `010` is 8, `1e-3` is text, and the last of two keys wins.
    """

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := sorted({key for key in keys if keys.count(key) > 1}):
            raise yaml.YAMLError(f"{short_list(repeated)} is given twice")
        return super().construct_mapping(node, deep)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    if ":" in node.value:
        return str(node.value)
    return int(node.value) if node.value.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_YAML = "tag:yaml.org,2002:"
_Loader.add_constructor(f"{_YAML}int", _integer)
_Loader.add_constructor(f"{_YAML}timestamp", lambda _loader, node: node.value)
_Loader.add_implicit_resolver(
    f"{_YAML}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: StrPath) -> Settings:
    """A config's settings. Python files beside it become importable by `class_path`."""
    file = existing(path)
    try:
        config = yaml.load(read_text(file), _Loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(
            f"{path} is not valid YAML: {cause}. Use plain spaces and no tabs, "
            "and put Windows paths in single quotes."
        ) from error
    if not isinstance(config, dict | None):
        raise InputError(f"{path} must hold settings, as lines of `name: value`.")
    make_importable(file.parent)
    return config or {}


def make_importable(folder: Path) -> None:
    """Let a `class_path` find the user's files. Installed packages keep their precedence."""
    if (name := str(folder.absolute())) not in sys.path:
        sys.path.append(name)


class ConfigParser(LightningArgumentParser):
    """Lightning's parser, with errors that give the cause and no page of usage."""

    def validate(self, namespace: Namespace, *more: Any, **options: Any) -> None:
        """Also refuse a setting that was left blank, which would pass as `None` for any type."""
        super().validate(namespace, *more, **{**options, "skip_unset": False})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise an `InputError`."""
        raise InputError(_condensed(message)) from ex


def _condensed(message: str) -> str:
    if blank := re.match(r'.*key "([\w.]+)".* value: None$', message, re.DOTALL | re.MULTILINE):
        return f"{blank[1]} has no value. Give it one, or remove its line."
    # For a setting that takes several types, the parser lists why each of them did not fit.
    lines = [line.strip(" -:") for line in message.splitlines()]
    noise = r"Does not validate|Subtypes|Errors|Given value type|Expected a <class|Problem with|$"
    cause = ": ".join(dict.fromkeys(line for line in lines if not re.match(noise, line)))[:600]
    if "model.strategy" in message and re.search("import path|No module|no attribute", message):
        return (
            f"Unknown strategy. Choose from {short_list(built_in(), 30)}, or give your own class "
            f"as my_file.MyStrategy, with my_file.py here or beside the config. ({cause})"
        )
    kinds = dict.fromkeys(
        re.findall(r"Expected a <class '(str|int|float|bool|list|dict)'", message)
    )
    expected = f" Expected {' or '.join(kinds)}." if kinds else ""
    if "str" in kinds and re.search(r"Given value type: <class '(bool|int|float)'", message):
        expected += " Put text such as no or 2024 in quotes."
    return f"{cause.rstrip('.')}.{expected} See --help for the settings."


def parse_as(kind: type[T], settings: Settings) -> T:
    """Build a dataclass from a config's settings, checking their names and types."""
    parser = ConfigParser(default_env=False)
    parser.add_class_arguments(kind, fail_untyped=False)
    with explained():
        return kind(**vars(parser.instantiate(parser.parse_object(settings))))


def complete_training(config: Namespace) -> None:
    """Fill in what the parsed `trainer` section of `fit` or a benchmark leaves unsaid."""
    if config.trainer.max_epochs is None and config.trainer.max_steps == -1:
        config.trainer.max_epochs = STUDY_EPOCHS
    # A Trainer does not remember whether float32 was asked for or is only its default.
    if str(config.trainer.precision) in ("32", "32-true"):
        config.model.cpu_bfloat16 = False
    elif config.model.cpu_bfloat16 is None:
        config.model.cpu_bfloat16 = True


@contextmanager
def explained() -> Iterator[None]:
    """Report a constructor's refusal of its settings as the user's error."""
    try:
        yield
    except InputError:
        raise
    except (MisconfigurationException, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise InputError(str(cause if isinstance(cause, InputError) else error)) from error
