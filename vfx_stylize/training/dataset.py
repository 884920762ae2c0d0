"""Training data: pairs of adjacent frames, and augmented spherical patches sampled from them.

Patches are randomly rotated, mirrored, scaled and translated, and their density is scaled. In patch space, the unit of
length is one network cell and the typical density is 1.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

from vfx_stylize.domains.statistics import ShotStatistics, measure_network_space
from vfx_stylize.domains.volume_upload import VolumeUploader, measure_velocity_convention
from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.methods.network_layers import NetworkSpace
from vfx_stylize.sources.source import Shot
from vfx_stylize.temporal.frame_cache import FrameCache
from vfx_stylize.temporal.motion import VolumeMotion

MAX_PATCH_CENTRES = 2048
MIN_CENTRE_DENSITY = 0.1
"""Patches are centred on cells with at least this fraction of their frame's typical density."""
SCALE_RANGE, DENSITY_FACTOR_RANGE, EXTINCTION_FACTOR_RANGE = (0.75, 1.35), (0.55, 1.7), (0.85, 1.18)
"""The log-uniform ranges of the factors on a patch's size, density and extinction."""
EXTINCTION_COMPENSATION_EXPONENT = 0.7
"""The extinction is divided by the density factor to this power."""
TILT_STD_RADIANS = 0.25
WINDOW_FALLOFF_FRACTION = 0.2
"""The fraction of the radius over which a patch fades out."""
MIN_DENSITY_FRACTION = 0.004
SINGLE_FRAME_DRIFT_CELLS = 1.0
"""The standard deviation of the random translation that stands in for motion in a one-frame shot."""


@dataclass(frozen=True, eq=False)
class FrameGrids:
    density: Grid
    temperature: Grid | None
    soot: Grid | None

    @classmethod
    def from_frame(cls, frame: DeviceFrame) -> Self:
        cells, fields = frame.density_field.cells, (frame.temperature, frame.soot)
        return cls(frame.density_field.grid, *(None if f is None else cells.to_grid(f[:, None]) for f in fields))


@dataclass(frozen=True, eq=False)
class FramePair:
    """Two neighbouring frames, in either order."""

    first: FrameGrids
    second: FrameGrids
    backward_flow: Grid | None
    """World offsets from `second` to the same material in `first`. None if both are the same frame."""
    patch_centres: Tensor
    """(N, 3) candidate centres, in the index space of the second frame's grids."""
    statistics: ShotStatistics
    network_space: NetworkSpace


