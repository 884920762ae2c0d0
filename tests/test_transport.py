"""The transport method on a single frame."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import volume_fixtures
from vfx_stylize import Volume, stylize
from vfx_stylize.domains import volumes
from vfx_stylize.kernels.stencil import compute_divergence
from volume_fixtures import LOOK, QUICK, make_density, measure_style_ratio, render_image


@cache
def stylize_frame(**overrides):
    return stylize(make_density(), **(LOOK | {"steps": 16} | overrides))


def capture_edit(monkeypatch, **overrides):
    edits, apply_volume_edit = [], volumes.apply_volume_edit
    monkeypatch.setattr(
        volumes,
        "apply_volume_edit",
        lambda frame, edit, *rest: edits.append(edit) or apply_volume_edit(frame, edit, *rest),
    )
    stylize(make_density(), **(LOOK | {"steps": 5} | overrides))
    monkeypatch.undo()
    return edits[0]


@pytest.mark.parametrize("overrides", [{}, {"mode": "displace"}, {"mode": "gain"}, {"fov": 30}], ids=str)
def test_style_loss_falls_and_mass_is_conserved(overrides, device):
    result = stylize_frame(device=device.type, **overrides)
    assert measure_style_ratio(make_density(), result) < 0.55
    assert result.sum() == pytest.approx(make_density().sum(), rel=1e-4)
    assert result.min() >= 0


def test_a_cone_reduces_style_loss_off_axis():
    one_view, cone = stylize_frame(cone=0), stylize_frame(device="cpu")
    assert measure_style_ratio(make_density(), one_view) < measure_style_ratio(make_density(), cone)
    assert measure_style_ratio(make_density(), cone, yaw=15) < 0.8 * measure_style_ratio(
        make_density(), one_view, yaw=15
    )


def test_style_loss_is_lowest_from_the_camera():
    from_the_side = stylize_frame(camera="right", cone=0)
    rotated = [np.ascontiguousarray(np.rot90(each, 1, (0, 2))) for each in (make_density(), from_the_side)]
    assert measure_style_ratio(*rotated) < 0.5 * measure_style_ratio(make_density(), from_the_side)


def test_the_result_is_connected_and_stays_near_the_source():
    result = stylize_frame(device="cpu")
    assert ndimage.label(render_image(result) > 0.05, np.ones((3, 3)))[1] == 1
    labels, _ = ndimage.label(result > 0.05, np.ones((3, 3, 3)))
    assert (np.bincount(labels.ravel()) < 9).sum() <= 1
    assert not result[ndimage.maximum_filter(make_density(), 5) == 0].any()


def test_gain_mode_leaves_empty_voxels_empty():
    ratio = stylize_frame(device="cpu", mode="gain")[make_density() > 0] / make_density()[make_density() > 0]
    assert ((stylize_frame(device="cpu", mode="gain") > 0) == (make_density() > 0)).all()
    assert 4 < ratio.max() / ratio.min() <= 3.5**3 * 1.001


def test_displacement_is_bounded_by_the_reach(monkeypatch):
    values = capture_edit(monkeypatch, reach=1.5, mode="displace").values
    assert 1.4 < values[:, :3].norm(dim=1).max() <= 1.5001
    assert not values[:, 3].any()


def test_the_divergence_setting_scales_the_displacements_divergence(monkeypatch):
    relative_divergences = []
    for amount in (0, 0.5, 1):
        edit = capture_edit(monkeypatch, divergence=amount)
        displacements = edit.values[:, :3]
        relative_divergences.append(float(compute_divergence(displacements, edit.cells).norm() / displacements.norm()))
        assert displacements.norm(dim=1).max() > 1
    assert relative_divergences[0] < 0.5 * relative_divergences[1] < 0.45 * relative_divergences[2]
    assert relative_divergences[0] < 0.15 * relative_divergences[2]


def test_strength_scales_the_change_down_to_zero():
    changes = [
        np.abs(stylize(make_density(), **QUICK, strength=strength) - make_density()).sum() for strength in (0, 0.3, 1)
    ]
    assert changes[0] == 0 < changes[1] < 0.5 * changes[2]


def test_results_are_deterministic_per_seed():
    first, again, other = (stylize(make_density(), **QUICK, cone=0, seed=seed, device="cpu") for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.abs(first - other).sum() > 0.05 * first.sum()


@pytest.mark.parametrize(("scale", "voxel_size"), [(0.02, 1.0), (100, 0.001), (1e-6, 50.0)])
def test_defaults_are_invariant_to_density_scale_and_voxel_size(scale, voxel_size):
    reference = stylize(make_density(), style="swirls", renderer="unlit", steps=6, voxel_size=0.1)
    result = stylize(make_density() * scale, style="swirls", renderer="unlit", steps=6, voxel_size=voxel_size) / scale
    assert measure_style_ratio(make_density(), result) == pytest.approx(
        measure_style_ratio(make_density(), reference), rel=0.15
    )
    assert measure_style_ratio(make_density(), result) < 0.6


def test_results_are_invariant_to_translation():
    at_origin, far_away = (
        Volume.from_dense(make_density(), first_index=first) for first in ((0, 0, 0), (-81_920, 4096, 808))
    )
    first, second = (stylize(each, **LOOK, steps=4, cone=0, device="cpu").to_dense() for each in (at_origin, far_away))
    assert np.abs(first - second).sum() < 0.02 * first.sum()


def test_a_fine_cache_is_solved_on_coarser_cells_and_keeps_its_own_resolution():
    fine = ndimage.zoom(make_density(), 3, order=1, grid_mode=True, mode="grid-constant")
    notices = []
    result = stylize(fine, **LOOK, steps=8, detail=96, voxel_size=1 / 3, on_notice=notices.append)
    assert "cells of 3 voxel" in notices[-1]
    assert result.sum() == pytest.approx(fine.sum(), rel=1e-4)
    coarse = result.reshape([n for side in volume_fixtures.SHAPE for n in (side, 3)]).mean((1, 3, 5))
    assert measure_style_ratio(make_density(), coarse) < 0.7


@given(st.integers(0, 999), st.tuples(*[st.integers(1, 14)] * 3), st.floats(0, 1), st.floats(0.1, 2))
@settings(max_examples=12, deadline=None, derandomize=True)
def test_any_density_gives_a_finite_non_negative_result_of_equal_mass(seed, shape, fill, strength):
    rng = np.random.default_rng(seed)
    density = (rng.lognormal(0, 3, shape) * (rng.random(shape) < fill)).astype(np.float32)
    before = density.copy()
    result = stylize(density, style="billows", steps=2, strength=strength)
    assert np.array_equal(density, before)
    assert np.isfinite(result).all()
    assert result.min() >= 0
    assert result.sum() == pytest.approx(density.sum(), rel=1e-3)


def test_results_have_the_type_of_the_input():
    tensor = stylize(torch.tensor(make_density()).double(), **QUICK)
    assert (tensor.dtype, tuple(tensor.shape)) == (torch.float64, volume_fixtures.SHAPE)
    with torch.inference_mode():
        frames = stylize([{"density": Volume.from_dense(make_density()), "rest": make_density()}], **QUICK)
    assert isinstance(frames[0]["density"], Volume)
    assert np.array_equal(frames[0]["rest"], make_density())
    assert np.allclose(
        stylize(np.asfortranarray(make_density()), **QUICK, device="cpu"),
        stylize(make_density(), **QUICK, device="cpu"),
    )
