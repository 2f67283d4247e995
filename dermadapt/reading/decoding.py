"""Decodes an image file into the picture that a viewer shows, as 8-bit RGB."""

import hashlib
from concurrent.futures import Executor
from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from dermadapt.errors import InputError, missing_extra
from dermadapt.reading.colours import black_and_white, srgb_strips, to_8_bits, upright_size
from dermadapt.reading.other_formats import SIGNATURE_BYTES, format_by_signature
from dermadapt.reading.perceptual_hash import THUMBNAIL_SIDE, perceptual_hash

MAX_PIXELS = 100_000_000
# EPS starts Ghostscript, and IPTC can wrap it. The rest are films, icons, or only recognised.
_NOT_PHOTOGRAPHS = {
    *("EPS", "IPTC", "FLI", "MPEG", "CUR", "ICNS", "ICO"),
    *("BUFR", "GRIB", "HDF5", "WMF"),
}
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
_LARGE_PIXELS = 16_000_000
_BILINEAR = Image.Resampling.BILINEAR


class UnreadableImageError(ValueError):
    """Says in a few words what is wrong with a file."""


class Decoded(NamedTuple):
    """A picture, and what is needed to recognise it under another name.

    Attributes:
        image: The picture, squeezed into a square.
        digest: SHA-256 of the pixels at full size, which only exact copies have in common.
        perceptual_hash: A description of the texture, which is similar for near copies.
    """

    image: Image.Image
    digest: bytes
    perceptual_hash: str


@cache
def image_suffixes() -> tuple[str, ...]:
    """The lower-case suffixes of the picture formats that can be decoded.

    >>> {".jpg", ".jfif", ".heic"} <= set(image_suffixes()) and ".eps" not in image_suffixes()
    True
    """
    formats = {*_pillow_formats(), "MPO"}
    known = [suffix for suffix, name in Image.registered_extensions().items() if name in formats]
    return tuple(sorted({*known, *_HEIF_SUFFIXES}))


def decode_square(path: str, side: int, one_at_a_time: Executor) -> Decoded:
    """Decode a file and resize the whole picture to a square, as every model expects.

    Args:
        path: The file.
        side: The square's side. A large JPEG is decoded at a reduced scale of at least twice this.
        one_at_a_time: A single thread that decodes all large pictures. A lock would not save
            memory, because each thread's allocator keeps what it has used.
    """
    try:
        image = _open(path)
        if image is None:
            return one_at_a_time.submit(lambda: _squeeze(_read_deep_colour(path), side)).result()
        with closing(image):
            _check_size(*image.size)
            image.draft(None, (2 * side, 2 * side))
            if image.width * image.height > _LARGE_PIXELS:
                return one_at_a_time.submit(_load_and_squeeze, image, path, side).result()
            return _load_and_squeeze(image, path, side)
    except (InputError, UnreadableImageError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UnreadableImageError("missing") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(_TOO_LARGE) from error
    except Exception as error:  # Each of Pillow's readers has its own errors for a damaged file.
        cause = getattr(error, "strerror", None) or "truncated or damaged"
        raise UnreadableImageError(cause) from error


def as_rgb(image: Image.Image) -> Image.Image:
    """Apply the rotation and colour profile, scale to 8 bits, and put white behind alpha."""
    converted = Image.new("RGB", upright_size(image))
    for top, strip in srgb_strips(image):
        converted.paste(strip, (0, top))
    return converted


@cache
def _pillow_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PHOTOGRAPHS)


def _open(path: str) -> ImageFile.ImageFile | None:
    """Read a file's header. Gives `None` for a TIFF whose samples Pillow has no mode for."""
    try:
        return Image.open(path, formats=_pillow_formats())
    except UnidentifiedImageError:
        with open(path, "rb") as file:
            start = file.read(SIGNATURE_BYTES)
    if start.startswith((b"II*\0", b"MM\0*")):
        _check_tiff_size(path)
        return None
    if start[4:8] != b"ftyp" or start[8:12] not in _HEIF_BRANDS:
        raise UnreadableImageError(_what_it_is(start))
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise missing_extra(f"Reading the HEIC image {path}", "heic") from error
    # Not registered with Pillow, which would change what the user's own code can open.
    return HeifImageFile(path)  # type: ignore[no-untyped-call]


def _what_it_is(start: bytes) -> str:
    if kind := format_by_signature(start):
        return f"{kind.name}, not an image that can be read"
    return "not an image" if start else "empty"


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(_TOO_LARGE)


def _check_tiff_size(path: str) -> None:
    with open(path, "rb") as file:
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next or 0)
        tags.load(file)
    _check_size(tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH])


def _load_and_squeeze(image: ImageFile.ImageFile, path: str, side: int) -> Decoded:
    is_colour = image.mode in ("RGB", "RGBA")
    if is_colour and image.format in ("JPEG2000", "PPM") and _is_deep(path):
        # Pillow scales these by their container's depth, and rounds the brightest values to 0.
        return _squeeze(_read_deep_colour(path), side)
    has_16_bit_colour = (
        is_colour
        and image.format in ("PNG", "TIFF")
        and any(";16" in str(tile) for tile in image.tile)
    )
    # Closed here, so that its memory is free before the next large picture starts.
    with closing(image):
        image.load()
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            # Pillow holds unsigned 32-bit samples as signed ones.
            image.info["unsigned"] = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
        # Pillow keeps only the upper 8 of 16 bits of colour, which 12-bit data barely reaches.
        if not (has_16_bit_colour and np.array(image.getextrema())[:3].max() < 2 ** (14 - 8)):
            return _squeeze(image, side)
    deep = _read_deep_colour(path)
    deep.info = image.info
    return _squeeze(deep, side)


def _is_deep(path: str) -> bool:
    samples = _read_samples(path)
    return samples is not None and samples.dtype != np.uint8


def _read_samples(path: str) -> NDArray[np.generic] | None:
    import cv2

    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)


def _read_deep_colour(path: str) -> Image.Image:
    """Read colour of more than 8 bits, which Pillow has no mode for."""
    samples = _read_samples(path)
    if samples is None:
        raise UnreadableImageError("damaged, or a kind of TIFF to save again as 8-bit RGB")
    strips = np.array_split(samples[..., 2::-1] if samples.ndim == 3 else samples, 64)
    black, white = black_and_white(iter(strips))
    return Image.fromarray(np.concatenate([to_8_bits(strip, black, white) for strip in strips]))


def _squeeze(image: Image.Image, side: int) -> Decoded:
    width, height = upright_size(image)
    digest = hashlib.sha256(repr((width, height)).encode())
    # A large picture is narrowed strip by strip, so that memory never holds it twice.
    colour = Image.new("RGB", (side if width * height > _LARGE_PIXELS else width, height))
    grey = Image.new("F", (THUMBNAIL_SIDE, height))
    for top, strip in srgb_strips(image):
        digest.update(strip.tobytes())
        for whole, part in ((colour, strip), (grey, strip.convert("F"))):
            whole.paste(part.resize((whole.width, strip.height), _BILINEAR), (0, top))
    thumbnail = np.asarray(grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), _BILINEAR))
    square = colour.resize((side, side), _BILINEAR)
    return Decoded(square, digest.digest(), perceptual_hash(thumbnail))
