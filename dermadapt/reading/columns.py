"""Finds the image, label, lesion and patient of each row of a table."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

import pandas as pd

from dermadapt.errors import InputError, counted, short_list
from dermadapt.reading.diagnoses import class_name
from dermadapt.reading.formats import has_image_suffix
from dermadapt.reading.one_hot import one_hot_labels
from dermadapt.reading.tables import MissingColumnError, Table, read_table
from dermadapt.reading.vocabulary import (
    KNOWN,
    USUAL_COLUMNS,
    any_of,
    column_name,
    identifiers,
    map_distinct,
    spelling,
    words,
)

ROW_FOR_EACH_IMAGE = (
    "A table needs a row for each image: join it to a table that lists each lesion's images."
)
_USUAL = KNOWN["columns"]
_DERMOSCOPY = any_of(KNOWN["wording"]["dermoscopy"])
_OTHER_IMAGE_TYPES = any_of(KNOWN["wording"]["other_image_types"])
_COLUMN_WORDS = {role: any_of(patterns) for role, patterns in KNOWN["column_words"].items()}


@dataclass(frozen=True)
class Columns:
    """The user's names for columns. A table that lacks one falls back on the usual names."""

    image: str | None = None
    label: str | None = None
    lesion: str | None = None
    patient: str | None = None

    def named(self) -> dict[str, str]:
        """The header that the user gave for each role."""
        return {role: column_name(name) for role, name in asdict(self).items() if name is not None}

    def candidates(self, role: str) -> list[str]:
        """The headers that can play a role, best first."""
        named = self.named().get(role)
        return list(dict.fromkeys([*([named] if named else []), *_USUAL[role]]))

    def present(self, role: str, header: Collection[str]) -> list[str]:
        """The columns of a table that can play a role, best first."""
        listed = [name for name in self.candidates(role) if name in header]
        pattern = _COLUMN_WORDS.get(role)
        return listed or [name for name in header if pattern and pattern.search(words(name))]

    def check_used(self, headers: Mapping[str, Sequence[str]]) -> None:
        """Refuse a column that no table has, and a usual label column that the user overrode."""
        found = dict.fromkeys(chain.from_iterable(headers.values()))
        for role, name in self.named().items():
            if name not in found:
                choose = f"Set --{role}_column to one of: {short_list(found, 30)}."
                remedy = (
                    choose if found else f"None of the data is a table: leave out --{role}_column."
                )
                raise InputError(f"No table has the column {getattr(self, role)!r}. {remedy}")
        label = self.named().get("label")
        turned_down = {name for header in headers.values() if label in header for name in header}
        for table, header in headers.items():
            fallback = _label_columns(header, self)
            if label not in header and fallback and turned_down.issuperset(fallback):
                raise InputError(
                    f"{table} has no column {self.label!r}. It has {fallback[0]!r}, but "
                    f"--label_column passes over that column in another table. Rename it to "
                    f"{self.label!r} if it holds the labels, or else remove it."
                )


def open_table(table: Path | pd.DataFrame, columns: Columns, extra: Collection[str] = ()) -> Table:
    """Read every column that may say something about an image, and the `extra` ones."""

    def wanted(header: Sequence[str]) -> set[str]:
        # Without a label column, any column may be a class. Only a class must not be repeated.
        labels = _label_columns(header, columns) or [
            n for n in header if header.count(n) == 1 or class_name(n) in KNOWN["synonyms"]
        ]
        ids = [name for role in _COLUMN_WORDS for name in columns.present(role, header)]
        return {*columns.named().values(), *USUAL_COLUMNS, *labels, *ids, *extra} - {""}

    try:
        return read_table(table, columns.candidates("image"), wanted)
    except MissingColumnError as error:
        raise InputError(f"{error.cause} {_image_column_remedy(error, columns)}") from None


def interpret(table: Table, columns: Columns) -> tuple[pd.DataFrame, list[str]]:
    """A table's dermoscopic rows, and notes on the columns used and the rows left out.

    The rows have `image`, `given_label`, `label`, `lesion` and `patient`, with empty text for
    what is not known.
    """
    cells = table.cells
    used = {role: _first_present(cells, columns, role) for role in ("image", "lesion", "patient")}
    labels, used["label"] = _labels(table, columns, [*USUAL_COLUMNS, *chain(*used.values())])
    rows = pd.DataFrame(
        {
            "image": image_cells(table, columns),
            "given_label": map_distinct(labels, spelling),
            "label": map_distinct(labels, class_name),
            **{r: identifiers(cells[used[r][0]]) if used[r] else "" for r in ("lesion", "patient")},
        },
        dtype=object,
    )
    if used["label"] and used["label"][0] != columns.named().get("label"):
        _check_one_is_positive(table, rows["label"], used["label"][0])
    rows, notes = _dermoscopic(table, rows)
    # A table of just these two, such as a list, leaves nothing to choose.
    if columns.named() or not {"image", "label"}.issuperset(table.header):
        roles = [
            f"{role} from {short_list(used[role], 12)}" for role in asdict(columns) if used[role]
        ]
        lacks = [name for name in columns.named().values() if name not in table.header]
        notes.append(
            f"Columns: {'; '.join(roles)}{f'; it has no {short_list(lacks)}' if lacks else ''}."
        )
    return rows, notes


