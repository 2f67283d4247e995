"""Batches as pure functions of their number, so that workers and resuming change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dermadapt.data.augment import Augmenter, centre_crop
from dermadapt.data.features import Features
from dermadapt.data.grouping import Rows
from dermadapt.data.pixels import Pixels
from dermadapt.data.splits import ImageSet


class Samples(NamedTuple):
    """Images from one side of the shift.

    Attributes:
        images: `uint8` pixels (n, 3, size, size), or a frozen prefix's outputs: (n, width) in
            training, and (n, views, width) otherwise.
        index: Each image's row in its domain. In training and validation, a target that is not a
            table is numbered by content, since the order of its folders would reveal its labels.
        domain: Which source each image is from. Zero for the target.
        labels: Class numbers. `None` for the target, except in the test loader.
        second_view: The same images augmented again, if a strategy asked for it.
    """

    images: Tensor
    index: Tensor  # type: ignore[assignment]
    domain: Tensor
    labels: Tensor | None
    second_view: Tensor | None = None


class Batch(NamedTuple):
    """One training batch, its `number` in the run, and the `seed` for its dropout."""

    source: Samples
    target: Samples | None
    number: int
    seed: int


class Inputs(Protocol):
    """Gives the network's input for images."""

    def varied(self, keys: Sequence[str], seeds: Rows, again: bool = False) -> Tensor:
        """For training. `again` gives a second view under the same seeds."""

    def fixed(self, keys: Sequence[str]) -> Tensor:
        """For scoring."""


@dataclass(frozen=True)
class PixelInputs:
    """Augmented pixels. Tensors are channels-last in memory, as the decoder left them."""

    pixels: Pixels
    size: int
    augmenter: Augmenter | None

    def varied(self, keys: Sequence[str], seeds: Rows, again: bool = False) -> Tensor:
        assert self.augmenter is not None
        pairs = zip(keys, seeds.tolist(), strict=True)
        images = [self.augmenter(self.pixels[key], seed + again) for key, seed in pairs]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)

    def fixed(self, keys: Sequence[str]) -> Tensor:
        images = torch.from_numpy(np.stack([self.pixels[key] for key in keys]))
        return centre_crop(images.permute(0, 3, 1, 2), self.size)


@dataclass(frozen=True)
class FeatureInputs:
    """A frozen prefix's outputs: one view drawn for training, and all of them for scoring."""

    features: Features

    def varied(self, keys: Sequence[str], seeds: Rows, again: bool = False) -> Tensor:
        views = self.features.views
        drawn = seeds + again * (1 + seeds // len(views) % max(1, len(views) - 1))
        return self.features.get(keys, (views[n] for n in drawn % len(views)))

    def fixed(self, keys: Sequence[str]) -> Tensor:
        return torch.stack([self.features.get(keys, repeat(v)) for v in self.features.views], 1)


def draw_chances(source: ImageSet, balance: float) -> NDArray[np.float64]:
    """How often each image is drawn: equal shares for the sources, and more for rare classes."""
    assert source.labels is not None
    chances = np.zeros(len(source))
    for domain in np.unique(source.domain):
        labels = source.labels[own := source.domain == domain]
        weights = np.bincount(labels)[labels] ** -float(balance)
        chances[own] = weights / weights.sum()
    return chances / float(chances.sum())


@dataclass
class TrainingBatches(torch.utils.data.Dataset[Batch]):
    """Pairs class-balanced source images with uniformly drawn target images."""

    inputs: Inputs
    source: ImageSet
    target: ImageSet | None
    batch_size: int
    balance: float
    second_view: bool
    seed: int
    rank: int

    def __post_init__(self) -> None:
        chances = draw_chances(self.source, self.balance)
        sources = [np.flatnonzero(self.source.domain == d) for d in np.unique(self.source.domain)]
        self.lotteries = [(rows, chances[rows].cumsum() * len(sources)) for rows in sources]

    def __getitem__(self, number: int) -> Batch:
        # The source is drawn first, so every method sees the same source batches.
        rng = np.random.default_rng([self.seed, self.rank, number])
        dropout_seed = int(rng.integers(2**62))
        source = self._samples(self.source, self._draw_source(rng, number), rng, False)
        if self.target is None:
            return Batch(source, None, number, dropout_seed)
        rows = rng.choice(len(self.target), self.batch_size, len(self.target) < self.batch_size)
        target = self._samples(self.target, rows, rng, self.second_view)
        return Batch(source, target, number, dropout_seed)

    def _draw_source(self, rng: np.random.Generator, number: int) -> Rows:
        """The sources take turns, so that each has its share of every batch."""
        draws = rng.random(self.batch_size)
        turns = (number * self.batch_size + np.arange(self.batch_size)) % len(self.lotteries)
        drawn = np.empty(self.batch_size, np.int64)
        for turn, (rows, bounds) in enumerate(self.lotteries):
            drawn[turns == turn] = rows[bounds[:-1].searchsorted(draws[turns == turn])]
        return drawn

    def _samples(
        self, part: ImageSet, rows: Rows, rng: np.random.Generator, twice: bool
    ) -> Samples:
        keys, seeds = [part.keys[row] for row in rows], rng.integers(2**31, size=len(rows))
        second_view = self.inputs.varied(keys, seeds, again=True) if twice else None
        return _gather(part, rows, self.inputs.varied(keys, seeds))._replace(
            second_view=second_view
        )


@dataclass(frozen=True)
class ScoringBatches(torch.utils.data.Dataset[Samples]):
    """One rank's share of a part, in order."""

    inputs: Inputs
    part: ImageSet
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return -(-len(self.part) // (self.batch_size * self.world_size))

    def __getitem__(self, number: int) -> Samples:
        # Ranks must take equal steps, so the last image is repeated to even them out.
        each = -(-len(self.part) // self.world_size)
        places = np.arange(number * self.batch_size, min((number + 1) * self.batch_size, each))
        rows = np.minimum(self.rank * each + places, len(self.part) - 1)
        return _gather(self.part, rows, self.inputs.fixed([self.part.keys[row] for row in rows]))


def _gather(part: ImageSet, rows: Rows, images: Tensor) -> Samples:
    labels = None if part.labels is None else torch.from_numpy(part.labels[rows])
    index = part.index if part.anonymous_index is None else part.anonymous_index
    domain = torch.from_numpy(part.domain[rows])
    return Samples(images, torch.from_numpy(index[rows]), domain, labels)
