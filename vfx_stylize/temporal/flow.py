"""Motion between volume frames, from the cache's velocity or else from the density.

A velocity is sampled at the cells, and its units are fitted to the motion of the density. With no velocity, optical
flow is estimated by Horn and Schunck's method, coarse to fine. Density constrains only the motion along its gradient;
smoothness and incompressibility determine the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.stencil import compute_divergence, compute_gradient, smooth_values
from vfx_stylize.kernels.velocity import append_coverage, divide_by_coverage, upload_covered_grid
from vfx_stylize.methods.frame import DeviceFrame

PYRAMID_LEVELS = ((8, 3, 12), (4, 3, 30), (2, 4, 40), (1, 2, 12))
"""For each level: the downsampling factor, the warp count, and the relaxation count per warp."""
SMOOTHNESS_WEIGHT = 0.03
"""The gradient per cell below which a cell's neighbours determine its motion."""
DIVERGENCE_DAMPING = 0.65
"""The fraction of the divergence that each relaxation removes. It is stable below two thirds."""
PYRAMID_MARGIN_CELLS = 2

FALLBACK_VELOCITY_WEIGHT = 1e-3
"""The weight of a fallback velocity, which is significant only where the primary one is missing."""
MAX_FIT_CELL_COUNT = 10_000
FIT_DISPLACEMENT_RANGE = (0.02, 32.0)
"""The search range of the mean displacement, in cells per frame."""
MAX_ERROR_RATIO = 0.97
EXPECTED_SCALE_RATIO_RANGE = (0.82, 1.05)
"""A fit within these multiples of the expected scale confirms it: solvers' density lags their velocity a little."""
MAX_MASS_RATIO = 4.0
"""Frames whose masses differ by more, as at a flash, are not an advection of each other."""
EMISSION_ERROR_WEIGHT = 0.2
"""The weight in the fit of density that appears, as at an emitter, relative to density that vanishes."""

type VelocityVolumes = Sequence[tuple[Volume, int | None]]
"""Vector volumes paired with None, or scalar volumes paired with their axis."""


def estimate_optical_flow(target: DensityField, source: DensityField) -> Tensor:
    """Return (M, 3) world offsets from the cells of `target` to the same smoke in `source`."""
    if not target.density.any() or not source.density.any():
        return target.density.new_zeros(len(target.cells), 3)
    mass_ratio = float(target.density.sum() / source.density.sum())
    if not 1 / MAX_MASS_RATIO <= mass_ratio <= MAX_MASS_RATIO:  # A flash would otherwise be taken for motion.
        source = DensityField(source.cells, source.density * mass_ratio)
    volumes, coarser_grid = [field.cells.to_volume(field.density) for field in (target, source)], None
    for factor, warp_count, relaxation_count in PYRAMID_LEVELS:
        coarse_target, coarse_source = target, source
        if factor > 1:
            cell_size, device = factor * target.cells.cell_size, target.density.device
            coarse_target, coarse_source = (
                DensityField.from_volumes([v], cell_size, PYRAMID_MARGIN_CELLS, device) for v in volumes
            )
        cells = coarse_target.cells
        offsets = target.density.new_zeros(len(cells), 3) if coarser_grid is None else cells.sample_grid(coarser_grid)
        for _ in range(warp_count):
            offsets = _refine_optical_flow(coarse_target, coarse_source, offsets, relaxation_count)
        coarser_grid = cells.to_grid(offsets)
    return offsets


