"""Tells from their names which classes a person must look at."""

import re

from dermadapt.reading.labels import Classes
from dermadapt.reading.vocabulary import KNOWN

_CANCER, _DENIED = (re.compile("|".join(KNOWN["cancers"][key])) for key in ("words", "unless"))


def is_cancer(name: str) -> bool:
    """Whether a class is a cancer, or a precursor that is treated as one.

    >>> [is_cancer(name) for name in ("akiec", "basal cell carcinoma", "bkl", "not malignant")]
    [True, True, False, False]
    """
    return bool(_CANCER.search(_DENIED.sub("", re.sub(r"[\W_]+", " ", name))))


def classes_to_detect(classes: Classes) -> tuple[str, ...]:
    """The positive class and the cancers. If that is all of them, the positive class alone."""
    found = tuple(name for name in classes.names if name == classes.positive or is_cancer(name))
    if len(found) < len(classes.names):
        return found
    return () if classes.positive is None else (classes.positive,)
