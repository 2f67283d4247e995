"""Lists the pictures below a folder, and reads classes, lesions and patients from its folders."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import pandas as pd

from dermadapt.errors import counted, short_list
from dermadapt.files import StrPath
from dermadapt.reading.diagnoses import MELANOMA, NEVUS, class_name, only_mentions_diagnosis
from dermadapt.reading.formats import is_clutter, is_picture
from dermadapt.reading.masks import find_masks
from dermadapt.reading.other_formats import remedies
from dermadapt.reading.vocabulary import KNOWN, any_of, map_distinct, spelling, words

_FOLDERS = {role: any_of(patterns) for role, patterns in KNOWN["folders"].items()}
_OF_IMAGES = r"(?: (?:images?|photos?|pictures))?"
_DERMOSCOPY = any_of(f"{name}{_OF_IMAGES}" for name in KNOWN["wording"]["dermoscopy"])
_OTHER_IMAGE_TYPES = any_of(f"{n}{_OF_IMAGES}" for n in KNOWN["wording"]["other_image_types"])
_SPLIT_WORDS = any_of(KNOWN["wording"]["split_words"])
_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_FEWEST_NUMBERED_PATIENTS = 5
_KNOWN_CLASSES = {MELANOMA, NEVUS, "benign", "malignant", *KNOWN["one_hot"]["classes"]}


def as_folders(images: StrPath | Sequence[StrPath] | None) -> list[Path]:
    """None, one or several folders, as a list."""
    listed = [images] if isinstance(images, str | os.PathLike) else images or []
    return [Path(folder).expanduser() for folder in listed]


def walk(folder: Path, skip_unreadable: bool = False) -> Iterator[str]:
    """The visible files below a folder, in order, as relative paths with forward slashes."""

    def fail(error: OSError) -> None:
        if not skip_unreadable:
            raise error

    seen = set()
    for here, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(here)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        prefix = "".join(f"{part}/" for part in Path(here).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(names) if not name.startswith("."))


def photographs(folder: Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """The dermoscopic photographs among a folder's files, and notes that count the others."""
    paths = {name: os.path.join(folder, name) for name in files}
    pictures = {name: path for name, path in paths.items() if is_picture(path)}
    unread = [name for name in files if name not in pictures and not is_clutter(name)]
    mask_paths = find_masks(list(pictures.values()))
    masks = [name for name, path in pictures.items() if path in mask_paths]
    kept = [name for name, path in pictures.items() if path not in mask_paths]
    other_types = _other_image_types(kept)

    notes = []
    if unread:
        advice = [] if kept else remedies(paths[name] for name in unread)
        left_out = (
            f"{counted(len(unread), 'file')} in other formats left out: {short_list(unread)}."
        )
        notes.append(" ".join([left_out, *advice]))
    if masks:
        notes.append(f"{counted(len(masks), 'mask')} left out: {short_list(masks)}.")
    if other_types:
        left_out = f"{counted(len(other_types), 'image')} left out as not dermoscopic"
        notes.append(f"{left_out}: {short_list(other_types)}.")
    return [name for name in kept if name not in other_types], notes


