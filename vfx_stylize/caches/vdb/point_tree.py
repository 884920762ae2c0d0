"""Conversion between the bytes of a point grid's tree and flat arrays.

Each leaf stores its points in voxel order. The buffers are written in passes over all leaves: the sizes of the voxel
blocks; the descriptor and the array headers; each attribute's page headers; the voxel blocks, which hold cumulative
point counts; and each attribute's data. A Blosc page holds the arrays of several leaves.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import blosc
import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.guards import check_decompressed_size
from vfx_stylize.caches.vdb.blocks import BLOSC, StorageFormat, pack_masks, unpack_masks
from vfx_stylize.caches.vdb.metadata import Metadata, pack_metadata, read_metadata
from vfx_stylize.caches.vdb.point_attributes import CONSTANT_STRIDE_FLAG, PointAttribute, get_stored_layout
from vfx_stylize.caches.vdb.stream import MAX_METADATA_ENTRIES, BinaryReader, make_corruption_error, pack_string
from vfx_stylize.caches.vdb.tree import (
    LEAF_MASK_BYTES,
    LEAF_VOXELS,
    LOWER_LEVEL,
    UPPER_LEVEL,
    EncodedTree,
    NodeLevel,
    compute_stats,
    encode_topology,
    read_topology,
    split_into_nodes,
)
from vfx_stylize.fields.volume import BRICK_SIZE

LEAF_LEVEL = NodeLevel(BRICK_SIZE, 1)
INDEX_TREE_TYPE_NAME = b"Tree_uint32_5_4_3"
"""A point tree has the topology of this tree."""
SHARED_DESCRIPTOR, HAS_EXTENSION = 1, 2
"""The bits of the byte before a descriptor."""
STRIDED, UNIFORM, PAGED = 1, 2, 8
"""The bits of an array's serialization flags."""
ARRAY_HEADER_STRUCT = struct.Struct("<QBBI")
COUNTED_HEADER_BYTES = 6
"""An array's byte count includes its flags and its length."""
UNCOMPRESSED_BLOCK = 0xFFFF
PAGE_BYTES = 1 << 20
PADDED_BYTES = 128
"""OpenVDB pads shorter data to this size before it compresses them."""


class UnsupportedPointsError(Exception):
    """A valid grid uses a feature that is not implemented. The message completes "grid NAME ..."."""


@dataclass(frozen=True, eq=False)
class PointTree:
    voxels: NDArray[np.int32]
    """(N, 3) index of each point's voxel. The attribute P is the offset from its centre."""
    attributes: Mapping[bytes, PointAttribute]
    """In the descriptor's order."""
    groups: Mapping[bytes, int] = field(default_factory=dict)
    """Each group's bit index within the group attributes."""
    metadata: Metadata = field(default_factory=dict)
    """The string table and the attributes' defaults."""


class Descriptor(NamedTuple):
    types: dict[bytes, tuple[bytes, bytes]]
    """The value type and the codec, by attribute name."""
    groups: dict[bytes, int]
    metadata: Metadata


class ArrayHeader(NamedTuple):
    byte_count: int
    flags: int
    serialization: int
    stride: int


