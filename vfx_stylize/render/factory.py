"""The renderer that a shot's settings describe."""

import math
from collections.abc import Sequence

import numpy as np

from vfx_stylize import plugins
from vfx_stylize.notation import Triple
from vfx_stylize.render.camera import Camera
from vfx_stylize.render.canvas import CustomRenderer
from vfx_stylize.render.liquid import LiquidRenderer, LitSurfaceRenderer
from vfx_stylize.render.lit import WHITE, DistantLight, LitRenderer
from vfx_stylize.render.renderer import Renderer
from vfx_stylize.render.unlit import UnlitRenderer
from vfx_stylize.resolved_settings import RenderSettings
from vfx_stylize.sources.style_image import LUMA_WEIGHTS

KEY_LIGHT_DIRECTION = (0.62, -0.62, -0.48)
"""The default light's direction of travel: to the camera's right, up, and toward it."""
UNSHADOWED_RADIANCE = 0.9
"""The light that thick smoke would scatter with no shadow, under a light of intensity 1."""
LIGHTING_COUNT = 6
MAX_SUN_YAW, SUN_PITCH_RANGE = 70, (10, 70)
"""In degrees from the nearest view of the cone, and above the camera's horizon."""
SKY_FRACTION_RANGE = 0.1, 0.45
SURFACE_SUN_PITCH_RANGE, SURFACE_SKY_FRACTION_RANGE = (10, 45), (0.05, 0.2)
"""A higher sun or a brighter sky hardly shades a level surface, so the solver would make its relief too deep."""
EXTINCTION_SCALE_RANGE = 0.55, 1.4
LIGHT_JITTER_DEGREES = 8
"""The standard deviation of the directions around a given light's."""


def create_renderer(settings: RenderSettings, camera: Camera, extinction: float, peak_density: float) -> Renderer:
    if not settings.custom_renderer:
        return _create_builtin_renderer(settings, camera, extinction, peak_density)
    function = plugins.get_plugin("renderer", settings.custom_renderer).functions[0]
    return CustomRenderer(function, _create_builtin_renderer(settings, camera, extinction, peak_density), extinction)


def _create_builtin_renderer(
    settings: RenderSettings, camera: Camera, extinction: float, peak_density: float
) -> Renderer:
    x, y, z = (np.array(KEY_LIGHT_DIRECTION) @ camera.axes).tolist()
    lights = list(settings.lights) or [((x, y, z), 1.0, WHITE)]
    if settings.renderer == "liquid":
        return LiquidRenderer(lights[0][0])
    if settings.renderer == "lit":
        return _create_lit_renderer(settings, lights, settings.sky, extinction)
    if settings.renderer == "fire":
        from vfx_stylize.render.fire import DEFAULT_FIRE_RAMP, FireRenderer

        return FireRenderer(extinction, settings.ramp or DEFAULT_FIRE_RAMP, settings.sharpness, peak_density)
    return UnlitRenderer(extinction)


def sample_lightings(
    settings: RenderSettings, camera: Camera, extinction: float, cone: float, rng: np.random.Generator
) -> list[LitRenderer]:
    """Return grey renderers that span the lights and thicknesses under which a shot may be seen from the `cone`."""
    offsets = rng.random(4) + np.arange(LIGHTING_COUNT)[:, None] * [1 / LIGHTING_COUNT, 0.618, 0.414, 0.732]
    renderers, is_surface = [], settings.renderer == "liquid"
    pitch_range = SURFACE_SUN_PITCH_RANGE if is_surface else SUN_PITCH_RANGE
    sky_range = SURFACE_SKY_FRACTION_RANGE if is_surface else SKY_FRACTION_RANGE
    for yaw, pitch, sky, thickness in (offsets % 1).tolist():
        if settings.lights:
            lights = [
                (_jitter_direction(direction, rng), intensity * float(np.dot(colour, LUMA_WEIGHTS)), WHITE)
                for direction, intensity, colour in settings.lights
            ]
            sky = settings.sky
        else:
            yaw_range = min(cone + MAX_SUN_YAW, 180)
            sun = camera.rotate_yaw_pitch((2 * yaw - 1) * yaw_range, np.interp(pitch, (0, 1), pitch_range).item())
            sky = np.interp(sky, (0, 1), sky_range).item()
            x, y, z = (-sun.axes[2]).tolist()
            lights, sky = [((x, y, z), 1 - sky, WHITE)], sky + settings.sky
        scale = math.exp(np.interp(thickness, (0, 1), np.log(EXTINCTION_SCALE_RANGE)))
        renderers.append(_create_lit_renderer(settings, lights, sky, extinction * scale))
    return renderers


def _jitter_direction(direction: Triple, rng: np.random.Generator) -> Triple:
    x, y, z = (direction + math.hypot(*direction) * rng.normal(0, math.radians(LIGHT_JITTER_DEGREES), 3)).tolist()
    return x, y, z


def _create_lit_renderer(
    settings: RenderSettings, lights: Sequence[tuple[Triple, float, Triple]], sky: float, extinction: float
) -> LitRenderer:
    # A lighter exposes for the smoke, whatever its albedo. A sky of 1 gives as much light as a sun of 1.
    exposure = UNSHADOWED_RADIANCE / settings.albedo
    distant_lights = tuple(
        DistantLight(direction, 4 * math.pi * exposure * intensity, colour) for direction, intensity, colour in lights
    )
    renderer_class = LitSurfaceRenderer if settings.renderer == "liquid" else LitRenderer
    return renderer_class(extinction, settings.albedo, distant_lights, exposure * sky, settings.scattering)
