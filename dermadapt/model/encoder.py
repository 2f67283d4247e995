"""Puts backbones side by side, as a frozen prefix and the part that trains."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from dermadapt.data.features import Extractor
from dermadapt.errors import InputError
from dermadapt.files import StrPath
from dermadapt.model.backbones import (
    Backbone,
    GlobalPool,
    Pooled,
    create_timm,
    returns_channels_last,
)
from dermadapt.model.cuts import cut, uncut_head
from dermadapt.model.speed import prefer_fast_kernels
from dermadapt.model.views import VIEWS


class Branch(nn.Module):
    """One backbone behind its own normalisation. Its views' outputs are joined along the width."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, config: dict[str, Any], views: Sequence[str]) -> None:
        super().__init__()
        self.model, self.views = model, tuple(views)
        for name, usual in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, torch.tensor(config.get(name, usual)).view(-1, 1, 1))
        self.layout = torch.channels_last

    def forward(self, images: Tensor) -> Tensor:
        inputs = ((VIEWS[view](images) - self.mean) / self.std for view in self.views)
        return torch.cat([self.model(x.contiguous(memory_format=self.layout)) for x in inputs], 1)


class SideBySide(nn.Module):
    """Maps `uint8` pixels to the flattened outputs of all its branches."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, images: Tensor, view: str = "plain") -> Tensor:
        if images.dtype != torch.uint8:
            raise InputError(f"Give uint8 pixels, not {images.dtype}: the network normalises them.")
        scaled = VIEWS[view](images / 255)
        return torch.cat([branch(scaled).flatten(1) for branch in self.branches], 1)


class Prefix(SideBySide):
    """Branches that never change, so that their outputs can be cached."""

    def __init__(self, branches: Sequence[Branch], description: str) -> None:
        super().__init__(branches)
        self.description = description
        self._extractor: Extractor | None = None
        self.requires_grad_(False).train(False)
        self.register_load_state_dict_post_hook(_forget_outputs)  # type: ignore[no-untyped-call]

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever the parent module does."""
        return super().train(False)

    def extractor(self, views: tuple[str, ...]) -> Extractor:
        """These layers as the data sees them, under a digest of all that decides their outputs."""
        if self._extractor is None:
            digest = hashlib.sha256(self.description.encode())
            for tensor in self.state_dict().values():
                digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
            self._extractor = Extractor(self.compute, digest.hexdigest(), views)
        return replace(self._extractor, views=views)

    def compute(self, images: Tensor, view: str) -> Tensor:
        """Outputs in float32, whatever precision the run trains in."""
        device = next(self.buffers()).device
        with torch.no_grad(), full_precision(device):
            outputs: Tensor = self(images.to(device), view)
        return outputs


def _forget_outputs(prefix: Prefix, _keys: object) -> None:
    prefix._extractor = None


class Tops(nn.Module):
    """Unpacks a prefix's flat output, and passes each piece through the rest of its backbone."""

    def __init__(self, tops: Sequence[nn.Module], shapes: Sequence[torch.Size]) -> None:
        super().__init__()
        self.tops, self.shapes = nn.ModuleList(tops), list(shapes)

    def forward(self, flat: Tensor) -> Tensor:
        pieces = flat.split([shape.numel() for shape in self.shapes], 1)
        parts = zip(self.tops, pieces, self.shapes, strict=True)
        return torch.cat([top(piece.unflatten(1, shape)) for top, piece, shape in parts], 1)


@dataclass(frozen=True)
class Encoder:
    """Built backbones. Several runs may be given the same one: each trains a copy of `trainable`.

    Attributes:
        prefix: The frozen layers, if any.
        trainable: Maps pixels, or the prefix's outputs, to features.
        width: The width of those features.
        recipe: Plain data from which `build_encoder` makes the same layers.
    """

    prefix: Prefix | None
    trainable: nn.Module
    width: int
    recipe: dict[str, Any]


