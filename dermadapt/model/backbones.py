"""Names backbones, and pools their outputs into feature vectors."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn

from dermadapt.data.views import check_views
from dermadapt.errors import InputError, short_list

DEFAULT_BACKBONE = "resnet50.tv_in1k"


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


BackboneLike: TypeAlias = str | Backbone | nn.Module


def as_backbones(given: BackboneLike | Sequence[BackboneLike]) -> tuple[Backbone | nn.Module, ...]:
    """One backbone or several as a tuple, with each name as a `Backbone`."""
    listed = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not listed:
        raise InputError("backbones is empty. List at least one, or leave the setting out.")
    if not all(isinstance(one, str | Backbone | nn.Module) for one in listed):
        raise InputError("Give backbone a timm name, a Backbone, a module, or a list of them.")
    return tuple(Backbone(one) if isinstance(one, str) else one for one in listed)


def described(backbone: Backbone | nn.Module) -> dict[str, object] | None:
    """A backbone as a checkpoint describes it. The user's own module has no description."""
    if isinstance(backbone, nn.Module):
        return None
    return {k: v if isinstance(v, str) else list(v) for k, v in asdict(backbone).items()}


def global_pool(output: Tensor, channels_last: bool = False) -> Tensor:
    """Average feature maps over their height and width. Vectors pass through."""
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise InputError(
            "A backbone must return one tensor: (n, width), (n, width, h, w) or (n, h, w, width)."
        )
    return output.mean((1, 2) if channels_last else (2, 3)) if output.ndim == 4 else output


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


def check_layers(model: nn.Module, backbone: Backbone, is_cut: bool) -> None:
    """Refuse `layers`, `pools` and `joined_views` that this timm model cannot serve."""
    kind = type(model).__name__
    if is_cut and (backbone.layers or len(backbone.joined_views) > 1):
        raise InputError("layers and joined_views need trainable_blocks to be 0, or omitted.")
    if backbone.layers and not hasattr(model, "forward_intermediates"):
        raise InputError(f"A {kind} does not expose its layers. Omit layers.")
    if backbone.layers and TOKEN in backbone.pools and not getattr(model, "num_prefix_tokens", 0):
        raise InputError(f"A {kind} has no class token. Omit it from pools.")


def pooled_layers(model: nn.Module, images: Tensor, backbone: Backbone) -> Tensor:
    """Each of the backbone's `layers` under each of its `pools`, side by side."""
    intermediates: Callable[..., list[Tensor]] = model.forward_intermediates  # type: ignore[assignment]
    options = {"indices": list(backbone.layers), "norm": True, "intermediates_only": True}
    if TOKEN in backbone.pools:
        layers = list(map(tuple, intermediates(images, return_prefix_tokens=True, **options)))
    else:
        layers = [(maps, maps) for maps in intermediates(images, **options)]
    pooled = [
        tokens[:, 0] if pool == TOKEN else POOLS[pool](maps)
        for maps, tokens in layers
        for pool in backbone.pools
    ]
    return torch.cat(pooled, 1)
