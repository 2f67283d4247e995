"""Everything that turns pixels into a decision, and nothing that is only needed to train."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from dermadapt.data.augment import centre_crop, stored_side
from dermadapt.data.datamodule import DomainDataModule, Needs
from dermadapt.data.labels import Classes
from dermadapt.errors import InputError
from dermadapt.model.encoder import Encoder, full_precision
from dermadapt.model.network import Network
from dermadapt.strategies import Neck


class Predictor(nn.Module):
    """The network, the mean over views, the calibration and the threshold.

    Attributes:
        threshold: The positive class is called from this probability up. If `None`, the most
            probable class is.
        trained_on: Marks of the source's pictures, which no later score may count.
    """

    scale: Tensor
    offset: Tensor

    def __init__(
        self, encoder: Encoder, neck: Neck, classes: Classes, views: tuple[str, ...]
    ) -> None:
        super().__init__()
        count = len(classes.names)
        self.prefix = encoder.prefix
        self.network = Network(encoder, neck, count)
        self.classes, self.views, self.neck, self.recipe = classes, views, neck, encoder.recipe
        self.threshold: float | None = None
        self.trained_on: frozenset[str] = frozenset()
        self.register_buffer("scale", torch.eye(count))
        self.register_buffer("offset", torch.zeros(count))

    @property
    def image_size(self) -> int:
        """The side of the network's input."""
        return int(self.recipe["image_size"])

    @property
    def side(self) -> int:
        """The side of the square that a whole picture is resized to."""
        return stored_side(self.image_size) if self.prefix is None else self.image_size

    def describe(self) -> dict[str, Any]:
        """Plain data that, with the weights, makes this predictor again."""
        return {
            **copy.deepcopy(self.recipe),
            "neck": asdict(self.neck),
            "views": list(self.views),
            "classes": list(self.classes.names),
            "positive": self.classes.positive,
            "threshold": self.threshold,
            "trained_on": sorted(self.trained_on),
        }

    def serve(self, data: DomainDataModule, needs: Needs) -> None:
        """Make a DataModule give what this predictor takes, or refuse data that does not fit."""
        data.serve(
            replace(
                needs,
                frozen=self.prefix is not None,
                classes=self.classes,
                image_size=self.image_size,
                trained_on=self.trained_on,
            )
        )
        if self.prefix is not None:
            data.extractor = self.prefix.extractor(self.views)

    def calibrate(self, scale: Any, offset: Any, threshold: float | None) -> None:
        """From now on, give `logits @ scale + offset`, and decide at that threshold."""
        self.scale.copy_(torch.as_tensor(scale))
        self.offset.copy_(torch.as_tensor(offset))
        self.threshold = threshold

    def encode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Features and calibrated logits for a scoring batch's `images`, without autocast."""
        with full_precision(inputs.device):
            if self.prefix is None:
                features, logits = self.network(inputs)
            else:
                each = self.network(inputs.flatten(0, 1))
                features, logits = (x.unflatten(0, (-1, len(self.views))).mean(1) for x in each)
            return features, logits @ self.scale + self.offset

    def logits(self, pixels: Tensor) -> Tensor:
        """Calibrated logits for `uint8` pixels, shape (n, 3, side, side)."""
        self._check_shape(pixels)
        if self.prefix is None:
            return self.encode(centre_crop(pixels, self.image_size))[1]
        return self.encode(torch.stack([self.prefix(pixels, view) for view in self.views], 1))[1]

    def _check_shape(self, pixels: Tensor) -> None:
        shape = tuple(pixels.shape)
        if shape[1:] not in [(3, side, side) for side in (self.side, self.image_size)]:
            raise InputError(
                f"The model takes pixels of shape (n, 3, {self.side}, {self.side}), not {shape}. "
                f"Resize each whole picture to {self.side} pixels a side, or use classify."
            )

    def decide(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, and the number of the class that is called."""
        probabilities, positive = logits.softmax(1), self.classes.positive_index
        if self.threshold is None or positive is None:
            return probabilities, logits.argmax(1)
        is_positive = torch.arange(logits.shape[1], device=logits.device) == positive
        best_other = logits.masked_fill(is_positive, -torch.inf).argmax(1)
        flagged = probabilities[:, positive] >= self.threshold
        return probabilities, best_other.masked_fill(flagged, positive)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """`decide` for `uint8` pixels."""
        return self.decide(self.logits(pixels))

    def table(self, images: Sequence[str], logits: Tensor) -> pd.DataFrame:
        """The table of predictions: `image`, a probability for each class, and `prediction`."""
        probabilities, called = self.decide(logits.cpu())
        names = self.classes.names
        table = pd.DataFrame(probabilities.numpy(), columns=[f"p_{name}" for name in names])
        table.insert(0, "image", list(images))
        return table.assign(prediction=[names[number] for number in called.tolist()])
