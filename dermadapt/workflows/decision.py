"""Chooses among candidates, calibrates them and sets the threshold, with no target label."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from dermadapt.data.labels import Classes
from dermadapt.evaluation import Floats
from dermadapt.evaluation.calibration import fit_calibration, threshold_for
from dermadapt.evaluation.prevalence import matched_mix, with_share
from dermadapt.evaluation.scores import log_odds, score
from dermadapt.workflows.recipe import ADAPTED, NOT_ADAPTED, Candidate

# Adaptation that costs the held-out source more AUROC than this is taken to have gone wrong.
_TOLERATED_LOSS = 0.02
# Past this AUROC of a domain classifier, the target is too unlike the source for an estimate.
_ALIKE = 0.7
_LEAST_SHARE = 0.01


def choose(candidates: dict[str, Candidate], classes: Classes) -> tuple[str, str, dict[str, float]]:
    """The candidate to keep, the reason in plain words, and each one's held-out source AUROC."""
    auroc = {
        name: score(one.logits, one.labels, classes.names, classes.positive_index)["auroc"]
        for name, one in candidates.items()
    }
    evidence = (
        f"On held-out source images its AUROC is {auroc[ADAPTED]:.3f}, against "
        f"{auroc[NOT_ADAPTED]:.3f} without adaptation."
    )
    if auroc[ADAPTED] >= auroc[NOT_ADAPTED] - _TOLERATED_LOSS:
        return ADAPTED, f"The adapted model was kept. {evidence}", auroc
    return NOT_ADAPTED, f"The adapted model was dropped, as it did harm. {evidence}", auroc


@dataclass(frozen=True)
class Decision:
    """A calibration and threshold, and the class mix that they assume.

    Attributes:
        scale: With `offset`, what `Predictor.calibrate` takes.
        threshold: The probability from which the positive class is called, if there is one.
        mix: The class mix that the probabilities assume.
        basis: Where that came from: `stated`, `estimated`, `cautious` or `source`.
        estimate: The target's estimated mix, whether or not it was used.
    """

    scale: Floats
    offset: Floats
    threshold: float | None
    mix: Floats
    basis: str
    estimate: Floats


def decide(
    held_out: Candidate,
    target_logits: Floats,
    source_mix: Floats,
    domain_auroc: float,
    positive: int | None,
    sensitivity: float,
    prevalence: float | None,
) -> Decision:
    """Calibrate on the held-out source, for the best known class mix of the target."""
    scale, offset = fit_calibration(held_out.logits, held_out.labels)
    balanced = held_out.logits @ scale + offset
    estimate = matched_mix(balanced, held_out.labels, target_logits @ scale + offset)
    mix, basis = source_mix, "source"
    if positive is not None and prevalence is not None:
        mix, basis = with_share(source_mix, positive, prevalence), "stated"
    elif positive is not None:
        share, basis = _likely_share(estimate[positive], source_mix[positive], domain_auroc)
        mix = with_share(source_mix, positive, share)
    threshold = None
    if positive is not None:
        # The other classes keep their proportions, so the mix moves every image's odds alike, the
        # cut's included. Which images are flagged therefore never depends on it.
        odds = log_odds(balanced + np.log(mix), positive)[held_out.labels == positive]
        threshold = float(expit(threshold_for(odds, sensitivity)))
    return Decision(scale, offset + np.log(mix), threshold, mix, basis, estimate)


def _likely_share(estimate: float, source: float, domain_auroc: float) -> tuple[float, str]:
    estimate = float(np.clip(estimate, _LEAST_SHARE, 1 - _LEAST_SHARE))
    if domain_auroc < _ALIKE:
        return estimate, "estimated"
    # Another camera moves the estimate as much as more melanomas do. So it may only raise the
    # probabilities, which is the safe way to be wrong, and only by half as much as it says.
    if estimate > source:
        return float(expit((logit(estimate) + logit(source)) / 2)), "cautious"
    return float(source), "source"
