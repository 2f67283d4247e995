"""An iterable over numbered batches, which Lightning neither wraps nor re-samples."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from dermadapt.data.splits import Splits
from dermadapt.threads import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    """How a loader's processes are run. A `start_method` of `None` is Python's default."""

    count: int = 0
    pin_memory: bool = False
    start_method: str | None = None

    @classmethod
    def choose(cls, asked: int | None, most: int, trainer: Trainer | None) -> "Workers":
        """The number that the user `asked` for, or else up to `most` for each CUDA device."""
        is_cuda = trainer is not None and trainer.strategy.root_device.type == "cuda"
        # A worker that is not forked runs the user's script again, which may have no main guard.
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if trainer is None or asked is not None or not (is_cuda and can_fork):
            return cls(asked or 0, is_cuda)
        spare = usable_cores() // trainer.num_devices - 1
        return cls(max(0, min(most, spare)), pin_memory=True, start_method="fork")


class Loader(Generic[T]):
    """Yields `length` batches on each pass. Its workers stay from one pass to the next.

    Args:
        batches: Makes a batch from its number.
        splits: Where the batches' images come from.
        length: The batches in one pass.
        workers: The processes that make the batches.
        first_number: Asked at the start of each pass. By default, every pass starts at 0.
    """

    def __init__(
        self,
        batches: Dataset[T],
        splits: Splits,
        length: int,
        workers: Workers,
        first_number: Callable[[], int] | None = None,
    ) -> None:
        self.batches, self.splits, self.length = batches, splits, length
        self.workers, self.first_number = workers, first_number
        self._numbers: list[int] = []
        self._pool: DataLoader[T] | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[T]:
        # A generator, so this runs at the first batch: after a resumed run has its state.
        first = self.first_number() if self.first_number else 0
        numbers = range(first, first + self.length)
        if self.workers.count == 0 or self.length == 1:
            yield from map(self.batches.__getitem__, numbers)
            return
        self._numbers[:] = numbers
        if self._pool is None:
            self._pool = DataLoader(
                self.batches,
                batch_size=None,
                sampler=self._numbers,
                num_workers=min(self.workers.count, self.length),
                pin_memory=self.workers.pin_memory,
                multiprocessing_context=self.workers.start_method,
                generator=torch.Generator(),
                persistent_workers=True,
            )
        yield from self._pool

    def close(self) -> None:
        """Let the workers end. Another pass starts new ones."""
        self._pool = None

    # The position follows from the Trainer's own progress. These tell Lightning that resuming in
    # the middle of an epoch is safe.
    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        pass
