"""Keeps loss arithmetic out of half precision."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

P = ParamSpec("P")


def in_float32(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Run a function of tensors with autocast off and half-precision arguments widened."""

    @wraps(function)
    def widened(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        tensor = next(item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))
        call: Callable[..., Tensor] = function
        with torch.autocast(tensor.device.type, enabled=False):
            return call(*map(_widen, args), **{key: _widen(item) for key, item in kwargs.items()})

    return widened


def _widen(item: Any) -> Any:
    is_half = isinstance(item, Tensor) and item.dtype in (torch.float16, torch.bfloat16)
    return item.float() if is_half else item
