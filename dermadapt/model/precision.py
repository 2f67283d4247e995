"""Keeps scoring in float32 whatever the process asks of torch, and training in a usable dtype."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from dermadapt.errors import InputError

BFLOAT16_NOTICE = "The backbone trains in bfloat16. For float32, set cpu_bfloat16 to false."


class _Operation(Protocol):
    fp32_precision: str


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in real float32: no autocast, and no TF32 or bfloat16 inside float32 operations."""
    backends: Any = torch.backends  # Their settings for each operation have no annotations.
    operations = {
        "cuda": [backends.cuda.matmul, backends.cudnn.conv],
        "cpu": [backends.mkldnn.matmul, backends.mkldnn.conv],
    }
    with torch.autocast(device.type, enabled=False), ExitStack() as undo:
        for operation in operations.get(device.type, []):
            if (earlier := operation.fp32_precision) not in ("ieee", "none"):
                undo.callback(_restore, operation, earlier)
                operation.fp32_precision = "ieee"
        yield


def _restore(operation: _Operation, precision: str) -> None:
    # A value that was inherited from a broader setting must go on following that setting. cuDNN's
    # TF32 is its own default, and torch's export fails if convolutions alone have lost that.
    operation.fp32_precision = "none"
    is_cudnn = operation is getattr(torch.backends.cudnn, "conv", None)
    if is_cudnn or operation.fp32_precision != precision:
        operation.fp32_precision = precision


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each layer is in the mode that it had."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def has_bfloat16_units() -> bool:
    """Whether this CPU multiplies bfloat16 natively. On others it is slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))


def check_weight_precision(precision: str, float32_parts: list[str]) -> None:
    """Refuse a Trainer's `precision` that would round weights which must stay in float32.

    Args:
        precision: The Trainer's.
        float32_parts: Names the parts of the model that cannot be cast to bfloat16.
    """
    if precision == "16-true":
        raise InputError("precision 16-true overflows without a gradient scaler. Use 16-mixed.")
    if precision == "bf16-true" and float32_parts:
        raise InputError(
            f"precision bf16-true would round {' and '.join(float32_parts)}, which must stay in "
            "float32. Use bf16-mixed."
        )
