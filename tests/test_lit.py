"""Compares the lit renderer's kernels with reference implementations, and its images with Mitsuba's path tracer."""

import gc
import math
import weakref
from dataclasses import replace

import mitsuba as mi
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import march_twins
import twins
from march_twins import SHEARED, assert_matches_reference, build_cells, make_ball, make_random, make_sparse_mask
from vfx_stylize import Volume
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.scattering import (
    ORDINATE_DIRECTIONS,
    BlockLattice,
    OrdinateLattice,
    interpolate_from_blocks,
    propagate_radiance,
    restrict_to_blocks,
)
from vfx_stylize.kernels.shadow import ShadowRays, compute_optical_depth
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.lit import DistantLight, LitRenderer
from vfx_stylize.render.renderer import Medium, encode_gamma

SHAPE = (34, 36, 32)
SUN = DistantLight((-1.0, -0.7, -0.45), 10.0)
VIEWPORT = Viewport(Camera().rotate_yaw_pitch(20, 10), 1.0, -12, -12, 24, 24)


def make_density():
    return make_ball(SHAPE, 7.5, 12, (15.0, 16, 15)) + 0.7 * make_ball(SHAPE, 5, 9, (22.0, 23, 18))


def build_medium(dense, device="cpu"):
    cells, indices = build_cells(dense > 0, device)
    return Medium(cells, dense[indices].to(device))


def check_shadow(direction, linear, device):
    mask, direction = make_sparse_mask(), np.array(direction, float)
    cells, indices = build_cells(mask, device, linear)
    extinction, direction_index = (
        make_random(len(cells)).requires_grad_(),
        np.linalg.solve(cells.world_from_voxel[:3, :3], direction),
    )
    dense, step = (
        torch.zeros(mask.shape).index_put(indices, extinction),
        np.linalg.norm(direction) / np.abs(direction_index).max(),
    )
    actual = compute_optical_depth(extinction.to(device), ShadowRays.from_direction(cells, direction))
    assert_matches_reference(
        actual, march_twins.compute_optical_depth(dense, mask, direction_index, step)[indices], extinction
    )


@pytest.mark.parametrize(
    ("direction", "linear"), [((0, 0, -2), None), ((1, -1, 1), None), ((0.3, -1, 0.5), None), ((0.2, 0.1, 1), SHEARED)]
)
def test_shadows_match_reference(direction, linear, device):
    check_shadow(direction, linear, device)


@given(st.integers(0, 999))
@settings(max_examples=8, deadline=None, derandomize=True)
def test_shadows_match_reference_in_any_direction(seed):
    check_shadow(np.random.default_rng(seed).normal(size=3), SHEARED, "cpu")


@pytest.mark.parametrize("direction", [(-1, -0.8, -0.6), (0.5, 1, 0.25), (0.04, -0.1, 1), (-1, 1, 0)])
def test_gaussian_optical_depth_matches_closed_form(direction, device):
    offsets, unit_direction = twins.make_lattice((36, 38, 37)) - 18, F.normalize(torch.tensor(direction).float(), dim=0)
    dense = torch.exp(-offsets.square().sum(-1) / 32)
    cells, indices = build_cells(dense > 0, device)
    rays, distances = ShadowRays.from_direction(cells, np.array(direction, float)), offsets @ unit_direction
    actual = compute_optical_depth(dense[indices].to(device), rays).cpu() + dense[indices] * rays.step_length / 2
    expected = torch.exp((distances**2 - offsets.square().sum(-1)) / 32) * 4 * math.sqrt(math.tau)
    expected = (expected * torch.special.ndtr(distances / 4))[indices]
    assert (actual - expected).abs().max() < 0.005 * expected.max()


def test_transfers_between_cells_and_blocks_match_reference(device):
    cells, indices = build_cells(make_sparse_mask(), device)
    blocks = BlockLattice.from_cells(cells)
    weights = march_twins.compute_spline_weights(torch.stack(indices, 1), blocks.block_coordinates.cpu())
    fine, coarse = (make_random(2, count).requires_grad_() for count in weights.shape)
    assert_matches_reference(restrict_to_blocks(fine.to(device), blocks), fine @ weights / 64, fine)
    assert_matches_reference(interpolate_from_blocks(coarse.to(device), blocks), coarse @ weights.T, coarse)
    assert_close(restrict_to_blocks(fine.to(device), blocks).sum().cpu() * 64, fine.sum(), rtol=1e-5, atol=0)


