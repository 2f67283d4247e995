"""The study's domains and published scores, from `study.toml`."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import pandas as pd

STUDY: dict[str, Any] = tomllib.loads(
    files("dermadapt.reading").joinpath("study.toml").read_text(encoding="utf-8")
)
CLASSES = ("melanoma", "nevus")


def is_study_domain(name: str, counts: Mapping[str, int]) -> bool:
    """Whether a domain has the name and the class counts of one of the study's."""
    return dict(counts) == dict(zip(CLASSES, STUDY["counts"].get(name, [None] * 2), strict=True))


def published(metric: str) -> pd.DataFrame:
    """The study's mean `auroc` or `auprc`, with a row for each method and a column a target."""
    scores = STUDY["scores"]
    return pd.DataFrame.from_dict(scores[metric], orient="index", columns=scores["targets"])
