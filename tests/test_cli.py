import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from helpers import ROOT, TINY_FLAGS, python, quiet_trainer, table_of, tiny_data

from dermadapt import demo
from dermadapt.workflows import export as exporting
from dermadapt.workflows.benchmark.config import GridConfig
from dermadapt.workflows.configs import parse_as, read_yaml


def test_help_loads_nothing_heavy():
    code = """
import contextlib, sys
from dermadapt.cli.main import main
for arguments in (["--help"], ["fti"], ["domains", "--help"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"torch", "pandas", "numpy"} & set(sys.modules)
"""
    assert "adapt" in python("-c", code)


def test_fit_validate_test_and_predict_with_everything_replaced_from_yaml(clinics, command):
    Path("mine.yaml").write_text(
        "\ufeffmodel:\r\n"
        "  strategy: [{class_path: DAN}, {class_path: MCC, init_args: {weight: 5e-1}}]\r\n"
        "  backbone: [test_resnet, {name: test_convnext, layers: [-1], pools: [centre]}]\r\n"
        "  pretrained: false\r\n"
        "  neck: {width: 16}\r\n"
        "  optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 1e-3}}\r\n"
        "  schedule: dermadapt.model.schedules.cosine\r\n"
        "data:\r\n"
        "  image_size: 32\r\n"
        "  augment:\r\n"
        "    - class_path: albumentations.OneOf\r\n"
        "      init_args: {transforms: [{class_path: albumentations.VerticalFlip}]}\r\n"
        "trainer: {max_steps: 3}\r\n",
        encoding="utf-8",
        newline="",
    )
    source = table_of(clinics[0])
    source.loc[:4, "label"] = "bcc"
    source.to_csv("007", index=False)
    data = ["--data.source", "007", "--data.target", clinics[1]]
    status, printed = command(
        "fit", "--config=mine.yaml", *data, "--classes", "mel", "nv", "--seed=3"
    )
    assert status == 0 and "5 images of other classes" in printed, printed
    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*")
    stored = torch.load(checkpoint)
    assert stored["optimizer_states"][0]["param_groups"][0]["initial_lr"] == 1e-3
    assert stored["dermadapt"]["neck"]["width"] == 16

    saved = ["--config=lightning_logs/version_0/config.yaml", "--ckpt_path", checkpoint]
    assert (
        yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())["data"]["seed"]
        == 3
    )
    assert "val/auroc" in command("validate", *saved)[1]
    assert "target/auprc" in command("test", *saved)[1]
    predict = ["predict", "--ckpt_path", checkpoint, "--data.target", clinics[1]]
    assert command(*predict)[0] == 0 and command(*predict)[0] == 1
    table = pd.read_csv("predictions.csv")
    assert list(table) == ["image", "p_melanoma", "p_nevus", "prediction", "flagged", "warning"]
    assert list(table.image) == list(pd.read_csv(clinics[1]).image)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data.source=gone.csv"], "gone.csv does not exist"),
        (["--model.strategy=DANNN"], "Unknown strategy. Choose from ADDA"),
        (["--model.strategy=nofile.Mine"], "Unknown strategy"),
        (["--model.strategy=DANN"], "--data.target"),
        (["--model.strategy=DANN", "--model.strategy.weight=-1"], "weight must be at least 0"),
        (["--model.strategy=[ADDA, BSP]"], "different phases"),
        (["--classes=mel"], "only one class"),
        (["--data.batch_size=1"], "batch_size must be at least 2"),
        (["--data.bach_size=1"], "bach_size"),
        (["--trainer.precision=12"], "precision"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--config=gone.yaml"], "gone.yaml does not exist"),
        (["--config=tabs.yaml"], "no tabs"),
        (["--config=empty.yaml"], "empty.yaml is empty"),
        (["--config=blank.yaml"], "data.batch_size has no value"),
        (["--config={model: {backbone: }}"], "model.backbone has no value"),
        (["--config=nested.yaml"], "weight has no value"),
        (["--config=unquoted.yaml"], "in quotes"),
        (["--config=twice.yaml"], "model is given twice"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, clinics, command):
    Path("tabs.yaml").write_text("model:\n\tstrategy: DANN\n")
    Path("twice.yaml").write_text("model: {strategy: DANN}\nmodel: {lr: 0.1}\n")
    Path("empty.yaml").write_text("# model:\n")
    Path("blank.yaml").write_text("data:\n  batch_size:\n  max_target:\n")
    Path("nested.yaml").write_text("model:\n  strategy: {class_path: MCC, init_args: {weight: }}\n")
    Path("unquoted.yaml").write_text("data:\n  classes: [no, yes]\n")
    status, printed = command("fit", *TINY_FLAGS, "--data.source", clinics[0], *arguments)
    assert status == 1 and cause in printed.splitlines()[-1] and "Traceback" not in printed


def test_a_missing_extra_gives_the_install_command(command, monkeypatch):
    monkeypatch.setattr(exporting, "find_spec", lambda name: None)
    assert 'pip install ".[onnx]"' in command("export", "model.ckpt", "--out=model.onnx")[1]


@pytest.mark.parametrize(("name", "methods"), [("study", 9), ("laptop", 12), ("finetuned", 10)])
def test_the_grids_configs_build(name, methods):
    grid = parse_as(GridConfig, read_yaml(ROOT / f"configs/{name}.yaml"))
    assert len([variant.build() for variant in grid.variants()]) == methods


def test_the_demos_shift_hurts_and_adaptation_repairs_it(offline):
    auroc = demo().set_index(["model", "clinic"]).auroc
    assert auroc["not adapted", "source"] > 0.97 and auroc["not adapted", "target"] < 0.88
    assert auroc["adapted", "target"] > max(0.9, auroc["not adapted", "target"] + 0.1)


def test_the_quickstart_runs(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["quickstart"])
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert "p_melanoma" in capsys.readouterr().out


def test_the_users_own_module_learns_and_trains_its_strategy(clinics):
    example = runpy.run_path(str(ROOT / "examples/own_module.py"), run_name="__main__")
    model, trainer = example["model"], example["trainer"]
    learned = trainer.optimizers[0].state
    assert all(learned[p]["exp_avg"].any() for p in model.strategy.parameters() if p.ndim == 2)
    # New images from the source's camera, half of them melanomas.
    (scores,) = quiet_trainer().test(model, tiny_data(clinics[1], clinics[0]), verbose=False)
    assert scores["accuracy"] > 0.85


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_configs_read_as_windows_saves_them_and_as_people_mean_them(encoding, command, capsys):
    Path("configs").mkdir()
    Path("configs/data.yaml").write_text("source: Hôpital région.csv\r\nseed: 010\r\n", encoding)
    text = "# Réglages de l'été\r\nmodel:\r\ndata: data.yaml\r\ntrainer: {max_time: 1:12:00:00}\r\n"
    Path("configs/fit.yaml").write_text(text + "out: predictions.csv\r\n", encoding)
    with pytest.raises(SystemExit):
        command("fit", "--config", "configs/fit.yaml", "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["data"]["source"], config["data"]["seed"]) == ("Hôpital région.csv", 10)
    assert (config["trainer"]["max_time"], config["model"]["lr"]) == ("1:12:00:00", None)


def test_an_option_that_would_do_nothing_is_refused(clinics, command):
    trained = [*TINY_FLAGS, "--model.strategy=MCC", "--data.target", clinics[1], "--model.lr=0.1"]
    trained += ["--label_map", "{nevus: benign}"]
    trained += ["--trainer.max_steps=1", "--trainer.enable_model_summary=false"]
    assert command("fit", *trained, "--data.source", clinics[0])[0] == 0
    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*")
    assert torch.load(checkpoint)["dermadapt"]["classes"] == ["benign", "melanoma"]
    assert command("test", "--ckpt_path", checkpoint, *trained)[0] == 0
    for job, option, cause in [
        ("fit", "--out=run", "--trainer.default_root_dir"),
        ("test", "--overwrite", "Only predict"),
        ("fit", "--data.folds=3", "needs --data.fold"),
        ("test", "--model.strategy=DANN", "no effect on test"),
        ("test", "--model.backbone=test_vit", "brings its own backbones"),
        ("test", "--trainer.max_epochs=5", "no effect on test"),
        ("validate", "--trainer.gradient_clip_val=1", "no effect on validate"),
        ("predict", "--trainer.limit_test_batches=1", "no effect on predict"),
        ("fit", "--trainer.limit_test_batches=1", "no effect on fit"),
        ("predict", "--data.max_target=5", "no effect on predict"),
    ]:
        status, printed = command(
            job, "--ckpt_path", checkpoint, "--data.target", clinics[1], option
        )
        assert status == 1 and cause in printed.splitlines()[-1]
