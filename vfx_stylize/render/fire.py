"""Flame that emits light by its temperature, among soot that only absorbs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import warp as wp
from torch import Tensor

from vfx_stylize.kernels.colour_ramp import sample_colour_ramp
from vfx_stylize.kernels.device import get_constant
from vfx_stylize.kernels.elementwise import elementwise
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import Medium, Renderer, apply_tone_map, composite_cells, composite_views

ColourRamp = tuple[tuple[float, float, float], ...]
"""Evenly spaced stops of linear RGB, from cold to hot. Values above 1 are bright, and roll off toward white."""

DEFAULT_FIRE_RAMP: ColourRamp = (
    (0.05, 0.002, 0.0),
    (0.7, 0.04, 0.002),
    (1.6, 0.25, 0.01),
    (2.6, 0.8, 0.06),
    (3.6, 1.9, 0.35),
    (4.5, 3.4, 1.6),
)
"""Dull red through orange and yellow to near white."""


FLAME_FRONT_THRESHOLD = 0.25
"""The flame value at which the outline is drawn."""
FALLOFF_EXPONENT = 6.0
"""The power by which flame falls off outside the front, at a sharpness of 1."""
FLAME_FRONT_GAIN = 0.6
"""The flame value added on the front. Seen edge on, this sheet draws the bright folds of a flame."""
EPSILON = 1e-9
"""Keeps logarithms and ratios finite where there is nothing."""
MIN_LOGIT = math.log(EPSILON)
"""Smaller values end as denormals, which are slow."""


@dataclass(frozen=True)
class FireRenderer(Renderer):
    """The medium's density is flame."""

    extinction: float
    """For each world unit, at a flame value of 1."""
    ramp: ColourRamp = DEFAULT_FIRE_RAMP
    """The colour of opaque flame, from a heat of 0 to 1."""
    sharpness: float = 1.0
    """How crisp outlines are. At 0, flame is drawn as it is."""
    peak_flame: float = 1.0
    """The flame's peak value without outliers, which the outline and the ramp are measured against."""

    def __post_init__(self) -> None:
        if not self.ramp or any(len(stop) != 3 for stop in self.ramp):
            raise ValueError(f"a ramp needs at least one stop, each of red, green and blue, and not {self.ramp}")

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        return apply_tone_map(composite_views(*self._shade_cells(medium), medium.cells, viewports))

    def render_radiance(self, medium: Medium, viewport: Viewport) -> Tensor:
        """(rows, columns, 3) linear light."""
        return composite_cells(*self._shade_cells(medium), medium.cells, viewport)

    def _shade_cells(self, medium: Medium) -> tuple[Tensor, Tensor]:
        """Return the cells' (M,) extinction and the (M, C) radiance that leaves them."""
        temperature = 0.0 if medium.temperature is None else medium.temperature
        fields = medium.density, temperature, 0.0 if medium.soot is None else medium.soot
        settings = float(medium.temperature is not None), self.extinction, self.sharpness, self.peak_flame
        heat, extinction, flame_fraction = _shade_flame(*fields, *settings)
        colour = sample_colour_ramp(heat, get_constant(self.ramp, heat.device))
        return extinction, colour if medium.soot is None else colour * flame_fraction[:, None]


@elementwise(differentiable_count=3)
def _shade_flame(
    density: float,
    temperature: float,
    soot: float,
    has_temperature: float,
    extinction: float,
    sharpness: float,
    peak_flame: float,
) -> wp.vec3:
    """Return the heat, the extinction, and the flame's fraction of that."""
    flame, gas = wp.max(density, 0.0) / peak_flame, wp.max(temperature, 0.0)
    # The harmonic mean: thin flame is red however hot its gas, where a faint yellow would look brown.
    heat = wp.where(has_temperature != 0.0, 2.0 * flame * gas / (flame + gas + EPSILON), flame)
    logit = wp.log(wp.max(flame, EPSILON) / FLAME_FRONT_THRESHOLD) * FALLOFF_EXPONENT * sharpness
    inside = 1.0 / (1.0 + wp.exp(-wp.max(logit, MIN_LOGIT)))
    sharpened = flame * inside * (1.0 + (1.0 - inside) * (4.0 * FLAME_FRONT_GAIN / FLAME_FRONT_THRESHOLD))
    flame_extinction = wp.lerp(flame, sharpened, wp.min(sharpness, 1.0)) * extinction * peak_flame
    return wp.vec3(heat, flame_extinction + soot, (flame_extinction + EPSILON) / (flame_extinction + EPSILON + soot))
