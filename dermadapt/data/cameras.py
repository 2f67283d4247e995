"""Simulates other clinics' cameras, and describes the camera that took a picture."""

import hashlib
import io
import zlib
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from dermadapt.data.spec import InputSpec

Picture = NDArray[np.uint8]

# Lengths in pixels are for a picture of this side.
_SIDE = 224


def random_camera(picture: Picture, rng: Generator) -> Picture:
    """A square picture with another camera's framing, focus, colour, vignette, noise and JPEG."""
    image = Image.fromarray(picture).transpose(Image.Transpose(int(rng.integers(7))))
    image = _refocus(_zoom(image, rng), rng)
    image = ImageEnhance.Color(image).enhance(np.exp(rng.uniform(-0.5, 0.3)))
    image = ImageEnhance.Contrast(image).enhance(np.exp(rng.uniform(-0.6, 0.3)))
    image = _relight(image, rng)
    if rng.random() < 0.5:
        image.save(buffer := io.BytesIO(), "JPEG", quality=int(rng.uniform(40, 95)))
        image = Image.open(buffer)
    return np.asarray(image)


def _zoom(image: Image.Image, rng: Generator) -> Image.Image:
    side, factor = image.width, np.exp(rng.uniform(np.log(0.6), np.log(1.3)))
    if factor >= 1:
        kept = side / factor
        left, top = rng.uniform(0.25, 0.75, 2) * (side - kept)
        box = (left, top, left + kept, top + kept)
        return image.resize(image.size, Image.Resampling.BICUBIC, box)
    small = np.asarray(image.resize((round(side * factor),) * 2, Image.Resampling.BILINEAR))
    margin = side - len(small)
    left, top = rng.integers(margin // 4, margin - margin // 4 + 1, 2)
    padding = (top, margin - top), (left, margin - left)
    # The mirrored margin fades into plain skin, or it would show the lesion a second time.
    fade = np.pad(np.zeros(small.shape[:2]), padding, "linear_ramp", end_values=padding)
    fade = np.clip(fade / (side / 14), 0, 1)[..., None]
    skin = np.median(np.concatenate([small[0], small[-1], small[:, 0], small[:, -1]]), 0)
    mirrored = np.pad(small, (*padding, (0, 0)), "symmetric")
    return Image.fromarray((mirrored * (1 - fade) + skin * fade).astype(np.uint8))


def _refocus(image: Image.Image, rng: Generator) -> Image.Image:
    draw, pixel = rng.random(), image.width / _SIDE
    if draw < 0.5:
        return image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 2) * pixel))
    if draw < 0.8:
        radius, percent = rng.uniform(1, 3) * pixel, int(rng.uniform(50, 200))
        return image.filter(ImageFilter.UnsharpMask(radius, percent, 0))
    return image


def _relight(image: Image.Image, rng: Generator) -> Image.Image:
    light = np.asarray(image, np.float32) / 255
    cast = light.mean((0, 1)) + 0.02
    white_balance = (cast.mean() / cast) ** rng.random() * np.exp(rng.normal(0, 0.06, 3))
    exposure, gamma = np.exp(rng.uniform(-0.5, 0.15)), np.exp(rng.uniform(-0.25, 0.25))
    light = (light * white_balance * exposure).clip(0, 1) ** gamma
    if rng.random() < 0.2:
        line = np.linspace(-1, 1, image.width)
        inside = rng.uniform(0.95, 1.3) - np.hypot(line[:, None], line)
        light *= np.clip(inside / rng.uniform(0.03, 0.3), 0, 1)[..., None]
    if rng.random() < 0.3:
        light += rng.normal(0, rng.uniform(0, 0.02), light.shape[:2])[..., None]
    return Image.fromarray((light.clip(0, 1) * 255).round().astype(np.uint8))


def through_random_cameras(spec: InputSpec) -> InputSpec:
    """The same frozen prefix, behind a camera that each picture's own pixels choose."""
    prefix = spec.prefix
    assert prefix is not None

    def compute(images: Tensor, _view: str) -> Tensor:
        pictures = images.permute(0, 2, 3, 1).contiguous().numpy()
        retaken = [random_camera(p, np.random.default_rng(zlib.crc32(p.data))) for p in pictures]
        return prefix.compute(torch.from_numpy(np.stack(retaken)).permute(0, 3, 1, 2), "plain")

    # Named after what the cameras do to a trial picture, so that a change makes new cache entries.
    rng = np.random.default_rng(0)
    trial = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
    digest = hashlib.sha256(np.stack([random_camera(trial, rng) for _ in range(16)]).data)
    view = f"camera-{digest.hexdigest()[:8]}"
    return replace(spec, prefix=replace(prefix, compute=compute), views=(view,))


def camera_statistics(images: Tensor) -> Tensor:
    """Brightness, colour and the strength of four sizes of detail, in `uint8` images.

    Each is measured in 7 x 7 cells, and given at a low, the middle and a high quantile of them.
    """
    scaled = F.interpolate(images / 255, _SIDE, mode="bilinear")
    red, green, blue = F.adaptive_avg_pool2d(scaled, 7).unbind(1)
    grey, details = scaled.mean(1, keepdim=True), []
    for _ in range(4):
        coarse = F.avg_pool2d(grey, 2)
        lost = (grey - F.interpolate(coarse, scale_factor=2.0)).abs()
        details.append((F.adaptive_avg_pool2d(lost, 7) + 2e-4).log())
        grey = coarse
    colours = torch.stack([(red + green + blue) / 3, red - green, green - blue], 1)
    cells = torch.cat([colours, details[0], torch.cat(details, 1).diff(dim=1)], 1)
    return cells.flatten(2).sort(2).values[:, :, [6, 24, 42]].flatten(1)
