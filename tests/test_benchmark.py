import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import ROOT, SHARED, needs_shared, table_of

from dermadapt import InputError, benchmark
from dermadapt.model import adapter
from dermadapt.reading.study import published
from dermadapt.reports import tables
from dermadapt.threads import usable_cores
from dermadapt.workflows.benchmark import executors, identity, workers
from dermadapt.workflows.benchmark.config import GridConfig
from dermadapt.workflows.benchmark.plan import make_plan
from dermadapt.workflows.benchmark.results import read_results
from dermadapt.workflows.benchmark.runs import Workbench
from dermadapt.workflows.configs import read_yaml

CPU = torch.device("cpu")
MINE = """
import os, signal
from dermadapt import Strategy
from my_settings import FACTOR

class Gap(Strategy):
    def loss(self, source, target):
        from my_parts import late
        return FACTOR * late.size(source.features.mean(0) - target.features.mean(0))

class Edits(Gap):
    def after_step(self, network):
        with open("nevi.csv", "a") as table:
            print(file=table)

class Preempted(Gap):
    # With a file named `preempt`, it sends itself and its task the signal that SLURM sends first.
    def after_step(self, network):
        if os.path.exists("preempt"):
            os.remove("preempt")
            os.kill(os.getppid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

class Raises(Strategy):
    def loss(self, source, target):
        raise ValueError("my mistake")

class Dies(Strategy):
    def loss(self, source, target):
        os._exit(9)
"""
LATE = "size = lambda gap: gap.square().sum()\n"


@pytest.fixture
def grid(clinics):
    target = table_of(clinics[1])
    target[:40].to_csv("A.csv", index=False)
    target[40:][target.label[40:] == "nevus"].to_csv("nevi.csv", index=False)
    Path("mine.py").write_text(MINE)
    Path("my_settings.py").write_text("FACTOR = 0.1\n")
    Path("my_parts").mkdir()
    Path("my_parts/late.py").write_text(LATE)
    yield {
        "source": str(clinics[0]),
        "targets": ["A.csv", "nevi.csv"],
        "methods": ["SourceOnly", {"name": "<b>&_1", "strategy": ["mine.Gap", "MCC"]}],
        "folds": 2,
        "seeds": [0],
        "model": {"backbone": "test_resnet", "pretrained": False},
        "data": {"image_size": 32, "batch_size": 4, "steps_per_epoch": 3},
        "trainer": {"max_epochs": 3},
        "executor": {"workers": 1},
    }
    for name in ("mine", "my_settings", "my_parts", "my_parts.late"):
        sys.modules.pop(name, None)


def saved():
    return {path: path.stat().st_mtime_ns for path in Path("out/runs").glob("*.json")}


def written(config):
    Path("grid.yaml").write_text(yaml.safe_dump(config))
    return "--config=grid.yaml"


def test_results_report_and_what_is_reused(grid, command):
    status, printed = command("benchmark", written(grid), "--out=out")
    assert status == 0 and "8 runs in the grid; 6 trainings left" in printed
    results = pd.read_csv("out/results.csv")
    scores = results.pivot(index=["target", "method", "fold"], columns="selection", values="auroc")
    assert scores.shape == (8, 3) and scores.loc["nevi"].isna().all(axis=None)
    assert (scores.loc["A", "oracle"] == scores.loc["A"].max(axis=1)).all()
    page = Path("out/report.html").read_text()
    assert "4 on nevi" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert r"\&\_1" in Path("out/tables/oracle_auprc_change.tex").read_text()
    assert Path("out/figures/last_change_by_target.pdf").read_bytes().startswith(b"%PDF")
    before = saved()
    Path("out/report.html").unlink()
    assert command("benchmark", "--out=out")[0] == 0
    assert Path("out/report.html").read_text() == page

    def left(**changes):
        return benchmark({**grid, **changes}, "out", dry_run=True).left

    assert left() == left(criterion="agreement", data={**grid["data"], "num_workers": 0}) == 0
    Path("my_parts/late.py").write_text(LATE.replace("square", "abs"))
    assert left() == 4
    Path("my_parts/late.py").write_text(LATE)
    assert left(seeds=[0, 1]) == left(trainer={"max_epochs": 2}) == 8
    assert left(target_sizes=[None, 5]) == left(methods=[*grid["methods"], "DAN"]) == 4
    assert left(backbones=["test_resnet", "test_vit"]) == 8
    Path("my_settings.py").write_text("FACTOR = 0.2\n")
    assert left() == 4
    Path("my_settings.py").write_text("FACTOR = 0.1\n")
    Path("A.csv").write_text(Path("A.csv").read_text().replace("melanoma", "nevus", 1))
    assert left() == 4
    assert saved() == before
    Path("out/.benchmark-files").unlink()
    narrow = {**grid, "methods": ["SourceOnly"], "targets": ["nevi.csv"], "seeds": np.arange(1)}
    assert len(benchmark(narrow, "out").results) == 6 and not list(Path("out/figures").iterdir())
    pd.testing.assert_frame_equal(pd.read_csv(*Path("out/runs").glob("*.csv")), results)