def read_point_tree(reader: BinaryReader, compression: int, end: int) -> PointTree:
    """Decode the tree between the position of `reader` and the offset `end`."""
    topology = read_topology(reader, StorageFormat(INDEX_TREE_TYPE_NAME, compression), decode_tiles=False)
    masks, (pass_count,) = topology.leaf_masks, reader.read_struct("<H")
    if not len(masks):
        return PointTree(np.zeros((0, 3), np.int32), {})
    reader.read_bytes(2 * len(masks))
    descriptor, headers = _read_array_headers(reader, len(masks))
    if pass_count != 2 * len(descriptor.types) + 4:
        raise make_corruption_error(f"a point grid has {pass_count} passes for {len(descriptor.types)} attributes")
    pages = {name: _read_page_headers(reader, headers[name]) for name in descriptor.types}
    origins = np.concatenate(topology.leaf_origins).astype(np.int32)
    entries, voxel_counts = zip(*(_read_voxel_block(reader, mask) for mask in masks), strict=True)
    leaf_counts = [int(counts.sum()) for counts in voxel_counts]
    # A uniform array stores one value for any number of points.
    row_bytes = sum(_get_value_bytes(*types) * headers[name][0].stride for name, types in descriptor.types.items())
    check_decompressed_size(sum(leaf_counts) * (row_bytes + origins[0].nbytes), reader.size)
    attributes = {
        name: _read_attribute(reader, *types, headers[name], pages[name], leaf_counts)
        for name, types in descriptor.types.items()
    }
    if reader.position != end:
        raise make_corruption_error(f"a point grid ends at byte {reader.position}; expected {end}")
    offsets = LEAF_LEVEL.compute_entry_offsets(np.concatenate(entries)).astype(np.int32)
    voxels = origins.repeat(leaf_counts, axis=0) + offsets.repeat(np.concatenate(voxel_counts), axis=0)
    return PointTree(voxels, attributes, descriptor.groups, descriptor.metadata)


def _read_descriptor(reader: BinaryReader) -> Descriptor:
    def read_length() -> int:
        (length,) = reader.read_struct("<Q")
        if length > MAX_METADATA_ENTRIES:
            raise make_corruption_error(f"a point grid claims {length:,} attributes or groups")
        return int(length)

    types = [(reader.read_string(), reader.read_string()) for _ in range(read_length())]
    indices = {reader.read_string(): reader.read_struct("<Q")[0] for _ in types}
    groups = {reader.read_string(): reader.read_struct("<Q")[0] for _ in range(read_length())}
    if sorted(indices.values()) != list(range(len(types))):
        raise make_corruption_error("a point grid's attributes have duplicate names or invalid indices")
    names = sorted(indices, key=indices.__getitem__)
    return Descriptor(dict(zip(names, types, strict=True)), groups, read_metadata(reader))


def _read_array_headers(reader: BinaryReader, leaf_count: int) -> tuple[Descriptor, dict[bytes, list[ArrayHeader]]]:
    """Return the descriptor, and by attribute name the header of each leaf's array."""
    (flags,) = reader.read_struct("<B")
    descriptor = _read_descriptor(reader)
    if flags & HAS_EXTENSION:
        reader.read_bytes(*reader.read_struct("<Q"))
    if not flags & SHARED_DESCRIPTOR:
        raise UnsupportedPointsError("has other attributes in each leaf")
    headers: dict[bytes, list[ArrayHeader]] = {name: [] for name in descriptor.types}
    for _ in range(leaf_count):
        for name, arrays in headers.items():
            byte_count, flags, serialization, _ = reader.read_struct(ARRAY_HEADER_STRUCT.format)
            (stride,) = reader.read_struct("<I") if serialization & STRIDED else (1,)
            if byte_count <= COUNTED_HEADER_BYTES or not stride or serialization >= 2 * PAGED:
                raise make_corruption_error(f"the point attribute {name[:40]!r} has an invalid array header")
            arrays.append(ArrayHeader(byte_count - COUNTED_HEADER_BYTES, flags, serialization, stride))
            if not flags & CONSTANT_STRIDE_FLAG or stride != arrays[0].stride:
                raise UnsupportedPointsError(f"has the variable-length attribute {name.decode(errors='replace')!r}")
    return descriptor, headers


def _get_value_bytes(value_type: bytes, codec: bytes) -> int:
    if not (layout := get_stored_layout(value_type, codec)):
        name = (value_type[:40] + b"_" + codec[:40]).decode(errors="replace")
        raise UnsupportedPointsError(f"has an attribute of the unknown type {name!r}")
    return layout[0].itemsize * layout[1]


def _read_page_headers(reader: BinaryReader, arrays: Sequence[ArrayHeader]) -> list[tuple[int, int]]:
    """Return each page's stored size, which is negative if it is uncompressed, and its decompressed size."""
    pages, remaining = [], sum(array.byte_count for array in arrays if array.serialization & PAGED)
    check_decompressed_size(remaining, reader.size)
    while remaining:
        (stored_size,) = reader.read_struct("<i")
        (size,) = reader.read_struct("<i") if stored_size > 0 else (-stored_size,)
        if not 0 < size <= remaining:
            raise make_corruption_error(f"a page of point data has {size} bytes; expected 1 to {remaining}")
        pages.append((stored_size, size))
        remaining -= size
    return pages


