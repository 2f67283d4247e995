"""The study's two figures."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from dermadapt.reports.pages import BLUE, GREY, ORANGE

_CHANGE = "change in AUPRC (%)"
_LETTERS_ACROSS = 110


def change_by_method(change: pd.DataFrame) -> Figure:
    """Each method's changes over the targets, in order of their mean, with how many improved."""
    change = change.loc[change.mean(axis=1).sort_values().index]
    figure = Figure((9.6, 3.6))
    axes = figure.subplots()
    axes.boxplot(
        [row.dropna() for _, row in change.iterrows()],
        tick_labels=[f"{m}\n({(row > 0).sum()} of {row.count()})" for m, row in change.iterrows()],
        showmeans=True,
        meanline=True,
        meanprops={"color": ORANGE, "linestyle": "-", "linewidth": 2},
        medianprops={"color": GREY},
    )
    if len(change) * max(map(len, change.index)) > _LETTERS_ACROSS:
        for label in axes.get_xticklabels():
            label.set(rotation=30, ha="right", rotation_mode="anchor")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(ylabel=_CHANGE)
    return figure


def change_by_target(change: pd.DataFrame, sizes: pd.DataFrame) -> Figure:
    """Each method's change on each target, smallest target first, above its melanoma fraction."""
    sizes = sizes.sort_values("target_images")
    figure = Figure((9.6, 4.8))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    x = np.arange(len(sizes))
    for number, (method, row) in enumerate(change[sizes.index].iterrows()):
        offset = 0.7 * ((number + 0.5) / len(change) - 0.5)
        colour, marker = colormaps["tab10"](number % 10), "osD^"[number // 10 % 4]
        top.plot(x + offset, row, marker, color=colour, label=method)
    top.axhline(0, color="black", linewidth=0.8)
    top.set(ylabel=_CHANGE)
    bottom.bar(x, 100 * sizes["target_positives"] / sizes["target_images"], 0.5, color=BLUE)
    bottom.set_xticks(x, [f"{name}\n{n:,.0f} images" for name, n in sizes["target_images"].items()])
    bottom.set(ylabel="melanoma (%)")
    figure.legend(loc="outside right upper")
    return figure
