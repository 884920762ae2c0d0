"""Conversion between arrays and the attributes and groups of Houdini's geometry schema."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import get_tuple_size
from vfx_stylize.caches.houdini.json_codec import Record, flatten_record, parse_record
from vfx_stylize.fields.points import StringAttribute

PAGE_SIZE = 1024
TYPE_QUALIFIERS = {
    "P": ("point", 3),
    "N": ("normal", 3),
    "Cd": ("color", 3),
    "v": ("vector", 3),
    "velocity": ("vector", 3),
    "orient": ("quaternion", 4),
    "id": ("nonarithmetic_integer", 1),
}
"""By attribute name: the qualifier that tells Houdini how to transform a new attribute, and the required tuple size."""

_DTYPES_BY_STORAGE = {f"fpreal{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}
_DTYPES_BY_STORAGE |= {name: np.dtype(name) for name in ("int8", "uint8", "int16", "int32", "int64")}
_STORAGES_BY_DTYPE = {dtype: name for name, dtype in _DTYPES_BY_STORAGE.items()}


class Attribute:
    """One attribute's header and body, decoded on request."""

    def __init__(self, header: Any, body: Any) -> None:
        self.header, self.body = parse_record(header), parse_record(body)
        self.name: str = str(self.header["name"])
        self.kind: str = self.header["type"]

    @classmethod
    def from_values(cls, name: str, values: NDArray[Any] | StringAttribute) -> Attribute:
        header: Record = {"scope": "public", "type": "numeric", "name": name, "options": {}}
        if isinstance(values, StringAttribute):
            block = _encode_block(values.indices.astype(np.int32, copy=False))
            body = {"size": block["size"], "storage": "int32", "strings": list(values.table)}
            return cls({**header, "type": "string"}, {**body, "indices": flatten_record(block)})
        if values.dtype not in _STORAGES_BY_DTYPE:
            values = values.astype(_get_storable_dtype(values.dtype))
        block = _encode_block(values)
        qualifier, size = TYPE_QUALIFIERS.get(name, (None, 0))
        if size == block["size"]:
            header["options"] = {"type": {"type": "string", "value": qualifier}}
        defaults = ["size", 1, "storage", "fpreal64", "values", [0]]
        body = {"size": block["size"], "storage": block["storage"], "defaults": defaults}
        return cls(header, {**body, "values": flatten_record(block)})

    @property
    def qualifier(self) -> str | None:
        return self.header.get("options", {}).get("type", {}).get("value") or None

    @property
    def element_bytes(self) -> int:
        return int(self.body["size"]) * _DTYPES_BY_STORAGE[self.body["storage"]].itemsize

    def decode_numbers(self, count: int) -> NDArray[Any]:
        """Return the values, of shape (count,) or (count, size)."""
        return _decode_block(parse_record(self.body["values"]), int(self.body["size"]), count)

    def decode_strings(self, count: int) -> StringAttribute:
        table = tuple(map(str, self.body["strings"]))
        stored = _decode_block(parse_record(self.body["indices"]), int(self.body["size"]), count)
        indices = stored.astype(np.int32, copy=False)
        if indices.size and not -1 <= indices.min() <= indices.max() < len(table):
            raise ValueError(f"attribute {self.name!r} has an index outside its table of {len(table)} strings")
        return StringAttribute(table, indices)

    def with_numbers(self, values: NDArray[Any]) -> Attribute:
        return Attribute(self.header, {**self.body, "values": flatten_record(_encode_block(values))})

    def with_strings(self, strings: StringAttribute) -> Attribute:
        changes = {"strings": list(strings.table), "indices": flatten_record(_encode_block(strings.indices))}
        return Attribute(self.header, {**self.body, **changes})

    def resize_elements(self, count: int, kept_rows: NDArray[np.int64], added_count: int) -> Attribute:
        """Return this attribute for the elements `kept_rows`, followed by `added_count` elements with its default."""
        if self.kind == "arraydata":
            values = [self.body["values"][row] for row in kept_rows.tolist()] + [[]] * added_count
            return Attribute(self.header, {**self.body, "values": values})
        if self.kind not in ("numeric", "string", "dict"):
            raise ValueError(f'elements cannot be added to or removed from its {self.kind} attribute "{self.name}"')
        key, size = "values" if self.kind == "numeric" else "indices", int(self.body["size"])
        old = _decode_block(parse_record(self.body[key]), size, count).reshape(count, size)
        default = [-1]
        if self.kind == "numeric":
            default = list(parse_record(self.body.get("defaults", [])).get("values", []))
        # Houdini repeats the last default for the components that follow it.
        row = np.pad(default or [0], (0, size), "edge")[:size].astype(old.dtype)
        block = _encode_block(np.concatenate([old[kept_rows], np.tile(row, (added_count, 1))]))
        return Attribute(self.header, {**self.body, key: flatten_record(block)})

    def to_paged(self, count: int) -> Attribute:
        """Return this attribute with its values in one flat array, as binary files store them."""
        if self.kind == "numeric" and "rawpagedata" not in parse_record(self.body["values"]):
            return self.with_numbers(self.decode_numbers(count))
        return self

    def to_entry(self) -> list[Any]:
        return [flatten_record(self.header), flatten_record(self.body)]


