"""Saved runs as rows of `results.csv`, and that file read back."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import pandas as pd

from dermadapt.errors import InputError, short_list
from dermadapt.reading.study import is_study_domain
from dermadapt.reading.tables import read_table
from dermadapt.reading.vocabulary import KNOWN
from dermadapt.workflows.benchmark.runs import FORMAT

_TEXT = ["method", "backbone", "target", "target_size", "selection", "criterion", "note", "run"]
_NUMBERS = ["fold", "seed", "epoch", "auroc", "auprc", "images", "positives", "target_images"]
_NUMBERS += ["target_positives", "adapts", "study_domain", "seconds", "format"]
_DEFAULTS = {"backbone": "", "target_size": "all", "selection": "oracle", "fold": 0, "seed": 0}


class Epoch(TypedDict):
    """A run's target scores after one epoch, and each criterion that needs no target labels."""

    auroc: float | None
    auprc: float | None
    criteria: dict[str, float | None]


class Outcome(TypedDict):
    """The contents of a finished run's file."""

    format: int
    seconds: float
    counts: dict[str, int]
    classes: dict[str, dict[str, int]]
    epochs: list[Epoch]


@dataclass(frozen=True)
class Run:
    """One cell of the grid: what identifies it in the results, and its file."""

    labels: dict[str, str | int]
    file: Path

    def outcome(self) -> Outcome | None:
        """The saved outcome, if there is a whole one."""
        try:
            saved: Outcome = json.loads(self.file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        _check_format(saved["format"], self.file)
        return saved

    def failure(self) -> str:
        """One line on why there is no outcome."""
        log = self.file.with_suffix(".log")
        lines = log.read_text("utf-8").strip().splitlines() if log.exists() else ["no result"]
        where = "{method} on {target}, fold {fold}, seed {seed}".format(**self.labels)
        return f"{where}: {lines[-1]} (see {log})"


def result_rows(run: Run, outcome: Outcome, criterion: str) -> list[dict[str, object]]:
    """A run's three rows: the last epoch, the best by `criterion`, and the best by target AUROC."""
    epochs, counts, classes = outcome["epochs"], outcome["counts"], outcome["classes"]
    choices = {
        "last": ("", len(epochs) - 1),
        "label_free": (criterion, _best([epoch["criteria"].get(criterion) for epoch in epochs])),
        "oracle": ("", _best([epoch["auroc"] for epoch in epochs])),
    }
    as_published = is_study_domain("H", classes["source"]) and is_study_domain(
        str(run.labels["target"]), classes["target"]
    )
    return [
        {
            **run.labels,
            "selection": selection,
            "auroc": _number(epochs[best]["auroc"]),
            "auprc": _number(epochs[best]["auprc"]),
            "criterion": by,
            "epoch": best + 1,
            **counts,
            "study_domain": int(as_published),
            "note": "fewer than two classes to score" if epochs[best]["auroc"] is None else "",
            "seconds": round(outcome["seconds"], 2),
            "run": run.file.stem,
            "format": FORMAT,
        }
        for selection, (by, best) in choices.items()
    ]


def read_results(path: Path) -> pd.DataFrame:
    """A table of scores: a benchmark's, or any with `method`, `target`, `auroc` and `auprc`."""
    table = read_table(path, ["method"], [*_TEXT, *_NUMBERS]).cells
    if missing := [name for name in ("target", "auroc", "auprc") if name not in table]:
        raise InputError(f"{path} has no column {short_list(missing)}. Run the benchmark again.")
    if not len(table):
        raise InputError(f"{path} has no rows. Run the benchmark with --config.")
    if len(stray := table[(table["method"] == "") | (table["target"] == "")]):
        raise InputError(
            f"Data row {stray.index[0] + 1} of {path} lacks a method or target. Remove or mend it."
        )
    for name in set(_NUMBERS) & set(table):
        cells = table[name].mask(table[name].str.lower().isin(KNOWN["blank_labels"]), "")
        try:
            table[name] = pd.to_numeric(cells.str.replace(",", "."))
        except ValueError as error:
            raise InputError(f"The column {name} of {path} must hold numbers: {error}") from error
    if len(odd := table[table[["auroc", "auprc"]].abs().gt(1).any(axis=1)]):
        raise InputError(f"Data row {odd.index[0] + 1} of {path} has a score above 1. Mend it.")
    if "format" in table:
        _check_format(table["format"].max(), path)
    adapts = (~table["method"].isin(["Src", "SourceOnly"])).astype(int)
    defaults = {**_DEFAULTS, "adapts": adapts}
    table = table.assign(**{name: value for name, value in defaults.items() if name not in table})
    table = table.drop_duplicates()
    if len(twice := table[table.duplicated(["method", "target", *_DEFAULTS])]):
        raise InputError(
            f"Data row {twice.index[0] + 1} of {path} gives a run other scores than an earlier "
            "row does. Keep one of them, or give its method another name."
        )
    return table.reset_index(drop=True)


def _check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has the newer format {found}. Upgrade dermadapt to read it.")


def _best(values: list[float | None]) -> int:
    """The index of the highest value. Ties, and a list with no value, go to the last epoch."""
    return max(range(len(values)), key=lambda n: (-math.inf if values[n] is None else values[n], n))


def _number(value: float | None) -> float:
    return math.nan if value is None else value
