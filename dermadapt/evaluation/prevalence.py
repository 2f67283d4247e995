"""Estimates a target's class mix from a classifier's outputs, without its labels."""

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from dermadapt.evaluation import Floats, Integers


def matched_mix(source_logits: Floats, source_labels: Integers, target_logits: Floats) -> Floats:
    """The mix of source classes whose mean prediction is the target's (Lipton et al., 2018).

    It needs no calibration. Like any such estimate, it assumes that each class looks the same in
    both domains.
    """
    classes = target_logits.shape[1]
    source, target = softmax(source_logits, axis=1), softmax(target_logits, axis=1).mean(0)
    present = np.unique(source_labels)
    confusion = np.stack([source[source_labels == c].mean(0) for c in present], axis=1)
    mix = np.zeros(classes)
    mix[present] = nnls(confusion, target)[0]
    return mix / mix.sum() if mix.sum() > 0 else np.full(classes, 1 / classes)


def with_fraction(mix: Floats, column: int, fraction: float) -> Floats:
    """A class mix with one class's fraction replaced, and the others kept in proportion."""
    changed: Floats = mix * (1 - fraction) / (1 - mix[column])
    changed[column] = fraction
    return changed
