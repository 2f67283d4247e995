"""Intervals over lesions, since one lesion's images are not independent."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv

from dermadapt.evaluation import Floats, Integers


def exact_interval(fraction: float, count: int) -> tuple[float, float]:
    """The Clopper-Pearson 95% interval for a fraction of `count` independent cases.

    >>> [round(bound, 2) for bound in exact_interval(1.0, 5)]
    [0.48, 1.0]
    """
    if not count or np.isnan(fraction):
        return np.nan, np.nan
    hits = fraction * count
    low = betaincinv(hits, count - hits + 1, 0.025) if fraction > 0 else 0
    high = betaincinv(hits + 1, count - hits, 0.975) if fraction < 1 else 1
    return float(low), float(high)


def resample(groups: Integers, rng: np.random.Generator) -> Integers:
    """The rows of as many groups as there are, drawn with replacement."""
    numbers = np.unique(groups, return_inverse=True)[1]
    count = numbers.max() + 1
    times = np.bincount(rng.integers(count, size=count), minlength=count)
    return np.repeat(np.arange(len(groups)), times[numbers])


def interval(values: Floats) -> tuple[float, float]:
    """The middle 95% of the defined values."""
    defined = values[~np.isnan(values)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (np.nan, np.nan)
    return float(low), float(high)


def bootstrap(
    statistics: Callable[[Integers], dict[str, float]], groups: Integers, draws: int = 1000
) -> dict[str, tuple[float, float]]:
    """A 95% interval for each value that `statistics` computes from rows."""
    rng = np.random.default_rng(0)
    drawn = [statistics(resample(groups, rng)) for _ in range(draws)]
    return {name: interval(np.array([values[name] for values in drawn])) for name in drawn[0]}
