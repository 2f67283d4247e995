"""Reads the data, has the model trained, scores it and writes the result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from dermadapt import __version__
from dermadapt.data.datamodule import DomainDataModule, DomainLike, ReadingOptions
from dermadapt.data.spec import InputSpec
from dermadapt.data.splits import LabelledImageSet, Splits, describe
from dermadapt.data.summary import DomainSummary
from dermadapt.devices import Device, choose_device
from dermadapt.errors import InputError, counted, short_list
from dermadapt.files import ResultFolder, StrPath, write_json, write_table, write_text
from dermadapt.model.checkpoint import save_predictor
from dermadapt.model.encoder import Encoder
from dermadapt.model.metrics import assess
from dermadapt.model.scoring import outputs_of, warnings_of
from dermadapt.plain import plain_arguments
from dermadapt.progress import log_info
from dermadapt.reading.cancers import classes_to_detect
from dermadapt.reports.adaptation import Evidence, adaptation_page
from dermadapt.workflows.adapt import wording
from dermadapt.workflows.adapt.decision import ClassMix
from dermadapt.workflows.adapt.sampling import limit_classes
from dermadapt.workflows.adapt.settings import Settings
from dermadapt.workflows.adapt.training import Trained, train
from dermadapt.workflows.recipe import Recipe

FILES = ("model.ckpt", "predictions.csv", "metrics.json", "report.html", "config.yaml")


class AdaptOptions(ReadingOptions, total=False):
    """The settings that `adapt` takes by name, and documents."""

    sensitivity: float
    prevalence: float | None
    backbone: str | None
    pretrained: bool | StrPath
    recipe: Recipe


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` wrote.

    Attributes:
        folder: Where the files are.
        predictions: The table in `predictions.csv`.
        metrics: The contents of `metrics.json`, with NaN for an undefined score.
    """

    folder: Path
    predictions: pd.DataFrame
    metrics: dict[str, Any]


@plain_arguments
def adapt(
    source: DomainLike | Sequence[DomainLike] | None = None,
    target: DomainLike | None = None,
    out: StrPath = "adapted",
    *,
    config: StrPath | None = None,
    device: Device = "auto",
    overwrite: bool = False,
    **settings: Unpack[AdaptOptions],
) -> Adaptation:
    """Train on the source, adapt to the target, calibrate, and write the model and its report.

    Args:
        source: The labelled domain, or a list of them.
        target: The new clinic's images. Labels, if there are any, only score the finished model.
        out: The folder for `model.ckpt`, `predictions.csv`, `metrics.json`, `report.html` and
            `config.yaml`.
        config: An earlier run's `config.yaml`. Other arguments take precedence over it.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`. `config.yaml` does not record it.
        overwrite: Replace a result that is already there.
        **settings: `sensitivity`, the fraction of each cancer to flag (0.95); `prevalence`, the
            target's fraction of positives, if known; `backbone`, one timm model in place of the
            recipe's; `pretrained`, a folder of weights; `recipe`; and `DomainDataModule`'s `seed`,
            `classes`, `positive`, `label_map`, `images`, `image_size` and column names.

    Returns:
        The folder, the predictions and the metrics.
    """
    device = choose_device(device)
    chosen = Settings.gather(config, {"source": source, "target": target, **settings})
    folder = ResultFolder(out, FILES, overwrite, chosen.inputs(config))
    splits, source = _read(chosen)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(chosen.seed)
        encoder = Encoder(chosen.recipe.backbones, chosen.pretrained, 0, chosen.image_size)
        trained = train(chosen, splits, source, encoder, device)
        evidence = _assess(trained, chosen, splits, source)
    with folder.writing() as scratch:
        save_predictor(scratch / "model.ckpt", trained.candidates[trained.chosen].predictor.cpu())
        write_table(scratch / "predictions.csv", evidence.predictions)
        write_json(scratch / "metrics.json", evidence.metrics)
        write_text(scratch / "report.html", adaptation_page(evidence))
        write_text(scratch / "config.yaml", chosen.as_yaml())
    return Adaptation(folder.path, evidence.predictions, evidence.metrics)


