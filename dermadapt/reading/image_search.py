"""Gives each row of a command's tables its own picture, when several folders have its name."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from dermadapt.errors import InputError, short_list
from dermadapt.reading.image_index import ImageIndex, Match


@dataclass(frozen=True)
class ImageColumn:
    """What one table calls its images, and the folder that the table is in."""

    table: str
    folder: Path
    cells: Sequence[str]


@dataclass(frozen=True, eq=False)
class _Found:
    """The files that one folder has for one table's cells.

    `is_needed` is true if at least half of them are in no other folder.
    """

    column: ImageColumn
    index: ImageIndex
    files: dict[str, tuple[str, ...]]
    is_needed: bool

    @property
    def closeness(self) -> int:
        """2 for a folder that holds the table or has its name, 1 for one below it, else 0."""
        own, folder = Path(os.path.abspath(self.column.folder)), self.index.folder
        if own == folder or Path(self.column.table).stem == folder.name:
            return 2
        return int(folder.is_relative_to(own))

    def shares_files(self, other: "_Found") -> bool:
        return not set(self.files.values()).isdisjoint(other.files.values())


class ImageSearch:
    """Looks for tables' images in the folders that the user named, and beside each table."""

    def __init__(self, named: Sequence[Path]) -> None:
        for folder in named:
            if not folder.is_dir():
                raise InputError(f"The image folder {folder} does not exist. Check --images.")
        self._folders = list({os.path.abspath(folder): folder for folder in named}.values())
        self._named = [ImageIndex(folder, is_named=True) for folder in self._folders]
        self._beside: dict[Path, ImageIndex] = {}

    def indexes(self, column: ImageColumn) -> list[ImageIndex]:
        """Everywhere that a table's images may be."""
        if column.folder not in self._beside:
            self._beside[column.folder] = ImageIndex(column.folder, False, self._folders)
        return [*self._named, self._beside[column.folder]]

    def find(self, columns: Sequence[ImageColumn]) -> list[dict[str, str]]:
        """For each table, the absolute path of each cell that has a picture."""
        found = [self._candidates(column, is_alone=len(columns) == 1) for column in columns]
        return [
            _choose(own, [one for other in found if other is not own for one in other])
            for own in found
        ]

    def _candidates(self, column: ImageColumn, is_alone: bool) -> list[_Found]:
        cells, matches = dict.fromkeys(column.cells), dict[ImageIndex, dict[str, Match]]()
        for index in self.indexes(column):
            # The table's own folder may be vast, so it is not walked without need.
            exact = {c for each in matches.values() for c, m in each.items() if not m.replaced}
            if not index.is_named and is_alone and len(exact) == len(cells):
                break
            matches[index] = {cell: match for cell in cells if (match := index.find(cell)).paths}
        files = _without_false_moves(matches)
        found = []
        for index, own in files.items():
            elsewhere = {cell for other in files if other is not index for cell in files[other]}
            if own:
                is_needed = 2 * len(own.keys() - elsewhere) >= len(own)
                found.append(_Found(column, index, own, is_needed))
        return found


def _without_false_moves(
    matches: dict[ImageIndex, dict[str, Match]],
) -> dict[ImageIndex, dict[str, tuple[str, ...]]]:
    """Drop the matches that ignore a cell's leading folders, where those folders matter.

    `patient_b/3.jpg` is not `3.jpg` if `patient_a/` is there, or if `patient_c/3.jpg` is listed.
    """
    moves: set[str] = set()
    origins = defaultdict(set)
    for each in matches.values():
        for cell, match in each.items():
            if "/" in cell.replace("\\", "/").removeprefix("./"):
                moves.add(match.replaced)
            if match.replaced:
                origins[match.paths].add(match.replaced)

    def is_true(match: Match) -> bool:
        if not match.replaced:
            return True
        parts = match.replaced.split("/")[:-1]
        shorter = ("".join(f"{part}/" for part in parts[:n]) for n in range(len(parts)))
        return moves.isdisjoint(shorter) and len(origins[match.paths]) == 1

    return {
        index: {cell: match.paths for cell, match in each.items() if is_true(match)}
        for index, each in matches.items()
    }


def _choose(found: list[_Found], of_other_tables: list[_Found]) -> dict[str, str]:
    """Pick a file for each cell. If two folders differ under one name, use only one of them."""
    beaten, ties = set(), []
    for first, second in combinations(found, 2):
        shared = (cell for cell in first.files if cell in second.files)
        differing = (c for c in shared if first.files[c] != second.files[c])
        cell = next((c for c in differing if not _same(first.files[c] + second.files[c])), None)
        if cell is None:
            continue
        if loser := _loser(first, second, of_other_tables):
            beaten.add(loser)
        else:
            ties.append((first, second, cell))
    for first, second, cell in ties:
        if beaten.isdisjoint([first, second]):
            raise InputError(
                f"The image {cell!r} of {first.column.table} could be any of "
                f"{short_list(first.files[cell] + second.files[cell])}. Write each image's full "
                "path in the table, or put each table in the folder of its own images."
            )
    chosen: dict[str, str] = {}
    for one in found:
        for cell, paths in {} if one in beaten else one.files.items():
            if cell not in chosen and not _same(paths):
                raise InputError(
                    f"The image {cell!r} of {one.column.table} could be any of "
                    f"{short_list(paths)}. "
                    "Give its path in the table, or name just its own folder with --images."
                )
            chosen.setdefault(cell, paths[0])
    return chosen


def _loser(first: _Found, second: _Found, of_other_tables: list[_Found]) -> _Found | None:
    """Of two conflicting folders, the one that is not this table's, or `None` if unclear."""

    def rivals(one: _Found) -> list[_Found]:
        return [other for other in of_other_tables if other.index is one.index]

    def is_free(one: _Found) -> bool:
        return not any(other.is_needed and other.shares_files(one) for other in rivals(one))

    def is_nearest(one: _Found) -> bool:
        nearest_rival = max((other.closeness for other in rivals(one)), default=0)
        return one.index.is_named and one.closeness > nearest_rival

    def is_named_for_it(one: _Found) -> bool:
        is_claimed = any(
            other.shares_files(one) or (other.is_needed and not one.closeness)
            for other in rivals(one)
        )
        return one.index.is_named and not is_claimed and not second.index.is_named

    evidence: list[Callable[[_Found], bool]] = [lambda one: one.is_needed, is_free]
    evidence += [is_nearest] if rivals(first) or rivals(second) else []
    for speaks_for in [*evidence, is_named_for_it]:
        if speaks_for(first) != speaks_for(second):
            return second if speaks_for(first) else first
    return None


def _same(paths: tuple[str, ...]) -> bool:
    return all(p == paths[0] or filecmp.cmp(paths[0], p, shallow=False) for p in paths[1:])
