"""Predictions for new images from a stored model."""

from dataclasses import dataclass
from typing import Any, Unpack

import pandas as pd

from dermadapt.data.datamodule import DomainDataModule, DomainLike, ReadingOptions
from dermadapt.data.splits import describe
from dermadapt.devices import Device, choose_device
from dermadapt.errors import InputError
from dermadapt.files import ResultFile, StrPath, write_table
from dermadapt.model.checkpoint import load_predictor
from dermadapt.model.metrics import assess
from dermadapt.model.migration import SOURCE_ONLY
from dermadapt.model.scoring import outputs_of, warnings_of
from dermadapt.model.speed import fold_batch_norm
from dermadapt.plain import plain_arguments
from dermadapt.progress import log_info

_BATCH_SIZE = 8
_OLD_THRESHOLD = (
    "This model's threshold is the old kind, set on the source alone. At another clinic it can "
    "miss most melanomas. Run adapt again for a cautious one."
)


@dataclass(frozen=True)
class Classification:
    """What `classify` found.

    Attributes:
        predictions: A row for each image, in the input's order.
        scores: Scores at the stored threshold, with `intervals`, or `None` without labels.
    """

    predictions: pd.DataFrame
    scores: dict[str, Any] | None


@plain_arguments
def classify(
    model: StrPath,
    target: DomainLike,
    out: StrPath | None = None,
    *,
    device: Device = "auto",
    overwrite: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Classification:
    """Predict each image by itself, and score those that have labels.

    Args:
        model: A checkpoint from `adapt` or `fit`.
        target: The images: any domain, or one file.
        out: A CSV file for the predictions.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        overwrite: Replace that file if it exists.
        **reading: `DomainDataModule`'s `label_map`, `images` and column names, and its `classes`,
            to score only those.

    Returns:
        The predictions, and the scores if there are labels.
    """
    device = choose_device(device)
    result = None if out is None else ResultFile(out, overwrite, [model, target])
    data = DomainDataModule(target=target, **reading)
    if data.target is None:
        raise InputError("There is nothing to classify. Give a table, a folder or an image.")
    if result is not None:
        result.protect(list(data.target.rows["path"]))
    predictor = load_predictor(model, map_location=device)
    fold_batch_norm(predictor.network)
    splits = data.splits_for(predictor.input_spec)
    log_info(*describe(splits.summary))
    if predictor.threshold_basis == SOURCE_ONLY:
        log_info(_OLD_THRESHOLD)
    logits = outputs_of(predictor, splits.predict, _BATCH_SIZE, progress="Classifying").logits.cpu()
    warning = warnings_of(predictor, splits.predict)
    predictions = predictor.table(list(splits.predict.names), logits, warning)
    if result is not None:
        with result.writing() as scratch:
            write_table(scratch, predictions)
    return Classification(predictions, assess(predictor, logits, warning, splits.test))
