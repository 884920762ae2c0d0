"""Geometry, with Houdini's behaviour: a .vdb keeps only VDBs, and no two saves have the same bytes."""

import copy
import itertools
import pickle
import time
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
from hou._basics import GeometryPermissionError, OperationFailed, attribData, attribType, primType, vdbData

import vfx_stylize
from vfx_stylize.caches.cache import CacheContents, GridInfo, compute_spatial_info
from vfx_stylize.caches.formats import open_cache, write_cache
from vfx_stylize.caches.houdini import document
from vfx_stylize.caches.houdini.attributes import Attribute
from vfx_stylize.fields.points import Points, StringAttribute

__all__ = [
    *("VDB", "Attrib", "Geometry", "Point", "PointGroup", "Polygon", "Prim", "PrimGroup", "Selection", "SopVerb"),
    *("Vertex", "Volume"),
]
_ids = itertools.count()


class _Element:
    def __init__(self, geometry, owner):
        self._geometry, self._owner, self._values, self._groups = geometry, owner, {}, set()

    def _get_default(self, name):
        if name not in self._geometry._defaults[self._owner]:
            raise OperationFailed(f"no attribute {name}")
        return self._geometry._defaults[self._owner][name]

    def attribValue(self, attrib):
        return self._values.get(attrib, self._get_default(attrib))

    def setAttribValue(self, name_or_attrib, attrib_value):
        self._geometry._mark_changed()
        self._get_default(name_or_attrib)
        self._values[name_or_attrib] = attrib_value


class Point(_Element):
    """Only the point of a primitive is an object. Free points are rows of arrays."""


class Vertex:
    def __init__(self, point):
        self._point = point

    def point(self):
        return self._point


class Prim(_Element):
    def __init__(self, geometry, volume=None, grid_class="fog"):
        super().__init__(geometry, attribType.Prim)
        self._volume, self._class, self._point = volume, grid_class, Point(geometry, attribType.Point)
        self._intrinsics = {"volumevisualmode": "smoke", "volumevisualdensity": 1.0, "volumevisualiso": 0.0}

    def _copy_to(self, geometry, kind=None):
        new = (kind or type(self))(geometry, self._volume, self._class)
        for source, copied in ((self, new), (self._point, new._point)):
            copied._values, copied._groups = dict(source._values), set(source._groups)
        new._intrinsics = dict(self._intrinsics)
        return new

    def type(self):
        return getattr(primType, type(self).__name__)

    def number(self):
        return self._geometry._prims.index(self)

    def stringAttribValue(self, attrib):
        return self.attribValue(attrib)

    def vertices(self):
        return iter([Vertex(self._point)])

    def intrinsicValue(self, intrinsic_name):
        return self._intrinsics[intrinsic_name]

    def setIntrinsicValue(self, intrinsic_name, value):
        self._geometry._mark_changed()
        self._intrinsics[intrinsic_name] = value


class Polygon(Prim): ...


class VDB(Prim):
    def isSDF(self):
        return self._class == "level set"

    def dataType(self):
        return vdbData.Vector3 if self._volume.values.ndim == 5 else vdbData.Float

    def volumeAverage(self):
        return float(self._volume.values.sum(dtype=float) / max(self._volume.active.sum(), 1))

    def sample(self, position):
        """Return the value of the nearest voxel."""
        index = tuple(np.linalg.solve(self._volume.world_from_index, [*position, 1])[:3].round().astype(int))
        return float(self._volume.to_dense((index, index)).item())


class Volume(Prim):
    isSDF, volumeAverage, sample = VDB.isSDF, VDB.volumeAverage, VDB.sample

    def resolution(self):
        return self._intrinsics["resolution"]

    def setAllVoxels(self, values):
        self._geometry._mark_changed()
        dense = np.reshape(values, self.resolution()[::-1]).T
        self._volume = vfx_stylize.Volume.from_dense(dense, world_from_index=self._volume.world_from_index)


