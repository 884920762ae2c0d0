"""Classic BGEO version 5, as Partio and SPlisHSPlasH write it. Every number is big-endian."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import PROVENANCE_KEY, Cache, CacheContents, get_tuple_size
from vfx_stylize.caches.conversion import reject_added_grids
from vfx_stylize.caches.guards import translate_encode_errors, translate_read_errors
from vfx_stylize.caches.houdini.attributes import TYPE_QUALIFIERS
from vfx_stylize.caches.houdini.container import BufferReader, BytesLike, read_decompressed, write_compressed
from vfx_stylize.fields.points import POSITION, Points, StringAttribute
from vfx_stylize.fields.volume import Volume

MAGIC = b"BgeoV"

_FLOAT, _INT, _INDEX, _VECTOR = 0, 1, 4, 5
_PARTICLE_SYSTEM, _RUN = 0x8000, -1
_TRAILER = b"\x00\xff"


@dataclass(frozen=True)
class _ClassicAttribute:
    """An attribute's stored definition, and its values as raw 32-bit words."""

    definition: BytesLike
    kind: int
    string_table: tuple[str, ...]
    words: NDArray[np.uint32]
    """(N, size)."""

    def decode_values(self) -> NDArray[Any]:
        dtype = np.float32 if self.kind in (_FLOAT, _VECTOR) else np.int32
        values = self.words.astype(np.uint32).view(dtype)
        return values[:, 0] if values.shape[1] == 1 else values


@dataclass(frozen=True)
class _Geometry:
    counts: tuple[int, ...]
    """Primitives, point groups, primitive groups, vertex attributes, primitive attributes, detail attributes."""
    positions: NDArray[np.uint32]
    """(N, 4) words."""
    point_attributes: dict[str, _ClassicAttribute]
    primitives: BytesLike
    detail_attributes: dict[str, _ClassicAttribute] | None
    """None if they follow primitives of unknown length; they are then part of `trailing_bytes`."""
    trailing_bytes: BytesLike


class ClassicCache(Cache):
    format = "classic BGEO 5"
    up_axis = "y"
    grids = ()

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_read_errors(path):
            self._geometry = _ClassicReader(read_decompressed(path), len(MAGIC)).read_geometry()
            if column := (self._geometry.detail_attributes or {}).get(PROVENANCE_KEY):
                self.provenance = "".join(column.string_table)

    def read_volume(self, index: int) -> Volume:
        raise IndexError("classic BGEO has no grids")

    def read_stored_points(self) -> Points:
        geometry = self._geometry
        with translate_read_errors(self.path):
            columns = geometry.point_attributes.items()
            strings = {k: StringAttribute(a.string_table, a.decode_values()) for k, a in columns if a.kind == _INDEX}
            if any(
                ((string.indices < -1) | (string.indices >= len(string.table))).any() for string in strings.values()
            ):
                raise ValueError("a string attribute has an index outside its table")
            has_unknown_primitives = geometry.detail_attributes is None
            return Points(
                geometry.positions[:, :3].astype(np.uint32).view(np.float32),
                {name: item.decode_values() for name, item in columns if item.kind != _INDEX},
                strings,
                attached_mask=np.ones(len(geometry.positions), np.bool_) if has_unknown_primitives else None,
            )

    def list_unconvertible_data(self) -> list[str]:
        primitives, point_groups, primitive_groups, _, _, details = self._geometry.counts
        counts = {
            "primitives": primitives,
            "groups": point_groups + primitive_groups,
            "detail attributes": details - (self.provenance is not None),
        }
        return [f"{label} ({count:,})" for label, count in counts.items() if count]

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        reject_added_grids(path, "classic BGEO", added)
        _write_geometry(path, self._geometry, self.point_edits, provenance)


def write_classic(path: Path, contents: CacheContents) -> None:
    points = Points(np.zeros((0, 3), np.float32)) if contents.points is None else contents.points
    weights = _encode_words(np.ones((len(points), 4), np.float32), _FLOAT)
    empty = _Geometry((0,) * 6, weights, {}, b"", {}, _TRAILER)
    attributes: dict[str, NDArray[Any] | StringAttribute] = {POSITION: points.positions, **points.attributes}
    _write_geometry(path, empty, {**attributes, **points.string_attributes}, contents.provenance)


