"""Displacing particles to match a density patch, since none can be created or deleted.

The map is debiased entropic optimal transport on a grid. It moves neighbours together and by the least distance, so a
protrusion is drawn from the adjacent body.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.domains.density_patch import (
    DenseLattice,
    DensityPatch,
    build_gaussian_matrix,
    extend_cells_to_patch,
    get_cell_centres,
)
from vfx_stylize.kernels.cells import DensityField

MAX_VOXEL_COUNT, MAX_RESOLUTION = 300_000, 160
"""Limits on the lattice in which particles move: in total, and along each side."""
MIN_MARGIN_CELLS = 12
"""The margin around the strokes that supplies or absorbs particles."""
MAX_DEPLETION_FRACTION = 0.6
"""The maximum fraction of its particles that a cell supplies. Beyond it, less is added than was painted."""
TRANSPORT_SCHEDULE = ((2, np.geomspace(8, 1, 120)), (2, np.geomspace(4, 0.7, 80)), *[(1, np.geomspace(4, 0.7, 30))] * 3)
"""For each successive round: the voxel size factor, and the blur sigma of each Sinkhorn iteration."""
OVER_RELAXATION = 1.5
DEBIAS_STEP_COUNT = 8
LOG_ZERO_MASS = -1e4
"""A finite substitute for log(0)."""


def compute_transport_offsets(
    patch: DensityPatch, field: DensityField, points: Tensor, splat_positions: Callable[[Tensor], DensityField]
) -> Tensor:
    """Return (N, 3) world offsets for the particles at `points`. `field` is `splat_positions(points)`."""
    cells = extend_cells_to_patch(patch, field.cells)
    centres, density = get_cell_centres(cells), cells.sample_grid(field.grid)[:, 0]
    added, retained = patch.sample_at_cells(cells)
    density, added, retained = (each.to("cpu", torch.float64) for each in (density, added, retained))
    is_changed = (added > 0) | ((retained < 1) & (density > 0))
    if not is_changed.any():
        return torch.zeros_like(points)
    low, high = centres[is_changed].aminmax(dim=0)
    margin = cells.cell_size * max(MIN_MARGIN_CELLS, 2 * float(added.sum() / field.typical_density.cpu()) ** (1 / 3))

    def compute_falloff(positions: Tensor, fade_fraction: float) -> Tensor:
        distances = torch.maximum(low - positions, positions - high)
        return ((margin - distances) / (fade_fraction * margin)).clamp(0, 1).prod(1)

    # The mass that the strokes add or remove is balanced by the surrounding cells.
    available = density * retained**2 * compute_falloff(centres, 1) * (added == 0)
    deficit = float((added - density * (1 - retained)).sum())
    if not available.any():
        return torch.zeros_like(points)
    depletion = min(deficit / float(available.sum()), MAX_DEPLETION_FRACTION)
    added = added * (1 - (deficit - depletion * float(available.sum())) / max(float(added.sum()), 1e-30))
    target_density = density * retained + added - depletion * available

    first, last = centres[(density + added > 0) & (compute_falloff(centres, 1) > 0)].aminmax(dim=0)
    counts = (last - first) / cells.cell_size + 3
    min_factor = math.ceil(max(float(counts.prod() / MAX_VOXEL_COUNT) ** (1 / 3), float(counts.max()) / MAX_RESOLUTION))
    offsets, mobility, current = torch.zeros_like(points), compute_falloff(points, 0.25)[:, None], field
    for level_factor, sigmas in TRANSPORT_SCHEDULE:
        factor = min_factor * level_factor
        lattice = DenseLattice.from_bounds(
            first - cells.cell_size * (factor + 1) / 2, last + cells.cell_size * factor, cells.cell_size * factor
        )
        current_density = current.density[:, None].to("cpu", torch.float64)
        (source_mass,) = lattice.scatter_add(get_cell_centres(current.cells), current_density)
        (target_mass,) = lattice.scatter_add(centres, target_density[:, None])
        flow = _solve_transport(source_mass, target_mass * (source_mass.sum() / target_mass.sum()), sigmas)
        offsets += lattice.sample_field(flow, points + offsets) * lattice.voxel_size * mobility
        current = splat_positions(points + offsets)
    return offsets


def _solve_transport(source_mass: Tensor, target_mass: Tensor, sigmas: NDArray[np.float64]) -> Tensor:
    """Return (3, X, Y, Z) offsets in voxels that transport `source_mass` to `target_mass`, of equal total."""
    source, target = (mass.clamp_min(0).log().clamp_min(LOG_ZERO_MASS) for mass in (source_mass, target_mass))
    source_potential, target_potential = torch.zeros_like(source), torch.zeros_like(source)
    for sigma, previous_sigma in zip(sigmas, [sigmas[0], *sigmas], strict=False):
        rescale = (previous_sigma / sigma) ** 2
        source_potential, target_potential = source_potential * rescale, target_potential * rescale
        target_potential = target_potential.lerp(_blur_in_log_space(source - source_potential, sigma), OVER_RELAXATION)
        source_potential = source_potential.lerp(_blur_in_log_space(target - target_potential, sigma), OVER_RELAXATION)
    sigma, self_potential = sigmas[-1], torch.zeros_like(source)
    for _ in range(DEBIAS_STEP_COUNT):
        self_potential = self_potential.lerp(_blur_in_log_space(source - self_potential, sigma), 0.5)
    bias = _blur_in_log_space(source - self_potential, sigma)
    potential = _blur_in_log_space(target - target_potential, sigma) - bias
    return torch.stack(torch.gradient(potential * sigma**2))


def _blur_in_log_space(log_values: Tensor, sigma: float) -> Tensor:
    """Return log(blur(exp(`log_values`))). Each line is rescaled to stay within the range of float64."""
    for _ in range(3):
        maxima = log_values.amax(2, keepdim=True)
        sums = (log_values - maxima).clamp_min(-700).exp() @ build_gaussian_matrix(log_values.shape[2], sigma)
        log_values = (sums.log() + maxima).movedim(2, 0)
    return log_values
