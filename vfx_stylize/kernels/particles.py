"""Particles on a device: differentiable splatting onto cells, and collision with level sets.

Each particle is a separable triangle filter, integrated over each cell. The weights therefore sum to exactly one at any
width, and a half-width of one cell gives the quadratic B-spline over 27 cells.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SHAPE, BRICK_SIZE, Volume, dilate_mask, pack_brick_keys
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.fixed_point import SUM_TYPES, add_scattered
from vfx_stylize.kernels.grid import VOXELS_PER_BRICK, CornerRows, Grid, find_brick_rows
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel
from vfx_stylize.kernels.stencil import smooth_values

MAX_HALF_WIDTH = 3.49
"""Maximum filter half-width in cells. It limits the footprint to 8 cells, and so 2 bricks, along each axis."""
LAYER_PARTICLES = 50_000
MAX_LAYERS = 8
MAX_LAYER_VALUES = 1 << 25
BLUR_PASS_VARIANCE = 0.25
TRIANGLE_FILTER_VARIANCE = 1 / 6
"""For a half-width of 1."""
MAX_BLUR_PASSES = 16
MAX_COLLISION_STEPS = 32
NARROW_BAND_FRACTION = 0.9
"""Distances above this fraction of a level set's background are outside its narrow band, and are invalid."""

AxisWeights: Any = wp.types.vector(8, wp.float32)


def splat_particles(amounts: Tensor, positions_index: Tensor, widths: Tensor, cells: Cells) -> Tensor:
    """Splat (N, C) `amounts` at (N, 3) `positions_index` into (M, C) sums. Differentiable in both.

    `widths` are (N,) filter half-widths, from 1 to MAX_HALF_WIDTH.
    """
    sums: Tensor = _SplatFunction.apply(amounts, positions_index, widths, cells)
    return sums


@device_function
def _integrate_triangle_filter(t: float) -> float:
    t = wp.clamp(t, -1.0, 1.0)
    return 0.5 + t - 0.5 * t * abs(t)


@device_function
def _compute_footprint(p: wp.vec3, width: float) -> tuple[wp.vec3i, wp.vec3i]:
    """Return the first cell under the filter, and the cell count along each axis."""
    low, counts = wp.vec3i(), wp.vec3i()
    for axis in range(3):
        low[axis] = int(wp.floor(p[axis] - width + 0.5))
        counts[axis] = wp.clamp(int(wp.floor(p[axis] + width + 0.5)) - low[axis] + 1, 0, 8)
    return low, counts


@device_function
def _compute_axis_weights(start: float, count: int, width: float) -> tuple[AxisWeights, AxisWeights]:
    """Return per-cell weights and their position derivatives. `start` is the first cell relative to the particle."""
    weights, derivatives, scale = AxisWeights(), AxisWeights(), 1.0 / width
    mass, height = float(0.0), float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    for cell in range(count):
        t = (start + float(cell) + 0.5) * scale
        next_mass, next_height = _integrate_triangle_filter(t), wp.max(1.0 - wp.abs(t), 0.0) * scale
        weights[cell] = next_mass - mass
        derivatives[cell] = height - next_height
        mass, height = next_mass, next_height
    return weights, derivatives


@device_function
def _get_voxel_row(bricks: CornerRows, i: int, j: int, k: int) -> int:
    return int(bricks[(i >> 3) * 4 + (j >> 3) * 2 + (k >> 3)]) + (i & 7) * 64 + (j & 7) * 8 + (k & 7)


@kernel
def _splat_forward_kernel(
    first: int,
    chunk_size: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    amounts: wp.array2d[float],
    positions: wp.array[wp.vec3],
    widths: wp.array[float],
    layers: wp.array3d[Any],
) -> None:
    item = first + wp.tid()
    layer = item % layers.shape[0]
    for n in range(item * chunk_size, wp.min((item + 1) * chunk_size, widths.shape[0])):
        p = positions[n]
        low, counts = _compute_footprint(p, widths[n])
        bricks = find_brick_rows(keys, rows, low[0], low[1], low[2])
        xs, _dx = _compute_axis_weights(float(low[0]) - p[0], counts[0], widths[n])
        ys, _dy = _compute_axis_weights(float(low[1]) - p[1], counts[1], widths[n])
        zs, _dz = _compute_axis_weights(float(low[2]) - p[2], counts[2], widths[n])
        for channel in range(amounts.shape[1]):
            for i in range(counts[0]):
                for j in range(counts[1]):
                    weight = amounts[n, channel] * xs[i] * ys[j]
                    for k in range(counts[2]):
                        row = _get_voxel_row(bricks, (low[0] & 7) + i, (low[1] & 7) + j, (low[2] & 7) + k)
                        wp.atomic_add(layers, layer, row, channel, layers.dtype(weight * zs[k]))


_FORWARD_KERNELS = {
    dtype: wp.overload(_splat_forward_kernel, {"layers": wp.array3d[sum_type]}) for dtype, sum_type in SUM_TYPES.items()
}


