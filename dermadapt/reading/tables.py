"""Reads a CSV, TSV, xlsx or image list into a frame of text, however it was saved."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from dermadapt.errors import InputError, short_list
from dermadapt.files import unescape_cell
from dermadapt.reading.decoding import image_suffixes
from dermadapt.reading.other_formats import other_format
from dermadapt.reading.vocabulary import KNOWN, USUAL_COLUMNS, column_name
from dermadapt.reading.workbooks import open_sheets
from dermadapt.text import read_text

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 100
_DELIMITERS = ",;\t|"
_HEADER_WORDS = USUAL_COLUMNS | set(KNOWN["synonyms"])

Rows = Iterable[Sequence[str]]
Wanted = Collection[str] | Callable[[Sequence[str]], Collection[str]]


class MissingColumnError(InputError):
    """No row of a table names the column that it must have.

    Attributes:
        cause: The message without its remedy.
        header: The row that looks most like a header.
        first_row: The row below that.
    """

    cause: str
    header: Sequence[str]
    first_row: Sequence[str]


@dataclass(frozen=True)
class Table:
    """The wanted columns as stripped text, and the names of all the columns found."""

    name: str
    cells: pd.DataFrame
    header: list[str]


def read_table(table: Path | pd.DataFrame, keys: Collection[str], wanted: Wanted) -> Table:
    """Read the columns below the row that names one of the columns in `keys`.

    `wanted` lists the columns to keep, or is a function that picks them from the header.
    """
    if isinstance(table, pd.DataFrame):
        return _from_rows("the DataFrame", _frame_rows(table), keys, wanted)
    if found := other_format(str(table)):
        raise InputError(f"{table} is {found.name}, which is not read as images. {found.remedy}")
    if table.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_workbook(table, keys, wanted)
    try:
        return _read_text(table, keys, wanted)
    except csv.Error as error:
        raise InputError(f"{table} is not valid CSV ({error}). Look for a stray quote.") from error


def _frame_rows(frame: pd.DataFrame) -> Rows:
    _check_length("The DataFrame", len(frame))
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    text = frame.astype(object).where(frame.notna(), "")
    rows = chain([list(frame.columns)], text.itertuples(index=False))
    return (list(map(_cell_text, row)) for row in rows)


def _read_text(path: Path, keys: Collection[str], wanted: Wanted) -> Table:
    with path.open("rb") as file:
        # Counting first refuses an oversized table before it can fill the memory.
        count = 0
        while block := file.read(1 << 20):
            count += block.count(b"\n")
            _check_length(str(path), count - 1)
    split = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = (f"{line}\n" for line in split)
    top = list(islice(lines, _HEADER_WITHIN))
    delimiter = max(_DELIMITERS, key=lambda mark: _fit(top, mark, keys))
    is_list = any(_listed_image().fullmatch(line.strip()) for line in _filled(top)[:1])
    if is_list and not _fit(top, delimiter, keys)[0]:
        return _from_rows(str(path), _listed(path, chain(top, lines)), ["image"], wanted)
    rows = csv.reader(chain(top, lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    return _from_rows(str(path), rows, keys, wanted)


def _listed_image() -> re.Pattern[str]:
    suffix = "|".join(map(re.escape, image_suffixes()))
    return re.compile(rf'"?(.+?(?:{suffix}))"?(?:[\s,;]+([^,;\t]*))?', re.IGNORECASE)


def _filled(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip()]


def _fit(lines: list[str], delimiter: str, keys: Collection[str]) -> tuple[int, int]:
    """Score a delimiter: by the width of the header that it finds, then by the rows below."""
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    at = _header_row(rows, keys)
    if at is None:
        return 0, sum(line.count(delimiter) for line in lines)
    # Any delimiter finds a one-column header. The right one leaves the rows below in one piece.
    return len(rows[at]), -sum(len(row) for row in rows[at:])


def _header_row(rows: Sequence[Sequence[str]], keys: Collection[str]) -> int | None:
    def known(row: Sequence[str]) -> int:
        names = set(map(column_name, row))
        return 0 if names.isdisjoint(keys) else len(names & {*keys, *_HEADER_WORDS})

    # The best row and not the first, since a title such as "File: visits" can hold a key too.
    counts = [known(row) for row in rows]
    return counts.index(max(counts)) if any(counts) else None


def _listed(path: Path, lines: Iterable[str]) -> Iterator[Sequence[str]]:
    """Rows of a list with no header, whose lines are `path` or `path label`."""
    yield "image", "label"
    pattern = _listed_image()
    for number, line in enumerate(lines, 1):
        if match := pattern.fullmatch(line.strip()):
            yield match[1], (match[2] or "").strip('"')
        elif line.strip():
            raise InputError(
                f"{path} has no header, so each line must be an image file and at most a label. "
                f"Line {number} is {line.strip()[:80]!r}. Mend it, or add a header row."
            )


def _read_workbook(path: Path, keys: Collection[str], wanted: Wanted) -> Table:
    with open_sheets(path) as cells:
        sheets = {title: (list(map(_cell_text, r)) for r in rows) for title, rows in cells.items()}
        tops = {title: list(islice(rows, _HEADER_WITHIN)) for title, rows in sheets.items()}
        found = [title for title, top in tops.items() if _header_row(top, keys) is not None]
        if len(found) > 1:
            raise InputError(
                f"{path} lists images on several sheets ({short_list(found)}). Keep one."
            )
        title = found[0] if found else max(tops, key=lambda title: len(tops[title]))
        return _from_rows(str(path), chain(tops[title], sheets[title]), keys, wanted)


def _cell_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def _from_rows(name: str, rows: Rows, keys: Collection[str], wanted: Wanted) -> Table:
    rows = iter(rows)
    top = list(islice(rows, _HEADER_WITHIN))
    at = _header_row(top, keys)
    if at is None:
        raise _without_header(name, top, keys)
    header = [column_name(cell) for cell in top[at]]
    wanted = wanted(header) if callable(wanted) else wanted
    kept = [i for i, column in enumerate(header) if column in wanted]
    if repeated := {header[i] for i in kept if header.count(header[i]) > 1}:
        raise InputError(
            f"{name} has two columns named {short_list(repeated)}. Rename or remove one."
        )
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
    _check_length(name, len(records))
    cells = pd.DataFrame(records, columns=[header[i] for i in kept], dtype=object)
    return Table(name, cells, [column for column in header if column])


def _without_header(name: str, top: Sequence[Sequence[str]], keys: Collection[str]) -> InputError:
    rows = [[cell.strip() for cell in row] for row in top if "".join(row).strip()]
    if not rows:
        return InputError(f"{name} is empty. Give a table with a header and rows.")
    # A header reaches as far right as the rows below it do, even if an index has no name.
    reach = [max(i for i, cell in enumerate(row) if cell) for row in rows]
    at = reach.index(max(reach))
    cause = (
        f"{name} has no column named {short_list(keys, 3)}. "
        f"Its columns are: {short_list(list(filter(None, rows[at])), 30)}."
    )
    error = MissingColumnError(f"{cause} Add it.")
    error.cause, error.header, error.first_row = cause, rows[at], [*rows[at + 1 :], []][0]
    return error


def _check_length(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows, the limit. Split or sample it.")