def _refine_optical_flow(
    target: DensityField, source: DensityField, offsets_world: Tensor, relaxation_count: int
) -> Tensor:
    cells = target.cells
    index_from_world = offsets_world.new_tensor(cells.index_from_world_vectors)
    # The square root raises the weight of low densities, which show motion best.
    warped = (cells.sample_grid(source.grid, offsets_world)[:, 0].clamp_min(0) / target.typical_density).sqrt()
    reference = (target.density / target.typical_density).sqrt()
    gradient = F.pad(compute_gradient((warped + reference) / 2, cells), (0, 1))
    correction = gradient / (SMOOTHNESS_WEIGHT**2 + gradient.square().sum(1, keepdim=True))
    is_interior = (cells.neighbours != torch.arange(len(cells), device=reference.device)[:, None]).all(1)
    damping = DIVERGENCE_DAMPING * is_interior
    offsets = F.pad(offsets_world @ index_from_world, (0, 1))
    residual = warped - reference - torch.linalg.vecdot(gradient, offsets)
    for _ in range(relaxation_count):
        offsets[:, :3] += compute_gradient(compute_divergence(offsets[:, :3], cells) * damping, cells)
        offsets = smooth_values(offsets, cells, 1)
        offsets -= correction * (residual + torch.linalg.vecdot(gradient, offsets))[:, None]
    return smooth_values(offsets, cells, 4)[:, :3] @ index_from_world.inverse()


@dataclass(frozen=True)
class VelocityConvention:
    """How a cache's velocity advects one frame to the next."""

    world_per_unit: float
    """The distance that a velocity of 1 covers in one frame."""
    stored_after: bool = False
    """Whether a frame stores the velocity of the step before it, and not that of the step after it."""


def sample_velocity(cells: Cells, velocity: VelocityVolumes, margin: int) -> Tensor:
    """Return (M, 3) velocities at `cells`. Caches often store them only inside the smoke, so they are extrapolated."""
    parts = [part for volume, axis in velocity for part in _sample_velocity_components(cells, volume, axis)]
    if [axis for axis, _ in parts] == [None]:
        weighted = parts[0][1]
    else:
        total, coverage = cells.positions.new_zeros(len(cells), 3), cells.positions.new_zeros(len(cells), 3)
        for axis, samples in parts:
            columns = slice(None) if axis is None else slice(axis, axis + 1)
            total[:, columns] += samples[:, :-1]
            coverage[:, columns] += samples[:, -1:]
        weight = coverage.amin(1, keepdim=True).clamp_max(1)
        weighted = torch.cat([total / coverage.clamp_min(1e-12) * weight, weight], 1)
    is_complete = bool((weighted[:, 3] == 1).all())
    fallback = weighted if is_complete else smooth_values(weighted, cells, 2 * margin + 1)
    return divide_by_coverage(weighted, fallback, FALLBACK_VELOCITY_WEIGHT)


def _sample_velocity_components(cells: Cells, volume: Volume, axis: int | None) -> Iterator[tuple[int | None, Tensor]]:
    """Yield an axis, or None for all three, with its samples times their coverage, and the coverage as last column."""
    grid = upload_covered_grid(volume, cells.positions.device)
    if not volume.staggered:
        samples = cells.sample_grid(grid)
        yield axis, samples if axis is None else samples[:, ::3]
        return
    for column, component in enumerate(range(3) if axis is None else [axis]):
        face_shift = np.eye(4)
        face_shift[component, 3] = -0.5
        shifted = replace(grid, world_from_index=grid.world_from_index @ face_shift)
        yield component, cells.sample_grid(shifted)[:, column :: 3 - column]


def compute_velocity_offsets(
    target: DeviceFrame, source: DeviceFrame, direction: int, convention: VelocityConvention
) -> Tensor:
    """Return (M, 3) world offsets from `target`'s cells to the same smoke in the previous (-1) or next (1) frame."""
    scale = direction * convention.world_per_unit
    cells, target_offsets = target.cells, _require_velocity(target) * scale
    # A step's velocity is read where the smoke arrives, as a solver's backward look-up does.
    velocity_frame = source if convention.stored_after == (direction > 0) else target
    if velocity_frame is target and direction < 0:
        return target_offsets
    fallback = append_coverage(_require_velocity(target))
    covered = fallback if velocity_frame is target else append_coverage(_require_velocity(source))
    samples = cells.sample_grid(velocity_frame.cells.to_grid(covered), target_offsets if direction > 0 else None)
    return divide_by_coverage(samples, fallback, FALLBACK_VELOCITY_WEIGHT, scale)


