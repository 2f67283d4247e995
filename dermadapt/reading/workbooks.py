"""Reads the sheets of an xlsx workbook as rows of cells."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dermadapt.errors import InputError

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

# openpyxl has no error of its own: whatever its parsers raise comes through.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
)


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Iterator[Sequence[object]]]]:
    """Each sheet's rows under its title. A cell merged over several rows is in each of them."""
    from openpyxl import load_workbook

    try:
        # Streaming needs far less memory, but does not show merged cells.
        streams = not _has_merged_cells(path)
        with closing(load_workbook(path, read_only=streams, data_only=True)) as book:
            read = _streamed_rows if streams else _unmerged_rows
            yield {sheet.title: read(sheet) for sheet in book.worksheets}
    except InputError:
        raise
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(
            f"{path} is damaged, has a password, or is not an xlsx workbook. "
            "Save it again from the spreadsheet, or as CSV."
        ) from error


def _has_merged_cells(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "worksheets/" in name:
                with archive.open(name) as sheet:
                    end = b""
                    while block := sheet.read(1 << 20):
                        if b"mergeCell " in end + block:
                            return True
                        end = block[-16:]
    return False


def _streamed_rows(sheet: "Worksheet") -> Iterator[Sequence[object]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would drop rows.
    yield from sheet.iter_rows(values_only=True)


def _unmerged_rows(sheet: "Worksheet") -> Iterator[Sequence[object]]:
    merged = {
        (row, cells.min_col): sheet.cell(cells.min_row, cells.min_col).value
        for cells in sheet.merged_cells.ranges
        for row in range(cells.min_row, cells.max_row + 1)
    }
    for row, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield [merged.get((row, column), value) for column, value in enumerate(values, 1)]