def image_cells(table: Table, columns: Columns) -> "pd.Series[str]":
    """What each row of a table calls its image."""
    return table.cells[_first_present(table.cells, columns, "image")[0]]


def _is_other_image_type(text: str) -> bool:
    return bool(_OTHER_IMAGE_TYPES.search(words(text))) and not _DERMOSCOPY.search(words(text))


def _first_present(cells: pd.DataFrame, columns: Columns, role: str) -> list[str]:
    """The best column for a role as a list of one, or an empty list. Filled columns go first."""
    present = columns.present(role, list(cells))
    named = columns.named().get(role)
    return ([name for name in present if name == named or any(cells[name])] or present)[:1]


def _label_columns(header: Sequence[str], columns: Columns) -> list[str]:
    candidates = columns.candidates("label")
    present = [name for name in candidates if name in header]
    # The user's own column, or a plain `label`, wins over a published layout.
    if not {candidates[0], "label"}.intersection(present):
        for layout in KNOWN["layouts"]:
            if all(name in header for name in layout["has"]):
                return [name for name in layout["label"] if name in header]
    return present[:1]


def _labels(
    table: Table, columns: Columns, not_classes: list[str]
) -> tuple["pd.Series[str]", list[str]]:
    names = _label_columns(table.header, columns)
    if not names:
        return one_hot_labels(table, not_classes)
    labels = table.cells[names[0]]
    for name in names[1:]:
        is_blank = labels.isin([x for x in labels.unique() if spelling(x) in KNOWN["blank_labels"]])
        labels = labels.mask(is_blank, table.cells[name])
    return labels, names


def _check_one_is_positive(table: Table, labels: "pd.Series[str]", column: str) -> None:
    """Refuse a 0/1 column in which 0 is melanoma, as after numbering names alphabetically."""
    if set(labels) - {""} != {"0", "1"}:
        return
    for other in (name for name in _USUAL["label"] if name in table.cells):
        names = map_distinct(table.cells[other], class_name)
        is_known, is_positive = (names != "") & (labels != ""), names.isin(KNOWN["positive_labels"])
        if is_positive[is_known].any() and (is_positive == (labels == "0"))[is_known].all():
            raise InputError(
                f"In {table.name}, {column} is 0 wherever {other} is {names[is_positive].iloc[0]}, "
                f"but 1 would be the class to detect. Give --label_column {other}."
            )


def _dermoscopic(table: Table, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    column = next((name for name in _USUAL["image_type"] if name in table.cells), None)
    if column is None:
        return rows, []
    counts = table.cells[column].value_counts()
    others = {kind: count for kind, count in counts.items() if _is_other_image_type(kind)}
    if not others:
        return rows, []
    named = short_list([f"{kind} {count:,}" for kind, count in others.items()])
    if len(others) == len(counts):
        raise InputError(
            f"{table.name} lists no dermoscopic image. Its {column} is: {named}. "
            f"To use these pictures all the same, remove the column {column}."
        )
    note = f"{counted(sum(others.values()), 'image')} left out as not dermoscopic: {named}."
    return rows[~table.cells[column].isin(others)], [note]


def _image_column_remedy(error: MissingColumnError, columns: Columns) -> str:
    header, row = error.header, error.first_row
    with_files = [name for name, cell in zip(header, row, strict=False) if has_image_suffix(cell)]
    names = [column_name(name) for name in header]
    if with_files and not with_files[0]:
        return "The column that holds the images has no name. Call it image."
    remedy = "name the one that holds the images with --image_column"
    if with_files:
        remedy = f"give --image_column {with_files[0]!r}"
    if not _label_columns(names, columns):
        remedy += ", and any labels' with --label_column"
    if not with_files and set(names).intersection(columns.candidates("lesion")):
        return f"{ROW_FOR_EACH_IMAGE} If it has such rows, {remedy}."
    return f"To read it, {remedy}."
