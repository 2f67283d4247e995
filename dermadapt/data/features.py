"""Keeps what frozen layers make of each image and view, so that they see it once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dermadapt.cache import Shelf
from dermadapt.data.pixels import Pixels
from dermadapt.progress import task

_BATCH = 8


@dataclass(frozen=True)
class Extractor:
    """Frozen layers, as far as the data needs to know them.

    Attributes:
        compute: Maps `uint8` pixels (n, 3, side, side) and a view's name to floats (n, width).
        fingerprint: Changes whenever the weights or the preprocessing do.
        views: The names of the fixed views.
    """

    compute: Callable[[Tensor, str], Tensor]
    fingerprint: str
    views: tuple[str, ...]


class Features:
    """The cached outputs of one extractor on pictures of one size."""

    def __init__(self, pixels: Pixels, fingerprint: str, views: Sequence[str]) -> None:
        self.pixels, self.views = pixels, views
        self.shelf = Shelf(f"features-{pixels.shelf.folder.name}-{fingerprint[:32]}")

    def get(self, keys: Iterable[str], views: Iterable[str]) -> Tensor:
        """One view of each image, shape (n, width)."""
        entries = (self.shelf[f"{key}-{view}"] for key, view in zip(keys, views, strict=False))
        return torch.from_numpy(np.stack([np.frombuffer(entry, np.float32) for entry in entries]))

    def fill(self, keys: Iterable[str], compute: Callable[[Tensor, str], Tensor]) -> None:
        """Compute the entries that are missing."""
        if not (missing := self._missing(sorted(set(keys)))):
            return
        with self.shelf.exclusive():
            missing = self._missing(missing)
            with task("Computing features", len(missing)) as advance:
                for start in range(0, len(missing), _BATCH):
                    self._add(chunk := missing[start : start + _BATCH], compute)
                    advance(len(chunk))

    def _missing(self, keys: list[str]) -> list[str]:
        return [k for k in keys if any(self.shelf.get(f"{k}-{v}") is None for v in self.views)]

    def _add(self, keys: list[str], compute: Callable[[Tensor, str], Tensor]) -> None:
        for view in self.views:
            if todo := [key for key in keys if self.shelf.get(f"{key}-{view}") is None]:
                images = torch.from_numpy(np.stack([self.pixels[key] for key in todo]))
                outputs = compute(images.permute(0, 3, 1, 2), view).float().cpu().numpy()
                for key, output in zip(todo, outputs, strict=True):
                    self.shelf[f"{key}-{view}"] = output.tobytes()
