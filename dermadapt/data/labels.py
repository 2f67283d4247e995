"""Works out the classes from the sources, and numbers any domain's labels by them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dermadapt.data.domain import Domain
from dermadapt.data.splits import Rows
from dermadapt.data.vocabulary import class_name, in_order, positive_class
from dermadapt.errors import InputError, counted, some

UNLABELLED = -1


@dataclass(frozen=True)
class Classes:
    """The names of a model's outputs, in order, and the one that scores are about."""

    names: tuple[str, ...]
    positive: str | None

    @property
    def positive_index(self) -> int | None:
        """The positive class's column."""
        return None if self.positive is None else self.names.index(self.positive)

    def number(self, labels: "pd.Series[str]") -> Rows:
        """Each label's column, or `UNLABELLED`."""
        return np.asarray(pd.Index(self.names).get_indexer(pd.Index(labels)), np.int64)

    def labels_of(self, domain: Domain) -> "pd.Series[str]":
        """A domain's labels. Folders that name none of the classes are only folders."""
        labels = domain.rows["label"]
        if domain.has_class_folders and not labels.isin(self.names).any():
            return pd.Series("", index=labels.index, dtype=object)
        return labels

    def left_out(self, domain: Domain, of: str) -> list[str]:
        """Notes on the images whose labels cannot be used."""
        counts = Counter(self.labels_of(domain))
        others = {name: n for name, n in counts.items() if name and name not in self.names}
        notes = []
        if others:
            named = some([f"{name} {n:,}" for name, n in sorted(others.items())], 12)
            total = counted(sum(others.values()), "image")
            notes.append(f"{total} of other classes left out of {of}: {named}.")
        if 0 < counts[""] < len(domain):
            notes.append(f"{counted(counts[''], 'image')} without a label left out of {of}.")
        if domain.conflicts:
            notes.append(f"Listed with two labels, so not scored: {some(domain.conflicts)}.")
        return notes


def find_classes(
    sources: Sequence[Domain], keep: Sequence[object] | None, positive: object | None
) -> Classes:
    """The classes of the sources, or those of them that the user keeps."""
    for source in sources:
        _check_labelled(source)
    found = in_order({label for s in sources for label in s.rows["label"].unique() if label})
    if keep is not None:
        asked = {class_name(part) for name in keep for part in _spelled_out(name, found)}
        if absent := sorted(asked - set(found)):
            raise InputError(
                f"The source has no class {some(absent)}. Choose --classes from: {some(found, 20)}."
            )
        found = in_order(asked)
    if len(found) < 2:
        raise InputError(
            f"The source has only one class ({some(found)}). A classifier needs labelled images "
            "of at least two classes: add another, or widen --classes."
        )
    for source in sources:
        if not source.rows["label"].isin(found).any():
            raise InputError(f"The source {source.name} has no {some(found)} image. Leave it out.")
    return Classes(tuple(found), positive_class(found, positive))


def _spelled_out(name: object, found: list[str]) -> list[str]:
    """Split "melanoma,nevus", unless a class really has that comma."""
    return [str(name)] if class_name(name) in found else str(name).split(",")


def _check_labelled(source: Domain) -> None:
    if source.conflicts:
        raise InputError(
            f"{source.name} lists {counted(len(source.conflicts), 'image')} twice with different "
            f"labels: {some(source.conflicts)}. Keep one row for each."
        )
    if not (source.rows["label"] != "").any():
        remedy = (
            f"Its columns are: {some(source.header, 30)}. Name the labels with --label_column."
            if source.header
            else "Put each class in a folder of its own, or give a table with a label column."
        )
        raise InputError(f"The source {source.name} has no labels. {remedy}")
