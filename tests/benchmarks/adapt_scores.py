"""Prints the tables of docs/results.md: python tests/benchmarks/adapt_scores.py [SECTION...]

Needs ../shared and the pretrained weights. It runs `adapt`'s own training, without its files.
"""

import logging
import sys
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from dermadapt.model.encoder import build_encoder
from dermadapt.reading.domain import read_domain
from dermadapt.workflows.adapt import fit_and_assess, read_data
from dermadapt.workflows.adapt.settings import Settings
from dermadapt.workflows.recipe import Recipe

DATA = Path(__file__).resolve().parents[3] / "shared/data"
TARGETS = ["HA", "HLH", "HLP", "BLP", "MU"]
# Where each of ConvNeXt's three views, and then DINOv2, starts among the features.
STARTS = [0, 2880, 5760, 8640, 9792]


@cache
def domain(name):
    return read_domain(DATA / f"domains/{name}.csv")


@cache
def encoder():
    return build_encoder(Recipe().backbones, True, 0, 224)


class Columns(nn.Module):
    """Leaves out features, which ablates a view or a backbone without computing the rest again."""

    def __init__(self, spans):
        super().__init__()
        self.kept = np.concatenate([np.arange(*span) for span in spans])

    def forward(self, features):
        return features[:, self.kept]


def run(target, source=None, seed=0, spans=None, **changes):
    settings = Settings(source or domain("H"), target, seed, recipe=Recipe(**changes))
    used = encoder()
    if spans:
        used = replace(used, trainable=(kept := Columns(spans)), width=len(kept.kept))
    return fit_and_assess(settings, read_data(settings), used)[1].metrics


def line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def pair(scores):
    return (
        f"{np.mean([s['auroc'] for s in scores]):.3f} / {np.mean([s['auprc'] for s in scores]):.3f}"
    )


def across(title, runs, candidate=None):
    """`runs` has a list of seeds' metrics for each target."""
    scores = [[m["candidates"][candidate or m["chosen"]] for m in seeds] for seeds in runs]
    line(title, *map(pair, scores), pair([s for seeds in scores[:4] for s in seeds]))


def seeds():
    runs = [[run(domain(name), seed=seed) for seed in range(3)] for name in TARGETS]
    across("not adapted", runs, "not adapted")
    across("adapted", runs)
    for seed in range(3):
        across(f"seed {seed}", [[each[seed]] for each in runs])
    for name, each in zip(TARGETS, runs, strict=True):
        table = pd.json_normalize(each)
        gain = table["target.auroc"] - table["candidates.not adapted.auroc"]
        columns = ["target.sensitivity", "candidates.not adapted.sensitivity", "target.specificity"]
        columns += ["target.brier", "prevalence.true", "prevalence.estimate", "prevalence.used"]
        line(name, f"{gain.min():+.3f}", *(f"{table[column].mean():.2f}" for column in columns))


def ablation():
    views = list(pairwise(STARTS))
    stages = [(0, 96), (192, 384), (576, 960), (1344, 2112)]
    centres = [(start + a, start + b) for start in STARTS[:3] for a, b in stages]
    variants = {
        "without DINOv2": {"spans": views[:3]},
        "without ConvNeXt": {"spans": views[3:]},
        "only ConvNeXt's plain view, and DINOv2": {"spans": [views[0], views[3]]},
        "without max pooling": {"spans": [*centres, views[3]]},
        "without label smoothing": {"label_smoothing": 0.0},
        "with balanced batches": {"balance": 1},
        "with 700 nevi": {"max_per_class": 700},
    }
    for title, changes in variants.items():
        across(title, [[run(domain(name), **changes)] for name in TARGETS])


def few_labels():
    for name in ("HLH", "BLP", "MU"):
        rows = domain(name).rows
        table = pd.DataFrame({"image": rows.path, "label": rows.label, "lesion_id": rows.lesion})
        without, with_labels = [], []
        for seed in range(2):
            lesions = (
                table.drop_duplicates("lesion_id").groupby("label").sample(10, random_state=seed)
            )
            known = table.lesion_id.isin(lesions.lesion_id)
            without.append(run(table[~known])["target"])
            with_labels.append(run(table[~known], [domain("H"), table[known]])["target"])
        line(name, pair(without), pair(with_labels))


def seven_classes():
    ham = pd.read_csv(DATA / "metadata/HAM10000_metadata.csv")
    ham["image"] = [str(DATA / f"images/{name}.jpg") for name in ham.image_id]
    others = ham[~ham.dx.isin(["mel", "nv"]) & ham.image.map(lambda path: Path(path).exists())]
    rows = domain("H").rows
    own = pd.DataFrame({"image": rows.path, "dx": rows.label, "lesion_id": rows.lesion})
    source = read_domain(pd.concat([own, others[list(own)]]))
    runs = [[run(domain(name), source)] for name in TARGETS]
    across("seven classes", runs)
    print({k: round(v, 3) for k, v in runs[0][0]["source"].items() if k.startswith("auroc")})


if __name__ == "__main__":
    logging.disable(logging.INFO)
    for section in (seeds, ablation, few_labels, seven_classes):
        if section.__name__ in sys.argv or len(sys.argv) == 1:
            section()
