"""The transport optimiser: TNST (Kim et al. 2019) with the simplifications of ENST (Aurand et al. 2022).

Departures: displacement and gain are solved together; each step renders one view from a cone; steps are smoothed
in the image and in the volume, most of all at the outline, in place of TNST's Laplacian pyramid.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.adam import RELATIVE_EPSILON, EditBounds, ProjectedAdam
from vfx_stylize.kernels.deform import GainLimit, deform_density, displace_field
from vfx_stylize.kernels.stencil import compute_irrotational_component, smooth_values
from vfx_stylize.methods.edit import COLOUR_CHANNELS, SHAPE_CHANNELS, Edit, fill_colour, to_cell_units, to_world_units
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.methods.method import COLOUR_RATE, MIN_DISPLAY_COLOUR, Optimiser
from vfx_stylize.methods.schedule import (
    ANCHOR_PRESET,
    IN_BETWEEN_PRESET,
    KEYFRAME_PRESET,
    RELIEF_PRESETS,
    STILL_PRESET,
    SchedulePreset,
    SolveRole,
    StepSchedule,
)
from vfx_stylize.methods.views import ViewBatch
from vfx_stylize.render.renderer import GAMMA, Medium


class StepProfile(NamedTuple):
    displacement_rate: float
    """In cells per step."""
    gain_rate: float
    gradient_blur_passes: int
    outline_diffusion: float
    """Scales the smoothing of the edit near the outline."""
    relative_epsilon: float


DEFAULT_PROFILE = StepProfile(0.6, 0.19, 0, 1.0, RELATIVE_EPSILON)
RELIEF_PROFILE = StepProfile(0.3, 0.4, 5, 0.4, 0.05)
"""In thick smoke only the surface has a gradient. Blurred, it carves whole grooves and not specks."""
SHAPE_RATE_WITH_COLOUR = 0.25
"""Scales both where colour changes too. At full speed, smoke tears into opaque strands to show its colours."""
OUTLINE_DENSITY_FRACTION = 0.03
"""Density below this fraction of the typical density is outside the outline."""
MAX_DISPLACEMENT_DEVIATION = 0.07
"""The most that a displacement may differ from its blurred neighbourhood, in cells. More tears off specks."""
PROJECTION_ITERATIONS = 6
UPSAMPLING_BLUR_PASSES = 3
"""Passes of smoothing that hide the lattice of an edit made on wider cells."""


TRACER_KEYFRAME_PRESET = SchedulePreset(0.0, 1.5, 0.8, 6.0, is_refinement=True)
"""For the Lagrangian method on volumes."""
TRACER_CONE_STEADINESS = 0.13
"""Steadiness that is added for each degree of the cone up to 20, as each view is then rendered less often."""


@dataclass(frozen=True)
class TransportMethod(Optimiser):
    default_colours: Tensor | None = None

    def get_preset(self, role: SolveRole) -> SchedulePreset:
        if self.settings.carves_relief:
            return RELIEF_PRESETS[role]
        if role == "keyframe" and self.settings.method == "lagrangian":
            steadiness = TRACER_KEYFRAME_PRESET.steadiness + TRACER_CONE_STEADINESS * min(self.settings.cone, 20)
            return TRACER_KEYFRAME_PRESET._replace(steadiness=steadiness)
        presets = {"anchor": ANCHOR_PRESET, "keyframe": KEYFRAME_PRESET, "in_between": IN_BETWEEN_PRESET}
        return presets.get(role, STILL_PRESET)

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        frame, values, rates = frames[0].frame, initial_edit.values, schedule.compute_rates()
        if not frame.density.any():
            self.on_steps(schedule.step_count)
            return initial_edit
        if schedule.uses_coarse_cells and schedule.coarse_steps and (coarse := frame.downsample()).density.any():
            batches = self.sampler.prepare_steps(coarse, replace(schedule, fine_steps=0), rng)
            values = coarse.cells.sample_grid(frame.cells.to_grid(values))
            values = _FrameSolver(self, coarse, 2).optimise(values, rates, batches, schedule.steadiness)
            parts = frame.cells.sample_grid(coarse.cells.to_grid(values)).split(4, 1)
            values = torch.cat([smooth_values(part, frame.cells, UPSAMPLING_BLUR_PASSES) for part in parts], 1)
            values = fill_colour(values, frame.style_weights, self.default_colours)
            rates, schedule = rates[schedule.coarse_steps :], replace(schedule, coarse_steps=0)
        if rates:
            batches = self.sampler.prepare_steps(frame, schedule, rng)
            values = _FrameSolver(self, frame, 1).optimise(values, rates, batches, schedule.steadiness)
        return replace(initial_edit, values=values)


class _FrameSolver:
    """Projected Adam on one frame, whose cells are `cell_scale` times as wide as those that the settings count in."""

    def __init__(self, method: TransportMethod, frame: DeviceFrame, cell_scale: int) -> None:
        self.method, self.frame, self.cell_scale, self.mass = method, frame, cell_scale, frame.density.sum()
        self.profile = RELIEF_PROFILE if method.settings.carves_relief else DEFAULT_PROFILE
        # Carving removes much mass, and restoring it would pass the bound that the output is held to.
        self.gain_limit = GainLimit(method.settings.max_gain, frame.density) if method.settings.carves_relief else None
        self.projection_weight = (1 - method.settings.divergence) ** 3 if method.max_displacement else 0
        self.temperature = None if frame.temperature is None else frame.cells.to_grid(frame.temperature[:, None])
        # Near the outline edits are shorter and smoother, which keeps it free of specks and stair-steps.
        occupancy = (frame.density / (OUTLINE_DENSITY_FRACTION * frame.density_field.typical_density)).clamp_max(1)
        interior = smooth_values(occupancy, frame.cells, max(4, method.settings.margin_cells**2) // cell_scale**2)
        max_displacement = method.max_displacement / cell_scale * (2 * interior).clamp_max(1)
        diffusion = self.profile.outline_diffusion * (2 * (1 - interior)).clamp(0, 1) / cell_scale
        self.bounds = EditBounds(
            max_displacement, method.log_gain_range, diffusion, MAX_DISPLACEMENT_DEVIATION * cell_scale
        )

    def optimise(self, values: Tensor, rates: list[float], batches: Iterable[ViewBatch], steadiness: float) -> Tensor:
        """Return an edit's `values` after one step for each of `batches`."""
        cells, attributes, profile = self.frame.cells, self.method.settings.attributes, self.profile
        shape, colour = to_cell_units(values[:, SHAPE_CHANNELS], cells), values[:, COLOUR_CHANNELS].clone()
        shape_adam = ProjectedAdam(cells, self.bounds, profile.relative_epsilon) if attributes != {"colour"} else None
        # To Adam a colour is an unbounded displacement, and its weight a gain that is held at 1.
        colour_adam = (
            ProjectedAdam(cells, EditBounds.from_gain_range(cells, (1, 1))) if "colour" in attributes else None
        )
        initial_medium = self._deform_medium(shape, colour) if steadiness else None

        def compute_gradients(batch: ViewBatch, shape: Tensor, colour: Tensor) -> list[Tensor]:
            unknowns = [each.requires_grad_() for each, adam in ((shape, shape_adam), (colour, colour_adam)) if adam]
            with torch.enable_grad():
                images = batch.render_images(self._deform_medium(shape, colour))
                losses = batch.compute_losses(images)
                if initial_medium:
                    losses = losses.add(batch.compute_change_losses(images, initial_medium), alpha=steadiness)
                return list(torch.autograd.grad(losses.mean(), unknowns))

        for batch, rate in zip(batches, rates, strict=False):
            gradients = compute_gradients(batch, shape.detach(), colour.detach())
            if shape_adam:
                shape_rate = rate * (SHAPE_RATE_WITH_COLOUR if colour_adam else 1)
                step_sizes = shape_rate * profile.displacement_rate / self.cell_scale, shape_rate * profile.gain_rate
                gradients[0] = smooth_values(gradients[0], cells, profile.gradient_blur_passes)
                shape = shape_adam.step(self._project_displacement(shape), gradients.pop(0), *step_sizes)
            if colour_adam:
                colour = colour_adam.step(colour, gradients.pop(), rate * COLOUR_RATE, 0).clamp_(MIN_DISPLAY_COLOUR, 1)
            self.method.on_steps(1)
        shape_adam = colour_adam = None  # Their memory is needed for the result.
        return to_world_units(torch.cat([shape, colour], 1), cells)

    def _deform_medium(self, shape: Tensor, colour: Tensor) -> Medium:
        positions, temperature = self.frame.cells.positions, None
        albedo = colour[:, :3] ** GAMMA if "colour" in self.method.settings.attributes else None
        density = deform_density(self.frame.density_field.grid, positions, shape, self.mass, self.gain_limit)
        if self.temperature:
            temperature = displace_field(self.temperature, positions, shape)
        return replace(self.frame.medium, density=density, colour=albedo, temperature=temperature)

    def _project_displacement(self, shape: Tensor) -> Tensor:
        """Remove part of the displacement's irrotational component, as the `divergence` setting asks."""
        if not self.projection_weight:
            return shape
        component = compute_irrotational_component(shape[:, :3], self.frame.cells, PROJECTION_ITERATIONS)
        return shape - F.pad(component, (0, 1)) * self.projection_weight
