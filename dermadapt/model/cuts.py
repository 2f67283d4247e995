"""Finds the frozen and the trainable layers of a ViT, ResNet or ConvNeXt. The model stays whole."""

import copy
from itertools import chain

from timm.models import ConvNeXt, ResNet, VisionTransformer
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import global_pool_nlc
from torch import Tensor, nn

from dermadapt.errors import InputError


def cut(
    model: nn.Module, blocks: int, class_token_only: bool = False
) -> tuple[nn.Sequential, nn.Sequential]:
    """Divide a model before its last blocks or stages.

    Args:
        model: A timm ViT, ResNet or ConvNeXt.
        blocks: How many to put after the cut.
        class_token_only: Leave a distilled DeiT's distillation token out of its features.

    Returns:
        The layers before the cut and those after it. They are the model's own, not copies, and one
        after the other they compute its features.
    """
    stem: list[nn.Module]
    if isinstance(model, VisionTransformer):
        stem, body = [_Embedding(model)], list(model.blocks)
        pool = model.attn_pool or _TokenPool(model, class_token_only)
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


class _Embedding(nn.Module):
    """Runs a ViT up to its first block."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        # timm has no public way to stop there, so run a stand-in that shares the earlier layers.
        model = self.model
        tensors = chain(model.parameters(recurse=False), model.buffers(recurse=False))
        shared: dict[int, object] = {id(one): one for one in chain(model.children(), tensors)}
        shared |= {id(later): nn.Identity() for later in (model.blocks, model.norm)}
        tokens: Tensor = copy.deepcopy(model, shared).forward_features(images)
        return tokens


class _TokenPool(nn.Module):
    def __init__(self, model: VisionTransformer, class_token_only: bool) -> None:
        super().__init__()
        self.kind, self.prefix_tokens = model.global_pool, model.num_prefix_tokens
        self.is_distilled = isinstance(model, VisionTransformerDistilled) and not class_token_only

    def forward(self, tokens: Tensor) -> Tensor:
        if self.is_distilled:
            return tokens[:, :2].mean(1)
        pooled: Tensor = global_pool_nlc(tokens, self.kind, self.prefix_tokens)
        return pooled
