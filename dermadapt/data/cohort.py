"""Decides which images train, which validate and which are scored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dermadapt.data.domain import Domain
from dermadapt.data.labels import UNLABELLED, Classes
from dermadapt.data.pixels import identities
from dermadapt.data.splits import Rows, first_images, group_images, held_out, shuffled_ranks
from dermadapt.data.vocabulary import KNOWN
from dermadapt.errors import InputError, counted, some


@dataclass(frozen=True)
class Part:
    """Some images, as parallel arrays.

    Attributes:
        keys: Each image's name in the cache.
        index: Its row in its domain.
        domain: Which source it is from. Zero for the target.
        groups: The set that no split may divide: a patient, or else a lesion with its copies.
        lesions: Its lesion. Copies of a picture show one lesion.
        labels: Class numbers, or `None` where they must stay unseen.
    """

    keys: list[str]
    index: Rows
    domain: Rows
    groups: Rows
    lesions: Rows
    labels: Rows | None

    def __len__(self) -> int:
        return len(self.keys)

    def sample(self, count: int) -> "Part":
        """At most `count` images, evenly spaced. Their order follows a hash, so this is random."""
        count = min(count, len(self))
        return self.take(np.linspace(0, len(self), count, endpoint=False).astype(np.int64))

    def take(self, rows: Rows) -> "Part":
        """The images at these places."""
        labels = None if self.labels is None else self.labels[rows]
        keys = [self.keys[row] for row in rows]
        index, domain = self.index[rows], self.domain[rows]
        return Part(keys, index, domain, self.groups[rows], self.lesions[rows], labels)

    @classmethod
    def of(cls, rows: pd.DataFrame, labelled: bool) -> "Part":
        """Take the arrays from rows of a cohort's tables."""
        columns = "row", "domain", "group", "lesion_number"
        index, domain, groups, lesions = (rows[c].to_numpy(np.int64) for c in columns)
        labels = rows["number"].to_numpy(np.int64) if labelled else None
        return cls(list(rows["key"]), index, domain, groups, lesions, labels)


@dataclass(frozen=True)
class Split:
    """The settings that divide the images. `DomainDataModule` documents them."""

    seed: int = 0
    validation_share: float = 0.2
    fold: int | None = None
    folds: int = 5
    max_per_class: int | None = None
    max_target: int | None = None


@dataclass(frozen=True)
class Cohort:
    """Every image's role in a run.

    Attributes:
        train: Labelled source images.
        validation: Held-out source images.
        unlabelled: Target images to adapt to. No label has any say in them or in their order.
        test: Target images to score. Those that must not count are `UNLABELLED`.
        predict: Every target image, in the input's order.
        summary: For each domain, what was read and what was left out.
    """

    train: Part
    validation: Part
    unlabelled: Part
    test: Part
    predict: Part
    summary: list[dict[str, Any]]


def build_cohort(
    sources: Sequence[Domain],
    target: Domain | None,
    classes: Classes,
    side: int,
    split: Split,
    trained_on: frozenset[str] = frozenset(),
) -> Cohort:
    """Decode the images and assign them. `trained_on` holds a stored model's `marks`."""
    domains = [*sources, *([] if target is None else [target])]
    rows = pd.concat(
        [_scanned(d, n, classes, side, n < len(sources)) for n, d in enumerate(domains)],
        ignore_index=True,
    )
    rows["identity"] = identities(rows)
    source, aim = (rows[rows["is_source"] == flag].copy() for flag in (True, False))
    aim["domain"] = 0
    # Equal lesion ids in two sources stay together even if by coincidence, which costs little.
    for table in (source, aim):
        table["lesion_number"] = group_images(table["identity"], _lesion_ids(table))
        table["group"] = group_images(table["lesion_number"], table["patient"])
    train, validation = _divide_source(source, classes, split)

    seen = _overlaps(aim, source) | aim["digest"].map(mark).isin(trained_on)
    aim.loc[seen, "number"] = UNLABELLED
    unlabelled, test = _divide_target(aim, _overlaps(aim, validation), split)
    summary = [_summary(d, source[source["domain"] == n], classes) for n, d in enumerate(sources)]
    if target is not None:
        summary.append(_summary(target, aim, classes, list(aim["image"][seen])))
    return Cohort(
        Part.of(train, labelled=True),
        Part.of(validation, labelled=True),
        Part.of(unlabelled, labelled=False),
        Part.of(test, labelled=True),
        Part.of(aim, labelled=False),
        summary,
    )


def describe(summary: Sequence[dict[str, Any]]) -> list[str]:
    """A cohort's summary as lines for a terminal."""
    lines = []
    for domain in summary:
        classes = some([f"{name} {n:,}" for name, n in domain["classes"].items()], 20)
        lines.append(
            f"{domain['role'].capitalize()} {domain['name']}: {counted(domain['images'], 'image')} "
            f"of {counted(domain['lesions'], 'lesion')}; {classes or 'no labels to score'}."
        )
        lines += [f"  {note}" for note in domain["notes"]]
    return lines


