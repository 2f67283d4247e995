"""What a user can tell `adapt`, and the `config.yaml` that records it."""

import os
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from dermadapt.errors import InputError, short_list
from dermadapt.files import StrPath, existing
from dermadapt.model.backbones import Backbone
from dermadapt.reading.folders import as_folders
from dermadapt.reading.label_map import LabelMap, parse_label_map
from dermadapt.workflows.configs import parse_as, read_yaml
from dermadapt.workflows.recipe import Recipe

_IN_MEMORY = "(an object in memory: give it again)"
_USAGE = "# Repeat this run with: dermadapt adapt --config config.yaml --out DIR"


@dataclass
class Settings:
    """`adapt` documents the fields."""

    source: Any = None
    target: Any = None
    seed: int = 0
    classes: list[str | int] | None = None
    positive: str | int | None = None
    label_map: LabelMap = None
    images: list[str] | str | None = None
    image_column: str | None = None
    label_column: str | None = None
    lesion_column: str | None = None
    patient_column: str | None = None
    sensitivity: float = 0.95
    prevalence: float | None = None
    pretrained: bool | str = True
    image_size: int = 224
    recipe: Recipe = field(default_factory=Recipe)

    @classmethod
    def gather(cls, config: StrPath | None, given: dict[str, Any]) -> "Settings":
        """A config's settings, with those that were given directly on top."""
        backbone = given.pop("backbone", None)
        if unknown := set(given) - {one.name for one in fields(cls)}:
            raise TypeError(f"adapt() has no argument {short_list(unknown)}")
        stored = cls() if config is None else parse_as(cls, _migrated(read_yaml(config)))
        settings = replace(stored, **{name: v for name, v in given.items() if v is not None})
        if backbone is not None:
            settings.recipe = replace(settings.recipe, backbones=[Backbone(backbone)])
        settings.check()
        return settings

    def check(self) -> None:
        """Refuse settings that cannot work, before anything is read."""
        if self.source is None or self.target is None:
            raise InputError("Give a labelled source and then a target: adapt SOURCE TARGET.")
        for name, value in {"sensitivity": self.sensitivity, "prevalence": self.prevalence}.items():
            if value is not None and not 0 < value < 1:
                raise InputError(f"{name} is a fraction in (0, 1), such as 0.9, not {value}.")

    def reading(self) -> dict[str, Any]:
        """The settings that are the DataModule's own."""
        names = ["seed", "classes", "positive", "label_map", "images", "image_size"]
        names += [f"{role}_column" for role in ("image", "label", "lesion", "patient")]
        return {name: getattr(self, name) for name in names}

    def inputs(self, config: StrPath | None) -> list[object]:
        """What the result must not replace. The config of an earlier result is part of that."""
        is_result = config and existing(config).read_bytes().startswith(_USAGE.encode())
        return [self.source, self.target, self.pretrained, None if is_result else config]

    def as_yaml(self) -> str:
        """The config that repeats the run from any folder."""
        plain = asdict(replace(self, source=None, target=None))
        plain["source"], plain["target"] = _located(self.source), _located(self.target)
        plain["label_map"] = parse_label_map(self.label_map) or None
        plain["images"] = _located(as_folders(self.images))
        if not isinstance(self.pretrained, bool):
            plain["pretrained"] = _located(self.pretrained)
        return f"{_USAGE}\n" + yaml.safe_dump(plain, sort_keys=False, default_flow_style=None)


def _migrated(config: dict[str, Any]) -> dict[str, Any]:
    """A result of format 1 records label smoothing, which least squares has no use for."""
    if isinstance(config.get("recipe"), dict):
        config["recipe"].pop("label_smoothing", None)
    return config


def _located(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [_located(one) for one in given]
    if isinstance(given, str | os.PathLike):
        return str(Path(given).expanduser().absolute())
    return _IN_MEMORY
