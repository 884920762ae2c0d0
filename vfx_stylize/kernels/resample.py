"""Trilinear resampling of volumes, and transfers between cells and (N, 3) `positions` in their index space."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import (
    BRICK_SHAPE,
    BRICK_SIZE,
    IndexBox,
    Volume,
    deduplicate_coordinates,
    look_up_brick_rows,
    make_index_cube,
    upsample_box,
)
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.device import get_job_device
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.kernels.stencil import smooth_values

CPU = torch.device("cpu")
EXTRAPOLATION_WEIGHT = 1e-3
"""Weight of the blurred sums. It is small, so they matter only at cells with no adjacent point."""


def upsample_volume(volume: Volume, factor: int, domain: IndexBox | None) -> Volume:
    """Subdivide each voxel by `factor` along each axis. The integral is conserved, except outside `domain`."""
    coarse_from_fine = np.diag([1 / factor] * 3 + [1.0])
    coarse_from_fine[:3, 3] = (1 / factor - 1) / 2
    active = volume.active.repeat(factor, 1).repeat(factor, 2).repeat(factor, 3)
    active = active.reshape(-1, factor, BRICK_SIZE, factor, BRICK_SIZE, factor, BRICK_SIZE)
    child_origins = volume.origins[:, None] * factor + make_index_cube(0, factor - 1) * BRICK_SIZE
    origins = child_origins.reshape(-1, 3).astype(np.int32)
    active = active.transpose(0, 1, 3, 5, 2, 4, 6).reshape(-1, *BRICK_SHAPE)
    lattice = Volume(origins, np.zeros(0, np.float32), active, volume.world_from_index @ coarse_from_fine)
    margin = 0 if np.any(volume.background) else factor // 2
    cells = Cells.from_volume(lattice, margin, get_job_device(), domain and upsample_box(domain, factor))
    return _resample_on_cells(volume, cells)


def downsample_cells(cells: Cells) -> Cells:
    """Return every second cell along each axis, on a lattice with twice the cell size."""
    coordinates = deduplicate_coordinates(cells.brick_coordinates // 2)
    mask = np.zeros((len(coordinates), *(2, BRICK_SIZE // 2) * 3), np.bool_)
    x, y, z = (cells.brick_coordinates % 2).T
    mask[look_up_brick_rows(cells.brick_coordinates // 2, coordinates), x, :, y, :, z] = cells.mask[:, ::2, ::2, ::2]
    return Cells.from_bricks(
        coordinates, mask.reshape(-1, *BRICK_SHAPE), cells.world_from_voxel * (2, 2, 2, 1), cells.grid_rows.device
    )


def resample_volume(volume: Volume, lattice: Volume) -> Volume:
    """Sample `volume` at the active voxels of `lattice`, dilated by one voxel."""
    return _resample_on_cells(volume, Cells.from_volume(lattice, 1, CPU))


def sample_volume(volume: Volume, positions_world: NDArray[Any]) -> NDArray[np.float32]:
    """Return (N, C) values of `volume` at (N, 3) `positions_world`."""
    grid = Grid.from_volume(volume, CPU)
    return grid.sample(torch.from_numpy(grid.world_to_index(positions_world))).numpy()


def _resample_on_cells(volume: Volume, cells: Cells) -> Volume:
    return cells.to_volume_like(volume, cells.sample_grid(Grid.from_volume(volume, cells.positions.device)))


def interpolate_to_points(values: Tensor, cells: Cells, positions: Tensor) -> Tensor:
    """Interpolate (M, C) cell `values` to (N, C) point values. Differentiable in `values`."""
    samples: Tensor = _InterpolateFunction.apply(values, cells, positions)
    return samples


def scatter_to_cells(values: Tensor, cells: Cells, positions: Tensor) -> Tensor:
    """Scatter (N, C) point `values` into (M, C) cell sums: the adjoint of `interpolate_to_points`."""
    grid = cells.to_grid(values.new_zeros(len(cells), values.shape[1]))
    grid.splat(values, positions)
    return grid.values.index_select(0, cells.grid_rows)


def average_to_cells(values: Tensor, cells: Cells, positions: Tensor, extrapolation_radius: int = 0) -> Tensor:
    """Return the (M, C) weighted mean of (N, C) `values`, extended by `extrapolation_radius` cells and zero beyond."""
    sums = scatter_to_cells(F.pad(values, (0, 1), value=1), cells, positions)
    if extrapolation_radius:
        blurred = [smooth_values(column, cells, extrapolation_radius) for column in sums.T]
        sums += EXTRAPOLATION_WEIGHT * torch.stack(blurred, 1)
    return sums[:, :-1] / sums[:, -1:].clamp_min(1e-12)


class _InterpolateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cells: Cells, positions: Tensor) -> Tensor:
        ctx.arguments = cells, positions
        return cells.to_grid(values).sample(positions)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return scatter_to_cells(output_gradient, *ctx.arguments), None, None
