"""Sparse volumes on a device, with trilinear sampling and splatting."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import (
    BRICK_SIZE,
    KEY_BITS_PER_AXIS,
    MAX_VOXEL_SPAN,
    Indices,
    Volume,
    deduplicate_coordinates,
    look_up_brick_rows,
    make_index_cube,
    pack_brick_keys,
)
from vfx_stylize.kernels.device import get_job_uploads
from vfx_stylize.kernels.fixed_point import SUM_TYPES, add_scattered
from vfx_stylize.kernels.launch import INDEX_MASK, device_function, kernel, launch_kernel

VOXELS_PER_BRICK = BRICK_SIZE**3
COORDINATE_MASK = (1 << KEY_BITS_PER_AXIS) - 1
HASH_X, HASH_Y, HASH_Z = 1201, 787, 29
"""Small enough that the hash of masked brick coordinates fits in 31 bits."""
EMPTY_SLOT = -1
RUN_LENGTH = 64
"""Consecutive positions in one work item. It reuses its look-ups while they stay in one brick, or in one voxel."""
RUN_VALUE_TYPES: dict[int, Any] = {1: wp.float32, 3: wp.vec3, 4: wp.vec4}
"""The channel counts that are sampled in runs."""

CornerRows: Any = wp.types.vector(8, wp.int32)


@dataclass(frozen=True, eq=False)
class BrickTable:
    """A hash table from a brick coordinate to the 2x2x2 bricks that an interpolation starting there can read."""

    keys: Tensor
    """(H,) int64, with H a power of two; probed linearly."""
    rows: Tensor
    """(H, 8) int32 base row of each brick in `Grid.values`. A missing brick maps to row 0, the background."""

    @classmethod
    def from_coordinates(cls, coordinates: Indices, device: torch.device) -> Self:
        starts = deduplicate_coordinates(coordinates[:, None] - make_index_cube(0, 1))
        size = 1 << (4 * len(starts)).bit_length()
        entry_indices = np.full(size, EMPTY_SLOT)
        slots, pending = (starts & COORDINATE_MASK) @ (HASH_X, HASH_Y, HASH_Z), np.arange(len(starts))
        slots = (slots ^ (slots >> 7)) * 3
        while len(pending):
            probes = slots[pending] & (size - 1)
            free = entry_indices[probes] == EMPTY_SLOT
            entry_indices[probes[free]] = pending[free]
            pending = pending[entry_indices[probes] != pending]
            slots[pending] += 1
        keys = np.append(pack_brick_keys(starts), EMPTY_SLOT)[entry_indices]
        brick_indices = look_up_brick_rows(starts[:, None] + make_index_cube(0, 1), coordinates) + 1
        rows = np.vstack([brick_indices, np.zeros(8, int)])[entry_indices] * VOXELS_PER_BRICK
        packed = torch.from_numpy(np.concatenate([keys, rows.astype(np.int32).ravel().view(np.int64)])).to(device)
        return cls(packed[:size], packed[size:].view(torch.int32).view(size, 8))


@dataclass(frozen=True, eq=False)
class Grid:
    """A sparse grid of values. Its index space is recentred on the bricks, to preserve float32 precision."""

    table: BrickTable
    values: Tensor
    """((N + 1) * 512, C): a brick of background, then each brick with z fastest."""
    world_from_index: NDArray[np.float64]

    @classmethod
    def from_volume(cls, volume: Volume, device: torch.device) -> Self:
        coordinates, world_from_index = recentre_bricks(
            volume.origins.astype(np.int64) // BRICK_SIZE, volume.world_from_index
        )
        components = volume.values.shape[4] if volume.values.ndim == 5 else 1
        background = np.full((VOXELS_PER_BRICK, components), volume.background, np.float32)
        values = np.concatenate([background, volume.values.reshape(-1, components)])
        return cls(
            BrickTable.from_coordinates(coordinates, device), torch.from_numpy(values).to(device), world_from_index
        )

    def sample(self, positions: Tensor, world_from_positions: NDArray[np.float64] | None = None) -> Tensor:
        """Return (M, C) values at (M, 3) `positions`, in this grid's index space unless a transform is given."""
        samples = self.values.new_empty(len(positions), channel_count := self.values.shape[1])
        arguments = self.table.keys, self.table.rows, positions, self._compute_matrix(world_from_positions)
        if channel_count in RUN_VALUE_TYPES:
            run_length, values = RUN_LENGTH if samples.is_cpu else 1, (self.values.squeeze(1), samples.squeeze(1))
            compiled, count = _SAMPLE_RUN_KERNELS[channel_count], -(-len(samples) // run_length)
            launch_kernel(compiled, count, run_length, *arguments, *values, grain_size=512)
        else:
            compiled = _sample_kernel if channel_count % 4 else _sample_vec4_kernel
            launch_kernel(compiled, len(samples), *arguments, _pack_vec4(self.values), _pack_vec4(samples))
        return samples

    def splat(self, values: Tensor, positions: Tensor, world_from_positions: NDArray[np.float64] | None = None) -> None:
        """Add (M,) or (M, C) `values` at `positions`, where bricks must exist. This is the adjoint of `sample`."""
        arguments = self.table.keys, self.table.rows, positions, self._compute_matrix(world_from_positions)

        def scatter(sums: Tensor, amounts: Tensor) -> None:
            if amounts.shape[1] == 1:
                compiled, count = _SPLAT_RUN_KERNELS[sums.dtype], -(-len(amounts) // RUN_LENGTH)
                sums, amounts = sums[:, 0], amounts[:, 0]
            else:
                sums, amounts = _pack_vec4(sums), _pack_vec4(amounts)
                compiled, count = _SPLAT_KERNELS[sums.dtype, sums.ndim == 3], len(amounts)
            launch_kernel(compiled, count, *arguments, sums, amounts, grain_size=count)

        add_scattered(self.values, values.reshape(len(values), self.values.shape[1]), scatter)

    def world_to_index(self, positions_world: NDArray[Any]) -> NDArray[np.float32]:
        """Return (M, 3) index positions. Distant and NaN points are clamped to positions outside every brick."""
        matrix = np.linalg.inv(self.world_from_index)
        indices = np.nan_to_num(positions_world @ matrix[:3, :3].T + matrix[:3, 3], nan=-BRICK_SIZE)
        return np.asarray(indices.clip(-2 * BRICK_SIZE, MAX_VOXEL_SPAN + 2 * BRICK_SIZE), np.float32)

    def _compute_matrix(self, world_from_positions: NDArray[np.float64] | None) -> Any:
        matrix: NDArray[np.floating] = np.eye(4)
        if world_from_positions is not None:
            # Rounding makes samples between grids on the same lattice fall exactly on voxel centres.
            matrix = np.linalg.solve(self.world_from_index, world_from_positions).round(9)
        return wp.mat44(*matrix.flat)


def get_shared_grid(volume: Volume, device: torch.device) -> Grid:
    """Return a Grid of `volume` that must not be changed. A job on a GPU keeps it while `volume` lives."""
    if device.type == "cpu":
        return Grid.from_volume(volume, device)
    if volume not in (uploads := get_job_uploads()):
        uploads[volume] = Grid.from_volume(volume, device)
    grid: Grid = uploads[volume]
    return grid


def _pack_vec4(values: Tensor) -> Tensor:
    """View (N, C) `values` as (N, C / 4, 4) if C is a multiple of 4, for CPU vectorisation."""
    return values if values.shape[1] % 4 else values.unflatten(1, (-1, 4))


def recentre_bricks(coordinates: Indices, world_from_index: NDArray[np.float64]) -> tuple[Indices, NDArray[np.float64]]:
    """Return `coordinates` and `world_from_index`, translated so that the minimum coordinate is zero."""
    low = coordinates.min(axis=0) if len(coordinates) else np.zeros(3, np.int64)
    shifted = world_from_index.copy()
    shifted[:3, 3] += world_from_index[:3, :3] @ (low * BRICK_SIZE)
    return coordinates - low, shifted


@device_function
def find_brick_rows(keys: wp.array[wp.int64], rows: wp.array[CornerRows], x: int, y: int, z: int) -> CornerRows:
    """Return the base rows of the 2x2x2 bricks starting at the brick of voxel (x, y, z), z fastest."""
    px, py, pz = (x >> 3) & COORDINATE_MASK, (y >> 3) & COORDINATE_MASK, (z >> 3) & COORDINATE_MASK
    key = (
        (wp.int64(px) << wp.int64(2 * KEY_BITS_PER_AXIS)) | (wp.int64(py) << wp.int64(KEY_BITS_PER_AXIS)) | wp.int64(pz)
    )
    last = keys.shape[0] - 1
    slot = px * HASH_X + py * HASH_Y + pz * HASH_Z
    slot = (((slot ^ (slot >> 7)) & last) * 3) & last
    while keys[slot] != key and keys[slot] != wp.int64(EMPTY_SLOT):
        slot = (slot + 1) & last
    return rows[slot]


@device_function
def _compute_corner_rows(bricks: CornerRows, x: int, y: int, z: int) -> CornerRows:
    crossing = (((x & 7) + 1) >> 3) * 4 + (((y & 7) + 1) >> 3) * 2 + (((z & 7) + 1) >> 3)
    corner_rows = CornerRows()
    for corner in range(8):
        i, j, k = (x + (corner >> 2)) & 7, (y + ((corner >> 1) & 1)) & 7, (z + (corner & 1)) & 7
        corner_rows[corner] = (bricks[corner & crossing] + i * 64 + j * 8 + k) & INDEX_MASK
    return corner_rows


@device_function
def find_corner_rows(keys: wp.array[wp.int64], rows: wp.array[CornerRows], voxel: wp.vec3) -> CornerRows:
    """Return the value rows of the 2x2x2 voxels starting at `voxel`, z fastest."""
    x, y, z = int(voxel[0]), int(voxel[1]), int(voxel[2])
    return _compute_corner_rows(find_brick_rows(keys, rows, x, y, z), x, y, z)


@device_function
def find_voxel_row(keys: wp.array[wp.int64], rows: wp.array[CornerRows], voxel: wp.vec3) -> int:
    x, y, z = int(voxel[0]), int(voxel[1]), int(voxel[2])
    return int(find_brick_rows(keys, rows, x, y, z)[0] + (x & 7) * 64 + (y & 7) * 8 + (z & 7)) & INDEX_MASK


@device_function
def interpolate_trilinear(values: wp.array2d[float], corner_rows: CornerRows, channel: int, t: wp.vec3) -> wp.vec4:
    """Return the x, y and z derivatives, then the interpolated value."""
    v0, v1 = values[corner_rows[0], channel], values[corner_rows[1], channel]
    v2, v3 = values[corner_rows[2], channel], values[corner_rows[3], channel]
    v4, v5 = values[corner_rows[4], channel], values[corner_rows[5], channel]
    v6, v7 = values[corner_rows[6], channel], values[corner_rows[7], channel]
    a, b = v0 + t[2] * (v1 - v0), v2 + t[2] * (v3 - v2)
    c, d = v4 + t[2] * (v5 - v4), v6 + t[2] * (v7 - v6)
    low, high = a + t[1] * (b - a), c + t[1] * (d - c)
    gradient_z = wp.lerp(wp.lerp(v1 - v0, v3 - v2, t[1]), wp.lerp(v5 - v4, v7 - v6, t[1]), t[0])
    return wp.vec4(high - low, wp.lerp(b - a, d - c, t[0]), gradient_z, low + t[0] * (high - low))


@device_function
def compute_corner_weight(corner: int, t: wp.vec3) -> float:
    weight = wp.where(corner & 4, t[0], 1.0 - t[0]) * wp.where(corner & 2, t[1], 1.0 - t[1])
    return float(weight * wp.where(corner & 1, t[2], 1.0 - t[2]))


@device_function
def floor_vec3(p: wp.vec3) -> wp.vec3:
    return wp.vec3(wp.floor(p[0]), wp.floor(p[1]), wp.floor(p[2]))


@device_function
def _copy_if_aligned(
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array2d[Any],
    p: wp.vec3,
    samples: wp.array2d[Any],
    i: int,
) -> bool:
    """If `p` is exactly a voxel centre, copy that voxel to `samples[i]` and return True."""
    if p[0] != wp.floor(p[0]) or p[1] != wp.floor(p[1]) or p[2] != wp.floor(p[2]):
        return False
    row = find_voxel_row(keys, rows, p)
    for channel in range(values.shape[1]):
        samples[i, channel] = values[row, channel]
    return True


@kernel
def _sample_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    values: wp.array2d[float],
    samples: wp.array2d[float],
) -> None:
    i = first + wp.tid()
    p = wp.transform_point(matrix, positions[i])
    if _copy_if_aligned(keys, rows, values, p, samples, i):
        return
    corner_rows = find_corner_rows(keys, rows, floor_vec3(p))
    for channel in range(values.shape[1]):
        samples[i, channel] = interpolate_trilinear(values, corner_rows, channel, p - floor_vec3(p))[3]


@kernel
def _sample_vec4_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    values: wp.array2d[wp.vec4],
    samples: wp.array2d[wp.vec4],
) -> None:
    i = first + wp.tid()
    p = wp.transform_point(matrix, positions[i])
    if _copy_if_aligned(keys, rows, values, p, samples, i):
        return
    corner_rows, t = find_corner_rows(keys, rows, floor_vec3(p)), p - floor_vec3(p)
    for group in range(values.shape[1]):
        total = wp.vec4()
        for corner in range(8):
            total += values[corner_rows[corner], group] * compute_corner_weight(corner, t)
        samples[i, group] = total


