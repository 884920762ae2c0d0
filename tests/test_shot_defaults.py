"""Defaults come from every frame, and are kept with the output while a simulation grows."""

import json
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import particle_fixtures
import vfx_stylize
from commands import invoke_command, run_command
from shot_fixtures import FLAGS, QUICK, get_modification_times, read_frame_bytes, write_liquid, write_smoke
from vfx_stylize import Volume
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.caches.vdb.cache import VdbCache
from vfx_stylize.domains.volumes import VolumeDomain
from vfx_stylize.pipeline import shot_defaults
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.sources.measured_frames import select_measured_frames
from vfx_stylize.sources.shot_files import ShotFiles
from vfx_stylize.temporal.keyframes import BSplineKeyframeGraph, KeyframeGraph
from volume_fixtures import make_density, make_velocity

PATTERN = "smoke.####.vdb"
PUFF = make_density()[::2, ::2, ::2]


def write_volumes(directory, volumes):
    directory.mkdir(exist_ok=True)
    for number, volume in enumerate(volumes, 1):
        write_vdb(directory / f"smoke.{number:04d}.vdb", [("density", volume)])
    return directory / PATTERN


def make_ball(radius, first_index=(0, 0, 0)):
    distances = np.linalg.norm(np.mgrid[-8:8, -8:8, -8:8], axis=0)
    return Volume.from_dense(distances < radius, first_index=first_index)


def select_frames(pattern, required_indices=None):
    files = ShotFiles.from_pattern(pattern)
    shot = open_files(files, list(files.files), vfx_stylize.Settings(style="swirls", up="y"), ProgressReporter())
    return select_measured_frames(shot.source, required_indices)


def measure_change(source, result):
    return np.abs(result - source).sum() / source.sum()


def collect_notices(*arguments, **settings):
    notices = []
    vfx_stylize.stylize(*arguments, on_notice=notices.append, **QUICK | settings)
    return "\n".join(notices)


def test_one_large_or_distant_frame_is_selected_from_headers(tmp_path, monkeypatch):
    volumes = [make_ball(2.1 + index % 2) for index in range(40)]
    volumes[13], volumes[27] = make_ball(7), make_ball(2.5, first_index=(90, 0, 0))
    decoded, read_volume = [], VdbCache.read_volume
    monkeypatch.setattr(VdbCache, "read_volume", lambda *args: decoded.append(args[0].path) or read_volume(*args))
    assert select_frames(write_volumes(tmp_path, volumes)) == (0, 8, 13, 16, 23, 27, 31, 39)
    assert [path.name for path in decoded] == ["smoke.0014.vdb"]


@pytest.mark.parametrize("has_fixed_topology", [True, False])
def test_active_zeros_do_not_hide_the_only_frame_with_smoke(tmp_path, has_fixed_topology):
    balls = [make_ball(5 if has_fixed_topology else 4.1 + index % 2) for index in range(20)]
    volumes = [replace(ball, values=ball.values * (index == 6)) for index, ball in enumerate(balls)]
    assert 6 in select_frames(write_volumes(tmp_path, volumes))


def test_a_frame_that_is_still_being_written_fails_only_a_run_that_needs_it(tmp_path):
    source = write_smoke(tmp_path / "sim", range(1, 13))
    (tmp_path / "sim/smoke.0012.vdb").write_bytes((tmp_path / "sim/smoke.0012.vdb").read_bytes()[:200])
    vfx_stylize.stylize(source, tmp_path / "out" / PATTERN, frames=1, **QUICK)
    with pytest.raises(vfx_stylize.CacheError, match="0012"):
        vfx_stylize.stylize(source, tmp_path / "out" / PATTERN, **QUICK)
    write_smoke(tmp_path / "sim", [12, 13])
    assert vfx_stylize.status(tmp_path / "out" / PATTERN).finished == (1,)


@pytest.mark.parametrize("settings", [QUICK | {"smoothing": 0}, {"model": "swirls", "style_size": 64, "smoothing": 0}])
def test_a_flash_and_a_wisp_are_each_stylized_as_if_alone(settings):
    wisp, flash = 1e-3 * PUFF, 5 * PUFF
    frames = [wisp, wisp, flash, *[wisp] * 9]
    results, plain = (vfx_stylize.stylize(shot, frames="1,3", **settings) for shot in (frames, [PUFF] * 3))
    for source, result, expected in zip((wisp, flash), results, plain, strict=True):
        assert measure_change(source, result) == pytest.approx(measure_change(PUFF, expected), rel=0.5)


