"""No writer replaces an input or a file that is not the product's own output."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import shot_fixtures
import vfx_stylize
from commands import invoke_command, run_command
from vfx_stylize import OutputError, SettingsError, StylizeError, Volume
from vfx_stylize.outputs import lock
from vfx_stylize.sources.style_image import Style

STORED = Path(__file__).parent / "stored" / "v1"
SIM, OUT = "sim/smoke.####.vdb", "out/smoke.####.vdb"
TINY_TRAINING = ["--steps=2", "--width=4", "--patch=16", "--views=1"]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shot_fixtures.write_smoke(Path("sim"), range(1, 4))
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save("style.png")


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(message, *arguments):
    before, result = read_tree(), invoke_command(*arguments)
    assert result.exit_code == 1, result.output
    assert message in result.output
    assert read_tree() == before


def test_swapped_arguments_keep_the_simulation():
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS, "--save-edits")
    for arguments in (["run", OUT, SIM, *shot_fixtures.FLAGS], ["run", OUT, SIM, *shot_fixtures.FLAGS, "--force"]):
        assert_refused("sim/smoke.0001.vdb: it exists and is not a cache that vfx-stylize", *arguments)
    assert_refused("--overwrite", "farm", OUT, SIM, *shot_fixtures.FLAGS, "--scheduler=openjd", "--job=job.json")
    shutil.copytree("sim", "other")
    assert_refused("--overwrite", "apply", SIM, OUT, "other/smoke.####.vdb")
    run_command("apply", SIM, OUT, "other/smoke.####.vdb", "--overwrite")
    run_command("apply", SIM, OUT, "other/smoke.####.vdb", "--strength=0.5")
    run_command("run", OUT, SIM, *shot_fixtures.FLAGS, "--overwrite")
    assert vfx_stylize.info(SIM)["record"]


def test_unchanged_frames_are_recognised_without_run_notes():
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS, "--strength=0")
    shutil.rmtree("out/.vfx-stylize")
    assert_refused("--overwrite", "run", OUT, SIM, *shot_fixtures.FLAGS)
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS)
    assert vfx_stylize.info(OUT)["record"]["settings"]["strength"] == 1


def test_a_foreign_last_frame_is_refused_before_the_first_is_written():
    Path("out").mkdir()
    Path("out/smoke.0003.vdb").write_bytes(b"another program's data")
    assert_refused("smoke.0003.vdb", "run", SIM, OUT, *shot_fixtures.FLAGS)


def test_convert_replaces_only_its_own_output():
    np.savez("foreign.npz", density=np.ones((4, 4, 4), np.float32))
    assert_refused("--overwrite", "convert", "sim/smoke.0001.vdb", "foreign.npz")
    run_command("convert", "foreign.npz", "copy.npz")
    assert_refused("--overwrite", "convert", "copy.npz", "foreign.npz")
    run_command("convert", "sim/smoke.0002.vdb", "copy.npz")
    assert vfx_stylize.info("copy.npz")["record"] is None
    run_command("run", "sim/smoke.0001.vdb", "copy.npz", *shot_fixtures.FLAGS)


def test_samples_and_written_frames_are_replaced_only_by_their_writer():
    sample = ["sample", "plume", "plume", "--resolution=16", "--frames=1"]
    run_command(*sample)
    run_command(*sample, "--seed=1")
    for _ in range(2):
        vfx_stylize.write("written.vdb", np.ones((4, 4, 4), np.float32))
    for path in ("plume/plume.0001.vdb", "written.vdb"):
        assert_refused("--overwrite", "run", "sim/smoke.0001.vdb", path, *shot_fixtures.FLAGS)
        assert_refused("--overwrite", "convert", "sim/smoke.0001.vdb", path)
    shutil.copy("written.vdb", "plume/plume.0001.vdb")
    assert_refused("--overwrite", *sample)
    np.savez("foreign.npz", density=np.ones((4, 4, 4), np.float32))
    with pytest.raises(OutputError, match="it exists"):
        vfx_stylize.write("foreign.npz", np.zeros((4, 4, 4), np.float32))
    vfx_stylize.write("foreign.npz", np.full((4, 4, 4), 2, np.float32), overwrite=True)
    assert vfx_stylize.read("foreign.npz")["density"].values.max() == 2


def test_overwrite_never_extends_to_an_input(tmp_path, monkeypatch):
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS, "--style=style.png")
    shutil.copy("style.png", "look.preview.png")
    Path("settings.vdb").write_text('style = "swirls"')
    monkeypatch.setenv("HOME", str(tmp_path))
    for arguments in (
        ["run", SIM, SIM, *shot_fixtures.FLAGS],
        ["run", "sim/smoke.0001.vdb", "settings.vdb", "--settings=settings.vdb"],
        ["convert", SIM, SIM],
        ["preview", SIM, OUT, "--output=style.png"],
        ["wedge", SIM, "--output=style.png", "--style=style.png", "--vary=strength=1"],
        ["train", SIM, "--output=look.safetensors", "--style=look.preview.png"],
        ["wedge", SIM, "--output=style.png", "--style=~/style.png", "--vary=strength=1"],
        ["preview", SIM, OUT, "--output=~/style.png"],
        ["run", "sim/smoke.0001.vdb", "settings.vdb", "--settings=~/settings.vdb"],
    ):
        assert_refused("it would overwrite the input", *arguments, "--overwrite")


@pytest.mark.parametrize("suffix", ["png", "gif", "mp4"])
def test_a_preview_replaces_only_a_preview(suffix):
    preview = ["preview", SIM, "--size=32", f"--output=look.{suffix}"]
    shutil.copy("style.png", f"look.{suffix}")
    assert_refused("--overwrite", *preview)
    run_command(*preview, "--overwrite")
    run_command(*preview)
    shutil.copy(STORED / f"unmarked/preview.{suffix}", f"look.{suffix}")
    run_command(*preview)


def test_a_painted_preview_is_the_artists_file_even_with_our_metadata():
    run_command("preview", SIM, "--size=32", "--output=look.png")
    image, text = Image.open("look.png"), PngImagePlugin.PngInfo()
    for key, value in image.text.items():
        text.add_text(key, value)
    image.paste(255, (10, 10, 14, 14))
    image.save("look.png", pnginfo=text)
    assert_refused("unmodified preview", "preview", SIM, "--size=32", "--output=look.png")


def test_wedges_and_reports_replace_only_their_own_kind():
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS)
    wedge = ["wedge", SIM, "--size=32", "--output=wedge.jpg", "--vary=strength=1", *shot_fixtures.FLAGS]
    report = ["report", SIM, OUT, "--size=32", "--output=notes.html"]
    Image.open("style.png").save("wedge.jpg")
    Path("notes.html").write_text("<!doctype html><title>Dailies</title>")
    for arguments in (wedge, report):
        assert_refused("--overwrite", *arguments)
        run_command(*arguments, "--overwrite")
        run_command(*arguments)
    shutil.copy(STORED / "unmarked/wedge.jpg", "wedge.jpg")
    run_command(*wedge)


def test_a_model_is_replaced_only_by_one_of_the_same_style():
    train = ["train", SIM, "--output=look.safetensors", *TINY_TRAINING]
    run_command(*train, "--style=swirls")
    assert_refused("a model of this style", *train, "--style=cells")
    run_command(*train, "--style=swirls", "--seed=1")
    run_command(*train, "--style=cells", "--overwrite")


@pytest.mark.parametrize(
    ("source", "name"), [("plume.0002.vdb", "converted.npz"), ("liquid.0002.bgeo.sc", "converted.bhclassic")]
)
def test_version_1_conversions_are_replaced(source, name):
    shutil.copy(STORED / "unmarked" / name, name)
    run_command("convert", STORED / "sim" / source, name)
    assert Path(name).read_bytes() != (STORED / "unmarked" / name).read_bytes()


def test_version_1_stylized_frames_are_replaced():
    shutil.copytree(STORED / "edits", "out")
    run_command("run", SIM, "out/plume.####.vdb", *shot_fixtures.FLAGS, "--save-edits")
    assert vfx_stylize.info("out/plume.0001.vdb")["record"]["settings"]["style"] == "swirls"


def test_overwrite_reaches_every_task_of_a_job():
    shutil.copytree("sim", "out")
    for stage in vfx_stylize.plan(SIM, OUT, overwrite=True, **shot_fixtures.QUICK).stages:
        for task in [*range(1, len(stage.tasks) + 1)] * 2:
            run_command(*stage.arguments, f"--task={task}")
    assert vfx_stylize.status(OUT).finished == (1, 2, 3)


@pytest.mark.parametrize("name", ["vel", "density"])
def test_a_displacement_never_replaces_another_grid(name):
    arguments = "run", SIM, OUT, *shot_fixtures.FLAGS, f"--displacement={name}"
    assert_refused(f"it would replace the grid {name!r}", *arguments)


@pytest.mark.parametrize("name", ["P", "v"])
def test_a_displacement_never_replaces_another_attribute(name):
    liquid = shot_fixtures.write_liquid(Path("liquid"), 2)
    assert_refused(f"the attribute {name!r}", "run", liquid, "out/#.h5", "--style=swirls", f"--displacement={name}")


def test_a_displacement_replaces_an_earlier_displacement():
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS, "--displacement=offset")
    run_command("run", OUT, "twice/#.vdb", *shot_fixtures.FLAGS, "--displacement=offset")
    assert [grid["name"] for grid in vfx_stylize.info("twice/#.vdb")["grids"]].count("offset") == 1


def test_colour_never_replaces_a_field_of_another_type():
    density = Volume.from_dense(np.ones((16, 16, 16), np.float32))
    with pytest.raises(StylizeError, match="'Cd' is not an RGB colour"):
        vfx_stylize.stylize({"density": density, "Cd": density}, style="swirls", attributes="colour")
    with pytest.raises(SettingsError, match="it would replace the grid 'Cd'"):
        vfx_stylize.stylize(density, style="swirls", attributes="position,colour", displacement="Cd")


def test_conflicting_run_is_refused_while_the_first_holds_the_lock():
    refusals = []

    def start_other_runs(progress):
        if progress.done == 1:
            for output, frames in ((OUT, "3"), ("out/smoke.%04d.vdb", None), ("out/smoke.0002.vdb", "2")):
                with pytest.raises(OutputError, match=f"process {os.getpid()} on .* is writing it") as refusal:
                    vfx_stylize.stylize(SIM, output, **shot_fixtures.QUICK | {"style": "cells", "frames": frames})
                refusals.append(refusal)
            vfx_stylize.stylize(SIM, "out/other.####.vdb", **shot_fixtures.QUICK | {"style": "cells", "frames": "1"})
            vfx_stylize.stylize(SIM, OUT, **shot_fixtures.QUICK | {"frames": "1"})

    vfx_stylize.stylize(SIM, OUT, on_progress=start_other_runs, **shot_fixtures.QUICK)
    assert len(refusals) == 3
    assert vfx_stylize.status(OUT).finished == (1, 2, 3)
    assert not list(Path("out").glob(f"{lock.PREFIX}*"))


def test_exactly_one_of_concurrent_writers_gets_the_lock():
    start, end = Barrier(4), Barrier(4)

    def claim_output(look_key):
        start.wait()
        try:
            with lock.lock_output(Path("out/a.#.vdb"), [], look_key):
                end.wait()
                return True
        except OutputError:
            end.wait()
            return False

    with ThreadPoolExecutor(4) as pool:
        assert [sum(pool.map(claim_output, "abcd")) for _ in range(10)] == [1] * 10


def test_lock_of_a_killed_writer_is_released():
    script = "from vfx_stylize.outputs.lock import *\nwith lock_output(Path(%r), [], 'old'): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script % OUT], check=False).returncode == 9
    assert len(list(Path("out").glob(f"{lock.PREFIX}*"))) == 2
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS)
    assert not list(Path("out").glob(f"{lock.PREFIX}*"))


def test_leftover_frames_are_reported_and_kept():
    run_command("run", SIM, OUT, *shot_fixtures.FLAGS)
    shutil.rmtree("sim")
    shot_fixtures.write_smoke(Path("sim"), [1], gain=2)
    assert "not deleted: frames 2-3" in run_command("run", SIM, OUT, *shot_fixtures.FLAGS).output
    assert "leftover      2  2-3" in run_command("status", OUT).output
    assert json.loads(run_command("status", OUT, "--json").output)["leftover"] == [2, 3]


@pytest.mark.parametrize("has_weights", [False, True])
def test_an_unwritable_home_gives_one_message_and_exit_code_4(has_weights):
    """The home is below a regular file, which not even root can write to."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "WARP_", "VFX_"))}
    environment["HOME"] = str(Path("style.png/home").absolute())
    if has_weights:
        from platformdirs import user_cache_path

        directory = os.environ.get("VFX_STYLIZE_WEIGHTS") or user_cache_path("vfx-stylize")
        environment["VFX_STYLIZE_WEIGHTS"] = str(vfx_stylize.fetch_weights(directory).parent)
    else:
        environment["WARP_CACHE_PATH"] = os.environ.get("WARP_CACHE_PATH", str(Path("~/.cache/warp").expanduser()))
    arguments = [sys.executable, "-m", "vfx_stylize_cli", "run", SIM, OUT, *shot_fixtures.FLAGS]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, "Traceback" in result.stderr) == (4, False), result.stderr
    assert ("WARP_CACHE_PATH" if has_weights else "VFX_STYLIZE_WEIGHTS") in result.stderr


def test_exported_styles_match_the_builtin_ones_and_are_kept_once_painted(tmp_path):
    paths = vfx_stylize.export_styles(tmp_path / "styles")
    assert [path.stem for path in paths] == list(vfx_stylize.builtin_styles())
    exported, builtin = (Style.from_path_or_name(name).grey for name in (str(paths[0]), paths[0].stem))
    np.testing.assert_allclose(exported, builtin, atol=0.003)
    assert vfx_stylize.export_styles(tmp_path / "styles") == paths
    Image.open(paths[0]).rotate(90).save(paths[0])
    painted = paths[0].read_bytes()
    with pytest.raises(vfx_stylize.OutputError, match="--overwrite"):
        vfx_stylize.export_styles(tmp_path / "styles")
    assert paths[0].read_bytes() == painted
