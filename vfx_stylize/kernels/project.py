"""Sums voxels along camera rays. The forward pass is one scatter, and its adjoint is one gather."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.kernels.fixed_point import SUM_TYPES, add_scattered
from vfx_stylize.kernels.launch import INDEX_MASK, device_function, kernel, launch_kernel

NEAR_CLIP = 0.05
"""Near clipping distance, as a fraction of the distance to the focal plane."""
WIDTH_TOLERANCE = 1e-4
LAYER_VOXELS = 65536
MAX_LAYERS = 64
MAX_LAYER_PIXELS = 1 << 25


@dataclass(frozen=True)
class Projection:
    pixel_from_index: NDArray[np.float64]
    """(3, 4) matrix to (column * w, row * w, w). Pixel centres are integers; w is 1 in the focal plane."""
    row_count: int
    column_count: int

    def build_kernel_arguments(self, device: torch.device) -> tuple[object, ...]:
        matrix, max_radii = wp.mat44(*self.pixel_from_index.flat, 0.0, 0.0, 0.0, 0.0), torch.empty(2, device=device)
        launch_kernel(_max_filter_radius_kernel, 2, matrix, wp.vec2(self.column_count, self.row_count), max_radii)
        return matrix, max_radii


def project_values(values: Tensor, positions_index: Tensor, projection: Projection) -> Tensor:
    """Splat (M,) `values` / w**2 into a (row_count, column_count) image with triangle filters. Differentiable."""
    image: Tensor = _ProjectFunction.apply(values, positions_index, projection)
    return image


def project_onto_axis(vectors: Tensor, axis: NDArray[np.float64]) -> Tensor:
    """Return the (M,) dot products of (M, 3) `vectors` with the host's (3,) `axis`, without an upload."""
    products = vectors.new_empty(len(vectors))
    launch_kernel(_dot_kernel, len(vectors), vectors, wp.vec3(*axis), products)
    return products


@kernel
def _dot_kernel(first: int, vectors: wp.array[wp.vec3], axis: wp.vec3, products: wp.array[float]) -> None:
    i = first + wp.tid()
    products[i] = wp.dot(vectors[i], axis)


@device_function
def _compute_filter_radius(matrix: wp.mat44, axis: int, coordinate: float) -> float:
    """Return the filter radius at w = 1: the longest projected voxel edge, so that the filters sum to one."""
    steps = matrix[axis] - coordinate * matrix[2]
    x, y, z = wp.abs(steps[0]), wp.abs(steps[1]), wp.abs(steps[2])
    longest, second = wp.max(wp.max(x, y), z), wp.max(wp.min(x, y), wp.min(wp.max(x, y), z))
    # From about 25 degrees, two lattice axes can align and alias with the pixels unless the filter spans both.
    return float(longest + second * wp.clamp((second / (longest + 1e-12) - 0.42) / 0.06, 0.0, 1.0))


@kernel
def _max_filter_radius_kernel(first: int, matrix: wp.mat44, extent: wp.vec2, max_radii: wp.array[float]) -> None:
    axis = first + wp.tid()
    max_radii[axis] = wp.max(
        _compute_filter_radius(matrix, axis, 0.0), _compute_filter_radius(matrix, axis, extent[axis])
    )


@device_function
def _is_in_bounds(coordinate: float, count: float) -> bool:
    return coordinate >= 0.0 and coordinate < count - 1.0


