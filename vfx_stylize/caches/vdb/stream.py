"""VDB errors and size limits, and a bounds-checked reader of little-endian fields."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from vfx_stylize.errors import CacheError

MAX_GRIDS = 100_000
MAX_METADATA_ENTRIES = 100_000
MAX_STRING_BYTES = 256 << 20
MAX_LEAVES = 1 << 23
"""The limit for one grid: 4.3 billion voxels."""
MAX_TILE_BRICKS = 1 << 20
"""Scalar bricks that one grid's tiles may expand to. Unlike leaves, tiles are not bounded by the file's size."""


class VdbError(Exception):
    """An error without a path; `translate_vdb_errors` adds the path."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


def make_corruption_error(detail: str) -> VdbError:
    return VdbError(f"is damaged ({detail})", "Copy it again from its source, or write this frame again")


@contextmanager
def translate_vdb_errors(path: Path) -> Iterator[None]:
    """Raise `VdbError`, `MemoryError` and `OSError` from the block as a `CacheError` for `path`."""
    try:
        yield
    except VdbError as error:
        raise CacheError(path, error.cause, error.remedy) from None
    except MemoryError:
        remedy = "Crop or resample the cache, or allow the job more memory"
        raise CacheError(path, "holds more voxels than fit in memory", remedy) from None
    except OSError as error:
        cause = f"cannot be read ({error.strerror or error})"
        raise CacheError(path, cause, "Check the path and its permissions") from error


class BinaryReader:
    """A bounds-checked reader of a file of known size."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self.size = size
        self.position = 0

    def seek(self, position: int) -> None:
        if not 0 <= position <= self.size:
            raise make_corruption_error("it is cut short, or an offset points outside it")
        self.position = self._file.seek(position)

    def read_bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > self.size or len(data := self._file.read(count)) != count:
            raise make_corruption_error("it is cut short")
        return data

    def read_struct(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read_bytes(struct.calcsize(layout)))

    def read_count(self, item_name: str, limit: int) -> int:
        count = int.from_bytes(self.read_bytes(4), "little")
        if count > limit:
            raise make_corruption_error(f"it claims {count:,} {item_name}, and the limit is {limit:,}")
        return count

    def read_string(self) -> bytes:
        return self.read_bytes(self.read_count("bytes in a string", MAX_STRING_BYTES))


def pack_string(text: bytes) -> bytes:
    return struct.pack("<I", len(text)) + text
