"""Kills, full disks and commands side by side: the right result or a clear error."""

import errno
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY_FLAGS, differing, python

from dermadapt import DomainAdapter


def start(*arguments):
    return subprocess.Popen([sys.executable, "-m", "dermadapt", *map(str, arguments)])


def test_a_killed_adapt_goes_on_and_two_can_share_a_cache(adapted, empty_cache):
    again = ["adapt", "--config", adapted.folder / "config.yaml", "--out"]
    process = start(*again, "first")
    while process.poll() is None and not any(empty_cache.glob("*/features-*/*-plain")):
        time.sleep(0.002)
    process.kill()
    assert process.wait() != 0 and not Path("first").exists()
    Path("first/.model.ckpt.killed.part/report.html").mkdir(parents=True)
    assert [p.wait() for p in [start(*again, "first"), start(*again, "second")]] == [0, 0]
    for out in ("first", "second"):
        assert not list(Path(out).glob(".*"))
        found = pd.read_csv(f"{out}/predictions.csv", keep_default_na=False)
        pd.testing.assert_frame_equal(found, adapted.predictions, check_dtype=False, atol=1e-4)


def test_a_fit_killed_at_random_moments_ends_as_an_unbroken_one(clinics):
    data = ["--data.source", clinics[0], "--data.target", clinics[1], "--data.steps_per_epoch=5"]
    fit = ["fit", *TINY_FLAGS, *data, "--model.strategy=ADDA", "--trainer.max_epochs=12"]
    assert "kills: 0" not in python(ROOT / "tests/kills.py", 0, *fit)
    ends = [next(Path(run).rglob("epoch=11-*.ckpt")) for run in ("unbroken", "killed")]
    assert not differing(*(torch.load(end)["state_dict"] for end in ends))


@pytest.fixture
def fill_disk(monkeypatch):
    """From the call on, writing to a path that has this text stops halfway."""

    def fill(text):
        for name in ("write_bytes", "write_text"):

            def write(path, data, *args, real=getattr(Path, name), **kwargs):  # noqa: B008
                if text not in str(path.absolute()):
                    return real(path, data, *args, **kwargs)
                real(path, data[: len(data) // 2], *args, **kwargs)
                raise OSError(errno.ENOSPC, "No space left on device")

            monkeypatch.setattr(Path, name, write)

    return fill


@pytest.mark.parametrize("full", ["dermadapt-store", "kept-result"])
def test_a_full_disk_leaves_the_old_result_whole(full, adapted, command, fill_disk, empty_cache):
    Path("kept-result").mkdir()
    Path("kept-result/predictions.csv").write_text("old")
    fill_disk(full)
    config = adapted.folder / "config.yaml"
    status, printed = command("adapt", "--config", config, "--out=kept-result", "--overwrite")
    assert status == 1 and "No space left" in printed
    assert [path.read_text() for path in Path("kept-result").iterdir()] == ["old"]
    assert not list(empty_cache.rglob("*.part"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(clinics, command, fill_disk):
    saving = "{class_path: ModelCheckpoint, init_args: {dirpath: saved, save_last: true}}"
    fit = ["fit", *TINY_FLAGS, "--data.source", clinics[0], "--data.steps_per_epoch=2"]
    assert command(*fit, f"--trainer.callbacks={saving}", "--trainer.max_epochs=1")[0] == 0
    fill_disk("saved")
    status, printed = command(*fit, f"--trainer.callbacks={saving}", "--ckpt_path=saved/last.ckpt")
    assert status == 1 and "No space left" in printed
    assert all(
        DomainAdapter.load_from_checkpoint(path).is_built for path in Path("saved").iterdir()
    )


def test_a_terminated_fit_does_not_report_success(clinics):
    Path("terminating.py").write_text(
        "import signal, lightning\n"
        "class Terminate(lightning.Callback):\n"
        "    def on_train_batch_end(self, *arguments):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
    )
    fit = ["fit", *TINY_FLAGS, "--data.source", clinics[0], "--trainer.max_steps=5"]
    assert start(*fit, "--trainer.callbacks=terminating.Terminate").wait() == 143


def test_ctrl_c_in_training_says_so(clinics, command, monkeypatch):
    monkeypatch.setattr(
        DomainAdapter, "training_step", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    for arguments in (["fit", *TINY_FLAGS, "--data.source", clinics[0]], ["demo"]):
        status, printed = command(*arguments)
        assert status == 130 and "Interrupted" in printed
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
