"""Works out the classes from the sources, and numbers any domain's labels by them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dermadapt.errors import InputError, counted, short_list
from dermadapt.reading.diagnoses import MELANOMA, class_name, usual_name
from dermadapt.reading.domain import Domain
from dermadapt.reading.vocabulary import KNOWN, spelling

UNLABELLED = -1

_CODES = [set(pair) for pair in KNOWN["positive_pairs"]]


@dataclass(frozen=True)
class Classes:
    """The names of a model's outputs, in order, and the one that scores are about.

    `scored` lists the classes whose images count in scores, if not all of them do.
    """

    names: tuple[str, ...]
    positive: str | None
    scored: tuple[str, ...] | None = field(default=None, compare=False)

    @property
    def positive_index(self) -> int | None:
        """The positive class's column."""
        return None if self.positive is None else self.names.index(self.positive)

    def number(self, labels: "pd.Series[str]") -> NDArray[np.int64]:
        """Each label's column, or `UNLABELLED`."""
        counting = labels if self.scored is None else labels.where(labels.isin(self.scored), "")
        return np.asarray(pd.Index(self.names).get_indexer(pd.Index(counting)), np.int64)

    def labels_of(self, domain: Domain) -> "pd.Series[str]":
        """A domain's labels. If none of its folders is named after a class, it has none."""
        labels = domain.rows["label"]
        if domain.has_class_folders and not labels.isin(self.names).any():
            return pd.Series("", index=labels.index, dtype=object)
        return labels

    def left_out(self, domain: Domain, of: str) -> list[str]:
        """Notes on the labels that were renamed, and the images whose labels cannot be used."""
        pairs = Counter(zip(self.labels_of(domain), domain.rows["given_label"], strict=True))
        given: dict[str, Counter[str]] = defaultdict(Counter)
        for (name, label), count in sorted(pairs.items()):
            given[name][label] = count
        blank, usable = given.pop("", Counter()), self.scored or self.names
        notes = [
            f"Read as {name}: {_tally(labels)}."
            for name, labels in given.items()
            if any(usual_name(label) != name for label in labels)
        ]
        if others := Counter({n: labels.total() for n, labels in given.items() if n not in usable}):
            remedy = " Rename them with --label_map." if len(others) == len(given) else ""
            total = counted(others.total(), "image")
            notes.append(f"{total} of other classes left out of {of}: {_tally(others)}.{remedy}")
        worded = Counter({x: n for x, n in blank.items() if x not in KNOWN["blank_labels"]})
        if blank and (given or (worded and not domain.has_class_folders)):
            note = f"{counted(blank.total(), 'image')} without a label left out of {of}"
            unsure = f", among them {_tally(worded)}. To give those a class, use --label_map"
            notes.append(f"{note}{unsure if worded else ''}.")
        elif set(worded).intersection(self.names):
            notes.append(
                f"The folders {short_list(worded)} are not all classes, so none is taken for one. "
                "If they are labels, give each a class with --label_map."
            )
        if domain.conflicts:
            notes.append(f"Listed with two labels, so not scored: {short_list(domain.conflicts)}.")
        return notes

    def narrowed(self, keep: Sequence[object] | None, positive: object | None) -> "Classes":
        """These classes, with only those in `keep` scored. Refuses another `positive` class."""
        if positive is not None and _class_among(positive, self.names) != self.positive:
            raise InputError(
                f"The model was trained with the positive class {self.positive}, so --positive "
                f"cannot make it {positive!r}. Leave --positive out, or train a new model."
            )
        if keep is None:
            return self
        return replace(self, scored=tuple(_kept(keep, list(self.names), "The model")))


def find_classes(
    sources: Sequence[Domain], keep: Sequence[object] | None, positive: object | None
) -> Classes:
    """The classes of the sources, or those of them that the user keeps."""
    for source in sources:
        _check_labelled(source)
    found = _in_order({label for s in sources for label in s.rows["label"].unique() if label})
    for name in [*(keep or []), *([] if positive is None else [positive])]:
        _check_is_whole_class(name, sources)
    if keep is None:
        _check_one_scheme(sources, found, positive)
    else:
        found = _kept(keep, found, "The source")
    if len(found) < 2:
        raise InputError(_one_class(sources, found, keep))
    for source in sources:
        if not source.rows["label"].isin(found).any():
            raise InputError(
                f"The source {source.name} has no {short_list(found)} image. "
                "Rename its labels with --label_map, or leave it out."
            )
    return Classes(tuple(found), _positive_class(found, positive))


def _tally(counts: Counter[str]) -> str:
    return short_list([f"{name or '(blank)'} {count:,}" for name, count in counts.items()], 12)


def _in_order(classes: Collection[str]) -> list[str]:
    """Sort class names, numbers by their value."""
    return sorted(classes, key=lambda name: name.zfill(20) if name.isdigit() else name)


def _class_among(name: object, classes: Collection[str]) -> str:
    """The class that a name given by the user refers to, or that name if there is none."""
    meanings = spelling(name), usual_name(name), class_name(name)
    return next((meaning for meaning in meanings if meaning in classes), meanings[1])