@kernel
def _splat_backward_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    amounts: wp.array2d[float],
    positions: wp.array[wp.vec3],
    widths: wp.array[float],
    output_gradient: wp.array2d[float],
    amount_gradient: wp.array2d[float],
    position_gradient: wp.array[wp.vec3],
) -> None:
    n = first + wp.tid()
    p, gradient = positions[n], wp.vec3()
    low, counts = _compute_footprint(p, widths[n])
    bricks = find_brick_rows(keys, rows, low[0], low[1], low[2])
    xs, dx = _compute_axis_weights(float(low[0]) - p[0], counts[0], widths[n])
    ys, dy = _compute_axis_weights(float(low[1]) - p[1], counts[1], widths[n])
    zs, dz = _compute_axis_weights(float(low[2]) - p[2], counts[2], widths[n])
    for channel in range(amounts.shape[1]):
        total = wp.vec4()
        for i in range(counts[0]):
            for j in range(counts[1]):
                line = wp.vec2()
                for k in range(counts[2]):
                    row = _get_voxel_row(bricks, (low[0] & 7) + i, (low[1] & 7) + j, (low[2] & 7) + k)
                    line += output_gradient[row, channel] * wp.vec2(zs[k], dz[k])
                xy = xs[i] * ys[j]
                total += wp.vec4(dx[i] * ys[j] * line[0], xs[i] * dy[j] * line[0], xy * line[1], xy * line[0])
        amount_gradient[n, channel] = total[3]
        gradient += amounts[n, channel] * wp.vec3(total[0], total[1], total[2])
    position_gradient[n] = gradient


