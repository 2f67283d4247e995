"""No command loses a file: not an input, not the user's own, and not another command's result."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY_ADAPT, TINY_FLAGS, write_images

from dermadapt import InputError, Outputs, adapt, benchmark, cache, demo
from dermadapt.files import ResultFile, ResultFolder, locked
from dermadapt.model.scoring import Collector

FIXTURES = ROOT / "tests/fixtures"


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("out", ["model.ckpt", "link.csv", "clinic/metadata.csv", "clinic/a.png"])
def test_out_cannot_name_an_input_even_with_overwrite(out, command):
    shutil.copy(FIXTURES / "format1.ckpt", "model.ckpt")
    Path("link.csv").symlink_to("model.ckpt")
    write_images("clinic", ["a.png"])
    Path("clinic/metadata.csv").write_text("image\na.png\n")
    before = contents()
    for arguments in (
        ["classify", "model.ckpt", "clinic"],
        ["predict", "--ckpt_path=model.ckpt", "--data.target=clinic"],
    ):
        status, printed = command(*arguments, "--out", out, "--overwrite")
        assert status == 1 and "is an input" in printed
    assert contents() == before


def test_adapt_keeps_an_input_that_has_a_results_name(clinics):
    shutil.copy(clinics[1], "predictions.csv")
    with pytest.raises(InputError, match=r"predictions\.csv is an input"):
        adapt(clinics[0], "predictions.csv", ".", overwrite=True, **TINY_ADAPT)


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_commands_with_one_out_the_later_fails_and_keeps_its_result(overwrite):
    def write(result, text):
        with result.writing() as scratch:
            (scratch / "a.csv" if scratch.is_dir() else scratch).write_text(text)

    for make in (
        lambda: ResultFile("file/a.csv", overwrite),
        lambda: ResultFolder("folder", ["a.csv"], overwrite),
    ):
        first, second = make(), make()
        write(first, "first")
        with pytest.raises(InputError, match="result is at"):
            write(second, "second")
    for folder in ("file", "folder"):
        assert Path(folder, "a.csv").read_text() == "first"
        assert sorted(contents(folder).values()) == [b"first", b"second"]


def test_a_folder_in_use_is_refused():
    shutil.copy(FIXTURES / "format1_results.csv", "results.csv")
    with locked(Path(".writing.lock")):
        for run in (benchmark, demo):
            with pytest.raises(InputError, match="Another command"):
                run(out=".")


def test_fit_without_a_logger_keeps_the_users_config(clinics, command):
    Path("config.yaml").write_text(text := "# Mine\ntrainer: {logger: false, max_steps: 1}\n")
    assert command("fit", "-c", "config.yaml", *TINY_FLAGS, "--data.source", clinics[0])[0] == 0
    assert Path("config.yaml").read_text() == text
    assert "test_resnet" in Path("config-v1.yaml").read_text()


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_a_benchmark_keeps_the_users_files(name, clinics):
    Path(name).write_text(text := "method,target,auroc,auprc\nMine,A,0.6,0.3\n")
    with pytest.raises(InputError, match=f"{name}, which a benchmark did not write"):
        benchmark({"source": clinics[0], "targets": clinics[1], "methods": ["DANN"]}, ".")
    assert contents() == {name: text.encode()}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_narrower_report_removes_its_own_stale_tables_only(has_manifest):
    results = pd.read_csv(FIXTURES / "format1_results.csv")
    results[results.selection == "last"].to_csv("results.csv", index=False)
    benchmark(out=".")
    assert Path("tables/last_auroc_paired.tex").exists()
    Path("tables/mine.tex").write_text("mine")
    if not has_manifest:
        Path(".benchmark-files").unlink()
    results.query("selection == 'last' and method == 'SourceOnly'").to_csv("results.csv")
    benchmark(out=".")
    left = {path.name for folder in ("tables", "figures") for path in Path(folder).iterdir()}
    assert left == {"last_auroc.tex", "last_auprc.tex", "mine.tex"}
    Path("tables/last_auroc.tex").write_text("edited")
    with pytest.raises(InputError, match="edited"):
        benchmark(out=".")


def test_clearing_a_linked_cache_keeps_the_link_and_the_users_files(empty_cache, command):
    write_images("disk", ["pictures/a.png"])
    empty_cache.mkdir()
    cache.location().symlink_to(Path("disk").absolute())
    cache.CacheFolder("pixels")["a" * 64] = b"entry"
    assert command("cache", "--clear")[0] == 0
    assert cache.location().is_symlink() and list(contents("disk")) == ["disk/pictures/a.png"]


def test_numpy_values_are_settings_like_any_other(clinics):
    numbers = {"prevalence": pd.Series([0, 0, 0, 1]).mean(), "sensitivity": np.float32(0.75)}
    more = {"seed": np.int64(1), "image_size": np.int32(32), "classes": np.array(["mel", "nv"])}
    adapt(*clinics, "out", **TINY_ADAPT | numbers | more)
    assert "prevalence: 0.25" in Path("out/config.yaml").read_text()
    assert torch.load("out/model.ckpt")["dermadapt"]["image_size"] == 32


@pytest.mark.parametrize("expected", [0, 2, 50])
def test_collected_batches_keep_their_order_and_count_each_image_once(expected):
    collector, rows = Collector(expected), torch.tensor([*range(20), 19])
    for index in rows.split(3):
        values = index[:, None].float()
        collector.add(Outputs(values, -values, index=index, domain=0 * index))
    found = collector.gather()
    assert found.index.tolist() == (-found.logits[:, 0]).tolist() == list(range(20))
