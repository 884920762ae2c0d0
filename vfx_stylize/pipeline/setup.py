"""Choosing a shot's domain and method. Each is imported only when chosen, which shortens a task's start-up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vfx_stylize.domains.domain import Domain
from vfx_stylize.domains.statistics import MIN_DECAL_SILHOUETTE, ShotStatistics, measure_network_space
from vfx_stylize.domains.transfer import TransferredOffsets
from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.device import describe_device, use_device
from vfx_stylize.methods.edit import compute_mean_colours
from vfx_stylize.methods.method import Method, compute_log_gain_range
from vfx_stylize.pipeline.inputs.solved_shot import SolvedShot
from vfx_stylize.pipeline.resolve import open_painted_frames
from vfx_stylize.progress import ProgressReporter, Report
from vfx_stylize.resolved_settings import SolverSettings
from vfx_stylize.sources.mesh_source import MeshSource
from vfx_stylize.sources.model_file import ModelFile
from vfx_stylize.sources.source import Shot
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.volume_source import VolumeSource
from vfx_stylize.temporal.frame_cache import FrameCache

MIN_MODEL_STYLE_VOXELS = 48


@contextmanager
def open_domain(shot: Shot, reporter: ProgressReporter) -> Iterator[Domain]:
    """Yield the shot's domain on its device, with the run's frame cache, which is freed on exit."""
    settings, cache = shot.settings, FrameCache()
    with use_device(settings.device, settings.thread_count) as device, torch.inference_mode(False), torch.no_grad():
        reporter.notify(f"Running on {describe_device(device)}")
        try:
            yield _get_domain_class(shot)(shot, cache, device)
        finally:
            cache.clear()


def start_report(domain: Domain) -> Report:
    source, settings = domain.shot.source, domain.settings
    return Report(
        device=str(domain.device),
        grid=None if source.has_particles else source.grid_name,
        up=settings.render.up,
        method=settings.solver.method,
        renderer=settings.render.renderer,
    )


def prepare_domain(
    domain: Domain, statistics: ShotStatistics, styles: Sequence[Style | None], report: Report
) -> Report:
    """Make `domain` ready to solve, announce the measured defaults, and return `report` with them."""
    source, settings = domain.shot.source, domain.settings
    optimises_colour = settings.objective.has_style and settings.solver.method != "network"
    optimises_colour &= "colour" in settings.fields.attributes
    domain.prepare(statistics, compute_mean_colours(styles).to(domain.device) if optimises_colour else None)
    if settings.paintings:
        from vfx_stylize.paint.paint_over import create_paint_over

        domain.paint_over = create_paint_over(domain, open_painted_frames(domain.shot))
    if settings.edit_from:
        domain.paint_over = TransferredOffsets(domain, SolvedShot(settings.edit_from).read_offsets)

    velocity_scale = domain.world_per_unit and domain.world_per_unit / settings.temporal.frame_seconds
    if velocity_scale is not None:
        scale = settings.overrides.velocity_scale
        is_stated = isinstance(source, VolumeSource) and scale == source.velocity_scale != 1
        is_stated |= source.has_particles and scale == source.layout.read_velocity_scale(settings.temporal.fps)
        origin = (
            "fitted; --velocity-scale overrides it" if scale is None else "the producer's" if is_stated else "given"
        )
        source.notify(f"Velocity scale {velocity_scale:.3g} at {settings.temporal.fps:g} fps ({origin})")
    subject = f"particles for the {report.renderer} renderer" if source.has_particles else repr(source.grid_name)
    voxels_per_cell = round(statistics.cell_size / statistics.voxel_size)
    cells = f", on cells of {voxels_per_cell} voxels" if voxels_per_cell > 1 and not source.has_particles else ""
    sizes = f"extinction {statistics.extinction:.4g} and style size {statistics.style_size:.4g}"
    source.notify(f"Stylizing {subject} with {report.up} up, {sizes}{cells}")
    return replace(
        report,
        velocity_scale=velocity_scale,
        extinction=statistics.extinction,
        style_size=statistics.style_size,
        cell_size=statistics.cell_size,
    )


def create_method(domain: Domain, styles: Sequence[Style | None], on_steps: Callable[[int], None]) -> Method:
    solver = domain.settings.solver
    if solver.method == "network":
        return _create_network_method(domain, styles, on_steps)
    # Relief is solved in grey. Its colour comes from the decals, or else from a second solve.
    shape_solver = replace(solver, attributes=solver.attributes - {"colour"})
    if any(styles) and _fits_decals(domain):
        return _create_decal_method(domain, shape_solver, styles, on_steps)
    if not (solver.carves_relief and "colour" in solver.attributes):
        return _create_optimiser(domain, solver, styles, on_steps)
    from vfx_stylize.methods.coloured_relief import ColouredReliefMethod

    colour_solver = replace(solver, attributes=frozenset({"colour"}), carves_relief=False)
    return ColouredReliefMethod(
        shape_method=_create_optimiser(domain, shape_solver, styles, on_steps),
        colour_method=_create_optimiser(domain, colour_solver, styles, lambda _: None),
    )


def _get_domain_class(shot: Shot) -> type[Domain]:
    if shot.source.has_particles:
        from vfx_stylize.domains.particles import ParticleDomain

        return ParticleDomain
    if isinstance(shot.source, MeshSource):
        from vfx_stylize.domains.meshes import MeshDomain

        return MeshDomain
    if shot.source.is_surface:
        from vfx_stylize.domains.surfaces import LevelSetDomain

        return LevelSetDomain
    from vfx_stylize.domains.volumes import TracerDomain, VolumeDomain

    return TracerDomain if shot.settings.solver.method == "lagrangian" else VolumeDomain


def _create_optimiser(
    domain: Domain, solver: SolverSettings, styles: Sequence[Style | None], on_steps: Callable[[int], None]
) -> Method:
    from vfx_stylize.losses.feature_network import FeatureNetwork
    from vfx_stylize.losses.objective import Objective
    from vfx_stylize.methods.transport import TransportMethod
    from vfx_stylize.methods.views import ViewSampler
    from vfx_stylize.render.factory import sample_lightings
    from vfx_stylize.render.unlit import AlbedoRenderer
    from vfx_stylize.sources.weights import load_weights

    settings, statistics = domain.settings, domain.statistics
    has_colour = "colour" in solver.attributes
    # The Lagrangian method's extra constraints already cost it style, so it gets the exact gradient.
    low_rank = solver.method == "transport" and solver.quality == "standard"
    low_rank &= not has_colour and settings.objective.uses_only_gram
    network = FeatureNetwork(load_weights(settings.objective.weights_directory), domain.device, low_rank=low_rank)
    objective = Objective(styles, settings.objective, network, statistics.style_size_curve, has_colour)
    # With the shape fixed, colour that compensated for thin smoke and shadows would be right in only one render.
    is_albedo = solver.attributes == {"colour"} and not settings.render.custom_renderer
    renderer = AlbedoRenderer(statistics.extinction) if is_albedo else statistics.create_renderer(settings.render)
    lightings = partial(sample_lightings, settings.render, statistics.camera, statistics.extinction, solver.cone)
    is_relit = solver.carves_relief or (domain.shot.source.is_surface and not settings.render.custom_renderer)
    sampler = ViewSampler(
        objective=objective,
        renderer=renderer,
        renderer_name=settings.render.renderer,
        rig=statistics.rig,
        cone=solver.cone,
        cell_size=statistics.cell_size,
        extinction=statistics.extinction,
        sample_lightings=lightings if is_relit else None,
    )
    if domain.shot.source.has_particles:
        from vfx_stylize.methods.lagrangian import LagrangianMethod

        return LagrangianMethod(sampler, solver, on_steps)
    if domain.shot.source.is_surface:
        from vfx_stylize.methods.embossing import HeightOptimiser

        return HeightOptimiser(sampler, solver, on_steps)
    return TransportMethod(sampler, solver, on_steps, domain.default_colours)


def _fits_decals(domain: Domain) -> bool:
    """Decals are cut from an image, lie flat and are carved by the gain. Other solves need the optimiser alone."""
    solver, objective, statistics = domain.settings.solver, domain.settings.objective, domain.statistics
    can_carve = solver.carves_relief and solver.method == "transport" and compute_log_gain_range(solver)[1] > 0
    has_other_terms = not objective.uses_only_gram or objective.smoothness or objective.plugin_losses
    is_wide = statistics.silhouette_size >= MIN_DECAL_SILHOUETTE * statistics.style_size
    if can_carve and not (is_wide or has_other_terms):
        size = statistics.silhouette_size / MIN_DECAL_SILHOUETTE
        domain.shot.source.notify(f"Whole motifs need a --style-size under {size:.3g}, so the slower optimiser is used")
    return (domain.shot.source.is_surface or (can_carve and is_wide)) and not has_other_terms


def _create_decal_method(
    domain: Domain, solver: SolverSettings, styles: Sequence[Style | None], on_steps: Callable[[int], None]
) -> Method:
    from vfx_stylize.decals.motifs import DECAL_RADIUS_FRACTION, MotifAtlas
    from vfx_stylize.methods.carving import CarvingMethod
    from vfx_stylize.methods.decal_layout import DecalLayout
    from vfx_stylize.methods.embossing import EmbossingMethod
    from vfx_stylize.methods.motif_network import MotifNetwork
    from vfx_stylize.methods.views import MAX_DIRECTED_CONE

    settings, statistics = domain.settings, domain.statistics
    # A few steps improve the look only where they share a view or a light. All round, they add flicker and no style.
    is_directed = not domain.shot.source.is_surface and (solver.cone <= MAX_DIRECTED_CONE or settings.render.lights)
    is_refined = solver.quality != "draft" and (is_directed or solver.step_count or solver.quality == "final")
    radius = DECAL_RADIUS_FRACTION * min(statistics.style_size_curve.values)
    atlases = [MotifAtlas.from_style(style, statistics.cell_size / radius) if style else None for style in styles]
    arguments: dict[str, Any] = {
        "layout": DecalLayout.from_settings(settings, statistics.rig, statistics.style_size_curve),
        "contrast": settings.objective.contrast,
        "settings": solver,
        "optimiser": _create_optimiser(domain, solver, styles, on_steps) if is_refined else None,
        "on_steps": on_steps,
    }
    if domain.shot.source.is_surface:
        return EmbossingMethod(motifs=atlases, **arguments)
    networks = [MotifNetwork(atlas, domain.device) if atlas else None for atlas in atlases]
    return CarvingMethod(motifs=networks, **arguments)


def _create_network_method(domain: Domain, styles: Sequence[Style | None], on_steps: Callable[[int], None]) -> Method:
    from vfx_stylize.methods.decal_layout import DecalLayout
    from vfx_stylize.methods.network import NetworkMethod
    from vfx_stylize.methods.stylizer import Stylizer

    source, settings, statistics, colourise = domain.shot.source, domain.settings, domain.statistics, None
    model = ModelFile.from_path_or_name(settings.solver.model) if settings.solver.model else None
    min_style_size = MIN_MODEL_STYLE_VOXELS * statistics.voxel_size / settings.fields.upres
    if model and min(statistics.style_size_curve.values) < min_style_size:
        cause = f"a model's motifs need {MIN_MODEL_STYLE_VOXELS} voxels across it, and {source.path} has fewer"
        raise SettingsError("style_size", cause, "Raise it, or --upres")
    if style := styles[0]:
        from vfx_stylize.methods.colour_network import create_colouriser

        sizes = {"style_size": statistics.style_size, "extinction": statistics.extinction}
        colourise = create_colouriser(style, **sizes, seed=settings.solver.seed, device=domain.device)
    layout = DecalLayout.from_settings(settings, statistics.rig, statistics.style_size_curve)
    return NetworkMethod(
        stylizer=Stylizer.from_file(model, domain.device) if model else None,
        layout=replace(layout, cone=model.training_settings.cone) if model else layout,
        trained_max_displacement=model.settings.reach if model else 0,
        colourise=colourise,
        space=measure_network_space(source, statistics) if model and model.training_settings.width else None,
        settings=settings.solver,
        on_steps=on_steps,
    )
