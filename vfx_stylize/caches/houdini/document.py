"""The top-level record of a geometry file: reading, writing, and editing its elements.

Entries of the primitive list are single primitives or runs. Removing or appending points, vertices and primitives also
updates their attributes, groups and references. Every function returns a new record.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vfx_stylize.caches.cache import PROVENANCE_KEY, WorldBox
from vfx_stylize.caches.houdini import json_codec
from vfx_stylize.caches.houdini.attributes import Attribute, decode_group, encode_group
from vfx_stylize.caches.houdini.container import BytesLike, read_decompressed, write_compressed
from vfx_stylize.caches.houdini.json_codec import Record, flatten_record, get_value_limit, parse_record
from vfx_stylize.fields.points import POSITION, StringAttribute

COUNT_KEYS = {"vertex": "vertexcount", "point": "pointcount", "primitive": "primitivecount"}

type RowIndices = NDArray[np.int64]


@dataclass(frozen=True)
class Primitive:
    index: int
    """The primitive number, which is its row in the primitive attributes."""
    kind: str
    fields: Record


def get_primitive_kinds(entries: list[Any]) -> set[str]:
    return {_get_primitive_kind(parse_record(header)) for header, _ in entries}


def find_primitives(entries: list[Any], kinds: set[str]) -> Iterator[Primitive]:
    for first, header, body in _enumerate_entries(entries):
        if _get_primitive_kind(header) in kinds:
            yield from _expand_entry(first, header, body)


def replace_primitives(entries: list[Any], changes: Mapping[int, Record | None]) -> list[Any]:
    """Return `entries` with the fields in `changes`; None removes a primitive. Affected runs are expanded."""
    result = []
    for (first, header, body), entry in zip(_enumerate_entries(entries), entries, strict=True):
        if any(first <= index < first + _count_primitives(header, body) for index in changes):
            members = [(item.kind, changes.get(item.index, item.fields)) for item in _expand_entry(first, header, body)]
            result += [make_primitive_entry(kind, fields) for kind, fields in members if fields is not None]
        else:
            result.append(entry)
    return result


def remap_vertices(entries: list[Any], vertex_map: NDArray[np.int64]) -> list[Any]:
    """Return `entries` with each vertex index `i` replaced by `vertex_map[i]`."""

    def remap_field(key: str, value: Any) -> Any:
        if key not in ("vertex", "startvertex", "s_v"):
            return value
        if isinstance(value, list):
            return [remap_field(key, item) for item in value]
        return vertex_map[value].astype(np.int32) if isinstance(value, np.ndarray) else int(vertex_map[value])

    result = []
    for header, body in entries:
        if parse_record(header)["type"] == "run":
            keys = parse_record(header)["varyingfields"]
            result.append([header, [list(map(remap_field, keys, row, strict=True)) for row in body]])
        else:
            fields = {key: remap_field(key, value) for key, value in parse_record(body).items()}
            result.append([header, flatten_record(fields)])
    return result


def make_primitive_entry(kind: str, fields: Record) -> list[Any]:
    return [["type", kind], flatten_record(fields)]


def _get_primitive_kind(header: Record) -> str:
    return str(header.get("runtype", header["type"]))


def _count_primitives(header: Record, body: Any) -> int:
    if header["type"] == "run":
        return len(body)
    if header["type"].endswith(("_run", "_r")):
        fields = parse_record(body)
        return int(fields["n_p" if "n_p" in fields else "nprimitives"])
    return 1


def _enumerate_entries(entries: list[Any]) -> Iterator[tuple[int, Record, Any]]:
    first = 0
    for header, body in entries:
        yield first, parse_record(header), body
        first += _count_primitives(parse_record(header), body)


def _expand_entry(first: int, header: Record, body: Any) -> Iterator[Primitive]:
    if header["type"] != "run":
        yield Primitive(first, _get_primitive_kind(header), parse_record(body))
        return
    for index, row in enumerate(body, first):
        fields = dict(zip(header["varyingfields"], row, strict=True)) | parse_record(header.get("uniformfields", {}))
        # Houdini reads fields in order, and requires the resolution before the voxels.
        leading_fields = {key: fields[key] for key in ("vertex", "transform", "res") if key in fields}
        yield Primitive(index, _get_primitive_kind(header), leading_fields | fields)


def read_document(path: Path) -> Record:
    data = read_decompressed(path)
    is_binary = data[:5] in (json_codec.LITTLE_ENDIAN_MAGIC, json_codec.BIG_ENDIAN_MAGIC)
    decode = json_codec.decode_binary if is_binary else json_codec.decode_text
    return parse_record(decode(data, get_value_limit(path.stat().st_size)))


def write_document(path: Path, geometry: Record) -> None:
    geometry = _remove_index(geometry)
    pieces: Iterable[BytesLike]
    if path.name.lower().removesuffix("sc").removesuffix("gz").rstrip(".").endswith(".geo"):
        pieces = json_codec.encode_text(flatten_record(geometry))
    else:
        for owner, count in COUNT_KEYS.items():
            paged = [item.to_paged(geometry[count]) for item in get_attributes(geometry, owner).values()]
            geometry = merge_attributes(geometry, owner, paged)
        pieces = json_codec.encode_binary(flatten_record(geometry))
    write_compressed(path, pieces)


def get_attributes(geometry: Record, owner: str) -> dict[str, Attribute]:
    """Return the attributes by name. `owner` is "vertex", "point", "primitive" or "global"."""
    attributes = (
        Attribute(*entry) for entry in parse_record(geometry.get("attributes", [])).get(f"{owner}attributes", [])
    )
    return {attribute.name: attribute for attribute in attributes}


def merge_attributes(geometry: Record, owner: str, changes: list[Attribute]) -> Record:
    if not changes:
        return geometry
    merged = get_attributes(geometry, owner) | {attribute.name: attribute for attribute in changes}
    lists = parse_record(geometry.get("attributes", []))
    lists[f"{owner}attributes"] = [item.to_entry() for item in merged.values()]
    return {**geometry, "attributes": flatten_record(lists)}


def add_provenance(geometry: Record, provenance: str | None) -> Record:
    if provenance is None:
        return geometry
    strings = StringAttribute((provenance,), np.zeros(1, np.int32))
    return merge_attributes(geometry, "global", [Attribute.from_values(PROVENANCE_KEY, strings)])


def replace_bounds(geometry: Record, boxes: Iterable[WorldBox | NDArray[Any] | None]) -> Record:
    """Set the bounds to the union of `boxes`, and remove the summaries that an edit invalidates."""
    stale_keys = ("bounds", "attribute_ranges", "attribute_summary", "volume_summary")
    info = {key: value for key, value in parse_record(geometry.get("info", {})).items() if key not in stale_keys}
    corners = np.array([box for box in boxes if box is not None], np.float64).reshape(-1, 3)
    if len(corners):
        info["bounds"] = np.stack([corners.min(axis=0), corners.max(axis=0)], axis=1).reshape(-1)
    return {**geometry, "info": info} if "info" in geometry else geometry


def get_stored_bounds(geometry: Record) -> NDArray[np.float64] | None:
    bounds = parse_record(geometry.get("info", {})).get("bounds")
    return None if bounds is None else np.array(bounds, np.float64).reshape(3, 2).T


def get_strings(attribute: Attribute | None, count: int, rows: list[int]) -> list[str]:
    """Return the strings of `attribute` at `rows`, with "" for an unset value or a missing attribute."""
    if attribute is None or attribute.kind != "string" or not rows:
        return [""] * len(rows)
    strings = attribute.decode_strings(count)
    return [strings.table[index] if index >= 0 else "" for index in strings.indices.reshape(count, -1)[rows, 0]]


def get_shared_voxels(geometry: Record) -> dict[str, Any]:
    return {entry[1]: entry[2] for entry in geometry.get("sharedprimitivedata", [])[1::2] if entry[0] == "geo:voxels"}


def add_shared_voxels(geometry: Record, added: dict[str, Any]) -> Record:
    """Add the voxel payloads `added`, and remove the payloads that no primitive references."""
    if not added:
        return geometry
    new = [item for key, payload in added.items() for item in ("Volume", ["geo:voxels", key, payload])]
    return remove_unused_voxels({**geometry, "sharedprimitivedata": [*geometry.get("sharedprimitivedata", []), *new]})


def remove_unused_voxels(geometry: Record) -> Record:
    used = {primitive.fields.get("sharedvoxels") for primitive in find_primitives(geometry["primitives"], {"Volume"})}
    shared = geometry.get("sharedprimitivedata", [])
    pairs = zip(shared[::2], shared[1::2], strict=True)
    kept = [item for kind, entry in pairs if entry[0] != "geo:voxels" or entry[1] in used for item in (kind, entry)]
    return {**geometry, "sharedprimitivedata": kept} if shared else geometry


def remove_count_summaries(geometry: Record) -> Record:
    """Drop the summaries that count primitives and the members of groups."""
    stale_keys = ("primcount_summary", "group_summary")
    info = {key: value for key, value in parse_record(geometry.get("info", {})).items() if key not in stale_keys}
    return {**geometry, "info": info} if "info" in geometry else geometry


def _remove_index(geometry: Record) -> Record:
    """Remove the byte offset index, which re-encoding invalidates, also from embedded packed geometry."""
    geometry = {key: value for key, value in geometry.items() if key not in ("index", "indexposition")}
    if "hasindex" in geometry:
        geometry["hasindex"] = False
    if "sharedprimitivedata" in geometry:
        geometry["sharedprimitivedata"] = shared = list(geometry["sharedprimitivedata"])
        shared[1::2] = [
            [*entry[:2], flatten_record(_remove_index(parse_record(entry[2])))]
            if entry[0] == "gu:embeddedgeo"
            else entry
            for entry in shared[1::2]
        ]
    return geometry


def get_vertex_points(geometry: Record) -> NDArray[Any]:
    indices = parse_record(parse_record(geometry.get("topology", [])).get("pointref", [])).get("indices", [])
    return np.asarray(indices) if len(indices) else np.zeros(0, np.int64)


def remove_volumes(geometry: Record, volumes: Collection[Primitive]) -> Record:
    """Remove `volumes`, their vertices, and their points that no other primitive uses."""
    points, vertices = (
        get_vertex_points(geometry).astype(np.int64),
        [int(volume.fields["vertex"]) for volume in volumes],
    )
    remaining_points = np.delete(points, vertices)
    geometry, point_map = _resize_elements(geometry, "point", np.setdiff1d(points[vertices], remaining_points), 0)
    geometry, vertex_map = _resize_elements(geometry, "vertex", vertices, 0)
    indices = [volume.index for volume in volumes]
    geometry, _ = _resize_elements(geometry, "primitive", indices, 0)
    entries = remap_vertices(replace_primitives(geometry["primitives"], dict.fromkeys(indices)), vertex_map)
    if "edgegroups" in geometry:
        geometry["edgegroups"] = [[header, _remap_edges(body, point_map)] for header, body in geometry["edgegroups"]]
    return remove_unused_voxels(
        _replace_vertex_points({**geometry, "primitives": entries}, point_map[remaining_points])
    )


def append_vdb_primitives(
    geometry: Record, names: Sequence[str], fields: Sequence[Record], anchors: ArrayLike
) -> Record:
    """Append VDB primitives, each with a new vertex and point. `fields` must already reference those vertices."""
    count, first_point = len(names), int(geometry["pointcount"])
    geometry = _replace_vertex_points(
        geometry, np.concatenate([get_vertex_points(geometry), first_point + np.arange(count)])
    )
    for owner in COUNT_KEYS:
        geometry, _ = _resize_elements(geometry, owner, [], count)
    geometry["primitives"] = [*geometry.get("primitives", []), *(make_primitive_entry("VDB", item) for item in fields)]
    geometry = _replace_positions(geometry, np.arange(first_point, first_point + count), anchors)
    return _name_appended_primitives(geometry, names)


def translate_anchor_point(geometry: Record, vertex: int, offset: ArrayLike) -> Record:
    """Move the point of a volume's `vertex` by `offset`. If the point is shared, the volume gets a new point."""
    points = get_vertex_points(geometry).astype(np.int64)
    position = (
        get_attributes(geometry, "point")[POSITION].decode_numbers(geometry["pointcount"])[points[vertex], :3] + offset
    )
    if (points == points[vertex]).sum() > 1:
        points[vertex] = geometry["pointcount"]
        geometry = _replace_vertex_points(_resize_elements(geometry, "point", [], 1)[0], points)
    return _replace_positions(geometry, points[[vertex]], position)


