"""`Cache`, the interface of every file format; the descriptions of its contents; and index box geometry."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vfx_stylize.errors import CacheError
from vfx_stylize.fields.mesh import Triangles
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import IndexBox, Volume

type Matrix = NDArray[np.float64]

ALIGNMENT_TOLERANCE = 0.01
"""The maximum distance, in voxels, at which a voxel face counts as aligned with a lattice."""

PROVENANCE_KEY = "vfx_stylize"
"""The metadata key of a file's provenance."""

GridClass = Literal["fog", "level set", "staggered", "unknown"]
type WorldBox = tuple[tuple[float, float, float], tuple[float, float, float]]


def is_same_lattice(old: Matrix, new: Matrix) -> bool:
    """Return whether the `world_from_index` matrices `old` and `new` are equal up to rounding."""
    difference, voxel_size = np.abs(new - old), np.linalg.norm(old[:3, :3], axis=0).min()
    return bool(
        (difference[:3, :3] <= 1e-6 * voxel_size).all()
        and (difference[:3, 3] <= ALIGNMENT_TOLERANCE * voxel_size).all()
    )


def compute_covering_box(box: IndexBox, old: Matrix, new: Matrix) -> IndexBox:
    """Return the box of the voxels of lattice `new` that overlap `box` of lattice `old`."""
    corners = _transform_corners(box, old, new)
    x, y, z = np.floor(corners.min(axis=0) + 0.5 + ALIGNMENT_TOLERANCE).astype(int).tolist()
    far_x, far_y, far_z = np.ceil(corners.max(axis=0) - 0.5 - ALIGNMENT_TOLERANCE).astype(int).tolist()
    return (x, y, z), (far_x, far_y, far_z)


def compute_exact_box(box: IndexBox, old: Matrix, new: Matrix) -> IndexBox:
    """Return the box of lattice `new` that equals `box` of lattice `old`, as a grid of fixed extent requires."""
    exact_box = compute_covering_box(box, old, new)
    if np.abs(_transform_corners(exact_box, new, new) - _transform_corners(box, old, new)).max() > ALIGNMENT_TOLERANCE:
        raise ValueError(f"the grid has the fixed index box {box}; new voxels must fill this box along the same axes")
    return exact_box


def get_box_shape(box: IndexBox) -> tuple[int, int, int]:
    x, y, z = (high - low + 1 for low, high in zip(*box, strict=True))
    return x, y, z


def compute_outer_corners(box: IndexBox, matrix: NDArray[np.floating]) -> Matrix:
    """Return the (8, 3) corners of the outer faces of `box`, transformed by `matrix`."""
    faces = np.array(box) + np.array([[-0.5], [0.5]])
    return np.asarray(np.array(list(itertools.product(*faces.T))) @ matrix[:3, :3].T + matrix[:3, 3])


def _transform_corners(box: IndexBox, old: Matrix, new: Matrix) -> Matrix:
    """Return the outer corners of `box` of lattice `old`, in the index space of `new`."""
    return compute_outer_corners(box, np.linalg.solve(new, old))


@dataclass(frozen=True, kw_only=True)
class GridInfo:
    """The properties of a grid that are available without decoding its voxels."""

    name: str
    """The stored name. It can be empty and need not be unique."""
    value_type: str
    """The stored type, such as "float", "half", "vec3s" or "int32"."""
    components: int
    grid_class: GridClass = "unknown"
    refusal: str | None = None
    """Why the grid is copy-only, such as "it holds integers"; None if it is editable. Also a JSON key of `info`."""
    voxel_size: tuple[float, float, float] | None = None
    voxel_count: int | None = None
    index_box: IndexBox | None = None
    world_box: WorldBox | None = None
    domain: IndexBox | None = None
    """The index box that the producer or the format requires an edited grid to stay inside.

    `compute_covering_box` converts it to a finer lattice.
    """


@dataclass(frozen=True)
class AttributeInfo:
    name: str
    value_type: str
    """A NumPy type's name, or "string"."""
    size: int


@dataclass(frozen=True, kw_only=True)
class PointsInfo:
    count: int
    attributes: tuple[AttributeInfo, ...]
    """The positions come first, as "P"."""
    groups: tuple[str, ...] = ()
    world_box: WorldBox | None = None
    refusal: str | None = None
    """Why the points are read-only; None if they are editable. Also a JSON key of `info`."""

    @classmethod
    def from_points(cls, points: Points, read_only_reason: str | None = None) -> Self:
        numeric_attributes = {POSITION: points.positions, **points.attributes}
        attributes = [
            AttributeInfo(name, array.dtype.name, get_tuple_size(array)) for name, array in numeric_attributes.items()
        ]
        attributes += [
            AttributeInfo(name, "string", get_tuple_size(attribute.indices))
            for name, attribute in points.string_attributes.items()
        ]
        bounds = points.compute_bounds()
        box = None if bounds is None else (tuple(bounds[0].tolist()), tuple(bounds[1].tolist()))
        count, groups = len(points), tuple(points.groups)
        return cls(count=count, attributes=tuple(attributes), groups=groups, world_box=box, refusal=read_only_reason)


