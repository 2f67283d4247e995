"""The LightningDataModule that pairs a labelled source with an unlabelled target."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset

from dermadapt.data.augment import Augmenter, stored_side
from dermadapt.data.batches import (
    Batch,
    FeatureInputs,
    Inputs,
    PixelInputs,
    Samples,
    ScoringBatches,
    TrainingBatches,
    draw_chances,
)
from dermadapt.data.features import Extractor, Features
from dermadapt.data.loader import Loader
from dermadapt.data.pixels import Pixels
from dermadapt.data.splits import ImageSet, Splits, SplitSettings, make_splits, source_marks
from dermadapt.errors import InputError, check_at_least, short_list
from dermadapt.plain import plain_arguments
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
from dermadapt.threads import usable_cores

DomainLike: TypeAlias = str | Path | pd.DataFrame | Dataset | Domain  # type: ignore[type-arg]

DEFAULT_SIZE = 224
# Enough for the criteria that need no labels, and a bound on what they cost each epoch.
_MAX_WATCHED = 2000


@dataclass(frozen=True)
class Needs:
    """What a model asks of the data, so that the user keeps nothing in step by hand."""

    target: bool = True
    second_view: bool = False
    frozen: bool = False
    classes: Classes | None = None
    image_size: int | None = None
    trained_on: frozenset[str] = frozenset()


def read_with_options(given: Sequence[object], options: Mapping[str, Any]) -> list[Domain]:
    """Read domains for several DataModules, and refuse any of their `options` that none uses."""
    roles = ("image", "label", "lesion", "patient")
    columns = Columns(*(options.get(f"{role}_column") for role in roles))
    domains = read_domains(given, options.get("images"), columns)
    if not any(isinstance(one, Domain) for one in given):
        check_label_map(parse_label_map(options.get("label_map")), domains)
    return domains


class DomainDataModule(LightningDataModule):
    """Pairs class-balanced batches of a labelled source with batches of an unlabelled target.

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
        validation_share: The share of the source's lesions that is held out.
        fold: Hold out this fold of the source for validation, and of the target for scoring.
        folds: The number of folds.
        max_per_class: Use at most this many images of each class from each source.
        max_target: Adapt to at most this many target images. All are still predicted and scored.
        num_workers: Loader processes. By default none on a CPU, and up to eight for each GPU.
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
        augment: Any = None,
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
        check_at_least(0, balance=balance, seed=seed, fold=fold, num_workers=num_workers)
        check_at_least(1, steps_per_epoch=steps_per_epoch, max_target=max_target)
        check_at_least(2, batch_size=batch_size, folds=folds, max_per_class=max_per_class)
        check_at_least(8, image_size=image_size)
        if not 0 <= validation_share < 1:
            raise InputError(f"validation_share must be in [0, 1), not {validation_share}.")
        if fold is not None and fold >= folds:
            raise InputError(f"fold counts from 0, so it must be below {folds}, not {fold}.")
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.batch_size, self.steps_per_epoch = batch_size, steps_per_epoch
        self.augment, self.balance, self.num_workers = augment, balance, num_workers
        self.split = SplitSettings(
            self.seed, validation_share, fold, folds, max_per_class, max_target
        )
        self.needs = Needs()
        self.extractor: Extractor | None = None
        self._source, self._target, self._image_size = source, target, image_size
        self._keep, self._positive = [classes] if isinstance(classes, str) else classes, positive
        self._label_map = parse_label_map(label_map)
        self._reading = {
            "images": images,
            "label_map": label_map,
            "image_column": image_column,
            "label_column": label_column,
            "lesion_column": lesion_column,
            "patient_column": patient_column,
        }

    @cached_property
    def _as_read(self) -> list[Domain]:
        """The sources and then the target, before their labels are mapped."""
        sources = self._source if isinstance(self._source, list | tuple) else [self._source]
        given = [one for one in (*sources, self._target) if one is not None]
        return read_with_options(given, self._reading)

    @cached_property
    def sources(self) -> list[Domain]:
        """The labelled domains."""
        read = self._as_read if self._target is None else self._as_read[:-1]
        return [relabel(source, self._label_map, self._own_classes()) for source in read]

    @cached_property
    def target(self) -> Domain | None:
        """The domain to adapt to."""
        if self._target is None:
            return None
        target = relabel(self._as_read[-1], self._label_map, self._own_classes())
        labels = {label for source in self.sources for label in source.rows["label"].unique()}
        return without_numbered_folders(target, self._label_map, {*labels, *self._own_classes()})

    def _own_classes(self) -> list[str]:
        """Labels that stay classes: a trained model's, or those the user asks for by name."""
        if self.needs.classes is not None:
            return list(self.needs.classes.names)
        asked = [*(self._keep or []), *([] if self._positive is None else [self._positive])]
        return [spelling(name) for name in asked if not class_name(name)]

    @cached_property
    def classes(self) -> Classes:
        """The source's classes, or a trained model's if there is no source."""
        trained = self.needs.classes
        if not self.sources:
            if trained is None:
                raise InputError("There is no source. Give labelled images with --data.source.")
            return trained.narrowed(self._keep, self._positive)
        keep, positive = self._keep, self._positive
        if trained is not None:
            labels = {label for source in self.sources for label in source.rows["label"].unique()}
            if labels.issuperset(trained.names):
                keep, positive = (
                    keep or list(trained.names),
                    trained.positive if positive is None else positive,
                )
        found = find_classes(self.sources, keep, positive)
        if trained not in (None, found):
            assert trained is not None
            raise InputError(
                f"The model was trained for the classes {short_list(trained.names, 12)} (positive: "
                f"{trained.positive}), but the data has {short_list(found.names, 12)} (positive: "
                f"{found.positive}). Use the data it was trained on, or train a new model."
            )
        return found

    @property
    def image_size(self) -> int:
        """The side of the network's input."""
        return self._image_size or self.needs.image_size or DEFAULT_SIZE

    @property
    def pixels(self) -> Pixels:
        """The cached pictures. Fixed views start from the whole picture, and crops from more."""
        return Pixels(self.image_size if self.needs.frozen else stored_side(self.image_size))

    @cached_property
    def splits(self) -> Splits:
        """Every image's role. The first use decodes the images that the cache lacks."""
        side, seen = self.pixels.side, self.needs.trained_on
        return make_splits(self.sources, self.target, self.classes, side, self.split, seen)

    def source_marks(self) -> frozenset[str]:
        """What lets a stored model recognise the source's pictures."""
        return source_marks(self.sources, self.classes, self.pixels.side)

    def serve(self, needs: Needs) -> None:
        """Fit the loaders to a model, or refuse if the two disagree."""
        if needs.image_size and self._image_size not in (None, needs.image_size):
            raise InputError(
                f"The model was trained at {needs.image_size} pixels, but image_size is "
                f"{self._image_size}. Leave image_size out."
            )
        if needs.frozen and self.augment is not None:
            raise InputError(
                "A frozen prefix is computed once, so it cannot be augmented at random. "
                "Leave out augment, and choose the model's views instead."
            )
        if needs != self.needs:
            before = self._splits_inputs() if "splits" in vars(self) else None
            self.needs, self.extractor = needs, None
            for name in ("classes", "sources", "target"):
                vars(self).pop(name, None)
            if before and before != self._splits_inputs():
                del self.splits

    def _splits_inputs(self) -> tuple[object, ...]:
        return self.pixels.side, self.classes, self.needs.trained_on | self.source_marks()

    def setup(self, stage: str | None = None) -> None:
        """Read the tables, so that a wrong path fails at once."""
        if self.target is None and stage in ("test", "predict"):
            raise InputError(f"There is nothing to {stage}. Give images with --data.target.")
        if not self.sources and stage in ("fit", "validate"):
            raise InputError("There is no source. Give labelled images with --data.source.")

    def train_dataloader(self) -> Loader[Batch]:
        """Endless pairs of source and target samples, an epoch at a time."""
        source, target = self.splits.train, self.splits.unlabelled if self.needs.target else None
        if target is not None and not len(target):
            raise InputError(
                "There are no target images to adapt to. Give some that are not in the source "
                "with --data.target, or use the strategy SourceOnly."
            )
        inputs = self.inputs_for([source] if target is None else [source, target], augmented=True)
        rank = self.trainer.global_rank if self.trainer else 0
        batches = TrainingBatches(
            inputs,
            source,
            target,
            self.batch_size,
            self.balance,
            self.needs.second_view,
            self.seed,
            rank,
        )
        return Loader(batches, self.steps_per_epoch, self._batches_done, *self._worker_settings())

    def validation_parts(self) -> dict[str, ImageSet]:
        """The held-out source, and unlabelled target images for criteria that need no labels."""
        parts = {"source": self.splits.validation}
        if self.needs.target:
            parts["target"] = self.splits.unlabelled.sample(_MAX_WATCHED)
        return {name: part for name, part in parts.items() if len(part)}

    def val_dataloader(self) -> list[Loader[Samples]]:
        """A loader for each of `validation_parts`."""
        return [self.scoring_loader(part) for part in self.validation_parts().values()]

    def test_dataloader(self) -> Loader[Samples]:
        """The target with its labels, which are -1 for images that must not be scored."""
        return self.scoring_loader(self.splits.test)

    def predict_dataloader(self) -> Loader[Samples]:
        """The whole target, in the input's order."""
        return self.scoring_loader(self.splits.predict)

    def scoring_loader(self, part: ImageSet) -> Loader[Samples]:
        """This rank's share of some images, without augmentation."""
        batches = ScoringBatches(self.inputs_for([part]), part, 2 * self.batch_size)
        if self.trainer:
            rank, world_size = self.trainer.global_rank, self.trainer.world_size
            batches = replace(batches, rank=rank, world_size=world_size)
        return Loader(batches, len(batches), int, *self._worker_settings())

    def weighted_source(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A frozen prefix's outputs for all training images, with how often each is drawn."""
        part = self.splits.train
        inputs, chances = self.inputs_for([part]), draw_chances(part, self.balance)
        for rows in np.array_split(np.arange(len(part)), 1 + len(part) // 64):
            yield inputs.varied(part.take(rows).keys, rows), torch.from_numpy(chances[rows]).float()

    def inputs_for(self, parts: list[ImageSet], augmented: bool = False) -> Inputs:
        """The network's inputs for these images. Frozen features not yet cached are computed."""
        if self.extractor is None:
            augmenter = Augmenter(self.augment, self.image_size) if augmented else None
            return PixelInputs(self.pixels, self.image_size, augmenter)
        features = Features(self.pixels, self.extractor)
        features.fill((key for part in parts for key in part.keys), self.extractor.compute)
        return FeatureInputs(features)

    def _batches_done(self) -> int:
        if self.trainer is None:
            return 0
        progress: Any = self.trainer.fit_loop.epoch_loop.batch_progress
        return int(progress.total.processed)

    def _worker_settings(self) -> tuple[int, bool]:
        if not (self.trainer and self.trainer.strategy.root_device.type == "cuda"):
            return self.num_workers or 0, False
        spare = min(8, usable_cores() // self.trainer.num_devices - 1)
        return max(0, spare) if self.num_workers is None else self.num_workers, True
