"""Makes `Outputs` from batches, and joins them across batches and devices."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from dermadapt.data.batches import Samples
from dermadapt.errors import DivergedError
from dermadapt.model.encoder import evaluating
from dermadapt.model.predictor import Predictor
from dermadapt.strategies import Outputs


def as_outputs(samples: Samples, features: Tensor, logits: Tensor) -> Outputs:
    """The network's results beside the batch that they came from."""
    return Outputs(features, logits, **samples._asdict())


def joint_pass(network: nn.Module, source: Samples, target: Samples) -> tuple[Outputs, Outputs]:
    """Both domains in one batch, so that they share BatchNorm's statistics, as in the study."""
    features, logits = network(torch.cat([source.images, target.images]))
    n = len(source.images)
    return as_outputs(source, features[:n], logits[:n]), as_outputs(
        target, features[n:], logits[n:]
    )


def scored(predictor: Predictor, samples: Samples, with_features: bool = False) -> Outputs:
    """A scoring batch's calibrated logits. Images and features are let go, to save memory."""
    features, logits = predictor.encode(samples.images)
    features = features if with_features else features.new_zeros(len(features), 1)
    return Outputs(features, logits, None, samples.index, samples.domain, samples.labels)


def outputs_of(
    predictor: Predictor,
    batches: Iterable[Samples],
    trainer: Trainer | None = None,
    with_features: bool = False,
) -> Outputs:
    """Score all of a loader, in evaluation mode."""
    with evaluating(predictor.network):
        moved = (move_data_to_device(batch, predictor.scale.device) for batch in batches)
        return gather([scored(predictor, batch, with_features) for batch in moved], trainer)


def gather(batches: Sequence[Outputs], trainer: Trainer | None = None) -> Outputs:
    """Every rank's batches as one, in order, with each image exactly once."""
    joined = {}
    for name in ("features", "logits", "index", "domain", "labels"):
        if getattr(batches[0], name) is not None:
            joined[name] = torch.cat([getattr(batch, name) for batch in batches])
            if trainer is not None and trainer.world_size > 1:
                joined[name] = trainer.strategy.all_gather(joined[name]).flatten(0, 1)
    if not joined["logits"].isfinite().all():
        raise DivergedError("The model's outputs are NaN or infinite. Lower the learning rate.")
    images = (joined["domain"] * 2**32 + joined["index"]).cpu().numpy()
    first = torch.from_numpy(np.sort(np.unique(images, return_index=True)[1]))
    return Outputs(**{name: tensor[first] for name, tensor in joined.items()})
