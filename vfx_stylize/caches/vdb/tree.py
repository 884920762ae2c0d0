"""Conversion between the bytes of a grid's tree and bricks.

A standard tree has a root, upper nodes, lower nodes and leaves. The z index varies fastest in each node.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.vdb.blocks import (
    CODE_BACKGROUND,
    StorageFormat,
    ValueBlock,
    decode_blocks,
    encode_blocks,
    pack_masks,
    scan_blocks,
    unpack_masks,
)
from vfx_stylize.caches.vdb.metadata import Metadata, make_int64_entry, make_vec3i_entry
from vfx_stylize.caches.vdb.stream import MAX_LEAVES, MAX_TILE_BRICKS, BinaryReader, VdbError, make_corruption_error
from vfx_stylize.fields.volume import BRICK_SHAPE, BRICK_SIZE, Volume

LEAF_VOXELS = BRICK_SIZE**3
LEAF_MASK_BYTES = LEAF_VOXELS // 8
LEAF_BATCH_SIZE = 256
"""Large enough to amortise NumPy's call overhead, small enough that temporaries stay in the CPU cache."""

# These leaves hold their mask, their origin and, for a bool, one bit a voxel; they have no value block.
FIXED_LEAF_BYTES = {"mask": LEAF_MASK_BYTES + 12, "bool": 2 * LEAF_MASK_BYTES + 12}

INT32_LIMITS = np.iinfo(np.int32)


