"""The spellings of columns, ids and labels, from `vocabulary.toml`."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

import pandas as pd

KNOWN: dict[str, Any] = tomllib.loads(
    files("dermadapt.reading").joinpath("vocabulary.toml").read_text(encoding="utf-8")
)
USUAL_COLUMNS: frozenset[str] = frozenset(
    name for names in KNOWN["columns"].values() for name in names
)
_WITHOUT_UNDERSCORES = {name.replace("_", ""): name for name in sorted(USUAL_COLUMNS)}
_BLANK_IDS = frozenset([*KNOWN["blank_labels"], *KNOWN["blank_ids"]])
# A spreadsheet or pandas turns 12 into 12.0 or 12,00. Three zeros may be a thousand.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]00?")


def column_name(header: object) -> str:
    """The usual spelling of a header.

    >>> [column_name(header) for header in [" Lesion ID ", "LesionID", "Patient #", "Body site"]]
    ['lesion_id', 'lesion_id', 'patient', 'body_site']
    """
    name = re.sub(r"[\s\-]+", "_", unicodedata.normalize("NFKC", str(header)).strip().lower())
    if name in USUAL_COLUMNS:
        return name
    return _WITHOUT_UNDERSCORES.get(words(name).replace(" ", ""), name)


def spelling(label: object) -> str:
    """A label without the case, padding and decimal zeros that do not change its meaning.

    >>> [spelling(label) for label in [" Blue  Naevus.", 1.0]]
    ['blue naevus', '1']
    """
    text = " ".join(unicodedata.normalize("NFKC", str(label)).lower().split()).removesuffix(".")
    return re.sub(r"^(-?\d+)(?:[.,]0+)?(?:e\+0+)?$", r"\1", text)


def words(text: str, keep: str = "") -> str:
    """Lower-case words without accents, and of the punctuation only the marks in `keep`.

    >>> words("Mélanome_(in-situ)?", keep="?")
    'melanome in situ ?'
    """
    letters = unicodedata.normalize("NFKD", text.lower().replace("æ", "ae"))
    plain = re.sub("[\u0300-\u036f]", "", letters)
    return " ".join(re.findall(rf"[^\W_]+|[{keep}]" if keep else r"[^\W_]+", plain))


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """A regular expression that finds any of these patterns as whole words."""
    return re.compile(rf"(?<!\S)(?:{'|'.join(patterns)})(?!\S)")


def map_distinct(cells: "pd.Series[str]", convert: Callable[[str], object]) -> pd.Series:
    """Convert a column, calling `convert` once for each distinct value."""
    return cells.map({cell: convert(cell) for cell in cells.unique()}).astype(object)


def identifiers(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Lesion or patient ids with one spelling for each, and empty text for a missing one.

    >>> list(identifiers(pd.Series(["12", "12.0", "007", "L 1", "l  1", "n/a"])))
    ['12', '12', '007', 'L 1', 'L 1', '']
    """
    first_spelling = dict.fromkeys(_BLANK_IDS, "")

    def identifier(cell: str) -> str:
        text = " ".join(cell.split())
        if number := _WHOLE_NUMBER.fullmatch(text):
            text = number[1]
        return first_spelling.setdefault(text.lower().removesuffix("."), text)

    return map_distinct(cells, identifier)
