"""What a shot's frames tell about it: its producer, the grid to stylize, whether it is fire, and its up axis."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import eq
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import Cache, GridInfo
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.volume import BRICK_SIZE, Volume, look_up_brick_rows
from vfx_stylize.resolved_settings import FieldSettings
from vfx_stylize.sources.conventions.assembled_frame import get_stored_file
from vfx_stylize.sources.conventions.producers import Producer, UpAxis, get_standard_name, match_producer
from vfx_stylize.sources.selection import (
    FrameData,
    check_grid_names,
    find_density_name,
    find_grid_indices,
    list_fog_names,
    select_velocity,
)

EVIDENCE_FRAME_COUNT = 3
EVIDENCE_VOXEL_COUNT = 5000
MIN_AXIS_RATIO = 3
"""Smoke rises along y or z if it moves this many times faster along it than along the other."""
MIN_RISE_FRACTION = 0.2
"""The rise must also be this fraction of the mean speed, so that a sideways jet decides nothing."""
HEAT_NAMES = ("temperature", "heat")

type Openers = Sequence[Callable[[], FrameData]]


@dataclass(frozen=True)
class ShotHeader:
    """One grid of each name and class in a shot's frames."""

    path: Path
    grids: Sequence[GridInfo]

    @classmethod
    def read(cls, first: FrameData, openers: Openers, is_complete: Callable[[ShotHeader], bool]) -> ShotHeader:
        """Add the frames' headers to that of `first` until the result `is_complete`. No voxel is decoded."""
        header, frames = cls(first.path, first.grids), iter_readable_frames(openers)
        while not is_complete(header) and (frame := next(frames, None)):
            known = {(grid.name, grid.grid_class) for grid in header.grids}
            added = [grid for grid in frame.grids if (grid.name, grid.grid_class) not in known]
            header = replace(header, grids=[*header.grids, *added])
        return header


def detect_producer(frame: FrameData) -> Producer | None:
    frame = get_stored_file(frame)
    hints = {f"grid {grid.name.lower()}" for grid in frame.grids}
    if isinstance(frame, Cache):
        hints |= {*frame.producer_hints, frame.format.lower()}
        if frame.format == "npz" and (frame.provenance or not frame.has_own_signature):
            hints |= {f"npz grid {grid.name}" for grid in frame.grids}
    return match_producer(hints)


def find_flame_name(openers: Openers, producer: Producer | None) -> str | None:
    """Return the name of the flame grid, if any frame burns. Solvers write that grid, empty, for plain smoke too."""
    standard_names = producer.flame_names if producer else ("flame",)
    for frame in iter_readable_frames(openers):
        names = {get_standard_name(name): name for name in sorted(list_fog_names(frame))}
        if name := next((names[each] for each in standard_names if each in names), None):
            with suppress(CacheError):
                if _read_nonempty_piece(frame, partial(eq, name)):
                    return name
    return None


def choose_grid_name(first: FrameData, openers: Openers, is_fire: bool, requested: str | None) -> str:
    """Return the grid to stylize, which some frames may lack."""

    def has_expected_grid(header: ShotHeader) -> bool:
        if requested is not None:
            return bool(find_grid_indices(header, requested))
        return ("flame" if is_fire else "density") in map(get_standard_name, list_fog_names(header))

    header = ShotHeader.read(first, openers, has_expected_grid)
    return find_density_name(header, is_fire) if requested is None else requested


def check_shot_grids(first: FrameData, openers: Openers, grid_name: str, fields: FieldSettings) -> None:
    """Raise `CacheError` if the settings name a grid that no frame has."""

    def has_named_grids(header: ShotHeader) -> bool:
        with suppress(CacheError):
            check_grid_names(header, grid_name, fields)
            return True
        return False

    check_grid_names(ShotHeader.read(first, openers, has_named_grids), grid_name, fields)


@dataclass(frozen=True)
class UpAxisInference:
    axis: UpAxis
    evidence: Literal["file", "producer", "velocity", "motion", "heat", "none"]


