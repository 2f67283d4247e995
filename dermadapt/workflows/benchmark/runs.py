"""Trains one model, follows it on its targets epoch by epoch, and saves the outcome."""

import re
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from numpy.typing import NDArray

from dermadapt.data.datamodule import DomainDataModule, DomainLike, read_with_options
from dermadapt.data.inputs import Inputs, inputs_for
from dermadapt.errors import InputError, short_list
from dermadapt.evaluation import Floats, criteria
from dermadapt.files import write_json, write_text
from dermadapt.model.adapter import DomainAdapter
from dermadapt.model.encoder import Encoder
from dermadapt.model.metrics import labelled_scores, validation_scores
from dermadapt.model.scoring import outputs_of
from dermadapt.process import keeping_memory
from dermadapt.reading.domain import Domain
from dermadapt.strategies import Outputs
from dermadapt.workflows.benchmark.config import Variant
from dermadapt.workflows.benchmark.identity import path_and_digest
from dermadapt.workflows.training import train

FORMAT = 1
# The criteria that compare images pairwise look at no more than this many from each side.
_COMPARED = 200
_READING = re.compile(r"images|label_map|\w+_column")


@dataclass(frozen=True)
class Job:
    """One training.

    Attributes:
        targets: All of the grid's, which are read together.
        results: For each target to score, the file for its outcome.
        files: The `path_and_digest` of each table and code file that the job was planned with.
    """

    variant: Variant
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    fold: int
    folds: int
    seed: int
    target_size: int | None
    results: dict[str, Path] = field(default_factory=dict)
    files: set[tuple[str, str]] = field(default_factory=set)


@dataclass
class Workbench:
    """What one process keeps between jobs.

    Attributes:
        domains: Those it has read.
        encoders: The latest frozen backbones.
        inputs: The latest job's. While they are held, the next job finds its features in memory.
        unchanged: The files that it has checked.
    """

    domains: dict[str, dict[str, Domain]] = field(default_factory=dict)
    encoders: dict[str, Encoder] = field(default_factory=dict)
    inputs: Inputs | None = None
    unchanged: set[tuple[str, str]] = field(default_factory=set)

    def check_unchanged(self, job: Job) -> None:
        """Refuse to save what an edited file gives under the digest of what it was.

        A job can wait in a cluster's queue for days. Once read, a file may change freely.
        """
        if edited := [
            old[0] for old in job.files - self.unchanged if path_and_digest(old[0]) != old
        ]:
            raise InputError(
                f"{short_list(edited)} changed after the benchmark began. Run it again."
            )
        self.unchanged |= job.files

    def read(self, paths: tuple[str, ...], settings: dict[str, Any]) -> dict[str, Domain]:
        """Read a grid's domains, or recall them. Together, so that none takes another's images."""
        key = repr([paths, *(item for item in settings.items() if _READING.fullmatch(item[0]))])
        if key not in self.domains:
            self.domains[key] = dict(zip(paths, read_with_options(paths, settings), strict=True))
        return self.domains[key]

    def assemble(self, job: Job) -> tuple[DomainAdapter, list[DomainDataModule], dict[str, Any]]:
        """A job's model, a DataModule for each of its targets, and its Trainer's settings."""
        model, settings, trainer = job.variant.build()
        settings |= {"seed": job.seed, "max_target": job.target_size or settings["max_target"]}
        if job.folds > 1:
            settings |= {"fold": job.fold, "folds": job.folds}
        read = self.read((*job.sources, *job.targets), settings)
        sources: list[DomainLike] = [read[path] for path in job.sources]
        datas = [DomainDataModule(sources, read[path], **settings) for path in job.results]
        has_own_module = any(isinstance(one, torch.nn.Module) for one in model.backbones)
        if model.trainable_blocks is not None and model.pretrained and not has_own_module:
            model.build(datas[0], self._encoder(model, datas[0].image_size))
            self.inputs = inputs_for(model.input_spec)
        return model, datas, trainer

    def _encoder(self, model: DomainAdapter, image_size: int) -> Encoder:
        arguments = model.backbones, model.pretrained, model.trainable_blocks, image_size
        if (key := repr(arguments)) not in self.encoders:
            self.encoders = {key: Encoder(*arguments)}
            self.encoders[key].fingerprint()  # Its copies then only check that it still holds.
        return self.encoders[key]

    def run(self, job: Job) -> None:
        """Train, and write a result for each target."""
        started = time.perf_counter()
        self.check_unchanged(job)
        model, datas, settings = self.assemble(job)
        watchers = [_Watcher(data) for data in datas]
        callbacks = settings.pop("callbacks", None) or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        # The watchers validate, so Lightning need not unless the user's callbacks rely on it.
        settings = settings if callbacks else {"limit_val_batches": 0, **settings}
        train(model, datas[0], callbacks=[_Epochs(watchers), *callbacks], **settings)
        seconds = (time.perf_counter() - started) / len(datas)
        for watcher, file in zip(watchers, job.results.values(), strict=True):
            write_json(file, {"format": FORMAT, "seconds": seconds, **watcher.outcome(model)})
            file.with_suffix(".log").unlink(missing_ok=True)


