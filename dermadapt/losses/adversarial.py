"""The pieces of training against a domain discriminator."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dermadapt.losses.precision import in_float32


@in_float32
def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """The identity, with its gradient multiplied by `-strength` (Ganin and Lempitsky, 2015)."""
    return features.detach() - strength * (features - features.detach())


@in_float32
def domain_confusion(source: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """A discriminator's binary cross-entropy, with the source as class 1.

    Each domain counts for half, whatever the sizes of the two batches.

    Args:
        source: The discriminator's logits, shape (n,).
        target: The discriminator's logits, shape (m,).
        weights: A weight for each sample, source first, shape (n + m,).
    """
    losses = torch.cat([F.softplus(-source), F.softplus(target)])
    if weights is not None:
        losses = losses * weights
    return (losses[: len(source)].mean() + losses[len(source) :].mean()) / 2


@in_float32
def multilinear_map(features: Tensor, logits: Tensor) -> Tensor:
    """The outer product of detached predictions and features, class-major (Long et al., 2018)."""
    return (logits.detach().softmax(1)[:, :, None] * features[:, None]).flatten(1)
