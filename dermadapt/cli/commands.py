"""Each command calls its Python function and prints the result."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import dermadapt
from dermadapt import cache as store
from dermadapt.cli.terminal import show, show_table
from dermadapt.errors import InputError, counted, short_list

if TYPE_CHECKING:
    import pandas as pd

_SCORES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}


def demo(options: Namespace) -> None:
    scores = dermadapt.demo(**vars(options))[["model", "clinic", *_SCORES]]
    show_table(["model", "clinic", *_SCORES.values()], scores.itertuples(index=False))
    show("These are generated images. For real ones: dermadapt adapt SOURCE TARGET --out DIR")


def adapt(options: Namespace) -> None:
    settings = vars(options)
    domains = settings.pop("domains", [])
    if len(domains) == 1:
        raise InputError("Give a labelled source and then a target: adapt SOURCE TARGET.")
    result = dermadapt.adapt(domains[:-1] or None, domains[-1] if domains else None, **settings)
    metrics = result.metrics
    show(*(f"Caution: {caution}" for caution in metrics["cautions"]))
    show(*filter(None, [metrics["reason"], metrics["threshold_reason"]]))
    _show_flagged(result.predictions)
    if metrics["target"] is None:
        show("No target image has a label to score, so the accuracy at this clinic is unknown.")
    else:
        _show_scores(metrics["candidates"])
    show(f"Wrote the model, its predictions and {result.folder / 'report.html'}")


def classify(options: Namespace) -> None:
    result = dermadapt.classify(**vars(options))
    _show_flagged(result.predictions)
    if result.scores is not None:
        _show_scores({"stored": result.scores})
    show(f"Wrote {counted(len(result.predictions), 'prediction')} to {options.out}")


def export(options: Namespace) -> None:
    show(f"Wrote {dermadapt.export(**vars(options))}")


def domains(options: Namespace) -> None:
    result = dermadapt.domains(**vars(options))
    show_table(list(result.counts), result.counts.itertuples(index=False))
    show(*result.notes, f"Wrote {counted(len(result.counts), 'table')} to {options.out}")


def shift(options: Namespace) -> None:
    table = dermadapt.shift(**vars(options))
    wide = table.pivot(index=["target", "class"], columns="measure", values="value")
    wide = wide.reindex(index=table.set_index(["target", "class"]).index.unique()).reset_index()
    show_table([name.replace("_", " ") for name in wide], wide.itertuples(index=False))
    show(f"Wrote shift.csv and report.html, with intervals, to {options.out}")


def benchmark(options: Namespace) -> int:
    result = dermadapt.benchmark(**vars(options))
    if result.seconds_left is not None:
        left = timedelta(seconds=round(result.seconds_left))
        show(f"{result.left:,} of {counted(result.runs, 'run')} left, roughly {left} of training.")
        return 0
    if len(result.results):
        from dermadapt.reports.tables import overall

        means = overall(result.results).reset_index()
        show_table(list(means), means.itertuples(index=False))
        show(f"Mean AUROC over targets. The report is {Path(options.out) / 'report.html'}")
    if result.failures:
        show(f"{counted(result.left, 'run')} failed. Running again retries:", *result.failures[:10])
    return int(bool(result.failures))


def _show_flagged(predictions: "pd.DataFrame") -> None:
    flagged, warnings = predictions["flagged"], Counter(filter(None, predictions["warning"]))
    show(f"Flagged for a person to look at: {flagged.sum():,} of {len(flagged):,} images.")
    if warnings:
        reasons = short_list([f"{reason} {count:,}" for reason, count in warnings.items()])
        show(f"Of those, the model cannot judge {warnings.total():,}: {reasons}.")


def _show_scores(models: Mapping[str, Mapping[str, object]]) -> None:
    columns = {**_SCORES, "brier": "Brier"}
    rows = ([name, *(scores[key] for key in columns)] for name, scores in models.items())
    show_table(["model", *columns.values()], rows)
    kinds = [key for key in next(iter(models.values())) if key.startswith("sensitivity_")]
    if kinds:
        titles = [f"{key.removeprefix('sensitivity_')} flagged" for key in kinds]
        show_table(["model", *titles], ([n, *(s[k] for k in kinds)] for n, s in models.items()))


def cache(options: Namespace) -> None:
    if "clear" in options:
        store.clear()
    show(
        f"The cache is at {store.location()} and holds {store.size() / 1e6:,.1f} MB.",
        f"Set {store.VARIABLE} to move it, or run `dermadapt cache --clear` to empty it.",
    )
