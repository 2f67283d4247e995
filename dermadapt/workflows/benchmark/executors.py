"""A benchmark's `executor` section: run the jobs on this machine, or submit them to a cluster."""

import math
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from dermadapt.errors import InputError, missing_extra, short_list
from dermadapt.progress import Advance
from dermadapt.threads import usable_cores
from dermadapt.workflows.benchmark.runs import Job, log_failure
from dermadapt.workflows.benchmark.workers import Environment, divide_machine, run_jobs

_CLUSTER_TASKS = 100


@dataclass(frozen=True)
class Executor:
    """Where jobs run.

    Attributes:
        workers: How many run at once.
        cluster: submitit's name for a cluster, or `None` for processes on this machine.
        parameters: Passed to submitit.
        gpus: How many GPUs of this machine are dealt out to the workers.
    """

    workers: int
    cluster: str | None
    parameters: dict[str, object]
    gpus: int

    @classmethod
    def of(cls, section: dict[str, object], is_light: bool, device: torch.device) -> "Executor":
        """Read the `executor` section. Light jobs, on frozen features, get a core each."""
        parameters = dict(section)
        cluster, workers = parameters.pop("cluster", None), parameters.pop("workers", None)
        if cluster is None and parameters:
            raise InputError(
                f"executor's {short_list(parameters)} need `cluster: slurm` beside them."
            )
        if cluster not in (None, "slurm", "local"):
            raise InputError(f"executor.cluster must be slurm or local, not {cluster}.")
        if cluster is not None and not find_spec("submitit"):
            raise missing_extra("Running on a cluster", "slurm")
        gpus = torch.cuda.device_count() if device == torch.device("cuda") else 0
        if workers is None:
            cores = min(8, usable_cores()) if is_light else max(1, usable_cores() // 8)
            local = cores if device.type == "cpu" else gpus or 1
            workers = _CLUSTER_TASKS if cluster == "slurm" else local
        if not isinstance(workers, int) or workers < 1:
            raise InputError(f"executor.workers must be a whole number above 0, not {workers}.")
        if "slurm_time" in parameters:
            if "timeout_min" in parameters:
                raise InputError("slurm_time and timeout_min are one limit. Leave one out.")
            parameters["slurm_time"] = _minutes(parameters["slurm_time"])
        return cls(workers, cluster, parameters, gpus)

    def run(self, jobs: Sequence[Job], logs: Path, advance: Advance) -> None:
        """Return once every job has a result or a log of its failure."""
        if self.cluster is None:
            run_jobs(jobs, divide_machine(self.workers, self.gpus), advance)
        else:
            self._submit(jobs, logs, advance)

    def _submit(self, jobs: Sequence[Job], logs: Path, advance: Advance) -> None:
        import submitit

        try:
            executor = submitit.AutoExecutor(logs, cluster=self.cluster)
            executor.update_parameters(**{"timeout_min": 24 * 60, **self.parameters})
        except (AssertionError, NameError, RuntimeError, ValueError) as error:
            raise InputError(f"submitit refuses the executor section: {error}") from error
        batches = [jobs[start :: self.workers] for start in range(min(self.workers, len(jobs)))]
        # SLURM gives each task its cores and GPUs itself.
        is_local = self.cluster == "local"
        environments = divide_machine(self.workers, self.gpus) if is_local else [{}] * self.workers
        try:
            tasks = executor.map_array(
                partial(_run_on_node, paths=sys.path), batches, environments[: len(batches)]
            )
        except submitit.core.utils.FailedJobError as error:
            raise InputError(
                f"The cluster refused the jobs ({str(error).strip()}). Mend the executor section."
            ) from error
        reported = 0
        try:
            while not all(task.done() for task in tasks):
                time.sleep(1)
                finished = sum(all(f.exists() for f in job.results.values()) for job in jobs)
                if finished > reported:
                    advance(finished - reported)
                    reported = finished
        except KeyboardInterrupt:
            for task in tasks:
                task.cancel(check=False)
            raise
        for task, batch in zip(tasks, batches, strict=True):
            if (failure := task.exception()) is not None:
                for job in batch:
                    log_failure(job, f"{failure}\nThe cluster's task {task.job_id} did not finish.")


def _minutes(limit: object) -> int:
    """A time limit in any of SLURM's forms, as the minutes that submitit counts in.

    >>> [_minutes(limit) for limit in (90, "30:30", "12:00:00", "2-12", "1-0:30")]
    [90, 31, 720, 3600, 1470]
    """
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit))):
        raise InputError(f"slurm_time must be minutes, or such as 12:00:00 or 2-12, not {limit}.")
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _run_on_node(jobs: Sequence[Job], environment: Environment, paths: list[str]) -> None:
    """A cluster's task. It trains in a child, so that Lightning cannot take submitit's signals."""
    sys.path += [path for path in paths if path not in sys.path]
    # SLURM preempts with SIGTERM, which also stops the child's run, and then with the signal on
    # which submitit requeues. A task that ended between the two would never be requeued.
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    while True:
        run_jobs(jobs, [environment], lambda _count: None)
        if not terminated.is_set():
            return
        terminated.clear()
