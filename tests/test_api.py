"""The Python API: frames in memory, other libraries' arrays, cancellation and plug-ins."""

import ast
import io
import os
import pickle
import subprocess
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import warp as wp
from PIL import Image

import openvdb_reader
import particle_fixtures
import shot_fixtures
import vfx_stylize
import volume_fixtures
from commands import invoke_command
from vfx_stylize import CacheError, OutputError, SettingsError, Volume, plugins
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.kernels.launch import initialise_warp

ROOT = Path(__file__).parents[1]
QUICK = {"style": "swirls", "steps": 2}
PLUGIN = """
import vfx_stylize

@vfx_stylize.add_loss("left")
def left(pixels, mask):
    return pixels[:, : pixels.shape[1] // 2].mean()
"""


@pytest.fixture(autouse=True)
def isolate_plugin_registry(monkeypatch):
    monkeypatch.setattr(plugins, "_REGISTRY", {kind: {} for kind in plugins._REGISTRY})


@pytest.mark.parametrize("extension", ["vdb", "bgeo.sc", "h5", "npz"])
def test_grids_round_trip(tmp_path, extension):
    (frame,) = volume_fixtures.make_shot(1)
    vfx_stylize.write(tmp_path / f"a.{extension}", frame | {"vel": torch.tensor(frame["vel"])}, voxel_size=0.5)
    result = vfx_stylize.read(tmp_path / f"a.{extension}")
    np.testing.assert_allclose(result["density"].voxel_size, 0.5)
    np.testing.assert_array_equal(result["density"].to_dense(), Volume.from_dense(frame["density"]).to_dense())


def test_read_stylize_write_matches_a_file_run(tmp_path):
    (frame,) = volume_fixtures.make_shot(1)
    grids = [(name, Volume.from_dense(values)) for name, values in frame.items()]
    write_vdb(tmp_path / "in.vdb", grids, up_axis="z")
    vfx_stylize.stylize(tmp_path / "in.vdb", tmp_path / "run.vdb", **QUICK)
    for names, velocity_file in ((None, "run.vdb"), (["density"], "in.vdb")):
        input_frame = vfx_stylize.read(tmp_path / "in.vdb", grids=names)
        output = tmp_path / f"api_{velocity_file}"
        vfx_stylize.write(output, vfx_stylize.stylize(input_frame, **QUICK))
        for name, file in (("density", "run.vdb"), ("vel", velocity_file)):
            actual, expected = (volume_fixtures.read_density(path, name) for path in (output, tmp_path / file))
            np.testing.assert_array_equal(actual, expected)
    with pytest.raises(OutputError, match="overwrite the input"):
        vfx_stylize.write(tmp_path / "in.vdb", input_frame)


def test_mesh_beside_particles_passes_through_memory(shared, tmp_path):
    file = sorted((shared / "caches/particles/labs-splatter-sequence").glob("*.bgeo.sc"))[-1]
    vfx_stylize.write(tmp_path / "a.bgeo.sc", vfx_stylize.stylize(vfx_stylize.read(file), **QUICK))
    before, after = open_cache(file), open_cache(tmp_path / "a.bgeo.sc")
    moved = (before.read_points().positions != after.read_points().positions).any(axis=1)
    assert moved.any()
    assert not moved[before.read_points().attached_mask].any()
    assert after.list_unconvertible_data() == before.list_unconvertible_data()


def test_in_place_edits_are_written_and_deletions_are_refused(tmp_path):
    (particles,) = particle_fixtures.make_shot(particle_fixtures.make_dust(50), 1)
    vfx_stylize.write(tmp_path / "in.h5", particles | {"fog": Volume.from_dense(volume_fixtures.make_density())})
    frame = vfx_stylize.read(tmp_path / "in.h5")
    frame["P"] += 1
    frame["fog"].values[:] *= 2
    vfx_stylize.write(tmp_path / "out.h5", frame)
    np.testing.assert_array_equal(particle_fixtures.read_frame(tmp_path / "out.h5")["P"], particles["P"] + 1)
    fog = volume_fixtures.read_density(tmp_path / "out.h5", "fog")
    np.testing.assert_array_equal(fog, 2 * volume_fixtures.make_density())
    with pytest.raises(OutputError, match="no longer fit"):
        vfx_stylize.write(tmp_path / "out.h5", frame | {name: frame[name][:9] for name in particles})
    del frame["v"]
    with pytest.raises(OutputError, match="'v' was deleted"):
        vfx_stylize.write(tmp_path / "out.h5", frame)
    vfx_stylize.write(tmp_path / "out.h5", dict(frame))
    assert set(vfx_stylize.read(tmp_path / "out.h5")) == {"P", "id", "fog"}


