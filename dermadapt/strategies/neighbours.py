"""After Yang et al., "Exploiting the Intrinsic Neighborhood Structure", NeurIPS 2021."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dermadapt.errors import check_at_least
from dermadapt.strategies.base import Context, Outputs, Strategy, Survey
from dermadapt.strategies.parts import ramp


class Neighbours(Strategy):
    """Self-training: each target image learns the mean prediction of its mutual neighbours.

    Two images are mutual neighbours if each is among the other's nearest. The loss is the
    cross-entropy against their predictions, which are renewed each epoch. An unusual image has few
    mutual neighbours and so a small loss, which keeps a rare melanoma from being voted a nevus.
    After [Yang et al., 2021](https://arxiv.org/abs/2110.04202).

    Args:
        weight: The factor on the loss.
        neighbours: How many nearest images to consider.
    """

    votes: Tensor

    def __init__(self, weight: float = 0.5, neighbours: int = 15) -> None:
        super().__init__(weight)
        check_at_least(1, neighbours=neighbours)
        self.neighbours = neighbours

    def setup(self, context: Context) -> None:
        self.register_buffer("votes", torch.zeros(context.target_size, context.num_classes))

    def start_epoch(self, survey: Survey) -> None:
        target = survey.target()
        nearest = nearest_rows(target.features, min(self.neighbours, len(target.features) - 1))
        own = torch.arange(len(nearest), device=nearest.device)[:, None, None]
        mutual = (nearest[nearest] == own).any(2, keepdim=True)
        self.votes[target.index] = (target.logits.softmax(1)[nearest] * mutual).sum(1)

    def loss(self, source: Outputs, target: Outputs) -> Tensor:
        # A row of votes sums to its number of mutual neighbours, which weights the image's loss.
        votes = self.votes[target.index] / self.neighbours
        return ramp(self.progress) * F.cross_entropy(target.logits, votes)


def nearest_rows(features: Tensor, count: int) -> Tensor:
    """Each row's nearest other rows by cosine, a block at a time so that memory stays linear."""
    unit, found = F.normalize(features - features.mean(0)), []
    for start in range(0, len(unit), 1024):
        similarity = unit[start : start + 1024] @ unit.T
        similarity.diagonal(start).fill_(-torch.inf)
        found.append(similarity.topk(count).indices)
    return torch.cat(found)
