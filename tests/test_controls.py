"""Each control of art direction, by its measured effect."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import twins
from vfx_stylize import CacheError, Settings, SettingsError, Volume, stylize
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.resample import downsample_cells
from vfx_stylize.sources.style_image import Style
from volume_fixtures import (
    FPS,
    LOOK,
    SHAPE,
    get_densities,
    make_density,
    make_shot,
    measure_image_style_ratio,
    measure_ratio_slope,
    measure_style_ratio,
    render_image,
)

FRONT = LOOK | {"cone": 0, "steps": 8}
QUICK = FRONT | {"steps": 3}
X = twins.make_lattice(SHAPE)[..., 0].numpy()


@pytest.fixture(scope="module")
def baseline():
    return stylize(make_density(), **FRONT)


def render_change(result, source=None):
    return render_image(result) - render_image(make_density() if source is None else source)


def compute_correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


@pytest.fixture
def stripes(tmp_path):
    """The path of an image of vertical stripes."""
    row = (128 + 100 * np.sin(np.arange(256) / 2.5)).astype("u1")
    Image.fromarray(row[None].repeat(256, 0)).save(tmp_path / "s.png")
    return str(tmp_path / "s.png")


def measure_orientation(result):
    """Return the dominant line direction at the image's centre, in degrees anticlockwise from vertical."""
    down, right = (gradient[16:-16, 14:-14] for gradient in np.gradient(render_image(result)))
    return np.degrees(np.angle(((right - 1j * down) ** 2).sum())) / 2


@pytest.mark.parametrize("method", ["transport", "lagrangian"])
@pytest.mark.parametrize("mask", ["keep", "keep:0.2..0.8", "P.x:21..22"])
def test_voxels_outside_a_mask_are_unchanged(mask, method):
    source = {"density": make_density(), "keep": (X > 21.5).astype("f4")}
    result = stylize(source, **QUICK, mask=mask, method=method)["density"]
    assert np.array_equal(result[:22], make_density()[:22])
    assert np.abs(render_change(result)[:, 23:]).max() > 0.1
    assert result.sum() == pytest.approx(make_density().sum(), rel=1e-4)


def test_each_style_applies_within_its_mask(stripes):
    wide = np.concatenate([make_density()] * 2)
    source = {"density": wide, "right": (np.indices(wide.shape)[0] >= SHAPE[0]).astype("f4")}
    left, right = np.split(stylize(source, **FRONT, style_for={"right": stripes})["density"], 2)
    assert measure_style_ratio(make_density(), left) < 0.7 * measure_style_ratio(make_density(), right)
    assert measure_style_ratio(make_density(), right, style=stripes) < 0.7 * measure_style_ratio(
        make_density(), left, style=stripes
    )


def test_weights_and_blend_mix_styles(baseline, stripes):
    half, full = (stylize(make_density(), **FRONT, style_for={1: stripes}, blend=blend) for blend in (0.5, 1))
    distances = [measure_style_ratio(make_density(), each, style=stripes) for each in (baseline, half, full)]
    assert distances[0] > 1.1 * distances[1] > 1.21 * distances[2]
    assert np.array_equal(half, stylize(make_density(), **FRONT, style_for={0.5: stripes}))


def test_keys_set_the_strength_of_each_frame():
    source = make_shot(3)
    keyed = get_densities(stylize(source, **QUICK, animate="strength=1:0,3:1"))
    assert np.array_equal(keyed[0], make_density(0))
    assert np.array_equal(keyed[1], stylize(source, **QUICK, strength=0.5)[1]["density"])
    assert np.array_equal(keyed[2], stylize(source, **QUICK)[2]["density"])


def test_keys_change_size_angle_and_blend_through_the_shot(stripes):
    still = [{"density": make_density(), "vel": np.zeros((*SHAPE, 3), "f4")}] * 4
    options = FRONT | {"style": stripes, "steps": 12}
    first, *_, last = get_densities(
        stylize(still, **options | {"style": "cells"}, animate={"style_size": "1:64,3:160"})
    )
    for size, matching, other in ((64, first, last), (160, last, first)):
        ratios = [measure_style_ratio(make_density(), each, style="cells", size=size) for each in (matching, other)]
        assert ratios[0] < min(0.5, ratios[1] / 1.4)
    rotated = get_densities(stylize(still, **options, animate="angle=1:0,3:60"))
    assert [measure_orientation(rotated[0]), measure_orientation(rotated[3])] == pytest.approx([0, 60], abs=15)
    mixed = get_densities(stylize(still, **FRONT, style_for={1: stripes}, animate="blend=1:0,3:1"))
    assert measure_style_ratio(make_density(), mixed[3], style=stripes) < 0.7 * measure_style_ratio(
        make_density(), mixed[0], style=stripes
    )


