"""Objects' transforms, and the bounds that an object's ancestors store for it."""

import itertools
from collections.abc import Iterator
from typing import Any

import imath
import numpy as np
from alembic3d import Abc, AbcGeom
from numpy.typing import NDArray

from vfx_stylize.caches.alembic.archive import ROOT, Key
from vfx_stylize.caches.cache import Matrix

CHILD_BOUNDS = ".childBnds"


def find_object(reader: Any, path: str) -> Any:
    current = reader.getTop()
    for name in filter(None, path.split("/")):
        current = current.getChild(name)
    return current


def iter_ancestor_paths(path: str) -> Iterator[str]:
    """Yield them from the parent up to `ROOT`."""
    while path != ROOT:
        yield (path := path.rpartition("/")[0] or ROOT)


def get_child_bounds_key(path: str) -> Key:
    return (ROOT, CHILD_BOUNDS) if path == ROOT else (path, ".xform", CHILD_BOUNDS)


def iter_transforms(reader: Any, path: str) -> Iterator[Any]:
    """Yield the schemas of the transforms from the object at `path` upwards."""
    for each in (find_object(reader, name) for name in (path, *iter_ancestor_paths(path))):
        if AbcGeom.IXform.matches(each.getMetaData()):
            yield AbcGeom.IXform(each, Abc.WrapExistingFlag.kWrapExisting).getSchema()


def compute_world_from_local(reader: Any, path: str, seconds: float) -> Matrix:
    matrix = np.eye(4)
    for schema in iter_transforms(reader, path):
        sample = schema.getValue(Abc.ISampleSelector(float(seconds)))
        rows = sample.getMatrix()
        matrix = np.array([[rows[row][column] for row in range(4)] for column in range(4)]) @ matrix
        if not sample.getInheritsXforms():
            break
    return matrix


def build_box(bounds: NDArray[np.float64] | None, matrix: Matrix | None = None) -> Any:
    """Return the box around the (2, 3) `bounds`, transformed by `matrix`. None gives an empty box."""
    box, matrix = imath.Box3d(), np.eye(4) if matrix is None else matrix
    for corner in () if bounds is None else itertools.product(*bounds.T):
        box.extendBy(imath.V3d(*(matrix[:3, :3] @ corner + matrix[:3, 3]).tolist()))
    return box


def join_boxes(first: Any, second: Any) -> Any:
    joined = imath.Box3d(first.min(), first.max())
    joined.extendBy(second)
    return joined
