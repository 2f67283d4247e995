"""Finds the files below one folder that a table's cell may mean."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dermadapt.reading.folders import walk
from dermadapt.reading.formats import has_image_suffix, is_picture
from dermadapt.reading.masks import is_named_mask
from dermadapt.reading.vocabulary import KNOWN


class Match(NamedTuple):
    """What a search for a table's cell found.

    Attributes:
        paths: The files that fit the cell.
        replaced: The cell's leading folders that those paths lack, as after a move.
    """

    paths: tuple[str, ...] = ()
    replaced: str = ""


def image_id(name: str) -> str:
    """A file name without its folders, its suffix or the ending that only some publishers add.

    >>> image_id("images/ISIC_0000017_downsampled.JPG")
    'ISIC_0000017'
    """
    name = name.replace("\\", "/").rpartition("/")[2]
    stem = name.rpartition(".")[0] if has_image_suffix(name) else name
    return stem.removesuffix(KNOWN["id_ending"])


class ImageIndex:
    """The files below a folder, which is walked only if a cell is not simply a path in it.

    Args:
        folder: The folder.
        is_named: Whether the user named it, so that it may stand in for a cell's own folders.
        excluded: Folders below it that have an index of their own.
    """

    def __init__(self, folder: Path, is_named: bool, excluded: Sequence[Path] = ()) -> None:
        self.folder, self.is_named = Path(os.path.abspath(folder)), is_named
        inside = [Path(os.path.abspath(other)) for other in excluded]
        self._excluded = tuple(f"{f.as_posix()}/" for f in inside if f.is_relative_to(self.folder))
        self._given = folder

    def find(self, cell: str) -> Match:
        """The pictures with this path, name or id."""
        cell = cell.replace("\\", "/")
        path = os.path.join(self._given, cell)
        if ("/" in cell or has_image_suffix(cell)) and os.path.isfile(path):
            return Match((_absolute(path),))
        *folders, name = [p for p in _fold(cell).split("/") if p not in ("", ".", "..")] or [""]
        suffix = os.path.splitext(name)[1] if has_image_suffix(name) else ""
        by_replaced = defaultdict(list)
        for file in self._with_id(image_id(name)):
            replaced = self._replaced(folders, file)
            if replaced is not None and file.lower().endswith(suffix) and is_picture(file):
                by_replaced[replaced].append(file)
        for replaced in sorted(by_replaced, key=len):
            if pictures := [file for file in by_replaced[replaced] if not is_named_mask(file)]:
                return Match(tuple(map(os.path.normpath, pictures)), replaced)
        return Match()

    def namesakes(self, cell: str) -> list[str]:
        """Files of any kind with a cell's name or id, which may explain why it is missing."""
        return self._with_id(_fold(image_id(cell)))

    def has_folder(self, cell: str) -> bool:
        """Whether a cell is the name of a folder of files."""
        return _fold(cell) in self._folder_names

    def _with_id(self, identifier: str) -> list[str]:
        # A column of numbers that has a gap is saved as 12.0.
        return self._files.get(identifier) or self._files.get(identifier.removesuffix(".0"), [])

    def _replaced(self, folders: list[str], file: str) -> str | None:
        """The cell's folders that the file lacks, or `None` if it lies in other folders."""
        if not folders:
            return ""
        above, shared = _fold(file).split("/")[:-1], 0
        while shared < min(len(folders), len(above)) and folders[-1 - shared] == above[-1 - shared]:
            shared += 1
        depth = file.count("/") - self.folder.as_posix().rstrip("/").count("/") - 1
        if shared == len(folders) or (self.is_named and shared >= depth):
            return "".join(f"{folder}/" for folder in folders[: len(folders) - shared])
        return None

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        files, root = defaultdict(list), self.folder.as_posix().rstrip("/")
        for name in walk(self.folder, skip_unreadable=not self.is_named):
            if not (path := f"{root}/{name}").startswith(self._excluded):
                identifier = _fold(image_id(name))
                files[identifier].append(path)
                if not has_image_suffix(name) and "." in identifier:
                    files[identifier.rpartition(".")[0]].append(path)
        return files

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_fold(path.split("/")[-2]) for paths in self._files.values() for path in paths}


def _absolute(path: str) -> str:
    # ".." after a link means the link's real parent, which only realpath knows.
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder) if ".." in path else os.path.abspath(folder), name)


def _fold(text: str) -> str:
    # Windows and macOS ignore case, and macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", text).lower()
