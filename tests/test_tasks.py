"""Results are independent of how a shot is split into tasks, processes and threads."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import particle_fixtures
import vfx_stylize
import volume_fixtures
from commands import invoke_command, run_command
from shot_fixtures import FLAGS, QUICK, list_temporary_files, read_frame_bytes, write_liquid, write_smoke
from vfx_stylize.domains.volumes import VolumeDomain
from vfx_stylize.jobs.job import encoded
from vfx_stylize.methods.transport import TransportMethod

FRAMES = range(1, 20)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    source = write_smoke(directory / "sim", FRAMES)
    vfx_stylize.stylize(source, directory / "out/smoke.####.vdb", **QUICK)
    return source, read_frame_bytes(directory / "out")


@pytest.fixture
def solved_keyframes(monkeypatch):
    """The frame index of each transport solve in this process. At a spacing of 1, only keyframes are solved."""
    indices, load_support_frames = [], VolumeDomain.load_support_frames

    def record_solve(self, index, initial_edit):
        indices.append(index)
        return load_support_frames(self, index, initial_edit)

    monkeypatch.setattr(VolumeDomain, "load_support_frames", record_solve)
    return indices


def list_task_commands(stage):
    return [[*stage.arguments, *[f"--task={n}"] * stage.numbered] for n in range(1, len(stage.tasks) + 1)]


def run_job(job):
    for stage in job.stages:
        tasks = list_task_commands(stage)
        random.Random(0).shuffle(tasks)
        for task in [*tasks, tasks[0]]:
            run_command(*task)


@pytest.mark.parametrize("chunk", [None, 4, 100])
def test_shuffled_and_repeated_tasks_match_one_process_and_solve_each_keyframe_once(
    reference, tmp_path, solved_keyframes, chunk
):
    job = vfx_stylize.plan(reference[0], tmp_path / "smoke.####.vdb", chunk=chunk, **QUICK)
    run_job(job)
    run_command(*list_task_commands(job.stages[0])[0])
    assert read_frame_bytes(tmp_path) == reference[1]
    assert sorted(solved_keyframes) == list(range(len(FRAMES)))
    assert not list_temporary_files(tmp_path)


@pytest.mark.parametrize(
    ("write_shot", "settings"),
    [
        (lambda directory: write_smoke(directory, range(1, 9)), {"method": "lagrangian", "smoothing": 1.5}),
        (lambda path: write_smoke(path, range(2, 18, 2)), {"keyframe_spacing": 2, "attributes": "density,colour"}),
        (lambda directory: write_liquid(directory, 10), {"keyframe_spacing": 2}),
    ],
)
def test_every_method_resumes_exactly_from_stored_keyframes(tmp_path, write_shot, settings):
    source = write_shot(tmp_path / "sim")
    vfx_stylize.stylize(source, tmp_path / "one" / Path(source).name, **QUICK, **settings)
    run_job(vfx_stylize.plan(source, tmp_path / "many" / Path(source).name, chunk=3, **QUICK, **settings))
    assert read_frame_bytes(tmp_path / "many") == read_frame_bytes(tmp_path / "one")


def test_missing_or_corrupt_keyframes_are_solved_again(reference, tmp_path):
    job = vfx_stylize.plan(reference[0], tmp_path / "smoke.####.vdb", **QUICK)
    for task in list_task_commands(job.stages[0]):
        run_command(*task)
    corrupt, truncated, deleted, *_ = sorted(tmp_path.rglob("*.keyframe"))
    data = bytearray(corrupt.read_bytes())
    data[-100] ^= 1
    corrupt.write_bytes(data)
    truncated.write_bytes(truncated.read_bytes()[:-9])
    deleted.unlink()
    output = "".join(run_command(*task).output for stage in job.stages[1:] for task in list_task_commands(stage))
    assert f"{corrupt} is damaged" in output
    assert read_frame_bytes(tmp_path) == reference[1]
    assert not list_temporary_files(tmp_path)


def test_final_task_fails_if_a_frame_is_missing(reference, tmp_path):
    job = vfx_stylize.plan(reference[0], tmp_path / "smoke.####.vdb", frames="2-3", **QUICK)
    result = invoke_command(*job.stages[-1].arguments)
    assert (result.exit_code, "lacks frames 2-3" in result.output) == (1, True)


def test_task_refuses_a_shot_whose_frames_changed_after_planning(tmp_path):
    job = vfx_stylize.plan(write_smoke(tmp_path, range(1, 4)), tmp_path / "out/smoke.####.vdb", **QUICK)
    write_smoke(tmp_path, [4])
    assert "Write the job again" in invoke_command(*list_task_commands(job.stages[0])[0]).output


def test_job_runs_from_any_directory_without_network_or_weights_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_smoke(tmp_path / "sim", [1, 2])
    shutil.copy(Path(__file__).parents[1] / "docs/pictures/styles.jpg", "-look.jpg")
    job = vfx_stylize.plan("sim/smoke.$F4.vdb", "out/smoke.%04d.vdb", **QUICK | {"style": "-look.jpg"})
    monkeypatch.chdir(tmp_path / "sim")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr("socket.socket", None)
    for stage in job.stages:
        run_command(*map(encoded, list_task_commands(stage)[0]))
    assert vfx_stylize.status(tmp_path / "out/smoke.####.vdb").finished == (1, 2)
    assert [stage.gpu for stage in job.stages] == [False, False]


def test_plan_validates_weights_and_requests_gpus_only_to_solve(reference, tmp_path):
    with pytest.raises(vfx_stylize.StyleError, match="weights are not there"):
        vfx_stylize.plan(reference[0], tmp_path / "smoke.####.vdb", weights=tmp_path, **QUICK)
    job = vfx_stylize.plan(reference[0], tmp_path / "smoke.####.vdb", device="cuda", **QUICK)
    assert [stage.gpu for stage in job.stages] == [True, True, False]


def test_workers_match_one_process(reference, tmp_path):
    progress = []
    settings = QUICK | {"frames": "14-19"}
    report = vfx_stylize.stylize(
        reference[0], tmp_path / "smoke.####.vdb", workers=2, on_progress=progress.append, **settings
    )
    assert read_frame_bytes(tmp_path) == {name: data for name, data in reference[1].items() if name >= "smoke.0014"}
    assert (report.grid, progress[-1].done) == ("density", progress[-1].total)
    assert not list_temporary_files(tmp_path)


def test_worker_error_reaches_the_caller(reference, tmp_path):
    with pytest.raises(vfx_stylize.StyleError, match="weights are not there"):
        vfx_stylize.stylize(reference[0], tmp_path / "s.#.vdb", workers=2, frames="1-2", weights=tmp_path, **QUICK)


@pytest.mark.parametrize(
    "settings",
    [{}, {"renderer": "lit", "attributes": "position,density,colour", "nearest": 1, "histogram": 1}, {"liquid": True}],
)
def test_results_are_independent_of_thread_count(settings):
    """The frames are large enough that PyTorch would split its sums, and that every kernel runs in several ranges."""
    if settings.get("liquid"):
        frames, settings, name = particle_fixtures.make_shot(particle_fixtures.make_slab((60, 50, 24)), 2), {}, "P"
    else:
        frames, name = volume_fixtures.make_shot(2), "density"
        frames = [{k: v.repeat(2, 0).repeat(2, 1).repeat(2, 2) for k, v in frame.items()} for frame in frames]
    before = torch.get_num_threads()
    one, three = (vfx_stylize.stylize(frames, style="swirls", steps=2, threads=n, **settings)[1][name] for n in (1, 3))
    assert one.tobytes() == three.tobytes()
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("flag", "line"),
    [
        ("openjd", "openjd_progress: {}"),
        ("deadline", "Progress: {}%"),
        ("tractor", "TR_PROGRESS {}%"),
        ("opencue", "Progress: {}%"),
        ("alfred", "ALF_PROGRESS {}%"),
    ],
)
def test_progress_lines_use_the_scheduler_format(reference, tmp_path, flag, line):
    lines = run_command("convert", reference[0], tmp_path / "s.#.vdb", "--frames=1-2", f"--progress={flag}").stdout
    assert lines.splitlines() == [line.format(percent) for percent in (0, 50, 100)]


def test_json_mode_prints_only_events(reference, tmp_path):
    result = run_command("run", reference[0], tmp_path / "s.#.vdb", "--frames=1", "--json", *FLAGS)
    events = [json.loads(line) for line in result.output.splitlines()]
    assert [events[0]["event"], events[-1]] == ["notice", {"event": "done"}]
    assert events[-2] == {"event": "progress", "done": events[-2]["total"], "total": events[-2]["total"]}


def test_each_failure_has_its_exit_code_and_message(reference, tmp_path, monkeypatch):
    output = tmp_path / "s.#.vdb"
    missing = invoke_command("run", tmp_path / "x\nopenjd_env: A=b.vdb", output, "--progress=openjd", *FLAGS)
    assert missing.exit_code == 1
    assert sorted(line.split(":")[0] for line in missing.output.splitlines()) == ["Error", "openjd_fail"]
    assert invoke_command("run", reference[0], output, "--no-such-flag").exit_code == 2
    (tmp_path / "file").touch()
    blocked = invoke_command("run", reference[0], tmp_path / "file/s.#.vdb", "--json", *FLAGS)
    assert (blocked.exit_code, json.loads(blocked.stdout)["code"]) == (1, 1)

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TransportMethod, "solve_keyframe", raise_out_of_memory)
    out_of_memory = invoke_command("run", reference[0], output, *FLAGS)
    assert (out_of_memory.exit_code, "ran out of memory" in out_of_memory.output) == (4, True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    no_cuda = invoke_command("run", reference[0], output, "--device=cuda", *FLAGS)
    assert (no_cuda.exit_code, "no CUDA device" in no_cuda.output) == (4, True)
    assert not list(tmp_path.glob("*.vdb"))


def test_import_planning_status_and_invalid_input_do_not_load_pytorch(reference, tmp_path):
    code = """
