"""Finds the pictures that a model cannot judge."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dermadapt.data.augment import centre_crop

# A warning's number is its place here. Where several apply, the first is given.
WARNINGS = (
    "",
    "too dark",
    "blank",
    "too blurred",
    "unlike the images that the model has seen",
    "too bright",
)
# `docs/results.md` has how rarely real dermoscopy falls outside these limits.
_DARKEST, _BRIGHTEST, _LEAST_CONTRAST = 0.15, 0.96, 0.012
_LEAST_DETAIL, _LEAST_RELATIVE_DETAIL = 0.003, 0.03
_SIDE = 224


class Screen(nn.Module):
    """What the images of training were like: their features' main directions, and their sharpness.

    Attributes:
        directions: Orthonormal, shape (width, components).
        max_distance: The `distance` past which an image is unlike them.
        min_sharpness: The `sharpness` below which it is too blurred.
    """

    directions: Tensor
    max_distance: Tensor
    min_sharpness: Tensor

    def __init__(self, width: int, components: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.zeros(width, components))
        self.register_buffer("max_distance", torch.tensor(torch.inf))
        self.register_buffer("min_sharpness", torch.tensor(1.0))

    def distance(self, features: Tensor) -> Tensor:
        """The root mean square of what the directions leave of standardised features."""
        left = features.square().sum(1) - (features @ self.directions).square().sum(1)
        return (left.clamp_min(0) / features.shape[1]).sqrt()


def sharpness(pixels: Tensor) -> Tensor:
    """The fine detail of `uint8` pictures, in units of the least that dermoscopy usually has."""
    grey = _grey_middle(pixels)
    detail = (_smoothed(grey, 3) - _smoothed(grey, 7)).square().mean((1, 2, 3)).sqrt()
    # A faint picture needs less detail to count as sharp.
    least = (_LEAST_RELATIVE_DETAIL * grey.std((1, 2, 3))).clamp(1e-6, _LEAST_DETAIL)
    return detail / least


def warning_numbers(
    pixels: Tensor, screen: Screen | None = None, features: Tensor | None = None
) -> Tensor:
    """Each `uint8` picture's place in `WARNINGS`, which is 0 if it can be judged.

    Blur and novelty need a model's `screen`, and the pictures' standardised `features`.
    """
    grey = _grey_middle(pixels)
    brightness = grey.mean((1, 2, 3))
    faults = {1: brightness < _DARKEST, 2: grey.std((1, 2, 3)) < _LEAST_CONTRAST}
    if screen is not None and features is not None:
        faults[3] = sharpness(pixels) < screen.min_sharpness
        faults[4] = screen.distance(features) > screen.max_distance
    faults[5] = brightness > _BRIGHTEST
    numbers = torch.zeros_like(brightness, dtype=torch.int64)
    for number, applies in reversed(faults.items()):
        numbers = numbers.masked_fill(applies, number)
    return numbers


def _grey_middle(pixels: Tensor) -> Tensor:
    """Without the margin, since many dermatoscopes leave the corners black."""
    grey = (pixels / 255).mean(1, keepdim=True)
    if grey.shape[-1] > _SIDE:
        grey = F.interpolate(grey, _SIDE, mode="bilinear")
    return centre_crop(grey, grey.shape[-1] * 3 // 4)


def _smoothed(grey: Tensor, size: int) -> Tensor:
    across = F.avg_pool2d(grey, (1, size), 1, (0, size // 2), count_include_pad=False)
    return F.avg_pool2d(across, (size, 1), 1, (size // 2, 0), count_include_pad=False)
