"""Volumes: an edit is a field on the frame's cells."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from vfx_stylize.domains.controls import compute_outline_weights, compute_strength
from vfx_stylize.domains.density_patch import DensityPatch, apply_patch_to_frame
from vfx_stylize.domains.domain import MIN_KEYFRAME_COVERAGE, Domain, WeightedEdits
from vfx_stylize.domains.statistics import ShotStatistics
from vfx_stylize.domains.velocity_extension import extend_velocity
from vfx_stylize.domains.volume_apply import EditLimits, apply_patch_to_grids, apply_volume_edit
from vfx_stylize.domains.volume_upload import VolumeUploader, evaluate_mask_on_cells, measure_velocity_convention
from vfx_stylize.fields.volume import BRICK_SIZE, Volume, look_up_brick_rows
from vfx_stylize.methods.edit import DecalSource, Edit, fill_colour
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.sources.collider_source import ColliderSource, read_default_colliders
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameChanges
from vfx_stylize.sources.volume_source import VolumeSource
from vfx_stylize.temporal.motion import VolumeMotion
from vfx_stylize.temporal.tracers import Tracers


class FieldDomain(Domain):
    """An edit is a field on cells, and is advected by sampling it along the flow."""

    motion: VolumeMotion

    @cached_property
    def _colliders(self) -> ColliderSource | None:
        return ColliderSource(self.shot.source) if self.settings.fields.collider else None

    def load_frame(self, index: int) -> DeviceFrame:
        return self.motion.load_frame(index)

    def advect_edits(self, index: int, keyframes: WeightedEdits) -> Edit:
        """Each keyframe is resampled once, however far away it is."""
        keyframes = self._weight_by_coverage(index, keyframes)
        frame, values = self.load_frame(index), self._get_own_values(index, keyframes)
        sources = {}
        for keyframe, offsets in self.motion.iter_paths(index, keyframes):
            edit, weight = keyframes[keyframe]
            values.add_(frame.cells.sample_grid(edit.to_grid(), offsets), alpha=weight)
            if edit.decals:
                sources[keyframe] = DecalSource(edit.decals, offsets, weight)
        values = fill_colour(values, frame.style_weights, self.default_colours)
        return Edit(values, frame.cells, decal_sources=[sources[keyframe] for keyframe in sorted(sources)])

    def load_support_frames(self, index: int, initial_edit: Edit) -> list[SupportFrame]:
        frame = self.load_frame(index)
        if self.settings.objective.follows_flow and frame.velocity is None and len(self.shot.source) > 1:
            velocity = -self.motion.load_offsets(index, -1) if index else self.motion.load_offsets(index, 1)
            frame = replace(frame, velocity=velocity)
        return [SupportFrame(self.scale_density(frame))]

    def finish_keyframe(self, edit: Edit, rng: np.random.Generator) -> Edit:
        edit.get_cells().release_neighbours()
        return edit

    def finish_edit(self, index: int, edit: Edit) -> Edit:
        frame, values, outline = self.load_frame(index), edit.values, None
        if frame.style_weights is not None and not self.settings.objective.has_main_style:
            values = values * (1 - frame.style_weights[:, :1])
        if self.settings.controls.needs_outline:
            outline = compute_outline_weights(self.scale_density(frame), self.statistics)
        frame.cells.release_neighbours()
        return Edit(values, frame.cells, outline)

    def pack_keyframe(self, edit: Edit) -> dict[str, Tensor]:
        arrays = edit.decals.to_arrays() if edit.decals else {}
        return super().pack_keyframe(edit) | {name: torch.tensor(array) for name, array in arrays.items()}

    def unpack_keyframe(self, index: int, tensors: Mapping[str, Tensor]) -> Edit:
        decals = None
        if arrays := {name: tensor.cpu().numpy() for name, tensor in tensors.items() if name.startswith("decal_")}:
            from vfx_stylize.decals.layout import Decals

            decals = Decals.from_arrays(arrays)
        return Edit(tensors["values"], self.load_frame(index).cells, decals=decals)

    def _read_colliders(self, index: int) -> list[Volume]:
        if self._colliders:
            return [self._colliders.read_level_set(index)]
        source = self.shot.source
        return read_default_colliders(source.openers[index](), source.grid_name)

    def _weight_by_coverage(self, index: int, keyframes: WeightedEdits) -> WeightedEdits:
        """Move weight away from keyframes that have little of this frame's smoke, and would dilute a flash's edit."""
        min_count = MIN_KEYFRAME_COVERAGE * len(self.load_frame(index).cells)
        if all(len(edit.values) >= min_count for edit, _ in keyframes.values()):
            return keyframes
        weights = {i: weight * min(len(edit.values) / min_count, 1) for i, (edit, weight) in keyframes.items()}
        total = sum(weights.values()) or 1
        return {i: (edit, weights[i] / total) for i, (edit, _) in keyframes.items()}

    def _get_own_values(self, index: int, keyframes: WeightedEdits) -> Tensor:
        """Return the term of the weighted sum that needs no advection."""
        if index in keyframes:
            return keyframes[index][0].values * keyframes[index][1]
        cells = self.load_frame(index).cells
        return cells.positions.new_zeros(len(cells), self.channel_count)


class VolumeDomain(FieldDomain):
    @property
    def source(self) -> VolumeSource:
        assert isinstance(self.shot.source, VolumeSource)
        return self.shot.source

    def prepare(self, statistics: ShotStatistics, default_colours: Tensor | None = None) -> None:
        super().prepare(statistics, default_colours)
        convention = measure_velocity_convention(self.shot, statistics, self.device)
        self.world_per_unit = convention.world_per_unit if convention else None
        self.uploader = VolumeUploader(self.shot, statistics, self.settings.solver.margin_cells, self.device)
        self.motion = VolumeMotion(self.cache, self._upload_frame, convention, self.settings.temporal.travel)

    def finish_edit(self, index: int, edit: Edit) -> Edit:
        edit = super().finish_edit(index, edit)
        if not (patch := self._compute_patch(index)):
            return edit
        outline = None
        if edit.outline is not None:
            outline = patch.cells.sample_grid(edit.get_cells().to_grid(edit.outline[:, None]))[:, 0]
        return replace(edit, patch=Edit(patch.values, patch.cells, outline))

    def apply_edit(self, index: int, edits: Mapping[int, Edit | None]) -> tuple[FrameData, FrameChanges]:
        settings, edit = self.settings, edits[index]
        frame = self.source.read_frame(index, settings.fields.upres)
        displacement_name = settings.fields.displacement_name

        def get_strength(part: Edit) -> Tensor | float:
            evaluate_mask = partial(evaluate_mask_on_cells, part.get_cells(), frame)
            return compute_strength(part, settings.controls, self.source.numbers[index], evaluate_mask)

        strength = get_strength(edit) if edit else 0.0
        if edit is None or (isinstance(strength, float) and not strength and not displacement_name):
            return self._keep_frame(index)
        is_deformed, source_frame = settings.objective.has_style or displacement_name, frame
        if not (is_deformed or edit.patch):
            return self._keep_frame(index)
        if edit.patch:
            patch = DensityPatch(edit.patch.get_cells(), edit.patch.values * get_strength(edit.patch))
            frame = apply_patch_to_grids(frame, patch)
            changes = FrameChanges(frame.patched_volumes)
        if is_deformed:
            limits = EditLimits(
                margin=settings.solver.margin_cells,
                max_gain=settings.solver.max_gain,
                is_fire=settings.render.renderer == "fire",
                colliders=self._read_colliders(index),
            )
            changes = apply_volume_edit(frame, edit, strength, limits, displacement_name)
        density = {grid: changes.volumes[grid] for grid in frame.selection.density}
        velocity = extend_velocity(source_frame, density, settings.solver.margin_cells, self.device)
        return frame.file, replace(changes, volumes={**changes.volumes, **velocity})

    def measure_change(self, index: int, changes: FrameChanges) -> float | None:
        """Return the absolute change of the density over its total, or 1 where colour is written."""
        frame = self.source.read_frame(index, self.settings.fields.upres)
        if not (total := sum(float(piece.values.sum(dtype=np.float64)) for piece in frame.density.values())):
            return None
        if "colour" in self.settings.fields.attributes and changes.volumes:
            return 1.0
        pairs = ((piece, changes.volumes[grid]) for grid, piece in frame.density.items() if grid in changes.volumes)
        return sum(sum_absolute_difference(*pair) for pair in pairs) / total

    def _upload_frame(self, index: int) -> DeviceFrame:
        patch, frame = self._compute_patch(index), self.uploader.upload_frame(index)
        return apply_patch_to_frame(frame, patch, self.settings.solver.margin_cells) if patch else frame

    def _compute_patch(self, index: int) -> DensityPatch | None:
        return self.paint_over.compute_change(index) if self.paint_over else None

    def _keep_frame(self, index: int) -> tuple[FrameData, FrameChanges]:
        """With no edit, only `upres` changes a frame."""
        frame = self.source.read_frame(index, self.settings.fields.upres)
        grids = (*frame.selection.density, *frame.selection.companions) if frame.upres > 1 else ()
        return frame.file, FrameChanges({grid: frame.read_finite_volume(grid) for grid in grids})


def sum_absolute_difference(source: Volume, result: Volume) -> float:
    """Both are non-negative, and on one lattice."""
    rows = look_up_brick_rows(*(volume.origins.astype(np.int64) // BRICK_SIZE for volume in (source, result)))
    overlap = np.minimum(source.values[rows >= 0], result.values[rows[rows >= 0]]).sum(dtype=np.float64)
    return max(float(source.values.sum(dtype=np.float64) + result.values.sum(dtype=np.float64) - 2 * overlap), 0)


@dataclass(frozen=True, eq=False)
class TracedEdit(Edit):
    tracers: Tracers = field(kw_only=True)
    """They hold a finished keyframe's values. Before that, they are those that arrived from the previous keyframe."""