def decode_group(body: Any, count: int) -> NDArray[np.bool_]:
    selection = parse_record(parse_record(body)["selection"])
    if "ordered" in selection:
        members = np.zeros(count, np.bool_)
        members[np.asarray(selection["ordered"], np.int64)] = True
        return members
    flags = parse_record(selection["unordered"])
    if "i8" in flags:
        return np.asarray(flags["i8"], np.bool_).reshape(count)
    lengths, states = np.asarray(flags["boolRLE"], np.int64).reshape(-1, 2).T
    if lengths.sum() != count or (lengths > count).any():
        raise ValueError(f"a group's run lengths do not sum to the element count {count}")
    return np.repeat(states.astype(np.bool_), lengths)


def encode_group(name: str, members: NDArray[np.bool_]) -> list[Any]:
    return [["name", name], ["selection", ["unordered", ["i8", members.astype(np.int8)]]]]


def _get_storable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "f":
        return np.dtype(f"f{min(dtype.itemsize, 8)}")
    return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)


def _encode_block(values: NDArray[Any]) -> Record:
    storage = _STORAGES_BY_DTYPE[values.dtype]
    size = get_tuple_size(values)
    return {"size": size, "storage": storage, "pagesize": PAGE_SIZE, "rawpagedata": values.reshape(-1)}


def _decode_block(block: Record, size: int, count: int) -> NDArray[Any]:
    dtype = _DTYPES_BY_STORAGE[block["storage"]]
    if size < 1:
        raise ValueError(f"an attribute has tuple size {size}; expected at least 1")
    if "tuples" in block:
        rows = np.asarray(block["tuples"], dtype).reshape(count, size)
    elif "arrays" in block:
        rows = np.ascontiguousarray(np.asarray(block["arrays"], dtype).reshape(size, count).T)
    else:
        rows = _decode_pages(block, np.asarray(block["rawpagedata"], dtype), size, count)
    return rows[:, 0] if size == 1 else rows


def _decode_pages(block: Record, data: NDArray[Any], size: int, count: int) -> NDArray[Any]:
    """Decode `data`, ordered by page, slice, element and component. A constant slice of a page is stored once."""
    page_size = int(block["pagesize"])
    widths = [int(width) for width in block.get("packing", [size])]
    flags = block.get("constantpageflags", [[]] * len(widths))
    if len(widths) == 1 and not np.any(flags[0]):
        return data.reshape(count, size)
    if page_size < 1 or min(widths) < 1 or sum(widths) != size or data.size < -(-count // page_size) * size:
        raise ValueError(f"pagesize {page_size}, packing {widths} or {data.size} values do not match {(count, size)}")
    constant = np.zeros((-(-count // page_size), len(widths)), np.bool_)
    for column, pages in zip(constant.T, flags, strict=True):
        column[:] = pages if len(pages) else False
    rows = np.empty((count, size), data.dtype)
    position = 0
    for first, last in _find_page_runs(constant, count % page_size != 0):
        # Consecutive pages with the same layout are copied together.
        pages = rows[first * page_size : last * page_size].reshape(last - first, -1, size)
        lengths = np.where(constant[first], 1, pages.shape[1]) * widths
        stored = data[position : position + (last - first) * lengths.sum()].reshape(last - first, lengths.sum())
        position += stored.size
        starts, columns = np.cumsum(lengths) - lengths, np.cumsum(widths) - widths
        for start, length, column, width in zip(starts, lengths, columns, widths, strict=True):
            pages[:, :, column : column + width] = stored[:, start : start + length].reshape(last - first, -1, width)
    if position != data.size:
        raise ValueError(f"rawpagedata has {data.size} values; expected {position}")
    return rows


def _find_page_runs(constant: NDArray[np.bool_], has_partial_page: bool) -> list[tuple[int, int]]:
    """Return the half-open page range of each run of pages with equal length and flags."""
    starts = np.ones(len(constant) + 1, np.bool_)
    starts[1:-1] = (constant[1:] != constant[:-1]).any(axis=1)
    starts[-2:] |= has_partial_page
    edges = np.flatnonzero(starts).tolist()
    return list(itertools.pairwise(edges))
