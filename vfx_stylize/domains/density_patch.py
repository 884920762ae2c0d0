"""The density that a paint-over adds to or removes from one frame, and extrapolation across empty space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.volume import (
    BRICK_SHAPE,
    Indices,
    deduplicate_coordinates,
    dilate_mask,
    look_up_brick_rows,
    voxels_to_bricks,
)
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.methods.frame import DeviceFrame

MAX_EXTRAPOLATION_RESOLUTION = 40
"""The maximum voxel count along a side of the extrapolation lattice."""
EXTRAPOLATION_SIGMAS = (0.7, 1.5, 3, 6, 12, 24)
EXTRAPOLATION_FALLOFF_EXPONENT = 5
"""The blurs in `EXTRAPOLATION_SIGMAS` sum to a weight that decays with about this power of the distance."""

PRUNE_THRESHOLD = 1e-3
LOW_DENSITY_FRACTION = 0.05
"""Added density below this fraction of the typical density has little effect on temperature or colour."""


@dataclass(frozen=True, eq=False)
class DenseLattice:
    """A small dense grid on the host. Tensors are float64, and points are (N, 3) in world space."""

    origin: Tensor
    """The centre of the first voxel."""
    voxel_size: float
    shape: tuple[int, ...]

    @classmethod
    def from_bounds(cls, low: Tensor, high: Tensor, voxel_size: float) -> Self:
        return cls(low, voxel_size, tuple(((high - low) / voxel_size).ceil().long().add(1).clamp_min(2).tolist()))

    def scatter_add(self, points: Tensor, values: Tensor) -> Tensor:
        """Return (C, X, Y, Z) sums of (N, C) `values`, each at its nearest voxel. Points outside are ignored."""
        voxels = ((points - self.origin) / self.voxel_size).round().long()
        inside = ((voxels >= 0) & (voxels < torch.tensor(self.shape))).all(1)
        sums = values.new_zeros(*self.shape, values.shape[1])
        return sums.index_put_(tuple(voxels[inside].T), values[inside], accumulate=True).movedim(3, 0)

    def sample_field(self, field: Tensor, points: Tensor) -> Tensor:
        """Return (N, C) trilinear samples of a (C, X, Y, Z) `field`."""
        uvw = 2 * (points - self.origin) / (self.voxel_size * (torch.tensor(self.shape).double() - 1)) - 1
        samples = F.grid_sample(field[None], uvw.flip(1)[None, None, None], "bilinear", "border", align_corners=True)
        return samples[0, :, 0, 0].T


def get_cell_centres(cells: Cells) -> Tensor:
    return torch.from_numpy(np.asarray(cells.compute_world_positions(), np.float64))


def build_gaussian_matrix(count: int, sigma: float) -> Tensor:
    """Return (count, count) Gaussian weights between the voxels of a line, with a peak of 1."""
    line = torch.arange(count, dtype=torch.float64)
    return torch.exp(-0.5 * ((line[:, None] - line) / sigma) ** 2)


class FieldExtrapolator:
    """Smoothly extrapolates weighted `values` at `points` to the region around `query_points`."""

    def __init__(self, points: Tensor, values: Tensor, weights: Tensor, query_points: Tensor, cell_size: float) -> None:
        """`values` are (N, C) and `weights` (N,), not all zero."""
        self.output_template = values.new_zeros(0)
        values, weights = (each.to("cpu", torch.float64) for each in (values, weights / weights.max()))
        low, high = query_points.aminmax(dim=0)
        distances = torch.maximum(low - points, points - high)[weights > 0.01].amax(1)
        margin = 2 * max(float(distances.min()), 0) + float((high - low).max()) / 4 + 4 * cell_size
        voxel_size = max((float((high - low).max()) + 2 * margin) / MAX_EXTRAPOLATION_RESOLUTION, cell_size)
        self.lattice = DenseLattice.from_bounds(low - margin, high + margin, voxel_size)
        sums = self.lattice.scatter_add(points, F.pad(values, (0, 1), value=1) * weights[:, None])
        total = torch.zeros_like(sums)
        for sigma in EXTRAPOLATION_SIGMAS:
            blurred = sums
            for _ in range(3):
                blurred = (blurred @ build_gaussian_matrix(blurred.shape[3], sigma).add_(1e-30)).movedim(3, 1)
            total += blurred / sigma**EXTRAPOLATION_FALLOFF_EXPONENT
        self.field = total[:-1] / total[-1]

    def __call__(self, points: Tensor) -> Tensor:
        """Return (P, C) values, with the dtype and device of the original ones."""
        return self.lattice.sample_field(self.field, points).to(self.output_template)


@dataclass(frozen=True, eq=False)
class DensityPatch:
    """Density d becomes d * (1 - removed) + added. Nothing changes outside `cells`."""

    cells: Cells
    values: Tensor
    """(K, 2) the added density, and the removed fraction."""

    @classmethod
    def from_weighted_sum(cls, parts: Sequence[tuple[DensityPatch, float]]) -> Self:
        cells = parts[0][0].cells
        if len(parts) > 1:
            cells = build_cells_near_points([get_cell_centres(patch.cells) for patch, _ in parts], 0, cells)
        terms = [cells.sample_grid(patch.cells.to_grid(patch.values)) * weight for patch, weight in parts]
        return cls(cells, torch.stack(terms).sum(0))

    def prune_cells(self) -> DensityPatch | None:
        """Drop the cells with negligible values, which would spread with every resampling. Return None if all are."""
        if not (is_significant := self.values > PRUNE_THRESHOLD * self.values.amax(0)).any():
            return None
        values = self.values * is_significant
        cells = Cells.from_volume(self.cells.to_volume(values, is_significant.any(1)), 0, values.device)
        return DensityPatch(cells, cells.sample_grid(self.cells.to_grid(values)))

    def sample_at_cells(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """Return the (M,) added density and the (M,) retained fraction at `cells`."""
        added, removed = cells.sample_grid(self.cells.to_grid(self.values)).T
        return added, (1 - removed).clamp_min(0)


def build_cells_near_points(
    points: Sequence[Tensor], radius: int, lattice: Cells, include_lattice_cells: bool = False
) -> Cells:
    """Return the voxels of `lattice` within `radius` of any (N, 3) world `points`, and optionally its own cells."""
    matrix = np.linalg.inv(lattice.world_from_voxel)
    voxels = np.rint(torch.cat(list(points)).numpy() @ matrix[:3, :3].T + matrix[:3, 3]).astype(np.int64)
    brick_coordinates, mask = dilate_mask(*voxels_to_bricks(voxels), radius)
    if include_lattice_cells:
        brick_coordinates, mask = _merge_brick_masks(
            [(brick_coordinates, mask), (lattice.brick_coordinates, lattice.mask)]
        )
    return Cells.from_bricks(brick_coordinates, mask, lattice.world_from_voxel, lattice.positions.device)


def extend_cells_to_patch(patch: DensityPatch, lattice: Cells, margin: int = 0) -> Cells:
    """Return the cells of `lattice`, and those of its voxels to which `patch` adds density."""
    points = get_cell_centres(patch.cells)[patch.values[:, 0].cpu() > 0]
    radius = math.ceil(patch.cells.cell_size / lattice.cell_size - 1e-6) + margin
    return build_cells_near_points([points], radius, lattice, include_lattice_cells=True) if len(points) else lattice


def extrapolate_values(values: Tensor, field: DensityField, cells: Cells, mask: Tensor) -> Tensor:
    """Extrapolate the (S, C) `values` on `field` to (M, C) on `cells`. Rows where `mask` is false are zero."""
    result = values.new_zeros(len(cells), values.shape[1])
    if mask.any() and field.density.any():
        points = get_cell_centres(cells)[mask.cpu()]
        sources, cell_size = get_cell_centres(field.cells), field.cells.cell_size
        result[mask] = FieldExtrapolator(sources, values, field.density, points, cell_size)(points)
    return result


def compute_added_fraction(added: Tensor, density: Tensor, field: DensityField) -> Tensor:
    """Return the (M, 1) fraction of each cell's density that was added."""
    low_density = LOW_DENSITY_FRACTION * field.typical_density if field.density.any() else 1.0
    return (added / (added + density + low_density))[:, None]


