"""Refuses to resume a checkpoint as another run than the one that wrote it."""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dermadapt.data.datamodule import DomainDataModule
from dermadapt.errors import InputError, short_list
from dermadapt.model.checkpoint import stored_header
from dermadapt.model.optimizers import Optimization
from dermadapt.model.predictor import Predictor
from dermadapt.plain import plain
from dermadapt.strategies.combination import Combination

SETTINGS_KEY = "dermadapt_training"
_ARCHITECTURE = (
    "classes",
    "positive",
    "image_size",
    "backbones",
    "trainable_blocks",
    "views",
    "neck",
)
# These choose a kernel by the device, and a run may move to another.
_KERNELS = {"fused", "foreach", "capturable"}


def check_same_layers(
    checkpoint: dict[str, Any], predictor: Predictor, state: Mapping[str, Tensor]
) -> None:
    """Refuse to resume a run whose classes or layers are not this run's."""
    stored = stored_header(checkpoint)
    if "optimizer_states" not in checkpoint:
        raise InputError("This checkpoint holds only a model, so it cannot be resumed. Omit it.")
    check_same_settings({name: stored[name] for name in _ARCHITECTURE}, predictor.describe())
    shapes = [
        {(key, tensor.shape) for key, tensor in weights.items() if key != "_extra_state"}
        for weights in (checkpoint["state_dict"], state)
    ]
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


def training_settings(
    strategies: Combination, recipe: Optimization, optimizer: Optimizer, data: DomainDataModule
) -> dict[str, object]:
    """What decides a run and leaves no trace in its layers. Its length is free to change."""
    settings: dict[str, object] = {"model.strategy": list(strategies)}
    for name, strategy in strategies.items():
        arguments = ["weight", *inspect.signature(type(strategy)).parameters]
        settings |= _simple(name, {key: getattr(strategy, key, None) for key in arguments})
    settings["phases"] = plain([asdict(phase) for phase in strategies.phases])
    settings |= _simple("model", {"lr": recipe.lr, "backbone_lr_scale": recipe.backbone_lr_scale})
    settings["schedule"] = [round(float(recipe.schedule(tenth / 10)), 6) for tenth in (1, 4, 7)]
    settings["optimizer"] = type(optimizer).__name__
    for number, group in enumerate(optimizer.param_groups):
        options = {key: value for key, value in group.items() if key not in _KERNELS}
        settings |= _simple(f"param_groups[{number}]", options)
    settings |= _simple(
        "data", {n: getattr(data, n) for n in ("seed", "batch_size", "balance", "steps_per_epoch")}
    )
    images = {"source": data.splits.train}
    if data.needs.target:
        images["target"] = data.splits.unlabelled
    for name, part in images.items():
        digest = hashlib.sha256("".join(sorted(part.keys)).encode()).hexdigest()
        settings[name] = f"{len(part)} images ({digest[:8]})"
    return settings


def _simple(prefix: str, values: Mapping[str, object]) -> dict[str, object]:
    """The numbers and texts among these values."""
    found = {name: plain(v) for name, v in values.items() if not isinstance(v, Tensor | list)}
    return {f"{prefix}.{n}": v for n, v in found.items() if type(v) in (bool, int, float, str)}
