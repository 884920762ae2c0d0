"""Conversion between dense arrays and sparse volumes, one slab at a time, so memory scales with the stored voxels."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import (
    GridClass,
    GridInfo,
    compute_covering_box,
    compute_exact_box,
    compute_spatial_info,
    get_box_shape,
    is_same_lattice,
)
from vfx_stylize.caches.guards import LimitError, check_decompressed_size
from vfx_stylize.fields.volume import BRICK_SIZE, IndexBox, Volume

type Shape = tuple[int, ...]

MAX_DENSE_VOXELS = 2**31
MAX_DENSE_SIDE = 4096


def is_grid_array(shape: Shape | None, dtype: np.dtype[Any]) -> bool:
    return shape is not None and len(shape) >= 3 and shape[3:] in ((), (3,)) and dtype.kind in "biuf"


def check_shape(shape: Shape) -> None:
    if max(shape) > MAX_DENSE_SIDE or math.prod(shape[:3]) > MAX_DENSE_VOXELS:
        raise LimitError(
            f"has a dense grid of {' x '.join(map(str, shape[:3]))} voxels, "
            f"past the limit of {MAX_DENSE_SIDE:,} a side and {MAX_DENSE_VOXELS:,} in all"
        )


def make_grid_metadata(grid: GridInfo, volume: Volume) -> dict[str, Any]:
    """Return the metadata to store with a grid's array, in types valid for both JSON and HDF5 attributes."""
    return {
        "name": grid.name,
        "class": "staggered" if volume.staggered else grid.grid_class,
        "world_from_index": volume.world_from_index.tolist(),
        "background": np.asarray(volume.background, np.float64).tolist(),
    }


def describe_grid(name: str, components: int, dtype: np.dtype[Any], metadata: Mapping[str, Any], box: Any) -> GridInfo:
    grid_class: Any = next(
        (candidate for candidate in get_args(GridClass) if candidate == metadata.get("class")), "unknown"
    )
    return GridInfo(
        name=str(metadata.get("name", name)),
        value_type=dtype.name,
        components=components,
        grid_class=grid_class,
        refusal=None if dtype.kind == "f" else "it holds integers",
        **compute_spatial_info(_get_world_from_index(metadata), box),
    )


def describe_array(name: str, shape: Shape, dtype: np.dtype[Any], metadata: Mapping[str, Any]) -> GridInfo:
    """Describe a dense array. Its box is its `domain`, because its producer may rely on the shape."""
    check_shape(shape)
    x, y, z = map(int, metadata.get("first_index", (0, 0, 0)))
    if max(abs(x), abs(y), abs(z)) > 2**31 - 2 * MAX_DENSE_SIDE:
        raise ValueError(f"first_index {(x, y, z)} of grid {name!r} exceeds the int32 range")
    box = ((x, y, z), (x + shape[0] - 1, y + shape[1] - 1, z + shape[2] - 1)) if all(shape) else None
    grid = describe_grid(name, math.prod(shape[3:]), dtype, metadata, box)
    return replace(grid, voxel_count=math.prod(shape[:3]), domain=box)


def build_volume(grid: GridInfo, metadata: Mapping[str, Any], origins: Any, values: Any, active: Any) -> Volume:
    background = _get_background(grid, metadata).tolist()
    background = tuple(background) if grid.components > 1 else background[0]
    return Volume(origins, values, active, _get_world_from_index(metadata), background, grid.grid_class == "staggered")


def read_slabs(
    grid: GridInfo, metadata: Mapping[str, Any], read_rows: Callable[[int, int], NDArray[Any]], file_bytes: int
) -> Volume:
    """Read a dense array as a volume. `read_rows(start, stop)` returns a range of axis 0, and is called in order."""
    components = (grid.components,) if grid.components > 1 else ()
    empty = Volume.from_dense(np.zeros((0, 0, 0, *components)))
    parts, stored_bytes = [(empty.origins, empty.values, empty.active)], 0
    for low, high in _iter_slab_boxes(grid.index_box):
        start = low[0] - grid.index_box[0][0] if grid.index_box else 0
        parts.append(
            _slab_to_bricks(read_rows(start, start + high[0] - low[0] + 1), low, _get_background(grid, metadata))
        )
        stored_bytes += parts[-1][1].nbytes
        check_decompressed_size(stored_bytes, file_bytes)
    return build_volume(grid, metadata, *map(np.concatenate, zip(*parts, strict=True)))


def iter_slabs(volume: Volume, box: IndexBox | None) -> Iterator[NDArray[np.float32]]:
    """Yield the values inside `box` as slabs, in ascending x."""
    return (volume.to_dense(slab) for slab in _iter_slab_boxes(box))


def compute_stored_box(volume: Volume) -> IndexBox | None:
    """Return the box of the voxels that are active or differ from the background, such as a level set's interior."""
    differs = volume.values != np.asarray(volume.background, np.float32)
    return replace(volume, active=volume.active | differs.any(axis=tuple(range(4, differs.ndim)))).index_box()


