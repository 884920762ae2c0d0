"""Compares the fire renderer with closed forms and finite differences, and its ramp with a reference implementation."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import march_twins
from march_twins import SHEARED, assert_matches_reference, build_cells, make_ball, make_random, make_sparse_mask
from vfx_stylize.kernels.colour_ramp import sample_colour_ramp
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.fire import DEFAULT_FIRE_RAMP, FireRenderer
from vfx_stylize.render.renderer import Medium

VIEWPORT = Viewport(Camera().rotate_yaw_pitch(25, 10), 1.0, -14, -14, 28, 28)
SINGLE_PIXEL = Viewport(Camera(), 1.0, 0, 0, 1, 1)
RAMP = ((0.0, 0.0, 0.0), (1.0, 0.2, 0.0), (2.0, 1.0, 0.4))


@pytest.mark.parametrize("count", [2, 6])
def test_the_ramp_matches_reference(count, device):
    values, stops = (make_random(500) * 1.4 - 0.2).requires_grad_(), make_random(count, 3, seed=1)
    actual = sample_colour_ramp(values.to(device), stops.to(device))
    assert_matches_reference(actual, march_twins.sample_colour_ramp(values, stops), values)


def test_ramp_with_one_stop_is_constant(device):
    values, stops = torch.tensor([-1, 0.4, 1, 7], device=device), torch.tensor([[1.0, 2, 3]], device=device)
    assert torch.equal(sample_colour_ramp(values, stops), stops.expand(4, 3))


@pytest.mark.parametrize(
    ("temperature", "soot", "colour"), [(None, 0, (1, 0.2, 0)), (0.3, 0, (0.75, 0.15, 0)), (None, 0.07, (1, 0.2, 0))]
)
def test_uniform_slab_matches_closed_form(temperature, soot, colour, device):
    cells, _ = build_cells(torch.ones(5, 6, 30, dtype=torch.bool), device)
    ones = torch.ones(len(cells), device=device)
    medium = Medium(cells, 0.5 * ones, None, temperature and temperature * ones, soot * ones if soot else None)
    expected = torch.tensor(colour) * 0.05 / (0.05 + soot) * -math.expm1(-30 * (0.05 + soot))
    assert_close(FireRenderer(0.1, RAMP, sharpness=0).render_radiance(medium, SINGLE_PIXEL)[0, 0].cpu(), expected)


def test_soot_attenuates_only_the_flame_behind_it(device):
    cells, indices = build_cells(torch.ones(5, 6, 30, dtype=torch.bool), device)
    depth = indices[2].to(device)
    medium, renderer = Medium(cells, 0.8 * ((depth > 10) & (depth < 20))), FireRenderer(0.1)
    unoccluded = renderer.render_radiance(medium, SINGLE_PIXEL)
    assert_close(renderer.render_radiance(replace(medium, soot=0.2 * (depth >= 25)), SINGLE_PIXEL), unoccluded / math.e)
    assert_close(renderer.render_radiance(replace(medium, soot=0.2 * (depth < 5)), SINGLE_PIXEL), unoccluded)


def test_sharpness_narrows_the_outline(device):
    dense = make_ball((44, 45, 46), 11, 20)
    cells, indices = build_cells(dense > 0, device)
    medium, viewport, widths = Medium(cells, dense[indices].to(device)), Viewport(Camera(), 0.25, 0, 0, 96, 1), []
    for sharpness in (0, 0.5, 1, 2):
        line = FireRenderer(0.1, ((1.0, 1.0, 1.0),), sharpness).render_radiance(medium, viewport)[0, :, 0]
        widths.append(int(((line > 0.02 * line.max()) & (line < 0.5 * line.max())).sum()))
    assert widths == sorted(set(widths), reverse=True)
    assert widths[2] < 0.5 * widths[0]


def test_the_gradient_matches_finite_differences(device):
    dense = make_ball((28, 30, 29), 8, 10)
    cells, indices = build_cells(dense > 0, device)
    fields = {
        "density": 0.9 * dense[indices],
        "temperature": 0.1 + 0.8 * make_random(len(cells)),
        "soot": 0.05 * dense[indices],
    }
    fields = {name: values.to(device).requires_grad_() for name, values in fields.items()}
    medium, weight = Medium(cells, **fields), make_random(28, 28, 3).to(device)

    def compute_loss(**changes):
        return (FireRenderer(0.1)(replace(medium, **changes), VIEWPORT).double() * weight).sum()

    for name, values in fields.items():
        direction = make_random(len(cells), seed=2).to(device) * values.detach()
        expected = (
            compute_loss(**{name: values + 0.01 * direction}) - compute_loss(**{name: values - 0.01 * direction})
        ) / 0.02
        assert_close((torch.autograd.grad(compute_loss(), values)[0] @ direction).double(), expected, rtol=3e-3, atol=0)


@given(st.integers(0, 99), st.sampled_from([0, 0.3, 100]), st.sampled_from([0, 0.4, 1, 5]))
@settings(max_examples=12, deadline=None, derandomize=True)
def test_random_fields_give_bounded_image_and_finite_gradients(seed, extinction, sharpness):
    cells, _ = build_cells(make_sparse_mask(seed=seed), linear=SHEARED)
    fields = [(3 * make_random(len(cells), seed=seed + n) - 1.5).relu().requires_grad_() for n in range(3)]
    image = FireRenderer(extinction, sharpness=sharpness)(Medium(cells, fields[0], None, *fields[1:]), VIEWPORT)
    assert image.shape == (28, 28, 3)
    assert 0 <= image.min() <= image.max() <= 1
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(image.sum(), fields))


@pytest.mark.parametrize("ramp", [(), ((1, 0),)])
def test_malformed_ramp_is_rejected(ramp):
    with pytest.raises(ValueError, match="at least one stop"):
        FireRenderer(1, ramp)


def test_default_ramp_increases_in_every_channel():
    assert (torch.tensor(DEFAULT_FIRE_RAMP).diff(dim=0) > 0).all()
