"""Surfaces: an edit is a displacement on a narrow band of cells, which rides the flow as a volume's edit does."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.domains.controls import compute_strength, compute_style_weights
from vfx_stylize.domains.level_set_apply import displace_level_set, upload_level_set
from vfx_stylize.domains.statistics import ShotStatistics
from vfx_stylize.domains.surface_limits import Wall, compute_wall_weights, find_walls
from vfx_stylize.domains.velocity_extension import extend_velocity
from vfx_stylize.domains.volume_upload import evaluate_mask_on_cells, measure_velocity_convention, sample_world_velocity
from vfx_stylize.domains.volumes import FieldDomain, sum_absolute_difference
from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.distance import NarrowBand, compute_fill
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.embossing import SurfaceFrame
from vfx_stylize.notation import Mask
from vfx_stylize.sources.level_set_source import LevelSetSource, convert_to_fill
from vfx_stylize.sources.masks import MaskWeights
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameChanges
from vfx_stylize.temporal.flow import VelocityConvention
from vfx_stylize.temporal.surface_motion import SurfaceMotion

BAND_RADIUS_CELLS = 4


class SurfaceDomain(FieldDomain):
    walls: list[Wall]

    def prepare(self, statistics: ShotStatistics, default_colours: Tensor | None = None) -> None:
        super().prepare(statistics, default_colours)
        self.walls = self._find_walls()
        convention = self._measure_convention()
        self.motion = SurfaceMotion(self.cache, self._upload_frame, convention, self.settings.temporal.travel)

    def finish_edit(self, index: int, edit: Edit) -> Edit:
        frame = self.load_frame(index)
        assert isinstance(frame, SurfaceFrame)
        values = edit.values * frame.wall_weights[:, None]
        if self.paint_over and (offsets := self.paint_over.compute_change(index)) is not None:
            values += F.pad(offsets, (0, 1))
        return super().finish_edit(index, Edit(values))

    def _scale_displacement(self, index: int, edit: Edit | None) -> Grid | None:
        """Return the edit's displacement under the controls, or None if it is zero."""
        if edit is None or not len(edit.values):
            return None
        displacement = self._scale_values(index, edit)
        return edit.get_cells().to_grid(displacement) if displacement.any() else None

    def _scale_values(self, index: int, edit: Edit) -> Tensor:
        evaluate_mask, number = partial(self._evaluate_mask, index, edit.get_cells()), self.shot.source.numbers[index]
        return edit.values[:, :3] * compute_strength(edit, self.settings.controls, number, evaluate_mask)

    def _find_walls(self) -> list[Wall]:
        bands = [self._upload_band(index, 2) for index in self.statistics.frame_indices]
        walls = find_walls(bands, "xyz".index(self.settings.render.up))
        if walls:
            planes = ", ".join(f"{'xyz'[wall.axis]} = {wall.side * wall.offset:.3g}" for wall in walls)
            self.shot.source.notify(f"The surface keeps its contact with walls at {planes}")
        return walls

    def _upload_frame(self, index: int) -> SurfaceFrame:
        objective, number, style_weights = self.settings.objective, self.shot.source.numbers[index], None
        band = self._upload_band(index, max(math.ceil(self.settings.solver.max_displacement), BAND_RADIUS_CELLS))
        if objective.style_masks:
            evaluate_mask = partial(self._evaluate_mask, index, band.cells)
            style_weights = compute_style_weights(objective, number, evaluate_mask).to(self.device)
        field = DensityField(band.cells, compute_fill(band.distances))
        velocity, wall_weights = self._sample_velocity(index, band), compute_wall_weights(band, self.walls)
        return SurfaceFrame(field, number, velocity, style_weights, band=band, wall_weights=wall_weights)

    @abstractmethod
    def _measure_convention(self) -> VelocityConvention | None:
        """It also sets `world_per_unit`, where a stored velocity is used."""

    @abstractmethod
    def _upload_band(self, index: int, radius: int) -> NarrowBand:
        """Return distances up to `radius` on the solver's cells."""

    @abstractmethod
    def _sample_velocity(self, index: int, band: NarrowBand) -> Tensor | None: ...

    @abstractmethod
    def _evaluate_mask(self, index: int, cells: Cells, mask: Mask) -> MaskWeights: ...


class LevelSetDomain(SurfaceDomain):
    @property
    def source(self) -> LevelSetSource:
        assert isinstance(self.shot.source, LevelSetSource)
        return self.shot.source

    def apply_edit(self, index: int, edits: Mapping[int, Edit | None]) -> tuple[FrameData, FrameChanges]:
        frame, name = self.source.read_level_set_frame(index), self.settings.fields.displacement_name
        displacement = self._scale_displacement(index, edits[index])
        if displacement is None:
            empty = Volume.from_dense(np.zeros((1, 1, 1, 3)), world_from_index=frame.level_set.world_from_index)
            return frame.file, FrameChanges(added={name: empty} if name and frame.selection.density else {})
        (grid,), colliders = frame.selection.density, self._read_colliders(index)
        edited, offsets = displace_level_set(frame.level_set, frame.get_domain(grid), displacement, colliders)
        margin = math.ceil(float(np.abs(offsets.values).max(initial=0)) / edited.voxel_size[0])
        velocity = extend_velocity(frame, {grid: convert_to_fill(edited)}, margin, self.device)
        return frame.file, FrameChanges(
            {grid: edited, **velocity}, {name: offsets} if name else {}, surface_offsets=offsets
        )

    def measure_change(self, index: int, changes: FrameChanges) -> float | None:
        """Return the mean height, in voxels."""
        for grid, fill in self.source.read_frame(index).density.items():
            if fill.active.any():
                edited = convert_to_fill(changes.volumes[grid]) if grid in changes.volumes else fill
                surface_count = int(np.count_nonzero(fill.values[fill.active] < 1))
                return sum_absolute_difference(fill, edited) / max(surface_count, 1)
        return None

    def _measure_convention(self) -> VelocityConvention | None:
        convention = measure_velocity_convention(self.shot, self.statistics, self.device)
        self.world_per_unit = convention.world_per_unit if convention else None
        return convention

    def _upload_band(self, index: int, radius: int) -> NarrowBand:
        frame = self.source.read_level_set_frame(index)
        domain = next(map(frame.get_domain, frame.selection.density), None)
        factor = max(round(self.statistics.cell_size / frame.level_set.voxel_size[0]), 1)
        return upload_level_set(frame.level_set, domain, factor, radius, self.device)

    def _sample_velocity(self, index: int, band: NarrowBand) -> Tensor | None:
        """Every cell takes the velocity at its nearest point on the surface, as the air's says nothing."""
        frame = self.source.read_frame(index)
        if not frame.selection.velocity:
            return None
        velocity = sample_world_velocity(band.cells, frame, 2)
        return band.extend_from_surface(F.pad(velocity, (0, 1)))[:, :3]

    def _evaluate_mask(self, index: int, cells: Cells, mask: Mask) -> MaskWeights:
        return evaluate_mask_on_cells(cells, self.source.read_frame(index), mask)