@pytest.mark.parametrize("angle", [-40, 70])
def test_the_pattern_rotates_by_an_angle_or_along_the_flow(angle, stripes):
    options = FRONT | {"style": stripes}
    assert measure_orientation(stylize(make_density(), **options, angle=angle)) == pytest.approx(angle, abs=10)
    direction = np.array([-np.sin(np.radians(angle)), np.cos(np.radians(angle)), 0], "f4")
    moving = {"density": make_density(), "vel": np.broadcast_to(direction, (*SHAPE, 3))}
    assert measure_orientation(stylize(moving, **options, direction="flow")["density"]) == pytest.approx(angle, abs=12)


@pytest.mark.parametrize("method", ["transport", "lagrangian"])
@pytest.mark.parametrize("travel", [0, 1, 2])
def test_travel_sets_how_fast_the_pattern_moves(travel, method):
    block = np.pad(np.full((36, 40, 12), 0.6, "f4"), [(4, 4), (4, 4), (8, 8)])
    source = [{"density": block, "vel": np.broadcast_to(np.float32([0, 2 * FPS, 0]), (*SHAPE, 3))}] * 2
    options = FRONT | {"steps": 5, "velocity_scale": 1, "travel": travel, "method": method}
    first, second = (render_image(frame)[12:-12, 10:-10] for frame in get_densities(stylize(source, **options)))
    assert np.argmax([compute_correlation(first[shift:][:16], second[:16]) for shift in range(7)]) == 2 * travel


def test_outline_and_interior_have_their_own_strength():
    big = ndimage.zoom(make_density(), (1.8, 1.8, 1), order=1)
    depth = ndimage.distance_transform_edt(render_image(big) > 0.1)
    rim, core = (depth > 0) & (depth < 3), depth > 15
    outer, inner = (
        np.abs(render_change(stylize(big, **QUICK, **{disabled: 0}), big)) for disabled in ("interior", "outline")
    )
    assert outer[core].mean() < 0.05 * inner[core].mean()
    assert inner[rim].mean() < 0.2 * outer[rim].mean()


def measure_fine_detail(density):
    """The projection's spectral norm above 0.25 cycles per voxel, the Nyquist frequency of a grid twice as coarse."""
    projection = density.sum(2)
    frequencies = np.maximum.outer(*(np.abs(np.fft.fftfreq(size)) for size in projection.shape))
    return np.linalg.norm(np.fft.fft2(projection)[frequencies > 0.25])


def test_upres_writes_finer_grids_with_detail_above_the_source_nyquist_frequency(baseline):
    source = {"density": Volume.from_dense(make_density()), "temperature": Volume.from_dense(make_density() * 9)}
    result = stylize(source, **FRONT, upres=2)
    assert all(volume.voxel_size == pytest.approx([0.5] * 3) for volume in result.values())
    assert result["density"].values.sum() / 8 == pytest.approx(make_density().sum(), rel=1e-3)
    fine, enlarged = (stylize(each, **FRONT, upres=2, strength=0) for each in (make_density(), baseline))
    assert fine.shape == tuple(2 * side for side in SHAPE)
    actual = result["density"].to_dense(((0, 0, 0), tuple(2 * side - 1 for side in SHAPE)))
    # Measured ratio: 1.74 to 2.24 over 5 seeds, with AVX2, scalar and emulated bfloat16 arithmetic.
    assert measure_fine_detail(actual) > 1.4 * measure_fine_detail(enlarged)


