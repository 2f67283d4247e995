"""Objects that are used again, changed or looked into behave as they appear to."""

import ctypes
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import timm
import torch
from helpers import differing, fitted, quiet_trainer, table_of, tiny_data, tiny_model
from lightning import Callback
from PIL import Image
from torch import nn

from dermadapt import DomainAdapter, InputError, Neck, Strategy
from dermadapt.model import adapter
from dermadapt.model.precision import full_precision
from dermadapt.strategies import AFN, DANN, MCC


@pytest.fixture(scope="module")
def trained(clinics, private_cache):
    return fitted(tiny_model(), tiny_data(clinics[0]), max_epochs=1).eval()


def scores(model, data):
    return quiet_trainer().test(model, data, verbose=False)[0]


def test_a_run_leaves_no_trace_in_the_datamodule(clinics):
    def first_batch(data):
        batch = next(iter(data.train_dataloader()))
        return torch.cat([batch.source.images, batch.target.images])

    used = tiny_data(*clinics)
    fitted(tiny_model(trainable_blocks=0), used, max_epochs=1)
    assert torch.equal(first_batch(used), first_batch(tiny_data(*clinics)))
    models = [fitted(tiny_model(MCC()), d, max_epochs=1) for d in (used, tiny_data(*clinics))]
    assert not differing(*(model.state_dict() for model in models))


def test_a_plain_loop_gets_new_batches_in_each_epoch(clinics):
    loader = tiny_data(*clinics).train_dataloader()
    assert [batch.number for _ in range(2) for batch in loader] == list(range(8))


def test_a_new_target_or_fold_takes_effect(trained, clinics):
    data, other = tiny_data(*clinics), table_of(clinics[1])[:30]
    found = [scores(trained, data)]
    data.target = other
    found.append(scores(trained, data))
    data.fold = 1
    found.append(scores(trained, data))
    assert found[0] != found[1] == scores(trained, tiny_data(clinics[0], other))
    assert found[1] != found[2]
    np.testing.assert_equal(found[2], scores(trained, tiny_data(clinics[0], other, fold=1)))
    data.fold = 7
    with pytest.raises(InputError, match="below 5"):
        scores(trained, data)


@pytest.mark.parametrize(
    ("name", "value"),
    [("strategy", MCC()), ("backbone", nn.Identity()), ("trainable_blocks", 0), ("neck", Neck())],
)
def test_a_setting_that_decides_the_layers_cannot_be_set(name, value):
    with pytest.raises(InputError, match=f"{name}.*new DomainAdapter"):
        setattr(tiny_model(), name, value)


@pytest.mark.parametrize("fails", [False, True])
def test_a_fit_leaves_the_random_state_and_the_allocator(fails, clinics, monkeypatch):
    class Fails(Callback):
        def on_train_batch_end(self, *_):
            if fails:
                raise KeyError

    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    data, model = tiny_data(*clinics), tiny_model(DANN(hidden=8))
    opened, library = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *_: opened.append(name) or library(name))
    before = state()
    with pytest.raises(KeyError) if fails else nullcontext():
        fitted(model, data, max_epochs=1, callbacks=[Fails()])
    assert state() == before
    assert None not in opened, "the C library was opened, as for mallopt"


def test_a_model_from_a_predictor_says_why_it_keeps_its_neck(trained, clinics):
    with pytest.warns(UserWarning, match="AFN prescribes.*keeps its own neck"):
        model = DomainAdapter.from_predictor(trained.predictor.copy(), strategy=AFN())
    assert not differing(model.predictor.state_dict(), trained.predictor.state_dict())
    fitted(model, tiny_data(*clinics), max_epochs=1)
    assert differing(model.predictor.state_dict(), trained.predictor.state_dict())
    with pytest.raises(InputError, match="its own neck"):
        DomainAdapter.from_predictor(trained.predictor, neck=Neck(8))


def test_each_fit_starts_its_strategies_afresh(clinics):
    class Start(Callback):
        def on_train_start(self, trainer, module):
            self.steps = int(module.strategies["DANN"].discriminator[1].num_batches_tracked)

    model, start = tiny_model(DANN(hidden=8)), Start()
    for target in (clinics[1], clinics[1], table_of(clinics[1])[:30]):
        fitted(model, tiny_data(clinics[0], target), max_epochs=1, callbacks=[start])
        assert start.steps == 0


