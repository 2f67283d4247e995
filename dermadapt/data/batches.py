"""Batches as pure functions of their number, so that workers and resuming change nothing."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from dermadapt.data.inputs import Inputs
from dermadapt.data.splits import ImageSet, LabelledImageSet


class LabelledSamples(NamedTuple):
    """Images with their labels: the source's, or in the test loader the target's.

    Attributes:
        images: `uint8` pixels (n, 3, size, size), or a frozen prefix's outputs: (n, width) in
            training, and (n, views, width) otherwise.
        index: Each image's row in its domain.
        domain: Which source each image is from. Zero for the target.
        labels: Class numbers. In the test loader, -1 marks an image that must not be scored.
    """

    images: Tensor
    index: Tensor  # type: ignore[assignment]
    domain: Tensor
    labels: Tensor


class UnlabelledSamples(NamedTuple):
    """Target images. They have no place for labels, so none can reach training.

    Attributes:
        images: As in `LabelledSamples`.
        index: Each image's row in the target. In training and validation, a target that is not a
            table is numbered by content, since the order of its folders would reveal its labels.
        domain: Zeros.
        second_view: The same images augmented again, if the `InputSpec` asks for it.
    """

    images: Tensor
    index: Tensor  # type: ignore[assignment]
    domain: Tensor
    second_view: Tensor | None = None

    @property
    def labels(self) -> None:
        """Always `None`, as in the target's `Outputs`."""


Samples: TypeAlias = LabelledSamples | UnlabelledSamples


class Batch(NamedTuple):
    """One training batch.

    Attributes:
        source: Class-balanced source images.
        target: As many target images, or `None` if the model uses none.
        number: The batch's place in the run, from 0.
        seed: The seed for this step's dropout.
    """

    source: LabelledSamples
    target: UnlabelledSamples | None
    number: int
    seed: int


def draw_probabilities(source: LabelledImageSet, balance: float) -> NDArray[np.float64]:
    """Each image's probability in a draw: equal for the sources, and raised for rare classes."""
    probabilities = np.zeros(len(source))
    for domain in np.unique(source.domain):
        labels = source.labels[own := source.domain == domain]
        weights = np.bincount(labels)[labels] ** -float(balance)
        probabilities[own] = weights / weights.sum()
    return probabilities / float(probabilities.sum())


@dataclass
class TrainingBatches(Dataset[Batch]):
    """Pairs class-balanced source images with uniformly drawn target images."""

    inputs: Inputs
    source: LabelledImageSet
    target: ImageSet | None
    batch_size: int
    balance: float
    second_view: bool
    seed: int
    rank: int

    def __post_init__(self) -> None:
        probabilities, domains = draw_probabilities(self.source, self.balance), self.source.domain
        self._rows_by_source = [np.flatnonzero(domains == one) for one in np.unique(domains)]
        count = len(self._rows_by_source)
        self._cumulative = [probabilities[rows].cumsum() * count for rows in self._rows_by_source]

    def __getitem__(self, number: int) -> Batch:
        # The source is drawn first, so every method sees the same source batches.
        rng = np.random.default_rng([self.seed, self.rank, number])
        dropout_seed = int(rng.integers(2**62))
        source = self._draw_source(rng, number)
        target = None if self.target is None else self._draw_target(rng, self.target)
        return Batch(source, target, number, dropout_seed)

    def _draw_source(self, rng: np.random.Generator, number: int) -> LabelledSamples:
        # The sources take turns, so that each fills the same fraction of every batch.
        draws = rng.random(self.batch_size)
        turns = (number * self.batch_size + np.arange(self.batch_size)) % len(self._cumulative)
        rows = np.empty(self.batch_size, np.int64)
        for turn, cumulative in enumerate(self._cumulative):
            places = cumulative[:-1].searchsorted(draws[turns == turn])
            rows[turns == turn] = self._rows_by_source[turn][places]
        drawn, seeds = self.source.take(rows), rng.integers(2**31, size=len(rows))
        return _labelled(drawn, self.inputs.for_training(drawn.keys, seeds))

    def _draw_target(self, rng: np.random.Generator, target: ImageSet) -> UnlabelledSamples:
        rows = rng.choice(len(target), self.batch_size, replace=len(target) < self.batch_size)
        drawn, seeds = target.take(rows), rng.integers(2**31, size=len(rows))
        again = self.inputs.for_training(drawn.keys, seeds, True) if self.second_view else None
        return _unlabelled(drawn, self.inputs.for_training(drawn.keys, seeds), again)


@dataclass(frozen=True)
class ScoringBatches(Dataset[Samples]):
    """One rank's part of some images, in order and without augmentation."""

    inputs: Inputs
    images: ImageSet
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return -(-len(self.images) // (self.batch_size * self.world_size))

    def __getitem__(self, number: int) -> Samples:
        # Ranks must take equal steps, so the last image is repeated to even them out.
        each = -(-len(self.images) // self.world_size)
        places = np.arange(number * self.batch_size, min((number + 1) * self.batch_size, each))
        chosen = self.images.take(np.minimum(self.rank * each + places, len(self.images) - 1))
        inputs = self.inputs.for_scoring(chosen.keys)
        if isinstance(chosen, LabelledImageSet):
            return _labelled(chosen, inputs)
        return _unlabelled(chosen, inputs)


def _labelled(images: LabelledImageSet, inputs: Tensor) -> LabelledSamples:
    index, domain, labels = map(torch.from_numpy, (images.index, images.domain, images.labels))
    return LabelledSamples(inputs, index, domain, labels)


def _unlabelled(images: ImageSet, inputs: Tensor, again: Tensor | None = None) -> UnlabelledSamples:
    index = images.index if images.anonymous_index is None else images.anonymous_index
    domain = torch.from_numpy(images.domain)
    return UnlabelledSamples(inputs, torch.from_numpy(index), domain, again)
