"""From `Settings` to `ResolvedSettings`, with the defaults that depend on no file."""

import math
from dataclasses import asdict

from vfx_stylize import notation
from vfx_stylize.notation import Curve, Mask
from vfx_stylize.resolved_settings import (
    ControlSettings,
    FieldSettings,
    ObjectiveSettings,
    Overrides,
    RenderSettings,
    ResolvedSettings,
    SolverSettings,
    TemporalSettings,
)
from vfx_stylize.settings import Settings, is_file_name

DIRECTED_CONE, FULL_CONE = 20.0, 180.0
MAX_GAIN, RELIEF_MAX_GAIN = 3.5, 8.0
"""A ridge shows in translucent smoke only if it is several times as dense as the smoke that it was made from."""


def resolve_settings(
    settings: Settings, has_particles: bool = False, temporal: TemporalSettings | None = None
) -> ResolvedSettings:
    """Parse `settings` into their parts. `open_shot` first decides the defaults that depend on the files."""
    curves = settings.parse_curves()

    def get_curve(name: str) -> Curve:
        return curves.get(name) or Curve.from_constant(getattr(settings, name))

    fields = resolve_fields(settings, has_particles)
    return ResolvedSettings(
        fields=fields,
        render=RenderSettings(
            renderer=settings.renderer or "unlit",
            custom_renderer=settings.custom_renderer,
            lights=tuple(map(notation.parse_light, settings.light_direction)),
            albedo=settings.albedo,
            sky=settings.sky,
            scattering=settings.scattering,
            ramp=settings.parse_fire_ramp() or (),
            sharpness=settings.sharpness,
            up=settings.up or "y",
            view_angles=settings.parse_view_angles(),
            fov=settings.fov,
            camera_tracks=(),
        ),
        objective=ObjectiveSettings(
            has_main_style=any((settings.style, settings.pattern, settings.prompt, settings.model, settings.loss)),
            style_masks=tuple(mask for mask, _ in settings.parse_masked_styles()),
            blend=get_curve("blend"),
            angle=get_curve("angle"),
            follows_flow=settings.direction == "flow",
            contrast=settings.contrast,
            pattern=settings.pattern,
            prompt=settings.prompt,
            gram=settings.gram,
            nearest=settings.nearest,
            histogram=settings.histogram,
            content=settings.content,
            smoothness=settings.smoothness,
            plugin_losses=settings.parse_losses(),
            weights_directory=settings.weights,
        ),
        solver=SolverSettings(
            method=settings.method or "transport",
            model=settings.model,
            attributes=fields.attributes,
            carves_relief=carves_relief(settings),
            divergence=settings.divergence,
            max_displacement=settings.reach,
            margin_cells=math.ceil(settings.reach * (0.75 if has_particles else 0.5)),
            max_gain=get_max_gain(settings),
            cone=get_cone(settings),
            quality=settings.quality,
            step_count=settings.steps,
            detail=settings.detail,
            seed=settings.seed,
        ),
        temporal=temporal
        or TemporalSettings(
            fps=settings.fps, frame_seconds=1 / settings.fps, keyframe_spacing=1, smoothing=0, travel=1
        ),
        controls=ControlSettings(
            strength=get_curve("strength"),
            outline=get_curve("outline"),
            interior=get_curve("interior"),
            masks=tuple(Mask.parse(text, "mask") for text in settings.mask if text),
            save_edits=settings.save_edits,
            is_identity=not (settings.strength or "strength" in curves or settings.save_edits),
        ),
        overrides=Overrides(
            extinction=settings.extinction,
            style_size=get_curve("style_size") if settings.style_size or "style_size" in curves else None,
            velocity_scale=settings.velocity_scale,
        ),
        paintings=settings.parse_paintings(),
        edit_from=settings.edit_from,
        device=settings.device,
        thread_count=settings.threads,
        values=asdict(settings),
    )


def resolve_fields(settings: Settings, has_particles: bool) -> FieldSettings:
    names = dict.fromkeys(name.strip() for name in (settings.companions or "").split(","))
    return FieldSettings(
        attributes=settings.get_attributes(has_particles),
        velocity_name=None if settings.velocity == "estimate" else settings.velocity,
        velocity_is_file=bool(notation.split_cache_reference(settings.velocity or "")),
        estimates_motion=settings.velocity == "estimate",
        needs_motion=True,
        companion_names=None if settings.companions is None else tuple(n for n in names if n not in ("", "none")),
        group=Mask.parse(settings.group, "group") if settings.group else None,
        masks=tuple(settings.parse_masks()),
        collider=settings.collider,
        collider_is_file=is_file_name(settings.collider or ""),
        displacement_name=settings.displacement,
        upres=settings.upres,
    )


def carves_relief(settings: Settings) -> bool:
    attributes = settings.get_attributes(False)
    is_supported = "colour" not in attributes or (len(attributes) > 1 and settings.method != "lagrangian")
    is_optimised = settings.method != "network" and not settings.custom_renderer
    return settings.renderer == "lit" and is_optimised and is_supported


def get_max_gain(settings: Settings) -> float:
    return settings.max_gain or (RELIEF_MAX_GAIN if carves_relief(settings) else MAX_GAIN)


def get_cone(settings: Settings, is_surface: bool = False) -> float:
    if settings.cone is not None:
        return settings.cone
    return FULL_CONE if (is_surface or carves_relief(settings)) and settings.camera is None else DIRECTED_CONE