def test_building_ahead_changes_nothing_and_shows_the_backbone(clinics):
    model, data = tiny_model(DANN(hidden=8)), tiny_data(*clinics)
    with pytest.raises(InputError, match="build"):
        model.backbone  # noqa: B018
    assert isinstance(model.build(data).backbone, timm.models.ResNet)
    expected = fitted(tiny_model(DANN(hidden=8)), data, max_epochs=1)
    assert not differing(fitted(model, data, max_epochs=1).state_dict(), expected.state_dict())
    assert tiny_model(backbone=(own := nn.Conv2d(3, 4, 3))).backbone is own


def test_training_a_calibrated_model_says_that_the_calibration_is_gone(adapted, clinics):
    model = DomainAdapter.load_from_checkpoint(adapted.folder / "model.ckpt", strategy=MCC())
    assert model.predictor.is_calibrated
    with pytest.warns(UserWarning, match="calibration and threshold are gone"):
        fitted(model, tiny_data(*clinics), max_epochs=1)
    assert not model.predictor.is_calibrated


@pytest.mark.parametrize("made_by", ["fit", "adapt"])
def test_features_of_paths_and_pil_images(made_by, trained, adapted, clinics):
    model, table = trained, table_of(clinics[1])[:18]
    if made_by == "adapt":
        model = DomainAdapter.load_from_checkpoint(adapted.folder / "model.ckpt")
    features = model.train().features(table.image)
    assert model.training and not features.requires_grad
    model.eval()
    assert torch.equal(features, model.features(map(Image.open, table.image)))
    torch.testing.assert_close(model.features(table.image[0]), features[:1], atol=1e-4, rtol=1e-4)
    predictor = model.predictor
    logits = predictor.network.head(features) @ predictor.scale + predictor.offset
    expected = torch.cat(quiet_trainer().predict(model, tiny_data(None, table)))
    torch.testing.assert_close(logits.softmax(1), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match=r"gone\.png \(missing"):
        model.features(["gone.png"])


def test_gradients_reach_the_pixels(trained):
    pixels = torch.randint(256, (2, 3, 36, 36), dtype=torch.uint8)
    logits = trained(inputs := pixels.float().requires_grad_())
    assert torch.equal(logits, trained(pixels))
    assert torch.autograd.grad(logits[:, 0].sum(), inputs)[0].abs().sum() > 0
    with pytest.raises(InputError, match="from 0 to 255"):
        trained(pixels / 255)


class Autocasts(Strategy):
    def setup(self, context):
        self.seen = seen = set()
        context.network.encoder.register_forward_hook(
            lambda *_: seen.add(torch.is_autocast_enabled("cpu"))
        )

    def loss(self, source, target):
        return 0.0


@pytest.mark.parametrize("asked", [None, True])
def test_float32_is_float32_unless_bfloat16_is_asked_for(asked, clinics, monkeypatch):
    monkeypatch.setattr(adapter, "has_bfloat16_units", lambda: True)
    model = tiny_model(strategy := Autocasts(), cpu_bfloat16=asked)
    fitted(model, tiny_data(*clinics), max_epochs=1, precision="32-true", limit_val_batches=0)
    assert strategy.seen == {bool(asked)}


def set_precision(interface, lowered):
    if interface == "old":
        torch.set_float32_matmul_precision("medium" if lowered else "highest")
    else:
        torch.backends.fp32_precision = "tf32" if lowered else "none"
        torch.backends.mkldnn.matmul.fp32_precision = "bf16" if lowered else "none"


@pytest.mark.parametrize("interface", ["old", "new"])
def test_scores_keep_their_precision_under_either_tf32_interface(
    interface, clinics, empty_cache, request
):
    def settings():
        cuda = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        return [one.fp32_precision for one in (*cuda, torch.backends.mkldnn.matmul)]

    model = tiny_model(backbone="test_vit", trainable_blocks=0).build(tiny_data(*clinics)).eval()
    data, pictures = tiny_data(None, table := table_of(clinics[1])[:8]), table.image
    expected = model.features(pictures)
    request.addfinalizer(partial(set_precision, interface, False))
    set_precision(interface, True)
    lowered = settings()
    assert torch.equal(model.features(pictures), expected)
    (batch,) = data.predict_dataloader(model.input_spec)
    assert torch.equal(model.predictor.encode(batch.images)[0], expected)
    with full_precision(torch.device("cuda")):
        assert settings()[:2] == ["ieee", "ieee"]
    assert settings() == lowered
    set_precision(interface, False)
    assert torch.backends.cudnn.allow_tf32, "torch's export reads this, and it can raise"
