"""The structure of a VDB file: its header, and a record with a transform for each grid. Trees are not decoded."""

import struct
import uuid
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.vdb.blocks import ACTIVE_ONLY, BLOSC, ZLIB, StorageFormat
from vfx_stylize.caches.vdb.metadata import Metadata, pack_metadata, read_metadata
from vfx_stylize.caches.vdb.stream import MAX_GRIDS, BinaryReader, VdbError, make_corruption_error, pack_string
from vfx_stylize.caches.vdb.tree import skip_tree

FRUSTUM_MAP = b"NonlinearFrustumMap"
MAP_DOUBLE_COUNTS = {
    b"AffineMap": 16,
    b"UnitaryMap": 16,
    b"TranslationMap": 3,
    b"ScaleMap": 15,
    b"UniformScaleMap": 15,
    b"ScaleTranslateMap": 18,
    b"UniformScaleTranslateMap": 18,
}

MAGIC = struct.pack("<q", 0x56444220)
SUPPORTED_VERSIONS = range(222, 226)
NAME_SEPARATOR = b"\x1e"
"""Precedes the number that distinguishes unnamed grids and grids with equal names."""
HEADER_STRUCT = struct.Struct("<3I?36s")
OFFSETS_STRUCT = struct.Struct("<3q")

type Segments = list[bytes] | range
"""New bytes, or a byte range of the source file."""


@dataclass(frozen=True)
class Transform:
    map_type: bytes
    payload: bytes
    """Empty for an unknown map type, since its length is not stored."""

    def to_bytes(self) -> bytes:
        return pack_string(self.map_type) + self.payload

    def to_matrix(self) -> NDArray[np.float64]:
        numbers = np.frombuffer(self.payload, "<f8")
        if len(numbers) == 16:
            # OpenVDB's matrices act on row vectors.
            return numbers.reshape(4, 4).T.copy()
        matrix = np.eye(4)
        if b"Translat" in self.map_type:
            matrix[:3, 3], numbers = numbers[:3], numbers[3:]
        if b"Scale" in self.map_type:
            matrix[:3, :3] = np.diag(numbers[:3])
        return matrix

    def get_read_only_reason(self) -> str | None:
        if self.map_type == FRUSTUM_MAP:
            return "it has a frustum transform"
        if self.map_type not in MAP_DOUBLE_COUNTS:
            return f"it has a transform of the unknown kind {self.map_type[:40].decode(errors='replace')!r}"
        return None if _is_invertible(self.to_matrix()) else "its transform is flat or not finite"


def read_transform(reader: BinaryReader) -> Transform:
    name = reader.read_string()
    if name != FRUSTUM_MAP:
        return Transform(name, reader.read_bytes(8 * MAP_DOUBLE_COUNTS.get(name, 0)))
    box_taper_depth, second_map = reader.read_bytes(8 * 8), reader.read_string()
    if second_map not in MAP_DOUBLE_COUNTS:
        raise make_corruption_error(f"a frustum has the non-linear second map {second_map[:40]!r}")
    return Transform(
        name, box_taper_depth + pack_string(second_map) + reader.read_bytes(8 * MAP_DOUBLE_COUNTS[second_map])
    )


def make_transform(world_from_index: NDArray[np.float64]) -> Transform:
    """Return a scale map if possible: several renderers and OpenVDB's level set tools accept no other."""
    if not _is_invertible(world_from_index):
        raise VdbError(
            "cannot hold a transform that is flat or not finite", "Give each grid a finite, non-zero voxel size"
        )
    scale = np.diag(world_from_index)[:3]
    if (world_from_index[:3, :3] != np.diag(scale)).any():
        return Transform(b"AffineMap", world_from_index.T.astype("<f8").tobytes())
    numbers = np.array([world_from_index[:3, 3], scale, abs(scale), 1 / scale, 1 / scale**2, 0.5 / scale], "<f8")
    name = b"UniformScaleTranslateMap" if (scale == scale[0]).all() else b"ScaleTranslateMap"
    return Transform(name, numbers.tobytes())


def _is_invertible(matrix: NDArray[np.float64]) -> bool:
    # Kernels hold positions as float32.
    return bool((abs(matrix) < float(np.finfo(np.float32).max)).all() and np.linalg.det(matrix[:3, :3]) != 0)


class Header(NamedTuple):
    format_version: int
    library_major: int
    library_minor: int
    has_offsets: bool
    """False in a stream."""
    uuid: bytes


@dataclass(frozen=True)
class GridRecord:
    unique_name: bytes
    instance_parent: bytes
    """The unique name of the grid whose tree this one shares; empty if it is not an instance."""
    storage: StorageFormat
    metadata: Metadata
    transform: Transform
    topology: Segments
    buffers: Segments

    @property
    def name(self) -> str:
        return self.unique_name.partition(NAME_SEPARATOR)[0].decode(errors="replace")


