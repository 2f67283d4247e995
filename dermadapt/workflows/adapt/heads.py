"""Linear heads on frozen features, solved by least squares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class LinearHead:
    """Maps standardised features to logits. `weight` has the shape (width, classes)."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias

    def matched_to(self, other: "LinearHead", features: Tensor) -> "LinearHead":
        """This head, rescaled to the other's mean and deviation of each logit on these features."""
        own, wanted = self(features), other(features)
        ratio = (wanted.std(0, correction=0) + 1e-6) / (own.std(0, correction=0) + 1e-6)
        return LinearHead(self.weight * ratio, (self.bias - own.mean(0)) * ratio + wanted.mean(0))


class RidgeHeads:
    """A ridge regression onto one-hot labels for each backbone, averaged into one head.

    Args:
        features: Standardised, shape (views, images, width).
        weights: Each view's and image's weight in the loss, shape (views, images). Their sum is
            1, and the features' mean under them is 0.
        labels: Class numbers, shape (images,).
        widths: The number of each backbone's features, in their order.
        shrinkages: Each backbone's penalty for each thousand features.
    """

    def __init__(
        self,
        features: Tensor,
        weights: Tensor,
        labels: Tensor,
        widths: Sequence[int],
        shrinkages: Sequence[float],
    ) -> None:
        self.features, self.weights, self.widths = features, weights, list(widths)
        one_hot = F.one_hot(labels).float()
        self.bias = weights.sum(0) @ one_hot
        self.targets = one_hot - self.bias
        self.grams, self.moments = self._normal_equations(torch.arange(len(labels)))
        for gram, shrinkage in zip(self.grams, shrinkages, strict=True):
            gram.diagonal().add_(shrinkage * len(gram) / 1000)

    def solve(self, penalties: Sequence[Tensor] = (), weight: float = 0.0) -> LinearHead:
        """The head, with `weight` times `w @ penalty @ w` added to each backbone's loss."""
        if not weight:
            return self._solve(self.grams, self.moments)
        pairs = zip(self.grams, penalties, strict=True)
        return self._solve((gram.add(extra, alpha=weight) for gram, extra in pairs), self.moments)

    def held_out_logits(self, folds: Iterable[Tensor]) -> Tensor:
        """Logits from heads solved without the image's fold, shape (views, images, classes)."""
        logits = torch.empty(*self.weights.shape, len(self.bias))
        for rows in folds:
            grams, moments = self._normal_equations(rows)
            grams = [own.neg_().add_(whole) for whole, own in zip(self.grams, grams, strict=True)]
            moments = [whole - own for whole, own in zip(self.moments, moments, strict=True)]
            logits[:, rows] = self._solve(grams, moments)(self.features[:, rows])
        return logits

    def _normal_equations(self, rows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        roots = self.weights[:, rows, None].sqrt()
        targets = (self.targets[rows] * roots).flatten(0, 1)
        grams, moments = [], []
        for features in self.features.split(self.widths, 2):
            weighted = features[:, rows].mul_(roots).flatten(0, 1)
            grams.append(weighted.T @ weighted)
            moments.append(weighted.T @ targets)
        return grams, moments

    def _solve(self, grams: Iterable[Tensor], moments: Sequence[Tensor]) -> LinearHead:
        solutions = [
            torch.cholesky_solve(moment, torch.linalg.cholesky(gram))
            for gram, moment in zip(grams, moments, strict=True)
        ]
        return LinearHead(torch.cat(solutions) / len(solutions), self.bias)
