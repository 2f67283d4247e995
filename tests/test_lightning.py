"""Lightning's own callbacks, tuners and flags work, or are refused before training."""

import io
import multiprocessing
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from helpers import differing, fitted, quiet_trainer, table_of, tiny_data, tiny_model
from lightning import Callback
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision, TorchSyncBatchNorm
from lightning.pytorch.tuner import Tuner
from timm.layers import BatchNormAct2d, SyncBatchNormAct

from dermadapt import DomainAdapter, DomainDataModule, InputError, Strategy
from dermadapt.errors import DivergedError
from dermadapt.model.schedules import constant
from dermadapt.strategies import DANN, MCC

PIXELS = torch.randint(256, (4, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


class Records(Callback):
    """Keeps what `read` gives after each step."""

    def __init__(self, read):
        self.read, self.found = read, []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.found.append(self.read(module, batch))


def head_weights():
    return Records(lambda module, _: module.predictor.network.head.weight.detach().clone())


@pytest.fixture(scope="module")
def trained(clinics, tmp_path_factory):
    model = fitted(tiny_model(), tiny_data(*clinics), max_epochs=1).eval()
    model.trainer.save_checkpoint(path := tmp_path_factory.mktemp("trained") / "model.ckpt")
    return model, path


@pytest.mark.parametrize("blocks", [None, 1])
def test_ema_averages_the_weights_and_its_checkpoint_predicts_and_resumes(blocks, clinics):
    def run(epochs, ckpt_path=None):
        model = tiny_model(DANN(hidden=8), trainable_blocks=blocks, schedule=constant)
        callbacks = [steps := head_weights(), EMAWeightAveraging(decay=0.5)]
        trainer = quiet_trainer(max_epochs=epochs, callbacks=callbacks)
        trainer.fit(model, tiny_data(*clinics), ckpt_path=ckpt_path)
        return model.eval(), steps.found

    model, (first, second, third, fourth) = run(1)
    expected = (first + second) / 8 + third / 4 + fourth / 2
    torch.testing.assert_close(model.predictor.network.head.weight, expected)
    model.trainer.save_checkpoint("ema.ckpt")
    assert torch.equal(DomainAdapter.load_from_checkpoint("ema.ckpt")(PIXELS), model(PIXELS))
    assert len(run(2, "ema.ckpt")[1]) == 4


def test_swa_averages_the_weights_and_leaves_frozen_statistics_alone(clinics):
    backbone = tiny_model().build(data := tiny_data(*clinics)).backbone
    backbone.bn1.running_mean.normal_()
    frozen = backbone.bn1.running_mean.clone()
    model = tiny_model(MCC(), backbone=backbone, trainable_blocks=1)
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2)
    fitted(model, data, max_epochs=3, callbacks=[averaging, steps := head_weights()])
    expected = (steps.found[3] + steps.found[7]) / 2
    torch.testing.assert_close(model.predictor.network.head.weight, expected)
    assert torch.equal(backbone.bn1.running_mean, frozen)


def test_the_learning_rate_that_is_found_is_used(clinics):
    def rates():
        return Records(lambda m, _: [group["lr"] for group in m.optimizers().param_groups])

    model, data = tiny_model(DANN(hidden=8), schedule=constant), tiny_data(*clinics)
    trainer = quiet_trainer(max_epochs=4, limit_val_batches=0, callbacks=[seen := rates()])
    # Up to a rate at which the loss overflows, which must end the search and not the program.
    search = {"num_training": 16, "max_lr": 1e12, "min_lr": 1e-30, "early_stop_threshold": None}
    found = Tuner(trainer).lr_find(model, datamodule=data, **search).suggestion()
    assert model.lr == found > 0
    model.lr = 0.002
    trainer.fit(model, data)
    assert seen.found == [pytest.approx([0.002, 0.0002])] * 16

    finder = LearningRateFinder(num_training_steps=14, max_lr=0.01, early_stop_threshold=None)
    model = tiny_model(schedule=constant)
    fitted(model, data, max_epochs=4, limit_val_batches=0, callbacks=[finder, seen := rates()])
    assert seen.found[-1] == pytest.approx([model.lr, model.lr / 10])


def test_overfit_batches_repeats_the_same_batches(clinics):
    seen = Records(lambda _, batch: torch.cat([batch.source.images, batch.target.images]))
    fitted(tiny_model(MCC()), tiny_data(*clinics), overfit_batches=2, callbacks=[seen])
    first, second, third, fourth = seen.found
    assert torch.equal(first, third) and torch.equal(second, fourth)
    assert not torch.equal(first, second)


def test_loggers_get_the_hyperparameters(clinics):
    model = tiny_model([DANN(hidden=8), MCC(weight=0.5)], lr=0.5)
    model.lr = 0.003
    fitted(model, tiny_data(*map(table_of, clinics)), max_epochs=1, logger=CSVLogger("logs"))
    logged = yaml.safe_load(next(Path("logs").rglob("hparams.yaml")).read_text())
    expected = {"strategy": "DANN+MCC", "MCC.weight": 0.5, "backbone": "test_resnet", "lr": 0.003}
    assert logged.items() >= {**expected, "batch_size": 4, "image_size": 32}.items()


def test_load_from_checkpoint_takes_lightnings_arguments(trained):
    model, path = trained
    for given, arguments in [
        (path, {"map_location": torch.device("cpu"), "hparams_file": None, "strict": True}),
        (path.as_uri(), {"map_location": {"cuda:0": "cpu"}, "weights_only": True}),
        (io.BytesIO(path.read_bytes()), {"map_location": lambda storage, _: storage}),
    ]:
        loaded = DomainAdapter.load_from_checkpoint(given, **arguments, lr=0.5)
        assert torch.equal(loaded(PIXELS), model(PIXELS)) and loaded.lr == 0.5
    on_meta = DomainAdapter.load_from_checkpoint(path, "meta")
    assert on_meta.device.type == on_meta.predictor.device.type == "meta"
    with pytest.raises(InputError, match="hparams_file"):
        DomainAdapter.load_from_checkpoint(path, hparams_file="hparams.yaml")

    stored = torch.load(path)
    del stored["state_dict"]["predictor.network.head.bias"]
    torch.save(stored, "lacking.ckpt")
    with pytest.raises(InputError, match="does not fit"):
        DomainAdapter.load_from_checkpoint("lacking.ckpt")
    with pytest.warns(UserWarning, match=r"lacks \[network.head.bias"):
        DomainAdapter.load_from_checkpoint("lacking.ckpt", strict=False)


def test_bf16_true_trains_and_scores_in_float32(clinics):
    dtypes = Records(lambda module, _: module.predictor.network.head.weight.dtype)
    model, data = tiny_model(MCC()), tiny_data(*clinics)
    trainer = quiet_trainer(max_epochs=1, precision="bf16-true", callbacks=[dtypes])
    trainer.fit(model, data)
    assert dtypes.found == [torch.bfloat16] * 4
    assert trainer.predict(model, data)[0].dtype == torch.float32
    assert model.eval()(PIXELS).dtype == torch.float32


@pytest.mark.parametrize(
    ("settings", "precision", "cause"),
    [
        ({"strategy": "DANN"}, "bf16-true", "DANN's state.*bf16-mixed"),
        ({"trainable_blocks": 0}, "bf16-true", "frozen prefix.*bf16-mixed"),
        ({}, "16-true", "16-mixed"),
    ],
)
def test_half_precision_weights_are_refused_where_they_do_harm(settings, precision, cause, clinics):
    with pytest.raises(InputError, match=cause):
        fitted(model := tiny_model(**settings), tiny_data(*clinics), precision=precision)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


class Synchronises(Callback):
    """Converts the layers when a GPU's DDP would. In one process they compute as before."""

    def on_fit_start(self, trainer, module):
        TorchSyncBatchNorm().apply(module)

    def on_train_start(self, trainer, module):
        self.kinds = {type(layer) for layer in module.modules()}

    def on_fit_end(self, trainer, module):
        TorchSyncBatchNorm().revert(module)


@pytest.mark.parametrize("blocks", [None, 0])
def test_sync_batchnorm_keeps_activations_and_the_cache(blocks, clinics, empty_cache):
    def run(*callbacks):
        model = tiny_model(backbone="test_efficientnet", trainable_blocks=blocks)
        return fitted(model, tiny_data(clinics[0]), max_epochs=1, callbacks=[*callbacks]).eval()

    model, expected = run(seen := Synchronises()), run()
    assert torch.nn.SyncBatchNorm in seen.kinds
    assert (SyncBatchNormAct if blocks is None else BatchNormAct2d) in seen.kinds
    assert list(map(type, model.modules())) == list(map(type, expected.modules()))
    assert not differing(model.state_dict(), expected.state_dict())
    assert len(list(empty_cache.glob("*/features-*"))) == (blocks == 0)


def test_layers_that_change_without_their_weights_get_other_cache_entries(clinics):
    model = tiny_model(backbone="test_efficientnet", trainable_blocks=0).build(tiny_data(*clinics))
    fingerprints = [(fingerprint := model.input_spec.prefix.fingerprint)()]
    TorchSyncBatchNorm().apply(model)
    fingerprints.append(fingerprint())
    model.backbone.conv_stem.weight.copy_(model.backbone.conv_stem.weight.flip(1))
    assert len({*fingerprints, fingerprint()}) == 3


def test_predicting_on_another_datamodules_loader_gives_its_names(trained, clinics):
    model, other = trained[0], table_of(clinics[0])[::-1][:9]
    (trainer := quiet_trainer()).predict(model, tiny_data(None, other))
    expected = model.predictions
    trainer.predict(model, tiny_data(*clinics))
    trainer.predict(model, tiny_data(None, other).predict_dataloader())
    assert list(model.predictions.image) == list(other.image)
    pd.testing.assert_frame_equal(model.predictions, expected)

    unsized = DomainDataModule(target=other[:2])
    with pytest.raises(InputError, match="input_spec"):
        trainer.predict(model, unsized.predict_dataloader())
    trainer.predict(model, unsized.predict_dataloader(model.input_spec))
    assert list(model.predictions.image) == list(other.image[:2])
    # Made without the model, this loader would score the images that trained it.
    with pytest.raises(InputError, match="input_spec"):
        trainer.test(model, tiny_data(*clinics[::-1]).test_dataloader())


class Overflows(Strategy):
    """Makes the network's input to its neck infinite at these steps."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.step = steps, 0

    def setup(self, context):
        context.network.encoder.register_forward_hook(self.spoil)

    def spoil(self, encoder, _inputs, features):
        return features + 1e6 if encoder.training and self.step in self.steps else features

    def after_step(self, network):
        self.step += 1

    def loss(self, source, target):
        return torch.tensor(0.0)


def test_a_16_bit_overflow_skips_its_step_and_only_a_streak_ends_the_run(clinics):
    def run(overflowing, steps):
        half = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        model = tiny_model(Overflows(overflowing), backbone=torch.nn.Conv2d(3, 4, 8, 8))
        data = tiny_data(*clinics, steps_per_epoch=steps)
        fitted(model, data, max_epochs=1, plugins=[half], callbacks=[seen := head_weights()])
        return model, seen.found

    model, (first, second, third, _) = run([1], 4)
    assert torch.equal(first, second) and not torch.equal(second, third)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    for overflowing, steps, cause in [(range(1, 30), 30, "step 21"), (range(4), 4, "every step")]:
        with pytest.raises(DivergedError, match=cause):
            run(overflowing, steps)


def test_workers_stay_between_epochs_and_end_with_the_run(clinics):
    others = set(multiprocessing.active_children())
    seen = Records(lambda *_: {p.pid for p in set(multiprocessing.active_children()) - others})
    fitted(tiny_model(), tiny_data(clinics[0], num_workers=1), max_epochs=3, callbacks=[seen])
    assert len(seen.found[0]) == 2 and all(found == seen.found[0] for found in seen.found)
    assert set(multiprocessing.active_children()) <= others
