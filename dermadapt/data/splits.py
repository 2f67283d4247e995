"""Decides which images train, which validate and which are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dermadapt.data.grouping import Rows, first_images, held_out, shuffled_ranks
from dermadapt.data.leaks import Overlap, marks_of, number_pictures, under_two_labels, with_groups
from dermadapt.data.pixels import scan_domain
from dermadapt.data.summary import summarise_source, summarise_target
from dermadapt.errors import InputError, counted, short_list
from dermadapt.reading.domain import Domain
from dermadapt.reading.labels import UNLABELLED, Classes

# Each fold and each model of a run asks for a domain's marks again.
_marks: WeakKeyDictionary[Domain, dict[int, list[list[str]]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ImageSet:
    """Some images, as parallel arrays.

    Attributes:
        keys: Each image's name in the cache.
        index: Its row in its domain.
        domain: Which source it is from. Zero for the target.
        groups: The set that no split may divide: a patient, or else a lesion with its copies.
        lesions: Its lesion. Copies of a picture show one lesion.
        labels: Class numbers, or `None` where they must stay unseen.
        anonymous_index: What batches carry in place of `index`, where rows would reveal labels.
    """

    keys: list[str]
    index: Rows
    domain: Rows
    groups: Rows
    lesions: Rows
    labels: Rows | None
    anonymous_index: Rows | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def sample(self, count: int) -> "ImageSet":
        """At most `count` images, evenly spaced. Their order follows a hash, so this is random."""
        count = min(count, len(self))
        return self.take(np.linspace(0, len(self), count, endpoint=False).astype(np.int64))

    def take(self, rows: Rows) -> "ImageSet":
        """The images at these places."""
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, keys=[self.keys[row] for row in rows], **arrays)

    @classmethod
    def of(cls, rows: pd.DataFrame, labelled: bool) -> "ImageSet":
        """Take the arrays from rows of the splits' tables."""
        columns = "row", "domain", "group", "lesion_number"
        index, domain, groups, lesions = (rows[c].to_numpy(np.int64) for c in columns)
        labels = rows["number"].to_numpy(np.int64) if labelled else None
        return cls(list(rows["key"]), index, domain, groups, lesions, labels)


@dataclass(frozen=True)
class SplitSettings:
    """The settings that divide the images. `DomainDataModule` documents them."""

    seed: int = 0
    validation_share: float = 0.2
    fold: int | None = None
    folds: int = 5
    max_per_class: int | None = None
    max_target: int | None = None


@dataclass(frozen=True)
class Splits:
    """Every image's role in a run.

    Attributes:
        train: Labelled source images.
        validation: Held-out source images.
        unlabelled: Target images to adapt to. No label has any say in them or in their order.
        test: Target images to score. Those that must not count are `UNLABELLED`.
        predict: Every target image, in the input's order.
        summary: For each domain, the `classes` that were read, those `used` in training, and
            `notes` on what was left out.
    """

    train: ImageSet
    validation: ImageSet
    unlabelled: ImageSet
    test: ImageSet
    predict: ImageSet
    summary: list[dict[str, Any]]


def make_splits(
    sources: Sequence[Domain],
    target: Domain | None,
    classes: Classes,
    side: int,
    split: SplitSettings,
    trained_on: frozenset[str] = frozenset(),
) -> Splits:
    """Decode the images and assign them. `trained_on` holds a stored model's `source_marks`."""
    domains = [*sources, *([] if target is None else [target])]
    rows = pd.concat([_scanned(d, n, classes, side) for n, d in enumerate(domains)])
    rows = rows.reset_index(drop=True)
    source = _grouped_source(rows[rows["domain"] < len(sources)])
    target_rows = _grouped_target(rows[rows["domain"] == len(sources)])
    used = _limit_source(source[~source["two_labels"]], classes, split.max_per_class)
    train, validation = _divide_source(used, classes, split)
    if sources:
        _check_classes_train(train, used, classes)

    marks = trained_on | source_marks(sources, classes, side)
    overlap = Overlap(target_rows, marks)
    target_rows["in_source"] = overlap.among(marks)
    target_rows.loc[target_rows["in_source"] | target_rows["two_labels"], "number"] = UNLABELLED
    validates = overlap.among(_marks_at(sources, side, validation))
    unlabelled, test = _divide_target(target_rows, validates, split)

    summary = [
        summarise_source(d, source[source["domain"] == n], used[used["domain"] == n], classes)
        for n, d in enumerate(sources)
    ]
    adapting = ImageSet.of(unlabelled, labelled=False)
    if target is not None:
        summary.append(summarise_target(target, target_rows, unlabelled, classes, split.max_target))
        if not target.header:
            # Without a table, rows follow the folders, and so the labels.
            places = target_rows.sort_values(["digest", "key"], kind="stable").index
            adapting = replace(adapting, anonymous_index=places.get_indexer(unlabelled.index))
    return Splits(
        ImageSet.of(train, labelled=True),
        ImageSet.of(validation, labelled=True),
        adapting,
        ImageSet.of(test, labelled=True),
        ImageSet.of(target_rows, labelled=False),
        summary,
    )


