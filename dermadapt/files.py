"""Writing files so that a reader finds either the whole file or none of it."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from dermadapt.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

StrPath = str | os.PathLike[str]

# Spreadsheets run a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def existing(path: StrPath) -> Path:
    """The path of something that must be there."""
    found = Path(path).expanduser()
    if not os.fspath(path) or not found.exists():
        raise InputError(f"{path} does not exist (looked at {found.absolute()}). Check the path.")
    return found


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: StrPath, value: Any) -> None:
    """Write strict JSON, in which an undefined number is `null`."""
    write_text(path, json.dumps(_without_nan(value), indent=2, allow_nan=False) + "\n")


def write_table(path: StrPath, table: pd.DataFrame) -> None:
    """Write a CSV file whose text stays text in a spreadsheet."""
    write_text(path, table.map(_escape_cell).to_csv(index=False, lineterminator="\n"))


def unescape_cell(cell: str) -> str:
    """Undo the guard that `write_table` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def refuse_existing(paths: Iterable[Path], overwrite: bool) -> None:
    """Stop before any work if a result would be lost, or has nowhere to go."""
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give --out a file name.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another --out, or pass --overwrite.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{folder} is not a folder you can write to. Choose another --out.")


class ResultFolder:
    """A folder of files that belong together, and so appear together."""

    def __init__(self, path: StrPath, names: Sequence[str], overwrite: bool) -> None:
        self.path, self._prefix = Path(path).expanduser(), f".{names[0]}."
        # Present only while files are moved in. What a kill then leaves is no result to protect.
        self._marker = self.path / ".incomplete"
        refuse_existing([self.path / name for name in names], overwrite or self._marker.exists())

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a scratch folder whose files are moved in once all have been written."""
        self.path.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in self.path.glob(f"{self._prefix}*.part"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with TemporaryDirectory(".part", self._prefix, self.path) as scratch:
            yield Path(scratch)
            self._marker.touch()
            for file in sorted(Path(scratch).iterdir()):
                file.replace(self.path / file.name)
            self._marker.unlink()


def _escape_cell(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
