"""One Points, PolyMesh or SubD object at one time, in world space with Houdini's attribute names."""

import math
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import imath
import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.alembic.archive import Archive, Key, Metadata, Property, Sample
from vfx_stylize.caches.alembic.arrays import convert_to_imath, convert_to_numpy
from vfx_stylize.caches.alembic.hierarchy import (
    build_box,
    compute_world_from_local,
    get_child_bounds_key,
    iter_ancestor_paths,
    join_boxes,
)
from vfx_stylize.caches.cache import Matrix, get_tuple_size
from vfx_stylize.caches.scene_cache import check_topology, transform_attribute
from vfx_stylize.fields.mesh import Triangles, rotate_normals, triangulate_polygons
from vfx_stylize.fields.points import POSITION, Points, StringAttribute, compute_finite_bounds

POINTS_SCHEMA, MESH_SCHEMAS = "AbcGeom_Points_v1", ("AbcGeom_PolyMesh_v1", "AbcGeom_SubD_v1")
GEOMETRY, PARAMETERS, VALUES, INDICES = ".geom", ".arbGeomParams", ".vals", ".indices"
GROUP_PREFIX = "group_"
CONSTANT_SCOPES = ("con", "uni")
"""A Points object has one value in either."""
_BUILTIN_NAMES = {POSITION: "P", "v": ".velocities", "id": ".pointIds", "pscale": ".widths"}
_INTERPRETATIONS = {POSITION: "point", "v": "vector", "accel": "vector", "N": "normal", "Cd": "rgb"}
_POD_NAMES = {"Float32": "float32_t", "Int32": "int32_t", "Uint64": "uint64_t", "Boolean": "bool_t", "String": "string"}
_ARRAY_TYPES = {
    **{"Float32": imath.FloatArray, "Int32": imath.IntArray, "Uint64": imath.IntArray},
    **{"Boolean": imath.BoolArray, "String": imath.StringArray},
}


