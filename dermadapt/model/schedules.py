"""The run's length, its phases, and the learning rate along them."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning import Trainer

from dermadapt.errors import InputError
from dermadapt.strategies import Phase

# What the commands train for when no length is given.
STUDY_EPOCHS = 20


def inverse_decay(progress: float) -> float:
    """The study's schedule. Over its 20,000 steps this is (1 + 0.001 * step) ** -0.75."""
    return math.pow(1 + 20 * progress, -0.75)


def cosine(progress: float) -> float:
    """Half a cosine from 1 to 0, after a linear rise over the first twentieth."""
    return min(1.0, 0.1 + 18 * progress) * (1 + math.cos(math.pi * progress)) / 2


def constant(progress: float) -> float:
    """No decay."""
    return 1.0


def check_length_is_stated(trainer: Trainer) -> None:
    """Refuse a run without an end, since schedules and phases are fractions of the whole."""
    if trainer.max_epochs in (None, -1) and trainer.max_steps == -1:
        raise InputError(
            "The run has no length, and schedules scale with it. "
            "Set max_epochs or max_steps on the Trainer: the study used 20 epochs."
        )


def run_length(trainer: Trainer, batches_per_epoch: int) -> int:
    """The optimiser steps in a run.

    Worked out from the limits, since Lightning's own estimate starts the loader.
    """
    limit = trainer.limit_train_batches
    batches = min(
        batches_per_epoch, limit if isinstance(limit, int) else int(batches_per_epoch * limit)
    )
    by_epochs = (trainer.max_epochs or 0) * math.ceil(batches / trainer.accumulate_grad_batches)
    return min((steps for steps in (trainer.max_steps, by_epochs) if steps > 0), default=1)


class Position(NamedTuple):
    """Where a step is in the run."""

    phase: Phase
    progress: float
    is_first: bool


class Timeline:
    """Lays phases over a number of steps."""

    def __init__(self, phases: Sequence[Phase], steps: int) -> None:
        self.steps, ends = steps, [0]
        for number, done in enumerate(accumulate(phase.share for phase in phases)):
            # However short the run, a phase that has a share gets a step while there are any.
            ends.append(min(steps, max(round(done * steps), ends[-1] + (phases[number].share > 0))))
        spans = zip(phases, pairwise(ends), strict=True)
        self.spans = [(phase, start, end) for phase, (start, end) in spans if end > start]

    def at(self, step: int) -> Position:
        """The phase of a step, and the fraction of that phase that came before it."""
        phase, start, end = next((s for s in self.spans if step < s[2]), self.spans[-1])
        return Position(phase, min(1.0, (step - start) / (end - start)), step == start)

    def lr_factor(self, step: int, schedule: Callable[[float], float]) -> float:
        """The factor on the learning rate at a step. The schedule restarts in each phase."""
        phase, progress, _ = self.at(step)
        return float(phase.rate * schedule(progress))
