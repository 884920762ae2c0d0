"""A frame in memory: a mapping from names to grids and point attributes."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from vfx_stylize.caches.cache import Cache, CacheContents, GridInfo
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import Volume


class Frame(dict[str, Any]):
    """Maps each grid name to a `Volume`, and "P" and each numeric point attribute name to an array.

    It references its source file, so that a save can copy the file's other data. `dict(frame)` drops the reference.
    """

    def __init__(self, fields: Mapping[str, Any], cache: Cache, names: Collection[str]) -> None:
        super().__init__(fields)
        self.cache, self.names = cache, names
        """The source file, and the names of the fields read from it."""

    @classmethod
    def read(cls, cache: Cache, grids: Collection[str] | None, with_points: bool) -> Self:
        grid_names = [grid.name for grid in cache.grids]
        if missing := [name for name in grids or () if name not in grid_names]:
            raise CacheError(cache.path, f"it has no grid {missing[0]!r}", f"Name some of {grid_names}")
        indices = [
            i for i, grid in enumerate(cache.grids) if (not grid.refusal if grids is None else grid.name in grids)
        ]
        points = cache.read_points() if with_points and not cache.points_read_only_reason else None
        arrays = {}
        if points and _get_unattached_mask(points).any():
            arrays = {POSITION: points.positions, **points.attributes}
        name_counts = Counter([*(grid_names[index] for index in indices), *arrays])
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            remedy = "Leave it out with grids= or points=False, or stylize from file to file"
            raise CacheError(cache.path, f"it holds several things named {duplicates[0]!r}", remedy)
        fields = {grid_names[index]: cache.read_volume(index) for index in indices} | {
            k: v.copy() for k, v in arrays.items()
        }
        return cls(fields, cache, tuple(fields))

    @property
    def up_axis(self) -> Literal["y", "z"] | None:
        return self.cache.up_axis

    def copy(self) -> Self:
        return type(self)(self, self.cache, self.names)

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return type(self)({**self, **other}, self.cache, self.names)

    def _repr_png_(self) -> bytes | None:
        from vfx_stylize.fields.thumbnail import render_points_png, render_volume_png

        if isinstance(self.get(POSITION), np.ndarray):
            return render_points_png(self[POSITION], None, self.up_axis or "y")
        volumes = [field for field in (self.get("density"), *self.values()) if isinstance(field, Volume)]
        return render_volume_png(volumes[0], self.up_axis or "y") if volumes else None


def _get_unattached_mask(points: Points) -> np.ndarray:
    return np.ones(len(points), bool) if points.attached_mask is None else ~points.attached_mask


def describe_volume(name: str, volume: Volume) -> GridInfo:
    components = (*volume.values.shape[4:], 1)[0]
    grid_class: Any = "staggered" if volume.staggered else "unknown" if components > 1 else "fog"
    return GridInfo(
        name=name,
        value_type="float",
        components=components,
        grid_class="level set" if volume.is_level_set else grid_class,
    )


def build_points(arrays: Mapping[str, np.ndarray], path: Path, like: Points | None = None) -> Points | None:
    """Return `arrays` as points, or None without "P".

    If `like` has the same point count, its groups, string attributes and attached mask are kept.
    """
    if POSITION not in arrays:
        return None
    attributes = dict(arrays)
    positions = attributes.pop(POSITION)
    is_valid = all(
        a.ndim in (1, 2) and a.shape[:1] == positions.shape[:1] and a.dtype.kind in "biuf" for a in arrays.values()
    )
    if positions.dtype.kind != "f" or positions.shape[1:] != (3,) or not is_valid:
        remedy = 'Give "P" as floats of shape (N, 3), and other attributes as numbers of shape (N,) or (N, C)'
        layouts = ", ".join(f"{name} is {array.dtype} {array.shape}" for name, array in arrays.items())
        raise CacheError(path, f"its arrays do not describe one set of particles ({layouts})", remedy)
    if like is None or len(like) != len(positions):
        return Points(positions, attributes)
    return replace(like, positions=positions, attributes=attributes)


def contents_to_fields(contents: CacheContents) -> dict[str, Any]:
    points = {POSITION: contents.points.positions, **contents.points.attributes} if contents.points else {}
    return {grid.name: volume for grid, volume in contents.grids} | points
