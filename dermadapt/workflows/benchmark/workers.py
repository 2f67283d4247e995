"""Runs jobs in worker processes on this machine, each with its own cores and GPU."""

import multiprocessing
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from queue import Empty, SimpleQueue

import torch
from loky import ProcessPoolExecutor

from dermadapt.progress import Advance
from dermadapt.threads import usable_cores
from dermadapt.workflows.benchmark.runs import Job, log_failure, run_in_worker

Environment = dict[str, str]
_THREAD_LIMITS = [
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
]


def divide_machine(workers: int, gpus: int) -> list[Environment]:
    """Environment variables that give each worker an equal number of cores, and one GPU."""
    cores = max(1, usable_cores() // workers)
    # Torch's count follows OMP_NUM_THREADS, so a lower limit that the user has set still holds.
    threads = min(cores, torch.get_num_threads())
    limits = {**dict.fromkeys(_THREAD_LIMITS, str(threads)), "LOKY_MAX_CPU_COUNT": str(cores)}
    if not gpus:
        return [limits] * workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return [{**limits, "CUDA_VISIBLE_DEVICES": visible[n % gpus]} for n in range(workers)]


def run_jobs(jobs: Sequence[Job], environments: Sequence[Environment], advance: Advance) -> None:
    """Start a worker in each environment. Return once every job has a result or a failure log."""
    waiting: SimpleQueue[Job] = SimpleQueue()
    for job in jobs:
        waiting.put(job)
    workers = [_Worker(environment) for environment in environments[: len(jobs)]]
    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            for done in [threads.submit(worker.drain, waiting, advance) for worker in workers]:
                done.result()
        finally:
            for worker in workers:
                worker.close()


class _Worker:
    """One process, which is replaced if a job kills it."""

    def __init__(self, environment: Environment) -> None:
        self.environment, self.closed = environment, False
        self.process = self._start()

    def _start(self) -> ProcessPoolExecutor:
        arguments = [os.getpid(), multiprocessing.get_start_method(allow_none=True)]
        return ProcessPoolExecutor(1, env=self.environment, initializer=_set_up, initargs=arguments)

    def drain(self, waiting: "SimpleQueue[Job]", advance: Advance) -> None:
        while not self.closed:
            try:
                job = waiting.get_nowait()
            except Empty:
                return
            try:
                self.process.submit(run_in_worker, [job]).result()
            except SystemExit:  # Lightning's answer to SIGTERM.
                log_failure(job, "The run was told to stop before it had finished.")
            except BrokenExecutor as error:
                if self.closed:
                    return
                log_failure(job, f"{error}\nThe run's process died, perhaps for lack of memory.")
                self.process = self._start()
            advance(1)

    def close(self) -> None:
        self.closed = True
        self.process.shutdown(kill_workers=True)


def _set_up(parent: int, start_method: str | None) -> None:
    # Loky makes its own start method the default, and a DataLoader's workers cannot use that.
    multiprocessing.set_start_method(start_method, force=True)
    if os.name == "posix":
        threading.Thread(target=_exit_with, args=[parent], daemon=True).start()


def _exit_with(parent: int) -> None:
    """End this worker when the benchmark ends, even if that is killed outright."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