def test_duplicate_grid_names_are_refused(tmp_path):
    write_vdb(tmp_path / "a.vdb", [("density", Volume.from_dense(volume_fixtures.make_density()))] * 2)
    with pytest.raises(CacheError, match="several things named 'density'"):
        vfx_stylize.read(tmp_path / "a.vdb")


def test_warp_arrays_and_tensors_keep_their_types():
    initialise_warp()
    density = volume_fixtures.make_density()
    (particles,) = particle_fixtures.make_shot(particle_fixtures.make_dust(3000), 1)
    settings = QUICK | {"displacement": "moved"}
    expected = vfx_stylize.stylize(density, **settings)
    result = vfx_stylize.stylize(wp.array(density, device="cpu"), **settings)
    for name, values in expected.items():
        np.testing.assert_array_equal(result[name].numpy(), values)
    assert vfx_stylize.stylize(torch.tensor(density).bfloat16(), **QUICK).dtype == torch.bfloat16
    settings = QUICK | {"attributes": "position,density"}
    expected = vfx_stylize.stylize({"P": particles["P"]}, **settings)
    result = vfx_stylize.stylize({"P": wp.array(particles["P"], wp.vec3, device="cpu")}, **settings)
    assert (result["P"].dtype, result["density"].dtype) == (wp.vec3, wp.float32)
    np.testing.assert_array_equal(result["P"].numpy(), expected["P"])


OPENVDB_SCRIPT = """
import pickle, sys
from pathlib import Path
sys.path.insert(0, ".")
import vfx_stylize
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.source import FrameChanges

density, grid = np.load("density.npy"), vdb.FloatGrid()
grid.copyFromArray(density, (-8, 1000, 0))
grid.name, grid["show"], grid.transform = "density", "x", vdb.createLinearTransform(0.5)
before = dict(grid.metadata), grid.activeVoxelCount()
volume, expected, moved = (vfx_stylize.Volume(**fields) for fields in pickle.loads(Path("volumes").read_bytes()))

frame = MemoryFrame(Path(), grid, 1.0)
actual = frame.read_volume(0)
assert np.array_equal(actual.to_dense(), volume.to_dense())
assert np.array_equal(actual.index_box(), volume.index_box())
assert np.array_equal(actual.world_from_index, volume.world_from_index)
result = frame.apply_changes(FrameChanges({0: expected}, {"moved": moved}))

assert before == (dict(grid.metadata), grid.activeVoxelCount())
assert (type(result["density"]), type(result["moved"])) == (vdb.FloatGrid, vdb.Vec3SGrid)
assert (result["density"]["show"], result["density"].transform) == ("x", grid.transform)
values = np.zeros_like(expected.to_dense())
result["density"].copyToArray(values, expected.index_box()[0])
assert np.array_equal(values, expected.to_dense())
vfx_stylize.write("grids.vdb", result)
"""