_WORKBENCH = Workbench()


def run_in_worker(jobs: Sequence[Job]) -> None:
    """Run jobs in a process of their own. A failure is logged beside where its result would be."""
    for job in jobs:
        try:
            if not all(file.exists() for file in job.results.values()):
                with keeping_memory():
                    _WORKBENCH.run(job)
        except Exception:
            log_failure(job, traceback.format_exc())


def log_failure(job: Job, text: str) -> None:
    """Record why a job's missing results are missing."""
    for file in job.results.values():
        if not file.exists():
            write_text(file.with_suffix(".log"), text)


class _Watcher:
    """Keeps each epoch's outputs on one target. Labels are read only once training has ended."""

    def __init__(self, data: DomainDataModule) -> None:
        self.data = data
        self.criteria: list[dict[str, float]] = []
        self.unlabelled: list[Floats] = []
        self.held_out: list[torch.Tensor] = []

    def observe(self, model: DomainAdapter, source: Outputs | None) -> None:
        splits = self.data.splits_for(model.input_spec)
        watched = splits.unlabelled.sample(10 * _COMPARED)
        # With one fold, the images that are watched are also those that are scored.
        rows = np.union1d(watched.index, splits.test.index)
        images, batch_size = splits.predict.take(rows), 2 * self.data.batch_size
        outputs = outputs_of(model.predictor, images, batch_size, with_features=True)
        places = rows.searchsorted(watched.index)
        target = Outputs(outputs.features[places], outputs.logits[places])
        self.criteria.append(_criteria(model, source, target))
        self.unlabelled.append(target.logits.cpu().numpy())
        self.held_out.append(outputs.logits[rows.searchsorted(splits.test.index)])

    def outcome(self, model: DomainAdapter) -> dict[str, object]:
        splits = self.data.splits_for(model.input_spec)
        labels, classes, epochs = splits.test.labels, splits.classes, []
        for epoch, agreed in enumerate(criteria.agreement(np.stack(self.unlabelled))):
            scores = labelled_scores(model.predictor, self.held_out[epoch], torch.tensor(labels))
            values = {**self.criteria[epoch], "agreement": float(agreed)}
            epochs.append(
                {"auroc": scores.get("auroc"), "auprc": scores.get("auprc"), "criteria": values}
            )
        source, target = splits.summary[0]["classes"], splits.summary[-1]["classes"]
        counts = {
            "images": int((labels >= 0).sum()),
            "positives": int((labels == classes.positive_index).sum()),
            "target_images": sum(target.values()),
            "target_positives": target.get(classes.positive or "", 0),
        }
        domains = {"source": source if len(self.data.sources) == 1 else {}, "target": target}
        return {"counts": counts, "classes": domains, "epochs": epochs}


def _criteria(model: DomainAdapter, source: Outputs | None, target: Outputs) -> dict[str, float]:
    logged = validation_scores(model.predictor, source, target)
    values = {"information": logged["information"]}
    values["density"] = criteria.neighbourhood_density(_few(target.logits, 5 * _COMPARED))
    if source is not None and source.labels is not None:
        values |= {"source": logged["auroc"], "likelihood": logged["likelihood"]}
        arrays = map(_few, (source.logits, source.labels, source.features, target.features))
        values["weighted"] = criteria.weighted_likelihood(*arrays)
    return values


def _few(rows: torch.Tensor, count: int = _COMPARED) -> NDArray[Any]:
    return rows[:: -(-len(rows) // count)].cpu().numpy()


class _Epochs(Callback):
    def __init__(self, watchers: list[_Watcher]) -> None:
        self.watchers = watchers

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, DomainAdapter)
        data, source = pl_module.data, None
        if len(held_out := data.splits.validation):
            source = outputs_of(pl_module.predictor, held_out, 2 * data.batch_size, True)
        for watcher in self.watchers:
            watcher.observe(pl_module, source)
