"""Says in plain words what `adapt` chose, and what a reader must know first."""

from collections.abc import Collection
from typing import Any

from dermadapt.errors import short_list
from dermadapt.workflows.adapt.neighbours import TOLERATED_LOSS, HarmCheck

_BARELY_BETTER, _NEARLY_ALL, _MANY_WARNINGS = 0.65, 0.9, 0.05
_NOT_LABELS = "No label from this clinic has checked it."
_THRESHOLDS = {
    "source": "The threshold rests on held-out source images, where it flags at least {aim}. "
    "This clinic's own scores ask for no lower one. " + _NOT_LABELS,
    "target": "The threshold is cautious, since nothing shows that this clinic is like the source. "
    "It rests on how this clinic's scores spread, and clears only so many of the lowest that {aim} "
    "should still be flagged. " + _NOT_LABELS,
    "between": "This clinic's cameras resemble the source's, but its patients may differ. So the "
    "threshold lies between the one that flags {aim} in held-out source images, and a cautious "
    "one that rests on how this clinic's scores spread. " + _NOT_LABELS,
}


def threshold_reason(basis: str, detected: Collection[str], sensitivity: float) -> str:
    """What a threshold rests on."""
    kinds = short_list(detected, 8) if len(detected) == 1 else f"each of {short_list(detected, 8)}"
    return _THRESHOLDS[basis].format(aim=f"{100 * sensitivity:g}% of {kinds}")


def choice_reason(check: HarmCheck) -> str:
    """Why the adapted model was kept or dropped."""
    evidence = (
        "Judged by the unadapted model's own opinion of this clinic's lesions, adapting changes "
        f"their AUROC by {check.expected_change:+.4f}; a loss of {TOLERATED_LOSS} is tolerated."
    )
    verdict = "kept" if check.passed else "dropped, as it may do harm"
    return f"The adapted model was {verdict}. {evidence}"


def cautions(metrics: dict[str, Any]) -> list[str]:
    """Reasons not to rely on the result."""
    found, auroc = [], metrics["source"]["auroc"]
    low = metrics["source"]["intervals"]["auroc"][0]
    if auroc < _BARELY_BETTER or low <= 0.5:
        found.append(
            f"The model barely beats chance on the source itself: its held-out AUROC is "
            f"{auroc:.2f}, and may be as low as {low:.2f}. Check the labels, or add images."
        )
    if metrics["flagged_share"] >= _NEARLY_ALL:
        found.append(
            f"Nearly all of this clinic's images are flagged ({metrics['flagged_share']:.0%}), so "
            "the model saves little work here."
        )
    if (warned := sum(metrics["warnings"].values())) > _MANY_WARNINGS * metrics["domains"][-1][
        "images"
    ]:
        found.append(
            f"The model cannot judge {warned:,} of this clinic's images. Check that they show "
            "skin lesions, in focus and photographed as the source's were."
        )
    return found