def mark(digest: str) -> str:
    """The start of a picture's digest: enough for a stored model to know its source images."""
    return digest[:16]


def source_marks(sources: Sequence[Domain], classes: Classes, side: int) -> frozenset[str]:
    """What lets a stored model recognise the sources' pictures."""
    scans = [source.scan(side) for source in sources]
    used = [rows["digest"][rows["label"].isin(classes.names)] for rows in scans]
    return frozenset(mark(digest) for digests in used for digest in digests.tolist())


def _scanned(
    domain: Domain, number: int, classes: Classes, side: int, is_source: bool
) -> pd.DataFrame:
    rows = domain.scan(side).assign(
        row=np.arange(len(domain)),
        domain=number,
        is_source=is_source,
        number=classes.number(classes.labels_of(domain)),
    )
    return rows[rows["number"] != UNLABELLED] if is_source else rows


def _lesion_ids(rows: pd.DataFrame) -> "pd.Series[str]":
    """Lesion ids, with the patient's added to one that several patients have."""
    patients = rows["patient"].where(rows["patient"] != "").groupby(rows["lesion"])
    restarts = (patients.transform("nunique") > 1) & (rows["lesion"] != "")
    return rows["lesion"].mask(restarts, rows["patient"] + "\n" + rows["lesion"])


def _shared_lesion(rows: pd.DataFrame) -> list[str]:
    """Lesion ids as they compare across tables.

    Two clinics may both call a lesion "1", so an id only matches one whose image is in the same
    folder, unless an archive issued it.
    """
    archive = tuple(KNOWN["archive_lesion_prefixes"])
    return [
        lesion if not lesion or lesion.startswith(archive) else f"{os.path.dirname(path)}/{lesion}"
        for lesion, path in zip(rows["lesion"], rows["path"], strict=True)
    ]


def _overlaps(target: pd.DataFrame, source: pd.DataFrame) -> "pd.Series[bool]":
    """Mark target images whose picture or lesion is among these source images."""
    lesions = pd.Series(_shared_lesion(target), index=target.index, dtype=object)
    same_lesion = lesions.isin(set(_shared_lesion(source)) - {""})
    return same_lesion | target["identity"].isin(source["identity"])


def _divide_source(
    source: pd.DataFrame, classes: Classes, split: Split
) -> tuple[pd.DataFrame, pd.DataFrame]:
    source = source.sort_values(["domain", "identity"], kind="stable")
    strata = (source["domain"] * len(classes.names) + source["number"]).to_numpy(np.int64)
    if split.max_per_class is not None:
        # The same images under every seed, so that another seed finds their features cached.
        ranks = shuffled_ranks(source["group"].to_numpy(), strata, seed=0)
        kept = first_images(ranks, strata, split.max_per_class)
        source, strata = source[kept], strata[kept]
    ranks = shuffled_ranks(source["group"].to_numpy(), strata, split.seed + 1)
    held = held_out(ranks, split.validation_share, split.fold, split.folds)
    trained = set(source["number"][~held])
    if len(source) and (lost := [c for n, c in enumerate(classes.names) if n not in trained]):
        raise InputError(
            f"No image of {some(lost)} is left to train on, as all share a lesion with held-out "
            "images. Check the lesion column, or add images."
        )
    return source[~held], source[held]


def _divide_target(
    target: pd.DataFrame, validates: "pd.Series[bool]", split: Split
) -> tuple[pd.DataFrame, pd.DataFrame]:
    # In order of content: in class folders, the order of the files would carry the labels.
    ordered = target.sort_values(["identity", "key"], kind="stable")
    strata = np.zeros(len(ordered), np.int64)
    ranks = shuffled_ranks(ordered["group"].to_numpy(), strata, split.seed)
    held = held_out(ranks, 0, split.fold, split.folds)
    free = ~held & ~validates[ordered.index].to_numpy(bool)
    unlabelled = ordered[free][first_images(ranks[free], strata[free], split.max_target)]
    return unlabelled, target if split.fold is None else ordered[held].sort_index()


def _summary(
    domain: Domain, rows: pd.DataFrame, classes: Classes, in_source: list[str] | None = None
) -> dict[str, Any]:
    role = "source" if in_source is None else "target"
    notes = [*domain.notes, *classes.left_out(domain, "training" if role == "source" else "scores")]
    copies = rows[rows["identity"].duplicated(keep=False)].groupby("identity", sort=False)["image"]
    if sets := [f"({some(list(names), 3)})" for _, names in copies]:
        notes.append(
            f"{counted(len(sets), 'picture')} under several names, each kept on one side of "
            f"every split: {some(sets, 10)}."
        )
    if in_source:
        notes.append(
            f"{counted(len(in_source), 'image')} also in the source (the same pixels or lesion), "
            f"predicted but left out of scores: {some(in_source)}."
        )
    counts = rows["number"].value_counts()
    return {
        "name": domain.name,
        "role": role,
        "images": len(rows),
        "lesions": int(rows["lesion_number"].nunique()),
        "classes": {name: int(counts[n]) for n, name in enumerate(classes.names) if n in counts},
        "notes": notes,
    }
