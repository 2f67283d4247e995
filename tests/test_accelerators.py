"""What differs on a GPU, a Mac or Windows, checked on a CPU that stands in for them."""

import sys
from types import SimpleNamespace

import pytest
import torch

from dermadapt import Encoder, Outputs, Strategy
from dermadapt.data import loader
from dermadapt.strategies.combination import Combination


def test_a_constant_loss_joins_the_others_on_their_device():
    class Constant(Strategy):
        def loss(self, source, target):
            return torch.tensor(0.0)

    elsewhere = Outputs(torch.empty(2, 3), torch.empty(2, 2, device="meta"))
    assert Combination(Constant()).losses(elsewhere, elsewhere)["Constant"].is_meta


@pytest.mark.parametrize(
    ("device", "version", "channels_last"),
    [("mps", "2.13.1", False), ("mps", "2.14.0", True), ("cuda", "2.11.0", True)],
)
def test_batch_norm_is_not_channels_last_where_its_gradient_is_wrong(
    device, version, channels_last, monkeypatch
):
    encoder, seen = Encoder("test_resnet", pretrained=False, image_size=32), []
    encoder.backbone.bn1.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    encoder.use_layout_for(torch.device(device))
    encoder(torch.zeros(2, 32, 32, 3, dtype=torch.uint8).permute(0, 3, 1, 2))
    assert seen[0].is_contiguous() != channels_last


def test_features_are_computed_in_larger_batches_off_the_cpu():
    encoder = Encoder("test_resnet", pretrained=False, trainable_blocks=0, image_size=32)
    assert encoder.frozen_prefix().batch_size < encoder.to("meta").frozen_prefix().batch_size


@pytest.mark.parametrize(
    ("platform", "asked", "expected"),
    [
        ("linux", None, (7, "fork")),
        ("win32", None, (0, None)),
        ("darwin", None, (0, None)),
        ("win32", 3, (3, None)),
    ],
)
def test_default_workers_never_run_the_users_script_again(platform, asked, expected, monkeypatch):
    on_gpu = SimpleNamespace(root_device=torch.device("cuda"))
    with monkeypatch.context() as patch:
        patch.setattr(loader, "usable_cores", lambda: 16)
        patch.setattr(sys, "platform", platform)
        workers = loader.Workers.choose(asked, 8, SimpleNamespace(strategy=on_gpu, num_devices=2))
    assert (workers.count, workers.start_method) == expected and workers.pin_memory
