"""Writing files whole or not at all, and never over an input or another command's result."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from dermadapt.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

StrPath = str | os.PathLike[str]

# Spreadsheets run a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
# What a command reads from a folder that it is given, besides the images.
_READ_FROM_FOLDER = re.compile(r"metadata\.csv|.*\.safetensors", re.IGNORECASE)


def existing(path: StrPath) -> Path:
    """The path with `~` expanded. Raises an `InputError` if nothing is there."""
    found = Path(path).expanduser()
    if not os.fspath(path) or not found.exists():
        raise InputError(f"{path} does not exist (looked at {found.absolute()}). Check the path.")
    return found


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    with _scratch_file(Path(path)) as scratch:
        yield scratch
        scratch.replace(path)


@contextmanager
def _scratch_file(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new folder in `parent`, and remove it afterwards. The caller must hold a lock."""
    for left_by_a_kill in parent.glob(f"{prefix}*.part"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    # Not by `tempfile`: on Windows, files made in its folders stay private after they are moved.
    (scratch := parent / f"{prefix}{uuid.uuid4().hex[:8]}.part").mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def move_files(scratch: Path, folder: Path, remove: Iterable[str] = ()) -> None:
    """Move every file in `scratch` to `folder`. If one cannot be replaced, change nothing.

    Args:
        scratch: The new files.
        folder: Where they go, under the same relative paths.
        remove: Further files of `folder` to take out.
    """
    names = [file.relative_to(scratch) for file in sorted(scratch.rglob("*")) if file.is_file()]
    replaced = filter(os.path.lexists, [folder / name for name in (*names, *map(Path, remove))])
    # The old files are first renamed, which Windows refuses for one that is open.
    aside = {file: file.with_name(f".{uuid.uuid4().hex}.part") for file in replaced}
    with ExitStack() as undo:
        for file, hidden in aside.items():
            file.replace(hidden)
            undo.callback(hidden.replace, file)
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.move(scratch / name, folder / name)
            undo.callback(shutil.move, folder / name, scratch / name)
        undo.pop_all()
    for hidden in aside.values():
        hidden.unlink()


def check_closed(file: Path) -> None:
    """Stop before any work if a file that must be replaced is open in a program such as Excel."""
    try:
        file.replace(file)  # This changes nothing, and Windows refuses it for an open file.
    except PermissionError:
        raise InputError(
            f"{file} is open in another program or protected. Close it, or choose another --out."
        ) from None


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: StrPath, value: object) -> None:
    """Write strict JSON, in which an undefined number is `null`."""
    write_text(path, json.dumps(_without_nan(value), indent=2, allow_nan=False) + "\n")


def write_table(path: StrPath, table: pd.DataFrame) -> None:
    """Write a CSV file whose text stays text in a spreadsheet."""
    write_text(path, table.map(_escape_cell).to_csv(index=False, lineterminator="\n"))


def unescape_cell(cell: str) -> str:
    """Undo the guard that `write_table` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def check_writable(folder: Path) -> None:
    """Stop before any work if a result has nowhere to go. The folder need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder you can write to. Choose another --out.")


@contextmanager
def locked(lock_file: Path, wait: bool = True) -> Iterator[None]:
    """Keep other commands out of the block. The system frees the lock if this one is killed."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise InputError(
            f"Another command is writing to {lock_file.parent}. Wait, or choose another --out."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file, and does so on release.
            lock_file.unlink()
        lock.release()


class _Destination:
    """The files that a command will write, checked before its work and again after it."""

    path: Path

    def __init__(self, files: Sequence[Path], overwrite: bool, inputs: object) -> None:
        self._found = {file: _version(file) for file in files}
        self.protect(inputs)
        for file in files:
            if file.exists() and not file.is_file():
                kind = "a folder" if file.is_dir() else "not a regular file"
                raise InputError(f"{file} is {kind}. Give --out a file name.")
            if file.exists() and not overwrite:
                raise InputError(f"{file} exists. Choose another --out, or pass --overwrite.")
            check_writable(file.parent)
            if file.exists():
                check_closed(file)

    def protect(self, inputs: object) -> None:
        """Refuse to replace any of these paths, under whatever name or link it is reached."""
        for file in filter(Path.exists, self._found):
            if any(map(file.samefile, _input_files(inputs))):
                raise InputError(f"{file} is an input of this command. Choose another --out.")

    @contextmanager
    def _moving_in(self, scratch: Path, spare: Path) -> Iterator[None]:
        """Guard the block that moves a result in. If it cannot, the result is kept at `spare`."""
        if changed := [file for file, found in self._found.items() if _version(file) != found]:
            scratch.replace(spare)
            raise InputError(
                f"Something else wrote {changed[0]} while this command ran, and it was kept. "
                f"This command's result is at {spare}. Give each command its own --out."
            )
        try:
            yield
        except PermissionError as error:
            scratch.replace(spare)
            raise InputError(
                f"A file at {self.path} is open in another program or protected, so nothing was "
                f"replaced. This command's result is at {spare}."
            ) from error


class ResultFile(_Destination):
    """A command's one output file. It never replaces an input, or another command's result.

    Args:
        path: Where it goes.
        overwrite: Whether a file that is there now may be replaced.
        inputs: What the command reads: paths, in lists of any depth. Other values are ignored.
    """

    def __init__(self, path: StrPath, overwrite: bool, inputs: object = ()) -> None:
        self.path = Path(path).expanduser()
        super().__init__([self.path], overwrite, inputs)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a scratch path that is moved into place once the block has succeeded."""
        spare = self.path.with_stem(f"{self.path.stem}-{uuid.uuid4().hex[:6]}")
        with (
            locked(self.path.with_name(f".{self.path.name}.lock")),
            _scratch_file(self.path) as scratch,
        ):
            yield scratch
            with self._moving_in(scratch, spare):
                scratch.replace(self.path)


class ResultFolder(_Destination):
    """A command's output files, which are replaced all together or not at all.

    Args:
        path: The folder.
        names: The files that the command writes in it.
        overwrite: Whether files that are there now may be replaced.
        inputs: What the command reads, as for `ResultFile`.
    """

    def __init__(
        self, path: StrPath, names: Sequence[str], overwrite: bool, inputs: object = ()
    ) -> None:
        self.path, self._prefix = Path(path).expanduser(), f".{names[0]}."
        # It exists while files are moved in, so it marks a result that a kill left incomplete.
        self._marker = self.path / ".incomplete"
        super().__init__(
            [self.path / name for name in names], overwrite or self._marker.exists(), inputs
        )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a scratch folder whose files are moved in once all have been written."""
        spare = self.path / f"result-{uuid.uuid4().hex[:6]}"
        with (
            locked(self.path / ".writing.lock"),
            scratch_folder(self.path, self._prefix) as scratch,
        ):
            yield scratch
            with self._moving_in(scratch, spare):
                self._marker.touch()
                try:
                    move_files(scratch, self.path)
                finally:
                    self._marker.unlink()


def _version(file: Path) -> tuple[int, int, int] | None:
    if not file.exists():
        return None
    found = file.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _input_files(inputs: object) -> Iterator[Path]:
    if isinstance(inputs, list | tuple):
        for one in inputs:
            yield from _input_files(one)
    elif isinstance(inputs, str | os.PathLike) and os.path.exists(os.path.expanduser(inputs)):
        yield (path := Path(inputs).expanduser())
        if path.is_dir():
            yield from (
                f for f in path.iterdir() if _READ_FROM_FOLDER.fullmatch(f.name) and f.exists()
            )


def _escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _without_nan(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
