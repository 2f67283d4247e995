"""Makes `adapt`'s two models, not adapted and adapted. No target label comes near."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dermadapt.data.batches import draw_probabilities
from dermadapt.data.cameras import through_random_cameras
from dermadapt.data.grouping import shuffled_ranks
from dermadapt.data.splits import ImageSet, LabelledImageSet, Splits
from dermadapt.errors import counted
from dermadapt.evaluation import Floats
from dermadapt.evaluation.calibration import fit_calibration
from dermadapt.evaluation.distances import domain_auroc, domain_scores
from dermadapt.model.encoder import Encoder
from dermadapt.model.precision import full_precision
from dermadapt.model.predictor import Predictor
from dermadapt.model.scoring import warnings_of
from dermadapt.progress import log_info, track
from dermadapt.strategies import Neck
from dermadapt.workflows.adapt.decision import (
    ClassMix,
    choose_mix,
    choose_threshold,
    choose_weights,
)
from dermadapt.workflows.adapt.heads import LinearHead, RidgeHeads
from dermadapt.workflows.adapt.neighbours import (
    HarmCheck,
    neighbour_penalties,
    strongest_safe_weight,
)
from dermadapt.workflows.adapt.sampling import camera_overlap, stacked_features
from dermadapt.workflows.adapt.screening import fit_screen
from dermadapt.workflows.adapt.settings import Settings

NOT_ADAPTED, ADAPTED = "not adapted", "adapted"
_LINEAR = Neck(width=0, batch_norm=False)
_COMPARED, _PICTURES = 600, 200


@dataclass(frozen=True)
class Candidate:
    """A finished model, the unadapted held-out logits of the source, and the mix it assumes."""

    predictor: Predictor
    held_out: Tensor
    mix: ClassMix


@dataclass(frozen=True)
class Comparison:
    """How the target differs from the source.

    Attributes:
        source_features: Those of some source images.
        source_labels: Their class numbers.
        target_features: Those of some target images.
        domain_auroc: How well a classifier tells the two apart.
        camera_overlap: How far they share their cameras, if there are lesions enough to tell.
    """

    source_features: Floats
    source_labels: Tensor
    target_features: Floats
    domain_auroc: float
    camera_overlap: float | None


@dataclass(frozen=True)
class Trained:
    """The candidates by name, the check on the adapted one, and what they rest on."""

    candidates: dict[str, Candidate]
    check: HarmCheck
    comparison: Comparison

    @property
    def chosen(self) -> str:
        """The name of the candidate to keep."""
        return ADAPTED if self.check.passed else NOT_ADAPTED


@dataclass(frozen=True)
class _Domain:
    """Some images with their standardised features. The source's have an axis for the view."""

    images: ImageSet
    features: Tensor


@torch.no_grad()
@full_precision(torch.device("cpu"))
def train(
    settings: Settings,
    splits: Splits,
    images: LabelledImageSet,
    encoder: Encoder,
    device: torch.device,
) -> Trained:
    """Fit heads to these source images, adapt them to the target, and finish both models."""
    recipe, labels = settings.recipe, torch.tensor(images.labels)
    base = Predictor(encoder, splits.classes, _LINEAR, trained_on=splits.trained_on).to(device)
    view_weights = [1 - recipe.camera_weight, recipe.camera_weight]
    probabilities = draw_probabilities(images, recipe.balance)
    weights = torch.from_numpy(np.outer(view_weights, probabilities)).float()
    source, target = _standardised_features(base, images, splits.unlabelled, weights)
    folds = _folds(images, recipe.folds, settings.seed)
    pictures = splits.pixels.batch(images.sample(_PICTURES).keys)
    base.set_screen(fit_screen(source.features, folds[0], target.features, pictures))
    target = _without_warnings(base, target)

    shrinkages = [recipe.shrinkage_of(backbone) for backbone in recipe.backbones]
    ridge = RidgeHeads(source.features, weights, labels, encoder.widths, shrinkages)
    held_out = ridge.held_out_logits(source.features, track(folds, "Training", len(folds)))
    comparison = _compare(source, target, labels, splits)
    del source  # Its features would add to the peak of memory.
    every_view = held_out.flatten(0, 1).numpy(), labels.repeat(len(held_out)).numpy()
    scale, offset = calibration = fit_calibration(*every_view)
    plain, penalties = ridge.solve(), neighbour_penalties(target.features, encoder.widths)

    @cache
    def adapted(weight: float) -> LinearHead:
        # Smoothing also narrows the scores. Undoing that lets both heads share one calibration.
        return (
            ridge.solve(penalties, weight).matched_to(plain, target.features) if weight else plain
        )

    check = strongest_safe_weight(
        lambda weight: adapted(weight)(target.features).numpy() @ scale + offset,
        target.images.lesions,
        base.detected_columns or range(len(offset)),
        recipe,
    )
    candidates = {
        name: _finish(
            base, head, calibration, held_out, labels, target, comparison, splits, settings
        )
        for name, head in {NOT_ADAPTED: plain, ADAPTED: adapted(check.weight)}.items()
    }
    return Trained(candidates, check, comparison)


