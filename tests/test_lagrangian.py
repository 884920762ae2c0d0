"""The Lagrangian method on particles in memory."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial import KDTree

import particle_fixtures
import volume_fixtures
from particle_fixtures import FPS, LOOK, QUICK, make_dust, make_shot, make_slab, sort_by_id
from vfx_stylize import SettingsError, stylize
from vfx_stylize.methods import lagrangian
from vfx_stylize.sources.style_image import Style
from vfx_stylize.temporal.keyframes import BSplineKeyframeGraph


@pytest.fixture(scope="module")
def liquid():
    source = make_shot(make_slab(), 10, shuffled=True)
    return source, stylize(source, **LOOK, steps=10, keyframe_spacing=4)


def measure_dust_style_ratio(source, result, weights=None):
    source_image = particle_fixtures.render_column_image(source)
    extinction = 1.3 / np.quantile(source_image[source_image > 0.02 * source_image.max()], 0.9)
    images = (
        1 - np.exp(-extinction * each)
        for each in (source_image, particle_fixtures.render_column_image(result, weights))
    )
    return volume_fixtures.measure_image_style_ratio(*images)


def test_a_liquid_surface_is_deformed_but_keeps_its_volume_and_connectivity(liquid):
    for before, after in zip(*(sort_by_id(frames)[::3] for frames in liquid), strict=True):
        initial_roughness = particle_fixtures.measure_surface_roughness(before)
        assert particle_fixtures.measure_surface_roughness(after) > max(0.5, 2 * initial_roughness)
        inside = particle_fixtures.compute_fill(after) > 0.5
        assert inside.sum() == pytest.approx((particle_fixtures.compute_fill(before) > 0.5).sum(), rel=0.03)
        assert np.bincount(ndimage.label(inside)[0][inside]).max() > 0.999 * inside.sum()
        assert np.bincount(ndimage.label(~inside)[0][~inside]).max() > (~inside).sum() - 0.001 * inside.sum()


def test_pressure_limits_the_peak_density(monkeypatch):
    def measure_peak_fill():
        positions = stylize({"P": make_slab()}, **LOOK, steps=10)["P"]
        return np.quantile(particle_fixtures.compute_fill(positions), 0.999)

    with_pressure = measure_peak_fill()
    monkeypatch.setattr(lagrangian, "PRESSURE_RATE", 0)
    assert with_pressure - 1 < 0.6 * (measure_peak_fill() - 1)


def test_offsets_are_smooth_in_time_and_bounded(liquid):
    offsets = sort_by_id(liquid[1]) - sort_by_id(liquid[0])
    assert np.diff(offsets, 2, axis=0).std() < 0.04 * offsets.std()
    assert np.linalg.norm(offsets, axis=2).max() < 4.2


def test_velocity_agrees_with_the_new_paths(liquid):
    offsets, added = (sort_by_id(liquid[1], name) - sort_by_id(liquid[0], name) for name in ("P", "v"))
    assert np.abs(added).max() > 1
    assert np.allclose(added / FPS, np.gradient(offsets, axis=0), atol=1e-4)


@pytest.mark.parametrize("ids", [None, 0, -1, "rows"], ids=str)
def test_particles_with_invalid_ids_are_matched_by_position_and_never_by_row(ids):
    source, notices = make_shot(make_slab((24, 16, 8)), 3, shuffled=True), []
    expected = stylize(source, **QUICK)
    corrupted = [{"P": frame["P"], "v": frame["v"]} for frame in source]
    for frame in corrupted if ids is not None else ():
        frame["id"] = np.arange(len(frame["P"])) if ids == "rows" else np.full(len(frame["P"]), ids)
    actual = stylize(corrupted, **QUICK, on_notice=notices.append)
    assert "Particles are followed by position" in notices
    assert all(np.allclose(a["P"], b["P"], atol=1e-4) for a, b in zip(actual, expected, strict=True))


def test_emitted_particles_take_their_neighbours_offsets_and_deletions_keep_velocity_finite():
    whole, rng = make_shot(make_slab(), 6), np.random.default_rng(1)
    first_frames, end_frames = rng.integers(-20, 4, len(make_slab())), rng.integers(3, 30, len(make_slab()))
    source = [{k: v[(first_frames <= n) & (n < end_frames)] for k, v in frame.items()} for n, frame in enumerate(whole)]
    result = stylize(source, **LOOK, steps=6)
    offsets, new = result[3]["P"] - source[3]["P"], first_frames[source[3]["id"]] > 0
    nearest = KDTree(source[3]["P"][~new]).query(source[3]["P"][new])[1]
    assert (offsets[new] - offsets[~new][nearest]).std() < 0.6 * offsets[new].std()
    assert all(np.isfinite(frame["v"]).all() for frame in result)


def test_empty_frames_outliers_and_nan_pass_through():
    source = make_shot(make_dust(3000), 4)
    source[0] = {name: values[:0] for name, values in source[0].items()}
    source[2]["P"][:2] = [[np.nan, 0, 0], [0, -3e12, 0]]
    result = stylize(source, **QUICK)
    assert result[0]["P"].shape == (0, 3)
    assert np.array_equal(result[2]["P"][:2], source[2]["P"][:2], equal_nan=True)
    assert 0.05 < np.abs(result[2]["P"][2:] - source[2]["P"][2:]).mean() < 4


@pytest.mark.parametrize("count", [1, 2, 30])
@pytest.mark.parametrize("spread", [0, 1])
def test_very_few_particles_give_a_finite_result(count, spread):
    assert np.isfinite(stylize({"P": make_dust(count) * spread}, **QUICK)["P"]).all()


def test_a_frame_subset_equals_the_same_frames_of_the_full_shot():
    source = make_shot(make_dust(2000), 11, shuffled=True)
    options = {"style": "swirls", "cone": 0, "steps": 2, "keyframe_spacing": 1}
    whole, part = stylize(source, **options), stylize(source, **options, frames="6-7")
    assert all(np.array_equal(a[k], b[k]) for a, b in zip(whole[5:7], part, strict=True) for k in ("P", "v"))


def test_dust_is_stylized_by_position_or_by_density(device):
    source = {"P": make_dust()}
    options = LOOK | {"style_size": volume_fixtures.STYLE_SIZE, "steps": 12, "device": device.type}
    moved, weighted = stylize(source, **options), stylize(source, **options, attributes="density")
    assert set(moved) == {"P"}
    assert measure_dust_style_ratio(source["P"], moved["P"]) < 0.6
    assert np.array_equal(weighted["P"], source["P"])
    assert weighted["density"].mean() == pytest.approx(1, abs=1e-3)
    assert measure_dust_style_ratio(source["P"], source["P"], weighted["density"]) < 0.6


def test_a_liquids_density_is_written_as_radii_that_keep_its_volume():
    source = {"P": make_slab(), "pscale": np.full(len(make_slab()), 0.5)}
    radii = stylize(source, **QUICK, attributes="density")["pscale"]
    assert radii.std() > 0.01
    assert (radii**3).mean() == pytest.approx(0.125, rel=1e-3)


def test_colour_matches_the_style_image_and_is_coherent_per_particle():
    source = make_shot(make_dust(), 5, shuffled=True)
    result = stylize(source, style="flames", cone=0, steps=8, attributes="colour")
    assert all(np.array_equal(a["P"], b["P"]) for a, b in zip(source, result, strict=True))
    encoded, expected = sort_by_id(result, "Cd") ** (1 / 2.2), Style.from_path_or_name("flames").rgb.reshape(-1, 3)
    assert encoded[2].mean(0) == pytest.approx(expected.mean(0), abs=0.12)
    assert encoded[2].std(0).sum() > 0.5 * expected.std(0).sum()
    assert np.abs(encoded[3] - encoded[2]).mean() < 0.15 * encoded[2].std(0).mean()


def test_position_density_and_colour_are_returned_as_tensors():
    source = {"P": torch.tensor(make_dust(3000))}
    result = stylize(source, **QUICK, attributes="position,density,color")
    assert all(isinstance(result[name], torch.Tensor) and result[name].std() > 0 for name in ("density", "Cd"))
    assert result["P"].dtype == torch.float64
    assert not torch.equal(result["P"], source["P"])


def test_each_fluid_takes_its_own_style():
    source = {"P": make_slab(), "fluid": (make_slab()[:, 0] > 0).astype(int) + 1}
    styles = {"fluid:1": "flames", "fluid:2": "cells"}
    red, green, _ = stylize(source, style_for=styles, cone=0, steps=6, attributes="colour")["Cd"].T
    assert (red > green)[source["fluid"] == 1].mean() > 0.85
    assert (green > red)[source["fluid"] == 2].mean() > 0.85


def test_unstyled_and_masked_particles_are_unchanged():
    source = {"P": make_slab(), "fluid": (make_slab()[:, 0] > 0).astype(int) + 1}
    for options in ({"style_for": "fluid:2=swirls"}, {"style": "swirls", "mask": "fluid:2"}):
        moved = np.abs(stylize(source, cone=0, steps=3, **options)["P"] - source["P"]).max(1)
        assert not moved[source["fluid"] == 1].any()
        assert moved[source["fluid"] == 2].mean() > 0.1


def test_strength_scales_the_offsets_and_zero_changes_nothing():
    source = {"P": make_slab((20, 16, 6))}
    full, half, none = (stylize(source, **QUICK, strength=strength)["P"] - source["P"] for strength in (1, 0.5, 0))
    assert np.allclose(half, full / 2, atol=1e-6)
    assert full.any()
    assert not none.any()


def test_offsets_are_invariant_to_the_unit_of_length():
    metres, centimetres = (
        stylize({"P": make_slab() * unit}, **QUICK)["P"] / unit - make_slab() for unit in (1 / 64, 64)
    )
    assert np.corrcoef(metres.ravel(), centimetres.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(("start", "renderer"), [(make_slab, "liquid"), (make_dust, "unlit")])
def test_the_renderer_follows_from_how_evenly_the_particles_are_packed(start, renderer):
    notices = []
    stylize({"P": start()}, **LOOK, steps=2, on_notice=notices.append)
    assert any(f"particles for the {renderer} renderer" in notice for notice in notices)


@pytest.mark.parametrize("invalid", [{"method": "transport"}, {"upres": 2}, {"travel": 0}], ids=str)
def test_settings_for_volumes_are_rejected(invalid):
    with pytest.raises(SettingsError, match=f"{next(iter(invalid))}: .*it is for volumes"):
        stylize({"P": make_dust(100)}, **QUICK, **invalid)


@given(st.integers(2, 200), st.integers(1, 8), st.floats(0, 8))
@settings(max_examples=30, deadline=None, derandomize=True)
def test_bspline_weights_sum_to_one_and_every_chain_ends_at_an_anchor(count, spacing, smoothing):
    keyframes = BSplineKeyframeGraph(count, spacing, smoothing)
    for frame in range(count):
        weights = keyframes.get_blend_weights(frame)
        assert sum(weights.values()) == pytest.approx(1)
        assert all(0 <= key < count and key % spacing == 0 and weight > 0 for key, weight in weights.items())
    for keyframe in range(0, count, spacing):
        weights = keyframes.get_dependencies(keyframe)
        assert keyframes.is_anchor(keyframe) == (not weights)
        assert all(key == keyframe - spacing or (keyframes.is_anchor(key) and key < count) for key in weights)
