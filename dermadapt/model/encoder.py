"""Runs one or more backbones on pixels, as a frozen prefix and the layers that train."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Self

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from dermadapt.data.spec import FrozenPrefix
from dermadapt.data.views import VIEWS
from dermadapt.errors import InputError
from dermadapt.files import StrPath
from dermadapt.model.backbones import (
    Backbone,
    BackboneLike,
    as_backbones,
    check_layers,
    described,
    global_pool,
    pooled_layers,
    returns_channels_last,
)
from dermadapt.model.cuts import cut, uncut_head
from dermadapt.model.precision import evaluating, full_precision
from dermadapt.model.speed import memory_format_for, prefer_fast_kernels
from dermadapt.model.weights import create_timm

_CPU_BATCH, _GPU_BATCH = 8, 64


class Encoder(nn.Module):
    """Backbones with their normalisation and pooling. Their features are put side by side.

    Args:
        backbones: A timm name, a `Backbone`, your own module, or a list of them.
        pretrained: Whether to fetch timm's weights, or a file or folder to take them from.
        trainable_blocks: How many of each backbone's last blocks train. By default, all layers do.
        image_size: The side of the input.
        check_cuts: Refuse a backbone whose two parts do not give its own output. A stored model
            needs no check, since it was trained on whatever they give.
        class_token_only: For checkpoints of format 1, which left a distilled DeiT's second token
            out when it was frozen in part.

    Attributes:
        backbone: The timm model or your own module. For a list, a `ModuleList` of them.
        widths: The number of features from each backbone.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbones: BackboneLike | Sequence[BackboneLike],
        pretrained: bool | StrPath = True,
        trainable_blocks: int | None = None,
        image_size: int = 224,
        *,
        check_cuts: bool = True,
        class_token_only: bool = False,
    ) -> None:
        super().__init__()
        given = as_backbones(backbones)
        self.trainable_blocks, self.image_size = trainable_blocks, image_size
        self.class_token_only, self.memory_format = class_token_only, "channels_last"
        self._options = [one if isinstance(one, Backbone) else None for one in given]
        models = [
            prefer_fast_kernels(create_timm(one.name, pretrained, image_size))
            if isinstance(one, Backbone)
            else one.cpu()
            for one in given
        ]
        self.backbone = models[0] if len(models) == 1 else nn.ModuleList(models)
        configs = [getattr(model, "pretrained_cfg", {}) for model in models]
        for name, usual in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            values = torch.tensor([config.get(name, usual) for config in configs])
            self.register_buffer(name, values[:, :, None, None])
        with evaluating(self):
            self._measure(check_cuts)
        for parameter in self.frozen_parameters():
            parameter.requires_grad_(False)
        self._latest_fingerprint: tuple[list[object], str] = [], ""
        if self.has_prefix:
            self.train()

    def _measure(self, check_cuts: bool) -> None:
        """Try the backbones on random images, which finds their widths and any wrong setting."""
        self._maps_are_channels_last = [False] * len(self.models)
        for number, (model, options) in enumerate(zip(self.models, self._options, strict=True)):
            if options is not None:
                check_layers(model, options, is_cut=bool(self.trainable_blocks))
            if self.trainable_blocks and check_cuts:
                self._check_cut(model)
            if options is None and not self.trainable_blocks:
                is_last = returns_channels_last(model, partial(_tried, model), self.image_size)
                self._maps_are_channels_last[number] = is_last
        # Two images for the user's own code, which may squeeze a batch of one away.
        count = 2 if None in self._options else 1
        numbers = range(len(self.models))
        outputs = [_tried(partial(self._before_cut, n), self.image_size, count) for n in numbers]
        self._prefix_shapes = [output.shape[1:] for output in outputs]
        self.widths = [self._after_cut(n, output).shape[1] for n, output in enumerate(outputs)]
        self._description = f"{self.describe()} {timm.__version__}"
        if None in self._options:
            # Weights do not tell what the user's own code does with them, but its outputs do.
            digests = [hashlib.sha256(output.numpy().tobytes()).digest() for output in outputs]
            self._description += str(digests)

    def _check_cut(self, model: nn.Module) -> None:
        in_parts = nn.Sequential(*self.cut(model), uncut_head(model))
        whole, joined = (_tried(module, self.image_size, 1) for module in (model, in_parts))
        is_alike = isinstance(whole, Tensor) and whole.shape == joined.shape
        if not (is_alike and torch.allclose(joined, whole, rtol=1e-3, atol=1e-5)):
            raise InputError(
                f"Frozen in part, this {type(model).__name__} backbone would give other features. "
                "Set trainable_blocks to 0 to freeze it whole, or omit it."
            )

    @property
    def models(self) -> list[nn.Module]:
        """Each timm model or user's module."""
        return [self.backbone] if len(self._options) == 1 else list(self.backbone)  # type: ignore[call-overload]

    @property
    def backbones(self) -> tuple[Backbone | nn.Module, ...]:
        """What was asked for: each timm model as a `Backbone`, and your own modules."""
        return tuple(o or model for o, model in zip(self._options, self.models, strict=True))

    @property
    def has_prefix(self) -> bool:
        """Whether some layers are frozen, so that `forward` takes their outputs."""
        return self.trainable_blocks is not None

    def describe(self) -> dict[str, object]:
        """The arguments that make these layers again, as plain data. Your own module is `None`."""
        return {
            "backbones": list(map(described, self.backbones)),
            "trainable_blocks": self.trainable_blocks,
            "image_size": self.image_size,
        }

    def copy(self) -> Self:
        """A copy whose trainable layers are its own, and whose frozen weights are shared."""
        return copy.deepcopy(self, {id(one): one for one in self.frozen_parameters()})

    def use_layout_for(self, device: torch.device) -> None:
        """Keep timm's weights and inputs in the memory format that suits training on a device."""
        self.memory_format = memory_format_for(device)
        for model, options in zip(self.models, self._options, strict=True):
            if options is not None:
                model.to(memory_format=getattr(torch, self.memory_format))

    # Computing

    def forward(self, inputs: Tensor) -> Tensor:
        """Features, shape (n, width), of pixels, or of `prefix`'s outputs if there is one."""
        if not self.has_prefix:
            return self.prefix(inputs)
        pieces = inputs.split([shape.numel() for shape in self._prefix_shapes], 1)
        unpacked = (x.unflatten(1, s) for x, s in zip(pieces, self._prefix_shapes, strict=True))
        return torch.cat([self._after_cut(n, piece) for n, piece in enumerate(unpacked)], 1)

    def prefix(self, pixels: Tensor, view: str = "plain") -> Tensor:
        """The flattened output of the layers before the cut, for pixels from 0 to 255."""
        scaled = VIEWS[view](pixels.to(self.mean.dtype) / 255)
        numbers = range(len(self.models))
        return torch.cat([self._before_cut(n, scaled).flatten(1) for n in numbers], 1)

    def _before_cut(self, number: int, scaled: Tensor) -> Tensor:
        model, options = self.models[number], self._options[number]
        # The user's own code may call `view`, which needs the usual layout.
        layout = getattr(torch, self.memory_format) if options else torch.contiguous_format
        outputs = []
        for view in options.joined_views if options else ["plain"]:
            images = (VIEWS[view](scaled) - self.mean[number]) / self.std[number]
            images = images.contiguous(memory_format=layout)
            if self.trainable_blocks:
                outputs.append(self.cut(model)[0](images))
            elif options and options.layers:
                outputs.append(pooled_layers(model, images, options))
            else:
                outputs.append(global_pool(model(images), self._maps_are_channels_last[number]))
        return torch.cat(outputs, 1)

    def _after_cut(self, number: int, inputs: Tensor) -> Tensor:
        if not self.trainable_blocks:
            return inputs
        return global_pool(self.cut(self.models[number])[1](inputs))

    # What is frozen

    def cut(self, model: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
        """One of `models` as its frozen layers and its trainable ones."""
        if self.trainable_blocks is None:
            return nn.Sequential(), nn.Sequential(model)
        if self.trainable_blocks == 0:
            return nn.Sequential(model), nn.Sequential()
        return cut(model, self.trainable_blocks, self.class_token_only)

    def frozen_parameters(self) -> list[nn.Parameter]:
        """The parameters before the cut."""
        trainable = {one for model in self.models for one in self.cut(model)[1].parameters()}
        return [one for one in self.parameters() if one not in trainable]

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen layers stay in evaluation mode."""
        if not self.has_prefix:
            return super().train(mode)
        super().train(False)
        for model in self.models:
            self.cut(model)[1].train(mode)
        self.training = mode
        return self

    def frozen_prefix(self) -> FrozenPrefix | None:
        """The frozen layers as the data sees them, if there are any."""
        batch_size = _CPU_BATCH if self.mean.is_cpu else _GPU_BATCH
        return (
            FrozenPrefix(self._compute, self.fingerprint, batch_size) if self.has_prefix else None
        )

    def _compute(self, pixels: Tensor, view: str) -> Tensor:
        with evaluating(self), full_precision(self.mean.device):
            return self.prefix(pixels.to(self.mean.device), view)

    def fingerprint(self) -> str:
        """Identifies all that decides the prefix's outputs, as the layers are now."""
        tensors = list(self._frozen_tensors())
        # Lightning's `sync_batchnorm` changes what these layers compute, but not their weights.
        norms = "".join(type(m).__name__ for m in self.modules() if _is_frozen_norm(m, tensors))
        # Summing is many times faster than hashing, and tells whether the last result still holds.
        words = (tensor.float().flatten().view(torch.int32) for tensor in tensors)
        sums = [part.sum(dtype=torch.int32) for each in words for part in (each, each[::7])]
        state: list[object] = [norms, self.mean.dtype, *torch.stack(sums).tolist()]
        if state != self._latest_fingerprint[0]:
            digest = hashlib.sha256((self._description + norms).encode())
            for tensor in tensors:
                digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
            self._latest_fingerprint = state, digest.hexdigest()
        return self._latest_fingerprint[1]

    def _frozen_tensors(self) -> Iterator[Tensor]:
        for model, mean, std in zip(self.models, self.mean, self.std, strict=True):
            trainable = set(self.cut(model)[1].state_dict(keep_vars=True).values())
            yield from (mean, std)
            for name, tensor in model.state_dict(keep_vars=True).items():
                if tensor not in trainable and not name.endswith("num_batches_tracked"):
                    yield tensor.data if isinstance(tensor, nn.Parameter) else tensor


def _is_frozen_norm(layer: nn.Module, frozen: list[Tensor]) -> bool:
    statistics = getattr(layer, "running_mean", None)
    return statistics is not None and any(statistics is tensor for tensor in frozen)


def _tried(compute: Callable[[Tensor], Tensor], side: int, count: int = 2) -> Tensor:
    """The output for random images."""
    images = torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    try:
        return compute(images)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise InputError(
            f"The backbone fails on inputs of shape {tuple(images.shape)}: {error} "
            "Check image_size, and layers if you set them."
        ) from error
