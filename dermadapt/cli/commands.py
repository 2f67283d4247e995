"""Each command calls its Python function and prints the result."""

from typing import Any

import dermadapt
from dermadapt import cache as store
from dermadapt.cli.terminal import show, show_table

_SCORES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}


def demo(**options: Any) -> None:
    scores = dermadapt.demo(**options)[["model", "clinic", *_SCORES]]
    show_table(["model", "clinic", *_SCORES.values()], scores.itertuples(index=False))
    show("These are generated images. For real ones: dermadapt adapt SOURCE TARGET --out DIR")


def cache(clear: bool = False) -> None:
    if clear:
        store.clear()
    show(
        f"The cache is at {store.location()} and holds {store.size() / 1e6:,.1f} MB.",
        f"Set {store.VARIABLE} to move it, or run `dermadapt cache --clear` to empty it.",
    )
