"""Losses on how sure the predictions are."""

from torch import Tensor

from dermadapt.losses.precision import in_float32


@in_float32
def entropy(logits: Tensor) -> Tensor:
    """The entropy of each prediction.

    Args:
        logits: Shape (n, classes).

    Returns:
        The entropy of each row's softmax in nats, shape (n,).
    """
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


@in_float32
def certainty_weights(logits: Tensor) -> Tensor:
    """Sample weights of 1 + exp(-entropy), which favour confident predictions.

    From [Long et al., 2018](https://arxiv.org/abs/1705.10667).

    Args:
        logits: Shape (n, classes). No gradient flows into them.

    Returns:
        The weights, scaled to a mean of 1, shape (n,).
    """
    weights = 1 + (-entropy(logits.detach())).exp()
    return weights / weights.mean()


@in_float32
def mcc(logits: Tensor, temperature: float = 2.5) -> Tensor:
    """Minimum class confusion: how much probability the predictions spread over other classes.

    From [Jin et al., 2020](https://arxiv.org/abs/1912.03699).

    Args:
        logits: The target's logits, shape (n, classes).
        temperature: The logits are divided by this before the softmax.

    Returns:
        The loss, a scalar from 0 to 1.

    Examples:
        >>> import torch
        >>> mcc(torch.zeros(4, 2))
        tensor(0.5000)
    """
    logits = logits / temperature
    # Scaling a row of p'Wp to sum to 1 is a softmax over samples. Done in logs, it stays finite
    # when no sample gives that class any probability.
    membership = (logits.log_softmax(1) + certainty_weights(logits).log()[:, None]).softmax(0)
    confusion = membership.T @ logits.softmax(1)
    return (confusion.sum() - confusion.trace()) / len(confusion)
