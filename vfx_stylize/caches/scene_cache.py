"""What USD and Alembic share: a hierarchy of transformed point sets and meshes, with time samples."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import Cache, get_tuple_size
from vfx_stylize.caches.guards import translate_read_errors
from vfx_stylize.caches.point_parts import concatenate_points
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.affine import compute_mean_scale
from vfx_stylize.fields.mesh import Triangles
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import Volume

BUILTIN_TUPLE_SIZES = {POSITION: 3, "v": 3, "accel": 3, "N": 3, "id": 1, "pscale": 1, "Cd": 3}


class ScenePart(Protocol):
    """One point set or mesh at one time, in world space with Houdini's attribute names."""

    group_name: str

    @property
    def point_count(self) -> int: ...

    @property
    def sample_times(self) -> list[float]: ...

    def read_points(self) -> Points: ...

    def read_triangles(self) -> Triangles: ...


class SceneCache(Cache):
    """The joined particles of a file at `time`, or its meshes if it has no particles. Each part becomes a group."""

    grids = ()
    time: float
    _part_paths: list[str]
    _mesh_paths: list[str]
    _is_isolated = False
    """Whether `save` writes only the samples at `time`."""

    @abstractmethod
    def _open_parts(self) -> Sequence[ScenePart]:
        """Open `_part_paths` at `time`."""

    def select_sample(self, time: float) -> Self:
        selected = copy.copy(self)
        selected.time, selected._is_isolated = time, True
        return selected

    def select_meshes(self) -> Self:
        if self._mesh_paths in ([], self._part_paths):
            return self
        selected = copy.copy(self)
        selected._part_paths = self._mesh_paths
        with translate_read_errors(self.path):
            times = selected._collect_sample_times()
        if len(times) > 1 and (missing := set(times) - set(self.sample_times)):
            cause = f"its meshes have a time sample at {min(missing):g}, which is no frame of its particles"
            raise CacheError(self.path, cause, "Export the meshes to a file of their own")
        return selected

    def read_volume(self, index: int) -> Volume:
        raise IndexError(f"{self.format} files have no grids")

    def read_stored_points(self) -> Points:
        with translate_read_errors(self.path):
            parts = [(part.group_name, part.read_points()) for part in self._open_parts()]
            return concatenate_points(parts) if parts else Points(np.zeros((0, 3), np.float32))

    def read_triangles(self) -> Triangles:
        with translate_read_errors(self.path):
            pieces = [part.read_triangles() + rows.start for part, rows in _iter_part_rows(self._open_parts())]
            return np.concatenate([np.zeros((0, 3), np.int64), *pieces])

    def _collect_sample_times(self) -> tuple[float, ...]:
        return tuple(sorted({time for part in self._open_parts() for time in part.sample_times}))

    def _describe_dropped_samples(self) -> list[str]:
        return [f"every time sample but {self.time:g}"] if len(self.sample_times) > 1 and not self._is_isolated else []

    def _iter_part_edits[Part: ScenePart](self, parts: Sequence[Part]) -> Iterator[tuple[Part, str, NDArray[Any]]]:
        """Yield each of `parts` with the name and its rows of each of `point_edits` that changes it."""
        if not self.point_edits:
            return
        stored = self.read_stored_points()
        stored_arrays = {POSITION: stored.positions, **stored.attributes}
        for part, rows in _iter_part_rows(parts):
            for name, values in self.point_edits.items():
                if name not in stored_arrays or not np.array_equal(values[rows], stored_arrays[name][rows]):
                    yield part, name, values[rows]


def _iter_part_rows[Part: ScenePart](parts: Sequence[Part]) -> Iterator[tuple[Part, slice]]:
    start = 0
    for part in parts:
        yield part, slice(start, start := start + part.point_count)


def transform_attribute(name: str, values: NDArray[Any], matrix: NDArray[Any], width_scale: float) -> NDArray[Any]:
    """Transform a built-in attribute by `matrix`. `width_scale` converts between stored widths and Houdini radii."""
    if BUILTIN_TUPLE_SIZES.get(name) != get_tuple_size(values) or name in ("id", "Cd"):
        return values
    linear, scale = matrix[:3, :3], np.float64(compute_mean_scale(matrix))
    if name == "pscale":
        return np.asarray(values * (scale * width_scale), np.float32)
    if np.array_equal(matrix, np.eye(4)):
        return values
    if name == "N":
        linear = np.linalg.pinv(linear).T * scale
    return np.asarray(values @ linear.T + (matrix[:3, 3] if name == POSITION else 0), np.float32)


def check_topology(name: str, counts: NDArray[np.int64], corners: NDArray[np.int64], point_count: int) -> None:
    """`name` describes `corners`, the point index of each corner of polygons that have `counts` corners."""
    if counts.sum() != len(corners) or (counts < 0).any() or ((corners < 0) | (corners >= point_count)).any():
        raise ValueError(f"{name} must hold {counts.sum()} values below {point_count}")
