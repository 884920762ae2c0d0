"""Differentiable front-to-back ray marching of emissive, absorbing cells.

A ray is sampled on the cell planes normal to its dominant axis, where interpolation needs four cells instead of eight.
Extinction and emission are linear between samples and are integrated in closed form, so nearly opaque cells cause no
banding. The adjoint marches the ray again and subtracts from its total radiance, so no per-sample state is stored.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SIZE, make_index_cube
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.device import get_constant
from vfx_stylize.kernels.fixed_point import SUM_TYPES, add_scattered
from vfx_stylize.kernels.grid import VOXELS_PER_BRICK, CornerRows, find_corner_rows, floor_vec3, recentre_bricks
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel
from vfx_stylize.kernels.project import NEAR_CLIP, Projection

TILE_SIZE = 4
"""Edge length in pixels of a tile, whose rays share one depth range."""
MAX_DEPTH = 1e30
MIN_TRANSMITTANCE = 1e-3
"""A ray terminates when its transmittance falls below this."""
FRONT_SAMPLE_BIAS = 0.4
"""Extra weight of a segment's front sample over its back sample, per unit of optical depth."""
MAX_SAMPLE_INDEX = float(1 << 23)
"""The largest sample index that float32 can increment reliably."""
MIN_BAND_HEIGHT = 8
"""Minimum number of image rows in a CPU work item."""
MAX_GRADIENT_WEIGHT = 2.0**14
"""Bounds a cell's gradient, over its size times the sum of all pixels' gradients. Colours may be in thousands."""
TapRows: Any = wp.types.vector(4, wp.int32)
PACKED_VECTOR_TYPES: dict[int, Any] = {2: wp.vec2, 4: wp.vec4, 5: wp.types.vector(5, wp.float32)}
"""Vector type by width. A vector holds a cell's extinction, then its emission."""


