"""Training shape networks."""

import numpy as np
import pytest
import torch
from PIL import Image

from commands import run_command
from vfx_stylize import CacheError, OutputError, SettingsError, Volume, stylize, train
from vfx_stylize.api import training
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.domains.statistics import measure_shot
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.sources.model_file import ModelFile
from vfx_stylize.training.config import TrainingConfig
from vfx_stylize.training.dataset import PatchSampler, load_frame_pairs
from vfx_stylize.training.losses import compute_anisotropy
from volume_fixtures import EXTINCTION, STYLE_SIZE, make_density, measure_style_ratio, write_shot

TINY = {"style": "swirls", "width": 4, "patch": 16, "views": 1, "steps": 6, "preview_every": 0}


@pytest.fixture(scope="module")
def shot(tmp_path_factory):
    return write_shot(tmp_path_factory.mktemp("sim"), 3)


def test_short_training_lowers_style_distance_at_every_yaw(shot, tmp_path):
    model = tmp_path / "look.safetensors"
    view_flags = ("--extinction", EXTINCTION, "--style-size", STYLE_SIZE)
    training_flags = ("--steps", 60, "--rate", 3, "--width", 8, "--motifs", 0, "--patch", 32, "--views", 1)
    run_command("train", shot, "--output", model, "--style", "swirls", *view_flags, *training_flags)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["look.preview.png", "look.safetensors"]
    assert np.ptp(np.asarray(Image.open(tmp_path / "look.preview.png"))) > 100
    unseen = make_density(7)[::-1].copy()
    result = stylize(unseen, model=model, style_size=STYLE_SIZE)
    assert max(measure_style_ratio(unseen, result, yaw) for yaw in (0, 90)) < 0.9
    metadata = ModelFile.from_path(model).metadata
    assert (metadata["steps"], metadata["options"]["style"], metadata["sources"]) == (60, "swirls", ["smoke.####.vdb"])


def test_steadiness_does_not_suppress_a_weak_style(shot, tmp_path):
    options = {"style": "billows", "renderer": "lit", "style_size": STYLE_SIZE, "start_from": "fire"}
    edit_norms = []
    for steadiness in (0, 60):
        model = tmp_path / f"{steadiness}.safetensors"
        train(
            shot, output=model, steps=40, steadiness=steadiness, rate=2, patch=32, views=1, preview_every=0, **options
        )
        result = stylize(make_density(), model=model, style_size=STYLE_SIZE)
        edit_norms.append(np.linalg.norm(result - make_density()))
    assert edit_norms[1] > 0.7 * edit_norms[0]


def test_resumed_training_equals_uninterrupted_and_finished_training_is_skipped(shot, tmp_path):
    uninterrupted, resumed, other_seed = (tmp_path / f"{name}.safetensors" for name in ("whole", "stopped", "other"))
    train(shot, output=uninterrupted, threads=2, **TINY)
    train(shot, output=other_seed, seed=1, **TINY)

    def interrupt(progress):
        if progress.done > progress.total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(shot, output=resumed, on_progress=interrupt, checkpoint_every=0, threads=1, **TINY)
    assert not resumed.exists()
    assert stylize(make_density(), model=tmp_path / "stopped.checkpoint.safetensors").any()
    notices = []
    train(shot, output=resumed, on_notice=notices.append, threads=1, **TINY)
    assert "Resuming from step 4" in notices
    first, second, third = (ModelFile.from_path(path).read_arrays() for path in (uninterrupted, resumed, other_seed))
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert not np.array_equal(first["shape.last.weight"], third["shape.last.weight"])

    mtime = resumed.stat().st_mtime_ns
    train(shot, output=resumed, on_notice=notices.append, **TINY)
    assert resumed.stat().st_mtime_ns == mtime
    assert notices[-1].startswith("Finished already")


def test_checkpoint_of_another_training_is_ignored(shot, tmp_path):
    train(shot, output=tmp_path / "old.safetensors", **TINY | {"steps": 2})
    (tmp_path / "old.safetensors").rename(tmp_path / "look.checkpoint.safetensors")
    notices = []
    train(shot, output=tmp_path / "look.safetensors", on_notice=notices.append, **TINY | {"steps": 2, "style": "cells"})
    assert any("starts from step 0" in notice for notice in notices)


