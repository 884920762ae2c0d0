"""From `Settings` and a shot's file headers to a `Shot` with `ResolvedSettings`. Nothing here loads PyTorch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vfx_stylize.caches.formats import open_cache
from vfx_stylize.errors import CacheError, SettingsError
from vfx_stylize.pipeline.inputs.conventions import assemble_openers, infer_conventions
from vfx_stylize.pipeline.inputs.parsing import carves_relief, get_cone, get_max_gain, resolve_fields, resolve_settings
from vfx_stylize.pipeline.inputs.placement import apply_scene, build_layout
from vfx_stylize.pipeline.inputs.surfaces import is_mesh_selected, resolve_surface_settings, select_level_set
from vfx_stylize.pipeline.validation import check_domain_settings, check_network_settings, check_surface_settings
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.resolved_settings import (
    MethodName,
    RendererName,
    TemporalSettings,
)
from vfx_stylize.settings import DEFAULTS, SPECS, VIEW_SETTINGS, Settings
from vfx_stylize.sources.conventions.inference import check_shot_grids
from vfx_stylize.sources.level_set_source import LevelSetSource
from vfx_stylize.sources.mesh_source import MESH_NAME, MeshSource, open_meshes, read_triangles
from vfx_stylize.sources.model_file import STYLE_WIDTH_CELLS, ModelFile
from vfx_stylize.sources.particle_source import ParticleSource, get_free_particle_mask
from vfx_stylize.sources.selection import FrameData, list_fog_names
from vfx_stylize.sources.shot_files import FileCache, ShotFiles
from vfx_stylize.sources.source import FrameSource, Shot
from vfx_stylize.sources.volume_source import VolumeSource
from vfx_stylize.temporal.keyframes import BSplineKeyframeGraph, IndependentKeyframeGraph, KeyframeGraph

MODEL_SMOOTHING, MOTIF_SMOOTHING, RELIEF_SMOOTHING = 0.05, 1.0, 0.5
ESTIMATED_MOTION_SMOOTHING = 0.25
PARTICLE_KEYFRAME_SPACING = 4
INHERITED_FROM_MODEL = ("renderer", "light_direction", "albedo", "sky", "scattering", "ramp", "sharpness", "max_gain")


def open_files(
    files: ShotFiles,
    numbers: Collection[int],
    settings: Settings,
    reporter: ProgressReporter,
    *,
    is_recorded: bool = False,
) -> Shot:
    files.require_frames(numbers)
    files.notify_skipped_subframes(reporter.notify)
    file_cache = FileCache(files.open_frame)
    openers = {number: partial(file_cache, number) for number in numbers}
    return open_shot(openers, settings, reporter.notify, files.step, is_recorded=is_recorded, paths=files.files)


def open_shot(
    openers: Mapping[int, Callable[[], FrameData]],
    settings: Settings,
    notify: Callable[[str], None],
    frame_step: float = 1,
    *,
    is_recorded: bool = False,
    paths: Mapping[int, Path] = {},
) -> Shot:
    """`openers` are by frame number, `frame_step` apart. `is_recorded` settings already hold a model's defaults.

    `paths` are all the sequence's files. The grids and the up axis are inferred from them, whichever are opened.
    """
    if settings.grid == MESH_NAME:
        openers = {number: partial(open_meshes, open_frame) for number, open_frame in openers.items()}
    frames, numbers = list(openers.values()), list(openers)
    settings, camera_tracks = apply_scene(settings, paths.values(), notify)
    first_index, first, has_particles = find_first_nonempty_frame(frames, settings)
    is_mesh = not has_particles and is_mesh_selected(first, settings)
    surface_name = MESH_NAME if is_mesh else None if has_particles else select_level_set(first, frames, settings)
    is_unplaced = is_recorded and not settings.transform  # A run that placed its cache recorded the transform.
    layout = build_layout(replace(settings, transform="none") if is_unplaced else settings, first, numbers, paths)
    if is_surface := surface_name is not None:
        check_surface_settings(settings, first.path, is_mesh)
        settings = resolve_surface_settings(replace(settings, grid=surface_name), first, layout, notify)
    else:
        check_domain_settings(settings, first.path, has_particles)
    settings = replace(settings, transform=settings.transform or ("producer" if layout.is_placed_by_producer else None))
    if settings.scene and layout.world_from_cache is None and first.up_axis not in (None, settings.up or first.up_axis):
        notify(f"The scene has {settings.up} up and the cache {first.up_axis} up; --transform rotates the cache")
    default_method: MethodName = "lagrangian" if has_particles else "network" if settings.model else "transport"
    settings = replace(settings, method=settings.method or default_method)
    has_motifs = False
    if settings.method == "network" and not is_recorded:
        model = ModelFile.from_path_or_name(settings.model) if settings.model else None
        has_motifs = bool(model and model.training_settings.motifs)
        check_network_settings(settings, model.training_settings if model else None)
        settings = _inherit_model_settings(settings, model.settings) if model else settings

    source: FrameSource
    fields = resolve_fields(settings, has_particles)
    if has_particles:
        is_liquid = settings.renderer == "liquid" if settings.renderer else None
        particles = ParticleSource(frames, numbers, fields, notify, first.path, "particles", layout=layout)
        source = particles.measure_particles(is_liquid)
        if settings.velocity_scale is None:
            settings = replace(settings, velocity_scale=layout.read_velocity_scale(settings.fps))
        renderer = settings.renderer or ("liquid" if source.get_statistics().is_liquid else "unlit")
        # An emitter's first frame is often empty, so a short shot's last frame is a keyframe too.
        default_spacing = min(PARTICLE_KEYFRAME_SPACING, max(len(frames) - 1, 1))
        spacing, smoothing = settings.keyframe_spacing or default_spacing, settings.smoothing or 0
        settings = replace(settings, renderer=renderer, up=settings.up or layout.map_up_axis(first.up_axis or "y"))
    elif is_mesh:
        source = MeshSource(frames, numbers, fields, notify, first.path, MESH_NAME, layout=layout).measure_meshes()
        spacing, smoothing = settings.keyframe_spacing or 1, settings.smoothing or 0
        if settings.velocity_scale is None and (points := first.read_points()) and "v" in points.attributes:
            settings = replace(settings, velocity_scale=layout.read_velocity_scale(settings.fps, is_mesh=True))
    else:
        file_openers = {number: partial(open_cache, path) for number, path in paths.items()} or openers
        conventions = infer_conventions(settings, layout, first, numbers[first_index], file_openers, notify)
        smoke_renderer: RendererName = "lit" if has_motifs else _get_default_volume_renderer(settings)
        renderer = settings.renderer or ("fire" if conventions.is_fire else smoke_renderer)
        settings, spacing = replace(settings, renderer=renderer, up=conventions.up), settings.keyframe_spacing or 1
        source = (LevelSetSource if is_surface else VolumeSource)(
            frames,
            numbers,
            fields,
            notify,
            first.path,
            conventions.grid_name,
            layout=layout,
            velocity_scale=conventions.velocity_scale,
        )
        if conventions.is_velocity_scale_stated and settings.velocity_scale is None:
            settings = replace(settings, velocity_scale=conventions.velocity_scale)
        header_first = layout.assemble_frame(first, numbers[first_index])
        check_shot_grids(header_first, assemble_openers(layout, file_openers), conventions.grid_name, fields)
        smoothing = (
            _get_default_smoothing(settings, source, has_motifs) if settings.smoothing is None else settings.smoothing
        )
        if settings.method == "network" and not (has_motifs or smoothing or spacing > 1 or settings.paint_over):
            source = replace(source, fields=replace(fields, needs_motion=False))
        elif settings.method == "network" and settings.smoothing is None and smoothing:
            settings = replace(settings, smoothing=smoothing)
    cone = get_cone(replace(settings, camera="front") if camera_tracks else settings, is_surface)
    settings = replace(settings, max_gain=get_max_gain(settings))
    settings = replace(settings, cone=cone, camera=settings.camera or (None if camera_tracks else "front"))

    temporal = TemporalSettings(
        fps=settings.fps,
        frame_seconds=frame_step / settings.fps,
        keyframe_spacing=spacing,
        smoothing=smoothing,
        travel=settings.travel,
        has_memory=settings.method != "network" or has_motifs,
    )
    resolved = resolve_settings(settings, has_particles, temporal)
    render = replace(resolved.render, camera_tracks=tuple(each.align_up_axis(settings.up) for each in camera_tracks))
    return Shot(source, replace(resolved, fields=source.fields, render=render))


def build_keyframe_graph(shot: Shot) -> KeyframeGraph:
    settings, has_particles = shot.settings, shot.source.has_particles
    has_points = has_particles or isinstance(shot.source, MeshSource)
    graph_class = KeyframeGraph if settings.temporal.has_memory else IndependentKeyframeGraph
    return (BSplineKeyframeGraph if has_particles else graph_class)(
        len(shot.source),
        settings.temporal.keyframe_spacing,
        settings.temporal.smoothing,
        # The velocity of a displaced particle comes from its edits in the adjacent frames.
        frame_radius=int(has_points and "position" in settings.fields.attributes),
        is_solved=settings.objective.has_style and not settings.controls.is_identity,
    )


def open_painted_frames(shot: Shot) -> dict[int, list[Shot]]:
    """Open each painted frame alone, by index, as `preview` does. One beyond a gap in the files is left out.

    A frame is opened once for each renderer whose preview may have been painted on, the shot's own first.
    """
    source, painted = shot.source, {}
    view = Settings(**{name: shot.settings.values[name] for name in (*VIEW_SETTINGS, "velocity")})
    other_renderers: dict[str, list[RendererName]] = {"lit": ["unlit"], "unlit": ["lit"]}
    views = [view, *(replace(view, renderer=name) for name in other_renderers.get(shot.settings.render.renderer, []))]
    for index, number in enumerate(source.numbers):
        if number in shot.settings.paintings:
            source.validate_frame(index)
            try:
                opener = source.file_openers[index]
                paths = {number: opener().path} if number in source.layout.domain_paths else {}
                painted[index] = [open_shot({number: opener}, each, source.notify, paths=paths) for each in views]
            except CacheError as error:
                cause = f"frame {number} has no preview to paint on: {error.cause}"
                raise SettingsError("paint_over", cause, "Paint on another frame") from error
    return painted


def _get_default_volume_renderer(settings: Settings) -> RendererName:
    """A plug-in's loss expects opacity."""
    can_carve = carves_relief(replace(settings, renderer="lit"))
    return "lit" if can_carve and not settings.loss else "unlit"


