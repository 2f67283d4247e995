"""Fixed views of an image. They are tensor operations, so they export with the model."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from dermadapt.data.augment import centre_crop
from dermadapt.errors import InputError, short_list


def zoomed(images: Tensor) -> Tensor:
    """The middle 70%, enlarged and mirrored across the diagonal."""
    side = images.shape[-1]
    middle = centre_crop(images, round(side * 0.7))
    return F.interpolate(middle, (side, side), mode="bilinear").transpose(2, 3)


def colour_constant(images: Tensor) -> Tensor:
    """Shades of Gray with p = 6 (Finlayson and Trezzi, 2004), turned by half a circle."""
    light = images.pow(6).mean(3, keepdim=True).mean(2, keepdim=True).pow(1 / 6).clamp_min(1e-3)
    return (images * (light.mean(1, keepdim=True) / light)).clamp(0, 1).flip(2, 3)


# Each maps floats from 0 to 1, shape (n, 3, side, side), to the same.
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda images: images,
    "flipped": lambda images: torch.flip(images, [3]),
    "turned": lambda images: images.transpose(2, 3).flip(2),
    "zoomed": zoomed,
    "colour_constant": colour_constant,
}


def check_views(names: Iterable[str]) -> tuple[str, ...]:
    """The names, if there are some and all are known."""
    names = (names,) if isinstance(names, str) else tuple(names)
    if not names or not set(names) <= set(VIEWS):
        raise InputError(
            f"Views must be one or more of {short_list(VIEWS, 20)}, not [{short_list(names)}]."
        )
    return names
