"""Limits on a surface's displacement: its tank's walls, colliders, thin sheets, droplets and each body's volume.

Heights are along the outward normal, in cells.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.distance import NarrowBand, apply_smoothstep
from vfx_stylize.kernels.grid import Grid

CONTACT_CELLS, CONTACT_FADE_CELLS = 1.5, 3.0
"""Within the first distance of a solid the surface stays, and over the second the edit fades in."""
MIN_WALL_CELLS, MIN_WALL_FLATNESS = 50, 2.0
"""A wall's area, and the ratio of that to the area that curves away behind it. A sphere's ratio is a third."""
WALL_QUANTILE = 0.99
MIN_HALF_THICKNESS, CLEARANCE_FRACTION = 0.7, 0.7
"""A surface moves at most the fraction of the way to where a sheet, or a gap, would have this half thickness."""
DROPLET_SIZE_RANGE = 6.0, 12.0
"""The edit fades in over these cube roots of a body's volume."""
BISECTION_COUNT = 10
OFFSET_FADE_RANGE = 1.5, 4.5


@dataclass(frozen=True)
class Wall:
    """The plane on which `side` times the world coordinate `axis` equals `offset`. Liquid has lower values."""

    axis: int
    side: int
    offset: float


def find_walls(bands: Sequence[NarrowBand], up_axis: int) -> list[Wall]:
    """Return the faces of the shot's bounding box, apart from its top, against which its surface lies flat."""
    positions, normals = [np.zeros((0, 3))], [np.zeros((0, 3))]
    for band in bands:
        rows = (band.distances.abs() < 0.5).cpu().numpy()
        positions.append((band.cells.compute_world_positions() + band.surface_offsets.cpu().numpy())[rows])
        normals.append(band.normals.cpu().numpy()[rows])
    all_positions, all_normals, walls = np.concatenate(positions), np.concatenate(normals), []
    for axis, side in itertools.product(range(3), (-1, 1)):
        coordinates, facing = side * all_positions[:, axis], side * all_normals[:, axis]
        if (axis, side) == (up_axis, 1) or (facing > 0.9).sum() < MIN_WALL_CELLS:
            continue
        offset = float(np.quantile(coordinates[facing > 0.9], WALL_QUANTILE))
        depths = np.abs(offset - coordinates) / bands[0].cells.cell_size
        flat_count = np.count_nonzero((facing > 0.9) & (depths < CONTACT_CELLS))
        curved_count = np.count_nonzero((facing > 0.3) & (depths >= CONTACT_CELLS) & (depths < 4 * CONTACT_CELLS))
        if flat_count >= max(MIN_WALL_CELLS, MIN_WALL_FLATNESS * curved_count):
            walls.append(Wall(axis, side, offset))
    return walls


def compute_wall_weights(band: NarrowBand, walls: Sequence[Wall]) -> Tensor:
    """Return (M,) weights, which are 0 where a cell's nearest point on the surface touches a wall."""
    positions = band.cells.compute_world_positions() + band.surface_offsets.cpu().numpy()
    clearances = np.full(len(positions), np.inf)
    for wall in walls:
        clearances = np.minimum(clearances, wall.offset - wall.side * positions[:, wall.axis])
    return _fade_from_contact(band.distances.new_tensor(clearances / band.cells.cell_size))


def limit_heights(
    band: NarrowBand, points: Tensor, normals: Tensor, heights: Tensor, colliders: Sequence[Volume]
) -> Tensor:
    """Return the (N,) `heights` at surface `points`, given in the band's index space, where there is room for them."""
    cells, max_height = band.cells, float(heights.abs().max()) if len(heights) else 0
    for collider in colliders:
        values = cells.sample_grid(Grid.from_volume(collider, heights.device))[:, 0]
        solid = NarrowBand.from_implicit(cells, values, max(CONTACT_CELLS + CONTACT_FADE_CELLS, max_height + 1))
        clearances = cells.to_grid(solid.distances[:, None]).sample(points)[:, 0]
        heights = (heights * _fade_from_contact(clearances)).minimum((clearances - 1).clamp_min(0))
    grid, signs = cells.to_grid(band.distances[:, None]), heights.sign()
    steps = normals @ normals.new_tensor(cells.index_from_world_vectors * cells.cell_size) * signs[:, None]
    clearances, is_open = torch.zeros_like(heights), torch.ones_like(heights, dtype=torch.bool)
    for count in range(1, get_probe_length(max_height) + 1):
        distances = grid.sample(points + count * steps)[:, 0] * signs
        is_open &= distances > clearances
        clearances = torch.where(is_open, distances, clearances)
    return signs * heights.abs().minimum(CLEARANCE_FRACTION * (clearances - MIN_HALF_THICKNESS).clamp_min(0))


def get_probe_length(max_height: float) -> int:
    """Return the distance from the surface up to which `limit_heights` reads the band."""
    return math.ceil(max_height / CLEARANCE_FRACTION + MIN_HALF_THICKNESS)


def label_components(count: int, starts: NDArray[np.integer], ends: NDArray[np.integer]) -> NDArray[np.int32]:
    """Return the (count,) component of each node of the graph with edges from `starts` to `ends`."""
    graph = coo_array((np.ones(len(starts), np.bool_), (starts, ends)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int32)


def label_bodies(cells: Cells, distances: Tensor) -> Tensor:
    """Return each cell's (M,) connected body. A cell outside belongs to the body that it is nearest to."""
    neighbours, rows = cells.neighbours.long(), torch.arange(len(cells), device=distances.device)
    is_inside, values = distances < 0, distances[neighbours]
    linked = torch.where(is_inside[:, None] & (values[:, 1::2] < 0), neighbours[:, 1::2], rows[:, None])
    lowest, sides = values.min(1)
    linked[:, 0] = torch.where(~is_inside & (lowest < distances), neighbours[rows, sides], linked[:, 0])
    starts, axes = (linked != rows[:, None]).nonzero(as_tuple=True)
    labels = label_components(len(cells), starts.cpu().numpy(), linked[starts, axes].cpu().numpy())
    return torch.from_numpy(labels).to(distances.device, torch.int64)


def compute_droplet_weights(volumes: Tensor) -> Tensor:
    low, high = DROPLET_SIZE_RANGE
    return ((volumes.abs() ** (1 / 3) - low) / (high - low)).clamp(0, 1)


def balance_heights(heights: Tensor, labels: Tensor, measure_growth: Callable[[Tensor], Tensor]) -> Tensor:
    """Scale down each body's ridges or its grooves until it keeps its volume, so that every limit still holds.

    `measure_growth` maps (N,) heights to each body's change of volume, and `labels` index those bodies.
    """
    balances = torch.zeros_like(growths := measure_growth(heights)).to(heights)
    for iteration in range(1, BISECTION_COUNT + 1):
        balances -= growths.sign().to(heights) / 2**iteration
        balanced = heights * (1 + balances[labels] * heights.sign()).clamp_max(1)
        growths = measure_growth(balanced)
    return balanced


def convert_to_offset_volume(band: NarrowBand, offsets: Tensor) -> Volume:
    """Return the surface's (M, 3) `offsets` as a field that fades out, so that foam follows and far spray stays."""
    full, zero = OFFSET_FADE_RANGE
    offsets = offsets * ((zero - band.distances.abs()) / (zero - full)).clamp(0, 1)[:, None]
    return band.cells.to_volume(offsets, offsets.any(1))


def _fade_from_contact(clearances: Tensor) -> Tensor:
    return apply_smoothstep((clearances - CONTACT_CELLS) / CONTACT_FADE_CELLS)
