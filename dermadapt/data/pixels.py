"""Decodes each image once, into the cache."""

import hashlib
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dermadapt.cache import Shelf
from dermadapt.data.copies import HASH_LENGTH
from dermadapt.data.decoding import UnreadableImageError, decode_square
from dermadapt.errors import InputError, counted, some
from dermadapt.progress import track

T = TypeVar("T")

# Before an entry's pixels: the picture's digest and its perceptual hash.
_HEADER = struct.Struct(f"<32s{HASH_LENGTH}s")
_CHUNK = 64


class Pixels:
    """Square `uint8` pictures of one size, keyed by the content of their files."""

    def __init__(self, side: int) -> None:
        self.side = side
        # The number goes up whenever a file would decode differently, and renews features too.
        self.shelf = Shelf(f"pixels-3-{side}")

    def __getitem__(self, key: str) -> NDArray[np.uint8]:
        """A read-only array of shape (side, side, 3)."""
        flat = np.frombuffer(self.shelf[key], np.uint8, offset=_HEADER.size)
        return flat.reshape(self.side, self.side, 3)

    def scan(self, name: str, paths: Sequence[str]) -> pd.DataFrame:
        """Cache what is new. Gives each file's `key`, `digest` and `perceptual_hash`."""
        results = _for_each_file(self._record, paths, f"Reading {name}")
        faults = {p: str(r) for p, r in zip(paths, results, strict=True) if isinstance(r, str)}
        if faults:
            raise InputError(describe_faults(name, faults))
        return pd.DataFrame(results, columns=["key", "digest", "perceptual_hash"], dtype=object)

    def _record(self, path: str, one_at_a_time: Executor) -> tuple[str, str, str] | str:
        try:
            key = file_key(path)
            entry = self.shelf.get(key) or self._add(key, path, one_at_a_time)
        except UnreadableImageError as fault:
            return str(fault)
        digest, perceptual_hash = _HEADER.unpack_from(entry)
        return key, digest.hex(), perceptual_hash.rstrip(b"\0").decode()

    def _add(self, key: str, path: str, one_at_a_time: Executor) -> bytes:
        decoded = decode_square(path, self.side, one_at_a_time)
        if file_key(path) != key:
            raise UnreadableImageError("changed while it was read")
        header = _HEADER.pack(decoded.digest, decoded.perceptual_hash.encode())
        entry = header + decoded.image.tobytes()
        self.shelf[key] = entry
        return entry


def find_faults(paths: Sequence[str]) -> dict[str, str]:
    """What is wrong with each file that cannot be decoded."""

    def fault(path: str, one_at_a_time: Executor) -> str:
        try:
            decode_square(path, 1, one_at_a_time)
        except UnreadableImageError as error:
            return str(error)
        return ""

    found = zip(paths, _for_each_file(fault, paths, "Checking images"), strict=True)
    return {path: cause for path, cause in found if cause}


def describe_faults(name: str, faults: Mapping[str, str]) -> str:
    """One message for all of a domain's bad files."""
    named = [f"{path} ({cause})" for path, cause in faults.items()]
    return (
        f"{counted(len(faults), 'image')} of {name} cannot be read: {some(named)}. "
        "Restore each, save it as JPEG or PNG, or leave it out."
    )


def _for_each_file(
    read: Callable[[str, Executor], T], paths: Sequence[str], description: str
) -> list[T]:
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as one_at_a_time:
        # Pillow warns of odd tags and of sizes below our limit. Neither needs the user.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        return list(in_threads(lambda path: read(path, one_at_a_time), paths, description))


def in_threads(work: Callable[[str], T], items: Sequence[str], description: str) -> Iterator[T]:
    """Map in order over a few threads, with progress. Decoding and hashing release the GIL."""

    def results() -> Iterable[T]:
        # In chunks, so that neither an error nor Ctrl-C waits for a long queue.
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            for start in range(0, len(items), _CHUNK):
                yield from pool.map(work, items[start : start + _CHUNK])

    return track(results(), description, len(items))


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def file_key(path: str) -> str:
    """A digest of a file's bytes."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error
