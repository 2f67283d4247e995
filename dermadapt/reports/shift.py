"""The report of `shift`."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dermadapt.data.summary import DomainSummary
from dermadapt.evaluation import Floats
from dermadapt.evaluation.distances import LEVELS
from dermadapt.reports.pages import render, styled

FLOOR = "(source against itself)"
MEASURES = {
    "colour_divergence": "Colour divergence (bits)",
    "cosine_similarity": "Cosine similarity",
    "domain_auroc": "Domain classifier's AUROC",
}


def shift_page(
    table: pd.DataFrame, colours: dict[str, Floats], summary: list[DomainSummary], backbone: str
) -> str:
    """The whole page. `colours` has each domain's mean colour histogram, the source's first."""
    comparisons = [
        {"target": target, "label": label, "measures": rows.to_dict("records")}
        for (target, label), rows in table.groupby(["target", "class"], sort=False)
    ]
    with styled():
        return render(
            "shift.html",
            domains=summary,
            backbone=backbone,
            titles=MEASURES.values(),
            comparisons=comparisons,
            distances=_distances(table),
            channels=_channels(colours),
        )


def _distances(table: pd.DataFrame) -> Figure:
    targets, labels = list(table["target"].unique()), list(table["class"].unique())
    figure = Figure((9.6, 1.2 + len(targets) * (0.2 + 0.1 * len(labels))))
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (measure, title) in zip(panels, MEASURES.items(), strict=True):
        for number, label in enumerate(labels):
            rows = table[(table["measure"] == measure) & (table["class"] == label)]
            y = rows["target"].map(targets.index) + 0.7 * ((number + 0.5) / len(labels) - 0.5)
            axes.hlines(y, rows["low"], rows["high"], color=f"C{number}")
            axes.plot(rows["value"], y, "o", markersize=4, color=f"C{number}", label=label)
        axes.set(title=title)
    panels[0].set_yticks(range(len(targets)), targets)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    return figure


def _channels(colours: dict[str, Floats]) -> Figure:
    figure = Figure((9.6, 2.8))
    panels = figure.subplots(1, 3, sharey=True)
    brightness = (np.arange(LEVELS) + 0.5) * 256 / LEVELS
    for channel, (axes, title) in enumerate(zip(panels, ("Red", "Green", "Blue"), strict=True)):
        for number, (name, histogram) in enumerate(colours.items()):
            shares = np.moveaxis(histogram.reshape([LEVELS] * 3), channel, 0).sum((1, 2))
            axes.plot(brightness, shares, label=name, **({} if number else {"c": "k", "lw": 2.5}))
        axes.set(title=title, xlabel="brightness")
    panels[0].set(ylabel="fraction of pixels")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure
