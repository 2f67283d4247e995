"""Turns a workflow's `device` argument into a device that exists."""

import re
from typing import TypedDict

import torch

from dermadapt.errors import InputError

Device = str | torch.device
"""`auto`, `cpu`, `cuda`, `cuda:1` or `mps`, or such a `torch.device`."""


class TrainerDevice(TypedDict):
    """The arguments that put a Lightning `Trainer` on one device."""

    accelerator: str
    devices: int | list[int]


def choose_device(device: Device = "auto") -> torch.device:
    """The device to compute on. `auto` takes CUDA, then an Apple GPU, then the CPU.

    Raises:
        InputError: The name is unknown, or this machine has no such device.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [f"cuda:{number}" for number in range(gpus)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if device == "auto":
        return torch.device(present[0].partition(":")[0])
    chosen = parse_device(device)
    if (f"cuda:{chosen.index or 0}" if chosen.type == "cuda" else chosen.type) not in present:
        raise InputError(
            f"PyTorch finds no {chosen} device here. Choose from auto, {', '.join(present)}."
        )
    return chosen


def parse_device(device: Device) -> torch.device:
    """The named device, which may be on another machine."""
    if not re.fullmatch(r"cpu|mps(:0)?|cuda(:(0|[1-9]\d?))?", str(device)):
        raise InputError(
            f"device must be auto, cpu, mps, cuda or one GPU such as cuda:1, not {device}."
        )
    return torch.device(device)


def trainer_device(device: torch.device) -> TrainerDevice:
    """The `Trainer` arguments for this device.

    >>> trainer_device(torch.device("cuda:1"))
    {'accelerator': 'cuda', 'devices': [1]}
    """
    is_numbered = device.type == "cuda" and device.index is not None
    return {"accelerator": device.type, "devices": [device.index] if is_numbered else 1}
