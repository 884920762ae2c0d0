"""Triangles over a set of points, anticlockwise when seen from outside."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Triangles = NDArray[np.int64]
"""(T, 3) rows of the points."""
type FloatArray = NDArray[np.floating[Any]]


def triangulate_polygons(corner_counts: NDArray[np.integer]) -> Triangles:
    """Return the corner indices of a fan for each polygon, whose corners are consecutive."""
    first_corners = np.cumsum(corner_counts) - corner_counts
    counts = (corner_counts.astype(np.int64) - 2).clip(min=0)
    firsts = first_corners.astype(np.int64).repeat(counts)
    seconds = firsts + 1 + np.arange(len(firsts)) - (np.cumsum(counts) - counts).repeat(counts)
    return np.stack([firsts, seconds, seconds + 1], 1)


def compute_area_vectors(positions: FloatArray, triangles: Triangles) -> FloatArray:
    """Return each triangle's (T, 3) normal times its area."""
    first, second, third = positions[triangles.T]
    return np.cross(second - first, third - first) / 2


def compute_vertex_normals(positions: FloatArray, triangles: Triangles) -> FloatArray:
    """Return (N, 3) area-weighted unit normals, which are zero for a point with no triangle."""
    areas = np.nan_to_num(compute_area_vectors(positions.astype(np.float64), triangles), posinf=0, neginf=0)
    sums = np.stack([np.bincount(triangles.ravel(), column.repeat(3), len(positions)) for column in areas.T], 1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-300))


def rotate_normals(
    normals: FloatArray, rows: NDArray[np.integer], old: FloatArray, new: FloatArray, triangles: Triangles
) -> FloatArray:
    """Turn each of `normals` as the surface turns at its point in `rows`, from positions `old` to `new`.

    Hard edges and authored normals are thereby kept.
    """
    before, after = (compute_vertex_normals(positions, triangles)[rows] for positions in (old, new))
    axes, cosines = np.cross(before, after), np.vecdot(before, after)[:, None]
    turns = np.cross(axes, normals)
    return np.asarray(normals + turns + np.cross(axes, turns) / (1 + cosines).clip(1e-6), normals.dtype)