def _kept(keep: Sequence[object], found: list[str], owner: str) -> list[str]:
    # "melanoma,nevus" is two names, unless it is what a class is called.
    is_one = [spelling(name) in found or "," not in str(name) for name in keep]
    names = [[n] if one else str(n).split(",") for n, one in zip(keep, is_one, strict=True)]
    asked = {_class_among(name, found) for parts in names for name in parts}
    if absent := sorted(asked - set(found)):
        raise InputError(
            f"{owner} has no class {short_list(absent)}. Choose --classes from: "
            f"{short_list(found, 20)}."
        )
    return _in_order(asked)


def _given_as(name: str, sources: Sequence[Domain]) -> set[str]:
    """The labels that were read as a class."""
    return {x for s in sources for x in s.rows["given_label"][s.rows["label"] == name].unique()}


def _check_is_whole_class(name: object, sources: Sequence[Domain]) -> None:
    """Refuse a subtype, such as `melanoma in situ`, that would select all melanomas."""
    kind, whole = usual_name(name), class_name(name)
    if whole in ("", kind) or _given_as(kind, sources):
        return
    if {usual_name(label) for label in _given_as(whole, sources)} - {kind}:
        raise InputError(
            f"{name!r} is read as {whole}, as other labels are. Say {whole}, or keep it a class "
            f"""of its own with --label_map '{{"{kind}": "{kind}"}}'."""
        )


def _check_one_scheme(sources: Sequence[Domain], found: list[str], positive: object) -> None:
    """Refuse labels that cannot all be classes of one problem, such as 0, 1 and melanoma."""
    numbers = {name for name in found if name.removeprefix("-").isdigit()}
    codes = next((pair for pair in _CODES if pair.issubset(found)), set())
    # 0, 1 and 2 are three classes, but a 9 or -1 beside 0 and 1 usually means unknown.
    has_stray = bool(codes) and len(found) == 3 and "2" not in found and positive is None
    is_mixed = bool(numbers or codes) and len(found) > 2 and numbers != set(found)
    if has_stray or is_mixed:
        coded = _in_order(codes or numbers)
        others = [name for name in found if name not in coded]
        raise InputError(
            f"The source has the codes {short_list(coded)} beside the labels "
            f"{short_list(others, 12)}. Say "
            "what they mean, as in --label_map '{1: melanoma, 0: nevus}', or name the classes to "
            "keep with --classes."
        )
    says = [set(s.rows["label"].unique()) & {MELANOMA, "malignant"} for s in sources]
    if {MELANOMA} in says and {"malignant"} in says:
        raise InputError(
            "One source has the class melanoma and another has malignant, which would count as "
            "not melanoma. Merge them, as in --label_map '{melanoma: malignant, nevus: benign}', "
            "or name the classes to keep with --classes."
        )


def _one_class(sources: Sequence[Domain], found: list[str], keep: object) -> str:
    cause = f"The source has only one class ({short_list(found)}), and a classifier needs two."
    if keep is not None:
        return f"{cause} Widen --classes."
    if len(kinds := sorted({usual_name(label) for label in _given_as(found[0], sources)})) > 1:
        return (
            f"{cause} The labels {short_list(kinds)} are all read as {found[0]}. Add images of "
            "another "
            f"""class, or keep a label apart, as in --label_map '{{"{kinds[-1]}": other}}'."""
        )
    if unsure := sorted(_given_as("", sources).difference(KNOWN["blank_labels"])):
        return (
            f"{cause} Add images of another, or give {short_list(unsure)} a class with --label_map."
        )
    return f"{cause} Add labelled images of another."


def _positive_class(classes: list[str], named: object | None) -> str | None:
    """The class that scores and thresholds refer to. With more than two, there may be none."""
    if named is not None:
        if (positive := _class_among(named, classes)) not in classes:
            raise InputError(
                f"The positive class {named!r} is not in the source. "
                f"Set --positive to one of: {short_list(classes, 20)}."
            )
        return positive
    for name in KNOWN["positive_labels"]:
        if name in classes:
            return str(name)
    if classes in KNOWN["positive_pairs"]:
        return classes[1]
    if len(classes) == 2:
        raise InputError(
            f"The classes are {classes[0]!r} and {classes[1]!r}. "
            "Name the one to detect with --positive (positive= in Python)."
        )
    return None


def _check_labelled(source: Domain) -> None:
    if source.conflicts:
        raise InputError(
            f"{source.name} lists {counted(len(source.conflicts), 'image')} twice with different "
            f"labels: {short_list(source.conflicts)}. Keep one row for each."
        )
    if (source.rows["label"] != "").any():
        return
    if unsure := sorted(_given_as("", [source]).difference(KNOWN["blank_labels"])):
        remedy = f"Give {short_list(unsure)} their classes with --label_map."
    elif set(source.header) - {"image", "label"}:
        remedy = (
            f"Its columns are: {short_list(source.header, 30)}. Name the labels with "
            "--label_column, or, if another table has them, join the two."
        )
    elif source.header:
        remedy = "Write each image's label after it."
    elif source.tables:
        remedy = f"If {short_list(source.tables)} has them, give that table in place of the folder."
    elif source.has_class_folders:
        remedy = (
            "Put each class in a folder of its own, or give a table with a label column. "
            "Folders such as train, test and patient_1 are not classes."
        )
    else:
        remedy = "Give class folders, a table with a label column, or (image, label) pairs."
    raise InputError(f"The source {source.name} has no labels. {remedy}")
