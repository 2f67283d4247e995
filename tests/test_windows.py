"""What Windows does differently, with that behaviour put in place here."""

import builtins
import errno
import io
import os
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, TINY_FLAGS, table_of

from dermadapt import InputError, benchmark
from dermadapt.files import ResultFile, ResultFolder

NAMES = ["model.ckpt", "predictions.csv", "report.html"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.fixture
def open_in_excel(monkeypatch):
    """From the call on, this file can be neither renamed, replaced nor deleted."""

    def hold(path):
        for name in ("rename", "replace", "unlink"):

            def guarded(*paths, real=getattr(os, name), **options):  # noqa: B008
                if os.path.abspath(path) in map(os.path.abspath, paths):
                    raise PermissionError(errno.EACCES, "In use by another process", str(path))
                return real(*paths, **options)

            monkeypatch.setattr(os, name, guarded)

    return hold


def test_a_config_is_saved_and_read_whatever_the_systems_code_page(clinics, command, monkeypatch):
    def in_cp1252(file, mode="r", buffering=-1, encoding=None, *more, real=open, **options):
        is_default = "b" not in mode and encoding in (None, "locale")
        return real(file, mode, buffering, "cp1252" if is_default else encoding, *more, **options)

    table_of(clinics[0]).to_csv(source := "Łódź 皮膚科.csv", index=False)
    Path("Größe.yaml").write_text(f"data: {{source: {source}}}", encoding="utf-8")
    monkeypatch.setattr(builtins, "open", in_cp1252)
    monkeypatch.setattr(io, "open", in_cp1252)
    assert command("fit", "--config=Größe.yaml", *TINY_FLAGS, "--trainer.max_steps=1")[0] == 0
    saved = Path("lightning_logs/version_0/config.yaml")
    assert yaml.safe_load(saved.read_bytes())["data"]["source"] == source
    (checkpoint,) = Path().rglob("*.ckpt")
    assert command("validate", "--config", saved, "--ckpt_path", checkpoint)[0] == 0


def test_a_file_that_is_already_open_stops_the_command_at_once(command, open_in_excel):
    Path("predictions.csv").write_text("old")
    open_in_excel("predictions.csv")
    status, printed = command("adapt", "source", "target", "--out=.", "--overwrite")
    assert status == 1 and "predictions.csv is open in another program" in printed


@pytest.mark.parametrize("held", NAMES)
def test_a_file_opened_during_the_run_keeps_both_results_whole(held, open_in_excel):
    for name in NAMES:
        Path(name).write_text("old")
    folder, file = ResultFolder(".", NAMES, overwrite=True), ResultFile(held, overwrite=True)
    open_in_excel(held)
    with pytest.raises(InputError, match="result is at"), folder.writing() as scratch:
        for name in NAMES:
            (scratch / name).write_text("new")
    assert contents(".") == dict.fromkeys(NAMES, b"old")
    assert contents(*Path().glob("result-*")) == dict.fromkeys(NAMES, b"new")
    with pytest.raises(InputError, match="result is at"), file.writing() as scratch:
        scratch.write_text("new")
    assert sorted(contents(".").values()) == [b"new", b"old", b"old", b"old"]


def test_a_benchmarks_report_is_replaced_whole_or_not_at_all(open_in_excel):
    results = (ROOT / "tests/fixtures/format1_results.csv").read_text().splitlines(keepends=True)
    rows = [line for line in results if ",last," in line]
    Path("results.csv").write_text("".join([results[0], *rows]))
    benchmark(out=".")
    before = contents("tables"), contents("figures"), Path("report.html").read_bytes()
    Path("results.csv").write_text("".join([results[0], *rows[:2]]))
    open_in_excel(max(Path("figures").iterdir()))
    with pytest.raises((InputError, PermissionError)):
        benchmark(out=".")
    assert (contents("tables"), contents("figures"), Path("report.html").read_bytes()) == before


def test_results_are_written_with_their_folders_ordinary_permissions():
    # On Windows a file takes its access list from the folder that it is made in, and keeps it.
    Path("ordinary").mkdir()
    with ResultFolder("out", NAMES, overwrite=False).writing() as scratch:
        assert scratch.stat().st_mode == Path("ordinary").stat().st_mode
