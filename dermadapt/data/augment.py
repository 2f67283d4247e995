"""Seeded albumentations for training, and the centre crop for scoring."""

import random
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from dermadapt.errors import InputError
from dermadapt.process import environment_variable

# A transform, a list of them, or the same as `class_path` and `init_args` entries. Its classes
# cannot be named here, since albumentations must not be imported before `Augmenter` does it.
Transforms: TypeAlias = Any


def stored_side(image_size: int) -> int:
    """The side to resize to before cropping `image_size`: 256 for 224, as in the study."""
    return image_size * 8 // 7


def centre_crop(images: Tensor, size: int) -> Tensor:
    """The middle `size` pixels of square images, shape (n, 3, side, side)."""
    start = (images.shape[-1] - size) // 2
    return images[..., start : start + size, start : start + size]


class Augmenter:
    """Applies a transform as a function of an image and a seed."""

    def __init__(self, transform: Transforms, size: int) -> None:
        # Importing albumentations otherwise asks PyPI for updates.
        with environment_variable("NO_ALBUMENTATIONS_UPDATE", "1"):
            albumentations = import_module("albumentations")
        if transform is None:
            transform = [
                albumentations.RandomResizedCrop((size, size)),
                albumentations.HorizontalFlip(),
            ]
        self.size = size
        try:
            built = _instantiate(transform, albumentations)
            if not isinstance(built, albumentations.Compose):
                built = albumentations.Compose(built if isinstance(built, list) else [built])
            self.transform = built
            # One trial, so that a wrong transform fails before training and outside a worker.
            self(np.zeros((stored_side(size), stored_side(size), 3), np.uint8), 0)
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            raise InputError(
                f"The augmentation cannot be used: {error} Give albumentations transforms, "
                "or entries with a class_path and init_args."
            ) from error

    def __reduce__(self) -> tuple[object, ...]:
        # A spawned worker must import albumentations our way before it unpickles a transform.
        return Augmenter, (None, self.size), {"transform": self.transform}

    def __call__(self, image: NDArray[np.uint8], seed: int) -> NDArray[np.uint8]:
        # Not `set_random_seed`, which starts every transform on the same random numbers.
        self.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        result = self.transform(image=image.copy())["image"]
        if not isinstance(result, np.ndarray) or result.dtype != np.uint8:
            raise InputError(
                "It must return uint8 pixels. Leave out Normalize and ToTensorV2: "
                "the network normalises."
            )
        if result.shape[:2] != (self.size, self.size):
            resized = Image.fromarray(result).resize((self.size,) * 2, Image.Resampling.BILINEAR)
            return np.asarray(resized)
        return result


def _instantiate(config: Transforms, albumentations: ModuleType) -> Transforms:
    """Build the transforms that YAML describes, at any depth."""
    if isinstance(config, list):
        return [_instantiate(item, albumentations) for item in config]
    if not (isinstance(config, dict) and "class_path" in config):
        return config
    module, _, name = config["class_path"].rpartition(".")
    arguments = {k: _instantiate(v, albumentations) for k, v in config.get("init_args", {}).items()}
    return getattr(import_module(module) if module else albumentations, name)(**arguments)