@kernel
def _splat_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    values: wp.array2d[Any],
    amounts: wp.array2d[Any],
) -> None:
    i = first + wp.tid()
    p = wp.transform_point(matrix, positions[i])
    corner_rows, t = find_corner_rows(keys, rows, floor_vec3(p)), p - floor_vec3(p)
    for channel in range(values.shape[1]):
        amount = amounts[i, channel]
        for corner in range(8):
            wp.atomic_add(values, corner_rows[corner], channel, values.dtype(compute_corner_weight(corner, t) * amount))


_SPLAT_KERNELS = {
    key: wp.overload(_splat_kernel, {"values": wp.array2d[sum_type], "amounts": wp.array2d[amount_type]})
    for key, sum_type, amount_type in (
        ((torch.float32, False), float, float),
        ((torch.float32, True), wp.vec4, wp.vec4),
        ((torch.int64, False), wp.int64, float),
        ((torch.int64, True), wp.vec4l, wp.vec4),
    )
}
"""By the dtype of the sums, and whether channels are packed."""


@device_function
def _differs_above_bit(a: wp.vec3i, b: wp.vec3i, bit: int) -> bool:
    return bool(((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2])) >> bit != 0)


@device_function
def _interpolate_edge(values: wp.array[Any], corner_rows: CornerRows, corner: int, t: float) -> Any:
    low = values[corner_rows[corner] & INDEX_MASK]
    return low + (values[corner_rows[corner + 1] & INDEX_MASK] - low) * t


