"""Tells pictures from the other files in a folder."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase

from dermadapt.reading.decoding import UnreadableImageError, decode_square, image_suffixes
from dermadapt.reading.other_formats import other_format
from dermadapt.reading.vocabulary import KNOWN

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")


def has_image_suffix(name: str) -> bool:
    """Whether a file's name is that of a picture."""
    return name.lower().endswith(image_suffixes())


def is_picture(path: str) -> bool:
    """Whether a file has a picture's suffix, or has an unknown suffix and can be decoded."""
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
    """Whether a file is one to ignore, such as `Thumbs.db` or a licence."""
    name = name.rpartition("/")[2].lower()
    return any(fnmatchcase(name, pattern) for pattern in KNOWN["clutter"])
