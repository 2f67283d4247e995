"""Kernel distances between two batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dermadapt.losses.precision import in_float32

BANDWIDTHS = (0.125, 0.25, 0.5, 1.0, 2.0)


@in_float32
def mmd(
    source: Tensor, target: Tensor, bandwidths: Sequence[float] = BANDWIDTHS, linear: bool = False
) -> Tensor:
    """Squared maximum mean discrepancy (MMD) under a sum of Gaussian kernels.

    From [Long et al., 2015](https://arxiv.org/abs/1502.02791).

    Args:
        source: Features, shape (n, d).
        target: Features, shape (m, d).
        bandwidths: Each kernel's variance, as a multiple of the mean squared distance.
        linear: Use the noisy linear-time estimator in place of the quadratic one.

    Returns:
        The estimate, a scalar. It is unbiased, so it can be below 0.

    Raises:
        ValueError: The widths differ, or a domain has fewer than two samples.

    Examples:
        >>> mmd(torch.ones(4, 3), torch.ones(2, 3))
        tensor(0.)
    """
    return _statistic(_feature_kernel(source, target, bandwidths), len(source), linear)


@in_float32
def jmmd(
    source: Tensor,
    target: Tensor,
    source_logits: Tensor,
    target_logits: Tensor,
    bandwidths: Sequence[float] = BANDWIDTHS,
    sigma: float = 0.92,
) -> Tensor:
    """Joint MMD: the kernel of `mmd` on features, times a Gaussian kernel on predictions.

    From [Long et al., 2017](https://arxiv.org/abs/1605.06636).

    Args:
        source: Features, shape (n, d).
        target: Features, shape (m, d).
        source_logits: Shape (n, classes).
        target_logits: Shape (m, classes).
        bandwidths: The feature kernels' variances, as for `mmd`.
        sigma: The standard deviation of the kernel on class probabilities.

    Returns:
        The estimate, a scalar. It is unbiased, so it can be below 0.

    Raises:
        ValueError: The widths differ, or a domain has fewer than two samples.
    """
    probabilities = torch.cat([source_logits, target_logits]).softmax(1)
    prediction_kernel = torch.exp(-_squared_distances(probabilities) / (2 * sigma**2))
    kernel = _feature_kernel(source, target, bandwidths) * prediction_kernel
    return _statistic(kernel, len(source), linear=False)


def _squared_distances(points: Tensor) -> Tensor:
    # Centring first avoids cancellation when features are large and close together.
    points = points - points.detach().mean(0)
    gram = points @ points.T
    norms = gram.diagonal()
    return (norms[:, None] + norms[None] - 2 * gram).clamp_min(0)


def _feature_kernel(source: Tensor, target: Tensor, bandwidths: Sequence[float]) -> Tensor:
    if source.ndim != 2 or source.shape[1:] != target.shape[1:]:
        shapes = f"{tuple(source.shape)} and {tuple(target.shape)}"
        raise ValueError(f"Features must have shapes (n, d) and (m, d), not {shapes}.")
    if min(len(source), len(target)) < 2:
        raise ValueError("MMD needs at least two samples from each domain. Raise the batch size.")
    distances = _squared_distances(torch.cat([source, target]))
    relative = distances / distances.detach().mean().clamp_min(1e-12)
    return torch.stack([torch.exp(-relative / (2 * alpha)) for alpha in bandwidths]).sum(0)


def _statistic(kernel: Tensor, n: int, linear: bool) -> Tensor:
    within_source, within_target, across = kernel[:n, :n], kernel[n:, n:], kernel[:n, n:]
    if linear:
        i = torch.arange(min(across.shape), device=kernel.device)
        j = i.roll(-1)
        return (within_source[i, j] + within_target[i, j] - across[i, j] - across[j, i]).mean()
    return _off_diagonal_mean(within_source) + _off_diagonal_mean(within_target) - 2 * across.mean()


def _off_diagonal_mean(square: Tensor) -> Tensor:
    return (square.sum() - square.trace()) / (len(square) * (len(square) - 1))
