"""Turns a decoded picture of any orientation, depth and colour space into 8-bit sRGB."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

_STRIP_PIXELS = 2_000_000
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS, _STORED_BOTTOM_FIRST = (5, 6, 7, 8), (3, 4, 7, 8)
_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 31, 32)
# Resampling and sharpening leave floats a little beyond black and white.
_OVERSHOOT = 1.25
# Variants of sRGB differ from each other by a few levels, and wider gamuts by dozens.
_SRGB_TOLERANCE = 8


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and height once the EXIF orientation is applied."""
    return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def srgb_strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield the upright sRGB picture as `(top row, strip)`, which avoids a full-size copy."""
    if image.mode == "F" or image.mode.startswith("I"):
        black, white = black_and_white(_samples(strip) for _, strip in _strips(image))
        for top, strip in _strips(image):
            yield top, Image.fromarray(to_8_bits(_samples(strip), black, white)).convert("RGB")
    else:
        for top, strip in _strips(image):
            yield top, _to_srgb(strip)


def black_and_white(strips: Iterator[NDArray[np.generic]]) -> tuple[float, float]:
    """The values that stand for black and white in samples of more than 8 bits.

    Files rarely say how many of their bits are used, so this takes the fewest that hold the
    brightest sample. Floats may also run from 0 to 1, and values on no usual scale are stretched.

    >>> black_and_white(iter([np.array([5, 4000])])), black_and_white(iter([np.array([0.7])]))
    ((0, 4096), (0, 1))
    """
    low, high, is_float = 0.0, 0.0, False
    for samples in strips:
        finite, is_float = samples[np.isfinite(samples)], samples.dtype.kind == "f"
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
    whites = [2**bits for bits in _BIT_DEPTHS]
    fitting = [white for white in whites if high < white]
    if is_float:
        fitting = [white for white in (1, *whites) if high <= white * _OVERSHOOT]
    if not fitting or -low > high * (_OVERSHOOT - 1):
        return low, high
    return 0, fitting[0]


def to_8_bits(samples: NDArray[np.generic], black: float, white: float) -> NDArray[np.uint8]:
    """Scale samples so that `black` is 0 and `white` is 255. NaN is black."""
    scaled = (samples.astype(np.float64) - black) * (256 / (white - black))
    return np.asarray(np.nan_to_num(scaled).clip(0, 255), np.uint8)


def _orientation(image: Image.Image) -> int:
    """Like a viewer, ignore EXIF data that cannot be read."""
    image.load()
    with suppress(Exception):
        if (stated := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(stated)
    return 1


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    orientation, (width, height) = _orientation(image), upright_size(image)
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        start, end = top, min(top + rows, height)
        if orientation in _STORED_BOTTOM_FIRST:
            start, end = height - end, height - start
        box = (start, 0, end, width) if orientation in _SIDEWAYS else (0, start, width, end)
        strip = image.crop(box)
        yield top, strip.transpose(_TURNS[orientation]) if orientation in _TURNS else strip


def _samples(strip: Image.Image) -> NDArray[np.generic]:
    samples = np.asarray(strip)
    return samples.view(np.uint32) if strip.mode == "I" and strip.info.get("unsigned") else samples


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _transform_to_srgb(profile, image.mode)):
        image = transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """`None` for sRGB itself, and for a profile that cannot be read, which viewers ignore too."""
    try:
        stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(stated, ImageCms.createProfile("sRGB"), mode, "RGB")
        named_srgb = "sRGB" in ImageCms.getProfileDescription(stated)
    except (ImageCms.PyCMSError, OSError):
        return None
    if not (named_srgb and mode == "RGB"):
        return transform
    # The name is not enough: Android calls Display P3 "sRGB EOTF with DCI-P3 Color Gamut".
    colours = np.array([list(product((64, 128, 192), repeat=3))], np.uint8)
    moved = np.asarray(transform.apply(Image.fromarray(colours)), int) - colours
    return transform if np.abs(moved).max() > _SRGB_TOLERANCE else None
