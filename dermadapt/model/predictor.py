"""Everything that turns pixels into a decision, and nothing that is only needed to train."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from dermadapt.data.augment import centre_crop
from dermadapt.data.pixels import Picture, pixel_batches
from dermadapt.data.spec import InputSpec
from dermadapt.data.views import check_views
from dermadapt.errors import InputError
from dermadapt.model.encoder import Encoder
from dermadapt.model.network import Network
from dermadapt.model.precision import evaluating, full_precision
from dermadapt.model.screen import WARNINGS, Screen, warning_numbers
from dermadapt.reading.cancers import classes_to_detect, is_cancer
from dermadapt.reading.labels import Classes
from dermadapt.strategies import Neck

# Pixels that were divided by 255, and perhaps normalised, all lie below this.
_LARGEST_NORMALISED = 3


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

    Args:
        encoder: The backbones.
        classes: The classes to predict.
        neck: The layers between the encoder and the head.
        views: With a frozen prefix, the fixed views to average over.
        trained_on: Digests of the training images, as `Splits.trained_on` has them. No later
            score counts a picture, lesion or patient that matches one.

    Attributes:
        network: The encoder, the neck and the head.
        detected: The classes that the threshold is about: the positive one, and any cancers.
            Each has a weight, by which its probability is multiplied before the comparison.
        threshold: An image is called one of the `detected` classes if together they are at least
            this probable, and one of the others if not. If `None`, the most probable class wins.
        threshold_basis: What the threshold rests on, as `metrics.json` names it.
        screen: Recognises images unlike those of training, in a model from `adapt`.
    """

    scale: Tensor
    offset: Tensor

    def __init__(
        self,
        encoder: Encoder,
        classes: Classes,
        neck: Neck,
        views: Sequence[str] = ("plain",),
        trained_on: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__()
        count = len(classes.names)
        self.network = Network(encoder, neck, count)
        self.classes, self.neck, self.views = classes, neck, check_views(views)
        self.trained_on, self.detected = trained_on, dict.fromkeys(classes_to_detect(classes), 1.0)
        self.threshold: float | None = None
        self.threshold_basis: str | None = None
        self.screen: Screen | None = None
        self.register_buffer("scale", torch.eye(count))
        self.register_buffer("offset", torch.zeros(count))

    @property
    def input_spec(self) -> InputSpec:
        """What this model needs from a `DomainDataModule`."""
        prefix = self.network.encoder.frozen_prefix()
        views = () if prefix is None else self.views
        return InputSpec(self.image_size, self.classes, views, prefix, trained_on=self.trained_on)

    @property
    def image_size(self) -> int:
        """The side of the network's input."""
        return self.network.encoder.image_size

    @property
    def side(self) -> int:
        """The side of the square that a whole picture is resized to."""
        return self.input_spec.side

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.scale.device

    @property
    def detected_columns(self) -> list[int]:
        """The numbers of the `detected` classes."""
        return [self.classes.names.index(name) for name in self.detected]

    @property
    def is_calibrated(self) -> bool:
        """Whether the logits are rescaled, or there is a threshold."""
        is_identity = torch.equal(self.scale, torch.eye(len(self.scale)).to(self.scale))
        return self.threshold is not None or not is_identity or bool(self.offset.any())

    def float32_parts(self) -> list[str]:
        """Names what would no longer be right if the weights were cast to 16 bits."""
        parts = {
            "the frozen prefix": self.network.encoder.has_prefix,
            "the calibration": self.is_calibrated,
        }
        return [name for name, is_present in parts.items() if is_present]

    def describe(self) -> dict[str, object]:
        """Plain data that, with the weights, makes this predictor again."""
        return {
            **self.network.encoder.describe(),
            "class_token_only": self.network.encoder.class_token_only,
            "neck": asdict(self.neck),
            "views": list(self.views),
            "classes": list(self.classes.names),
            "positive": self.classes.positive,
            "detected": dict(self.detected),
            "threshold": self.threshold,
            "threshold_basis": self.threshold_basis,
            "screen_components": self.screen and self.screen.directions.shape[1],
            "trained_on": sorted(self.trained_on),
        }

    # Changing it

    def copy(self) -> Self:
        """A copy that shares only the frozen weights."""
        return copy.deepcopy(self, {id(one): one for one in self.network.frozen_parameters()})

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Use a head that was solved for, with `weight` of shape (classes, feature_width)."""
        self.network.head.load_state_dict({"weight": weight, "bias": bias})

    def set_screen(self, screen: Screen | None) -> None:
        """Warn of the images that this screen finds too blurred or too unusual."""
        self.screen = screen and screen.to(self.device)

    def calibrate(
        self,
        scale: ArrayLike,
        offset: ArrayLike,
        threshold: float | None = None,
        basis: str | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        """Give `logits @ scale + offset` from now on.

        Args:
            scale: Shape (classes, classes).
            offset: Shape (classes,).
            threshold: The new `threshold`.
            basis: The new `threshold_basis`.
            weights: The new weights of the `detected` classes. By default each is 1.
        """
        self.scale.copy_(torch.as_tensor(scale, dtype=self.scale.dtype))
        self.offset.copy_(torch.as_tensor(offset, dtype=self.offset.dtype))
        self.threshold, self.threshold_basis = threshold, basis
        weights = [1.0] * len(self.detected) if weights is None else weights
        self.detected = dict(zip(self.detected, weights, strict=True))

    def start_training(self, trained_on: frozenset[str]) -> None:
        """Drop the calibration, which training would make wrong, and note the training images."""
        self.calibrate(torch.eye(len(self.scale)), torch.zeros(len(self.scale)))
        self.trained_on |= trained_on

    def adopt(self, description: Mapping[str, Any]) -> None:
        """Take what goes with another predictor's weights from its `describe`, before them."""
        self.trained_on |= frozenset(description["trained_on"])
        if description["classes"] == list(self.classes.names):
            self.detected = dict(description["detected"])
            self.threshold = description["threshold"]
            self.threshold_basis = description["threshold_basis"]
        components = description["screen_components"]
        self.set_screen(Screen(self.network.feature_width, components) if components else None)

    # Predicting

    def encode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Features and calibrated logits, in float32, for the `images` of a scoring batch."""
        has_views = self.network.encoder.has_prefix
        with full_precision(inputs.device):
            features, logits = self.network(inputs.flatten(0, 1) if has_views else inputs)
            if logits.dtype == torch.bfloat16:
                # So few digits would tie many scores.
                features, head = features.float(), self.network.head
                logits = F.linear(features, head.weight.float(), head.bias.float())
            if has_views:
                features = features.unflatten(0, (-1, len(self.views))).mean(1)
                logits = logits.unflatten(0, (-1, len(self.views))).mean(1)
            return features, logits @ self.scale.to(logits.dtype) + self.offset

    def logits(self, pixels: Tensor) -> Tensor:
        """Calibrated logits for pixels from 0 to 255, shape (n, 3, side, side)."""
        return self._encode_pixels(pixels)[1]

    def features(self, images: Picture | Iterable[Picture]) -> Tensor:
        """The features that the head sees, for paths or PIL images. Shape (n, feature_width)."""
        found = [torch.empty(0, self.network.feature_width)]
        with evaluating(self):
            for pixels in pixel_batches(images, self.side):
                found.append(self._encode_pixels(pixels.to(self.device))[0].float().cpu())
        return torch.cat(found)

    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        self._check_shape(pixels)
        _check_range(pixels)
        encoder = self.network.encoder
        if not encoder.has_prefix:
            return self.encode(centre_crop(pixels, self.image_size))
        with full_precision(pixels.device):
            outputs = [encoder.prefix(pixels, view) for view in self.views]
        return self.encode(torch.stack(outputs, 1))

    def _check_shape(self, pixels: Tensor) -> None:
        shape = tuple(pixels.shape)
        if shape[1:] not in [(3, side, side) for side in (self.side, self.image_size)]:
            raise InputError(
                f"The model takes pixels of shape (n, 3, {self.side}, {self.side}), not {shape}. "
                f"Resize each whole picture to {self.side} pixels a side, or use classify."
            )

    def risk(self, logits: Tensor) -> Tensor:
        """What the threshold is compared with: the weighted probability of the detected classes."""
        weights = logits.new_tensor([self.detected.get(name, 1.0) for name in self.classes.names])
        return (logits + weights.log()).softmax(1)[:, self.detected_columns].sum(1)

    def decide(self, logits: Tensor, warning: Tensor | None = None) -> Predictions:
        """The decisions for calibrated logits and, if the images were screened, their warnings."""
        names, probabilities = self.classes.names, logits.softmax(1)
        detected = torch.tensor([name in self.detected for name in names], device=logits.device)
        candidates = logits
        if self.threshold is not None:
            reaches = self.risk(logits)[:, None] >= self.threshold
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


def _check_range(pixels: Tensor) -> None:
    if pixels.is_floating_point() and 0 < pixels.detach().abs().max() < _LARGEST_NORMALISED:
        message = "Give pixels from 0 to 255, as uint8 or as floats: the network normalises them."
        if not pixels.requires_grad:
            raise InputError(message)
        # Integrated gradients start from black, so such faint images may be meant.
        warnings.warn(message, stacklevel=2)
