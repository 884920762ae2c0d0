"""A farm's path mapping reaches every path of a job, and no other text."""

from pathlib import Path

import pytest

import shot_fixtures
from job_readers import read_deadline, read_openjd, read_tractor
from vfx_stylize import Job, Stage, farm, plan_training, plan_wedge
from vfx_stylize.jobs.job import ArgumentBuilder, decode_arguments

for_each_scheduler = pytest.mark.parametrize("scheduler", ["openjd", "deadline", "tractor"])


def read_mapped_arguments(job, scheduler, directory, rule, executable="x"):
    """Return the first task's command as a worker with the mapping `rule` decodes it, without --progress."""
    file, dirmaps = directory / "job", [(rule[0], "U:/", "UNC"), (*rule, "NFS")] * (scheduler == "tractor")
    farm(job, scheduler=scheduler, job=file, executable=executable, dirmaps=dirmaps)
    readers = {"openjd": read_openjd, "deadline": read_deadline, "tractor": lambda file, _: read_tractor(file)}
    *command, _ = decode_arguments(readers[scheduler](file, rule)[0].commands[0])
    return [argument.replace("/./", "/") for argument in command]


def build_job(root, name):
    """Return a job with every kind of path setting, in the directory `name` of `root`."""
    base = f"{root}/{name}"
    builder = ArgumentBuilder("task", f"{base}/in.$F4.vdb", f"{root}/out.####.vdb")
    settings = {
        "style": f"{base}/ink.png",
        "model": f"{base}/look.safetensors",
        "camera": f"{base}/camera.usda:/cameras/main",
        "scene": f"{base}/scene.usd",
        "mask": ["heat:0..1", f"{base}/mask.%04d.vdb:heat:0..1"],
        "collider": f"{base}/ground.vdb",
        "velocity": f"{base}/vel.####.vdb:v",
        "edit_from": f"{base}/surface.####.vdb",
        "style_for": [f"{root}/water.vdb={base}/waves.png", "0.5=swirls"],
        "paint_over": [f"{number}={base}/paint/{number}.png" for number in range(20)],
        "weights": f"{root}/weights",
        "prompt": "$5 {roses}",
    }
    builder.add_flags(settings)
    return Job("job", (builder.build_stage("solve", ["one"], memory_mib=512, numbered=False),))


@for_each_scheduler
@pytest.mark.parametrize("name", ["sh010", "my shot (2) {{x}} 100% é"])
def test_every_path_setting_is_mapped(scheduler, name, tmp_path):
    rule = "/show/", "/mnt/my show/"
    command = read_mapped_arguments(build_job("/show", name), scheduler, tmp_path, rule, "/show/bin/run")
    assert command == ["/mnt/my show/bin/run", *build_job("/mnt/my show", name).stages[0].arguments]


@for_each_scheduler
@pytest.mark.parametrize("root", ["Z:/", "//server/share/"])
def test_windows_paths_are_mapped(scheduler, root, tmp_path):
    paths = f"{root}sim/smoke.$F4.vdb", f"{root}ink.png"
    job = Job("job", (Stage("solve", (paths[0], f"--style={paths[1]}"), ("one",), numbered=False, paths=paths),))
    command = read_mapped_arguments(job, scheduler, tmp_path, (root, "/mnt/show/"))
    assert command == ["x", "/mnt/show/sim/smoke.$F4.vdb", "--style=/mnt/show/ink.png"]


def test_wedge_and_training_paths_are_mapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shot = shot_fixtures.write_smoke(tmp_path / "sim", [1, 2])
    Path("art").symlink_to(Path(__file__).parent / "stored/v1")
    wedge = plan_wedge(shot, output="wedge.png", vary={"style": ["swirls", "art/style.png"]})
    training = plan_training(shot, output="m.safetensors", style="swirls", start_from="art/models/look.safetensors")
    for job in (wedge, training):
        expected = [text.replace(f"{tmp_path}/", "/mnt/") for text in job.stages[0].arguments]
        assert read_mapped_arguments(job, "openjd", tmp_path, (str(tmp_path), "/mnt"))[1:] == expected
