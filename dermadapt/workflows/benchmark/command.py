"""Methods x targets x folds x seeds, with every finished run kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import torch

from dermadapt.data.inputs import inputs_for
from dermadapt.devices import Device, choose_device
from dermadapt.errors import InputError, counted
from dermadapt.files import StrPath, check_writable, locked
from dermadapt.model.precision import BFLOAT16_NOTICE
from dermadapt.plain import plain_arguments
from dermadapt.progress import log_info, task
from dermadapt.workflows.benchmark.config import GridConfig
from dermadapt.workflows.benchmark.estimate import estimate_seconds
from dermadapt.workflows.benchmark.executors import Executor
from dermadapt.workflows.benchmark.plan import Plan, make_plan
from dermadapt.workflows.benchmark.publishing import REPORT, RESULTS, check_replaceable, publish
from dermadapt.workflows.benchmark.results import read_results, result_rows
from dermadapt.workflows.benchmark.runs import Job, Workbench
from dermadapt.workflows.configs import make_importable, parse_as, read_yaml

_LOCK = ".writing.lock"


@dataclass(frozen=True)
class Benchmark:
    """The state of a grid.

    Attributes:
        results: The rows of `results.csv`, for the runs that are finished.
        runs: The number of runs in the grid.
        left: How many of them have no result.
        failures: A line for each run that failed.
        seconds_left: For a dry run, a rough estimate of the time to finish.
    """

    results: pd.DataFrame
    runs: int
    left: int = 0
    failures: list[str] = field(default_factory=list)
    seconds_left: float | None = None


@plain_arguments
def benchmark(
    config: StrPath | Mapping[str, object] | None = None,
    out: StrPath = "benchmark",
    dry_run: bool = False,
    *,
    device: Device = "auto",
) -> Benchmark:
    """Run what the grid still lacks, and write `results.csv` and `report.html`.

    Args:
        config: A YAML file, or its contents. Without it, the report is rebuilt from `results.csv`.
        out: The folder. Finished runs in it are never repeated, and never deleted.
        dry_run: Write nothing to it. Only count the runs left and estimate their time.
        device: `cpu`, `cuda` for all GPUs, `cuda:1` or `mps`. `auto` follows the config's
            `trainer.accelerator`, or else takes the best device.

    Returns:
        The finished runs' results, and what is left.
    """
    folder = Path(out).expanduser().absolute()
    check_writable(folder)
    if config is None:
        if dry_run:
            raise InputError("A dry run needs a grid. Give --config, or leave --dry_run out.")
        if device != "auto":
            raise InputError("Rebuilding a report needs no device. Leave --device out.")
        return _rebuild(folder)
    check_replaceable(folder, [RESULTS, REPORT])
    make_importable(Path.cwd())
    grid = parse_as(GridConfig, dict(config) if isinstance(config, Mapping) else read_yaml(config))
    grid = grid.on(device)
    here = choose_device("auto" if grid.is_remote and not dry_run else grid.device)
    bench = Workbench()
    plan = make_plan(grid, folder / "runs", bench, here)
    is_light = all(job.variant.config.model.trainable_blocks == 0 for job in plan.jobs)
    executor = Executor.of(grid.executor or {}, is_light, here)
    log_info(
        f"{counted(len(plan.runs), 'run')} in the grid; {counted(len(plan.jobs), 'training')} left."
    )
    if dry_run:
        # Workers on a CPU share the cores that the timing used. Others each bring a device.
        side_by_side = 1 if here.type == "cpu" and not executor.cluster else executor.workers
        seconds = estimate_seconds(plan.jobs, bench) / side_by_side
        return replace(_state(plan, grid.criterion), failures=[], seconds_left=seconds)
    _prepare(plan.jobs, bench, None if grid.is_remote else here)
    with locked(folder / _LOCK, wait=False):
        if plan.jobs:
            # Asked again, since an earlier command's cluster tasks may have finished some by now.
            for run in plan.runs:
                if run.file.exists() and run.outcome() is None:
                    run.file.unlink()
            with task("Benchmark", len(plan.jobs)) as advance:
                executor.run(plan.jobs, folder / "cluster", advance)
        state = _state(plan, grid.criterion)
        if len(state.results):
            publish(state.results, folder, with_results=True)
    return state


def _state(plan: Plan, criterion: str) -> Benchmark:
    outcomes = [(run, run.outcome()) for run in plan.runs]
    rows = [row for run, o in outcomes if o for row in result_rows(run, o, criterion)]
    failures = [run.failure() for run, outcome in outcomes if outcome is None]
    return Benchmark(pd.DataFrame(rows), len(plan.runs), len(failures), failures)


def _rebuild(folder: Path) -> Benchmark:
    if not (folder / RESULTS).exists():
        raise InputError(f"{folder} has no {RESULTS} to report on. Give a grid with --config.")
    with locked(folder / _LOCK, wait=False):
        results = read_results(folder / RESULTS)
        publish(results, folder, with_results=False)
    return Benchmark(results, len(results) // results["selection"].nunique())


def _prepare(jobs: Sequence[Job], bench: Workbench, device: torch.device | None) -> None:
    """Decode the images now, so that bad data fails at once. With a device, cache features too."""
    inputs = {(job.variant.inputs, *job.results): job for job in jobs}
    in_bfloat16 = False
    for job in inputs.values():
        model, datas, trainer = bench.assemble(job)
        if device is not None:
            in_bfloat16 |= model.uses_bfloat16(device, trainer.get("precision", "32-true"))
        spec = model.to(device or "cpu").input_spec
        for data in datas:
            splits = data.splits_for(spec)
            if device is not None:
                inputs_for(spec, splits.train.keys + splits.validation.keys + splits.predict.keys)
        model.cpu()
    if in_bfloat16:
        log_info(BFLOAT16_NOTICE)
