"""A volume edit stored on tracer particles at several levels (after LNST's sampling of grids).

The coarsest level stores the edit's low frequencies, and each finer level the residual. Particles are advected without
resampling, so the pattern does not blur however far it travels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.resample import interpolate_to_points, scatter_to_cells
from vfx_stylize.kernels.stencil import smooth_values

LEVEL_SPACINGS = (2, 1)
"""The particle spacing of each level, in cells."""
MIN_RELATIVE_DENSITY, MAX_RELATIVE_DENSITY = 0.35, 1.8
"""Particles are added below the first multiple of the nominal number density, and removed above the second."""
MIN_CELL_WEIGHT = 0.05
"""The weight at a cell below which a level fades out."""
VALUE_RETENTION = 0.9
"""The weight of a particle's own value against the reconstructed field. At 1, noise accumulates."""


@dataclass(frozen=True, eq=False)
class _TracerLevel:
    spacing: int
    positions: Tensor
    """(N, 3) in the index space of the current frame's cells."""
    values: Tensor

    def splat_values(self, values: Tensor, cells: Cells) -> Tensor:
        """Return (M, C) sums over about `spacing` cells, divided by the nominal particle count."""
        sums = scatter_to_cells(values, cells, self.positions) * self.spacing**3
        if self.spacing == 1:
            return sums
        return torch.stack([smooth_values(column, cells, 2 * self.spacing - 1) for column in sums.T], 1)

    def reconstruct_field(self, cells: Cells) -> Tensor:
        sums = self.splat_values(F.pad(self.values, (0, 1), value=1), cells)
        return sums[:, :-1] / sums[:, -1:].clamp_min(MIN_CELL_WEIGHT)

    def reseed_particles(self, cells: Cells, rng: np.random.Generator) -> Self:
        """Remove particles that left `cells` or are too dense, and fill gaps with zero-valued particles."""
        number_density = self.splat_values(self.positions.new_ones(len(self.positions), 1), cells)
        samples = interpolate_to_points(F.pad(number_density, (0, 1), value=1), cells, self.positions)
        random_values = samples.new_tensor(rng.random(len(samples), np.float32))
        is_retained = (samples[:, 1] > 0.25) & (random_values * samples[:, 0] < MAX_RELATIVE_DENSITY)
        is_seeded = (number_density[:, 0] < MIN_RELATIVE_DENSITY) & (cells.positions % self.spacing == 0).all(1)
        positions = torch.cat([self.positions[is_retained], cells.positions[is_seeded]])
        values = F.pad(self.values[is_retained], (0, 0, 0, len(positions) - int(is_retained.sum())))
        return replace(self, positions=positions, values=values)


@dataclass(frozen=True, eq=False)
class Tracers:
    cells: Cells
    levels: tuple[_TracerLevel, ...]

    @classmethod
    def create_empty(cls, cells: Cells, channel_count: int) -> Self:
        empty = cells.positions.new_zeros(0, 3), cells.positions.new_zeros(0, channel_count)
        return cls(cells, tuple(_TracerLevel(spacing, *empty) for spacing in LEVEL_SPACINGS))

    @classmethod
    def from_tensors(cls, cells: Cells, tensors: Mapping[str, Tensor]) -> Self:
        return cls(
            cells, tuple(_TracerLevel(n, tensors[f"positions{n}"], tensors[f"values{n}"]) for n in LEVEL_SPACINGS)
        )

    def to_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}{item.spacing}": getattr(item, name) for item in self.levels for name in ("positions", "values")
        }

    def __len__(self) -> int:
        return sum(len(level.positions) for level in self.levels)

    def reconstruct_field(self) -> Tensor:
        """Return (M, C) values on `cells`."""
        return torch.stack([level.reconstruct_field(self.cells) for level in self.levels]).sum(0)

    def advect_particles(self, forward_offsets: Tensor, cells: Cells, backward_offsets: Tensor) -> Self:
        """Advect onto another frame's `cells`. `forward_offsets` and `backward_offsets` are in world space."""
        matrix = np.linalg.solve(cells.world_from_index, self.cells.world_from_index)
        forward_offsets, backward_offsets = (
            item @ item.new_tensor(cells.index_from_world_vectors) for item in (forward_offsets, backward_offsets)
        )
        forward, backward = self.cells.to_grid(forward_offsets), cells.to_grid(F.pad(backward_offsets, (0, 1), value=1))
        levels = []
        for level in self.levels:
            start = _transform_positions(level.positions, matrix)
            predicted = start + forward.sample(level.positions)
            # Solvers advect by a backward look-up, so the backward offsets take precedence where they are defined.
            samples = backward.sample(predicted)
            levels.append(replace(level, positions=predicted + samples[:, 3:] * (start - predicted) - samples[:, :3]))
        return type(self)(cells, tuple(levels))

    def fit_values(self, values: Tensor, rng: np.random.Generator) -> Self:
        """Reseed, and apply the smallest change that reconstructs the (M, C) `values` on the cells."""
        levels = [level.reseed_particles(self.cells, rng) for level in self.levels]
        fields = [level.reconstruct_field(self.cells) for level in levels]
        for index, level in enumerate(levels):
            residual = values - torch.stack(fields).sum(0)
            change = interpolate_to_points(
                residual + (1 - VALUE_RETENTION) * fields[index], self.cells, level.positions
            )
            levels[index] = replace(level, values=VALUE_RETENTION * level.values + change)
            fields[index] = levels[index].reconstruct_field(self.cells)
        return replace(self, levels=tuple(levels))


def _transform_positions(positions: Tensor, matrix: NDArray[np.floating]) -> Tensor:
    return torch.addmm(positions.new_tensor(matrix[:3, 3]), positions, positions.new_tensor(matrix[:3, :3].T))
