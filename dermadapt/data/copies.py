"""Recognises near copies of a picture: recompressed, resized, recoloured, flipped or turned.

Dermoscopy is all one dark patch on skin, so the usual perceptual hashes confuse distinct lesions.
This one describes texture: the Fourier coefficients of local contrast along rings about the
centre. Turning or flipping a picture changes their phases in a known way and leaves their sizes.
So the sizes find candidates quickly, and the phases confirm them.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy.fft import fft
from scipy.ndimage import gaussian_filter, map_coordinates, uniform_filter1d

from dermadapt.cache import Shelf
from dermadapt.data.splits import Rows, components
from dermadapt.errors import InputError

# Stored models hold these hashes. A change to how they are made needs another `PREFIX`.
PREFIX = "rings1:"
THUMBNAIL_SIDE = 64
_COEFFICIENTS = 320
# After the coefficients, two digits give ten times the effective rank of the picture's detail.
HASH_LENGTH = len(PREFIX) + _COEFFICIENTS + 2
_RADII = np.linspace(4, 29, 14)[:, None]
_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)
_POINTS = (THUMBNAIL_SIDE - 1) / 2 + _RADII * np.stack([np.sin(_ANGLES), np.cos(_ANGLES)])[:, None]
# The longest waves of all rings, in order of their frequency. A longer ring holds more of them.
_WAVES = np.argsort(np.arange(1, 65) / (_RADII + 4), axis=None, kind="stable")[:_COEFFICIENTS]
_FREQUENCY, _RING = np.divmod(np.sort(_WAVES % 64 * len(_RADII) + _WAVES // 64), len(_RADII))
_FIRST_OF_FREQUENCY = np.flatnonzero(np.diff(_FREQUENCY, prepend=-1))
# A coefficient is one hexadecimal digit: a bit for whether it is large, and three for its phase.
_VALUES = np.outer([0.45, 1], np.exp(2j * np.pi * np.arange(8) / 8)).ravel().astype(np.complex64)
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
# Below these a picture is blank or a plain gradient, and its hash would describe rounding.
_LEAST_CONTRAST, _LEAST_RANK = 0.05, 2.5

# `docs/images.md` has what these limits find, and `tests/benchmarks/copies.py` measures it.
_LEAST_SIZE_AGREEMENT = 0.26
_LEAST_CORRELATION = 0.55
# Pictures with little detail correlate by chance, up to about this divided by their rank.
_CHANCE, _MOST_DEMANDED = 4.5, 0.85
_ROUNDS, _BLOCK = 48, 128

Digits = NDArray[np.uint8]


def perceptual_hash(thumbnail: NDArray[np.float32]) -> str:
    """The hash of a square grey thumbnail, or empty text for one without detail."""
    detail = gaussian_filter(thumbnail, 1.2) - gaussian_filter(thumbnail, 3)
    if np.quantile(np.abs(detail), 0.75) < _LEAST_CONTRAST:
        return ""
    # Evening out the contrast keeps a lesion's border, a ruler or a black frame from dominating.
    detail /= np.sqrt(gaussian_filter(detail**2, 2.5)) + 1
    singular_values = np.linalg.svdvals(detail)
    rank = singular_values.sum() ** 2 / (singular_values**2).sum()
    if rank < _LEAST_RANK:
        return ""
    spectrum = np.fft.rfft(map_coordinates(detail, _POINTS, order=1))[:, 1:]
    sizes = np.log(np.abs(spectrum) + 1e-6)
    sizes = (sizes - uniform_filter1d(sizes, 5, mode="nearest"))[_RING, _FREQUENCY]
    phases = np.round(np.angle(spectrum[_RING, _FREQUENCY]) * 4 / np.pi).astype(int) % 8
    digits = _HEX_DIGITS[8 * (sizes > np.median(sizes)) + phases].tobytes().decode()
    return f"{PREFIX}{digits}{min(int(10 * rank), 255):02x}"


def find_copies(hashes: Iterable[str], among: Iterable[str] | None = None) -> dict[str, int]:
    """Number hashes so that those of near copies share a number.

    Args:
        hashes: Perceptual hashes. Any other text is passed over.
        among: Compare `hashes` with these and not with each other. Both are then numbered.
    """
    first = {text for text in hashes if text.startswith(PREFIX)}
    second = first if among is None else {text for text in among if text.startswith(PREFIX)}
    if not (first and second):
        return {text: number for number, text in enumerate(sorted(first | second))}
    # In order of content, so that the order of the files has no effect on what is found.
    ordered = sorted(first | second)
    sides = np.array([[text in side for text in ordered] for side in (first, second)])
    key = hashlib.sha256(sides.tobytes())
    for text in ordered:
        key.update(text.encode())
    shelf = Shelf("copies-1")
    if (stored := shelf.get(key.hexdigest())) is not None:
        numbers = np.frombuffer(stored, np.int64)
    else:
        numbers = _search(_digits(ordered), *sides)
        # A read-only cache only costs the search again.
        with suppress(InputError):
            shelf[key.hexdigest()] = numbers.tobytes()
    return dict(zip(ordered, numbers.tolist(), strict=True))


def _digits(hashes: Sequence[str]) -> Digits:
    packed = np.frombuffer(b"".join(bytes.fromhex(h[len(PREFIX) :]) for h in hashes), np.uint8)
    return np.stack([packed >> 4, packed & 15], 1).reshape(len(hashes), -1)


def _search(digits: Digits, first: NDArray[np.bool_], second: NDArray[np.bool_]) -> Rows:
    """Locality-sensitive hashing, whose time grows in step with the number of pictures.

    Each round sorts the pictures by a few of their size bits, and compares neighbours in that
    order. Copies agree in most bits, so some round brings them together.
    """
    signs = np.where(digits[:, :_COEFFICIENTS] >= 8, np.int8(1), np.int8(-1))
    numbers, rng = np.arange(len(digits)), np.random.default_rng(0)
    for _ in range(1 if len(digits) <= _BLOCK else _ROUNDS):
        bits = signs[:, rng.choice(_COEFFICIENTS, 24, replace=False)] > 0
        order = np.argsort(bits @ 2 ** np.arange(24), kind="stable")
        pairs = np.concatenate(list(_candidates(signs, order, first, second)))
        pairs = np.unique(np.sort(pairs[numbers[pairs[:, 0]] != numbers[pairs[:, 1]]]), axis=0)
        chunks = np.array_split(pairs, 1 + len(pairs) // 1024)
        found = np.concatenate([_are_copies(digits[c[:, 0]], digits[c[:, 1]]) for c in chunks])
        numbers = components(len(digits), *numbers[pairs[found].T])[numbers]
    return numbers


def _candidates(
    signs: NDArray[np.int8], order: Rows, first: NDArray[np.bool_], second: NDArray[np.bool_]
) -> Iterator[Rows]:
    """For each block of the order, the pairs whose sizes agree, with shape (n, 2)."""
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        left, right = block[first[block]], block[second[block]]
        agreement = signs[left].astype(np.float32) @ signs[right].astype(np.float32).T
        rows, columns = np.nonzero(agreement > _LEAST_SIZE_AGREEMENT * _COEFFICIENTS)
        yield np.stack([left[rows], right[columns]], 1)


def _are_copies(first: Digits, second: Digits) -> NDArray[np.bool_]:
    ranks = np.maximum(*(digits[:, _COEFFICIENTS:] @ [1.6, 0.1] for digits in (first, second)))
    least = np.clip(_CHANCE / ranks, _LEAST_CORRELATION, _MOST_DEMANDED)
    return np.asarray(_correlation(first[:, :_COEFFICIENTS], second[:, :_COEFFICIENTS]) > least)


def _correlation(first: Digits, second: Digits) -> NDArray[np.float32]:
    """Each pair's correlation at the turn, flipped or not, that fits best."""
    one, other = _VALUES[first], _VALUES[second]
    products = np.add.reduceat(np.stack([one * other.conj(), one * other]), _FIRST_OF_FREQUENCY, 2)
    at_each_angle = fft(np.pad(products, [(0, 0), (0, 0), (1, 0)]), 256).real
    return np.asarray(at_each_angle.max((0, 2)) / np.mean(np.abs(_VALUES) ** 2) / _COEFFICIENTS)