@device_function
def _interpolate_face(values: wp.array[Any], corner_rows: CornerRows, corner: int, t: wp.vec3) -> Any:
    low = _interpolate_edge(values, corner_rows, corner, t[2])
    return low + (_interpolate_edge(values, corner_rows, corner + 2, t[2]) - low) * t[1]


@kernel
def _sample_run_kernel(
    first: int,
    run_length: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    values: wp.array[Any],
    samples: wp.array[Any],
) -> None:
    start = (first + wp.tid()) * run_length
    previous, bricks, corner_rows = wp.vec3i(), CornerRows(), CornerRows()
    for i in range(start, wp.min(start + run_length, samples.shape[0])):
        p = wp.transform_point(matrix, positions[i & INDEX_MASK])
        voxel, t = wp.vec3i(floor_vec3(p)), p - floor_vec3(p)
        if i == start or _differs_above_bit(voxel, previous, 3):
            bricks = find_brick_rows(keys, rows, voxel[0], voxel[1], voxel[2])
        if i == start or _differs_above_bit(voxel, previous, 0):
            corner_rows = _compute_corner_rows(bricks, voxel[0], voxel[1], voxel[2])
        previous = voxel
        if t[0] + t[1] + t[2] == 0.0:  # A voxel's centre takes its value, even beside a NaN.
            samples[i & INDEX_MASK] = values[corner_rows[0] & INDEX_MASK]
        else:
            low = _interpolate_face(values, corner_rows, 0, t)
            samples[i & INDEX_MASK] = low + (_interpolate_face(values, corner_rows, 4, t) - low) * t[0]