def load_frame_pairs(shot: Shot, statistics: ShotStatistics, count: int, device: torch.device) -> list[FramePair]:
    """Return up to `count` pairs, spread evenly over `shot`."""
    source, uploader = shot.source, VolumeUploader(shot, statistics, shot.settings.solver.margin_cells, device)
    space, pairs = measure_network_space(source, statistics), []
    motion = VolumeMotion(FrameCache(), uploader.upload_frame, measure_velocity_convention(shot, statistics, device))
    for pair_index, index in enumerate(sorted({*source.sample_indices(count), statistics.frame_indices[-1]})):
        motion.cache.evict_before(index - 1)
        direction = 1 if index == 0 or (pair_index % 2 and index + 1 < len(source)) else -1
        first = second = motion.load_frame(index)
        field, flow = second.density_field, None
        if not field.density.any():
            continue
        centres = field.cells.positions[field.density >= MIN_CENTRE_DENSITY * field.typical_density]
        centres = centres[:: 1 + len(centres) // MAX_PATCH_CENTRES].cpu().clone()
        if len(source) > 1 and (neighbour := motion.load_frame(index + direction)).density_field.density.any():
            first, flow = neighbour, field.cells.to_grid(motion.load_offsets(index, direction))
        pairs.append(
            FramePair(FrameGrids.from_frame(first), FrameGrids.from_frame(second), flow, centres, statistics, space)
        )
    return pairs


@dataclass(frozen=True, eq=False)
class PatchPair:
    """The same material in two frames."""

    frames: tuple[DeviceFrame, DeviceFrame]
    backward_flow: Tensor
    """(M, 3) offsets from the second frame's cells to the same material in the first."""
    statistics: ShotStatistics
    """With the extinction and the peak density in patch units."""
    network_space: NetworkSpace


class PatchSampler:
    def __init__(self, width: int, margin: int, device: torch.device) -> None:
        self.radius, self.margin, self.device = width / 2, margin, device
        axis = np.arange(start := -(width // 2), width // 2 + 1)
        inside = axis[:, None, None] ** 2 + axis[:, None] ** 2 + axis**2 < self.radius**2
        self.sphere_cells = cells = Cells.from_volume(Volume.from_dense(inside, first_index=(start,) * 3), 0, device)
        self.offsets = cells.positions + cells.positions.new_tensor(cells.world_from_index[:3, 3])

    def __call__(self, pair: FramePair, rng: np.random.Generator) -> PatchPair:
        scale, density_factor, extinction_factor = (
            math.exp(rng.uniform(*np.log(bounds)))
            for bounds in (SCALE_RANGE, DENSITY_FACTOR_RANGE, EXTINCTION_FACTOR_RANGE)
        )
        angles = [rng.uniform(0, math.tau), *rng.normal(0, TILT_STD_RADIANS, 2)]
        rotation, space = Rotation.from_euler("yxz", angles).as_matrix(), pair.network_space
        axes, cell_size = space.axes, space.cell_size
        centre_voxel = pair.patch_centres[rng.integers(len(pair.patch_centres))]
        centre = pair.second.density.world_from_index @ [*centre_voxel.tolist(), 1]
        # The network's lattices are fixed in patch space, so this randomises the patch's alignment with them.
        position = rng.uniform(0, 16, 3)
        linear = axes.T @ (rotation * [rng.choice([-1, 1]), 1, 1]) @ axes * (cell_size / scale)
        shot_from_patch = _build_affine_matrix(linear, centre[:3] - linear @ position)

        def sample_grid(grid: Grid, cells: Cells) -> Tensor:
            return grid.sample(cells.positions, shot_from_patch @ cells.world_from_index)

        def sample_flow(cells: Cells) -> Tensor:
            if pair.backward_flow is None:
                return torch.zeros_like(cells.positions)
            return sample_grid(pair.backward_flow, cells) @ cells.positions.new_tensor(np.linalg.inv(linear).T)

        def build_frame(grids: FrameGrids, sphere: Cells, window: Tensor, drift: NDArray[np.float64]) -> DeviceFrame:
            density = sample_grid(grids.density, sphere)[:, 0] * window * (density_factor / space.typical_density)
            volume = sphere.to_volume(density, density > MIN_DENSITY_FRACTION * density.max())
            field = DensityField.from_volumes([volume], 1.0, self.margin, self.device)
            temperature = sample_grid(grids.temperature, field.cells)[:, 0] if grids.temperature else None
            soot = sample_grid(grids.soot, field.cells)[:, 0] * cell_size if grids.soot else None
            drifted_cells = _transform_cells(field.cells, _build_affine_matrix(np.eye(3), drift))
            return DeviceFrame(DensityField(drifted_cells, field.density), temperature=temperature, soot=soot)

        # The window follows the mean flow, or its edge would count as flicker.
        sphere, offsets = self._transform_sphere(axes, position), self.offsets @ self.offsets.new_tensor(axes)
        flow, weights = sample_flow(sphere), sample_grid(pair.second.density, sphere)
        mean_flow = (flow * weights).sum(0) / weights.sum().clamp_min(1e-30)
        window = torch.minimum(
            self._compute_window(offsets + flow - mean_flow),
            self._compute_window(offsets * (1 - WINDOW_FALLOFF_FRACTION / 2)),
        )
        drift = rng.normal(0, SINGLE_FRAME_DRIFT_CELLS * (pair.backward_flow is None), 3)
        second = build_frame(pair.second, sphere, window, np.zeros(3))
        first_sphere = self._transform_sphere(axes, position + mean_flow.cpu().numpy())
        first = build_frame(pair.first, first_sphere, self._compute_window(offsets), drift)
        extinction = pair.statistics.extinction * space.typical_density * cell_size * extinction_factor
        statistics = replace(
            pair.statistics,
            extinction=extinction / density_factor**EXTINCTION_COMPENSATION_EXPONENT,
            peak_density=pair.statistics.peak_density * density_factor / space.typical_density,
        )
        backward_flow = sample_flow(second.density_field.cells) + mean_flow.new_tensor(drift)
        return PatchPair((first, second), backward_flow, statistics, NetworkSpace(axes, 1.0, 1.0))

    def _transform_sphere(self, axes: NDArray[np.float64], centre: NDArray[np.float64]) -> Cells:
        return _transform_cells(self.sphere_cells, _build_affine_matrix(axes.T, centre))

    def _compute_window(self, offsets: Tensor) -> Tensor:
        depth = ((1 - offsets.square().sum(1).sqrt() / self.radius) / WINDOW_FALLOFF_FRACTION).clamp(0, 1)
        return depth.square() * (3 - 2 * depth)


def _transform_cells(cells: Cells, matrix: NDArray[np.float64]) -> Cells:
    return replace(
        cells, world_from_voxel=matrix @ cells.world_from_voxel, world_from_index=matrix @ cells.world_from_index
    )


def _build_affine_matrix(linear: NDArray[np.float64], translation: NDArray[np.float64]) -> NDArray[np.float64]:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, translation
    return matrix
