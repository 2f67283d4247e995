"""Linear heads on frozen features, solved by least squares."""

from collections.abc import Iterable, Iterator, Sequence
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
        self.weights, self.widths = weights, list(widths)
        one_hot = F.one_hot(labels).float()
        self.bias = weights.sum(0) @ one_hot
        self.targets = one_hot - self.bias
        self.equations = list(self._normal_equations(features, torch.arange(len(labels))))
        for (gram, _), shrinkage in zip(self.equations, shrinkages, strict=True):
            gram.diagonal().add_(shrinkage * len(gram) / 1000)

    def solve(self, penalties: Sequence[Tensor] = (), weight: float = 0.0) -> LinearHead:
        """The head, with `weight` times `w @ penalty @ w` added to each backbone's loss."""
        if not weight:
            return self._solve(self.equations)
        pairs = zip(self.equations, penalties, strict=True)
        return self._solve((gram.add(more, alpha=weight), moment) for (gram, moment), more in pairs)

    def held_out_logits(self, features: Tensor, folds: Iterable[Tensor]) -> Tensor:
        """The training features' logits, each from a head that was solved without its fold.

        Returns:
            Shape (views, images, classes).
        """
        logits = torch.empty(*self.weights.shape, len(self.bias))
        for rows in folds:
            pairs = zip(self.equations, self._normal_equations(features, rows), strict=True)
            head = self._solve(
                (fold_gram.neg_().add_(gram), moment - fold_moment)
                for (gram, moment), (fold_gram, fold_moment) in pairs
            )
            logits[:, rows] = head(features[:, rows])
        return logits

    def _normal_equations(self, features: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Both sides for one backbone at a time, since each matrix takes about 50 MB."""
        roots = self.weights[:, rows, None].sqrt()
        targets = (self.targets[rows] * roots).flatten(0, 1)
        for own in features.split(self.widths, 2):
            weighted = own[:, rows].mul_(roots).flatten(0, 1)
            yield weighted.T @ weighted, weighted.T @ targets

    def _solve(self, equations: Iterable[tuple[Tensor, Tensor]]) -> LinearHead:
        solutions = []
        for gram, moment in equations:
            # Not `cholesky_solve`, which copies the factor.
            lower = torch.linalg.cholesky(gram)
            halfway = torch.linalg.solve_triangular(lower, moment, upper=False)
            solutions.append(torch.linalg.solve_triangular(lower.T, halfway, upper=True))
        return LinearHead(torch.cat(solutions) / len(solutions), self.bias)
