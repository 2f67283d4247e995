"""Draws lesion-like images from two clinics whose cameras differ. No real image is involved."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from dermadapt.files import write_table


def draw_lesion(rng: np.random.Generator, melanoma: bool, side: int) -> NDArray[np.float64]:
    """A brown patch on skin. A melanoma is darker, bluer, blotchier and more ragged."""
    severity = np.clip(rng.normal(0.75 if melanoma else 0.2, 0.13), 0, 1.1)
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j] - rng.uniform(-0.1, 0.1, (2, 1, 1))
    angle = np.arctan2(y, x)
    waves = sum(rng.normal() * np.cos(k * angle + rng.uniform(0, 7)) for k in range(2, 7))
    border = rng.uniform(0.45, 0.65) * (1 + (0.03 + 0.03 * severity) * waves)
    inside = 1 / (1 + np.exp((np.hypot(x, y) - border) * 25))
    blotches = gaussian_filter(rng.normal(size=(side, side)), side / 20)
    darkness = severity * (1 + 0.2 * blotches / blotches.std())
    pigment = np.array([0.66, 0.45, 0.3]) - darkness[..., None] * np.array([0.42, 0.24, 0.04])
    skin = np.array([0.88, 0.7, 0.62]) + rng.normal(0, 0.015, 3)
    picture: NDArray[np.float64] = skin + inside[..., None] * (pigment - skin)
    return picture


def photograph(
    rng: np.random.Generator, lesion: NDArray[np.float64], second_camera: bool
) -> Image.Image:
    """The second clinic's camera adds a blue cast of varying strength, which mimics melanoma."""
    if second_camera:
        lesion = lesion * (1 - rng.uniform(0.15, 1) * np.array([0.5, 0.1, 0]))
    noisy = lesion + rng.normal(0, 0.015, lesion.shape)
    return Image.fromarray((noisy.clip(0, 1) * 255).astype(np.uint8))


def write_clinics(folder: Path, count: int = 400, side: int = 64, seed: int = 0) -> list[Path]:
    """Write `source.csv` and `target.csv` with `count` images each. Gives the two tables."""
    rng, tables = np.random.default_rng(seed), []
    for clinic in ("source", "target"):
        (folder / clinic).mkdir(parents=True, exist_ok=True)
        labels = rng.permutation(np.resize(["melanoma", "nevus"], count))
        images = [f"{clinic}/{number:05}.png" for number in range(count)]
        for image, label in zip(images, labels, strict=True):
            lesion = draw_lesion(rng, label == "melanoma", side)
            photograph(rng, lesion, clinic == "target").save(folder / image, compress_level=1)
        tables.append(folder / f"{clinic}.csv")
        write_table(tables[-1], pd.DataFrame({"image": images, "label": labels}))
    return tables
