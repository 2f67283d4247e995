"""Finds the images that show the same picture, lesion or patient, within and across domains."""

import hashlib
import os
import re
from collections.abc import Iterator, Set

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dermadapt.data.copies import find_copies
from dermadapt.data.grouping import Rows, group_images
from dermadapt.reading.vocabulary import KNOWN

_ARCHIVES = tuple(prefix.lower() for prefix in KNOWN["archive_lesion_prefixes"])
# Roboflow names each augmented copy of NAME.jpg so, and adds the ending again at each export.
_ROBOFLOW_ENDING = re.compile(r"(_[a-z]{3,4})?[._]rf[._][0-9a-f]{6,}.*", re.IGNORECASE)
# Ids that no two clinics share by chance: an ISIC patient, a long number, a hash or a UUID.
_UNIQUE_ID = re.compile(r"^ip_\d|[1-9]\d{6}|[1-9a-f][0-9a-f]{15}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")


def number_pictures(rows: pd.DataFrame) -> Rows:
    """Number scanned rows so that identical pictures and near copies share a number."""
    numbers = find_copies(rows["perceptual_hash"])
    copies = [str(numbers.get(text, "")) for text in rows["perceptual_hash"]]
    return group_images(rows["digest"], copies)


def with_groups(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `lesion_number`, and the `group` that no split may divide, to rows with a `picture`."""
    names, exported = _original_names(rows)
    originals = {name for name, is_copy in zip(names, exported, strict=True) if is_copy}
    copied = [name if name in originals else "" for name in names]
    patients = rows["patient"].str.lower()
    ids = _lesion_ids(rows["lesion"].str.lower(), patients)
    lesions = group_images(rows["picture"], copied, ids)
    return rows.assign(lesion_number=lesions, group=group_images(lesions, patients))


def under_two_labels(pictures: "pd.Series[int]", labels: "pd.Series[object]") -> "pd.Series[bool]":
    """Mark the rows whose picture also has another label. A missing label is NaN."""
    return labels.notna() & (labels.groupby(pictures).transform("nunique") > 1)


def digests_of(rows: pd.DataFrame) -> list[list[str]]:
    """For each scanned row of one domain, the digests by which another domain can recognise it."""
    digests = [
        [digest[:16], *filter(None, [near])]
        for digest, near in zip(rows["digest"], rows["perceptual_hash"], strict=True)
    ]
    for row, name, is_weak in _names(rows):
        digests[row].append(_digest_of(name, is_weak))
    return digests


class Overlap:
    """Compares a target with the `digests_of` a source, whether that is at hand or long gone.

    Args:
        target: The scanned rows of the target, with their `group`.
        digests: Those of the whole source.
    """

    def __init__(self, target: pd.DataFrame, digests: Set[str]) -> None:
        self.groups = target["group"].to_numpy()
        self.copies = find_copies(target["perceptual_hash"], among=digests)
        self.pictures = [self.copies.get(text, -1) for text in target["perceptual_hash"]]
        self.sought = [(row, digest[:16]) for row, digest in enumerate(target["digest"])]
        for row, name, is_weak in _names(target):
            kinds = [False] if is_weak else [False, True]
            self.sought += [(row, _digest_of(name, kind)) for kind in kinds]

    def among(self, digests: Set[str]) -> NDArray[np.bool_]:
        """Find the target images that these digests recognise, and the rest of their groups."""
        found = np.isin(
            self.pictures, [self.copies[digest] for digest in digests if digest in self.copies]
        )
        found[[row for row, digest in self.sought if digest in digests]] = True
        return np.isin(self.groups, self.groups[found])


def _names(rows: pd.DataFrame) -> Iterator[tuple[int, str, bool]]:
    """Each row's ids as they compare across domains, and whether each is weak.

    Two weak ids never match. A lesion number is weak where its patient is known, since patients
    then decide. So is the name of an archive's file, which only matches Roboflow's copies of it.
    """
    for row, (name, is_copy) in enumerate(zip(*_original_names(rows), strict=True)):
        if is_copy or name.startswith(_ARCHIVES):
            yield row, f"file\n{name}", not is_copy
    folders = [os.path.dirname(path) for path in rows["path"]]
    real = {folder: os.path.realpath(folder) for folder in set(folders)}
    # Paths on two Windows drives have no folder in common.
    drives = {os.path.splitdrive(folder)[0] for folder in real.values()}
    root = [os.path.commonpath(list(real.values()))] if len(drives) == 1 else []
    has_patient = list(rows["patient"] != "")
    for column in ("lesion", "patient"):
        for row, name in enumerate(rows[column].str.lower()):
            if name.startswith(_ARCHIVES) or _UNIQUE_ID.search(name):
                yield row, f"{column}\n{name}", False
            elif name:
                # Two clinics may both call a lesion "1", so it only matches in the same folder.
                for folder in {real[folders[row]], *root}:
                    is_weak = column == "lesion" and has_patient[row]
                    yield row, f"{column}\n{name}\n{folder}", is_weak


def _digest_of(name: str, is_weak: bool) -> str:
    text = f"{name}\n{is_weak}".encode(errors="surrogatepass")
    return hashlib.sha256(text).hexdigest()[:16]


def _original_names(rows: pd.DataFrame) -> tuple[list[str], list[bool]]:
    """Each file's name without its suffix or Roboflow's ending, and whether it had the latter."""
    stems = [path.rpartition(os.sep)[2].rsplit(".", 1)[0].lower() for path in rows["path"]]
    names = [_ROBOFLOW_ENDING.sub("", stem) if "rf" in stem else stem for stem in stems]
    return names, [name != stem for name, stem in zip(names, stems, strict=True)]


def _lesion_ids(lesions: "pd.Series[str]", patients: "pd.Series[str]") -> "pd.Series[str]":
    """Lesion ids, with the patient's added to one that several patients have."""
    owners = patients.where(patients != "").groupby(lesions).transform("nunique")
    # An archive's id is one lesion even if the table gives it two patients.
    restarts = (owners > 1) & (lesions != "") & ~lesions.str.startswith(_ARCHIVES)
    return lesions.mask(restarts, patients + "\n" + lesions)
