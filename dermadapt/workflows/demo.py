"""The whole job on generated images, offline."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from dermadapt.data.datamodule import DomainDataModule
from dermadapt.data.synthetic import write_clinics
from dermadapt.devices import Device, choose_device, trainer_device
from dermadapt.errors import InputError, check_at_least
from dermadapt.files import StrPath, locked
from dermadapt.model.adapter import DomainAdapter
from dermadapt.model.metrics import labelled_scores
from dermadapt.model.scoring import outputs_of
from dermadapt.plain import plain_arguments
from dermadapt.progress import log_info, task
from dermadapt.strategies import DANN, SourceOnly
from dermadapt.workflows.training import train

_STEPS = 500


@plain_arguments
def demo(out: StrPath | None = None, seed: int = 0, *, device: Device = "auto") -> pd.DataFrame:
    """Train on one generated clinic without and with adaptation to another, and score both.

    Args:
        out: A new folder in which to keep the images, with `source.csv` and `target.csv`.
        seed: Fixes the images and the training.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.

    Returns:
        A row of scores for each model and clinic.
    """
    check_at_least(0, seed=seed)
    on_device = trainer_device(choose_device(device))
    with TemporaryDirectory() as scratch:
        source, target = _draw_clinics(Path(out or scratch).expanduser(), seed)
        log_info("Drew lesions at two clinics. The second one's camera adds a blue cast.")
        rows = []
        for name, strategy in {"not adapted": SourceOnly(), "adapted": DANN(hidden=128)}.items():
            data = DomainDataModule(
                source, target, image_size=32, steps_per_epoch=_STEPS, seed=seed
            )
            model = DomainAdapter(strategy, "test_resnet", pretrained=False, backbone_lr_scale=1)
            with task(f"Training ({name})", _STEPS) as advance:
                train(model, data, advance, max_epochs=1, **on_device)
            splits = data.splits_for(model.input_spec)
            for clinic, images in {"source": splits.validation, "target": splits.test}.items():
                outputs = outputs_of(model.predictor, images)
                scores = labelled_scores(model.predictor, outputs.logits, outputs.labels)
                rows.append({"model": name, "clinic": clinic, **scores})
    return pd.DataFrame(rows)


def _draw_clinics(folder: Path, seed: int) -> list[Path]:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give --out a new folder.")
    with locked(lock := folder / ".writing.lock", wait=False):
        if any(path != lock for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose another --out.")
        return write_clinics(folder, seed=seed)
