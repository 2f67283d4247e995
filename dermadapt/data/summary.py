"""Says what was read of each domain, what was used, and why the rest was left out."""

from typing import TypedDict

import pandas as pd

from dermadapt.errors import counted, short_list
from dermadapt.reading.domain import Domain
from dermadapt.reading.labels import Classes


class DomainSummary(TypedDict):
    """One entry of `metrics["domains"]`.

    Attributes:
        name: The domain's name.
        role: `source` or `target`.
        images: How many were read.
        images_used: How many of those train, validate or are adapted to.
        lesions: How many lesions were read.
        classes: The images of each class that were read.
        used: The images of each class that are used.
        notes: What was left out or merged, and why.
    """

    name: str
    role: str
    images: int
    images_used: int
    lesions: int
    classes: dict[str, int]
    used: dict[str, int]
    notes: list[str]


def summarise_source(
    domain: Domain, read: pd.DataFrame, used: pd.DataFrame, classes: Classes
) -> DomainSummary:
    """A source's entry in `metrics["domains"]`. `used` are the rows that train or validate."""
    summary = _summarise(domain, "source", read, used, classes)
    if len(used) < len(read):
        limited = len(used) < (~read["two_labels"]).sum()
        counts = short_list([f"{name} {n:,}" for name, n in summary["used"].items()], 20)
        summary["notes"].append(
            f"{len(used):,} of {counted(len(read), 'image')} used"
            f"{', as max_per_class allows' if limited else ''}: {counts or 'none'}."
        )
    return summary


def summarise_target(
    domain: Domain, read: pd.DataFrame, used: pd.DataFrame, classes: Classes, limit: int | None
) -> DomainSummary:
    """The target's entry in `metrics["domains"]`. `used` are the rows that are adapted to."""
    summary = _summarise(domain, "target", read, used, classes)
    if in_source := list(read["image"][read["in_source"]]):
        summary["notes"].append(
            f"{counted(len(in_source), 'image')} also in the source (the same picture, lesion or "
            f"patient), predicted but left out of scores: {short_list(in_source)}."
        )
    if len(used) == limit and len(used) < len(read):
        summary["notes"].append(
            f"{len(used):,} of {counted(len(read), 'image')} used to adapt, as max_target allows. "
            "All are predicted."
        )
    return summary


def _summarise(
    domain: Domain, role: str, read: pd.DataFrame, used: pd.DataFrame, classes: Classes
) -> DomainSummary:
    purpose = "training" if role == "source" else "scores"
    notes = [*domain.notes, *classes.left_out(domain, purpose)]
    distinct = read.drop_duplicates("digest")
    for rows, column, how in (
        (read, "digest", "under several names"),
        (distinct, "picture", "with near copies"),
    ):
        if sets := _names_by(column, rows[rows[column].duplicated(keep=False)]):
            notes.append(
                f"{counted(len(sets), 'picture')} {how}, each kept on one side of every split: "
                f"{short_list(sets, 10)}."
            )
    if sets := _names_by("picture", read[read["two_labels"]]):
        notes.append(
            f"{counted(len(sets), 'picture')} with labels that disagree, left out of {purpose}: "
            f"{short_list(sets, 10)}."
        )
    return {
        "name": domain.name,
        "role": role,
        "images": len(read),
        "images_used": len(used),
        "lesions": int(read["lesion_number"].nunique()),
        "classes": _count_classes(read, classes),
        "used": _count_classes(used, classes),
        "notes": notes,
    }


def _names_by(column: str, rows: pd.DataFrame) -> list[str]:
    names: dict[object, list[str]] = {}
    for picture, name in zip(rows[column], rows["image"], strict=True):
        names.setdefault(picture, []).append(name)
    return [f"({short_list(each, 3)})" for each in names.values()]


def _count_classes(rows: pd.DataFrame, classes: Classes) -> dict[str, int]:
    counts = rows["number"].value_counts()
    return {name: int(counts[n]) for n, name in enumerate(classes.names) if n in counts}
