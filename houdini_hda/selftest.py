"""Test the nodes in a real Houdini. Run `vfx-stylize houdini install` first, and then: hython selftest.py

It prints a line for each check, and exits with 1 if any failed. It writes only into a temporary directory.
"""

import itertools
import math
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hou

from vfx_stylize_bridge.input_statistics import InputStatistics
from vfx_stylize_bridge.shot import Shot

RESOLUTION = (40, 40, 24)
"""More than one of Houdini's tiles along each axis."""
FAST_PARMS = {"style": "swirls", "use_steps": 1, "steps": 2, "f": (1, 2, 1), "basename": "$OS"}


class SelfTest:
    """Later checks use the nodes of earlier ones."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        objects: Any = hou.node("/obj")
        self.camera, self.container = objects.createNode("cam"), objects.createNode("geo")
        self.camera.parmTuple("t").set((0, 0, 6))
        self.sphere = make_volume(lambda x, y, z: max(0.0, 0.8 - math.hypot(x, y, z)), "density")
        self.half = make_volume(lambda x, y, z: float(x > 0), "density")

    def create_asset(self, name: str, *inputs: Any, **parms: Any) -> Any:
        node = self.container.createNode(f"vfx_stylize::{name}::1.0")
        for index, source in enumerate(inputs):
            node.setInput(index, self.create_stash(source) if isinstance(source, hou.Geometry) else source)
        node.setParms({"basedir": self.directory} | parms)
        return node

    def create_stash(self, geometry: hou.Geometry) -> Any:
        node = self.container.createNode("stash")
        node.parm("stash").set(geometry)
        return node

    def test_draft_of_a_native_volume(self) -> None:
        """The draft is a VDB that differs from the input, in its group, and nothing of the mask is left."""
        self.sphere.createPrimGroup("smoke").add(self.sphere.prims()[0])
        parms = {"camera": self.camera.path(), **FAST_PARMS}
        self.volume = self.create_asset("stylize_volume", self.sphere, self.half, **parms)
        result = cook_geometry(self.volume)
        (prim,) = result.prims()
        is_density_vdb = prim.type() == hou.primType.VDB and prim.attribValue("name") == "density"
        expect(is_density_vdb, "expected a VDB named density")
        expect(result.findPrimGroup("smoke").contains(prim), "the group 'smoke' is missing")
        expect(measure_change(result, self.sphere, 1) > 0.01, "the density is unchanged")
        expect(measure_change(result, self.sphere, -1) < 0.01, "the density changed where the mask is 0")
        expect(self.volume.isTimeDependent(), "the node is not time dependent")

    def test_menus_list_the_inputs(self) -> None:
        expect(self.volume.parm("mask").menuItems()[:2] == ("input2", "density"), "Mask lacks the volumes")

    def test_save_to_disk(self) -> None:
        self.volume.parm("strength").setExpression("$F / 2")
        press_button(self.volume, "execute", "Current: frame 1 to 2")
        expect(self.volume.parm("loadfromdisk").evalAsInt() and not self.volume.warnings(), "not loaded cleanly")

    def test_second_save_keeps_every_file(self) -> None:
        before = {path: path.stat().st_mtime_ns for path in Path(self.directory).rglob("*.vdb")}
        press_button(self.volume, "execute", "Current")
        expect(all(path.stat().st_mtime_ns == mtime for path, mtime in before.items()), "a file was rewritten")

    def test_camera_change_invalidates_the_cache(self) -> None:
        self.camera.parmTuple("t").set((1, 0, 6))
        try:
            cook_geometry(self.volume)
            expect("Camera" in "".join(self.volume.warnings()), "the node did not cook again and warn")
        finally:
            self.camera.parmTuple("t").set((0, 0, 6))

    def test_apply_style_at_zero_strength_returns_the_input(self) -> None:
        result = cook_geometry(self.create_asset("apply_style", self.volume, use_strength=1, strength=0))
        expect(measure_change(result, self.sphere, 1) < 1e-4, "the density differs from the input")

    def test_top_network_saves_the_shot(self) -> None:
        self.volume.setParms({"version": 2, "loadfromdisk": 0, "preview": 0})
        press_button(self.volume, "tops", "Unfinished")
        network = self.container.node(f"{self.volume.name()}_tops")
        network.node("finish").cookWorkItems(block=True)
        self.volume.parm("loadfromdisk").set(1)
        press_button(self.volume, "reload", "Current")

    def test_volumes_in_a_bgeo(self) -> None:
        """The reader and writer of VDB primitives have not been tested on a file from Houdini."""
        result = cook_geometry(self.create_asset("stylize_volume", self.sphere, filetype=".bgeo.sc", **FAST_PARMS))
        expect(measure_change(result, self.sphere, 1) > 0.01, "the density is unchanged")

    def test_second_input_masks_particles(self) -> None:
        points = hou.Geometry()
        steps = [(number - 11.5) / 16 for number in range(24)]
        points.createPoints([(x, y, z) for x, y, z in itertools.product(steps, steps, steps[8:16])])
        node = self.create_asset("stylize_particles", points, self.half, secondinput="mask", **FAST_PARMS)
        result = cook_geometry(node)
        before, after = (item.pointFloatAttribValues("P")[::3] for item in (points, result))
        expect(len(before) == len(after), "the number of points changed")
        moved = [old for old, new in zip(before, after, strict=True) if abs(new - old) > 1e-6]
        expect(moved and min(moved) > -0.1, "the wrong points moved")

    def test_mesh_takes_relief_under_its_mask(self) -> None:
        mesh, side = hou.Geometry(), 40
        steps = [(number - 19.5) / 25 for number in range(side)]
        mesh.createPoints([(x, y, 0) for x, y in itertools.product(steps, steps)])
        corners = [row * side + column for row in range(side - 1) for column in range(side - 1)]
        mesh.createPolygons([(first, first + 1, first + side + 1, first + side) for first in corners])
        result = cook_geometry(self.create_asset("stylize_surface", mesh, self.half, style="swirls"))
        positions = result.pointFloatAttribValues("P")
        expect(len(positions) == 3 * side**2, "the number of points changed")
        moved = [x for x, z in zip(positions[::3], positions[2::3], strict=True) if abs(z) > 0.005]
        expect(moved and min(moved) > -0.1, "the wrong points moved")

    def test_export_in_manual_update_mode(self) -> None:
        moving = self.container.createNode("xform")
        moving.setInput(0, self.create_stash(self.sphere))
        moving.parmTuple("t")[0].setExpression("$F")
        node = self.create_asset("stylize_volume", moving, preview=0, **FAST_PARMS)
        cook_geometry(node)
        update_mode = hou.updateModeSetting()
        hou.setUpdateMode(hou.updateMode.Manual)
        try:
            press_button(node, "farm", "Unfinished")
            expect(hou.updateModeSetting() == hou.updateMode.Manual, "the update mode was not restored")
        finally:
            hou.setUpdateMode(update_mode)
        for frame in (1, 2):
            exported: Any = hou.Geometry()
            exported.loadFromFile((Shot(node).export_directory / f"input.{frame:04d}.vdb").as_posix())
            expect(exported.prims()[0].sample((frame, 0, 0)) > 0.5, f"frame {frame} holds another frame's volume")

    def test_lights_and_a_lop_camera_are_read(self) -> None:
        objects = self.container.parent()
        sun, point, sky = (objects.createNode(name) for name in ("hlight::2.0", "hlight::2.0", "envlight"))
        sun.setParms({"light_type": "distant", "r": (-90, 0, 0), "light_intensity": 5})
        point.setParms({"t": (2, 0, 0), "light_intensity": 4})
        node = self.create_asset("stylize_volume", lights=" ".join(light.path() for light in (sun, point, sky)))
        shot = Shot(node)
        options = shot.build_request([1]).prepare_call(shot.export_directory, shot.output, InputStatistics()).options
        actual = options["light_direction"], options["sky"]
        expect(actual == (["0,-1,0:0.5:1,1,1", "-1,0,0:0.1:1,1,1"], 0.4), f"the lights and the sky are {actual}")
        node.setParms({"camera": objects.createNode("lopimportcam").path()})
        expect(shot.build_request([1]).cameras, "the camera is missing")

    def test_errors_appear_on_the_node(self) -> None:
        node = self.create_asset("stylize_volume", self.sphere, style="nowhere.png")
        expect(node.geometry() is None and "nowhere.png" in "".join(node.errors()), "no error names the file")

    def test_train_style(self) -> None:
        node = self.create_asset("train_style", self.sphere, **FAST_PARMS)
        node.setParms({"use_width": 1, "width": 4, "patch": 32, "preview_every": 0})
        press_button(node, "execute", "Current")


def make_volume(get_value: Callable[[float, float, float], float], name: str) -> hou.Geometry:
    geometry, halves = hou.Geometry(), [side / RESOLUTION[0] for side in RESOLUTION]
    prim = geometry.createVolume(*RESOLUTION, hou.BoundingBox(*(-half for half in halves), *halves))
    xs, ys, zs = ([(2 * index + 1 - side) / RESOLUTION[0] for index in range(side)] for side in RESOLUTION)
    prim.setAllVoxels([get_value(x, y, z) for z in zs for y in ys for x in xs])
    geometry.addAttrib(hou.attribType.Prim, "name", "")
    prim.setAttribValue("name", name)
    return geometry


def measure_change(result: Any, source: Any, side: int) -> float:
    """Return the maximum absolute difference in the +x (`side` 1) or -x (`side` -1) part of the volume."""
    (new,), (old,) = result.prims(), source.prims()
    size = RESOLUTION[0]
    positions = [(side * x / size, y / size, 1 / size) for x in range(15, 39, 2) for y in range(-29, 30, 2)]
    return float(max(abs(new.sample(position) - old.sample(position)) for position in positions))


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def cook_geometry(node: Any) -> Any:
    result = node.geometry()
    expect(result is not None and not node.errors(), "".join(node.errors()))
    return result


def press_button(node: Any, button: str, status: str) -> None:
    node.parm(button).pressButton()
    status_text = node.parm("status").evalAsString()
    errors = "".join(node.errors())
    expect(status_text.startswith(status) and not node.errors(), f"Status is {status_text!r}. {errors}")


def main() -> int:
    print(f"Houdini {hou.applicationVersionString()}, Python {sys.version.split()[0]}, {sys.platform}")
    checks = [name for name in vars(SelfTest) if name.startswith("test_")]
    failures = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        self_test = SelfTest(Path(directory).as_posix())
        for name in checks:
            label = name.removeprefix("test_").replace("_", " ")
            try:
                getattr(self_test, name)()
                print(f"ok      {label}", flush=True)
            except Exception:
                failures += 1
                print(f"FAILED  {label}\n{traceback.format_exc()}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
