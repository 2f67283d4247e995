"""Expands a config into runs, and gathers the unfinished ones into jobs."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch

from dermadapt.data.datamodule import DomainDataModule, DomainLike
from dermadapt.errors import InputError
from dermadapt.model.adapter import DomainAdapter
from dermadapt.workflows.benchmark.config import GridConfig
from dermadapt.workflows.benchmark.identity import (
    digest,
    domain_digest,
    path_and_digest,
    source_files,
    variant_digest,
)
from dermadapt.workflows.benchmark.results import Run
from dermadapt.workflows.benchmark.runs import Job, Workbench


@dataclass(frozen=True)
class Plan:
    """Every run of the grid, and the trainings that are still needed."""

    runs: list[Run]
    jobs: list[Job]


def make_plan(config: GridConfig, folder: Path, bench: Workbench, device: torch.device) -> Plan:
    """Read the domains and methods, and compare the grid with the results saved in `folder`."""
    sources = (config.source,) if isinstance(config.source, str) else tuple(config.source)
    targets, digest_of, file_digest_of = (
        config.named_targets(),
        cache(domain_digest),
        cache(path_and_digest),
    )
    paths = tuple(dict.fromkeys(targets.values()))
    runs: list[Run] = []
    jobs: dict[str, Job] = {}
    for variant in config.variants():
        model, settings, trainer = variant.build()
        strategies = list(model.strategies.each())
        adapts = any(strategy.uses_target for strategy in strategies)
        read = bench.read((*sources, *paths), settings)
        labelled: list[DomainLike] = [read[path] for path in sources]
        for name, path in targets.items():
            data = DomainDataModule(labelled, read[path], **settings)
            assert data.target is not None
            if not data.classes.labels_of(data.target).isin(data.classes.names).any():
                raise InputError(f"The target {name} has no labels to score. Leave it out.")
        code = source_files(variant, [type(strategy) for strategy in strategies])
        files = set(filter(None, map(file_digest_of, (*code.values(), *sources))))
        common = digest(
            variant_digest(variant, model, code),
            _trains_in_bfloat16(model, trainer, device) and not config.is_remote,
            [digest_of(read[path]) for path in sources],
            config.folds,
        )
        axes = dict.fromkeys(config.target_sizes), dict.fromkeys(config.seeds), range(config.folds)
        for (name, path), size, seed, fold in product(targets.items(), *axes):
            # Training that never sees the target is the same for all targets and their sizes.
            training = digest(
                common, seed, fold, *([digest_of(read[path]), size] if adapts else [])
            )
            labels = {"method": variant.method, "backbone": variant.backbone, "target": name}
            more = {"target_size": str(size or "all"), "fold": fold, "seed": seed}
            file = folder / f"{digest(training, digest_of(read[path]))}.json"
            runs.append(run := Run({**labels, **more, "adapts": int(adapts)}, file))
            if run.outcome() is None:
                new = Job(
                    variant, sources, paths, fold, config.folds, seed, size if adapts else None
                )
                job = jobs.setdefault(training, new)
                job.results[path] = file
                job.files.update(files, filter(None, [file_digest_of(path)]))
    # Seed by seed, so that a benchmark stopped early already compares every method.
    ordered = sorted(jobs.values(), key=lambda job: (job.variant.backbone, job.seed, job.fold))
    return Plan(runs, ordered)


def _trains_in_bfloat16(
    model: DomainAdapter, trainer: dict[str, Any], device: torch.device
) -> bool:
    """Whether this machine's CPU changes the precision."""
    device = torch.device("cpu") if trainer.get("accelerator") == "cpu" else device
    return model.uses_bfloat16(device, trainer.get("precision", "32-true"))
