"""Progress bars and tables. Users' text is shown as text, never read as markup."""

import io
import logging
import math
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from dermadapt import progress

_LOG_SECONDS = 20
# Warnings about Lightning's and Pillow's own workings, on which a user of the commands cannot act.
_NOISE = [
    r".*LeafSpec.*is deprecated",
    r"Found \d+ module\(s\) in eval mode",
    r"Starting from v1\.9\.0, `tensorboardX`",
    r"LightningCLI's args parameter",
    r"The number of training batches",
    r"The dirpath has changed",
    r"Image size .* exceeds limit",
]


@contextmanager
def attached() -> Iterator[None]:
    """Show the library's messages and progress on the terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot encode must not end a finished run with a traceback.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger(progress.LOGGER)
    logger.addHandler(handler := logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    token = progress.display.set(_bar if Console(stderr=True).is_terminal else _lines)
    try:
        with warnings.catch_warnings():
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        progress.display.reset(token)
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


@contextmanager
def _bar(description: str, total: int) -> Iterator[progress.Advance]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    left = TimeRemainingColumn(), "left"
    with Progress(*columns, *left, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(progress.printable(description), total=total)
        yield lambda count: bar.advance(task, count)


@contextmanager
def _lines(description: str, total: int) -> Iterator[progress.Advance]:
    """For a log file: a line now and then."""
    started = shown = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if (now := time.monotonic()) - shown > _LOG_SECONDS:
            shown, left = now, timedelta(seconds=round((now - started) * (total - done) / done))
            line = f"{description}: {done:,} of {total:,}, about {left} left"
            print(progress.printable(line), file=sys.stderr)

    yield advance


def show(*lines: str) -> None:
    """Print results."""
    for line in lines:
        print(progress.printable(line))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with three decimals for numbers."""
    table = Table(box=box.SIMPLE_HEAD)
    for number, title in enumerate(header):
        table.add_column(_cell(title), justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    console.print(table) if console.is_terminal else Console(width=160).print(table)


def _cell(value: object) -> Text:
    if isinstance(value, float):
        return Text("undefined" if math.isnan(value) else f"{value:.3f}")
    return Text(progress.printable(str(value)))
