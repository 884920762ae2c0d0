"""New VDB files, streams and grids.

They use format 224, the newest that Houdini, Blender and the renderers all read without a warning.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, cast

import numpy as np

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.cache import (
    CacheContents,
    GridClass,
)
from vfx_stylize.caches.vdb.archive import (
    NAME_SEPARATOR,
    Archive,
    GridRecord,
    Header,
    make_transform,
    regenerate_uuid,
    serialize_archive,
)
from vfx_stylize.caches.vdb.blocks import ACTIVE_ONLY, BLOSC, ZLIB, StorageFormat
from vfx_stylize.caches.vdb.metadata import (
    GRID_CLASS_NAMES,
    UP_AXIS_KEY,
    Metadata,
    add_provenance,
    make_string_entry,
)
from vfx_stylize.caches.vdb.point_tree import encode_point_tree
from vfx_stylize.caches.vdb.points import POINT_TREE_TYPE_NAME, create_point_tree
from vfx_stylize.caches.vdb.stream import VdbError, translate_vdb_errors
from vfx_stylize.caches.vdb.tree import encode_tree
from vfx_stylize.fields.points import Points
from vfx_stylize.fields.volume import Volume

TREE_TYPE_NAMES = {(): b"Tree_float_5_4_3", (1,): b"Tree_float_5_4_3", (3,): b"Tree_vec3s_5_4_3"}
"""Keyed by the shape of one voxel's value."""
MOTION_GRID_PATTERN = re.compile(r"(.*[_.])?(v|vel|velocity|displacement|offset)([_.].*|\d+)?", re.IGNORECASE)
"""Matches the names of grids of world-space vectors. Other vector grids, such as colours, are transform-invariant."""

POINT_GRID_NAME = "points"


def encode_vdb(
    grids: Sequence[tuple[str, Volume]],
    *,
    provenance: str | None = None,
    stream: bool = False,
    classes: Sequence[GridClass] | None = None,
    up_axis: Literal["y", "z"] | None = None,
) -> bytes:
    """Encode named volumes as a file, or as a stream for Houdini geometry.

    `classes` has one entry for each grid; by default scalar grids are fog. A staggered volume is always marked
    staggered.
    """
    with translate_vdb_errors(Path("new VDB")):
        return b"".join(_serialize_new_archive(grids, provenance, stream, classes, up_axis))


def write_vdb(
    path: str | os.PathLike[str],
    grids: Sequence[tuple[str, Volume]],
    *,
    provenance: str | None = None,
    classes: Sequence[GridClass] | None = None,
    up_axis: Literal["y", "z"] | None = None,
    points: Points | None = None,
) -> None:
    """Atomically write the result of `encode_vdb` to `path`, with `points` as a last grid."""
    with translate_vdb_errors(Path(path)):
        chunks = _serialize_new_archive(grids, provenance, False, classes, up_axis, points)
    with atomic_path(Path(path)) as partial, partial.open("wb") as file:
        file.writelines(chunks)


def write_contents(path: Path, contents: CacheContents) -> None:
    write_vdb(
        path,
        [(grid.name, volume) for grid, volume in contents.grids],
        provenance=contents.provenance,
        classes=[grid.grid_class for grid, _ in contents.grids],
        up_axis=contents.up_axis,
        points=contents.points,
    )


def _serialize_new_archive(
    grids: Sequence[tuple[str, Volume]],
    provenance: str | None,
    stream: bool,
    classes: Sequence[GridClass] | None,
    up_axis: str | None,
    points: Points | None = None,
) -> Iterator[bytes]:
    if grids and (not points or (points.attached_mask is not None and points.attached_mask.all())):
        points = None  # The points of a mesh beside the volumes are no particles.
    unique_names = list(_make_unique_names([name for name, _ in grids] + [POINT_GRID_NAME] * (points is not None)))
    records = [
        create_grid_record(unique_names[index], *grid, classes[index] if classes else None, provenance)
        for index, grid in enumerate(grids)
    ]
    if points is not None:
        records.append(_create_point_record(unique_names[-1], points, provenance))
    metadata: Metadata = {b"creator": make_string_entry("vfx-stylize")}
    if up_axis:
        metadata = {**metadata, UP_AXIS_KEY: make_string_entry(up_axis)}
    if not records:
        metadata = add_provenance(metadata, provenance)
    archive = Archive(Header(224, 8, 0, not stream, bytes(36)), metadata, records)
    return cast(Iterator[bytes], serialize_archive(regenerate_uuid(archive)))


def _make_unique_names(names: list[str]) -> Iterator[bytes]:
    totals, seen = Counter(names), Counter[str]()
    for name in names:
        suffix = b"" if name and totals[name] == 1 else NAME_SEPARATOR + b"%d" % seen[name]
        seen[name] += 1
        yield make_string_entry(name)[1] + suffix


def create_grid_record(
    unique_name: bytes,
    name: str,
    volume: Volume,
    grid_class: GridClass | None,
    provenance: str | None,
    *,
    use_blosc: bool = True,
) -> GridRecord:
    value_shape = volume.values.shape[4:]
    if value_shape not in TREE_TYPE_NAMES:
        cause = f'cannot hold "{name}", which has {np.prod(value_shape)} components'
        raise VdbError(cause, "Split it into grids of one or three components")
    storage = StorageFormat(TREE_TYPE_NAMES[value_shape], (BLOSC if use_blosc else ZLIB) | ACTIVE_ONLY)
    tree = encode_tree(volume, storage, np.full(storage.component_count, volume.background, storage.full_dtype))
    default_class: GridClass = "fog" if storage.component_count == 1 else "unknown"
    grid_class = "staggered" if volume.staggered else grid_class or default_class
    metadata = {
        b"class": make_string_entry(GRID_CLASS_NAMES[grid_class]),
        **tree.stats,
        b"file_compression": make_string_entry(f"{'blosc' if use_blosc else 'zip'} + active values"),
        b"name": make_string_entry(name),
    }
    if storage.component_count == 3:
        # Tells Houdini whether to rotate and scale the vectors when the grid is transformed.
        is_contravariant = volume.staggered or MOTION_GRID_PATTERN.fullmatch(name)
        metadata[b"vector_type"] = make_string_entry("contravariant relative" if is_contravariant else "invariant")
        metadata[b"is_local_space"] = (b"bool", b"\0")
    transform = make_transform(volume.world_from_index)
    return GridRecord(
        unique_name, b"", storage, add_provenance(metadata, provenance), transform, tree.topology, tree.buffers
    )


def _create_point_record(unique_name: bytes, points: Points, provenance: str | None) -> GridRecord:
    storage = StorageFormat(POINT_TREE_TYPE_NAME, BLOSC | ACTIVE_ONLY)
    point_tree, world_from_index = create_point_tree(points)
    tree, transform = encode_point_tree(point_tree, storage.compression), make_transform(world_from_index)
    metadata = add_provenance({**tree.stats, b"name": make_string_entry(POINT_GRID_NAME)}, provenance)
    return GridRecord(unique_name, b"", storage, metadata, transform, tree.topology, tree.buffers)
