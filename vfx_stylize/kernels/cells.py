"""Sparse voxel sets stored as flat lists, so that time and memory scale with the cell count, not the bounding box."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.affine import compute_mean_scale
from vfx_stylize.fields.volume import (
    BRICK_SHAPE,
    BRICK_SIZE,
    IndexBox,
    Indices,
    Volume,
    compute_inlier_corners,
    deduplicate_coordinates,
    dilate_mask,
    look_up_brick_rows,
    make_index_cube,
)
from vfx_stylize.kernels.grid import (
    VOXELS_PER_BRICK,
    BrickTable,
    CornerRows,
    Grid,
    find_corner_rows,
    get_shared_grid,
    recentre_bricks,
)
from vfx_stylize.kernels.launch import INDEX_MASK, kernel, launch_kernel

NeighbourIndices: Any = wp.types.vector(6, wp.int32)


@dataclass(frozen=True, eq=False)
class Cells:
    """A set of M voxels. Per-cell values are tensors whose first dimension is M."""

    brick_coordinates: Indices
    """(N, 3) brick coordinates, in the index space of `world_from_voxel`."""
    mask: NDArray[np.bool_]
    """(N, 8, 8, 8) true for the voxels that are cells."""
    world_from_voxel: NDArray[np.float64]
    """The `world_from_index` of the source volume."""
    world_from_index: NDArray[np.float64]
    """The transform of `positions`, which are recentred like those of a Grid."""
    positions: Tensor
    """(M, 3) float32."""
    grid_rows: Tensor
    """(M,) int64 row of each cell in the values of a Grid on these bricks."""
    brick_origins: Tensor
    """(N, 3) float32 position of each brick's first voxel."""

    @classmethod
    def from_bricks(
        cls,
        brick_coordinates: Indices,
        mask: NDArray[np.bool_],
        world_from_voxel: NDArray[np.float64],
        device: torch.device,
    ) -> Self:
        local_coordinates, world_from_index = recentre_bricks(brick_coordinates, world_from_voxel)
        # Each word is the mask of one plane of a brick, which is far less to upload than the cells' indices.
        words = np.packbits(mask.reshape(-1), bitorder="little").view("<u8")
        counts = np.bitwise_count(words).astype(np.int64)
        parts = words.view(np.int64), counts.cumsum() - counts, local_coordinates.ravel() * BRICK_SIZE
        masks, starts, origins = torch.from_numpy(np.concatenate(parts)).to(device).split([*map(len, parts)])
        rows, origins = starts.new_empty(int(counts.sum())), origins.view(-1, 3).float()
        positions = origins.new_empty(len(rows), 3)
        launch_kernel(_list_cells_kernel, len(words), masks, starts, origins, rows, positions, grain_size=1024)
        return cls(brick_coordinates, mask, world_from_voxel, world_from_index, positions, rows, origins)

    @classmethod
    def from_volume(
        cls, volume: Volume, radius: int, device: torch.device, domain: IndexBox | None = None, like: Self | None = None
    ) -> Self:
        """Select the voxels inside `domain` within Chebyshev distance `radius` of an active voxel.

        Return `like` if it has the same bricks, mask and transform.
        """
        brick_coordinates, mask = dilate_mask(volume.origins.astype(np.int64) // BRICK_SIZE, volume.active, radius)
        if domain:
            indices = brick_coordinates[..., None] * BRICK_SIZE + np.arange(BRICK_SIZE)
            low, high = np.array(domain)[..., None]
            x, y, z = ((indices >= low) & (indices <= high)).transpose(1, 0, 2)
            mask &= x[:, :, None, None] & y[:, None, :, None] & z[:, None, None, :]
        if like is not None:
            topology = brick_coordinates, volume.world_from_index, mask
            like_topology = like.brick_coordinates, like.world_from_voxel, like.mask
            if all(map(np.array_equal, topology, like_topology, strict=True)):
                return like
        return cls.from_bricks(brick_coordinates, mask, volume.world_from_index, device)

    def __len__(self) -> int:
        return len(self.grid_rows)

    @property
    def cell_size(self) -> float:
        """The edge length, in world units, of a cube with the volume of one cell."""
        return compute_mean_scale(self.world_from_voxel)

    def compute_world_positions(self) -> NDArray[np.float64]:
        return np.asarray(self.positions.cpu().numpy() @ self.world_from_voxel[:3, :3].T + self.world_from_index[:3, 3])

    def compute_active_mask(self, volume: Volume) -> Tensor:
        """Return an (M,) mask of the cells that are active in `volume`, which must share their lattice."""
        rows = look_up_brick_rows(self.brick_coordinates, volume.origins.astype(np.int64) // BRICK_SIZE)
        active = np.concatenate([volume.active, np.zeros((1, *BRICK_SHAPE), np.bool_)])[rows]
        return torch.from_numpy(active[self.mask]).to(self.grid_rows.device)

    def compute_box_mask(self, box: IndexBox, volume: Volume) -> Tensor:
        """Return an (M,) mask of the cells inside `box`, which is in the index space of `volume`."""
        matrix = self.positions.new_tensor(np.linalg.solve(volume.world_from_index, self.world_from_index)[:3])
        indices = torch.addmm(matrix[:, 3], self.positions, matrix[:, :3].T).round()
        return ((indices >= indices.new_tensor(box[0])) & (indices <= indices.new_tensor(box[1]))).all(1)

    @cached_property
    def brick_table(self) -> BrickTable:
        return BrickTable.from_coordinates(
            recentre_bricks(self.brick_coordinates, self.world_from_voxel)[0], self.grid_rows.device
        )

    @cached_property
    def neighbours(self) -> Tensor:
        """(M, 6) int32 lower and upper neighbour along x, y and z; the cell's own index where one is missing."""
        neighbours = self.grid_rows.new_empty(len(self), 6, dtype=torch.int32)
        table, index_map = self.brick_table, self.build_index_map(-1)
        launch_kernel(_find_neighbours_kernel, len(self), table.keys, table.rows, index_map, self.positions, neighbours)
        return neighbours

    def build_index_map(self, missing_index: int) -> Tensor:
        """Return the int32 cell index for each row of a Grid on these bricks, or `missing_index` for a non-cell."""
        row_count = (len(self.brick_coordinates) + 1) * VOXELS_PER_BRICK
        index_map = self.grid_rows.new_full((row_count,), missing_index, dtype=torch.int32)
        index_map[self.grid_rows] = torch.arange(len(self), dtype=torch.int32, device=index_map.device)
        return index_map

    def release_neighbours(self) -> None:
        """Free the cached `neighbours`, which take over half of the memory. They are recomputed on demand."""
        vars(self).pop("neighbours", None)

    def sample_grid(self, grid: Grid, offsets_world: Tensor | None = None) -> Tensor:
        """Sample `grid` at the cells, displaced by (M, 3) `offsets_world` if given. Return (M, C) values."""
        positions = self.positions if offsets_world is None else self.displace_positions(offsets_world)
        return grid.sample(positions, self.world_from_index)

    def displace_positions(self, offsets_world: Tensor) -> Tensor:
        matrix = self.index_from_world_vectors
        if np.array_equal(matrix, matrix[0, 0] * np.eye(3)):  # Uniform scale: skip the slow matrix product.
            return self.positions.add(offsets_world, alpha=matrix[0, 0])
        return torch.addmm(self.positions, offsets_world, self.positions.new_tensor(matrix))

    @property
    def index_from_world_vectors(self) -> NDArray[np.float64]:
        """The (3, 3) matrix for which `offsets_world @ matrix` gives offsets in index space."""
        return np.asarray(np.linalg.inv(self.world_from_voxel[:3, :3]).T, np.float64)

    def to_grid(self, values: Tensor) -> Grid:
        """Return a Grid of (M, C) `values` that is zero outside the cells."""
        bricks = values.new_zeros((len(self.brick_coordinates) + 1) * VOXELS_PER_BRICK, values.shape[1])
        if values.shape[1] == 4:  # `index_copy_` takes several times as long on short rows.
            launch_kernel(_fill_rows_kernel, len(self), self.grid_rows, values, bricks)
        else:
            bricks.index_copy_(0, self.grid_rows, values)
        return Grid(self.brick_table, bricks, self.world_from_index)

    def to_volume(self, values: Tensor, active: Tensor | None = None) -> Volume:
        """Return a Volume of (M,) or (M, C) `values`, active at every cell or where the (M,) mask `active` is true."""
        mask, array = self.mask, values.detach().cpu().numpy()
        if active is not None:
            mask, is_active = mask.copy(), active.cpu().numpy()
            mask[self.mask], array = is_active, array[is_active]
        occupied = np.asarray(mask.any(axis=(1, 2, 3)))
        mask = mask[occupied]
        bricks = np.zeros((mask.size, *array.shape[1:]), np.float32)
        bricks[np.flatnonzero(mask)] = array
        origins = (self.brick_coordinates[occupied] * BRICK_SIZE).astype(np.int32)
        return Volume(origins, bricks.reshape(len(mask), *BRICK_SHAPE, *array.shape[1:]), mask, self.world_from_voxel)

    def to_volume_like(self, like: Volume, values: Tensor, active: Tensor | None = None) -> Volume:
        """Like `to_volume` for (M, C) `values`, with the rank, background and staggering of `like`."""
        volume = self.to_volume(values if like.values.ndim == 5 else values[:, 0], active)
        if np.any(like.background):
            volume.values[~volume.active] = like.background
        return replace(volume, background=like.background, staggered=like.staggered)


@kernel
def _list_cells_kernel(
    first: int,
    masks: wp.array[wp.int64],
    starts: wp.array[wp.int64],
    origins: wp.array[wp.vec3],
    rows: wp.array[wp.int64],
    positions: wp.array[wp.vec3],
) -> None:
    plane = first + wp.tid()
    mask, origin, i = masks[plane], origins[plane >> 3], int(starts[plane])
    for bit in range(64):
        if (mask >> wp.int64(bit)) & wp.int64(1) != wp.int64(0):
            rows[i & INDEX_MASK] = wp.int64(VOXELS_PER_BRICK + plane * 64 + bit)
            positions[i & INDEX_MASK] = origin + wp.vec3(float(plane & 7), float(bit >> 3), float(bit & 7))
            i += 1


@kernel
def _fill_rows_kernel(
    first: int, rows: wp.array[wp.int64], values: wp.array[wp.vec4], bricks: wp.array[wp.vec4]
) -> None:
    i = first + wp.tid()
    bricks[int(rows[i])] = values[i]


@kernel
def _find_neighbours_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    index_map: wp.array[int],
    positions: wp.array[wp.vec3],
    neighbours: wp.array[NeighbourIndices],
) -> None:
    i = first + wp.tid()
    below, above = find_corner_rows(keys, rows, positions[i] - wp.vec3(1.0)), find_corner_rows(keys, rows, positions[i])
    indices = NeighbourIndices(below[3], above[4], below[5], above[2], below[6], above[1])
    for side in range(6):
        index = index_map[indices[side]]
        indices[side] = wp.where(index < 0, i, index)
    neighbours[i] = indices


@dataclass(frozen=True, eq=False)
class DensityField:
    """One frame's density on a device, at the solver's or renderer's resolution."""

    cells: Cells
    density: Tensor
    """(M,) density of each cell."""

    @classmethod
    def from_volumes(cls, pieces: Sequence[Volume], cell_size: float, margin: int, device: torch.device) -> Self:
        """Sum `pieces` onto one lattice, padded by `margin` empty cells.

        The cell edge is the whole number of voxels nearest to `cell_size` world units, and at least one voxel.
        """
        pieces = [piece for piece in pieces if len(piece.origins)] or pieces[:1]
        coarsest = max(pieces, key=lambda piece: piece.voxel_volume)
        factor = max(1, round(cell_size / coarsest.voxel_volume ** (1 / 3)))
        volume = coarsest if factor == 1 and len(pieces) == 1 else merge_volumes(pieces, coarsest, factor, device)
        cells = Cells.from_volume(volume, margin, device)
        return cls(cells, cells.sample_grid(get_shared_grid(volume, device))[:, 0])

    @cached_property
    def grid(self) -> Grid:
        return self.cells.to_grid(self.density[:, None])

    @cached_property
    def typical_density(self) -> Tensor:
        """The mass-weighted mean density, which is insensitive to large regions of low density."""
        return self.density.dot(self.density / self.density.sum())

    @cached_property
    def bounding_points(self) -> NDArray[np.float64]:
        """(P, 3) world positions that bound the density, for camera framing."""
        masses = self.grid.values[VOXELS_PER_BRICK:].view(-1, VOXELS_PER_BRICK).sum(1).cpu().numpy()
        return compute_inlier_corners(self.cells.brick_coordinates, masses, self.cells.world_from_voxel)


def create_covering_volume(
    brick_sets: Iterable[tuple[NDArray[np.integer], NDArray[np.float64]]], world_from_index: NDArray[np.float64]
) -> Volume:
    """Return zero bricks that can take a splat from any voxel of `brick_sets`: (N, 3) origins and their transform."""
    coordinates = []
    for origins, world_from_origins in brick_sets:
        matrix = np.linalg.solve(world_from_index, world_from_origins)
        centres = (origins + (BRICK_SIZE - 1) / 2) @ matrix[:3, :3].T + matrix[:3, 3]
        brick_radius = int(np.abs(matrix[:3, :3]).sum(axis=1).max() / 2 + 1.2)
        centre_bricks = deduplicate_coordinates((centres // BRICK_SIZE).astype(np.int64))
        coordinates.append(
            deduplicate_coordinates(centre_bricks[:, None] + make_index_cube(-brick_radius, brick_radius))
        )
    covering_origins = (deduplicate_coordinates(np.concatenate(coordinates)) * BRICK_SIZE).astype(np.int32)
    zeros = np.zeros((len(covering_origins), *BRICK_SHAPE), np.float32)
    return Volume(covering_origins, zeros, zeros > 0, world_from_index)


def create_coarse_cells(pieces: Sequence[Cells], factor: float) -> Cells:
    """Return cells `factor` times as wide as the first piece's, which can take a splat from any cell of `pieces`."""
    bricks = [(piece.brick_coordinates * BRICK_SIZE, piece.world_from_voxel) for piece in pieces]
    covering = create_covering_volume(bricks, pieces[0].world_from_voxel @ np.diag([factor] * 3 + [1.0]))
    return Cells.from_volume(replace(covering, active=~covering.active), 0, pieces[0].positions.device)


def merge_volumes(pieces: Sequence[Volume], lattice: Volume, factor: int, device: torch.device) -> Volume:
    """Splat the mass of `pieces` trilinearly onto cells that are `factor` voxels of `lattice` wide."""
    world_from_index = lattice.world_from_index @ np.diag([factor, factor, factor, 1.0])
    empty = create_covering_volume(((piece.origins, piece.world_from_index) for piece in pieces), world_from_index)
    grid = Grid.from_volume(empty, device)
    for piece in pieces:
        cells = Cells.from_volume(piece, 0, device)
        mass = cells.sample_grid(get_shared_grid(piece, device))[:, 0] * (piece.voxel_volume / empty.voxel_volume)
        grid.splat(mass, cells.positions, cells.world_from_index)
    values = grid.values[VOXELS_PER_BRICK:].cpu().numpy().reshape(empty.values.shape)
    return replace(empty, values=values, active=values > 0)
