"""Every strategy, the examples included, through everything that a user may do with it."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import (
    ROOT,
    STRATEGIES,
    TINY_FLAGS,
    differing,
    fitted,
    python,
    quiet_trainer,
    tiny_data,
    tiny_model,
)
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dermadapt import Context, DomainAdapter, InputError, Neck, Outputs, Strategy, Survey
from dermadapt.strategies import ADDA, AFN, BSP, CDAN, DAN, DANN, IWDAN, MCC, Neighbours

every_strategy = pytest.mark.parametrize("name", STRATEGIES)


@every_strategy
def test_config_trains_in_bf16_and_its_checkpoint_stands_alone(name, clinics, command, offline):
    stem = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    (config,) = [*ROOT.glob(f"configs/{stem}.yaml"), *ROOT.glob(f"examples/{stem}.yaml")]
    data = ["--data.source", clinics[0], "--data.target", clinics[1], "--data.batch_size=4"]
    length = ["--trainer.max_steps=6", "--trainer.log_every_n_steps=1"]
    status, printed = command(
        "fit", "--config", config, *data, *TINY_FLAGS, *length, "--trainer.precision=bf16-mixed"
    )
    assert status == 0, printed
    logged = pd.read_csv("lightning_logs/version_0/metrics.csv")
    assert logged["train/loss"].notna().sum() == 6
    assert (f"train/{name}" in logged) == (name != "SourceOnly")

    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    stored = torch.load(checkpoint, weights_only=True)["state_dict"]
    model = DomainAdapter.load_from_checkpoint(checkpoint)
    weights = model.predictor.state_dict(prefix="predictor.")
    assert not differing(weights, {key: stored[key] for key in weights})
    assert model(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)).isfinite().all()


@every_strategy
def test_resumed_run_equals_unbroken_one(name, clinics):
    # Of 12 steps, ADDA's first phase takes two. Epochs end after steps 6 and 12.
    def run(ckpt_path=None, **settings):
        model, data = tiny_model(STRATEGIES[name]()), tiny_data(*clinics, steps_per_epoch=6)
        quiet_trainer(max_epochs=2, **settings).fit(model, data, ckpt_path=ckpt_path)
        return model.state_dict()

    steps = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    epochs = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    unbroken = run(enable_checkpointing=True, callbacks=[steps, epochs])
    for stop in ["step=1", "step=8", "epoch=0", *["step=2", "step=6"] * (name == "ADDA")]:
        torch.manual_seed(123)
        assert not differing(unbroken, run(f"{stop}.ckpt")), stop


class Reads(Callback):
    """Lists what the later steps read back from the device. On a GPU, each read would stall it."""

    def __init__(self):
        self.found, self.watching = [], ExitStack()

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step >= 2:
            self.watching.enter_context(Copies(self.found))
            self.watching.enter_context(Waits(self.found))

    def on_train_batch_end(self, *_):
        self.watching.close()


class Copies(TorchFunctionMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__):
            self.found.append(function)
        # Code that reads freely on a CPU has to take the path that it takes on a GPU.
        return False if function == Tensor.is_cpu.__get__ else function(*args, **(kwargs or {}))


class Waits(TorchDispatchMode):
    """Finds operations whose value, or whose shape, the host has to wait for."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.found.append(function)
        return function(*args, **(kwargs or {}))


def reads_of(strategy, clinics):
    reads = Reads()
    fitted(
        tiny_model(strategy),
        tiny_data(*clinics),
        max_epochs=1,
        limit_val_batches=0,
        callbacks=[reads],
    )
    return reads.found


@every_strategy
def test_a_step_reads_no_number_back_from_the_device(name, clinics):
    assert reads_of(STRATEGIES[name](), clinics) == []


@pytest.mark.parametrize(
    "read", [float, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.unique, lambda x: x[x > 0]]
)
def test_every_kind_of_read_is_noticed(read, clinics):
    class Reading(Strategy):
        def loss(self, source, target):
            read(target.logits.detach()[0, :1])
            return target.logits.mean()

    assert len(reads_of(Reading(), clinics)) == 2


def test_the_progress_bar_shows_the_loss(clinics):
    model = fitted(tiny_model(), tiny_data(clinics[0]), max_epochs=1)
    assert model.trainer.progress_bar_metrics["loss"] > 0


def test_two_processes_agree_with_each_other_and_with_one(clinics, empty_cache):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "tests", "examples"))
    python(ROOT / "tests/ranks.py", *clinics, env={**os.environ, "PYTHONPATH": paths}, timeout=400)
    for kind in ("pixels", "features"):
        made = [Path(f"{kind}-{rank}.txt").read_text().split() for rank in (0, 1)]
        assert len(made[0] + made[1]) == len({*made[0], *made[1]}) == 122
    assert "sync_batchnorm needs CUDA" in Path("refusal.txt").read_text()
    for name, kind in STRATEGIES.items():
        first, second = (torch.load(f"{name}-{rank}.pt") for rank in (0, 1))
        assert not differing(first["state"], second["state"]), name
        assert not differing(first["state"], first.get("resumed", first["state"]))
        assert first["images"] == list(pd.read_csv(clinics[1]).image)
        model = tiny_model(kind())
        model.load_state_dict(first["state"])
        (alone,) = quiet_trainer().test(model, tiny_data(*clinics), verbose=False)
        assert first["scores"] == second["scores"] == pytest.approx(alone, abs=1e-6), name


