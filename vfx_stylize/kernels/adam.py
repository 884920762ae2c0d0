"""Projected, smoothed Adam steps on an (M, 4) edit: displacement in cells, then log gain."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells, NeighbourIndices
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel
from vfx_stylize.kernels.stencil import blur_cell

FIRST_MOMENT_DECAY = 0.7
SECOND_MOMENT_DECAY = 0.95
RELATIVE_EPSILON = 0.3
"""Adam's epsilon as a fraction of the mean gradient magnitude. It stops small gradients being amplified into noise."""


@dataclass(frozen=True)
class EditBounds:
    max_displacement: Tensor
    """(M,) maximum displacement length."""
    log_gain_range: tuple[float, float]
    """Minimum and maximum log gain."""
    diffusion: Tensor
    """(M,) weight in 0..1 with which each step blends a cell's edit toward its local mean."""
    max_deviation: float
    """Maximum distance between a displacement and its local mean, enforced regardless of `diffusion`."""

    @classmethod
    def from_gain_range(cls, cells: Cells, log_gain_range: tuple[float, float]) -> Self:
        """Return bounds that constrain only the log gain."""
        zeros = cells.positions.new_zeros(len(cells))
        return cls(zeros + math.inf, log_gain_range, zeros, 1e9)


class ProjectedAdam:
    """The three displacement components share one second moment, so steps are not biased toward the axes."""

    def __init__(self, cells: Cells, bounds: EditBounds, relative_epsilon: float = RELATIVE_EPSILON) -> None:
        self.cells, self.bounds, self.relative_epsilon, self.step_count = cells, bounds, relative_epsilon, 0
        self.first_moments = cells.positions.new_zeros(len(cells), 4)
        self.second_moments = cells.positions.new_zeros(len(cells), 2)

    def step(self, edit: Tensor, gradient: Tensor, displacement_rate: float, gain_rate: float) -> Tensor:
        """Return the updated `edit`. `gradient` may be overwritten."""
        self.step_count += 1
        subset = gradient[:: 1 + len(gradient) // 8192]
        epsilons = torch.linalg.vector_norm(subset, 1, dim=0)[None], self.relative_epsilon / max(len(subset), 1)
        rates = wp.vec2(displacement_rate, gain_rate) / (1 - FIRST_MOMENT_DECAY**self.step_count)
        bias_correction = 1 / (1 - SECOND_MOMENT_DECAY**self.step_count)
        steps, updated_edit = gradient.contiguous(), edit.new_empty(edit.shape)
        moments = self.first_moments, self.second_moments
        launch_kernel(_compute_steps_kernel, len(edit), *moments, *epsilons, rates, bias_correction, steps)
        bounds = self.bounds
        limits = bounds.max_displacement, wp.vec2(*bounds.log_gain_range), bounds.diffusion, bounds.max_deviation
        launch_kernel(_apply_steps_kernel, len(edit), self.cells.neighbours, edit, steps, *limits, updated_edit)
        return updated_edit


@device_function
def _fast_max(a: float, b: float) -> float:
    """Like `wp.max`, without the NaN check that costs a branch on CPU."""
    return float(wp.where(a > b, a, b))


@device_function
def _fast_min(a: float, b: float) -> float:
    return float(wp.where(a < b, a, b))


@kernel
def _compute_steps_kernel(
    first: int,
    first_moments: wp.array[wp.vec4],
    second_moments: wp.array[wp.vec2],
    magnitudes: wp.array[wp.vec4],
    epsilon_scale: float,
    rates: wp.vec2,
    bias_correction: float,
    steps: wp.array[wp.vec4],
) -> None:
    """Update the moments, and replace each gradient in `steps` with its Adam step."""
    i = first + wp.tid()
    g = steps[i]
    mean = wp.lerp(g, first_moments[i], FIRST_MOMENT_DECAY)
    squared_gradient = wp.vec2(g[0] * g[0] + g[1] * g[1] + g[2] * g[2], g[3] * g[3])
    square = wp.lerp(squared_gradient, second_moments[i], SECOND_MOMENT_DECAY)
    first_moments[i] = mean
    second_moments[i] = square
    epsilons = magnitudes[0] * epsilon_scale
    epsilon = wp.length(wp.vec3(epsilons[0], epsilons[1], epsilons[2]))
    scale = rates[0] / (wp.sqrt(square[0] * bias_correction) + epsilon + 1e-30)
    gain_scale = rates[1] / (wp.sqrt(square[1] * bias_correction) + epsilons[3] + 1e-30)
    steps[i] = wp.cw_mul(mean, wp.vec4(scale, scale, scale, gain_scale))


@kernel
def _apply_steps_kernel(
    first: int,
    neighbours: wp.array[NeighbourIndices],
    edit: wp.array[wp.vec4],
    steps: wp.array[wp.vec4],
    max_displacement: wp.array[float],
    log_gain_range: wp.vec2,
    diffusion: wp.array[float],
    max_deviation: float,
    updated_edit: wp.array[wp.vec4],
) -> None:
    i = first + wp.tid()
    indices = neighbours[i]
    deviation, step = blur_cell(edit, indices, i) - edit[i], blur_cell(steps, indices, i)
    distance = wp.length(wp.vec3(deviation[0], deviation[1], deviation[2]))
    weight = _fast_max(diffusion[i], 1.0 - max_deviation / _fast_max(distance, max_deviation))
    diffused = edit[i] + wp.cw_mul(deviation, wp.vec4(weight, weight, weight, diffusion[i]))
    displacement = wp.vec3(diffused[0] - step[0], diffused[1] - step[1], diffused[2] - step[2])
    displacement = displacement * _fast_min(1.0, max_displacement[i] / _fast_max(wp.length(displacement), 1e-9))
    log_gain = diffused[3] - wp.lerp(steps[i][3], step[3], diffusion[i])
    log_gain = _fast_min(_fast_max(log_gain, log_gain_range[0]), log_gain_range[1])
    updated_edit[i] = wp.vec4(displacement[0], displacement[1], displacement[2], log_gain)
