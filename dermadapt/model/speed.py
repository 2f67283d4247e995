"""Faster ways to do the same arithmetic on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@contextmanager
def keeping_memory() -> Iterator[None]:
    """Stop glibc from handing large blocks back to the system, which then zeroes them again.

    Each layer's output is such a block. Does nothing with any other C library.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc's default. Its thresholds no longer grow by themselves, so set them to their most.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


class BlankWeights(TorchFunctionMode):
    """Layers built inside start at zero. Drawing weights takes longer than loading stored ones."""

    _DRAWS = (Tensor.uniform_, Tensor.normal_, nn.init.kaiming_uniform_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))


def has_bfloat16_units() -> bool:
    """Whether this processor multiplies bfloat16 natively. Elsewhere it is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class ConvolvedLinear(nn.Linear):
    """A Linear layer that runs as a 1 x 1 convolution on AVX-512 processors.

    Torch sends matrix products to MKL, which leaves half of an AMD core's vector width unused,
    and convolutions to oneDNN, which does not.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or input.ndim < 3 or torch.compiler.is_exporting():
            return super().forward(input)
        column = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(column, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_features)


def prefer_fast_kernels(model: nn.Module) -> nn.Module:
    """Set a timm model up for the fastest kernels. Its weights keep their names and values."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = ConvolvedLinear
    return model.to(memory_format=torch.channels_last)


def fold_batch_norm(model: nn.Module) -> None:
    """For prediction only: merge each BatchNorm of a timm ResNet into the convolution before it."""
    for block in model.modules():
        if type(block) in (ResNet, BasicBlock, Bottleneck):
            for number in "123":
                _fold(block, f"conv{number}", f"bn{number}")
            _fold(getattr(block, "downsample", None), "0", "1")


def _fold(parent: nn.Module | None, conv_name: str, norm_name: str) -> None:
    conv, norm = getattr(parent, conv_name, None), getattr(parent, norm_name, None)
    if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
        setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
        setattr(parent, norm_name, nn.Identity())
