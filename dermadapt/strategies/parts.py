"""Modules that several methods share."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from dermadapt.losses import domain_confusion, reverse_gradient

# The study's three source-only epochs out of twenty.
WARM_START = 0.15


def ramp(progress: float) -> float:
    """Rises from 0 to 1. Over the study's 20,000 steps it is tanh(step / 2000)."""
    return math.tanh(10 * progress)


class Discriminator(nn.Sequential):
    """Learns to tell the domains apart, while its input learns to make that hard."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(
            *(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            nn.Linear(hidden, 1),
        )

    def loss(
        self, source: Tensor, target: Tensor, reversal: float, weights: Tensor | None = None
    ) -> Tensor:
        """The cross-entropy of its guesses, behind a gradient reversal of that strength."""
        logits = self(reverse_gradient(torch.cat([source, target]), reversal))[:, 0]
        return domain_confusion(logits[: len(source)], logits[len(source) :], weights)


class FrozenCopy(nn.Module):
    """A copy of a network that gets no gradients and stays in evaluation mode."""

    def __init__(self, network: nn.Module | None) -> None:
        super().__init__()
        if network is None:
            raise ValueError("This strategy copies the network. Pass network= to its Context.")
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever the parent module does."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Any:
        """The copy's `(features, logits)`."""
        return self.network(images)

    @torch.no_grad()
    def follow(self, network: nn.Module, momentum: float = 0.0) -> None:
        """Move the copy towards a network, keeping `momentum` of its own weights."""
        pairs = zip(self.network.state_dict().values(), network.state_dict().values(), strict=True)
        for own, other in pairs:
            if momentum and own.is_floating_point():
                own.lerp_(other, 1 - momentum)
            else:
                own.copy_(other)