def _standardised_features(
    base: Predictor, source: ImageSet, target: ImageSet, weights: Tensor
) -> tuple[_Domain, _Domain]:
    """The source, plain and through random cameras, and the target. Sets the model's scaling."""
    spec, network = base.input_spec, base.network
    views = spec, through_random_cameras(spec)
    log_info(
        f"Features are needed for {counted(len(source), 'source image')}, for those again through "
        "random cameras, and for the target."
    )
    source_features = torch.stack([stacked_features(source, view) for view in views])
    target_features = stacked_features(target, spec)
    chunks = source_features.flatten(0, 1).split(256), weights.flatten().split(256)
    network.fit_statistics(zip(*chunks, strict=True))
    mean, spread = (network.standardise.get_buffer(name).cpu() for name in ("mean", "spread"))
    for features in (source_features, target_features):
        features.sub_(mean).div_(spread)
    return _Domain(source, source_features), _Domain(target, target_features)


def _folds(source: LabelledImageSet, count: int, seed: int) -> list[Tensor]:
    """The rows of each fold. Classes are spread evenly, and a patient or lesion stays together."""
    strata = source.domain * (source.labels.max() + 1) + source.labels
    numbers = shuffled_ranks(source.groups, strata, seed)["place"].to_numpy() % count
    return [torch.from_numpy(np.flatnonzero(numbers == fold)) for fold in np.unique(numbers)]


def _without_warnings(base: Predictor, target: _Domain) -> _Domain:
    """A picture that cannot be judged must move neither the head nor the threshold."""
    rows = np.flatnonzero(warnings_of(base, target.images) == 0)
    return _Domain(target.images.take(rows), target.features[rows]) if len(rows) else target


def _compare(source: _Domain, target: _Domain, labels: Tensor, splits: Splits) -> Comparison:
    rows, others = (
        np.arange(0, n, 1 + n // _COMPARED) for n in map(len, (source.images, target.images))
    )
    features = source.features[0, rows].numpy(), target.features[others].numpy()
    scores = domain_scores(*features, source.images.groups[rows], target.images.groups[others])
    return Comparison(
        features[0],
        labels[rows],
        features[1],
        domain_auroc(*scores),
        camera_overlap(source.images, target.images, splits.pixels),
    )


def _finish(
    base: Predictor,
    head: LinearHead,
    calibration: tuple[Floats, Floats],
    held_out: Tensor,
    labels: Tensor,
    target: _Domain,
    comparison: Comparison,
    splits: Splits,
    settings: Settings,
) -> Candidate:
    """Give a copy of the model this head, its calibration and its threshold."""
    scale, offset = calibration
    source_logits = held_out[0].numpy() @ scale + offset
    target_logits = head(target.features).numpy() @ scale + offset
    mix = choose_mix(
        source_logits,
        labels.numpy(),
        target_logits,
        np.bincount(splits.train.labels) / len(splits.train),
        comparison.domain_auroc,
        splits.classes.positive_index,
        settings.prevalence,
    )
    prior = np.log(mix.used)
    source_logits, target_logits = source_logits + prior, target_logits + prior
    predictor, columns = base.copy(), base.detected_columns
    predictor.set_head(head.weight.T, head.bias)
    predictor.calibrate(scale, offset + prior)
    if columns:
        weights = choose_weights(source_logits, labels.numpy(), columns, settings.sensitivity)
        threshold, basis = choose_threshold(
            source_logits + np.log(weights),
            labels.numpy(),
            target_logits + np.log(weights),
            len(set(target.images.lesions)),
            columns,
            settings.sensitivity,
            comparison.camera_overlap,
        )
        predictor.calibrate(scale, offset + prior, threshold, basis, weights[columns].tolist())
    return Candidate(predictor, torch.from_numpy(source_logits).float(), mix)
