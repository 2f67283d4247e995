"""Reads checkpoints of format 1 as the current format."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dermadapt.model.encoder import Encoder

# The `threshold_basis` of format 1, whose thresholds took no account of the target.
SOURCE_ONLY = "source only"
_NETWORK = "predictor.network."
# Format 1 kept a frozen prefix beside the network, and each backbone inside numbered wrappers.
_WRAPPED = re.compile(r"(predictor\.prefix\.|.*?backbone\.)(branches|tops)\.(\d+)\.(.+)")


def upgrade_header(header: dict[str, Any], weights: Collection[str]) -> dict[str, Any]:
    """A header of format 1 with the later entries. `weights` are the state dict's keys."""
    positive = header.get("positive")
    is_distilled = any(key.endswith(".dist_token") for key in weights)
    return {
        **header,
        "detected": {} if positive is None else {positive: 1.0},
        "threshold_basis": None if header.get("threshold") is None else SOURCE_ONLY,
        "screen_components": None,
        "class_token_only": is_distilled and bool(header.get("trainable_blocks")),
    }


def upgrade_weights(
    stored: Mapping[str, Tensor], encoder: Encoder, wanted: Collection[str] = ()
) -> dict[str, Tensor]:
    """A state dict of format 1 under today's keys.

    Args:
        stored: The state dict.
        encoder: One built from the checkpoint's header, which tells what the layers are called.
        wanted: The keys of the module that will load it. Where its strategies hold copies of the
            network, they now include the frozen layers, which are filled in.
    """
    weights: dict[str, Tensor] = {}
    normalisation: dict[str, dict[int, Tensor]] = {}
    for key, tensor in stored.items():
        if not (match := _WRAPPED.fullmatch(key)):
            weights[key] = tensor
            continue
        owner, wrapper, number, rest = match.groups()
        owner = _NETWORK if owner == "predictor.prefix." else owner.removesuffix("backbone.")
        if rest in ("mean", "std"):
            normalisation.setdefault(f"{owner}encoder.{rest}", {})[int(number)] = tensor
        else:
            name = _name_in(encoder, encoder.models[int(number)], wrapper == "tops", rest)
            weights[f"{owner}encoder.{name}"] = tensor
    for key, each in normalisation.items():
        weights[key] = torch.stack([each[number] for number in sorted(each)])
    weights.pop("_extra_state", None)
    for name in encoder.state_dict(prefix="encoder."):
        if (original := weights.get(_NETWORK + name)) is not None:
            weights |= {k: original for k in wanted if k.endswith(f".{name}") and k not in weights}
    return weights


def _name_in(encoder: Encoder, model: nn.Module, is_after_cut: bool, old: str) -> str:
    paths = {module: path for path, module in encoder.named_modules()}
    if not encoder.trainable_blocks:
        return f"{paths[model]}.{old.removeprefix('model.model.')}"
    place, _, name = old.removeprefix("model.").partition(".")
    layer = encoder.cut(model)[is_after_cut][int(place)]
    if layer in paths:
        return f"{paths[layer]}.{name}"
    return f"{paths[model]}.{name.removeprefix('model.')}"  # All of a ViT that precedes its blocks.
