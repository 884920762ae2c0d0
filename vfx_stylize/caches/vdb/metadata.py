"""Typed metadata. Values are kept as bytes, so that unknown types are copied unchanged."""

import struct
from collections.abc import Mapping

from vfx_stylize.caches.vdb.stream import MAX_METADATA_ENTRIES, BinaryReader, pack_string

type MetadataEntry = tuple[bytes, bytes]
"""A type's name and a value."""
type Metadata = Mapping[bytes, MetadataEntry]

PROVENANCE_KEY = b"vfx_stylize"
UP_AXIS_KEY = b"vfx_stylize_up_axis"
GRID_CLASS_NAMES = {"fog": "fog volume", "level set": "level set", "staggered": "staggered", "unknown": "unknown"}


def read_metadata(reader: BinaryReader) -> Metadata:
    metadata = {}
    for _ in range(reader.read_count("metadata entries", MAX_METADATA_ENTRIES)):
        name = reader.read_string()
        metadata[name] = reader.read_string(), reader.read_string()
    return metadata


def pack_metadata(metadata: Metadata) -> bytes:
    strings = (pack_string(part) for name, entry in metadata.items() for part in (name, *entry))
    return struct.pack("<I", len(metadata)) + b"".join(strings)


def get_string(metadata: Metadata, name: bytes) -> str | None:
    type_name, value = metadata.get(name, (b"", b""))
    return value.decode(errors="replace") if type_name == b"string" else None


def get_int64(metadata: Metadata, name: bytes) -> int | None:
    type_name, value = metadata.get(name, (b"", b""))
    return int.from_bytes(value, "little", signed=True) if (type_name, len(value)) == (b"int64", 8) else None


def get_vec3i(metadata: Metadata, name: bytes) -> tuple[int, int, int] | None:
    type_name, value = metadata.get(name, (b"", b""))
    return struct.unpack("<3i", value) if (type_name, len(value)) == (b"vec3i", 12) else None


def make_string_entry(text: str) -> MetadataEntry:
    # OpenVDB's Python binding raises on a string that is not UTF-8, as a path can be.
    return b"string", text.encode(errors="backslashreplace")


def make_int64_entry(number: int) -> MetadataEntry:
    return b"int64", struct.pack("<q", number)


def make_vec3i_entry(vector: tuple[int, ...]) -> MetadataEntry:
    return b"vec3i", struct.pack("<3i", *vector)


def add_provenance(metadata: Metadata, provenance: str | None) -> Metadata:
    return metadata if provenance is None else {**metadata, PROVENANCE_KEY: make_string_entry(provenance)}


def remove_delayed_load_table(metadata: Metadata) -> Metadata:
    """Remove the table of leaf sizes for delayed loading. OpenVDB crashes if it does not match the leaves."""
    return {name: entry for name, entry in metadata.items() if name != b"file_delayed_load"}
