"""Checking, before any solve, that a shot's cameras see its smoke or particles. It loads no PyTorch."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from vfx_stylize.errors import CacheError, SettingsError
from vfx_stylize.fields.volume import BRICK_SHAPE
from vfx_stylize.render.camera_coverage import MAX_FRAME_COUNT, Sample, check_camera_coverage
from vfx_stylize.sources.measured_frames import SPACED_FRAME_COUNT
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.source import FrameSource, Shot

MAX_VOXEL_SAMPLE_COUNT = 50_000


def check_cameras(shot: Shot, measured_indices: Sequence[int]) -> None:
    """Raise `SettingsError` if they miss it, and notify if they miss much of it."""
    source, tracks = shot.source, shot.settings.render.camera_tracks
    if not (tracks and measured_indices):
        return

    def check_frames(count: int) -> None:
        indices = sorted({*measured_indices, *source.sample_indices(count)})
        check_camera_coverage(tracks, _iter_samples(source, indices), source.notify)

    try:
        check_frames(SPACED_FRAME_COUNT)
    except SettingsError:
        # Smoke may cross the image between those frames.
        check_frames(MAX_FRAME_COUNT - len(measured_indices))


def _iter_samples(source: FrameSource, indices: Iterable[int]) -> Iterator[Sample]:
    for index in indices:
        with suppress(CacheError):  # It is raised again if the run needs this frame.
            yield _read_sample(source, index)


def _read_sample(source: FrameSource, index: int) -> Sample:
    if isinstance(source, ParticleSource):
        positions = source.read_frame(index).positions
        return source.numbers[index], positions, np.ones(len(positions))
    points, masses = [np.zeros((0, 3))], [np.zeros(0)]
    for piece in source.read_density(index):
        rows = np.flatnonzero(piece.active)
        weight = max(len(rows) / MAX_VOXEL_SAMPLE_COUNT, 1)
        rows = np.random.default_rng(0).choice(rows, MAX_VOXEL_SAMPLE_COUNT) if weight > 1 else rows
        bricks, *offsets = np.unravel_index(rows, (len(piece.origins), *BRICK_SHAPE))
        voxels = piece.origins[bricks] + np.stack(offsets, 1)
        points.append(voxels @ piece.world_from_index[:3, :3].T + piece.world_from_index[:3, 3])
        masses.append(piece.values[bricks, *offsets].astype(np.float64) * weight * piece.voxel_volume)
    return source.numbers[index], np.concatenate(points), np.concatenate(masses)
