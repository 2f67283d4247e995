"""Tells segmentation masks from the photographs that they lie among."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from dermadapt.reading.decoding import MAX_PIXELS
from dermadapt.reading.vocabulary import KNOWN, any_of, words

_ENDINGS = tuple(KNOWN["masks"]["endings"])
_LAST_WORD = re.compile(rf" ?{any_of(KNOWN['masks']['words']).pattern}$")
_HINT = any_of([*KNOWN["masks"]["words"], *KNOWN["masks"]["hints"]])
_FORMATS = ("PNG", "BMP", "TIFF", "GIF", "JPEG", "PPM", "WEBP")
_SAMPLED_SIDE, _MOST_COLOURS = 128, 16


def find_masks(paths: Sequence[str]) -> set[str]:
    """The masks among a folder's pictures."""
    names = {path: _names(path) for path in paths}
    unmarked = {stem for parts in names.values() if not _is_marked(*parts) for stem in parts[1:]}
    return {
        path
        for path, (folder, stem) in names.items()
        if (_is_marked(folder, stem) and _LAST_WORD.sub("", stem) in unmarked)
        or is_named_mask(path)
        or _is_black_and_white(path)
    }


def is_named_mask(path: str) -> bool:
    """Whether a picture's name suggests a mask, and its pixels are flat areas, as a mask's are."""
    if path.lower().endswith(_ENDINGS):
        return True
    return bool(_HINT.search(" ".join(_names(path)))) and _pixels_are(_flat, path)


def _names(path: str) -> tuple[str, str]:
    """The words of a file's folder, and those of its name without the suffix."""
    folder, name = os.path.split(path)
    return words(os.path.basename(folder)), words(os.path.splitext(name)[0])


def _is_marked(folder: str, stem: str) -> bool:
    return bool(_LAST_WORD.search(folder) or _LAST_WORD.search(stem))


def _is_black_and_white(path: str) -> bool:
    # JPEG cannot keep two pure values.
    return not path.lower().endswith((".jpg", ".jpeg")) and _pixels_are(_two_valued, path)


def _pixels_are(test: Callable[[Image.Image], bool], path: str) -> bool:
    # A file that fails here is taken for a photograph, and decoding it names the fault.
    with suppress(Exception), Image.open(path, formats=_FORMATS) as image:
        return image.width * image.height <= MAX_PIXELS and test(image)
    return False


def _flat(image: Image.Image) -> bool:
    image.draft(None, (_SAMPLED_SIDE, _SAMPLED_SIDE))
    sample = image.resize((_SAMPLED_SIDE, _SAMPLED_SIDE), Image.Resampling.NEAREST)
    if len(np.unique(np.asarray(sample).reshape(_SAMPLED_SIDE**2, -1), axis=0)) <= _MOST_COLOURS:
        return True
    # JPEG and smooth resizing blur a mask's edges into many greys.
    pixels = np.asarray(sample.convert("RGB"))
    is_extreme = (pixels.max(2) < 32) | (pixels.min(2) > 223)
    return image.mode in ("L", "RGB", "RGBA") and bool(is_extreme.mean() > 0.95)


def _two_valued(image: Image.Image) -> bool:
    # The header alone clears a picture in colour.
    return image.mode in ("1", "L", "P") and len(image.getcolors(2) or ()) == 2
