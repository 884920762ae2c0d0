"""Compares the path tracer with Mitsuba and with closed forms, and the default preview with the path-traced one."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

import vfx_stylize
from commands import run_command
from march_twins import SHEARED, build_cells, make_ball, make_random, make_sparse_mask, run_with_thread_counts
from test_lit import SUN, VIEWPORT, build_medium, make_density, render_with_mitsuba
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.lit import DistantLight, LitRenderer
from vfx_stylize.render.path_traced import PathTracedRenderer
from vfx_stylize.render.renderer import Medium, composite_cells


def trace_radiance(scene, medium, viewport=VIEWPORT):
    return PathTracedRenderer(scene).render_radiance(medium, viewport).cpu()


@pytest.mark.parametrize(
    ("scene", "max_depth"),
    [
        (LitRenderer(0.2, 0.8, (SUN,), 0, multiple_scattering=0), 2),
        (LitRenderer(1.0, 0.7, (SUN,), 0), -1),
        (LitRenderer(0.3, 0.9, (DistantLight((0.2, 1, 0), 3),), 0.5), -1),
    ],
    ids=["single", "thick", "sky"],
)
def test_radiance_is_near_mitsuba(scene, max_depth, device):
    radiance = trace_radiance(scene, build_medium(make_density(), device), VIEWPORT.scale_resolution(2))
    actual, expected = (
        F.avg_pool2d(radiance[None, ..., 0], 16)[0],
        render_with_mitsuba(make_density(), scene, max_depth, 1 << 14),
    )
    assert (actual - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("distance", [math.inf, 60, 10])
def test_white_smoke_under_a_sky_has_its_opacity_as_radiance(distance, device):
    """The lattice is sheared and has gaps, and the nearest camera is inside it."""
    mask = make_sparse_mask()
    cells, indices = build_cells(mask, device, SHEARED)
    density = make_ball(mask.shape, 19, 8)[indices].to(device)
    viewport = Viewport(Camera(distance=distance).rotate_yaw_pitch(50, 20), 0.5, -48, -24, 96, 48)
    corners = replace(viewport, left=-48.5, top=-24.5, column_count=97, row_count=49)
    opacity = composite_cells(0.3 * density, torch.ones_like(density)[:, None], cells, corners).cpu()
    expected = F.avg_pool2d(opacity[None, ..., 0], 2, 1)[0]
    actual = trace_radiance(LitRenderer(0.3, 1.0, (), 1.0), Medium(cells, density), viewport)[..., 0]
    assert expected.max() > 0.5
    assert (actual - expected).norm() < 0.04 * expected.norm()


def test_a_colour_replaces_the_albedo_and_a_light_has_a_colour(device):
    medium, tint = build_medium(make_density(), device), torch.tensor([0.9, 0.6, 0.1])
    scene = LitRenderer(0.4, 0.5, (SUN,), 0.3)
    coloured = trace_radiance(scene, replace(medium, colour=tint.to(device).expand(len(medium.cells), 3)))
    for channel, albedo in enumerate(tint.tolist()):
        expected = trace_radiance(replace(scene, albedo=albedo), medium)[..., 0]
        assert (coloured[..., channel] - expected).norm() < 0.03 * expected.norm()
    white, tinted = (
        trace_radiance(LitRenderer(0.4, 0.5, (replace(SUN, colour=colour),), 0), medium)
        for colour in ((1, 1, 1), tint.tolist())
    )
    assert_close(tinted, white * tint)


def test_the_thread_count_changes_nothing_and_empty_smoke_is_black():
    scene, medium = LitRenderer(0.4, 0.7, (SUN,), 0.3), build_medium(make_density())
    assert torch.equal(*run_with_thread_counts(lambda: trace_radiance(scene, medium, VIEWPORT.scale_resolution(2))))
    assert not trace_radiance(scene, replace(medium, density=0 * medium.density)).any()


def make_grooved_shell():
    """Return a ball with a dense shell, a thin interior and deep grooves, as the default look has."""
    shape = (48, 48, 48)
    shell = make_ball(shape, 20) - 0.9 * make_ball(shape, 14)
    pattern = F.interpolate(make_random(1, 1, 8, 8, 8), shape, mode="trilinear")[0, 0]
    return (shell * (30 * (pattern - 0.45)).sigmoid()).numpy()


def test_the_default_preview_of_relief_is_near_the_path_traced_one():
    standard, final, unlit = (
        vfx_stylize.draw(make_grooved_shell(), size=160, **settings).astype(float)
        for settings in ({}, {"quality": "final"}, {"renderer": "unlit"})
    )
    assert 0 < np.linalg.norm(standard - final) < 0.07 * np.linalg.norm(final)
    assert np.linalg.norm(unlit - final) > 0.25 * np.linalg.norm(final)


def test_preview_and_wedge_path_trace_at_final_quality(tmp_path):
    vfx_stylize.write(
        source := tmp_path / "shell.vdb", {"density": vfx_stylize.Volume.from_dense(make_grooved_shell())}
    )
    options = "--output", tmp_path / "image.png", "--size=64"

    def render_image(*arguments):
        run_command(*arguments, *options)
        return np.array(Image.open(tmp_path / "image.png").convert("L"))

    standard, final = render_image("preview", source), render_image("preview", source, "--quality=final")
    wedge = render_image("wedge", source, "--style=swirls", "--vary=strength=0", "--quality=final")
    assert not np.array_equal(standard, final)
    np.testing.assert_array_equal(wedge[: len(final)], final)


@pytest.mark.parametrize("lights", [[], ["0.6,-0.6,-0.5"]])
def test_only_the_default_light_orbits_with_a_turntable(tmp_path, lights):
    ball = vfx_stylize.Volume.from_dense(make_ball((32, 32, 32), 13))
    vfx_stylize.write(source := tmp_path / "ball.vdb", {"density": ball})
    vfx_stylize.preview(source, output=tmp_path / "turn.png", size=32, turntable=2, light_direction=lights)
    sheet = np.array(Image.open(tmp_path / "turn.png").convert("L"), float)
    front, back = (tile[14:].mean() for tile in np.split(sheet, 2, np.argmax(sheet.shape)))
    assert back < 0.8 * front if lights else back == pytest.approx(front, rel=0.1)
