"""The shape network's sparse node pyramid, and its convolution and resampling layers.

Nodes lie on lattices with spacings of 2, 4, 8 and 16 cells, and exist only where there is density. The lattices are
fixed in world space, so the result does not depend on a cache's bounds or index space.

A convolution runs in tiles, which are ranges of nodes in brick order. Each tile gathers its neighbours from the whole
previous layer, so tiles need no overlap and leave no seam.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SHAPE, BRICK_SIZE, deduplicate_coordinates, make_index_cube
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.kernels.network import find_tap_indices
from vfx_stylize.kernels.threads import parallel_map

LEVEL_COUNT = 4
FULL_OCCUPANCY_DENSITY = 0.03
"""Below this fraction of the typical density, a cell's occupancy is less than 1."""
MIN_OCCUPANCY = 0.02
"""A node's gate is zero below this occupancy."""
GATE_GAIN = 4.0
SUBSAMPLE_OFFSETS = (2 * make_index_cube(0, 1) - 1) * 0.3
"""Where a finest-level node samples the density, in node spacings. Wider than a box filter, to reduce aliasing."""
ROW_MULTIPLE = 256
"""Row counts are padded to a multiple of this, so that there are few matrix product shapes to plan."""
NODES_PER_TILE = {"cpu": 2048, "cuda": 1 << 19}
"""On a CPU, the neighbours of a tile of this size fit in the cache."""
NEIGHBOUR_OFFSETS, PARENT_OFFSETS = torch.tensor(make_index_cube(-1, 1)), torch.tensor(make_index_cube(0, 1)) / 2