def test_colour_matches_the_style_image_with_or_without_displacement():
    expected = Style.from_path_or_name("flames").rgb.reshape(-1, 3)
    for attributes in ("colour", "position,density,colour"):
        result = stylize(make_density(), **FRONT | {"style": "flames"}, attributes=attributes)
        encoded = result["Cd"][result["density"] > 0.1] ** (1 / 2.2)
        assert np.allclose(result["density"], make_density(), atol=1e-5) == (attributes == "colour")
        assert (np.diff(encoded.mean(0)) < -0.1).all()
        assert encoded.std(0).sum() > 0.4 * expected.std(0).sum()


def test_strength_blends_colour_over_the_stored_grid():
    source = {"density": make_density(), "Cd": np.broadcast_to(np.float32([0, 0, 1]), (*SHAPE, 3))}
    full, half = (stylize(source, **QUICK, attributes="colour", strength=s)["Cd"][make_density() > 0] for s in (1, 0.5))
    assert np.allclose(half, (full + np.array([0, 0, 1])) / 2, atol=1e-4)


def test_the_exported_displacement_is_the_look_up_that_was_used():
    result = stylize(make_density(), **QUICK, mode="displace", displacement="shift")
    moved = twins.sample_trilinear(
        torch.tensor(make_density())[..., None], twins.make_lattice(SHAPE) - torch.tensor(result["shift"])
    )
    moved = moved[..., 0].numpy()
    assert np.abs(result["shift"]).max() > 1
    assert measure_ratio_slope(result["density"], moved) < 0.03
    assert not result["density"][moved == 0].any()


def test_a_draft_correlates_with_final_quality_which_has_the_lowest_loss():
    options = LOOK | {"steps": 12}
    draft, standard, final = (
        stylize(make_density(), **options, quality=quality) for quality in ("draft", "standard", "final")
    )
    other = stylize(make_density(), **options, quality="draft", seed=1)
    assert compute_correlation(render_change(draft), render_change(final)) > max(
        0.6, compute_correlation(render_change(other), render_change(final))
    )
    assert (
        measure_style_ratio(make_density(), draft)
        > measure_style_ratio(make_density(), standard)
        > measure_style_ratio(make_density(), final)
    )


def test_a_draft_sequence_has_shape_and_colour_and_its_blur_removes_grid_artefacts(monkeypatch):
    def measure_grid_artefact():
        last = stylize(make_shot(2), **FRONT, quality="draft", attributes="position,density,colour")[1]
        difference = render_change(last["density"], make_density(1))
        assert difference.std() > 0.02
        assert last["Cd"][make_density(1) > 0.1].std(0).min() > 0.01
        even, odd = (np.abs(np.diff(difference, 2)[:, start::2]).mean() for start in (0, 1))
        return abs(even - odd)

    blurred = measure_grid_artefact()
    monkeypatch.setattr("vfx_stylize.methods.transport.UPSAMPLING_BLUR_PASSES", 0)
    assert blurred < 0.4 * measure_grid_artefact()


@pytest.mark.parametrize("seed", range(4))
def test_downsampled_cells_are_those_with_even_indices(seed):
    rng = np.random.default_rng(seed)
    volume = Volume.from_dense((rng.random((19, 9, 26)) > 0.7).astype("f4"))
    volume = replace(volume, origins=volume.origins + 8 * rng.integers(-5, 5, 3).astype("i4"))
    cells = Cells.from_volume(volume, 0, torch.device("cpu"))
    fine, wide = (each.compute_world_positions().round().tolist() for each in (cells, downsample_cells(cells)))
    assert sorted(wide) == sorted(point for point in fine if not any(index % 2 for index in point))


def test_a_draft_falls_back_to_full_resolution_when_downsampling_misses_the_density():
    sheet = make_density() * (np.arange(SHAPE[2]) == 13) * np.float32(8)
    assert np.abs(render_change(stylize(sheet, **QUICK, quality="draft", reach=0), sheet)).max() > 0.02


def test_content_and_smoothness_regularise_the_result(baseline):
    with_content, with_smoothness = (
        stylize(make_density(), **FRONT, **{name: 4}) for name in ("content", "smoothness")
    )
    assert np.abs(render_change(with_content)).mean() < 0.7 * np.abs(render_change(baseline)).mean()
    assert np.abs(np.diff(render_image(with_smoothness))).mean() < 0.85 * np.abs(np.diff(render_image(baseline))).mean()


def test_nearest_and_histogram_terms_each_reduce_style_loss_alone():
    for name in ("nearest", "histogram"):
        assert measure_style_ratio(make_density(), stylize(make_density(), **FRONT, gram=0, **{name: 1})) < 0.8, name


