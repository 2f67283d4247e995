"""The spellings of columns and classes, from `vocabulary.toml`."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from dermadapt.errors import InputError, some

KNOWN: dict[str, Any] = tomllib.loads(
    files("dermadapt.data").joinpath("vocabulary.toml").read_text(encoding="utf-8")
)
_CANONICAL = {
    **dict.fromkeys(KNOWN["blank_labels"], ""),
    **{other: name for name, others in KNOWN["synonyms"].items() for other in others},
}


def column_name(header: object) -> str:
    """The usual spelling of a header.

    >>> column_name(" Lesion ID ")
    'lesion_id'
    """
    return re.sub(r"[\s\-]+", "_", str(header).strip().lower())


def class_name(label: object) -> str:
    """The usual spelling of a label, which is empty if the label says nothing.

    >>> [class_name(label) for label in ["MEL", "Naevus ", 1.0, "n/a"]]
    ['melanoma', 'nevus', '1', '']
    """
    text = " ".join(unicodedata.normalize("NFKC", str(label)).lower().split()).removesuffix(".")
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text)
    return str(_CANONICAL.get(text, text))


def in_order(classes: set[str]) -> list[str]:
    """Sort class names, numbers by their value."""
    return sorted(classes, key=lambda name: name.zfill(20) if name.isdigit() else name)


def positive_class(classes: Sequence[str], named: object | None) -> str | None:
    """The class that scores and thresholds are about. Only a pair must have one."""
    if named is not None:
        if class_name(named) not in classes:
            raise InputError(
                f"The positive class {named!r} is not in the source. "
                f"Set --positive to one of: {some(classes, 20)}."
            )
        return class_name(named)
    for name in KNOWN["positive_labels"]:
        if name in classes:
            return str(name)
    if list(classes) in KNOWN["positive_pairs"]:
        return classes[1]
    if len(classes) == 2:
        raise InputError(
            f"The classes are {classes[0]!r} and {classes[1]!r}. "
            "Name the one to detect with --positive (positive= in Python)."
        )
    return None
