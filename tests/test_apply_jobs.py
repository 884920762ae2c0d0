"""`apply`, and the solve of a surface, as farm jobs."""

from pathlib import Path

import numpy as np
import pytest

import surface_fixtures
import vfx_stylize
from commands import invoke_command, run_command
from job_readers import read_openjd
from shot_fixtures import QUICK, read_frame_bytes, write_liquid, write_smoke
from vfx_stylize.caches.formats import open_cache


def run_job_file(file):
    """Run each step's tasks in reverse order."""
    for step in read_openjd(Path(file)):
        for _, *arguments in reversed(step.commands):
            run_command(*arguments)


@pytest.fixture(scope="module")
def solved_smoke(tmp_path_factory):
    directory = tmp_path_factory.mktemp("solved")
    source, solved = write_smoke(directory / "sim", [1, 2, 3]), directory / "smoke.####.vdb"
    vfx_stylize.stylize(source, solved, save_edits=True, strength=0.5, mask="0.5", **QUICK)
    return source, solved


def test_apply_job_matches_apply_with_default_and_removed_controls(solved_smoke, tmp_path):
    controls = {"strength": 1.0, "mask": (), "collider": None, "displacement": None}
    vfx_stylize.apply(*solved_smoke, tmp_path / "one/s.#.vdb", **controls)
    job = vfx_stylize.plan_apply(*solved_smoke, tmp_path / "many/s.#.vdb", chunk=2, **controls)
    assert [stage.tasks for stage in job.stages] == [("frames 1-2", "frames 3")]
    assert str(solved_smoke[1]) in job.stages[0].paths
    vfx_stylize.farm(job, scheduler="openjd", job=tmp_path / "job.json")
    run_job_file(tmp_path / "job.json")
    assert read_frame_bytes(tmp_path / "many") == read_frame_bytes(tmp_path / "one")


def test_apply_job_is_validated_before_it_is_written(solved_smoke, tmp_path):
    other_source = write_smoke(tmp_path / "sim", [1, 2, 3], gain=2)
    flags = "--scheduler=openjd", "--job", tmp_path / "job.json"
    result = invoke_command("farm", "apply", other_source, solved_smoke[1], tmp_path / "s.#.vdb", *flags)
    assert (result.exit_code, "is not the frame that" in result.output) == (1, True)
    assert not (tmp_path / "job.json").exists()


def test_apply_job_merges_time_samples_after_its_last_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_liquid(tmp_path, 3)
    vfx_stylize.stylize(source, "solved.#.h5", save_edits=True, **QUICK)
    run_command("apply", source, "solved.#.h5", "one.usdc", "--strength=0.5")
    flags = "--strength=0.5", "--chunk=1", "--scheduler=openjd", "--job=job.json"
    run_command("farm", "apply", source, "solved.#.h5", "many.usdc", *flags)
    assert "lacks frames 1-3" in invoke_command(*read_openjd(Path("job.json"))[-1].commands[0][1:]).output
    run_job_file("job.json")
    for name in ("one", "many"):
        vfx_stylize.convert(f"{name}.usdc", f"{name}/p.#.h5")
    assert len(expected := read_frame_bytes(tmp_path / "one")) == 3
    assert read_frame_bytes(tmp_path / "many") == expected


def read_vertices(path):
    return open_cache(path).read_points().positions


@pytest.mark.parametrize("suffix", ["vdb", "bobj.gz"])
def test_surface_job_matches_one_process(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    positions, normals, quads = surface_fixtures.make_torus(64, 25)
    triangles = np.concatenate([quads[:, :3], quads[:, [0, 2, 3]]])
    for number in (1, 2):
        path = tmp_path / f"in.{number}.{suffix}"
        if suffix == "vdb":
            surface_fixtures.write_level_sets(path, surface=surface_fixtures.measure_sphere((24 + number, 24, 24), 14))
        else:
            surface_fixtures.write_bobj(path, positions + np.float32(number / 2), normals, triangles)
    vfx_stylize.stylize(f"in.#.{suffix}", f"one.#.{suffix}", **surface_fixtures.LOOK)
    options = {"scheduler": "openjd", "job": "job.json", "chunk": 1}
    vfx_stylize.farm(f"in.#.{suffix}", f"many.#.{suffix}", **options, **surface_fixtures.LOOK)
    run_job_file("job.json")
    read_shape = surface_fixtures.read_distances if suffix == "vdb" else read_vertices
    source, one, many = (read_shape(tmp_path / f"{name}.2.{suffix}") for name in ("in", "one", "many"))
    assert np.array_equal(many, one)
    assert not np.array_equal(many, source)
