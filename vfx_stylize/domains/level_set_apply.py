"""Applying an edit to a level set at its own resolution, and restoring true distances in its band."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vfx_stylize.domains.surface_limits import (
    OFFSET_FADE_RANGE,
    balance_heights,
    compute_droplet_weights,
    convert_to_offset_volume,
    get_probe_length,
    label_bodies,
    limit_heights,
)
from vfx_stylize.domains.velocity_extension import overlay_volume, subtract_active
from vfx_stylize.fields.volume import BRICK_SIZE, IndexBox, Volume, dilate_mask, voxels_to_bricks
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.distance import NarrowBand, compute_fill
from vfx_stylize.kernels.fixed_point import add_scattered
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.kernels.stencil import smooth_values

MAX_HALF_WIDTH = 8.0
"""In voxels. In a wider band, or a dense grid, values farther from the surface are kept."""


def upload_level_set(
    level_set: Volume, domain: IndexBox | None, factor: int, radius: int, device: torch.device
) -> NarrowBand:
    """Return true distances up to `radius` on cells that are `factor` voxels wide."""
    inside = replace(level_set, active=level_set.values < 0)
    coordinates, mask = dilate_mask(level_set.origins // np.int64(BRICK_SIZE), inside.active, 1)
    boundary = subtract_active(Volume((coordinates * BRICK_SIZE).astype(np.int32), mask.astype("f4"), mask), inside)
    rows, *offsets = boundary.active.nonzero()
    coordinates, mask = voxels_to_bricks((boundary.origins[rows] + np.stack(offsets, 1) + factor // 2) // factor)
    lattice = level_set.world_from_index @ np.diag([factor, factor, factor, 1.0])
    seeds = Volume((coordinates * BRICK_SIZE).astype(np.int32), mask.astype("f4"), mask, lattice)
    if domain:
        (x, y, z), (a, b, c) = (-(-index // factor) for index in domain[0]), (index // factor for index in domain[1])
        domain = (x, y, z), (a, b, c)
    cells = Cells.from_volume(seeds, radius + 1, device, domain)
    return NarrowBand.from_implicit(cells, cells.sample_grid(Grid.from_volume(level_set, device))[:, 0], radius)


def displace_level_set(
    level_set: Volume, domain: IndexBox | None, displacement: Grid, colliders: Sequence[Volume]
) -> tuple[Volume, Volume]:
    """Return the level set moved by the normal component of `displacement`, and the displacement that it took."""
    device, voxel_size, background = displacement.values.device, float(level_set.voxel_size[0]), level_set.background
    assert not isinstance(background, tuple)
    is_narrow = 0 < background <= MAX_HALF_WIDTH * voxel_size
    half_width = background / voxel_size if is_narrow else MAX_HALF_WIDTH
    max_height = float(displacement.values.norm(dim=1).max()) / voxel_size
    radius = max(math.ceil(max_height + half_width), get_probe_length(max_height) + 1, math.ceil(OFFSET_FADE_RANGE[1]))
    band = upload_level_set(level_set, domain, 1, radius, device)
    cells, heights = band.cells, _compute_heights(band, displacement, max_height, colliders)

    distances = NarrowBand.from_implicit(cells, band.distances - heights, half_width + 1).distances
    source, was_active = (
        cells.sample_grid(Grid.from_volume(level_set, device))[:, 0],
        cells.compute_active_mask(level_set),
    )
    values = distances * voxel_size
    if is_narrow:
        values = values.clamp(-background, background)
        # Some producers keep the whole interior active.
        active = (values.abs() < background) | (was_active & (source <= -background) & (values < 0))
    else:
        values, active = values.where(distances.abs() < half_width, source), was_active | (distances.abs() < half_width)
    is_changed = smooth_values((heights != 0).float(), cells, math.ceil(2 * half_width)) > 0
    edited = overlay_volume(level_set, cells.to_volume(values, is_changed), active[is_changed].cpu().numpy())
    return edited, convert_to_offset_volume(band, band.normals * (heights * voxel_size)[:, None])


def _compute_heights(band: NarrowBand, displacement: Grid, max_height: float, colliders: Sequence[Volume]) -> Tensor:
    """Return the (M,) height at each cell's nearest point on the surface."""
    cells = band.cells
    (rows,) = (band.distances.abs() < max(max_height + 1.5, OFFSET_FADE_RANGE[1])).nonzero(as_tuple=True)
    points, normals = cells.displace_positions(band.surface_offsets)[rows], band.normals[rows]
    heights = torch.linalg.vecdot(displacement.sample(points, cells.world_from_index), normals) / cells.cell_size
    all_labels, fill = label_bodies(cells, band.distances), compute_fill(band.distances)
    labels, distances = all_labels[rows], band.distances[rows]
    volumes = _sum_by_label(fill, all_labels, int(all_labels.max()) + 1)

    def measure_growth(heights: Tensor) -> Tensor:
        return _sum_by_label(compute_fill(distances - heights) - compute_fill(distances), labels, len(volumes))

    heights = limit_heights(band, points, normals, heights * compute_droplet_weights(volumes)[labels], colliders)
    return torch.zeros_like(fill).index_copy_(0, rows, balance_heights(heights, labels, measure_growth))


def _sum_by_label(values: Tensor, labels: Tensor, count: int) -> Tensor:
    return add_scattered(
        values.new_zeros(count), values, lambda sums, amounts: sums.index_add_(0, labels, amounts.to(sums))
    )