def describe(summary: Sequence[dict[str, Any]]) -> list[str]:
    """The splits' summary as lines for a terminal."""
    lines = []
    for domain in summary:
        classes = short_list([f"{name} {n:,}" for name, n in domain["classes"].items()], 20)
        lines.append(
            f"{domain['role'].capitalize()} {domain['name']}: {counted(domain['images'], 'image')} "
            f"of {counted(domain['lesions'], 'lesion')}; {classes or 'no labels to score'}."
        )
        lines += [f"  {note}" for note in domain["notes"]]
    return lines


def source_marks(sources: Sequence[Domain], classes: Classes, side: int) -> frozenset[str]:
    """Hashes by which a stored model recognises the sources' pictures, lesions and patients."""
    marks: set[str] = set()
    for source in sources:
        used = np.flatnonzero(source.rows["label"].isin(classes.names))
        marks.update(_marks_of_rows(source, side, used))
    return frozenset(marks)


def _marks_at(sources: Sequence[Domain], side: int, rows: pd.DataFrame) -> set[str]:
    return {
        mark
        for number, source in enumerate(sources)
        for mark in _marks_of_rows(source, side, rows["row"][rows["domain"] == number].to_numpy())
    }


def _marks_of_rows(source: Domain, side: int, rows: Rows) -> Iterator[str]:
    known = _marks.setdefault(source, {})
    if side not in known:
        known[side] = marks_of(scan_domain(source, side))
    return chain.from_iterable(known[side][row] for row in rows.tolist())


def _scanned(domain: Domain, number: int, classes: Classes, side: int) -> pd.DataFrame:
    numbers = classes.number(classes.labels_of(domain))
    return scan_domain(domain, side).assign(
        row=np.arange(len(domain)), domain=number, number=numbers
    )


def _grouped_source(rows: pd.DataFrame) -> pd.DataFrame:
    """The images of the classes, from all sources together."""
    rows = rows.assign(picture=number_pictures(rows))
    rows["two_labels"] = under_two_labels(rows["picture"], rows["label"].where(rows["label"] != ""))
    # Equal ids in two sources stay together even if by coincidence, which costs little.
    return with_groups(rows[rows["number"] != UNLABELLED])


def _grouped_target(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(domain=0, picture=number_pictures(rows))
    labels = rows["number"].where(rows["number"] != UNLABELLED)
    return with_groups(rows.assign(two_labels=under_two_labels(rows["picture"], labels)))


def _strata(source: pd.DataFrame, classes: Classes) -> Rows:
    return np.asarray(source["domain"] * len(classes.names) + source["number"], np.int64)


def _limit_source(source: pd.DataFrame, classes: Classes, limit: int | None) -> pd.DataFrame:
    """At most `limit` images of each class from each source, in order of content."""
    source = source.sort_values(["domain", "digest"], kind="stable")
    strata = _strata(source, classes)
    # The same images under every seed, so that another seed finds their features cached.
    ranks = shuffled_ranks(source["lesion_number"].to_numpy(), strata, seed=0)
    return source[first_images(ranks, strata, limit)]


def _divide_source(
    source: pd.DataFrame, classes: Classes, split: SplitSettings
) -> tuple[pd.DataFrame, pd.DataFrame]:
    ranks = shuffled_ranks(source["group"].to_numpy(), _strata(source, classes), split.seed + 1)
    held = held_out(ranks, split.validation_share, split.fold, split.folds)
    return source[~held], source[held]


def _check_classes_train(train: pd.DataFrame, used: pd.DataFrame, classes: Classes) -> None:
    def absent(rows: pd.DataFrame) -> list[str]:
        present = set(rows["number"])
        return [name for number, name in enumerate(classes.names) if number not in present]

    if lost := absent(used):
        raise InputError(
            f"No image of {short_list(lost)} is left to train on, as each is a copy of a picture "
            "with another label. Keep each picture under one label."
        )
    if lost := absent(train):
        raise InputError(
            f"No image of {short_list(lost)} is left to train on, as all share a patient or a "
            "lesion "
            "with held-out images. Check the patient and lesion columns, or add images of that "
            "class from other patients."
        )


def _divide_target(
    target: pd.DataFrame, validates: NDArray[np.bool_], split: SplitSettings
) -> tuple[pd.DataFrame, pd.DataFrame]:
    # In order of content: in class folders, the order of the files would carry the labels.
    ordered = target.assign(validates=validates).sort_values(["digest", "key"], kind="stable")
    strata = np.zeros(len(ordered), np.int64)
    ranks = shuffled_ranks(ordered["group"].to_numpy(), strata, split.seed)
    held = held_out(ranks, 0, split.fold, split.folds)
    free = ~held & ~ordered["validates"].to_numpy(bool)
    unlabelled = ordered[free][first_images(ranks[free], strata[free], split.max_target)]
    return unlabelled, target if split.fold is None else ordered[held].sort_index()
