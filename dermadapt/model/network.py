"""The part of a model that trains: backbone, neck and head."""

import math

from torch import Tensor, nn

from dermadapt.strategies import Neck


class NormKeepingDropout(nn.Dropout):
    """Dropout that keeps the expected squared L2 norm, and not the mean (Xu et al., 2019)."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * math.sqrt(1 - self.p) if self.training else input


class Network(nn.Module):
    """Maps a batch's `images` to `(features, logits)`."""

    def __init__(self, backbone: nn.Module, width: int, neck: Neck, num_classes: int) -> None:
        super().__init__()
        self.feature_width = neck.width or width
        self.backbone = backbone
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

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.neck(self.backbone(images))
        return features, self.head(features)