class Attrib:
    def __init__(self, geometry, owner, name):
        self._geometry, self._owner, self._name = geometry, owner, name

    def name(self):
        return self._name

    def size(self):
        return np.size(self._geometry._defaults[self._owner][self._name])

    def dataType(self):
        kind = np.asarray(self._geometry._defaults[self._owner][self._name]).dtype.kind
        return {"f": attribData.Float, "U": attribData.String}.get(kind, attribData.Int)

    def destroy(self):
        self._geometry._mark_changed()
        del self._geometry._defaults[self._owner][self._name]
        if self._owner == attribType.Point:
            self._geometry._rows.pop(self._name)
        for element in (item for prim in self._geometry._prims for item in (prim, prim._point)):
            if element._owner == self._owner:
                element._values.pop(self._name, None)


class _Group:
    def __init__(self, name):
        self._name = name

    def name(self):
        return self._name

    def _add(self, element):
        element._geometry._mark_changed()
        element._groups.add(self._name)


class PrimGroup(_Group):
    def contains(self, prim):
        return self._name in prim._groups

    def add(self, prim_or_list_or_prim_group):
        self._add(prim_or_list_or_prim_group)


class PointGroup(_Group):
    def contains(self, point):
        return self._name in point._groups

    def add(self, point_or_list_or_point_group):
        self._add(point_or_list_or_point_group)


class Selection:
    def __init__(self, selection):
        assert selection, "an empty sequence has no kind of element"
        self._prims = list(selection)


class SopVerb:
    """Convert VDB. Each new primitive comes last, with the attributes and groups of the old one."""

    def setParms(self, p):
        assert p["conversion"] == 1
        self._numbers = list(map(int, p["group"].split()))

    def execute(self, dest, inputs):
        dest.merge(*inputs)
        natives = [dest._prims[number] for number in self._numbers]
        dest.deletePrims(natives)
        dest._prims += [prim._copy_to(dest, VDB) for prim in natives]