def get_array_shape(volume: Volume, box: IndexBox | None) -> Shape:
    shape = (*(get_box_shape(box) if box else (0, 0, 0)), *volume.values.shape[4:])
    check_shape(shape)
    return shape


def fit_to_array(grid: GridInfo, metadata: Mapping[str, Any], volume: Volume) -> tuple[IndexBox | None, dict[str, Any]]:
    """Return the box of `volume` that spans the array `grid`, and the metadata updates: none on the same lattice."""
    old, new = _get_world_from_index(metadata), volume.world_from_index
    if is_same_lattice(old, new):
        return grid.domain, {}
    box = grid.domain and compute_exact_box(grid.domain, old, new)
    changes: dict[str, Any] = {"world_from_index": new.tolist()}
    if "voxel_size" in metadata:
        size = volume.voxel_size.tolist()
        changes["voxel_size"] = size[0] if np.ndim(metadata["voxel_size"]) == 0 and len(set(size)) == 1 else size
    if box and ("first_index" in metadata or any(box[0])):
        changes["first_index"] = list(box[0])
    return box, changes


def choose_array_box(volume: Volume, arrays: Iterable[tuple[GridInfo, Mapping[str, Any]]]) -> IndexBox | None:
    """Return the box for a new array: the first domain in `arrays` that contains `volume`, else its stored box."""
    stored_box = compute_stored_box(volume)
    for grid, metadata in arrays:
        if grid.domain and np.linalg.det(_get_world_from_index(metadata)):
            box = compute_covering_box(grid.domain, _get_world_from_index(metadata), volume.world_from_index)
            contains_volume = (
                stored_box is None
                or (np.less_equal(box[0], stored_box[0]) & np.less_equal(stored_box[1], box[1])).all()
            )
            if contains_volume and max(get_box_shape(box)) <= 4 * max(get_box_shape(grid.domain)):
                return box
    return stored_box


def crop_and_reindex(volume: Volume, box: IndexBox) -> Volume:
    """Return the voxels inside `box`, in an index space whose origin is the minimum corner of `box`."""
    if not any(box[0]):
        return volume
    background, shape = np.array(volume.background, np.float32, ndmin=1), get_box_shape(box)
    parts = []
    for low, high in _iter_slab_boxes(((0, 0, 0), (shape[0] - 1, shape[1] - 1, shape[2] - 1))):
        first, last = (tuple(np.add(corner, box[0]).tolist()) for corner in (low, high))
        parts.append(_slab_to_bricks(volume.to_dense((first, last)), low, background))
    origins, values, active = map(np.concatenate, zip(*parts, strict=True))
    world_from_index = volume.world_from_index.copy()
    world_from_index[:3, 3] += world_from_index[:3, :3] @ box[0]
    return replace(volume, origins=origins, values=values, active=active, world_from_index=world_from_index)


def _iter_slab_boxes(box: IndexBox | None) -> Iterator[IndexBox]:
    if box is not None:
        low, high = box
        for x in range(low[0] // BRICK_SIZE * BRICK_SIZE, high[0] + 1, BRICK_SIZE):
            yield (max(x, low[0]), low[1], low[2]), (min(x + BRICK_SIZE - 1, high[0]), high[1], high[2])


def _slab_to_bricks(
    slab: NDArray[Any], low: tuple[int, int, int], background: NDArray[np.float32]
) -> tuple[Any, Any, Any]:
    padding = np.mod(low, BRICK_SIZE)
    counts = -(-(padding + slab.shape[:3]) // BRICK_SIZE)
    padded = np.full((*counts * BRICK_SIZE, *slab.shape[3:]), background, np.float32)
    padded[tuple(map(slice, padding, padding + slab.shape[:3], strict=True))] = slab
    split = padded.reshape(counts[0], BRICK_SIZE, counts[1], BRICK_SIZE, counts[2], BRICK_SIZE, *slab.shape[3:])
    bricks = np.moveaxis(split, (2, 4), (1, 2))
    active = (bricks != background).any(axis=6) if slab.ndim == 4 else bricks != background[0]
    is_occupied = active.any(axis=(3, 4, 5))
    return (
        (np.argwhere(is_occupied) * BRICK_SIZE + low - padding).astype(np.int32),
        bricks[is_occupied],
        active[is_occupied],
    )


def _get_background(grid: GridInfo, metadata: Mapping[str, Any]) -> NDArray[np.float32]:
    return np.full(grid.components, metadata.get("background", 0), np.float32)


def _get_world_from_index(metadata: Mapping[str, Any]) -> NDArray[np.float64]:
    if "world_from_index" in metadata:
        return np.array(metadata["world_from_index"], np.float64)
    return np.diag([*np.full(3, metadata.get("voxel_size", 1), np.float64), 1.0])
