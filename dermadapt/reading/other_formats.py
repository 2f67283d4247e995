"""Names the files that are neither pictures nor readable tables, from `other_formats.toml`."""

import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from typing import NamedTuple

SIGNATURE_BYTES = 256


class OtherFormat(NamedTuple):
    """A kind of file that is not read, and what to do about it."""

    name: str
    remedy: str


_ENTRIES = tomllib.loads(
    files("dermadapt.reading").joinpath("other_formats.toml").read_text(encoding="utf-8")
)["formats"]
_BY_SUFFIX = {
    suffix: OtherFormat(entry["name"], entry["remedy"])
    for entry in _ENTRIES
    for suffix in entry["suffixes"]
}
_BY_SIGNATURE = {
    re.compile(entry["signature"].encode(), re.DOTALL): OtherFormat(entry["name"], entry["remedy"])
    for entry in _ENTRIES
    if "signature" in entry
}


def format_by_signature(start: bytes) -> OtherFormat | None:
    """The format of a file that starts with these bytes, if it is a known one.

    >>> format_by_signature(b"<!DOCTYPE html>").name
    'a web page or XML file'
    """
    return next((kind for pattern, kind in _BY_SIGNATURE.items() if pattern.match(start)), None)


def other_format(path: str) -> OtherFormat | None:
    """A file's format by its suffix or its first bytes, if it is one that is not read."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix not in (".xlsx", ".xlsm") and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return format_by_signature(file.read(SIGNATURE_BYTES))
    return None


def remedies(paths: Iterable[str]) -> list[str]:
    """For each other format among these files, a sentence that names it, and its remedy."""
    examples: dict[OtherFormat, str] = {}
    for path in paths:
        if found := other_format(path):
            examples.setdefault(found, path)
    return [f"{path} is {found.name}. {found.remedy}" for found, path in examples.items()]
