"""Optical depth from each cell to a distant light.

Parallel rays, one cell apart, accumulate the extinction of each cell plane that they cross, and each cell interpolates
the four nearest rays. Shadows therefore do not blur with distance, and empty space costs nothing. Both interpolations
blur by an amount that varies between planes, which would cause stripes, so each is sharpened by that amount. The two
are transposes of each other, so the adjoint is the same prefix sum in the opposite direction.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SIZE, dilate_mask
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.grid import CornerRows, find_corner_rows
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel


@dataclass(frozen=True, eq=False)
class ShadowRays:
    """A light's rays through M cells, as S samples in propagation order."""

    ray_offsets: Tensor
    """(L + 1,) int32 first sample of each ray."""
    tap_indices: Tensor
    """(S, 4) int32 cells that each sample interpolates; M for a missing cell."""
    sample_fractions: Tensor
    """(S, 2) bilinear fractions of each sample."""
    sample_indices: Tensor
    """(M, 4) int32 samples that each cell interpolates: the inverse of `tap_indices`."""
    cell_fractions: Tensor
    """(M, 2) bilinear fractions of those samples, which are constant within a plane."""
    sharpening_weights: Tensor
    """(M, 2) half the variance of the bilinear filter, or 0 where a neighbour on that axis is missing."""
    neighbours: Tensor
    """(M, 6) as in `Cells`."""
    plane_axes: tuple[int, int]
    """The two axes that lie in a plane."""
    step_length: float
    """World units from one plane to the next, along a ray."""

    @classmethod
    def from_direction(cls, cells: Cells, direction: NDArray[np.float64]) -> Self:
        """`direction` is the light's (3,) propagation direction in world space. `cells` must not be empty."""
        direction_index = direction @ cells.index_from_world_vectors
        frame = _build_ray_frame(cells, direction_index)
        mask = dilate_mask(cells.brick_coordinates, cells.mask, 1)
        halo, table = Cells.from_bricks(*mask, cells.world_from_voxel, cells.grid_rows.device), cells.brick_table
        frame.halo_origin = wp.vec3(*(halo.brick_coordinates.min(0) - cells.brick_coordinates.min(0)) * BRICK_SIZE)
        quads, keys = halo.grid_rows.new_empty(len(halo), 4, dtype=torch.int32), torch.empty_like(halo.grid_rows)
        grid = table.keys, table.rows, cells.build_index_map(len(cells)), len(cells)
        launch_kernel(_find_quads_kernel, len(halo), frame, *grid, halo.positions, quads, keys)
        keys, order = keys.sort(stable=True)
        ends = (keys >> frame.plane_bits).unique_consecutive(return_counts=True)[1].cumsum(0)
        order = order[int(ends[0]) :]  # The first line holds the quads without a cell.
        taps, sample_indices = quads.new_empty(len(order), 4), quads.new_empty(len(cells), 4)
        fractions, cell_fractions, weights = (cells.positions.new_empty(len(each), 2) for each in (order, cells, cells))
        outputs = taps, fractions, sample_indices, cell_fractions, weights
        launch_kernel(
            _order_samples_kernel, len(order), frame, order, halo.positions, quads, cells.neighbours, *outputs
        )
        step = float(np.linalg.norm(direction) / np.abs(direction_index).max())
        return cls((ends - ends[0]).int(), *outputs, cells.neighbours, (frame.axes[0], frame.axes[1]), step)


def compute_optical_depth(extinction: Tensor, rays: ShadowRays) -> Tensor:
    """Return the (M,) optical depth of the planes between the light and each cell. Linear in (M,) `extinction`.

    It is slightly negative next to a sharp shadow edge.
    """
    optical_depth: Tensor = _OpticalDepthFunction.apply(extinction, rays)
    return optical_depth


@wp.struct
class _RayFrame:
    axes: wp.vec3i
    """The two that lie in a plane, then the dominant axis of the light."""
    slopes: wp.vec2d
    halo_origin: wp.vec3
    """The position of the dilated cells' origin, in the index space of the cells."""
    is_reversed: bool
    bound: wp.int64
    """More than the magnitude of any coordinate of a plane or of a ray."""
    plane_bits: int


def _build_ray_frame(cells: Cells, direction_index: NDArray[np.float64]) -> Any:
    axis = int(np.abs(direction_index).argmax())
    frame, plane_axes = _RayFrame(), [plane_axis for plane_axis in range(3) if plane_axis != axis]
    frame.axes = wp.vec3i(*plane_axes, axis)
    frame.slopes = wp.vec2d(*direction_index[plane_axes] / direction_index[axis])
    frame.is_reversed = bool(direction_index[axis] < 0)
    frame.bound = bound = 2 * BRICK_SIZE * (int(np.ptp(cells.brick_coordinates, axis=0).max()) + 2)
    frame.plane_bits = (2 * bound).bit_length()
    return frame


@kernel
def _find_quads_kernel(
    first: int,
    frame: _RayFrame,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    index_map: wp.array[int],
    cell_count: int,
    voxels: wp.array[wp.vec3],
    quads: wp.array[wp.vec4i],
    sort_keys: wp.array[wp.int64],
) -> None:
    """Find the cells of the 2x2 quad at each voxel. Its key is its ray, then its plane; or 0 if it has no cell."""
    i = first + wp.tid()
    voxel, major, minor = voxels[i] + frame.halo_origin, 4 >> frame.axes[0], 4 >> frame.axes[1]
    corners = find_corner_rows(keys, rows, voxel)
    quad_rows = wp.vec4i(corners[0], corners[minor], corners[major], corners[major + minor])
    quad = wp.vec4i(index_map[quad_rows[0]], index_map[quad_rows[1]], index_map[quad_rows[2]], index_map[quad_rows[3]])
    plane = wp.int64(voxel[frame.axes[2]])
    shear = frame.slopes * wp.float64(plane)
    u = wp.int64(voxel[frame.axes[0]]) - wp.int64(wp.floor(shear[0])) + frame.bound
    v = wp.int64(voxel[frame.axes[1]]) - wp.int64(wp.floor(shear[1])) + frame.bound
    ray = (wp.int64(2) * frame.bound * u + v) % (wp.int64(1) << wp.int64(62 - frame.plane_bits)) + wp.int64(1)
    key = (ray << wp.int64(frame.plane_bits)) + frame.bound + wp.where(frame.is_reversed, -plane, plane)
    quads[i] = quad
    sort_keys[i] = wp.where(wp.min(quad) < cell_count, key, wp.int64(0))


