"""Decodes each image once, into the cache."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from lightning import Trainer
from numpy.typing import NDArray
from PIL import Image

from dermadapt.cache import CacheFolder
from dermadapt.errors import InputError
from dermadapt.files import StrPath
from dermadapt.reading.decoding import UnreadableImageError, as_rgb, decode_square
from dermadapt.reading.domain import Domain
from dermadapt.reading.faults import describe_faults, for_each_file
from dermadapt.reading.perceptual_hash import HASH_LENGTH

Picture: TypeAlias = StrPath | Image.Image

# Before an entry's pixels: the picture's digest and its perceptual hash.
_HEADER = struct.Struct(f"<32s{HASH_LENGTH}s")
# Kept while a domain lives, so that repeated runs read no file twice.
_scans: WeakKeyDictionary[Domain, dict[int, pd.DataFrame]] = WeakKeyDictionary()


class LocalRank(NamedTuple):
    """One of the `count` processes of a run that share a machine, and so a cache."""

    number: int
    count: int  # type: ignore[assignment]

    def shards(self) -> Iterator[tuple[int, slice]]:
        """Every process's number and its part of a list, beginning with this one's.

        A process works on a shard under that shard's lock. It so does its own part, and finds the
        others done. No barrier is involved, so a process that is alone finishes too.
        """
        for step in range(self.count):
            number = (self.number + step) % self.count
            yield number, slice(number, None, self.count)

    @classmethod
    def of(cls, trainer: Trainer | None) -> "LocalRank":
        """This process's place in a Trainer's run."""
        return cls(trainer.local_rank, trainer.num_devices) if trainer else ONE_PROCESS


ONE_PROCESS = LocalRank(0, 1)


@dataclass
class Pixels:
    """Square `uint8` pictures of one size, keyed by the content of their files."""

    side: int

    def __post_init__(self) -> None:
        # The number goes up whenever a file would decode differently, and renews features too.
        self.store = CacheFolder(f"pixels-3-{self.side}")

    def __getitem__(self, key: str) -> NDArray[np.uint8]:
        """A read-only array of shape (side, side, 3)."""
        flat = np.frombuffer(self.store[key], np.uint8, offset=_HEADER.size)
        return flat.reshape(self.side, self.side, 3)

    def batch(self, keys: Sequence[str]) -> torch.Tensor:
        """Whole pictures, shape (n, 3, side, side)."""
        return torch.from_numpy(np.stack([self[key] for key in keys])).permute(0, 3, 1, 2)

    def scan(self, name: str, paths: Sequence[str], rank: LocalRank = ONE_PROCESS) -> pd.DataFrame:
        """Cache what is new. Gives each file's `key`, `digest` and `perceptual_hash`."""
        results: list[tuple[str, str, str] | str] = [""] * len(paths)
        for number, shard in rank.shards():
            with self.store.exclusive(number) if rank.count > 1 else nullcontext():
                results[shard] = for_each_file(self._record, paths[shard], f"Reading {name}")
        faults = {p: str(r) for p, r in zip(paths, results, strict=True) if isinstance(r, str)}
        if faults:
            raise InputError(describe_faults(name, faults))
        return pd.DataFrame(results, columns=["key", "digest", "perceptual_hash"], dtype=object)

    def _record(self, path: str, one_at_a_time: Executor) -> tuple[str, str, str] | str:
        try:
            key = file_digest(path)
            entry = self.store.get(key) or self._add(key, path, one_at_a_time)
        except UnreadableImageError as fault:
            return str(fault)
        digest, perceptual_hash = _HEADER.unpack_from(entry)
        return key, digest.hex(), perceptual_hash.rstrip(b"\0").decode()

    def _add(self, key: str, path: str, one_at_a_time: Executor) -> bytes:
        decoded = decode_square(path, self.side, one_at_a_time)
        if file_digest(path) != key:
            raise UnreadableImageError("changed while it was read")
        header = _HEADER.pack(decoded.digest, decoded.perceptual_hash.encode())
        entry = header + decoded.image.tobytes()
        self.store[key] = entry
        return entry


def scan_domain(domain: Domain, side: int, rank: LocalRank = ONE_PROCESS) -> pd.DataFrame:
    """Decode a domain into the cache. Gives its `rows` with the columns of `Pixels.scan`."""
    scans = _scans.setdefault(domain, {})
    if side not in scans:
        scans[side] = Pixels(side).scan(domain.name, list(domain.rows["path"]), rank)
    return domain.rows.join(scans[side])


def pixel_batches(
    pictures: Picture | Iterable[Picture], side: int, batch_size: int = 16
) -> Iterator[torch.Tensor]:
    """Paths or PIL images as `uint8` tensors (n, 3, side, side), without the cache."""
    is_single = isinstance(pictures, str | os.PathLike | Image.Image)
    waiting: Iterator[Picture] = iter([pictures] if is_single else pictures)  # type: ignore[arg-type, list-item]
    with ThreadPoolExecutor(1) as one_at_a_time:
        while batch := list(islice(waiting, batch_size)):
            squares = [np.asarray(_square(picture, side, one_at_a_time)) for picture in batch]
            yield torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2)


def _square(picture: Picture, side: int, one_at_a_time: Executor) -> Image.Image:
    if isinstance(picture, Image.Image):
        return as_rgb(picture).resize((side, side), Image.Resampling.BILINEAR)
    if not isinstance(picture, str | os.PathLike):
        raise InputError(f"Give paths or PIL images, not a {type(picture).__name__}.")
    try:
        return decode_square(os.path.expanduser(picture), side, one_at_a_time).image
    except UnreadableImageError as fault:
        raise InputError(describe_faults("the input", {str(picture): str(fault)})) from fault


def file_digest(path: str) -> str:
    """A digest of a file's bytes."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error
