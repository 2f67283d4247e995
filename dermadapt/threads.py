"""Spreads work that releases the GIL over this process's cores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import loky

from dermadapt.progress import track

T = TypeVar("T")
_CHUNK = 64


def in_threads(work: Callable[[str], T], items: Sequence[str], description: str) -> Iterator[T]:
    """Map in order over a few threads, with progress. Decoding and hashing release the GIL."""

    def results() -> Iterable[T]:
        # In chunks, so that neither an error nor Ctrl-C waits for a long queue.
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            for start in range(0, len(items), _CHUNK):
                yield from pool.map(work, items[start : start + _CHUNK])

    return track(results(), description, len(items))


def usable_cores() -> int:
    """The cores left to this process by its affinity, its container and `LOKY_MAX_CPU_COUNT`."""
    return int(loky.cpu_count())
