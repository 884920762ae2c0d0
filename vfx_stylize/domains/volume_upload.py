"""Uploading a frame's grids for the solver and the renderers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vfx_stylize.domains.controls import compute_style_weights
from vfx_stylize.domains.statistics import ShotStatistics
from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.notation import Mask
from vfx_stylize.sources.conventions.assembled_frame import AssembledFrame
from vfx_stylize.sources.conventions.producers import NOISE_SUFFIX, get_standard_name
from vfx_stylize.sources.masks import MaskWeights, evaluate_mask_in_space
from vfx_stylize.sources.selection import find_grid_indices
from vfx_stylize.sources.source import Shot
from vfx_stylize.sources.volume_source import VolumeFrame, VolumeSource
from vfx_stylize.temporal.flow import VelocityConvention, fit_velocity_convention, sample_velocity

FITTED_PAIR_COUNT = 3
TEMPERATURE_NAMES = ("temperature",)
SOOT_NAMES = ("density",)
SOOT_EXTINCTION_RATIO = 0.15
"""The optical thickness of a fire's smoke, relative to that of its flame."""


def upload_density(frame: VolumeFrame, cell_size: float, margin: int, device: torch.device) -> DensityField:
    pieces = list(frame.density.values()) or [Volume.from_dense(np.zeros((1, 1, 1)))]
    return DensityField.from_volumes(pieces, cell_size, margin, device)


def sample_companion(cells: Cells, frame: VolumeFrame, names: Sequence[str]) -> Tensor | None:
    """Return (M, C) samples of the companion with one of the standard `names`, or None if there is none."""
    grids = frame.file.grids
    indices = [index for index in frame.selection.companions if get_standard_name(grids[index].name) in names]
    indices = [index for index in indices if not find_grid_indices(frame.file, grids[index].name + NOISE_SUFFIX)]
    values = [
        cells.sample_grid(Grid.from_volume(frame.read_finite_volume(index), cells.positions.device))
        for index in indices
    ]
    return torch.stack(values).sum(0) if values else None


def sample_world_velocity(cells: Cells, frame: VolumeFrame, margin: int) -> Tensor:
    velocity = sample_velocity(cells, frame.read_velocity(), margin)
    if isinstance(frame.file, AssembledFrame):
        return velocity @ velocity.new_tensor(frame.file.world_from_cache[:3, :3].T)
    return velocity


def evaluate_mask_on_cells(cells: Cells, frame: VolumeFrame, mask: Mask) -> MaskWeights:
    return evaluate_mask_in_space(frame.file, cells.compute_world_positions, len(cells), mask)


@dataclass(frozen=True)
class FireScales:
    """The normalisation of a fire's temperature and soot, constant over the shot."""

    min_temperature: float = 0.0
    max_temperature: float = 1.0
    soot_extinction: float = 0.0

    @classmethod
    def measure(cls, source: VolumeSource, statistics: ShotStatistics, device: torch.device) -> Self:
        """Measure in the flame of the frames in `statistics.frame_indices`."""
        flame_means, temperatures, soot_means = [], [], []
        for frame in map(source.read_frame, statistics.frame_indices[:: -max(1, len(statistics.frame_indices) // 2)]):
            field = upload_density(frame, 2 * statistics.cell_size, 0, device)
            flame_means.append(float(field.density.mean()))
            if (temperature := sample_companion(field.cells, frame, TEMPERATURE_NAMES)) is not None:
                temperatures.append(temperature[:, 0].cpu().numpy())
            if (soot := sample_companion(field.cells, frame, SOOT_NAMES)) is not None:
                soot_means.append(float(soot.mean()))
        low, high = np.quantile(np.concatenate(temperatures), [0.01, 0.99]) if temperatures else (0, 1)
        flame_sum, soot_sum = sum(flame_means), sum(soot_means)
        extinction = SOOT_EXTINCTION_RATIO * statistics.extinction * flame_sum / soot_sum if soot_sum > 0 else 0.0
        return cls(float(low if high > low else high - 1), float(high), extinction)

    def sample_fields(self, cells: Cells, frame: VolumeFrame) -> tuple[Tensor | None, Tensor | None]:
        """Return the (M,) temperature from 0 to 1, and the (M,) extinction of the soot."""
        temperature, soot = (sample_companion(cells, frame, names) for names in (TEMPERATURE_NAMES, SOOT_NAMES))
        low, high = self.min_temperature, self.max_temperature
        return (
            None if temperature is None else ((temperature[:, 0] - low) / (high - low)).clamp(0, 1),
            None if soot is None else (soot[:, 0] * self.soot_extinction).clamp_min(0),
        )


class VolumeUploader:
    def __init__(self, shot: Shot, statistics: ShotStatistics, margin: int, device: torch.device) -> None:
        assert isinstance(shot.source, VolumeSource)
        self.source, self.objective = shot.source, shot.settings.objective
        self.cell_size, self.margin, self.device = statistics.cell_size, margin, device
        is_fire = shot.settings.render.renderer == "fire"
        self.fire_scales = FireScales.measure(shot.source, statistics, device) if is_fire else None

    def upload_frame(self, index: int) -> DeviceFrame:
        grids, number = self.source.read_frame(index, self.source.fields.upres), self.source.numbers[index]
        field = upload_density(grids, self.cell_size, self.margin, self.device)
        velocity = style_weights = temperature = soot = None
        if grids.selection.velocity and (len(self.source) > 1 or self.objective.follows_flow):
            velocity = sample_world_velocity(field.cells, grids, self.margin)
        if self.objective.style_masks:
            evaluate_mask = partial(evaluate_mask_on_cells, field.cells, grids)
            style_weights = compute_style_weights(self.objective, number, evaluate_mask).to(self.device)
        if self.fire_scales:
            temperature, soot = self.fire_scales.sample_fields(field.cells, grids)
        return DeviceFrame(field, number, velocity, style_weights, temperature, soot)


def measure_velocity_convention(
    shot: Shot, statistics: ShotStatistics, device: torch.device
) -> VelocityConvention | None:
    """Fit the velocity's scale and timing to the density's motion. Return None where no velocity is used."""
    source, indices = shot.source, statistics.frame_indices
    assert isinstance(source, VolumeSource)
    if len(source) == 1 or not source.fields.needs_motion:
        return None
    if not any(source.read_frame(index).selection.velocity for index in indices):
        source.notify("Motion is estimated from the density")
        return None
    cell_size, pairs = statistics.cell_size * source.fields.upres, []

    def upload_frame(grids: VolumeFrame) -> DeviceFrame:
        field = upload_density(grids, cell_size, 1, device)
        return DeviceFrame(field, velocity=sample_world_velocity(field.cells, grids, 1))

    candidates = [index for index in indices if index > 0] or [1]
    for index in candidates[:: -math.ceil(len(candidates) / FITTED_PAIR_COUNT)]:
        previous, current = source.read_frame(index - 1), source.read_frame(index)
        if previous.selection.velocity and current.selection.velocity:
            pairs.append((upload_frame(previous), upload_frame(current)))
    scale, seconds = shot.settings.overrides.velocity_scale, shot.settings.temporal.frame_seconds
    expected = seconds * (source.velocity_scale if scale is None else scale)
    return fit_velocity_convention(pairs, cell_size, expected, scale is not None)
