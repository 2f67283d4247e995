"""A benchmark's tables. Each takes tidy results for one backbone, target size and selection."""

import re

import numpy as np
import pandas as pd
from scipy.stats import t as student

_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
}


def by_seed(results: pd.DataFrame, metric: str) -> "pd.Series[float]":
    """The mean over the folds that have a score, for each method, target and seed."""
    return results.groupby(["method", "target", "seed"], sort=False)[metric].mean()


def means(results: pd.DataFrame, metric: str, statistic: str = "mean") -> pd.DataFrame:
    """Methods by targets: folds are averaged first, and `statistic` is taken over seeds."""
    table = by_seed(results, metric).groupby(["method", "target"]).agg(statistic).unstack()
    return table.reindex(index=results["method"].unique(), columns=results["target"].unique())


def baseline_of(results: pd.DataFrame) -> str | None:
    """The first method that does not adapt."""
    return next(iter(results["method"][results["adapts"] == 0]), None)


def change(results: pd.DataFrame, metric: str, baseline: str) -> pd.DataFrame:
    """Each other method's mean against the baseline's, in percent."""
    table = means(results, metric)
    return 100 * (table.drop(index=baseline) / table.loc[baseline] - 1)


def mean_ranks(results: pd.DataFrame, metric: str) -> "pd.Series[float]":
    """Each method's rank, where 1 is best, averaged over the targets that all were scored on."""
    return means(results, metric).dropna(axis=1).rank(ascending=False).mean(axis=1)


def paired(results: pd.DataFrame, metric: str, baseline: str) -> pd.DataFrame:
    """Differences from the baseline on the same folds and seeds, with 95% t intervals.

    A target's interval is over seeds. That of the target `None`, the mean, is over targets.
    """
    scores = results.pivot(index=["target", "seed", "fold"], columns="method", values=metric)
    gains = scores.sub(scores[baseline], axis=0).groupby(["target", "seed"]).mean()
    rows = []
    for method in results["method"].unique():
        if method != baseline:
            samples = {name: gains[method][name] for name in results["target"].unique()}
            samples[None] = gains[method].groupby("target").mean()
            rows += [{"method": method, "target": n, **_t_interval(s)} for n, s in samples.items()]
    return pd.DataFrame(rows, dtype=object)


def varied_axes(results: pd.DataFrame) -> list[str]:
    """Which of backbone and target size take more than one value in all of the results."""
    return [name for name in ("backbone", "target_size") if results[name].nunique() > 1]


def overall(results: pd.DataFrame) -> pd.DataFrame:
    """Mean AUROC over targets, for each method and selection, from all of a benchmark's results."""
    axes = varied_axes(results)
    groups = results.groupby([*axes, "selection"], sort=False)
    table = pd.concat({key: means(rows, "auroc").mean(axis=1) for key, rows in groups})
    return table.rename_axis([*axes, "selection", "method"]).unstack("selection", sort=False)


def as_latex(table: pd.DataFrame) -> str:
    """A table of text as a booktabs `tabular`."""

    def line(cells: list[object]) -> str:
        escaped = (re.sub(".", lambda m: _LATEX.get(m[0], m[0]), str(cell)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    head = [rf"\begin{{tabular}}{{l{'r' * table.shape[1]}}}", r"\toprule", line(["", *table])]
    body = [line(list(row)) for row in table.itertuples()]
    return "\n".join([*head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _t_interval(values: "pd.Series[float]") -> dict[str, float]:
    margin = student.ppf(0.975, values.count() - 1) * values.sem() if values.count() > 1 else np.nan
    return {"gain": values.mean(), "low": values.mean() - margin, "high": values.mean() + margin}
