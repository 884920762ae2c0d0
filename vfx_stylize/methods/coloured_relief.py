"""Relief with colour, where no decals supply both: the shape is solved in grey, and then the colour on that shape.

Solved together, colour would paint the shading of one light, and the shape would get no relief.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import SupportFrame
from vfx_stylize.methods.method import Method
from vfx_stylize.methods.schedule import SolveRole, StepSchedule


@dataclass(frozen=True)
class ColouredReliefMethod:
    shape_method: Method
    colour_method: Method
    """It takes as many steps as `shape_method`."""

    def get_schedule(self, role: SolveRole) -> StepSchedule:
        return self.shape_method.get_schedule(role)

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        edit = self.shape_method.solve_keyframe(frames, initial_edit, schedule, rng)
        # Resampling the edit onto coarse cells would blur its shape.
        return self.colour_method.solve_keyframe(frames, edit, replace(schedule, uses_coarse_cells=False), rng)