def test_a_flash_between_specks_decides_the_extinction_and_is_not_diluted(tmp_path):
    speck = Volume.from_dense(np.full((2, 2, 2), 1e-3), first_index=(10, 1, 6))
    source = write_volumes(tmp_path / "sim", [speck, speck, Volume.from_dense(5 * PUFF), *[speck] * 17])
    report = vfx_stylize.stylize(source, tmp_path / PATTERN, frames=3, **QUICK, smoothing=1)
    alone = vfx_stylize.stylize(tmp_path / "sim/smoke.0003.vdb", tmp_path / "alone.vdb", **QUICK)
    assert report.extinction == pytest.approx(alone.extinction, rel=0.05)
    box = (0, 0, 0), tuple(np.array(PUFF.shape) - 1)
    in_shot, still = (vfx_stylize.read(tmp_path / name)["density"] for name in ("smoke.0003.vdb", "alone.vdb"))
    assert measure_change(5 * PUFF, in_shot.to_dense(box)) > 0.6 * measure_change(5 * PUFF, still.to_dense(box))


@pytest.mark.parametrize(("alive", "resident_count"), [((1, 2, 3), 0), ((9,), 0), ((2,), 200)])
def test_particles_that_live_between_keyframes_are_stylized(alive, resident_count):
    rng = np.random.default_rng(0)
    resident, burst = rng.normal([4, 0, 0], 0.3, (resident_count, 3)), rng.normal(0, 0.3, (1500, 3))
    frames = [{"P": np.vstack([resident, burst[: len(burst) * (index in alive)]])} for index in range(10)]
    numbers = ",".join(str(index + 1) for index in alive)
    for index, result in zip(
        alive, vfx_stylize.stylize(frames, frames=numbers, **QUICK | {"style_size": 3}), strict=True
    ):
        assert np.linalg.norm(result["P"] - frames[index]["P"], axis=1)[resident_count:].mean() > 0.01


def test_a_flash_does_not_disturb_the_velocity_scale(tmp_path):
    directory, velocity = tmp_path / "sim", Volume.from_dense(make_velocity() * 24 / 0.3)
    directory.mkdir()
    for index, gain in enumerate([1, 1, 1, 1, 1000, 1]):
        grids = [("density", Volume.from_dense(gain * make_density(index))), ("vel", velocity)]
        write_vdb(directory / f"smoke.{index + 1:04d}.vdb", grids)
    report = vfx_stylize.stylize(directory / PATTERN, tmp_path / PATTERN, frames=1, **QUICK, smoothing=0)
    assert report.velocity_scale == pytest.approx(0.3, rel=0.1)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("growing")
    source = write_smoke(directory / "sim", range(1, 5))
    return directory, vfx_stylize.stylize(source, directory / "out" / PATTERN, **QUICK)


@pytest.fixture
def grown_paths(first_run, tmp_path):
    """The output of frames 1 to 4, and an input that has since gained two thicker frames."""
    shutil.copytree(first_run[0], tmp_path, dirs_exist_ok=True)
    return write_smoke(tmp_path / "sim", [5, 6], gain=2), tmp_path / "out" / PATTERN


def test_a_grown_shot_keeps_its_defaults_and_solves_only_new_keyframes(first_run, grown_paths, monkeypatch):
    directory, solved, load_support_frames = grown_paths[1].parent, [], VolumeDomain.load_support_frames
    monkeypatch.setattr(
        VolumeDomain, "load_support_frames", lambda *args: solved.append(args[1]) or load_support_frames(*args)
    )
    status = vfx_stylize.status(*reversed(grown_paths), **QUICK)
    before, notices = get_modification_times(directory), []
    assert (status.finished, status.stale, status.missing) == ((1, 2, 3), (4,), (5, 6))
    assert vfx_stylize.stylize(*grown_paths, on_notice=notices.append, **QUICK) == first_run[1]
    assert "The defaults are kept from frames 1-4. `run --force` decides them again" in notices
    assert solved == [4, 5]
    assert dict(before.items() - get_modification_times(directory).items()).keys() == {"smoke.0004.vdb"}
    assert len({json.dumps(vfx_stylize.info(path)["record"]) for path in directory.glob("*.vdb")}) == 1
    assert sorted(path.stem for path in directory.rglob("*.checkpoint")) == ["5", "6"]


