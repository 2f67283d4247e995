"""Chooses the source images worth their time, and compares two clinics' cameras."""

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression

from dermadapt.data.cameras import camera_statistics
from dermadapt.data.inputs import inputs_for
from dermadapt.data.pixels import Pixels
from dermadapt.data.spec import FrozenPrefix, InputSpec
from dermadapt.data.splits import ImageSet, LabelledImageSet
from dermadapt.evaluation import Floats

_COMPARED_LESIONS, _FEWEST_COMPARED, _NEAREST = 300, 50, 5


def limit_classes(source: LabelledImageSet, pixels: Pixels, limit: int | None) -> LabelledImageSet:
    """At most `limit` images of each class from each source.

    An image whose camera alone gives its class away teaches the camera and not the disease, so it
    is the least likely to stay. The seed has no say, so that another finds its features cached.
    """
    rows = pd.DataFrame({"domain": source.domain, "label": source.labels, "lesion": source.lesions})
    if limit is None or rows.value_counts(["domain", "label"]).max() <= limit:
        return source
    cameras = _standardised(_statistics(source, pixels))
    classifier = LogisticRegression(class_weight="balanced", max_iter=1000)
    guesses = classifier.fit(cameras, source.labels).predict_proba(cameras)
    surprise = 1 - guesses[np.arange(len(source)), source.labels]
    # Sorting by these keys draws without replacement, with the squared surprise as the weight.
    rows["key"] = np.random.default_rng(0).exponential(size=len(source)) / (surprise**2 + 1e-9)
    rows["repeat"] = rows.sort_values("key").groupby("lesion").cumcount()
    kept = rows.sort_values(["repeat", "key"]).groupby(["domain", "label"]).head(limit)
    return source.take(np.sort(kept.index))


def camera_overlap(source: ImageSet, target: ImageSet, pixels: Pixels) -> float | None:
    """How often the most alike cameras to a target image's are the source's, from 0 to about 0.5.

    `None` if either has too few lesions to tell.
    """
    parts = [p.take(np.sort(np.unique(p.lesions, return_index=True)[1])) for p in (source, target)]
    count = min(*map(len, parts), _COMPARED_LESIONS)
    if count < _FEWEST_COMPARED:
        return None
    cameras = _standardised(np.concatenate([_statistics(p.sample(count), pixels) for p in parts]))
    nearest = cdist(cameras[count:], cameras).argsort(1)[:, 1 : 1 + _NEAREST]
    return float((nearest < count).mean())


def stacked_features(images: ImageSet, spec: InputSpec) -> torch.Tensor:
    """The frozen features of each image under a spec with one view, shape (n, width)."""
    return inputs_for(spec, images.keys).for_scoring(images.keys)[:, 0]


def _statistics(images: ImageSet, pixels: Pixels) -> Floats:
    prefix = FrozenPrefix(lambda batch, _view: camera_statistics(batch), lambda: "cameras-1")
    spec = InputSpec(pixels.side, views=("plain",), prefix=prefix)
    return stacked_features(images, spec).numpy()


def _standardised(values: Floats) -> Floats:
    standard: Floats = (values - values.mean(0)) / (values.std(0) + 1e-6)
    return standard
