"""Resuming after kills, duplicate tasks, full disks and changed inputs."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

import vfx_stylize
from commands import invoke_command, run_command
from shot_fixtures import FLAGS, QUICK, get_modification_times, list_temporary_files, read_frame_bytes, write_smoke
from vfx_stylize.pipeline import cache_keys

COMMAND = str(Path(sys.executable).with_name("vfx-stylize"))
FRAMES = range(1, 41)
PATTERN = "smoke.####.vdb"


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    vfx_stylize.stylize(write_smoke(directory / "sim", FRAMES), directory / "out" / PATTERN, **QUICK)
    return directory


@pytest.fixture
def copied_paths(reference_directory, tmp_path):
    """The input and the finished output, copied with new modification times."""
    shutil.copytree(reference_directory, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return tmp_path / "sim" / PATTERN, tmp_path / "out" / PATTERN


def start_run(reference_directory, directory, *flags):
    arguments = [COMMAND, "run", reference_directory / "sim" / PATTERN, directory / PATTERN, "--json", *FLAGS, *flags]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)


def wait_for_progress(process, fraction):
    events = map(json.loads, process.stdout)
    progress = (event for event in events if event["event"] == "progress")
    return next(event for event in progress if event["done"] >= fraction * event["total"])


def test_rerun_after_kills_does_only_the_remaining_work(reference_directory, tmp_path):
    rng, expected, finished_times, totals = random.Random(0), read_frame_bytes(reference_directory / "out"), {}, []
    for _ in range(3):
        with start_run(reference_directory, tmp_path) as process:
            totals.append(wait_for_progress(process, rng.uniform(0.1, 0.3))["total"])
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        assert read_frame_bytes(tmp_path).items() <= expected.items()
        assert finished_times.items() <= get_modification_times(tmp_path).items()
        names = [f"smoke.{number:04d}.vdb" for number in vfx_stylize.status(tmp_path / PATTERN).finished]
        finished_times = {name: get_modification_times(tmp_path)[name] for name in names}
    assert finished_times
    assert totals[0] > totals[1] > totals[2]
    vfx_stylize.stylize(reference_directory / "sim" / PATTERN, tmp_path / PATTERN, **QUICK)
    assert read_frame_bytes(tmp_path) == expected
    assert finished_times.items() <= get_modification_times(tmp_path).items()
    assert not list_temporary_files(tmp_path)


def test_only_partial_files_of_the_output_are_removed(copied_paths):
    code = (
        "import os, sys, pathlib; from vfx_stylize.caches.atomic import atomic_path\n"
        "blocks = [atomic_path(pathlib.Path(name)) for name in sys.argv[1:]]\n"
        "for block in blocks: block.__enter__().write_text('half')\n"
        "os._exit(0)"
    )
    directory = copied_paths[1].parent
    subprocess.run([sys.executable, "-c", code, directory / "smoke.0003.vdb", directory / "other.vdb"], check=True)
    assert len(list_temporary_files(directory)) == 2
    vfx_stylize.stylize(*copied_paths, **QUICK)
    assert len(list_temporary_files(directory)) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_leaves_no_partial_file_or_worker(reference_directory, tmp_path, workers):
    with start_run(reference_directory, tmp_path, f"--workers={workers}", "--steps=30") as process:
        wait_for_progress(process, 0.01)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.terminate()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert len(children) == workers * (workers > 1)
    assert not any(Path("/proc", child).exists() for child in children)
    assert len(get_modification_times(tmp_path)) < 8
    assert not [name for name in list_temporary_files(tmp_path) if "partial" in name]


def test_concurrent_duplicate_tasks_succeed(reference_directory, tmp_path):
    processes = [start_run(reference_directory, tmp_path, "--frames=1-9") for _ in range(2)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0, 0]
    assert read_frame_bytes(tmp_path).items() <= read_frame_bytes(reference_directory / "out").items()
    assert vfx_stylize.status(tmp_path / PATTERN).finished == tuple(range(1, 10))
    assert not list_temporary_files(tmp_path)


def test_full_disk_gives_one_error_and_the_run_resumes(reference_directory, tmp_path, monkeypatch):
    files, writes, sync = (reference_directory / "sim" / PATTERN, tmp_path / PATTERN), iter(range(12)), os.fsync

    def fsync_until_disk_full(file):
        if next(writes, None) is None:
            raise OSError(28, os.strerror(28))
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_disk_full)
        result = invoke_command("run", *files, "--frames=1-8", *FLAGS)
    assert (result.exit_code, "No space left on device" in result.output.splitlines()[-1]) == (3, True)
    assert 0 < len(vfx_stylize.status(files[1]).finished) < 8
    assert not [name for name in list_temporary_files(tmp_path) if "partial" in name]
    run_command("run", *files, "--frames=1-8", *FLAGS)
    assert len(read_frame_bytes(tmp_path).items() & read_frame_bytes(reference_directory / "out").items()) == 8


def test_concurrent_cold_starts_share_one_kernel_cache(tmp_path):
    code = (
        "import numpy as np, torch; from vfx_stylize.kernels.project import Projection, project_values\n"
        "view = Projection(np.array([[1., 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]), 8, 8)\n"
        "print(float(project_values(torch.ones(5), torch.full((5, 3), 3.0), view).sum()))"
    )
    environment = os.environ | {"WARP_CACHE_PATH": str(tmp_path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert [float(process.communicate()[0]) for process in processes] == [5.0] * 4
    assert list(tmp_path.rglob("*.o"))


def test_finished_frames_survive_a_move_unless_forced(copied_paths):
    before, notices = get_modification_times(copied_paths[1].parent), []
    output = copied_paths[1].with_name("smoke.$F4.vdb")
    report = vfx_stylize.stylize(copied_paths[0], output, on_notice=notices.append, **QUICK | {"threads": 2})
    assert get_modification_times(copied_paths[1].parent) == before
    assert notices == ["Finished already, and kept: frames 1-40"]
    assert report == vfx_stylize.stylize(*copied_paths, frames=2, force=True, **QUICK)
    assert dict(get_modification_times(copied_paths[1].parent).items() - before.items()).keys() == {"smoke.0002.vdb"}


def test_only_corrupt_and_missing_frames_are_rewritten(reference_directory, copied_paths):
    directory = copied_paths[1].parent
    vfx_stylize.stylize(*copied_paths, **QUICK)
    (directory / "smoke.0003.vdb").unlink()
    data = bytearray((directory / "smoke.0018.vdb").read_bytes())
    data[len(data) // 3] ^= 1
    (directory / "smoke.0018.vdb").write_bytes(data)
    next(directory.rglob("19.json")).write_text('{"format": 1, "stamp": 7}')
    rows = [line.split() for line in run_command("status", copied_paths[1]).output.splitlines()]
    assert rows == [["finished", "37", "1-2,4-17,20-40"], ["stale", "2", "18-19"], ["missing", "1", "3"]]
    before = get_modification_times(directory)
    vfx_stylize.stylize(*copied_paths, **QUICK)
    assert len(get_modification_times(directory).items() - before.items()) == 3
    assert read_frame_bytes(directory) == read_frame_bytes(reference_directory / "out")
    assert json.loads(run_command("status", copied_paths[1], "--json").output)["finished"] == list(FRAMES)


@pytest.mark.parametrize("changed", [4, 29, 37])
def test_changed_input_invalidates_only_dependent_frames(reference_directory, copied_paths, changed):
    file = copied_paths[0].with_name(f"smoke.{changed:04d}.vdb")
    modification_time = file.stat().st_mtime_ns
    write_smoke(file.parent, [changed], gain=1.5)
    os.utime(file, ns=(modification_time, modification_time))
    status = vfx_stylize.status(copied_paths[1], copied_paths[0], **QUICK)
    vfx_stylize.stylize(*copied_paths, force=True, **QUICK)
    differing = dict(
        read_frame_bytes(copied_paths[1].parent).items() - read_frame_bytes(reference_directory / "out").items()
    )
    assert changed in {int(name[6:10]) for name in differing} <= set(status.stale)
    assert status.finished


def test_changed_settings_style_image_and_frame_range_make_frames_stale(tmp_path):
    source, output = write_smoke(tmp_path / "sim", [1, 2]), tmp_path / PATTERN
    settings = QUICK | {"style": tmp_path / "look.png", "save_edits": True}
    image = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20)
    image.save(settings["style"])
    vfx_stylize.stylize(source, output, **settings)
    assert vfx_stylize.status(output).finished == (1, 2)
    assert vfx_stylize.status(output, source, **settings, seed=1).stale == (1, 2)
    image.rotate(90).save(settings["style"])
    assert vfx_stylize.status(output).stale == (1, 2)
    image.save(settings["style"])
    (tmp_path / "smoke.0002.vdb.edit").unlink()
    assert vfx_stylize.status(output).stale == (2,)
    write_smoke(tmp_path / "sim", [3])
    status = vfx_stylize.status(output)
    assert (status.finished, status.stale, status.missing) == ((1,), (2,), (3,))


def test_new_results_version_and_changed_builtin_model_make_frames_stale(tmp_path, monkeypatch):
    source, output = write_smoke(tmp_path / "sim", [1]), tmp_path / PATTERN
    vfx_stylize.stylize(source, output, model="swirls", style_size=64)
    assert vfx_stylize.status(output).finished == (1,)
    with monkeypatch.context() as patch:
        patch.setattr(cache_keys, "RESULTS_VERSION", cache_keys.RESULTS_VERSION + 1)
        assert vfx_stylize.status(output).stale == (1,)
    models = cache_keys.list_builtin_model_files()
    monkeypatch.setattr(cache_keys, "list_builtin_model_files", lambda: models | {"swirls": models["cells"]})
    assert vfx_stylize.status(output).stale == (1,)


def test_input_modified_during_a_run_leaves_its_frames_stale(tmp_path):
    source, output = write_smoke(tmp_path / "sim", range(1, 9)), tmp_path / PATTERN

    def overwrite_input(progress):
        if progress.done == 1:
            write_smoke(tmp_path / "sim", [4], gain=2)

    vfx_stylize.stylize(source, output, on_progress=overwrite_input, **QUICK)
    assert 4 in vfx_stylize.status(output).stale


def test_status_errors_name_the_missing_input(copied_paths, tmp_path):
    assert "no readable run notes" in invoke_command("status", tmp_path / PATTERN).output
    vfx_stylize.stylize(*copied_paths, **QUICK)
    assert "Give --input too" in invoke_command("status", copied_paths[1], "--seed=2").output
    shutil.rmtree(copied_paths[0].parent)
    assert "if it has moved" in invoke_command("status", copied_paths[1]).output
