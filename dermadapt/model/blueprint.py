"""The settings from which a predictor is built once the classes are known."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from dermadapt.errors import InputError, check_at_least
from dermadapt.model.backbones import Backbone
from dermadapt.model.encoder import Encoder, build_encoder, described
from dermadapt.model.predictor import Predictor
from dermadapt.model.views import check_views
from dermadapt.reading.labels import Classes
from dermadapt.strategies import Neck

DEFAULT_BACKBONE = "resnet50.tv_in1k"


@dataclass(frozen=True)
class Blueprint:
    """`DomainAdapter` documents the fields. `encoder` is set to reuse backbones already built."""

    backbones: tuple[Backbone | nn.Module, ...]
    pretrained: bool | str
    trainable_blocks: int | None
    views: tuple[str, ...]
    neck: Neck
    encoder: Encoder | None = None

    @classmethod
    def of(
        cls,
        backbone: Any,
        pretrained: Any,
        trainable_blocks: int | None,
        views: Sequence[str],
        neck: Neck,
    ) -> "Blueprint":
        """Check the user's settings and put them in one form."""
        check_at_least(0, trainable_blocks=trainable_blocks)
        if trainable_blocks is None and check_views(views) != ("plain",):
            raise InputError("Views belong to a frozen prefix. Set trainable_blocks, or omit them.")
        listed = backbone if isinstance(backbone, list | tuple) else [backbone]
        backbones = tuple(Backbone(one) if isinstance(one, str) else one for one in listed)
        if not backbones or not all(isinstance(one, Backbone | nn.Module) for one in backbones):
            raise InputError("Give backbone a timm name, a Backbone, a module, or a list of them.")
        pretrained = pretrained if isinstance(pretrained, bool) else str(pretrained)
        return cls(backbones, pretrained, trainable_blocks, check_views(views), neck)

    def own_modules(self) -> list[nn.Module]:
        """The backbones that are the user's own code."""
        return [one for one in self.backbones if isinstance(one, nn.Module)]

    def check_agrees(self, predictor: Predictor, default_neck: Neck) -> None:
        """Refuse a setting that the user chose and that a stored predictor would override."""
        stored = predictor.describe()
        given_and_default: dict[str, tuple[object, object]] = {
            "backbones": (
                list(map(described, self.backbones)),
                [described(Backbone(DEFAULT_BACKBONE))],
            ),
            "trainable_blocks": (self.trainable_blocks, None),
            "views": (list(self.views), ["plain"]),
            "neck": (asdict(self.neck), asdict(default_neck)),
        }
        for name, (given, default) in given_and_default.items():
            if given not in (default, stored[name]):
                raise InputError(
                    f"The checkpoint brings its own {name}, {stored[name]}, so {given} cannot "
                    "apply. Leave that setting out, or train a new model with it."
                )

    def build_encoder(self, image_size: int) -> Encoder:
        """Create the backbones."""
        return build_encoder(self.backbones, self.pretrained, self.trainable_blocks, image_size)

    def build(self, classes: Classes, image_size: int) -> Predictor:
        """An untrained predictor."""
        if self.encoder is None:
            encoder = self.build_encoder(image_size)
        else:
            encoder = replace(self.encoder, trainable=copy.deepcopy(self.encoder.trainable))
        return Predictor(encoder, self.neck, classes, self.views)
