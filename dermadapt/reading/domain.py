"""The one reader: whatever a user brings becomes a `Domain`, a table of image files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from dermadapt.errors import InputError, counted, short_list
from dermadapt.files import existing
from dermadapt.reading.columns import (
    ROW_FOR_EACH_IMAGE,
    Columns,
    image_cells,
    interpret,
    open_table,
)
from dermadapt.reading.datasets import dataset_rows, is_dataset
from dermadapt.reading.faults import describe_faults, find_faults
from dermadapt.reading.folders import as_folders, folder_rows, photographs, walk
from dermadapt.reading.formats import TABLE_SUFFIXES, has_image_suffix, is_clutter, is_picture
from dermadapt.reading.image_index import image_id
from dermadapt.reading.image_search import ImageColumn, ImageSearch
from dermadapt.reading.other_formats import other_format, remedies

ImageFolders = list[str | Path] | str | Path | None


@dataclass(frozen=True, eq=False)
class Domain:
    """One clinic's images.

    Attributes:
        name: A short name for messages and reports.
        rows: The columns `image` and `given_label` as the user wrote them, and `path`, `label`
            (the class), `lesion` and `patient`. What is not known is empty text.
        notes: The columns that the reader used, and what it left out or merged.
        header: The columns that the table had, if it was one.
        conflicts: Images that the table lists with different labels. Their label is left blank.
        has_class_folders: Whether the labels are only the names of folders.
        tables: The tables in the folder, which were not read but may hold its labels.
    """

    name: str
    rows: pd.DataFrame
    notes: tuple[str, ...] = ()
    header: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    has_class_folders: bool = False
    tables: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class _Listing:
    """A table that is read but whose images are not yet located, and any files in its folder."""

    domain: Domain
    images: ImageColumn
    files: Sequence[str] = ()


def read_domain(
    given: object, images: ImageFolders = None, columns: Columns | None = None
) -> Domain:
    """Read a table, DataFrame, folder, single image or map-style `Dataset`.

    Args:
        given: The domain.
        images: Where a table's images are, if not beside or below it.
        columns: The table's column names, if they are not the usual ones.
    """
    return _read_all([given], images, columns or Columns())[0]


def read_domains(given: Sequence[object], images: ImageFolders, columns: Columns) -> list[Domain]:
    """Read a command's domains together, so that no table is given another table's images.

    Refuses `images` and `columns` that none of them uses.
    """
    domains = _read_all(given, images, columns)
    if any(isinstance(one, Domain) for one in given):
        return domains  # The options may be for domains that were read with these.
    tables = [domain for domain in domains if domain.header]
    columns.check_used({table.name: table.header for table in tables})
    if named := as_folders(images):
        places = {find(f) for f in named for find in (os.path.abspath, os.path.realpath)}
        inside = tuple(os.path.join(place, "") for place in places)
        if not any(path.startswith(inside) for table in tables for path in table.rows["path"]):
            cause = "each table's images were found beside it" if tables else "no table is read"
            raise InputError(f"--images {short_list(named)} is not used, as {cause}. Leave it out.")
    return domains


def _read_all(given: Sequence[object], images: ImageFolders, columns: Columns) -> list[Domain]:
    search = ImageSearch(as_folders(images))
    opened = [_open(one, columns) for one in given]
    paths = iter(search.find([one.images for one in opened if isinstance(one, _Listing)]))
    domains = [
        _with_files(one, next(paths), search) if isinstance(one, _Listing) else one
        for one in opened
    ]
    for domain in domains:
        if not len(domain):
            raise InputError(
                " ".join([f"{domain.name} is empty: it has no images.", *domain.notes])
                + " Give a table or a folder of pictures, such as JPEG or PNG files."
            )
    return domains


def _open(given: object, columns: Columns) -> Domain | _Listing:
    if isinstance(given, Domain):
        return given
    if isinstance(given, pd.DataFrame):
        return _from_table("DataFrame", given, Path.cwd(), columns)
    if not isinstance(given, str | os.PathLike):
        if not is_dataset(given):
            raise InputError(
                f"A {type(given).__name__} is not a domain. Give a table, a DataFrame, a folder, "
                "or a Dataset that has a length and can be indexed."
            )
        return Domain(type(given).__name__, dataset_rows(given))
    path = existing(given)
    if path.is_dir():
        return _from_folder(path, columns)
    if is_picture(str(path)):
        return Domain(path.name, folder_rows(path.parent, [path.name])[0])
    return _from_table(path.stem, path, path.parent, columns)


def _from_folder(folder: Path, columns: Columns) -> Domain | _Listing:
    files, name = list(walk(folder)), folder.resolve().name
    if table := next((file for file in files if file.lower() == "metadata.csv"), None):
        files.remove(table)
        return _from_table(name, folder / table, folder, columns, files)
    pictures, left_out = photographs(folder, files)
    rows, notes = folder_rows(folder, pictures)
    tables = [file for file in files if file.lower().endswith(TABLE_SUFFIXES)]
    tables = [str(folder / file) for file in tables if not is_clutter(file)]
    return Domain(name, rows, (*left_out, *notes), has_class_folders=True, tables=tuple(tables))


def _from_table(
    name: str, given: Path | pd.DataFrame, folder: Path, columns: Columns, files: Sequence[str] = ()
) -> _Listing:
    table = open_table(given, columns)
    rows, notes = interpret(table, columns)
    if unnamed := int((rows["image"] == "").sum()):
        notes.insert(0, f"{counted(unnamed, 'row')} without an image left out.")
        rows = rows[rows["image"] != ""]
    if files and len(rows) < len(table.cells):
        # Rows that were left out have been counted, so their files need not be.
        skipped = set(map(image_id, image_cells(table, columns).drop(rows.index)))
        files = [file for file in files if image_id(file) not in skipped]
    domain = Domain(name, rows, tuple(notes), tuple(table.header))
    return _Listing(domain, ImageColumn(table.name, folder, list(rows["image"])), files)


def _with_files(listing: _Listing, paths: dict[str, str], search: ImageSearch) -> Domain:
    domain, cells = listing.domain, listing.images.cells
    unreadable = [p for p in paths.values() if not has_image_suffix(p) and other_format(p)]
    if (missing := [cell for cell in cells if cell not in paths]) or unreadable:
        raise _cannot_read(listing.images, missing, list(paths.values()), search)
    rows = domain.rows.assign(path=pd.Series(map(paths.get, cells), domain.rows.index, object))
    notes, conflicts = _unlisted(listing, set(paths.values())), []
    repeated = rows["path"].duplicated()
    if repeated.any():
        notes.append(f"{counted(int(repeated.sum()), 'repeated row')} counted once.")
        rows, clashing = _merged(rows)
        conflicts = list(rows["image"][clashing & ~repeated])
    rows = rows[~repeated].reset_index(drop=True)
    return replace(domain, rows=rows, notes=(*notes, *domain.notes), conflicts=tuple(conflicts))


def _merged(rows: pd.DataFrame) -> tuple[pd.DataFrame, "pd.Series[bool]"]:
    """Merge the rows that name one file. Also returns a mask of the rows whose labels disagree."""
    known = rows[["label", "given_label", "lesion", "patient"]].where(rows != "")
    is_labelled = known["label"].notna()
    has_better = is_labelled.groupby(rows["path"]).transform("any") & ~is_labelled
    by_file = known.assign(given_label=known["given_label"].mask(has_better)).groupby(rows["path"])
    clashing = by_file["label"].transform("nunique") > 1
    rows = rows.assign(**by_file.transform("first").fillna("").astype(object))
    rows.loc[clashing, ["label", "given_label"]] = ""
    return rows, clashing


def _unlisted(listing: _Listing, paths: set[str]) -> list[str]:
    """Notes on the files of a download that its table does not list."""
    folder = listing.images.folder
    others = [file for file in listing.files if os.path.abspath(folder / file) not in paths]
    extra, notes = photographs(folder, others)
    if extra:
        notes.insert(
            0, f"{counted(len(extra), 'image')} not in its table left out: {short_list(extra)}."
        )
    return notes


def _cannot_read(
    column: ImageColumn, missing: list[str], found: list[str], search: ImageSearch
) -> InputError:
    """One error for all of a table's bad files, with the remedy that fits them."""
    indexes = search.indexes(column)
    files = {path: [path] for path in found if not has_image_suffix(path)}
    files |= {cell: [f for index in indexes for f in index.namesakes(cell)] for cell in missing}
    in_other_formats = {
        name: (path, kind)
        for name, paths in files.items()
        for path in paths
        if not has_image_suffix(path) and (kind := other_format(path))
    }
    faults = {**dict.fromkeys(missing, "missing"), **find_faults(found)}
    faults |= {name: kind.name for name, (_, kind) in in_other_formats.items()}
    advice = remedies(path for path, _ in in_other_formats.values())
    if absent := [cell for cell in missing if cell not in in_other_formats]:
        if any(index.has_folder(absent[0]) for index in indexes):
            advice.append(f"{absent[0]} is a folder. {ROW_FOR_EACH_IMAGE}")
        else:
            advice.append(
                "If the images are in another folder, name the one that holds them with --images "
                "(images= in Python, and data.images in a benchmark)."
            )
            advice += [] if found else remedies(map(str, column.folder.glob("*.zip")))
    return InputError(" ".join([describe_faults(column.table, faults), *advice]))
