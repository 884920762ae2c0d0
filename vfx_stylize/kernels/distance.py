"""Signed distances on a narrow band of cubic cells around a surface."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells, NeighbourIndices
from vfx_stylize.kernels.launch import kernel, launch_kernel


@dataclass(frozen=True, eq=False)
class NarrowBand:
    cells: Cells
    distances: Tensor
    """(M,) in cells, negative inside."""

    @classmethod
    def from_implicit(cls, cells: Cells, values: Tensor, max_distance: float) -> Self:
        """Solve the eikonal equation outward from the zero crossings of (M,) `values`, which may have any scale."""
        distances, is_fixed = torch.empty_like(values), torch.empty_like(values, dtype=torch.bool)
        launch_kernel(
            _measure_crossings_kernel, len(cells), cells.neighbours, values, max_distance, distances, is_fixed
        )
        relaxed = torch.empty_like(values)
        # Each pass advances the front by one cell along one axis.
        for _ in range(math.ceil(math.sqrt(3) * max_distance)):
            launch_kernel(_relax_distances_kernel, len(cells), cells.neighbours, distances, is_fixed, relaxed)
            distances, relaxed = relaxed, distances
        return cls(cells, torch.where(values < 0, -distances, distances))

    @cached_property
    def normals(self) -> Tensor:
        """(M, 3) outward unit vectors in the world. They are zero where the distance is constant."""
        neighbours = self.distances[self.cells.neighbours]
        gradients = neighbours[:, 1::2] - neighbours[:, ::2]
        return F.normalize(
            gradients @ gradients.new_tensor(self.cells.index_from_world_vectors.T * self.cells.cell_size)
        )

    @property
    def surface_offsets(self) -> Tensor:
        """(M, 3) in the world, from each cell to its nearest point on the surface."""
        return self.normals * (self.distances[:, None] * -self.cells.cell_size)

    def extend_from_surface(self, values: Tensor) -> Tensor:
        """Return the (M, C) `values` at each cell's nearest point on the surface."""
        return self.cells.sample_grid(self.cells.to_grid(values), self.surface_offsets)


def compute_fill(distances: Tensor) -> Tensor:
    """Return the fraction of each cell that is inside, from `distances` in cells."""
    return (0.5 - distances).clamp(0, 1)


def apply_smoothstep(values: Tensor) -> Tensor:
    """Ease `values` from 0 to 1, and clamp those outside that range."""
    fractions = values.clamp(0, 1)
    return fractions * fractions * (3 - 2 * fractions)


@kernel
def _measure_crossings_kernel(
    first: int,
    neighbours: wp.array[NeighbourIndices],
    values: wp.array[float],
    max_distance: float,
    distances: wp.array[float],
    is_fixed: wp.array[wp.bool],
) -> None:
    i = first + wp.tid()
    indices, value = neighbours[i], values[i]
    gradient, crossing_count = wp.vec3(), 0
    for axis in range(3):
        below = values[indices[2 * axis]]
        above = values[indices[2 * axis + 1]]
        # A central difference vanishes in a thin sheet, so a crossing takes the difference across it.
        lower = wp.where((below < 0.0) != (value < 0.0), wp.abs(below - value), 0.0)
        upper = wp.where((above < 0.0) != (value < 0.0), wp.abs(above - value), 0.0)
        gradient[axis] = wp.where(lower + upper > 0.0, wp.max(lower, upper), 0.5 * (above - below))
        crossing_count += wp.where(lower + upper > 0.0, 1, 0)
    is_fixed[i] = crossing_count > 0
    distances[i] = wp.where(crossing_count > 0, wp.abs(value) / wp.max(wp.length(gradient), 1e-30), max_distance)


@kernel
def _relax_distances_kernel(
    first: int,
    neighbours: wp.array[NeighbourIndices],
    distances: wp.array[float],
    is_fixed: wp.array[wp.bool],
    relaxed: wp.array[float],
) -> None:
    """One Jacobi pass of Godunov's upwind scheme."""
    i = first + wp.tid()
    distance = distances[i]
    if not is_fixed[i]:
        indices, nearest = neighbours[i], wp.vec3()
        for axis in range(3):
            nearest[axis] = wp.min(distances[indices[2 * axis]], distances[indices[2 * axis + 1]])
        low, high = wp.min(nearest), wp.max(nearest)
        middle = nearest[0] + nearest[1] + nearest[2] - low - high
        solution = low + 1.0
        if solution > middle:
            solution = 0.5 * (low + middle + wp.sqrt(2.0 - (middle - low) * (middle - low)))
        if solution > high:
            spread = (high - low) * (high - low) + (high - middle) * (high - middle) + (middle - low) * (middle - low)
            solution = (low + middle + high + wp.sqrt(wp.max(3.0 - spread, 0.0))) / 3.0
        distance = wp.min(distance, solution)
    relaxed[i] = distance
