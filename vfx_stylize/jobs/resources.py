"""Estimates of a task's memory and of a worthwhile task size, from the size of a shot's largest frames.

`python -m benchmarks.farm WORK memory` compares the memory estimates with measured peaks.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from vfx_stylize.caches.cache import GridInfo, get_box_shape
from vfx_stylize.pipeline.inputs.parsing import DIRECTED_CONE
from vfx_stylize.pipeline.tasks import INDEPENDENT_CHUNK_SIZE
from vfx_stylize.sources.mesh_source import MeshSource
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.source import FrameSource, Shot
from vfx_stylize.sources.volume_source import VolumeSource

MIB = 1 << 20
MEMORY_STEP_MIB = 256
FINISH_MIB, BASE_MIB = 512, 1280
"""A process without PyTorch, and one with it and the weights."""
OPTIMISER_MIB, PROMPT_MIB, TRAINING_MIB = 1280, 1536, 1024
"""The feature network's tiles; CLIP; the frame pairs and the network's activations."""
BYTES_PER_VOXEL, BYTES_PER_POINT, BYTES_PER_CELL, BYTES_PER_STORED_VALUE = 200, 1200, 650, 16
MERGED_BYTES_PER_POINT = 100
"""For each frame of an output that holds its frames as time samples."""
MIN_TASK_VOXELS, MAX_TASK_FRAMES = 20_000_000, 48
"""Without optimiser steps, this many voxels take about ten times as long as a task's start-up."""


@dataclass(frozen=True)
class Workload:
    """The maxima over a shot's frames."""

    shot: Shot
    element_count: int
    """Output voxels, particles or vertices."""
    cell_count: float
    """An upper estimate of the solver's cells. It is 0 for points."""
    stored_value_count: int
    """The scalars in all of a frame's grids."""

    @classmethod
    def measure(cls, shot: Shot, indices: Iterable[int]) -> Self:
        """`indices` include the largest frame."""
        source, settings = shot.source, shot.settings
        counts = {index: _count_elements(source, index) for index in indices}
        if not (counts and isinstance(source, VolumeSource)):
            return cls(shot, max(counts.values(), default=0), 0, 0)
        largest = max(counts, key=counts.__getitem__)
        frame = source.read_frame(largest)
        # A default style size is over a silhouette wide, so `detail` cells span a compact plume.
        cell_count = float(min(counts[largest], settings.solver.detail**3))
        voxel_sizes = [max(size) for index in frame.selection.density if (size := frame.file.grids[index].voxel_size)]
        if (style_size := settings.overrides.style_size) and voxel_sizes:
            voxels_per_cell = max(round(min(style_size.values) / settings.solver.detail / max(voxel_sizes)), 1)
            cell_count = counts[largest] / voxels_per_cell**3
        upsampling = settings.fields.upres**3
        stored_value_count = sum(_count_stored_voxels(grid) * grid.components for grid in frame.file.grids)
        return cls(shot, counts[largest] * upsampling, cell_count * upsampling, stored_value_count)

    def estimate_apply_mib(self) -> int:
        return _round_up_mib(BASE_MIB + self._estimate_frame_bytes() / MIB)

    def estimate_solve_mib(self) -> int:
        settings = self.shot.settings
        fixed_mib = BASE_MIB + OPTIMISER_MIB * self._takes_steps + PROMPT_MIB * bool(settings.objective.prompt)
        return _round_up_mib(fixed_mib + (self._estimate_frame_bytes() + BYTES_PER_CELL * self.cell_count) / MIB)

    def estimate_finish_mib(self, merged_frame_count: int) -> int:
        return _round_up_mib(FINISH_MIB + MERGED_BYTES_PER_POINT * self.element_count * merged_frame_count / MIB)

    def choose_chunk(self) -> int | None:
        """Return the frames per task at which start-up is a small part of a task. None keeps the shortest tasks."""
        if self._takes_steps or not isinstance(self.shot.source, VolumeSource):
            return None
        chunk = min(math.ceil(MIN_TASK_VOXELS / max(self.element_count, 1)), MAX_TASK_FRAMES)
        return chunk if chunk > INDEPENDENT_CHUNK_SIZE else None

    def _estimate_frame_bytes(self) -> int:
        bytes_per_element = BYTES_PER_VOXEL if isinstance(self.shot.source, VolumeSource) else BYTES_PER_POINT
        return bytes_per_element * self.element_count + BYTES_PER_STORED_VALUE * self.stored_value_count

    @property
    def _takes_steps(self) -> bool:
        """False for networks, and for settings that leave decals unrefined. Small smoke is optimised regardless."""
        settings, is_surface = self.shot.settings, self.shot.source.is_surface
        solver, objective = settings.solver, settings.objective
        if solver.method == "network" or not objective.has_style:
            return False
        has_decals = is_surface or (solver.carves_relief and solver.method == "transport")
        is_directed = not is_surface and (solver.cone <= DIRECTED_CONE or settings.render.lights)
        is_refined = is_directed or solver.step_count or solver.quality == "final"
        return not (has_decals and objective.uses_only_gram) or bool(is_refined or objective.smoothness)


def estimate_training_mib(workloads: Iterable[Workload]) -> int:
    return TRAINING_MIB + OPTIMISER_MIB + max((each.estimate_apply_mib() for each in workloads), default=BASE_MIB)


def _count_elements(source: FrameSource, index: int) -> int:
    if isinstance(source, ParticleSource):
        return len(source.read_frame(index).positions)
    if isinstance(source, MeshSource):
        return len(source.read_frame(index).vertices)
    assert isinstance(source, VolumeSource)
    frame = source.read_frame(index)
    grids = [frame.file.grids[grid] for grid in frame.selection.density]
    if not source.is_surface and all(0 < _count_stored_voxels(grid) < _count_box_voxels(grid) for grid in grids):
        return sum(map(_count_stored_voxels, grids))
    # The header of a dense grid counts empty voxels, and that of a level set omits its interior.
    return sum(int(piece.active.sum()) for piece in frame.density.values())


def _count_stored_voxels(grid: GridInfo) -> int:
    return grid.voxel_count or _count_box_voxels(grid)


def _count_box_voxels(grid: GridInfo) -> int:
    return math.prod(get_box_shape(grid.index_box)) if grid.index_box else 0


def _round_up_mib(mebibytes: float) -> int:
    return math.ceil(mebibytes / MEMORY_STEP_MIB) * MEMORY_STEP_MIB
