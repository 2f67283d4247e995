"""Checkpoints as plain data: written whole, and read without running anything in them."""

import io
import pickle
import zipfile
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from torch import nn

from dermadapt.errors import InputError
from dermadapt.files import StrPath, existing, replacing
from dermadapt.model.backbones import Backbone
from dermadapt.model.encoder import build_encoder
from dermadapt.model.predictor import Predictor
from dermadapt.model.screen import Screen
from dermadapt.model.speed import BlankWeights
from dermadapt.model.views import check_views
from dermadapt.plain import plain
from dermadapt.reading.labels import Classes
from dermadapt.strategies import Neck

FORMAT = 2
# The `threshold_basis` of format 1, whose thresholds took no account of the target.
SOURCE_ONLY = "source only"
KEY = "dermadapt"
_WEIGHTS = "predictor."


def header(predictor: Predictor) -> dict[str, Any]:
    """What a checkpoint holds under `KEY`."""
    return {"format": FORMAT, **plain(predictor.describe())}


def save_predictor(path: StrPath, predictor: Predictor) -> None:
    """Write a checkpoint that predicts but does not resume."""
    weights = predictor.state_dict(prefix=_WEIGHTS)
    # Lightning's Trainer looks for its version in any checkpoint that it is given.
    version = {"pytorch-lightning_version": lightning.__version__}
    write_checkpoint(path, {KEY: header(predictor), "state_dict": weights, **version})


def write_checkpoint(path: StrPath, checkpoint: dict[str, Any]) -> None:
    """Write a checkpoint whole or not at all."""
    # Through memory, because torch reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with replacing(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def load_predictor(path: StrPath, own: Sequence[nn.Module] = ()) -> Predictor:
    """The predictor in a checkpoint file, ready to predict."""
    return restore_predictor(read_checkpoint(path, mmap=True), own).eval()


def read_checkpoint(path: StrPath, mmap: bool = False) -> dict[str, Any]:
    """A checkpoint's contents, or an error that says why it is not one of ours."""
    file = existing(path)
    if file.is_dir():
        raise InputError(f"{path} is a folder. Give the .ckpt file in it.")
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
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


def stored_header(checkpoint: Any, name: str = "The checkpoint") -> dict[str, Any]:
    """The header of a checkpoint whose format this release reads, in the current format."""
    stored = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{name} is not a dermadapt checkpoint. Give one from adapt or fit.")
    if stored["format"] > FORMAT:
        raise InputError(
            f"{name} has the newer format {stored['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade dermadapt."
        )
    return _from_format_1(stored) if stored["format"] == 1 else stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    positive = stored.get("positive")
    return {
        **stored,
        "detected": [] if positive is None else [positive],
        "threshold_basis": None if stored.get("threshold") is None else SOURCE_ONLY,
        "screen_components": None,
    }


def restore_predictor(checkpoint: dict[str, Any], own: Sequence[nn.Module] = ()) -> Predictor:
    """Rebuild a stored predictor offline. `own` has the user's own backbones, if it used any."""
    stored = stored_header(checkpoint)
    try:
        if stored["backbones"].count(None) > len(own):
            raise InputError(
                "This model was trained on your own backbone module. Load it from Python with "
                "DomainAdapter.load_from_checkpoint(path, backbone=module)."
            )
        modules = iter(own)
        backbones = [next(modules) if b is None else Backbone(**b) for b in stored["backbones"]]
        # The initial weights are overwritten, and drawing them must not move the user's generator.
        with torch.random.fork_rng(devices=[]), BlankWeights():
            encoder = build_encoder(
                backbones, False, stored["trainable_blocks"], stored["image_size"], check_cuts=False
            )
            classes = Classes(tuple(stored["classes"]), stored["positive"])
            neck, views = Neck(**stored["neck"]), check_views(stored["views"])
            predictor = Predictor(encoder, neck, classes, views)
        if components := stored["screen_components"]:
            predictor.screen = Screen(predictor.network.feature_width, components)
        weights = checkpoint["state_dict"].items()
        predictor.load_state_dict(
            {k.removeprefix(_WEIGHTS): v for k, v in weights if k.startswith(_WEIGHTS)}
        )
        predictor.detected, predictor.threshold = tuple(stored["detected"]), stored["threshold"]
        predictor.threshold_basis = stored["threshold_basis"]
        predictor.trained_on = frozenset(stored["trained_on"])
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The checkpoint does not fit the model it describes: {str(error)[:300]} "
            "If it used your own backbone, pass the same one. If not, copy the file again."
        ) from error
    return predictor
