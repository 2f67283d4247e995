"""Faster ways to do the same arithmetic."""

from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode


class BlankWeights(TorchFunctionMode):
    """Layers built inside start at zero. Drawing weights takes longer than loading stored ones."""

    _DRAWS = (Tensor.uniform_, Tensor.normal_, nn.init.kaiming_uniform_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))


def memory_format_for(device: torch.device) -> str:
    """The name in `torch` of the fastest memory format that trains correctly on a device."""
    # Before 2.14, torch gets the gradient of a channels-last BatchNorm wrong on Apple GPUs.
    is_faulty = device.type == "mps" and torch.__version__ < "2.14"
    return "contiguous_format" if is_faulty else "channels_last"


class ConvolvedLinear(nn.Linear):
    """A Linear layer that runs as a 1 x 1 convolution on AVX-512 CPUs.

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
    """For prediction only: merge each BatchNorm of a timm ResNet into the convolution before it.

    Frozen layers are left alone, since their cached outputs would no longer be found.
    """
    for block in model.modules():
        if type(block) in (ResNet, BasicBlock, Bottleneck):
            for number in "123":
                _fold(block, f"conv{number}", f"bn{number}")
            _fold(getattr(block, "downsample", None), "0", "1")


def _fold(parent: nn.Module | None, conv_name: str, norm_name: str) -> None:
    conv, norm = getattr(parent, conv_name, None), getattr(parent, norm_name, None)
    if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and conv.weight.requires_grad:
        setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
        setattr(parent, norm_name, nn.Identity())