class TracerDomain(VolumeDomain):
    """The Lagrangian method on volumes: tracer particles advect each keyframe's edit, which does not blur it."""

    def advect_edits(self, index: int, keyframes: WeightedEdits) -> Edit:
        keyframes = self._weight_by_coverage(index, keyframes)
        frame, values = self.load_frame(index), self._get_own_values(index, keyframes)
        arrived = Tracers.create_empty(frame.cells, self.channel_count)
        for keyframe, (edit, weight) in keyframes.items():
            if keyframe != index:
                assert isinstance(edit, TracedEdit)
                tracers = self._advect_tracers(edit.tracers, keyframe, index)
                values.add_(tracers.reconstruct_field(), alpha=weight)
                arrived = tracers if keyframe < index else arrived
        return TracedEdit(fill_colour(values, frame.style_weights, self.default_colours), frame.cells, tracers=arrived)

    def finish_keyframe(self, edit: Edit, rng: np.random.Generator) -> Edit:
        assert isinstance(edit, TracedEdit)
        return replace(edit, tracers=edit.tracers.fit_values(edit.values, rng))

    def pack_keyframe(self, edit: Edit) -> dict[str, Tensor]:
        assert isinstance(edit, TracedEdit)
        return super().pack_keyframe(edit) | edit.tracers.to_tensors()

    def unpack_keyframe(self, index: int, tensors: Mapping[str, Tensor]) -> Edit:
        cells = self.load_frame(index).cells
        return TracedEdit(tensors["values"], cells, tracers=Tracers.from_tensors(cells, tensors))

    def _advect_tracers(self, tracers: Tracers, start: int, end: int) -> Tracers:
        direction = 1 if end > start else -1
        for index in range(start, end, direction):
            cells, offsets = self.load_frame(index + direction).cells, self.motion.load_offsets(index, direction)
            tracers = tracers.advect_particles(offsets, cells, self.motion.load_offsets(index + direction, -direction))
        return tracers
