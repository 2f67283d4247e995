"""How far targets are from a source, and in what, before anything is trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.preprocessing import normalize

from dermadapt.data.datamodule import (
    DomainDataModule,
    DomainLike,
    ReadingOptions,
    read_with_options,
)
from dermadapt.data.grouping import first_images, shuffled_ranks
from dermadapt.data.inputs import inputs_for
from dermadapt.data.spec import InputSpec
from dermadapt.data.splits import LabelledImageSet, Splits, describe
from dermadapt.devices import Device, choose_device
from dermadapt.errors import InputError, check_at_least
from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.distances import (
    colour_divergence,
    colour_histogram,
    cosine_similarity,
    domain_auroc,
    domain_scores,
)
from dermadapt.evaluation.intervals import interval, resample
from dermadapt.files import ResultFolder, StrPath, write_table, write_text
from dermadapt.model.backbones import DEFAULT_BACKBONE
from dermadapt.model.encoder import Encoder
from dermadapt.plain import plain_arguments
from dermadapt.progress import log_info
from dermadapt.reading.labels import Classes
from dermadapt.reports.shift import FLOOR, shift_page

_DRAWS = 200
_FEWEST_LESIONS = 5
_EVERY_CLASS = "all"


@dataclass(frozen=True)
class _Sample:
    colours: Floats
    features: Floats
    groups: Integers

    def __getitem__(self, rows: NDArray[np.bool_]) -> "_Sample":
        return _Sample(self.colours[rows], self.features[rows], self.groups[rows])


@plain_arguments
def shift(
    source: DomainLike | Sequence[DomainLike],
    targets: DomainLike | Sequence[DomainLike],
    out: StrPath | None = None,
    *,
    backbone: str = DEFAULT_BACKBONE,
    pretrained: bool | str = True,
    max_images: int = 500,
    device: Device = "auto",
    overwrite: bool = False,
    **reading: Unpack[ReadingOptions],
) -> pd.DataFrame:
    """Measure each target's distance from the source, overall and for each class.

    Args:
        source: The labelled domain.
        targets: A domain, or a list of them. Labels are optional.
        out: A folder for `shift.csv` and `report.html`.
        backbone: The timm model whose features are compared.
        pretrained: Whether to fetch its weights, or a file or folder to take them from.
        max_images: The most images on each side of one comparison.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        overwrite: Replace a result that is already there.
        **reading: `DomainDataModule`'s `seed`, `classes`, `positive`, `label_map`, `images`,
            `image_size` and column names.

    Returns:
        A row for each target, class and measure, with `value` and its 95% interval. The first
        target is the floor: one half of the source against the other.
    """
    device = choose_device(device)
    check_at_least(2 * _FEWEST_LESIONS, max_images=max_images)
    targets = list(targets) if isinstance(targets, list | tuple) else [targets]
    if not targets:
        raise InputError("Give at least one target to compare with the source.")
    sources = list(source) if isinstance(source, list | tuple) else [source]
    files, inputs = ["shift.csv", "report.html"], [sources, targets, pretrained]
    folder = None if out is None else ResultFolder(out, files, overwrite, inputs)
    read: list[DomainLike] = [*read_with_options([*sources, *targets], reading)]
    spec = InputSpec(views=("plain",))
    each: list[Splits] = []
    for target in read[len(sources) :]:
        data = DomainDataModule(read[: len(sources)], target, validation_share=0, **reading)
        splits = data.splits_for(spec)
        log_info(*describe(splits.summary[-1:] if each else splits.summary))
        each.append(splits)
    with torch.random.fork_rng(devices=[]):  # Without `pretrained`, the seed gives the weights.
        torch.default_generator.manual_seed(data.seed)
        encoder = Encoder(backbone, pretrained, 0, data.image_size).to(device)
    spec = replace(spec, image_size=data.image_size, prefix=encoder.frozen_prefix())
    first, rows, colours = each[0], [], {}
    sampled = partial(_by_class, spec=spec, classes=first.classes, limit=max_images, seed=data.seed)
    of_source = sampled(first.train)
    colours[first.summary[0]["name"]] = of_source[_EVERY_CLASS].colours.mean(0)
    for label, sample in of_source.items():
        half = np.unique(sample.groups, return_inverse=True)[1] % 2 == 0
        rows += _compare(FLOOR, label, sample[half], sample[~half])
    for splits in each:
        name = splits.summary[-1]["name"]
        name = f"{name} ({len(colours)})" if name in colours else name
        samples = sampled(splits.test)
        colours[name] = samples[_EVERY_CLASS].colours.mean(0)
        for label, sample in samples.items():
            rows += _compare(name, label, of_source[label], sample)
    table = pd.DataFrame(rows)
    if folder is not None:
        summary = [*first.summary, *(splits.summary[-1] for splits in each[1:])]
        with folder.writing() as scratch:
            write_table(scratch / "shift.csv", table)
            write_text(scratch / "report.html", shift_page(table, colours, summary, backbone))
    return table


def _by_class(
    images: LabelledImageSet, spec: InputSpec, classes: Classes, limit: int, seed: int
) -> dict[str, _Sample]:
    """A sample of all the images, and one of each class that has any."""
    one_stratum = np.zeros(len(images), np.int64)
    ranks = shuffled_ranks(images.groups, one_stratum, seed)
    masks = {_EVERY_CLASS: first_images(ranks, one_stratum, limit)}
    of_each = first_images(ranks, images.labels, limit)
    masks |= {name: of_each & (images.labels == n) for n, name in enumerate(classes.names)}
    used = np.any(list(masks.values()), axis=0)
    chosen = images.take(np.flatnonzero(used))
    inputs = inputs_for(spec, chosen.keys)
    features = inputs.for_scoring(chosen.keys)[:, 0].numpy()
    colours = np.stack([colour_histogram(inputs.pixels[key][::2, ::2]) for key in chosen.keys])
    sample = _Sample(colours, features, chosen.groups)
    return {name: sample[mask[used]] for name, mask in masks.items() if mask.any()}


def _compare(target: str, label: str, first: _Sample, second: _Sample) -> list[dict[str, object]]:
    measures = ("colour_divergence", "cosine_similarity", "domain_auroc")
    values, spreads = np.full(3, np.nan), np.full((3, 2), np.nan)
    if min(len(set(first.groups)), len(set(second.groups))) >= _FEWEST_LESIONS:
        values, draws = _measure(first, second)
        spreads = np.array([interval(column) for column in draws.T])
        # Resampling adds noise, which a divergence counts as distance. Take that bias out again.
        spreads[0] = np.maximum(spreads[0] - (draws[:, 0].mean() - values[0]), 0)
    counts = {"source_images": len(first.groups), "target_images": len(second.groups)}
    return [
        {"target": target, "class": label, "measure": m, "value": v, "low": a, "high": b, **counts}
        for m, v, (a, b) in zip(measures, values, spreads, strict=True)
    ]


def _measure(first: _Sample, second: _Sample) -> tuple[Floats, Floats]:
    """The three measures, and their values on lesions drawn with replacement."""
    scores = domain_scores(first.features, second.features, first.groups, second.groups)
    units = normalize(first.features), normalize(second.features)

    def measures(a: Integers | slice, b: Integers | slice) -> list[float]:
        return [
            colour_divergence(first.colours[a], second.colours[b]),
            cosine_similarity(units[0][a], units[1][b]),
            domain_auroc(scores[0][a], scores[1][b]),
        ]

    rng = np.random.default_rng(0)
    draws = [
        measures(resample(first.groups, rng), resample(second.groups, rng)) for _ in range(_DRAWS)
    ]
    return np.array(measures(slice(None), slice(None))), np.array(draws)
