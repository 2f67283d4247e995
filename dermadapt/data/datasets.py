"""Turns the user's own `Dataset` into image files, so that it takes the same road as any domain."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from dermadapt.cache import Shelf
from dermadapt.data.decoding import as_rgb
from dermadapt.data.vocabulary import class_name
from dermadapt.errors import InputError
from dermadapt.files import replacing
from dermadapt.progress import track

_LONGEST_SIDE = 1024


def dataset_rows(dataset: Any) -> pd.DataFrame:
    """Read each item once: an image, an `(image, label)` pair, or a dict with those two keys."""
    names = getattr(dataset, "classes", None)
    rows = []
    for index in track(range(len(dataset)), "Reading the dataset", len(dataset)):
        item = dataset[index]
        if isinstance(item, tuple | list):
            item = dict(zip(["image", "label"], item, strict=False))
        elif not isinstance(item, Mapping):
            item = {"image": item}
        if "image" not in item:
            raise InputError(f"Item {index} of the dataset needs the key 'image'.")
        image, label = item["image"], item.get("label")
        label = label.item() if hasattr(label, "item") else label
        if isinstance(label, int):
            label = None if label < 0 else names[label] if names is not None else label
        is_file = isinstance(image, str | os.PathLike)
        rows.append(
            {
                "image": str(image if is_file else index),
                "label": "" if label is None else class_name(label),
                "lesion": str(item.get("lesion_id", "")),
                "patient": str(item.get("patient_id", "")),
                "path": os.path.abspath(image) if is_file else _store(_as_image(image, index)),
            }
        )
    return pd.DataFrame(rows, columns=["image", "label", "lesion", "patient", "path"], dtype=object)


def _as_image(image: Any, index: int) -> Image.Image:
    if isinstance(image, Image.Image):
        return as_rgb(image)
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 or array.ndim not in (2, 3):
        raise InputError(
            f"Item {index} of the dataset is not an image. Yield a PIL image, or an array of uint8 "
            "or of floats from 0 to 1. Do not normalise it: the network does."
        )
    return as_rgb(Image.fromarray(array.squeeze(2) if array.shape[2:] == (1,) else array))


def _store(image: Image.Image) -> str:
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    shelf = Shelf("datasets")
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    with shelf.writing(), replacing(shelf.folder / f"{digest}.bmp") as scratch:
        scratch.touch(mode=0o600)
        image.save(scratch, "BMP")
    return str(shelf.folder / f"{digest}.bmp")
