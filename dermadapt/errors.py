"""The errors that a user can mend, which the command line prints without a traceback."""

from collections.abc import Collection
from itertools import islice


class InputError(ValueError):
    """A file or a setting is wrong. The message gives the cause and the remedy."""


class DivergedError(RuntimeError):
    """A loss stopped being a finite number."""


def short_list(items: Collection[object], limit: int = 5) -> str:
    """Name the first few items and count the rest.

    >>> short_list("abcd", limit=2)
    'a, b and 2 more'
    """
    shown = ", ".join(str(item) for item in islice(items, limit))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun.

    >>> counted(1, "image"), counted(1200, "image")
    ('1 image', '1,200 images')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_at_least(minimum: float, **settings: float | None) -> None:
    """Refuse a setting that is below its minimum or is no number."""
    for name, value in settings.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}.")


def missing_extra(job: str, extra: str) -> InputError:
    """The error for a job whose optional packages are not installed."""
    return InputError(
        f'{job} needs the "{extra}" extra. In a clone of dermadapt, run: pip install ".[{extra}]"'
    )
