"""Properties of affine transforms."""

import numpy as np
from numpy.typing import NDArray


def compute_mean_scale(matrix: NDArray[np.floating]) -> float:
    """Return the geometric mean of the scales of a (3, 3) or (4, 4) `matrix`: the cube root of its volume ratio."""
    return float(abs(np.linalg.det(matrix[:3, :3])) ** (1 / 3))
