"""Particles: an edit has a row for each particle, in the file's order, and follows the particles themselves."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.domains.controls import compute_outline_weights, compute_strength, compute_style_weights
from vfx_stylize.domains.domain import MIN_KEYFRAME_COVERAGE, Domain, WeightedEdits
from vfx_stylize.domains.particle_apply import apply_particle_edit
from vfx_stylize.domains.statistics import ShotStatistics
from vfx_stylize.kernels.particles import Collider, DeviceParticles
from vfx_stylize.kernels.resample import average_to_cells, interpolate_to_points
from vfx_stylize.methods.edit import Edit, fill_colour
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.sources.collider_source import ColliderSource
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameChanges, Shot
from vfx_stylize.temporal.frame_cache import FrameCache
from vfx_stylize.temporal.matching import ParticleState, fit_world_per_unit, match_particles
from vfx_stylize.temporal.motion import Correspondences, gather_rows

FITTED_PAIR_COUNT = 3
SUPPORT_OFFSETS, LIQUID_SUPPORT_OFFSETS = (0, -0.35, 0.35, -0.7, 0.7), (0, -0.5, 0.5)
"""The frames in which a keyframe is solved, in keyframe spacings from it."""
SHORT_LIVED_COUNT_RATIO = 1.25
"""A frame with this many times the particles of the keyframes on both sides has some that neither keyframe has."""
EXTRAPOLATION_RADIUS = 4
"""In cells: how far from other particles one may take their values."""


class ParticleDomain(Domain):
    def __init__(self, shot: Shot, cache: FrameCache, device: torch.device) -> None:
        super().__init__(shot, cache, device)
        assert isinstance(shot.source, ParticleSource)
        self.source, self.spacing = shot.source, shot.source.get_statistics().spacing
        self.colliders = ColliderSource(shot.source) if shot.settings.fields.collider else None
        self.correspondences = Correspondences(cache, self._match_frames)
        self._scaled_values: dict[int, Tensor | None] = {}
        self._world_per_unit = shot.settings.nominal_world_per_unit

    def prepare(self, statistics: ShotStatistics, default_colours: Tensor | None = None) -> None:
        super().prepare(statistics, default_colours)
        if len(self.source) == 1:
            return
        if self.settings.overrides.velocity_scale is None:
            indices = sorted({max(index, 1) for index in statistics.frame_indices})
            indices = indices[:: -math.ceil(len(indices) / FITTED_PAIR_COUNT)]
            pairs = [(self._read_state(index - 1), self._read_state(index)) for index in indices]
            self._world_per_unit = fit_world_per_unit(pairs, self.settings.temporal.frame_seconds, self.spacing)
        self.world_per_unit = self._world_per_unit

    def find_solved_frame(self, keyframe: int) -> int:
        """Particles that are born and die between two keyframes move the nearer keyframe onto their fullest frame."""
        spacing, frame_count = self.settings.temporal.keyframe_spacing, len(self.source)

        def count_particles(index: int) -> int:
            return self.cache.load(self._count_particles, index) if index < frame_count else 0

        def is_short_lived(index: int) -> bool:
            previous = index // spacing * spacing
            keyframe_count = max(count_particles(previous), count_particles(previous + spacing))
            # After the last keyframe, a steady emitter's particles outnumber it too, but they have neighbours in it.
            ratio = SHORT_LIVED_COUNT_RATIO if previous + spacing < frame_count else 1 / MIN_KEYFRAME_COVERAGE
            return count_particles(index) > ratio * keyframe_count

        window = range(max(keyframe - spacing + 1, 0), min(keyframe + spacing, frame_count))
        nearest = (index for index in window if index != keyframe and self._get_nearest_keyframe(index) == keyframe)
        candidates = filter(is_short_lived, nearest)
        return max(candidates, key=lambda index: (count_particles(index), -abs(index - keyframe)), default=keyframe)

    def load_frame(self, index: int) -> DeviceFrame:
        return self.cache.load(self._upload_frame, index, capacity=1)

    def advect_edits(self, index: int, keyframes: WeightedEdits) -> Edit:
        """A keyframe that has neither a particle nor any of its neighbours has no weight for that particle."""
        terms = [(keyframes[index][0].values, keyframes[index][1])] if index in keyframes else []
        weights: list[Tensor | float] = [weight for _, weight in terms]
        is_complete = bool(keyframes)
        for keyframe, indices in self.correspondences.iter_paths(index, keyframes):
            values, weight = gather_rows(keyframes[keyframe][0].values, indices, 0), keyframes[keyframe][1]
            coverage: Tensor | float = 1.0
            if (indices < 0).any():
                values, coverage = _extrapolate_values(values, indices >= 0, self.load_frame(index).get_particles())
                is_complete = False
            terms.append((values, weight))
            weights.append(weight * coverage)
        if is_complete:
            return Edit(torch.stack([values * weight for values, weight in terms]).sum(0))
        frame = self.load_frame(index)
        particles, style_weights = frame.get_particles(), frame.style_weights
        total = particles.positions.new_zeros(len(particles), self.channel_count)
        for values, weight in terms:
            total.add_(values, alpha=weight)
        total /= torch.as_tensor(sum(weights), device=total.device).clamp_min(0.05)
        if style_weights is not None:
            style_weights = particles.restore_order(
                interpolate_to_points(style_weights, frame.cells, particles.positions)
            )
        return Edit(fill_colour(total, style_weights, self.default_colours))

    def load_support_frames(self, index: int, initial_edit: Edit) -> list[SupportFrame]:
        spacing, keyframe = self.settings.temporal.keyframe_spacing, self._get_nearest_keyframe(index)
        first, last = max(keyframe - spacing, 0), min(keyframe + spacing, len(self.source) - 1)
        offsets = LIQUID_SUPPORT_OFFSETS if self.settings.render.renderer == "liquid" else SUPPORT_OFFSETS
        indices_around = (min(max(index + round(offset * spacing), first), last) for offset in offsets)
        frames = []
        for other in dict.fromkeys(indices_around):
            if other == index:
                values, indices = initial_edit.values, torch.arange(len(initial_edit.values), device=self.device)
            else:
                ((_, indices),) = self.correspondences.iter_paths(other, [index])
                values = self.advect_edits(other, {index: (initial_edit, 1.0)}).values
            frame, clearance = self.scale_density(self.load_frame(other)), None
            if self.colliders:
                collider = Collider(self.colliders.read_level_set(other), self.device)
                clearance = collider.sample_distance(self.source.read_frame(other).positions)
            frames.append(SupportFrame(frame, indices, values, clearance))
        return frames

    def finish_edit(self, index: int, edit: Edit) -> Edit:
        objective, values, outline = self.settings.objective, edit.values, None
        if objective.style_masks and not objective.has_main_style:
            evaluate_mask = self.source.read_frame(index).evaluate_mask
            style_weights = compute_style_weights(objective, self.source.numbers[index], evaluate_mask)
            values = values * (1 - style_weights[:, :1].to(self.device))
        if self.settings.controls.needs_outline:
            frame = self.scale_density(self.load_frame(index))
            particles, on_cells = frame.get_particles(), compute_outline_weights(frame, self.statistics)[:, None]
            outline = particles.restore_order(interpolate_to_points(on_cells, frame.cells, particles.positions)[:, 0])
        if (offsets := self._compute_painted_offsets(index)) is not None:
            values = values + F.pad(offsets, (0, values.shape[1] - 3))
        return Edit(values, outline=outline)

    def apply_edit(self, index: int, edits: Mapping[int, Edit | None]) -> tuple[FrameData, FrameChanges]:
        cached = self._scaled_values
        self._scaled_values = {i: cached[i] if i in cached else self._scale_edit(i, edit) for i, edit in edits.items()}
        frame, values = self.source.read_frame(index), self._scaled_values[index]
        if values is None or not len(frame):
            return frame.file, FrameChanges()
        velocity_change = None
        if "position" in self.settings.fields.attributes and frame.velocity_name:
            velocity_change = self._differentiate_offsets(index, values).cpu().numpy() / self._world_per_unit
        return frame.file, apply_particle_edit(frame, values, velocity_change)

    def measure_change(self, index: int, changes: FrameChanges) -> float | None:
        """Return the mean displacement in cells plus the mean absolute log gain, or 1 where colour is written."""
        frame, values = self.source.read_frame(index), self._scaled_values[index]
        if not len(frame):
            return None
        if values is None:
            return 0.0
        if "colour" in self.settings.fields.attributes:
            return 1.0
        return float(values[:, :3].norm(dim=1).mean() / self.statistics.cell_size + values[:, 3].abs().mean())

    def unpack_keyframe(self, index: int, tensors: Mapping[str, Tensor]) -> Edit:
        return Edit(tensors["values"])

    def _upload_frame(self, index: int) -> DeviceFrame:
        objective, data, number = self.settings.objective, self.source.read_frame(index), self.source.numbers[index]
        offsets = self._compute_painted_offsets(index)
        positions = data.positions if offsets is None else data.positions + offsets.cpu().numpy()
        cell_size, margin = self.statistics.cell_size, self.settings.solver.margin_cells
        particles = DeviceParticles.from_arrays(positions, *data.compute_sizes(), cell_size, margin, self.device)

        def to_cells(values: Tensor) -> Tensor:
            values = values.to(self.device)[particles.source_indices]
            return average_to_cells(values, particles.cells, particles.positions, EXTRAPOLATION_RADIUS)

        frame = DeviceFrame(particles.density_field, number, particles=particles)
        if objective.style_masks:
            frame = replace(frame, style_weights=to_cells(compute_style_weights(objective, number, data.evaluate_mask)))
        if objective.follows_flow and (velocity := data.get_attribute(data.velocity_name)) is not None:
            frame = replace(frame, velocity=to_cells(torch.tensor(np.nan_to_num(velocity), dtype=torch.float32)))
        return frame

    def _count_particles(self, index: int) -> int:
        return len(self.source.read_frame(index))

    def _get_nearest_keyframe(self, index: int) -> int:
        spacing = self.settings.temporal.keyframe_spacing
        return min(index + (spacing - 1) // 2, len(self.source) - 1) // spacing * spacing

    def _compute_painted_offsets(self, index: int) -> Tensor | None:
        return self.paint_over.compute_change(index) if self.paint_over else None

    def _scale_edit(self, index: int, edit: Edit | None) -> Tensor | None:
        """Return the edit's values under the controls, and outside any collider."""
        if edit is None:
            return None
        frame, number = self.source.read_frame(index), self.source.numbers[index]
        values = edit.values * compute_strength(edit, self.settings.controls, number, frame.evaluate_mask)
        if self.colliders:
            collider = Collider(self.colliders.read_level_set(index), self.device)
            values[:, :3] = collider.constrain_offsets(frame.positions, values[:, :3], self.spacing / 2)
        return values

    def _differentiate_offsets(self, index: int, values: Tensor) -> Tensor:
        """Return the (N, 3) change of each offset per frame, averaged over the sides on which its particle exists."""
        total, count = torch.zeros_like(values[:, :3]), torch.zeros_like(values[:, :1])
        for direction in (-1, 1):
            if (neighbour := self._scaled_values.get(index + direction)) is not None:
                indices = self.correspondences.load_indices(index, direction)
                exists = (indices >= 0)[:, None]
                total += direction * exists * (gather_rows(neighbour[:, :3], indices, 0) - values[:, :3])
                count += exists
        return total / count.clamp_min(1)

    def _read_state(self, index: int) -> ParticleState:
        frame = self.source.read_frame(index)
        velocity = None if self.settings.fields.estimates_motion else frame.get_attribute(frame.velocity_name)
        ids = frame.get_attribute("id")
        return ParticleState(frame.positions, velocity, ids if ids is not None and ids.ndim == 1 else None)

    def _match_frames(self, index: int) -> tuple[Tensor, int]:
        current, following = (self.cache.load(self._read_state, each, capacity=2) for each in (index, index + 1))
        matches = match_particles(current, following, self._world_per_unit, self.spacing)
        if (matches.forward >= 0).any():
            notice = f"Particles are followed by {matches.strategy}"
            if matches.strategy == "position" and current.velocity is None:
                notice += ", with no velocity, so the pattern may flicker. Keep `id` or `v` in the cache"
            self.source.notify(notice)
        return torch.from_numpy(matches.forward).to(self.device, torch.int32), len(matches.backward)


def _extrapolate_values(values: Tensor, is_known: Tensor, particles: DeviceParticles) -> tuple[Tensor, Tensor]:
    """Give particles that the keyframe lacks their neighbours' values, and return (N, 1) whether there were any."""
    order = particles.source_indices
    values, is_known = F.pad(values, (0, 1), value=1), is_known[order]
    field = average_to_cells(
        values[order[is_known]], particles.cells, particles.positions[is_known], EXTRAPOLATION_RADIUS
    )
    values.index_copy_(
        0, order[~is_known], interpolate_to_points(field, particles.cells, particles.positions[~is_known])
    )
    return values[:, :-1], values[:, -1:]
