"""The LightningDataModule that pairs a labelled source with an unlabelled target."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import Dataset

from dermadapt.data.augment import Augmenter, Transforms
from dermadapt.data.batches import (
    Batch,
    Samples,
    ScoringBatches,
    TrainingBatches,
    draw_probabilities,
)
from dermadapt.data.inputs import PixelInputs, inputs_for
from dermadapt.data.loader import Loader, Workers
from dermadapt.data.pixels import LocalRank, scan_domain
from dermadapt.data.spec import InputSpec
from dermadapt.data.splits import ImageSet, Splits, SplitSettings, make_splits, source_digests
from dermadapt.errors import InputError, check_at_least, short_list
from dermadapt.plain import plain, plain_arguments
from dermadapt.reading.columns import Columns
from dermadapt.reading.diagnoses import class_name
from dermadapt.reading.domain import Domain, ImageFolders, read_domains
from dermadapt.reading.label_map import (
    LabelMap,
    check_label_map,
    parse_label_map,
    relabel,
    without_numbered_folders,
)
from dermadapt.reading.labels import Classes, find_classes
from dermadapt.reading.vocabulary import spelling

DomainLike: TypeAlias = str | Path | pd.DataFrame | Dataset | Domain  # type: ignore[type-arg]

# Enough for the criteria that need no labels, and a bound on what they cost each epoch.
_MAX_VALIDATED_TARGET = 2000
_MAX_TRAINING_WORKERS, _MAX_SCORING_WORKERS = 8, 2
_NO_SOURCE = "There is no source. Give labelled images with --data.source."
_COLUMNS = ("image_column", "label_column", "lesion_column", "patient_column")
_READING = ("images", "label_map", *_COLUMNS)


class ReadingOptions(TypedDict, total=False):
    """The arguments of `DomainDataModule` that workflows take too, and pass on to it."""

    seed: int | None
    classes: list[str | int] | None
    positive: str | int | None
    label_map: LabelMap
    images: ImageFolders
    image_size: int | None
    image_column: str | None
    label_column: str | None
    lesion_column: str | None
    patient_column: str | None


def read_with_options(given: Sequence[object], options: Mapping[str, Any]) -> list[Domain]:
    """Read domains for several DataModules, and refuse any of their `options` that none uses."""
    domains = read_domains(given, options.get("images"), Columns(*map(options.get, _COLUMNS)))
    if not any(isinstance(one, Domain) for one in given):
        check_label_map(parse_label_map(options.get("label_map")), domains)
    return domains


class DomainDataModule(LightningDataModule):
    """Pairs class-balanced batches of a labelled source with batches of an unlabelled target.

    A Trainer's loaders follow the `InputSpec` of the module that it runs. Outside a run, each
    `*_dataloader` method takes a spec, and gives pixels of both domains without one.

    Each argument is also an attribute. A new value takes effect from the next loader on.

    Args:
        source: The labelled domain, or a list of them. A domain is a table, a DataFrame, a folder
            or a map-style `Dataset`.
        target: The domain to adapt to. Its labels, if any, only ever score a finished model.
        batch_size: Source images in a step on each device. The target adds as many.
        image_size: The side of the network's input: a trained model's own, or else 224.
        steps_per_epoch: Batches in an epoch.
        seed: Fixes splits, batches, augmentation, dropout and new layers' weights. By default it
            is the seed given to `seed_everything`, or 0.
        classes: The classes to keep. By default, all of the source's.
        positive: The class to detect. Melanoma, `malignant` and `1` beside `0` are recognised.
        images: The folder, or folders, in which a table's images are.
        image_column: The column of image paths or ids, if it has an unusual name.
        label_column: The column of labels, likewise.
        lesion_column: The column of lesion ids, likewise.
        augment: Albumentations transforms that take the place of the study's crop and flip.
        balance: At 1, each class of the source is drawn equally often. At 0, each image is.
        validation_share: The fraction of the source's lesions that is held out.
        fold: Hold out this fold of the source for validation, and of the target for scoring.
        folds: The number of folds.
        max_per_class: Use at most this many images of each class from each source.
        max_target: Adapt to at most this many target images. All are still predicted and scored.
        num_workers: Loader processes. By default up to eight for each CUDA device on Linux, and
            none elsewhere.
        patient_column: The column of patient ids, if it has an unusual name.
        label_map: Renames and merges labels, such as `{1: "melanoma", 0: "nevus"}`. A label that
            is mapped to `None` is left out, and one that is mapped to itself stays a class.
    """

    @plain_arguments
    def __init__(
        self,
        source: list[DomainLike] | DomainLike | None = None,
        target: DomainLike | None = None,
        batch_size: int = 16,
        image_size: int | None = None,
        steps_per_epoch: int = 1000,
        seed: int | None = None,
        classes: list[str | int] | None = None,
        positive: str | int | None = None,
        images: ImageFolders = None,
        image_column: str | None = None,
        label_column: str | None = None,
        lesion_column: str | None = None,
        augment: Transforms = None,
        balance: float = 1.0,
        validation_share: float = 0.2,
        fold: int | None = None,
        folds: int = 5,
        max_per_class: int | None = None,
        max_target: int | None = None,
        num_workers: int | None = None,
        patient_column: str | None = None,
        label_map: LabelMap = None,
    ) -> None:
        super().__init__()
        self.source, self.target = source, target
        self.classes, self.positive, self.label_map = classes, positive, label_map
        self.images, self.image_size = images, image_size
        self.image_column, self.label_column = image_column, label_column
        self.lesion_column, self.patient_column = lesion_column, patient_column
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.batch_size, self.steps_per_epoch = batch_size, steps_per_epoch
        self.augment, self.balance, self.num_workers = augment, balance, num_workers
        self.validation_share, self.fold, self.folds = validation_share, fold, folds
        self.max_per_class, self.max_target = max_per_class, max_target
        self._check_settings()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, plain(value))
        if name in ("source", "target", "classes", "positive", *_READING):
            self._read: list[Domain] | None = None
            self._relabelled: dict[tuple[str, ...], tuple[list[Domain], Domain | None]] = {}
            self._splits: dict[tuple[object, ...], Splits] = {}

    def _check_settings(self) -> None:
        check_at_least(0, balance=self.balance, seed=self.seed, fold=self.fold)
        check_at_least(0, num_workers=self.num_workers)
        check_at_least(1, steps_per_epoch=self.steps_per_epoch, max_target=self.max_target)
        check_at_least(2, batch_size=self.batch_size, folds=self.folds)
        check_at_least(2, max_per_class=self.max_per_class)
        check_at_least(8, image_size=self._image_size)
        if not 0 <= self.validation_share < 1:
            raise InputError(f"validation_share must be in [0, 1), not {self.validation_share}.")
        if self.fold is not None and self.fold >= self.folds:
            raise InputError(
                f"fold counts from 0, so it must be below {self.folds}, not {self.fold}."
            )
        parse_label_map(self.label_map)

    # What was read. During a run, these follow the spec of the module.

    @property
    def sources(self) -> list[Domain]:
        """The labelled domains."""
        return self._domains(self._spec())[0]

    @property
    def target(self) -> Domain | None:
        """The domain to adapt to."""
        return self._domains(self._spec())[1]

    @target.setter
    def target(self, target: DomainLike | None) -> None:
        self._target = target

    @property
    def classes(self) -> Classes:
        """The source's classes, or a trained model's if there is no source."""
        return self._classes(self._spec())

    @classes.setter
    def classes(self, classes: list[str | int] | None) -> None:
        self._kept_classes = [classes] if isinstance(classes, str) else classes

    @property
    def image_size(self) -> int:
        """The side of the network's input."""
        return self._spec().crop_size

    @image_size.setter
    def image_size(self, image_size: int | None) -> None:
        self._image_size = image_size

    @property
    def splits(self) -> Splits:
        """Every image's role. The first use decodes the images that the cache lacks."""
        return self.splits_for(self._spec())

    def splits_for(self, spec: InputSpec) -> Splits:
        """Every image's role for a model with this input.

        Raises:
            InputError: The data and the model disagree on the classes or the image size.
        """
        self._check_settings()
        spec = self._spec(spec)
        (sources, target), classes = self._domains(spec), self._classes(spec)
        for domain in [*sources, *([] if target is None else [target])]:
            scan_domain(domain, spec.side, self._local_rank())
        settings = SplitSettings(
            self.seed,
            self.validation_share,
            self.fold,
            self.folds,
            self.max_per_class,
            self.max_target,
        )
        trained_on = spec.trained_on | source_digests(sources, classes, spec.side)
        key = classes, spec.side, settings, trained_on
        if key not in self._splits:
            self._splits[key] = make_splits(sources, target, *key)
        return self._splits[key]

    def _spec(self, given: InputSpec | None = None) -> InputSpec:
        """The given spec, or else the running module's, with the image size filled in."""
        module = trainer.lightning_module if (trainer := self._running_trainer()) else None
        spec: InputSpec = given or getattr(module, "input_spec", None) or InputSpec()
        if spec.image_size and self._image_size not in (None, spec.image_size):
            raise InputError(
                f"The model was trained at {spec.image_size} pixels, but image_size is "
                f"{self._image_size}. Leave image_size out."
            )
        if spec.views and self.augment is not None:
            raise InputError(
                "A frozen prefix is computed once, so it cannot be augmented at random. "
                "Leave out augment, and choose the model's views instead."
            )
        return replace(spec, image_size=self._image_size or spec.crop_size)

    def _domains(self, spec: InputSpec) -> tuple[list[Domain], Domain | None]:
        """The sources and the target, with each label mapped to its class."""
        if self._read is None:
            listed = self.source if isinstance(self.source, list | tuple) else [self.source]
            given = [one for one in (*listed, self._target) if one is not None]
            self._read = read_with_options(given, {name: vars(self)[name] for name in _READING})
        if (own := self._own_classes(spec)) not in self._relabelled:
            label_map = parse_label_map(self.label_map)
            sources, target = [relabel(domain, label_map, own) for domain in self._read], None
            if self._target is not None:
                target = sources.pop()
                target = without_numbered_folders(target, label_map, {*_labels(sources), *own})
            self._relabelled[own] = sources, target
        return self._relabelled[own]

    def _own_classes(self, spec: InputSpec) -> tuple[str, ...]:
        """Labels that stay classes: a trained model's, or those the user asks for by name."""
        if spec.classes is not None:
            return spec.classes.names
        asked = [*(self._kept_classes or []), *([] if self.positive is None else [self.positive])]
        return tuple(spelling(name) for name in asked if not class_name(name))

    def _classes(self, spec: InputSpec) -> Classes:
        sources, trained = self._domains(spec)[0], spec.classes
        kept, positive = self._kept_classes, self.positive
        if not sources:
            if trained is None:
                raise InputError(_NO_SOURCE)
            return trained.narrowed(kept, positive)
        if trained is not None and _labels(sources).issuperset(trained.names):
            kept = kept or list(trained.names)
            positive = trained.positive if positive is None else positive
        found = find_classes(sources, kept, positive)
        if trained is not None and trained != found:
            raise InputError(
                f"The model was trained for the classes {short_list(trained.names, 12)} (positive: "
                f"{trained.positive}), but the data has {short_list(found.names, 12)} (positive: "
                f"{found.positive}). Use the data it was trained on, or train a new model."
            )
        return found

    # Loaders

    def train_dataloader(self, spec: InputSpec | None = None) -> Loader[Batch]:
        """Pairs of source and target samples. Each pass is a new epoch."""
        spec, trainer = self._spec(spec), self._running_trainer()
        splits = self._splits_with_source(spec)
        target = splits.unlabelled if spec.uses_target else None
        if target is not None and not len(target):
            raise InputError(
                "There are no target images to adapt to. Give some that are not in the source "
                "with --data.target, or use the strategy SourceOnly."
            )
        keys = splits.train.keys + ([] if target is None else target.keys)
        inputs = inputs_for(spec, keys, self._local_rank())
        if isinstance(inputs, PixelInputs):
            inputs = replace(inputs, augmenter=Augmenter(self.augment, spec.crop_size))
        batches = TrainingBatches(
            inputs,
            splits.train,
            target,
            self.batch_size,
            self.balance,
            spec.uses_second_view,
            self.seed,
            trainer.global_rank if trainer else 0,
        )
        workers = Workers.choose(self.num_workers, _MAX_TRAINING_WORKERS, trainer)
        first = self._batches_done if trainer else count(0, self.steps_per_epoch).__next__
        return Loader(batches, splits, self.steps_per_epoch, workers, first)

    def val_dataloader(self, spec: InputSpec | None = None) -> list[Loader[Samples]]:
        """The held-out source, and then unlabelled target images for criteria that need none."""
        spec = self._spec(spec)
        splits = self._splits_with_source(spec)
        sets: list[ImageSet] = [splits.validation]
        if spec.uses_target:
            sets.append(splits.unlabelled.sample(_MAX_VALIDATED_TARGET))
        return [self._scoring_loader(images, splits, spec) for images in sets if len(images)]

    def test_dataloader(self, spec: InputSpec | None = None) -> Loader[Samples]:
        """The target with its labels, which are -1 for images that must not be scored."""
        spec = self._spec(spec)
        splits = self._splits_with_target(spec, "test")
        return self._scoring_loader(splits.test, splits, spec)

    def predict_dataloader(self, spec: InputSpec | None = None) -> Loader[Samples]:
        """The whole target, in the input's order."""
        spec = self._spec(spec)
        if spec.classes is None and not self._domains(spec)[0]:
            spec = replace(spec, classes=Classes((), None))  # These batches carry no labels.
        splits = self._splits_with_target(spec, "predict")
        return self._scoring_loader(splits.predict, splits, spec)

    def weighted_source(self, spec: InputSpec) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Chunks of a frozen prefix's outputs for the training images, and their probabilities."""
        images = self._splits_with_source(spec).train
        inputs = inputs_for(self._spec(spec), images.keys, self._local_rank())
        probabilities = torch.from_numpy(draw_probabilities(images, self.balance)).float()
        for rows in np.array_split(np.arange(len(images)), 1 + len(images) // 64):
            yield inputs.for_training(images.take(rows).keys, rows), probabilities[rows]

    def _splits_with_source(self, spec: InputSpec) -> Splits:
        if not self._domains(spec)[0]:
            raise InputError(_NO_SOURCE)
        return self.splits_for(spec)

    def _splits_with_target(self, spec: InputSpec, job: str) -> Splits:
        if self._target is None:
            raise InputError(f"There is nothing to {job}. Give images with --data.target.")
        return self.splits_for(spec)

    def _scoring_loader(self, images: ImageSet, splits: Splits, spec: InputSpec) -> Loader[Samples]:
        trainer = self._running_trainer()
        inputs = inputs_for(spec, images.keys, self._local_rank())
        ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        batches = ScoringBatches(inputs, images, 2 * self.batch_size, *ranks)
        workers = Workers.choose(self.num_workers, _MAX_SCORING_WORKERS, trainer)
        return Loader(batches, splits, len(batches), workers)

    # The run in progress

    def setup(self, stage: str | None = None) -> None:
        """Read the tables, so that a wrong path fails at once."""
        if not self.sources and stage in ("fit", "validate"):
            raise InputError(_NO_SOURCE)

    def teardown(self, stage: str | None = None) -> None:
        """End the loaders' workers, which the Trainer would keep alive."""
        if (trainer := self.trainer) is None:
            return
        validating = trainer.val_dataloaders if isinstance(trainer.val_dataloaders, list) else []
        others = trainer.train_dataloader, trainer.test_dataloaders, trainer.predict_dataloaders
        for loader in [*validating, *others]:
            if isinstance(loader, Loader):
                loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _running_trainer(self) -> Trainer | None:
        """Lightning leaves `self.trainer` set, but a finished run must have no further say."""
        trainer = self.trainer
        is_running = trainer is not None and trainer.state.status == TrainerStatus.RUNNING
        return trainer if is_running and getattr(trainer, "datamodule", None) is self else None

    def _local_rank(self) -> LocalRank:
        return LocalRank.of(self._running_trainer())

    def _batches_done(self) -> int:
        trainer: Any = self.trainer  # Lightning leaves these attributes without annotations.
        done = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        return 0 if trainer.overfit_batches else int(done)


def _labels(domains: Sequence[Domain]) -> set[str]:
    return {label for domain in domains for label in domain.rows["label"].unique()}
