"""The pieces of training against a domain discriminator."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dermadapt.losses.precision import in_float32


@in_float32
def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """The gradient reversal layer of [Ganin and Lempitsky, 2015](https://arxiv.org/abs/1409.7495).

    Args:
        features: Any tensor.
        strength: The gradient is multiplied by `-strength` on its way back.

    Returns:
        The same values, in at least float32.
    """
    return features.detach() - strength * (features - features.detach())


@in_float32
def domain_confusion(source: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """A domain discriminator's binary cross-entropy, with the source as class 1.

    Each domain counts for half, whatever the sizes of the two batches. From
    [Ganin and Lempitsky, 2015](https://arxiv.org/abs/1409.7495).

    Args:
        source: The discriminator's logits for the source, shape (n,).
        target: Its logits for the target, shape (m,).
        weights: A weight for each sample, source first, shape (n + m,).

    Returns:
        The loss, a scalar.
    """
    losses = torch.cat([F.softplus(-source), F.softplus(target)])
    if weights is not None:
        losses = losses * weights
    return (losses[: len(source)].mean() + losses[len(source) :].mean()) / 2


@in_float32
def multilinear_map(features: Tensor, logits: Tensor) -> Tensor:
    """The outer product of predictions and features, which CDAN's discriminator takes.

    From [Long et al., 2018](https://arxiv.org/abs/1705.10667).

    Args:
        features: Shape (n, d).
        logits: Shape (n, classes). No gradient flows into them.

    Returns:
        The features times each class's probability in turn, shape (n, classes × d).
    """
    return (logits.detach().softmax(1)[:, :, None] * features[:, None]).flatten(1)
