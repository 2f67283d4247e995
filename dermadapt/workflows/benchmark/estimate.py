"""Estimates the time left by timing a few real steps."""

import time
from collections.abc import Sequence
from itertools import groupby

import torch
from lightning import Callback, LightningModule, Trainer

from dermadapt.model.adapter import DomainAdapter
from dermadapt.workflows.benchmark.runs import Job, Workbench
from dermadapt.workflows.training import train

_WARM_UP, _MOST_STEPS, _SECONDS = 2, 30, 3


def estimate_seconds(jobs: Sequence[Job], bench: Workbench) -> float:
    """The time that this machine needs to train these jobs one after another, roughly.

    One adapting job is timed for each backbone, and stands for all of that backbone's jobs.
    """
    total = 0.0
    for _, alike in groupby(jobs, lambda job: job.variant.backbone):
        group = list(alike)
        model, datas, settings = bench.assemble(group[-1])
        clock = _Clock()
        settings |= {"limit_val_batches": 0, "callbacks": [clock]}
        train(model, datas[0], **settings)
        total += len(group) * clock.seconds_for_run
    return total


class _Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.seconds_for_run = 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        assert isinstance(pl_module, DomainAdapter)
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(timed := self.times[_WARM_UP:]) < 2:
            return
        data, step = pl_module.data, (timed[-1] - timed[0]) / (len(timed) - 1)
        batches = pl_module.timeline.steps * trainer.accumulate_grad_batches
        # Scoring an image after each epoch costs about a third of training on it.
        scored = (len(data.splits.validation) + len(data.splits.predict)) / (6 * data.batch_size)
        self.seconds_for_run = step * batches * (1 + scored / trainer.num_training_batches)
        trainer.should_stop = len(timed) > _MOST_STEPS or timed[-1] - timed[0] > _SECONDS
