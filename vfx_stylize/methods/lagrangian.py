"""The Lagrangian optimiser for particles: LNST (Kim et al. 2020).

A keyframe's edit belongs to its particles, and is solved to look right in several frames around the keyframe at once.
Departures: each step is smoothed over the cells, so that neighbours move together; the regulariser is a pressure that
acts beside each step, not a term of the loss, and so needs no weight.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.adam import EditBounds, ProjectedAdam
from vfx_stylize.kernels.resample import EXTRAPOLATION_WEIGHT, interpolate_to_points, scatter_to_cells
from vfx_stylize.kernels.stencil import compute_gradient, smooth_values
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import SupportFrame
from vfx_stylize.methods.method import COLOUR_RATE, MIN_DISPLAY_COLOUR, Optimiser
from vfx_stylize.methods.schedule import STILL_PRESET, SchedulePreset, SolveRole, StepSchedule
from vfx_stylize.methods.views import ViewBatch
from vfx_stylize.render.liquid import SURFACE_ISOVALUE, compute_enclosed_volume
from vfx_stylize.render.renderer import GAMMA, Medium

DISPLACEMENT_RATE = 0.6
"""In cells per step."""
GAIN_RATE = 0.19
RESIDUAL_RETENTION, LIQUID_RESIDUAL_RETENTION = 0.92, 0.96
"""At each step a particle keeps this fraction of its difference from its neighbours. At 1, surfaces break up."""
PRESSURE_PASSES = 4
PRESSURE_RATE = 0.25
INTERIOR_FILL = 0.8
"""A cell is under the surface where the fill around it is above this."""
COHESION_FILL, COHESION_WEIGHT = 0.22, 8.0
"""Liquid with less fill around it than the first is pulled toward the body, which suppresses spikes and droplets."""
VOLUME_RESTORATION_GAIN = 2.0
"""How strongly a loss of volume lowers the fill that the pressure aims at."""
PRESETS = {"still": STILL_PRESET, "anchor": SchedulePreset(1.0, 2.5, 1.0), "keyframe": SchedulePreset(0.6, 2.0, 0.9)}
LIQUID_PRESETS = PRESETS | {"anchor": SchedulePreset(0.8, 1.6, 1.0), "keyframe": SchedulePreset(0.0, 1.5, 0.9)}
"""A liquid's particles keep their neighbours, so a keyframe inherits its layout and needs no coarse steps."""


class LagrangianMethod(Optimiser):
    def get_preset(self, role: SolveRole) -> SchedulePreset | None:
        return (LIQUID_PRESETS if self.sampler.renderer_name == "liquid" else PRESETS).get(role)

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        """The steps cycle through `frames`, and end on the first."""
        frames = [support for support in frames if support.frame.density.any()]
        if not frames or not len(initial_edit.values):
            self.on_steps(schedule.step_count)
            return initial_edit
        values, solvers = initial_edit.values.clone(), [_FrameSolver(self, support) for support in frames]
        order = [(schedule.step_count - 1 - step) % len(frames) for step in range(schedule.step_count)]
        coarse, fine = order[: schedule.coarse_steps], order[schedule.coarse_steps :]
        batches = [
            self.sampler.prepare_steps(support.frame, StepSchedule(coarse.count(index), fine.count(index)), frame_rng)
            for index, (support, frame_rng) in enumerate(zip(frames, rng.spawn(len(frames)), strict=True))
        ]
        for index, rate in zip(order, schedule.compute_rates(), strict=True):
            solvers[index].step(values, next(batches[index]), rate)
            self.on_steps(1)
        return Edit(values)


