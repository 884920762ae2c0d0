"""Multiple scattering by discrete ordinates, on a coarse lattice of blocks.

Values are transferred between cells and blocks with quadratic B-splines, which hides the block structure. Radiance
propagates between blocks in both senses of the lattice's 13 shortest directions.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SIZE, deduplicate_coordinates, look_up_brick_rows, make_index_cube
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel

BLOCK_SIZE = 4
"""Edge length of a block, in cells."""
BLOCK_GRAIN_SIZE = 1024
ORDINATE_DIRECTIONS = make_index_cube(-1, 1)[14:]
"""(13, 3) lattice directions whose first non-zero component is 1."""
HEMISPHERE_SAMPLE_COUNT = 2000


@dataclass(frozen=True, eq=False)
class BlockLattice:
    """K blocks: the B blocks that contain cells, and their neighbours."""

    block_coordinates: Tensor
    """(K, 3) int64, in units of blocks."""
    cell_indices: Tensor
    """(B, BLOCK_SIZE ** 3) int32 cells of each block, z fastest; -1 for a missing cell."""
    neighbour_indices: Tensor
    """(B, 27) int32 indices of each block's 3x3x3 neighbourhood."""
    stencil_indices: Tensor
    """(K, 27) int32 indices at which each block is in the flattened `neighbour_indices`, or -1."""
    cell_count: int

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        split = BRICK_SIZE // BLOCK_SIZE
        index_map = np.full(cells.mask.shape, -1, np.int32)
        index_map[cells.mask] = np.arange(len(cells))
        cell_indices = index_map.reshape(-1, *(split, BLOCK_SIZE) * 3)
        cell_indices = cell_indices.transpose(0, 1, 3, 5, 2, 4, 6).reshape(-1, BLOCK_SIZE**3)
        occupied = cell_indices.max(axis=1) >= 0
        coordinates = cells.brick_coordinates[:, None] * split + make_index_cube(0, split - 1)
        neighbours = coordinates.reshape(-1, 1, 3)[occupied] + make_index_cube(-1, 1)
        block_coordinates = deduplicate_coordinates(neighbours)
        neighbour_indices = look_up_brick_rows(neighbours, block_coordinates).astype(np.int32)
        stencil_indices = np.full((len(block_coordinates), 27), -1, np.int32)
        stencil_indices[neighbour_indices, np.arange(27)] = np.arange(neighbour_indices.size).reshape(-1, 27)
        arrays = block_coordinates, cell_indices[occupied], neighbour_indices, stencil_indices
        tensors = [torch.from_numpy(array).to(cells.grid_rows.device) for array in arrays]
        return cls(tensors[0], tensors[1], tensors[2], tensors[3], len(cells))


def restrict_to_blocks(values: Tensor, blocks: BlockLattice, scale: float = 1.0) -> Tensor:
    """Return `scale` times the (C, K) weighted means of (C, M) `values`, zero outside the cells. Differentiable."""
    means: Tensor = _BlockTransferFunction.apply(values, blocks, True, scale / BLOCK_SIZE**3)
    return means


def interpolate_from_blocks(values: Tensor, blocks: BlockLattice) -> Tensor:
    """Return the (C, M) B-spline interpolation of (C, K) `values`. Differentiable."""
    interpolated: Tensor = _BlockTransferFunction.apply(values, blocks, False, 1.0)
    return interpolated


@device_function
def _compute_spline_weights(cell: int) -> wp.vec3:
    """Return the weights of the previous block, the block that contains `cell`, and the next block."""
    u = (float(cell) + 0.5) / float(BLOCK_SIZE) - 0.5
    return wp.vec3(0.5 * (0.5 - u) * (0.5 - u), 0.75 - u * u, 0.5 * (0.5 + u) * (0.5 + u))


@device_function
def _split_item(item: int, count: int) -> tuple[int, int]:
    """Return the channel and the index of an item, where each channel has `count`."""
    return item // count, item % count


