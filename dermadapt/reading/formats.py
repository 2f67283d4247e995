"""Tells pictures from other files, and names the others, from `formats.toml`."""

import os
import tomllib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import NamedTuple

from dermadapt.reading.decoding import UnreadableImageError, decode_square, image_suffixes

_KNOWN = tomllib.loads(
    files("dermadapt.reading").joinpath("formats.toml").read_text(encoding="utf-8")
)
TABLE_SUFFIXES: tuple[str, ...] = tuple(_KNOWN["table_suffixes"])


class OtherFormat(NamedTuple):
    """A kind of file that is not read, and what to do about it."""

    name: str
    remedy: str


_BY_SUFFIX = {
    suffix: OtherFormat(entry["name"], entry["remedy"])
    for entry in _KNOWN["formats"]
    for suffix in entry["suffixes"]
}


def has_image_suffix(name: str) -> bool:
    """Whether a file's name is that of a picture."""
    return name.lower().endswith(image_suffixes())


def is_picture(path: str) -> bool:
    """Whether a file is named as a picture, or has no telling name and opens as one."""
    if has_image_suffix(path):
        return True
    # Pillow would open a raw file too, and give its thumbnail.
    if path.lower().endswith(TABLE_SUFFIXES) or not os.path.isfile(path) or other_format(path):
        return False
    with suppress(UnreadableImageError), ThreadPoolExecutor(1) as one_at_a_time:
        decode_square(path, 1, one_at_a_time)
        return True
    return False


def is_clutter(name: str) -> bool:
    """Whether a file is one that systems and publishers leave among pictures."""
    name = name.rpartition("/")[2].lower()
    return any(fnmatchcase(name, pattern) for pattern in _KNOWN["clutter"])


def other_format(path: str) -> OtherFormat | None:
    """What a file is, if it is known to be no picture and no table that can be read."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix in (".xlsx", ".xlsm") or not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(256)
        for entry in _KNOWN["formats"]:
            if "signature" in entry and start.startswith(
                entry["signature"].encode(), entry["offset"]
            ):
                return OtherFormat(entry["name"], entry["remedy"])
    return None


def remedies(paths: Iterable[str]) -> list[str]:
    """For each other format among these files, a sentence that names it, and its remedy."""
    examples: dict[OtherFormat, str] = {}
    for path in paths:
        if found := other_format(path):
            examples.setdefault(found, path)
    return [f"{path} is {found.name}. {found.remedy}" for found, path in examples.items()]
