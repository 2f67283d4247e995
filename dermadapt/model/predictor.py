"""Everything that turns pixels into a decision, and nothing that is only needed to train."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from dermadapt.data.augment import centre_crop, stored_side
from dermadapt.data.datamodule import DomainDataModule, Needs
from dermadapt.errors import InputError
from dermadapt.model.encoder import Encoder, full_precision
from dermadapt.model.network import Network
from dermadapt.model.screen import WARNINGS, Screen, warning_numbers
from dermadapt.reading.cancers import classes_to_detect, is_cancer
from dermadapt.reading.labels import Classes
from dermadapt.strategies import Neck


class Predictions(NamedTuple):
    """What a model says of some images.

    Attributes:
        probabilities: Shape (n, classes).
        prediction: The number of the class that is called.
        flagged: Whether a person must look: the call is a cancer, or there is a warning.
        warning: The place in `WARNINGS` of the reason why the model cannot judge the image, or 0.
    """

    probabilities: Tensor
    prediction: Tensor
    flagged: Tensor
    warning: Tensor


class Predictor(nn.Module):
    """The network, the mean over views, the calibration and the threshold.

    Attributes:
        detected: The classes that the threshold is about: the positive one, and any cancers.
        threshold: From this sum of their probabilities up, the most probable of them is called,
            and below it the most probable of the others. If `None`, the most probable of all is.
        threshold_basis: What the threshold rests on, as `metrics.json` names it.
        screen: Recognises images unlike those of training, in a model from `adapt`.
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
        self.detected = classes_to_detect(classes)
        self.threshold: float | None = None
        self.threshold_basis: str | None = None
        self.screen: Screen | None = None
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

    @property
    def detected_columns(self) -> list[int]:
        """The numbers of the `detected` classes."""
        return [self.classes.names.index(name) for name in self.detected]

    def describe(self) -> dict[str, Any]:
        """Plain data that, with the weights, makes this predictor again."""
        return {
            **copy.deepcopy(self.recipe),
            "neck": asdict(self.neck),
            "views": list(self.views),
            "classes": list(self.classes.names),
            "positive": self.classes.positive,
            "detected": list(self.detected),
            "threshold": self.threshold,
            "threshold_basis": self.threshold_basis,
            "screen_components": self.screen and self.screen.directions.shape[1],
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

    def calibrate(
        self, scale: Any, offset: Any, threshold: float | None, basis: str | None = None
    ) -> None:
        """From now on, give `logits @ scale + offset`, and decide at that threshold."""
        self.scale.copy_(torch.as_tensor(scale))
        self.offset.copy_(torch.as_tensor(offset))
        self.threshold, self.threshold_basis = threshold, basis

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
        return self._encode_pixels(pixels)[1]

    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        self._check_shape(pixels)
        if self.prefix is None:
            return self.encode(centre_crop(pixels, self.image_size))
        return self.encode(torch.stack([self.prefix(pixels, view) for view in self.views], 1))

    def _check_shape(self, pixels: Tensor) -> None:
        shape = tuple(pixels.shape)
        if shape[1:] not in [(3, side, side) for side in (self.side, self.image_size)]:
            raise InputError(
                f"The model takes pixels of shape (n, 3, {self.side}, {self.side}), not {shape}. "
                f"Resize each whole picture to {self.side} pixels a side, or use classify."
            )

    def decide(self, logits: Tensor, warning: Tensor | None = None) -> Predictions:
        """The decisions for calibrated logits and, if the images were screened, their warnings."""
        names, probabilities = self.classes.names, logits.softmax(1)
        detected = torch.tensor([name in self.detected for name in names], device=logits.device)
        candidates = logits
        if self.threshold is not None:
            reaches = (probabilities * detected).sum(1, keepdim=True) >= self.threshold
            candidates = logits.masked_fill(reaches ^ detected, -torch.inf)
        prediction = candidates.argmax(1)
        warning = torch.zeros_like(prediction) if warning is None else warning
        cancers = torch.tensor([is_cancer(name) for name in names], device=logits.device)
        flagged = (detected | cancers)[prediction] | (warning > 0)
        return Predictions(probabilities, prediction, flagged, warning)

    def forward(self, pixels: Tensor) -> Predictions:
        """Everything that the model says of `uint8` pixels, shape (n, 3, side, side)."""
        features, logits = self._encode_pixels(pixels)
        return self.decide(logits, warning_numbers(pixels, self.screen, features))

    def table(self, images: Sequence[str], logits: Tensor, warning: Tensor) -> pd.DataFrame:
        """The table of predictions, with the classes and the warnings in words."""
        found, names = self.decide(logits.cpu(), warning.cpu()), self.classes.names
        table = pd.DataFrame(found.probabilities.numpy(), columns=[f"p_{name}" for name in names])
        table.insert(0, "image", list(images))
        return table.assign(
            prediction=[names[number] for number in found.prediction.tolist()],
            flagged=found.flagged.numpy(),
            warning=[WARNINGS[number] for number in found.warning.tolist()],
        )