@pytest.mark.parametrize("renderer", ["lit", "fire"])
def test_training_simulates_a_shot_and_the_model_keeps_its_renderer(renderer, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SIMULATED_VOXELS", 16)
    monkeypatch.setattr(training, "SIMULATED_FRAMES", 2)
    model = tmp_path / "look.safetensors"
    train(output=model, renderer=renderer, cone=20, style_size=3, **TINY | {"steps": 2, "preview_every": 2})
    assert ModelFile.from_path(model).read_arrays()["shape.last.bias"].any()
    write_vdb(tmp_path / "in.vdb", [(name, Volume.from_dense(make_density())) for name in ("density", "flame")])
    report = stylize(tmp_path / "in.vdb", tmp_path / "out.vdb", model=model)
    assert (report.renderer, report.grid) == (renderer, "flame" if renderer == "fire" else "density")


def test_start_from_and_minutes(shot, tmp_path):
    model, single = tmp_path / "look.safetensors", shot.replace("####", "0001")
    train([shot, single], output=model, style="cells", start_from="swirls", minutes=0.001, patch=16, rate=0.001)
    initial, trained, cells = (
        ModelFile.from_path_or_name(name).read_arrays() for name in ("swirls", str(model), "cells")
    )
    assert np.allclose(trained["motifs.weights.2"], initial["motifs.weights.2"], atol=1e-3)
    assert np.array_equal(trained["motifs.colour_offsets"], cells["motifs.colour_offsets"])


def test_default_training_is_lit_with_motifs_and_keeps_the_pictures_heights(shot, tmp_path):
    model = tmp_path / "look.safetensors"
    train(shot, output=model, style="petals", steps=4, patch=32, views=2, preview_every=4)
    file, builtin = ModelFile.from_path(model), ModelFile.from_path_or_name("petals").read_arrays()
    arrays = file.read_arrays()
    assert (file.training_settings.motifs, file.training_settings.width) == (6, 0)
    assert np.array_equal(arrays["motifs.atlas"][..., 0], builtin["motifs.atlas"][..., 0])
    assert arrays["motifs.atlas"][..., 1:].any()
    assert np.abs(arrays["motifs.weights.2"]).max(1).all()
    assert stylize(shot, tmp_path / "out.#.vdb", model=model, frames=1).renderer == "lit"


@pytest.mark.parametrize("frames", [None, "1"])
def test_backward_flow_aligns_the_frames_of_a_patch_pair(shot, tmp_path, frames):
    config = TrainingConfig([shot], tmp_path / "x.safetensors", TINY | {"frames": frames}, ProgressReporter())
    cpu, (source,), advected_error, static_error = torch.device("cpu"), config.sources, 0, 0
    frame_pairs, sampler = load_frame_pairs(source, measure_shot(source, cpu), 3, cpu), PatchSampler(32, 2, cpu)
    for seed in range(6):
        pair = sampler(frame_pairs[seed % len(frame_pairs)], np.random.default_rng(seed))
        first, second = (frame.density_field for frame in pair.frames)
        advected_error += (
            (second.cells.sample_grid(first.grid, pair.backward_flow)[:, 0] - second.density).square().sum()
        )
        static_error += (second.cells.sample_grid(first.grid)[:, 0] - second.density).square().sum()
    assert advected_error < 0.3 * static_error


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output": "look.pt"}, OutputError, "safetensors"),
        ({"style": None}, SettingsError, "none is given"),
        ({"minutes": 1}, SettingsError, "only one"),
        ({"widht": 8}, SettingsError, "Try width"),
        ({"strength": 1}, SettingsError, "no such setting"),
        ({"start_from": "fire"}, SettingsError, "width"),
        ({"width": 0, "motifs": 0}, SettingsError, "nothing can be trained"),
        ({"style": None, "prompt": "roses", "motifs": 2}, SettingsError, "cut from a picture"),
        ({"renderer": "liquid"}, SettingsError, "particles"),
        ({"frames": "1-9"}, CacheError, "missing"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(shot, tmp_path, monkeypatch, options, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        train(shot, **{"output": "look.safetensors"} | TINY | options)
    assert not list(tmp_path.iterdir())


def test_empty_shot_is_rejected(tmp_path):
    write_vdb(tmp_path / "empty.vdb", [("density", Volume.from_dense(np.zeros((4, 4, 4))))])
    with pytest.raises(CacheError, match="no smoke"):
        train(tmp_path / "empty.vdb", output=tmp_path / "look.safetensors", **TINY)


def test_anisotropy_detects_rotated_sheets_despite_steep_isotropic_gradients():
    angles = torch.linspace(0, 2 * torch.pi, 401)[:-1]
    tubes = torch.stack([angles.cos(), 0 * angles, angles.sin()], 1)
    sheets = torch.tensor([[0.6, 0, 0.8], [-0.6, 0, -0.8]]).repeat(2000, 1)
    assert compute_anisotropy(tubes) < 1e-6
    assert compute_anisotropy(sheets) == pytest.approx(1, abs=1e-4)
    assert compute_anisotropy(torch.cat([sheets, 100 * tubes])) > 0.8
