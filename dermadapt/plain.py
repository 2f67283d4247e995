"""Turns the NumPy, pandas and pathlib values that users pass as settings into Python's own."""

import os
from collections.abc import Callable, Sized
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def plain(value: Any) -> Any:
    """The same settings in types that JSON, YAML and checkpoints hold. Other objects are kept.

    >>> import numpy as np
    >>> plain({"prevalence": np.float64(0.25), "seeds": np.arange(2)})
    {'prevalence': 0.25, 'seeds': [0, 1]}
    """
    kind = type(value)
    if hasattr(kind, "tolist") and getattr(value, "ndim", 1) <= 1:
        return plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    if kind in (list, tuple, range):
        return (tuple if kind is tuple else list)(map(plain, value))
    # The package's records of settings, such as a `Neck`. One with a length is a domain.
    if kind.__module__.startswith("dermadapt.") and is_dataclass(kind):
        names = [] if isinstance(value, Sized) else [one.name for one in fields(kind) if one.init]
        return replace(value, **{n: plain(getattr(value, n)) for n in names}) if names else value
    return value


def plain_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make each argument `plain` before the function sees it."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*plain(args), **plain(kwargs))

    return wrapper
