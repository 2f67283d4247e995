"""Calibrates a head and sets its threshold, with no target label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, softmax

from dermadapt.evaluation import Floats, Integers
from dermadapt.evaluation.prevalence import matched_mix, with_fraction
from dermadapt.evaluation.scores import log_odds
from dermadapt.evaluation.thresholds import threshold_for, unlabelled_threshold

# Past this AUROC of a domain classifier, the target is too unlike the source for an estimate.
_ALIKE = 0.7
_LEAST_FRACTION, _LEAST_WEIGHT = 0.01, 0.1
# Between these values of `camera_overlap`, the target's cameras come to count as the source's.
_OTHER_CAMERAS, _SAME_CAMERAS = 0.15, 0.3


@dataclass(frozen=True)
class ClassMix:
    """The class mix that a model's probabilities assume.

    Attributes:
        used: Each class's fraction.
        basis: Where that came from: `stated`, `estimated`, `cautious` or `source`.
        estimate: The target's estimated mix, whether or not it was used.
    """

    used: Floats
    basis: str
    estimate: Floats


def choose_mix(
    held_out: Floats,
    labels: Integers,
    target: Floats,
    source_mix: Floats,
    domain_auroc: float,
    positive: int | None,
    prevalence: float | None,
) -> ClassMix:
    """The best known class mix of the target, from logits calibrated for equal classes."""
    estimate = matched_mix(held_out, labels, target)
    if positive is None:
        return ClassMix(source_mix, "source", estimate)
    fraction, basis = _likely_fraction(estimate[positive], source_mix[positive], domain_auroc)
    if prevalence is not None:
        fraction, basis = prevalence, "stated"
    return ClassMix(with_fraction(source_mix, positive, fraction), basis, estimate)


def _likely_fraction(estimate: float, source: float, domain_auroc: float) -> tuple[float, str]:
    estimate = float(np.clip(estimate, _LEAST_FRACTION, 1 - _LEAST_FRACTION))
    if domain_auroc < _ALIKE:
        return estimate, "estimated"
    # Another camera moves the estimate as much as more melanomas do. So it may only raise the
    # probabilities, which is the safe way to be wrong, and only by half as much as it says.
    if estimate > source:
        return float(expit((logit(estimate) + logit(source)) / 2)), "cautious"
    return float(source), "source"


def choose_weights(
    held_out: Floats, labels: Integers, detected: Sequence[int], sensitivity: float
) -> Floats:
    """A weight for each class, under 1 for a cancer that is found with room to spare.

    One threshold must serve the cancer that is hardest to find. At full weight, the others would
    flag their benign look-alikes for no gain.
    """
    cuts, weights = (
        _source_cuts(held_out, labels, detected, sensitivity),
        np.ones(held_out.shape[1]),
    )
    weights[list(detected)] = np.exp(cuts.min() - cuts).clip(_LEAST_WEIGHT)
    return weights


def _source_cuts(
    held_out: Floats, labels: Integers, detected: Sequence[int], sensitivity: float
) -> Floats:
    odds = log_odds(held_out, detected)
    return np.array([threshold_for(odds[labels == column], sensitivity) for column in detected])


def choose_threshold(
    held_out: Floats,
    labels: Integers,
    target: Floats,
    target_lesions: int,
    detected: Sequence[int],
    sensitivity: float,
    camera_overlap: float | None,
) -> tuple[float, str]:
    """A threshold that should flag `sensitivity` of each detected class at the target.

    Args:
        held_out: The source's calibrated logits.
        labels: Its class numbers.
        target: The target's calibrated logits, without the images that have a warning.
        target_lesions: How many lesions those show.
        detected: The classes to flag.
        sensitivity: The fraction of each to flag.
        camera_overlap: The evidence that the two share their cameras, if there is any.

    Returns:
        The threshold on the detected classes' summed probability, and its basis: `source` if the
        held-out source set it, `target` if the target's own scores asked for a lower one, and
        `between` if it lies between the two because their cameras are alike.
    """
    source_cut = _source_cuts(held_out, labels, detected, sensitivity).min()
    kinds = softmax(target[:, detected], axis=1)
    target_cut = unlabelled_threshold(log_odds(target, detected), kinds, sensitivity)
    # A cut from few lesions is uncertain, and later images must be safe too: lower it by about
    # its standard error.
    target_cut -= float(log_odds(held_out, detected).std()) / target_lesions**0.5
    if source_cut <= target_cut:
        return float(expit(source_cut)), "source"
    # At most halfway, since the same cameras may see other patients, whose melanomas look milder.
    trust = np.interp(camera_overlap or 0, [_OTHER_CAMERAS, _SAME_CAMERAS], [0, 0.5])
    cut = target_cut + trust * (source_cut - target_cut)
    return float(expit(cut)), "between" if trust else "target"
