"""Volume shots: reading and validating each frame's grids."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vfx_stylize.errors import CacheError
from vfx_stylize.fields.volume import MAX_VOXEL_SPAN, IndexBox, Volume, upsample_box
from vfx_stylize.sources.conventions.inference import iter_readable_frames
from vfx_stylize.sources.selection import FrameData, GridSelection, select_grids
from vfx_stylize.sources.shot_files import CACHED_FILE_COUNT
from vfx_stylize.sources.source import FrameSource

MAX_NEGATIVE_FRACTION = 0.05
"""A grid is largely negative if its negative voxels exceed this fraction of its positive ones, in sum and in count."""


@dataclass(frozen=True)
class VolumeSource(FrameSource):
    velocity_scale: float = 1.0
    """The producer's cache units per second for a stored velocity of 1."""

    def read_frame(self, index: int, upres: int = 1) -> VolumeFrame:
        """The most recent frames are cached, with their decoded grids."""
        file, frame = self.openers[index](), self._recent_frames.pop((index, upres), None)
        if frame is None or frame.file is not file:
            frame = self._create_frame(file, upres)
        self._recent_frames[index, upres] = frame
        for key in list(self._recent_frames)[:-CACHED_FILE_COUNT]:
            self._recent_frames.pop(key, None)
        return frame

    def _create_frame(self, file: FrameData, upres: int) -> VolumeFrame:
        return VolumeFrame(file, self._select_grids(file), self.notify, upres, is_fog=lambda: self._is_fog)

    def _select_grids(self, file: FrameData) -> GridSelection:
        return select_grids(file, self.grid_name, self.fields)

    def prefetch_frame(self, index: int, reader: Executor) -> None:
        frame = self.read_frame(index, self.fields.upres)
        grids = [*(() if "density" in vars(frame) else frame.selection.density), *frame.selection.stored_velocity]
        for grid in grids:
            if grid not in frame.pending_volumes:
                frame.pending_volumes[grid] = reader.submit(frame.file.read_volume, grid)

    @cached_property
    def _recent_frames(self) -> dict[tuple[int, int], VolumeFrame]:
        return {}

    @cached_property
    def has_velocity(self) -> bool:
        """Whether any frame has a velocity that the solve uses."""
        frames = iter_readable_frames(self.openers)
        return any(self._select_grids(frame).velocity for frame in frames)

    @cached_property
    def _is_fog(self) -> bool:
        """Whether any frame has a plausible density. Solver noise can outweigh faded smoke in the other frames."""
        frames = map(self.read_frame, range(len(self)))
        volumes = (frame.read_finite_volume(index) for frame in frames for index in frame.selection.density)
        return any((volume.values > 0).any() and not _is_largely_negative(volume) for volume in volumes)

    def read_density(self, index: int) -> list[Volume]:
        return list(self.read_frame(index).density.values())

    def validate_frame(self, index: int) -> None:
        file = self.read_frame(index).file
        self.check_displacement_name(file, [grid.name for grid in file.grids], "grid")
        for grid in file.grids if "colour" in self.fields.attributes else ():
            if grid.name == "Cd" and (grid.components != 3 or grid.refusal):
                raise CacheError(file.path, "its grid 'Cd' is not an RGB colour, and would be replaced", "Rename it")

    def hash_frame(self, index: int) -> str:
        pieces = self.read_density(index)
        mass = sum(piece.values.sum(dtype=np.float64) * piece.voxel_volume for piece in pieces)
        return f"{sum(int(piece.active.sum()) for piece in pieces)} voxels of mass {mass:.6g}"


@dataclass(frozen=True)
class VolumeFrame:
    file: FrameData
    selection: GridSelection
    notify: Callable[[str], None]
    upres: int = 1
    """The upsampling factor of the density and its companions."""
    is_fog: Callable[[], bool] = field(default=lambda: False, kw_only=True)
    """Whether other frames show that the density is not a level set."""
    pending_volumes: dict[int, Future[Volume]] = field(default_factory=dict, init=False)
    """Grids that another thread decodes. Velocity stays, as both advecting and applying an edit read it."""

    @cached_property
    def density(self) -> dict[int, Volume]:
        """The density pieces by grid index: finite, non-negative, and active exactly where they are positive."""
        pieces = {}
        for index in self.selection.density:
            volume = self.read_finite_volume(index)
            values = np.maximum(volume.values, 0)
            if _is_largely_negative(volume) and not self.is_fog():
                cause = f"{self.file.grids[index].name!r} is largely negative, as a level set is"
                raise CacheError(self.file.path, cause, "Convert it to a fog volume, or pick another with --grid")
            if volume.background != 0:
                values = np.where(volume.active, values, np.asarray(volume.background, np.float32))
            pieces[index] = replace(volume, values=values, active=volume.active if volume.background else values > 0)
        return pieces

    def read_velocity(self) -> list[tuple[Volume, int | None]]:
        return [(self.read_validated_volume(index), axis) for index, axis in self.selection.velocity]

    def read_finite_volume(self, index: int) -> Volume:
        """Return a grid with NaN and infinite voxels set to the background, since interpolation would spread them."""
        volume = self.read_validated_volume(index)
        if not np.isfinite(volume.background).all():
            volume = replace(volume, background=0.0)
        is_invalid = ~np.isfinite(volume.values)
        if is_invalid.any():
            name = self.file.grids[index].name
            self.notify(
                f"{self.file.path}: {is_invalid.sum()} values of {name!r} are NaN or infinite, and count as empty"
            )
            volume = replace(
                volume, values=np.where(is_invalid, np.asarray(volume.background, np.float32), volume.values)
            )
        if self.upres == 1 or index not in (*self.selection.density, *self.selection.companions):
            return volume
        from vfx_stylize.kernels.resample import upsample_volume

        return upsample_volume(volume, self.upres, self.file.grids[index].domain)

    def get_domain(self, index: int) -> IndexBox | None:
        """Return the index box that the density or a companion is confined to."""
        box = self.file.grids[index].domain
        return box and upsample_box(box, self.upres)

    def read_validated_volume(self, index: int) -> Volume:
        future, name = self.pending_volumes.get(index), self.file.grids[index].name
        if index not in self.selection.stored_velocity:
            self.pending_volumes.pop(index, None)
        volume = future.result() if future else self.file.read_volume(index)
        if len(volume.origins) and np.ptp(volume.origins.astype(np.int64), axis=0).max() > MAX_VOXEL_SPAN:
            cause = f"{name!r} spans more than {MAX_VOXEL_SPAN:,} voxels"
            raise CacheError(self.file.path, cause, "Delete the stray voxels far from the rest")
        if not 0 < volume.voxel_volume < np.inf:
            cause = f"{name!r} has a voxel volume of {volume.voxel_volume:g}; expected a positive, finite one"
            raise CacheError(self.file.path, cause, "Export it with a valid transform")
        return volume


def _is_largely_negative(volume: Volume) -> bool:
    values, is_negative = volume.values, volume.values < 0
    if np.count_nonzero(is_negative) <= MAX_NEGATIVE_FRACTION * np.count_nonzero(is_positive := values > 0):
        return False
    negative_sum, positive_sum = (values.sum(dtype=np.float64, where=mask) for mask in (is_negative, is_positive))
    return bool(-negative_sum > MAX_NEGATIVE_FRACTION * positive_sum)
