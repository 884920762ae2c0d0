"""Each asset's own cook and buttons, with the mock of `hou` and the real worker."""

import json
import runpy
from pathlib import Path

import hou
import numpy as np
import pytest
from hou._basics import session
from PIL import Image

import vfx_stylize
import volume_fixtures
from houdini_scenes import (
    FAST_PARMS,
    cook_geometry,
    create_asset,
    create_source,
    geo,  # noqa: F401
    get_error,
    get_grid,
    get_recorded_settings,
    get_status,
    make_half_mask,
    make_liquid,
    make_smoke,
    make_vdbs,
    press_button,
    run_event_loop,
)
from vfx_stylize_bridge import worker
from vfx_stylize_bridge.cache import export_input
from vfx_stylize_bridge.shot import Shot

MIDDLE = volume_fixtures.SHAPE[0] // 2


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls sent to a worker."""
    names, send = [], worker.Worker.send
    monkeypatch.setattr(worker.Worker, "send", lambda self, call: (names.append(call.get("name")), send(self, call)))
    return names


@pytest.fixture(autouse=True)
def long_stop_timeout(monkeypatch):
    """Give a worker enough time to acknowledge a cancellation on a loaded machine."""
    monkeypatch.setattr(worker, "STOP_TIMEOUT", 600)


def get_mtimes(node):
    return {path.name: path.stat().st_mtime_ns for path in Shot(node).export_directory.parent.rglob("*.vdb")}


def test_selftest_passes_with_the_mock(geo, capsys):
    assert runpy.run_path(Path(__file__).parents[1] / "houdini_hda/selftest.py")["main"]() == 0, capsys.readouterr().out


def test_draft_matches_the_api_and_preserves_other_geometry(geo, tmp_path, calls):
    def make_mixed_geometry(frame):
        geometry = make_smoke(frame)
        density, _ = geometry.prims()
        geometry.createPolygon()
        geometry.createPoints([(1, 2, 3)])
        geometry.createVolume(4, 4, 1, hou.BoundingBox(0, 0, 0, 1, 1, 1))
        geometry.createPrimGroup("plume").add(density)
        for owner, name in ((hou.attribType.Global, "shot"), (hou.attribType.Prim, "tag"), (hou.attribType.Point, "w")):
            geometry.addAttrib(owner, name, 7)
        density.setAttribValue("tag", 3)
        density._point.setAttribValue("w", 4)
        density.setIntrinsicValue("volumevisualdensity", 9.0)
        return geometry

    node = create_asset(geo, "stylize_volume", make_mixed_geometry)
    np.testing.assert_array_equal(get_grid(cook_geometry(node)), volume_fixtures.make_density())
    assert ("Pick a Style" in node.warnings()[0], calls) == (True, [])

    node.setParms(FAST_PARMS | {"quality": "final"})
    result = cook_geometry(node)
    shot = volume_fixtures.write_shot(tmp_path / "sim", 1)
    report = vfx_stylize.stylize(shot, tmp_path / "api.vdb", style="swirls", steps=2, cone=0, quality="draft")
    np.testing.assert_allclose(get_grid(result), volume_fixtures.read_density(tmp_path / "api.vdb"), atol=1e-3)
    assert np.abs(get_grid(result) - volume_fixtures.make_density()).max() > 0.1
    has_smoke = get_grid(result) > 0.01
    expected_velocity = volume_fixtures.read_density(tmp_path / "api.vdb", "vel")
    np.testing.assert_allclose(get_grid(result, "vel")[has_smoke], expected_velocity[has_smoke], atol=1e-3)
    polygon, terrain, density, velocity = result.prims()
    assert (polygon.type(), terrain.type(), result.pointFloatAttribValues("P")) == ("Polygon", "Volume", (1, 2, 3))
    assert [result.findPrimGroup("plume").contains(prim) for prim in (density, velocity)] == [True, False]
    assert (result.attribValue("shot"), density.attribValue("tag"), density._point.attribValue("w")) == (7, 3, 4)
    assert density.intrinsicValue("volumevisualdensity") == 9

    node.setParms({"version": 2, "chunk": 3})
    cook_geometry(node)
    assert calls == ["stylize"]
    assert not Path(session.variables["HIP"]).exists()
    press_button(node, "keepscale")
    assert get_recorded_settings(cook_geometry(node))["style_size"] == pytest.approx(report.style_size)
    assert node.parm("use_extinction").evalAsInt()


def test_draft_tracks_style_and_input_changes_and_errors_use_parm_labels(geo, tmp_path, calls):
    image_path = tmp_path / "look.png"
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS | {"style": str(image_path)})
    assert str(image_path) in get_error(node)
    results = []
    for seed in range(2):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (64, 64), np.uint8)).save(image_path)
        node.cook(force=True)
        results.append(get_grid(cook_geometry(node)))
    assert np.abs(results[0] - results[1]).max() > 0.01
    density = volume_fixtures.make_density()
    node.setInput(0, create_source(geo, lambda frame: make_vdbs(a=density, b=density)))
    assert get_error(node).endswith("Pick one with Grid.")
    node.setParms({"grid": "a", "use_style_size": 1, "style_size": 1})
    assert get_error(node).startswith("Style Size: 1 world units")


def test_save_load_and_cache_status(geo, calls):
    node = create_asset(
        geo, "stylize_volume", make_smoke, make_half_mask, **FAST_PARMS, strength="($F - 1) / 2", preview=0
    )
    assert get_status(node) == "Not saved"
    assert press_button(node, "execute") == "Current: frame 1 to 3"
    saved = get_mtimes(node)
    calls.clear()
    np.testing.assert_allclose(get_grid(cook_geometry(node)), volume_fixtures.make_density(0), atol=1e-5)
    hou.setFrame(3)
    change = np.abs(get_grid(cook_geometry(node)) - volume_fixtures.make_density(2))
    assert change[MIDDLE:].max() > 0.1 > change[: MIDDLE - 2].max()
    assert [prim.attribValue("name") for prim in cook_geometry(node).prims()] == ["density", "vel"]
    assert (node.warnings(), calls) == ((), [])

    for parms, labels in (({"seed": 1, "cone": 5}, "Cone, Seed"), ({"f": (1, 2, 1)}, "the frame range")):
        before = {name: tuple(item._raw for item in node.parmTuple(name)._parms) for name in parms}
        node.setParms(parms)
        cook_geometry(node)
        assert node.warnings() == (f"Out of date: {labels} changed",) == (get_status(node),)
        node.setParms(before | {"device": "cpu"})
        assert get_status(node).startswith("Current")

    original = node.input(0)
    node.setInput(0, create_source(geo, lambda frame: make_vdbs(**volume_fixtures.make_shot(frame + 1)[-1])))
    cook_geometry(node)
    assert node.warnings() == ("Out of date: the input at frame 3 changed",)
    node.setInput(0, create_source(geo, lambda frame: make_smoke(frame + (frame == 2))))
    cook_geometry(node)
    assert node.warnings() == ()
    assert press_button(node, "check") == "Out of date: the input at frame 2 changed"
    node.setInput(0, original)
    assert press_button(node, "check").startswith("Current")
    assert get_mtimes(node) == saved

    Shot(node).output.get_path(2).write_bytes(b"damaged")
    assert press_button(node, "check") == "Unfinished: 2 of 3 frames are saved"
    node.setInput(0, None)
    assert len(cook_geometry(node).prims()) == 2
    hou.setFrame(9)
    assert "does not exist" in get_error(node)
    node.setParms({"missingframe": "empty"})
    assert cook_geometry(node).prims() == ()


def test_apply_style_changes_strength_and_masks_with_no_solve(geo, calls):
    solved = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS, f=(1, 2, 1), preview=0)
    press_button(solved, "execute")
    calls.clear()
    node = create_asset(geo, "apply_style", solved, f=(1, 2, 1))
    np.testing.assert_allclose(get_grid(cook_geometry(node)), get_grid(cook_geometry(solved)), atol=1e-5)
    node.setInput(1, create_source(geo, make_half_mask))
    node.setParms({"use_strength": 1, "strength": 0.5})
    preview = get_grid(cook_geometry(node))
    density = volume_fixtures.make_density()
    change, full = np.abs(preview - density), np.abs(get_grid(cook_geometry(solved)) - density)
    assert 10 * change[: MIDDLE - 2].mean() < change[MIDDLE:].mean() < 0.8 * full[MIDDLE:].mean()
    assert press_button(node, "execute") == "Current: frame 1 to 2"
    np.testing.assert_allclose(get_grid(cook_geometry(node)), preview, atol=1e-5)

    files = Shot(solved).output.text.replace("%04d", "$F4")
    by_name = create_asset(geo, "apply_style", make_smoke, solved=files, use_strength=1, strength=0)
    np.testing.assert_allclose(get_grid(cook_geometry(by_name)), volume_fixtures.make_density(), atol=1e-5)
    assert "stylize" not in calls
    Shot(solved).output.get_path(2).touch()
    assert get_status(node) == "Out of date: Solved Files changed"


def test_particles_keep_their_attributes_and_stay_out_of_the_collider(geo):
    def make_wall(frame):
        depth = 4.0 - (np.indices((64, 64, 32))[2] - 16)
        return make_vdbs("level set", surface=vfx_stylize.Volume.from_dense(depth - 1e-3, first_index=(-32, -32, -16)))

    node = create_asset(
        geo, "stylize_particles", make_liquid, make_wall, **FAST_PARMS, group="top", f=(1, 2, 1), reach=8, strength=2
    )
    assert press_button(node, "execute") == "Current: frame 1 to 2"
    before, result = make_liquid(1), cook_geometry(node)
    moved = np.abs(result._rows["P"] - before._rows["P"]).max(1) > 0
    assert moved.any()
    assert not moved[~before._point_groups["top"]].any()
    assert result._rows["P"][:, 2].max() <= 4.01
    np.testing.assert_array_equal(result._rows["id"], before._rows["id"])
    assert (result.prims(), get_recorded_settings(result)["collider"]) == ((), "input2")


def test_houdini_particle_file_changes_only_in_positions(geo, shared):
    def load_splatter(frame):
        geometry = hou.Geometry()
        geometry.loadFromFile(
            str(shared / f"caches/particles/labs-splatter-sequence/splatter_demoscene.{frame}.bgeo.sc")
        )
        return geometry

    hou.setFrame(15)
    node = create_asset(geo, "stylize_particles", load_splatter, **FAST_PARMS, detail=32)
    before, after = load_splatter(15)._rows, cook_geometry(node)._rows
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["P"]


def test_esc_cancels_a_save_and_the_worker_is_reused(geo):
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS | {"steps": 1000}, preview=0)
    session.is_esc_pressed = lambda name, fraction: name.startswith("Exporting") and fraction > 0.5
    assert press_button(node, "execute") == "Not saved"
    (idle_worker,) = worker._idle_workers
    session.is_esc_pressed = lambda name, fraction: name.startswith("Saving") and fraction > 0
    assert press_button(node, "execute") == "Unfinished: 0 of 3 frames are saved"
    assert worker._idle_workers == [idle_worker]
    assert not node.parm("loadfromdisk").evalAsInt()
    assert not list(Shot(node).export_directory.parent.rglob(".partial*"))


def test_background_save_succeeds_fails_and_is_cancelled(geo):
    session.has_ui = True
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS | {"steps": 1000}, trange="off", preview=0)
    assert press_button(node, "cookoutputnode").startswith("Running in the background")
    assert "press Cancel" in press_button(node, "execute")
    press_button(node, "cancel")
    run_event_loop()
    assert get_status(node).startswith("Unfinished")

    node.setParms({"steps": 2, "grid": "fog"})
    press_button(node, "cookoutputnode")
    run_event_loop()
    assert "it has no grid 'fog'" in node.errors()[0]
    assert session.messages[-1][1] == hou.severityType.Error

    node.setParms({"grid": ""})
    press_button(node, "cookoutputnode")
    run_event_loop()
    assert (get_status(node), node.parm("loadfromdisk").evalAsInt()) == ("Current: frame 1", 1)

    node.setParms({"steps": 1000})
    press_button(node, "cookoutputnode")
    node.destroy()
    run_event_loop()
    assert len(worker._idle_workers) == len(worker._live_workers) == 1


def test_first_frame_may_be_empty(geo):
    source = create_source(geo, lambda frame: make_smoke(frame) if frame > 1 else make_vdbs())
    node = create_asset(geo, "stylize_volume", source, make_half_mask, **FAST_PARMS)
    assert cook_geometry(node).prims() == ()
    assert press_button(node, "execute") == "Current: frame 1 to 3"
    assert cook_geometry(node).prims() == ()


def test_a_save_never_overwrites_the_simulation(geo, tmp_path):
    volume_fixtures.write_shot(tmp_path / "sim", 3)
    before = {path: path.read_bytes() for path in (tmp_path / "sim").iterdir()}
    node = create_asset(
        geo, "stylize_volume", make_smoke, **FAST_PARMS, filemethod="explicit", file=f"{tmp_path}/sim/smoke.$F4.vdb"
    )
    press_button(node, "execute")
    assert "is not a cache that vfx-stylize" in node.errors()[0]
    assert {path: path.read_bytes() for path in (tmp_path / "sim").iterdir()} == before
    node.setParms({"file": f"{tmp_path}/one.vdb"})
    assert "Put $F4 in its name" in press_button(node, "execute")


def test_overwrite_toggle_replaces_a_foreign_output(geo, tmp_path):
    volume_fixtures.write_shot(tmp_path / "sim", 2)
    path, unrelated_path = tmp_path / "sim/smoke.0001.vdb", tmp_path / "sim/smoke.0002.vdb"
    content, unrelated_content = path.read_bytes(), unrelated_path.read_bytes()
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS, trange="off", preview=0)
    node.setParms({"filemethod": "explicit", "file": f"{tmp_path}/sim/smoke.$F4.vdb"})
    press_button(node, "execute")
    assert "Overwrite Other Files" in node.errors()[0]
    assert path.read_bytes() == content

    node.setParms({"overwrite": 1})
    assert press_button(node, "execute") == "Current: frame 1"
    assert vfx_stylize.info(path)["record"]["settings"]["style"] == "swirls"
    assert unrelated_path.read_bytes() == unrelated_content


@pytest.mark.parametrize("overwrite", [0, 1])
@pytest.mark.parametrize("name", ["input.0002.vdb", "input.0009.vdb", "input.backup.vdb"])
def test_foreign_file_in_the_export_directory_is_neither_replaced_nor_deleted(geo, name, overwrite):
    """The range is 1 to 3, so an export would replace frame 2 and delete the other two names."""
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS, preview=0, overwrite=overwrite)
    path = Shot(node).export_directory / name
    path.parent.mkdir(parents=True)
    path.write_bytes(b"foreign")
    for button in ("execute", "farm", "drawframe"):
        press_button(node, button)
        assert f"{path.as_posix()} exists and was not exported by this node" in node.errors()[0]
        assert list(path.parent.iterdir()) == [path]
        assert path.read_bytes() == b"foreign"


def test_export_deletes_only_its_own_frames_outside_the_range(geo):
    node = create_asset(geo, "stylize_volume", make_smoke, f=(1, 2, 1))
    directory = Shot(node).export_directory
    export_input(Shot(node))
    (directory / "input.txt").write_text("foreign")
    node.setParms({"f": (1, 1, 1)})
    export_input(Shot(node))
    assert {path.name for path in directory.iterdir()} == {"input.0001.vdb", "input.0001.vdb.digest", "input.txt"}


def test_newer_manifest_is_refused_by_name_and_a_damaged_one_is_replaced(geo):
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS, trange="off", preview=0, overwrite=1)
    press_button(node, "execute")
    path = Shot(node).export_directory / "ledger.json"
    content = json.loads(path.read_text())
    assert list(content) == ["version", "frames", "signature", "glances", "outdated"]
    path.write_text(newer_text := json.dumps(content | {"version": 2}))
    message, mtimes = f"{path.as_posix()}: this manifest has format version 2", get_mtimes(node)
    assert get_status(node).startswith(message)
    node.cook(force=True)
    assert cook_geometry(node).prims()
    assert message in node.warnings()[0]

    node.setInput(0, create_source(geo, lambda frame: make_smoke(frame + 1)))
    for button in ("execute", "check", "farm", "tops", "drawframe"):
        press_button(node, button)
        assert node.errors()[0].startswith(message)
        assert (path.read_text(), get_mtimes(node)) == (newer_text, mtimes)

    path.write_text("[")
    assert press_button(node, "execute") == "Current: frame 1"


def test_farm_job_and_top_network_follow_the_plan(geo):
    node = create_asset(
        geo, "stylize_particles", make_liquid, **FAST_PARMS, preview=0, chunk=1, pool="fx", scheduler="tractor"
    )
    node.setParms({"use_keyframe_spacing": 1, "keyframe_spacing": 1, "f": (1, 12, 1)})
    assert press_button(node, "farm") == "Unfinished: 0 of 12 frames are saved"
    assert (Shot(node).export_directory / "job.alf").read_text().startswith("##AlfredToDo")
    press_button(node, "tops")
    network = geo.node(f"{node.name()}_tops")
    generators = [item for item in network.children() if item.type().name() == "genericgenerator"]
    assert len(generators) > 2
    assert max(item.parm("itemcount").evalAsInt() for item in generators) > 1
    assert network.node("localscheduler").parm("local_single").evalAsInt()
    assert [item.isDisplayFlagSet() for item in generators][-2:] == [False, True]
    generators[-1].cookWorkItems(block=True)
    assert get_status(node) == "Current: frame 1 to 12"

    train = create_asset(geo, "train_style", style="swirls")
    press_button(train, "farm")
    assert "train" in json.dumps(json.loads((Shot(train).export_directory / "job.json").read_text())["steps"])


def test_a_drawn_frame_can_be_painted_over(geo):
    node = create_asset(geo, "stylize_volume", make_smoke, f=(1, 2, 1))
    press_button(node, "drawframe")
    (image_path,) = Shot(node).export_directory.parent.glob("*.png")
    assert image_path.as_posix() in node.messages()[0]
    pixels = np.array(Image.open(image_path).convert("RGB"))
    pixels[: len(pixels) // 2] = 0
    Image.fromarray(pixels).save(painted := image_path.with_name("painted.png"))
    node.setParms({"paint_over": 1, "paint_over_frame1": 1, "paint_over_picture1": str(painted)})
    assert 0.3 < get_grid(cook_geometry(node)).sum() / volume_fixtures.make_density().sum() < 0.7
    hou.setFrame(2)
    np.testing.assert_array_equal(get_grid(cook_geometry(node)), volume_fixtures.make_density(1))


def test_trained_model_loads_in_stylize_volume(geo):
    train = create_asset(geo, "train_style", make_smoke, **FAST_PARMS, use_width=1, width=4, patch=32, preview_every=0)
    model = press_button(train, "execute").removeprefix("Current: ")
    assert model.endswith("models/shot.train_style1/v1/shot.train_style1_v1.safetensors")
    assert press_button(train, "execute").startswith("Current")
    np.testing.assert_array_equal(get_grid(cook_geometry(train)), volume_fixtures.make_density())
    node = create_asset(geo, "stylize_volume", make_smoke, model=model, cone=5)
    assert get_recorded_settings(cook_geometry(node))["method"] == "network"


def test_esc_and_a_crash_in_a_draft_are_errors_on_the_node(geo):
    """Keep this test last: it kills the shared worker, and a new one must import PyTorch again."""
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS | {"steps": 1000})
    session.is_esc_pressed = lambda name, fraction: True
    assert get_error(node) == "interrupted"
    (idle_worker,) = worker._idle_workers
    session.is_esc_pressed = lambda name, fraction: fraction > 0 and idle_worker.process.kill()
    assert "The worker ended with code" in get_error(node)
    assert not worker._live_workers
    node.setParms({"style": "nowhere.png"})
    assert "nowhere.png" in get_error(node)
