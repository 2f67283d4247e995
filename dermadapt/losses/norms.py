"""Losses on the size of features."""

import torch
from torch import Tensor

from dermadapt.losses.precision import in_float32


@in_float32
def bsp(source: Tensor, target: Tensor) -> Tensor:
    """Batch spectral penalization: shrinks the dominant direction of each batch's features.

    From [Chen et al., 2019](https://proceedings.mlr.press/v97/chen19i.html).

    Args:
        source: Features, shape (n, d).
        target: Features, shape (m, d).

    Returns:
        The sum of the two batches' largest squared singular values, a scalar.

    Examples:
        >>> bsp(2 * torch.eye(3), torch.eye(3))
        tensor(5.)
    """
    return _top_eigenvalue(source @ source.T) + _top_eigenvalue(target @ target.T)


@in_float32
def afn(features: Tensor, step: float = 1.0) -> Tensor:
    """Stepwise adaptive feature norm: its gradient makes each sample's features longer.

    From [Xu et al., 2019](https://arxiv.org/abs/1811.07456).

    Args:
        features: Shape (n, d).
        step: How far beyond its present L2 norm each row is pulled.

    Returns:
        A scalar that always equals `step` squared. Only its gradient matters.
    """
    norms: Tensor = torch.linalg.vector_norm(features, dim=1)
    return (norms - norms.detach() - step).square().mean()


def _top_eigenvalue(gram: Tensor) -> Tensor:
    # The solver raises on an overflowed batch, which a gradient scaler would simply skip. It only
    # supplies the direction, so an overflow still shows in the value.
    finite = gram.detach().nan_to_num(0, 0, 0)
    if finite.is_mps:
        finite = finite.cpu()  # Apple GPUs have no `eigh` before torch 2.14.
    direction: Tensor = torch.linalg.eigh(finite).eigenvectors[:, -1].to(gram.device)
    return direction @ gram @ direction
