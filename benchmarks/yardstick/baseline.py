"""The baseline: the optimiser of Aurand et al. 2022 as a plain, dense PyTorch port.

A displacement per voxel, one trilinear look-up, Adam, and sweeps over the whole sequence in
alternating directions, each frame blended with its advected neighbour. The paper's own step
size and sweep count were not available; these were tuned on the benchmark shot. One addition:
the result is rescaled to the source's mass, which otherwise drifts by up to 40%.
"""

import math
import random

import torch
from torch import Tensor

from benchmarks.yardstick.simulation import make_index_grid, sample_field
from benchmarks.yardstick.style import StyleDistance, compute_coverage, render_opacity

SWEEP_COUNT = 60
STEP_VOXELS = 0.4
MAX_DISPLACEMENT_VOXELS = 4.0
NEIGHBOUR_WEIGHT = 0.3


def displace_density(density: Tensor, source_positions: Tensor) -> Tensor:
    displaced = sample_field(density[None], source_positions)[0]
    return displaced * (density.sum() / displaced.sum())


def stylize_shot(
    densities: list[Tensor],
    velocities: list[Tensor],
    distance: StyleDistance,
    sweep_count: int = SWEEP_COUNT,
    cone_degrees: float = 0.0,
) -> list[Tensor]:
    """Each step renders one random view within `cone_degrees` of the front view."""
    positions = make_index_grid(densities[0].shape, densities[0].device)
    displacements = [torch.zeros_like(positions, requires_grad=True) for _ in densities]
    optimisers = [torch.optim.Adam([tensor], STEP_VOXELS, eps=1e-12, fused=True) for tensor in displacements]
    rng = random.Random(0)
    for sweep in range(sweep_count):
        direction = 1 if sweep % 2 == 0 else -1
        for index in range(len(densities))[::direction]:
            radius, angle = cone_degrees * math.sqrt(rng.random()), rng.uniform(0, math.tau)
            view = (radius * math.cos(angle), radius * math.sin(angle))
            displaced = displace_density(densities[index], positions - displacements[index])
            mask = compute_coverage(render_opacity(densities[index], view))
            distance(render_opacity(displaced, view), mask).backward()
            optimisers[index].step()
            optimisers[index].zero_grad()
            with torch.no_grad():
                neighbour = index - direction
                if 0 <= neighbour < len(densities):
                    velocity = direction * velocities[min(index, neighbour)]
                    advected = sample_field(displacements[neighbour], positions - velocity)
                    displacements[index].lerp_(advected, NEIGHBOUR_WEIGHT)
                displacements[index].clamp_(-MAX_DISPLACEMENT_VOXELS, MAX_DISPLACEMENT_VOXELS)
    pairs = zip(densities, displacements, strict=True)
    return [displace_density(density, positions - displacement.detach()) for density, displacement in pairs]