@kernel
def _restrict_kernel(
    first: int, cell_indices: wp.array2d[int], channels: wp.array2d[float], stencils: wp.array3d[wp.mat33]
) -> None:
    channel, i = _split_item(first + wp.tid(), cell_indices.shape[0])
    values = channels[channel]
    below, centre, above = wp.mat33(), wp.mat33(), wp.mat33()
    for x in range(BLOCK_SIZE):
        plane = wp.mat33()
        for y in range(BLOCK_SIZE):
            line = wp.vec3()
            for z in range(BLOCK_SIZE):
                cell = cell_indices[i, (x * BLOCK_SIZE + y) * BLOCK_SIZE + z]
                line += _compute_spline_weights(z) * wp.where(cell < 0, 0.0, values[cell])
            plane += wp.outer(_compute_spline_weights(y), line)
        below += plane * _compute_spline_weights(x)[0]
        centre += plane * _compute_spline_weights(x)[1]
        above += plane * _compute_spline_weights(x)[2]
    stencils[channel, i, 0] = below
    stencils[channel, i, 1] = centre
    stencils[channel, i, 2] = above


@kernel
def _sum_stencils_kernel(
    first: int, stencil_indices: wp.array2d[int], stencils: wp.array2d[float], scale: float, sums: wp.array2d[float]
) -> None:
    channel, i = _split_item(first + wp.tid(), sums.shape[1])
    total = float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    for neighbour in range(27):
        index = stencil_indices[i, neighbour]
        if index >= 0:
            total += stencils[channel, index]
    sums[channel, i] = total * scale


