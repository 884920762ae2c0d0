"""The command, as users call it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image

import vfx_stylize
import volume_fixtures
from commands import invoke_command, run_command
from openvdb_reader import read_with_openvdb
from vfx_stylize_cli import display
from volume_fixtures import make_density, read_density, write_shot

FAST_FLAGS = ("--style", "swirls", "--steps", "2")


@pytest.fixture
def source(tmp_path):
    return write_shot(tmp_path / "sim å [1]", 3, first=1001)


def test_the_installed_command_stylizes_a_sequence(source, tmp_path):
    before = {file: file.read_bytes() for file in Path(source).parent.iterdir()}
    program, output = Path(sys.executable).with_name("vfx-stylize"), tmp_path / "new/folder/look.$F4.vdb"
    arguments = [program, "run", source, output, *FAST_FLAGS, "--up", "y", "--device", "cpu", "--threads", "1"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert result.stderr.startswith("Running on cpu (1 thread)\nVelocity scale ")
    assert "Stylizing 100%, 0:00:00 left" in result.stderr
    assert all(file.read_bytes() == content for file, content in before.items())
    files = sorted(set(output.parent.iterdir()) - {output.with_name(".vfx-stylize")})
    assert [file.name for file in files] == ["look.1001.vdb", "look.1002.vdb", "look.1003.vdb"]
    for frame, (density, velocity) in enumerate(read_with_openvdb(*files)):
        assert density.values.sum() == pytest.approx(make_density(frame).sum(), rel=1e-4)
        is_new_smoke = (volume_fixtures.read_density(files[frame]) > 0) & (make_density(frame) == 0)
        is_expected = volume_fixtures.make_shot(3)[frame]["vel"].any(-1) | is_new_smoke
        is_moving = vfx_stylize.read(files[frame])["vel"].to_dense(volume_fixtures.BOX).any(-1)
        # On the axis of rotation the velocity is zero, so a voxel there may stay inactive.
        is_off_axis = volume_fixtures.make_velocity().any(-1)
        assert np.array_equal(is_moving[is_off_axis], is_expected[is_off_axis])
        assert velocity.voxel_count == np.count_nonzero(is_moving)


def test_terminal_shows_a_progress_bar(source, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    text = run_command("run", source, tmp_path / "out.#.vdb", *FAST_FLAGS).stderr
    assert "━" in text
    assert "100%" in text


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["info", "{}"], ["info", "{}", "--json"]])
def test_help_and_info_import_no_heavy_modules(arguments, source):
    script = (
        "import sys; from vfx_stylize_cli.main import main; main(standalone_mode=False);"
        "assert not {'torch', 'warp', 'scipy', 'h5py', 'rich'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, *(a.format(source) for a in arguments)], capture_output=True)
    assert result.returncode == 0, result.stderr


def test_strength_zero_preserves_the_values(source, tmp_path):
    run_command("run", source, tmp_path / "out.%04d.vdb", *FAST_FLAGS, "--strength", 0, "--frames", 1002)
    assert np.array_equal(read_density(tmp_path / "out.1002.vdb"), make_density(1))


def test_info_lists_frames_gaps_grids_and_bounds(tmp_path):
    pattern = write_shot(tmp_path, 5)
    (tmp_path / "smoke.0003.vdb").unlink()
    cache_info = json.loads(run_command("info", pattern, "--json", "--frame", 2).stdout)
    assert cache_info["frames"] == {"first": 1, "last": 5, "step": 1, "count": 4, "missing": [3]}
    assert [grid["name"] for grid in cache_info["grids"]] == ["density", "vel"]
    assert cache_info["grids"][0]["voxel_count"] == np.count_nonzero(make_density(1))
    assert cache_info["grids"][0]["world_box"][0] == list(np.argwhere(make_density(1)).min(0) - 0.5)
    assert "Frames 1 to 5, missing 3" in run_command("info", pattern).stdout


def test_info_lists_particle_attributes(shared):
    text = run_command("info", shared / "caches/particles/labs-splatter-sequence/splatter_demoscene.$F.bgeo.sc").stdout
    assert "Frames 15 to 20, no gaps" in text
    assert ["v", "float32", "3"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize("extension", ["vdb", "bgeo.sc", "geo", "h5", "npz"])
def test_every_volume_format_is_converted_stylized_and_recorded(extension, source, tmp_path):
    converted, output = tmp_path / f"in.#.{extension}", tmp_path / f"out.#.{extension}"
    run_command("convert", source, converted, "--frames", "1001-1002")
    assert np.array_equal(read_density(tmp_path / f"in.1002.{extension}"), make_density(1))
    run_command("run", converted, output, *FAST_FLAGS, "--seed", 5)
    result = read_density(tmp_path / f"out.1002.{extension}")
    assert result.sum() == pytest.approx(make_density(1).sum(), rel=1e-4)
    assert not np.allclose(result, make_density(1))
    provenance = vfx_stylize.info(output)["record"]
    assert (provenance["format"], provenance["settings"]["seed"], provenance["settings"]["style"]) == (1, 5, "swirls")
    assert len(provenance["style_sha256"]) == 64
    assert provenance["version"] in run_command("--version").stdout


def test_recorded_settings_reproduce_the_frames(source, tmp_path):
    vfx_stylize.stylize(source, tmp_path / "a.#.vdb", style="cells", steps=2, device="cpu")
    recorded = vfx_stylize.info(tmp_path / "a.#.vdb")["record"]["settings"]
    vfx_stylize.stylize(source, tmp_path / "b.#.vdb", **recorded, device="cpu")
    assert np.array_equal(read_density(tmp_path / "a.1003.vdb"), read_density(tmp_path / "b.1003.vdb"))


def test_frame_step_of_two_with_negative_frames_scales_velocity(tmp_path):
    write_shot(tmp_path / "all", 5)
    for number, frame in ((1, -2), (3, 0), (5, 2)):
        (tmp_path / f"all/smoke.{number:04d}.vdb").rename(tmp_path / f"s.{frame}.vdb")
    report = vfx_stylize.stylize(tmp_path / "s.@.vdb", tmp_path / "out/s.@.vdb", **volume_fixtures.QUICK)
    assert sorted(file.name for file in (tmp_path / "out").glob("[!.]*")) == ["s.-2.vdb", "s.0.vdb", "s.2.vdb"]
    assert report.velocity_scale == pytest.approx(1, rel=0.1)


def test_a_missing_frame_is_named_before_any_work_and_can_be_avoided(tmp_path):
    pattern = write_shot(tmp_path / "in", 4)
    (tmp_path / "in/smoke.0003.vdb").unlink()
    for frames in ([], ["--frames", "2-4"], ["--frames", "2,4"]):
        result = invoke_command("run", pattern, tmp_path / "o/#.vdb", *FAST_FLAGS, *frames)
        assert "smoke.0003.vdb: frame 3 is missing" in result.stderr
    assert not (tmp_path / "o").exists()
    run_command("run", pattern, tmp_path / "o/#.vdb", *FAST_FLAGS, "--frames", "1-2")
    assert len(list((tmp_path / "o").glob("[!.]*"))) == 2


def test_a_truncated_frame_stops_the_job_before_any_output(source, tmp_path):
    last = Path(source.replace("####", "1003"))
    last.write_bytes(last.read_bytes()[:-5000])
    assert "smoke.1003.vdb" in invoke_command("run", source, tmp_path / "o/#.vdb", *FAST_FLAGS).stderr
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("alias_kind", ["same", "token", "dots", "link", "hard link", "other frame"])
@pytest.mark.parametrize("command", ["run", "convert"])
def test_writing_over_the_input_is_refused(command, alias_kind, source, tmp_path):
    directory = Path(source).parent
    (tmp_path / "link").symlink_to(directory)
    os.link(directory / "smoke.1001.vdb", tmp_path / "hard.1001.vdb")
    output = {
        "same": source,
        "token": directory / "smoke.$F.vdb",
        "dots": directory / "new/../smoke.####.vdb",
        "link": tmp_path / "link/smoke.####.vdb",
        "hard link": tmp_path / "hard.####.vdb",
        "other frame": directory / "smoke.1003.vdb",
    }[alias_kind]
    result = invoke_command(command, source, output, "--frames", 1001, *(FAST_FLAGS if command == "run" else ()))
    assert result.exit_code == 1
    assert "would overwrite the input" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.####.vdb", "{out}", *FAST_FLAGS], "nothing.####.vdb: matches no file"),
        (["{in}", "{out}"], "style: none is given"),
        (["{in}", "{out}", "--style", "none.png"], "none.png: there is no such picture"),
        (["{in}", "{tmp}/one.vdb", *FAST_FLAGS], "there are 3 frames. Put a frame token"),
        (["{in}", "{tmp}/o.#.fbx", *FAST_FLAGS], "extension names no format"),
        (["{in}", "{file}/o.#.vdb", *FAST_FLAGS], "is not a writable directory"),
        (["{in}", "{out}", *FAST_FLAGS, "--grid", "smoke"], "no grid 'smoke'; it holds 'density', 'vel'"),
        (["{in}", "{out}", *FAST_FLAGS, "--grid", "vel"], "'vel' is not fog"),
        (["{in}", "{out}", *FAST_FLAGS, "--strength", "nan"], "strength: nan is out of range"),
        (["{in}", "{out}", *FAST_FLAGS, "--camera", "behind"], "camera: 'behind' is not a view"),
        (["{in}", "{out}", *FAST_FLAGS, "--frames", "9-2"], "frames: '9-2' is not a rising range"),
        (["{in}", "{out}", *FAST_FLAGS, "--style-size", "0.5"], "style_size: 0.5 world units is under 8 voxels"),
        (["{in}", "{out}", *FAST_FLAGS, "--style-size", "1e9"], "style_size: 1e+09 world units is over"),
        (["{in}", "{out}", *FAST_FLAGS, "--extinction", "1e-5"], "extinction: at 1e-05 the smoke of"),
        (["{in}", "{out}", *FAST_FLAGS, "--weights", "{tmp}"], "fetch-weights"),
    ],
)
def test_an_error_is_one_line_with_a_cause_and_a_remedy(arguments, message, source, tmp_path):
    paths = {"in": source, "out": tmp_path / "o/#.vdb", "tmp": tmp_path, "file": source.replace("####", "1001")}
    result = invoke_command("run", *(argument.format(**paths) for argument in arguments))
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]
    assert not (tmp_path / "o").exists()


def test_cuda_is_never_silently_replaced(source, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke_command("run", source, tmp_path / "#.vdb", *FAST_FLAGS, "--device", "cuda")
    assert "finds no CUDA device" in result.stderr


def test_the_library_prints_nothing_and_restores_the_thread_count(capfd):
    threads = torch.get_num_threads()
    vfx_stylize.stylize(make_density(), **volume_fixtures.QUICK, threads=threads + 1)
    assert torch.get_num_threads() == threads
    assert capfd.readouterr() == ("", "")


def test_flags_override_a_settings_file(source, tmp_path):
    (tmp_path / "shot.toml").write_text('style = "cells"\nsteps = 2\nseed = 3\nstrength = 0.5\n')
    run_command("run", source, tmp_path / "#.vdb", "--settings", tmp_path / "shot.toml", "--seed", 0, "--frames", 1001)
    settings = vfx_stylize.info(tmp_path / "1001.vdb")["record"]["settings"]
    assert (settings["style"], settings["strength"], settings["seed"]) == ("cells", 0.5, 0)


def test_a_sheet_shows_the_source_over_the_result(source, tmp_path):
    run_command("run", source, tmp_path / "#.vdb", *FAST_FLAGS, "--extinction", volume_fixtures.EXTINCTION)
    run_command("preview", source, tmp_path / "#.vdb", "--output", tmp_path / "sheet.png", "--size", 100)
    sheet = np.array(Image.open(tmp_path / "sheet.png")) / 255
    before, after = np.split(sheet, 2, axis=0 if sheet.shape[0] < sheet.shape[1] else 1)
    assert np.quantile(before, 0.999) == pytest.approx(volume_fixtures.render_image(make_density()).max(), abs=0.04)
    assert 0.01 < np.abs(before - after).mean() < before.mean()


@pytest.mark.parametrize("extension", ["mp4", "gif"])
def test_video_shows_every_frame_side_by_side(extension, source, tmp_path):
    run_command("preview", source, source, "--output", tmp_path / f"video.{extension}", "--size", 64, "--fps", 25)
    with av.open(tmp_path / f"video.{extension}") as video:
        frames = [(frame.time, frame.to_ndarray(format="gray").astype(int)) for frame in video.decode(video=0)]
    assert [time for time, _ in frames] == pytest.approx([0, 0.04, 0.08])
    left, right = np.hsplit(frames[1][1], 2)
    assert left.max() > 150
    assert np.abs(left - right).mean() < 2


def test_the_sample_plume_is_ready_to_stylize(tmp_path):
    pattern = run_command("sample", "plume", tmp_path, "--resolution", 64, "--frames", 2, "--threads", 1).stdout.strip()
    report = vfx_stylize.stylize(pattern, tmp_path / "out.#.vdb", **volume_fixtures.QUICK)
    assert report.velocity_scale == pytest.approx(1, rel=0.01)


def test_remaining_time_ignores_the_steps_before_a_resume(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: now[0]))
    on_progress = display._create_log_callback("Training")
    for now[0], done in ((0, 0), (0, 50), (60, 60)):
        on_progress(vfx_stylize.Progress(done, 100))
    assert capsys.readouterr().err.splitlines() == ["Training 50%", "Training 60%, 0:04:00 left"]


@pytest.mark.parametrize(("name", "code"), [("plume.vdb", 0), ("missing.vdb", 1)])
def test_skipping_teardown_keeps_the_exit_code_and_runs_atexit_handlers(tmp_path, name, code):
    vfx_stylize.write(tmp_path / "plume.vdb", {"density": make_density()})
    (tmp_path / "farewell.py").write_text("import atexit\natexit.register(print, 'farewell', end='')")
    script = "from vfx_stylize_cli.main import main; main.callback = lambda: __import__('farewell'); main()"
    result = subprocess.run([sys.executable, "-c", script, "info", name], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout[-8:]) == (code, "farewell")
