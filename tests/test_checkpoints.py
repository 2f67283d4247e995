"""Stored models and results: safe to open, and still readable by later releases."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from helpers import ROOT, TINY_FLAGS, fitted, quiet_trainer, table_of, tiny_data, tiny_model
from timm.models.deit import VisionTransformerDistilled
from timm.models.resnet import BasicBlock, ResNet

from dermadapt import DomainAdapter, InputError, Neck, benchmark, classify
from dermadapt.strategies import ADDA, DANN
from dermadapt.workflows.benchmark.results import Run, result_rows

FIXTURES = ROOT / "tests/fixtures"
PIXELS = (torch.arange(4 * 3 * 32 * 32).reshape(4, 3, 32, 32) // 7 % 251).to(torch.uint8)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture(scope="module")
def checkpoint(clinics, tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model.ckpt"
    fitted(tiny_model(DANN(hidden=8)), tiny_data(*clinics)).trainer.save_checkpoint(path)
    return path


def changed(path, **header):
    stored = torch.load(path)
    torch.save({**stored, "dermadapt": {**stored["dermadapt"], **header}}, "bad.ckpt")


def flipped(path):
    data = bytearray(path.read_bytes())
    middle = slice(len(data) // 2, len(data) // 2 + 4096)
    data[middle] = bytes(byte ^ 255 for byte in data[middle])
    Path("bad.ckpt").write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: Path("bad.ckpt").write_bytes(path.read_bytes()[:9000]), "truncated"),
        (flipped, "damaged"),
        (lambda path: Path("bad.ckpt").write_text("image,label"), "not a checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, "bad.ckpt"), "not a dermadapt"),
        (lambda path: changed(path, format=3), "Upgrade dermadapt"),
        (lambda path: changed(path, neck=MakesAFolder()), "could run code"),
        (lambda path: changed(path, backbones=[{"name": "hf-hub:a/b"}]), "no backbone"),
        (lambda path: changed(path, classes=["a", "b", "c"]), "does not fit"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(spoil, cause, checkpoint, clinics, command, offline):
    spoil(checkpoint)
    for arguments in (
        ["classify", "bad.ckpt", clinics[1], "--out=p.csv"],
        ["test", "--ckpt_path=bad.ckpt", "--data.target", clinics[1]],
    ):
        status, printed = command(*arguments)
        assert status == 1 and cause in printed
    assert not Path("ran").exists()


def test_a_checkpoint_cannot_have_a_module_imported(checkpoint, clinics, command):
    Path("planted.py").write_text("class Planted: pass")
    settings = {"strategy": {"class_path": "planted.Planted"}, "_instantiator": "planted.Planted"}
    torch.save({**torch.load(checkpoint), "hyper_parameters": settings}, "model.ckpt")
    assert command("test", "--ckpt_path=model.ckpt", "--data.target", clinics[1])[0] == 0
    DomainAdapter.load_from_checkpoint("model.ckpt")
    assert "planted" not in sys.modules


def test_a_checkpoint_for_other_classes_or_another_strategy(checkpoint, clinics, command):
    table = table_of(clinics[0])
    table.assign(label=table.label.replace("nevus", "bcc")).to_csv("other.csv")
    common = [*TINY_FLAGS, "--ckpt_path", checkpoint, "--data.target", clinics[1]]
    for job in ("fit", "validate", "test"):
        status, printed = command(job, *common, "--data.source=other.csv")
        assert status == 1 and "nevus" in printed.splitlines()[-1]
    status, printed = command("fit", *common, "--data.source", clinics[0], "--model.strategy=MCC")
    assert status == 1 and "another strategy" in printed


def test_a_checkpoint_of_format_1_still_predicts_the_same(offline):
    model = DomainAdapter.load_from_checkpoint(FIXTURES / "format1.ckpt")
    expected = pd.read_csv(FIXTURES / "format1_predictions.csv", dtype={"image": str})
    with torch.no_grad():
        found = model.predictor.table(list("0123"), model(PIXELS), torch.zeros(4).long())
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False, atol=1e-4)
    assert 0 < model.predictor.threshold < 1


def test_a_fit_of_format_1_predicts_the_same_and_resumes(clinics):
    """It has ADDA's copy of two partly frozen backbones, and a DeiT without its second token."""

    def backbones():
        small = {"img_size": 32, "patch_size": 8, "embed_dim": 4, "depth": 2, "num_heads": 1}
        narrow = {"channels": [4] * 4, "stem_type": "deep", "stem_width": 4}
        deit = VisionTransformerDistilled(**small, num_classes=0)
        return [deit, ResNet(BasicBlock, [1] * 4, 0, **narrow)]

    def margins(model):
        return model.eval()(PIXELS).diff().flatten().tolist()

    def resumed(epochs):
        settings = {"trainable_blocks": 1, "views": ["plain", "turned"], "neck": Neck(0, False)}
        model = DomainAdapter(ADDA(hidden=4), backbones(), **settings)
        quiet_trainer(max_epochs=epochs).fit(model, tiny_data(*clinics), ckpt_path=path)
        return model

    path = FIXTURES / "format1_fit.ckpt"
    expected = pytest.approx([0.027058, 0.027983, 0.02782, 0.028246], abs=2e-6)
    assert margins(DomainAdapter.load_from_checkpoint(path, backbone=backbones())) == expected
    assert margins(resumed(epochs=1)) == expected
    assert margins(model := resumed(epochs=2)) != expected and model.global_step == 8


