"""The study's domains, from public metadata."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from dermadapt.errors import InputError, counted, short_list
from dermadapt.files import ResultFolder, StrPath, existing, write_table
from dermadapt.plain import plain_arguments
from dermadapt.reading.columns import Columns, interpret, open_table
from dermadapt.reading.diagnoses import class_name
from dermadapt.reading.domain import Domain
from dermadapt.reading.folders import as_folders
from dermadapt.reading.image_index import image_id
from dermadapt.reading.image_search import ImageColumn, ImageSearch
from dermadapt.reading.label_map import LabelMap, check_label_map, parse_label_map, relabel
from dermadapt.reading.study import CLASSES, STUDY
from dermadapt.reading.tables import Table

_AGES = ("age", "age_approx")
_SITES = STUDY["sites"]
_CLINICS = {"H": ["ham", "ham10000"], "B": ["bcn", "bcn20000"], "M": ["msk"]}


@dataclass(frozen=True)
class Domains:
    """What `domains` wrote.

    Attributes:
        tables: Each domain's rows: `image`, `label`, `lesion_id` and any `patient_id`.
        counts: Each domain's melanomas and nevi beside the study's, and the images found.
        notes: What was left out, and what is still needed.
    """

    tables: dict[str, pd.DataFrame]
    counts: pd.DataFrame
    notes: list[str]


@plain_arguments
def domains(
    tables: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    clinic: str | None = None,
    images: StrPath | Sequence[StrPath] | None = None,
    label_map: LabelMap = None,
    image_column: str | None = None,
    label_column: str | None = None,
    lesion_column: str | None = None,
    patient_column: str | None = None,
    overwrite: bool = False,
) -> Domains:
    """Write a table for each of the study's domains that the metadata covers.

    Args:
        tables: HAM10000's table, the two ISIC 2019 tables, a list with `domain`, `image` and
            `label` columns, or an ISIC Archive export. Beside a list, the others only add lesions.
        out: The folder for `H.csv`, `HA.csv` and so on.
        clinic: `H`, `B` or `M`: whose images an archive export holds.
        images: Where the images are, if not beside or below the tables.
        label_map: Renames labels, such as `{1: "melanoma", 0: "nevus"}`.
        image_column: The column of image ids, if it has an unusual name.
        label_column: The column of labels, likewise.
        lesion_column: The column of lesion ids, likewise.
        patient_column: The column of patient ids, likewise.
        overwrite: Replace tables that are already there.

    Returns:
        The tables that were written, their counts beside the study's, and notes.
    """
    paths = [existing(path) for path in as_folders(tables)]
    paths = [existing(path / "metadata.csv") if path.is_dir() else path for path in paths]
    columns = Columns(image_column, label_column, lesion_column, patient_column)
    extra = ["domain", *_AGES, *_SITES["columns"], *_SITES["finer_columns"]]
    read = [open_table(path, columns, extra) for path in paths]
    columns.check_used({table.name: table.header for table in read})
    labelled = _labelled(read, columns, parse_label_map(label_map))
    is_listed = any("domain" in table.cells for table in read)
    if clinic is not None and (is_listed or not any("isic_id" in table.cells for table in read)):
        raise InputError("--clinic is only for an archive export without a list. Leave it out.")
    facts = [_facts(t, d.rows, clinic, is_listed) for t, d in zip(read, labelled, strict=True)]
    rows, notes = _assigned(facts, is_listed)
    notes = [f"{one.name}: {note}" for one in labelled for note in one.notes] + notes
    rows["path"] = _paths(list(rows.index), paths, as_folders(images))

    names = [*STUDY["counts"], *sorted(set(rows["domain"]) - set(STUDY["counts"]))]
    found = {name: rows[rows["domain"] == name] for name in names if (rows["domain"] == name).any()}
    folder = ResultFolder(out, [f"{name}.csv" for name in found], overwrite, paths)
    written = {name: _table(members, folder.path) for name, members in found.items()}
    with folder.writing() as scratch:
        for name, table in written.items():
            write_table(scratch / f"{name}.csv", table)
    if missing := int((rows["path"] == "").sum()):
        notes.append(
            f"{counted(missing, 'image')} not found, and so listed by id. "
            "Name their folder with --images, here or in the command that reads the tables."
        )
    return Domains(written, pd.DataFrame([_counts(*item) for item in found.items()]), notes)


def _labelled(tables: list[Table], columns: Columns, label_map: dict[str, str]) -> list[Domain]:
    read = [(table.name, *interpret(table, columns)) for table in tables]
    found = [Domain(name, rows, tuple(notes)) for name, rows, notes in read]
    if with_labels := [one for one in found if any(one.rows["given_label"])]:
        check_label_map(label_map, with_labels)
    return [relabel(one, label_map) for one in found]


def _paths(ids: list[str], tables: list[Path], images: list[Path]) -> list[str]:
    """Each id's file, or empty text."""
    search, found = ImageSearch(images), dict[str, str]()
    for table in tables:
        wanted = [identifier for identifier in ids if identifier not in found]
        found |= search.find([ImageColumn(str(table), table.parent, wanted)])[0]
    return [found.get(identifier, "") for identifier in ids]