def run_names(grid):
    plan = make_plan(GridConfig(**grid), Path("runs"), Workbench(), CPU)
    return {run.file.stem for run in plan.runs}


def test_any_setting_the_precision_or_the_packages_source_makes_another_run(grid, monkeypatch):
    def dann(weight):
        return {"name": str(weight), "class_path": "DANN", "init_args": {"weight": weight}}

    grid |= {"targets": ["A.csv"], "folds": 1, "methods": [dann(1.0), dann(0.1)]}
    grid["trainer"]["accelerator"] = "cpu"
    shutil.copytree(ROOT / "dermadapt", "package", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(identity, "_PACKAGE", Path("package").absolute())
    monkeypatch.setattr(adapter, "has_bfloat16_units", lambda: False)
    assert len(names := run_names(grid)) == 2
    assert not names & run_names(grid | {"trainer": {**grid["trainer"], "precision": "bf16-mixed"}})
    step = Path("package/model/adapter.py")
    step.write_text(step.read_text() + "# A comment\n")
    assert run_names(grid) == names
    step.write_text(step.read_text() + "changed = True\n")
    assert not names & (edited := run_names(grid))
    monkeypatch.setattr(adapter, "has_bfloat16_units", lambda: True)
    assert not edited & run_names(grid)


def test_an_option_may_be_for_one_target_only(grid):
    table = pd.read_csv("A.csv")
    table.assign(label=(table.label == "melanoma").astype(int)).to_csv("binary.csv", index=False)
    grid |= {"targets": ["A.csv", "binary.csv"], "methods": ["SourceOnly"], "folds": 1}
    grid["data"]["label_map"] = {1: "melanoma", 0: "nevus"}
    (job,) = make_plan(GridConfig(**grid), Path("runs"), bench := Workbench(), CPU).jobs
    bench.run(job)
    named, binary = (json.loads(file.read_text())["epochs"] for file in job.results.values())
    assert named == binary and named[0]["auroc"] is not None


def test_a_slurm_time_means_what_it_means_to_slurm():
    pytest.importorskip("submitit", reason="needs the slurm extra")
    Path("executor.yaml").write_text("cluster: slurm\nslurm_time: 12:00:00\n")
    executor = executors.Executor.of(read_yaml("executor.yaml"), is_light=False, device=CPU)
    assert executor.parameters == {"slurm_time": 720}


def test_a_killed_benchmark_and_a_preempted_one_end_with_the_same_results(grid):
    grid |= {"targets": ["A.csv"], "seeds": [0, 1], "executor": {"workers": 1}}
    grid["methods"] = ["SourceOnly", "mine.Preempted"]
    code = "from dermadapt import benchmark; benchmark('grid.yaml', 'out')"
    written(grid)
    process = subprocess.Popen([sys.executable, "-c", code])
    while len(saved()) < 2 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0 and 2 <= len(before := saved()) < 8
    resumed = benchmark(grid, "out").results.drop(columns="seconds")
    assert {path: saved()[path] for path in list(before)} == before
    pytest.importorskip("submitit", reason="needs the slurm extra")
    Path("preempt").touch()
    submitted = benchmark({**grid, "executor": {"cluster": "local", "workers": 1}}, "submitted")
    assert not Path("preempt").exists() and not submitted.failures
    pd.testing.assert_frame_equal(resumed, submitted.results.drop(columns="seconds"))


@pytest.mark.parametrize(("limit", "threads"), [(16, "4"), (1, "1")])
def test_workers_divide_the_cores_and_gpus_and_keep_a_lower_limit(limit, threads, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: limit)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    environments = workers.divide_machine(workers=4, gpus=2)
    assert [one["CUDA_VISIBLE_DEVICES"] for one in environments] == ["3", "5", "3", "5"]
    assert {one["OMP_NUM_THREADS"] for one in environments} == {threads}
    for name, value in workers.divide_machine(workers=16, gpus=0)[0].items():
        monkeypatch.setenv(name, value)
    assert usable_cores() == 1


def test_failed_runs_are_reported_and_leave_the_rest_going(grid, command):
    grid |= {"targets": ["A.csv"], "folds": 1, "methods": ["mine.Raises", "mine.Dies", "DAN"]}
    status, printed = command("benchmark", written(grid), "--out=out")
    assert status == 1 and "my mistake" in printed and "process died" in printed
    assert set(pd.read_csv("out/results.csv").method) == {"DAN"}


def test_a_file_edited_while_its_run_waits_gives_no_result(grid):
    done = benchmark({**grid, "folds": 1, "methods": ["mine.Edits"]}, "out")
    assert set(done.results.target) == {"A"}
    assert "nevi.csv changed after the benchmark began" in done.failures[0]


@pytest.mark.parametrize(
    ("precision", "in_bfloat16"), [(None, True), ("32-true", False), (32, False)]
)
def test_float32_means_the_same_to_a_benchmark_as_to_fit(precision, in_bfloat16, grid, command):
    grid |= {"methods": ["SourceOnly"], "trainer": {"max_steps": 1, "precision": precision}}
    assert GridConfig(**grid).variants()[0].config.model.cpu_bfloat16 is in_bfloat16
    sections = written({name: grid[name] for name in ("model", "data", "trainer")})
    assert command("fit", sections, "--data.source", grid["source"])[0] == 0
    saved = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    assert saved["model"]["cpu_bfloat16"] is in_bfloat16


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"methods": ["DANNN"]}, "Unknown strategy"),
        ({"methods": ["DANN", "DANN"]}, "used twice"),
        ({"methods": [["DAN", "AFN"]]}, "different necks"),
        ({"seed": [1]}, "seed"),
        ({"seeds": 3}, "Expected list"),
        ({"folds": None}, "folds has no value"),
        ({"data": {"batch_size": None}}, "batch_size has no value"),
        ({"target_sizes": [None, 0]}, "target_sizes must be at least 1"),
        ({"data": {"seed": 1}}, "top of the config"),
        ({"targets": ["gone.csv"]}, "does not exist"),
        ({"backbones": []}, "backbones is empty"),
        ({"model": {"strategy": "MCC"}}, "under methods"),
        ({"data": {"validation_share": 0.1}}, "Omit validation_share"),
        ({"model": {"schedule": lambda progress: 1.0}}, "import path"),
        ({"criterion": "oracle"}, "criterion must be"),
    ],
)
def test_a_wrong_config_fails_before_any_run(changes, cause, grid):
    with pytest.raises(InputError, match=cause):
        benchmark({**grid, **changes}, "out")
    assert not Path("out").exists()


