"""Modules that several methods share."""

import copy
import math
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from dermadapt.losses import domain_confusion, reverse_gradient

# The study's three source-only epochs out of twenty.
WARM_START = 0.15


def ramp(progress: float) -> float:
    """Rises from 0 to 1. Over the study's 20,000 steps it is tanh(step / 2000)."""
    return math.tanh(10 * progress)


class Discriminator(nn.Sequential):
    """Learns to tell the domains apart, while its input learns to make that hard.

    From [Ganin and Lempitsky, 2015](https://arxiv.org/abs/1409.7495).

    Args:
        inputs: The width of its input.
        hidden: The width of its two hidden layers.
    """

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(
            *(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            nn.Linear(hidden, 1),
        )

    def loss(
        self, source: Tensor, target: Tensor, reversal: float, weights: Tensor | None = None
    ) -> Tensor:
        """The cross-entropy of its guesses of each sample's domain.

        Args:
            source: The source's features, shape (n, inputs).
            target: The target's features, shape (m, inputs).
            reversal: The gradient that reaches the features is multiplied by minus this.
            weights: A weight for each source sample and then each target sample, shape (n + m,).

        Returns:
            A scalar.
        """
        logits = self(reverse_gradient(torch.cat([source, target]), reversal))[:, 0]
        return domain_confusion(logits[: len(source)], logits[len(source) :], weights)


class FrozenCopy(nn.Module):
    """A copy of a network that gets no gradients and stays in evaluation mode.

    Args:
        network: The network to copy, usually `Context.network`. Its frozen prefix is shared.
    """

    def __init__(self, network: nn.Module | None) -> None:
        super().__init__()
        if network is None:
            raise ValueError("This strategy copies the network. Pass network= to its Context.")
        shared = {id(one): one for one in getattr(network, "frozen_parameters", list)()}
        self.network = copy.deepcopy(network, shared).requires_grad_(False)
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever the parent module does."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The copy's `(features, logits)`."""
        outputs: tuple[Tensor, Tensor] = self.network(images)
        return outputs

    @torch.no_grad()
    def follow(self, network: nn.Module, momentum: float = 0.0) -> None:
        """Move the copy towards a network, keeping `momentum` of its own weights."""
        tensors = (chain(one.parameters(), one.buffers()) for one in (self.network, network))
        for own, other in zip(*tensors, strict=True):
            if own is other:
                continue
            if momentum and own.is_floating_point():
                own.lerp_(other, 1 - momentum)
            else:
                own.copy_(other)