def _resize_elements(geometry: Record, owner: str, removed: ArrayLike, added_count: int) -> tuple[Record, RowIndices]:
    """Remove the elements `removed` and append `added_count`. Also return each old element's new index, or -1."""
    count = int(geometry[COUNT_KEYS[owner]])
    kept = np.delete(np.arange(count), np.asarray(removed, np.int64))
    index_map = np.full(count, -1, np.int64)
    index_map[kept] = np.arange(len(kept))
    changed = [item.resize_elements(count, kept, added_count) for item in get_attributes(geometry, owner).values()]
    geometry = {**merge_attributes(geometry, owner, changed), COUNT_KEYS[owner]: len(kept) + added_count}
    if groups := geometry.get(f"{owner}groups"):
        geometry[f"{owner}groups"] = [[header, _resize_group(body, index_map, added_count)] for header, body in groups]
    return geometry, index_map


def _resize_group(body: Any, index_map: RowIndices, added_count: int) -> Any:
    selection = parse_record(parse_record(body)["selection"])
    if "ordered" in selection:
        members = index_map[np.asarray(selection["ordered"], np.int64)]
        return ["selection", flatten_record({**selection, "ordered": members[members >= 0].astype(np.int32)})]
    return encode_group("", np.pad(decode_group(body, len(index_map))[index_map >= 0], (0, added_count)))[1]


