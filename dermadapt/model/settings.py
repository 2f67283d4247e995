"""A run's settings as plain data: to log them, and to refuse a checkpoint of another run."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from dermadapt.data.datamodule import DomainDataModule
from dermadapt.data.splits import ImageSet
from dermadapt.errors import InputError, short_list
from dermadapt.model.backbones import DEFAULT_BACKBONE, Backbone, described
from dermadapt.plain import plain
from dermadapt.strategies.combination import Combination

if TYPE_CHECKING:
    from dermadapt.model.adapter import DomainAdapter

SETTINGS_KEY = "dermadapt_training"
_ARCHITECTURE = (
    *("classes", "positive", "image_size", "backbones"),
    *("trainable_blocks", "views", "neck"),
)
_BATCHES = ("seed", "batch_size", "balance", "steps_per_epoch")
_SPLITS = ("image_size", "validation_share", "fold", "folds", "max_per_class", "max_target")
# These choose a kernel by the device, and a run may move to another.
_KERNELS = {"fused", "foreach", "capturable"}


def hyperparameters(model: "DomainAdapter", data: DomainDataModule | None) -> dict[str, object]:
    """What a logger shows of a run. Classes and functions appear by name."""
    names = [one.name if isinstance(one, Backbone) else _name(one) for one in model.backbones]
    numbers = ("pretrained", "trainable_blocks", "lr", "backbone_lr_scale", "label_smoothing")
    return {
        "strategy": "+".join(model.strategies),
        **_strategy_arguments(model.strategies),
        "backbone": "+".join(names),
        "views": list(model.views),
        "neck": asdict(model.neck),
        "optimizer": "SGD" if model.optimizer is None else _name(model.optimizer),
        "schedule": _name(model.schedule),
        "cpu_bfloat16": bool(model.cpu_bfloat16),
        **_attributes(model, numbers),
        **({} if data is None else _attributes(data, [*_BATCHES, *_SPLITS])),
    }


def training_settings(
    model: "DomainAdapter", optimizer: Optimizer, data: DomainDataModule
) -> dict[str, object]:
    """What decides a run and leaves no trace in its layers. Its length is free to change."""
    settings: dict[str, object] = {"model.strategy": list(model.strategies)}
    settings |= _strategy_arguments(model.strategies)
    settings["phases"] = plain([asdict(phase) for phase in model.strategies.phases])
    settings |= _simple("model", _attributes(model, ["lr", "backbone_lr_scale", "label_smoothing"]))
    settings["schedule"] = [round(float(model.schedule(tenth / 10)), 6) for tenth in (1, 4, 7)]
    settings["optimizer"] = type(optimizer).__name__
    for number, group in enumerate(optimizer.param_groups):
        options = {key: value for key, value in group.items() if key not in _KERNELS}
        settings |= _simple(f"param_groups[{number}]", options)
    settings |= _simple("data", _attributes(data, _BATCHES))
    splits = data.splits
    settings["source"] = _counted_with_digest(splits.train)
    if model.input_spec.uses_target:
        settings["target"] = _counted_with_digest(splits.unlabelled)
    return settings


def check_same_architecture(stored: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Refuse to resume a checkpoint whose header has other classes or layers than this run's."""
    check_same_settings({name: stored.get(name) for name in _ARCHITECTURE}, current)


def check_same_shapes(stored: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    """Refuse to resume a checkpoint whose strategies have other layers than this run's."""
    shapes = [{(key, x.shape) for key, x in weights.items()} for weights in (stored, current)]
    if different := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
        raise InputError(
            f"The checkpoint has another strategy than this run ({short_list(different, 2)}). "
            "Resume with the config that began the run."
        )


def check_same_settings(stored: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Refuse a setting that has another value now than in the checkpoint."""
    for name, value in stored.items():
        if current.get(name, value) != value:
            raise InputError(
                f"The checkpoint was trained with {name} {value}, but this run has "
                f"another {name.rpartition('.')[2]}: {current[name]}. "
                "Resume with the config and data that began the run, or start "
                "a new one: omit ckpt_path and, under SLURM, give it its own default_root_dir."
            )


def check_none_overridden(given: Mapping[str, object], stored: Mapping[str, object]) -> None:
    """Refuse an architecture that the user asked for, if a trained model brings another."""
    defaults = {"backbones": [described(Backbone(DEFAULT_BACKBONE))], "views": ["plain"]}
    for name, value in given.items():
        if value not in (defaults.get(name), stored[name]):
            raise InputError(
                f"The checkpoint brings its own {name}, {stored[name]}, so {value} cannot "
                "apply. Leave that setting out, or train a new model with it."
            )


def _strategy_arguments(strategies: Combination) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, strategy in strategies.items():
        arguments = ["weight", *inspect.signature(type(strategy)).parameters]
        found |= _simple(name, {key: getattr(strategy, key, None) for key in arguments})
    return found


def _counted_with_digest(images: ImageSet) -> str:
    digest = hashlib.sha256("".join(sorted(images.keys)).encode()).hexdigest()
    return f"{len(images)} images ({digest[:8]})"


def _attributes(owner: object, names: Sequence[str]) -> dict[str, object]:
    return {name: plain(getattr(owner, name)) for name in names}


def _name(given: object) -> str:
    given = getattr(given, "func", given)  # A `functools.partial`
    return getattr(given, "__name__", type(given).__name__)


def _simple(prefix: str, values: Mapping[str, object]) -> dict[str, object]:
    """The numbers and texts among these values."""
    found = {name: plain(v) for name, v in values.items() if not isinstance(v, Tensor | list)}
    return {f"{prefix}.{n}": v for n, v in found.items() if type(v) in (bool, int, float, str)}