class NodeLevel(NamedTuple):
    """The dimensions of one level of internal nodes."""

    entries_per_axis: int
    entry_width: int
    """Voxels along an axis of one entry."""

    @property
    def entry_count(self) -> int:
        return self.entries_per_axis**3

    @property
    def width(self) -> int:
        return self.entries_per_axis * self.entry_width

    def compute_entry_offsets(self, entries: NDArray[np.intp]) -> NDArray[np.int64]:
        """Return the (N, 3) voxel offset of each of `entries` from its node's origin."""
        return np.stack(np.unravel_index(entries, (self.entries_per_axis,) * 3), axis=-1) * self.entry_width

    def compute_entry_indices(self, indices: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return the (N,) index, within its node, of the entry that contains each voxel."""
        x, y, z = (indices % self.width // self.entry_width).T
        return np.asarray((x * self.entries_per_axis + y) * self.entries_per_axis + z)


LOWER_LEVEL = NodeLevel(16, BRICK_SIZE)
UPPER_LEVEL = NodeLevel(32, LOWER_LEVEL.width)


class Tiles(NamedTuple):
    """Constant-valued cubes of equal width."""

    width: int
    origins: NDArray[np.int64]
    values: NDArray[np.float32]
    active: NDArray[np.bool_]


@dataclass
class Topology:
    background: NDArray[Any]
    """(components,) at the grid's full precision."""
    leaf_origins: list[NDArray[np.int64]] = field(default_factory=list)
    leaf_mask_bytes: bytearray = field(default_factory=bytearray)
    tiles: list[Tiles] = field(default_factory=list)
    """The tiles that are active or differ from the background, such as a level set's interior."""
    tile_brick_count: int = 0

    @property
    def leaf_masks(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.leaf_mask_bytes, np.uint8).reshape(-1, LEAF_MASK_BYTES)


def read_background(reader: BinaryReader, storage: StorageFormat) -> NDArray[Any]:
    """Read the buffer count and the background value at the start of a tree."""
    if reader.read_struct("<i") != (1,):
        raise make_corruption_error("a tree's buffer count is not 1")
    return np.frombuffer(reader.read_bytes(storage.component_count * storage.full_dtype.itemsize), storage.full_dtype)


def read_topology(reader: BinaryReader, storage: StorageFormat, *, decode_tiles: bool) -> Topology:
    """Read the leaf origins and masks. Without `decode_tiles`, no value is decoded, so any known type is allowed."""
    return _TopologyReader(reader, storage, decode_tiles).read_root()


class _TopologyReader:
    def __init__(self, reader: BinaryReader, storage: StorageFormat, decode_tiles: bool) -> None:
        self.reader, self.storage, self.decode_tiles = reader, storage, decode_tiles
        self.topology = Topology(read_background(reader, storage))

    def read_root(self) -> Topology:
        tile_count, child_count = (self.reader.read_count("root entries", MAX_LEAVES) for _ in range(2))
        value_field = ("value", self.storage.full_dtype, (self.storage.component_count,))
        layout = np.dtype([("origin", "<i4", 3), value_field, ("on", "u1")])
        tiles = np.frombuffer(self.reader.read_bytes(tile_count * layout.itemsize), layout)
        children = []
        for _ in range(child_count):
            children.append(self.reader.read_struct("<3i"))
            self._read_upper_node(np.array(children[-1], np.int64))
        origins = np.array([*tiles["origin"].tolist(), *children], np.int64).reshape(-1, 3)
        # OpenVDB reads leaves in the sorted order of the root's children, whatever order the topology has.
        has_duplicates = len(np.unique(origins, axis=0)) < len(origins)
        if (origins % UPPER_LEVEL.width).any() or has_duplicates or children != sorted(children):
            raise make_corruption_error("a tree's root entries are misaligned, duplicated or unsorted")
        if self.decode_tiles:
            values, active = tiles["value"].astype(np.float32), tiles["on"] != 0
            kept = active | self._differs_from_background(values)
            self._add_tiles(Tiles(UPPER_LEVEL.width, origins[:tile_count][kept], values[kept], active[kept]))
        return self.topology

    def _read_upper_node(self, origin: NDArray[np.int64]) -> None:
        for lower_origin in self._read_node(UPPER_LEVEL, origin):
            leaf_origins = self._read_node(LOWER_LEVEL, lower_origin)
            self.topology.leaf_origins.append(leaf_origins)
            self.topology.leaf_mask_bytes += self.reader.read_bytes(len(leaf_origins) * LEAF_MASK_BYTES)
            if len(self.topology.leaf_mask_bytes) > MAX_LEAVES * LEAF_MASK_BYTES:
                raise VdbError(f"has a grid of more than {MAX_LEAVES:,} leaves", "Crop or resample the cache")

    def _read_node(self, level: NodeLevel, origin: NDArray[np.int64]) -> NDArray[np.int64]:
        """Read one internal node, and return the origins of its children."""
        masks = np.frombuffer(self.reader.read_bytes(level.entry_count // 4), np.uint8).reshape(2, -1)
        is_child, active = unpack_masks(masks)
        [block] = scan_blocks(self.reader, self.storage, masks[1:], is_leaf=False)
        if self.decode_tiles and (block.code != CODE_BACKGROUND or block.data):
            self._add_tiles(self._decode_node_tiles(level, origin, block, is_child, active))
        return origin + level.compute_entry_offsets(np.flatnonzero(is_child))

    def _decode_node_tiles(
        self,
        level: NodeLevel,
        origin: NDArray[np.int64],
        block: ValueBlock,
        is_child: NDArray[np.bool_],
        active: NDArray[np.bool_],
    ) -> Tiles:
        values = np.empty((level.entry_count, self.storage.component_count), np.float32)
        decode_blocks([block], self.storage, active[None], self.topology.background, values[None])
        kept = np.flatnonzero((active | self._differs_from_background(values)) & ~is_child)
        return Tiles(level.entry_width, origin + level.compute_entry_offsets(kept), values[kept], active[kept])

    def _differs_from_background(self, values: NDArray[np.float32]) -> NDArray[np.bool_]:
        background = self.topology.background
        is_equal = (values == background.astype(np.float32)) | (values == background.astype(self.storage.stored_dtype))
        return np.asarray(~(is_equal | (np.isnan(values) & np.isnan(background))).all(axis=1))

    def _add_tiles(self, tiles: Tiles) -> None:
        if not len(tiles.origins):
            return
        self.topology.tiles.append(tiles)
        self.topology.tile_brick_count += len(tiles.origins) * (tiles.width // BRICK_SIZE) ** 3
        limit = MAX_TILE_BRICKS // self.storage.component_count
        if self.topology.tile_brick_count > limit:
            cause = f"has a grid whose constant tiles cover more than {limit * BRICK_SIZE**3:,} voxels"
            raise VdbError(cause, "Clip the grid to the region of interest, or resample it")


def skip_tree(reader: BinaryReader, storage: StorageFormat) -> int:
    """Skip a tree, and return the offset of its leaf buffers."""
    masks = read_topology(reader, storage, decode_tiles=False).leaf_masks
    buffers = reader.position
    if storage.value_type in FIXED_LEAF_BYTES:
        reader.seek(buffers + len(masks) * FIXED_LEAF_BYTES[storage.value_type])
    else:
        for _ in scan_blocks(reader, storage, masks, is_leaf=True):
            pass
    return buffers


# NaN and infinity are preserved; NumPy would warn when it casts some of them.
@np.errstate(invalid="ignore", over="ignore", under="ignore")
def read_tree(reader: BinaryReader, storage: StorageFormat, buffers: range) -> Volume:
    """Decode the tree at the position of `reader`, in index space. Tiles become bricks, which follow the leaves."""
    topology = read_topology(reader, storage, decode_tiles=True)
    masks = topology.leaf_masks
    if reader.position != buffers.start or len(masks) * LEAF_MASK_BYTES > len(buffers):
        raise make_corruption_error("a tree does not match its offsets")
    values = np.empty((len(masks) + topology.tile_brick_count, LEAF_VOXELS, storage.component_count), np.float32)
    active = np.empty(values.shape[:2], np.bool_)
    for start in range(0, len(masks), LEAF_BATCH_SIZE):
        batch = slice(start, min(start + LEAF_BATCH_SIZE, len(masks)))
        active[batch] = unpack_masks(masks[batch])
        blocks = list(scan_blocks(reader, storage, masks[batch], is_leaf=True))
        decode_blocks(blocks, storage, active[batch], topology.background, values[batch])
    if reader.position != buffers.stop:
        raise make_corruption_error(f"a grid ends at byte {reader.position}; expected {buffers.stop}")
    tile_origins = _expand_tiles(topology.tiles, values[len(masks) :], active[len(masks) :])
    origins = np.concatenate([np.empty((0, 3), np.int32), *topology.leaf_origins, *tile_origins]).astype(np.int32)
    background = topology.background.astype(np.float32).tolist()
    is_vector = storage.component_count > 1
    return Volume(
        origins,
        values.reshape(len(values), *BRICK_SHAPE, *[storage.component_count] * is_vector),
        active.reshape(len(active), *BRICK_SHAPE),
        background=tuple(background) if is_vector else background[0],
    )


def _expand_tiles(
    groups: list[Tiles], values: NDArray[np.float32], active: NDArray[np.bool_]
) -> list[NDArray[np.int64]]:
    """Fill `values` and `active` for the bricks that the tiles cover, and return the origins of those bricks."""
    origins, start = [], 0
    for tiles in groups:
        bricks = NodeLevel(tiles.width // BRICK_SIZE, BRICK_SIZE)
        offsets = bricks.compute_entry_offsets(np.arange(bricks.entry_count))
        origins.append((tiles.origins[:, None] + offsets).reshape(-1, 3))
        batch = slice(start, start + len(origins[-1]))
        values[batch] = tiles.values.repeat(bricks.entry_count, axis=0)[:, None]
        active[batch] = tiles.active.repeat(bricks.entry_count)[:, None]
        start = batch.stop
    return origins


class EncodedTree(NamedTuple):
    topology: list[bytes]
    buffers: list[bytes]
    stats: Metadata


@np.errstate(invalid="ignore", over="ignore", under="ignore")
def encode_tree(volume: Volume, storage: StorageFormat, background: NDArray[Any]) -> EncodedTree:
    """Encode `volume`, omitting inactive bricks that equal `background`, which is (components,) at full precision."""
    order = _compute_tree_order(volume.origins)
    kept, masks, buffers = [order[:0]], [np.empty((0, LEAF_MASK_BYTES), np.uint8)], []
    for start in range(0, len(order), LEAF_BATCH_SIZE):
        batch = _encode_leaves(volume, order[start : start + LEAF_BATCH_SIZE], storage, background)
        kept.append(batch[0])
        masks.append(batch[1])
        buffers.append(batch[2])
    origins, leaf_masks = volume.origins[np.concatenate(kept)], np.concatenate(masks)
    topology = b"".join(encode_topology(origins, leaf_masks, storage, background))
    return EncodedTree([topology], buffers, compute_stats(origins, leaf_masks, storage))


def _compute_tree_order(origins: NDArray[np.int32]) -> NDArray[np.intp]:
    x, y, z = (origins // UPPER_LEVEL.width).T
    lower, upper = LOWER_LEVEL.compute_entry_indices(origins), UPPER_LEVEL.compute_entry_indices(origins)
    order = np.lexsort((lower, upper, z, y, x))
    if (origins % BRICK_SIZE).any() or len(split_into_nodes(origins[order], BRICK_SIZE)) != len(origins):
        raise ValueError("a volume's origins must be distinct multiples of 8")
    return order


def split_into_nodes(origins: NDArray[np.int32], width: int) -> list[slice]:
    """Return the slice of `origins`, which are in tree order, for each node of `width` voxels."""
    nodes = origins // width
    starts = (np.flatnonzero((nodes[1:] != nodes[:-1]).any(axis=1)) + 1).tolist()
    return list(map(slice, [0, *starts], [*starts, len(nodes)], strict=True)) if len(nodes) else []


def _encode_leaves(
    volume: Volume, bricks: NDArray[np.intp], storage: StorageFormat, background: NDArray[Any]
) -> tuple[NDArray[np.intp], NDArray[np.uint8], bytes]:
    """Return the indices of the non-empty `bricks`, their masks and their encoded buffers."""
    shape = (len(bricks), LEAF_VOXELS, storage.component_count)
    values = np.ascontiguousarray(volume.values[bricks], np.float32).reshape(shape)
    active = volume.active[bricks].reshape(len(bricks), LEAF_VOXELS)
    # Comparing bits makes a NaN background equal to itself.
    differs = np.zeros_like(active)
    for component, bits in enumerate(background.astype(np.float32).view(np.uint32)):
        differs |= values.view(np.uint32)[..., component] != bits
    all_stored = np.asarray((differs & ~active).any(axis=1))
    kept = all_stored | active.any(axis=1)
    if not kept.all():
        bricks, values, active, all_stored = bricks[kept], values[kept], active[kept], all_stored[kept]
    masks = pack_masks(active)
    blocks = encode_blocks(storage, values, active, all_stored)
    leaves = zip(masks.view("V64")[:, 0].tolist(), blocks, strict=True)
    return bricks, masks, b"".join([mask + block for mask, block in leaves])


def encode_topology(
    origins: NDArray[np.int32], masks: NDArray[np.uint8], storage: StorageFormat, background: NDArray[Any]
) -> Iterator[bytes]:
    upper_block = _encode_background_block(UPPER_LEVEL, storage, background)
    lower_block = _encode_background_block(LOWER_LEVEL, storage, background)
    upper_nodes = split_into_nodes(origins, UPPER_LEVEL.width)
    yield struct.pack("<i", 1) + background.tobytes() + struct.pack("<II", 0, len(upper_nodes))
    for upper in upper_nodes:
        yield struct.pack("<3i", *origins[upper.start] // UPPER_LEVEL.width * UPPER_LEVEL.width)
        yield _encode_child_mask(UPPER_LEVEL, origins[upper]) + upper_block
        for lower in split_into_nodes(origins[upper], LOWER_LEVEL.width):
            yield _encode_child_mask(LOWER_LEVEL, origins[upper][lower]) + lower_block
            yield masks[upper][lower].tobytes()


def _encode_child_mask(level: NodeLevel, origins: NDArray[np.int32]) -> bytes:
    is_child = np.zeros(level.entry_count, np.bool_)
    is_child[level.compute_entry_indices(origins)] = True
    return pack_masks(is_child).tobytes()


def _encode_background_block(level: NodeLevel, storage: StorageFormat, background: NDArray[Any]) -> bytes:
    """The active mask and the value block of a node that holds only children and background."""
    values = np.full((1, level.entry_count, storage.component_count), background, np.float32)
    [block] = encode_blocks(storage, values, np.zeros((1, level.entry_count), np.bool_), np.array([False]))
    return bytes(level.entry_count // 8) + block


def compute_stats(origins: NDArray[np.int32], masks: NDArray[np.uint8], storage: StorageFormat) -> Metadata:
    """Return the grid's statistics metadata. An empty grid gets an inverted box, as in OpenVDB."""
    rows = masks.reshape(len(masks), BRICK_SIZE, BRICK_SIZE)
    columns = np.bitwise_or.reduce(masks.view(np.uint64), axis=1)[:, None].view(np.uint8)
    occupied = (
        rows.view(np.uint64)[..., 0] != 0,
        columns != 0,
        unpack_masks(np.bitwise_or.reduce(columns, axis=1)[:, None]),
    )
    indices = [(origins[:, axis, None] + np.arange(BRICK_SIZE))[occupied[axis]] for axis in range(3)]
    value_size = storage.component_count * storage.full_dtype.itemsize
    node_bytes = sum(
        len(split_into_nodes(origins, level.width)) * level.entry_count * max(8, value_size)
        for level in (UPPER_LEVEL, LOWER_LEVEL)
    )
    return {
        b"file_bbox_max": make_vec3i_entry(tuple(axis.max(initial=INT32_LIMITS.min) for axis in indices)),
        b"file_bbox_min": make_vec3i_entry(tuple(axis.min(initial=INT32_LIMITS.max) for axis in indices)),
        b"file_mem_bytes": make_int64_entry(node_bytes + len(masks) * (LEAF_VOXELS * value_size + LEAF_MASK_BYTES)),
        b"file_voxel_count": make_int64_entry(int(np.bitwise_count(masks).sum())),
    }
