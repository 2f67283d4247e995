"""A benchmark's page, LaTeX tables and PDF figures, from its results alone."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from dermadapt.files import replacing, write_text
from dermadapt.reading.study import published
from dermadapt.reports import tables
from dermadapt.reports.figures import change_by_method, change_by_target
from dermadapt.reports.pages import number, render, styled

_METRICS = ("auroc", "auprc")
_SELECTIONS = {
    "label_free": "Epoch chosen without labels",
    "last": "Last epoch",
    "oracle": "Oracle: epoch chosen with the target's labels, as in the study",
}


def write_benchmark_report(results: pd.DataFrame, folder: Path) -> None:
    """Write `report.html`, `tables/*.tex` and `figures/*.pdf`."""
    axes = tables.varied_axes(results)
    sections = []
    with styled():
        for (backbone, size), grid in results.groupby(["backbone", "target_size"], sort=False):
            setting = {"backbone": backbone, "target_size": f"{size} target images"}
            for selection, title in _SELECTIONS.items():
                if len(rows := grid[grid["selection"] == selection]):
                    names = [str(setting[axis]) for axis in axes]
                    section = _section(rows, selection == "oracle")
                    _write_files(
                        section, folder, re.sub(r"\W+", "_", " ".join([*names, selection]))
                    )
                    sections.append({"title": ", ".join([title, *names]), **section})
        runs = results[results["selection"] == results["selection"].iloc[0]]
        page = render(
            "benchmark.html",
            sections=sections,
            overall=tables.overall(results).map(number).reset_index(),
            runs=len(runs),
            unscored=runs[runs["auroc"].isna()].groupby("target", sort=False).size().to_dict(),
            axes={name: runs[name].nunique() for name in ("method", "target", "fold", "seed")},
            backbones=[name for name in runs["backbone"].unique() if name],
            criteria=[name for name in results.get("criterion", pd.Series()).unique() if name],
        )
    write_text(folder / "report.html", page)


def _section(rows: pd.DataFrame, is_oracle: bool) -> dict[str, Any]:
    baseline = tables.baseline_of(rows) if rows["method"].nunique() > 1 else None
    shown = {metric: _scores(rows, metric) for metric in _METRICS}
    figures = {}
    if baseline is not None:
        changes = {metric: tables.change(rows, metric, baseline) for metric in _METRICS}
        shown |= {f"{m}_change": table.map(number, digits=2) for m, table in changes.items()}
        shown |= {f"{metric}_paired": _paired(rows, metric, baseline) for metric in _METRICS}
        figures["change_by_method"] = change_by_method(changes["auprc"])
        if "target_images" in rows:
            sizes = rows.groupby("target")[["target_images", "target_positives"]].first()
            figures["change_by_target"] = change_by_target(changes["auprc"], sizes)
    if is_oracle and "study_domain" in rows:
        same = rows[(rows["study_domain"] == 1) & rows["method"].isin(published("auroc").index)]
        if len(same):
            shown |= {f"{metric}_published": _beside_study(same, metric) for metric in _METRICS}
    return {"tables": shown, "figures": figures, "baseline": baseline}


def _scores(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    mean, deviation = tables.means(rows, metric), tables.means(rows, metric, "std")
    table = mean.map(number) + deviation.map(lambda sd: "" if pd.isna(sd) else f" ± {sd:.3f}")
    table["mean"] = mean.mean(axis=1).map(number)
    table["mean rank"] = tables.mean_ranks(rows, metric).map(lambda rank: number(rank, 1))
    return table


def _paired(rows: pd.DataFrame, metric: str, baseline: str) -> pd.DataFrame:
    cells: dict[str, dict[str, str]] = {}
    for method, target, gain, low, high in tables.paired(rows, metric, baseline).to_numpy():
        text = "undefined" if pd.isna(gain) else f"{gain:+.3f}"
        if not pd.isna(low):
            text += f" ± {high - gain:.3f}{' *' if low > 0 or high < 0 else ''}"
        cells.setdefault(method, {})["mean" if target is None else target] = text
    return pd.DataFrame.from_dict(cells, orient="index")


def _beside_study(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    ours = tables.means(rows, metric)
    theirs = published(metric).reindex_like(ours)
    return ours.map(number, digits=2) + " (" + theirs.map(number, digits=2) + ")"


def _write_files(section: dict[str, Any], folder: Path, stem: str) -> None:
    for name, table in section["tables"].items():
        write_text(folder / "tables" / f"{stem}_{name}.tex", tables.as_latex(table))
    for name, figure in section["figures"].items():
        with replacing(folder / "figures" / f"{stem}_{name}.pdf") as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
