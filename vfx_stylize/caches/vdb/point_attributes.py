"""The attribute arrays of a point grid: their value types, and the codecs that store them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

VALUE_TYPES: dict[bytes, tuple[str, int]] = {
    b"bool": ("?", 1),
    b"int8": ("i1", 1),
    b"uint8": ("u1", 1),
    b"int16": ("<i2", 1),
    b"int32": ("<i4", 1),
    b"uint32": ("<u4", 1),
    b"int64": ("<i8", 1),
    b"half": ("<f2", 1),
    b"float": ("<f4", 1),
    b"double": ("<f8", 1),
    b"vec3i": ("<i4", 3),
    b"vec3s": ("<f4", 3),
    b"vec3d": ("<f8", 3),
    b"quats": ("<f4", 4),
    b"quatd": ("<f8", 4),
    b"mat3s": ("<f4", 9),
    b"mat3d": ("<f8", 9),
    b"mat4s": ("<f4", 16),
    b"mat4d": ("<f8", 16),
}
"""The component dtype and the component count, by OpenVDB's type name."""

NULL_CODEC, TRUNCATE_CODEC, UNIT_VECTOR_CODEC, GROUP_CODEC, STRING_CODEC = b"null", b"trnc", b"uvec", b"grp", b"str"
FIXED_POINT_CODECS = {b"fxpt8": ("u1", -0.5), b"fxpt16": ("<u2", -0.5), b"ufxpt8": ("u1", 0), b"ufxpt16": ("<u2", 0)}
"""The stored dtype, and the minimum of the range, whose length is 1."""
TRUNCATED_DTYPES = {"<f4": "<f2", "<i4": "<i2"}
"""OpenVDB has the first, and Mantaflow adds the second."""
WIDENED_DTYPES = {"uint8": "<i2", "uint16": "<i4", "uint32": "<i8", "uint64": "<i8", "float16": "<f4"}
"""For the dtypes that some OpenVDB releases register no attribute type for."""

CONSTANT_STRIDE_FLAG = 0x8


def get_stored_layout(value_type: bytes, codec: bytes) -> tuple[np.dtype[Any], int] | None:
    """Return the dtype and the component count of one stored value, or None for an unknown type or codec."""
    if value_type not in VALUE_TYPES:
        return None
    dtype, size = VALUE_TYPES[value_type]
    if codec in (NULL_CODEC, GROUP_CODEC, STRING_CODEC):
        return np.dtype(dtype), size
    if codec == TRUNCATE_CODEC and dtype in TRUNCATED_DTYPES:
        return np.dtype(TRUNCATED_DTYPES[dtype]), size
    if codec in FIXED_POINT_CODECS and dtype == "<f4":
        return np.dtype(FIXED_POINT_CODECS[codec][0]), size
    return (np.dtype("<u2"), 1) if (value_type, codec) == (b"vec3s", UNIT_VECTOR_CODEC) else None


@dataclass(frozen=True, eq=False)
class PointAttribute:
    """One attribute of all the points of a grid, still encoded, so that reordering the points loses nothing."""

    value_type: bytes
    codec: bytes
    stored: NDArray[Any]
    """(N, stride * stored components)."""
    stride: int = 1
    flags: int = CONSTANT_STRIDE_FLAG

    @classmethod
    def from_values(cls, name: str, values: NDArray[Any]) -> Self:
        """Store (N,) or (N, C) `values` exactly. A tuple size without a type of its own becomes the stride."""
        size = values.shape[1] if values.ndim == 2 else 1
        dtype = np.dtype(WIDENED_DTYPES.get(values.dtype.name, values.dtype)).newbyteorder("<")
        types = {count: key for key, (each, count) in VALUE_TYPES.items() if np.dtype(each) == dtype}
        has_type = size in types and (size != 4 or name in ("orient", "rot"))
        stored = values.astype(dtype).reshape(len(values), size)
        return cls(types[size if has_type else 1], NULL_CODEC, stored, 1 if has_type else size)

    def decode_values(self) -> NDArray[Any]:
        """Return (N,) or (N, C) values."""
        if self.codec in FIXED_POINT_CODECS:
            maximum = np.float32(np.iinfo(self.stored.dtype).max)
            values = self.stored / maximum + np.float32(FIXED_POINT_CODECS[self.codec][1])
        elif self.codec == UNIT_VECTOR_CODEC:
            values = _decode_unit_vectors(self.stored).reshape(len(self.stored), 3 * self.stride)
        else:
            values = self.stored.astype(VALUE_TYPES[self.value_type][0], copy=False)
        return np.asarray(values[:, 0] if values.shape[1] == 1 else values)

    def with_values(self, values: NDArray[Any], rows: slice | NDArray[np.bool_] = slice(None)) -> Self:
        """Return a copy with `values` in `rows`. The codec is kept, unless its range does not hold them."""
        values = values if values.ndim == 2 else values[:, None]
        target, encoded = self, self._encode_values(values)
        if encoded is None:
            decoded = self.decode_values()
            target = replace(self, codec=NULL_CODEC, stored=decoded if decoded.ndim == 2 else decoded[:, None])
        stored = target.stored.copy()
        stored[rows] = values if encoded is None else encoded
        return replace(target, stored=stored)

    def _encode_values(self, values: NDArray[Any]) -> NDArray[Any] | None:
        dtype = self.stored.dtype
        if self.codec in FIXED_POINT_CODECS:
            fractions = values - FIXED_POINT_CODECS[self.codec][1]
            return np.rint(fractions * np.iinfo(dtype).max) if ((fractions >= 0) & (fractions <= 1)).all() else None
        if self.codec == TRUNCATE_CODEC:
            limit = float(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max)
            return None if (np.abs(values[np.isfinite(values)]) > limit).any() else values
        return None if self.codec == UNIT_VECTOR_CODEC else values


def _decode_unit_vectors(codes: NDArray[np.uint16]) -> NDArray[np.float32]:
    """A code has three sign bits, and x and y on the octahedron x + y + z = 126, both complemented if x > 63."""
    x, y = (codes >> 7 & 0x3F).astype(np.float32), (codes & 0x7F).astype(np.float32)
    x, y = np.where(x + y > 126, (127 - x, 127 - y), (x, y))
    vectors = np.stack([x, y, 126 - x - y], axis=-1)
    vectors[codes[..., None] & np.array([0x8000, 0x4000, 0x2000]) != 0] *= -1
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32)
