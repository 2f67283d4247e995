"""Finds near copies among perceptual hashes."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy.fft import fft

from dermadapt.cache import CacheFolder
from dermadapt.data.grouping import Rows, components
from dermadapt.errors import InputError
from dermadapt.reading.perceptual_hash import (
    COEFFICIENTS,
    FREQUENCY,
    PREFIX,
)

_FIRST_OF_FREQUENCY = np.flatnonzero(np.diff(FREQUENCY, prepend=-1))
# A coefficient is one hexadecimal digit: a bit for whether it is large, and three for its phase.
_VALUES = np.outer([0.45, 1], np.exp(2j * np.pi * np.arange(8) / 8)).ravel().astype(np.complex64)

# `docs/images.md` has what these limits find, and `tests/benchmarks/copies.py` measures it.
_LEAST_SIZE_AGREEMENT = 0.26
_LEAST_CORRELATION = 0.55
# Pictures with little detail correlate by chance, up to about this divided by their rank.
_CHANCE, _MOST_DEMANDED = 4.5, 0.85
_ROUNDS, _BLOCK = 48, 128

Digits = NDArray[np.uint8]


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
    store = CacheFolder("copies-1")
    if (stored := store.get(key.hexdigest())) is not None:
        numbers = np.frombuffer(stored, np.int64)
    else:
        numbers = _search(_digits(ordered), *sides)
        # A read-only cache only costs the search again.
        with suppress(InputError):
            store[key.hexdigest()] = numbers.tobytes()
    return dict(zip(ordered, numbers.tolist(), strict=True))


def _digits(hashes: Sequence[str]) -> Digits:
    packed = np.frombuffer(b"".join(bytes.fromhex(h[len(PREFIX) :]) for h in hashes), np.uint8)
    return np.stack([packed >> 4, packed & 15], 1).reshape(len(hashes), -1)


def _search(digits: Digits, first: NDArray[np.bool_], second: NDArray[np.bool_]) -> Rows:
    """Locality-sensitive hashing, whose time grows in step with the number of pictures.

    Each round sorts the pictures by a few of their size bits, and compares neighbours in that
    order. Copies agree in most bits, so some round brings them together.
    """
    signs = np.where(digits[:, :COEFFICIENTS] >= 8, np.int8(1), np.int8(-1))
    numbers, rng = np.arange(len(digits)), np.random.default_rng(0)
    for _ in range(1 if len(digits) <= _BLOCK else _ROUNDS):
        bits = signs[:, rng.choice(COEFFICIENTS, 24, replace=False)] > 0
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
        rows, columns = np.nonzero(agreement > _LEAST_SIZE_AGREEMENT * COEFFICIENTS)
        yield np.stack([left[rows], right[columns]], 1)


def _are_copies(first: Digits, second: Digits) -> NDArray[np.bool_]:
    ranks = np.maximum(*(digits[:, COEFFICIENTS:] @ [1.6, 0.1] for digits in (first, second)))
    least = np.clip(_CHANCE / ranks, _LEAST_CORRELATION, _MOST_DEMANDED)
    return np.asarray(_correlation(first[:, :COEFFICIENTS], second[:, :COEFFICIENTS]) > least)


def _correlation(first: Digits, second: Digits) -> NDArray[np.float32]:
    """Each pair's correlation at the turn, flipped or not, that fits best."""
    one, other = _VALUES[first], _VALUES[second]
    products = np.add.reduceat(np.stack([one * other.conj(), one * other]), _FIRST_OF_FREQUENCY, 2)
    at_each_angle = fft(np.pad(products, [(0, 0), (0, 0), (1, 0)]), 256).real
    return np.asarray(at_each_angle.max((0, 2)) / np.mean(np.abs(_VALUES) ** 2) / COEFFICIENTS)