SCORES = "method,target,auroc,auprc\nSrc,A,0.6,0.3\nDANN,A,0.7,{}\n"


@pytest.mark.parametrize("text", [*map(SCORES.format, ["NA", "NaN"]), 2 * SCORES.format("")])
def test_results_saved_by_other_programs_read_as_ours(text):
    Path("ours.csv").write_text(SCORES.format(""))
    Path("theirs.csv").write_text(text)
    pd.testing.assert_frame_equal(read_results(Path("theirs.csv")), read_results(Path("ours.csv")))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("method,target,auroc,auprc\n", "no rows"),
        ("model,target,auroc,auprc\n", "no column named method.*Add it"),
        (SCORES.format("0.4\nTotal,,1.3,0.7"), "row 3 .* lacks a method or target"),
        (SCORES.format("40"), "row 2 .* above 1"),
        (SCORES.format("0.4\nDANN,A,0.9,0.4"), "row 3 .* other scores"),
    ],
)
def test_unclear_results_name_the_cause(text, cause):
    Path("results.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        benchmark(out=".")


def test_paired_intervals_cancel_what_the_methods_share():
    rows = [
        {"method": m, "target": "T", "seed": s, "fold": 0, "auroc": s / 10 + gain * (m == "B")}
        for m in "AB"
        for s, gain in enumerate([0.01, 0.02, 0.03])
    ]
    found = tables.paired(pd.DataFrame(rows), "auroc", "A").iloc[0]
    assert (found.gain, found.high - found.gain) == pytest.approx(
        (0.02, 4.303 * 0.01 / 3**0.5), rel=1e-3
    )


@needs_shared
@pytest.mark.parametrize(("metric", "place"), [("auroc", 0), ("auprc", 1)])
def test_the_published_scores_give_the_studys_tables_of_change(metric, place):
    scores = read_results(SHARED / "reference/published_scores.csv")
    ours = tables.change(scores, metric, tables.baseline_of(scores))
    text = (SHARED / "reference/study.txt").read_text(encoding="utf-8")
    lines = text.split("UDA method\tDAN")[1 + place].split("\n\n")[0].splitlines()
    theirs = [[float(cell) for cell in line.split("\t")[-10:]] for line in lines]
    assert ours.to_numpy() == pytest.approx(pd.DataFrame(theirs).to_numpy(), abs=0.006)
    assert (tables.means(scores, metric).to_numpy() == published(metric).to_numpy()).all()
