"""X-ray thumbnails for notebooks: front, side and top projections, rendered without PyTorch."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.fields.volume import BRICK_SIZE, Volume, make_index_cube

THUMBNAIL_SIZE = 256
MAX_THUMBNAIL_VOXELS = 4_000_000
"""Above this voxel count, each brick is drawn as one point."""


def render_volume_png(volume: Volume, up: str = "y") -> bytes:
    """Render the magnitude of `volume`, or the interior of a level set."""
    values, step = np.nan_to_num(volume.values, posinf=0, neginf=0), 1
    weights: NDArray[Any]
    indices: NDArray[Any]
    if values.ndim == 5:
        weights = np.linalg.norm(values, axis=4) * volume.active
    else:
        weights = (values < 0) if volume.is_level_set else np.abs(values) * volume.active
    if weights.size > MAX_THUMBNAIL_VOXELS:
        indices, weights, step = volume.origins + (BRICK_SIZE - 1) / 2, weights.sum(axis=(1, 2, 3)), BRICK_SIZE
    else:
        indices = (volume.origins[:, None] + make_index_cube(0, BRICK_SIZE - 1))[weights.reshape(-1, BRICK_SIZE**3) > 0]
        weights = weights[weights > 0]
    matrix = volume.world_from_index
    positions = indices @ matrix[:3, :3].T + matrix[:3, 3]
    return render_points_png(positions, weights, up, step * float(volume.voxel_size.max()))


def render_points_png(positions: NDArray[Any], weights: NDArray[Any] | None, up: str, voxel_size: float = 0) -> bytes:
    from PIL import Image

    is_finite = np.isfinite(positions).all(axis=1)
    positions, weights = positions[is_finite].astype(np.float64), None if weights is None else weights[is_finite]
    if up == "z":
        positions = positions[:, (0, 2, 1)] * (1, 1, -1)
    low, high = (positions.min(axis=0), positions.max(axis=0)) if len(positions) else np.zeros((2, 3))
    extent = float((high - low).max())
    pixel_size = (
        voxel_size * np.ceil(extent / (voxel_size * THUMBNAIL_SIZE)) if voxel_size else 2 * extent / THUMBNAIL_SIZE
    )
    pixel_size = max(pixel_size, voxel_size) or 1
    count = int(extent / pixel_size) + 3
    x, y, z = (
        (np.floor((positions - low) / pixel_size + 0.25) + (count - 1 - (high - low) // pixel_size) // 2).astype(int).T
    )
    views = [
        np.bincount(row * count + column, weights, count**2).reshape(count, count)
        for row, column in ((count - 1 - y, x), (count - 1 - y, count - 1 - z), (z, x))
    ]
    depth = np.hstack(views)
    typical_depth = float(np.quantile(depth[depth > 0], 0.9)) if depth.any() else 1.0
    optical_depth = depth * (1.5 / typical_depth)
    grey = -np.expm1(-optical_depth)
    file = io.BytesIO()
    Image.fromarray((255 * grey).astype(np.uint8)).resize((3 * THUMBNAIL_SIZE, THUMBNAIL_SIZE)).save(file, "PNG")
    return file.getvalue()