def fit_velocity_convention(
    pairs: Sequence[tuple[DeviceFrame, DeviceFrame]], cell_size: float, expected: float, is_scale_fixed: bool
) -> VelocityConvention:
    """Return the convention that best advects each pair's first frame to its second.

    The scale is `expected` if `is_scale_fixed`, or if the density is too steady or uniform to determine it.
    """
    pairs = [pair for pair in pairs if _have_similar_mass(*pair)]
    samples = [_AdvectionSample(*pair) for pair in pairs]
    speed = sum(sample.mean_speed for sample in samples) / max(len(pairs), 1)

    def find_best_convention(scales: ArrayLike) -> tuple[VelocityConvention, float]:
        """Return the convention, and its error."""
        scales = np.asarray(scales, np.float64)
        errors = np.zeros((len(scales), 2))
        for sample in samples:
            errors += sample.compute_errors(scales)
        index, timing = divmod(int(errors.argmin()), 2)
        return VelocityConvention(float(scales[index]), bool(timing)), float(errors.min())

    default, default_error = find_best_convention([expected])
    if is_scale_fixed or not speed:
        return default
    coarse, _ = find_best_convention(np.geomspace(*FIT_DISPLACEMENT_RANGE, 22) * cell_size / speed)
    fitted, error = find_best_convention(np.geomspace(coarse.world_per_unit / 1.4, coarse.world_per_unit * 1.4, 35))
    if EXPECTED_SCALE_RATIO_RANGE[0] * expected < fitted.world_per_unit < EXPECTED_SCALE_RATIO_RANGE[1] * expected:
        return VelocityConvention(expected, fitted.stored_after)
    return fitted if error < MAX_ERROR_RATIO * min(default_error, find_best_convention([0.0])[1]) else default


def _have_similar_mass(*frames: DeviceFrame) -> bool:
    low, high = sorted(float(frame.density.sum()) * frame.cells.cell_size**3 for frame in frames)
    return 0 < high < MAX_MASS_RATIO * low


class _AdvectionSample:
    """A subset of cells at which a frame is compared with the advected previous frame."""

    def __init__(self, previous: DeviceFrame, current: DeviceFrame) -> None:
        cells = current.cells
        rows = slice(None, None, 1 + len(cells) // MAX_FIT_CELL_COUNT)
        conventions = VelocityConvention(1.0, False), VelocityConvention(1.0, True)
        offsets = torch.stack([compute_velocity_offsets(current, previous, -1, each)[rows] for each in conventions])
        self.positions, self.world_from_index = cells.positions[rows], cells.world_from_index
        self.backward_offsets = offsets @ offsets.new_tensor(cells.index_from_world_vectors)
        # Blurring both frames keeps the blur of interpolation from favouring one scale over another.
        self.previous_density = previous.cells.to_grid(smooth_values(previous.density, previous.cells, 2)[:, None])
        self.target_density = smooth_values(current.density, cells, 2)[rows]
        self.mass = self.target_density.sum().clamp_min(1e-30)
        self.mean_speed = float(offsets[0].norm(dim=1).dot(self.target_density) / self.mass)

    def compute_errors(self, scales: NDArray[np.float64]) -> NDArray[np.float32]:
        """Return the (S, 2) error at each of `scales`, without and with `stored_after`."""
        factors = self.positions.new_tensor(scales)[:, None]
        positions = torch.addcmul(self.positions[:, None], self.backward_offsets[:, :, None], factors)
        advected = self.previous_density.sample(positions.flatten(0, 2), self.world_from_index)
        differences = advected.view(positions.shape[:3]) - self.target_density[:, None]
        return (F.leaky_relu(differences, -EMISSION_ERROR_WEIGHT).sum(1) / self.mass).T.cpu().numpy()


def _require_velocity(frame: DeviceFrame) -> Tensor:
    assert frame.velocity is not None
    return frame.velocity
