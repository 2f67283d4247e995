"""Runs the one training loop from inside a workflow, without logs, checkpoints or chatter."""

import logging
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment

from dermadapt.data.datamodule import DomainDataModule
from dermadapt.model.adapter import DomainAdapter
from dermadapt.process import environment_variable
from dermadapt.progress import LOGGER, Advance

_BARE = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def train(
    model: DomainAdapter,
    data: DomainDataModule,
    advance: Advance | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Trainer:
    """Fit a model, calling `advance` for each batch. `settings` go to the Trainer."""
    # In a SLURM job with any other name, Lightning resumes whatever hpc_ckpt_*.ckpt it finds.
    with quietly(), interruptible(), environment_variable("SLURM_JOB_NAME", "interactive"):
        counting = [] if advance is None else [_Counting(advance)]
        # One process, which Lightning must not take for a rank of the SLURM job that it runs in.
        settings = {**_BARE, "plugins": LightningEnvironment(), **settings}
        trainer = Trainer(**settings, callbacks=[*callbacks, *counting])
        trainer.fit(model, data)
    return trainer


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C through. Lightning turns it into an exit with status 1, and then ignores it."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


@contextmanager
def quietly(*more: str) -> Iterator[None]:
    """Hold back the messages and advice that every single run would repeat."""
    loggers = map(logging.getLogger, ("lightning.pytorch", LOGGER, *more))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class _Counting(Callback):
    def __init__(self, advance: Advance) -> None:
        self.advance = advance

    def on_train_batch_end(self, *_args: object, **_kwargs: object) -> None:
        self.advance(1)