class GeometryObject:
    """Edits go to the tables of `archive`. `reader` gives the transforms, and is None for a new archive."""

    def __init__(self, archive: Archive, reader: Any, path: str, seconds: float) -> None:
        self._archive, self._reader, self._path, self._seconds = archive, reader, path, seconds
        self._is_mesh = archive.objects[path]["schema"] in MESH_SCHEMAS
        self._position_key = (path, GEOMETRY, "P")
        self.group_name = re.sub(r"\W", "_", path[1:])

    @cached_property
    def point_count(self) -> int:
        return len(self._archive.read_value(self._position_key, self._seconds) or ())

    @cached_property
    def sample_times(self) -> list[float]:
        return self._archive.list_frames(self._position_key)

    def read_points(self) -> Points:
        attributes, string_attributes, groups = {}, {}, {}
        for name, key in self._keys.items():
            values = self._read_per_point_values(key)
            if values is None:
                continue
            if values.dtype.kind == "U":
                table, indices = np.unique(values, return_inverse=True)
                string_attributes[name] = StringAttribute(tuple(table.tolist()), indices.astype(np.int32))
            elif name.startswith(GROUP_PREFIX) and values.dtype == np.bool_ and values.ndim == 1:
                groups[name.removeprefix(GROUP_PREFIX)] = values
            else:
                attributes[name] = transform_attribute(name, values, self._world_from_local, width_scale=0.5)
        positions = attributes.pop(POSITION, np.zeros((0, 3), np.float32))
        attached_mask = np.ones(len(positions), np.bool_) if self._is_mesh else None
        return Points(positions, attributes, string_attributes, groups, attached_mask)

    def read_triangles(self) -> Triangles:
        """Alembic's polygons are clockwise."""
        counts, corners = self._read_topology()
        return corners[triangulate_polygons(counts)][:, :: 1 if np.linalg.det(self._world_from_local) < 0 else -1]

    def write_attribute(self, name: str, values: NDArray[Any] | StringAttribute) -> None:
        """Replace the sample at this object's time. A mesh's normals turn with its positions."""
        if isinstance(values, StringAttribute):
            values = np.array([*values.table, ""])[values.indices]
        values = transform_attribute(name, values, np.linalg.inv(self._world_from_local), width_scale=2)
        if name not in self._keys:
            self._create_attribute(name, values)
        elif self._is_per_polygon(self._keys[name]):
            raise ValueError(f"{name!r} of {self._path} belongs to its polygons, and cannot take point values")
        if name == POSITION and self._is_mesh:
            self._update_normals(values)
        self._write_values(self._keys[name], values)
        if name == POSITION:
            self._update_bounds(compute_finite_bounds(values))

    @cached_property
    def _world_from_local(self) -> Matrix:
        return compute_world_from_local(self._reader, self._path, self._seconds) if self._reader else np.eye(4)

    @cached_property
    def _keys(self) -> dict[str, Key]:
        """By attribute name, the key of its array, or of the compound that holds its values and indices."""
        stored_keys, parent = [*self._archive.properties, *self._archive.compounds], (self._path, GEOMETRY)
        parameters = {key[-1]: key for key in stored_keys if key[:-1] == (*parent, PARAMETERS)}
        builtins = {name: (*parent, stored_name) for name, stored_name in _BUILTIN_NAMES.items()}
        return parameters | {name: key for name, key in builtins.items() if key in stored_keys}

    def _get_value_key(self, key: Key) -> Key:
        return (*key, VALUES) if key in self._archive.compounds else key

    def _get_metadata(self, key: Key) -> Metadata:
        return (
            self._archive.compounds[key] if key in self._archive.compounds else self._archive.properties[key].metadata
        )

    def _read_array(self, key: Key) -> NDArray[Any] | None:
        is_array = key in self._archive.properties and self._archive.properties[key].is_array
        return convert_to_numpy(self._archive.read_value(key, self._seconds)) if is_array else None

    def _read_values(self, key: Key) -> NDArray[Any] | None:
        """Return one row for each element of the attribute's scope."""
        if (values := self._read_array(self._get_value_key(key))) is None:
            return None
        if (indices := self._read_array((*key, INDICES))) is not None:
            values = values[indices]
        size = int(self._get_metadata(key).get("arrayExtent") or 1) * math.prod(values.shape[1:])
        return None if values.size % size else values.reshape(-1, size) if size > 1 else values

    def _read_per_point_values(self, key: Key) -> NDArray[Any] | None:
        if self._is_per_polygon(key) or (values := self._read_values(key)) is None:
            return None
        if len(values) == 1 and key[-1] != "P":
            return values.repeat(self.point_count, axis=0)
        return values if len(values) == self.point_count else None

    def _is_per_polygon(self, key: Key) -> bool:
        """Return whether the attribute belongs to polygons or their corners, so that it is no point attribute."""
        return self._is_mesh and self._get_metadata(key).get("geoScope") in ("uni", "fvr")

    def _read_topology(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        arrays = (self._read_array((self._path, GEOMETRY, name)) for name in (".faceCounts", ".faceIndices"))
        counts, corners = (np.zeros(0, np.int64) if each is None else each.astype(np.int64) for each in arrays)
        check_topology(f".faceIndices of {self._path}", counts, corners, self.point_count)
        return counts, corners

    def _write_values(self, key: Key, values: NDArray[Any]) -> None:
        array_type = type(self._archive.read_value(value_key := self._get_value_key(key), self._seconds))
        array = convert_to_imath(values, array_type)
        self._set_sample(value_key, array)
        if (*key, INDICES) in self._archive.properties:
            self._set_sample((*key, INDICES), build_index_array(len(array)))
        if not self._is_per_polygon(key) and self._get_metadata(key).get("geoScope") in CONSTANT_SCOPES:
            self._set_per_point_scope(key)

    def _set_per_point_scope(self, key: Key) -> None:
        """An attribute has one scope for all times, so its other samples are expanded too."""
        archive, positions = self._archive, self._archive.properties[self._position_key]
        if key in archive.compounds:
            archive.compounds[key] = {**archive.compounds[key], "geoScope": "var"}
        stored = archive.properties[value_key := self._get_value_key(key)]
        archive.properties[value_key] = replace(stored, metadata={**stored.metadata, "geoScope": "var"})
        stored = archive.properties[row_key := (*key, INDICES) if key in archive.compounds else key]

        def read_expanded(index: int) -> Sample:
            return expand_constant(stored.read_sample(index), len(positions.read_sample(index).value))

        if stored.sample_count == positions.sample_count:
            archive.properties[row_key] = replace(stored, read_sample=read_expanded)

    def _set_sample(self, key: Key, value: Any) -> None:
        """A property with fewer samples than the positions takes their sampling, so that other times are unchanged."""
        stored, positions = self._archive.properties[key], self._archive.properties[self._position_key]
        resampled = stored
        if stored.sample_count < positions.sample_count:
            resampled = replace(
                stored,
                sampling=positions.sampling,
                sample_count=positions.sample_count,
                read_sample=lambda index: stored.read_sample(
                    stored.find_index(positions.sampling.getSampleTime(index))
                ),
            )
        self._archive.properties[key] = resampled.with_values({resampled.find_index(self._seconds): value})

    def _create_attribute(self, name: str, values: NDArray[Any]) -> None:
        """Add an empty property for `values`."""
        size, kind = get_tuple_size(values), values.dtype.kind
        if size == 3:
            is_builtin = kind == "f" and (name in (POSITION, "v") or (name == "N" and self._is_mesh))
        else:
            is_builtin = size == 1 and kind in {"id": "iu", "pscale": "f"}.get(name, "") and not self._is_mesh
        pod = {"f": "Float32", "b": "Boolean", "U": "String"}.get(kind, "Uint64" if is_builtin else "Int32")
        array_type, extent, metadata = _ARRAY_TYPES[pod], 1, {"geoScope": "vtx" if self._is_mesh else "var"}
        if kind == "f" and size in (2, 3):
            interpretation = _INTERPRETATIONS.get(name, "vector") if size == 3 else "vector"
            array_type = imath.C3fArray if interpretation == "rgb" else imath.V3fArray if size == 3 else imath.V2fArray
            extent, metadata["interpretation"] = size, interpretation
        if not is_builtin or name in ("pscale", "N"):
            metadata |= {"isGeomParam": "true", "podName": _POD_NAMES[pod], "podExtent": str(extent)}
            metadata["arrayExtent"] = str(size // extent)
        key = (
            self._path,
            GEOMETRY,
            *([_BUILTIN_NAMES.get(name, name)] if is_builtin else [PARAMETERS, name.replace("/", "_")]),
        )
        self._archive.compounds.setdefault(key[:-1], {})
        created = Property.from_value(array_type(0), pod, extent, metadata)
        positions = self._archive.properties.get(self._position_key, created)
        self._archive.properties[key], self._keys[name] = replace(created, sampling=positions.sampling), key

    def _update_normals(self, positions: NDArray[Any]) -> None:
        key, (counts, corners) = (self._path, GEOMETRY, "N"), self._read_topology()
        if (normals := self._read_values(key)) is None or (old := self._read_array(self._position_key)) is None:
            return
        rows_by_scope = {"fvr": corners, "uni": corners[np.cumsum(counts) - 1]}
        rows = rows_by_scope.get(self._get_metadata(key).get("geoScope", ""), np.arange(len(old)))
        if len(normals) == len(rows):
            triangles = corners[triangulate_polygons(counts)]
            self._write_values(key, rotate_normals(normals, rows, old, positions, triangles))

    def _update_bounds(self, bounds: NDArray[np.float64] | None) -> None:
        """Replace the object's own bounds, and extend those that its ancestors hold."""
        archive = self._archive
        if archive.read_value(key := (self._path, GEOMETRY, ".selfBnds"), self._seconds) is not None:
            self._set_sample(key, build_box(bounds))
        for path in iter_ancestor_paths(self._path):
            if (old := archive.read_value(child_key := get_child_bounds_key(path), self._seconds)) is not None:
                local_from_world = np.linalg.inv(compute_world_from_local(self._reader, path, self._seconds))
                self._set_sample(
                    child_key, join_boxes(old, build_box(bounds, local_from_world @ self._world_from_local))
                )


def build_index_array(count: int) -> Any:
    """Return 0 to `count` - 1. The bindings can fill an unsigned array only element by element."""
    return convert_to_imath(np.arange(count), imath.UnsignedIntArray)


def expand_constant(sample: Sample, count: int) -> Sample:
    """Return the single element of a constant attribute `count` times. Any other sample is returned as it is."""
    if len(sample.value) != 1 or count == 1:
        return sample
    return Sample(type(sample.value)(sample.value[0], count))
