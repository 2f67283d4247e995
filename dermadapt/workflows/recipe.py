"""How `adapt` trains: linear heads on frozen features, one for each fold of the source."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import SGD

from dermadapt.data.datamodule import DomainDataModule
from dermadapt.evaluation import Floats, Integers
from dermadapt.model.adapter import DomainAdapter
from dermadapt.model.backbones import Backbone
from dermadapt.model.encoder import Encoder
from dermadapt.model.network import Network, average_heads
from dermadapt.model.schedules import cosine
from dermadapt.progress import task
from dermadapt.strategies import Neck, Neighbours, SourceOnly, Strategy
from dermadapt.workflows.training import train

LINEAR = Neck(width=0, batch_norm=False)
NOT_ADAPTED, ADAPTED = "not adapted", "adapted"
_SURVEYS = 4


def _backbones() -> list[Backbone]:
    views = ["plain", "zoomed", "colour_constant"]
    return [
        Backbone("convnext_tiny.fb_in22k", [-4, -3, -2, -1], ["centre", "max"], views),
        Backbone("vit_small_patch14_dinov2.lvd142m", [-5, -3, -1], ["centre"], ["zoomed"]),
    ]


@dataclass
class Recipe:
    """The settings that are the same for every clinic. `docs/results.md` shows what each buys.

    Attributes:
        backbones: The frozen backbones.
        max_per_class: The most images of a class to take from a source, which bounds the time.
        max_target: The most target images to adapt to. All are predicted.
        folds: The number of heads that are averaged. Each holds out one fold of the source.
        steps: Each head's steps on the source, and then again with the target.
        batch_size: Source images in a step.
        shrinkage: Weight decay for each thousand features.
        label_smoothing: Near 1, logits stay small and the loss is in effect least squares.
        balance: How far batches lean towards rare classes. Calibration undoes it.
        neighbour_weight: The weight of the `Neighbours` strategy.
    """

    backbones: list[Backbone] = field(default_factory=_backbones)
    max_per_class: int | None = 2800
    max_target: int | None = 1000
    folds: int = 5
    steps: int = 200
    batch_size: int = 64
    shrinkage: float = 0.5
    label_smoothing: float = 0.8
    balance: float = 0.5
    neighbour_weight: float = 0.5


@dataclass(frozen=True)
class Candidate:
    """A mean of heads, with each source image's logits from the head that held it out."""

    network: Network
    logits: Floats
    labels: Integers


def train_candidates(
    recipe: Recipe, encoder: Encoder, data_for: Callable[..., DomainDataModule]
) -> dict[str, Candidate]:
    """Train every fold on the source, and then further with the target.

    Args:
        recipe: The settings.
        encoder: The built backbones.
        data_for: Makes the DataModule, given the settings that differ between folds.
    """
    heads: dict[str, list[Candidate]] = {NOT_ADAPTED: [], ADAPTED: []}
    with task("Training", 2 * recipe.folds * recipe.steps) as advance:
        for fold in range(recipe.folds):
            data = data_for(fold=fold, steps_per_epoch=max(1, recipe.steps // _SURVEYS))
            strategies = SourceOnly(), Neighbours(recipe.neighbour_weight)
            previous = None
            for name, strategy in zip(heads, strategies, strict=True):
                model = linear_adapter(recipe, encoder, strategy)
                if previous is not None:
                    model.predictor = previous.predictor
                train(model, data, advance, max_steps=recipe.steps, limit_val_batches=0)
                heads[name].append(_held_out(previous := model, data))
    return {name: _joined(folds) for name, folds in heads.items()}


def linear_adapter(recipe: Recipe, encoder: Encoder, strategy: Strategy) -> DomainAdapter:
    """An untrained head on the encoder."""
    # Standardised features' largest variance grows with their number, and these follow it.
    decay, rate = recipe.shrinkage * encoder.width / 1000, 4 / encoder.width
    model = DomainAdapter(
        strategy,
        trainable_blocks=0,
        neck=LINEAR,
        optimizer=partial(SGD, lr=rate, momentum=0.9, nesterov=True, weight_decay=decay),
        schedule=cosine,
        label_smoothing=recipe.label_smoothing,
    )
    model.blueprint = replace(model.blueprint, encoder=encoder)
    return model


def _held_out(model: DomainAdapter, data: DomainDataModule) -> Candidate:
    network, part = copy.deepcopy(model.predictor.network), data.cohort.validation
    assert part.labels is not None
    logits = (
        model.outputs_for(part).logits if len(part) else torch.empty(0, len(data.classes.names))
    )
    return Candidate(network, logits.cpu().numpy(), part.labels)


def _joined(folds: Sequence[Candidate]) -> Candidate:
    arrays: list[Any] = [
        np.concatenate([getattr(f, n) for f in folds]) for n in ("logits", "labels")
    ]
    return Candidate(average_heads([fold.network for fold in folds]), *arrays)
