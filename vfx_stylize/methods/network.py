"""The network method: each keyframe's edit is one forward pass, from the density and the previous edit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.deform import deform_density
from vfx_stylize.methods.decal_layout import DecalLayout
from vfx_stylize.methods.edit import SHAPE_CHANNELS, Edit, to_cell_units
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.methods.network_layers import NetworkSpace
from vfx_stylize.methods.schedule import SolveRole, StepSchedule
from vfx_stylize.methods.stylizer import Stylizer
from vfx_stylize.resolved_settings import SolverSettings
from vfx_stylize.sources.model_file import STYLE_WIDTH_CELLS


@dataclass(frozen=True, kw_only=True)
class NetworkMethod:
    stylizer: Stylizer | None
    layout: DecalLayout
    trained_max_displacement: float
    """In the network's cells."""
    colourise: Callable[[DensityField], Tensor] | None
    space: NetworkSpace | None
    """For the U-net, if there is one."""
    settings: SolverSettings
    on_steps: Callable[[int], None]

    def get_schedule(self, role: SolveRole) -> StepSchedule:
        return StepSchedule(fine_steps=int(role != "in_between"))

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        frame, edit = frames[0].frame, initial_edit
        field, cells = frame.density_field, frame.cells
        if self.stylizer:
            edit = self.stylizer.add_motifs(frame, self.layout, edit, self._predict_volume_edit(frame))
            edit.values[:, 3] *= "density" in self.settings.attributes
        if self.colourise:
            shape = edit.values[:, SHAPE_CHANNELS]
            if self.stylizer:
                field = DensityField(cells, deform_density(field.grid, cells.positions, to_cell_units(shape, cells)))
            edit = replace(edit, values=torch.cat([shape, F.pad(self.colourise(field), (0, 1), value=1)], 1))
        self.on_steps(1)
        return edit

    def _predict_volume_edit(self, frame: DeviceFrame) -> Tensor | None:
        if not (self.stylizer and self.stylizer.shape and self.space):
            return None
        angle = math.radians(self.layout.angle.evaluate(frame.number))
        cosine, sine = math.cos(angle), math.sin(angle)
        axes = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]]) @ self.space.axes
        cell_size = self.layout.style_size.evaluate(frame.number) / STYLE_WIDTH_CELLS
        # The frame's cells have only the margin that the shot's own setting gives them.
        limit = min(self.trained_max_displacement * cell_size, self.settings.max_displacement * frame.cells.cell_size)
        space = replace(self.space, axes=axes, cell_size=cell_size)
        return self.stylizer.shape.predict_edit(
            frame.density_field, space, limit * ("position" in self.settings.attributes)
        )
