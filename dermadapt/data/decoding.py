"""Decodes an image file into the picture that a viewer shows, as 8-bit RGB."""

import hashlib
import io
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from dermadapt.errors import InputError, missing_extra

MAX_PIXELS = 100_000_000
# EPS starts Ghostscript, and IPTC can wrap it. The rest are films, icons, or only recognised.
_NOT_PHOTOGRAPHS = {
    *("EPS", "IPTC", "FLI", "MPEG", "CUR", "ICNS", "ICO"),
    *("BUFR", "GRIB", "HDF5", "WMF"),
}
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"


class UnreadableImageError(ValueError):
    """Says in a few words what is wrong with a file."""


class Decoded(NamedTuple):
    """A picture, and what is needed to recognise it under another name."""

    image: Image.Image
    digest: bytes
    area: int
    reduced: bool


@cache
def image_suffixes() -> tuple[str, ...]:
    """The lower-case suffixes of the picture formats that can be decoded.

    >>> {".jpg", ".jfif", ".heic"} <= set(image_suffixes()) and ".eps" not in image_suffixes()
    True
    """
    formats = {*_pillow_formats(), "MPO"}
    known = [suffix for suffix, name in Image.registered_extensions().items() if name in formats]
    return tuple(sorted({*known, *_HEIF_SUFFIXES}))


@cache
def _pillow_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PHOTOGRAPHS)


def _open_any_format(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=_pillow_formats())
    except UnidentifiedImageError:
        with open(path, "rb") as file:
            start = file.read(12)
        if start[4:8] != b"ftyp" or start[8:] not in _HEIF_BRANDS:
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise missing_extra(f"Reading the HEIC image {path}", "heic") from error
    # Not registered with Pillow, which would change what the user's own code can open.
    return HeifImageFile(path)


def open_image(path: str) -> Image.Image:
    """Read a file's header, refusing what is no image or too large before any pixel is decoded."""
    try:
        image = _open_any_format(path)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise UnreadableImageError("missing") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("empty or not an image") from error
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or "damaged") from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise UnreadableImageError(_TOO_LARGE)
    return image


def decode(path: str, at_least: int | None = None) -> Decoded:
    """Decode a file. A large JPEG is decoded at a smaller scale that keeps `at_least` a side."""
    with open_image(path) as opened:
        full_size = opened.size
        if at_least:
            opened.draft(None, (at_least, at_least))
        reduced = opened.size != full_size and opened.format in ("JPEG", "MPO")
        try:
            image = as_rgb(opened)
        except (OSError, SyntaxError, ValueError) as error:
            raise UnreadableImageError("truncated or damaged") from error
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return Decoded(image, digest.digest(), full_size[0] * full_size[1], reduced)


def as_rgb(image: Image.Image) -> Image.Image:
    """Apply the rotation and colour profile, scale 16 bits to 8, and put white behind alpha."""
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        # Viewers ignore a profile that they cannot read.
        with suppress(ImageCms.PyCMSError, OSError):
            stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(stated):
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, stated, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_square(path: str, side: int) -> Decoded:
    """Decode a file and squeeze the whole picture into a square, as every model expects."""
    decoded = decode(path, at_least=2 * side)
    return decoded._replace(image=decoded.image.resize((side, side), Image.Resampling.BILINEAR))
