"""Finds the image, label and lesion of each row of a table."""

from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from dermadapt.data.tables import Table, read_table
from dermadapt.data.vocabulary import KNOWN, class_name, column_name
from dermadapt.errors import InputError, some

_USUAL = KNOWN["columns"]


@dataclass(frozen=True)
class Columns:
    """The user's names for columns. A table that lacks one falls back on the usual names."""

    image: str | None = None
    label: str | None = None
    lesion: str | None = None
    patient: str | None = None

    def candidates(self, role: str) -> list[str]:
        """The headers that can play a role, best first."""
        named = getattr(self, role)
        return [*([column_name(named)] if named else []), *_USUAL[role]]

    def check_used(self, headers: Collection[str]) -> None:
        """Refuse a name that is in none of the tables' headers, which must be a slip."""
        for role, named in asdict(self).items():
            if named and headers and column_name(named) not in headers:
                raise InputError(
                    f"No table has the column {named!r}. "
                    f"Set --{role}_column to one of: {some(headers, 30)}."
                )


def open_table(table: Path | pd.DataFrame, columns: Columns, extra: Collection[str] = ()) -> Table:
    """Read every column that may say something about an image, and the `extra` ones."""
    wanted = {
        *(column_name(name) for name in astuple(columns) if name),
        *chain.from_iterable(_USUAL.values()),
        *chain.from_iterable(layout["label"] for layout in KNOWN["layouts"]),
        *extra,
    }
    return read_table(table, columns.candidates("image"), wanted)


def interpret(table: Table, columns: Columns) -> pd.DataFrame:
    """The columns `image`, `label`, `lesion` and `patient`. What is not known is empty text."""
    cells = table.cells
    ids = {role: _first_filled(cells, columns.candidates(role)) for role in ("lesion", "patient")}
    return pd.DataFrame(
        {
            "image": _first_filled(cells, columns.candidates("image")),
            "label": _labels(table, columns),
            **{r: i.mask(i.str.lower().isin(KNOWN["blank_labels"]), "") for r, i in ids.items()},
        },
        dtype=object,
    )


def _first_filled(cells: pd.DataFrame, names: list[str]) -> "pd.Series[Any]":
    present = [name for name in names if name in cells]
    return cells[present[0]] if present else pd.Series("", index=cells.index, dtype=object)


def _spelled(labels: "pd.Series[Any]") -> "pd.Series[Any]":
    return labels.map({label: class_name(label) for label in labels.unique()}).astype(object)


def _labels(table: Table, columns: Columns) -> "pd.Series[Any]":
    cells, candidates = table.cells, columns.candidates("label")
    # The user's own column, or a plain `label`, wins over a published layout.
    if not any(name in cells for name in candidates[: candidates.index("label") + 1]):
        for layout in KNOWN["layouts"]:
            if all(name in cells for name in layout["has"]):
                return _layout_labels(cells, layout)
    one_hot = [name for name in _USUAL["one_hot"] if name in cells]
    if len(one_hot) > 1 and not any(name in cells for name in candidates):
        return _one_hot_labels(table, one_hot)
    return _spelled(_first_filled(cells, candidates))


def _layout_labels(cells: pd.DataFrame, layout: dict[str, Any]) -> "pd.Series[Any]":
    spelled = {name: _spelled(_first_filled(cells, [name])) for name in layout["label"]}
    labels = _first_filled(cells, [])
    for column in spelled.values():
        labels = labels.where(labels != "", column)
    for rule in layout.get("rules", []):
        matches = pd.Series(True, index=cells.index)
        for name, value in rule["where"].items():
            matches &= spelled[name] == value
        for name, value in rule["unless"].items():
            matches &= spelled[name] != value
        labels = labels.mask(matches, rule["label"])
    return labels


def _one_hot_labels(table: Table, names: list[str]) -> "pd.Series[Any]":
    marks = table.cells[names].apply(_spelled)
    marked = marks.isin(["1", "true"])
    unclear = (marked.sum(axis=1) > 1) | ~(marked | marks.isin(["0", "false", ""])).all(axis=1)
    if unclear.any():
        raise InputError(
            f"In {table.name}, the columns {some(names, 12)} must hold 0, with a 1 in at most one "
            f"of them. Mend data row {int(unclear.argmax()) + 1}, or add a label column."
        )
    return _spelled(marked.idxmax(axis=1).where(marked.any(axis=1), ""))