class _SplatFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, amounts: Tensor, positions: Tensor, widths: Tensor, cells: Cells) -> Tensor:
        ctx.save_for_backward(amounts, positions, widths)
        ctx.cells, table, count = cells, cells.brick_table, len(amounts)
        shape = ((len(cells.brick_coordinates) + 1) * VOXELS_PER_BRICK, amounts.shape[1])
        if amounts.is_cuda:
            item_count, layer_count = count, 1
        else:
            # Each chunk has its own grid layer. The chunk count is independent of the thread count, so sums are too.
            max_layers = min(count // LAYER_PARTICLES, MAX_LAYERS, MAX_LAYER_VALUES // (shape[0] * shape[1]))
            item_count = layer_count = max(1, max_layers)
        layers, chunk_size = amounts.new_zeros(layer_count, *shape), -(-count // max(item_count, 1))

        def scatter(sums: Tensor, terms: Tensor) -> None:
            arguments = table.keys, table.rows, terms, positions, widths, sums
            launch_kernel(_FORWARD_KERNELS[sums.dtype], item_count, chunk_size, *arguments, grain_size=1)

        return add_scattered(layers, amounts, scatter).sum(0).index_select(0, cells.grid_rows)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        amounts, positions, widths = ctx.saved_tensors
        grid = ctx.cells.to_grid(output_gradient)
        gradients = amounts.new_empty(amounts.shape), positions.new_empty(positions.shape)
        arguments = grid.table.keys, grid.table.rows, amounts, positions, widths, grid.values
        launch_kernel(_splat_backward_kernel, len(widths), *arguments, *gradients)
        return *gradients, None, None


@dataclass(frozen=True, eq=False)
class DeviceParticles:
    """One frame's particles and the cells that they are splatted on. Sorted by brick, for cache locality."""

    cells: Cells
    source_indices: Tensor
    """(N,) each particle's row in the input arrays."""
    positions: Tensor
    """(N, 3) in the index space of `cells.positions`."""
    masses: Tensor
    """(N,) particle volume divided by cell volume."""
    half_widths: Tensor
    blur_passes: int
    """Blur passes that supply the filter width common to most particles, which is cheaper than wide filters."""

    @classmethod
    def from_arrays(
        cls,
        positions_world: NDArray[np.floating[Any]],
        volumes: NDArray[np.float32],
        half_widths: NDArray[np.float32],
        cell_size: float,
        margin: int,
        device: torch.device,
    ) -> Self:
        """`volumes` and `half_widths` are (N,) in world units. The cells are padded by `margin` empty cells."""
        indices = positions_world / np.float64(cell_size)
        voxels = np.rint(indices).astype(np.int64)
        keys = pack_brick_keys(voxels >> 3)
        order = np.argsort(keys, kind="stable")
        voxels, keys = voxels[order], keys[order]
        starts = np.diff(keys, prepend=-1) != 0
        mask = np.zeros((starts.sum(), *BRICK_SHAPE), np.bool_)
        mask[(np.cumsum(starts) - 1, *(voxels & (BRICK_SIZE - 1)).T)] = True

        variances = TRIANGLE_FILTER_VARIANCE * (half_widths[order] / np.float32(cell_size)) ** 2
        base_variance = float(np.quantile(variances[:: 1 + len(order) // 4096], 0.1)) if len(order) else 0.0
        passes = min(max(round((base_variance - TRIANGLE_FILTER_VARIANCE) / BLUR_PASS_VARIANCE), 0), MAX_BLUR_PASSES)
        squared_widths = (variances - passes * BLUR_PASS_VARIANCE) / TRIANGLE_FILTER_VARIANCE
        residual_widths = np.sqrt(squared_widths.clip(1, MAX_HALF_WIDTH**2))
        # A half-width just above 1 covers up to twice as many cells, with no visible difference.
        residual_widths = np.where(residual_widths < 1.35, np.float32(1), residual_widths)
        radius = math.ceil(residual_widths.max(initial=1) + math.sqrt(passes)) + margin
        world_from_voxel = np.diag([cell_size, cell_size, cell_size, 1.0])
        cells = Cells.from_bricks(*dilate_mask(voxels[starts] >> 3, mask, radius), world_from_voxel, device)
        local = indices[order] - cells.world_from_index[:3, 3] / cell_size
        arrays = local, volumes[order] / cell_size**3, residual_widths
        tensors = (torch.from_numpy(array).to(device, torch.float32) for array in arrays)
        return cls(cells, torch.from_numpy(order).to(device), next(tensors), next(tensors), next(tensors), passes)

    def __len__(self) -> int:
        return len(self.source_indices)

    @cached_property
    def density_field(self) -> DensityField:
        return DensityField(self.cells, self.splat_density(self.masses, self.positions))

    def splat_density(self, amounts: Tensor, positions: Tensor) -> Tensor:
        """Return the (M,) density. Differentiable in `amounts` and `positions`."""
        density = splat_particles(amounts[:, None], positions, self.half_widths, self.cells)[:, 0]
        return smooth_values(density, self.cells, self.blur_passes)

    def splat_density_and_colour(self, amounts: Tensor, positions: Tensor, colours: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (M,) density and the (M, 3) mean colour. Differentiable in all arguments."""
        premultiplied = F.pad(colours, (0, 1), value=1) * amounts[:, None]
        sums = splat_particles(premultiplied, positions, self.half_widths, self.cells)
        sums = smooth_values(sums, self.cells, self.blur_passes)
        return sums[:, 3], sums[:, :3] / (sums[:, 3:] + 1e-4 * self.masses.mean())

    def restore_order(self, values: Tensor) -> Tensor:
        """Permute per-particle `values` back to the order of the input arrays."""
        return torch.empty_like(values).index_copy_(0, self.source_indices, values)


@dataclass(frozen=True)
class Collider:
    volume: Volume
    """A level set, negative inside."""
    device: torch.device

    @property
    def max_distance(self) -> float:
        background = abs(float(np.max(self.volume.background)))
        return NARROW_BAND_FRACTION * background if background else math.inf

    def sample_distance(self, positions_world: NDArray[Any]) -> Tensor:
        """Return the (N,) signed distance to the collider; infinite outside the narrow band."""
        grid, positions = self._upload_grid_and_positions(positions_world)
        distance = grid.sample(positions)[:, 0]
        return torch.where(distance < self.max_distance, distance, math.inf)

    def constrain_offsets(self, positions_world: NDArray[Any], offsets_world: Tensor, radius: float) -> Tensor:
        """Return `offsets_world`, corrected to slide along the collider.

        No particle ends nearer than the smaller of `radius` and its initial distance. Offsets are applied in sub-voxel
        steps, which prevents tunnelling through thin walls.
        """
        grid, start = self._upload_grid_and_positions(positions_world)
        index_from_world = offsets_world.new_tensor(np.linalg.inv(grid.world_from_index[:3, :3]).T)
        offsets, voxel_size = offsets_world @ index_from_world, float(self.volume.voxel_size.min())
        min_distance = grid.sample(start)[:, 0].clamp_max(min(radius, self.max_distance))
        max_length = float(offsets.norm(dim=1).max()) if len(start) else 0.0
        step_count = min(max(math.ceil(max_length / 0.75), 1), MAX_COLLISION_STEPS)
        corrections, deltas = torch.zeros_like(offsets), torch.eye(3, device=self.device) / 2
        for step in range(1, step_count + 1):
            positions = start + offsets * (step / step_count) + corrections
            depth = min_distance - grid.sample(positions)[:, 0]
            (rows,) = (depth > 0).nonzero(as_tuple=True)
            positions, depth = positions[rows], depth[rows, None]
            gradient = torch.cat(
                [grid.sample(positions + delta) - grid.sample(positions - delta) for delta in deltas], 1
            )
            correction = F.normalize(gradient, dim=1, eps=1e-3 * voxel_size) * (depth / voxel_size)
            # In a concave corner one correction is insufficient, so the step is reverted.
            unresolved = min_distance[rows, None] - grid.sample(positions + correction) > 0.02 * voxel_size
            corrections[rows] += torch.where(unresolved, -offsets[rows] / step_count, correction)
        return offsets_world + corrections @ index_from_world.inverse()

    def _upload_grid_and_positions(self, positions_world: NDArray[Any]) -> tuple[Grid, Tensor]:
        grid = Grid.from_volume(self.volume, self.device)
        return grid, torch.from_numpy(grid.world_to_index(positions_world)).to(self.device)
