"""Small models and files that many tests use."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from deep_coral import DeepCORAL
from lightning import Trainer
from mean_teacher import MeanTeacher
from PIL import Image

from dermadapt import DomainAdapter, DomainDataModule
from dermadapt.model.backbones import Backbone
from dermadapt.strategies.combination import built_in
from dermadapt.workflows.recipe import Recipe

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared has the real data")

STRATEGIES = {**built_in(), "DeepCORAL": DeepCORAL, "MeanTeacher": MeanTeacher}
TINY_FLAGS = ["--model.backbone=test_resnet", "--model.pretrained=false", "--data.image_size=32"]
TINY_ADAPT = {
    "pretrained": False,
    "image_size": 32,
    "recipe": Recipe(
        [
            Backbone("test_convnext", [-2, -1], ["centre", "max"], ["plain", "colour_constant"]),
            Backbone("test_vit", [-1], ["centre"], ["zoomed"]),
        ],
        folds=3,
    ),
}


def tiny_data(source, target=None, **settings):
    return DomainDataModule(
        source, target, **{"image_size": 32, "batch_size": 4, "steps_per_epoch": 4, **settings}
    )


def tiny_model(strategy=None, **settings):
    return DomainAdapter(strategy, **{"backbone": "test_resnet", "pretrained": False, **settings})


def quiet_trainer(**settings):
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    return Trainer(**{**dict.fromkeys(off, False), "accelerator": "cpu", **settings})


def fitted(model, data, **settings):
    quiet_trainer(**{"max_epochs": 2, **settings}).fit(model, data)
    return model


def differing(first, second):
    """The names of the tensors that are not bit for bit the same in two state dicts."""
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


def table_of(path):
    """A generated clinic as a DataFrame with absolute paths."""
    table = pd.read_csv(path)
    return table.assign(image=[str(path.parent / name) for name in table.image])


def noise(seed, size=(20, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype="u1"))


def write_images(folder, names, seed=0):
    for number, name in enumerate(names):
        (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
        noise([seed, number]).save(Path(folder) / name)


def write_odd_pictures(folder, side=40):
    """Pictures that no model can judge, each named after its warning."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    grain = np.random.default_rng(0).integers(24, size=(side, side, 3), dtype="u1")
    Image.fromarray(grain).save(Path(folder) / "too dark.png")
    Image.new("RGB", (side, side), (220, 170, 150)).save(Path(folder) / "blank.png")


def python(*arguments, **options):
    """Run a fresh interpreter, and give what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