@dataclass(frozen=True, kw_only=True)
class CacheContents:
    """The data to write to a new file."""

    grids: Sequence[tuple[GridInfo, Volume]] = ()
    """Only `name` and `grid_class` of each `GridInfo` are used."""
    points: Points | None = None
    triangles: Triangles | None = None
    up_axis: Literal["y", "z"] | None = None
    provenance: str | None = None


class Cache(ABC):
    """The file of one frame. Opening it is cheap: voxels are decoded on demand."""

    path: Path
    format: str
    """The display name, such as "VDB 224"."""
    grids: tuple[GridInfo, ...]
    up_axis: Literal["y", "z"] | None = None
    """Set if the file states its up axis or its producer."""
    producer_hints: frozenset[str] = frozenset()
    """Lower-case evidence of who wrote the file, such as its creator and the names of its metadata."""
    provenance: str | None = None
    """The provenance that `save` stored in this file, if any."""
    has_own_signature: bool = False
    """Whether the file's header names this product as its creator."""
    referenced_paths: Collection[Path] = ()
    """The real paths of the other files that this one is composed from."""
    sample_times: tuple[float, ...] = ()
    """The frame numbers of the samples, in a format that stores several."""
    point_grid_indices: tuple[int, ...] = ()
    """The indices of the `grids` that hold this file's points instead of voxels."""
    point_edits: Mapping[str, NDArray[Any]] = MappingProxyType({})
    """The changes from `with_point_attributes`, which `save` writes."""
    points_read_only_reason: str | None = None
    """Why the points are read-only; None if they are editable."""

    @abstractmethod
    def read_volume(self, index: int) -> Volume:
        """Decode `grids[index]`."""

    @abstractmethod
    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        """Atomically write this file to `path` in the same format, replacing the grids at the indices in `volumes`.

        Each volume is written with its own transform. If the format fixes a grid's box, the voxels must fill that box.
        Each scalar or 3-vector grid in `added` replaces all grids with its name. All other data is copied unchanged.
        """

    def select_sample(self, time: float) -> Self:
        """Return the frame at one of `sample_times`. Its `save` writes no other time's points."""
        return self

    def select_meshes(self) -> Self:
        """Return the frame whose points include those of its meshes, which a scene with particles leaves out."""
        return self

    def read_stored_points(self) -> Points | None:
        """Decode the points without `point_edits`. Return None if the file holds only grids."""
        return None

    def read_triangles(self) -> Triangles:
        """Return the file's polygons, as rows of its points. Where those move, `save` turns the stored normals."""
        return np.zeros((0, 3), np.int64)

    def list_unconvertible_data(self) -> list[str]:
        """Describe the data besides voxels and points, which format conversion drops, such as "12 primitives"."""
        return ["any metadata of the file and its grids"]

    def read_points(self) -> Points | None:
        """Decode the points with `point_edits` applied. Return None if the file holds only grids."""
        points = self.read_stored_points()
        return None if points is None else points.with_attributes(self.point_edits)

    def describe_points(self) -> PointsInfo | None:
        points = self.read_points()
        return None if points is None else PointsInfo.from_points(points, self.points_read_only_reason)

    def with_point_attributes(self, changes: Mapping[str, ArrayLike]) -> Self:
        """Return a copy whose `save` writes `changes`: numeric attributes of shape (N,) or (N, C), or "P".

        An existing attribute keeps its dtype and tuple size. All other data is copied unchanged.
        """
        points = self.read_points()
        if points is None or self.points_read_only_reason:
            cause = f"its points cannot be edited: {self.points_read_only_reason or 'it has none'}"
            raise CacheError(self.path, cause, "Use a cache of plain particles")
        edited = copy.copy(self)
        coerced = {name: _coerce_attribute(points, name, values) for name, values in changes.items()}
        edited.point_edits = {**self.point_edits, **coerced}
        return edited


def _coerce_attribute(points: Points, name: str, values: ArrayLike) -> NDArray[Any]:
    new = np.asarray(values)
    old = points.positions if name == POSITION else points.attributes.get(name, new)
    numeric = name not in points.string_attributes and new.dtype.kind in "biuf"
    if not numeric or new.shape != old.shape or new.ndim not in (1, 2) or len(new) != len(points):
        raise ValueError(f"{new.dtype} values of shape {new.shape} do not fit {name!r} on {len(points)} points")
    return new.astype(old.dtype, casting="same_kind", copy=False)


def get_tuple_size(array: NDArray[Any]) -> int:
    """Return the component count of an (N,) or (N, C) attribute."""
    return int(array.shape[1]) if array.ndim == 2 else 1


def compute_spatial_info(world_from_index: NDArray[np.float64], box: IndexBox | None) -> dict[str, Any]:
    """Return the spatial fields of a `GridInfo`. `world_box` extends to the outer voxel faces."""
    if world_from_index.shape != (4, 4) or not np.isfinite(world_from_index).all():
        raise ValueError("a grid's transform is not a finite 4x4 matrix")
    fields = {"voxel_size": tuple(np.linalg.norm(world_from_index[:3, :3], axis=0).tolist()), "index_box": box}
    if box is None:
        return fields
    corners = compute_outer_corners(box, world_from_index)
    return {**fields, "world_box": (tuple(corners.min(axis=0).tolist()), tuple(corners.max(axis=0).tolist()))}
