"""Frozen prefixes, and the ways of computing faster that must change nothing."""

import copy

import pytest
import timm
import torch
from helpers import differing, fitted, tiny_data, tiny_model
from torch import nn

from dermadapt import DomainAdapter, InputError
from dermadapt.model.backbones import Backbone
from dermadapt.model.cuts import cut
from dermadapt.model.encoder import Encoder
from dermadapt.model.scoring import outputs_of
from dermadapt.model.speed import ConvolvedLinear, fold_batch_norm
from dermadapt.strategies import MCC


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "test_resnet", "test_convnext"])
def test_the_two_parts_compute_the_whole(name, blocks):
    model, images = timm.create_model(name, num_classes=0).eval(), torch.randn(2, 3, 160, 160)
    bottom, top = cut(model, blocks)
    torch.testing.assert_close(top(bottom(images)), model(images))
    encoder = Encoder(model, trainable_blocks=blocks, image_size=160)
    assert encoder.backbone is model
    assert {p for p in model.parameters() if p.requires_grad} == set(top.parameters())


def test_frozen_layers_see_each_image_and_view_once(clinics, empty_cache, monkeypatch):
    seen, compute = [], Encoder.prefix

    def counting(self, images, view):
        seen.append(len(images))
        return compute(self, images, view)

    def images_seen(seed=0, image_size=32, views=("plain", "flipped")):
        seen.clear()
        model = tiny_model(MCC(), trainable_blocks=1, views=views)
        fitted(model, tiny_data(*clinics, seed=seed, image_size=image_size))
        return sum(seen)

    monkeypatch.setattr(Encoder, "prefix", counting)
    assert images_seen() == 2 * 122
    assert images_seen() == 0
    assert images_seen(views=["plain", "turned"]) == 122
    assert images_seen(seed=1) == 2 * 122, "other random weights"
    assert images_seen(image_size=40) == 2 * 122
    next(empty_cache.glob("*/features-*-32-*/*-flipped")).write_bytes(b"half")
    assert images_seen() + images_seen(seed=1) == 1


def test_an_edit_to_the_users_module_is_not_served_from_the_cache(clinics):
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, images):
            return images * self.factor

    models = [
        fitted(tiny_model(backbone=Scaled(f), trainable_blocks=0), tiny_data(clinics[0]))
        for f in (1, 2)
    ]
    first, second = (model.predictor.network.standardise.mean for model in models)
    torch.testing.assert_close(2 * first, second)


def test_cached_and_direct_predictions_agree_for_backbones_side_by_side(clinics):
    settings = {"backbone": ["test_vit", "test_convnext"], "views": ["plain", "zoomed"]}
    model = fitted(tiny_model(trainable_blocks=1, **settings), data := tiny_data(*clinics))
    untrained = fitted(tiny_model(trainable_blocks=1, lr=0, **settings), tiny_data(*clinics))
    moved = differing(model.backbone.state_dict(), untrained.backbone.state_dict())
    assert moved and all(model.backbone.get_parameter(name).requires_grad for name in moved)
    model.trainer.save_checkpoint("model.ckpt")
    splits = data.splits_for(model.input_spec)
    pixels = splits.pixels.batch(splits.predict.keys)
    direct = DomainAdapter.load_from_checkpoint("model.ckpt")(pixels)
    torch.testing.assert_close(direct, outputs_of(model.predictor, splits.predict).logits)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone": "test_efficientnet", "trainable_blocks": 1}, "ViT, ResNet or ConvNeXt"),
        ({"trainable_blocks": 9}, "has 4 blocks"),
        ({"views": ["flipped"]}, "frozen prefix"),
        ({"trainable_blocks": 0, "views": ["upside"]}, "Views must be"),
        ({"backbone": "resnet50.tv_in1"}, "Did you mean resnet50.tv_in1k"),
        ({"backbone": Backbone("test_resnet", [-9]), "trainable_blocks": 0}, "layers"),
        ({"pretrained": "nowhere.safetensors"}, "does not exist"),
    ],
)
def test_settings_that_cannot_work(settings, cause, clinics):
    with pytest.raises(InputError, match=cause):
        fitted(tiny_model(**settings), tiny_data(*clinics))


def test_faster_layers_compute_the_same():
    torch.manual_seed(0)
    layer, tokens = ConvolvedLinear(6, 4), torch.randn(2, 5, 3, 6)
    torch.testing.assert_close(layer(tokens), nn.Linear.forward(layer, tokens))
    model, images = (
        timm.create_model("test_resnet", zero_init_last=False),
        torch.randn(4, 3, 32, 32),
    )
    model(images)
    fold_batch_norm(folded := copy.deepcopy(model.eval()))
    assert len(folded.state_dict()) < len(model.state_dict())
    torch.testing.assert_close(folded(images), model(images))
