"""The best model for a new clinic, in one call and without its labels."""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from dermadapt import __version__
from dermadapt.data.cohort import Part, describe
from dermadapt.data.datamodule import DomainDataModule, Needs
from dermadapt.data.plain import plain_arguments
from dermadapt.errors import InputError, some
from dermadapt.evaluation.distances import domain_auroc, domain_scores
from dermadapt.files import ResultFolder, StrPath, write_json, write_table, write_text
from dermadapt.model.checkpoint import save_predictor
from dermadapt.model.encoder import Encoder, build_encoder
from dermadapt.model.outputs import outputs_of
from dermadapt.model.predictor import Predictor
from dermadapt.model.speed import keeping_memory
from dermadapt.model.support import best_device
from dermadapt.progress import say
from dermadapt.reports.adaptation import Evidence, adaptation_page
from dermadapt.workflows.assessment import assess
from dermadapt.workflows.decision import Decision, choose, decide
from dermadapt.workflows.recipe import LINEAR, Candidate, train_candidates
from dermadapt.workflows.settings import Settings

FILES = ("model.ckpt", "predictions.csv", "metrics.json", "report.html", "config.yaml")
_COMPARED = 600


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
    source: Any = None,
    target: Any = None,
    out: StrPath = "adapted",
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Adaptation:
    """Train on the source, adapt to the target, calibrate, and write the model and its report.

    Args:
        source: The labelled domain, or a list of them.
        target: The new clinic's images. Labels, if there are any, only score the finished model.
        out: The folder for `model.ckpt`, `predictions.csv`, `metrics.json`, `report.html` and
            `config.yaml`.
        config: An earlier run's `config.yaml`. Other arguments take precedence over it.
        overwrite: Replace a result that is already there.
        **settings: `sensitivity`, the share of positives to flag (0.95); `prevalence`, the
            target's share of positives if it is known; `backbone`, one timm model in place of the
            recipe's; `pretrained`, a folder of weights; `recipe`; and `DomainDataModule`'s `seed`,
            `classes`, `positive`, `images`, `image_size` and column names.
    """
    chosen = Settings.gather(config, {"source": source, "target": target, **settings})
    folder = ResultFolder(out, FILES, overwrite, chosen.inputs(config))
    data = read_data(chosen)
    with keeping_memory(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(chosen.seed)
        encoder = build_encoder(chosen.recipe.backbones, chosen.pretrained, 0, chosen.image_size)
        predictor, evidence = fit_and_assess(chosen, data, encoder)
    predictions = predictor.table(evidence.images, torch.from_numpy(evidence.chosen_logits))
    with folder.writing() as scratch:
        save_predictor(scratch / "model.ckpt", predictor.cpu())
        write_table(scratch / "predictions.csv", predictions)
        write_json(scratch / "metrics.json", evidence.metrics)
        write_text(scratch / "report.html", adaptation_page(evidence))
        write_text(scratch / "config.yaml", chosen.as_yaml())
    return Adaptation(folder.path, predictions, evidence.metrics)


def read_data(settings: Settings) -> DomainDataModule:
    """Read and decode everything, so that bad input fails before weights are fetched."""
    data = _data(settings, settings.source, settings.target, validation_share=0)
    data.serve(Needs(frozen=True))
    say(*describe(data.cohort.summary))
    source, names = data.cohort.train, data.classes.names
    assert source.labels is not None
    lesions = [
        max(
            len(set(source.groups[(source.labels == n) & (source.domain == d)]))
            for d in set(source.domain)
        )
        for n in range(len(names))
    ]
    if rare := [name for name, count in zip(names, lesions, strict=True) if count < 2]:
        raise InputError(
            f"The source has only one lesion of {some(rare)}, so none can be held out to calibrate "
            "on. Add images, or leave the class out with --classes."
        )
    if settings.prevalence is not None and data.classes.positive is None:
        raise InputError("A prevalence needs a class. Name it with --positive.")
    return data


def fit_and_assess(
    settings: Settings, data: DomainDataModule, encoder: Encoder
) -> tuple[Predictor, Evidence]:
    """Make the model, and only then look at the target's labels."""
    base = Predictor(encoder, LINEAR, data.classes, ("plain",)).to(best_device())
    base.trained_on = data.source_marks()
    base.serve(data, Needs())
    cohort = data.cohort
    data.inputs_for([cohort.train, cohort.predict])
    data_for = partial(_data, settings, data.sources, data.target)
    candidates = train_candidates(settings.recipe, encoder, data_for)
    name, reason, source_auroc = choose(candidates, data.classes)

    base.network = candidates[name].network.to(best_device())
    parts = cohort.train.sample(_COMPARED), cohort.unlabelled.sample(_COMPARED)
    features = [_outputs(base, data, part, with_features=True) for part in parts]
    apart = domain_auroc(*domain_scores(features[0], features[1], parts[0].groups, parts[1].groups))
    models = {n: _finished(base, c, data, settings, apart) for n, c in candidates.items()}
    predictor, decision = models[name]

    logits = {n: _outputs(model, data, cohort.predict) for n, (model, _) in models.items()}
    held_out = candidates[name].logits @ decision.scale + decision.offset
    metrics = {
        "version": __version__,
        "domains": cohort.summary,
        "classes": list(data.classes.names),
        "positive": data.classes.positive,
        "backbones": [backbone.name for backbone in settings.recipe.backbones],
        "chosen": name,
        "reason": reason,
        "candidates_source_auroc": source_auroc,
        "domain_auroc": apart,
        "sensitivity_asked": settings.sensitivity,
        "threshold": decision.threshold,
        "source": assess(predictor, held_out, candidates[name].labels),
        **_target_metrics(models, logits, name, cohort.test),
    }
    assert data.target is not None and cohort.test.labels is not None
    evidence = Evidence(
        metrics,
        list(data.target.rows["image"]),
        cohort.test.labels,
        logits,
        features,
        parts[0].labels,
        lambda row: data.pixels[cohort.predict.keys[row]],
    )
    return predictor, evidence


def _data(settings: Settings, source: Any, target: Any, **more: Any) -> DomainDataModule:
    recipe = settings.recipe
    return DomainDataModule(
        source,
        target,
        batch_size=recipe.batch_size,
        balance=recipe.balance,
        folds=recipe.folds,
        max_per_class=recipe.max_per_class,
        max_target=recipe.max_target,
        num_workers=0,
        **settings.reading(),
        **more,
    )


def _outputs(
    predictor: Predictor, data: DomainDataModule, part: Part, with_features: bool = False
) -> Any:
    outputs = outputs_of(predictor, data.scoring_loader(part), with_features=with_features)
    return (outputs.features if with_features else outputs.logits).cpu().numpy()


def _finished(
    base: Predictor,
    candidate: Candidate,
    data: DomainDataModule,
    settings: Settings,
    apart: float,
) -> tuple[Predictor, Decision]:
    predictor = copy.deepcopy(base, {id(base.prefix): base.prefix})
    predictor.network = candidate.network.to(best_device())
    sources = [domain["classes"] for domain in data.cohort.summary if domain["role"] == "source"]
    counts = np.array([sum(s.get(name, 0) for s in sources) for name in data.classes.names])
    decision = decide(
        candidate,
        _outputs(predictor, data, data.cohort.predict),
        counts / counts.sum(),
        apart,
        data.classes.positive_index,
        settings.sensitivity,
        settings.prevalence,
    )
    predictor.calibrate(decision.scale, decision.offset, decision.threshold)
    return predictor, decision


def _target_metrics(
    models: dict[str, tuple[Predictor, Decision]], logits: dict[str, Any], name: str, test: Part
) -> dict[str, Any]:
    assert test.labels is not None
    scores = {
        n: assess(model, logits[n], test.labels, test.groups) for n, (model, _) in models.items()
    }
    (predictor, decision), metrics = models[name], {"target": scores[name], "candidates": scores}
    if (positive := predictor.classes.positive_index) is None:
        return {**metrics, "flagged_share": None, "prevalence": None}
    called = predictor.decide(torch.from_numpy(logits[name]))[1]
    known = test.labels[test.labels >= 0]
    true = float((known == positive).mean()) if len(known) else None
    used = float(decision.mix[positive])
    prevalence = {
        "used": used,
        "basis": decision.basis,
        "estimate": float(decision.estimate[positive]),
        "true": true,
        "error": None if true is None else used - true,
    }
    flagged = float((called == positive).float().mean())
    return {**metrics, "flagged_share": flagged, "prevalence": prevalence}