@every_strategy
@pytest.mark.parametrize("blocks", [0, 1])
def test_works_on_a_frozen_prefix(name, blocks, clinics):
    model = tiny_model(STRATEGIES[name](), trainable_blocks=blocks, views=["plain", "turned"])
    fitted(model, tiny_data(*clinics))
    assert model.trainer.callback_metrics["train/loss"].isfinite()


@pytest.mark.parametrize("strategies", [lambda: [ADDA()], lambda: [ADDA(), MCC()]])
def test_adda_moves_only_the_encoder_in_its_second_phase(strategies, clinics):
    class Snapshot(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 3:
                self.state = {
                    k: v.clone() for k, v in module.predictor.network.state_dict().items()
                }

    model = tiny_model(strategies())
    fitted(model, tiny_data(*clinics), max_epochs=5, callbacks=[before := Snapshot()])
    moved = differing(before.state, model.predictor.network.state_dict())
    assert moved and not [name for name in moved if name.startswith("head")]
    assert not differing(before.state, model.strategies["ADDA"].source_encoder.network.state_dict())


def test_losses_add_up(clinics):
    model = fitted(tiny_model([CDAN(randomized=True), MCC(weight=0.5)]), tiny_data(*clinics))
    logged = model.trainer.callback_metrics
    parts = [logged[f"train/{name}"] for name in ("classification", "CDAN", "MCC")]
    assert logged["train/loss"] == pytest.approx(sum(parts)) and min(parts) > 0


def test_conflicts_are_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"different necks.*neck="):
        DomainAdapter([DAN(), AFN()])
    assert DomainAdapter([DAN(), AFN()], neck=Neck(64)).neck.width == 64
    with pytest.raises(InputError, match=r"different phases.*Drop"):
        DomainAdapter([ADDA(), BSP()])


def test_hooks_see_what_they_promise(clinics):
    class Watching(Strategy):
        uses_second_view = True
        steps = surveys = 0

        def start_epoch(self, survey):
            self.surveys += 1
            assert sorted(survey.target().index.tolist()) == list(range(61))
            assert survey.target().labels is None and survey.validation().labels is not None

        def source_weights(self, source):
            return torch.zeros(len(source.labels))

        def after_step(self, network):
            self.steps += 1

        def loss(self, source, target):
            assert target.labels is None and target.images.dtype == torch.uint8
            assert not torch.equal(target.images, target.second_view)
            return target.features.mean()

    model = fitted(tiny_model(seen := Watching()), tiny_data(*clinics), accumulate_grad_batches=2)
    assert (seen.steps, seen.surveys, seen.progress) == (4, 2, 0.75)
    assert model.trainer.callback_metrics["train/classification"] == 0


def test_hooks_are_called_in_the_order_that_the_manual_shows(clinics):
    manual = (ROOT / "docs/training.md").read_text(encoding="utf-8").partition("## The order")[2]
    names, called = re.findall(r"\| `(\w+)\(.*\)` \|\n", manual.partition("\n## ")[0]), []

    def noting(name, hook):
        return lambda *arguments: called.append(name) or hook(*arguments)

    strategy = MCC()
    for name in names:
        setattr(strategy, name, noting(name, getattr(strategy, name)))
    fitted(tiny_model(strategy), tiny_data(*clinics), max_steps=1)
    assert called == names and len(names) == 7


def test_neighbours_leave_an_outlier_alone():
    features = torch.tensor([[1, 0], [1, 0.01], [1, 0.02], [-3, 5]])
    logits = torch.tensor([[20.0, 0]] * 3 + [[0, 20.0]])
    strategy = Neighbours(neighbours=2)
    strategy.setup(Context(2, 2, target_size=4))
    strategy.start_epoch(Survey(lambda: Outputs(features, logits, index=torch.arange(4)), None))
    assert strategy.votes.round().tolist() == [[2, 0], [2, 0], [2, 0], [0, 0]]


def test_iwdan_finds_the_targets_class_mix():
    def outputs(labels):
        labels = torch.tensor(labels)
        return lambda: Outputs(None, torch.eye(2)[labels], labels=labels)

    strategy = IWDAN()
    strategy.setup(Context(2, 2))
    strategy.progress = 0.1
    for _ in range(12):
        strategy.start_epoch(Survey(outputs([0] + [1] * 9), outputs([0, 1])))
    assert strategy.mix.tolist() == pytest.approx([0.1, 0.9], abs=0.01)


def test_a_strategys_own_parameters_train(clinics):
    model = fitted(tiny_model(DANN(hidden=8)), tiny_data(*clinics))
    still = fitted(tiny_model(DANN(hidden=8), lr=0), tiny_data(*clinics))
    moved = differing(model.strategies.state_dict(), still.strategies.state_dict())
    assert "DANN.discriminator.0.weight" in moved