@dataclass(frozen=True)
class Archive:
    header: Header
    metadata: Metadata
    records: Sequence[GridRecord]


def read_archive(reader: BinaryReader) -> Archive:
    if reader.read_bytes(min(len(MAGIC), reader.size)) != MAGIC:
        raise VdbError("is not a VDB file" if reader.size else "is empty", "Check the path, or write the file again")
    header = Header(*HEADER_STRUCT.unpack(reader.read_bytes(HEADER_STRUCT.size)))
    if header.format_version not in SUPPORTED_VERSIONS:
        supported = f"{SUPPORTED_VERSIONS[0]} to {SUPPORTED_VERSIONS[-1]}"
        cause = f"has VDB format {header.format_version}, and only {supported} can be read"
        raise VdbError(cause, "Save it again from a program built on OpenVDB 3 to 13")
    metadata = read_metadata(reader)
    count = reader.read_count("grids", MAX_GRIDS)
    records = [_read_record(reader, header.has_offsets, is_last=index == count - 1) for index in range(count)]
    return Archive(header, metadata, records)


def _read_record(reader: BinaryReader, has_offsets: bool, *, is_last: bool) -> GridRecord:
    unique_name, type_name, parent = reader.read_string(), reader.read_string(), reader.read_string()
    body, buffers, end = reader.read_struct(OFFSETS_STRUCT.format)
    if has_offsets and body != reader.position:
        raise make_corruption_error(f"a grid's offset is {body}; expected {reader.position}")
    storage = StorageFormat(type_name, *reader.read_struct("<I"))
    if storage.compression & ~(ZLIB | ACTIVE_ONLY | BLOSC):
        raise make_corruption_error(f"a grid has the unknown compression flags {storage.compression:#x}")
    metadata, transform = read_metadata(reader), read_transform(reader)
    topology = reader.position
    if not has_offsets:
        buffers, end = _scan_stream_offsets(reader, storage, transform, is_instance=bool(parent), is_last=is_last)
    elif parent:
        buffers = end
    if not topology <= buffers <= end:
        raise make_corruption_error("a grid's offsets are out of order")
    reader.seek(end)
    return GridRecord(unique_name, parent, storage, metadata, transform, range(topology, buffers), range(buffers, end))


def _scan_stream_offsets(
    reader: BinaryReader, storage: StorageFormat, transform: Transform, *, is_instance: bool, is_last: bool
) -> tuple[int, int]:
    """Return the offsets of a grid's leaf buffers and end by scanning it, since a stream stores no offsets."""
    if transform.payload and is_instance:
        return reader.position, reader.position
    if transform.payload and storage.is_standard_tree:
        return skip_tree(reader, storage), reader.position
    if is_last:
        return reader.size, reader.size
    reason = storage.get_read_only_reason() or transform.get_read_only_reason()
    cause = f"is a stream with a grid whose end cannot be found, as {reason}"
    raise VdbError(cause, "Save it as an ordinary .vdb file, or put that grid last")


def serialize_archive(archive: Archive) -> Iterator[bytes | range]:
    """Yield the segments of the file in order, with recomputed offsets."""
    header = archive.header
    start = MAGIC + HEADER_STRUCT.pack(*header) + pack_metadata(archive.metadata)
    start += struct.pack("<i", len(archive.records))
    yield start
    end = len(start)
    for record in archive.records:
        names = b"".join(map(pack_string, (record.unique_name, record.storage.type_name, record.instance_parent)))
        head = struct.pack("<I", record.storage.compression) + pack_metadata(record.metadata)
        head += record.transform.to_bytes()
        topology_parts, buffer_parts = _list_segments(record.topology), _list_segments(record.buffers)
        body = end + len(names) + OFFSETS_STRUCT.size
        buffers = body + len(head) + sum(map(len, topology_parts))
        end = buffers + sum(map(len, buffer_parts))
        offsets = (body, 0 if record.instance_parent else buffers, end) if header.has_offsets else (0, 0, 0)
        yield names + OFFSETS_STRUCT.pack(*offsets) + head
        yield from topology_parts + buffer_parts


def regenerate_uuid(archive: Archive) -> Archive:
    """Derive a new UUID from the content: programs reload a file when it changes, and reruns must be identical."""
    new_parts = (part for part in serialize_archive(archive) if isinstance(part, bytes))
    checksum = reduce(lambda crc, part: zlib.crc32(part, crc), new_parts, 0)
    new_uuid = uuid.uuid5(uuid.NAMESPACE_OID, f"{archive.header.uuid.hex()} {checksum}")
    return Archive(archive.header._replace(uuid=str(new_uuid).encode()), archive.metadata, archive.records)


def _list_segments(parts: Segments) -> list[bytes | range]:
    return [parts] if isinstance(parts, range) else list(parts)