class Geometry:
    def __init__(self):
        self._locked = False
        self.clear()

    def _mark_changed(self):
        if self._locked:
            raise GeometryPermissionError("it is read-only")
        self._id, self._file = next(_ids), None

    def _copy_frozen(self):
        new = Geometry()
        new.merge(self)
        new._file, new._locked = self._file, True
        return new

    def _copy_translated(self, offset):
        new = Geometry()
        new.merge(self)
        new._rows["P"] = new._rows["P"] + np.float32(offset)
        for prim in new._prims:
            matrix = prim._volume.world_from_index.copy()
            matrix[:3, 3] += offset
            prim._volume = replace(prim._volume, world_from_index=matrix)
        return new

    def _add_points(self, rows, groups=None):
        new = Geometry()
        new._rows, new._point_groups = dict(rows), dict(groups or {})
        new._defaults[attribType.Point] = {k: np.zeros(v.shape[1:], v.dtype).tolist() for k, v in rows.items()}
        self.merge(new)

    def _add_vdb(self, name, volume, grid_class="fog"):
        self.addAttrib(attribType.Prim, "name", "")
        self._prims.append(prim := VDB(self, volume, grid_class))
        prim.setAttribValue("name", name)
        return prim

    def _list_attribs(self, owner):
        return tuple(Attrib(self, owner, name) for name in self._defaults[owner])

    def clear(self):
        self._mark_changed()
        self._prims, self._rows, self._point_groups, self._prim_groups = [], {"P": np.zeros((0, 3), "f4")}, {}, []
        self._faces = []
        """The point numbers of each polygon of a mesh. Unlike a `Polygon`, they can be saved."""
        self._defaults = {attribType.Point: {"P": [0.0] * 3}, attribType.Prim: {}, attribType.Global: {}}

    def merge(self, geometry, clone_data_ids=False, prims=None):
        """Attributes and groups are merged even if no copied element uses them."""
        self._mark_changed()
        counts = len(self._rows["P"]), 0 if prims else len(geometry._rows["P"])
        self._faces += [] if prims else [[counts[0] + point for point in face] for face in geometry._faces]
        for owner, defaults in geometry._defaults.items():
            self._defaults[owner] = copy.deepcopy(defaults) | self._defaults[owner]
        for table in ("_rows", "_point_groups"):
            tables, joined = (getattr(self, table), getattr(geometry, table)), {}
            for name, template in (tables[1] | tables[0]).items():
                parts = (
                    t.get(name, np.zeros((n, *template.shape[1:]), template.dtype))[:n]
                    for t, n in zip(tables, counts, strict=True)
                )
                joined[name] = np.concatenate(list(parts))
            setattr(self, table, joined)
        self._prim_groups = list(dict.fromkeys(self._prim_groups + geometry._prim_groups))
        self._prims += [prim._copy_to(self) for prim in geometry._prims if not prims or prim in prims._prims]

    def deletePrims(self, prims):
        self._mark_changed()
        assert all(prim._geometry is self for prim in prims)
        self._prims = [prim for prim in self._prims if prim not in prims]

    def createVolume(self, xres, yres, zres, bounding_box=None):
        self._mark_changed()
        (low, high), transform = bounding_box._corners, np.eye(4)
        size = (high - low) / (xres, yres, zres)
        transform[:3] = np.column_stack([np.diag(size), low + size / 2])
        self._prims.append(prim := Volume(self, vfx_stylize.Volume.from_dense([[[0]]], world_from_index=transform)))
        prim._intrinsics["resolution"] = xres, yres, zres
        return prim

    def createPolygon(self):
        self._mark_changed()
        self._prims.append(prim := Polygon(self))
        return prim

    def createPolygons(self, point_positions):
        self._mark_changed()
        self._faces += map(list, point_positions)

    def createPoints(self, point_positions):
        self._add_points({"P": np.array(point_positions, "f4")})

    def createPrimGroup(self, name):
        self._mark_changed()
        self._prim_groups.append(name)
        return PrimGroup(name)

    def addAttrib(self, type, name, default_value):
        self._mark_changed()
        self._defaults[type].setdefault(name, default_value)
        if type == attribType.Point:
            self._rows.setdefault(name, np.full((len(self._rows["P"]), *np.shape(default_value)), default_value))

    def setPrimStringAttribValues(self, name, values):
        for prim, value in zip(self._prims, values, strict=True):
            prim.setAttribValue(name, value)

    def attribValue(self, name_or_attrib):
        return self._defaults[attribType.Global][name_or_attrib]

    def pointFloatAttribValues(self, name):
        return tuple(self._rows[name].reshape(-1).tolist())

    def prims(self):
        return tuple(self._prims)

    def primsOfType(self, prim_type):
        return tuple(prim for prim in self._prims if prim.type() == prim_type)

    def countPrimType(self, type_or_name):
        return len(self.primsOfType(type_or_name)) + len(self._faces) * (type_or_name == primType.Polygon)

    def pointAttribs(self):
        return self._list_attribs(attribType.Point)

    def primAttribs(self):
        return self._list_attribs(attribType.Prim)

    def vertexAttribs(self):
        return ()

    def globalAttribs(self):
        return self._list_attribs(attribType.Global)

    def findPrimAttrib(self, name):
        return next((attribute for attribute in self.primAttribs() if attribute.name() == name), None)

    def primGroups(self):
        return tuple(map(PrimGroup, self._prim_groups))

    def pointGroups(self):
        return tuple(map(PointGroup, self._point_groups))

    def findPrimGroup(self, name):
        return PrimGroup(name) if name in self._prim_groups else None

    def findPointGroup(self, name):
        return PointGroup(name) if name in self._point_groups else None

    def vexAttribDataId(self):
        return (self._id,)

    def intrinsicValue(self, intrinsic_name):
        if intrinsic_name == "pointcount":
            return len(self._rows["P"]) + len(self._prims)
        assert intrinsic_name == "bounds"
        volumes = [prim._volume for prim in self._prims if prim._volume]
        infos = [compute_spatial_info(volume.world_from_index, volume.index_box()) for volume in volumes]
        boxes = [info.get("world_box", ()) for info in infos]
        corners = np.concatenate([self._rows["P"], np.reshape([box for box in boxes if box], (-1, 3))])
        return tuple(np.stack([corners.min(0), corners.max(0)], 1).reshape(-1)) if len(corners) else (0.0,) * 6

    def data(self):
        """Not a valid bgeo, but in its order: the date precedes the topology, and each VDB has a new UUID."""
        parts = [f"date {time.time()} topology {self._defaults}".encode()]
        parts += [values.tobytes() for values in (*self._rows.values(), *self._point_groups.values())]
        for prim in self._prims:
            header = b" BDV" + bytes(17) + str(uuid.uuid4()).encode()
            parts += [header * (prim.type() == primType.VDB), repr(prim._values).encode()]
            parts += (
                [pickle.dumps(prim._volume.world_from_index), prim._volume.values.tobytes()] if prim._volume else []
            )
        return b"".join(parts)

    def saveToFile(self, file_name):
        if not Path(file_name).parent.is_dir():
            raise OperationFailed(f"cannot write {file_name}")
        if self._file and file_name.endswith(".bgeo.sc"):
            Path(file_name).write_bytes(self._file)
            return
        vdbs, points, rows = self.primsOfType(primType.VDB), None, dict(self._rows)
        if not file_name.endswith(".vdb"):
            assert len(vdbs) == len(self._prims), "the mock writes other primitives only as it read them"
            points = Points(rows.pop("P"), rows, groups=self._point_groups)
        infos = [
            GridInfo(name=p._values.get("name", ""), value_type="float", components=1, grid_class=p._class)
            for p in vdbs
        ]
        grids = [(info, prim._volume) for info, prim in zip(infos, vdbs, strict=True)]
        write_cache(file_name, CacheContents(grids=grids, points=points))
        if self._faces and points:
            _append_polygons(Path(file_name), self._faces, [info.name for info in infos])

    def loadFromFile(self, file_name):
        self.clear()
        try:
            cache = open_cache(file_name)
            if points := cache.read_points():
                self._add_points({"P": points.positions, **points.attributes}, points.groups)
                self._faces = cache.read_triangles()[:, ::-1].tolist()
            for index, grid in enumerate(cache.grids):
                self._add_vdb(grid.name, cache.read_volume(index), grid.grid_class)
        except vfx_stylize.StylizeError as error:
            raise OperationFailed(f"Unable to read {file_name}") from error
        if cache.provenance:
            self.addAttrib(attribType.Global, "vfx_stylize", cache.provenance)
        self._file = Path(file_name).read_bytes() if file_name.endswith(".bgeo.sc") else None


def _append_polygons(path, faces, vdb_names):
    """Add a run of `faces`, which have equal vertex counts, after the file's VDB primitives."""
    geometry, (face_count, corner_count) = document.read_document(path), np.shape(faces)
    run = [["type", "p_r"], ["s_v", geometry["vertexcount"], "n_p", face_count, "r_v", [corner_count, face_count]]]
    vertex_points = np.concatenate([document.get_vertex_points(geometry), np.ravel(faces)]).astype("i4")
    geometry |= {
        "vertexcount": len(vertex_points),
        "primitivecount": len(vdb_names) + face_count,
        "topology": ["pointref", ["indices", vertex_points]],
        "primitives": [*geometry["primitives"], run],
    }
    names = StringAttribute(tuple(vdb_names), np.array([*range(len(vdb_names)), *[-1] * face_count], "i4"))
    attributes = [Attribute.from_values("name", names)] * bool(vdb_names)
    document.write_document(path, document.merge_attributes(geometry, "primitive", attributes))
