"""An iterable over numbered batches, which Lightning neither wraps nor re-samples."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")


class Loader(Generic[T]):
    """Yields `length` batches, starting from the number that `start` gives."""

    def __init__(
        self,
        batches: Dataset[T],
        length: int,
        start: Callable[[], int] = int,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        self.batches, self.length, self.start = batches, length, start
        self.num_workers, self.pin_memory = num_workers, pin_memory

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[T]:
        # A generator, so `start` is asked at the first batch: after a resumed run has its state.
        numbers = range(first := self.start(), first + self.length)
        if self.num_workers == 0 or self.length == 1:
            yield from map(self.batches.__getitem__, numbers)
        else:
            yield from DataLoader(
                self.batches,
                batch_size=None,
                sampler=numbers,
                num_workers=min(self.num_workers, self.length),
                pin_memory=self.pin_memory,
                generator=torch.Generator(),
            )

    # The position follows from the Trainer's own progress. These tell Lightning that resuming in
    # the middle of an epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
