"""The half of `DomainAdapter` that validates, tests and predicts."""

from collections import defaultdict

import pandas as pd
from lightning import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from dermadapt.data.batches import Samples
from dermadapt.data.datamodule import DomainDataModule
from dermadapt.data.splits import ImageSet, describe
from dermadapt.errors import InputError
from dermadapt.model.metrics import labelled_scores, validation_scores
from dermadapt.model.outputs import Collector, outputs_of, scored, warnings_of
from dermadapt.model.predictor import Predictor
from dermadapt.model.support import share_buffers
from dermadapt.progress import log_info
from dermadapt.strategies import Outputs


class Scoring(LightningModule):
    """Scores a predictor so that each image counts once, in float32, on any number of devices.

    Attributes:
        predictor: The model itself, once it has been built or loaded.
        predictions: After `trainer.predict`, a row for each target image in the input's order.
    """

    predictor: Predictor

    def __init__(self) -> None:
        super().__init__()
        self.predictions: pd.DataFrame | None = None
        self._scored: dict[int, Collector] = defaultdict(Collector)

    @property
    def is_built(self) -> bool:
        """Whether the layers exist, after `fit` began or weights were loaded."""
        return "predictor" in self._modules

    @property
    def data(self) -> DomainDataModule:
        """The DataModule of the run in progress."""
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DomainDataModule):
            raise InputError("Pass a DomainDataModule, as in trainer.fit(model, data).")
        return data

    def forward(self, images: Tensor) -> Tensor:
        """Logits for `uint8` pixels, shape (n, 3, side, side)."""
        return self.predictor.logits(images)

    def outputs_for(self, part: ImageSet) -> Outputs:
        """Features and logits for these images, in evaluation mode and on every rank."""
        if not len(part):
            raise InputError("There are no held-out images. Raise validation_share above 0.")
        return outputs_of(self.predictor, self.data.scoring_loader(part), self.trainer, True)

    def _log_info(self, lines: list[str]) -> None:
        if self.trainer.is_global_zero:
            log_info(*lines)

    def _encode(self, samples: Samples) -> Outputs:
        if not self.is_built:
            raise InputError("The model is untrained. Fit it first, or give a checkpoint.")
        return scored(self.predictor, samples)

    def _collected(self, loader: int = 0) -> Outputs | None:
        collector = self._scored.pop(loader, None)
        return collector.gather(self.trainer) if collector else None

    def _warnings(self, target: Outputs) -> Tensor:
        assert target.index is not None
        images = self.data.splits.predict.take(target.index.cpu().numpy())
        return warnings_of(self.predictor, self.data, images)

    def _log_scores(self, prefix: str, scores: dict[str, float]) -> None:
        # Every rank has the same values, so their maximum is exact.
        named = {f"{prefix}/{name}": value for name, value in scores.items()}
        self.log_dict(named, sync_dist=True, reduce_fx="max")

    def on_validation_start(self) -> None:
        self._scored.clear()
        share_buffers(self)

    def validation_step(self, batch: Samples, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._scored[dataloader_idx].add(self._encode(batch))

    def on_validation_epoch_end(self) -> None:
        found = {name: self._collected(n) for n, name in enumerate(self.data.validation_parts())}
        scores = validation_scores(self.predictor, found.get("source"), found.get("target"))
        self._log_scores("val", scores)

    def on_test_start(self) -> None:
        self._scored.clear()
        self._log_info(describe(self.data.splits.summary[-1:]))

    def test_step(self, batch: Samples) -> None:
        self._scored[0].add(self._encode(batch))

    def on_test_epoch_end(self) -> None:
        outputs = self._collected()
        if scores := outputs and labelled_scores(
            self.predictor, outputs.logits, outputs.labels, self._warnings(outputs)
        ):
            self._log_scores("target", scores)
        else:
            rank_zero_warn("No target image has a label to score. Use predict for predictions.")

    def on_predict_start(self) -> None:
        self._scored.clear()

    def predict_step(self, batch: Samples) -> Tensor:
        """The batch's probabilities. Afterwards, `predictions` has the table of all images."""
        self._scored[0].add(outputs := self._encode(batch))
        return outputs.logits.softmax(1)

    def on_predict_epoch_end(self) -> None:
        outputs, target = self._collected(), self.data.target
        assert outputs is not None and outputs.index is not None and target is not None
        images = target.rows["image"].iloc[outputs.index.cpu().numpy()]
        self.predictions = self.predictor.table(
            list(images), outputs.logits, self._warnings(outputs)
        )
