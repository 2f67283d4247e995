"""Creates timm backbones, and pools their layers into feature vectors."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from dermadapt.errors import InputError, some
from dermadapt.model.views import check_views


def centre_pool(maps: Tensor) -> Tensor:
    """A mean that favours the middle, where the lesion is, over the skin and vignette around it."""
    line = torch.linspace(-1, 1, maps.shape[-1], device=maps.device, dtype=maps.dtype)
    weights = torch.exp(-(line[:, None] ** 2 + line[None] ** 2) / (2 * 0.4**2))
    return (maps * (weights / weights.sum())).sum((2, 3))


POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda maps: maps.mean((2, 3)),
    "max": lambda maps: maps.amax((2, 3)),
    "centre": centre_pool,
}


@dataclass
class Backbone:
    """A timm model, and how to take features from it. A plain name takes its own pooled output.

    Attributes:
        name: The timm name, with the weights' tag.
        layers: Blocks of a ViT or stages of a CNN to pool, counted from the end: -1 is the last.
        pools: How to pool each of `layers`: `mean`, `max` or `centre`.
        joined_views: Views whose features are put side by side.
    """

    name: str
    layers: Sequence[int] = ()
    pools: Sequence[str] = ("mean",)
    joined_views: Sequence[str] = ("plain",)

    def __post_init__(self) -> None:
        check_views(self.joined_views)
        if not self.pools or not set(self.pools) <= set(POOLS):
            raise InputError(f"pools must be some of {some(POOLS)}, not [{some(self.pools)}].")


def create_timm(name: str, pretrained: bool | str, image_size: int) -> nn.Module:
    """A timm model without its classifier. `pretrained` may name a file, or a folder of them."""
    options: dict[str, Any] = {"num_classes": 0}
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        close = difflib.get_close_matches(name, timm.list_pretrained(), 3)
        hint = f"Did you mean {some(close)}?" if close else "See timm.list_pretrained()."
        raise InputError(f"timm has no backbone {name!r}. {hint}") from error
    if config is not None and config.fixed_input_size:
        options["img_size"] = image_size
    if isinstance(pretrained, str):
        file = Path(pretrained).expanduser()
        file = file / f"{name}.safetensors" if file.is_dir() else file
        if not file.is_file():
            raise InputError(f"The weights file {file} does not exist. Check the path.")
        options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    try:
        model: nn.Module = timm.create_model(name, pretrained=bool(pretrained), **options)
    except Exception as error:
        # The hub client, safetensors and torch each raise their own kinds.
        if not pretrained:
            raise
        raise InputError(_no_weights(name, pretrained, error)) from error
    return model


def _no_weights(name: str, pretrained: bool | str, error: Exception) -> str:
    if isinstance(pretrained, str):
        return f"{pretrained} does not hold weights for {name}: {str(error)[:200]}"
    return (
        f"The weights of {name} are not cached and could not be downloaded "
        f"({type(error).__name__}): is there a network? On a machine that has one, save "
        f"https://huggingface.co/timm/{name}/resolve/main/model.safetensors as "
        f"FOLDER/{name}.safetensors, and pass --pretrained FOLDER (--model.pretrained for fit)."
    )


class Pooled(nn.Module):
    """A model that gives one vector an image, from its own output or from some of its layers."""

    def __init__(self, model: Any, layers: Sequence[int] = (), pools: Sequence[str] = ()) -> None:
        super().__init__()
        if layers and not hasattr(model, "forward_intermediates"):
            raise InputError(f"A {type(model).__name__} does not expose its layers. Omit layers.")
        self.model, self.layers, self.pools = model, list(layers), list(pools)

    def forward(self, images: Tensor) -> Tensor:
        if self.layers:
            maps = self.model.forward_intermediates(
                images, indices=self.layers, norm=True, intermediates_only=True
            )
            return torch.cat([POOLS[pool](one) for one in maps for pool in self.pools], 1)
        output = self.model(images)
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            raise InputError("A backbone must return one tensor: (n, width) or (n, width, h, w).")
        return output.mean((2, 3)) if output.ndim == 4 else output
