"""`device` and `--device`, on a machine that is made to seem to have GPUs or none."""

from pathlib import Path

import pytest
import torch
import yaml

from dermadapt.devices import choose_device


@pytest.fixture
def hardware(monkeypatch):
    def have(gpus=0, apple=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)

    return have


@pytest.mark.parametrize(
    ("present", "asked", "chosen"),
    [
        ({}, "auto", "cpu"),
        ({"apple": True}, "auto", "mps"),
        ({"gpus": 2}, "auto", "cuda"),
        ({"gpus": 2}, "cuda:1", "cuda:1"),
        ({"gpus": 2}, torch.device("cpu"), "cpu"),
    ],
)
def test_the_device_is_the_one_named_or_the_best(hardware, present, asked, chosen):
    hardware(**present)
    assert choose_device(asked) == torch.device(chosen)


@pytest.mark.parametrize(
    "words",
    [
        ["demo"],
        ["adapt", "source", "target"],
        ["classify", "model.ckpt", "images"],
        ["shift", "source", "target"],
        ["benchmark", "--config=grid.yaml"],
    ],
    ids=lambda words: words[0],
)
def test_an_absent_device_is_refused_before_anything_is_read(command, hardware, words):
    hardware(gpus=1)
    Path("grid.yaml").write_text("{source: a, targets: b, methods: [DANN]}")
    for name, cause in {"cuda:1": "auto, cuda:0, cpu", "mps": "no mps", "gpu": "must be"}.items():
        status, printed = command(*words, "--out=result", "--device", name)
        assert status == 1 and cause in printed
    assert not Path("result").exists()


def test_the_cpu_can_be_chosen_beside_a_gpu(command, hardware, adapted, clinics):
    hardware(apple=True)
    model = adapted.folder / "model.ckpt"
    assert command("classify", model, clinics[1], "--out=p.csv", "--device=cpu")[0] == 0
    assert "device" not in yaml.safe_load((adapted.folder / "config.yaml").read_text())
