"""Creates timm backbones, and pools their layers into feature vectors."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn

from dermadapt.errors import InputError, short_list
from dermadapt.files import StrPath
from dermadapt.model.views import check_views
from dermadapt.model.weights import create_from_file, create_from_hub, weights_file


def centre_pool(maps: Tensor, deviation: float = 0.4) -> Tensor:
    """A mean that favours the middle, where the lesion is, over the skin and vignette around it."""
    line = torch.linspace(-1, 1, maps.shape[-1], device=maps.device, dtype=maps.dtype)
    weights = torch.exp(-(line[:, None] ** 2 + line[None] ** 2) / (2 * deviation**2))
    return (maps * (weights / weights.sum())).sum((2, 3))


POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda maps: maps.mean((2, 3)),
    "max": lambda maps: maps.amax((2, 3)),
    "centre": centre_pool,
    "narrow": lambda maps: centre_pool(maps, 0.22),
}
# A ViT's class token, which is not part of its maps.
TOKEN = "token"


@dataclass
class Backbone:
    """A timm model, and how to take features from it. A plain name takes its own pooled output.

    Attributes:
        name: The timm name, with the weights' tag.
        layers: Blocks of a ViT or stages of a CNN to pool, counted from the end: -1 is the last.
        pools: How to pool each of `layers`: `mean`, `max`, `centre`, `narrow` (a tighter
            `centre`) or, for a ViT, `token`.
        joined_views: Views whose features are put side by side.
    """

    name: str
    layers: Sequence[int] = ()
    pools: Sequence[str] = ("mean",)
    joined_views: Sequence[str] = ("plain",)

    def __post_init__(self) -> None:
        check_views(self.joined_views)
        known = [*POOLS, TOKEN]
        if not self.pools or not set(self.pools) <= set(known):
            raise InputError(
                f"pools must be some of {short_list(known)}, not [{short_list(self.pools)}]."
            )


def create_timm(name: str, pretrained: bool | StrPath, image_size: int) -> nn.Module:
    """A timm model without its classifier. `pretrained` may name a file, or a folder of them."""
    options: dict[str, Any] = {"num_classes": 0}
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        close = difflib.get_close_matches(name, timm.list_pretrained(), 3)
        hint = f"Did you mean {short_list(close)}?" if close else "See timm.list_pretrained()."
        raise InputError(f"timm has no backbone {name!r}. {hint}") from error
    if config is not None and config.fixed_input_size:
        options["img_size"] = image_size
    if not isinstance(pretrained, bool):
        return create_from_file(name, weights_file(name, pretrained), **options)
    if pretrained:
        return create_from_hub(name, config, **options)
    model: nn.Module = timm.create_model(name, **options)
    return model


class GlobalPool(nn.Module):
    """Averages feature maps over their height and width. Vectors pass through."""

    def __init__(self, channels_last: bool = False) -> None:
        super().__init__()
        self.axes = (1, 2) if channels_last else (2, 3)

    def forward(self, output: Tensor) -> Tensor:
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            raise InputError(
                "A backbone must return one tensor: (n, width), (n, width, h, w) "
                "or (n, h, w, width)."
            )
        return output.mean(self.axes) if output.ndim == 4 else output


def returns_channels_last(model: nn.Module, output_at: Callable[[int], object], size: int) -> bool:
    """Whether a model's maps are (n, h, w, width). `output_at` runs it on squares of some side."""
    output = output_at(size)
    if not isinstance(output, Tensor) or output.ndim != 4 or output.shape[1] != output.shape[2]:
        return False
    if output.shape[2] != output.shape[3]:
        return True
    # All three axes are as long. A larger image tells them apart, if the model takes one.
    try:
        larger = output_at(2 * size)
    except InputError:
        formats = [m.output_fmt for m in model.modules() if hasattr(m, "output_fmt")]
        return formats[:1] == ["NHWC"]
    return isinstance(larger, Tensor) and larger.shape[1] != output.shape[1]


class Pooled(nn.Module):
    """A model that gives one vector an image, from its own output or from some of its layers."""

    def __init__(
        self,
        model: Any,
        layers: Sequence[int] = (),
        pools: Sequence[str] = (),
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        if layers and not hasattr(model, "forward_intermediates"):
            raise InputError(f"A {type(model).__name__} does not expose its layers. Omit layers.")
        self.model, self.layers, self.pools = model, list(layers), list(pools)
        if layers and TOKEN in pools and not getattr(model, "num_prefix_tokens", 0):
            raise InputError(f"A {type(model).__name__} has no class token. Omit it from pools.")
        self.pool = GlobalPool(channels_last)

    def forward(self, images: Tensor) -> Tensor:
        if self.layers:
            return torch.cat(
                [
                    tokens[:, 0] if pool == TOKEN else POOLS[pool](maps)
                    for maps, tokens in self._intermediates(images)
                    for pool in self.pools
                ],
                1,
            )
        pooled: Tensor = self.pool(self.model(images))
        return pooled

    def _intermediates(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's maps, and its prefix tokens if a pool needs them."""
        options = {"indices": self.layers, "norm": True, "intermediates_only": True}
        if TOKEN in self.pools:
            return list(
                self.model.forward_intermediates(images, return_prefix_tokens=True, **options)
            )
        return [(maps, maps) for maps in self.model.forward_intermediates(images, **options)]