@dataclass(frozen=True, eq=False)
class NetworkSpace:
    """The basis, length unit and density unit of a network's input."""

    axes: NDArray[np.float64]
    """(3, 3) world directions, as rows: right, up and toward the camera."""
    cell_size: float
    typical_density: float
    """The density that is normalised to 1."""


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """Values on a level have R rows: its nodes, then at least one padding row of zeros."""

    nodes: Cells
    gate: Tensor
    """(R, 1) scales every feature. It fades to zero at the boundary, so a new node causes no discontinuity."""
    neighbour_indices: Tensor
    """(R, 27) each node's neighbours, z fastest."""

    @classmethod
    def from_nodes(cls, nodes: Cells, occupancy: Tensor) -> Self:
        """`occupancy` is (N,): the fraction of the space around each node that holds density."""
        row_count = (len(nodes) // ROW_MULTIPLE + 1) * ROW_MULTIPLE
        gate = F.pad(((occupancy - MIN_OCCUPANCY) * GATE_GAIN).clamp(0, 1), (0, row_count - len(nodes)))
        return cls(nodes, gate[:, None], find_tap_indices(nodes, nodes, NEIGHBOUR_OFFSETS, row_count))


@dataclass(frozen=True, eq=False)
class LevelMapping:
    """Index maps between a level and the next coarser one."""

    child_indices: Tensor
    """(R coarse, 27) the fine nodes around each coarse one."""
    parent_indices: Tensor
    """(R fine, 8) the coarse nodes that each fine one lies between, with repeats."""


@dataclass(frozen=True, eq=False)
class NodePyramid:
    levels: list[PyramidLevel]
    level_mappings: list[LevelMapping]
    input_features: Tensor
    """(R, 2) on the finest level: the normalised density and the occupancy."""

    @classmethod
    def from_frame(cls, field: DensityField, space: NetworkSpace) -> Self:
        world_from_node = np.eye(4)
        world_from_node[:3, :3] = space.axes.T * (2 * space.cell_size)
        density = field.density / space.typical_density
        source = field.cells.to_grid(torch.stack([density, (density / FULL_OCCUPANCY_DENSITY).clamp_max(1)], 1))
        # The finest nodes cover the empty margin too, into which the output features are blurred.
        nodes = _build_covering_nodes(field.cells, world_from_node)
        coverage = nodes.sample_grid(field.cells.to_grid(torch.ones_like(density)[:, None]))[:, 0]
        nodes = _select_nodes(nodes, coverage > 1e-3)
        features = torch.stack([_sample_at_offset(nodes, source, offset) for offset in SUBSAMPLE_OFFSETS]).mean(0)
        level = PyramidLevel.from_nodes(nodes, features[:, 1])
        features = F.pad(features, (0, 0, 0, len(level.gate) - len(nodes)))
        levels, mappings = [level], []
        while len(levels) < LEVEL_COUNT:
            fine, world_from_node = levels[-1], world_from_node @ np.diag([2.0, 2, 2, 1])
            candidates = _build_covering_nodes(fine.nodes, world_from_node)
            grid = candidates.to_grid(density.new_zeros(len(candidates), 1))
            grid.splat(fine.gate[: len(fine.nodes)] / 8, fine.nodes.positions, fine.nodes.world_from_index)
            occupancy = grid.values[candidates.grid_rows, 0]
            occupied = occupancy > MIN_OCCUPANCY
            coarse = PyramidLevel.from_nodes(_select_nodes(candidates, occupied), occupancy[occupied])
            children = find_tap_indices(coarse.nodes, fine.nodes, NEIGHBOUR_OFFSETS, len(coarse.gate))
            parents = find_tap_indices(fine.nodes, coarse.nodes, PARENT_OFFSETS, len(fine.gate))
            mappings.append(LevelMapping(children, parents))
            levels.append(coarse)
        return cls(levels, mappings, features)


def _sample_at_offset(nodes: Cells, grid: Grid, offset: NDArray[np.float64]) -> Tensor:
    translation = np.eye(4)
    translation[:3, 3] = offset
    return grid.sample(nodes.positions, nodes.world_from_index @ translation)


def _build_covering_nodes(cells: Cells, world_from_node: NDArray[np.float64]) -> Cells:
    """Return all nodes of those bricks of the lattice that come within one node of the bricks of `cells`."""
    matrix = np.linalg.solve(world_from_node, cells.world_from_voxel)
    centres = (cells.brick_coordinates * BRICK_SIZE + (BRICK_SIZE - 1) / 2) @ matrix[:3, :3].T + matrix[:3, 3]
    radius = np.abs(matrix[:3, :3]).sum(axis=1) * (BRICK_SIZE + 1) / 2 + 0.5
    low = (np.ceil(centres - radius) // BRICK_SIZE).astype(np.int64)
    high = ((centres + radius) // BRICK_SIZE).astype(np.int64)
    offsets = make_index_cube(0, int((high - low).max(initial=0)))
    bricks = deduplicate_coordinates(np.minimum(low[:, None] + offsets, high[:, None]))
    return Cells.from_bricks(
        bricks, np.ones((len(bricks), *BRICK_SHAPE), np.bool_), world_from_node, cells.positions.device
    )


def _select_nodes(nodes: Cells, selected: Tensor) -> Cells:
    mask = nodes.mask.copy()
    mask[nodes.mask] = selected.cpu().numpy()
    used = mask.any(axis=(1, 2, 3))
    return Cells.from_bricks(nodes.brick_coordinates[used], mask[used], nodes.world_from_voxel, selected.device)


def convolve_features(features: Tensor, weight: Tensor, level: PyramidLevel) -> Tensor:
    """Convolve (R, I) `features` with an (O, 27 * I) `weight`, in the dtype of `features`. Return (R, O)."""
    output: Tensor = _Convolve.apply(features, weight, level.neighbour_indices)
    return output


def blur_features(features: Tensor, level: PyramidLevel) -> Tensor:
    """Apply a normalised triangle filter, with zeros beyond the nodes."""
    output: Tensor = _Blur.apply(features, level.neighbour_indices)
    return output


def downsample_features(features: Tensor, mapping: LevelMapping) -> Tensor:
    """Downsample with a triangle filter. A strided convolution would alias, and flicker as the density moves."""
    output: Tensor = _Resample.apply(features, mapping, True) / 8
    return output


def upsample_features(features: Tensor, mapping: LevelMapping) -> Tensor:
    output: Tensor = _Resample.apply(features, mapping, False)
    return output


def _split_into_tiles(neighbours: Tensor) -> list[slice]:
    size = NODES_PER_TILE[neighbours.device.type]
    return [slice(start, start + size) for start in range(0, len(neighbours), size)]


def _gather_neighbours(features: Tensor, neighbours: Tensor) -> Tensor:
    return features.index_select(0, neighbours.flatten()).view(len(neighbours), -1)


class _Convolve(torch.autograd.Function):
    """The neighbour relation is symmetric, so the backward pass is a gather too, shared by both gradients."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Tensor) -> Tensor:
        features, weight = features.contiguous(), weight.to(features.dtype)
        ctx.save_for_backward(features, weight, neighbours)
        output = features.new_empty(len(features), len(weight))

        def process_tile(tile: slice) -> None:
            torch.mm(_gather_neighbours(features, neighbours[tile]), weight.T, out=output[tile])

        parallel_map(process_tile, _split_into_tiles(neighbours), features.device)
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight, neighbours = ctx.saved_tensors
        output_gradient, input_gradient = output_gradient.contiguous(), torch.empty_like(features)
        flipped_weight = weight.view(len(weight), 27, -1).flip(1).transpose(0, 1).flatten(0, 1)

        def process_tile(tile: slice) -> Tensor:
            gathered = _gather_neighbours(output_gradient, neighbours[tile])
            torch.mm(gathered, flipped_weight, out=input_gradient[tile])
            product: Tensor = features[tile].T @ gathered
            return product.float()

        weight_gradient = torch.stack(parallel_map(process_tile, _split_into_tiles(neighbours), features.device)).sum(0)
        return (
            input_gradient,
            weight_gradient.view(len(weight_gradient), 27, -1).flip(1).permute(2, 1, 0).flatten(1),
            None,
        )


def _resample_features(features: Tensor, mapping: LevelMapping, downsample: bool) -> Tensor:
    """Upsampling is trilinear. Downsampling is its adjoint: a triangle filter with a peak of 1."""
    if downsample:
        return _apply_triangle_filter(features, mapping.child_indices)
    return F.embedding_bag(mapping.parent_indices, features.contiguous(), mode="mean")


def _apply_triangle_filter(features: Tensor, neighbours: Tensor) -> Tensor:
    weights = (0.5 ** NEIGHBOUR_OFFSETS.abs().sum(1)).to(features).repeat(len(neighbours), 1)
    return F.embedding_bag(neighbours, features.contiguous(), mode="sum", per_sample_weights=weights)


class _Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: Tensor) -> Tensor:
        ctx.neighbour_indices = neighbours
        return _apply_triangle_filter(features, neighbours) / 8

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return _apply_triangle_filter(output_gradient, ctx.neighbour_indices) / 8, None


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, mapping: LevelMapping, downsample: bool) -> Tensor:
        ctx.mapping, ctx.downsample = mapping, downsample
        return _resample_features(features, mapping, downsample)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return _resample_features(output_gradient, ctx.mapping, not ctx.downsample), None, None
