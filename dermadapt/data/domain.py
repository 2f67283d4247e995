"""The one reader: whatever a user brings becomes a `Domain`, a table of image files."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from dermadapt.data.columns import Columns, interpret, open_table
from dermadapt.data.datasets import dataset_rows
from dermadapt.data.folders import ImageFinder, as_folders, is_image, walk
from dermadapt.data.pixels import Pixels, describe_faults, find_faults
from dermadapt.data.vocabulary import KNOWN, class_name
from dermadapt.errors import InputError, counted, some
from dermadapt.files import existing

ImageFolders = list[str | Path] | str | Path | None


@dataclass(frozen=True, eq=False)
class Domain:
    """One clinic's images.

    Attributes:
        name: A short name for messages and reports.
        rows: The columns `image` (as the user spelled it), `path`, `label`, `lesion` and
            `patient`. What is not known is empty text.
        notes: What the reader left out or merged.
        header: The columns that the table had, if it was one.
        conflicts: Images that the table lists with different labels. Their label is left blank.
        has_class_folders: Whether the labels are only the names of folders.
        scans: The decoded images' records by size, kept so that repeated runs read no file twice.
    """

    name: str
    rows: pd.DataFrame
    notes: tuple[str, ...] = ()
    header: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    has_class_folders: bool = False
    scans: dict[int, pd.DataFrame] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def scan(self, side: int) -> pd.DataFrame:
        """Decode the images into the cache. Gives `rows` with the columns of `Pixels.scan`."""
        if side not in self.scans:
            self.scans[side] = self.rows.join(Pixels(side).scan(self.name, list(self.rows["path"])))
        return self.scans[side]


def read_domain(given: Any, images: ImageFolders = None, columns: Columns | None = None) -> Domain:
    """Read a table, DataFrame, folder, single image or map-style `Dataset`.

    Args:
        given: The domain.
        images: Where a table's images are, if not beside or below it.
        columns: The table's column names, if they are not the usual ones.
    """
    if isinstance(given, Domain):
        return given
    domain = _read(given, as_folders(images), columns or Columns())
    if not len(domain):
        raise InputError(
            " ".join([f"{domain.name} is empty: it has no images.", *domain.notes])
            + f" Give a table or folder of {some(KNOWN['image_suffixes'], 10)} files."
        )
    return domain


def _read(given: Any, images: list[Path], columns: Columns) -> Domain:
    if isinstance(given, pd.DataFrame):
        return _from_table("DataFrame", given, ImageFinder(Path.cwd(), images), columns)
    if not isinstance(given, str | os.PathLike):
        if not (hasattr(given, "__getitem__") and hasattr(given, "__len__")):
            raise InputError(
                f"A {type(given).__name__} is not a domain. Give a table, a DataFrame, a folder, "
                "or a Dataset that has a length and can be indexed."
            )
        return Domain(type(given).__name__, dataset_rows(given))
    path = existing(given)
    if path.is_dir():
        return _from_folder(path, images, columns)
    if is_image(path.name):
        return Domain(path.name, _file_rows(path.parent, [path.name]))
    return _from_table(path.stem, path, ImageFinder(path.parent, images), columns)


def _file_rows(folder: Path, names: list[str]) -> pd.DataFrame:
    root = folder.resolve()
    rows = [(n, class_name(n.split("/")[0]) if "/" in n else "", "", str(root / n)) for n in names]
    table = pd.DataFrame(rows, columns=["image", "label", "lesion", "path"], dtype=object)
    return table.assign(patient=table["lesion"])


def _from_folder(folder: Path, images: list[Path], columns: Columns) -> Domain:
    files, name = list(walk(folder)), folder.resolve().name
    pictures = list(filter(is_image, files))
    if table := next((file for file in files if file.lower() == "metadata.csv"), None):
        domain = _from_table(name, folder / table, ImageFinder(folder, images), columns)
        listed = set(domain.rows["path"])
        extra = [file for file in pictures if os.path.abspath(folder / file) not in listed]
        if not extra:
            return domain
        note = f"{counted(len(extra), 'image')} not in {table} left out: {some(extra)}."
        return replace(domain, notes=(*domain.notes, note))
    unread = [file for file in files if file.lower().endswith(tuple(KNOWN["unread_suffixes"]))]
    note = f"{counted(len(unread), 'file')} in other formats left out: {some(unread)}."
    rows = _file_rows(folder, pictures)
    return Domain(name, rows, (note,) if unread else (), has_class_folders=True)


def _from_table(
    name: str, given: Path | pd.DataFrame, find: ImageFinder, columns: Columns
) -> Domain:
    table = open_table(given, columns)
    rows, notes = interpret(table, columns), []
    if unnamed := int((rows["image"] == "").sum()):
        notes.append(f"{counted(unnamed, 'row')} without an image left out.")
        rows = rows[rows["image"] != ""]
    rows = rows.assign(path=pd.Series([find(i) for i in rows["image"]], rows.index, dtype=object))
    if missing := list(rows["image"][rows["path"] == ""]):
        _raise_missing(table.name, missing, [p for p in rows["path"] if p])
    repeated = rows["path"].duplicated()
    conflicts: list[str] = []
    if repeated.any():
        notes.append(f"{counted(int(repeated.sum()), 'repeated row')} counted once.")
        known = rows[["label", "lesion", "patient"]].where(rows != "").groupby(rows["path"])
        clashing = known["label"].transform("nunique") > 1
        rows = rows.assign(**known.transform("first").fillna("").astype(object))
        rows.loc[clashing, "label"] = ""
        conflicts = list(rows["image"][clashing & ~repeated])
    rows = rows[~repeated].reset_index(drop=True)
    return Domain(name, rows, tuple(notes), tuple(table.header), tuple(conflicts))


def _raise_missing(table: str, missing: list[str], found: list[str]) -> None:
    # Name the damaged files too, so that one error is all the user needs.
    faults = {**dict.fromkeys(missing, "missing"), **find_faults(found)}
    raise InputError(
        f"{describe_faults(table, faults)} If the images are in another folder, "
        "name it with --images (images= in Python, and data.images in a benchmark)."
    )
