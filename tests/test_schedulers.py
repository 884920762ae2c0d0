"""Jobs for each scheduler. The only real client that runs is openjd, which runs jobs locally."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import opencue
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import job_readers
import volume_fixtures
from commands import invoke_command, run_command
from job_readers import READERS
from vfx_stylize import Job, OutputError, SettingsError, Stage, farm, status
from vfx_stylize.jobs import deadline
from vfx_stylize.jobs.job import decode_arguments

JOB = Job(
    "smoke",
    (
        Stage(
            "solve", ("task", "/show/my shot/smoke.####.vdb", "--threads=4"), ("a", "b", "c"), gpu=True, memory_mib=2560
        ),
        Stage("write", ("task", "/show/smoke.$F4.vdb"), ("only",)),
        Stage("finish", ("task", "/show/smoke.%04d.vdb"), ("tidy",), numbered=False),
    ),
)
SPECIAL_STRINGS = [
    *" \"'`$%#{}[]()<>\\\n\r\t;&|~*?!=-@^,é煙\U0001f525\x85\u2028\udcff",
    *("####", "$F4", "${F4}", "%04d", "%D(x)", "%%", "{{Param.X}}", "{{", "}}", "#IFRAME#", "#JOB#", "%{FRAME}"),
    *("<QUOTE>", "<STARTFRAME>", "$(echo x)", "[list x]", "--encoded=", "--append=", "/a/b", "word", "  "),
]
TEXTS = st.lists(st.sampled_from(SPECIAL_STRINGS), min_size=1, max_size=4).map("".join) | st.text(max_size=6)
for_each_scheduler = pytest.mark.parametrize("scheduler", READERS)


@pytest.fixture(autouse=True)
def cuebot(monkeypatch):
    """No test reaches a Cuebot or an installed Deadline."""
    launched = []

    def launch_spec(spec):
        launched.append(spec)
        return [SimpleNamespace(name=lambda: "show-shot-me_smoke")]

    monkeypatch.setattr(opencue.api, "launchSpecAndWait", launch_spec)
    monkeypatch.setattr(opencue.Cuebot, "getStub", lambda *_: pytest.fail("a Cuebot was called"))
    monkeypatch.delenv("DEADLINE_PATH", raising=False)
    return launched


@pytest.fixture
def shot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    volume_fixtures.write_shot(tmp_path / "sim", 3)
    return "sim/smoke.####.vdb"


def write_mock_executable(directory, name, script):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(script)
    (directory / name).chmod(0o755)
    return directory / name


def read_commands(file, scheduler):
    return [decode_arguments(command) for step in READERS[scheduler](file) for command in step.commands]


@for_each_scheduler
def test_job_file_preserves_task_order_and_gpu_requests(scheduler, tmp_path):
    farm(JOB, scheduler=scheduler, job=tmp_path / "job", executable="/opt/my tools/vfx-stylize")
    steps = READERS[scheduler](tmp_path / "job")
    assert [(step.name, step.dependency, step.gpu) for step in steps] == [
        ("solve", None, True),
        ("write", "solve", False),
        ("finish", "write", False),
    ]
    numbers = [[["--task=1"], ["--task=2"], ["--task=3"]], [["--task=1"]], [[]]]
    assert read_commands(tmp_path / "job", scheduler) == [
        ["/opt/my tools/vfx-stylize", *stage.arguments, f"--progress={scheduler}", *number]
        for stage, tasks in zip(JOB.stages, numbers, strict=True)
        for number in tasks
    ]
    assert "/show/my shot/smoke.####.vdb" in steps[0].commands[0], "a usual path stays readable"


@for_each_scheduler
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(texts=st.lists(TEXTS, min_size=1, max_size=12), name=TEXTS)
@example(texts=SPECIAL_STRINGS, name="".join(SPECIAL_STRINGS))
@example(texts=[*map("/a{}b".format, SPECIAL_STRINGS), *map("a {}".format, SPECIAL_STRINGS), ""], name="")
def test_any_argument_reaches_the_task_unchanged(scheduler, tmp_path_factory, texts, name):
    file = tmp_path_factory.getbasetemp() / f"{scheduler}.job"
    farm(Job(name, (Stage(name, tuple(texts), (name,)),)), scheduler=scheduler, job=file, executable="/bin/x")
    assert read_commands(file, scheduler) == [["/bin/x", *texts, f"--progress={scheduler}", "--task=1"]]


def test_openjd_client_delivers_any_argument(tmp_path):
    output = tmp_path / "arguments.json"
    script = f"#!{sys.executable} -IS\nimport json, sys\njson.dump(sys.argv[1:], open({str(output)!r}, 'w'))"
    texts = [*SPECIAL_STRINGS, *(f"a{special} b" for special in SPECIAL_STRINGS)]
    job = Job("echo", (Stage("echo", tuple(texts), ("one",)),))
    echo = write_mock_executable(tmp_path / "it's $HOME {x}", "echo", script)
    farm(job, scheduler="openjd", job=tmp_path / "job.yaml", executable=echo, submit=True)
    assert decode_arguments(json.loads(output.read_text())) == [*texts, "--progress=openjd", "--task=1"]


def test_openjd_maps_a_moved_shot_and_matches_a_single_process_run(tmp_path, monkeypatch):
    show, mount = tmp_path / "shów", tmp_path / "worker's mount"
    directory = "it's {{a}} $hot [é] 100%"
    volume_fixtures.write_shot(show / directory, 3)
    monkeypatch.chdir(show)
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).save("ink $1.png")
    shot, output = f"{directory}/smoke.$F4.vdb", f"{directory}/farm.%04d.vdb"
    flags = ("--style", "ink $1.png", "--velocity", f"{shot}:vel", "--renderer=unlit", "--steps=2", "--device=cpu")
    run_command("run", shot, tmp_path / "one.####.vdb", *flags)
    run_command("farm", shot, output, *flags, "--scheduler=openjd", "--job", tmp_path / "job.json", "--threads=1")

    monkeypatch.chdir(tmp_path)
    show.rename(mount)
    rule = {"source_path_format": "POSIX", "source_path": str(show), "destination_path": str(mount)}
    rules = json.dumps({"version": "pathmapping-1.0", "path_mapping_rules": [rule]})
    command = [Path(sys.executable).with_name("openjd"), "run", "job.json", "--path-mapping-rules", rules]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "openjd_progress: 100" in process.stdout) == (0, True), process.stdout
    mount.rename(show)

    assert status(show / output).finished == (1, 2, 3), "the notes keep the submitter's paths"
    for frame in ("0001", "0002", "0003"):
        farm_density = volume_fixtures.read_density(show / directory / f"farm.{frame}.vdb")
        assert np.array_equal(farm_density, volume_fixtures.read_density(tmp_path / f"one.{frame}.vdb"))
        assert not np.array_equal(farm_density, volume_fixtures.read_density(show / directory / f"smoke.{frame}.vdb"))


def test_submit_options_reach_each_scheduler(tmp_path):
    options = {"name": "sh010 smoke", "pool": "fx", "gpu_group": "cuda"}
    for scheduler in READERS:
        priority = None if scheduler == "openjd" else 70
        tags = ["linux"] if scheduler == "opencue" else ["linux", "big"]
        farm(JOB, scheduler=scheduler, job=tmp_path / scheduler, priority=priority, tags=tags, **options)

    template = json.loads((tmp_path / "openjd").read_text())
    amounts = {"gpu": 1, "gpu.memory": 2560, "vcpu": 4, "memory": 2560}
    assert template["name"] == "sh010 smoke"
    assert template["steps"][0]["hostRequirements"] == {
        "amounts": [{"name": f"amount.worker.{name}", "min": amount} for name, amount in amounts.items()],
        "attributes": [{"name": "attr.pool", "allOf": ["fx"]}, {"name": "attr.tags", "allOf": ["linux", "big"]}],
    }
    assert os.access(job_readers.read_openjd(tmp_path / "openjd")[0].commands[0][0], os.X_OK)

    expected = {"BatchName": "sh010 smoke", "Priority": "70", "Pool": "fx", "Group": "cuda", "LimitGroups": "linux,big"}
    expected["Comment"] = "Each task needs about 2560 MiB of memory"
    assert job_readers.read_deadline_info(tmp_path / "deadline")[0][0].items() >= expected.items()

    job, _, options, *_ = job_readers.evaluate_tractor_script(tmp_path / "tractor")
    assert job[:5] == ["job", "-title", "sh010 smoke", "-priority", "70"]
    assert options == ["options", "-service", "fx && cuda && @.nCPUs >= 4 && @.mem >= 2.5", "-tags", "linux big"]

    job = ElementTree.parse(tmp_path / "opencue").find("job")
    assert (job.get("name"), job.findtext("priority")) == ("sh010_smoke", "70")
    layer = job.find("layers/layer")
    expected = {"services/service": "fx", "tags": "linux", "cores": "4.0", "memory": "2560m", "gpu_memory": "2560m"}
    assert {key: layer.findtext(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("scheduler", "options", "message"),
    [
        ("slurm", {}, "not a choice"),
        ("openjd", {"priority": 5}, "holds none"),
        ("openjd", {"pool": "3d"}, "Start with a letter"),
        ("openjd", {"executable": "/a/{{b}}"}, "plain path"),
        ("deadline", {"priority": 101}, "0 to 100"),
        ("deadline", {"pool": "fx\nPriority=100"}, "not a name"),
        ("tractor", {"tags": ["a} {b"]}, "not a name"),
        ("tractor", {"executable": "/a/%h"}, "plain path"),
        ("opencue", {"executable": "/a/#JOB#"}, "plain path"),
        ("tractor", {"executable": "/a -b/c"}, "plain path"),
        ("tractor", {"dirmaps": [("Z:/", "/mnt/}")]}, "a destination and a zone"),
        ("deadline", {"dirmaps": [("Z:/", "/mnt/", "NFS")]}, "holds none"),
        ("opencue", {"tags": ["linux", "big"]}, "cannot require them all"),
        ("opencue", {"tags": ["fx"]}, "three or more"),
        ("opencue", {"tags": ["big-mem"]}, "three or more"),
        ("opencue", {"memory": 0}, "out of range"),
        ("opencue", {"style": "swirls"}, "Give a shot, or a Job"),
    ],
)
def test_unsupported_option_is_refused(scheduler, options, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        farm(JOB, scheduler=scheduler, job=tmp_path / "job", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("executable", ["vfx-stylize", "/opt/run", "C:/tools/run.exe", "//server/tools/run", "bin/run"])
def test_only_a_relative_executable_is_made_absolute(executable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    farm(JOB, scheduler="deadline", job="job", executable=executable)
    assert read_commands(tmp_path / "job", "deadline")[0][0] == (
        str(tmp_path / executable) if executable == "bin/run" else executable
    )


def test_missing_pyoutline_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outline", None)
    with pytest.raises(SettingsError, match="pip install opencue-pyoutline"):
        farm(JOB, scheduler="opencue", job=tmp_path / "job")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("none.####.vdb", "out.####.vdb", "--style", "swirls"), "matches no file"),
        (("SHOT", "out.####.vdb", "--style", "none.png"), "no such picture"),
        (("SHOT", "out.####.vdb", "--style", "swirls", "--weights", "sim"), "weights are not there"),
        (("SHOT", "sim/smoke.0001.vdb/out.####.vdb", "--style", "swirls"), "not a writable directory"),
        (("wedge", "SHOT", "--output", "w.png", "--vary", "style=swirls,none.png"), "no such picture"),
        (("wedge", "SHOT", "--output", "w.png", "--style", "swirls", "--vary", "grid=density,heat"), "heat"),
        (("wedge", "SHOT", "--output", "w.png", "--style", "swirls", "--vary", "threads=1,2"), "cannot try"),
        (("train", "none.####.vdb", "--output", "m.safetensors", "--style", "swirls"), "matches no file"),
        (("train", "--output", "m.safetensors", "--style", "none.png"), "no such picture"),
        (("train", "--output", "m.safetensors", "--style", "swirls", "--start-from", "no.safetensors"), "no.safe"),
    ],
)
def test_invalid_input_is_never_submitted(arguments, message, shot, cuebot):
    command = [shot if argument == "SHOT" else argument for argument in arguments]
    result = invoke_command("farm", *command, "--scheduler", "opencue", "--job", "job.xml", "--submit")
    assert result.exit_code != 0
    assert message in result.output
    assert not cuebot
    assert not Path("job.xml").exists()


def test_job_file_replaces_only_a_job_file(shot):
    Path("look.toml").write_text('style = "swirls"')
    Path("link.json").symlink_to("look.toml")
    arguments = ("farm", shot, "out.####.vdb", "--settings", "look.toml", "--scheduler", "tractor", "--job")
    for name in ("look.toml", "link.json", "new/../look.toml", "sim/smoke.0002.vdb"):
        before = Path(name).resolve().read_bytes()
        assert "is not a job" in invoke_command(*arguments, name).output
        assert Path(name).resolve().read_bytes() == before
    for scheduler in [*READERS, "openjd"]:
        farm(JOB, scheduler=scheduler, job="job")
        assert len(READERS[scheduler](Path("job").absolute())) == 3


def test_failed_write_keeps_the_previous_job_file(tmp_path, monkeypatch):
    farm(JOB, scheduler="deadline", job=tmp_path / "job")
    before, write = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}, Path.write_text

    def write_until_disk_full(path, text, *arguments, **options):
        if text.startswith("-Submit"):
            raise OSError(28, "No space left on device")
        write(path, text, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", write_until_disk_full)
    with pytest.raises(OutputError, match="No space left"):
        farm(JOB, scheduler="deadline", job=tmp_path / "job", priority=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(("scheduler", "client"), [("deadline", "deadlinecommand"), ("tractor", "tractor-spool")])
def test_submit_runs_the_scheduler_client(scheduler, client, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    file, notices = tmp_path / "my $job", []

    def submit():
        farm(JOB, scheduler=scheduler, job=file, submit=True, on_notice=notices.append)

    with pytest.raises(OutputError, match=f"written but not submitted, as there is no {client}"):
        submit()
    write_mock_executable(tmp_path / "bin", client, '#!/bin/sh\necho "$# $1"; echo JobID=1; echo JobID=2; echo JobID=3')
    submit()
    assert notices[0] == f"1 {file}"
    write_mock_executable(tmp_path / "bin", client, "#!/bin/sh\necho 'No licence.' >&2; exit 7")
    with pytest.raises(OutputError, match="ended with code 7: No licence"):
        submit()


def test_partial_deadline_submission_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("DEADLINE_PATH", str(tmp_path / "bin"))
    write_mock_executable(tmp_path / "bin", "deadlinecommand", "#!/bin/sh\necho JobID=1; echo 'Error: no such pool'")
    with pytest.raises(OutputError, match="took 1 of its 3"):
        farm(JOB, scheduler="deadline", job=tmp_path / "job", submit=True)


def test_deadline_is_found_through_its_macos_location_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(deadline, "MACOS_LOCATION_FILE", tmp_path / "DEADLINE_PATH")
    (tmp_path / "DEADLINE_PATH").write_text(f"{tmp_path / 'bin'}\n")
    write_mock_executable(tmp_path / "bin", "deadlinecommand", "#!/bin/sh\necho JobID=1; echo JobID=2; echo JobID=3")
    notices = []
    farm(JOB, scheduler="deadline", job=tmp_path / "job", submit=True, on_notice=notices.append)
    assert notices == ["JobID=1", "JobID=2", "JobID=3"]


def test_missing_openjd_client_error_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(OutputError, match="pip install openjd-cli"):
        farm(JOB, scheduler="openjd", job=tmp_path / "job.json", submit=True)


def test_opencue_submit_launches_the_spec(tmp_path, cuebot, monkeypatch):
    notices = []
    farm(JOB, scheduler="opencue", job=tmp_path / "job", submit=True, on_notice=notices.append)
    assert (cuebot, notices) == ([(tmp_path / "job").read_text()], ["Launched show-shot-me_smoke"])

    def raise_cue_exception(spec):
        raise opencue.CueException("no such show")

    monkeypatch.setattr(opencue.api, "launchSpecAndWait", raise_cue_exception)
    with pytest.raises(OutputError, match="no such show"):
        farm(JOB, scheduler="opencue", job=tmp_path / "job", submit=True)


def test_cuda_job_requests_gpus_without_a_local_gpu(shot):
    run_command("farm", shot, "out.####.vdb", "--style=swirls", "--device=cuda", "--scheduler=openjd", "--job=job.json")
    *solve_steps, finish = job_readers.read_openjd(Path("job.json"))
    assert all(step.gpu and "--device=cuda" in step.commands[0] for step in solve_steps)
    assert not finish.gpu


def run_from_other_directory(file, monkeypatch):
    ((_, *command),) = job_readers.read_tractor(Path(file).absolute())[0].commands
    monkeypatch.chdir(Path("sim").absolute())
    return run_command(*command).output


def test_wedge_runs_as_a_job(shot, tmp_path, monkeypatch):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8)).save("ink, $wet.png")
    flags = ("--vary", "style=swirls", "--vary", "style=ink, $wet.png", "--steps", 2, "--cone", 0, "--size", 48)
    run_command("farm", "wedge", shot, "--output", "w.png", *flags, "--scheduler", "tractor", "--job", "job.alf")
    assert "TR_PROGRESS 100%" in run_from_other_directory("job.alf", monkeypatch)
    sheet = np.asarray(Image.open(tmp_path / "w.png"))
    left, right = np.hsplit(sheet[:40], 2)
    assert left.any()
    assert not np.array_equal(left, right)


def test_training_runs_as_a_job(shot, tmp_path, monkeypatch):
    options = ("--style", "swirls", "--steps", 2, "--patch", 16, "--width", 4, "--views", 1, "--preview-every", 0)
    run_command("farm", "train", shot, "--output", "m.safetensors", *options, "--scheduler=tractor", "--job=job.alf")
    assert not (tmp_path / "m.safetensors").exists()
    assert "TR_PROGRESS 100%" in run_from_other_directory("job.alf", monkeypatch)
    assert (tmp_path / "m.safetensors").is_file()