def test_radiance_propagation_matches_reference(device):
    coordinates = (make_random(2, 3, 24) > 0.25).nonzero() - 5
    inputs = [
        make_random(rows, len(coordinates), seed=seed).sqrt().requires_grad_() for seed, rows in enumerate((13, 13, 2))
    ]
    lattice = OrdinateLattice.from_coordinates(coordinates.to(device), SHEARED)
    actual = propagate_radiance(*(x.to(device) for x in inputs), lattice)
    assert_matches_reference(actual, march_twins.propagate_radiance(*inputs, coordinates, ORDINATE_DIRECTIONS), inputs)


def render_with_mitsuba(dense, renderer, max_depth, sample_count):
    """Path-trace `dense` on VIEWPORT, with the same transform as `build_medium`."""
    mi.set_variant("scalar_rgb")
    transform, size = mi.ScalarTransform4f, np.array(dense.shape)
    low, (right, up, back) = -(size // 2) - 0.5, VIEWPORT.camera.axes
    centre = (up - right) / 2
    voxels = mi.VolumeGrid(dense.permute(2, 1, 0).contiguous().numpy()[..., None])
    grid = {"type": "gridvolume", "grid": voxels, "to_world": transform().translate(low.tolist()).scale(size.tolist())}
    scene = {
        "type": "scene",
        "integrator": {"type": "volpath", "max_depth": max_depth, "hide_emitters": True},
        "camera": {
            "type": "orthographic",
            "to_world": transform().look_at(list(centre + 60 * back), list(centre), list(up)).scale([12, 12, 1]),
            "film": {"type": "hdrfilm", "width": 3, "height": 3, "rfilter": {"type": "box"}},
        },
        "box": {
            "type": "cube",
            "bsdf": {"type": "null"},
            "to_world": transform().translate(list(low + size / 2)).scale(list(size / 2)),
            "interior": {
                "type": "heterogeneous",
                "albedo": renderer.albedo,
                "scale": renderer.extinction,
                "sigma_t": grid,
            },
        },
    }
    for index, light in enumerate(renderer.lights):
        scene[f"sun{index}"] = {"type": "directional", "direction": light.direction, "irradiance": light.intensity}
    if renderer.sky_radiance:
        scene["sky"] = {"type": "constant", "radiance": renderer.sky_radiance}
    return torch.from_numpy(np.array(mi.render(mi.load_dict(scene), spp=sample_count))[..., 0])


def render_tile_means(dense, renderer):
    """Return the mean radiance of 3x3 tiles, which are large enough to average out the path tracer's noise."""
    return F.avg_pool2d(renderer.render_radiance(build_medium(dense), VIEWPORT)[None, ..., 0], 8)[0]


def test_single_scattering_is_within_two_percent_of_mitsuba():
    renderer = LitRenderer(0.2, 0.8, (SUN,), 0, multiple_scattering=0)
    actual, expected = (
        render_tile_means(make_density(), renderer),
        render_with_mitsuba(make_density(), renderer, 2, 1 << 17),
    )
    assert abs(actual.sum() / expected.sum() - 1) < 0.02
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert (actual - expected).abs().max() < 0.02 * expected.max()


@pytest.mark.parametrize(
    ("renderer", "tolerance"),
    [
        (LitRenderer(0.1, 0.9, (SUN,), 0), 0.05),
        (LitRenderer(0.6, 0.7, (SUN,), 0), 0.05),
        (LitRenderer(0.4, 0.8, (), 1.0), 0.1),
    ],
    ids=["thin", "thick", "sky"],
)
def test_multiple_scattering_is_near_mitsuba(renderer, tolerance):
    actual, expected = (
        render_tile_means(make_density(), renderer),
        render_with_mitsuba(make_density(), renderer, -1, 1 << 14),
    )
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert (
        render_tile_means(make_density(), replace(renderer, multiple_scattering=0)) - expected
    ).norm() > 2 * tolerance * expected.norm()


@pytest.mark.parametrize("has_colour", [False, True])
def test_the_gradient_matches_finite_differences(has_colour, device):
    medium = build_medium(make_density(), device)
    renderer = LitRenderer(0.25, 0.8, (SUN, DistantLight((0.2, 1, 0), 3, (1, 0.5, 0.2))), 0.3)
    inputs = [medium.density, 0.2 + 0.7 * make_random(len(medium.cells), 3).to(device)][: 1 + has_colour]
    weight = make_random(24, 24, 3).to(device)

    def compute_loss(*values):
        return (renderer.render_radiance(Medium(medium.cells, *values), VIEWPORT).double() * weight).sum()

    gradients = torch.autograd.grad(compute_loss(*(x.requires_grad_() for x in inputs)), inputs)
    for index, gradient in enumerate(gradients):
        direction = make_random(*gradient.shape, seed=3).to(device) * inputs[index].detach()
        above, below = (
            compute_loss(*inputs[:index], inputs[index] + h * direction, *inputs[index + 1 :]) for h in (0.01, -0.01)
        )
        assert_close((gradient * direction).sum().double(), (above - below) / 0.02, rtol=2e-3, atol=0)


def test_lights_are_additive_and_channels_are_independent(device):
    medium, second = build_medium(make_density(), device), DistantLight((0.2, 1, 0), 3)
    renderer, tint = LitRenderer(0.4, 0.6, (SUN, second), 0.3), (0.9, 0.6, 0.1)
    parts = [replace(renderer, lights=(light,), sky_radiance=0) for light in (SUN, second)] + [
        replace(renderer, lights=())
    ]
    assert_close(
        renderer.render_radiance(medium, VIEWPORT), sum(part.render_radiance(medium, VIEWPORT) for part in parts)
    )

    tinted = replace(parts[0], lights=(replace(SUN, colour=tint),)).render_radiance(medium, VIEWPORT)
    assert_close(tinted, parts[0].render_radiance(medium, VIEWPORT) * tinted.new_tensor(tint))
    coloured = renderer.render_radiance(
        replace(medium, colour=tinted.new_tensor(tint).expand(len(medium.cells), 3)), VIEWPORT
    )
    greys = torch.cat([replace(renderer, albedo=albedo).render_radiance(medium, VIEWPORT) for albedo in tint], -1)
    assert_close(coloured, greys, atol=1e-3, rtol=0)


def test_image_is_independent_of_world_scale_and_empty_cells():
    dense, renderer = make_density(), LitRenderer(0.5, 0.8, (SUN,), 0.3)
    cells, indices = build_cells(dense >= 0, linear=np.eye(3) / 100)
    small = replace(renderer, extinction=50).render_radiance(
        Medium(cells, dense[indices]), replace(VIEWPORT, pixel_size=0.01)
    )
    assert_close(small, renderer.render_radiance(build_medium(dense), VIEWPORT), atol=3e-3, rtol=0)


@given(st.integers(0, 99), st.sampled_from([0, 1e-3, 1, 300]), st.sampled_from([0.0, 0.5, 1.0]))
@settings(max_examples=12, deadline=None, derandomize=True)
def test_random_density_gives_bounded_image_and_finite_gradients(seed, extinction, albedo):
    cells, _ = build_cells(make_sparse_mask(seed=seed), linear=SHEARED)
    density = (make_random(len(cells), seed=seed) - 0.5).relu().requires_grad_()
    light = DistantLight(tuple(np.random.default_rng(seed).normal(size=3)), 50)
    image = LitRenderer(extinction, albedo, (light,), 1)(Medium(cells, density), VIEWPORT)
    assert image.shape == (24, 24, 1)
    assert 0 <= image.min() <= image.max() <= 1
    assert torch.autograd.grad(image.sum(), density)[0].isfinite().all()


def test_tone_map_is_pure_gamma_at_low_radiance():
    medium, renderer = build_medium(make_density()), LitRenderer(0.3, 0.5, (SUN,), 0.1)
    assert_close(renderer(medium, VIEWPORT), encode_gamma(renderer.render_radiance(medium, VIEWPORT)))


def test_lit_image_is_independent_of_thread_count():
    cells, _ = build_cells(make_sparse_mask((60, 70, 60)))
    density, viewport = make_random(len(cells)).requires_grad_(), Viewport(VIEWPORT.camera, 1.0, -40, -40, 80, 80)

    def render_with_gradient():
        image = LitRenderer(0.1, 0.8, (SUN,), 0.3).render_radiance(Medium(cells, density), viewport)
        return image, *torch.autograd.grad(image, density, make_random(80, 80, 1))

    assert all(map(torch.equal, *march_twins.run_with_thread_counts(render_with_gradient), strict=True))


def test_renderer_caches_are_freed_with_the_cells():
    medium = build_medium(make_density())
    LitRenderer(0.3, 0.5, (SUN,), 0.1)(medium, VIEWPORT)
    cached = weakref.ref(medium.cells.neighbours)
    del medium
    gc.collect()
    assert cached() is None


@pytest.mark.parametrize("count", [0, 1])
def test_zero_or_one_cell_lights_as_many_pixels(count, device):
    cells = Cells.from_volume(Volume.from_dense(torch.full((1, 1, 1), float(count))), 0, device)
    image = LitRenderer(1, 0.5, (SUN,), 0.1)(
        Medium(cells, torch.ones(count, device=device)), replace(VIEWPORT, camera=Camera())
    )
    assert image.shape == (24, 24, 1)
    assert image.count_nonzero() == count


@pytest.mark.parametrize("direction", [(0, 0, 0), (math.nan, 1, 0)])
def test_zero_or_nan_light_direction_is_rejected(direction):
    with pytest.raises(ValueError, match="cannot travel"):
        DistantLight(direction, 1)
