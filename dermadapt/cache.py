"""The on-disk cache of decoded pixels and frozen features."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from dermadapt.errors import InputError
from dermadapt.files import replacing

VARIABLE = "DERMADAPT_CACHE"
_CHECKSUM_BYTES = 4
_OWN_FILE = re.compile(r"[0-9a-f]{32,}(-\w+|\.bmp)?|\.lock\d*|\.[0-9a-f]{32}\.part")


def location() -> Path:
    """The cache's folder: a private one inside `$DERMADAPT_CACHE` or the user's cache folder."""
    chosen = os.environ.get(VARIABLE)
    base = Path(chosen).expanduser().absolute() if chosen else user_cache_path("dermadapt")
    # A folder of our own, so that restricting or clearing it cannot touch the user's files.
    return base / "dermadapt-store"


def size() -> int:
    """The bytes that the cache holds."""
    return sum(path.stat().st_size for path in location().rglob("*") if path.is_file())


def clear() -> None:
    """Delete everything in the cache. It is rebuilt when next needed."""
    if location().is_symlink():
        # The link stays, and so does whatever else the user keeps in the folder that it leads to.
        for folder in location().glob("*/"):
            names = [] if folder.is_symlink() else os.listdir(folder)
            if names and all(map(_OWN_FILE.fullmatch, names)):
                shutil.rmtree(folder)
    elif location().exists():
        shutil.rmtree(location())


class CacheFolder:
    """Entries of one kind, each a file that ends in its checksum."""

    def __init__(self, name: str) -> None:
        self.folder = location() / name

    def get(self, key: str) -> memoryview | None:
        """The entry, or `None` if it is absent, unreadable or damaged."""
        try:
            with open(os.path.join(self.folder, key), "rb", buffering=0) as file:
                stored = memoryview(file.read())
        except OSError:
            return None
        entry = stored[:-_CHECKSUM_BYTES]
        return entry if stored[-_CHECKSUM_BYTES:] == _checksum(entry) else None

    def __getitem__(self, key: str) -> memoryview:
        entry = self.get(key)
        if entry is None:
            raise InputError(f"{self.folder} was cleared or damaged during the run. Run it again.")
        return entry

    def __setitem__(self, key: str, entry: bytes) -> None:
        with self.writing(), replacing(self.folder / key) as scratch:
            scratch.touch(mode=0o600)
            scratch.write_bytes(entry + _checksum(entry))

    @contextmanager
    def exclusive(self, shard: int = 0) -> Iterator[None]:
        """Make other ranks and commands wait, so that they find the entries and skip the work."""
        lock = FileLock(self.folder / f".lock{shard or ''}", mode=0o600)
        with self.writing():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the store for its owner alone, and explain a failure to write to it."""
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to the cache at {self.folder.parent}: {error.strerror}. "
                f"Free some space, or set {VARIABLE} to a folder you can write to."
            ) from error


def _checksum(entry: bytes | memoryview) -> bytes:
    # Started at 1, so that a file of zeros left by a power cut never passes.
    return zlib.crc32(entry, 1).to_bytes(_CHECKSUM_BYTES)
