"""Value blocks, and their storage format: value type, precision and compression.

A block holds the values of one leaf or internal node, and can omit the inactive ones. Masks are (nodes, entries / 8)
bytes, least significant bit first. Values are (nodes, entries, components).
"""

import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import blosc
import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.vdb.stream import BinaryReader, VdbError, make_corruption_error

ZLIB, ACTIVE_ONLY, BLOSC = 1, 2, 4
"""The bits of a grid's compression flags."""

COMPONENT_DTYPES = {
    "float": "<f4",
    "double": "<f8",
    "half": "<f2",
    "vec3s": "<f4",
    "vec3d": "<f8",
    "int32": "<i4",
    "int64": "<i8",
    "uint32": "<u4",
    "vec3i": "<i4",
    "bool": "u1",
    "mask": "u1",
}
_TREE_NAME_PATTERN = re.compile(r"Tree_([a-z0-9]+)((?:_\d+)+)(_HalfFloat)?")

# A block's first byte encodes its inactive values. For codes 3 to 5, a mask selects between two values.
CODE_BACKGROUND, CODE_ALL_STORED = 0, 6
INACTIVE_VALUE_COUNTS = (0, 0, 1, 0, 1, 2, 0)
HAS_SELECTION_MASK = (False, False, False, True, True, True, False)
FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class StorageFormat:
    type_name: bytes
    """Such as b"Tree_float_5_4_3_HalfFloat"."""
    compression: int

    @cached_property
    def _name_parts(self) -> tuple[str, ...]:
        name = self.type_name[:80].decode(errors="replace")
        match = _TREE_NAME_PATTERN.fullmatch(name)
        return match.groups("") if match else (repr(name), "", "")

    @property
    def value_type(self) -> str:
        return self._name_parts[0]

    @property
    def component_count(self) -> int:
        return 3 if self.value_type.startswith("vec3") else 1

    @property
    def is_standard_tree(self) -> bool:
        """Whether the tree's layout is known, so that its end can be found."""
        return self.value_type in COMPONENT_DTYPES and self._name_parts[1] == "_5_4_3"

    @property
    def full_dtype(self) -> np.dtype[Any]:
        """The component dtype of the background, of root tiles and of a block's inactive values."""
        return np.dtype(COMPONENT_DTYPES[self.value_type])

    @property
    def saved_as_half(self) -> bool:
        """Whether blocks store float16. The flag applies only to float types, though Mantaflow sets it on integers."""
        return bool(self._name_parts[2]) and self.value_type in ("float", "double", "vec3s", "vec3d")

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """The component dtype of a block's data."""
        return np.dtype("<f2") if self.saved_as_half else self.full_dtype

    @property
    def is_compressed(self) -> bool:
        """Whether a size precedes each block's data."""
        return bool(self.compression & (ZLIB | BLOSC))

    def get_read_only_reason(self) -> str | None:
        if self.value_type.startswith("pt"):
            return "it holds points"
        if not self.is_standard_tree:
            return f"its type, {self.type_name[:80].decode(errors='replace')!r}, is not a standard one"
        if self.value_type in ("bool", "mask"):
            return "it holds only on and off"
        return None if self.full_dtype.kind == "f" else "it holds integers"

    def decompress_block(self, chunk: bytes, size: int) -> bytes:
        """Decompress `chunk` to exactly `size` bytes. Never allocates more, whatever its header declares."""
        data = b""
        try:
            if not self.compression & BLOSC:
                data = zlib.decompressobj().decompress(chunk, size + 1)
            elif len(chunk) > 16 and struct.unpack_from("<I4xI", chunk, 4) == (size, len(chunk)):
                data = blosc.decompress(chunk)
        except zlib.error, blosc.blosc_extension.error:
            raise make_corruption_error("compressed voxels cannot be decoded") from None
        if len(data) != size:
            raise make_corruption_error(f"compressed voxels have the wrong size; expected {size} bytes")
        return data

    def compress_block(self, data: bytes) -> bytes:
        """Return `data` as a block stores it. A size prefix of zero or less marks uncompressed bytes."""
        if not self.is_compressed or (self.saved_as_half and not data):
            return data
        if self.compression & BLOSC:
            # LZ4 is the one codec that every OpenVDB build has.
            chunk: bytes = blosc.compress(data, self.stored_dtype.itemsize, 9, blosc.SHUFFLE, "lz4")
        else:
            chunk = zlib.compress(data, 1)
        return struct.pack("<q", len(chunk)) + chunk if len(chunk) < len(data) else struct.pack("<q", -len(data)) + data


class ValueBlock(NamedTuple):
    code: int
    inactive_values: bytes
    selection_mask: bytes
    data: bytes
    decompressed_size: int
    """Zero where the data is not compressed."""