@device_function
def _scatter_or_gather_voxel(
    position: wp.vec3,
    matrix: wp.mat44,
    max_radii: wp.array[float],
    pixels: wp.array3d[Any],
    layer: int,
    value: float,
    scatter: bool,
) -> float:
    """If `scatter`, add `value` to the pixels under a voxel's filter. Otherwise return their weighted sum."""
    p = matrix * wp.vec4(position[0], position[1], position[2], 1.0)
    if p[2] < NEAR_CLIP:
        return 0.0
    scale = 1.0 / p[2]
    u, v = p[0] * scale, p[1] * scale
    radius_x, radius_y = float(max_radii[0]), float(max_radii[1])
    columns, rows = float(pixels.shape[2]), float(pixels.shape[1])
    is_narrow = radius_x <= p[2] + WIDTH_TOLERANCE and radius_y <= p[2] + WIDTH_TOLERANCE
    if is_narrow and _is_in_bounds(u, columns) and _is_in_bounds(v, rows):
        # Fast path: the filter covers four pixels, all inside the image.
        x, y = int(u) & INDEX_MASK, int(v) & INDEX_MASK
        s, t, area = u - float(x), v - float(y), scale * scale
        if scatter:
            upper, lower = (1.0 - t) * area * value, t * area * value
            wp.atomic_add(pixels, layer, y, x, pixels.dtype(upper * (1.0 - s)))
            wp.atomic_add(pixels, layer, y, x + 1, pixels.dtype(upper * s))
            wp.atomic_add(pixels, layer, y + 1, x, pixels.dtype(lower * (1.0 - s)))
            wp.atomic_add(pixels, layer, y + 1, x + 1, pixels.dtype(lower * s))
            return 0.0
        upper = wp.lerp(float(pixels[layer, y, x]), float(pixels[layer, y, x + 1]), s)
        lower = wp.lerp(float(pixels[layer, y + 1, x]), float(pixels[layer, y + 1, x + 1]), s)
        return float(area * wp.lerp(upper, lower, t))
    if matrix[2, 0] != 0.0 or matrix[2, 1] != 0.0 or matrix[2, 2] != 0.0:
        # In perspective the radius varies per ray. Coordinates outside the image are clamped to its border.
        radius_x = _compute_filter_radius(matrix, 0, wp.clamp(u, 0.0, columns))
        radius_y = _compute_filter_radius(matrix, 1, wp.clamp(v, 0.0, rows))
    radius_x, radius_y = wp.max(radius_x * scale, 1.0), wp.max(radius_y * scale, 1.0)
    weight = scale * scale / (radius_x * radius_x * radius_y * radius_y)
    left, right = wp.max(int(wp.floor(u - radius_x)) + 1, 0), wp.min(int(wp.floor(u + radius_x)) + 1, pixels.shape[2])
    top, bottom = wp.max(int(wp.floor(v - radius_y)) + 1, 0), wp.min(int(wp.floor(v + radius_y)) + 1, pixels.shape[1])
    total = float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    for row in range(top, bottom):
        row_weight = weight * wp.max(radius_y - wp.abs(float(row) - v), 0.0)
        for column in range(left, right):
            tap_weight = row_weight * wp.max(radius_x - wp.abs(float(column) - u), 0.0)
            if scatter:
                wp.atomic_add(pixels, layer, row, column, pixels.dtype(tap_weight * value))
            else:
                total += tap_weight * float(pixels[layer, row, column])
    return total


@kernel
def _project_forward_kernel(
    first: int,
    chunk_size: int,
    values: wp.array[float],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    max_radii: wp.array[float],
    layers: wp.array3d[Any],
) -> None:
    item = first + wp.tid()
    layer = item % layers.shape[0]
    for i in range(item * chunk_size, wp.min((item + 1) * chunk_size, values.shape[0])):
        if values[i] != 0.0:
            _scatter_or_gather_voxel(positions[i], matrix, max_radii, layers, layer, values[i], True)


_FORWARD_KERNELS = {
    dtype: wp.overload(_project_forward_kernel, {"layers": wp.array3d[sum_type]})
    for dtype, sum_type in SUM_TYPES.items()
}


@kernel
def _project_backward_kernel(
    first: int,
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    max_radii: wp.array[float],
    pixels: wp.array3d[float],
    input_gradient: wp.array[float],
) -> None:
    i = first + wp.tid()
    input_gradient[i] = _scatter_or_gather_voxel(positions[i], matrix, max_radii, pixels, 0, 0.0, False)


class _ProjectFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, positions: Tensor, projection: Projection) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.arguments = projection.build_kernel_arguments(values.device)
        count, pixel_count = len(values), projection.row_count * projection.column_count
        if values.is_cuda:
            item_count, layer_count = count, 1
        else:
            # Each chunk has its own image layer. The chunk count is independent of the thread count, so sums are too.
            item_count = layer_count = max(1, min(count // LAYER_VOXELS, MAX_LAYERS, MAX_LAYER_PIXELS // pixel_count))
        layers = values.new_zeros(layer_count, projection.row_count, projection.column_count)
        chunk_size = -(-count // max(item_count, 1))

        def scatter(sums: Tensor, amounts: Tensor) -> None:
            arguments = chunk_size, amounts, positions, *ctx.arguments, sums
            launch_kernel(_FORWARD_KERNELS[sums.dtype], item_count, *arguments, grain_size=1)

        layers = add_scattered(layers, values, scatter, NEAR_CLIP**-2)
        return layers[0] if layer_count == 1 else layers.sum(0)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        (positions,) = ctx.saved_tensors
        gradient = output_gradient.new_empty(len(positions))
        arguments = positions, *ctx.arguments, output_gradient[None]
        launch_kernel(_project_backward_kernel, len(gradient), *arguments, gradient)
        return gradient, None, None
