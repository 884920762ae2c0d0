"""A cheap pass over every frame, which selects the few on which a shot's defaults are measured. It loads no PyTorch."""

import math
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import GridInfo, compute_outer_corners, get_box_shape
from vfx_stylize.errors import CacheError
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.source import FrameSource
from vfx_stylize.sources.volume_source import VolumeSource

SPACED_FRAME_COUNT = 6
MAX_OUTLYING_FRAME_COUNT = 3
MAX_PROTRUSION = 0.25
"""A frame is outlying if it leaves the box of the selected frames by this fraction of that box's diagonal."""


@dataclass(frozen=True)
class _FrameExtent:
    size: float
    """The occupied world volume, or the particle count."""
    box: NDArray[np.float64]
    """(2, 3) lowest and highest world position."""


def select_measured_frames(source: FrameSource, required_indices: Container[int] | None = None) -> tuple[int, ...]:
    """Return evenly spaced non-empty frames, the largest, and those that lie far from these. Empty if all frames are.

    An unreadable frame outside `required_indices`, such as one that is still being written, counts as empty.
    """
    extents: dict[int, _FrameExtent] = {}
    previous_counts: list[int | None] = []

    def record_extent(index: int, uses_headers: bool) -> None:
        nonlocal previous_counts
        extents.pop(index, None)
        with suppress(*[] if required_indices is None or index in required_indices else [CacheError]):
            grids = _list_density_grids(source, index)
            counts, previous_counts = previous_counts, [grid.voxel_count for grid in grids]
            # Equal counts suggest a fixed topology, which says nothing of where the density is positive.
            extent = _read_header_extent(grids) if uses_headers and counts != previous_counts else None
            if extent := extent or _decode_extent(source, index):
                extents[index] = extent

    for index in range(len(source)):
        record_extent(index, len(source) > SPACED_FRAME_COUNT)
    while extents:
        largest = max(extents, key=lambda index: (extents[index].size, index))
        if len(source) <= SPACED_FRAME_COUNT:
            return tuple(extents)
        extent = extents[largest]
        record_extent(largest, False)  # Active voxels may all hold zero.
        if largest in extents:
            return _select_frames(dict(sorted((extents | {largest: extent}).items())), largest)
    return ()


def _select_frames(extents: dict[int, _FrameExtent], largest: int) -> tuple[int, ...]:
    indices, boxes = list(extents), np.array([extent.box for extent in extents.values()])
    rows = {*np.linspace(0, len(indices) - 1, SPACED_FRAME_COUNT).round().astype(int).tolist(), indices.index(largest)}
    for _ in range(MAX_OUTLYING_FRAME_COUNT):
        low, high = boxes[list(rows), 0].min(axis=0), boxes[list(rows), 1].max(axis=0)
        below, above = low - boxes[:, 0], boxes[:, 1] - high
        protrusions = np.maximum(below, above).max(axis=1)
        if protrusions.max() > MAX_PROTRUSION * np.linalg.norm(high - low):
            rows.add(int(protrusions.argmax()))
    return tuple(indices[row] for row in sorted(rows))


def _list_density_grids(source: FrameSource, index: int) -> list[GridInfo]:
    if not isinstance(source, VolumeSource):
        return []
    frame = source.read_frame(index)
    return [frame.file.grids[grid] for grid in frame.selection.density]


def _read_header_extent(grids: Sequence[GridInfo]) -> _FrameExtent | None:
    """Return None unless every grid is sparse and has its statistics in its header."""
    size, corners = 0.0, []
    for grid in grids:
        if not (grid.voxel_count and grid.index_box and grid.world_box and grid.voxel_size):
            return None
        if grid.voxel_count >= math.prod(get_box_shape(grid.index_box)):
            return None
        size += grid.voxel_count * math.prod(grid.voxel_size)
        corners.append(np.array(grid.world_box))
    return _build_extent(size, corners)


def _decode_extent(source: FrameSource, index: int) -> _FrameExtent | None:
    if isinstance(source, ParticleSource):
        positions = source.read_frame(index).positions
        return _build_extent(len(positions), [positions[:: 1 + len(positions) // 10_000]])
    size, corners = 0.0, []
    for piece in source.read_density(index):
        if piece.values[piece.active].any() and (box := piece.index_box()):
            size += int(np.count_nonzero(piece.active)) * piece.voxel_volume
            corners.append(compute_outer_corners(box, piece.world_from_index))
    return _build_extent(size, corners)


def _build_extent(size: float, point_sets: Sequence[NDArray[np.floating]]) -> _FrameExtent | None:
    if not size:
        return None
    points = np.concatenate(point_sets)
    return _FrameExtent(size, np.array([points.min(axis=0), points.max(axis=0)], np.float64))
