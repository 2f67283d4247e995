"""The layers of a model: encoder, neck and head."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dermadapt.model.encoder import Encoder
from dermadapt.strategies import Neck


class NormKeepingDropout(nn.Dropout):
    """Dropout that keeps the expected squared L2 norm, and not the mean (Xu et al., 2019)."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * math.sqrt(1 - self.p) if self.training else input


class Standardise(nn.Module):
    """Centres and scales frozen features, whose sizes differ by orders of magnitude."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def fit(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Take the statistics from chunks of features and their weights, which sum to 1.

        Weighted as training draws them, the features are centred exactly. Any offset left over
        would leak into a head whose bias is held back by weight decay.
        """
        moments = torch.zeros(2, len(self.mean), dtype=torch.float64)
        origin = None
        for features, weights in chunks:
            # Measured from one sample, so that a large mean does not swamp a small spread.
            origin = features[0] if origin is None else origin
            offsets = features - origin
            moments += torch.stack([weights @ offsets, weights @ offsets.square()])
        spread = (moments[1] - moments[0].square()).clamp_min(0).sqrt()
        self.mean.copy_(moments[0] + (0 if origin is None else origin))
        # The floor keeps a feature that is all but dead in the source from exploding elsewhere.
        self.spread.copy_(spread.clamp_min(0.02 * float(spread.mean()) + 1e-12))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean).div_(self.spread)


class Network(nn.Module):
    """Maps a batch's `images` to `(features, logits)`. Strategies are given this module.

    Args:
        encoder: The backbones.
        neck: The layers between them and the head.
        num_classes: The head's outputs.
    """

    trains_in_bfloat16 = False

    def __init__(self, encoder: Encoder, neck: Neck, num_classes: int) -> None:
        super().__init__()
        width, is_frozen = sum(encoder.widths), encoder.trainable_blocks == 0
        self.feature_width = neck.width or width
        self.encoder = encoder
        self.standardise = Standardise(width) if is_frozen else nn.Identity()
        self.neck = nn.Sequential()
        if neck.width:
            self.neck.append(nn.Linear(width, neck.width))
        if neck.batch_norm:
            # Straight before the head, a learned scale would only repeat the head's weights.
            self.neck.append(nn.BatchNorm1d(self.feature_width, affine=bool(neck.width)))
        if neck.width:
            self.neck.append(nn.ReLU())
        if neck.dropout:
            self.neck.append((NormKeepingDropout if neck.keep_norm else nn.Dropout)(neck.dropout))
        self.head = nn.Linear(self.feature_width, num_classes)
        if not neck.width:
            # On thousands of features, training would not wear a random start away.
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    @property
    def needs_statistics(self) -> bool:
        """Whether the features of a wholly frozen encoder have yet to be standardised."""
        layer = self.standardise
        return isinstance(layer, Standardise) and not (layer.mean.any() or layer.spread.ne(1).any())

    def fit_statistics(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Standardise a wholly frozen encoder's features from now on. See `Standardise.fit`."""
        assert isinstance(self.standardise, Standardise)
        self.standardise.fit(chunks)

    def frozen_parameters(self) -> list[nn.Parameter]:
        """The weights of the frozen prefix, which copies of this network may share."""
        return self.encoder.frozen_parameters()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.trains_in_bfloat16 and self.training:
            with torch.autocast("cpu", torch.bfloat16):
                encoded = self.encoder(images).float()
        else:
            encoded = self.encoder(images)
        features = self.neck(self.standardise(encoded))
        return features, self.head(features)
