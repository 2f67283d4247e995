"""Decides which images train, which validate and which are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dermadapt.data.grouping import Rows, first_images, held_out, shuffled_ranks
from dermadapt.data.leaks import Overlap, digests_of, number_pictures, under_two_labels, with_groups
from dermadapt.data.pixels import Pixels, scan_domain
from dermadapt.data.summary import DomainSummary, summarise_source, summarise_target
from dermadapt.errors import InputError, counted, short_list
from dermadapt.reading.domain import Domain
from dermadapt.reading.labels import UNLABELLED, Classes

# Each fold and each model of a run asks for a domain's digests again.
_digests: WeakKeyDictionary[Domain, dict[int, list[list[str]]]] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class ImageSet:
    """Some decoded images without their labels, as parallel arrays.

    Attributes:
        keys: Each image's name in the cache.
        names: Its name as the user gave it.
        index: Its row in its domain.
        domain: Which source it is from. Zero for the target.
        groups: The set that no split may divide: a patient, or else a lesion with its copies.
        lesions: Its lesion. Copies of a picture show one lesion.
        anonymous_index: What batches carry in place of `index`, where rows would reveal labels.
    """

    keys: list[str]
    names: NDArray[np.object_]
    index: Rows
    domain: Rows
    groups: Rows
    lesions: Rows
    anonymous_index: Rows | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def sample(self, count: int) -> Self:
        """At most `count` images, evenly spaced. Their order follows a digest, so it is random."""
        count = min(count, len(self))
        return self.take(np.linspace(0, len(self), count, endpoint=False).astype(np.int64))

    def take(self, rows: Rows) -> Self:
        """The images at these places."""
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, keys=[self.keys[row] for row in rows], **arrays)


@dataclass(frozen=True, kw_only=True)
class LabelledImageSet(ImageSet):
    """An `ImageSet` with the class number of each image in `labels`."""

    labels: Rows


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
        summary: What was read and used of each source, and then of the target.
        classes: What the labels' numbers mean.
        pixels: The decoded pictures.
        trained_on: Digests of the sources' pictures, lesions and patients, and of those that
            trained the model earlier. Target images that match one are not scored.
    """

    train: LabelledImageSet
    validation: LabelledImageSet
    unlabelled: ImageSet
    test: LabelledImageSet
    predict: ImageSet
    summary: list[DomainSummary]
    classes: Classes
    pixels: Pixels
    trained_on: frozenset[str]


def make_splits(
    sources: Sequence[Domain],
    target: Domain | None,
    classes: Classes,
    side: int,
    split: SplitSettings,
    trained_on: frozenset[str],
) -> Splits:
    """Decode the images and assign them. `Splits` explains `trained_on`."""
    domains = [*sources, *([] if target is None else [target])]
    rows = pd.concat([_scanned(d, n, classes, side) for n, d in enumerate(domains)])
    rows = rows.reset_index(drop=True)
    source = _grouped_source(rows[rows["domain"] < len(sources)])
    target_rows = _grouped_target(rows[rows["domain"] == len(sources)])
    used = _limit_source(source[~source["two_labels"]], classes, split.max_per_class)
    train, validation = _divide_source(used, classes, split)
    if sources:
        _check_classes_train(train, used, classes)

    overlap = Overlap(target_rows, trained_on)
    target_rows["in_source"] = overlap.among(trained_on)
    target_rows.loc[target_rows["in_source"] | target_rows["two_labels"], "number"] = UNLABELLED
    validates = overlap.among(_digests_at(sources, side, validation))
    unlabelled, test = _divide_target(target_rows, validates, split)

    summary = [
        summarise_source(d, source[source["domain"] == n], used[used["domain"] == n], classes)
        for n, d in enumerate(sources)
    ]
    adapting = _without_labels(unlabelled)
    if target is not None:
        summary.append(summarise_target(target, target_rows, unlabelled, classes, split.max_target))
        if not target.header:
            # Without a table, rows follow the folders, and so the labels.
            places = target_rows.sort_values(["digest", "key"], kind="stable").index
            adapting = replace(adapting, anonymous_index=places.get_indexer(unlabelled.index))
    return Splits(
        _with_labels(train),
        _with_labels(validation),
        adapting,
        _with_labels(test),
        _without_labels(target_rows),
        summary,
        classes,
        Pixels(side),
        trained_on,
    )


def describe(summary: Sequence[DomainSummary]) -> list[str]:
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


def source_digests(sources: Sequence[Domain], classes: Classes, side: int) -> frozenset[str]:
    """Digests by which a stored model recognises the sources' pictures, lesions and patients."""
    digests: set[str] = set()
    for source in sources:
        used = np.flatnonzero(source.rows["label"].isin(classes.names))
        digests.update(_digests_of_rows(source, side, used))
    return frozenset(digests)


def _digests_at(sources: Sequence[Domain], side: int, rows: pd.DataFrame) -> set[str]:
    return {
        digest
        for number, source in enumerate(sources)
        for digest in _digests_of_rows(
            source, side, rows["row"][rows["domain"] == number].to_numpy()
        )
    }


def _digests_of_rows(source: Domain, side: int, rows: Rows) -> Iterator[str]:
    known = _digests.setdefault(source, {})
    if side not in known:
        known[side] = digests_of(scan_domain(source, side))
    return chain.from_iterable(known[side][row] for row in rows.tolist())


def _without_labels(rows: pd.DataFrame) -> ImageSet:
    return ImageSet(
        keys=list(rows["key"]),
        names=rows["image"].to_numpy(object),
        index=rows["row"].to_numpy(np.int64),
        domain=rows["domain"].to_numpy(np.int64),
        groups=rows["group"].to_numpy(np.int64),
        lesions=rows["lesion_number"].to_numpy(np.int64),
    )


def _with_labels(rows: pd.DataFrame) -> LabelledImageSet:
    labels = rows["number"].to_numpy(np.int64)
    return LabelledImageSet(**vars(_without_labels(rows)), labels=labels)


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
            "lesion with held-out images. Check the patient and lesion columns, or add images of "
            "that class from other patients."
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
