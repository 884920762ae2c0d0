"""What a VDB's metadata says about its grids and its producer, including Mantaflow's domain."""

import struct
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import (
    GridClass,
    GridInfo,
    compute_covering_box,
    compute_spatial_info,
)
from vfx_stylize.caches.vdb.archive import (
    Archive,
    GridRecord,
)
from vfx_stylize.caches.vdb.metadata import (
    GRID_CLASS_NAMES,
    UP_AXIS_KEY,
    Metadata,
    get_int64,
    get_string,
    get_vec3i,
    make_vec3i_entry,
)
from vfx_stylize.fields.volume import IndexBox

MANTAFLOW_RESOLUTION_KEY = b"file_base_resolution"
MANTAFLOW_VOXEL_SIZE_KEY = b"file_voxel_size"


def describe_grid(record: GridRecord, tree_owner: GridRecord, file_metadata: Metadata) -> GridInfo:
    """`tree_owner` is the record itself unless that is an instance, for which OpenVDB writes no statistics."""
    storage, transform_error = tree_owner.storage, record.transform.get_read_only_reason()
    index_box = _get_index_box(tree_owner.metadata)
    spatial_info: dict[str, Any] = {"index_box": index_box}
    if not transform_error:
        spatial_info = compute_spatial_info(record.transform.to_matrix(), index_box)
    half_type = "half" if storage.component_count == 1 else "vec3h"
    return GridInfo(
        name=record.name,
        value_type=half_type if storage.saved_as_half else storage.value_type,
        components=storage.component_count,
        grid_class=_get_grid_class(record.metadata),
        refusal=storage.get_read_only_reason() or transform_error,
        voxel_count=get_int64(tree_owner.metadata, b"file_voxel_count"),
        domain=None if _is_created_by(file_metadata, "houdini") else _get_mantaflow_domain(record.metadata),
        **spatial_info,
    )


def detect_up_axis(archive: Archive) -> Literal["y", "z"] | None:
    stored = get_string(archive.metadata, UP_AXIS_KEY)
    if stored in ("y", "z"):
        return cast(Literal["y", "z"], stored)
    if _is_created_by(archive.metadata, "houdini"):
        return "y"
    # Mantaflow names no creator.
    is_mantaflow = any(MANTAFLOW_RESOLUTION_KEY in record.metadata for record in archive.records)
    return "z" if is_mantaflow or _is_created_by(archive.metadata, "blender") else None


def collect_producer_hints(archive: Archive) -> frozenset[str]:
    """Return the file's creator, and the names of all its metadata."""
    tables = archive.metadata, *(record.metadata for record in archive.records)
    hints = {get_string(archive.metadata, b"creator"), *(key.decode(errors="replace") for t in tables for key in t)}
    return frozenset(hint.lower() for hint in hints if hint)


def rescale_mantaflow_metadata(metadata: Metadata, old: NDArray[np.float64], new: NDArray[np.float64]) -> Metadata:
    """Update Mantaflow's resolution and voxel size, by which Blender sizes its arrays, from lattice `old` to `new`."""
    updated = dict(metadata)
    if domain := _get_mantaflow_domain(metadata):
        _, high = compute_covering_box(domain, old, new)
        updated[MANTAFLOW_RESOLUTION_KEY] = make_vec3i_entry(tuple(last + 1 for last in high))
    type_name, value = metadata.get(MANTAFLOW_VOXEL_SIZE_KEY, (b"", b""))
    if (type_name, len(value)) == (b"float", 4):
        ratio = np.linalg.norm(new[:3, 0]) / np.linalg.norm(old[:3, 0])
        updated[MANTAFLOW_VOXEL_SIZE_KEY] = type_name, struct.pack("<f", struct.unpack("<f", value)[0] * ratio)
    return updated


def _is_created_by(file_metadata: Metadata, program: str) -> bool:
    return program in (get_string(file_metadata, b"creator") or "").lower()


def _get_grid_class(metadata: Metadata) -> GridClass:
    stored = (get_string(metadata, b"class") or "").strip().lower()
    return cast(
        GridClass, next((name for name, stored_name in GRID_CLASS_NAMES.items() if stored_name == stored), "unknown")
    )


def _get_index_box(metadata: Metadata) -> IndexBox | None:
    """Return the stored box of the active voxels, or None if it is missing or inverted, as for an empty grid."""
    low, high = get_vec3i(metadata, b"file_bbox_min"), get_vec3i(metadata, b"file_bbox_max")
    return (low, high) if low and high and np.less_equal(low, high).all() else None


def _get_mantaflow_domain(metadata: Metadata) -> IndexBox | None:
    size = get_vec3i(metadata, MANTAFLOW_RESOLUTION_KEY)
    return ((0, 0, 0), (size[0] - 1, size[1] - 1, size[2] - 1)) if size and min(size) > 0 else None
