"""Stylizing with a trained network. test_motif_models.py has the laws of those with motifs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from scipy import ndimage

import vfx_stylize
from commands import invoke_command, run_command
from vfx_stylize import SettingsError, StyleError, Volume, stylize
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.fire import FireRenderer
from vfx_stylize.render.renderer import Medium
from vfx_stylize.sources.model_file import (
    METADATA_KEY,
    STYLE_IMAGE_KEY,
    ModelFile,
    list_builtin_model_files,
    write_model,
)
from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style
from vfx_stylize.sources.volume_source import VolumeFrame
from volume_fixtures import (
    BOX,
    EXTINCTION,
    SHAPE,
    STYLE_SIZE,
    get_densities,
    make_density,
    make_shot,
    measure_flicker,
    measure_image_style_ratio,
    read_density,
    render_image,
    write_shot,
)

UNET = {"model": "fire", "renderer": "unlit", "style_size": STYLE_SIZE}


def is_close(actual, expected, tolerance=0.03):
    """bfloat16 products amplify a one-ulp difference in the input to about 1%."""
    return np.abs(actual - expected).sum() < tolerance * np.abs(expected - make_density()).sum()


@pytest.fixture(scope="module")
def stylized():
    return stylize(make_density(), **UNET)


@pytest.mark.parametrize("name", [*vfx_stylize.builtin_styles(), "fire"])
def test_each_builtin_style_and_fire_has_a_small_model_of_the_current_picture(name):
    model = ModelFile.from_path_or_name(name)
    assert model.path.stat().st_size < 3e6
    assert model.metadata["style_sha256"] == Style.from_path_or_name("flames" if name == "fire" else name).digest
    assert model.read_arrays()[STYLE_IMAGE_KEY].shape == (128, 128, 3)


def test_fire_model_lowers_style_distance_at_every_yaw():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(64, 64, 64)), 2.5)
    noise, radius = noise / noise.std(), np.linalg.norm(np.indices(noise.shape) - 31.5, axis=0)
    source = (0.12 * np.clip(noise + (24 - radius) / 2.5, 0, 2 + noise)).clip(0).astype("f4")
    result = stylize({"flame": source}, model="fire", style_size=STYLE_SIZE)["flame"]
    assert result.sum() == pytest.approx(source.sum(), rel=1e-4)
    fields = [
        DensityField.from_volumes([Volume.from_dense(each)], 1, 2, torch.device("cpu")) for each in (source, result)
    ]
    renderer = FireRenderer(EXTINCTION, peak_flame=float(source.max()))
    for yaw in (0, 50, 90):
        viewport = Viewport.from_points(fields[0].bounding_points, Camera(np.eye(3)).rotate_yaw_pitch(yaw, 0), 1)
        images = [renderer(Medium(each.cells, each.density), viewport).numpy() @ LUMA_WEIGHTS for each in fields]
        assert measure_image_style_ratio(*images, style="flames") < 0.9


def test_version_1_model_gives_the_result_that_it_gave():
    source, model = make_density(), Path(__file__).parent / "stored/v1/models/look.safetensors"
    change = (stylize(source, model=model, style_size=STYLE_SIZE) - source).ravel()
    actual, expected = np.random.RandomState(0).standard_normal((4, len(change))) @ change, [-6.94, 24.09, -6.65, 13.24]
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_models_command_lists_builtin_models():
    assert [line.split()[0] for line in run_command("models").output.splitlines()] == list(vfx_stylize.builtin_models())
    assert len(vfx_stylize.builtin_models()) >= 3


def test_result_is_invariant_to_density_scale_and_voxel_size(stylized):
    assert is_close(stylize(make_density() * 300, **UNET) / 300, stylized)
    assert is_close(stylize(make_density(), voxel_size=0.01, **UNET | {"style_size": 0.96}), stylized)


def test_result_follows_up_axis_and_ignores_index_space(stylized):
    z_up = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    result = stylize(Volume.from_dense(make_density(), world_from_index=z_up), up="z", **UNET)
    assert is_close(result.to_dense(BOX), stylized)
    shifted = np.eye(4)
    shifted[:3, 3] = -1003, 5, 0
    result = stylize(Volume.from_dense(make_density(), world_from_index=shifted, first_index=(1003, -5, 0)), **UNET)
    assert is_close(result.to_dense((np.array(BOX) + np.array([1003, -5, 0])).tolist()), stylized)


def test_angle_rotates_the_result(stylized):
    quarter_turn = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    result = stylize(Volume.from_dense(make_density(), world_from_index=quarter_turn), angle=90, **UNET)
    assert is_close(result.to_dense(BOX), stylized)


def test_flicker_is_low_without_reading_velocity_and_falls_with_smoothing(monkeypatch):
    shot, progress = make_shot(4), []
    smoothed = stylize(shot, smoothing=1, on_progress=progress.append, **UNET)
    assert progress[-1].done == progress[-1].total
    default = stylize(shot, **UNET)
    monkeypatch.delattr(VolumeFrame, "read_velocity")
    results = stylize(shot, smoothing=0, **UNET), default, smoothed
    flickers = [measure_flicker(get_densities(shot), get_densities(each)).mean() for each in results]
    assert flickers[2] < flickers[1] < flickers[0] < 0.5


def test_shot_without_velocity_is_not_blended():
    frames, notices = get_densities(make_shot(3)), []
    actual = stylize(frames, on_notice=notices.append, **UNET)
    assert np.array_equal(actual, stylize(frames, smoothing=0, **UNET))
    assert not any("estimated" in notice for notice in notices)


def test_upres_preserves_motifs(stylized):
    fine = stylize(make_density(), upres=2, **UNET)
    merged = fine.reshape([part for side in SHAPE for part in (side, 2)]).mean((1, 3, 5))
    source, coarse = render_image(make_density()), render_image(stylized)
    assert np.linalg.norm(render_image(merged) - coarse) < 0.5 * np.linalg.norm(coarse - source)


def test_animated_style_size_and_empty_frames(stylized):
    frames = [make_density(), np.zeros(SHAPE, np.float32), make_density()]
    first, empty, last = stylize(frames, model="fire", animate="style_size=1:96,3:130", renderer="unlit")
    assert is_close(first, stylized)
    assert not empty.any()
    assert is_close(last, stylize(make_density(), **UNET | {"style_size": 130}))


def test_masks_and_companions_apply():
    source = make_density()
    mask = np.zeros_like(source)
    mask[:20] = 1
    result = stylize({"density": source, "heat": source, "left": mask}, grid="density", mask="left", **UNET)
    for name in ("density", "heat"):
        assert np.array_equal(result[name][22:], source[22:])
        assert np.abs(result[name] - source)[:20].sum() > 0.03 * source[:20].sum()


def test_gain_and_displace_modes_restrict_the_edit():
    source = make_density()
    assert not stylize(source, mode="gain", **UNET)[source == 0].any()
    displaced = stylize(source, mode="displace", **UNET)
    assert not np.allclose(displaced, source, atol=0.05)
    assert displaced.max() < 1.5 * source.max()


def test_colour_comes_from_the_style_with_or_without_a_model(stylized):
    frame = {"density": make_density()}
    with_model = stylize(frame, style="flames", attributes="position,density,colour", **UNET)
    without_model = stylize(frame, style="flames", attributes="colour", method="network")
    assert is_close(with_model["density"], stylized)
    assert np.allclose(without_model["density"], frame["density"], atol=1e-5)
    for result in (with_model, without_model):
        red, _, blue = result["Cd"][result["density"] > 0.1].mean(0)
        assert red > 2 * blue


def test_saved_edits_apply_without_the_model(tmp_path):
    source = write_shot(tmp_path / "sim", 2)
    model = shutil.copy(list_builtin_model_files()["swirls"], tmp_path)
    run_command("run", source, tmp_path / "a.####.vdb", "--model", model, "--save-edits")
    run_command("run", source, tmp_path / "b.####.vdb", "--model", model, "--strength", 0.5)
    (tmp_path / "swirls.safetensors").unlink()
    run_command("apply", source, tmp_path / "a.####.vdb", tmp_path / "c.####.vdb", "--strength", 0.5)
    assert np.array_equal(read_density(tmp_path / "b.0002.vdb"), read_density(tmp_path / "c.0002.vdb"))


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"method": "network", "style": "swirls"}, "model"),
        ({"model": "swirls", "attributes": "colour", "style": "swirls"}, "model"),
        ({"model": "swirls", "style": "cells"}, "style"),
        ({"model": "fire", "attributes": "density,colour"}, "style"),
        ({"model": "swirls", "mode": "displace"}, "mode"),
        ({"model": "swirls", "cone": 5}, "cone"),
        ({"model": "swirls", "style_size": 20}, "style_size"),
        ({"model": "fire", "seed": 1}, "seed"),
        ({"model": "swirls", "animate": "blend=1:0,2:1"}, "blend"),
    ],
)
def test_unsupported_settings_are_rejected(settings, subject):
    with pytest.raises(SettingsError) as raised:
        stylize(make_density(), **settings)
    assert raised.value.subject == subject


def test_invalid_model_files_raise_style_error(tmp_path):
    valid, path = ModelFile.from_path_or_name("swirls"), tmp_path / "bad.safetensors"
    arrays = dict(valid.read_arrays())
    corruptions = {
        "no such model": lambda: None,
        "damaged, or is no": lambda: path.write_bytes(valid.path.read_bytes()[:-100]),
        "is no model": lambda: save_file(arrays, path),
        "has format version 3": lambda: save_file(arrays, path, {METADATA_KEY: json.dumps({"format": 3})}),
        "it is damaged": lambda: write_model(path, arrays, {"options": {"width": 10**9}}),
        "missing or damaged": lambda: write_model(path, arrays, {"options": {"width": 4, "motifs": 0}}),
        "'motifs.atlas'": lambda: write_model(path, {name: a * np.nan for name, a in arrays.items()}, valid.metadata),
        "damaged, or is no model": lambda: write_model(path, arrays, {"options": {"width": 0, "motifs": 0}}),
    }
    for message, corrupt in corruptions.items():
        corrupt()
        with pytest.raises(StyleError, match=message):
            stylize(make_density(), model=path)
    result = invoke_command("run", write_shot(tmp_path / "sim", 1), tmp_path / "out.vdb", "--model", "swirl")
    assert result.exit_code == 1
    assert "swirls" in result.output
