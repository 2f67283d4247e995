"""Keeps what frozen layers make of each image and view, so that they see it once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dermadapt.cache import CacheFolder
from dermadapt.data.pixels import Pixels
from dermadapt.progress import task

_BATCH = 8
# Pooled features are small and read at every step, so this many bytes of them stay in memory.
_MEMORY = 256 << 20
_LARGEST_REMEMBERED = 64 << 10

Memory = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Extractor:
    """Frozen layers, as far as the data needs to know them.

    Attributes:
        compute: Maps `uint8` pixels (n, 3, side, side) and a view's name to floats (n, width).
        fingerprint: Changes whenever the weights or the preprocessing do.
        views: The names of the fixed views.
        memory: Entries already read, which all runs on the same layers share.
    """

    compute: Callable[[Tensor, str], Tensor]
    fingerprint: str
    views: tuple[str, ...]
    memory: Memory = field(default_factory=dict)


class Features:
    """An extractor's cached outputs. Without its layers, it is cheap to send to workers."""

    def __init__(self, pixels: Pixels, extractor: Extractor) -> None:
        self.pixels, self.views, self.memory = pixels, extractor.views, extractor.memory
        self.store = CacheFolder(
            f"features-{pixels.store.folder.name}-{extractor.fingerprint[:32]}"
        )

    def get(self, keys: Iterable[str], views: Iterable[str]) -> Tensor:
        """One view of each image, shape (n, width)."""
        names = [f"{key}-{view}" for key, view in zip(keys, views, strict=False)]
        return torch.from_numpy(np.stack([self._entry(name) for name in names]))

    def fill(self, keys: Iterable[str], compute: Callable[[Tensor, str], Tensor]) -> None:
        """Compute the entries that are missing."""
        if not (missing := self._missing(sorted(set(keys)))):
            return
        with self.store.exclusive():
            missing = self._missing(missing)
            with task("Computing features", len(missing)) as advance:
                for start in range(0, len(missing), _BATCH):
                    self._add(chunk := missing[start : start + _BATCH], compute)
                    advance(len(chunk))

    def _entry(self, name: str) -> NDArray[np.float32]:
        known = self.memory.get(name)
        return self._remember(name, self.store[name]) if known is None else known

    def _remember(self, name: str, stored: memoryview) -> NDArray[np.float32]:
        entry = np.frombuffer(stored, np.float32)
        if entry.nbytes <= min(_LARGEST_REMEMBERED, _MEMORY // (len(self.memory) + 1)):
            self.memory[name] = entry
        return entry

    def _has(self, name: str) -> bool:
        if name in self.memory:
            return True
        if (stored := self.store.get(name)) is not None:
            self._remember(name, stored)
        return stored is not None

    def _missing(self, keys: list[str]) -> list[str]:
        return [key for key in keys if not all(self._has(f"{key}-{v}") for v in self.views)]

    def _add(self, keys: list[str], compute: Callable[[Tensor, str], Tensor]) -> None:
        for view in self.views:
            if todo := [key for key in keys if not self._has(f"{key}-{view}")]:
                images = torch.from_numpy(np.stack([self.pixels[key] for key in todo]))
                outputs = compute(images.permute(0, 3, 1, 2), view).float().cpu().numpy()
                for key, output in zip(todo, outputs, strict=True):
                    self.store[f"{key}-{view}"] = output.tobytes()
