"""Sparse volumes of 8x8x8 bricks, like OpenVDB's leaves, with an affine transform; and operations on brick sets.

Arrays are indexed [x, y, z]. Integer indices are voxel centres. A brick's coordinates are its origin divided by 8.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

BRICK_SIZE = 8
BRICK_SHAPE = (BRICK_SIZE, BRICK_SIZE, BRICK_SIZE)

type IndexBox = tuple[tuple[int, int, int], tuple[int, int, int]]
"""The lowest and the highest voxel index, both inclusive."""

KEY_BITS_PER_AXIS = 20
"""With this many bits, bricks within 4 million voxels of each other have distinct keys."""
MAX_VOXEL_SPAN = BRICK_SIZE << (KEY_BITS_PER_AXIS - 1)
OUTLIER_MASS_FRACTION = 1e-3

type Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Volume:
    """A scalar or vector field. Voxels outside the bricks hold the background."""

    origins: NDArray[np.int32]
    """(N, 3) index of each brick's lowest voxel: distinct multiples of 8, in any order."""
    values: NDArray[np.float32]
    """(N, 8, 8, 8), or (N, 8, 8, 8, C) for C components."""
    active: NDArray[np.bool_]
    """(N, 8, 8, 8)."""
    world_from_index: NDArray[np.float64] = field(default_factory=lambda: np.eye(4))
    """(4, 4), acting on column vectors."""
    background: float | tuple[float, ...] = 0.0
    staggered: bool = False
    """Each component lies half a voxel lower along its own axis."""

    @classmethod
    def from_dense(
        cls,
        array: ArrayLike,
        *,
        voxel_size: float = 1.0,
        world_from_index: ArrayLike | None = None,
        first_index: tuple[int, int, int] = (0, 0, 0),
        staggered: bool = False,
    ) -> Self:
        """Create a volume from the non-zero voxels of an (X, Y, Z[, C]) `array` whose [0, 0, 0] is at `first_index`."""
        dense = np.asarray(array, np.float32)
        pad_before = np.mod(first_index, BRICK_SIZE)
        pad_after = -(pad_before + dense.shape[:3]) % BRICK_SIZE
        components = dense.shape[3:]
        dense = np.pad(dense, [*zip(pad_before, pad_after, strict=True), *((0, 0) for _ in components)])
        x, y, z = (n // BRICK_SIZE for n in dense.shape[:3])
        bricks = np.moveaxis(dense.reshape(x, BRICK_SIZE, y, BRICK_SIZE, z, BRICK_SIZE, *components), (2, 4), (1, 2))
        active = (bricks != 0).any(axis=tuple(range(6, bricks.ndim)))
        is_occupied = np.asarray(active.any(axis=(3, 4, 5)))
        if world_from_index is None:
            world_from_index = np.diag([voxel_size, voxel_size, voxel_size, 1.0])
        return cls(
            (np.argwhere(is_occupied) * BRICK_SIZE + first_index - pad_before).astype(np.int32),
            bricks[is_occupied],
            np.asarray(active)[is_occupied],
            np.asarray(world_from_index, np.float64),
            staggered=staggered,
        )

    def to_dense(self, box: IndexBox | None = None) -> NDArray[np.float32]:
        """Return the values inside `box`, which defaults to the box of the active voxels."""
        box = box or self.index_box()
        components = self.values.shape[4:]
        if box is None:
            return np.zeros((0, 0, 0, *components), np.float32)
        low, high = np.array(box, np.int64)
        first = low // BRICK_SIZE
        counts = high // BRICK_SIZE - first + 1
        coordinates = self.origins // BRICK_SIZE - first
        inside = ((coordinates >= 0) & (coordinates < counts)).all(axis=1)
        shape: list[Any] = [counts[0], BRICK_SIZE, counts[1], BRICK_SIZE, counts[2], BRICK_SIZE, *components]
        dense = np.full(shape, self.background, np.float32)
        x, y, z = coordinates[inside].T
        dense[x, :, y, :, z] = self.values[inside]
        crop = tuple(map(slice, low - first * BRICK_SIZE, high - first * BRICK_SIZE + 1, strict=True))
        return np.ascontiguousarray(dense.reshape(*counts * BRICK_SIZE, *components)[crop])

    def index_box(self) -> IndexBox | None:
        """Return the box of the active voxels, or None if there are none."""
        if not self.active.any():
            return None
        low, high = [], []
        for axis, other_axes in enumerate([(2, 3), (1, 3), (1, 2)]):
            indices = (self.origins[:, axis, None] + np.arange(BRICK_SIZE))[self.active.any(axis=other_axes)]
            low.append(int(indices.min()))
            high.append(int(indices.max()))
        return (low[0], low[1], low[2]), (high[0], high[1], high[2])

    @property
    def is_level_set(self) -> bool:
        """Whether this is a signed distance field: a scalar grid with a positive background and a negative value."""
        return self.values.ndim == 4 and bool(np.all(np.greater(self.background, 0)) and (self.values < 0).any())

    def __repr__(self) -> str:
        voxels = f"{int(self.active.sum()):,} {'vector ' * (self.values.ndim == 5)}voxels"
        return f"<Volume of {voxels}, {self.voxel_size.max():.4g} wide, in {self.index_box()}>"

    def _repr_png_(self) -> bytes:
        from vfx_stylize.fields.thumbnail import render_volume_png

        return render_volume_png(self)

    @property
    def voxel_size(self) -> NDArray[np.float64]:
        """The (3,) world-space length of one step along each index axis."""
        return np.asarray(np.linalg.norm(self.world_from_index[:3, :3], axis=0))

    @property
    def voxel_volume(self) -> float:
        return abs(float(np.linalg.det(self.world_from_index[:3, :3])))


def upsample_box(box: IndexBox, factor: int) -> IndexBox:
    """Return the box with the extent of `box` after each voxel is subdivided by `factor` along each axis."""
    (x, y, z), (a, b, c) = ([index * factor for index in box[0]], [(index + 1) * factor - 1 for index in box[1]])
    return (x, y, z), (a, b, c)


def pack_brick_keys(coordinates: Indices) -> Indices:
    """Pack (..., 3) brick `coordinates` into one integer key each."""
    x, y, z = np.moveaxis(coordinates & ((1 << KEY_BITS_PER_AXIS) - 1), -1, 0)
    return np.asarray((x << 2 * KEY_BITS_PER_AXIS) | (y << KEY_BITS_PER_AXIS) | z)


def look_up_brick_rows(queries: Indices, coordinates: Indices) -> Indices:
    """Return the row of `coordinates` that equals each of the (..., 3) `queries`, or -1."""
    if not len(coordinates):
        return np.full(queries.shape[:-1], -1)
    keys, query_keys = pack_brick_keys(coordinates), pack_brick_keys(queries)
    order = np.argsort(keys)
    rows = order[np.searchsorted(keys, query_keys, sorter=order) % len(keys)]
    return np.where(keys[rows] == query_keys, rows, -1)


def deduplicate_coordinates(coordinates: Indices) -> Indices:
    """Return the unique rows of (..., 3) `coordinates`, in an order that is independent of the input order."""
    coordinates = coordinates.reshape(-1, 3)
    return coordinates[np.unique(pack_brick_keys(coordinates), return_index=True)[1]]


def make_index_cube(low: int, high: int) -> Indices:
    """Return all (x, y, z) with each component from `low` to `high` inclusive, z fastest."""
    return np.array(list(itertools.product(range(low, high + 1), repeat=3)))


def voxels_to_bricks(voxels: Indices) -> tuple[Indices, NDArray[np.bool_]]:
    """Return the brick coordinates and the (N, 8, 8, 8) mask of the (V, 3) `voxels`."""
    coordinates = deduplicate_coordinates(voxels // BRICK_SIZE)
    mask = np.zeros((len(coordinates), *BRICK_SHAPE), np.bool_)
    mask[look_up_brick_rows(voxels // BRICK_SIZE, coordinates), *(voxels % BRICK_SIZE).T] = True
    return coordinates, mask


def dilate_mask(coordinates: Indices, mask: NDArray[np.bool_], radius: int) -> tuple[Indices, NDArray[np.bool_]]:
    """Dilate the (N, 8, 8, 8) `mask` by `radius` voxels along each axis. Return the non-empty bricks and masks."""
    # Each byte is one row of voxels along z.
    rows = np.packbits(mask.reshape(-1), bitorder="little").reshape(-1, BRICK_SIZE, BRICK_SIZE)
    for applied_radius, axis in itertools.product(range(0, radius, BRICK_SIZE), range(3)):
        step = np.eye(3, dtype=np.int64)[axis]
        candidates = deduplicate_coordinates(np.stack([coordinates - step, coordinates, coordinates + step]))
        padded = np.concatenate([rows, np.zeros((1, BRICK_SIZE, BRICK_SIZE), np.uint8)])
        below, rows, above = (padded[look_up_brick_rows(candidates + side * step, coordinates)] for side in (-1, 0, 1))
        rows = _dilate_axis(below, rows, above, axis, min(radius - applied_radius, BRICK_SIZE))
        is_occupied = np.asarray(rows.any(axis=(1, 2)))
        coordinates, rows = candidates[is_occupied], rows[is_occupied]
    return coordinates, np.unpackbits(rows.reshape(-1), bitorder="little").view(np.bool_).reshape(-1, *BRICK_SHAPE)


def _dilate_axis(
    below: NDArray[np.uint8], centre: NDArray[np.uint8], above: NDArray[np.uint8], axis: int, radius: int
) -> NDArray[np.uint8]:
    starts = range(BRICK_SIZE - radius, BRICK_SIZE + radius + 1)
    if axis == 2:
        bits = below | centre.astype(np.uint32) << BRICK_SIZE | above.astype(np.uint32) << 2 * BRICK_SIZE
        return np.asarray(np.bitwise_or.reduce([(bits >> start).astype(np.uint8) for start in starts]))
    line = np.concatenate([below, centre, above], axis + 1)
    return np.asarray(np.bitwise_or.reduce([line.take(range(start, start + BRICK_SIZE), axis + 1) for start in starts]))


def compute_inlier_corners(
    coordinates: Indices, masses: NDArray[np.floating], world_from_index: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the (P, 3) world-space corners of the bricks, excluding outliers far from nearly all of the mass."""
    if masses.any():
        quantiles = [OUTLIER_MASS_FRACTION, 1 - OUTLIER_MASS_FRACTION]
        low, high = np.quantile(coordinates, quantiles, axis=0, weights=masses, method="inverted_cdf")
        margin = (high - low).max() / 2 + 2
        coordinates = coordinates[((coordinates >= low - margin) & (coordinates <= high + margin)).all(axis=1)]
    corners = (coordinates[:, None] * BRICK_SIZE + make_index_cube(0, 1) * (BRICK_SIZE - 1)).reshape(-1, 3)
    return np.asarray(corners @ world_from_index[:3, :3].T + world_from_index[:3, 3])
