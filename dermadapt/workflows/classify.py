"""Predictions for new images from a stored model."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from dermadapt.data.datamodule import DomainDataModule, Needs
from dermadapt.data.splits import describe
from dermadapt.devices import Device, choose_device
from dermadapt.files import ResultFile, StrPath, write_table
from dermadapt.model.assessment import assess
from dermadapt.model.checkpoint import SOURCE_ONLY, load_predictor
from dermadapt.model.outputs import outputs_of, warnings_of
from dermadapt.model.speed import fold_batch_norm, keeping_memory
from dermadapt.plain import plain_arguments
from dermadapt.progress import log_info, track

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
    target: Any,
    out: StrPath | None = None,
    *,
    device: Device = "auto",
    overwrite: bool = False,
    **reading: Any,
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
    """
    device = choose_device(device)
    result = None if out is None else ResultFile(out, overwrite, [model, target])
    data = DomainDataModule(target=target, batch_size=4, **reading)
    data.setup("predict")
    assert data.target is not None
    if result is not None:
        result.protect(list(data.target.rows["path"]))
    with keeping_memory():
        predictor = load_predictor(model).to(device)
        fold_batch_norm(predictor.network)
        predictor.serve(data, Needs())
        log_info(*describe(data.splits.summary))
        if predictor.threshold_basis == SOURCE_ONLY:
            log_info(_OLD_THRESHOLD)
        loader = data.predict_dataloader()
        logits = outputs_of(predictor, track(loader, "Classifying", len(loader))).logits.cpu()
        warning = warnings_of(predictor, data, data.splits.predict)
    predictions = predictor.table(list(data.target.rows["image"]), logits, warning)
    if result is not None:
        with result.writing() as scratch:
            write_table(scratch, predictions)
    return Classification(predictions, assess(predictor, logits, warning, data.splits.test))
