"""Spreads jobs over this machine's cores or GPUs, or over a cluster."""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch
from loky import ProcessPoolExecutor

from dermadapt.errors import InputError, missing_extra, short_list
from dermadapt.progress import Advance
from dermadapt.threads import usable_cores
from dermadapt.workflows.benchmark.runs import Job, log_failure, run_in_worker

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
    parameters: dict[str, Any]
    gpus: int

    @classmethod
    def of(cls, section: dict[str, Any], is_light: bool, device: torch.device) -> "Executor":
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
            self._run_here(jobs, advance)
        else:
            self._submit(jobs, logs, advance)

    def _run_here(self, jobs: Sequence[Job], advance: Advance) -> None:
        waiting: SimpleQueue[Job] = SimpleQueue()
        for job in jobs:
            waiting.put(job)
        slots = [_Slot(self._environment(number)) for number in range(min(self.workers, len(jobs)))]
        with ThreadPoolExecutor(len(slots)) as threads:
            try:
                for done in [threads.submit(slot.drain, waiting, advance) for slot in slots]:
                    done.result()
            finally:
                for slot in slots:
                    slot.close()

    def _environment(self, number: int) -> dict[str, str]:
        threads = str(max(1, usable_cores() // self.workers))
        environment = {f"{name}_NUM_THREADS": threads for name in ("OMP", "MKL", "OPENBLAS")}
        if gpus := self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number % gpus]
        return environment

    def _submit(self, jobs: Sequence[Job], logs: Path, advance: Advance) -> None:
        import submitit

        try:
            executor = submitit.AutoExecutor(logs, cluster=self.cluster)
            executor.update_parameters(**{"timeout_min": 24 * 60, **self.parameters})
        except (AssertionError, NameError, RuntimeError, ValueError) as error:
            raise InputError(f"submitit refuses the executor section: {error}") from error
        shares = [jobs[start :: self.workers] for start in range(min(self.workers, len(jobs)))]
        try:
            tasks = executor.map_array(partial(_run_on_node, paths=sys.path), shares)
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
        for task, share in zip(tasks, shares, strict=True):
            if (failure := task.exception()) is not None:
                for job in share:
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


def _run_on_node(jobs: Sequence[Job], paths: list[str]) -> None:
    sys.path += [path for path in paths if path not in sys.path]
    run_in_worker(jobs)


class _Slot:
    """One worker process, which is replaced if a job kills it."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment, self.closed = environment, False
        self.process = self._start()

    def _start(self) -> Any:
        return ProcessPoolExecutor(
            1, env=self.environment, initializer=_follow, initargs=[os.getpid()]
        )

    def drain(self, waiting: "SimpleQueue[Job]", advance: Advance) -> None:
        while not self.closed:
            try:
                job = waiting.get_nowait()
            except Empty:
                return
            try:
                self.process.submit(run_in_worker, [job]).result()
            except BrokenExecutor as error:
                if self.closed:
                    return
                log_failure(job, f"{error}\nThe run's process died, perhaps for lack of memory.")
                self.process = self._start()
            advance(1)

    def close(self) -> None:
        self.closed = True
        self.process.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """End this worker when the benchmark does, even if that is killed outright."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
