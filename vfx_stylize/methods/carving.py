"""The methods that start from decals, and let an optimiser refine them where that pays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vfx_stylize.methods.decal_layout import DecalLayout
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.methods.method import Method, compute_log_gain_range
from vfx_stylize.methods.motif_network import MotifNetwork
from vfx_stylize.methods.schedule import DECAL_PRESETS, SolveRole, StepSchedule, build_schedule
from vfx_stylize.resolved_settings import SolverSettings


@dataclass(frozen=True, kw_only=True)
class DecalMethod[Motifs](ABC):
    motifs: Sequence[Motifs | None]
    """For each style, as for `Objective`."""
    layout: DecalLayout
    contrast: float | None
    settings: SolverSettings
    optimiser: Method | None
    """Takes the schedule's steps from the decals' edit. With None, there are no steps."""
    on_steps: Callable[[int], None]

    def get_schedule(self, role: SolveRole) -> StepSchedule:
        schedule = build_schedule(DECAL_PRESETS[role], self.settings, self.layout.rig.viewpoint_count, is_lit=True)
        return schedule if self.optimiser else replace(schedule, fine_steps=0)

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        edit = initial_edit
        if schedule.applies_decals:
            edit = self.apply_decals(frames[0].frame, edit)
            self.on_steps(1)
        if self.optimiser and schedule.fine_steps:
            return self.optimiser.solve_keyframe(frames, edit, replace(schedule, applies_decals=False), rng)
        return edit

    @abstractmethod
    def apply_decals(self, frame: DeviceFrame, edit: Edit) -> Edit:
        """Return the advected `edit` with this frame's decals, and its values blended toward theirs."""

    def iter_motifs(self, frame: DeviceFrame) -> Iterator[tuple[Motifs, Tensor]]:
        """Yield the motifs of each style that shows in `frame`, with its (M,) or (1,) weights."""
        style_weights = frame.style_weights if frame.style_weights is not None else frame.density.new_ones(1, 1)
        for index, motifs in enumerate(self.motifs):
            if motifs is not None and style_weights[:, index].any():
                yield motifs, style_weights[:, index]


class CarvingMethod(DecalMethod[MotifNetwork]):
    """For smoke."""

    def apply_decals(self, frame: DeviceFrame, edit: Edit) -> Edit:
        if not (cover := self.layout.cover_smoke(frame, edit.decal_sources)):
            return edit
        values = torch.zeros_like(edit.values)
        for network, style_weights in self.iter_motifs(frame):
            values += network.predict_values(cover, frame.density, edit, self.contrast) * style_weights[:, None]
        values[:, 3].clamp_(*compute_log_gain_range(self.settings))
        return replace(edit, values=values, decals=cover.inherited_decals, decal_sources=())