@pytest.mark.parametrize("objective", [{"pattern": "net"}, {"prompt": "roses"}], ids=str)
def test_a_pattern_or_a_prompt_needs_no_picture_and_lowers_its_own_loss(objective):
    from vfx_stylize.losses.inputs import FeatureImage, LossInputs
    from vfx_stylize.losses.pattern import PatternLoss
    from vfx_stylize.losses.prompt import PromptLoss

    result = stylize(make_density(), **FRONT | {"style": None, "steps": 4}, **objective)
    loss_type = PatternLoss if "pattern" in objective else PromptLoss
    term = loss_type(*objective.values(), None, torch.device("cpu")).scale_motifs(0.75)
    noisy = make_density() * np.random.default_rng(0).uniform(0.2, 1.8, (*SHAPE[:2], 1))
    source, control, actual = (
        torch.tensor(ndimage.zoom(render_image(d), 2, order=1)).float() for d in (make_density(), noisy, result)
    )
    inputs = (
        LossInputs(FeatureImage(p[..., None], None), (source > 0.03).float(), FeatureImage(source[..., None], None))
        for p in (control, actual)
    )
    before, after = map(term, inputs)
    assert after < before - 0.1 * abs(before)


def test_the_lit_renderer_gives_lower_style_loss_under_lighting_than_unlit():
    from vfx_stylize.kernels.cells import DensityField
    from vfx_stylize.render.camera import Camera, Viewport
    from vfx_stylize.render.lit import DistantLight, LitRenderer
    from vfx_stylize.render.renderer import Medium

    def render_lit(density):
        field = DensityField.from_volumes([Volume.from_dense(density)], 1, 1, torch.device("cpu"))
        renderer = LitRenderer(0.8, 0.7, (DistantLight((-1, -1, -1), 16),), 0)
        image = renderer(Medium(field.cells, field.density), Viewport(Camera(), 1.0, 0, -47, 44, 48))[..., 0].numpy()
        # A lit solve keeps the large-scale shading, so only what remains can take the style.
        shading = ndimage.gaussian_filter(image, 6) / ndimage.gaussian_filter(1.0 * (image > 0.03), 6).clip(1e-3)
        return image * Style.from_path_or_name("swirls").grey.mean() / shading.clip(0.1)

    lit_settings = {"extinction": 0.8, "renderer": "lit", "light_direction": (-1, -1, -1), "steps": 24}
    lit, unlit = (
        measure_image_style_ratio(render_lit(make_density()), render_lit(stylize(make_density(), **FRONT | settings)))
        for settings in (lit_settings, {"steps": 24})
    )
    assert lit < 0.6 * unlit


def test_fire_is_invariant_to_flame_scale_and_displaces_its_companions():
    def stylize_fire(scale):
        source = {
            "density": make_density() * 0.2,
            "flame": make_density() * scale,
            "temperature": 300 + 1500 * make_density(),
        }
        return stylize(source, style="flames", cone=0, steps=4, renderer="fire")

    result = stylize_fire(1)
    assert np.abs(render_change(result["flame"])).max() > 0.1
    assert result["density"].max() <= 0.2 * make_density().max() + 1e-6
    assert not np.allclose(result["temperature"], 300 + 1500 * make_density(), atol=50)
    assert compute_correlation(stylize_fire(64)["flame"] / 64 - make_density(), result["flame"] - make_density()) > 0.95


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("animate", "cone=1:0"),
        ("animate", "strength=1:9"),
        ("animate", "strength=0.5"),
        ("light_direction", "0,0,0"),
        ("light_direction", "1,2"),
        ("style_for", "swirls"),
        ("style_for", "2=swirls"),
        ("mask", "heat:1..1"),
        ("attributes", "size"),
        ("ramp", "1,0,0"),
        ("paint_over", "first=a.png"),
    ],
)
def test_invalid_notation_names_its_setting(name, value):
    with pytest.raises(SettingsError, match=f"^{name}: "):
        Settings(**{name: value})


def test_a_missing_mask_grid_is_rejected():
    with pytest.raises(CacheError, match=r"no grid 'heat'.*--mask"):
        stylize(make_density(), **QUICK, mask="heat")