def _read(settings: Settings) -> tuple[Splits, LabelledImageSet]:
    """The splits and the source images to train on. Bad input fails before weights are fetched."""
    recipe = settings.recipe
    data = DomainDataModule(
        settings.source,
        settings.target,
        max_target=recipe.max_target,
        validation_share=0,
        **settings.reading(),
    )
    splits = data.splits_for(InputSpec(views=("plain",)))
    source = limit_classes(splits.train, splits.pixels, recipe.max_per_class)
    names = splits.classes.names
    splits = replace(splits, summary=_with_limits(splits.summary, source, names))
    log_info(*describe(splits.summary))
    if rare := [n for i, n in enumerate(names) if len(set(source.groups[source.labels == i])) < 2]:
        raise InputError(
            f"The source has only one lesion or patient with {short_list(rare)}, so none can be "
            "held out to calibrate on. Add images, or leave the class out with --classes."
        )
    if settings.prevalence is not None and splits.classes.positive is None:
        raise InputError("A prevalence needs a class. Name it with --positive.")
    if settings.sensitivity != Settings.sensitivity and not classes_to_detect(splits.classes):
        raise InputError("A sensitivity needs a class. Name it with --positive.")
    return splits, source


def _with_limits(
    summary: list[DomainSummary], source: LabelledImageSet, classes: Sequence[str]
) -> list[DomainSummary]:
    """The summary, with the counts of the source images that were kept."""
    entries = [entry.copy() for entry in summary]
    for number, entry in enumerate(entries[:-1]):
        labels = source.labels[source.domain == number]
        if len(labels) < entry["images_used"]:
            used = dict(Counter(classes[label] for label in np.sort(labels)))
            note = (
                f"{len(labels):,} of {counted(entry['images'], 'image')} used, as max_per_class "
                f"allows: {short_list([f'{name} {n:,}' for name, n in used.items()], 20)}."
            )
            entry.update({"images_used": len(labels), "used": used})
            entry["notes"] = [*entry["notes"], note]
    return entries


def _assess(
    trained: Trained, settings: Settings, splits: Splits, source: LabelledImageSet
) -> Evidence:
    """Predict the target with the finished models, and only then look at its labels."""
    target, candidates, kept = splits.test, trained.candidates, trained.chosen
    predictor, comparison = candidates[kept].predictor, trained.comparison
    batch_size = 2 * settings.recipe.batch_size
    logits = {
        name: outputs_of(one.predictor, splits.predict, batch_size).logits.cpu()
        for name, one in candidates.items()
    }
    warning = warnings_of(predictor, splits.predict)
    predictions = predictor.table(list(splits.predict.names), logits[kept], warning)

    scores = {n: assess(one.predictor, logits[n], warning, target) for n, one in candidates.items()}
    unwarned = torch.zeros(len(source), dtype=torch.int64)
    basis = predictor.threshold_basis
    metrics = {
        "version": __version__,
        "domains": splits.summary,
        "classes": list(splits.classes.names),
        "positive": splits.classes.positive,
        "detected": predictor.detected,
        "backbones": [backbone.name for backbone in settings.recipe.backbones],
        "chosen": kept,
        "reason": wording.choice_reason(trained.check),
        "neighbour_weight": trained.check.weight,
        "expected_change": trained.check.expected_change,
        "domain_auroc": comparison.domain_auroc,
        "camera_overlap": comparison.camera_overlap,
        "sensitivity_asked": settings.sensitivity,
        "threshold": predictor.threshold,
        "threshold_basis": basis,
        "threshold_reason": basis
        and wording.threshold_reason(basis, predictor.detected, settings.sensitivity),
        "flagged_share": float(predictions["flagged"].mean()),
        "warnings": dict(Counter(filter(None, predictions["warning"]))),
        "source": assess(predictor, candidates[kept].held_out, unwarned, source),
        "target": scores[kept],
        "candidates": scores,
        "prevalence": _prevalence(candidates[kept].mix, splits.classes.positive_index, target),
    }
    return Evidence(
        {**metrics, "cautions": wording.cautions(metrics)},
        predictions,
        predictor.risk(logits[kept]).numpy(),
        target.labels,
        {name: values.numpy() for name, values in logits.items()},
        [comparison.source_features, comparison.target_features],
        comparison.source_labels.numpy(),
        lambda row: splits.pixels[target.keys[row]],
    )


def _prevalence(
    mix: ClassMix, positive: int | None, target: LabelledImageSet
) -> dict[str, object] | None:
    if positive is None:
        return None
    known = target.labels[target.labels >= 0]
    used, true = (
        float(mix.used[positive]),
        float((known == positive).mean()) if len(known) else None,
    )
    return {
        "used": used,
        "basis": mix.basis,
        "estimate": float(mix.estimate[positive]),
        "true": true,
        "error": None if true is None else used - true,
    }
