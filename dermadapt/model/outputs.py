"""Makes `Outputs` from batches, and joins them across batches and devices."""

from collections.abc import Iterable
from operator import length_hint

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from dermadapt.data.batches import PixelInputs, Samples
from dermadapt.data.datamodule import DomainDataModule
from dermadapt.data.splits import ImageSet
from dermadapt.errors import DivergedError
from dermadapt.model.encoder import evaluating
from dermadapt.model.predictor import Predictor
from dermadapt.model.screen import warning_numbers
from dermadapt.strategies import Outputs

_SCREENED = 16


def as_outputs(samples: Samples, features: Tensor, logits: Tensor) -> Outputs:
    """The network's results beside the batch that they came from."""
    return Outputs(features, logits, **samples._asdict())


def joint_pass(network: nn.Module, source: Samples, target: Samples) -> tuple[Outputs, Outputs]:
    """Both domains in one batch, so that they share BatchNorm's statistics, as in the study."""
    features, logits = network(torch.cat([source.images, target.images]))
    n = len(source.images)
    return as_outputs(source, features[:n], logits[:n]), as_outputs(
        target, features[n:], logits[n:]
    )


def scored(predictor: Predictor, samples: Samples, with_features: bool = False) -> Outputs:
    """A scoring batch's calibrated logits. Images and features are let go, to save memory."""
    features, logits = predictor.encode(samples.images)
    features = features if with_features else features.new_zeros(len(features), 1)
    return Outputs(features, logits, None, samples.index, samples.domain, samples.labels)


def outputs_of(
    predictor: Predictor,
    batches: Iterable[Samples],
    trainer: Trainer | None = None,
    with_features: bool = False,
) -> Outputs:
    """Score all of a loader, in evaluation mode."""
    collector = Collector(length_hint(batches))
    with evaluating(predictor.network):
        for batch in batches:
            moved = move_data_to_device(batch, predictor.scale.device)
            collector.add(scored(predictor, moved, with_features))
    return collector.gather(trainer)


def warnings_of(predictor: Predictor, data: DomainDataModule, part: ImageSet) -> Tensor:
    """The number of each image's warning, from its cached pixels and frozen features."""
    numbers = torch.zeros(len(part), dtype=torch.int64)
    inputs, pixels = data.inputs_for([part]), PixelInputs(data.pixels, data.pixels.side, None)
    screen, device = predictor.screen, predictor.scale.device
    with evaluating(predictor.network):
        for start in range(0, len(part), _SCREENED):
            keys = part.keys[start : start + _SCREENED]
            features = (
                None if screen is None else predictor.encode(inputs.fixed(keys).to(device))[0]
            )
            found = warning_numbers(pixels.fixed(keys).to(device), screen, features)
            numbers[start : start + _SCREENED] = found
    return numbers


class Collector:
    """Copies batches into tensors that are allocated ahead, so that memory stays flat.

    Small tensors kept from every batch would pin the large freed blocks between them.

    Args:
        batches: How many are expected. If more come, the room is doubled.
    """

    def __init__(self, batches: int = 0) -> None:
        self._batches, self._rows = batches, 0
        self._columns: dict[str, Tensor] = {}

    def add(self, batch: Outputs) -> None:
        """Append one batch."""
        start, end = self._rows, self._rows + len(batch.logits)
        for name in ("features", "logits", "index", "domain", "labels"):
            if (values := getattr(batch, name)) is None:
                continue
            column = self._columns.get(name, values[:0])
            if len(column) < end:
                rows = max(end + start, self._batches * len(values))
                self._columns[name] = values.new_empty(rows, *values.shape[1:])
                self._columns[name][:start] = column[:start]
            self._columns[name][start:end] = values
        self._rows = end

    def gather(self, trainer: Trainer | None = None) -> Outputs:
        """Every rank's batches as one, in order, with each image exactly once."""
        joined = {name: column[: self._rows] for name, column in self._columns.items()}
        if trainer is not None and trainer.world_size > 1:
            joined = {n: trainer.strategy.all_gather(x).flatten(0, 1) for n, x in joined.items()}
        if not joined["logits"].isfinite().all():
            raise DivergedError("The model's outputs are NaN or infinite. Lower the learning rate.")
        images = (joined["domain"] * 2**32 + joined["index"]).cpu().numpy()
        first = torch.from_numpy(np.sort(np.unique(images, return_index=True)[1]))
        if len(first) < len(images):
            joined = {name: tensor[first] for name, tensor in joined.items()}
        return Outputs(**joined)
