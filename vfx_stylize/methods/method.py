"""The interface of a method, and what the two optimisers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import SupportFrame
from vfx_stylize.methods.schedule import SchedulePreset, SolveRole, StepSchedule, build_schedule
from vfx_stylize.methods.views import ViewSampler
from vfx_stylize.resolved_settings import SolverSettings

COLOUR_RATE = 0.14
MIN_DISPLAY_COLOUR = 0.06
"""Below this display value the renderers' transfer curve has too small a gradient to recover from."""
RELIEF_CARVING_EXPONENT = 4.5
"""The minimum gain is 1 over this power of the maximum. A groove in thick smoke must be nearly empty to show."""


class Method(Protocol):
    """A method reads no files and changes no cache: it turns frames on the device into an edit."""

    def get_schedule(self, role: SolveRole) -> StepSchedule: ...

    def solve_keyframe(
        self, frames: Sequence[SupportFrame], initial_edit: Edit, schedule: StepSchedule, rng: np.random.Generator
    ) -> Edit:
        """Return the edit of `frames[0]`. Any further frames are neighbours in which it must look right too."""


@dataclass(frozen=True)
class Optimiser(ABC):
    sampler: ViewSampler
    settings: SolverSettings
    on_steps: Callable[[int], None]

    def get_schedule(self, role: SolveRole) -> StepSchedule:
        preset, sampler = self.get_preset(role), self.sampler
        if preset is None:
            return StepSchedule()
        return build_schedule(preset, self.settings, sampler.rig.viewpoint_count, sampler.renderer_name == "lit")

    @abstractmethod
    def get_preset(self, role: SolveRole) -> SchedulePreset | None:
        """Return None for a role that takes no steps."""

    @property
    def max_displacement(self) -> float:
        return self.settings.max_displacement * ("position" in self.settings.attributes)

    @property
    def log_gain_range(self) -> tuple[float, float]:
        return compute_log_gain_range(self.settings)


def compute_log_gain_range(settings: SolverSettings) -> tuple[float, float]:
    divergence = settings.divergence if "position" in settings.attributes else 1
    highest = math.log(settings.max_gain) * divergence * ("density" in settings.attributes)
    return -(RELIEF_CARVING_EXPONENT if settings.carves_relief else 2) * highest, highest