def _remap_edges(body: Any, point_map: RowIndices) -> Record:
    points = np.asarray(parse_record(body)["points"], np.int64)
    return {**parse_record(body), "points": point_map[points].tolist()}


def _replace_vertex_points(geometry: Record, points: NDArray[Any]) -> Record:
    topology = parse_record(geometry.get("topology", []))
    point_references = parse_record(topology.get("pointref", []))
    topology["pointref"] = flatten_record({**point_references, "indices": points.astype(np.int32)})
    return {**geometry, "topology": flatten_record(topology)}


def _replace_positions(geometry: Record, rows: RowIndices, new_positions: ArrayLike) -> Record:
    attribute = get_attributes(geometry, "point")[POSITION]
    positions = attribute.decode_numbers(geometry["pointcount"]).copy()
    positions[rows, :3], positions[rows, 3:] = new_positions, 1
    return merge_attributes(geometry, "point", [attribute.with_numbers(positions)])


def _name_appended_primitives(geometry: Record, names: Sequence[str]) -> Record:
    old, count = get_attributes(geometry, "primitive").get("name"), int(geometry["primitivecount"])
    if old and old.kind != "string":
        raise ValueError('its primitive attribute "name" is not a string attribute')
    strings = old.decode_strings(count) if old else StringAttribute((), np.full(count, -1, np.int32))
    table = (*strings.table, *(name for name in names if name not in strings.table))
    indices = strings.indices.copy()
    indices.reshape(count, -1)[count - len(names) :, 0] = [table.index(name) for name in names]
    new_strings = StringAttribute(table, indices)
    attribute = old.with_strings(new_strings) if old else Attribute.from_values("name", new_strings)
    return merge_attributes(geometry, "primitive", [attribute])
