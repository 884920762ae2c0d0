"""A frame whose grids come from several files and are placed in the world, and the way back to each file's space."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import GridInfo, Matrix, compute_outer_corners
from vfx_stylize.fields.affine import compute_mean_scale
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import Volume
from vfx_stylize.sources.selection import VELOCITY_NAMES, FrameData

ROUNDING_TOLERANCE = 1e-9
"""Relative to a voxel. Smaller entries of a restored transform are zero, so that it is written as a plain scale."""


@dataclass(frozen=True, eq=False)
class PlacedGrid:
    file: FrameData
    index: int
    name: str
    world_from_file: Matrix

    def describe(self) -> GridInfo:
        grid, scale = self.file.grids[self.index], compute_mean_scale(self.world_from_file)
        x, y, z = (scale * size for size in grid.voxel_size or (0, 0, 0))
        world_box = None
        if grid.world_box:
            low, high = np.array(grid.world_box)
            file_from_unit_box = np.block([[np.diag(high - low), (low + high)[:, None] / 2], [np.zeros(3), np.ones(1)]])
            corners = compute_outer_corners(((0, 0, 0), (0, 0, 0)), self.world_from_file @ file_from_unit_box)
            world_box = tuple(corners.min(axis=0).tolist()), tuple(corners.max(axis=0).tolist())
        return replace(grid, name=self.name, voxel_size=grid.voxel_size and (x, y, z), world_box=world_box)

    def read_volume(self) -> Volume:
        """Vectors keep their stored components, as a staggered grid requires. Distances are scaled."""
        volume = self.scale_distances(self.file.read_volume(self.index), compute_mean_scale(self.world_from_file))
        return replace(volume, world_from_index=self.world_from_file @ volume.world_from_index)

    def scale_distances(self, volume: Volume, scale: float) -> Volume:
        """Only a level set changes. Its inactive values stay equal to its background, or to the negative of that."""
        if self.file.grids[self.index].grid_class != "level set" or isinstance(volume.background, tuple):
            return volume
        background = np.float32(volume.background) * np.float32(scale)
        return replace(volume, values=volume.values * np.float32(scale), background=float(background))

    def restore_distances(self, volume: Volume) -> Volume:
        """Rounding must not move a level set's inactive values off the stored background."""
        scaled = self.scale_distances(volume, 1 / compute_mean_scale(self.world_from_file))
        if scaled is volume:
            return volume
        background = self.file.read_volume(self.index).background
        is_background = np.abs(volume.values) == np.float32(volume.background)
        values = np.where(is_background, np.sign(volume.values) * np.float32(background), scaled.values)
        return replace(volume, values=values, background=background)

    def restore_volume(self, volume: Volume) -> Volume:
        """Return a placed `volume` in this grid's file's space."""
        matrix = np.linalg.solve(self.world_from_file, volume.world_from_index)
        matrix[:3][np.abs(matrix[:3]) < ROUNDING_TOLERANCE * compute_mean_scale(matrix)] = 0
        matrix[3] = 0, 0, 0, 1
        if np.allclose(diagonal := matrix.diagonal()[:3], matrix[0, 0], rtol=ROUNDING_TOLERANCE, atol=0):
            matrix[range(3), range(3)] = diagonal[0]
        return replace(volume, world_from_index=matrix)


@dataclass(frozen=True, eq=False)
class AssembledFrame:
    file: FrameData
    """The input's own file. Its grids come first, in their stored order."""
    sibling: FrameData | None
    """The other half of a Blender frame with Noise, whose grids are edited too. Any other file is only read."""
    placed_grids: Sequence[PlacedGrid]
    world_from_cache: Matrix
    """Transforms the points, and by its linear part the stored velocities."""
    velocity_name: str | None
    is_in_domain: bool
    """Whether a Blender domain's configuration was read for it."""

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def up_axis(self) -> Literal["y", "z"] | None:
        """In the file's own space."""
        return self.file.up_axis

    @property
    def points_read_only_reason(self) -> str | None:
        return self.file.points_read_only_reason

    @cached_property
    def grids(self) -> list[GridInfo]:
        return [grid.describe() for grid in self.placed_grids]

    def read_volume(self, index: int) -> Volume:
        return self.placed_grids[index].read_volume()

    def read_points(self) -> Points | None:
        points = self.file.read_points()
        if points is None or np.array_equal(self.world_from_cache, np.eye(4)):
            return points
        arrays = {POSITION: points.positions, **points.attributes}
        return points.with_attributes({name: self._place_attribute(name, values) for name, values in arrays.items()})

    def restore_volumes(self, file: FrameData, volumes: Mapping[int, Volume]) -> dict[int, Volume]:
        """Return those of `volumes` that belong to `file`, by their indices there and in its space."""
        grids = {self.placed_grids[index]: volume for index, volume in volumes.items()}
        return {
            grid.index: grid.restore_volume(grid.restore_distances(volume))
            for grid, volume in grids.items()
            if grid.file is file
        }

    def restore_added_volume(self, volume: Volume, is_displacement: bool) -> Volume:
        grid = self.placed_grids[0]
        if is_displacement:
            volume = replace(volume, values=_transform_vectors(np.linalg.inv(grid.world_from_file), volume.values))
        return grid.restore_volume(volume)

    def restore_points(
        self, attributes: Mapping[str, NDArray[Any]], vector_names: Collection[str | None]
    ) -> dict[str, NDArray[Any]]:
        """Only changes are transformed back, so that a point that is not edited keeps its exact values."""
        points, restored = self.file.read_points() if attributes else None, dict(attributes)
        stored_arrays = {POSITION: points.positions, **points.attributes} if points else {}
        cache_from_world = np.linalg.inv(self.world_from_cache)
        for name, values in attributes.items():
            stored = stored_arrays.get(name)
            if name in vector_names:
                restored[name] = _transform_vectors(cache_from_world, values)
            elif stored is not None and self._is_vector(name, stored):
                placed = self._place_attribute(name, stored)
                change = np.subtract(values, placed, out=np.zeros_like(values), where=np.isfinite(placed))
                restored[name] = stored + _transform_vectors(cache_from_world, change)
            elif name == "pscale":
                restored[name] = values * compute_mean_scale(cache_from_world)
                if stored is not None:
                    restored[name] = np.where(values == self._place_attribute(name, stored), stored, restored[name])
        return restored

    def _is_vector(self, name: str, values: NDArray[Any]) -> bool:
        is_named = name in (POSITION, self.velocity_name) or name.lower() in VELOCITY_NAMES
        return is_named and values.shape[1:] == (3,) and values.dtype.kind == "f"

    def _place_attribute(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if self._is_vector(name, values):
            translation = self.world_from_cache[:3, 3] * (name == POSITION)
            return np.asarray(_transform_vectors(self.world_from_cache, values) + translation, values.dtype)
        return values * compute_mean_scale(self.world_from_cache) if name == "pscale" else values


def get_stored_file(frame: FrameData) -> FrameData:
    return frame.file if isinstance(frame, AssembledFrame) else frame


def _transform_vectors(matrix: Matrix, vectors: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        return np.asarray(vectors @ matrix[:3, :3].T, vectors.dtype)
