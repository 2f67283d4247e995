"""Reads text in whatever encoding it was saved."""

from pathlib import Path

import chardet

from dermadapt.errors import InputError
from dermadapt.files import StrPath


def read_text(path: StrPath) -> str:
    """A file's text without a byte-order mark, and with its line endings as they are."""
    data = Path(path).read_bytes()
    encoding = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(data) + 1,
        prefer_superset=True,
    )["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not a text file. Check the path.")
    return data.decode(encoding, errors="replace")
