"""A benchmark's config, checked and put into one form."""

import inspect
import json
import os
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from jsonargparse import Namespace
from lightning import Trainer

from dermadapt.data.datamodule import DomainDataModule
from dermadapt.devices import Device, parse_device, trainer_device
from dermadapt.errors import InputError, check_at_least, short_list
from dermadapt.model.adapter import DomainAdapter
from dermadapt.workflows.configs import ConfigParser, Settings, complete_training, explained

T = TypeVar("T")
SECTIONS = ("model", "data", "trainer")
CRITERIA = ("source", "likelihood", "information", "density", "weighted", "agreement")
_AXES = {"source", "target", "seed", "fold", "folds"}


@dataclass
class GridConfig:
    """The keys of a benchmark's YAML. `docs/benchmark.md` explains each."""

    source: list[str] | str
    targets: list[str] | dict[str, str] | str
    methods: list[Any]
    folds: int = 5
    seeds: list[int] = field(default_factory=lambda: [0])
    backbones: list[str] | Settings | None = None
    target_sizes: list[int | None] = field(default_factory=lambda: [None])
    criterion: str = "source"
    model: Settings | None = None
    data: Settings | None = None
    trainer: Settings | None = None
    executor: Settings | None = None

    def __post_init__(self) -> None:
        check_at_least(1, folds=self.folds)
        for name in ("targets", "methods", "seeds", "target_sizes"):
            if not getattr(self, name):
                raise InputError(f"The benchmark's {name} is empty. List at least one.")
        if self.backbones is not None and not self.backbones:
            raise InputError("The benchmark's backbones is empty. List one, or leave it out.")
        if "strategy" in (self.model or {}):
            raise InputError("List strategies under methods, not under model.")
        check_at_least(0, seeds=min(self.seeds))
        check_at_least(1, target_sizes=min(1 if n is None else n for n in self.target_sizes))
        if self.criterion not in CRITERIA:
            raise InputError(
                f"criterion must be one of {short_list(CRITERIA, 9)}, not {self.criterion}."
            )

    @property
    def is_remote(self) -> bool:
        """Whether the runs go to a cluster, whose devices cannot be known here."""
        return (self.executor or {}).get("cluster") == "slurm"

    @property
    def device(self) -> str:
        """The device that the `trainer` section names, or `auto`."""
        trainer = self.trainer or {}
        kind, numbers = trainer.get("accelerator"), trainer.get("devices")
        if kind == "cuda" and isinstance(numbers, list) and len(numbers) == 1:
            return f"cuda:{numbers[0]}"
        return kind if kind in ("cpu", "cuda", "mps") else "auto"

    def on(self, device: Device) -> "GridConfig":
        """This grid with its `trainer` section on that device, unless that is `auto`."""
        if device == "auto":
            return self
        return replace(
            self, trainer={**(self.trainer or {}), **trainer_device(parse_device(device))}
        )

    def named_targets(self) -> dict[str, str]:
        """Each target under its name, which is its file's unless the config gives one."""
        if isinstance(self.targets, dict):
            return self.targets
        paths = [self.targets] if isinstance(self.targets, str) else self.targets
        return _unique([(Path(path).stem, path) for path in paths], "targets as `name: path`")

    def variants(self) -> list["Variant"]:
        """Every method on every backbone."""
        backbones: dict[str | None, object] = {None: None}
        if isinstance(self.backbones, list):
            backbones = {name: name for name in self.backbones}
        elif self.backbones:
            backbones = dict(self.backbones.items())
        methods = _unique([_method(entry) for entry in self.methods], "each method a `name`")
        return [
            self._variant(name, own, label, backbone)
            for label, backbone in backbones.items()
            for name, own in methods.items()
        ]

    def _variant(self, name: str, own: Settings, label: str | None, backbone: object) -> "Variant":
        sections = {s: {**(getattr(self, s) or {}), **(own.get(s) or {})} for s in SECTIONS}
        sections["model"]["strategy"] = own["strategy"]
        if label is not None:
            if "backbone" in (own.get("model") or {}):
                raise InputError(f"{name} has its own backbone. Leave out that, or backbones.")
            sections["model"]["backbone"] = backbone
        if taken := _AXES & set(sections["data"]):
            raise InputError(f"Set {short_list(taken)} at the top of the config, not under data.")
        if self.folds > 1 and "validation_share" in sections["data"]:
            raise InputError(
                "Folds set the validation images. Omit validation_share, or set folds: 1."
            )
        if any(self.target_sizes) and sections["data"].get("max_target") is not None:
            raise InputError("target_sizes takes the place of data.max_target. Leave one out.")
        devices = sections["trainer"].get("devices", 1)
        if (len(devices) if isinstance(devices, list) else devices) != 1:
            raise InputError("A benchmark's run takes one device. Set executor.workers instead.")
        complete_training(parsed := _parser().parse_object(sections))
        return Variant(name, label or _backbone_name(self.model or {}), parsed)


