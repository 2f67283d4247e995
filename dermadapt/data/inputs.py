"""The network's input for an image: its pixels, or the cached output of a frozen prefix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dermadapt.cache import CacheFolder
from dermadapt.data.augment import Augmenter, centre_crop
from dermadapt.data.grouping import Rows
from dermadapt.data.pixels import ONE_PROCESS, LocalRank, Pixels
from dermadapt.data.spec import FrozenPrefix, InputSpec
from dermadapt.progress import task

# Pooled features are small and read at every step, so this many bytes of them stay in memory.
_MEMORY = 256 << 20
_LARGEST_REMEMBERED = 64 << 10


@dataclass(frozen=True)
class PixelInputs:
    """`uint8` pixels, shape (n, 3, size, size), channels-last in memory as they were decoded."""

    pixels: Pixels
    size: int
    augmenter: Augmenter | None = field(default=None, compare=False)

    def for_training(self, keys: Sequence[str], seeds: Rows, second_view: bool = False) -> Tensor:
        """Each image augmented under its seed."""
        assert self.augmenter is not None
        pairs = zip(keys, seeds.tolist(), strict=True)
        images = [self.augmenter(self.pixels[key], seed + second_view) for key, seed in pairs]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)

    def for_scoring(self, keys: Sequence[str]) -> Tensor:
        """Each image's centre crop."""
        return centre_crop(self.pixels.batch(keys), self.size)


class _Memory(dict[str, NDArray[np.float32]]):
    """The entries of one cache folder that were already read. It lives while anything uses it."""


_memories: WeakValueDictionary[Path, _Memory] = WeakValueDictionary()


@dataclass
class FeatureInputs:
    """A frozen prefix's cached outputs. It holds no layers, so it is cheap to send to workers."""

    pixels: Pixels
    fingerprint: str
    views: tuple[str, ...]

    def __post_init__(self) -> None:
        name = f"features-{self.pixels.store.folder.name}-{self.fingerprint[:32]}"
        self._store = CacheFolder(name)
        self._memory = _memories.setdefault(self._store.folder, _Memory())

    def for_training(self, keys: Sequence[str], seeds: Rows, second_view: bool = False) -> Tensor:
        """The view of each image that its seed draws, shape (n, width)."""
        count = len(self.views)
        if second_view:
            seeds = seeds + 1 + seeds // count % max(1, count - 1)  # Any view but the first one.
        return self._stacked(keys, (self.views[number] for number in seeds % count))

    def for_scoring(self, keys: Sequence[str]) -> Tensor:
        """Every view of each image, shape (n, views, width)."""
        return torch.stack([self._stacked(keys, repeat(view)) for view in self.views], 1)

    def fill(self, keys: Iterable[str], prefix: FrozenPrefix, rank: LocalRank) -> None:
        """Compute and cache the entries that are missing."""
        ordered = sorted(set(keys))
        for number, shard in rank.shards():
            if missing := self._missing(ordered[shard]):
                with self._store.exclusive(number):
                    self._compute(self._missing(missing), prefix)

    def _stacked(self, keys: Iterable[str], views: Iterable[str]) -> Tensor:
        names = [f"{key}-{view}" for key, view in zip(keys, views, strict=False)]
        return torch.from_numpy(np.stack([self._entry(name) for name in names]))

    def _entry(self, name: str) -> NDArray[np.float32]:
        known = self._memory.get(name)
        return self._remember(name, self._store[name]) if known is None else known

    def _remember(self, name: str, stored: memoryview) -> NDArray[np.float32]:
        entry = np.frombuffer(stored, np.float32)
        if entry.nbytes <= min(_LARGEST_REMEMBERED, _MEMORY // (len(self._memory) + 1)):
            self._memory[name] = entry
        return entry

    def _has(self, name: str) -> bool:
        if name in self._memory:
            return True
        if (stored := self._store.get(name)) is not None:
            self._remember(name, stored)
        return stored is not None

    def _missing(self, keys: list[str]) -> list[str]:
        return [key for key in keys if not all(self._has(f"{key}-{v}") for v in self.views)]

    def _compute(self, keys: list[str], prefix: FrozenPrefix) -> None:
        with task("Computing features", len(keys)) as advance:
            for start in range(0, len(keys), prefix.batch_size):
                batch = keys[start : start + prefix.batch_size]
                for view in self.views:
                    self._compute_view(batch, view, prefix)
                advance(len(batch))

    def _compute_view(self, keys: list[str], view: str, prefix: FrozenPrefix) -> None:
        if missing := [key for key in keys if not self._has(f"{key}-{view}")]:
            outputs = prefix.compute(self.pixels.batch(missing), view).float().cpu().numpy()
            for key, output in zip(missing, outputs, strict=True):
                self._store[f"{key}-{view}"] = output.tobytes()


Inputs: TypeAlias = PixelInputs | FeatureInputs


def inputs_for(spec: InputSpec, keys: Iterable[str] = (), rank: LocalRank = ONE_PROCESS) -> Inputs:
    """What a model takes as input.

    Args:
        spec: The model's description of its input.
        keys: Decoded images. If the model has a frozen prefix, its outputs for them are computed
            now, unless the cache has them.
        rank: This process among those that share that work.
    """
    pixels = Pixels(spec.side)
    if spec.prefix is None:
        return PixelInputs(pixels, spec.crop_size)
    features = FeatureInputs(pixels, spec.prefix.fingerprint(), spec.views)
    features.fill(keys, spec.prefix, rank)
    return features
