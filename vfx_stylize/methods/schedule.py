"""The step counts and rates of each kind of solve."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from vfx_stylize.resolved_settings import SolverSettings

FINAL_RATE = 0.25
"""The last step's length as a fraction of the first's."""
LAST_COARSE_RATE = 0.73
"""The same for the last coarse step."""
REFINEMENT_FINAL_RATE, REFINEMENT_WARMUP = 0.6, 0.6
"""For a refinement: the same as `FINAL_RATE`, and the fraction by which the first step is shortened."""


type SolveRole = Literal["still", "anchor", "keyframe", "in_between"]
"""A shot's only frame; a keyframe with no initial edit; one with; a frame between spaced keyframes."""


class SchedulePreset(NamedTuple):
    """A schedule whose step counts are multiples of the `steps` setting."""

    coarse: float
    fine: float
    rate: float
    steadiness: float = 0.0
    is_refinement: bool = False
    default_step_scales: tuple[float, float] = (1.0, 1.0)
    """Scales the default steps: those for the camera's own view, and those for the cone."""
    applies_decals: bool = False


STILL_PRESET = SchedulePreset(1.2, 2.5, 1.0)
ANCHOR_PRESET = SchedulePreset(1.0, 1.5, 1.0, default_step_scales=(0.85, 0.85))
KEYFRAME_PRESET = SchedulePreset(0.0, 1.0, 1.0, 2.0, is_refinement=True, default_step_scales=(0.83, 0.66))
IN_BETWEEN_PRESET = SchedulePreset(0.0, 0.5, 0.9)
RELIEF_PRESETS: dict[SolveRole, SchedulePreset] = {
    "still": SchedulePreset(0.6, 2.0, 1.0, default_step_scales=(2.5, 0.55)),
    "anchor": SchedulePreset(0.6, 1.5, 1.0, default_step_scales=(2.5, 0.55)),
    "keyframe": SchedulePreset(0.0, 1.0, 0.6, 3.3, is_refinement=True, default_step_scales=(1.0, 0.22)),
    "in_between": SchedulePreset(0.0, 0.5, 0.6, default_step_scales=(1.0, 0.22)),
}
DECAL_PRESETS: dict[SolveRole, SchedulePreset] = {
    "still": SchedulePreset(0.0, 3.0, 0.6, 0.0, True, (0.55, 0.0), applies_decals=True),
    "anchor": SchedulePreset(0.0, 2.0, 0.6, 0.0, True, (0.55, 0.0), applies_decals=True),
    "keyframe": SchedulePreset(0.0, 1.0, 0.6, 3.3, True, (0.55, 0.0), applies_decals=True),
    "in_between": SchedulePreset(0.0, 0.5, 0.6, 0.0, True, (0.55, 0.0)),
}
"""For relief that starts from decals."""
FINE_STEP_SCALES = {"draft": 0.0, "standard": 1.0, "final": 2.5}
DRAFT_STEP_FRACTION = 0.4
"""A draft takes this fraction of a keyframe's fine steps as coarse ones."""
MAX_DRAFT_SPEEDUP, MIN_DRAFT_STEPS = 3, 16
"""A draft lays out its motifs in this many times fewer steps, but in no fewer than form them."""


@dataclass(frozen=True)
class StepSchedule:
    coarse_steps: int = 0
    """Steps on images of half the size, which lay out the motifs at a quarter of the cost."""
    fine_steps: int = 0
    rate: float = 1.0
    """The steps' relative length."""
    steadiness: float = 0.0
    """The weight of the loss on the change from the initial edit's image."""
    uses_coarse_cells: bool = False
    """Whether coarse steps may also work on cells twice as wide, of which there are an eighth as many."""
    is_refinement: bool = False
    """Whether the initial edit is nearly right. Adam's first steps use only the sign, and would perturb it."""
    view_count: int = 1
    """Views in each step's batch."""
    applies_decals: bool = False
    """Whether the initial edit is first blended toward that of the frame's decals. That counts as a step."""

    @property
    def step_count(self) -> int:
        return self.coarse_steps + self.fine_steps + self.applies_decals

    def compute_rates(self) -> list[float]:
        """Each step's relative length. The coarse ones ignore the fine, so a draft starts as the final look does."""
        stage_rate = LAST_COARSE_RATE if self.coarse_steps else 1.0
        last, warmup = (REFINEMENT_FINAL_RATE, REFINEMENT_WARMUP) if self.is_refinement else (FINAL_RATE, 0.0)
        stages = (self.coarse_steps, 1.0, stage_rate), (self.fine_steps, stage_rate, last)
        rates = [a + (b - a) * step / max(count - 1, 1) for count, a, b in stages for step in range(count)]
        return [self.rate * rate * (1 - warmup ** (step + 1)) for step, rate in enumerate(rates)]


def build_schedule(
    preset: SchedulePreset, settings: SolverSettings, viewpoint_count: int, is_lit: bool
) -> StepSchedule:
    """A wider cone, and each further viewpoint, gives more views to satisfy."""
    coarse, fine, rate, steadiness, is_refinement, scales, applies_decals = preset
    cone_steps = 1.3 * min(settings.cone, 30) + 0.4 * max(settings.cone - 30, 0)
    steps = settings.step_count or round((18 * scales[0] + cone_steps * scales[1]) * (1 + viewpoint_count) / 2)
    is_draft = settings.quality == "draft"
    if is_draft and not applies_decals:
        speedup = min(max(coarse * steps / MIN_DRAFT_STEPS, 1), MAX_DRAFT_SPEEDUP)
        coarse, rate = coarse / speedup or DRAFT_STEP_FRACTION * fine, rate * speedup**0.25
    # Rays are marched cell by cell, so a lit image costs less only if there are fewer cells.
    uses_coarse_cells = is_draft or is_lit
    fine *= FINE_STEP_SCALES[settings.quality]
    counts = round(coarse * steps), round(fine * steps)
    return StepSchedule(*counts, rate, steadiness, uses_coarse_cells, is_refinement, applies_decals=applies_decals)
