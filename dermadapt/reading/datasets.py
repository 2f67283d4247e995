"""Turns the user's own `Dataset` into image files, so that it is read like any other domain."""

import hashlib
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeGuard

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset

from dermadapt.cache import CacheFolder
from dermadapt.errors import InputError, short_list
from dermadapt.files import replacing
from dermadapt.progress import track
from dermadapt.reading.decoding import as_rgb
from dermadapt.reading.diagnoses import class_name
from dermadapt.reading.vocabulary import KNOWN, column_name, identifiers, map_distinct, spelling

_LONGEST_SIDE = 1024
_NAME_ATTRIBUTES = ("classes", "class_names", "CLASSES", "idx_to_class", "id2label")


class MapStyleDataset(Protocol):
    """Anything that has a length and can be indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def is_dataset(given: object) -> TypeGuard[MapStyleDataset]:
    """Whether an object has a length and can be indexed."""
    return hasattr(given, "__getitem__") and hasattr(given, "__len__")


def dataset_rows(dataset: MapStyleDataset) -> pd.DataFrame:
    """Read each item once: an image, an `(image, label)` pair, or a dict with those two keys."""
    rows, labels = [], []
    for index in track(range(len(dataset)), "Reading the dataset", len(dataset)):
        item = _fields(dataset[index], index)
        image = item["image"]
        if isinstance(image, str | os.PathLike):
            name, path = str(image), os.path.abspath(image)
        else:
            name, path = str(index), _store(_as_image(image, index))
        rows.append((name, path, _id(item, "lesion"), _id(item, "patient")))
        labels.append(_label(item.get("label"), index))
    table = pd.DataFrame(rows, columns=["image", "path", "lesion", "patient"], dtype=object)
    named = pd.Series(_named(dataset, labels), dtype=object)
    return table.assign(
        given_label=map_distinct(named, spelling),
        label=map_distinct(named, class_name),
        lesion=identifiers(table["lesion"]),
        patient=identifiers(table["patient"]),
    )


def _fields(item: object, index: int) -> dict[str, object]:
    if isinstance(item, tuple | list):
        return dict(zip(["image", "label"], item, strict=False))
    if not isinstance(item, Mapping):
        return {"image": item}
    fields = {column_name(key): value for key, value in item.items()}
    if "image" not in fields:
        raise InputError(f"Item {index} of the dataset needs the key 'image'.")
    return fields


def _plain(value: object) -> object:
    """A tensor's, array's or NumPy scalar's value in Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _id(item: dict[str, object], role: str) -> str:
    value = _plain(next((item[key] for key in KNOWN["columns"][role] if key in item), None))
    return "" if value is None else str(value)


def _label(given: object, index: int) -> int | str:
    """A class number, or else the label's text."""
    label = _plain(given)
    while isinstance(label, list | tuple) and len(label) == 1:
        label = _plain(label[0])
    if isinstance(label, list | tuple) and all(mark in (0, 1) for mark in label) and sum(label) < 2:
        return label.index(1) if 1 in label else ""
    if isinstance(label, list | tuple | Mapping | Image.Image):
        raise InputError(
            f"The label of item {index} of the dataset is not one class. Yield a class's number, "
            "its name, or a one-hot vector with a single 1."
        )
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if isinstance(label, int):
        return "" if label < 0 else label
    return "" if label is None else str(label)


def _named(dataset: MapStyleDataset, labels: list[int | str]) -> list[str]:
    """The labels as text. Numbers take the class names of the dataset that they come from."""
    origins = {n: _origin(dataset, n) for n, label in enumerate(labels) if isinstance(label, int)}
    # For each dataset inside, the pairs of an item's number there and the label that came out.
    pairs: dict[int, set[tuple[int, int | str]]] = defaultdict(set)
    for index, (origin, at) in origins.items():
        if (listed := _listed_label(origin, at)) is not None:
            pairs[id(origin)].add((listed, labels[index]))
    for origin in {id(origin): origin for origin, _ in origins.values()}.values():
        if len(dict(pairs[id(origin)])) < len(pairs[id(origin)]):  # The items were reordered.
            raise _unnamed_labels(dataset, _class_names(origin))
    # After a `target_transform` or a wrapper has changed the numbers, the names no longer fit.
    renumbered = {key for key, found in pairs.items() if any(a != b for a, b in found)}
    named = list(map(str, labels))
    for index, (origin, _) in origins.items():
        if (names := _class_names(origin)) and id(origin) not in renumbered:
            if (number := int(labels[index])) >= len(names):
                raise InputError(
                    f"Item {index} of the dataset has the label {number}, but its classes are "
                    f"only {short_list(names)}. Number them from 0."
                )
            named[index] = str(names[number])
    return named


def _class_names(dataset: object) -> Sequence[object]:
    features = getattr(dataset, "features", None)
    feature = features.get("label") if isinstance(features, Mapping) else None
    stated = [getattr(dataset, attribute, None) for attribute in _NAME_ATTRIBUTES]
    for names in (*stated, getattr(feature, "names", None)):
        if isinstance(names, Mapping) and set(names) == set(range(len(names))):
            return [names[number] for number in range(len(names))]
        if isinstance(plain := _plain(names), list | tuple):
            return plain
    numbers = getattr(dataset, "class_to_idx", None) or {}
    return sorted(numbers, key=numbers.__getitem__)


def _origin(dataset: object, index: int) -> tuple[object, int]:
    """The dataset that an item comes from, inside any `Subset`, `ConcatDataset` or wrapper."""
    if _class_names(dataset):
        return dataset, index
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _origin(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    for inner in getattr(dataset, "__dict__", {}).values():
        if is_dataset(inner) and (isinstance(inner, Dataset) or _class_names(inner)):
            if hasattr(dataset, "indices"):
                return _origin(inner, int(dataset.indices[index]))
            if is_dataset(dataset) and len(dataset) == len(inner):
                return _origin(inner, index)
            if names := _class_names(_origin(inner, 0)[0]):
                raise _unnamed_labels(dataset, names)
    return dataset, index


def _unnamed_labels(wrapper: object, names: Sequence[object]) -> InputError:
    return InputError(
        f"{type(wrapper).__name__} wraps a dataset of {short_list(names)}, but does not say which "
        "label is which. Give it the attribute `classes`: a name for each number."
    )


def _listed_label(origin: object, index: int) -> int | None:
    """The label that a torchvision dataset's `targets` list for an item."""
    targets = getattr(origin, "targets", None)
    if not (hasattr(origin, "class_to_idx") and is_dataset(targets) and index < len(targets)):
        return None
    listed = _plain(targets[index])
    return listed if isinstance(listed, int) and listed >= 0 else None


def _as_image(image: object, index: int) -> Image.Image:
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
    store = CacheFolder("datasets")
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    with store.writing(), replacing(store.folder / f"{digest}.bmp") as scratch:
        scratch.touch(mode=0o600)
        image.save(scratch, "BMP")
    return str(store.folder / f"{digest}.bmp")