@pytest.mark.parametrize(
    ("write_shot", "counts", "settings", "kept_count"),
    [
        (lambda directory, count: write_smoke(directory, range(1, count + 1)), (6, 8), {"method": "lagrangian"}, 5),
        (write_liquid, (8, 9), {"keyframe_spacing": 2}, 2),
    ],
)
def test_a_grown_shot_equals_one_run_with_the_same_defaults(tmp_path, write_shot, counts, settings, kept_count):
    name = Path(write_shot(tmp_path / "all", counts[1])).name
    (tmp_path / "sim").mkdir()
    for count in counts:
        for path in sorted((tmp_path / "all").iterdir())[:count]:
            shutil.copy(path, tmp_path / "sim")
        before = get_modification_times(tmp_path / "out")
        vfx_stylize.stylize(tmp_path / "sim" / name, tmp_path / "out" / name, **QUICK | settings)
    assert len(before.items() & get_modification_times(tmp_path / "out").items()) == kept_count
    shutil.copytree(tmp_path / "out", tmp_path / "whole", ignore=shutil.ignore_patterns("*.[0-9]???.*", "*.checkpoint"))
    settings = QUICK | settings | {"frames": f"1-{kept_count + 1}"}
    vfx_stylize.stylize(tmp_path / "sim" / name, tmp_path / "whole" / name, **settings)
    assert (
        len(read_frame_bytes(tmp_path / "out").items() & read_frame_bytes(tmp_path / "whole").items()) == kept_count + 1
    )


@pytest.mark.parametrize("graph", [KeyframeGraph(0, 1, 0.5), KeyframeGraph(0, 3, 2), BSplineKeyframeGraph(0, 2, 0, 1)])
def test_growth_within_the_limit_changes_no_weight(graph):
    def describe_frame(graph, index):
        ancestors = graph.get_ancestors(graph.get_required_keyframes(index))
        blends = [graph.get_blend_weights(other) for other in graph.get_edit_frames(index)]
        return blends, {keyframe: graph.get_dependencies(keyframe) for keyframe in ancestors}

    for count in range(2, 36, 3):
        short = replace(graph, frame_count=count)
        for index in range(count):
            limit = short.get_max_frame_count(short.get_required_keyframes(index), index)
            assert describe_frame(replace(graph, frame_count=limit or 99), index) == describe_frame(short, index)
            assert limit is None or index >= count - 16


@pytest.mark.parametrize("cause", ["force", "new take", "shorter take", "settings", "corrupt note"])
def test_defaults_are_decided_again(first_run, grown_paths, tmp_path, cause):
    if cause == "new take":
        write_smoke(tmp_path / "sim", range(1, 5), gain=2)
    elif cause == "shorter take":
        shutil.rmtree(tmp_path / "sim")
        write_smoke(tmp_path / "sim", [1, 2], gain=2)
    elif cause == "corrupt note":
        note = next(tmp_path.rglob("defaults.*.json"))
        note.write_text(note.read_text().replace('"y"', "7"))
    settings = QUICK | {"seed": int(cause == "settings"), "force": cause == "force"}
    assert vfx_stylize.stylize(*grown_paths, frames=1, **settings).extinction < 0.7 * first_run[1].extinction
    assert vfx_stylize.status(grown_paths[1]).finished == (1,)


def test_empty_frames_decide_no_defaults(tmp_path):
    empty = Volume.from_dense(np.zeros((1, 1, 1)))
    assert "holds nothing" in collect_notices(write_volumes(tmp_path / "sim", [empty] * 2), tmp_path / PATTERN)
    write_vdb(tmp_path / "sim/smoke.0003.vdb", [("density", Volume.from_dense(PUFF))])
    assert vfx_stylize.stylize(tmp_path / "sim" / PATTERN, tmp_path / PATTERN, **QUICK).extinction


def test_tasks_use_the_defaults_of_their_plan(first_run, grown_paths, tmp_path, monkeypatch):
    frames = {grown_paths[1]: 5, tmp_path / PATTERN: 1}
    jobs = [vfx_stylize.plan(grown_paths[0], output, frames=frame, **QUICK) for output, frame in frames.items()]
    monkeypatch.setattr(shot_defaults, "select_measured_frames", None)
    for job in jobs:
        for stage in job.stages:
            run_command(*stage.arguments)
    grown, new = (vfx_stylize.info(output, frame=frame)["record"]["settings"] for output, frame in frames.items())
    assert new["extinction"] < grown["extinction"] == first_run[1].extinction


