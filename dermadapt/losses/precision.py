"""Keeps loss arithmetic out of half precision."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch
from torch import Tensor

P = ParamSpec("P")


def in_float32(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate a loss so that it computes in float32 under mixed precision.

    Args:
        function: A function with at least one tensor among its arguments.

    Returns:
        The function with autocast off, and with float16 and bfloat16 arguments cast to float32.
    """

    @wraps(function)
    def widened(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        tensor = next(item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))
        call: Callable[..., Tensor] = function
        with torch.autocast(tensor.device.type, enabled=False):
            return call(*map(_widen, args), **{key: _widen(item) for key, item in kwargs.items()})

    return widened


def _widen(item: object) -> object:
    if isinstance(item, Tensor) and item.dtype in (torch.float16, torch.bfloat16):
        return item.float()
    return item