def build_encoder(
    backbones: Sequence[Backbone | nn.Module],
    pretrained: bool | StrPath,
    trainable_blocks: int | None,
    image_size: int,
    check_cuts: bool = True,
) -> Encoder:
    """Create the backbones, cut them where asked, and measure their widths on a trial image.

    A stored model needs no `check_cuts`: it was trained on whatever its parts compute.
    """
    if not backbones:
        raise InputError("backbones is empty. List at least one, or leave the setting out.")
    branches, tops = zip(
        *(_branch(one, pretrained, trainable_blocks, image_size, check_cuts) for one in backbones),
        strict=True,
    )
    recipe: dict[str, Any] = {
        "backbones": [described(one) for one in backbones],
        "trainable_blocks": trainable_blocks,
        "image_size": image_size,
    }
    # Two images for the user's own code, which may squeeze a batch of one away.
    trial = _trial_images(image_size, 2 if None in recipe["backbones"] else 1)
    outputs = [_probe(branch, trial) for branch in branches]
    width = sum(_probe(top, output).shape[1] for top, output in zip(tops, outputs, strict=True))
    if trainable_blocks is None:
        return Encoder(None, SideBySide(branches), width, recipe)
    description = f"{recipe} {timm.__version__}"
    if None in recipe["backbones"]:
        # Weights do not tell what the user's own code does with them, but its outputs do.
        description += str([hashlib.sha256(o.numpy().tobytes()).digest() for o in outputs])
    trainable = Tops(tops, [output.shape[1:] for output in outputs])
    return Encoder(Prefix(branches, description), trainable, width, recipe)


def described(backbone: Backbone | nn.Module) -> dict[str, Any] | None:
    """A backbone as a checkpoint describes it. The user's own module has no description."""
    if isinstance(backbone, nn.Module):
        return None
    return {k: v if isinstance(v, str) else list(v) for k, v in asdict(backbone).items()}


def _branch(
    given: Backbone | nn.Module,
    pretrained: bool | StrPath,
    trainable_blocks: int | None,
    size: int,
    check_cut: bool,
) -> tuple[Branch, nn.Module]:
    if isinstance(given, Backbone):
        spec, model = given, prefer_fast_kernels(create_timm(given.name, pretrained, size))
    else:
        spec, model = Backbone(type(given).__name__), given
    bottom: nn.Module
    top: nn.Module
    if not trainable_blocks:
        is_last = given is model and returns_channels_last(
            model, lambda side: _probe(model, _trial_images(side)), size
        )
        bottom, top = Pooled(model, spec.layers, spec.pools, is_last), nn.Identity()
    elif spec.layers or len(spec.joined_views) > 1:
        raise InputError("layers and joined_views need trainable_blocks to be 0, or omitted.")
    else:
        bottom, layers = cut(model, trainable_blocks)
        if check_cut:
            _check_same(model, nn.Sequential(bottom, layers, uncut_head(model)), size)
        top = layers.append(GlobalPool())
    branch = Branch(bottom, getattr(model, "pretrained_cfg", {}), spec.joined_views)
    if not isinstance(given, Backbone):
        # The user's own code may call `view`, which needs the usual layout.
        branch.layout = torch.contiguous_format
    return branch, top


def _check_same(model: nn.Module, parts: nn.Module, size: int) -> None:
    """Refuse a model that computes something which its parts in a row do not."""
    whole, joined = (_probe(module, _trial_images(size, 1)) for module in (model, parts))
    is_alike = isinstance(whole, Tensor) and whole.shape == joined.shape
    if not (is_alike and torch.allclose(joined, whole, rtol=1e-3, atol=1e-5)):
        raise InputError(
            f"Frozen in part, this {type(model).__name__} backbone would give other features. "
            "Set trainable_blocks to 0 to freeze it whole, or omit it."
        )


def _trial_images(size: int, count: int = 2) -> Tensor:
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0))


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Real float32: no autocast, and none of the TF32 that cuDNN uses by default."""
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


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


def _probe(module: nn.Module, inputs: Tensor) -> Tensor:
    try:
        with evaluating(module):
            output: Tensor = module.cpu()(inputs)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise InputError(
            f"The backbone fails on inputs of shape {tuple(inputs.shape)}: {error} "
            "Check image_size, and layers if you set them."
        ) from error
    return output
