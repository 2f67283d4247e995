"""Finds labels in a table that has a column for each class."""

from collections.abc import Collection

import pandas as pd

from dermadapt.errors import InputError, short_list
from dermadapt.reading.diagnoses import MELANOMA, NEVUS, class_name, usual_name
from dermadapt.reading.tables import Table
from dermadapt.reading.vocabulary import KNOWN, map_distinct, spelling

_KNOWN = KNOWN["one_hot"]
_MARKS = frozenset(_KNOWN["marks"])
_ALLOWED = frozenset([*_MARKS, *_KNOWN["gaps"], *KNOWN["blank_labels"]])


def one_hot_labels(table: Table, ignored: Collection[str]) -> tuple["pd.Series[str]", list[str]]:
    """Each row's label, and the columns that gave them: none, if the table is not one-hot."""
    cells = table.cells.drop(columns=list(ignored), errors="ignore")
    binary = [name for name in cells if all(spelling(c) in _ALLOWED for c in cells[name].unique())]
    marks = pd.DataFrame(
        {name: map_distinct(cells[name], lambda c: spelling(c) in _MARKS) for name in binary},
        index=cells.index,
        dtype=bool,
    )
    published = [n for n in cells if usual_name(n) in (MELANOMA, NEVUS, *_KNOWN["classes"])]
    if len(published) > 1 and (odd := [name for name in published if name not in binary]):
        value = next(cell for cell in cells[odd[0]] if spelling(cell) not in _ALLOWED)
        raise _unclear(table, published, int((cells[odd[0]] == value).argmax()))

    names = _class_columns(marks, published, is_whole_table=len(binary) == len(cells.columns))
    if len(names) < 2:
        return pd.Series("", index=cells.index, dtype=object), []
    count = marks[names].sum(axis=1)
    if (count > 1).any():
        row = int((count > 1).argmax())
        raise _unclear(table, [name for name in names if marks[name].iloc[row]], row)
    labels = marks[names].idxmax(axis=1).where(count == 1, "").astype(object)
    for layout in _KNOWN["unmarked"]:
        if names == layout["columns"]:
            is_filled = cells[names].map(class_name).ne("").all(axis=1)
            labels = labels.mask((count == 0) & is_filled, layout["label"])
    return labels, names


def _class_columns(marks: pd.DataFrame, published: list[str], is_whole_table: bool) -> list[str]:
    """The 0/1 columns that are classes. A flag such as `biopsied` overlaps them, and is not."""
    known = [name for name in marks if name in published]
    kinds = [name for name in marks if class_name(name) in (MELANOMA, NEVUS)]
    if not (known or kinds):
        is_one_hot = is_whole_table and (marks.sum(axis=1) == 1).all()
        return list(marks) if is_one_hot else []
    chosen = list(known)
    # Rarest first, since a flag such as `malignant` spans several classes.
    for name in [*kinds, *marks.sum().sort_values(kind="stable").index]:
        overlap = (marks[name] & marks[chosen].any(axis=1)).sum()
        is_class = overlap == 0 or (
            2 * overlap < marks[name].sum() and not _is_redundant(marks, chosen, name)
        )
        if name not in chosen and marks[name].any() and is_class:
            chosen.append(name)
    # One column beside flags is a 0/1 label, which the user must name.
    if len({*known, *kinds}) < 2 and not (marks[chosen].sum(axis=1) == 1).all():
        return []
    return [name for name in marks if name in chosen]


def _is_redundant(marks: pd.DataFrame, chosen: list[str], name: str) -> bool:
    """Whether other columns give a class to all the rows that this one marks."""
    labelled = marks[chosen].any(axis=1)
    others = [n for n in marks if n != name and not (marks[n] & labelled).any()]
    return bool((labelled | marks[others].any(axis=1))[marks[name]].all())


def _unclear(table: Table, names: list[str], row: int) -> InputError:
    return InputError(
        f"In {table.name}, the columns {short_list(names, 12)} must hold 0, with a 1 in at most "
        f"one of them. Mend data row {row + 1}, or add a label column."
    )
