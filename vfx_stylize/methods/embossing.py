"""The methods for surfaces. Their unknown is a height along the normal, which becomes the edit's displacement.

Decals give whole motifs as heights. The optimiser refines them through a render of the shading under random lights, as
relief.py does for smoke, and works alone for the loss terms that have no image.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.decals.motifs import MotifAtlas
from vfx_stylize.decals.surface import Surface
from vfx_stylize.kernels.adam import EditBounds, ProjectedAdam
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.distance import NarrowBand, apply_smoothstep
from vfx_stylize.kernels.resample import interpolate_to_points, scatter_to_cells
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.methods.carving import DecalMethod
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.methods.method import Optimiser
from vfx_stylize.methods.schedule import SchedulePreset, SolveRole, StepSchedule
from vfx_stylize.methods.views import ReliefBatch, ViewBatch
from vfx_stylize.render.renderer import composite_views

DECAL_HEIGHT, MAX_DEVIATIONS = 0.072, 1.6
"""The height of one standard deviation of the style's tones, in decal radii, and where those tones saturate."""
RETENTION = 0.5
"""The previous keyframe's fraction of the heights."""
UPRIGHT_TILT = 0.8
"""Decals' up axis leans this far away from the camera, which gives it a direction on level water."""
HEIGHT_RATE = 0.12
"""In cells per step."""
FILL_WIDTH_CELLS = 2.5
SHADING_GAIN = 2.0
"""The render exaggerates heights by this factor. It blurs and casts no shadows, which halves a relief's contrast."""
LEVEL_SURFACE_PITCH = 50.0
"""The mean pitch of the views on a level surface, in degrees."""
OPTIMISER_PRESETS: dict[SolveRole, SchedulePreset] = {
    "still": SchedulePreset(0.0, 2.0, 1.0, default_step_scales=(1.0, 0.3)),
    "anchor": SchedulePreset(0.0, 1.5, 1.0, default_step_scales=(1.0, 0.3)),
    "keyframe": SchedulePreset(0.0, 1.0, 0.6, is_refinement=True, default_step_scales=(0.6, 0.05)),
}


@dataclass(frozen=True, eq=False)
class SurfaceFrame(DeviceFrame):
    """Its density is the fill of the band's cells."""

    band: NarrowBand = field(kw_only=True)
    wall_weights: Tensor = field(kw_only=True)
    """(M,) from 0, where the surface touches a tank's wall, to 1."""


class EmbossingMethod(DecalMethod[MotifAtlas]):
    def apply_decals(self, frame: DeviceFrame, edit: Edit) -> Edit:
        assert isinstance(frame, SurfaceFrame)
        if not frame.density.any():
            return edit
        surface = Surface.from_band(frame.band, radius := self.layout.get_radius(frame.number))
        if not (cover := self.layout.cover_surface(frame, surface, edit.decal_sources, UPRIGHT_TILT)):
            return edit
        tones = torch.zeros_like(frame.density)
        for atlas, style_weights in self.iter_motifs(frame):
            projection = cover.project_image(atlas.heights.shape, atlas.centres)
            tones += style_weights * projection.sample_image(tones.new_tensor(atlas.heights[..., None]))[:, 0]
        scale = DECAL_HEIGHT * radius / frame.cells.cell_size * (1 if self.contrast is None else self.contrast)
        embossed = scale * MAX_DEVIATIONS * torch.tanh(smooth_values(tones, frame.cells, 1) / MAX_DEVIATIONS)
        heights = embossed.lerp(_to_heights(edit, frame.band), RETENTION * edit.previous_weight)
        values = _to_edit_values(heights, frame.band, self.settings.max_displacement)
        return replace(edit, values=values, decals=cover.inherited_decals, decal_sources=())


