"""Each test runs on the CPU, and with `pytest -m gpu` on a GPU. The reference is always the CPU."""

from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import STRATEGIES, TINY_ADAPT, fitted, tiny_data, tiny_model
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parameters_to_vector

from dermadapt import Neck, adapt, benchmark, classify, shift
from dermadapt.strategies import DANN

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
ON_GPU = pytest.param(
    GPU, id="gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="needs a GPU")]
)
pytestmark = pytest.mark.parametrize("device", ["cpu", ON_GPU])


@pytest.fixture
def devices_used():
    """The types of device on which any layer has run."""
    used = set()
    with register_module_forward_hook(lambda _, __, out: used.update(devices_of(out))):
        yield used


def devices_of(output):
    return [output.device.type] if torch.is_tensor(output) else []


class Course(Callback):
    """A run's losses, and how far its weights moved."""

    def __init__(self):
        self.losses = []

    def on_train_start(self, trainer, module):
        self.start = self.weights(module)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(float(outputs["loss"]))
        self.update = self.weights(module) - self.start

    def weights(self, module):
        return parameters_to_vector(p.contiguous() for p in module.parameters()).detach().cpu()


def course_of(name, clinics, num_workers, **settings):
    kind = STRATEGIES[name]
    strategy = kind(hidden=64) if issubclass(kind, DANN) else kind()
    # No dropout, since each type of device draws its own random numbers.
    model = tiny_model(strategy, backbone="test_convnext", neck=Neck(32))
    data = tiny_data(*clinics, batch_size=8, steps_per_epoch=2, num_workers=num_workers)
    fitted(model, data, callbacks=[course := Course()], num_sanity_val_steps=0, **settings)
    return course


@cache
def in_float32(name, *clinics):
    return course_of(name, clinics, num_workers=0, precision="32-true")


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_trains_in_mixed_precision_as_in_float32(name, precision, device, clinics):
    # The default scale overflows at first by design, and the steps skipped would differ.
    scaler = torch.amp.GradScaler(device, init_scale=64) if precision == "16-mixed" else None
    plugin = MixedPrecision(precision, device, scaler)
    found = course_of(name, clinics, num_workers=1, accelerator=device, devices=1, plugins=plugin)
    expected = in_float32(name, *clinics)
    assert found.losses != expected.losses, "the precision had no effect"
    assert found.losses == pytest.approx(expected.losses, rel=0.05)
    assert (found.update - expected.update).norm() < 0.3 * expected.update.norm()


def assert_same_predictions(found, expected):
    pd.testing.assert_series_equal(found.p_melanoma, expected.p_melanoma, atol=5e-3)
    # Rounding may move an image that lies on a threshold.
    assert (found.flagged != expected.flagged).sum() <= 1


def test_adapt(device, clinics, adapted, empty_cache, devices_used):
    found = adapt(*clinics, "out", device=device, **TINY_ADAPT)
    assert device in devices_used
    assert_same_predictions(found.predictions, adapted.predictions)
    again = classify("out/model.ckpt", clinics[1], device="cpu")
    assert_same_predictions(again.predictions, adapted.predictions)


def test_classify(device, clinics, adapted, empty_cache, devices_used):
    found = classify(adapted.folder / "model.ckpt", clinics[1], device=device)
    assert device in devices_used
    assert_same_predictions(found.predictions, adapted.predictions)


def test_shift(device, clinics, monkeypatch, devices_used):
    def measured(device, cache):
        monkeypatch.setenv("DERMADAPT_CACHE", cache)
        tiny = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}
        return shift(*clinics, device=device, **tiny)

    found = measured(device, "first")
    assert device in devices_used
    pd.testing.assert_series_equal(found.value, measured("cpu", "second").value, atol=0.05)


WATCHED = """
import multiprocessing, pathlib
from dermadapt.strategies import DANN

class Watched(DANN):
    def loss(self, source, target):
        seen = source.features.device.type, len(multiprocessing.active_children()) > 0
        pathlib.Path("seen.txt").write_text(repr(seen))
        return super().loss(source, target)
"""


def test_benchmark(device, clinics):
    Path("watched.py").write_text(WATCHED)
    on_cpu = {"data": {"num_workers": 0}, "trainer": {"accelerator": "cpu"}}
    grid = {
        "source": clinics[0],
        "targets": [clinics[1]],
        "methods": ["watched.Watched", {"name": "CPU", "strategy": "DANN", **on_cpu}],
        "folds": 1,
        "model": {"backbone": "test_convnext", "pretrained": False},
        "data": {"image_size": 32, "steps_per_epoch": 10, "num_workers": 1},
        "trainer": {"max_epochs": 2, "precision": "32-true"},
        "executor": {"workers": 1},
    }
    done = benchmark(grid, "out", device=device)
    assert not done.failures and Path("seen.txt").read_text() == repr((device, True))
    auroc = done.results.query("selection == 'last'").set_index("method").auroc
    assert auroc["Watched"] == pytest.approx(auroc["CPU"], abs=0.03) and auroc["CPU"] > 0.7