@device_function
def _add_to_corners(sums: wp.array[Any], corner_rows: CornerRows, low: wp.vec4, high: wp.vec4) -> None:
    for corner in range(4):
        wp.atomic_add(sums, corner_rows[corner], sums.dtype(low[corner]))
        wp.atomic_add(sums, corner_rows[corner + 4], sums.dtype(high[corner]))


@kernel
def _splat_run_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    positions: wp.array[wp.vec3],
    matrix: wp.mat44,
    sums: wp.array[Any],
    amounts: wp.array[float],
) -> None:
    """Consecutive positions in one voxel are summed first, in their order, so a coarse grid takes few atomics."""
    start = (first + wp.tid()) * RUN_LENGTH
    previous, bricks, corner_rows, low, high = wp.vec3i(), CornerRows(), CornerRows(), wp.vec4(), wp.vec4()
    is_open = bool(False)  # noqa: UP018 (Warp treats a bare literal as a constant)
    for i in range(start, wp.min(start + RUN_LENGTH, amounts.shape[0])):
        amount = amounts[i & INDEX_MASK]
        if amount == 0.0:
            continue
        p = wp.transform_point(matrix, positions[i & INDEX_MASK])
        voxel, t = wp.vec3i(floor_vec3(p)), p - floor_vec3(p)
        if not is_open or _differs_above_bit(voxel, previous, 0):
            if is_open:
                _add_to_corners(sums, corner_rows, low, high)
            if not is_open or _differs_above_bit(voxel, previous, 3):
                bricks = find_brick_rows(keys, rows, voxel[0], voxel[1], voxel[2])
            corner_rows = _compute_corner_rows(bricks, voxel[0], voxel[1], voxel[2])
            previous, low, high, is_open = voxel, wp.vec4(), wp.vec4(), True
        y, z = t[1], t[2]
        weights = wp.vec4((1.0 - y) * (1.0 - z), (1.0 - y) * z, y * (1.0 - z), y * z) * amount
        low += weights * (1.0 - t[0])
        high += weights * t[0]
    if is_open:
        _add_to_corners(sums, corner_rows, low, high)


_SAMPLE_RUN_KERNELS = {
    count: wp.overload(_sample_run_kernel, dict.fromkeys(["values", "samples"], wp.array[value_type]))
    for count, value_type in RUN_VALUE_TYPES.items()
}
_SPLAT_RUN_KERNELS = {
    dtype: wp.overload(_splat_run_kernel, {"sums": wp.array[sum_type]}) for dtype, sum_type in SUM_TYPES.items()
}
