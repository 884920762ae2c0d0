"""Level set shots. To statistics and previews, a level set's density is the fraction of each voxel that it fills."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vfx_stylize.errors import CacheError
from vfx_stylize.fields.volume import Volume
from vfx_stylize.sources.collider_source import DEFAULT_COLLIDER_NAMES
from vfx_stylize.sources.selection import FrameData, FrameHeader, GridSelection, find_grid_indices, select_grids
from vfx_stylize.sources.volume_source import VolumeFrame, VolumeSource

SURFACE_NAMES = ("surface", "liquid", "phi", "sdf")
MAX_VOXEL_DISTORTION = 0.02


def find_level_set_name(frame: FrameHeader, excluded_names: Collection[str | None]) -> str | None:
    """Return the level set that is the liquid, or None if there is none but colliders and `excluded_names`."""
    grids = (grid for grid in frame.grids if grid.grid_class == "level set" and not grid.refusal)
    names = [grid.name for grid in grids if grid.name.lower() not in DEFAULT_COLLIDER_NAMES]
    names = [name for name in dict.fromkeys(names) if name not in excluded_names]
    candidates = [name for word in SURFACE_NAMES for name in names if name.lower() == word][:1] or names
    if len(candidates) > 1:
        cause = f"the level set is ambiguous; the candidates are {', '.join(map(repr, candidates))}"
        raise CacheError(frame.path, cause, "Pick one with --grid")
    return next(iter(candidates), None)


def convert_to_fill(level_set: Volume) -> Volume:
    values = (0.5 - level_set.values / np.float32(level_set.voxel_size[0])).clip(0, 1)
    values *= level_set.active | (level_set.values < 0)
    return replace(level_set, values=values, active=values > 0, background=0.0)


@dataclass(frozen=True)
class LevelSetFrame(VolumeFrame):
    @cached_property
    def level_set(self) -> Volume:
        """Negative inside. It has no bricks if the frame lacks the grid."""
        if not self.selection.density:
            return Volume.from_dense(np.zeros((1, 1, 1)))
        (index,) = self.selection.density
        volume, name = self.read_finite_volume(index), self.file.grids[index].name
        axes = volume.world_from_index[:3, :3] / volume.voxel_size[0]
        if np.abs(axes.T @ axes - np.eye(3)).max() > MAX_VOXEL_DISTORTION:
            cause = f"the level set {name!r} has voxels of size {volume.voxel_size.round(6).tolist()}; expected cubes"
            raise CacheError(self.file.path, cause, "Resample it to cubic voxels")
        if np.any(np.less(volume.background, 0)):
            cause = f"the level set {name!r} has the background {volume.background:g}, so it fills all space"
            raise CacheError(self.file.path, cause, "Negate it, so that the liquid is negative")
        return volume

    @cached_property
    def density(self) -> dict[int, Volume]:
        return {index: convert_to_fill(self.level_set) for index in self.selection.density}


@dataclass(frozen=True)
class LevelSetSource(VolumeSource):
    is_surface = True

    def read_level_set_frame(self, index: int) -> LevelSetFrame:
        frame = self.read_frame(index)
        assert isinstance(frame, LevelSetFrame)
        return frame

    def _create_frame(self, file: FrameData, upres: int) -> VolumeFrame:
        return LevelSetFrame(file, self._select_grids(file), self.notify)

    def _select_grids(self, file: FrameData) -> GridSelection:
        grids = [file.grids[index] for index in find_grid_indices(file, self.grid_name)]
        if len(grids) > 1:
            cause = f"it holds {len(grids)} grids named {self.grid_name!r}; expected one level set"
            raise CacheError(file.path, cause, "Combine them with an SDF union")
        if grids and (grids[0].grid_class != "level set" or grids[0].refusal or grids[0].components != 1):
            cause = (
                f"{self.grid_name!r} is no level set of floats: {grids[0].refusal or f'it is {grids[0].grid_class}'}"
            )
            raise CacheError(file.path, cause, "Export every frame as a level set")
        return select_grids(file, self.grid_name, replace(self.fields, companion_names=()), expects_fog=False)
