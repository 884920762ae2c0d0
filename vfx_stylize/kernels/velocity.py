"""Vectors times their coverage, with the coverage as a fourth channel. Interpolating those ignores missing vectors."""

from dataclasses import replace

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.grid import VOXELS_PER_BRICK, Grid, get_shared_grid
from vfx_stylize.kernels.launch import kernel, launch_kernel


def upload_covered_grid(volume: Volume, device: torch.device) -> Grid:
    """Return a Grid of the 1 or 3 components, padded to 3, and a 1. It is zero at inactive and non-finite voxels."""
    grid = get_shared_grid(volume, device)
    is_active = torch.from_numpy(volume.active.reshape(-1).copy()).to(device)
    covered = grid.values.new_empty(len(grid.values), 4)
    launch_kernel(_mask_vectors_kernel, len(covered), grid.values, is_active, covered)
    return replace(grid, values=covered)


def append_coverage(vectors: Tensor) -> Tensor:
    """Return (M, 4) values from (M, 3) `vectors`, all of which are present."""
    covered = vectors.new_empty(len(vectors), 4)
    launch_kernel(_append_coverage_kernel, len(vectors), vectors, covered)
    return covered


def divide_by_coverage(covered: Tensor, fallback: Tensor, fallback_weight: float, scale: float = 1.0) -> Tensor:
    """Return `scale` times the (M, 3) vectors of (M, 4) `covered`, or of (M, 4) `fallback` where those are missing."""
    vectors = covered.new_empty(len(covered), 3)
    launch_kernel(_divide_by_coverage_kernel, len(covered), covered, fallback, fallback_weight, scale, vectors)
    return vectors


@kernel
def _mask_vectors_kernel(
    first: int, values: wp.array2d[float], is_active: wp.array[wp.bool], covered: wp.array[wp.vec4]
) -> None:
    row = first + wp.tid()
    value = wp.vec4(values[row, 0], 0.0, 0.0, 1.0)
    if values.shape[1] == 3:
        value = wp.vec4(value[0], values[row, 1], values[row, 2], 1.0)
    is_valid = row >= VOXELS_PER_BRICK and is_active[wp.max(row - VOXELS_PER_BRICK, 0)] and wp.isfinite(value)
    covered[row] = wp.where(is_valid, value, wp.vec4())


@kernel
def _append_coverage_kernel(first: int, vectors: wp.array[wp.vec3], covered: wp.array[wp.vec4]) -> None:
    i = first + wp.tid()
    covered[i] = wp.vec4(vectors[i][0], vectors[i][1], vectors[i][2], 1.0)


@kernel
def _divide_by_coverage_kernel(
    first: int,
    covered: wp.array[wp.vec4],
    fallback: wp.array[wp.vec4],
    fallback_weight: float,
    scale: float,
    vectors: wp.array[wp.vec3],
) -> None:
    i = first + wp.tid()
    total = covered[i] + fallback[i] * (fallback_weight * wp.max(1.0 - covered[i][3], 0.0))
    vectors[i] = wp.vec3(total[0], total[1], total[2]) * (scale / wp.max(total[3], 1e-20))
