"""Compares the ray march with a reference implementation and the exact integral, and checks its invariants."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import march_twins
import twins
from march_twins import SHEARED, assert_matches_reference, build_cells, make_ball, make_random, make_sparse_mask
from vfx_stylize import Volume
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.renderer import MAX_STEP_LENGTH, composite_cells
from vfx_stylize.render.unlit import compute_column_density, compute_opacity

CPU = torch.device("cpu")


def check_against_reference(viewport, channels, extinction_scale, linear, device, seed=0):
    mask = make_sparse_mask(seed=seed)
    cells, indices = build_cells(mask, device, linear)
    extinction = (make_random(len(cells), seed=seed) - 0.2).relu().mul(extinction_scale).requires_grad_()
    colour = make_random(len(cells), channels, seed=1).requires_grad_()
    dense = [torch.zeros(*mask.shape, *x.shape[1:]).index_put(indices, x) for x in (extinction, colour)]
    direction = np.abs(np.linalg.solve(cells.world_from_voxel[:3, :3], viewport.camera.axes[2]))
    samples_per_cell = (
        2 if viewport.pixel_size < 0.7 or np.linalg.norm(direction / direction.max()) > MAX_STEP_LENGTH else 1
    )
    expected = march_twins.march_rays(*dense, viewport, cells.world_from_voxel, samples_per_cell)
    assert_matches_reference(
        composite_cells(extinction.to(device), colour.to(device), cells, viewport), expected, (extinction, colour)
    )


@pytest.mark.parametrize(
    ("camera", "pixel_size", "channels", "extinction_scale", "linear"),
    [
        (Camera(), 1.0, 1, 0.2, None),
        (Camera().rotate_yaw_pitch(180, 0), 1.0, 2, 3.0, None),
        (Camera().rotate_yaw_pitch(-71, 20), 1.0, 3, 0.2, SHEARED),
        (Camera(distance=40).rotate_yaw_pitch(43, 41), 1.0, 4, 0.5, None),
        (Camera(distance=60).rotate_yaw_pitch(10, -75), 0.5, 1, 2.0, SHEARED),
        (Camera(distance=16).rotate_yaw_pitch(8, 3), 1.0, 3, 0.3, None),
    ],
    ids=["aligned", "opaque from behind", "sheared", "perspective", "close up", "camera inside"],
)
def test_composite_matches_reference(camera, pixel_size, channels, extinction_scale, linear, device):
    check_against_reference(Viewport(camera, pixel_size, -11, -9, 23, 19), channels, extinction_scale, linear, device)


@given(st.integers(0, 99), st.sampled_from([math.inf, 9.0, 50.0]))
@settings(max_examples=8, deadline=None, derandomize=True)
def test_composite_matches_reference_for_random_cameras(seed, distance):
    rng = np.random.default_rng(seed)
    camera = Camera(target=rng.normal(0, 2, 3), distance=distance).rotate_yaw_pitch(*rng.uniform(-180, 180, 2))
    check_against_reference(Viewport(camera, 1.1, -12, -9, 24, 18), 1, 0.3, SHEARED, "cpu", seed)


@pytest.mark.parametrize("pixel_size", [0.5, 1.0, 2.0])
@pytest.mark.parametrize(
    "camera", [Camera(), Camera().rotate_yaw_pitch(33, -20), Camera(distance=60).rotate_yaw_pitch(200, 50)]
)
def test_white_medium_matches_the_unlit_renderer(camera, pixel_size, device):
    dense = make_ball((30, 32, 34), 8, 12)
    cells, indices = build_cells(dense > 0, device)
    density, viewport = dense[indices].to(device), Viewport(camera, pixel_size, -10, -9, 21, 20)
    image = composite_cells(0.1 * density, torch.ones(len(cells), 1, device=device), cells, viewport)[..., 0]
    error = (image - compute_opacity(compute_column_density(density, cells, viewport), 0.1)).abs()
    assert error.max() < 0.02
    assert error.mean() < 0.004


@pytest.mark.parametrize("angles", [(0, 0), (44, 0), (45, 35), (20, 20)])
def test_nearly_opaque_cells_cause_no_banding(angles, device):
    dense = 2 * make_ball((26, 28, 27), 10)
    colour = 0.5 + 0.4 * torch.sin(twins.make_lattice(dense.shape) / 4)
    cells, indices = build_cells(dense > 0, device)
    viewport = Viewport(Camera().rotate_yaw_pitch(*angles), 1.0, -6, -6, 13, 13)
    image = composite_cells(dense[indices].to(device), colour[indices].to(device), cells, viewport).cpu()
    error = (image - march_twins.integrate_rays(dense, colour, viewport, cells.world_from_voxel, 26, 260)).abs()
    assert error.max() < 0.02
    assert error.mean() < 0.006


def test_near_plane_clips_the_volume_around_the_camera(device):
    cells, _ = build_cells(torch.ones(40, 41, 40, dtype=torch.bool), device)
    ones, viewport = torch.ones(len(cells), 1, device=device), Viewport(Camera(distance=13), 1.0, -3, -3, 7, 7)
    tangents = torch.arange(-3, 4) / 13
    expected = -torch.expm1(-0.03 * (20.5 + 0.95 * 13) * (1 + tangents**2 + tangents[:, None] ** 2).sqrt())
    assert_close(composite_cells(0.03 * ones[:, 0], ones, cells, viewport)[..., 0].cpu(), expected)


def test_colour_of_empty_cells_is_ignored(device):
    dense = make_ball((20, 21, 22), 6)
    cells, indices = build_cells(dense >= 0, device)
    extinction, viewport = dense[indices].to(device), Viewport(Camera().rotate_yaw_pitch(30, 15), 1.0, -9, -9, 18, 18)
    images = [
        composite_cells(extinction, torch.where(extinction > 0, 0.5, x)[:, None], cells, viewport) for x in (0, 99)
    ]
    assert torch.equal(*images)


def test_large_pixels_weight_all_cells_equally(device):
    cells, _ = build_cells(make_sparse_mask(), device)
    extinction, viewport = (
        torch.zeros(len(cells), device=device).requires_grad_(),
        Viewport(Camera(), 2.0, -9, -6, 18, 12),
    )
    image = composite_cells(extinction, torch.ones_like(extinction)[:, None], cells, viewport)
    assert_close(torch.autograd.grad(image.sum(), extinction)[0], torch.full_like(extinction, 0.25))


@pytest.mark.parametrize("camera", [Camera().rotate_yaw_pitch(30, 40), Camera(distance=70).rotate_yaw_pitch(30, 40)])
def test_composite_is_independent_of_thread_count(camera):
    cells, _ = build_cells(make_sparse_mask((60, 70, 50)))
    extinction, colour = (0.1 * make_random(len(cells))).requires_grad_(), make_random(len(cells), 3).requires_grad_()

    def render_with_gradients():
        image = composite_cells(extinction, colour, cells, Viewport(camera, 1.0, -40, -50, 80, 100))
        return image, *torch.autograd.grad(image, (extinction, colour), make_random(100, 80, 3))

    assert all(map(torch.equal, *march_twins.run_with_thread_counts(render_with_gradients), strict=True))


def test_bricks_at_large_coordinates_render_independently():
    viewport = Viewport(Camera(target=np.full(3, 2_000_004.0)).rotate_yaw_pitch(20, 10), 1.0, -8, -8, 16, 16)

    def render_bricks(*origins):
        ones = np.ones((len(origins), 8, 8, 8), np.float32)
        cells = Cells.from_volume(Volume(np.array(origins, np.int32) + 2_000_000, ones, ones > 0), 0, CPU)
        return composite_cells(torch.full((len(cells),), 0.1), torch.ones(len(cells), 1), cells, viewport)

    assert render_bricks((0, 0, 0)).max() > 0.5
    assert_close(render_bricks((0, 0, 0), (4000, 8000, 4000)), render_bricks((0, 0, 0)), atol=2e-3, rtol=0)


def test_empty_and_culled_cells_render_black(device):
    viewport = Viewport(Camera(distance=5), 1.0, 0, 0, 6, 4)
    behind = replace(viewport, camera=Camera(target=np.array([0, 0, -99.0]), distance=5))
    for dense, case_viewport in ((torch.zeros(4, 4, 4), viewport), (torch.ones(4, 4, 4), behind)):
        cells = Cells.from_volume(Volume.from_dense(dense), 0, device)
        extinction = torch.ones(len(cells), device=device, requires_grad=True)
        image = composite_cells(extinction, torch.ones(len(cells), 3, device=device), cells, case_viewport)
        assert torch.equal(image.cpu(), torch.zeros(4, 6, 3))
        assert not torch.autograd.grad(image.sum(), extinction)[0].any()
