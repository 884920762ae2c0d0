"""Conversion between a point grid's tree and `Points` in world space."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import Matrix
from vfx_stylize.caches.vdb.metadata import MetadataEntry, get_string, make_string_entry
from vfx_stylize.caches.vdb.point_attributes import GROUP_CODEC, STRING_CODEC, PointAttribute
from vfx_stylize.caches.vdb.point_tree import PointTree
from vfx_stylize.caches.vdb.stream import make_corruption_error
from vfx_stylize.fields.points import POSITION, Points, StringAttribute
from vfx_stylize.fields.volume import IndexBox

POINT_TREE_TYPE_NAME = b"Tree_ptdataidx32_5_4_3"
POSITION_KEY = POSITION.encode()
STRING_KEY_FORMAT = b"string:%d"
"""The descriptor's metadata key of a string. A point stores that number plus 1, or 0 for no string."""
POINTS_PER_VOXEL = 8
MAX_INDEX = 2**30


def decode_points(tree: PointTree, world_from_index: Matrix) -> Points:
    if not len(tree.voxels):
        return Points(np.zeros((0, 3), np.float32))
    attributes, string_attributes, group_bytes = {}, {}, []
    for key, attribute in tree.attributes.items():
        name, values = key.decode(errors="replace"), attribute.decode_values()
        if attribute.codec == GROUP_CODEC:
            group_bytes.append(values)
        elif attribute.codec == STRING_CODEC:
            string_attributes[name] = _decode_strings(tree, values)
        else:
            attributes[name] = values
    if (offsets := attributes.pop(POSITION, None)) is None or offsets.shape != tree.voxels.shape:
        raise make_corruption_error("a point grid has no vector attribute P")
    if any(bit >= 8 * len(group_bytes) for bit in tree.groups.values()):
        raise make_corruption_error("a point group has no attribute")
    groups = {key.decode(errors="replace"): group_bytes[i // 8] >> i % 8 & 1 != 0 for key, i in tree.groups.items()}
    positions = (tree.voxels + offsets) @ world_from_index[:3, :3].T + world_from_index[:3, 3]
    return Points(positions.astype(np.float32), attributes, string_attributes, groups)


def _decode_strings(tree: PointTree, numbers: NDArray[Any]) -> StringAttribute:
    used = np.unique(numbers[numbers > 0])
    table = tuple(get_string(tree.metadata, STRING_KEY_FORMAT % (number - 1)) or "" for number in used.tolist())
    return StringAttribute(table, np.where(numbers > 0, np.searchsorted(used, numbers), -1).astype(np.int32))


def edit_point_tree(
    tree: PointTree, world_from_index: Matrix, edits: Mapping[str, NDArray[Any]], domain: IndexBox | None
) -> PointTree:
    """Return `tree` with `edits`, or `tree` itself if they change nothing. Unchanged rows keep their stored bytes.

    Points do not move into the walls of a Mantaflow `domain`: Blender rejects a frame with a point beyond them.
    """
    stored, voxels, attributes = decode_points(tree, world_from_index), tree.voxels, {}
    for name, values in edits.items() if len(stored) else ():
        old = stored.positions if name == POSITION else stored.attributes.get(name)
        if old is None or old.shape != values.shape:
            attributes[_make_valid_name(name, ())] = PointAttribute.from_values(name, values)
            continue
        rows = np.asarray(((values != old) & ~(np.isnan(values) & np.isnan(old))).reshape(len(old), -1).any(axis=1))
        if not rows.any():
            continue
        attribute, changed = tree.attributes[name.encode()], values[rows]
        if name == POSITION:
            indices = _to_index_space(changed, world_from_index)
            if domain:
                # Mantaflow's particle indices count cells from the domain's corner. Its walls are one cell thick.
                old_indices = _to_index_space(old[rows], world_from_index)
                indices = indices.clip(np.minimum(old_indices, 1), np.maximum(old_indices, domain[1]))
            voxels = voxels.copy()
            voxels[rows], changed = _split_indices(indices)
        attributes[name.encode()] = attribute.with_values(changed, rows)
    return replace(tree, voxels=voxels, attributes={**tree.attributes, **attributes}) if attributes else tree


def create_point_tree(points: Points) -> tuple[PointTree, Matrix]:
    """Return a tree and its `world_from_index`."""
    world_from_index = np.diag([*[_choose_voxel_size(points.positions)] * 3, 1])
    voxels, offsets = _split_indices(_to_index_space(points.positions, world_from_index))
    attributes = {POSITION_KEY: PointAttribute.from_values(POSITION, offsets.astype(np.float32))}
    for name, values in points.attributes.items():
        attributes[_make_valid_name(name, attributes)] = PointAttribute.from_values(name, values)
    numbers = {"": 0}
    for name, strings in points.string_attributes.items():
        lookup = np.array([*(numbers.setdefault(text, len(numbers)) for text in strings.table), 0], "<u4")
        stored = lookup[strings.indices if strings.indices.ndim == 2 else strings.indices[:, None]]
        attributes[_make_valid_name(name, attributes)] = PointAttribute(
            b"uint32", STRING_CODEC, stored, stored.shape[1]
        )
    metadata: dict[bytes, MetadataEntry] = {
        STRING_KEY_FORMAT % (number - 1): make_string_entry(text) for text, number in numbers.items() if number
    }
    groups: dict[bytes, int] = {}
    for name in points.groups:
        groups[_make_valid_name(name, groups)] = len(groups)
    for index, members in enumerate(batched(points.groups.values(), 8, strict=False)):
        bits = np.packbits(np.stack(members, axis=1), axis=1, bitorder="little")
        attributes[_make_valid_name(f"__group{index}", attributes)] = PointAttribute(b"uint8", GROUP_CODEC, bits)
    return PointTree(voxels, attributes, groups, metadata), world_from_index


def _make_valid_name(name: str, used_names: Collection[bytes]) -> bytes:
    """OpenVDB refuses a file with any other character in the name of an attribute or a group."""
    valid_name = re.sub(r"[^A-Za-z0-9_|:]", "_", name).encode() or b"_"
    if valid_name in used_names:
        raise ValueError(f"{name!r} and another attribute or group would both be named {valid_name.decode()!r}")
    return valid_name


def _choose_voxel_size(positions: NDArray[Any]) -> float:
    """Return a power of two, which scales positions exactly, for about `POINTS_PER_VOXEL` without outliers."""
    sample = positions[:: 1 + len(positions) // 50_000]
    if not len(sample) or not np.isfinite(positions).all():
        return 1.0
    extents = np.sort(np.ptp(np.quantile(sample, [0.02, 0.98], axis=0), axis=0))[::-1]
    # The maximum over 1, 2 and 3 dimensions also fits points on a line or in a plane.
    size = ((extents.cumprod() * POINTS_PER_VOXEL / len(positions)) ** (1 / np.arange(1, 4))).max()
    min_size = 2 * float(np.abs(positions).max()) / MAX_INDEX
    return 2.0 ** math.ceil(math.log2(max(float(size) or 1.0, min_size)))


def _to_index_space(positions: NDArray[Any], world_from_index: Matrix) -> NDArray[np.float64]:
    return np.asarray((positions - world_from_index[:3, 3]) @ np.linalg.inv(world_from_index[:3, :3]).T)


def _split_indices(indices: NDArray[np.float64]) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Return each point's voxel, and its offset from the voxel's centre."""
    if invalid_count := int((~(np.abs(indices) <= MAX_INDEX).all(axis=1)).sum()):
        raise ValueError(f"{invalid_count:,} positions are not finite, or more than {MAX_INDEX:,} voxels away")
    voxels = np.floor(indices + 0.5)
    return voxels.astype(np.int32), indices - voxels
