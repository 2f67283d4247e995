"""Cuts a ViT, ResNet or ConvNeXt into a bottom to freeze and a top to train."""

import copy
from typing import Any

import torch
from timm.models import ConvNeXt, ResNet, VisionTransformer
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import global_pool_nlc
from torch import Tensor, nn

from dermadapt.errors import InputError


def cut(model: Any, blocks: int) -> tuple[nn.Sequential, nn.Sequential]:
    """Two modules that together compute the model. The second has its last blocks or stages."""
    stem: list[nn.Module]
    if isinstance(model, VisionTransformer):
        stem, body = [_Tokens(model)], list(model.blocks)
        is_distilled = isinstance(model, VisionTransformerDistilled)
        pool = _DistilledPool() if is_distilled else model.attn_pool or _TokenPool(model)
        end = [model.norm, pool, model.fc_norm]
    elif isinstance(model, ConvNeXt):
        stem, body, end = [model.stem], list(model.stages), [model.norm_pre, model.head]
    elif isinstance(model, ResNet):
        stem = [model.conv1, model.bn1, model.act1, model.maxpool]
        body = [model.get_submodule(f"layer{n}") for n in (1, 2, 3, 4)]
        end = [model.global_pool, model.fc]
    else:
        raise InputError(
            f"Only a timm ViT, ResNet or ConvNeXt can be frozen in part, not a "
            f"{type(model).__name__}. Set trainable_blocks to 0 to freeze it whole, or omit it."
        )
    if blocks > len(body):
        raise InputError(f"This backbone has {len(body)} blocks. Lower trainable_blocks to that.")
    return nn.Sequential(*stem, *body[:-blocks]), nn.Sequential(*body[-blocks:], *end)


def uncut_head(model: nn.Module) -> nn.Module:
    """What `cut` leaves out of a model: the classifier of a ViT that still has one."""
    return model.head if isinstance(model, VisionTransformer) else nn.Identity()


class _Tokens(nn.Module):
    """A ViT up to its first block."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        later = [model.blocks, model.norm, model.attn_pool, model.fc_norm]
        self.model = copy.deepcopy(model, {id(m): nn.Identity() for m in later if m is not None})

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.model.forward_features(images)
        return tokens


class _TokenPool(nn.Module):
    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.kind, self.prefix_tokens = model.global_pool, model.num_prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        pooled: Tensor = global_pool_nlc(tokens, self.kind, self.prefix_tokens)
        return pooled


class _DistilledPool(nn.Module):
    """The mean of a distilled DeiT's class token and its distillation token."""

    shares: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shares", torch.tensor([[0.5], [0.5]]))
        self.register_load_state_dict_pre_hook(_default_to_class_token)  # type: ignore[no-untyped-call]

    def forward(self, tokens: Tensor) -> Tensor:
        return (tokens[:, :2] * self.shares).sum(1)


def _default_to_class_token(
    _: nn.Module, state: dict[str, Tensor], prefix: str, *_more: Any
) -> None:
    # A checkpoint without the shares was trained on the class token, and must predict the same.
    state.setdefault(f"{prefix}shares", torch.tensor([[1.0], [0.0]]))
