"""The level set of a liquid's particles."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SIZE, Volume, voxels_to_bricks
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.distance import NarrowBand
from vfx_stylize.kernels.stencil import smooth_values

NARROW_BAND_VOXELS = 3
"""Voxels on each side of a level set's surface."""
SURFACE_FILL, BLUR_PASSES = 0.3, 5


def build_surface(positions: Tensor, velocities: Tensor, spacing: float) -> tuple[Volume, Volume]:
    """Return the level set and the velocity of particles with the rest `spacing`, on voxels of that size."""
    lattice = np.diag([spacing, spacing, spacing, 1.0])
    coordinates, mask = voxels_to_bricks((positions / spacing).round().long().cpu().numpy())
    occupied = Volume((coordinates * BRICK_SIZE).astype(np.int32), mask.astype(np.float32), mask, lattice)
    cells = Cells.from_volume(occupied, NARROW_BAND_VOXELS + 2, positions.device)
    grid = cells.to_grid(positions.new_zeros(len(cells), 4))
    grid.splat(F.pad(velocities, (0, 1), value=1), positions, np.eye(4))
    momentum, fill = smooth_values(grid.values[cells.grid_rows], cells, BLUR_PASSES).split(3, 1)
    distances = NarrowBand.from_implicit(cells, SURFACE_FILL - fill[:, 0], NARROW_BAND_VOXELS).distances
    background = float(np.float32(NARROW_BAND_VOXELS * spacing))
    level_set = cells.to_volume(distances * spacing, distances < NARROW_BAND_VOXELS)
    is_in_band = level_set.active & (np.abs(level_set.values) < background * (1 - 1e-6))
    values = np.where(
        is_in_band, level_set.values, np.where(level_set.values < 0, -background, background).astype("f4")
    )
    velocity = cells.to_volume(momentum / fill.clamp_min(1e-12), torch.logical_and(distances < 2, fill[:, 0] > 0))
    return replace(level_set, values=values, active=is_in_band, background=background), velocity
