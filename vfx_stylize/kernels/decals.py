"""Projects decals onto cells: the pixels of the decals' image that each cell shows, and its depth below the surface."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.grid import CornerRows, find_corner_rows, floor_vec3, interpolate_trilinear
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel

HEIGHT_COST, NORMAL_COST = 0.3, 0.5
"""A decal's cost at a cell is their distance, in which the offset along the decal's normal counts less, plus a penalty
on the angle between their normals. The decal with the lowest cost covers the cell."""
SEAM_SHARPNESS = 20.0
"""Weights fall exponentially with the cost, at this rate. The two best decals are blended, less the third's weight."""
MAX_COST = 2.5
"""Where every decal costs more than this, the image's value is 0."""
DEPTH_STEP_COUNT, MAX_EMPTY_STEPS = 12, 2
"""The depth's integral ends after the second number of consecutive samples in empty space."""
TAP_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class DecalArrays:
    """K decals. Lengths are in decal radii, and positions are relative to the origin of the cells' index space."""

    centres: Tensor
    """(K, 3)."""
    axes: Tensor
    """(K, 3, 3) rows: right, up and outward."""
    costs: Tensor
    """(K,) added to each decal's cost."""
    image_from_decal: Tensor
    """(K, 3, 3) from (right, up, 1) to (row, column, unused) in the image."""
    candidates: Tensor
    """(N, C) int32 decals that may cover each of the cells' N bricks."""


@dataclass(frozen=True)
class DecalProjection:
    tap_indices: Tensor
    """(M, TAP_COUNT) int32 pixels, in row-major order."""
    tap_weights: Tensor
    depths: Tensor
    """(M,) the integral of the occupancy along the decals' normals, in decal radii."""

    def sample_image(self, image: Tensor) -> Tensor:
        """Return the cells' (M, C) values of the (H, W, C) `image`. Differentiable in `image`."""
        pixels = image.flatten(0, 1).contiguous()
        return F.embedding_bag(self.tap_indices, pixels, mode="sum", per_sample_weights=self.tap_weights)


def project_decals(
    cells: Cells,
    normals: Tensor,
    occupancy: Tensor,
    decals: DecalArrays,
    image_shape: Sequence[int],
    radius: float,
    max_depth: float,
) -> DecalProjection:
    """`radius` is a decal's in world units, and `max_depth` is in decal radii."""
    weights, depths = occupancy.new_empty(len(cells), TAP_COUNT), occupancy.new_empty(len(cells))
    indices, table = torch.empty_like(weights, dtype=torch.int32), cells.brick_table
    matrix = cells.world_from_index[:3, :3] / radius
    matrices = wp.mat33(*matrix.flat), wp.mat33(*(np.linalg.inv(matrix) * max_depth / DEPTH_STEP_COUNT).flat)
    grid = table.keys, table.rows, cells.to_grid(occupancy[:, None]).values
    arrays = decals.centres, decals.axes, decals.costs, decals.image_from_decal, decals.candidates
    arguments = cells.positions, cells.grid_rows, normals, *matrices, *grid, *arrays, *image_shape[:2]
    launch_kernel(_project_decals_kernel, len(cells), *arguments, indices, weights, depths, grain_size=8192)
    return DecalProjection(indices, weights, depths * (max_depth / DEPTH_STEP_COUNT))


@device_function
def _reflect_coordinate(coordinate: float, count: int) -> float:
    last = float(count - 1)
    return float(wp.clamp(last - wp.abs(last - wp.abs(coordinate)), 0.0, last - 1e-3))


@kernel
def _project_decals_kernel(
    first: int,
    positions: wp.array[wp.vec3],
    grid_rows: wp.array[wp.int64],
    normals: wp.array[wp.vec3],
    radii_from_index: wp.mat33,
    step_from_normal: wp.mat33,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    occupancy: wp.array2d[float],
    centres: wp.array[wp.vec3],
    axes: wp.array[wp.mat33],
    costs: wp.array[float],
    image_from_decal: wp.array[wp.mat33],
    candidates: wp.array2d[int],
    row_count: int,
    column_count: int,
    tap_indices: wp.array2d[int],
    tap_weights: wp.array2d[float],
    depths: wp.array[float],
) -> None:
    i = first + wp.tid()
    position, normal, brick = radii_from_index * positions[i], normals[i], int(grid_rows[i] >> wp.int64(9)) - 1
    best_costs, best_decals = wp.vec3(MAX_COST), wp.vec2i(0)
    for slot in range(candidates.shape[1]):
        decal = candidates[brick, slot]
        local, misalignment = axes[decal] * (position - centres[decal]), 1.0 - wp.dot(normal, axes[decal][2])
        distance = wp.sqrt(local[0] * local[0] + local[1] * local[1] + HEIGHT_COST * local[2] * local[2])
        cost = distance + NORMAL_COST * misalignment * misalignment + costs[decal]
        if cost < best_costs[0]:
            best_costs, best_decals = wp.vec3(cost, best_costs[0], best_costs[1]), wp.vec2i(decal, best_decals[0])
        elif cost < best_costs[1]:
            best_costs, best_decals = wp.vec3(best_costs[0], cost, best_costs[1]), wp.vec2i(best_decals[0], decal)
        else:
            best_costs[2] = wp.min(best_costs[2], cost)
    third = wp.exp(SEAM_SHARPNESS * (best_costs[0] - best_costs[2]))
    weights = wp.vec2(1.0 - third, wp.exp(SEAM_SHARPNESS * (best_costs[0] - best_costs[1])) - third)
    normal_weight = wp.exp(SEAM_SHARPNESS * (best_costs[0] - MAX_COST))
    total, direction = weights[0] + weights[1] + normal_weight, normal * normal_weight
    for rank in range(2):
        decal = best_decals[rank]
        local = axes[decal] * (position - centres[decal])
        pixel = image_from_decal[decal] * wp.vec3(local[0], local[1], 1.0)
        y, x = _reflect_coordinate(pixel[0], row_count), _reflect_coordinate(pixel[1], column_count)
        direction += weights[rank] * axes[decal][2]
        for corner in range(4):
            row, column = int(y) + (corner >> 1), int(x) + (corner & 1)
            weight = (1.0 - wp.abs(y - float(row))) * (1.0 - wp.abs(x - float(column)))
            tap_indices[i, 4 * rank + corner] = row * column_count + column
            tap_weights[i, 4 * rank + corner] = weight * weights[rank] / total
    step = step_from_normal * wp.normalize(direction / total)
    depth, index, empty_count = 0.5 * occupancy[int(grid_rows[i]), 0], int(0), int(0)  # noqa: UP018, RUF046 (variables)
    while index < DEPTH_STEP_COUNT and empty_count < MAX_EMPTY_STEPS:
        index += 1
        p = positions[i] + float(index) * step
        value = interpolate_trilinear(occupancy, find_corner_rows(keys, rows, floor_vec3(p)), 0, p - floor_vec3(p))[3]
        depth += value
        empty_count = wp.where(value > 0.0, 0, empty_count + 1)
    depths[i] = depth
