"""The benchmark and picture scripts start, and the yardstick's scores satisfy their defining properties."""

import runpy
import sys
from pathlib import Path

import click
import pytest
import torch

from benchmarks.common import measure_command
from benchmarks.yardstick import baseline, scores, simulation
from benchmarks.yardstick.shot import Shot, get_frame_path, write_frame
from benchmarks.yardstick.style import StyleDistance, load_style_image

ROOT = Path(__file__).parents[1]
SCRIPT_PATTERNS = ("benchmarks/*.py", "benchmarks/yardstick/__main__.py", "docs/pictures/*.py")
LIBRARY_MODULES = ("__init__", "common", "cycles_scene", "lnst", "sheets")
LIBRARY_MODULES += ("liquid_scene", "surface_baseline", "surface_scores")
SCRIPTS = sorted(path for glob in SCRIPT_PATTERNS for path in ROOT.glob(glob) if path.stem not in LIBRARY_MODULES)
SHAPE = (16, 24, 16)


def make_ball(device="cpu"):
    offsets = simulation.make_index_grid(SHAPE, device) - 7.5
    return (1 - offsets.square().sum(0) / 30).clamp_min(0)


def make_distance(device="cpu"):
    return StyleDistance("swirls", device, width_voxels=16)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_script_shows_help(script, monkeypatch, capsys):
    if script.is_relative_to(ROOT / "docs"):
        monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(script), run_name="__main__")
    assert exit_info.value.code == 0
    assert capsys.readouterr().out.lower().startswith("usage:")


def test_builtin_style_equals_its_picture_file(tmp_path):
    image = load_style_image("swirls")
    image.save(tmp_path / "swirls.png")
    assert image.getextrema()[1] - image.getextrema()[0] > 50
    assert load_style_image(str(tmp_path / "swirls.png")).tobytes() == image.tobytes()


def test_unchanged_shot_scores_one_for_style_and_zero_otherwise(device):
    frames, velocities = [make_ball(device)] * 2, [torch.zeros(3, *SHAPE, device=device)] * 2
    expected = {"style": 1, "style_off_axis": 1, "style_all_round": 1, "flicker": 0, "mass_drift": 0, "spill": 0}
    assert scores.score_shot(frames, frames, velocities, make_distance(device)) == pytest.approx(expected)


def test_unchanged_frame_scores_one_when_path_traced(device):
    actual, _ = scores.score_traced_frame(make_ball(device), make_ball(device), make_distance(device))
    assert actual == pytest.approx({"style_camera": 1, "style_relit": 1, "style_side": 1, "form_error": 0})


def test_flicker_is_zero_only_for_an_edit_that_follows_the_velocity():
    velocity = torch.zeros(3, *SHAPE)
    velocity[1] = 2
    source = [make_ball(), make_ball().roll(2, 1)]
    gain = 1 + 0.5 * torch.sin(torch.arange(SHAPE[1]) * torch.pi / 2)[:, None]
    advected = [source[0] * gain, (source[0] * gain).roll(2, 1)]
    assert scores.measure_flicker(source, advected, [velocity]) == pytest.approx(0, abs=1e-4)
    assert scores.measure_flicker(source, [frame * gain for frame in source], [velocity]) > 1


def test_baseline_lowers_the_style_distance_and_conserves_mass(device):
    source, velocities, distance = [make_ball(device)], [torch.zeros(3, *SHAPE, device=device)], make_distance(device)
    result = baseline.stylize_shot(source, velocities, distance, sweep_count=4)
    actual = scores.score_shot(source, result, velocities, distance)
    assert actual["style"] < 0.95
    assert actual["mass_drift"] < 1e-5


def test_frame_round_trips_through_vdb(tmp_path, monkeypatch):
    monkeypatch.setitem(simulation.SIZES, "tiny", SHAPE)
    density, velocity = make_ball(), simulation.make_index_grid(SHAPE, "cpu") / 10
    write_frame(get_frame_path(tmp_path, 1), density, velocity)
    shot = Shot(tmp_path, "tiny", 1)
    assert torch.equal(shot.read_density(1), density)
    torch.testing.assert_close(shot.read_velocity(1)[:, density > 0], velocity[:, density > 0])


def test_command_peak_memory_excludes_the_caller():
    assert 0.06 < measure_command(sys.executable, "-S", "-c", "b'x' * 2**26").peak_gib < 0.12


def test_failed_command_reports_its_output():
    with pytest.raises(click.ClickException, match="ZeroDivisionError"):
        measure_command(sys.executable, "-S", "-c", "1 / 0")
