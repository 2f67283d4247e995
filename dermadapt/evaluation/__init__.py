"""Arrays in, numbers out: scores, criteria that need no labels, calibration and distances."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]
