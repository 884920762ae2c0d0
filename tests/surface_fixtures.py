"""Analytic level sets on voxels of size 1, and meshes with edges of about that length."""

import gzip

import numpy as np

from vfx_stylize import Volume
from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import open_cache, write_cache
from vfx_stylize.caches.houdini import document
from vfx_stylize.caches.houdini.attributes import Attribute
from vfx_stylize.caches.vdb import write_vdb

SHAPE = (64, 48, 48)
BOX = ((0, 0, 0), tuple(count - 1 for count in SHAPE))
VOXELS = np.stack(np.meshgrid(*map(np.arange, SHAPE), indexing="ij"), -1).astype(np.float32)
BAND = 3.0
LOOK = {"style": "swirls", "contrast": 1.8, "device": "cpu", "threads": 1}


def measure_sphere(centre, radius):
    return np.linalg.norm(VOXELS - centre, axis=-1) - radius


def measure_box(low, high):
    excess = np.maximum(np.subtract(low, VOXELS), VOXELS - high)
    return np.linalg.norm(excess.clip(0), axis=-1) + excess.max(-1).clip(max=0)


def make_level_set(distances):
    sparse = Volume.from_dense(distances.clip(-BAND, BAND) - BAND)
    values = sparse.values + np.float32(BAND)
    return Volume(sparse.origins, values, abs(values) < BAND, background=BAND)


def write_level_sets(path, velocity=None, **distances):
    grids = [(name, make_level_set(values)) for name, values in distances.items()]
    classes = ["level set"] * len(grids)
    if velocity:
        grids.append(("vel", Volume.from_dense((distances["surface"] < 0)[..., None] * np.float32(velocity))))
        classes.append("unknown")
    path.parent.mkdir(exist_ok=True)
    write_vdb(path, grids, classes=classes, up_axis="y")
    return path


def read_distances(path):
    return open_cache(path).read_volume(0).to_dense(BOX)


def make_torus(row_count=128, column_count=50):
    """Return positions, unit normals, and quads that are anticlockwise from outside."""
    rows, columns = (each.ravel() for each in np.indices((row_count, column_count)))
    around, across = 2 * np.pi * rows / row_count, 2 * np.pi * columns / column_count
    radial = np.stack([np.cos(around), np.sin(around), 0 * around], 1)
    normals = radial * np.cos(across)[:, None] + np.outer(np.sin(across), (0, 0, 1))
    steps = (0, 0), (1, 0), (1, 1), (0, 1)
    quads = np.stack([(rows + i) % row_count * column_count + (columns + j) % column_count for i, j in steps], 1)
    return (20 * radial + 8 * normals).astype("f4"), normals.astype("f4"), quads


def write_bobj(path, positions, normals, triangles):
    arrays = positions, normals, triangles.astype("i4")
    path.write_bytes(gzip.compress(b"".join(np.int32(len(each)).tobytes() + each.tobytes() for each in arrays), 1))
    return path


def write_houdini_mesh(path, points, quads, normals=None):
    """The first quad is a single Poly, and the rest a run. `normals` of the points are stored on the vertices."""
    write_cache(path, CacheContents(points=points))
    vertex_points, run_count = quads[:, [0, 3, 2, 1]].ravel().astype("i4"), len(quads) - 1
    geometry = document.read_document(path) | {
        "vertexcount": quads.size,
        "primitivecount": len(quads),
        "topology": ["pointref", ["indices", vertex_points]],
        "primitives": [
            [["type", "Poly"], ["vertex", [0, 1, 2, 3], "closed", True]],
            [["type", "p_r"], ["s_v", 4, "n_p", run_count, "r_v", [4, run_count]]],
        ],
    }
    if normals is not None:
        geometry = document.merge_attributes(geometry, "vertex", [Attribute.from_values("N", normals[vertex_points])])
    document.write_document(path, geometry)