def _decompress_chunk(chunk: bytes, size: int) -> bytes:
    sizes = struct.unpack_from("<I4xI", chunk, 4) if len(chunk) >= 16 else None
    if sizes not in ((size, len(chunk)), (max(size, PADDED_BYTES), len(chunk))):
        raise make_corruption_error(f"compressed point data has the wrong size; expected {size} bytes")
    try:
        return bytes(blosc.decompress(chunk)[:size])
    except blosc.blosc_extension.error:
        raise make_corruption_error("compressed point data cannot be decoded") from None


def _read_voxel_block(reader: BinaryReader, mask: NDArray[np.uint8]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Return the indices of a leaf's occupied voxels, and their point counts."""
    stored_mask, size = reader.read_struct(f"<{LEAF_MASK_BYTES}sH")
    if size == UNCOMPRESSED_BLOCK:
        block = reader.read_bytes(4 * LEAF_VOXELS)
    else:
        block = _decompress_chunk(reader.read_bytes(size), 4 * LEAF_VOXELS)
    counts = np.diff(np.frombuffer(block, "<u4").astype(np.int64), prepend=0)
    if stored_mask != mask.tobytes() or counts.min() < 0:
        raise make_corruption_error("a leaf of points has decreasing offsets, or a mask unlike its node's")
    entries = np.flatnonzero(counts)
    if not unpack_masks(mask)[entries].all():
        raise UnsupportedPointsError("has points in inactive voxels")
    return entries, counts[entries]


def _read_attribute(
    reader: BinaryReader,
    value_type: bytes,
    codec: bytes,
    arrays: Sequence[ArrayHeader],
    pages: Sequence[tuple[int, int]],
    leaf_counts: Sequence[int],
) -> PointAttribute:
    layout, stride = get_stored_layout(value_type, codec), arrays[0].stride
    assert layout
    value_bytes, page_sizes = _get_value_bytes(value_type, codec), iter(pages)
    page, stored = memoryview(b""), bytearray()
    for array, count in zip(arrays, leaf_counts, strict=True):
        size, is_uniform = count * stride * value_bytes, array.serialization & UNIFORM
        if array.serialization & PAGED:
            if not page:
                stored_size, page_size = next(page_sizes)
                chunk = reader.read_bytes(abs(stored_size))
                page = memoryview(_decompress_chunk(chunk, page_size) if stored_size > 0 else chunk)
            data, page = bytes(page[: array.byte_count]), page[array.byte_count :]
        else:
            is_compressed = not is_uniform and reader.read_struct("<?")[0]
            data = reader.read_bytes(array.byte_count)
            data = _decompress_chunk(data, size) if is_compressed else data
        expected_size = value_bytes if is_uniform else size
        if count and len(data) != expected_size:
            raise make_corruption_error(f"a point attribute has {len(data)} bytes in a leaf; expected {expected_size}")
        stored += data * (count * stride) if is_uniform else data[:size]
    rows = np.frombuffer(stored, layout[0]).reshape(-1, stride * layout[1])
    return PointAttribute(value_type, codec, rows, stride, arrays[0].flags)


def encode_point_tree(tree: PointTree, compression: int) -> EncodedTree:
    """Sort the points into their voxels, keeping their order within each, and encode them."""
    storage, use_blosc = StorageFormat(INDEX_TREE_TYPE_NAME, compression), bool(compression & BLOSC)
    entries = LEAF_LEVEL.compute_entry_indices(tree.voxels)
    lower, upper = (level.compute_entry_indices(tree.voxels) for level in (LOWER_LEVEL, UPPER_LEVEL))
    within_root = (upper.astype(np.int64) * LOWER_LEVEL.entry_count + lower) * LEAF_VOXELS + entries
    order = np.lexsort((within_root, *(tree.voxels // UPPER_LEVEL.width).T[::-1]))
    voxels, entries = tree.voxels[order], entries[order]
    leaves = split_into_nodes(voxels, BRICK_SIZE)
    origins = voxels[[leaf.start for leaf in leaves]] // BRICK_SIZE * BRICK_SIZE
    masks, block_sizes, blocks = np.zeros((len(leaves), LEAF_MASK_BYTES), np.uint8), [], []
    for mask, leaf in zip(masks, leaves, strict=True):
        counts = np.bincount(entries[leaf], minlength=LEAF_VOXELS)
        mask[:], block = pack_masks(counts > 0), counts.cumsum().astype("<u4").tobytes()
        chunk = _compress_chunk(block, 4) if use_blosc else None
        block_sizes.append(struct.pack("<H", len(chunk) if chunk else UNCOMPRESSED_BLOCK))
        blocks += [mask.tobytes(), block_sizes[-1], chunk or block]
    topology = b"".join(encode_topology(origins, masks, storage, np.zeros(1, "<u4")))
    stats = compute_stats(origins, masks, storage)
    if not leaves:
        return EncodedTree([topology], [struct.pack("<H", 0)], stats)
    page_headers, data = [], []
    for attribute in tree.attributes.values():
        for page_header, page in _encode_attribute(attribute.stored[order], leaves, use_blosc):
            page_headers.append(page_header)
            data.append(page)
    start = [struct.pack("<H", 2 * len(tree.attributes) + 4), *block_sizes, _pack_descriptor(tree)]
    headers = [_pack_array_header(each, leaf, use_blosc) for leaf in leaves for each in tree.attributes.values()]
    return EncodedTree([topology], [b"".join([*start, *headers, *page_headers, *blocks]), *data], stats)


def _compress_chunk(data: bytes, item_size: int) -> bytes | None:
    if len(data) < PADDED_BYTES:
        return None
    chunk: bytes = blosc.compress(data, item_size, 9, blosc.SHUFFLE, "lz4")
    return chunk if len(chunk) < len(data) else None


def _pack_descriptor(tree: PointTree) -> bytes:
    def pack_indices(indices: Mapping[bytes, int]) -> bytes:
        return b"".join(pack_string(name) + struct.pack("<Q", index) for name, index in sorted(indices.items()))

    parts = [
        struct.pack("<BQ", SHARED_DESCRIPTOR, len(tree.attributes)),
        *(pack_string(each.value_type) + pack_string(each.codec) for each in tree.attributes.values()),
        pack_indices({name: index for index, name in enumerate(tree.attributes)}),
        struct.pack("<Q", len(tree.groups)),
        pack_indices(tree.groups),
        pack_metadata(tree.metadata),
    ]
    return b"".join(parts)


def _pack_array_header(attribute: PointAttribute, leaf: slice, use_blosc: bool) -> bytes:
    is_strided, rows = attribute.stride > 1, attribute.stored[leaf]
    serialization = PAGED * use_blosc | STRIDED * is_strided
    header = ARRAY_HEADER_STRUCT.pack(rows.nbytes + COUNTED_HEADER_BYTES, attribute.flags, serialization, len(rows))
    return header + struct.pack("<I", attribute.stride) * is_strided


def _encode_attribute(rows: NDArray[np.generic], leaves: list[slice], use_blosc: bool) -> Iterator[tuple[bytes, bytes]]:
    """Yield each page's header and data. Without Blosc there are no pages, and a zero byte precedes each array."""
    if not use_blosc:
        yield from ((b"", b"\0" + rows[leaf].tobytes()) for leaf in leaves)
        return
    starts = np.array([leaf.start for leaf in leaves])
    _, first_leaves = np.unique(starts * rows[0].nbytes // PAGE_BYTES, return_index=True)
    for start, stop in pairwise([*starts[first_leaves].tolist(), len(rows)]):
        page = rows[start:stop].tobytes()
        chunk = _compress_chunk(page, rows.itemsize)
        yield (struct.pack("<2i", len(chunk), len(page)), chunk) if chunk else (struct.pack("<i", -len(page)), page)
