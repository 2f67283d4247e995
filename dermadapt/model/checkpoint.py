"""Checkpoints as plain data: written whole, and read without running anything in them."""

import io
import os
import pickle
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import IO, Any, TypeAlias

import lightning
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn

from dermadapt.errors import InputError, short_list
from dermadapt.files import StrPath, existing, replacing
from dermadapt.model.backbones import Backbone
from dermadapt.model.encoder import Encoder
from dermadapt.model.migration import upgrade_header, upgrade_weights
from dermadapt.model.predictor import Predictor
from dermadapt.model.speed import BlankWeights
from dermadapt.plain import plain
from dermadapt.reading.labels import Classes
from dermadapt.strategies import Neck

FORMAT = 2
KEY = "dermadapt"
_WEIGHTS = "predictor."

# Whatever a file held. Each reader checks what it takes.
Checkpoint: TypeAlias = dict[str, Any]
MapLocation: TypeAlias = (
    str
    | torch.device
    | dict[str, str]
    | Callable[[torch.UntypedStorage, str], torch.UntypedStorage | None]
    | None
)


def header(predictor: Predictor) -> Checkpoint:
    """What a checkpoint holds under `KEY`."""
    return {"format": FORMAT, **plain(predictor.describe())}


def save_predictor(path: StrPath, predictor: Predictor) -> None:
    """Write a checkpoint that predicts but does not resume.

    Args:
        path: The file, which is written whole or not at all.
        predictor: The model.
    """
    weights = predictor.state_dict(prefix=_WEIGHTS)
    # Lightning's Trainer looks for its version in any checkpoint that it is given.
    version = {"pytorch-lightning_version": lightning.__version__}
    write_checkpoint(path, {KEY: header(predictor), "state_dict": weights, **version})


def write_checkpoint(path: StrPath, checkpoint: Checkpoint) -> None:
    """Write a checkpoint whole or not at all."""
    # Through memory, because torch reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with replacing(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def load_predictor(
    path: StrPath | IO[bytes],
    own: Sequence[nn.Module] = (),
    map_location: MapLocation = None,
    strict: bool = True,
) -> Predictor:
    """Load the model in a checkpoint, offline.

    Args:
        path: A checkpoint from `fit` or `adapt`, as a path, a URL or an open file.
        own: If the model was trained on your own backbone modules, ones of the same shapes.
        map_location: The device, in any form that `torch.load` takes. By default, the CPU.
        strict: If false, missing and unexpected weights give a warning and not an error.

    Returns:
        The predictor, in evaluation mode.
    """
    if isinstance(map_location, str | torch.device | None):
        checkpoint, device = read_checkpoint(path, mmap=True), map_location or "cpu"
    else:
        checkpoint = read_checkpoint(path, map_location=map_location)
        device = checkpoint["state_dict"][f"{_WEIGHTS}scale"].device
    return restore_predictor(checkpoint, own, strict).to(device).eval()


def read_checkpoint(
    path: StrPath | IO[bytes], mmap: bool = False, map_location: MapLocation = None
) -> Checkpoint:
    """A checkpoint's contents, or an error that says why it is not one of ours."""
    file: StrPath | IO[bytes]
    if not isinstance(path, str | os.PathLike):
        file = io.BytesIO(path.read())
    elif "://" in str(path):
        file = io.BytesIO(get_filesystem(str(path)).cat_file(path))
    elif (file := existing(path)).is_dir():
        raise InputError(f"{path} is a folder. Give the .ckpt file in it.")
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError
        if isinstance(file, io.BytesIO):
            mmap = False
            file.seek(0)
        checkpoint = torch.load(file, map_location or "cpu", weights_only=True, mmap=mmap)  # type: ignore[arg-type]
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds Python objects, which could run code, so it was not loaded. "
            "Give a checkpoint that dermadapt wrote."
        ) from error
    except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a checkpoint. Copy it again, or train again."
        ) from error
    stored_header(checkpoint, str(path))
    return dict(checkpoint)


def stored_header(checkpoint: Checkpoint, name: str = "The checkpoint") -> Checkpoint:
    """The header of a checkpoint whose format this release reads, with all of today's entries."""
    stored = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{name} is not a dermadapt checkpoint. Give one from adapt or fit.")
    if stored["format"] > FORMAT:
        raise InputError(
            f"{name} has the newer format {stored['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade dermadapt."
        )
    if stored["format"] == 1:
        return upgrade_header(stored, checkpoint.get("state_dict", ()))
    return stored


def stored_weights(
    checkpoint: Checkpoint, predictor: Predictor, wanted: Collection[str] = ()
) -> Mapping[str, Tensor]:
    """A checkpoint's state dict under today's keys. `upgrade_weights` explains the arguments."""
    weights: Mapping[str, Tensor] = checkpoint["state_dict"]
    if checkpoint[KEY]["format"] == 1:
        return upgrade_weights(weights, predictor.network.encoder, wanted)
    return weights


def restore_predictor(
    checkpoint: Checkpoint, own: Sequence[nn.Module] = (), strict: bool = True
) -> Predictor:
    """The predictor in a checkpoint that was read. `load_predictor` explains the arguments."""
    with _explaining_misfits():
        predictor = blank_predictor(stored_header(checkpoint), own, draw_weights=not strict)
        weights = stored_weights(checkpoint, predictor).items()
        own_weights = {k.removeprefix(_WEIGHTS): v for k, v in weights if k.startswith(_WEIGHTS)}
        missing, unexpected = predictor.load_state_dict(own_weights, strict)
    if missing or unexpected:
        warnings.warn(
            f"The checkpoint lacks [{short_list(missing)}], which stay untrained, and has no use "
            f"for [{short_list(unexpected)}].",
            stacklevel=2,
        )
    return predictor


def blank_predictor(
    stored: Checkpoint, own: Sequence[nn.Module], draw_weights: bool = False
) -> Predictor:
    """The predictor that a header describes, ready to load its weights."""
    if stored["backbones"].count(None) > len(own):
        raise InputError(
            "This model was trained on your own backbone module. Load it from Python with "
            "DomainAdapter.load_from_checkpoint(path, backbone=module)."
        )
    modules = iter(own)
    backbones = [next(modules) if b is None else Backbone(**b) for b in stored["backbones"]]
    options = {key: stored[key] for key in ("trainable_blocks", "image_size", "class_token_only")}
    classes = Classes(tuple(stored["classes"]), stored["positive"])
    # Drawing initial weights must not move the user's generator.
    with torch.random.fork_rng(devices=[]), nullcontext() if draw_weights else BlankWeights():
        encoder = Encoder(backbones, False, check_cuts=False, **options)
        predictor = Predictor(encoder, classes, Neck(**stored["neck"]), stored["views"])
    predictor.adopt(stored)
    return predictor


@contextmanager
def _explaining_misfits() -> Iterator[None]:
    try:
        yield
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The checkpoint does not fit the model it describes: {str(error)[:300]} "
            "If it used your own backbone, pass the same one. If not, copy the file again."
        ) from error


def use_whole_writes(trainer: lightning.Trainer) -> None:
    """Have a Trainer write and read its checkpoints as this module does, unless it has its own."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = _WholeCheckpoints()


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning moves a checkpoint in from the temporary folder, which across disks is a copy."""

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: StrPath, storage_options: object = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, str(path), storage_options)
        else:
            write_checkpoint(path, checkpoint)

    def load_checkpoint(
        self, path: StrPath, map_location: object = None, weights_only: bool | None = None
    ) -> Checkpoint:
        if weights_only is False:
            return super().load_checkpoint(str(path), weights_only=False)
        return read_checkpoint(path)