def write_python_312_package(directory):
    """Copy the package in syntax that OpenVDB's Python 3.12 accepts, with metadata that gives it a version."""
    for path in (ROOT / "vfx_stylize").rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "map":
                node.keywords = []  # `strict` is new in 3.14.
        source = ast.unparse(tree)  # Parenthesises the types of `except A, B`.
        (copy := directory / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(f"from __future__ import annotations\n{source}", "utf-8")
    (directory / "vfx_stylize-0.dist-info").mkdir()
    (directory / "vfx_stylize-0.dist-info/METADATA").write_text("Name: vfx-stylize\nVersion: 0\n")


def test_openvdb_grids_are_returned_as_grids(tmp_path):
    """OpenVDB's Python has no Warp, so the solve runs here, and the conversions before and after it run there."""
    openvdb_reader.require_openvdb()
    write_python_312_package(tmp_path)
    np.save(tmp_path / "density.npy", density := volume_fixtures.make_density())
    volume = Volume.from_dense(density, voxel_size=0.5, first_index=(-8, 1000, 0))
    result = vfx_stylize.stylize(volume, displacement="moved", **QUICK)
    (tmp_path / "volumes").write_bytes(pickle.dumps(list(map(asdict, (volume, result["density"], result["moved"])))))
    openvdb_reader.run_openvdb(OPENVDB_SCRIPT, tmp_path)
    assert set(vfx_stylize.read(tmp_path / "grids.vdb")) == {"density", "moved"}


def test_model_result_is_the_same_with_its_default_renderer_given():
    density, settings = volume_fixtures.make_density()[::2, ::2, ::2], {"model": "swirls", "upres": 2}
    result = vfx_stylize.stylize(density, **settings)
    np.testing.assert_array_equal(vfx_stylize.stylize(density, renderer="lit", **settings), result)
    assert not np.allclose(result, vfx_stylize.stylize(density, strength=0, **settings), atol=0.01)


def test_draw_takes_framing_and_extinction_from_like():
    density = volume_fixtures.make_density()
    original, refitted, thin = (
        vfx_stylize.draw(frame, like=like, size=64, renderer="unlit")
        for frame, like in ((density, None), (density / 4, None), (density / 4, density))
    )
    assert (original.dtype, max(original.shape), original.shape) == (np.uint8, 64, thin.shape)
    np.testing.assert_allclose(refitted, original.astype(int), atol=1)
    assert thin.mean() < 0.5 * original.mean()


def test_notebook_thumbnail_is_upright_in_three_views(tmp_path):
    density = np.zeros((40, 40, 40), "f4")
    density[:, :, :], density[28:, 28:, :12] = 0.001, 1
    vfx_stylize.write(tmp_path / "a.vdb", density)
    for value in (Volume.from_dense(density), vfx_stylize.read(tmp_path / "a.vdb")):
        views = np.hsplit(np.array(Image.open(io.BytesIO(value._repr_png_()))), 3)
        assert [view.reshape(2, 128, 2, 128).mean(axis=(1, 3)).argmax() for view in views] == [1, 1, 1]
    empty = Volume.from_dense(np.zeros((1, 1, 1)))
    distant = replace(value["density"], origins=value["density"].origins * 10**5)
    assert all(Image.open(io.BytesIO(item._repr_png_())).size == (768, 256) for item in (empty, distant))


def test_cancellation_from_another_thread_keeps_finished_frames(tmp_path):
    files = shot_fixtures.write_smoke(tmp_path / "sim", range(1, 7)), tmp_path / "out/smoke.####.vdb"

    def cancel_near_end(progress):
        if progress.done > 0.7 * progress.total:
            (thread := threading.Thread(target=cancellation.cancel)).start()
            thread.join()

    cancellation = vfx_stylize.Cancellation(cancel_near_end)
    with pytest.raises(vfx_stylize.Cancelled):
        vfx_stylize.stylize(*files, on_progress=cancellation, **shot_fixtures.QUICK)
    finished_times = shot_fixtures.get_modification_times(files[1].parent)
    vfx_stylize.stylize(*files, **shot_fixtures.QUICK)
    assert finished_times
    assert finished_times.items() < shot_fixtures.get_modification_times(files[1].parent).items()


def test_process_state_is_unchanged_and_nothing_is_printed(tmp_path):
    script = f"""
import logging, os, random, signal, sys, threading, numpy as np, torch, vfx_stylize as v
def state():
    later = []
    (thread := threading.Thread(target=lambda: later.append(torch.get_num_threads()))).start(); thread.join()
    seeds = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    modes = torch.get_num_threads(), later, torch.is_grad_enabled(), torch.get_default_dtype(), np.geterr()
    return seeds, modes, logging.root.level, logging.root.handlers[:], dict(os.environ), signal.getsignal(15)
torch.set_num_threads(3)
before = state()
v.stylize(sys.argv[1], "out.#.vdb", **{shot_fixtures.QUICK | {"threads": 2}})
v.draw(v.read("out.1.vdb"), renderer="lit", size=32)
assert state() == before, [(a, b) for a, b in zip(state(), before) if a != b]
"""
    arguments = [sys.executable, "-c", script, shot_fixtures.write_smoke(tmp_path, [1, 2])]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_plugin_loss_alone_drives_a_solve():
    exec(PLUGIN, {})
    density = volume_fixtures.make_density()
    result = vfx_stylize.stylize(density, loss="left", steps=3, cone=0)
    assert result[:20].sum() < 0.6 * density[:20].sum()
    vfx_stylize.add_loss("flat")(lambda pixels, mask: 1.0)
    with pytest.raises(SettingsError, match="did not give one finite number"):
        vfx_stylize.stylize(density, loss="flat", steps=2)
    with pytest.raises(SettingsError, match="there are left, flat"):
        vfx_stylize.stylize(density, loss="right")


def test_plugin_renderer_is_used_to_solve_and_draw():
    density = volume_fixtures.make_density()
    vfx_stylize.add_renderer("same")(lambda canvas: 1 - torch.exp(-canvas.extinction * canvas.project(canvas.density)))
    vfx_stylize.add_renderer("top")(lambda canvas: canvas.draw(canvas.density * (canvas.positions[:, 1] > 24)))
    vfx_stylize.add_renderer("red")(lambda canvas: canvas.composite(torch.eye(3)[0].expand(len(canvas.density), 3)))
    vfx_stylize.add_renderer("wrong")(lambda canvas: canvas.density)
    np.testing.assert_allclose(
        vfx_stylize.draw(density, custom_renderer="same"), 1.0 * vfx_stylize.draw(density, renderer="unlit"), atol=1
    )
    assert vfx_stylize.draw(density, custom_renderer="red").any(axis=(0, 1)).tolist() == [True, False, False]
    settings, bottom = QUICK | {"mode": "gain", "cone": 0}, (density > 0.5) & (np.arange(48) < 18)[:, None]
    visible, hidden = (
        vfx_stylize.stylize(density, custom_renderer=name, **settings)[bottom] for name in ("same", "top")
    )
    assert (hidden / density[bottom]).std() < 0.3 * (visible / density[bottom]).std()
    with pytest.raises(SettingsError, match="Return a tensor"):
        vfx_stylize.draw(density, custom_renderer="wrong")


def test_plugin_format_round_trips_and_writes_atomically(tmp_path):
    def write_xyz(path, frame):
        np.savetxt(path, frame["P"], "%.9g")
        if "Cd" in frame:
            raise ValueError("no colours")

    vfx_stylize.add_format("XYZ", read=lambda path: {"P": np.loadtxt(path, "f4")}, write=write_xyz)
    points = {"P": particle_fixtures.make_dust(3000).astype("f4")}
    vfx_stylize.write(tmp_path / "a.xyz", points)
    vfx_stylize.stylize(tmp_path / "a.xyz", tmp_path / "b.xyz", **QUICK)
    np.testing.assert_array_equal(vfx_stylize.read(tmp_path / "b.xyz")["P"], vfx_stylize.stylize(points, **QUICK)["P"])
    with pytest.raises(OutputError, match="no colours"):
        vfx_stylize.write(tmp_path / "c.xyz", points | {"Cd": points["P"]})
    assert sorted(file.name for file in tmp_path.glob("*.xyz")) == ["a.xyz", "b.xyz"]
    (tmp_path / "a.xyz").write_text("words")
    with pytest.raises(CacheError, match="damaged"):
        vfx_stylize.read(tmp_path / "a.xyz")


def test_workers_load_listed_plugins_and_code_changes_make_frames_stale(tmp_path, monkeypatch):
    (tmp_path / "studio_looks.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    files = shot_fixtures.write_smoke(tmp_path / "sim", [1, 2]), tmp_path / "smoke.####.vdb"
    arguments = "run", *files, "--loss=left=2", "--workers=2", *shot_fixtures.FLAGS
    assert plugins.PLUGINS_VARIABLE in invoke_command(*arguments).output
    monkeypatch.setenv(plugins.PLUGINS_VARIABLE, "studio_looks")
    assert invoke_command(*arguments).exit_code == 0
    (tmp_path / "studio_looks.py").write_text(PLUGIN.replace("mean", "sum"))
    code = "import sys, vfx_stylize; print(vfx_stylize.status(sys.argv[1]).stale)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code, files[1]], env=environment).strip() == b"(1, 2)"


def test_command_uses_only_the_public_api():
    for file in (ROOT / "cli").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vfx_stylize":
                if (file.name, node.module) == ("houdini_worker.py", "vfx_stylize.pipes"):
                    continue  # The Houdini worker sets up its pipes as the library's workers do.
                assert node.module in ("vfx_stylize", "vfx_stylize.settings", "vfx_stylize.training_settings"), file
                assert node.module != "vfx_stylize" or {item.name for item in node.names} <= set(vfx_stylize.__all__)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "vfx_stylize":
                assert node.attr in vfx_stylize.__all__, file
