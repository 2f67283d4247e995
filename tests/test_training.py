"""What always holds, and the adapter's settings."""

import shutil
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import differing, fitted, python, quiet_trainer, table_of, tiny_data, tiny_model
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch import nn

from dermadapt import DomainAdapter, DomainDataModule, InputError, Neck, Strategy
from dermadapt.data.augment import Augmenter
from dermadapt.errors import DivergedError
from dermadapt.model.schedules import constant
from dermadapt.strategies import ADDA, BSP, DANN, IWDAN, MCC, Neighbours
from dermadapt.workflows.training import train


@pytest.mark.parametrize("settings", [{}, {"fold": 1, "classes": ["mel", "nv"], "max_target": 20}])
def test_target_labels_never_reach_the_weights(settings, clinics):
    def weights(target):
        model = tiny_model([IWDAN(hidden=8), Neighbours()])
        return fitted(model, tiny_data(clinics[0], target, **settings)).state_dict()

    table = table_of(clinics[1])
    shuffled = table.assign(label=np.random.default_rng(0).choice(["mel", "nv", "bcc", ""], 61))
    expected = weights(table)
    assert not differing(expected, weights(shuffled))
    assert not differing(expected, weights(table.drop(columns="label")))


def test_class_folders_do_not_leak_labels_through_their_order(clinics):
    table, found = table_of(clinics[1]), []
    for folder, labels in {"true": table.label, "reversed": table.label[::-1]}.items():
        for image, label in zip(table.image, labels, strict=True):
            Path(folder, label).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, Path(folder, label))
        found.append(fitted(tiny_model(MCC()), tiny_data(clinics[0], folder)).state_dict())
    assert not differing(*found)


def test_the_seed_decides_the_run_and_workers_do_not(clinics):
    def weights(**settings):
        return fitted(tiny_model(DANN(hidden=8)), tiny_data(*clinics, **settings)).state_dict()

    assert not differing(weights(), weights(num_workers=2))
    assert differing(weights(), weights(seed=1))


def test_spawned_ranks_and_spawned_workers(clinics):
    Path("spawned.py").write_text(f"""
import torch
from lightning import Trainer
from dermadapt import DomainAdapter, DomainDataModule
from dermadapt.strategies import ADDA

def run(workers=0, **settings):
    data = DomainDataModule(*{list(map(str, clinics))}, 4, 32, 4, num_workers=workers)
    model = DomainAdapter(ADDA(hidden=8), "test_resnet", pretrained=False)
    trainer = Trainer(max_epochs=1, accelerator="cpu", limit_val_batches=0, **settings)
    trainer.fit(model, data)
    return model.state_dict(), trainer.checkpoint_callback.best_model_path

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    returned, path = run(devices=2, strategy="ddp_spawn")
    torch.save([returned, torch.load(path)["state_dict"], run()[0], run(1)[0]], "states.pt")
""")
    python("spawned.py", timeout=300)
    returned, saved, no_workers, spawned_workers = torch.load("states.pt")
    assert not differing(returned, saved)
    assert not differing(no_workers, spawned_workers)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append([group["lr"] for group in optimizer.param_groups])


@pytest.mark.parametrize(
    "length",
    [
        {"max_epochs": 2},
        {"max_epochs": None, "max_steps": 8},
        {"max_epochs": 4, "accumulate_grad_batches": 3},
        {"max_epochs": 4, "limit_train_batches": 0.5},
    ],
)
def test_the_studys_schedule_scales_with_the_run(length, clinics):
    fitted(tiny_model(), tiny_data(clinics[0]), callbacks=[rates := Rates()], **length)
    expected = [0.01 * (1 + 0.001 * step) ** -0.75 for step in range(0, 20_000, 2500)]
    np.testing.assert_allclose(rates.seen, [[rate, rate / 10] for rate in expected])


def test_a_warm_start_has_its_own_rate_and_the_optimiser_is_replaceable(clinics):
    model = tiny_model(
        BSP(warm_start=0.25), optimizer=partial(torch.optim.AdamW, lr=0.002), schedule=constant
    )
    fitted(model, tiny_data(*clinics), callbacks=[rates := Rates()], gradient_clip_val=1.0)
    assert isinstance(model.trainer.optimizers[0], torch.optim.AdamW)
    np.testing.assert_allclose([rate for rate, _ in rates.seen], [0.0002] * 2 + [0.002] * 6)


