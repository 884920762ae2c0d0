"""The objective for lit smoke: its defaults, its terms, and its result in a path tracer."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import vfx_stylize
from benchmarks.yardstick.scores import KEY_LIGHT, score_traced_frame
from benchmarks.yardstick.style import StyleDistance
from benchmarks.yardstick.tracer import Lighting
from vfx_stylize import Settings, Volume
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.methods.relief import MIN_LIGHT_COSINE, MIN_WEIGHT, ReliefLighting
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.pipeline.resolve import open_shot
from vfx_stylize.render import lit
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.factory import sample_lightings
from vfx_stylize.render.renderer import Medium
from vfx_stylize.sources.memory_frame import MemoryFrame
from volume_fixtures import make_density

EXTINCTION = 1.0


def create_lighting(**settings):
    """Return the lighting of a ball of radius 24 around the origin, for 64x64 images."""
    ball = (25 - np.linalg.norm(np.indices((56, 56, 56)) - 28, axis=0)).clip(0, 1)
    field = DensityField.from_volumes([Volume.from_dense(ball, first_index=(-28,) * 3)], 1, 1, torch.device("cpu"))
    lightings = partial(sample_lightings, resolve_settings(Settings(**settings)).render, Camera(), EXTINCTION, 180)
    return ReliefLighting(lightings, Medium(field.cells, field.density), (64, 64), 1, seed=0)


def make_viewport(yaw=0):
    return Viewport(Camera().rotate_yaw_pitch(yaw, 0), 1.0, -32, -32, 64, 64)


@pytest.mark.parametrize(
    ("settings", "renderer", "cone"),
    [
        ({"style": "swirls"}, "lit", 180),
        ({"pattern": "net", "method": "lagrangian"}, "lit", 180),
        ({"style": "swirls", "camera": "front"}, "lit", 20),
        ({"style": "swirls", "cone": 0}, "lit", 0),
        ({"style": "swirls", "renderer": "unlit"}, "unlit", 20),
        ({"style": "swirls", "attributes": "colour"}, "unlit", 20),
        ({"style": "swirls", "attributes": "density,colour"}, "lit", 180),
        ({"style": "swirls", "paint_over": "1=paint.png"}, "lit", 180),
        ({}, "lit", 180),
    ],
    ids=str,
)
def test_default_renderer_and_cone(settings, renderer, cone):
    frame = MemoryFrame(Path("frame"), make_density(), 1.0)
    resolved = open_shot({1: lambda: frame}, Settings(**settings), print).settings
    assert (resolved.render.renderer, resolved.solver.cone) == (renderer, cone)
    assert resolved.solver.carves_relief == (renderer == "lit")
    assert (resolved.values["renderer"], resolved.values["cone"]) == (renderer, cone)


def test_each_view_is_lit_from_its_own_side_by_several_lights():
    lighting = create_lighting()
    for yaw in (0, 90, 200):
        viewport = make_viewport(yaw)
        directions = {lighting.prepare_views([viewport]).renderer.lights[0].direction for _ in range(8)}
        assert len(directions) > 1
        assert (-np.array(list(directions)) @ viewport.camera.axes[2] >= MIN_LIGHT_COSINE).all()


def test_lights_stay_near_a_given_direction():
    directions = np.array([each.lights[0].direction for each in create_lighting(light_direction="3,-4,0").renderers])
    angles = np.degrees(np.arccos(directions @ [0.6, -0.8, 0] / np.linalg.norm(directions, axis=1)))
    assert 0 < angles.min() < angles.max() < 30


def test_style_applies_most_where_the_smoke_faces_the_view():
    weights = create_lighting().prepare_views([make_viewport(40)]).style_weights[0, ..., 0]
    assert weights[32, 32] == 1
    assert weights[32, 4] == MIN_WEIGHT < weights[32, 8] < (1 + MIN_WEIGHT) / 2


def test_form_losses_vanish_at_the_source_and_ignore_fine_detail():
    lighting = create_lighting()
    views = lighting.prepare_views([make_viewport()])
    layers = views.render_layers(lighting.source)
    stripes = torch.tensor([[0.8, 1.0], [1.2, 1.0]]).repeat(32, 1)
    darkened_loss = views.compute_form_losses(layers * torch.tensor([0.8, 1.0]))
    assert views.compute_form_losses(layers) < 1e-8
    assert views.compute_form_losses(layers * stripes) < 0.01 * darkened_loss


def test_shading_removal_is_invariant_to_exposure():
    views = create_lighting().prepare_views([make_viewport()])
    bright, dim = (views.remove_shading(views.source_images * scale, 0.4) for scale in (1.0, 0.6))
    assert torch.allclose(bright, dim, atol=1e-4)
    assert bright[0, 32, 32] == pytest.approx(0.4, rel=0.1)


def test_default_look_shows_in_a_path_tracer_from_front_and_back(monkeypatch):
    monkeypatch.setattr(lit, "_SHADOW_RAY_CACHE", cached_cells := {})
    source = torch.from_numpy(make_density())
    result = vfx_stylize.stylize(source, style="swirls", style_size=96, steps=40)
    setups = {"front": [((0.0, 0.0), KEY_LIGHT)], "back": [((170.0, 10.0), Lighting((220.0, 30.0), 11.0, 0.15))]}
    scores, _ = score_traced_frame(source, result, StyleDistance("swirls", width_voxels=96), setups, extinction=40)
    assert max(scores["style_front"], scores["style_back"]) < 0.8
    assert scores["form_error"] < 0.1
    assert not cached_cells


def test_default_result_is_invariant_to_density_scale_and_voxel_size():
    first, second = (
        vfx_stylize.stylize(make_density() * scale, style="swirls", steps=3, voxel_size=voxel_size) / scale
        for scale, voxel_size in ((1, 0.1), (1e-4, 50.0))
    )
    assert np.abs(first - second).sum() < 0.2 * np.abs(first - make_density()).sum()