import sys, numpy as np, vfx_stylize as v, vfx_stylize_cli.main
source, output = sys.argv[1:]
job = v.plan(source, output, style="swirls")
v.farm(job, scheduler="tractor", job="job.alf")
assert job.stages and v.status(output).missing and v.info(source) and v.builtin_models() and v.builtin_patterns()
assert v.plan(source, "network.#.vdb", model="swirls") and v.plan_training(output="m.safetensors", style="swirls")
assert v.plan_wedge(source, output="wedge.png", vary={"seed": [0, 1]}, style="swirls")
for call in (
    lambda: v.stylize("none.#.vdb", output, style="swirls"),
    lambda: v.stylize(source, output, style="none.png"),
    lambda: v.stylize(source, output, style="swirls", grid="none"),
    lambda: v.stylize(source, output, style="swirls", camera="none.json"),
    lambda: v.stylize(source, output, style="swirls", paint_over="1=none.png"),
    lambda: v.stylize(source, output, model="none"),
    lambda: v.stylize(np.ones(4), style="swirls"),
    lambda: v.apply(source, output, "again.#.vdb"),
    lambda: v.wedge("none.#.vdb", output="wedge.png", vary={"seed": [0]}, style="swirls"),
    lambda: v.train(source, output="m.safetensors", style="none.png"),
):
    try:
        call()
    except v.StylizeError as error:
        assert not {"torch", "warp"} & set(sys.modules), error
    else:
        sys.exit(f"line {call.__code__.co_firstlineno} raised nothing")
"""
    subprocess.run([sys.executable, "-c", code, reference[0], tmp_path / "s.#.vdb"], cwd=tmp_path, check=True)
