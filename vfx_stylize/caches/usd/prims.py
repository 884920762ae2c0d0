"""One Points, PointInstancer or Mesh prim at one time code, in world space with Houdini's attribute names."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pxr import Sdf, Tf, Usd, UsdGeom, Vt

from vfx_stylize.caches.cache import get_tuple_size
from vfx_stylize.caches.scene_cache import BUILTIN_TUPLE_SIZES, check_topology, transform_attribute
from vfx_stylize.fields.mesh import Triangles, rotate_normals, triangulate_polygons
from vfx_stylize.fields.points import POSITION, Points, StringAttribute, compute_finite_bounds

_BUILTIN_USD_NAMES = {
    POSITION: "points",
    "v": "velocities",
    "accel": "accelerations",
    "N": "normals",
    "id": "ids",
    "pscale": "widths",
    "Cd": "primvars:displayColor",
}
_HOUDINI_NAMES = {usd_name.removeprefix("primvars:"): name for name, usd_name in _BUILTIN_USD_NAMES.items()}
_GROUP_PREFIX = "group:"
_USD_TYPE_NAMES = {"float16": "half", "float32": "float", "float64": "double", "int32": "int", "int64": "int64"}
_USD_TYPE_NAMES |= {"bool": "bool", "uint8": "uchar", "uint32": "uint", "uint64": "uint64"}


class PointsPrim:
    """Reads and writes one Points prim at one time code."""

    schema_class = UsdGeom.Points
    usd_names: ClassVar[dict[str, str]] = _BUILTIN_USD_NAMES

    def __init__(self, prim: Any, time: float, *, is_sampled: bool = False) -> None:
        """With `is_sampled`, edits are time samples even if the prim is static."""
        self._schema, self._time, self._is_sampled = self.schema_class(prim), time, is_sampled
        self._world_from_local = np.array(self._schema.ComputeLocalToWorldTransform(time)).T
        self._positions = prim.GetAttribute(self.usd_names[POSITION])
        self.path = str(prim.GetPath())
        self.group_name: str = Tf.MakeValidIdentifier(self.path[1:])
        self.point_count = len(self._positions.Get(time) or [])
        self.sample_times: list[float] = self._positions.GetTimeSamples()
        # A primvar overrides the built-in attribute of its name.
        sources = {name: prim.GetAttribute(usd_name) for name, usd_name in self.usd_names.items()}
        for primvar in UsdGeom.PrimvarsAPI(prim).GetPrimvarsWithAuthoredValues():
            sources[_HOUDINI_NAMES.get(primvar.GetPrimvarName(), primvar.GetPrimvarName())] = primvar.GetAttr()
        self._usd_attributes = {name: source for name, source in sources.items() if source.HasAuthoredValue()}

    def read_points(self) -> Points:
        attributes, string_attributes, groups = {}, {}, {}
        for name, source in self._usd_attributes.items():
            values = self._read_per_point_values(source)
            if isinstance(values, StringAttribute):
                string_attributes[name] = values
            elif values is not None and name.startswith(_GROUP_PREFIX) and values.ndim == 1:
                groups[name.removeprefix(_GROUP_PREFIX)] = values.astype(np.bool_)
            elif values is not None:
                attributes[name] = transform_attribute(name, values, self._world_from_local, width_scale=0.5)
        return Points(attributes.pop(POSITION, np.zeros((0, 3), np.float32)), attributes, string_attributes, groups)

    def read_triangles(self) -> Triangles:
        return np.zeros((0, 3), np.int64)

    def write_attribute(self, name: str, values: NDArray[Any] | StringAttribute) -> None:
        """Author `values` at this prim's time code. Other time samples are unchanged."""
        if isinstance(values, StringAttribute):
            primvar = self._create_primvar(name, Sdf.ValueTypeNames.StringArray, get_tuple_size(values.indices))
            primvar.Set([*values.table, ""])
            primvar.SetIndices(Vt.IntArray.FromNumpy(values.indices.reshape(-1) % (len(values.table) + 1)))
            return
        values = transform_attribute(name, values, np.linalg.inv(self._world_from_local), width_scale=2)
        source = self._usd_attributes.get(name) or self._create_attribute(name, values)
        time = self._get_edit_time(source)
        self._bake_time_samples(source)
        self._set_vertex_interpolation(source, time)
        array_type = source.GetTypeName().type.pythonClass
        template = np.array(array_type(1))
        source.Set(
            array_type.FromNumpy(np.array(values, template.dtype, order="C").reshape(-1, *template.shape[1:])), time
        )
        if name in (POSITION, "pscale"):
            self._update_extent(time)

    def write_group(self, name: str, members: NDArray[np.bool_]) -> None:
        self.write_attribute(_GROUP_PREFIX + Tf.MakeValidIdentifier(name), members)

    def _get_edit_time(self, source: Any) -> Any:
        is_sampled = self._is_sampled or self.sample_times or source.GetNumTimeSamples()
        return self._time if is_sampled else Usd.TimeCode.Default()

    def _update_extent(self, time: Any) -> None:
        if (extent := self._compute_extent(time)) is not None:
            self._bake_time_samples(self._schema.GetExtentAttr())
            self._schema.GetExtentAttr().Set(extent, time)

    def _compute_extent(self, time: Any) -> Any:
        box = compute_finite_bounds(np.array(self._positions.Get(time) or [], np.float32).reshape(-1, 3))
        widths = self._usd_attributes.get("pscale", self._schema.GetWidthsAttr()).Get(time)
        radius = np.max(np.array(widths or [0])) / 2
        return None if box is None else Vt.Vec3fArray.FromNumpy(box + np.array([[-radius], [radius]]))

    def _bake_time_samples(self, source: Any) -> None:
        """Author the current value at every sample time; otherwise one new sample would apply to all times."""
        for time, value in {time: source.Get(time) for time in {*self.sample_times, *source.GetTimeSamples()}}.items():
            source.Set(Sdf.ValueBlock() if value is None else value, time)

    def _read_per_point_values(self, source: Any) -> NDArray[Any] | StringAttribute | None:
        """Return one value for each point, or None if `source` is neither constant nor per point."""
        value = source.Get(self._time)
        if value is None or not source.GetTypeName().isArray:
            return None
        primvar = UsdGeom.Primvar(source)
        values, table = np.asarray(value), None
        if source.GetTypeName() in (Sdf.ValueTypeNames.StringArray, Sdf.ValueTypeNames.TokenArray):
            table, values = np.unique(values.astype(str), return_inverse=True)
        if primvar and primvar.IsIndexed():
            values = values[np.asarray(primvar.GetIndices(self._time), np.int64)]
        element_size = primvar.GetElementSize() if primvar else 1
        if values.dtype.kind not in "biuf" or len(values) not in (element_size, element_size * self.point_count):
            return None
        size = element_size * math.prod(values.shape[1:])
        values = np.array(np.broadcast_to(values.reshape(-1, size), (self.point_count, size)))
        values = values[:, 0] if size == 1 else values
        return values if table is None else StringAttribute(tuple(table.tolist()), values.astype(np.int32))

    def _set_vertex_interpolation(self, source: Any, time: Any) -> None:
        primvar = UsdGeom.Primvar(source)
        if primvar and primvar.IsIndexed():
            self._bake_time_samples(primvar.GetIndicesAttr())
            indices = np.arange(self.point_count * primvar.GetElementSize(), dtype="i4")
            primvar.SetIndices(Vt.IntArray.FromNumpy(indices), time)
        if primvar and primvar.GetInterpolation() in ("constant", "uniform"):
            primvar.SetInterpolation("vertex")
        elif source.GetName() == "widths":
            self._schema.SetWidthsInterpolation("vertex")

    def _create_attribute(self, name: str, values: NDArray[Any]) -> Any:
        size = get_tuple_size(values)
        if name in self.usd_names and BUILTIN_TUPLE_SIZES.get(name) == size:
            return self._schema.GetPrim().GetAttribute(self.usd_names[name])
        base = _USD_TYPE_NAMES.get(values.dtype.name, "int" if values.dtype.kind in "iu" else "double")
        if vector := Sdf.ValueTypeNames.Find(f"{base}{size}[]" if size <= 4 else ""):
            return self._create_primvar(name, vector, 1).GetAttr()
        return self._create_primvar(name, Sdf.ValueTypeNames.Find(f"{base}[]"), size).GetAttr()

    def _create_primvar(self, name: str, value_type: Any, element_size: int) -> Any:
        valid_name = ":".join(map(Tf.MakeValidIdentifier, name.split(":")))
        api = UsdGeom.PrimvarsAPI(self._schema.GetPrim())
        return api.CreatePrimvar(valid_name, value_type, "vertex", element_size if element_size > 1 else -1)