def apply_patch_to_frame(frame: DeviceFrame, patch: DensityPatch, margin: int) -> DeviceFrame:
    """Added density takes its velocity, style weights, temperature and soot from the nearby smoke."""
    field, cells = frame.density_field, extend_cells_to_patch(patch, frame.density_field.cells, margin)
    added, retained = patch.sample_at_cells(cells)
    density = cells.sample_grid(field.grid)[:, 0] * retained
    added_fraction = compute_added_fraction(added, density, field)

    def resample_values(values: Tensor, fills_empty_cells: bool) -> Tensor:
        samples = cells.sample_grid(field.cells.to_grid(F.pad(values, (0, 1), value=1)))
        weight = torch.maximum(added_fraction, 1 - samples[:, -1:]) if fills_empty_cells else added_fraction
        return samples[:, :-1].lerp(extrapolate_values(values, field, cells, weight[:, 0] > 0), weight)

    return replace(
        frame,
        density_field=DensityField(cells, density + added),
        velocity=None if frame.velocity is None else resample_values(frame.velocity, True),
        style_weights=None if frame.style_weights is None else resample_values(frame.style_weights, True),
        temperature=None if frame.temperature is None else resample_values(frame.temperature[:, None], False)[:, 0],
        soot=None if frame.soot is None else resample_values(frame.soot[:, None], False)[:, 0],
    )


def _merge_brick_masks(brick_masks: Sequence[tuple[Indices, NDArray[np.bool_]]]) -> tuple[Indices, NDArray[np.bool_]]:
    brick_coordinates = deduplicate_coordinates(np.concatenate([coordinates for coordinates, _ in brick_masks]))
    mask = np.zeros((len(brick_coordinates), *BRICK_SHAPE), np.bool_)
    for coordinates, voxels in brick_masks:
        mask[look_up_brick_rows(coordinates, brick_coordinates)] |= voxels
    return brick_coordinates, mask