def unpack_masks(masks: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.unpackbits(masks, axis=-1, bitorder="little").view(np.bool_)


def pack_masks(bits: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.packbits(bits, axis=-1, bitorder="little")


def scan_blocks(
    reader: BinaryReader, storage: StorageFormat, masks: NDArray[np.uint8], *, is_leaf: bool
) -> Iterator[ValueBlock]:
    """Yield one block for each active mask in `masks`. A leaf repeats its mask before its block."""
    read_bytes, mask_size = reader.read_bytes, masks.shape[1]
    full_size = storage.component_count * storage.full_dtype.itemsize
    stored_size = storage.component_count * storage.stored_dtype.itemsize
    active_only, compressed, half = storage.compression & ACTIVE_ONLY, storage.is_compressed, storage.saved_as_half
    prefix_size = mask_size if is_leaf else 0
    prefixes = masks[:, :prefix_size].tobytes()
    for node, count in enumerate(np.bitwise_count(masks).sum(axis=1).tolist()):
        head = read_bytes(prefix_size + 1)
        code = head[prefix_size]
        if code > CODE_ALL_STORED or not prefixes.startswith(head[:prefix_size], node * prefix_size):
            raise make_corruption_error(f"a value block has the invalid code {code}, or a mask unlike its node's")
        inactive_values = selection = b""
        if CODE_BACKGROUND < code < CODE_ALL_STORED:
            inactive_values = read_bytes(INACTIVE_VALUE_COUNTS[code] * full_size)
            selection = read_bytes(HAS_SELECTION_MASK[code] * mask_size)
        size = stored_size * (count if active_only and code != CODE_ALL_STORED else 8 * mask_size)
        length = int.from_bytes(read_bytes(8), "little", signed=True) if compressed and (size or not half) else -size
        if length != -size and not 0 < length <= 2 * size + 64:
            raise make_corruption_error(f"a value block of {size} bytes has the invalid stored size {length}")
        data = read_bytes(abs(length))
        # OpenVDB compresses even an empty block, to a bare header.
        yield ValueBlock(code, inactive_values, selection, data if size else b"", size if length > 0 else 0)


def decode_blocks(
    blocks: list[ValueBlock],
    storage: StorageFormat,
    active: NDArray[np.bool_],
    background: NDArray[Any],
    out: NDArray[np.float32],
) -> None:
    """Decode `blocks` into the contiguous array `out`."""
    raw = b"".join([storage.decompress_block(data, size) if size else data for _, _, _, data, size in blocks])
    data = np.frombuffer(raw, storage.stored_dtype).astype(np.float32, copy=False)
    if data.size == out.size:
        out[:] = data.reshape(out.shape)
        return
    codes = np.array([block.code for block in blocks])
    _view_as_entries(out)[:] = _view_as_entries(background.astype(np.float32))
    mixed_nodes = np.flatnonzero((codes != CODE_BACKGROUND) & (codes != CODE_ALL_STORED))
    if len(mixed_nodes):
        out[mixed_nodes] = _decode_inactive_values(
            [blocks[node] for node in mixed_nodes], storage, background, out.shape[1]
        )
    is_stored = active | (codes == CODE_ALL_STORED)[:, None]
    _view_as_entries(out)[is_stored] = _view_as_entries(data.reshape(-1, storage.component_count))


def encode_blocks(
    storage: StorageFormat, values: NDArray[np.float32], active: NDArray[np.bool_], all_stored: NDArray[np.bool_]
) -> list[bytes]:
    """`all_stored` marks the nodes whose inactive entries are not all the background."""
    all_stored = all_stored | (not storage.compression & ACTIVE_ONLY)
    written = active | all_stored[:, None]
    raw = _cast_to_stored_dtype(_view_as_entries(values)[written].view(np.float32), storage).tobytes()
    counts = np.bitwise_count(pack_masks(written)).sum(axis=1)
    ends = (counts.cumsum() * storage.component_count * storage.stored_dtype.itemsize).tolist()
    codes = [bytes([CODE_BACKGROUND]), bytes([CODE_ALL_STORED])]
    spans = zip(all_stored.tolist(), [0, *ends], ends, strict=False)
    return [codes[is_all_stored] + storage.compress_block(raw[start:end]) for is_all_stored, start, end in spans]


def _view_as_entries(values: NDArray[np.float32]) -> NDArray[np.void]:
    """A view with each entry as one item, since NumPy's masked copies are fast only without a trailing axis."""
    return values.view(f"V{4 * values.shape[-1]}")[..., 0]


def _decode_inactive_values(
    blocks: list[ValueBlock], storage: StorageFormat, background: NDArray[Any], entries: int
) -> NDArray[Any]:
    """A clear bit selects the first stored value or minus the background; a set bit, the second or the background."""
    defaults = (-background).tobytes() + background.tobytes()
    pairs = b"".join(block.inactive_values + defaults[len(block.inactive_values) :] for block in blocks)
    choices = np.frombuffer(pairs, storage.full_dtype).reshape(len(blocks), 2, 1, storage.component_count)
    masks = b"".join(block.selection_mask.ljust(entries // 8, b"\0") for block in blocks)
    selected = unpack_masks(np.frombuffer(masks, np.uint8)).reshape(len(blocks), entries, 1)
    return np.where(selected, choices[:, 1], choices[:, 0])


def _cast_to_stored_dtype(values: NDArray[np.float32], storage: StorageFormat) -> NDArray[Any]:
    if storage.stored_dtype.itemsize == 2:
        too_large = values[abs(values) > FLOAT16_MAX]
        too_large = too_large[np.isfinite(too_large)]
        if len(too_large):
            cause = f"stores 16-bit floats, whose maximum of {FLOAT16_MAX:.0f} cannot hold {too_large[0]:g}"
            raise VdbError(cause, "Save the cache with 32-bit floats, or lower the strength")
    return values.astype(storage.stored_dtype, copy=False)
