"""`Strategy`, the base of every method, and the values that its hooks exchange."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dermadapt.errors import InputError, check_at_least


@dataclass(frozen=True)
class Outputs:
    """What the network made of some images from one side of the shift.

    Attributes:
        features: The neck's output, shape (n, feature_width).
        logits: The head's output, shape (n, num_classes).
        images: The network's input: `uint8` pixels, or a frozen prefix's outputs. `None` in a
            survey.
        index: Each image's row in its domain. A target that is not a table is numbered by content,
            since the order of its folders would reveal its labels.
        domain: Which source each image is from. Zero for the target.
        labels: Class numbers for the source, and `None` for the target.
        second_view: The target's images augmented again, if `uses_second_view` is set.
    """

    features: Tensor
    logits: Tensor
    images: Tensor | None = None
    index: Tensor | None = None
    domain: Tensor | None = None
    labels: Tensor | None = None
    second_view: Tensor | None = None


@dataclass(frozen=True)
class Context:
    """What is known once the data and the network are.

    Attributes:
        feature_width: The width of `Outputs.features`.
        num_classes: The width of `Outputs.logits`.
        target_size: The target's rows. Every target `Outputs.index` is below it.
        network: Maps images to `(features, logits)`. Copy it; do not keep it as an attribute.
    """

    feature_width: int
    num_classes: int
    target_size: int = 0
    network: nn.Module | None = None


@dataclass(frozen=True)
class Survey:
    """Outputs for whole domains, in evaluation mode and the same on every rank.

    Each is computed only if it is called.

    Attributes:
        target: Gives outputs for every target image that training may use.
        validation: Gives outputs, with labels, for the held-out source images.
    """

    target: Callable[[], Outputs]
    validation: Callable[[], Outputs]


@dataclass(frozen=True)
class Neck:
    """The layers between backbone and head: Linear, BatchNorm, ReLU, Dropout.

    It is plain data, so that a stored model can be rebuilt without its strategy's code.

    Attributes:
        width: The Linear layer's outputs. Zero leaves out Linear and ReLU.
        batch_norm: Whether there is a BatchNorm.
        dropout: The fraction of features dropped in training.
        keep_norm: Scale dropout to keep the features' L2 norm, and not their mean.
    """

    width: int = 256
    batch_norm: bool = True
    dropout: float = 0.0
    keep_norm: bool = False

    def __post_init__(self) -> None:
        check_at_least(0, width=self.width)
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be in [0, 1), not {self.dropout}.")


@dataclass(frozen=True)
class Phase:
    """A stretch of the run. The learning-rate schedule and `Strategy.progress` restart in each.

    Attributes:
        share: Its fraction of the run's optimiser steps. A strategy's phases sum to 1.
        adapts: Whether target images and alignment losses take part.
        supervised: Whether the source's cross-entropy does. If not, the head stays fixed.
        rate: A factor on the learning rate.
    """

    share: float = 1.0
    adapts: bool = True
    supervised: bool = True
    rate: float = 1.0


class Strategy(nn.Module, ABC):
    """An adaptation method. Only `loss` is required.

    Its parameters are optimised, synchronised and saved with the model's. Keep any other state in
    buffers, so that a resumed run has it too.

    Args:
        weight: The factor on `loss` in the sum with the source's cross-entropy.

    Attributes:
        progress: The fraction of the current phase that is done, from 0 to 1.
        neck: The neck that the method prescribes, if any.
        phases: The phases that the method prescribes, if any.
        uses_target: Whether target images enter the network at all.
        uses_second_view: Whether the target's `Outputs.second_view` is filled.
    """

    progress: float = 0.0
    neck: Neck | None = None
    phases: tuple[Phase, ...] = ()
    uses_target: bool = True
    uses_second_view: bool = False

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        check_at_least(0, weight=weight)
        self.weight = weight

    @abstractmethod
    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        """The alignment loss. Features and logits are float32, and autocast is off.

        Args:
            source: The network's outputs for this step's source images, with their labels.
            target: Its outputs for this step's target images.

        Returns:
            A scalar, before `weight` is applied.
        """

    def setup(self, context: Context) -> None:
        """Build layers and buffers. Called before each fit, which so starts with new ones.

        Args:
            context: The widths, the target's size and the network.
        """

    def start_phase(self, phase: Phase, network: nn.Module) -> None:
        """Called before a phase's first step.

        Args:
            phase: The phase that begins.
            network: The network in training, which maps images to `(features, logits)`.
        """

    def start_epoch(self, survey: Survey) -> None:
        """Called before the first step of each epoch, and of each phase that adapts.

        Args:
            survey: Gives outputs for the whole target or the held-out source, when called.
        """

    def source_network(self, network: nn.Module) -> nn.Module:
        """Choose the network that source images go through while the run adapts.

        Args:
            network: The network in training.

        Returns:
            That network, so that both domains share one pass, or another with the same outputs.
        """
        return network

    def source_weights(self, source: Outputs) -> Tensor | None:
        """Weight the source samples in the cross-entropy.

        Args:
            source: The network's outputs for this step's source images, with their labels.

        Returns:
            A weight for each, shape (n,), or `None` for equal weights.
        """
        return None

    def after_step(self, network: nn.Module) -> None:
        """Called after each optimiser step.

        Args:
            network: The network in training, with its new weights.
        """

    def forward(self, source: Outputs, target: Outputs) -> Tensor:
        """`weight` times `loss`, computed in float32 under any precision."""
        with torch.autocast(source.features.device.type, enabled=False):
            return self.weight * self.loss(_widened(source), _widened(target))


def _widened(outputs: Outputs) -> Outputs:
    dtype = torch.promote_types(outputs.features.dtype, torch.float32)
    return replace(outputs, features=outputs.features.to(dtype), logits=outputs.logits.to(dtype))
