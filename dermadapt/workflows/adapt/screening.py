"""Learns what skin looks like to the backbones, so that anything else gets a warning."""

import torch
from torch import Tensor

from dermadapt.model.screen import Screen, sharpness

_COMPONENTS, _MOST_IMAGES = 128, 1500
# In multiples of a typical held-out source image's distance.
_LIMIT = 2.2


def fit_screen(source: Tensor, held_out: Tensor, target: Tensor, pictures: Tensor) -> Screen:
    """The main directions of the source and of the target's skin, and the limits.

    Args:
        source: Standardised features, shape (views, images, width). The first view is plain.
        held_out: The source images that set the limit, and so must not set the directions.
        target: Standardised features, shape (images, width). Some may not be skin.
        pictures: The `uint8` pixels of some source images.
    """
    is_seen = torch.ones(source.shape[1], dtype=torch.bool).index_fill_(0, held_out, False)
    seen = source[:, _thinned(is_seen.nonzero()[:, 0])].flatten(0, 1)
    screen = Screen(seen.shape[1], max(1, min(_COMPONENTS, min(seen.shape) // 4)))
    _fit_directions(screen, seen)
    distances = screen.distance(source[0, held_out])
    screen.max_distance.copy_(torch.maximum(_LIMIT * distances.median(), distances.quantile(0.99)))
    # Only what already passes is learned, or a folder of forms would come to look like skin.
    is_skin = screen.distance(target) <= screen.max_distance
    _fit_directions(screen, torch.cat([seen, _thinned(target[is_skin])]))
    # A model that learned from small or soft pictures can judge them.
    softest = torch.cat([sharpness(chunk) for chunk in pictures.split(16)]).quantile(0.05)
    screen.min_sharpness.clamp_(max=0.6 * float(softest))
    return screen


def _thinned(rows: Tensor) -> Tensor:
    return rows[:: 1 + len(rows) // _MOST_IMAGES]


def _fit_directions(screen: Screen, features: Tensor) -> None:
    screen.directions.copy_(torch.svd_lowrank(features, screen.directions.shape[1])[2])
