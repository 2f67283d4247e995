"""Puts a benchmark's results and report in its folder, in place of its own earlier ones only."""

import hashlib
import re
import shutil
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from dermadapt.errors import InputError, short_list
from dermadapt.files import check_closed, move_files, scratch_folder, write_table, write_text
from dermadapt.reports.benchmark import write_benchmark_report
from dermadapt.workflows.benchmark.results import read_results

RESULTS, REPORT = "results.csv", "report.html"
# A digest and a name for each file that a benchmark wrote. Any other file is the user's.
_MANIFEST = ".benchmark-files"
_TABLE_OR_FIGURE = re.compile(
    r".*(label_free|last|oracle)_(au(roc|prc)\w*\.tex|change_by_\w+\.pdf)"
)


def check_replaceable(folder: Path, names: Collection[str]) -> None:
    """Refuse to replace a file that no benchmark wrote, that was edited since, or that is open."""
    own = _own_files(folder)
    if foreign := [name for name in names if (folder / name).exists() and name not in own]:
        raise InputError(
            f"{folder} has {short_list(foreign)}, which a benchmark did not write or which was "
            "edited. Move it away, or choose another --out."
        )
    for name in own.keys() & set(names):
        check_closed(folder / name)


def publish(results: pd.DataFrame, folder: Path, with_results: bool) -> None:
    """Write the report, and `results.csv` if asked. An earlier grid's tables are removed."""
    with scratch_folder(folder, ".report.") as scratch:
        write_benchmark_report(results, scratch)
        if with_results:
            write_table(scratch / RESULTS, results)
        files = [file for file in scratch.rglob("*") if file.is_file()]
        new = {file.relative_to(scratch).as_posix(): _digest(file) for file in files}
        check_replaceable(folder, new)
        old = _own_files(folder)
        if RESULTS in old and with_results:
            _keep_dropped_rows(folder, results, old[RESULTS])
        kept = {RESULTS: old.pop(RESULTS)} if RESULTS in old and not with_results else {}
        # Both at first, so that whichever files a kill leaves are known.
        _write_manifest(folder, old, new, kept)
        move_files(scratch, folder, remove=old.keys() - new.keys())
        _write_manifest(folder, new, kept)


def _keep_dropped_rows(folder: Path, results: pd.DataFrame, digest: str) -> None:
    """Keep a copy of `results.csv` if it names runs that the new one lacks, since only it can."""
    if not set(read_results(folder / RESULTS)["run"]) <= set(results["run"]):
        shutil.copy(folder / RESULTS, folder / "runs" / f"results-{digest[:8]}.csv")


def _own_files(folder: Path) -> dict[str, str]:
    """The digests of the files that are still as a benchmark wrote them."""
    made = [*folder.glob("tables/*.tex"), *folder.glob("figures/*.pdf")]
    files = [file for file in (folder / RESULTS, folder / REPORT, *made) if file.is_file()]
    found = {file.relative_to(folder).as_posix(): _digest(file) for file in files}
    if (folder / _MANIFEST).exists():
        listed = set((folder / _MANIFEST).read_text("utf-8").splitlines())
        return {name: digest for name, digest in found.items() if f"{digest} {name}" in listed}
    # Without a manifest, as after copying the visible files, the contents have to tell.
    has_report = REPORT in found and b" finished runs: " in (folder / REPORT).read_bytes()
    own = [REPORT, *filter(_TABLE_OR_FIGURE.fullmatch, found)] if has_report else []
    if RESULTS in found and _lists_saved_runs(folder):
        own.append(RESULTS)
    return {name: found[name] for name in own}


def _lists_saved_runs(folder: Path) -> bool:
    try:
        runs = read_results(folder / RESULTS)["run"]
    except (InputError, KeyError):
        return False
    return any((folder / "runs" / f"{run}.json").exists() for run in runs)


def _write_manifest(folder: Path, *files: dict[str, str]) -> None:
    lines = {f"{digest} {name}\n" for some_files in files for name, digest in some_files.items()}
    write_text(folder / _MANIFEST, "".join(sorted(lines)))


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