def test_an_optimiser_that_regroups_keeps_the_backbone_slow(clinics):
    def without_decay_on_biases(groups):
        every = [p for group in groups for p in group["params"]]
        biases = {"params": [p for p in every if p.ndim == 1], "weight_decay": 0}
        return torch.optim.SGD(
            [{"params": [p for p in every if p.ndim > 1]}, biases], 0.1, weight_decay=0.01
        )

    model = tiny_model(optimizer=without_decay_on_biases, schedule=constant, backbone_lr_scale=0.01)
    groups = fitted(model, tiny_data(clinics[0]), max_epochs=1).trainer.optimizers[0].param_groups
    found = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        expected = 0.001 if "backbone" in name else 0.1, 0.01 * (parameter.ndim > 1)
        assert found[parameter] == pytest.approx(expected), name


def test_numpy_settings_give_a_checkpoint_that_loads(clinics):
    model = tiny_model(
        MCC(weight=np.float32(0.5)),
        neck=Neck(np.int64(8)),
        trainable_blocks=np.int64(1),
        optimizer=partial(torch.optim.SGD, lr=np.float64(0.01), momentum=np.float64(0.5)),
        schedule=np.cos,
    )
    data = tiny_data(*clinics, image_size=np.int64(32), seed=np.int64(1))
    fitted(model, data, max_epochs=1).trainer.save_checkpoint("model.ckpt")
    assert DomainAdapter.load_from_checkpoint("model.ckpt").predictor.neck.width == 8


def test_a_checkpoint_resumes_only_as_the_run_that_wrote_it(clinics):
    fitted(tiny_model(MCC()), tiny_data(*clinics), max_epochs=1).trainer.save_checkpoint("a.ckpt")
    for model, data, cause in [
        (tiny_model(), tiny_data(*clinics), "strategy"),
        (tiny_model(MCC(temperature=1)), tiny_data(*clinics), "temperature"),
        (tiny_model(MCC(), lr=0.5), tiny_data(*clinics), "lr"),
        (tiny_model(MCC(), neck=Neck(dropout=0.5)), tiny_data(*clinics), "neck"),
        (tiny_model(MCC()), tiny_data(*clinics[::-1]), "source"),
    ]:
        with pytest.raises(InputError, match=f"another {cause}"):
            quiet_trainer(max_epochs=2).fit(model, data, ckpt_path="a.ckpt")


def test_a_workflow_in_a_slurm_job_ignores_other_runs_checkpoints(clinics, monkeypatch):
    expected = fitted(tiny_model(), tiny_data(clinics[0]), max_epochs=1).state_dict()
    fitted(tiny_model(), tiny_data(clinics[1])).trainer.save_checkpoint("hpc_ckpt_1.ckpt")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    train(model := tiny_model(), tiny_data(clinics[0]), max_epochs=1, accelerator="cpu")
    assert not differing(model.state_dict(), expected)


def test_images_of_another_size_are_refused(clinics):
    model = fitted(tiny_model(), tiny_data(clinics[0]), max_epochs=1).eval()
    assert model(torch.zeros(2, 3, 36, 36, dtype=torch.uint8)).shape == (2, 2)
    for shape in [(2, 3, 16, 16), (2, 3, 64, 64), (2, 3, 48, 36), (2, 36, 36, 3), (3, 36, 36)]:
        with pytest.raises(InputError, match=r"\(n, 3, 36, 36\)"):
            model(torch.zeros(shape, dtype=torch.uint8))


def test_whether_a_crop_is_flipped_says_nothing_of_its_size():
    ramp = np.broadcast_to(np.arange(0, 252, 7, dtype=np.uint8)[:, None], (36, 36, 3))
    augment = Augmenter(None, 32)
    spans = np.array(
        [np.diff(augment(ramp, seed)[0, [0, -1], 0].astype(int))[0] for seed in range(600)]
    )
    assert -spans[spans < 0].mean() == pytest.approx(spans[spans > 0].mean(), rel=0.08)


def test_a_run_needs_a_length(clinics):
    with pytest.raises(InputError, match="max_epochs or max_steps"):
        quiet_trainer().fit(tiny_model(), tiny_data(clinics[0]))


@pytest.mark.parametrize("stop", ["raise", "should_stop"])
def test_a_run_stopped_in_mid_epoch_resumes_exactly(stop, clinics):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3 and stop == "should_stop":
                trainer.should_stop = True

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 3:
                raise RuntimeError("power cut")

    def run(ckpt_path=None, **settings):
        trainer, model = quiet_trainer(max_steps=8, **settings), tiny_model(ADDA(hidden=8))
        with suppress(RuntimeError) if settings else nullcontext():
            trainer.fit(model, tiny_data(*clinics, steps_per_epoch=5), ckpt_path=ckpt_path)
        trainer.save_checkpoint("last.ckpt")
        return model.state_dict()

    unbroken = run()
    assert differing(unbroken, run(callbacks=[Stop()]))
    assert not differing(unbroken, run("last.ckpt"))


