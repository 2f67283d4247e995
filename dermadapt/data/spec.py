"""What a model tells the data about its input. Nothing else passes from the model to the data."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dermadapt.data.augment import stored_side
from dermadapt.reading.labels import Classes

DEFAULT_IMAGE_SIZE = 224


@dataclass(frozen=True)
class FrozenPrefix:
    """A backbone's frozen first layers, whose outputs the data computes once and caches.

    Attributes:
        compute: Maps `uint8` pixels (n, 3, side, side) and a view's name to floats (n, width).
        fingerprint: Gives a text that changes whenever the weights or the preprocessing do.
        batch_size: The number of images to compute at a time.
    """

    compute: Callable[[Tensor, str], Tensor]
    fingerprint: Callable[[], str]
    batch_size: int = 8


@dataclass(frozen=True)
class InputSpec:
    """A model's description of its input. The default asks for pixels of both domains.

    A `DomainDataModule` reads it from the `input_spec` attribute of the module that it is run with.

    Attributes:
        image_size: The side of the network's input. If `None`, the data decides.
        classes: The classes that the model has outputs for. If `None`, the source decides.
        views: The fixed views of the whole picture that a frozen prefix sees. Without any, training
            gets random crops and scoring gets the centre crop.
        prefix: Frozen layers. Batches then hold their outputs in place of pixels.
        uses_target: Whether training batches hold target images.
        uses_second_view: Whether they hold a second view of each target image.
        trained_on: Digests of the pictures, lesions and patients that trained the model. A target
            image that matches one is predicted but not scored.
    """

    image_size: int | None = None
    classes: Classes | None = None
    views: tuple[str, ...] = ()
    prefix: FrozenPrefix | None = None
    uses_target: bool = True
    uses_second_view: bool = False
    trained_on: frozenset[str] = frozenset()

    @property
    def crop_size(self) -> int:
        """`image_size`, or 224 if it is left open."""
        return self.image_size or DEFAULT_IMAGE_SIZE

    @property
    def side(self) -> int:
        """The side of the square that a whole picture is resized to."""
        return self.crop_size if self.views else stored_side(self.crop_size)
