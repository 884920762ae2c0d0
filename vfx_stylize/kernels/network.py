"""Kernels for the shape network: convolution tap indices, and differentiable feature interpolation."""

from typing import Any

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.fixed_point import SUM_TYPES, add_scattered
from vfx_stylize.kernels.grid import (
    CornerRows,
    Grid,
    compute_corner_weight,
    find_brick_rows,
    find_corner_rows,
    floor_vec3,
)
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel

FEATURE_CHANNELS = 12
FeatureVector: Any = wp.types.vector(FEATURE_CHANNELS, wp.float32)


def find_tap_indices(cells: Cells, input_cells: Cells, offsets: Tensor, row_count: int) -> Tensor:
    """Return (row_count, T) int32 indices of the `input_cells` at (T, 3) `offsets` from each of `cells`.

    `offsets` are in the index space of `input_cells`. The first is the minimum, and none exceeds it by more than 8.
    Missing cells and padding rows get `len(input_cells)`.
    """
    index_map = input_cells.build_index_map(len(input_cells))
    tap_indices = index_map.new_full((row_count, len(offsets)), len(input_cells))
    matrix = wp.mat44(*np.linalg.solve(input_cells.world_from_index, cells.world_from_index).round(3).flat)
    table, offsets = input_cells.brick_table, offsets.to(cells.positions)
    arguments = table.keys, table.rows, index_map, cells.positions, matrix, offsets
    launch_kernel(_find_taps_kernel, len(cells), *arguments, tap_indices, grain_size=8192)
    return tap_indices


@kernel
def _find_taps_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    index_map: wp.array[int],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    offsets: wp.array[wp.vec3],
    tap_indices: wp.array2d[int],
) -> None:
    cell = first + wp.tid()
    centre = wp.transform_point(matrix, positions[cell])
    low = floor_vec3(centre + offsets[0])
    x, y, z = int(low[0]), int(low[1]), int(low[2])
    bricks = find_brick_rows(keys, rows, x, y, z)
    for tap in range(offsets.shape[0]):
        step = centre - low + offsets[tap]
        i, j, k = (x & 7) + int(step[0]), (y & 7) + int(step[1]), (z & 7) + int(step[2])
        brick = bricks[(i >> 3) * 4 + (j >> 3) * 2 + (k >> 3)]
        tap_indices[cell, tap] = index_map[brick + (i & 7) * 64 + (j & 7) * 8 + (k & 7)]


def sample_features(grid: Grid, positions: Tensor, world_from_positions: NDArray[np.float64]) -> Tensor:
    """Return (M, FEATURE_CHANNELS) features at (M, 3) `positions`. Differentiable in `grid.values`.

    Trilinear interpolation is sharp on a node and blurred between nodes, which a high-gain network amplifies into a
    grid pattern. Averaging two samples half a node apart makes the blur nearly uniform.
    """
    matrix = wp.mat44(*np.linalg.solve(grid.world_from_index, world_from_positions).flat)
    arguments = grid.table.keys, grid.table.rows, positions, matrix
    features: Tensor = _SampleFeaturesFunction.apply(grid.values, arguments)
    return features


@device_function
def _get_sample_position(matrix: wp.mat44, position: wp.vec3, side: int) -> wp.vec3:
    return wp.transform_point(matrix, position) + wp.vec3(0.5 * float(side) - 0.25)


@kernel
def _sample_features_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    node_features: wp.array[FeatureVector],
    point_features: wp.array[FeatureVector],
) -> None:
    i = first + wp.tid()
    feature = FeatureVector()
    for side in range(2):
        p = _get_sample_position(matrix, positions[i], side)
        corner_rows, t = find_corner_rows(keys, rows, floor_vec3(p)), p - floor_vec3(p)
        for corner in range(8):
            feature += node_features[corner_rows[corner]] * (0.5 * compute_corner_weight(corner, t))
    point_features[i] = feature


@kernel
def _scatter_features_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    sums: wp.array[Any],
    point_features: wp.array[FeatureVector],
) -> None:
    i = first + wp.tid()
    feature = point_features[i]
    for side in range(2):
        p = _get_sample_position(matrix, positions[i], side)
        corner_rows, t = find_corner_rows(keys, rows, floor_vec3(p)), p - floor_vec3(p)
        for corner in range(8):
            wp.atomic_add(sums, corner_rows[corner], sums.dtype(feature * (0.5 * compute_corner_weight(corner, t))))


_SCATTER_KERNELS = {
    dtype: wp.overload(_scatter_features_kernel, {"sums": wp.array[wp.types.vector(FEATURE_CHANNELS, sum_type)]})
    for dtype, sum_type in SUM_TYPES.items()
}


class _SampleFeaturesFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        ctx.arguments, ctx.shape = arguments, values.shape
        features = values.new_empty(len(arguments[2]), FEATURE_CHANNELS)
        launch_kernel(_sample_features_kernel, len(features), *arguments, values, features)
        return features

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        def scatter(sums: Tensor, amounts: Tensor) -> None:
            count = len(amounts)
            launch_kernel(_SCATTER_KERNELS[sums.dtype], count, *ctx.arguments, sums, amounts, grain_size=count)

        return add_scattered(output_gradient.new_zeros(ctx.shape), output_gradient, scatter), None