class InstancerPrim(PointsPrim):
    """Each instance is a particle. Its `pscale` is its prototype's radius, times the geometric mean of its `scales`."""

    schema_class = UsdGeom.PointInstancer
    usd_names: ClassVar[dict[str, str]] = {
        **{name: _BUILTIN_USD_NAMES[name] for name in ("v", "accel", "id", "Cd")},
        POSITION: "positions",
        "protoindex": "protoIndices",
    }

    def read_points(self) -> Points:
        points, radii = super().read_points(), self._compute_radii()
        is_visible = np.array(self._schema.ComputeMaskAtTime(self._time), np.bool_)
        points = points if radii is None else points.with_attributes({"pscale": radii})
        return replace(points, attached_mask=~is_visible) if len(is_visible) == len(points) else points

    def write_attribute(self, name: str, values: NDArray[Any] | StringAttribute) -> None:
        if name != "pscale" or isinstance(values, StringAttribute) or (radii := self._compute_radii()) is None:
            super().write_attribute(name, values)
            return
        factors = np.divide(values, radii, out=np.ones_like(radii), where=radii > 0)
        scales, attribute = self._read_scales() * factors[:, None], self._schema.GetScalesAttr()
        time = self._get_edit_time(attribute)
        self._bake_time_samples(attribute)
        attribute.Set(Vt.Vec3fArray.FromNumpy(scales), time)
        self._update_extent(time)

    def _compute_extent(self, time: Any) -> Any:
        return self._schema.ComputeExtentAtTime(time, time) or None

    def _read_scales(self) -> NDArray[np.float32]:
        scales = np.array(self._schema.GetScalesAttr().Get(self._time) or [], np.float32)
        return scales if len(scales) == self.point_count else np.ones((self.point_count, 3), np.float32)

    def _compute_radii(self) -> NDArray[np.float32] | None:
        """Return (N,) radii in world space, or None if no prototype has bounds."""
        stage, paths = self._schema.GetPrim().GetStage(), self._schema.GetPrototypesRel().GetTargets()
        bounds = UsdGeom.BBoxCache(self._time, ["default", "render", "proxy"])
        boxes = [
            bounds.ComputeLocalBound(p).ComputeAlignedRange() if p else None for p in map(stage.GetPrimAtPath, paths)
        ]
        radii = np.array([np.mean(box.GetSize()) / 2 if box and not box.IsEmpty() else 0 for box in boxes])
        indices = np.array(self._schema.GetProtoIndicesAttr().Get(self._time) or [], np.int64)
        if not radii.any() or not self.point_count:
            return None
        if len(indices) != self.point_count or indices.min() < 0 or indices.max() >= len(radii):
            raise ValueError(f"protoIndices of {self.path} must hold {self.point_count} values below {len(radii)}")
        local_radii = radii[indices] * np.cbrt(np.abs(self._read_scales().prod(axis=1)))
        return transform_attribute("pscale", local_radii, self._world_from_local, width_scale=1)


