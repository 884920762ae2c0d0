"""A shot's paint-overs as a change to each frame: a density patch for volumes, and offsets for particles.

Frames are indexed from 0.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.domains.density_patch import (
    LOW_DENSITY_FRACTION,
    DensityPatch,
    FieldExtrapolator,
    build_cells_near_points,
    get_cell_centres,
)
from vfx_stylize.domains.domain import Domain, PaintOver
from vfx_stylize.domains.particles import ParticleDomain
from vfx_stylize.domains.volume_upload import VolumeUploader
from vfx_stylize.domains.volumes import VolumeDomain
from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.particles import DeviceParticles
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.paint.fit import fit_liquid_patch, fit_smoke_patch
from vfx_stylize.paint.optimal_transport import compute_transport_offsets
from vfx_stylize.paint.strokes import StrokeExtractor
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.source import Shot
from vfx_stylize.temporal.frame_cache import FrameCache
from vfx_stylize.temporal.motion import VolumeMotion, gather_rows

FADE_IN_SECONDS, HOLD_SECONDS, FADE_OUT_SECONDS = 1 / 3, 1.0, 0.5
FLAME_HOLD_SECONDS = 0.1
"""Shorter than for smoke, since flame burns out."""

ADVECTION_MARGIN_CELLS = 2
"""The margin around a patch's predicted position."""
ERASURE_MARGIN_CELLS = 2
"""The margin around the smoke that an erasure also covers, or diffusing smoke would show at its edge."""
SEAM_BLUR_PASSES = 4


class PaintSchedule[Change]:
    """A change is always advected frame by frame from its painted frame, whichever frames are requested."""

    def __init__(
        self,
        painted_indices: Iterable[int],
        frame_seconds: float,
        fit_change: Callable[[int], Change | None],
        advect_change: Callable[[Change, int, int], Change | None],
        is_fire: bool,
    ) -> None:
        """`advect_change(change, start, end)` advects a change to an adjacent frame."""
        self.painted_indices, self.frame_seconds = sorted(painted_indices), frame_seconds
        self.fit_change, self.advect_change = fit_change, advect_change
        self.hold_seconds = FLAME_HOLD_SECONDS if is_fire else HOLD_SECONDS
        self._changes: dict[int, dict[int, Change | None]] = {}

    def get_active_changes(self, frame: int) -> list[tuple[Change, float]]:
        """Return the changes with a non-zero weight at `frame`, and those weights."""
        weights = [(index, weight) for index in self.painted_indices if (weight := self.compute_weight(index, frame))]
        changes = [(self._load_change(index, frame), weight) for index, weight in weights]
        return [(change, weight) for change, weight in changes if change is not None]

    def compute_weight(self, painted_index: int, frame: int) -> float:
        """Each painting describes its frame completely, so it fully replaces the previous one."""
        elapsed_seconds = (frame - painted_index) * self.frame_seconds
        weight = _smoothstep(1 + elapsed_seconds / FADE_IN_SECONDS)
        weight *= _smoothstep(1 - (elapsed_seconds - self.hold_seconds) / FADE_OUT_SECONDS)
        if frame < painted_index and (earlier := [other for other in self.painted_indices if other < painted_index]):
            return self._compute_crossfade(earlier[-1], painted_index, frame)
        if later := [other for other in self.painted_indices if other > painted_index]:
            weight *= 1 - self._compute_crossfade(painted_index, later[0], frame)
        return weight

    def evict_before(self, frame: int) -> None:
        for painted in [painted for painted in self._changes if painted < frame]:
            changes = self._changes[painted]
            if not self.compute_weight(painted, frame):
                del self._changes[painted]
                continue
            latest = max(other for other in changes if other <= frame)
            self._changes[painted] = {i: change for i, change in changes.items() if i >= latest or i == painted}

    def _compute_crossfade(self, earlier: int, later: int, frame: int) -> float:
        return _smoothstep(1 + (frame - later) / min(later - earlier, FADE_IN_SECONDS / self.frame_seconds))

    def _load_change(self, painted_index: int, frame: int) -> Change | None:
        if painted_index not in self._changes:
            self._changes[painted_index] = {painted_index: self.fit_change(painted_index)}
        changes, direction = self._changes[painted_index], 1 if frame > painted_index else -1
        start = next(other for other in range(frame, painted_index - direction, -direction) if other in changes)
        for current in range(start, frame, direction):
            change, end = changes[current], current + direction
            changes[end] = None if change is None else self.advect_change(change, current, end)
        return changes[frame]


def _smoothstep(fraction: float) -> float:
    fraction = min(max(round(fraction, 9), 0), 1)
    return fraction * fraction * (3 - 2 * fraction)


def create_paint_over(domain: Domain, painted_frames: Mapping[int, Sequence[Shot]]) -> PaintOver:
    """`painted_frames` is the result of `open_painted_frames` for the domain's shot."""
    if isinstance(domain, ParticleDomain) and "position" not in domain.settings.fields.attributes:
        cause = "a paint-over displaces particles, but attributes excludes position"
        raise SettingsError("paint_over", cause, "Add position to --attributes, or leave out --mode")
    extractors = {
        index: StrokeExtractor(shots, domain.settings.paintings[shots[0].source.numbers[0]], domain.device)
        for index, shots in painted_frames.items()
    }
    if isinstance(domain, ParticleDomain):
        return ParticlePaintOver(domain, extractors)
    assert isinstance(domain, VolumeDomain)
    return VolumePaintOver(domain, extractors)