@dataclass(frozen=True, eq=False)
class CameraRays:
    """One ray per pixel, in index space. Depth is in world units along the view axis, from a plane near the cells."""

    origins: NDArray[np.float64]
    """(3, 3) matrix from (column, row, 1) to the ray's position at depth 0."""
    directions: NDArray[np.float64]
    """(3, 3) matrix from (column, row, 1) to the ray's displacement per unit of depth."""
    near_depth: float
    """The depth at which rays start."""
    row_count: int
    column_count: int
    depth_ranges: Tensor
    """(row_count / TILE_SIZE, column_count / TILE_SIZE, 2) minimum and maximum depth of the bricks in each tile."""
    band_height: int
    """Rays further apart than this many rows never read the same cell."""

    @classmethod
    def from_projection(cls, cells: Cells, projection: Projection, forward: NDArray[np.float64]) -> CameraRays:
        """`forward` is the camera's (3,) unit direction in world space. `cells` must not be empty."""
        row_count, column_count = projection.row_count, projection.column_count
        pixel_from_index = projection.pixel_from_index
        corners = recentre_bricks(cells.brick_coordinates, cells.world_from_voxel)[0] * BRICK_SIZE - 1.0
        depth_axis = forward @ cells.world_from_voxel[:3, :3]
        depth_plane = np.append(depth_axis, -depth_axis @ corners[len(corners) // 2])

        # Along a ray, w * (column, row, 1) = pixel_from_index @ position, and w is linear in depth.
        w_rate = pixel_from_index[2, :3] @ depth_axis / (depth_axis @ depth_axis)
        w_start = pixel_from_index[2, 3] - w_rate * depth_plane[3]
        inverse = np.linalg.inv(np.vstack([pixel_from_index[:2, :3], depth_axis]))
        origins = inverse @ [
            [w_start, 0, -pixel_from_index[0, 3]],
            [0, w_start, -pixel_from_index[1, 3]],
            [0, 0, -depth_plane[3]],
        ]
        directions = inverse * np.array([w_rate, w_rate, 1])

        tile_counts = -(-row_count // TILE_SIZE), -(-column_count // TILE_SIZE)
        depth_ranges = get_constant((MAX_DEPTH, -MAX_DEPTH), cells.positions.device).repeat(*tile_counts, 1)
        near_depth = max((NEAR_CLIP - w_start) / w_rate, -MAX_DEPTH) if w_rate else -MAX_DEPTH
        matrix = wp.mat44(*pixel_from_index.flat, *depth_plane)
        launch_kernel(
            _depth_ranges_kernel, len(corners), cells.brick_origins, matrix, depth_ranges, grain_size=len(corners)
        )

        min_corner_offset = (make_index_cube(0, 1) * (BRICK_SIZE + 1) @ pixel_from_index[2, :3]).min()
        min_w = (corners @ pixel_from_index[2, :3]).min() + min_corner_offset + pixel_from_index[2, 3]
        slope = max(np.abs(pixel_from_index[1, :3] - row * pixel_from_index[2, :3]).sum() for row in (0, row_count))
        band_height = math.ceil(2 * slope / max(min_w, NEAR_CLIP)) + 1
        return cls(origins, directions, near_depth, row_count, column_count, depth_ranges, band_height)


@kernel
def _depth_ranges_kernel(
    first: int, brick_origins: wp.array[wp.vec3], matrix: wp.mat44, depth_ranges: wp.array3d[float]
) -> None:
    lowest = brick_origins[first + wp.tid()] - wp.vec3(1.0)
    low, high = wp.vec4(MAX_DEPTH), wp.vec4(-MAX_DEPTH)
    for corner in range(8):
        p = lowest + float(BRICK_SIZE + 1) * wp.vec3(float(corner >> 2), float((corner >> 1) & 1), float(corner & 1))
        projected = matrix * wp.vec4(p[0], p[1], p[2], 1.0)
        low, high = wp.min(low, projected), wp.max(high, projected)
    if high[2] < NEAR_CLIP:
        return
    min_scale, max_scale = 1.0 / (float(TILE_SIZE) * high[2]), 1.0 / (float(TILE_SIZE) * wp.max(low[2], NEAR_CLIP))
    column_count, row_count = float(depth_ranges.shape[1]), float(depth_ranges.shape[0])
    left = int(wp.clamp(wp.min(low[0] * min_scale, low[0] * max_scale), 0.0, column_count))
    right = int(wp.clamp(wp.max(high[0] * min_scale, high[0] * max_scale) + 1.0, 0.0, column_count))
    top = int(wp.clamp(wp.min(low[1] * min_scale, low[1] * max_scale), 0.0, row_count))
    bottom = int(wp.clamp(wp.max(high[1] * min_scale, high[1] * max_scale) + 1.0, 0.0, row_count))
    for row in range(top, bottom):
        for column in range(left, right):
            wp.atomic_min(depth_ranges, row, column, 0, low[3])
            wp.atomic_max(depth_ranges, row, column, 1, high[3])


def march_rays(
    extinction: Tensor,
    colour: Tensor,
    cells: Cells,
    rays: CameraRays,
    samples_per_cell: int = 1,
    with_opacity: bool = False,
) -> Tensor:
    """Return (row_count, column_count, C) radiance from (M,) `extinction` per world unit and (M, C) `colour`.

    `with_opacity` appends a channel of colour 1. There are at most 4, and `samples_per_cell` is a power of two.
    Differentiable in `extinction` and `colour`.
    """
    radiance: Tensor = _MarchFunction.apply(extinction, colour, cells, rays, samples_per_cell, with_opacity)
    return radiance


@wp.struct
class _MarchParameters:
    origins: wp.mat33
    directions: wp.mat33
    world_from_index: wp.mat33
    near: float
    samples_per_cell: float
    column_count: int


@wp.struct
class _Ray:
    """A ray whose axes are permuted so that the dominant axis is first. Its parameter `t` counts samples."""

    origin: wp.vec3
    direction: wp.vec3
    """Displacement between consecutive samples."""
    length: float
    """Length of `direction` in world units."""
    start: float
    end: float
    axis: int
    strides: wp.vec3i
    """Row stride of each axis within a brick."""


@wp.struct
class _RaySample:
    """Interpolation taps: four cells in one plane, and four in the next if `plane_fraction` > 0."""

    low: TapRows
    high: TapRows
    weights: wp.vec4
    plane_fraction: float


@device_function
def _permute_axes(p: wp.vec3, first_axis: int) -> wp.vec3:
    """Rotate the components of `p` cyclically, so that `first_axis` is first."""
    return wp.where(first_axis == 0, p, wp.where(first_axis == 1, wp.vec3(p[1], p[2], p[0]), wp.vec3(p[2], p[0], p[1])))


@device_function
def _build_ray(parameters: _MarchParameters, depth_range: wp.vec2, row: int, column: int) -> _Ray:
    pixel = wp.vec3(float(column), float(row), 1.0)
    origin, direction = parameters.origins * pixel, parameters.directions * pixel
    axis = int(wp.argmax(wp.abs(direction)))
    speed = wp.abs(direction[axis]) * parameters.samples_per_cell
    step = wp.cw_div(direction, wp.vec3(speed))
    start = origin[axis] / step[axis]
    ray = _Ray()
    ray.axis = axis
    ray.origin = _permute_axes(origin - start * step, axis)
    ray.direction = _permute_axes(step, axis)
    ray.length = wp.length(parameters.world_from_index * step)
    ray.start = wp.max(
        wp.max(wp.floor(start + depth_range[0] * speed), start + parameters.near * speed), -MAX_SAMPLE_INDEX
    )
    ray.end = wp.min(start + depth_range[1] * speed + 1.0, MAX_SAMPLE_INDEX)
    ray.strides = wp.vec3i(64 >> 3 * axis, 64 >> 3 * ((axis + 1) % 3), 64 >> 3 * ((axis + 2) % 3))
    return ray


@device_function
def _find_ray_bricks(keys: wp.array[wp.int64], rows: wp.array[CornerRows], corner: wp.vec3, axis: int) -> CornerRows:
    """Return the base rows of the 2x2x2 bricks starting at `corner`. Both use the ray's permuted axes."""
    row_indices = find_corner_rows(keys, rows, _permute_axes(corner, (3 - axis) % 3) + wp.vec3(7.0))
    bricks = CornerRows()
    for side in range(8):
        bricks[side] = row_indices[((side * 9) >> axis) & 7] & -VOXELS_PER_BRICK
    return bricks


@device_function
def _compute_exit_distance(local: wp.vec3, direction: wp.vec3, side: float) -> float:
    """Return the ray parameter at which `local` exits the cube from 0 to `side`."""
    distance = MAX_SAMPLE_INDEX
    for axis in range(3):
        gap = wp.where(direction[axis] > 0.0, side - local[axis], local[axis])
        distance = wp.min(distance, wp.where(direction[axis] == 0.0, distance, gap / wp.abs(direction[axis])))
    return distance


@device_function
def _get_tap_rows(bricks: CornerRows, strides: wp.vec3i, x: int, y: int, z: int) -> TapRows:
    low_y, high_y = (x & 7) * strides[0] + y * strides[1], (x & 7) * strides[0] + ((y + 1) & 7) * strides[1]
    low_z, high_z = z * strides[2], ((z + 1) & 7) * strides[2]
    base, carry_y, carry_z = (x >> 1) & 4, ((y + 1) >> 2) & 2, ((z + 1) >> 3) & 1
    return TapRows(
        bricks[base] + low_y + low_z,
        bricks[base | carry_z] + low_y + high_z,
        bricks[base | carry_y] + high_y + low_z,
        bricks[base | carry_y | carry_z] + high_y + high_z,
    )


@device_function
def _build_sample(bricks: CornerRows, strides: wp.vec3i, local: wp.vec3) -> _RaySample:
    x, y, z = wp.min(int(local[0]), 7), wp.min(int(local[1]), 7), wp.min(int(local[2]), 7)
    u, v = local[1] - float(y), local[2] - float(z)
    sample = _RaySample()
    sample.weights = wp.vec4((1.0 - u) * (1.0 - v), (1.0 - u) * v, u * (1.0 - v), u * v)
    sample.low = _get_tap_rows(bricks, strides, x, y, z)
    sample.plane_fraction = local[0] - float(x)
    if sample.plane_fraction > 0.0:
        sample.high = _get_tap_rows(bricks, strides, x + 1, y, z)
    return sample


@device_function
def _interpolate_taps(values: wp.array[Any], rows: TapRows, w: wp.vec4) -> Any:
    return (values[rows[0]] * w[0] + values[rows[1]] * w[1]) + (values[rows[2]] * w[2] + values[rows[3]] * w[3])


@device_function
def _read_sample(values: wp.array[Any], sample: _RaySample) -> Any:
    value = _interpolate_taps(values, sample.low, sample.weights)
    if sample.plane_fraction > 0.0:
        value += (_interpolate_taps(values, sample.high, sample.weights) - value) * sample.plane_fraction
    return value


@device_function
def _scatter_sample_gradient(
    sums: wp.array[Any], sample: _RaySample, pending_gradient: wp.vec2, output_gradient: Any
) -> None:
    amount = output_gradient * pending_gradient[1]
    amount[0] = pending_gradient[0]
    if sample.low[0] | sample.low[1] | sample.low[2] | sample.low[3] >= VOXELS_PER_BRICK:
        for tap in range(4):
            weight = sample.weights[tap] * (1.0 - sample.plane_fraction)
            wp.atomic_add(sums, sample.low[tap], sums.dtype(amount * weight))
    if sample.plane_fraction > 0.0:
        for tap in range(4):
            wp.atomic_add(sums, sample.high[tap], sums.dtype(amount * (sample.weights[tap] * sample.plane_fraction)))


@device_function
def compute_mean_transmittance(depth: float) -> wp.vec2:
    """Return (1 - exp(-depth)) / depth and its derivative."""
    if depth < 0.5:
        d = depth
        value = 1.0 + d * (-0.5 + d * (1.0 / 6.0 + d * (-1.0 / 24.0 + d * (1.0 / 120.0 - d * (1.0 / 720.0)))))
        return wp.vec2(value, -0.5 + d * (1.0 / 3.0 + d * (-0.125 + d * (1.0 / 30.0 - d * (1.0 / 144.0)))))
    transmittance = wp.exp(-depth)
    value = (1.0 - transmittance) / depth
    return wp.vec2(value, (transmittance - value) / depth)


@device_function
def _trace_ray(
    parameters: _MarchParameters,
    depth_ranges: wp.array2d[wp.vec2],
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array[Any],
    row: int,
    column: int,
    total: Any,
    output_gradient: Any,
    value_gradients: wp.array[Any],
    adjoint: bool,
) -> Any:
    """Return a ray's radiance. With `adjoint`, accumulate `value_gradients` from its `total` radiance instead."""
    ray = _build_ray(parameters, depth_ranges[row // TILE_SIZE, column // TILE_SIZE], row, column)
    radiance, previous_value, previous_sample = type(total)(), type(total)(), _RaySample()
    transmittance, step = float(1.0), float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    remaining, pending_gradient = wp.dot(total, output_gradient), wp.vec2()
    t, exit_t, corner, bricks = float(ray.start), float(ray.start), wp.vec3(), CornerRows()
    empty = bool(False)  # noqa: UP018
    while t < ray.end and transmittance > MIN_TRANSMITTANCE:
        position = ray.origin + t * ray.direction
        if t >= exit_t:
            corner = floor_vec3((position + wp.vec3(1e-3 * ray.direction[0], 0.0, 0.0)) * 0.125) * 8.0
            bricks = _find_ray_bricks(keys, rows, corner, ray.axis)
            # If this brick is missing but a neighbour exists, its last voxel still interpolates that neighbour.
            empty_extent = wp.where(bricks[0] != 0, -1.0, wp.where(wp.max(bricks) == 0, 8.0, 7.0))
            empty = wp.max(position - corner) <= empty_extent
            exit_t = t + _compute_exit_distance(position - corner, ray.direction, wp.where(empty, empty_extent, 8.0))
        value, sample = type(total)(), _RaySample()
        if empty:
            t = wp.max(t, wp.ceil(exit_t) - 1.0)
        else:
            sample = _build_sample(bricks, ray.strides, position - corner)
            value = _read_sample(values, sample)

        depth = 0.5 * step * (previous_value[0] + value[0])
        mean, front_weight = compute_mean_transmittance(depth), 1.0 + FRONT_SAMPLE_BIAS * depth
        normaliser = 1.0 / (2.0 + FRONT_SAMPLE_BIAS * step * previous_value[0])
        weight = transmittance * step * normaliser
        transmittance -= transmittance * depth * mean[0]
        if adjoint:
            # Gradients are (extinction, emission) pairs. Each sample accumulates one from both adjacent segments.
            previous_emission = wp.dot(previous_value, output_gradient)
            emission = front_weight * previous_emission + wp.dot(value, output_gradient)
            contribution = weight * mean[0] * emission
            remaining -= contribution
            derivative = mean[1] * emission + mean[0] * FRONT_SAMPLE_BIAS * previous_emission
            depth_gradient = 0.5 * step * (weight * derivative - remaining)
            front_gradient = depth_gradient - contribution * normaliser * FRONT_SAMPLE_BIAS * step
            pending_gradient += wp.vec2(front_gradient, weight * mean[0] * front_weight)
            _scatter_sample_gradient(value_gradients, previous_sample, pending_gradient, output_gradient)
            pending_gradient, previous_sample = wp.vec2(depth_gradient, weight * mean[0]), sample
        else:
            radiance += (previous_value * front_weight + value) * (weight * mean[0])
        previous_value, step = value, (wp.floor(t) + 1.0 - t) * ray.length
        t = wp.floor(t) + 1.0
    if adjoint:
        _scatter_sample_gradient(value_gradients, previous_sample, pending_gradient, output_gradient)
    return radiance


@kernel
def _march_forward_kernel(
    first: int,
    parameters: _MarchParameters,
    depth_ranges: wp.array2d[wp.vec2],
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array[Any],
    radiance: wp.array[Any],
) -> None:
    i = first + wp.tid()
    row, column = i // parameters.column_count, i % parameters.column_count
    zero = values[0]
    radiance[i] = _trace_ray(parameters, depth_ranges, keys, rows, values, row, column, zero, zero, values, False)


@kernel
def _march_backward_kernel(
    first: int,
    chunk_size: int,
    stride: int,
    offset: int,
    parameters: _MarchParameters,
    depth_ranges: wp.array2d[wp.vec2],
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array[Any],
    radiance: wp.array[Any],
    output_gradient: wp.array[Any],
    gradients: wp.array[Any],
) -> None:
    start = ((first + wp.tid()) * stride + offset) * chunk_size
    for i in range(start, wp.min(start + chunk_size, radiance.shape[0])):
        if wp.max(wp.abs(output_gradient[i])) != 0.0:
            row, column = i // parameters.column_count, i % parameters.column_count
            total, gradient = radiance[i], output_gradient[i]
            _trace_ray(parameters, depth_ranges, keys, rows, values, row, column, total, gradient, gradients, True)


_FORWARD_KERNELS = {
    width: wp.overload(_march_forward_kernel, dict.fromkeys(["values", "radiance"], wp.array[vector_type]))
    for width, vector_type in PACKED_VECTOR_TYPES.items()
}
_BACKWARD_KERNELS = {
    (width, dtype): wp.overload(
        _march_backward_kernel,
        dict.fromkeys(["values", "radiance", "output_gradient"], wp.array[vector_type])
        | {"gradients": wp.array[wp.types.vector(width, sum_type)]},
    )
    for width, vector_type in PACKED_VECTOR_TYPES.items()
    for dtype, sum_type in SUM_TYPES.items()
}


@kernel
def _pack_values_kernel(
    first: int,
    rows: wp.array[wp.int64],
    extinction: wp.array[float],
    colour: wp.array2d[float],
    with_opacity: bool,
    values: wp.array2d[float],
) -> None:
    i = first + wp.tid()
    row = int(rows[i])
    values[row, 0] = extinction[i]
    for channel in range(colour.shape[1]):
        values[row, channel + 1] = extinction[i] * colour[i, channel]
    if with_opacity:
        values[row, colour.shape[1] + 1] = extinction[i]


@kernel
def _unpack_gradients_kernel(
    first: int,
    rows: wp.array[wp.int64],
    extinction: wp.array[float],
    colour: wp.array2d[float],
    with_opacity: bool,
    value_gradients: wp.array2d[float],
    extinction_gradient: wp.array[float],
    colour_gradient: wp.array2d[float],
) -> None:
    i = first + wp.tid()
    row = int(rows[i])
    total = value_gradients[row, 0]
    for channel in range(colour.shape[1]):
        total += value_gradients[row, channel + 1] * colour[i, channel]
        colour_gradient[i, channel] = value_gradients[row, channel + 1] * extinction[i]
    if with_opacity:
        total += value_gradients[row, colour.shape[1] + 1]
    extinction_gradient[i] = total


class _MarchFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        extinction: Tensor,
        colour: Tensor,
        cells: Cells,
        rays: CameraRays,
        samples_per_cell: int,
        with_opacity: bool,
    ) -> Tensor:
        channels = colour.shape[1] + with_opacity
        width = min(width for width in PACKED_VECTOR_TYPES if width > channels)
        values = extinction.new_zeros((len(cells.brick_coordinates) + 1) * VOXELS_PER_BRICK, width)
        launch_kernel(_pack_values_kernel, len(cells), cells.grid_rows, extinction, colour, with_opacity, values)
        parameters = _MarchParameters()
        parameters.origins, parameters.directions = wp.mat33(*rays.origins.flat), wp.mat33(*rays.directions.flat)
        parameters.world_from_index = wp.mat33(*cells.world_from_voxel[:3, :3].flat)
        parameters.near, parameters.samples_per_cell = rays.near_depth, samples_per_cell
        parameters.column_count = rays.column_count
        ctx.cells, ctx.rays, ctx.with_opacity = cells, rays, with_opacity
        ctx.arguments = parameters, rays.depth_ranges, cells.brick_table.keys, cells.brick_table.rows
        radiance = values.new_empty(rays.row_count * rays.column_count, width)
        launch_kernel(_FORWARD_KERNELS[width], len(radiance), *ctx.arguments, values, radiance, grain_size=512)
        ctx.save_for_backward(extinction, colour, values, radiance)
        return radiance[:, 1 : channels + 1].reshape(rays.row_count, rays.column_count, channels)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        extinction, colour, values, radiance = ctx.saved_tensors
        width, value_gradients = values.shape[1], torch.zeros_like(values)
        output_gradient = F.pad(output_gradient.flatten(0, 1), (1, width - 1 - output_gradient.shape[2]))
        # On CPU, even bands of rows run before odd bands, so that no two threads add to the same cell.
        band_height = min(max(ctx.rays.band_height, MIN_BAND_HEIGHT), ctx.rays.row_count)
        chunk_size, pass_count = (1, 1) if values.is_cuda else (band_height * ctx.rays.column_count, 2)

        def scatter(sums: Tensor, amounts: Tensor) -> None:
            compiled = _BACKWARD_KERNELS[width, sums.dtype]
            arguments = *ctx.arguments, values, radiance, amounts.view(-1, width), sums
            for pass_index in range(pass_count):
                count = len(range(pass_index * chunk_size, len(radiance), pass_count * chunk_size))
                launch_kernel(compiled, count, chunk_size, pass_count, pass_index, *arguments, grain_size=1)

        # Every channel contributes to the extinction's gradient, so all share one fixed-point unit.
        add_scattered(value_gradients, output_gradient.flatten(), scatter, MAX_GRADIENT_WEIGHT * ctx.cells.cell_size)
        gradients = extinction.new_empty(extinction.shape), colour.new_empty(colour.shape)
        arguments = ctx.cells.grid_rows, extinction, colour, ctx.with_opacity, value_gradients
        launch_kernel(_unpack_gradients_kernel, len(extinction), *arguments, *gradients)
        return *gradients, None, None, None, None
