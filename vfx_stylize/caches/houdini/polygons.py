"""The closed polygons and soups of a Houdini geometry, as triangles, and the normals that follow their points."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.houdini import document
from vfx_stylize.caches.houdini.json_codec import Record
from vfx_stylize.fields.mesh import FloatArray, Triangles, rotate_normals, triangulate_polygons

_POLYGON_KINDS = {"Poly", "PolySoup", "Polygon_run", "p_r"}
_SHORT_KEYS = {"s_v": "startvertex", "n_v": "nvertices", "r_v": "nvertices_rle"}


def read_triangles(geometry: Record) -> Triangles:
    """Return point numbers. Houdini's polygons are clockwise."""
    vertices: list[Any] = []
    corner_counts: list[int] = []
    runs = []
    for primitive in document.find_primitives(geometry.get("primitives", []), _POLYGON_KINDS):
        fields = {_SHORT_KEYS.get(key, key): value for key, value in primitive.fields.items()}
        if primitive.kind == "PolySoup":
            runs.append(_triangulate_soup(fields))
        elif primitive.kind != "Poly":
            runs.append(fields["startvertex"] + triangulate_polygons(_decode_corner_counts(fields, geometry)))
        elif fields.get("closed", True):
            vertices.extend(fields["vertex"])
            corner_counts.append(len(fields["vertex"]))
    singles = np.array(vertices, np.int64)[triangulate_polygons(np.array(corner_counts, np.int64))]
    triangles = np.concatenate([singles, *runs])
    point_indices = document.get_vertex_points(geometry)[triangles[:, ::-1]]
    return np.asarray(point_indices, np.int64)


def update_normals(geometry: Record, old: FloatArray, new: FloatArray) -> Record:
    """Turn the point and vertex attributes N with the polygons, whose points have moved from `old` to `new`."""
    for owner in ("point", "vertex"):
        attribute = document.get_attributes(geometry, owner).get("N")
        if attribute and attribute.kind == "numeric" and len(triangles := read_triangles(geometry)):
            rows = np.arange(len(old)) if owner == "point" else document.get_vertex_points(geometry)
            if (normals := attribute.decode_numbers(len(rows))).shape[1:] == (3,):
                rotated = attribute.with_numbers(rotate_normals(normals, rows, old, new, triangles))
                geometry = document.merge_attributes(geometry, owner, [rotated])
    return geometry


def _triangulate_soup(fields: Record) -> Triangles:
    """Return vertex numbers. `polyinfo` holds run-length encoded corner counts, and each corner's index in `vertex`."""
    counts, repeats, corners = (np.asarray(each, np.int64) for each in fields["polyinfo"])
    if (total := counts.clip(min=1).astype(np.float64) @ repeats) != len(corners):
        raise ValueError(f"the polygons of a soup have {total:.0f} corners, and it lists {len(corners)}")
    triangles = corners[triangulate_polygons(counts.repeat(repeats))]
    return np.asarray(np.take(fields["vertex"], triangles), np.int64)


def _decode_corner_counts(fields: Record, geometry: Record) -> NDArray[np.int64]:
    if "nvertices" in fields:
        counts = np.asarray(fields["nvertices"], np.int64)
        repeats = np.ones_like(counts)
    else:
        counts, repeats = np.asarray(fields["nvertices_rle"], np.int64).reshape(-1, 2).T
    if (total := counts.clip(min=1).astype(np.float64) @ repeats) > geometry["vertexcount"]:
        raise ValueError(f"a polygon run has {total:.0f} vertices; vertexcount is {geometry['vertexcount']}")
    return counts.repeat(repeats)
