"""The points or meshes of an Alembic archive, read at one time and concatenated; and new archives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import imath
import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.alembic.archive import (
    APPLICATION_KEY,
    ROOT,
    Archive,
    Property,
    build_sampling,
    open_reader,
    write_archive,
)
from vfx_stylize.caches.alembic.arrays import convert_to_imath
from vfx_stylize.caches.alembic.geometry import GEOMETRY, GROUP_PREFIX, MESH_SCHEMAS, POINTS_SCHEMA, GeometryObject
from vfx_stylize.caches.cache import PROVENANCE_KEY, CacheContents
from vfx_stylize.caches.conversion import reject_added_grids
from vfx_stylize.caches.guards import translate_encode_errors, translate_read_errors
from vfx_stylize.caches.scene_cache import SceneCache
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.points import POSITION, Points, StringAttribute
from vfx_stylize.fields.volume import Volume

APPLICATION_NAME = "vfx-stylize"


class AlembicCache(SceneCache):
    """`time` is a frame number, by default that of the earliest sample."""

    format = "Alembic"
    up_axis = "y"

    def __init__(self, path: Path, time: float | None = None) -> None:
        self.path, self.time = path, 0.0
        with translate_read_errors(path):
            self._reader = open_reader(path)
            self.archive = archive = Archive.from_reader(path, self._reader)
            self.has_own_signature = archive.objects[ROOT].get(APPLICATION_KEY) == APPLICATION_NAME
            self._part_paths = find_geometry_paths(archive, prefers_meshes=False)
            self._mesh_paths = find_geometry_paths(archive, prefers_meshes=True)
            if not self._part_paths:
                remedy = "Export the particles or the surface as one of those; a camera goes to --camera"
                raise CacheError(path, "it has no Points, PolyMesh or SubD object", remedy)
            self.sample_times = self._collect_sample_times()
            self.time = min(self.sample_times, default=0.0) if time is None else time
            self.provenance = archive.read_value((ROOT, PROVENANCE_KEY), 0)

    @property
    def seconds(self) -> float:
        return self.time / self.archive.get_fps()

    def list_unconvertible_data(self) -> list[str]:
        other_count = len(self.archive.objects) + len(self.archive.instances) - len(self._part_paths) - 1
        return [
            "the hierarchy, its metadata, attributes that are not per point, and the upper half of 64-bit integers",
            *(["the meshes' polygons"] if len(self.read_triangles()) else []),
            *([f"{other_count:,} other objects"] if other_count else []),
            *self._describe_dropped_samples(),
        ]

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        reject_added_grids(path, self.format, added)
        archive = self._extract_sample() if self._is_isolated else self.archive.copy()
        with translate_encode_errors(path):
            for part, name, values in self._iter_part_edits(self._open_parts(archive)):
                part.write_attribute(name, values)
        write_archive(path, archive, provenance)

    def _extract_sample(self) -> Archive:
        """Return a copy in which each animated property has only its sample at `time`."""
        archive, fps = self.archive.copy(), self.archive.get_fps()
        archive.set_fps(fps)
        archive.samplings = [sampling := build_sampling([self.time], fps)]
        for key, stored in self.archive.properties.items():
            if stored.sample_count > 1 or (stored.sample_count and key[1:] == (GEOMETRY, "P")):
                archive.properties[key] = stored.extract_sample(self.seconds, sampling)
        return archive

    def _open_parts(self, archive: Archive | None = None) -> list[GeometryObject]:
        return [GeometryObject(archive or self.archive, self._reader, path, self.seconds) for path in self._part_paths]


def find_geometry_paths(archive: Archive, *, prefers_meshes: bool) -> list[str]:
    """Return the paths of the Points objects or of the meshes. Where the archive has only one kind, it is that."""
    points = [path for path, metadata in archive.objects.items() if metadata.get("schema") == POINTS_SCHEMA]
    meshes = [path for path, metadata in archive.objects.items() if metadata.get("schema") in MESH_SCHEMAS]
    if meshes and archive.objects[ROOT].get(APPLICATION_KEY) == APPLICATION_NAME:
        # An empty frame of a converted mesh sequence adds an empty Points object.
        points = [path for path in points if _has_points(archive.properties[path, GEOMETRY, "P"])]
    return (meshes or points) if prefers_meshes else (points or meshes)


def _has_points(positions: Property) -> bool:
    return any(len(positions.read_sample(index).value) for index in range(positions.sample_count))


def write_alembic(path: Path, contents: CacheContents) -> None:
    """The points of `contents.triangles` become the object /mesh, and the others /points."""
    points = Points(np.zeros((0, 3), np.float32)) if contents.points is None else contents.points
    triangles = np.zeros((0, 3), np.int64) if contents.triangles is None else contents.triangles
    archive = Archive({ROOT: {APPLICATION_KEY: APPLICATION_NAME}})
    is_mesh_point = np.bincount(triangles.ravel(), minlength=len(points)) > 0
    if len(triangles):
        corners = (np.cumsum(is_mesh_point) - 1)[triangles[:, ::-1]]
        _add_object(archive, "/mesh", MESH_SCHEMAS[0], points, is_mesh_point)
        for name, values in ((".faceIndices", corners), (".faceCounts", np.full(len(corners), 3))):
            array = convert_to_imath(values, imath.IntArray)
            archive.properties["/mesh", GEOMETRY, name] = Property.from_value(array, "Int32")
    if not (len(triangles) and is_mesh_point.all()):
        if "id" not in points.attributes:  # The schema requires them.
            points = points.with_attributes({"id": np.arange(len(points))})
        _add_object(archive, "/points", POINTS_SCHEMA, points, ~is_mesh_point)
    write_archive(path, archive, contents.provenance)


def _add_object(archive: Archive, path: str, schema: str, points: Points, is_selected: NDArray[np.bool_]) -> None:
    archive.compounds[path, GEOMETRY] = metadata = {"schema": schema, "schemaBaseType": "AbcGeom_GeomBase_v1"}
    archive.objects[path] = metadata | {"schemaObjTitle": f"{schema}:{GEOMETRY}"}
    bounds = Property.from_value(imath.Box3d(), "Float64", 6, {"interpretation": "box"}, is_array=False)
    archive.properties[path, GEOMETRY, ".selfBnds"] = bounds
    part = GeometryObject(archive, None, path, 0)
    columns: dict[str, NDArray[Any]] = {POSITION: points.positions, **points.attributes}
    columns |= {GROUP_PREFIX + name: members for name, members in points.groups.items()}
    for name, values in columns.items():
        part.write_attribute(name, values[is_selected])
    for name, strings in points.string_attributes.items():
        part.write_attribute(name, StringAttribute(strings.table, strings.indices[is_selected]))