def test_a_nan_loss_stops_the_run_and_names_its_strategy(clinics):
    class Broken(Strategy):
        def loss(self, source, target):
            return target.features.mean() * torch.nan

    with pytest.raises(DivergedError, match=r"Broken.*NaN"):
        fitted(tiny_model(Broken()), tiny_data(*clinics))


def test_fit_can_checkpoint_on_a_criterion_without_labels(clinics):
    best = ModelCheckpoint(".", monitor="val/information", mode="max")
    target = table_of(clinics[1]).drop(columns="label")
    fitted(
        tiny_model(MCC()),
        tiny_data(clinics[0], target),
        enable_checkpointing=True,
        callbacks=[best],
    )
    assert Path(best.best_model_path).exists() and best.best_model_score >= 0


@pytest.mark.parametrize("backbone", ["test_vit", "test_efficientnet", "mobilenetv3_small_050"])
def test_width_and_normalisation_come_from_the_backbone(backbone, clinics):
    import timm

    model = fitted(tiny_model(backbone=backbone), tiny_data(clinics[0]), max_epochs=1)
    mean = model.predictor.network.encoder.mean
    assert mean.flatten().tolist() == pytest.approx(timm.get_pretrained_cfg(backbone).mean)


def test_own_module_and_own_dataset(clinics):
    class Lesions(torch.utils.data.Dataset):
        def __init__(self, path):
            self.table, self.reads = table_of(path), 0

        def __len__(self):
            return len(self.table)

        def __getitem__(self, index):
            self.reads += 1
            pixels = torch.tensor(np.array(Image.open(self.table.image[index]))).permute(2, 0, 1)
            return pixels, int(self.table.label[index] == "melanoma")

    def module():
        return nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU())

    source, target = map(Lesions, clinics)
    model = fitted(tiny_model(MCC(), backbone=module()), tiny_data(source, target))
    assert (source.reads, target.reads, model.predictor.classes.positive) == (61, 61, "1")
    model.trainer.save_checkpoint("own.ckpt")
    with pytest.raises(InputError, match="backbone=module"):
        DomainAdapter.load_from_checkpoint("own.ckpt")
    loaded = DomainAdapter.load_from_checkpoint("own.ckpt", backbone=module())
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    assert torch.equal(loaded(images), model.eval()(images))


def test_a_trained_model_brings_its_own_size_and_classes(clinics):
    model = fitted(tiny_model(), data := tiny_data(*clinics))
    expected = quiet_trainer(precision="bf16-mixed").test(model, data, verbose=False)
    bare = DomainDataModule(target=clinics[1], batch_size=4)
    assert quiet_trainer().test(model, bare, verbose=False) == expected
    with pytest.raises(InputError, match="trained at 32 pixels"):
        quiet_trainer().test(model, tiny_data(*clinics, image_size=64))


def test_batches_are_balanced_and_sources_share_them(clinics):
    table = table_of(clinics[0])
    rare = table.drop(table.index[table.label == "melanoma"][4:])
    data = tiny_data([rare, clinics[1]], clinics[1], batch_size=5, steps_per_epoch=120)
    batches = [batch.source for batch in data.train_dataloader()]
    domains, labels = (
        torch.cat([getattr(b, name) for b in batches]) for name in ("domain", "labels")
    )
    assert domains.float().mean() == 0.5
    assert labels[domains == 0].float().mean() == pytest.approx(0.5, abs=0.08)


def test_own_augmentation_is_seeded_for_each_sample(clinics):
    def images(augment):
        return [b.source.images for b in tiny_data(*clinics, augment=augment).train_dataloader()]

    noisy = [{"class_path": "albumentations.GaussNoise", "init_args": {"p": 1}}]
    assert all(map(torch.equal, images(noisy), images(noisy)))
    assert not any(map(torch.equal, images(noisy), images([])))
    with pytest.raises(InputError, match="Leave out Normalize"):
        images([{"class_path": "Normalize"}])


def test_importing_changes_nothing():
    python("-c", """
import logging, os, socket, warnings
import cv2, lightning, numpy, pandas, sklearn, timm, torch, torchmetrics
from PIL import Image

def state():
    return (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist(),
            Image.MAX_IMAGE_PIXELS, list(logging.root.handlers), cv2.getNumThreads())

before = state()
socket.socket.connect = socket.getaddrinfo = lambda *args: os._exit(3)
from dermadapt import *
from dermadapt.data.augment import Augmenter
Augmenter(None, 32)
assert state() == before
""")  # fmt: skip