@dataclass(frozen=True, eq=False)
class Variant:
    """One method on one backbone, with the `model`, `data` and `trainer` sections that make it."""

    method: str
    backbone: str
    config: Namespace

    def build(self) -> tuple[DomainAdapter, Settings, Settings]:
        """A fresh model, and the arguments of its DataModule and its Trainer."""
        with explained():
            built = _parser().instantiate(self.config)
        defaults = _defaults().trainer
        trainer = {k: v for k, v in vars(built.trainer).items() if v != defaults[k]}
        return built.model, vars(built.data), trainer

    @cached_property
    def inputs(self) -> str:
        """A key that is the same for variants that need the same pixels and frozen features."""
        names = ("backbone", "pretrained", "trainable_blocks", "views")
        return repr([self.config.data, *(self.config.model[name] for name in names)])

    @cached_property
    def settings(self) -> Settings:
        """All that can change a result, defaults included, as plain data."""
        settings = json.loads(json.dumps(_with_text_keys(self.config), default=_spelled))
        del settings["data"]["num_workers"]
        del settings["trainer"]["accelerator"], settings["trainer"]["devices"]
        return {section: settings[section] for section in SECTIONS}


def _with_text_keys(value: object) -> object:
    """Namespaces as dicts, with keys that can be sorted."""
    if isinstance(value, Namespace | dict):
        items = (vars(value) if isinstance(value, Namespace) else value).items()
        return {str(key): _with_text_keys(item) for key, item in items}
    return list(map(_with_text_keys, value)) if isinstance(value, list | tuple) else value


def _spelled(value: object) -> str:
    """A setting that JSON cannot hold, as text that identifies it. Other objects are refused."""
    if isinstance(value, os.PathLike | timedelta):
        return str(value)
    name = getattr(value, "__qualname__", "<object>")
    if "<" in name or inspect.ismethod(value):
        raise InputError(
            f"A benchmark cannot tell {value!r:.60} from another object. "
            "Give a class by its class_path and init_args, and a function by its import path."
        )
    return f"{value.__module__}.{name}"


@cache
def _parser() -> ConfigParser:
    parser = ConfigParser(default_env=False)
    parser.add_class_arguments(DomainAdapter, "model", fail_untyped=False, sub_configs=True)
    parser.add_class_arguments(DomainDataModule, "data", skip={*_AXES}, instantiate=False)
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False)
    return parser


@cache
def _defaults() -> Namespace:
    return _parser().get_defaults()


def _method(entry: object) -> tuple[str, Settings]:
    """A strategy, a list of strategies, or a mapping with `strategy`, `name` and overrides."""
    own: Settings = entry if isinstance(entry, dict) else {"strategy": entry}
    if isinstance(entry, dict) and "class_path" in entry:
        strategy = {key: entry[key] for key in ("class_path", "init_args") if key in entry}
        own = {"strategy": strategy, **{k: v for k, v in entry.items() if k not in strategy}}
    own = {"strategy": (own.get("model") or {}).get("strategy", own.get("name")), **own}
    is_stated_twice = (own.get("model") or {}).get("strategy", own["strategy"]) != own["strategy"]
    if own["strategy"] is None or is_stated_twice or set(own) - {"name", "strategy", *SECTIONS}:
        raise InputError(
            f"The method {entry} is not understood. Give a strategy's name, a list of them, "
            "or a mapping with strategy and any of name, model, data and trainer."
        )
    listed = own["strategy"] if isinstance(own["strategy"], list) else [own["strategy"]]
    paths = [str(one.get("class_path") if isinstance(one, dict) else one) for one in listed]
    return str(own.get("name") or "+".join(path.rpartition(".")[2] for path in paths)), own


def _backbone_name(model: Settings) -> str:
    given = model.get("backbone", _defaults().model.backbone)
    listed = given if isinstance(given, list) else [given]
    names = (b.get("name", b.get("class_path")) if isinstance(b, dict) else b for b in listed)
    return "+".join(map(str, names))


def _unique(pairs: list[tuple[str, T]], remedy: str) -> dict[str, T]:
    names = [name for name, _ in pairs]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"The name {short_list(repeated)} is used twice. Give {remedy}.")
    return dict(pairs)