@dataclass(frozen=True)
class HeightOptimiser(Optimiser):
    def get_preset(self, role: SolveRole) -> SchedulePreset | None:
        return OPTIMISER_PRESETS.get(role)

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        frame = frames[0].frame
        assert isinstance(frame, SurfaceFrame)
        if not frame.density.any():
            self.on_steps(schedule.step_count)
            return initial_edit
        frame = replace(frame, density_field=DensityField(frame.cells, _compute_smooth_fill(frame.band.distances)))
        sampler = replace(self.sampler, orbit_pitch=self._compute_orbit_pitch(frame))
        batches, heights = sampler.prepare_steps(frame, schedule, rng), _to_heights(initial_edit, frame.band)
        heights = self._optimise_heights(frame, heights, schedule.compute_rates(), batches)
        return replace(initial_edit, values=_to_edit_values(heights, frame.band, self.max_displacement))

    def _compute_orbit_pitch(self, frame: SurfaceFrame) -> float:
        """A pool is seen from above, and a closed shape from its sides."""
        weights = frame.wall_weights * (frame.band.distances.abs() < 1)
        mean_normal = (weights @ frame.band.normals / weights.sum().clamp_min(1)).cpu().numpy()
        up = self.sampler.rig.get_cameras(frame.number, frame.density_field)[0].axes[1]
        return LEVEL_SURFACE_PITCH * float(mean_normal @ up)

    def _optimise_heights(
        self, frame: SurfaceFrame, heights: Tensor, rates: list[float], batches: Iterable[ViewBatch]
    ) -> Tensor:
        band, cells = frame.band, frame.cells
        surface_positions = cells.displace_positions(band.surface_offsets)
        # To Adam a height is a bounded gain.
        adam = ProjectedAdam(cells, EditBounds.from_gain_range(cells, (-self.max_displacement, self.max_displacement)))
        changes = heights.new_zeros(len(cells), 4)
        for batch, rate in zip(batches, rates, strict=False):
            extended = interpolate_to_points(changes[:, 3:], cells, surface_positions)[:, 0].requires_grad_()
            masked = _mask_walls(batch, frame)
            with torch.enable_grad():
                fill = _compute_smooth_fill(band.distances - SHADING_GAIN * (heights + extended) * frame.wall_weights)
                losses = masked.compute_losses(masked.render_images(replace(frame.medium, density=fill)))
                (gradient,) = torch.autograd.grad(losses.mean(), extended)
            gradient = smooth_values(scatter_to_cells(gradient[:, None], cells, surface_positions)[:, 0], cells, 1)
            changes = adam.step(changes, F.pad(gradient[:, None], (3, 0)), 0, rate * HEIGHT_RATE)
            self.on_steps(1)
        return heights + changes[:, 3]


def _compute_smooth_fill(distances: Tensor) -> Tensor:
    """It falls from 1 to 0 over `FILL_WIDTH_CELLS`, so that normals and gradients are continuous across cells."""
    return apply_smoothstep(0.5 - distances / FILL_WIDTH_CELLS)


def _mask_walls(batch: ViewBatch, frame: SurfaceFrame) -> ViewBatch:
    """Flat walls would count in the style's statistics, and the free surface would overshoot to make up for them."""
    if not isinstance(batch, ReliefBatch):
        return batch
    views = batch.views
    extinction, _ = views.renderer.shade_cells(frame.medium)
    weights = composite_views(extinction, frame.wall_weights[:, None], frame.cells, views.viewports)
    return replace(batch, views=replace(views, style_weights=views.style_weights * weights))


def _to_heights(edit: Edit, band: NarrowBand) -> Tensor:
    """Return the (M,) displacement along the normals, in cells."""
    return (edit.values[:, :3] * band.normals).sum(1) / band.cells.cell_size


def _to_edit_values(heights: Tensor, band: NarrowBand, max_height: float) -> Tensor:
    """Every cell takes the height at its nearest point on the surface."""
    heights = band.extend_from_surface(heights[:, None]).clamp(-max_height, max_height)
    return F.pad(band.normals * heights * band.cells.cell_size, (0, 1))
