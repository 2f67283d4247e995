"""Runs what the README and the walk-throughs show, with tiny backbones in place of real ones."""

import re
import shlex
import shutil
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import timm
import yaml
from helpers import ROOT, TINY_FLAGS, write_images

from dermadapt.data.synthetic import write_clinics
from dermadapt.model import encoder

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    def tiny(name, pretrained, image_size):
        if "vit" in name:
            return timm.create_model("test_vit", num_classes=0, img_size=image_size, depth=5)
        return timm.create_model(
            "test_convnext" if "convnext" in name else "test_resnet", num_classes=0
        )

    demo = import_module("dermadapt.workflows.demo")
    monkeypatch.setattr(encoder, "create_timm", tiny)
    monkeypatch.setattr(demo, "write_clinics", partial(write_clinics, count=20))
    monkeypatch.setattr(demo, "_STEPS", 2)
    shutil.copytree(ROOT / "configs", "configs")


def downloads():
    """Stand-ins for the published tables, with a few images in every domain."""
    sites = [("back", "anterior torso"), ("face", "head/neck"), ("foot", "palms/soles")]
    cells = product("HBM", [25, 60], sites, ["mel", "nv"], range(3))
    rows = pd.DataFrame(cells, columns=["clinic", "age", "site", "dx", "copy"])
    rows = rows.assign(
        image=rows.clinic + rows.index.astype(str), lesion_id="BCN_" + rows.index.astype(str)
    )
    rows = rows.assign(localization=rows.site.str[0], anatom_site_general=rows.site.str[1])
    ham, bcn, msk = (rows[rows.clinic == letter] for letter in "HBM")
    write_images("images/msk", rows.image + ".jpg")
    ham.drop(columns="anatom_site_general").to_csv("HAM10000_metadata.csv")
    bcn[["image", "age", "anatom_site_general", "lesion_id"]].to_csv(
        "ISIC_2019_Training_Metadata.csv"
    )
    truth = pd.get_dummies(bcn.dx, dtype=float).assign(image=bcn.image)
    truth.to_csv("ISIC_2019_Training_GroundTruth.csv")
    msk.rename(columns={"image": "isic_id"}).to_csv("images/msk/metadata.csv")


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README.md", "model/report.html"),
        ("docs/adapt.md", "model.onnx"),
        ("docs/benchmark.md", "shift/report.html"),
        ("docs/training.md", "lightning_logs/version_1/hparams.yaml"),
        ("docs/strategy.md", "comparison/report.html"),
    ],
)
def test_the_page_works_from_top_to_bottom(page, made, command):
    if "benchmark" in page:
        downloads()
    for language, title, text in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            for line in re.findall(r"dermadapt .*", text):
                status, printed = command(*shlex.split(line, comments=True)[1:])
                assert status == 0, printed
    assert Path(made).exists()


@pytest.mark.parametrize("page", ["configuration", "methods"])
def test_the_configs_shown_train(page, clinics, command):
    blocks = BLOCK.findall((ROOT / f"docs/{page}.md").read_text(encoding="utf-8"))
    data = ["--data.source", clinics[0], "--data.target", clinics[1], "--data.steps_per_epoch=2"]
    for text in [text for language, _, text in blocks if language == "yaml"]:
        assert set(yaml.safe_load(text)) <= {"model", "data", "trainer"}
        Path("shown.yaml").write_text(text)
        brief = [*TINY_FLAGS[1:], "--trainer.max_epochs=1", "--trainer.devices=1"]
        status, printed = command("fit", "--config=shown.yaml", *data, *brief)
        assert status == 0, printed
