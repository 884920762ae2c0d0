"""Files stored at each format version open, and a newer version is refused by name."""

import json
import lzma
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import vfx_stylize
from commands import invoke_command, run_command
from vfx_stylize.caches.formats import open_cache, save_cache

STORED = Path(__file__).parent / "stored" / "v1"
PLUME = "sim/plume.####.vdb"


@pytest.fixture(autouse=True)
def stored_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))


def read_density(path):
    return vfx_stylize.read(path)["density"].to_dense(((-32, -32, -32), (63, 63, 63)))


@pytest.mark.parametrize(
    "arguments",
    [
        f"run {PLUME} new/plume.####.vdb --settings settings.toml",
        f"run {PLUME} new/plume.####.vdb --paint-over 2=paint.png --frames 2",
        f"run {PLUME} new/plume.####.vdb --model models/look.safetensors",
    ],
)
def test_settings_cameras_paintings_and_models_open(arguments):
    run_command(*shlex.split(arguments))
    assert not np.allclose(read_density("new/plume.0002.vdb"), read_density("sim/plume.0002.vdb"), atol=1e-3)


def test_a_named_camera_opens():
    run_command("preview", PLUME, "--camera=camera.json:top", "--output=top.png", "--size=32")
    run_command("preview", PLUME, "--camera=camera.json:main", "--output=main.png", "--size=32")
    assert Path("top.png").read_bytes() != Path("main.png").read_bytes()


@pytest.mark.parametrize("name", ["plume", "painted"])
def test_volume_edits_reproduce_their_stored_result(name):
    run_command("apply", PLUME, f"edits/{name}.####.vdb", "new/#.vdb")
    np.testing.assert_allclose(read_density("new/2.vdb"), read_density(f"edits/{name}.0002.vdb"), atol=1e-3)


def test_particle_edits_reproduce_their_stored_result():
    run_command("apply", "sim/liquid.####.bgeo.sc", "edits/liquid.####.bgeo.sc", "new/#.bgeo.sc")
    actual, expected = (vfx_stylize.read(path)["P"] for path in ("new/2.bgeo.sc", "edits/liquid.0002.bgeo.sc"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("path", sorted((STORED / "records").iterdir()), ids=lambda path: path.name)
def test_records_and_layouts_open(path):
    record = vfx_stylize.info(path)["record"]
    assert (record["format"], record["version"]) == (1, "0.1.0")
    assert vfx_stylize.Settings.from_mapping(record["settings"]).style
    if path.name.startswith("plume"):
        assert read_density(path).sum() == pytest.approx(read_density("sim/plume.0002.vdb").sum(), rel=1e-3)
        np.testing.assert_array_equal(read_density(path), read_density("records/plume.0002.bgeo.sc"))
    else:
        np.testing.assert_array_equal(vfx_stylize.read(path)["id"], vfx_stylize.read("sim/liquid.0002.bgeo.sc")["id"])
        np.testing.assert_array_equal(vfx_stylize.read(path)["P"], vfx_stylize.read("records/liquid.0002.h5")["P"])


def test_run_notes_open():
    status = vfx_stylize.status("noted/plume.####.vdb", PLUME, style="swirls", steps=2)
    assert (sorted(status.finished + status.stale), status.missing) == ([2], (1, 3, 4))
    note = Path("noted/.vfx-stylize/plume.####.vdb/shot.json")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"input": PLUME}))
    assert vfx_stylize.status("noted/plume.####.vdb").settings == {"style": "swirls", "steps": 2}


def test_a_checkpoint_resumes(shared):
    compressed_path = shared / "stored/models/stopped.checkpoint.safetensors.xz"
    Path("models/stopped.checkpoint.safetensors").write_bytes(lzma.decompress(compressed_path.read_bytes()))
    notices = []
    options = {"style": "style.png", "width": 8, "steps": 12}
    vfx_stylize.train(PLUME, output="models/stopped.safetensors", on_notice=notices.append, **options)
    assert any("from step" in notice for notice in notices), notices


def rewrite_safetensors_metadata(path, transform):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, {key: transform(key, value) for key, value in metadata.items()})


def set_version_2(text):
    return json.dumps(json.loads(text) | {"format": 2})


def assert_refused_by_name(name, *arguments):
    result = invoke_command(*arguments)
    assert result.exit_code == 1
    assert name in result.output
    assert "version 2" in result.output
    assert "upgrade vfx-stylize" in result.output.lower()


def test_a_newer_record_is_neither_read_nor_replaced():
    cache = open_cache("edits/plume.0002.vdb")
    save_cache(cache, "newer.vdb", {}, set_version_2(cache.provenance))
    assert_refused_by_name("newer.vdb", "info", "newer.vdb")
    assert_refused_by_name("newer.vdb", "run", "sim/plume.0002.vdb", "newer.vdb", "--style=swirls")


def test_newer_settings_and_cameras_are_refused():
    Path("settings.toml").write_text("version = 2")
    assert_refused_by_name("settings.toml", "run", PLUME, "new/#.vdb", "--settings=settings.toml")
    Path("camera.json").write_text(json.dumps(json.loads(Path("camera.json").read_text()) | {"version": 2}))
    assert_refused_by_name("camera.json", "preview", PLUME, "--camera=camera.json", "--output=top.png")


def test_a_newer_edit_is_refused():
    rewrite_safetensors_metadata("edits/plume.0002.vdb.edit", lambda key, value: "3" if key == "format" else value)
    assert_refused_by_name("plume.0002.vdb.edit", "apply", PLUME, "edits/plume.####.vdb", "new/#.vdb")


def test_newer_models_and_checkpoints_are_refused():
    rewrite_safetensors_metadata(
        "models/look.safetensors", lambda _, value: json.dumps(json.loads(value) | {"format": 3})
    )
    assert_refused_by_name("look.safetensors", "run", PLUME, "new/#.vdb", "--model=models/look.safetensors")
    shutil.copy("models/look.safetensors", "new.checkpoint.safetensors")
    assert_refused_by_name("new.checkpoint.safetensors", "train", PLUME, "--output=new.safetensors", "--style=swirls")


@pytest.mark.parametrize("name", ["shot.json", "2.json"])
def test_a_newer_run_note_is_refused(name):
    note = Path("noted/.vfx-stylize/plume.####.vdb", name)
    note.write_text(set_version_2(note.read_text()))
    assert_refused_by_name(name, "run", PLUME, "noted/plume.####.vdb", "--style=swirls", "--steps=2")


def test_newer_layouts_are_refused():
    with h5py.File("records/plume.0002.h5", "r+") as file:
        file.attrs["vfx_stylize_format"] = 2
    assert_refused_by_name("plume.0002.h5", "info", "records/plume.0002.h5")
    arrays = dict(np.load("records/plume.0002.npz"))
    np.savez("newer.npz", **arrays | {"vfx_stylize": np.array(set_version_2(arrays["vfx_stylize"].item()))})
    assert_refused_by_name("newer.npz", "info", "newer.npz")