@kernel
def _order_samples_kernel(
    first: int,
    frame: _RayFrame,
    order: wp.array[wp.int64],
    voxels: wp.array[wp.vec3],
    quads: wp.array[wp.vec4i],
    neighbours: wp.array2d[int],
    taps: wp.array[wp.vec4i],
    fractions: wp.array[wp.vec2],
    sample_indices: wp.array2d[int],
    cell_fractions: wp.array[wp.vec2],
    sharpening_weights: wp.array[wp.vec2],
) -> None:
    i = first + wp.tid()
    quad, voxel = quads[int(order[i])], voxels[int(order[i])] + frame.halo_origin
    shear = frame.slopes * wp.float64(voxel[frame.axes[2]])
    t = wp.vec2(float(shear[0] - wp.floor(shear[0])), float(shear[1] - wp.floor(shear[1])))
    taps[i] = quad
    fractions[i] = t
    for tap in range(4):
        if quad[tap] < neighbours.shape[0]:
            sample_indices[quad[tap], tap] = i
    cell, weights = quad[0], wp.vec2()
    if cell < neighbours.shape[0]:
        for side in range(2):
            column = 2 * frame.axes[side]
            is_interior = neighbours[cell, column] != cell and neighbours[cell, column + 1] != cell
            weights[side] = wp.where(is_interior, 0.5 * t[side] * (1.0 - t[side]), 0.0)
        cell_fractions[cell] = t
        sharpening_weights[cell] = weights


@device_function
def _interpolate_bilinear(values: wp.array[float], indices: wp.vec4i, t: wp.vec2) -> float:
    low = wp.lerp(values[indices[0]], values[indices[1]], t[1])
    high = wp.lerp(values[indices[2]], values[indices[3]], t[1])
    return float(wp.lerp(low, high, t[0]))


@kernel
def _prefix_sum_kernel(
    first: int,
    ray_offsets: wp.array[int],
    taps: wp.array[wp.vec4i],
    fractions: wp.array[wp.vec2],
    step: float,
    backward: bool,
    values: wp.array[float],
    sums: wp.array[float],
) -> None:
    ray = first + wp.tid()
    low, high = ray_offsets[ray], ray_offsets[ray + 1]
    total = float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    for count in range(high - low):
        i = wp.where(backward, high - 1 - count, low + count)
        sums[i] = total * step
        total += _interpolate_bilinear(values, taps[i], fractions[i])


@kernel
def _gather_sums_kernel(
    first: int,
    samples: wp.array[wp.vec4i],
    fractions: wp.array[wp.vec2],
    sums: wp.array[float],
    optical_depth: wp.array[float],
) -> None:
    i = first + wp.tid()
    optical_depth[i] = _interpolate_bilinear(sums, samples[i], fractions[i])


@kernel
def _sharpen_kernel(
    first: int,
    neighbours: wp.array2d[int],
    sharpening_weights: wp.array[wp.vec2],
    plane_axes: wp.vec2i,
    transposed: bool,
    values: wp.array[float],
    sharpened: wp.array[float],
) -> None:
    i = first + wp.tid()
    total = values[i]
    for plane_axis in range(2):
        below = neighbours[i, 2 * plane_axes[plane_axis]]
        above = neighbours[i, 2 * plane_axes[plane_axis] + 1]
        if transposed:
            below_weight, above_weight = sharpening_weights[below][plane_axis], sharpening_weights[above][plane_axis]
            total -= below_weight * values[below] + above_weight * values[above]
        else:
            total -= sharpening_weights[i][plane_axis] * (values[below] + values[above])
        total += 2.0 * sharpening_weights[i][plane_axis] * values[i]
    sharpened[i] = total
    if transposed and i == 0:
        sharpened[neighbours.shape[0]] = 0.0  # The value of a missing cell.


def _integrate_along_rays(values: Tensor, rays: ShadowRays, backward: bool) -> Tensor:
    count, ray_count = len(values), len(rays.ray_offsets) - 1
    sums, padded = values.new_empty(len(rays.tap_indices)), values.new_empty(count + 1)
    optical_depth = values.new_empty(count)
    planes = rays.neighbours, rays.sharpening_weights, wp.vec2i(*rays.plane_axes)
    launch_kernel(_sharpen_kernel, count, *planes, True, values, padded)
    arguments = rays.ray_offsets, rays.tap_indices, rays.sample_fractions, rays.step_length
    launch_kernel(_prefix_sum_kernel, ray_count, *arguments, backward, padded, sums, grain_size=1024)
    launch_kernel(_gather_sums_kernel, count, rays.sample_indices, rays.cell_fractions, sums, padded)
    launch_kernel(_sharpen_kernel, count, *planes, False, padded, optical_depth)
    return optical_depth


class _OpticalDepthFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, extinction: Tensor, rays: ShadowRays) -> Tensor:
        ctx.rays = rays
        return _integrate_along_rays(extinction, rays, False)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return _integrate_along_rays(output_gradient, ctx.rays, True), None