class VolumePaintOver:
    def __init__(self, domain: VolumeDomain, extractors: Mapping[int, StrokeExtractor]) -> None:
        self.extractors, self.device = extractors, domain.device
        # Patches follow the unpainted smoke at its full speed, so they cannot share the run's frames.
        self.motion = VolumeMotion(FrameCache(), domain.uploader.upload_frame, domain.motion.convention)
        seconds, is_fire = domain.settings.temporal.frame_seconds, domain.settings.render.renderer == "fire"
        self.schedule = PaintSchedule(extractors, seconds, self._fit_patch, self._advect_patch, is_fire)

    def compute_change(self, index: int) -> DensityPatch | None:
        patches = self.schedule.get_active_changes(index)
        self.motion.cache.clear()
        return DensityPatch.from_weighted_sum(patches) if patches else None

    def evict_before(self, index: int) -> None:
        self.schedule.evict_before(index)

    def _fit_patch(self, index: int) -> DensityPatch | None:
        cell_size = self.motion.load_frame(index).cells.cell_size
        if (strokes := self.extractors[index].extract_strokes(cell_size)) is None:
            return None
        preview = strokes.preview_renderer
        statistics = replace(preview.statistics, cell_size=cell_size)
        frame = VolumeUploader(preview.shot, statistics, ERASURE_MARGIN_CELLS, self.device).upload_frame(0)
        renderer_name = preview.shot.settings.render.renderer
        return fit_smoke_patch(strokes, frame, preview.renderer, renderer_name, statistics.extinction)

    def _advect_patch(self, patch: DensityPatch, start: int, end: int) -> DensityPatch | None:
        """Outside the smoke a cache has no usable velocity, so there a patch moves as the nearby smoke does."""
        field, backward = self.motion.load_frame(end).density_field, self.motion.load_offsets(end, start - end)
        self.motion.discard_frame(start)
        if not field.density.any():
            return patch
        points = get_cell_centres(patch.cells)
        extrapolate = FieldExtrapolator(
            get_cell_centres(field.cells), backward, field.density, points, field.cells.cell_size
        )
        arrivals = points - extrapolate(points - extrapolate(points).cpu()).cpu()
        cells = build_cells_near_points([arrivals], ADVECTION_MARGIN_CELLS, patch.cells)
        confidence = (field.density / (LOW_DENSITY_FRACTION * field.typical_density)).clamp_max(1)[:, None]
        measured = cells.sample_grid(field.cells.to_grid(F.pad(backward, (0, 1), value=1) * confidence))
        offsets = measured + (1 - measured[:, 3:]) * F.pad(extrapolate(get_cell_centres(cells)), (0, 1))
        interior = smooth_values(measured, cells, SEAM_BLUR_PASSES)[:, 3:] ** 2
        offsets = smooth_values(offsets, cells, SEAM_BLUR_PASSES).lerp(offsets, interior)
        return DensityPatch(cells, cells.sample_grid(patch.cells.to_grid(patch.values), offsets[:, :3])).prune_cells()


class ParticlePaintOver:
    def __init__(self, domain: ParticleDomain, extractors: Mapping[int, StrokeExtractor]) -> None:
        self.source, self.correspondences, self.extractors = domain.source, domain.correspondences, extractors
        self.cell_size, self.device = domain.statistics.cell_size, domain.device
        seconds, is_fire = domain.settings.temporal.frame_seconds, domain.settings.render.renderer == "fire"
        self.schedule = PaintSchedule(extractors, seconds, self._fit_offsets, self._advect_offsets, is_fire)

    def compute_change(self, index: int) -> Tensor | None:
        """Return (N, 3) world offsets."""
        terms = self.schedule.get_active_changes(index)
        return torch.stack([offsets * weight for offsets, weight in terms]).sum(0) if terms else None

    def evict_before(self, index: int) -> None:
        self.schedule.evict_before(index)

    def _fit_offsets(self, index: int) -> Tensor | None:
        if (strokes := self.extractors[index].extract_strokes(self.cell_size)) is None:
            return None
        preview = strokes.preview_renderer
        assert isinstance(preview.shot.source, ParticleSource)
        data, renderer_name = preview.shot.source.read_frame(0), preview.shot.settings.render.renderer
        frame = DeviceFrame(data.upload_particles(self.cell_size, 0, self.device).density_field)
        if renderer_name == "liquid":
            patch = fit_liquid_patch(strokes, frame)
        else:
            patch = fit_smoke_patch(strokes, frame, preview.renderer, renderer_name, preview.statistics.extinction)
        if patch is None:
            return None

        def splat_positions(positions: Tensor) -> DensityField:
            sizes = data.compute_sizes()
            return DeviceParticles.from_arrays(positions.numpy(), *sizes, self.cell_size, 0, self.device).density_field

        positions = torch.from_numpy(data.positions.astype(np.float64))
        # The frame alone may exclude other particles as outliers than the whole shot does.
        offsets = np.zeros((len(data.points), 3), np.float32)
        offsets[data.rows] = compute_transport_offsets(patch, frame.density_field, positions, splat_positions).numpy()
        return torch.from_numpy(offsets[self.source.read_frame(index).rows]).to(self.device)

    def _advect_offsets(self, offsets: Tensor, start: int, end: int) -> Tensor:
        """Particles that did not exist in the painted frame get no offset."""
        return gather_rows(offsets, self.correspondences.load_indices(end, start - end), 0)