class _FrameSolver:
    def __init__(self, method: Optimiser, support: SupportFrame) -> None:
        assert support.keyframe_indices is not None
        assert support.initial_values is not None
        self.method, self.particles = method, support.frame.get_particles()
        cells, order = self.particles.cells, self.particles.source_indices
        indices = support.keyframe_indices[order].long()
        self.in_keyframe = None if (indices >= 0).all() else (indices >= 0).nonzero()[:, 0]
        self.indices = indices if self.in_keyframe is None else indices[self.in_keyframe]
        self.initial_values = None if self.in_keyframe is None else support.initial_values[order]
        self.max_displacement: Tensor | float = method.max_displacement * cells.cell_size
        if support.clearance is not None:
            self.max_displacement = support.clearance[order].clamp(0, self.max_displacement)[:, None]
        weights = scatter_to_cells(torch.ones_like(self.particles.positions[:, :1]), cells, self.particles.positions)[
            :, 0
        ]
        self.weights = (weights + EXTRAPOLATION_WEIGHT * smooth_values(weights, cells, 1)).clamp_min(1e-12)[:, None]
        self.units = weights.new_tensor([cells.cell_size] * 3 + [1])
        # A step is found as a field on the cells, and bounded at the particles.
        unbounded = EditBounds.from_gain_range(cells, (-math.inf, math.inf))
        self.shape_adam = ProjectedAdam(cells, unbounded) if method.settings.attributes != {"colour"} else None
        self.colour_adam = ProjectedAdam(cells, unbounded) if "colour" in method.settings.attributes else None
        self.is_liquid = method.sampler.renderer_name == "liquid" and method.max_displacement > 0
        self.retention = LIQUID_RESIDUAL_RETENTION if self.is_liquid else RESIDUAL_RETENTION
        self.unblurred = replace(self.particles, blur_passes=0)
        """A mesher sees clumps that the image's blur hides, so the pressure uses the fill before it."""
        if self.is_liquid:
            self.volume = compute_enclosed_volume(self.unblurred.density_field.density)
            self.rest_fill = smooth_values(self.particles.density_field.density, cells, 4).clamp_min(1)

    def step(self, keyframe: Tensor, batch: ViewBatch, rate: float) -> None:
        """Change the `keyframe`'s values in place."""
        values = keyframe.index_select(0, self.indices)
        if self.initial_values is not None and self.in_keyframe is not None:
            values = self.initial_values.index_copy_(0, self.in_keyframe, values)
        particles, cells, unknowns = self.particles, self.particles.cells, values.detach().requires_grad_()
        with torch.enable_grad():
            medium, unblurred = self._splat_medium(
                unknowns, particles.positions.add(unknowns[:, :3], alpha=1 / cells.cell_size)
            )
            (gradient,) = torch.autograd.grad(batch.compute_losses(batch.render_images(medium)).mean(), unknowns)
        sums = scatter_to_cells(torch.cat([values[:, :4], gradient], 1), cells, particles.positions)
        steps = [torch.zeros_like(sums[:, :4])]
        if self.shape_adam:
            field = sums[:, :4] / self.units
            field = field.add(smooth_values(field, cells, 1), alpha=EXTRAPOLATION_WEIGHT) / self.weights
            start = (
                field + self._compute_pressure_step(medium.density.detach(), unblurred.detach(), field)
                if self.is_liquid
                else field
            )
            stepped = self.shape_adam.step(start, sums[:, 4:8], rate * DISPLACEMENT_RATE, rate * GAIN_RATE)
            steps[0] = stepped.sub_(field, alpha=self.retention) * self.units
            values[:, :4] *= self.retention
        if self.colour_adam:
            steps.append(self.colour_adam.step(torch.zeros_like(steps[0]), sums[:, 8:], rate * COLOUR_RATE, 0))
        self._clamp_values(values.add_(interpolate_to_points(torch.cat(steps, 1), cells, particles.positions)))
        keyframe.index_copy_(0, self.indices, values if self.in_keyframe is None else values[self.in_keyframe])

    def _splat_medium(self, values: Tensor, positions: Tensor) -> tuple[Medium, Tensor]:
        """Also return the (M,) density before its blur."""
        particles, masses = self.particles, self.particles.masses
        if "density" in self.method.settings.attributes:
            masses = masses * values[:, 3].exp()
            masses = masses * (particles.masses.sum() / masses.sum())
        unblurred = self.unblurred.splat_density(masses, positions)
        if self.colour_adam:
            return Medium(
                particles.cells, *particles.splat_density_and_colour(masses, positions, values[:, 4:7] ** GAMMA)
            ), unblurred
        return Medium(particles.cells, smooth_values(unblurred, particles.cells, particles.blur_passes)), unblurred

    def _compute_pressure_step(self, fill: Tensor, unblurred: Tensor, field: Tensor) -> Tensor:
        """Return an (M, 4) displacement out of clumps and into voids, which also restores lost volume."""
        cells = self.particles.cells
        volume_loss = (1 - compute_enclosed_volume(unblurred) / self.volume.clamp_min(1)).clamp(-0.1, 0.1) * (
            self.volume > 1
        )
        neighbourhood_fill = smooth_values(fill, cells, 3)
        interior = ((neighbourhood_fill - INTERIOR_FILL) / (1 - INTERIOR_FILL)).clamp(0, 1)
        excess = unblurred - self.rest_fill * (1 - VOLUME_RESTORATION_GAIN * volume_loss)
        pressure = excess = torch.maximum(excess, excess * interior)
        fluid_fraction = ((fill - SURFACE_ISOVALUE) / (1 - SURFACE_ISOVALUE)).clamp(0, 1)
        for _ in range(PRESSURE_PASSES):
            pressure = torch.addcmul(excess, smooth_values(pressure, cells, 1), fluid_fraction)
        pressure = pressure - COHESION_WEIGHT * neighbourhood_fill.clamp_max(COHESION_FILL)
        pressure_gradient = cells.to_grid(compute_gradient(pressure, cells)).sample(cells.positions + field[:, :3])
        return F.pad(pressure_gradient, (0, 1)) * -PRESSURE_RATE

    def _clamp_values(self, values: Tensor) -> None:
        offsets = values[:, :3]
        offsets *= (
            self.max_displacement / torch.linalg.vecdot(offsets, offsets).sqrt_().clamp_min_(1e-30)[:, None]
        ).clamp_max_(1)
        values[:, 3].clamp_(*self.method.log_gain_range)
        values[:, 4:7].clamp_(MIN_DISPLAY_COLOUR, 1)
