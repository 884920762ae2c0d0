"""Read, edit and create Houdini geometry files. Editing replaces points and volumes, and copies all other data."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import PROVENANCE_KEY, Cache, CacheContents, compute_spatial_info
from vfx_stylize.caches.conversion import GridChanges
from vfx_stylize.caches.guards import (
    check_decompressed_size,
    check_grid_editable,
    translate_encode_errors,
    translate_read_errors,
)
from vfx_stylize.caches.houdini import document, polygons
from vfx_stylize.caches.houdini.attributes import TYPE_QUALIFIERS, Attribute, decode_group, encode_group
from vfx_stylize.caches.houdini.json_codec import Record, parse_record
from vfx_stylize.caches.houdini.volume_primitives import NativeVolume, VdbPrimitive, get_display_mode, make_vdb_fields
from vfx_stylize.fields.mesh import Triangles
from vfx_stylize.fields.points import POSITION, Points, StringAttribute, compute_finite_bounds
from vfx_stylize.fields.volume import Volume

_VOLUME_KINDS = {"Volume", "VDB"}
_PARTICLE_KIND = "Part"
_POINT_BOUNDED_KINDS = {_PARTICLE_KIND, "Poly", "PolySoup", "p_r", "c_r", "Polygon_run", "PolygonCurve_run"}
_INSTANCE_KINDS = {"Sphere", "PackedGeometry", "PackedDisk", "PackedDiskSequence"}
"""Each of these has one vertex, and follows its point. PackedFragment is left out: its pieces fit together."""
MIN_INSTANCE_COUNT = 8
"""Fewer spheres or packed primitives are emitters or colliders."""

SCHEMA_VERSION = "19.5.0"
"""The Houdini version whose layout new files follow."""


class HoudiniCache(Cache):
    """`read_points` omits the anchor points of volumes, since moving an anchor would move its volume."""

    up_axis = "y"

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_read_errors(path):
            self._file_bytes = path.stat().st_size
            self._document = geometry = document.read_document(path)
            self.format = f"Houdini geometry {geometry.get('fileversion', '')}".strip()
            self._point_count = int(geometry["pointcount"])
            self._point_attributes = document.get_attributes(geometry, "point")
            self._primitive_entries = geometry.get("primitives", [])
            self._primitive_kinds = document.get_primitive_kinds(self._primitive_entries)
            self._check_sizes()
            primitives = list(document.find_primitives(self._primitive_entries, _VOLUME_KINDS))
            self._anchor_points = document.get_vertex_points(geometry)[
                [primitive.fields["vertex"] for primitive in primitives]
            ]
            self._volume_primitives = self._load_volume_primitives(primitives) if primitives else []
            self.grids = tuple(volume.info for volume in self._volume_primitives)
            details = document.get_attributes(geometry, "global")
            self.provenance = document.get_strings(details.get(PROVENANCE_KEY), 1, [0])[0] or None
            self.has_own_signature = geometry.get("info", {}).get("software") == "vfx-stylize"
            has_packed_primitives = any(kind.startswith("Packed") for kind in self._primitive_kinds)
            if has_packed_primitives and any(name.startswith("fluidcompress_") for name in details):
                self.points_read_only_reason = "Fluid Compress packed them; put an Unpack node before the File Cache"

    def read_volume(self, index: int) -> Volume:
        check_grid_editable(self, index)
        with translate_read_errors(self.path):
            return self._volume_primitives[index].read_volume()

    def read_stored_points(self) -> Points | None:
        with translate_read_errors(self.path):
            rows = self._select_non_anchor_rows()
            positions = self._decode_positions()[rows]
            if self.grids and not len(positions):
                return None
            others = {name: item for name, item in self._point_attributes.items() if name != POSITION}
            count = self._point_count
            numeric = {name: item.decode_numbers(count) for name, item in others.items() if item.kind == "numeric"}
            strings = {name: item.decode_strings(count) for name, item in others.items() if item.kind == "string"}
            groups = {str(parse_record(header)["name"]): body for header, body in self._document.get("pointgroups", [])}
            attached = self._compute_attached_mask()
            return Points(
                positions,
                {name: values[rows] for name, values in numeric.items()},
                {
                    name: StringAttribute(attribute.table, attribute.indices[rows])
                    for name, attribute in strings.items()
                },
                {name: decode_group(body, count)[rows] for name, body in groups.items()},
                None if attached is None else attached[rows],
            )

    def read_triangles(self) -> Triangles:
        with translate_read_errors(self.path):
            is_listed = np.zeros(self._point_count, np.bool_)
            is_listed[self._select_non_anchor_rows()] = True
            triangles = polygons.read_triangles(self._document)
            return np.asarray((np.cumsum(is_listed) - 1)[triangles[is_listed[triangles].all(1)]])

    def list_unconvertible_data(self) -> list[str]:
        with translate_read_errors(self.path):
            other_primitive_count = int(self._document["primitivecount"]) - len(self.grids)
            points = self._point_attributes
            vertex, primitive, detail = (
                document.get_attributes(self._document, owner) for owner in ("vertex", "primitive", "global")
            )
            names = {
                "point attributes": [k for k, a in points.items() if a.kind not in ("numeric", "string")],
                "attributes of the volumes' points": [k for k in points if k != POSITION and self.grids],
                "the type qualifiers of": [k for k, a in points.items() if a.qualifier and k not in TYPE_QUALIFIERS],
                "vertex attributes": list(vertex),
                "primitive attributes": [k for k in primitive if k != "name" or other_primitive_count],
                "detail attributes": [k for k in detail if k != PROVENANCE_KEY],
            }
            for owner in ("vertex", "primitive", "edge"):
                groups = self._document.get(f"{owner}groups", [])
                names[f"{owner} groups"] = [str(parse_record(header)["name"]) for header, _ in groups]
            return [
                *([f"{other_primitive_count:,} primitives that are not volumes"] if other_primitive_count else []),
                *(["the volumes' boxes, borders, metadata and display settings"] if self.grids else []),
                *(f"{label} {', '.join(entries)}" for label, entries in names.items() if entries),
            ]

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        changes = GridChanges.from_volumes(self, path, volumes, added)
        for index in changes.edited:
            check_grid_editable(self, index)
        with translate_read_errors(self.path):
            attributes = [self._build_edited_attribute(name, values) for name, values in self.point_edits.items()]
            geometry = document.merge_attributes(self._document, "point", attributes)
            if POSITION in self.point_edits and "N" not in self.point_edits:
                moved = document.get_attributes(geometry, "point")[POSITION].decode_numbers(self._point_count)
                geometry = polygons.update_normals(geometry, self._decode_positions(), moved[:, :3])
            if changes.edited or changes.added or self.point_edits:
                geometry = document.replace_bounds(geometry, self._collect_world_boxes(geometry, changes))
            with translate_encode_errors(path):
                geometry = self._replace_volumes(geometry, changes.edited) if changes.edited else geometry
                geometry = self._add_grids(geometry, changes) if changes.added else geometry
            document.write_document(path, document.add_provenance(geometry, provenance))

    def _check_sizes(self) -> None:
        """Limit the decoded size: with constant pages and run lengths, a few bytes can declare any element count."""
        group_bytes = 1 + len(self._document.get("pointgroups", []))
        for owner, count in document.COUNT_KEYS.items():
            attributes = document.get_attributes(self._document, owner).values()
            element_bytes = group_bytes + sum(a.element_bytes for a in attributes if a.kind in ("numeric", "string"))
            check_decompressed_size(int(self._document[count]) * element_bytes, self._file_bytes)
        if self._point_count < 0 or self._point_attributes[POSITION].body["size"] not in (3, 4):
            raise ValueError(f"pointcount {self._point_count} is negative, or the tuple size of P is not 3 or 4")

    def _load_volume_primitives(self, primitives: list[document.Primitive]) -> list[NativeVolume | VdbPrimitive]:
        attribute = document.get_attributes(self._document, "primitive").get("name")
        rows = [primitive.index for primitive in primitives]
        names = document.get_strings(attribute, self._document["primitivecount"], rows)
        shared = document.get_shared_voxels(self._document)
        has_heightfield = any(get_display_mode(primitive.fields) == "heightfield" for primitive in primitives)
        volumes: list[NativeVolume | VdbPrimitive] = []
        for primitive, name, centre in zip(
            primitives, names, self._decode_positions()[self._anchor_points], strict=True
        ):
            fields = primitive.fields
            if primitive.kind == "VDB":
                volumes.append(VdbPrimitive(primitive, name, self.path))
            else:
                voxels = shared[fields["sharedvoxels"]] if "sharedvoxels" in fields else fields["voxels"]
                volume = NativeVolume(
                    primitive, name, centre, voxels, has_heightfield=has_heightfield, file_bytes=self._file_bytes
                )
                volumes.append(volume)
        return volumes

    def _decode_positions(self) -> NDArray[Any]:
        """Return (N, 3) positions, without the weight that Houdini 13 and 14 store as a fourth component."""
        return self._point_attributes[POSITION].decode_numbers(self._point_count)[:, :3]

    def _select_non_anchor_rows(self) -> slice | NDArray[np.bool_]:
        if not self.grids:
            return slice(None)
        rows = np.ones(self._point_count, np.bool_)
        rows[self._anchor_points] = False
        return rows

    def _compute_attached_mask(self) -> NDArray[np.bool_] | None:
        if self._primitive_kinds <= {_PARTICLE_KIND, *_VOLUME_KINDS}:
            return None
        vertex_points = document.get_vertex_points(self._document)
        is_attached = np.ones(len(vertex_points), np.bool_)
        for system in document.find_primitives(self._primitive_entries, {_PARTICLE_KIND}):
            is_attached[np.asarray(system.fields["vertex"], np.int64)] = False
        instance_vertices = self._find_instance_vertices() if len(vertex_points) >= MIN_INSTANCE_COUNT else []
        if len(instance_vertices) >= max(MIN_INSTANCE_COUNT, self._point_count / 2):
            is_attached[instance_vertices] = False
        attached = np.zeros(self._point_count, np.bool_)
        attached[vertex_points[is_attached]] = True
        return attached

    def _find_instance_vertices(self) -> list[int]:
        """Return the vertices of the spheres, and of the packed primitives if most share their geometry."""
        sphere_vertices, packed_vertices, geometries = list[int](), list[int](), set[str]()
        for primitive in document.find_primitives(self._primitive_entries, _INSTANCE_KINDS):
            if primitive.kind == "Sphere":
                sphere_vertices.append(primitive.fields["vertex"])
            else:
                parameters = parse_record(primitive.fields.get("parameters", {}))
                geometries.add(str(parameters.get("embedded") or parameters.get("filename") or primitive.kind))
                packed_vertices.append(primitive.fields["vertex"])
        return sphere_vertices + (packed_vertices if 2 * len(geometries) <= len(packed_vertices) else [])

    def _build_edited_attribute(self, name: str, values: NDArray[Any]) -> Attribute:
        old = self._point_attributes.get(name)
        if self.grids or (old and name == POSITION and old.body["size"] == 4):
            non_anchor_values = values
            shape = (self._point_count, *non_anchor_values.shape[1:])
            values = old.decode_numbers(self._point_count).copy() if old else np.zeros(shape, non_anchor_values.dtype)
            (values[:, :3] if name == POSITION else values)[self._select_non_anchor_rows()] = non_anchor_values
        return old.with_numbers(values) if old and old.kind == "numeric" else Attribute.from_values(name, values)

    def _replace_volumes(self, geometry: Record, volumes: Mapping[int, Volume]) -> Record:
        """Replace `volumes`. Each gets a new payload, so that primitives that shared its old payload are unchanged."""
        used_keys = document.get_shared_voxels(self._document)
        keys = (key for number in itertools.count() if (key := f"voxels:{number:#x}") not in used_keys)
        changes, added = {}, {}
        for index, volume in volumes.items():
            old = self._volume_primitives[index]
            if isinstance(old, VdbPrimitive):
                fields = old.encode_fields(volume)
                if (offset := old.compute_anchor_offset(volume)) is not None:
                    geometry = document.translate_anchor_point(geometry, fields["vertex"], offset)
            else:
                fields, payload = old.encode_volume(volume)
                if "sharedvoxels" in fields:
                    fields = {**fields, "sharedvoxels": next(keys)}
                    added[fields["sharedvoxels"]] = payload
                else:
                    fields = {**fields, "voxels": payload}
            changes[old.primitive.index] = fields
        entries = document.replace_primitives(self._primitive_entries, changes)
        return document.add_shared_voxels({**geometry, "primitives": entries}, added)

    def _add_grids(self, geometry: Record, changes: GridChanges) -> Record:
        if changes.replaced_indices:
            replaced = [self._volume_primitives[index].primitive for index in changes.replaced_indices]
            geometry = document.remove_volumes(geometry, replaced)
        fields = [make_vdb_fields(vertex, *grid) for vertex, grid in enumerate(changes.added, geometry["vertexcount"])]
        anchors = [volume.world_from_index[:3, 3] for _, volume in changes.added]
        names = [grid.name for grid, _ in changes.added]
        return document.remove_count_summaries(document.append_vdb_primitives(geometry, names, fields, anchors))

    def _collect_world_boxes(self, geometry: Record, changes: GridChanges) -> list[Any]:
        sparse = {k: v for k, v in changes.edited.items() if isinstance(self._volume_primitives[k], VdbPrimitive)}
        stale_indices = {*sparse, *changes.replaced_indices}
        boxes = [grid.world_box for index, grid in enumerate(self.grids) if index not in stale_indices]
        for volume in (*sparse.values(), *(volume for _, volume in changes.added)):
            boxes.append(compute_spatial_info(volume.world_from_index, volume.index_box()).get("world_box"))
        all_positions = document.get_attributes(geometry, "point")[POSITION].decode_numbers(self._point_count)
        positions = all_positions[self._select_non_anchor_rows(), :3]
        # Only the stored bounds give the extent of spheres, packed primitives and read-only grids.
        other_kinds = self._primitive_kinds - _POINT_BOUNDED_KINDS - _VOLUME_KINDS
        has_unknown_extent = other_kinds or any(grid.refusal for grid in self.grids)
        stored_bounds = document.get_stored_bounds(geometry) if has_unknown_extent else None
        if stored_bounds is not None and other_kinds & _INSTANCE_KINDS and POSITION in self.point_edits:
            offset_bounds = compute_finite_bounds(all_positions[:, :3] - self._decode_positions())
            stored_bounds = stored_bounds if offset_bounds is None else stored_bounds + offset_bounds
        return [*boxes, compute_finite_bounds(positions), stored_bounds]


def write_houdini(path: Path, contents: CacheContents) -> None:
    """Write a new file: the particles first, then one VDB primitive and its anchor point for each grid."""
    points = Points(np.zeros((0, 3), np.float32)) if contents.points is None else contents.points
    grids = contents.grids
    geometry: Record = {
        "fileversion": SCHEMA_VERSION,
        "hasindex": False,
        "pointcount": len(points) + len(grids),
        "vertexcount": len(grids),
        "primitivecount": len(grids),
        "info": {"software": "vfx-stylize"},
        "topology": ["pointref", ["indices", list(range(len(points), len(points) + len(grids)))]],
        "attributes": [],
        "primitives": [document.make_primitive_entry("VDB", make_vdb_fields(n, *grid)) for n, grid in enumerate(grids)],
    }
    geometry = document.merge_attributes(geometry, "point", _build_point_attributes(points, contents))
    if grids:
        table = tuple(dict.fromkeys(grid.name for grid, _ in grids))
        names = StringAttribute(table, np.array([table.index(grid.name) for grid, _ in grids], np.int32))
        geometry = document.merge_attributes(geometry, "primitive", [Attribute.from_values("name", names)])
    if points.groups:
        geometry["pointgroups"] = [
            encode_group(k, _pad_rows(members, len(grids), 0)) for k, members in points.groups.items()
        ]
    boxes = [compute_spatial_info(volume.world_from_index, volume.index_box()).get("world_box") for _, volume in grids]
    geometry = document.replace_bounds(geometry, [points.compute_bounds(), *boxes])
    document.write_document(path, document.add_provenance(geometry, contents.provenance))


def _build_point_attributes(points: Points, contents: CacheContents) -> list[Attribute]:
    added_count = len(contents.grids)
    # Houdini keeps a VDB's anchor point at its transform's translation, and moves the grid if the two differ.
    anchors = [volume.world_from_index[:3, 3] for _, volume in contents.grids]
    return [
        Attribute.from_values(POSITION, _pad_rows(points.positions, added_count, anchors)),
        *(
            Attribute.from_values(k, _pad_rows(values, added_count, -1 if k == "id" else 0))
            for k, values in points.attributes.items()
        ),
        *(
            Attribute.from_values(k, StringAttribute(attribute.table, _pad_rows(attribute.indices, added_count, -1)))
            for k, attribute in points.string_attributes.items()
        ),
    ]


def _pad_rows(values: NDArray[Any], added_count: int, fill: Any) -> NDArray[Any]:
    if not added_count:
        return values
    return np.concatenate([values, np.broadcast_to(fill, (added_count, *values.shape[1:])).astype(values.dtype)])
