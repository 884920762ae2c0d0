"""The compression containers of a geometry file: none, gzip, or Houdini's container of Blosc chunks (.sc)."""

import gzip
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import blosc
import numpy as np

from vfx_stylize.caches.guards import check_decompressed_size, write_atomically

type BytesLike = bytes | bytearray | memoryview

CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_SC_START_MAGIC, _SC_END_MAGIC = b"scf1", b"1fcs"
_BLOSC_HEADER = struct.Struct("<4xI4xI")


class BufferReader:
    """A bounds-checked sequential reader of decompressed bytes."""

    def __init__(self, data: memoryview, position: int) -> None:
        self.data, self.position = data, position

    def read_bytes(self, count: int) -> memoryview:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise ValueError(f"{count:,} bytes are claimed at byte {start:,}, past the end")
        return self.data[start : self.position]


def read_decompressed(path: Path) -> memoryview:
    """Return the decompressed contents of `path`, read-only."""
    size = path.stat().st_size
    with path.open("rb") as file:
        magic = file.read(4)
        file.seek(0)
        if magic == _SC_START_MAGIC:
            return _read_blosc_chunks(file, size).toreadonly()
        if magic.startswith(_GZIP_MAGIC):
            return _read_gzip(file, size).toreadonly()
        return np.fromfile(file, np.uint8).data.toreadonly()


def read_decompressed_prefix(path: Path) -> bytes:
    """Return the first 4096 decompressed bytes of `path`, decompressing as little as possible."""
    size = path.stat().st_size
    with path.open("rb") as file:
        is_gzip = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        if is_gzip:
            return gzip.GzipFile(fileobj=file).read(4096)
        return bytes(_read_blosc_chunks(file, size, max_chunks=1)[:4096])


def write_compressed(path: Path, pieces: Iterable[BytesLike]) -> None:
    """Write the concatenation of `pieces`, in the container that the extension of `path` specifies."""
    suffix = path.name.lower()
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        if suffix.endswith("sc"):
            _write_blosc_chunks(file, pieces)
        elif suffix.endswith("gz"):
            # With no name and no time in the header, the same geometry gives the same bytes.
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as gzip_file:
                gzip_file.writelines(_iter_chunks(pieces))
        else:
            file.writelines(pieces)


def _read_gzip(file: BinaryIO, size: int) -> memoryview:
    decompressed = bytearray()
    with gzip.GzipFile(fileobj=file) as gzip_file:
        while chunk := gzip_file.read(CHUNK_BYTES):
            check_decompressed_size(len(decompressed) + len(chunk), size)
            decompressed += chunk
    return memoryview(decompressed)


def _read_blosc_chunks(file: BinaryIO, size: int, max_chunks: int | None = None) -> memoryview:
    sizes = _read_chunk_sizes(file, size)[:max_chunks]
    total = sum(decompressed_size for decompressed_size, _ in sizes)
    check_decompressed_size(total, size)
    decompressed = np.empty(total, np.uint8)
    address = decompressed.ctypes.data
    for decompressed_size, compressed_size in sizes:
        chunk = file.read(compressed_size)
        # Blosc trusts the chunk's header and writes directly to the address. Its validator leaks the chunk.
        if _BLOSC_HEADER.unpack_from(chunk) != (decompressed_size, len(chunk)):
            raise ValueError("a Blosc chunk is invalid")
        if blosc.decompress_ptr(chunk, address) != decompressed_size:
            raise ValueError(f"a Blosc chunk does not decompress to its declared {decompressed_size} bytes")
        address += decompressed_size
    return decompressed.data


def _read_chunk_sizes(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """Return the decompressed and compressed size of each chunk, and seek `file` to the first chunk."""
    _, metadata_bytes = struct.unpack(">4sQ", file.read(12))
    file.seek(size - 12)
    index_bytes, magic = struct.unpack(">Q4s", file.read(12))
    first, end = 12 + metadata_bytes, size - 12 - index_bytes
    if magic != _SC_END_MAGIC or first >= end:
        raise ValueError("the .sc container has no valid footer")
    sizes, position = [], first
    while position < end:
        file.seek(position)
        decompressed_size, compressed_size = _BLOSC_HEADER.unpack(file.read(_BLOSC_HEADER.size))
        position += compressed_size
        if compressed_size < _BLOSC_HEADER.size or position > end:
            raise ValueError(f"a Blosc chunk has the invalid length {compressed_size}")
        sizes.append((decompressed_size, compressed_size))
    file.seek(first)
    return sizes


def _write_blosc_chunks(file: BinaryIO, pieces: Iterable[BytesLike]) -> None:
    file.write(_SC_START_MAGIC + bytes(8))
    ends, last_bytes = [0], 0
    for chunk in _iter_chunks(pieces):
        ends.append(ends[-1] + file.write(blosc.compress(chunk, 4, 9, blosc.SHUFFLE, "lz4")))
        last_bytes = len(chunk)
    index = [*ends[1:-1], CHUNK_BYTES, last_bytes]
    file.write(struct.pack(f">{len(index) + 1}Q", *index, 8 * len(index)) + _SC_END_MAGIC)


def _iter_chunks(pieces: Iterable[BytesLike]) -> Iterator[BytesLike]:
    """Split the concatenation of `pieces` into chunks. Only chunks that span two pieces are copied."""
    pending = bytearray()
    for piece in pieces:
        remaining = memoryview(piece)
        while len(pending) + len(remaining) >= CHUNK_BYTES:
            needed = CHUNK_BYTES - len(pending)
            yield pending + remaining[:needed] if pending else remaining[:needed]
            pending, remaining = bytearray(), remaining[needed:]
        pending += remaining
    if pending:
        yield pending