def _get_default_smoothing(settings: Settings, source: VolumeSource, has_motifs: bool) -> float:
    if has_motifs:
        return MOTIF_SMOOTHING
    if settings.method == "network":
        # A U-net has no memory, so blending steadies it. Estimating the motion would take longer than inference.
        return MODEL_SMOOTHING if settings.model and len(source) > 1 and source.has_velocity else 0
    # A pattern made for one view extends along the whole ray, so shear smears it and blending would blur it.
    smoothing = RELIEF_SMOOTHING if carves_relief(settings) else min(get_cone(settings) / 40, 0.5)
    return smoothing + (0 if source.has_velocity else ESTIMATED_MOTION_SMOOTHING)


def _inherit_model_settings(settings: Settings, trained: Settings) -> Settings:
    values: dict[str, Any] = {name: getattr(trained, name) for name in INHERITED_FROM_MODEL}
    reach = trained.reach * settings.upres * max(settings.detail / STYLE_WIDTH_CELLS, 1)
    values["reach"] = min(reach, SPECS["reach"].high)
    return replace(settings, **{name: values[name] for name in values if getattr(settings, name) == DEFAULTS[name]})


def find_first_nonempty_frame(frames: list[Callable[[], FrameData]], settings: Settings) -> tuple[int, FrameData, bool]:
    """Return its index, the frame, and whether its particles are stylized. Beside smoke, --group selects them.

    Polygons count only in a shot with nothing else, or where --grid selects them.
    """
    first_with_grids = first_with_mesh = None
    for index, frame in enumerate(open_frame() for open_frame in frames):
        if settings.grid == MESH_NAME and len(read_triangles(frame)):
            return index, frame, False
        if frame.grids and (settings.grid is not None or (list_fog_names(frame) and not settings.group)):
            return index, frame, False
        if frame.points_read_only_reason:
            cause, _, remedy = frame.points_read_only_reason.partition("; ")
            raise CacheError(frame.path, f"its particles cannot be edited: {cause}", remedy[:1].upper() + remedy[1:])
        if (points := frame.read_points()) and get_free_particle_mask(points).any():
            return index, frame, True
        first_with_grids = first_with_grids or ((index, frame) if frame.grids else None)
        first_with_mesh = first_with_mesh or ((index, frame) if len(read_triangles(frame)) else None)
    if first := first_with_grids or first_with_mesh:
        return *first, False
    cause = "it holds no volumes, no polygons and no free particles; packed pieces are never moved"
    raise CacheError(frames[0]().path, cause, "Export the smoke's density, the particles or unpacked polygons")