@kernel
def _interpolate_kernel(
    first: int,
    cell_indices: wp.array2d[int],
    neighbour_indices: wp.array2d[int],
    block_values: wp.array2d[float],
    scale: float,
    channels: wp.array2d[float],
) -> None:
    channel, i = _split_item(first + wp.tid(), cell_indices.shape[0])
    values, below, centre, above = channels[channel], wp.mat33(), wp.mat33(), wp.mat33()
    for side in range(9):
        below[side // 3, side % 3] = scale * block_values[channel, neighbour_indices[i, side]]
        centre[side // 3, side % 3] = scale * block_values[channel, neighbour_indices[i, side + 9]]
        above[side // 3, side % 3] = scale * block_values[channel, neighbour_indices[i, side + 18]]
    for x in range(BLOCK_SIZE):
        weights = _compute_spline_weights(x)
        plane = below * weights[0] + centre * weights[1] + above * weights[2]
        for y in range(BLOCK_SIZE):
            line = _compute_spline_weights(y) * plane
            for z in range(BLOCK_SIZE):
                cell = cell_indices[i, (x * BLOCK_SIZE + y) * BLOCK_SIZE + z]
                if cell >= 0:
                    values[cell] = wp.dot(_compute_spline_weights(z), line)


def _transfer_values(values: Tensor, blocks: BlockLattice, to_blocks: bool, scale: float) -> Tensor:
    count = len(values) * len(blocks.cell_indices)
    if to_blocks:
        result = values.new_empty(len(values), len(blocks.block_coordinates))
        stencils = values.new_empty(len(values), len(blocks.cell_indices), 3, 3, 3)
        launch_kernel(_restrict_kernel, count, blocks.cell_indices, values, stencils, grain_size=BLOCK_GRAIN_SIZE)
        launch_kernel(_sum_stencils_kernel, result.numel(), blocks.stencil_indices, stencils.flatten(1), scale, result)
        return result
    result = values.new_empty(len(values), blocks.cell_count)
    arguments = blocks.cell_indices, blocks.neighbour_indices, values, scale, result
    launch_kernel(_interpolate_kernel, count, *arguments, grain_size=BLOCK_GRAIN_SIZE)
    return result


class _BlockTransferFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, blocks: BlockLattice, to_blocks: bool, scale: float) -> Tensor:
        ctx.adjoint_arguments = blocks, not to_blocks, scale
        return _transfer_values(values, blocks, to_blocks, scale)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _transfer_values(output_gradient, *ctx.adjoint_arguments), None, None, None


@dataclass(frozen=True, eq=False)
class OrdinateLattice:
    """The lines through K lattice points, along each of ORDINATE_DIRECTIONS."""

    point_indices: Tensor
    """(13 * K,) int32 point indices, sorted by direction and then by line."""
    line_offsets: Tensor
    """(L + 1,) int32 start of each line in `point_indices`."""
    step_lengths: Tensor
    """(13, 1) distances between neighbours."""
    quadrature_weights: Tensor
    """(13, 1) fraction of the sphere that each direction and its opposite represent."""

    @classmethod
    def from_coordinates(cls, coordinates: Tensor, world_from_lattice: NDArray[np.float64]) -> Self:
        """`coordinates` are (K, 3) integers, and `world_from_lattice` is (3, 3)."""
        orders, line_offsets = [], [coordinates.new_zeros(1, dtype=torch.int32)]
        for index, direction in enumerate(ORDINATE_DIRECTIONS):
            axis = int(direction.argmax())
            line_coordinates = coordinates - coordinates[:, axis, None] * coordinates.new_tensor(direction)
            order, starts = _sort_into_lines(
                line_coordinates[:, [side for side in range(3) if side != axis]], coordinates[:, axis]
            )
            orders.append(order.int())
            line_offsets.append(starts[1:] + index * len(coordinates))
        directions_world = ORDINATE_DIRECTIONS @ world_from_lattice.T
        steps = np.linalg.norm(directions_world, axis=1, keepdims=True)
        nearest = np.abs(_sample_hemisphere() @ (directions_world / steps).T).argmax(axis=1)
        weights = np.bincount(nearest, minlength=len(directions_world))[:, None] / HEMISPHERE_SAMPLE_COUNT
        tensors = [torch.from_numpy(array).to(coordinates.device, torch.float32) for array in (steps, weights)]
        return cls(torch.cat(orders), torch.cat(line_offsets), tensors[0], tensors[1])


def propagate_radiance(
    transmittance: Tensor, weights: Tensor, source_radiance: Tensor, lattice: OrdinateLattice
) -> Tensor:
    """Return the (C, K) radiance incident on each point in both senses, summed over directions with (13, K) `weights`.

    A point attenuates radiance by its (13, K) `transmittance`, and emits (1 - `transmittance`) times its (C, K)
    `source_radiance`. The weight that is left of 1 goes to that of the point itself. Differentiable in all three.
    """
    radiance: Tensor = _PropagateFunction.apply(transmittance, weights, source_radiance, lattice)
    return radiance


def _sort_into_lines(line_coordinates: Tensor, line_positions: Tensor) -> tuple[Tensor, Tensor]:
    """Group P lattice points into parallel lines. Return the (P,) order and the (L + 1,) int32 line offsets.

    Points with equal (P, 2) integer `line_coordinates` share a line, and are sorted on it by (P,) `line_positions`.
    """
    line_coordinates = line_coordinates - line_coordinates.amin(0)
    line_keys = line_coordinates[:, 0] * (line_coordinates[:, 1].max() + 1) + line_coordinates[:, 1]
    order = line_positions.argsort(stable=True)
    line_keys, key_order = line_keys[order].sort(stable=True)
    counts = line_keys.unique_consecutive(return_counts=True)[1]
    return order[key_order], torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def _sample_hemisphere() -> NDArray[np.float64]:
    """Return directions distributed uniformly over a hemisphere (a Fibonacci lattice)."""
    indices = np.arange(HEMISPHERE_SAMPLE_COUNT) + 0.5
    height, angle = indices / HEMISPHERE_SAMPLE_COUNT, indices * np.pi * (3 - np.sqrt(5))
    return np.stack([np.sqrt(1 - height**2) * np.cos(angle), height, np.sqrt(1 - height**2) * np.sin(angle)], 1)


@kernel
def _sweep_lines_kernel(
    first: int,
    order: wp.array[int],
    line_offsets: wp.array[int],
    transmittance: wp.array2d[float],
    weights: wp.array2d[float],
    sources: wp.array2d[float],
    is_adjoint: bool,
    incident: wp.array4d[float],
) -> None:
    channel, line = _split_item(first + wp.tid(), line_offsets.shape[0] - 1)
    low, high = line_offsets[line], line_offsets[line + 1]
    direction = low // sources.shape[1]
    factors, source, weight = transmittance[direction], sources[channel], weights[direction]
    forward, backward = incident[0, channel, direction], incident[1, channel, direction]
    forward_sum, backward_sum = float(0.0), float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    for step in range(high - low):
        i, j = order[low + step], order[high - 1 - step]
        forward[i] = forward_sum
        backward[j] = backward_sum
        forward_sum = forward_sum * factors[i] + source[i] * wp.where(is_adjoint, weight[i], 1.0 - factors[i])
        backward_sum = backward_sum * factors[j] + source[j] * wp.where(is_adjoint, weight[j], 1.0 - factors[j])


@kernel
def _sum_directions_kernel(
    first: int,
    weights: wp.array2d[float],
    sources: wp.array2d[float],
    incident: wp.array4d[float],
    radiance: wp.array2d[float],
) -> None:
    channel, i = _split_item(first + wp.tid(), sources.shape[1])
    source, total = float(sources[channel, i]), float(0.0)  # noqa: UP018
    for direction in range(weights.shape[0]):
        excess = incident[0, channel, direction, i] + incident[1, channel, direction, i] - 2.0 * source
        total += weights[direction, i] * excess
    radiance[channel, i] = source + total


@kernel
def _propagate_backward_kernel(
    first: int,
    transmittance: wp.array2d[float],
    weights: wp.array2d[float],
    sources: wp.array2d[float],
    incident: wp.array4d[float],
    adjoints: wp.array4d[float],
    output_gradient: wp.array2d[float],
    transmittance_gradient: wp.array2d[float],
    weight_gradient: wp.array2d[float],
    source_gradient: wp.array2d[float],
) -> None:
    """The adjoint of outgoing radiance propagates in the opposite sense, with the same attenuation."""
    i = first + wp.tid()
    for channel in range(sources.shape[0]):
        source_gradient[channel, i] = output_gradient[channel, i]
    for direction in range(weights.shape[0]):
        sums = wp.vec2()
        for channel in range(sources.shape[0]):
            source, gradient = sources[channel, i], output_gradient[channel, i]
            forward, backward = incident[0, channel, direction, i] - source, incident[1, channel, direction, i] - source
            forward_adjoint, backward_adjoint = adjoints[1, channel, direction, i], adjoints[0, channel, direction, i]
            sums += wp.vec2(forward * forward_adjoint + backward * backward_adjoint, (forward + backward) * gradient)
            emitted = (forward_adjoint + backward_adjoint) * (1.0 - transmittance[direction, i])
            source_gradient[channel, i] = source_gradient[channel, i] + emitted - 2.0 * weights[direction, i] * gradient
        transmittance_gradient[direction, i] = sums[0]
        weight_gradient[direction, i] = sums[1]


def _sweep_lines(
    transmittance: Tensor, weights: Tensor, sources: Tensor, lattice: OrdinateLattice, is_adjoint: bool
) -> Tensor:
    """Return the (2, C, 13, K) radiance incident along and against each direction."""
    incident = sources.new_empty(2, len(sources), *transmittance.shape)
    count = len(sources) * (len(lattice.line_offsets) - 1)
    arguments = lattice.point_indices, lattice.line_offsets, transmittance, weights, sources, is_adjoint, incident
    launch_kernel(_sweep_lines_kernel, count, *arguments, grain_size=4096)
    return incident


class _PropagateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transmittance: Tensor, weights: Tensor, sources: Tensor, lattice: OrdinateLattice) -> Tensor:
        incident = _sweep_lines(transmittance, weights, sources, lattice, False)
        radiance = sources.new_empty(sources.shape)
        launch_kernel(_sum_directions_kernel, radiance.numel(), weights, sources, incident, radiance, grain_size=4096)
        ctx.save_for_backward(transmittance, weights, sources, incident)
        ctx.lattice = lattice
        return radiance

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        transmittance, weights, sources, incident = ctx.saved_tensors
        adjoints = _sweep_lines(transmittance, weights, output_gradient, ctx.lattice, True)
        gradients = [each.new_empty(each.shape) for each in (transmittance, weights, sources)]
        arguments = transmittance, weights, sources, incident, adjoints, output_gradient, *gradients
        launch_kernel(_propagate_backward_kernel, sources.shape[1], *arguments, grain_size=4096)
        return *gradients, None