def test_saved_settings_reproduce_the_run_and_serve_another_shot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).save('a "look".png')
    source, flags = (
        write_smoke(tmp_path / "sim", [1, 2]),
        ['--style=a "look".png', "--steps=2", "--renderer=unlit", "--detail=32"],
    )
    run_command("run", source, "first/#.vdb", *flags, "--threads=1", "--save-settings=looks/look.toml")
    saved = tomllib.loads(Path("looks/look.toml").read_text())
    assert saved.keys() >= {"extinction", "style_size", "velocity_scale", "up", "smoothing"}
    assert "threads" not in saved
    run_command("run", source, "second/#.vdb", "--settings=looks/look.toml")
    assert read_frame_bytes(tmp_path / "first") == read_frame_bytes(tmp_path / "second")
    other = write_smoke(tmp_path / "other", [1], gain=2)
    report = vfx_stylize.stylize(other, "third/#.vdb", **vfx_stylize.read_settings("looks/look.toml"))
    assert (report.extinction, report.style_size) == (saved["extinction"], saved["style_size"])


def test_saved_settings_replace_only_their_own_kind(tmp_path):
    path, arguments = tmp_path / "look.toml", ["run", write_smoke(tmp_path / "sim", [1]), tmp_path / PATTERN, *FLAGS]
    path.write_text("seed = 1\n")
    assert "is not a settings file that" in invoke_command(*arguments, "--save-settings", path).output
    assert "End its name with .toml" in invoke_command(*arguments, "--save-settings", tmp_path / PATTERN).output
    both = "--save-settings", path, "--settings", path, "--overwrite"
    assert "would overwrite the input" in invoke_command(*arguments, *both).output
    assert (path.read_text(), list(tmp_path.glob("*.vdb"))) == ("seed = 1\n", [])
    run_command(*arguments, "--save-settings", path, "--overwrite")
    vfx_stylize.stylize(PUFF, save_settings=path, **QUICK, seed=3)
    assert vfx_stylize.read_settings(path)["seed"] == 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mask": "none"}, "Nothing changes in frame 1: --mask is near 0"),
        ({"strength": 0.005}, "%) changes in frame 1: --strength is at most 0.005"),
        ({"animate": "strength=1:0,9:1"}, "Nothing changes in frame 1: --strength is at most 0 there"),
        ({"outline": 0, "interior": 0}, "--outline is 0 and --interior is 0"),
        ({"reach": 0, "max_gain": 1}, "--reach 0 and --max-gain 1"),
        ({"style": None, "style_for": "none=swirls"}, "the masks of --style-for cover almost nothing"),
        ({}, None),
    ],
)
def test_a_run_that_changes_almost_nothing_says_why(settings, expected):
    notices = collect_notices({"density": PUFF, "none": 0 * PUFF}, **settings)
    assert expected in notices if expected else " changes in " not in notices


def test_unchanged_particles_and_empty_frames_are_reported():
    (frame,) = particle_fixtures.make_shot(particle_fixtures.make_slab((14, 10, 5)), 1)
    assert "--mask is near 0" in collect_notices(frame | {"none": np.zeros(len(frame["P"]))}, mask="none")
    assert " changes in " not in collect_notices(frame)
    assert "Nothing changes in frame 1: there is nothing" in collect_notices([0 * PUFF, PUFF], frames=1, smoothing=0)


def test_a_camera_that_misses_the_smoke_fails_runs_and_plans_before_any_output(tmp_path):
    source, camera = write_smoke(tmp_path / "sim", [1, 2]), tmp_path / "camera.json"
    camera.write_text(json.dumps({"version": 1, "position": [11, 12, 60], "look_at": [11, 12, 600]}))
    for function in (vfx_stylize.stylize, vfx_stylize.plan):
        with pytest.raises(vfx_stylize.SettingsError, match="faces away from the smoke"):
            function(source, tmp_path / "out" / PATTERN, camera=camera, **QUICK)
    assert not (tmp_path / "out").exists()
    camera.write_text(json.dumps({"version": 1, "position": [-9, 12, 60], "look_at": [-9, 12, 0]}))
    assert "% of the smoke" in collect_notices(source, tmp_path / "out" / PATTERN, camera=camera, frames=1)
