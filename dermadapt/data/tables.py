"""Reads a CSV, TSV, xlsx or image list into a frame of text, however it was saved."""

import csv
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from dermadapt.data.vocabulary import KNOWN, column_name
from dermadapt.errors import InputError, some
from dermadapt.files import unescape_cell

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 100
_DELIMITERS = ",;\t|"
_SUFFIX = "|".join(re.escape(suffix) for suffix in KNOWN["image_suffixes"])
_LISTED_IMAGE = re.compile(rf'"?(.+?(?:{_SUFFIX}))"?(?:[\s,;]+([^,;\t]*))?', re.IGNORECASE)

Rows = Iterable[Sequence[str]]


@dataclass(frozen=True)
class Table:
    """The wanted columns as stripped text, and the names of all the columns found."""

    name: str
    cells: pd.DataFrame
    header: list[str]


def read_table(table: Path | pd.DataFrame, keys: Collection[str], wanted: Collection[str]) -> Table:
    """Read the `wanted` columns below the first row that names one of the columns in `keys`."""
    if isinstance(table, pd.DataFrame):
        _check_length("The DataFrame", len(table))
        text = table.astype(object).where(table.notna(), "")
        rows = chain([list(table.columns)], text.itertuples(index=False))
        return _from_rows("the DataFrame", (list(map(_cell_text, r)) for r in rows), keys, wanted)
    if table.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_workbook(table, keys, wanted)
    try:
        return _read_text(table, keys, wanted)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{table} is not UTF-8 text. Save it as 'CSV UTF-8' or as an .xlsx workbook."
        ) from error
    except csv.Error as error:
        raise InputError(f"{table} is not valid CSV ({error}). Look for a stray quote.") from error


def _read_text(path: Path, keys: Collection[str], wanted: Collection[str]) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        # Counting first refuses an oversized table before it can fill the memory.
        blocks = iter(lambda: file.read(1 << 20), "")
        lines = 0
        for block in blocks:
            lines += block.count("\n")
            _check_length(str(path), lines - 1)
        file.seek(0)
        top = list(islice(file, _HEADER_WITHIN))
        if "\0" in "".join(top):
            raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "binary data")
        delimiter = max(_DELIMITERS, key=lambda mark: _fit(top, mark, keys))
        is_list = any(_LISTED_IMAGE.fullmatch(line.strip()) for line in _filled(top)[:1])
        if is_list and not _fit(top, delimiter, keys)[0]:
            return _from_rows(str(path), _listed(path, chain(top, file)), ["image"], wanted)
        rows = csv.reader(chain(top, file), delimiter=delimiter, skipinitialspace=True, strict=True)
        return _from_rows(str(path), rows, keys, wanted)


def _filled(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip()]


def _fit(lines: list[str], delimiter: str, keys: Collection[str]) -> tuple[int, int]:
    """How well a delimiter fits: the width of the header it finds, then how often it occurs."""
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    at = _header_row(rows, keys)
    if at is None:
        return 0, sum(line.count(delimiter) for line in lines)
    # Any delimiter finds a one-column header. The right one leaves the rows below in one piece.
    return len(rows[at]), -sum(len(row) for row in rows[at:])


def _header_row(rows: Sequence[Sequence[str]], keys: Collection[str]) -> int | None:
    def known(row: Sequence[str]) -> int:
        names = set(map(column_name, row))
        others = chain.from_iterable(KNOWN["columns"].values())
        return 0 if names.isdisjoint(keys) else len(names & {*keys, *others})

    # The best row and not the first, since a title such as "File: visits" can hold a key too.
    counts = [known(row) for row in rows]
    return counts.index(max(counts)) if any(counts) else None


def _listed(path: Path, lines: Iterable[str]) -> Iterator[Sequence[str]]:
    """Rows of a list with no header, whose lines are `path` or `path label`."""
    yield "image", "label"
    for number, line in enumerate(lines, 1):
        if match := _LISTED_IMAGE.fullmatch(line.strip()):
            yield match[1], (match[2] or "").strip('"')
        elif line.strip():
            raise InputError(
                f"{path} has no header, so each line must be an image file and at most a label. "
                f"Line {number} is {line.strip()[:80]!r}. Mend it, or add a header row."
            )


def _read_workbook(path: Path, keys: Collection[str], wanted: Collection[str]) -> Table:
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{path} is not an xlsx workbook. Save it again, or as CSV.") from error
    try:
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state a wrong size, which would drop rows.
            rows = (list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True))
            top = list(islice(rows, _HEADER_WITHIN))
            sheets[sheet.title] = (top, rows)
        found = [name for name, (top, _) in sheets.items() if _header_row(top, keys) is not None]
        if len(found) > 1:
            raise InputError(f"{path} lists images on several sheets ({some(found)}). Keep one.")
        return _from_rows(str(path), chain(*sheets[(found or list(sheets))[0]]), keys, wanted)
    finally:
        book.close()


def _cell_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def _from_rows(name: str, rows: Rows, keys: Collection[str], wanted: Collection[str]) -> Table:
    rows = iter(rows)
    top = list(islice(rows, _HEADER_WITHIN))
    at = _header_row(top, keys)
    if at is None:
        widest = max(([c.strip() for c in row if c.strip()] for row in top), key=len, default=[])
        if not widest:
            raise InputError(f"{name} is empty. Give a table with a header and rows.")
        remedy = "Name the one that holds the images with --image_column."
        raise InputError(
            f"{name} has no column named {some(keys, 3)}. Its columns are: {some(widest, 30)}. "
            + (remedy if "image" in keys else "Add it.")
        )
    header = [column_name(cell) for cell in top[at]]
    kept = [i for i, column in enumerate(header) if column in wanted]
    if repeated := {header[i] for i in kept if header.count(header[i]) > 1}:
        raise InputError(f"{name} has two columns named {some(repeated)}. Rename or remove one.")
    width, titles = len(header), [top[at][i].strip() for i in kept]
    records = []
    for number, row in enumerate(chain(top[at + 1 :], rows), at + 2):
        if len(row) != width:
            if any(cell.strip() for cell in row[width:]):
                raise InputError(
                    f"Row {number} of {name} has {len(row)} cells, but the header has {width}. "
                    "Name every column, and put quotes around a value that holds the separator."
                )
            row = [*row, *[""] * width]
        record = [unescape_cell(row[i].strip()) for i in kept]
        if any(record) and record != titles:
            records.append(record)
    cells = pd.DataFrame(records, columns=[header[i] for i in kept], dtype=object)
    return Table(name, cells, [column for column in header if column])


def _check_length(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows, the limit. Split or sample it.")