def _facts(table: Table, rows: pd.DataFrame, clinic: str | None, is_listed: bool) -> pd.DataFrame:
    """One table's label, ids, age, site, clinic and domain for each image, or NaN."""
    cells, facts = table.cells.loc[rows.index], rows.drop(columns="given_label")
    facts["id"] = [image_id(name) for name in facts["image"]]
    facts["domain"] = cells["domain"].str.upper() if "domain" in cells else ""
    if unsafe := [name for name in set(facts["domain"]) if name and not name.isalnum()]:
        raise InputError(f"Domain names in {table.name} must be letters, not {short_list(unsafe)}.")
    facts["age"] = _ages(table)
    facts["site"] = _site_groups(cells)
    if "isic_id" in cells and not is_listed:
        facts["clinic"] = _clinic_letter(clinic, table.name)
    elif "dx" in cells:
        facts["clinic"] = "H"
    else:
        # ISIC 2019 also has HAM10000's images, but with coarser sites than the study used.
        facts["clinic"] = facts["lesion"].str.startswith("BCN_").map({True: "B", False: ""})
    # HAM10000 counts each lesion once. A gap in a clinic's own table is not filled from another.
    is_repeat = (facts["clinic"] == "H") & (facts["lesion"] != "") & facts["lesion"].duplicated()
    is_incomplete = (facts["clinic"] != "") & ((facts["site"] == "") | facts["age"].isna())
    facts.loc[is_repeat | is_incomplete, "site"] = "other"
    facts = facts[facts["id"] != ""].drop(columns="image")
    return facts.mask(facts == "")


def _site_groups(cells: pd.DataFrame) -> "pd.Series[str]":
    def is_any_of(spellings: list[str], columns: list[str]) -> "pd.Series[bool]":
        present = cells[[name for name in columns if name in cells]]
        return present.map(str.lower).isin(spellings).any(axis=1)

    groups = pd.Series("", index=cells.index, dtype=object)
    for group, spellings in reversed(_SITES["groups"].items()):
        groups[is_any_of(spellings, _SITES["columns"])] = group
    groups[is_any_of(_SITES["excluded"], _SITES["columns"] + _SITES["finer_columns"])] = "other"
    return groups


def _ages(table: Table) -> "pd.Series[float]":
    text = next((table.cells[name] for name in _AGES if name in table.cells), None)
    if text is None:
        return pd.Series(index=table.cells.index, dtype=float)
    ages = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    if odd := {age for age in text[ages.isna()] if class_name(age)}:
        raise InputError(f"Ages in {table.name} must be numbers or blank, not {short_list(odd)}.")
    return ages


def _clinic_letter(clinic: str | None, table: str) -> str:
    for letter, spellings in _CLINICS.items():
        if (clinic or "").lower() in (letter.lower(), *spellings):
            return letter
    raise InputError(
        f"{table} is an archive export, which does not say whose images it holds. "
        "Pass --clinic H (HAM10000), B (BCN20000) or M (MSK)."
    )


def _assigned(facts: list[pd.DataFrame], is_listed: bool) -> tuple[pd.DataFrame, list[str]]:
    """Join the tables by id, and give each image its domain."""
    # The first table to state a fact wins: a list, then a table that is all one clinic's.
    facts = sorted(facts, key=lambda t: (t["domain"].isna().all(), t["clinic"].isna().any()))
    rows = pd.concat(facts).groupby("id", sort=False).first()
    if is_listed:
        rows = rows[rows["domain"].notna()]
        if rows["label"].isna().any():
            raise InputError(
                "The list of ids lacks labels. Add a label column, or a table with them."
            )
        no_lesions = int(rows["lesion"].isna().sum())
        note = (
            f"{counted(no_lesions, 'image')} without a lesion id, so a split may divide a lesion. "
            "Give the published tables beside the list to add them."
        )
        return rows, [note] if no_lesions else []
    rows = rows[rows["clinic"].notna()]
    endings, is_young = STUDY["endings"], rows["age"] <= STUDY["young_up_to"]
    group = rows["site"].mask(is_young, rows["site"].map({"body": "young"}))
    rows["domain"] = rows["clinic"] + group.map(endings).astype(object)
    is_kept = (
        rows["domain"].isin(STUDY["counts"]) & rows["age"].notna() & rows["label"].isin(CLASSES)
    )
    if not is_kept.any():
        raise InputError(
            "No row is a melanoma or nevus with the age, site and clinic of one of the study's "
            "domains. For ISIC 2019, give both the ground truth and the metadata. Rename other "
            "labels with --label_map."
        )
    left_out = counted(int((~is_kept).sum()), "image")
    return rows[is_kept].copy(), [
        f"{left_out} left out for their diagnosis, age or site, or as repeats of a lesion."
    ]


def _table(rows: pd.DataFrame, folder: Path) -> pd.DataFrame:
    def located(identifier: str, path: str) -> str:
        if not path or Path(path).anchor != folder.resolve().anchor:
            return path or identifier
        return Path(os.path.relpath(path, folder.resolve())).as_posix()

    images = [located(*pair) for pair in rows["path"].items()]
    roles = ["lesion", "patient"] if rows["patient"].notna().any() else ["lesion"]
    ids = {f"{role}_id": list(rows[role].fillna("")) for role in roles}
    return pd.DataFrame({"image": images, "label": list(rows["label"]), **ids})


def _counts(name: str, rows: pd.DataFrame) -> dict[str, object]:
    counts: dict[str, object] = {"domain": name}
    for label, theirs in zip(CLASSES, STUDY["counts"].get(name, ["", ""]), strict=True):
        counts |= {label: int((rows["label"] == label).sum()), f"{label} in the study": theirs}
    return {**counts, "images found": int((rows["path"] != "").sum())}