class _ClassicReader(BufferReader):
    def read_geometry(self) -> _Geometry:
        version, point_count, *counts = self.read_struct(">9I")
        if version != 5:
            raise ValueError(f"the BGEO version is {version}; expected 5")
        point_attribute_count = counts.pop(3)
        positions, columns = self.read_attribute_table(point_attribute_count, point_count, leading_words=4)
        start = self.position
        if not self.skip_particle_systems(point_count, counts[0], counts[3], counts[4]):
            return _Geometry(tuple(counts), positions, columns, b"", None, self.read_trailer(start))
        primitives = self.data[start : self.position]
        _, details = self.read_attribute_table(counts[5], 1)
        return _Geometry(tuple(counts), positions, columns, primitives, details, self.read_trailer(self.position))

    def read_trailer(self, start: int) -> memoryview:
        if self.data[start:][-1:] != _TRAILER[-1:]:
            raise ValueError("the trailer byte 0xff is missing")
        return self.data[start:]

    def read_attribute_table(
        self, attribute_count: int, count: int, leading_words: int = 0
    ) -> tuple[NDArray[Any], dict[str, _ClassicAttribute]]:
        """Read the definitions and `count` rows. Return each row's leading words, and the attributes."""
        definitions = [self.read_attribute_definition() for _ in range(attribute_count)]
        ends = np.cumsum([leading_words, *(column.words.shape[1] for _, column in definitions)]).tolist()
        rows = np.frombuffer(self.read_bytes(4 * ends[-1] * count), ">u4").reshape(count, ends[-1])
        columns = {name: replace(c, words=rows[:, ends[n] : ends[n + 1]]) for n, (name, c) in enumerate(definitions)}
        if len(columns) != attribute_count:
            raise ValueError("an attribute name is duplicated")
        return rows[:, :leading_words], columns

    def read_attribute_definition(self) -> tuple[str, _ClassicAttribute]:
        start, name = self.position, self.read_string()
        # The type's upper half holds flags.
        size, _, kind = self.read_struct(">3H")
        if not size or kind not in (_FLOAT, _INT, _INDEX, _VECTOR):
            raise ValueError(f"the attribute {name[:40]!r} has type {kind} and size {size}")
        table = tuple(self.read_string() for _ in range(self.read_struct(">I")[0])) if kind == _INDEX else ()
        self.read_bytes(0 if kind == _INDEX else 4 * size)
        return name, _ClassicAttribute(self.data[start : self.position], kind, table, np.zeros((0, size), np.uint32))

    def skip_particle_systems(
        self, point_count: int, primitive_count: int, vertex_attribute_count: int, primitive_attribute_count: int
    ) -> bool:
        """Skip the primitives. Return False at the first one that is not a particle system."""
        vertex_bytes, primitive_bytes = (
            4 * sum(self.read_attribute_definition()[1].words.shape[1] for _ in range(count))
            for count in (vertex_attribute_count, primitive_attribute_count)
        )
        vertex_bytes += 2 if point_count < 2**16 else 4
        while primitive_count > 0:
            (kind,) = self.read_struct(">i")
            run_length, kind = self.read_struct(">Hi") if kind == _RUN else (1, kind)
            if kind != _PARTICLE_SYSTEM:
                return False
            for _ in range(run_length):
                self.read_bytes(self.read_struct(">I")[0] * vertex_bytes + primitive_bytes)
            primitive_count -= run_length
        return True

    def read_string(self) -> str:
        return str(self.read_bytes(self.read_struct(">H")[0]), "utf-8", "surrogateescape")

    def read_struct(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.read_bytes(struct.calcsize(layout)))


def _write_geometry(
    path: Path, old: _Geometry, edits: Mapping[str, NDArray[Any] | StringAttribute], provenance: str | None
) -> None:
    with translate_encode_errors(path):
        columns, details, positions = dict(old.point_attributes), dict(old.detail_attributes or {}), old.positions
        for name, values in edits.items():
            if isinstance(values, StringAttribute) or name not in (POSITION, *columns):
                columns[name] = _create_attribute(name, values)
            elif name == POSITION:
                positions = np.hstack([_encode_words(values, _FLOAT), positions[:, 3:]])
            else:
                columns[name] = replace(columns[name], words=_encode_words(values, columns[name].kind))
        if provenance is not None and old.detail_attributes is not None:
            strings = StringAttribute((provenance,), np.zeros(1, np.int32))
            details[PROVENANCE_KEY] = _create_attribute(PROVENANCE_KEY, strings)
        detail_count = old.counts[5] if old.detail_attributes is None else len(details)
        header = struct.pack(">9I", 5, len(positions), *old.counts[:3], len(columns), *old.counts[3:5], detail_count)
        body = [
            *_encode_attribute_table(columns, positions),
            old.primitives,
            *_encode_attribute_table(details, np.zeros((1, 0), np.uint32)),
            old.trailing_bytes,
        ]
    write_compressed(path, [MAGIC, header, *body])


def _encode_attribute_table(columns: dict[str, _ClassicAttribute], leading: NDArray[np.uint32]) -> list[BytesLike]:
    rows = np.hstack([leading, *(column.words for column in columns.values())], dtype=">u4")
    return [*(column.definition for column in columns.values()), rows.reshape(-1).view(np.uint8).data]


def _create_attribute(name: str, values: NDArray[Any] | StringAttribute) -> _ClassicAttribute:
    if isinstance(values, StringAttribute):
        kind, table, words = _INDEX, values.table, _encode_words(values.indices, _INDEX)
        suffix = struct.pack(">I", len(table)) + b"".join(map(_encode_string, table))
    else:
        is_vector = TYPE_QUALIFIERS.get(name) in (("vector", 3), ("normal", 3)) and get_tuple_size(values) == 3
        kind = _INT if values.dtype.kind != "f" else _VECTOR if is_vector else _FLOAT
        table, words = (), _encode_words(values, kind)
        suffix = bytes(4 * words.shape[1])
    definition = _encode_string(name) + words.shape[1].to_bytes(2) + kind.to_bytes(4) + suffix
    return _ClassicAttribute(definition, kind, table, words)


def _encode_words(values: NDArray[Any], kind: int) -> NDArray[np.uint32]:
    narrow = values.astype(np.float32 if kind in (_FLOAT, _VECTOR) else np.int32)
    if narrow.dtype == np.int32 and not np.array_equal(narrow, values):
        raise ValueError("an integer attribute needs more than 32 bits")
    return narrow.view(np.uint32).reshape(len(values), get_tuple_size(values))


def _encode_string(string: str) -> bytes:
    data = string.encode("utf-8", "surrogateescape")
    return len(data).to_bytes(2) + data
