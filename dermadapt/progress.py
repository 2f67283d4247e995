"""Messages and progress. Progress is shown only if a caller has set `display`."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
LOGGER = "lightning.pytorch.dermadapt"

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def task(description: str, total: int) -> Iterator[Advance]:
    """Yield a function to call with the number of further units done, out of `total`."""
    show = display.get()
    if show is None or total == 0:
        yield lambda _count: None
    else:
        with show(description, total) as advance:
            yield advance


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Pass items through, counting each as one unit of a task."""
    with task(description, total) as advance:
        for item in items:
            yield item
            advance(1)


def log_info(*lines: str) -> None:
    """Tell the user something, through Lightning's logger so that one setting silences both."""
    for line in lines:
        logging.getLogger(LOGGER).info(printable(line))


def printable(text: str) -> str:
    r"""Spell out control characters, so that a file's name cannot steer the terminal.

    >>> print(printable("a\x1b[2J.jpg"))
    a\x1b[2J.jpg
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
