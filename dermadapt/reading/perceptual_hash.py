"""A perceptual hash, which is similar for recompressed, resized, flipped or turned copies.

Dermoscopy is all one dark patch on skin, so the usual perceptual hashes confuse distinct lesions.
This one describes texture: the Fourier coefficients of local contrast along rings about the
centre. Turning or flipping a picture changes their phases in a known way and leaves their sizes.
So the sizes find candidates quickly, and the phases confirm them.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, map_coordinates, uniform_filter1d

# Stored models hold these hashes. A change to how they are made needs another `PREFIX`.
PREFIX = "rings1:"
THUMBNAIL_SIDE = 64
COEFFICIENTS = 320
# After the coefficients, two digits give ten times the effective rank of the picture's detail.
HASH_LENGTH = len(PREFIX) + COEFFICIENTS + 2
_RADII = np.linspace(4, 29, 14)[:, None]
_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)
_POINTS = (THUMBNAIL_SIDE - 1) / 2 + _RADII * np.stack([np.sin(_ANGLES), np.cos(_ANGLES)])[:, None]
# The longest waves of all rings, in order of their frequency. A longer ring holds more of them.
_WAVES = np.argsort(np.arange(1, 65) / (_RADII + 4), axis=None, kind="stable")[:COEFFICIENTS]
FREQUENCY, _RING = np.divmod(np.sort(_WAVES % 64 * len(_RADII) + _WAVES // 64), len(_RADII))
HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
# Below these a picture is blank or a plain gradient, and its hash would describe rounding.
_LEAST_CONTRAST, _LEAST_RANK = 0.05, 2.5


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
    sizes = (sizes - uniform_filter1d(sizes, 5, mode="nearest"))[_RING, FREQUENCY]
    phases = np.round(np.angle(spectrum[_RING, FREQUENCY]) * 4 / np.pi).astype(int) % 8
    digits = HEX_DIGITS[8 * (sizes > np.median(sizes)) + phases].tobytes().decode()
    return f"{PREFIX}{digits}{min(int(10 * rank), 255):02x}"
