"""The settings of `adapt` that are the same for every clinic."""

from dataclasses import dataclass, field

from dermadapt.errors import InputError, check_at_least
from dermadapt.model.backbones import Backbone

_CONVNEXT, _DINO = "convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"
_OTHER_SHRINKAGE = 2.0


def _backbones() -> list[Backbone]:
    return [
        Backbone(_CONVNEXT, [-4, -3, -2, -1], ["centre", "max"]),
        Backbone(_DINO, [-5, -3, -1], ["centre", "narrow", "token"]),
    ]


@dataclass
class Recipe:
    """The settings that are the same for every clinic.

    Attributes:
        backbones: The frozen backbones. Each gets a linear head, and their outputs are averaged.
        max_per_class: The most images of a class to take from a source, which bounds the time.
        max_target: The most target images to adapt to. All are predicted.
        folds: The number of folds that give every source image a held-out score.
        steps: The most weights to try for the neighbours, each half of the last.
        batch_size: Images that are scored at a time.
        shrinkage: The ridge penalty for each thousand features: one number, or one for each
            backbone's name. A backbone that is not named gets 2.
        balance: How far the loss leans towards rare classes. Calibration undoes it.
        camera_weight: The fraction of the loss that is on pictures through random cameras.
        neighbour_weight: The first weight to try on the agreement of similar target images.
    """

    backbones: list[Backbone] = field(default_factory=_backbones)
    max_per_class: int | None = 1500
    max_target: int | None = 3000
    folds: int = 5
    steps: int = 8
    batch_size: int = 64
    shrinkage: float | dict[str, float] = field(
        default_factory=lambda: {_CONVNEXT: 8.0, _DINO: 0.6}
    )
    balance: float = 0.25
    camera_weight: float = 0.3
    neighbour_weight: float = 3.0

    def __post_init__(self) -> None:
        check_at_least(0, balance=self.balance, neighbour_weight=self.neighbour_weight)
        check_at_least(1, steps=self.steps)
        check_at_least(2, folds=self.folds, max_per_class=self.max_per_class)
        if not self.backbones:
            raise InputError("backbones is empty. List at least one, or leave the setting out.")
        for backbone in self.backbones:
            check_at_least(0.001, shrinkage=self.shrinkage_of(backbone))
        if not 0 <= self.camera_weight <= 1:
            raise InputError(f"camera_weight must be from 0 to 1, not {self.camera_weight}.")

    def shrinkage_of(self, backbone: Backbone) -> float:
        """The ridge penalty for each thousand of this backbone's features."""
        if isinstance(self.shrinkage, dict):
            return self.shrinkage.get(backbone.name, _OTHER_SHRINKAGE)
        return self.shrinkage