class MeshPrim(PointsPrim):
    """Its points are attached, and its normals turn with them."""

    schema_class = UsdGeom.Mesh
    usd_names: ClassVar[dict[str, str]] = {name: _BUILTIN_USD_NAMES[name] for name in (POSITION, "v", "accel", "Cd")}

    def read_points(self) -> Points:
        return replace(super().read_points(), attached_mask=np.ones(self.point_count, np.bool_))

    def read_triangles(self) -> Triangles:
        counts, corners = self._read_topology()
        is_reversed = (self._schema.GetOrientationAttr().Get() == "leftHanded") != (
            np.linalg.det(self._world_from_local) < 0
        )
        return corners[triangulate_polygons(counts)][:, :: -1 if is_reversed else 1]

    def write_attribute(self, name: str, values: NDArray[Any] | StringAttribute) -> None:
        old = np.array(self._positions.Get(self._time))
        super().write_attribute(name, values)
        if name == POSITION:
            self._update_normals(old, np.array(self._positions.Get(self._time)))

    def _read_per_point_values(self, source: Any) -> NDArray[Any] | StringAttribute | None:
        """A mesh may have as many faces as points, as a torus of quads does."""
        return None if source.GetMetadata("interpolation") == "uniform" else super()._read_per_point_values(source)

    def _read_topology(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        attributes = self._schema.GetFaceVertexCountsAttr(), self._schema.GetFaceVertexIndicesAttr()
        counts, corners = (np.array(each.Get(self._time) or [], np.int64) for each in attributes)
        check_topology(f"faceVertexIndices of {self.path}", counts, corners, self.point_count)
        return counts, corners

    def _update_normals(self, old: NDArray[Any], new: NDArray[Any]) -> None:
        primvar = UsdGeom.PrimvarsAPI(self._schema.GetPrim()).GetPrimvar("normals")
        is_primvar, (counts, corners) = bool(primvar and primvar.HasAuthoredValue()), self._read_topology()
        source = primvar.GetAttr() if is_primvar else self._schema.GetNormalsAttr()
        normals = np.array((primvar.ComputeFlattened(self._time) if is_primvar else source.Get(self._time)) or [])
        interpolation = primvar.GetInterpolation() if is_primvar else self._schema.GetNormalsInterpolation()
        rows_by_interpolation = {"faceVarying": corners, "uniform": corners[np.cumsum(counts) - 1]}
        if len(normals) != len(rows := rows_by_interpolation.get(interpolation, np.arange(len(old)))):
            return
        rotated = rotate_normals(normals, rows, old, new, corners[triangulate_polygons(counts)])
        time = self._get_edit_time(source)
        self._bake_time_samples(source)
        source.Set(Vt.Vec3fArray.FromNumpy(rotated.astype(np.float32)), time)
        if is_primvar and primvar.IsIndexed():
            self._bake_time_samples(primvar.GetIndicesAttr())
            primvar.SetIndices(Vt.IntArray.FromNumpy(np.arange(len(rows), dtype="i4")), time)

    def _compute_extent(self, time: Any) -> Any:
        return self._schema.ComputeExtent(self._positions.Get(time))


def find_particle_paths(stage: Any, *, prefers_meshes: bool = False) -> list[str]:
    """Return the paths of the Points prims, or if there are none, of the PointInstancers, or else of the Meshes.

    With `prefers_meshes`, the Meshes come first. Otherwise those of a stage with a Volume are its set, and are not
    returned. Prototypes are skipped.
    """
    points, instancers, meshes, has_volume, prims = [], [], [], False, iter(stage.Traverse())
    for prim in prims:
        if prim.IsA(UsdGeom.PointInstancer):
            instancers.append(str(prim.GetPath()))
            prims.PruneChildren()
        elif prim.IsA(UsdGeom.Points):
            points.append(str(prim.GetPath()))
        elif prim.IsA(UsdGeom.Mesh):
            meshes.append(str(prim.GetPath()))
        has_volume |= prim.GetTypeName() == "Volume"
    if prefers_meshes and meshes:
        return meshes
    return points or instancers or ([] if has_volume else meshes)


def open_particle_prim(stage: Any, path: str, time: float, *, is_sampled: bool = False) -> PointsPrim:
    prim = stage.GetPrimAtPath(path)
    prim_class = next((each for each in (InstancerPrim, MeshPrim) if prim.IsA(each.schema_class)), PointsPrim)
    return prim_class(prim, time, is_sampled=is_sampled)