def folder_rows(folder: Path, names: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """A domain's rows for these pictures below a folder, and a note if splits were pooled."""
    root = folder.resolve()
    parents = pd.Series([name.rpartition("/")[0] for name in names], dtype=object)
    classes = _class_folders(list(parents.unique()))
    labels = parents.map(classes).astype(object)
    rows = pd.DataFrame(
        {
            "image": list(names),
            "given_label": map_distinct(labels, spelling),
            "label": map_distinct(labels, class_name),
            "lesion": map_distinct(parents, _lesion),
            "patient": parents.map(_patients(classes)).astype(object),
            "path": [str(root / name) for name in names],
        },
        dtype=object,
    )
    tops = dict.fromkeys(parent.split("/")[0] for parent in classes if parent)
    pooled = [top for top in tops if _is("splits", top)]
    note = f"The folders {short_list(pooled)} are not classes, and are read together."
    return rows, [note] if len(pooled) > 1 else []


def _is(role: str, folder: str) -> bool:
    return _FOLDERS[role].fullmatch(words(folder)) is not None


def _class_folders(parents: list[str]) -> dict[str, str]:
    """For each path of folders, the one that names its class, or empty text."""

    def may_be_class(name: str) -> bool:
        is_type = _DERMOSCOPY.fullmatch(words(name))
        return bool(name) and not is_type and not any(_is(role, name) for role in _FOLDERS)

    renamed = _without_split_words({name for parent in parents for name in parent.split("/")})
    paths = [[renamed.get(name, name) for name in parent.split("/")] for parent in parents]
    paths = [list(filter(may_be_class, path)) for path in paths]
    # A folder that holds everything, such as `melanoma_study`, is a title.
    titles = {
        n for n in (paths or [[]])[0] if only_mentions_diagnosis(n) and all(n in p for p in paths)
    }
    paths = [[name for name in path if name not in titles] for path in paths]
    levels = [{p[n] for p in paths if len(p) > n} for n in range(max(map(len, paths), default=0))]
    # Clinics or years may lie above the classes.
    several = [n for n, names in enumerate(levels) if len(names) > 1]
    known = [n for n, names in enumerate(levels) if _KNOWN_CLASSES & set(map(class_name, names))]
    level = ([n for n in known if n in several] or known or several or [0])[0]
    classes = {class_name(path[level]) for path in paths if len(path) > level} - {""}
    # A folder beside the classes that holds them again, as in `clinic_b/melanoma`, is no class.
    holders = {
        path[level]
        for path in paths
        for below in path[level + 1 :]
        if class_name(below) in classes - {class_name(path[level])} and not below.isdigit()
    }
    holders = {name for name in holders if class_name(name) not in _KNOWN_CLASSES}

    def class_folder(path: list[str]) -> str:
        if len(path) <= level:
            return _known_class(path)
        if path[level] not in holders:
            return path[level]
        below = path[level + 1 :]
        return next((name for name in below if class_name(name) in classes), [*below, ""][0])

    return {parent: class_folder(path) for parent, path in zip(parents, paths, strict=True)}


def _without_split_words(names: set[str]) -> dict[str, str]:
    """What is left of names such as `train_mel`: a known class, or else empty text.

    A single such name among the folders may be a class, such as `patch test`, and is left alone.
    """
    rest = {
        n: _SPLIT_WORDS.sub("", words(n)).strip() for n in names if _SPLIT_WORDS.search(words(n))
    }
    if len(rest) < 2:
        return {}
    return {name: left if class_name(left) in _KNOWN_CLASSES else "" for name, left in rest.items()}


def _known_class(path: list[str]) -> str:
    return next((name for name in path if class_name(name) in _KNOWN_CLASSES), "")


def _lesion(parent: str) -> str:
    parts = parent.split("/")
    at = next((n for n, name in enumerate(parts) if _is("lesion", name)), None)
    # With the folders above it, since each class or patient may count its lesions from 1.
    return "" if at is None else "/".join(p for p in parts[: at + 1] if not _is("splits", p))


def _patients(classes: dict[str, str]) -> dict[str, str]:
    """For each path of folders, the one that names its patient, in one spelling for each."""
    below_class = {
        p: f"/{p}".partition(f"/{name}/")[2].split("/")[0] for p, name in classes.items()
    }
    numbers = {
        n for n in below_class.values() if n.isdigit() and len(n) > 2 and not _is("dates", n)
    }
    # A few numbered folders may be batches or picture sizes. Many are people.
    numbers = numbers if len(numbers) >= _FEWEST_NUMBERED_PATIENTS else set()
    first_spelling: dict[tuple[str, ...], str] = {}

    def patient(parent: str) -> str:
        number = below_class[parent] if below_class[parent] in numbers else ""
        name = next((name for name in parent.split("/") if _is("patient", name)), number)
        without_padding = re.findall(r"[a-z]+|[1-9]\d*|0$", name.lower())
        return first_spelling.setdefault(tuple(without_padding), name)

    return {parent: patient(parent) for parent in classes}


def _other_image_types(names: list[str]) -> dict[str, None]:
    """Pictures whose folder or last word is such as `clinical`, if others say `dermoscopic`."""

    @cache
    def is_dermoscopic(folder: str, last_word: str) -> bool | None:
        parts = [*map(words, folder.split("/")), last_word]
        if any(map(_DERMOSCOPY.fullmatch, parts)):
            return True
        return False if any(map(_OTHER_IMAGE_TYPES.fullmatch, parts)) else None

    kinds = {}
    for name in names:
        folder, _, file = name.rpartition("/")
        last_word = words(os.path.splitext(file)[0]).rpartition(" ")[2]
        kinds[name] = is_dermoscopic(folder, "" if last_word.isdigit() else last_word)
    return dict.fromkeys(n for n in names if kinds[n] is False) if any(kinds.values()) else {}
