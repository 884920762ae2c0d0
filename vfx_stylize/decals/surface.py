"""The smoothed surface of a density, on which decals lie."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.kernels.cells import DensityField, create_coarse_cells
from vfx_stylize.kernels.distance import NarrowBand, compute_fill
from vfx_stylize.kernels.stencil import compute_gradient, smooth_values

NODE_SPACING, NODE_BLUR_PASSES = 0.23, 6
"""The envelope is the occupancy on nodes this many decal radii apart, blurred to a sigma of about 0.3 radii."""
SOLID_DENSITY_FRACTION, MIN_SOLID_DENSITY_FRACTION = 0.5, 0.08
"""Occupancy is 1 from this fraction of the typical density nearby, and at least the second of the frame's."""
ENVELOPE_RANGE = 0.2, 0.6
SAMPLE_SPACING = 0.15
NORMAL_BLUR_PASSES = 16

type Vectors = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Surface:
    """Tensors are values on the M cells. Arrays are values of S of those cells, spread evenly over the surface."""

    relative_density: Tensor
    """(M,) relative to the density nearby from which smoke counts as solid."""
    occupancy: Tensor
    """(M,) from 0 to 1."""
    envelope: Tensor
    """(M,) the blurred occupancy."""
    cell_normals: Tensor
    """(M, 3) outward unit vectors in the world."""
    sample_indices: Tensor
    """(S,)."""
    positions: Vectors
    """(S, 3) in the world."""
    slopes: Vectors
    """(S, 3) the envelope's negated gradient, which is longest where the surface is flat and sharp."""

    @classmethod
    def from_density(cls, field: DensityField, radius: float) -> Self:
        """`radius` is a decal's, in world units."""
        cells, density = field.cells, field.density
        spacing = max(NODE_SPACING * radius / cells.cell_size, 1.5)
        nodes = create_coarse_cells([cells], spacing)

        def blur_onto_nodes(values: Tensor) -> Tensor:
            grid = nodes.to_grid(values.new_zeros(len(nodes), 1))
            grid.splat(values / spacing**3, cells.positions, cells.world_from_index)
            return smooth_values(grid.values[nodes.grid_rows, 0], nodes, NODE_BLUR_PASSES)

        relative = density / field.typical_density
        typical = blur_onto_nodes(relative.square()) / blur_onto_nodes(relative).clamp_min(1e-12)
        solid = SOLID_DENSITY_FRACTION * cells.sample_grid(nodes.to_grid(typical[:, None]))[:, 0]
        relative = (relative / solid.clamp_min(MIN_SOLID_DENSITY_FRACTION)).clamp_min(0)
        occupancy = relative.clamp_max(1)
        blurred = blur_onto_nodes(occupancy)
        slopes = compute_gradient(blurred, nodes) @ density.new_tensor(-nodes.index_from_world_vectors.T * radius)
        slopes, envelope = cells.sample_grid(nodes.to_grid(torch.cat([slopes, blurred[:, None]], 1))).split(3, 1)
        envelope, stride = envelope[:, 0], max(round(SAMPLE_SPACING * radius / cells.cell_size), 1)
        is_sample = (cells.positions % stride == 0).all(1) & (occupancy > 0.1)
        indices = (is_sample & (envelope > ENVELOPE_RANGE[0]) & (envelope < ENVELOPE_RANGE[1])).nonzero()[:, 0]
        positions, sample_slopes = (each[indices].double().cpu().numpy() for each in (cells.positions, slopes))
        positions = positions @ cells.world_from_index[:3, :3].T + cells.world_from_index[:3, 3]
        return cls(relative, occupancy, envelope, F.normalize(slopes), indices, positions, sample_slopes)

    @classmethod
    def from_band(cls, band: NarrowBand, radius: float) -> Self:
        """Return a liquid's own surface, with blurred normals. `radius` is a decal's, in world units."""
        cells, fill = band.cells, compute_fill(band.distances)
        slopes = smooth_values(F.pad(band.normals, (0, 1)), cells, NORMAL_BLUR_PASSES)[:, :3]
        stride = max(round(SAMPLE_SPACING * radius / cells.cell_size), 1)
        is_sample = (cells.positions % stride == 0).all(1) & (band.distances.abs() < min(0.7 * stride, 3))
        indices = is_sample.nonzero()[:, 0]
        positions = (cells.compute_world_positions() + band.surface_offsets.cpu().numpy())[indices.cpu().numpy()]
        return cls(fill, fill, fill, F.normalize(slopes), indices, positions, slopes[indices].double().cpu().numpy())
