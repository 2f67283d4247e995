"""Bootstrap intervals that resample lesions, since one lesion's images are not independent."""

from collections.abc import Callable

import numpy as np

from dermadapt.evaluation import Floats, Integers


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
