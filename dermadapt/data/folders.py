"""Finds image files: all of those below a folder, or the one that a table names."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from dermadapt.data.vocabulary import KNOWN
from dermadapt.errors import InputError, some
from dermadapt.files import StrPath

_SUFFIXES = tuple(KNOWN["image_suffixes"])
_MASKS = tuple(f"{ending}.png" for ending in KNOWN["mask_endings"])


def is_image(name: str) -> bool:
    """Whether a file name is that of a photograph in a format that we read."""
    return name.lower().endswith(_SUFFIXES) and not name.lower().endswith(_MASKS)


def walk(folder: Path) -> Iterator[str]:
    """The visible files below a folder, in order, as relative paths with forward slashes."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for here, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(here)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith((".", "__MACOSX", "@eaDir")))
        prefix = "".join(f"{part}/" for part in Path(here).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(names) if not name.startswith("."))


def image_id(name: str) -> str:
    """A file name without its suffix or the ending that only some publishers add.

    >>> image_id("ISIC_0000017_downsampled.JPG")
    'ISIC_0000017'
    """
    stem = name.rpartition(".")[0] if name.lower().endswith(_SUFFIXES) else name
    return stem.removesuffix(KNOWN["id_ending"])


def as_folders(images: StrPath | Sequence[StrPath] | None) -> list[Path]:
    """None, one or several folders, as a list."""
    listed = [images] if isinstance(images, str | os.PathLike) else images or []
    return [Path(folder).expanduser() for folder in listed]


class ImageFinder:
    """Resolves what a table calls an image, looking beside the table and in the named folders."""

    def __init__(self, beside: Path, named: Sequence[Path]) -> None:
        for folder in named:
            if not folder.is_dir():
                raise InputError(f"The image folder {folder} does not exist. Check --images.")
        self.beside, self.named = beside, named

    def __call__(self, name: str) -> str:
        """The file's absolute path, or empty text if there is none."""
        name = name.replace("\\", "/")
        if name.lower().endswith(_SUFFIXES) or "/" in name:
            for folder in (self.beside, *self.named):
                if os.path.isfile(path := os.path.join(folder, name)):
                    return _absolute(path)
        parts = [part for part in _fold(name).split("/") if part not in ("", ".", "..")]
        key = _fold(image_id(name.rpartition("/")[2]))
        # A folder that the user named stands in for whatever folders the table spells out.
        matches = _matching(self._in_named.get(key, []), parts)
        matches = matches or _matching(self._in_named.get(key, []), parts[-1:])
        matches = matches or _matching(self._in_beside.get(key, []), parts)
        if not all(filecmp.cmp(matches[0], other, shallow=False) for other in matches[1:]):
            raise InputError(
                f"The image {name!r} could be any of {some(matches)}. "
                "Give its path in the table, or name its folder with --images."
            )
        return _absolute(matches[0]) if matches else ""

    @cached_property
    def _in_named(self) -> dict[str, list[str]]:
        return _index(self.named)

    @cached_property
    def _in_beside(self) -> dict[str, list[str]]:
        return _index([self.beside])


def _absolute(path: str) -> str:
    # ".." after a link means the link's real parent, which only realpath knows.
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder) if ".." in path else os.path.abspath(folder), name)


def _fold(text: str) -> str:
    # Windows and macOS ignore case, and macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", text).lower()


def _index(folders: Sequence[Path]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for folder in folders:
        for name in filter(is_image, walk(folder)):
            index[_fold(image_id(name.rpartition("/")[2]))].append(f"{folder.as_posix()}/{name}")
    return index


def _matching(paths: list[str], parts: list[str]) -> list[str]:
    """The paths that end in the same folders, and in the same suffix if one is given."""
    if not paths:
        return []
    folders = "".join(f"/{part}" for part in parts[:-1])
    suffix = os.path.splitext(parts[-1])[1] if parts[-1].endswith(_SUFFIXES) else ""
    return [
        path
        for path in paths
        if f"/{_fold(path)}".rpartition("/")[0].endswith(folders) and _fold(path).endswith(suffix)
    ]
