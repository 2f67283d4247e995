"""Runs a predictor over decoded images, and joins the outputs across batches and devices."""

import numpy as np
import pandas as pd
import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from dermadapt.data.batches import Samples, ScoringBatches
from dermadapt.data.inputs import inputs_for
from dermadapt.data.loader import Loader
from dermadapt.data.pixels import LocalRank
from dermadapt.data.splits import ImageSet
from dermadapt.errors import DivergedError, InputError
from dermadapt.model.precision import evaluating, full_precision
from dermadapt.model.predictor import Predictor
from dermadapt.model.screen import warning_numbers
from dermadapt.progress import track
from dermadapt.strategies import Outputs

_SCREENED = 16


def outputs_of(
    predictor: Predictor,
    images: ImageSet,
    batch_size: int = 32,
    with_features: bool = False,
    trainer: Trainer | None = None,
    progress: str | None = None,
) -> Outputs:
    """Score images in evaluation mode.

    Args:
        predictor: The model.
        images: From `data.splits_for(predictor.input_spec)`.
        batch_size: The images to score at a time.
        with_features: Also keep the features, which takes memory for each image.
        trainer: A running Trainer, whose ranks then divide the work. Every rank must call this.
        progress: A title under which to show progress.

    Returns:
        Calibrated logits for each image, in order, on the predictor's device.
    """
    inputs = inputs_for(predictor.input_spec, images.keys, LocalRank.of(trainer))
    ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
    batches = ScoringBatches(inputs, images, batch_size, *ranks)
    numbers, collector = range(len(batches)), Collector(len(batches))
    with evaluating(predictor):
        for number in track(numbers, progress, len(numbers)) if progress else numbers:
            batch = move_data_to_device(batches[number], predictor.device)
            collector.add(scored(predictor, batch, with_features))
    return collector.gather(trainer)


def warnings_of(predictor: Predictor, images: ImageSet) -> Tensor:
    """Each image's place in `WARNINGS`, which is 0 if the model can judge it."""
    numbers = torch.zeros(len(images), dtype=torch.int64)
    screen, device = predictor.screen, predictor.device
    inputs = inputs_for(predictor.input_spec, images.keys if screen else ())
    with evaluating(predictor):
        for start in range(0, len(images), _SCREENED):
            keys, features = images.keys[start : start + _SCREENED], None
            if screen is not None:
                features, _ = predictor.encode(inputs.for_scoring(keys).to(device))
            with full_precision(device):
                found = warning_numbers(inputs.pixels.batch(keys).to(device), screen, features)
            numbers[start : start + _SCREENED] = found
    return numbers


def scored(predictor: Predictor, samples: Samples, with_features: bool = False) -> Outputs:
    """A scoring batch's calibrated logits. Images and features are let go, to save memory."""
    features, logits = predictor.encode(samples.images)
    features = features if with_features else features.new_zeros(len(features), 1)
    return Outputs(features, logits, None, samples.index, samples.domain, samples.labels)


def images_of(loader: object, predictor: Predictor, uses_labels: bool = True) -> ImageSet:
    """The images of a scoring loader, which is refused unless it suits this predictor."""
    if not (isinstance(loader, Loader) and isinstance(loader.batches, ScoringBatches)):
        raise InputError("Pass a DomainDataModule, or one loader that it made for scoring.")
    splits = loader.splits
    labels_fit = splits.classes == predictor.classes and predictor.trained_on <= splits.trained_on
    if loader.batches.inputs != inputs_for(predictor.input_spec) or (
        uses_labels and not labels_fit
    ):
        raise InputError(
            "The loader was not made for this model. Pass its DataModule instead, or make it with "
            "the model's input_spec, as in data.predict_dataloader(model.input_spec)."
        )
    return loader.batches.images


def matching(images: ImageSet, outputs: Outputs) -> ImageSet:
    """The images that these outputs are for, in their order. A run may have scored only some."""
    assert outputs.index is not None and outputs.domain is not None
    index = images.index if images.anonymous_index is None else images.anonymous_index
    known = pd.MultiIndex.from_arrays([images.domain, index])
    found = pd.MultiIndex.from_arrays([outputs.domain.cpu().numpy(), outputs.index.cpu().numpy()])
    return images.take(known.get_indexer(found))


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
