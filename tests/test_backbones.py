"""A backbone has the weights that were asked for, and gives its own features."""

from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from helpers import differing, fitted, tiny_data, tiny_model
from safetensors.torch import save_file
from timm.models.deit import VisionTransformerDistilled
from timm.models.swin_transformer import SwinTransformer
from torch import nn

from dermadapt import InputError
from dermadapt.model.encoder import Encoder
from dermadapt.model.weights import create_timm

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 1}
PIXELS = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


def features(module, trainable_blocks):
    encoder = Encoder([module.eval()], False, trainable_blocks, 32)
    return encoder.eval()(encoder.prefix(PIXELS) if encoder.has_prefix else PIXELS)


def normalised():
    mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    return (PIXELS / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.mark.parametrize("classes", [0, 7, 1000])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_a_weights_file_loads_whole_with_or_without_a_classifier(name, classes):
    weights = timm.create_model(name, num_classes=classes).state_dict()
    torch.save({f"module.{key}": value for key, value in weights.items()}, "weights.pth")
    loaded = create_timm(name, Path("weights.pth"), 32).state_dict()
    assert not differing(loaded, {key: weights[key] for key in loaded})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda w: {f"encoder.{key}": value for key, value in w.items()}, "has encoder"),
        (lambda w: {key: w[key] for key in w if key != "bn1.bias"}, "lacks bn1.bias"),
        (lambda w: {**w, "layer1.1.conv1.weight": torch.ones(1)}, "has layer1.1.conv1"),
        (lambda w: timm.create_model("test_vit").state_dict(), "lacks conv1"),
    ],
)
def test_weights_that_do_not_fit_are_refused(spoil, cause, clinics):
    save_file(spoil(timm.create_model("test_resnet").state_dict()), "test_resnet.safetensors")
    with pytest.raises(InputError, match=f"does not hold weights for test_resnet.*{cause}"):
        fitted(tiny_model(pretrained=Path()), tiny_data(clinics[0]))


def test_cached_weights_load_without_asking_the_hub(offline, monkeypatch):
    repository = Path("hub/models--timm--test_resnet.r160_in1k").absolute()
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    save_file(
        weights := timm.create_model("test_resnet").state_dict(), snapshot / "model.safetensors"
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    loaded = create_timm("test_resnet", True, 32).state_dict()
    assert not differing(loaded, {key: weights[key] for key in loaded})


class ChannelsLast(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).permute(0, 2, 3, 1)


@pytest.mark.parametrize("blocks", [None, 0])
@pytest.mark.parametrize("width", [4, 6], ids=["as long as the sides", "another length"])
def test_maps_are_pooled_over_height_and_width_in_either_layout(width, blocks):
    swin = SwinTransformer(
        32, 8, embed_dim=width, depths=[1], num_heads=[1], num_classes=0, global_pool=""
    )
    for module, axes in [
        (nn.Conv2d(3, width, 8, 8), (2, 3)),
        (ChannelsLast(3, width, 8, 8), (1, 2)),
        (nn.Sequential(swin), (1, 2)),
    ]:
        torch.testing.assert_close(features(module, blocks), module(normalised()).mean(axes))


@pytest.mark.parametrize(
    "make",
    [
        lambda: VisionTransformerDistilled(**SMALL, num_classes=0),
        lambda: timm.models.VisionTransformer(
            **SMALL, num_classes=0, global_pool="map", class_token=False
        ),
        lambda: timm.models.ResNet(
            timm.models.resnet.BasicBlock, [1] * 4, 0, channels=[8] * 4, global_pool=""
        ),
    ],
)
def test_a_partly_frozen_backbone_gives_its_own_features(make):
    torch.testing.assert_close(features(module := make(), 1), features(module, None))


def test_a_backbone_that_its_parts_do_not_add_up_to_is_not_cut():
    class Normalised(timm.models.VisionTransformer):
        def forward(self, images):
            return nn.functional.normalize(super().forward(images))

    with pytest.raises(InputError, match="would give other features"):
        features(Normalised(**SMALL, num_classes=0), 1)


def test_no_backbones_at_all():
    with pytest.raises(InputError, match="backbones is empty"):
        Encoder([], False, 0, 32)
