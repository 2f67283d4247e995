"""Decodes each image once, into the cache."""

import hashlib
import struct
from collections.abc import Sequence
from concurrent.futures import Executor
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dermadapt.cache import CacheFolder
from dermadapt.errors import InputError
from dermadapt.reading.decoding import UnreadableImageError, decode_square
from dermadapt.reading.domain import Domain
from dermadapt.reading.faults import describe_faults, for_each_file
from dermadapt.reading.perceptual_hash import HASH_LENGTH

# Before an entry's pixels: the picture's digest and its perceptual hash.
_HEADER = struct.Struct(f"<32s{HASH_LENGTH}s")
# Kept while a domain lives, so that repeated runs read no file twice.
_scans: WeakKeyDictionary[Domain, dict[int, pd.DataFrame]] = WeakKeyDictionary()


class Pixels:
    """Square `uint8` pictures of one size, keyed by the content of their files."""

    def __init__(self, side: int) -> None:
        self.side = side
        # The number goes up whenever a file would decode differently, and renews features too.
        self.store = CacheFolder(f"pixels-3-{side}")

    def __getitem__(self, key: str) -> NDArray[np.uint8]:
        """A read-only array of shape (side, side, 3)."""
        flat = np.frombuffer(self.store[key], np.uint8, offset=_HEADER.size)
        return flat.reshape(self.side, self.side, 3)

    def scan(self, name: str, paths: Sequence[str]) -> pd.DataFrame:
        """Cache what is new. Gives each file's `key`, `digest` and `perceptual_hash`."""
        results = for_each_file(self._record, paths, f"Reading {name}")
        faults = {p: str(r) for p, r in zip(paths, results, strict=True) if isinstance(r, str)}
        if faults:
            raise InputError(describe_faults(name, faults))
        return pd.DataFrame(results, columns=["key", "digest", "perceptual_hash"], dtype=object)

    def _record(self, path: str, one_at_a_time: Executor) -> tuple[str, str, str] | str:
        try:
            key = file_key(path)
            entry = self.store.get(key) or self._add(key, path, one_at_a_time)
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
        self.store[key] = entry
        return entry


def scan_domain(domain: Domain, side: int) -> pd.DataFrame:
    """Decode a domain into the cache. Gives its `rows` with the columns of `Pixels.scan`."""
    scans = _scans.setdefault(domain, {})
    if side not in scans:
        scans[side] = Pixels(side).scan(domain.name, list(domain.rows["path"]))
    return domain.rows.join(scans[side])


def file_key(path: str) -> str:
    """A digest of a file's bytes."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error