def test_a_checkpoint_of_format_2_still_predicts_the_same(offline):
    pictures = FIXTURES / "format2_pictures"
    expected = pd.read_csv(FIXTURES / "format2_predictions.csv", keep_default_na=False)
    found = classify(FIXTURES / "format2.ckpt", pictures).predictions
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)
    assert found.flagged.nunique() == 2 and found.warning.nunique() == 2


def test_a_config_of_format_1_still_runs(adapted, command):
    config = yaml.safe_load((adapted.folder / "config.yaml").read_text())
    del config["recipe"]["camera_weight"]
    config["recipe"] |= {"steps": 200, "shrinkage": 0.5, "label_smoothing": 0.8}
    Path("old.yaml").write_text(yaml.safe_dump(config))
    assert command("adapt", "--config=old.yaml", "--out=out")[0] == 0
    assert yaml.safe_load(Path("out/config.yaml").read_text())["recipe"]["shrinkage"] == 0.5


def test_classify_says_that_a_threshold_of_format_1_is_the_old_kind(adapted, clinics, command):
    old = command("classify", FIXTURES / "format1.ckpt", clinics[1], "--out=old.csv")[1]
    new = command("classify", adapted.folder / "model.ckpt", clinics[1], "--out=new.csv")[1]
    assert "threshold is the old kind" in old and "old kind" not in new
    table = pd.read_csv("old.csv")
    assert list(table.flagged) == list(table.prediction == "melanoma")


def test_results_of_format_1_still_make_their_report():
    shutil.copy(FIXTURES / "format1_results.csv", "results.csv")
    results, stored = benchmark(out=".").results, pd.read_csv("results.csv")
    assert set(results) == set(stored)
    pd.testing.assert_series_equal(results.auroc, stored.auroc)
    assert "paired difference from SourceOnly" in Path("report.html").read_text()
    stored.assign(format=2).to_csv("results.csv")
    with pytest.raises(InputError, match="Upgrade"):
        benchmark(out=".")


def test_a_saved_run_of_format_1_still_gives_its_rows():
    run = Run({"target": "target"}, FIXTURES / "format1_run.json")
    rows = result_rows(run, run.outcome(), "source")
    found = [(row["selection"], row["epoch"], row["auroc"]) for row in rows]
    assert found == [("last", 2, 0.7872), ("label_free", 1, 0.8088), ("oracle", 1, 0.8088)]