def infer_up_axis(
    first: FrameData, openers: Openers, producer: Producer | None, grid_name: str, velocity_name: str | None
) -> UpAxisInference:
    """Without a stated axis, smoke is taken to rise.

    That shows in its velocity, or else in the motion of its centre of mass, or else in its offset from its heat.
    """
    if first.up_axis:
        return UpAxisInference(first.up_axis, "file")
    if producer and producer.is_up_fixed:
        return UpAxisInference(producer.up, "producer")
    velocities, centres, heat_offsets, voxel_size = [], [], [], 0.0
    for frame, density in _iter_evidence_frames(openers, grid_name):
        positions, voxel_size = _sample_by_mass(density), float(density.voxel_size.max())
        centres.append(positions.mean(axis=0))
        with suppress(CacheError):
            velocities.append(_sample_velocity(frame, velocity_name, positions))
            if heat := _read_nonempty_piece(frame, lambda name: get_standard_name(name) in HEAT_NAMES):
                heat_offsets.append(centres[-1] - _sample_by_mass(heat).mean(axis=0))
    if velocities and (samples := np.concatenate(velocities)).any():
        if axis := _find_rising_axis(samples.mean(axis=0), float(np.linalg.norm(samples, axis=1).mean())):
            return UpAxisInference(axis, "velocity")
    elif centres:
        is_still = len(centres) == 1
        motion = np.reshape(heat_offsets, (-1, 3)).sum(axis=0) if is_still else centres[-1] - centres[0]
        if (distance := float(np.linalg.norm(motion))) > voxel_size and (axis := _find_rising_axis(motion, distance)):
            return UpAxisInference(axis, "heat" if is_still else "motion")
    return UpAxisInference(producer.up, "producer") if producer else UpAxisInference("y", "none")


def _find_rising_axis(motion: NDArray[Any], speed: float) -> UpAxis | None:
    _, y, z = motion
    if max(y, z) <= max(MIN_AXIS_RATIO * abs(min(y, z)), MIN_RISE_FRACTION * speed):
        return None
    return "y" if y > z else "z"


def iter_readable_frames(openers: Iterable[Callable[[], FrameData]]) -> Iterator[FrameData]:
    """A corrupt frame decides nothing. Its error is raised where a run needs that frame."""
    for open_frame in openers:
        try:
            yield open_frame()
        except CacheError:
            continue


def _iter_evidence_frames(openers: Openers, grid_name: str) -> Iterator[tuple[FrameData, Volume]]:
    """Yield the last non-empty frame of each of `EVIDENCE_FRAME_COUNT` parts of the shot, with its density."""
    for part in np.array_split(np.arange(len(openers)), EVIDENCE_FRAME_COUNT):
        for frame in iter_readable_frames(openers[index] for index in part[::-1].tolist()):
            with suppress(CacheError):
                if density := _read_nonempty_piece(frame, partial(eq, grid_name)):
                    yield frame, density
                    break


def _read_nonempty_piece(frame: FrameData, matches_name: Callable[[str], bool]) -> Volume | None:
    for index, grid in enumerate(frame.grids):
        is_candidate = matches_name(grid.name) and grid.components == 1 and grid.voxel_count != 0
        if is_candidate and _get_masses(volume := frame.read_volume(index)).any():
            return volume
    return None


def _get_masses(density: Volume) -> NDArray[np.float32]:
    return np.where(np.isfinite(density.values) & (density.values > 0), density.values, np.float32(0))


def _sample_by_mass(density: Volume) -> NDArray[np.float64]:
    """Return (N, 3) world positions of voxels, drawn in proportion to their density."""
    rng, masses = np.random.default_rng(0), _get_masses(density).reshape(len(density.origins), -1)
    brick_masses = masses.sum(axis=1, dtype=np.float64)
    rows = rng.choice(len(masses), EVIDENCE_VOXEL_COUNT, p=brick_masses / brick_masses.sum())
    cumulative = masses[rows].cumsum(axis=1, dtype=np.float64)
    voxels = (cumulative > rng.random((len(rows), 1)) * cumulative[:, -1:]).argmax(axis=1)
    indices = density.origins[rows] + np.stack(np.unravel_index(voxels, density.active.shape[1:]), axis=1)
    return np.asarray(indices @ density.world_from_index[:3, :3].T + density.world_from_index[:3, 3])


def _sample_velocity(frame: FrameData, name: str | None, positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (N, 3) velocity of the voxel nearest to each of `positions`, or zeros."""
    samples = np.zeros_like(positions)
    for index, axis in select_velocity(frame, name):
        volume = frame.read_volume(index)
        index_from_world = np.linalg.pinv(volume.world_from_index)
        indices = np.rint(positions @ index_from_world[:3, :3].T + index_from_world[:3, 3]).astype(np.int64)
        rows = look_up_brick_rows(indices // BRICK_SIZE, volume.origins // np.int64(BRICK_SIZE))
        values = volume.values[rows[rows >= 0], *(indices[rows >= 0] % BRICK_SIZE).T]
        samples[rows >= 0, slice(None) if axis is None else axis] += np.nan_to_num(values, posinf=0, neginf=0)
    return samples
