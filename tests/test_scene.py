"""Scenes from USD stages, in the layouts that Solaris and Blender export."""

import math
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pytest
from numpy.testing import assert_allclose

from vfx_stylize.errors import SettingsError
from vfx_stylize.notation import parse_light
from vfx_stylize.sources.camera_files import read_scene

pytest.importorskip("pxr")


def format_prim(kind, name, *lines, **operations):
    """`operations` are transform operations, outermost first. A dict holds time samples."""
    for operation, value in operations.items():
        suffix = ".timeSamples" if isinstance(value, dict) else ""
        lines += (f"double3 xformOp:{operation}{suffix} = {value}",)
    if operations:
        lines += (f"uniform token[] xformOpOrder = {[f'xformOp:{operation}' for operation in operations]}",)
    return f'def {kind} "{name}" {{\n{"\n".join(lines)}\n}}'


def format_volume(name, file, **operations):
    field = format_prim("OpenVDBAsset", "density", f"asset filePath.timeSamples = {{1: @{file}@}}")
    return format_prim("Volume", name, f"rel field:density = </{name}/density>", field, **operations)


CAMERA = format_prim("Camera", "shot", translate=(0, 100, 600))


@pytest.fixture
def read_stage(tmp_path):
    def write_and_read(*prims, metadata="", selector="", cache="sim/smoke.0007.vdb"):
        (tmp_path / "shot.usda").write_text(f"#usda 1.0\n(\n{metadata}\n)\n" + "\n".join(prims))
        return read_scene(f"{tmp_path / 'shot.usda'}{selector}", [tmp_path / cache])

    return write_and_read


@pytest.mark.parametrize(("metadata", "scale"), [("metersPerUnit = 0.01", 0.01), ("metersPerUnit = 1", 1), ("", 1)])
def test_cameras_are_converted_to_metres_without_a_volume(read_stage, metadata, scale):
    top = format_prim("Camera", "top", 'token projection = "orthographic"', "float horizontalAperture = 4000")
    scene = read_stage(CAMERA, top, metadata=metadata)
    shot_pose, top_pose = (track.interpolate_pose(1) for track in scene.cameras)
    assert_allclose(shot_pose.position, np.array([0, 100, 600]) * scale)
    assert shot_pose.window[1] == pytest.approx(20.955 / 50 / 2)
    assert top_pose.window[1] == pytest.approx(200 * scale)
    assert (scene.world_from_cache, scene.up, scene.light_direction, scene.sky) == (None, None, (), 0)
    assert len(scene.notices) == (scale != 1)


def test_volume_places_the_cache_in_the_stage_units(read_stage):
    volume = format_volume("smoke", "./sim/smoke.0001.vdb", translate=(5, 0, 0), rotateXYZ=(90, 0, 0), scale=(2, 2, 2))
    scene = read_stage(CAMERA, volume, metadata='metersPerUnit = 0.01\nupAxis = "Z"')
    assert_allclose(scene.world_from_cache @ (0, 1, 0, 1), (5, 0, 2, 1), atol=1e-12)
    assert_allclose(scene.cameras[0].interpolate_pose(1).position, (0, 100, 600))
    assert (scene.up, scene.notices) == ("z", ())


def test_volume_is_selected_by_files_then_names_or_by_prim(read_stage):
    files = {"a": "./other/smoke.0001.vdb", "b": "./sim/smoke.0001.vdb", "c": "/moved/fire2.0001.vdb"}
    volumes = [format_volume(name, file, translate=(x, 0, 0)) for x, (name, file) in enumerate(files.items())]
    assert read_stage(*volumes).world_from_cache[0, 3] == 1
    assert read_stage(*volumes, cache="fire2.0040.vdb").world_from_cache[0, 3] == 2
    selected = read_stage(CAMERA, *volumes, selector=":/shot:/c")
    assert selected.world_from_cache[0, 3] == 2
    assert "refers to other files" in selected.notices[0]
    with pytest.raises(SettingsError, match=r"could be /a or /b.*shot\.usda:/a"):
        read_stage(*volumes, cache="fire3.0001.vdb")


def test_animated_volume_moves_the_camera_inversely(read_stage):
    motion = {"translate": {1: (1, 0, 0), 5: (9, 0, 0)}, "rotateXYZ": {1: (0, 0, 0), 5: (0, 180, 0)}}
    scene = read_stage(CAMERA, format_volume("smoke", "sim/smoke.0001.vdb", **motion))
    pose = scene.cameras[0].interpolate_pose(3)
    # At frame 3, the cache's point (1, 0, 0) is at (5, 0, -1).
    point = (scene.world_from_cache @ (1, 0, 0, 1))[:3]
    assert_allclose(pose.axes @ (point - pose.position), (5, -100, -601), atol=1e-9)


def test_render_settings_select_the_camera(read_stage):
    prims = CAMERA, format_prim("Camera", "witness"), format_prim("RenderSettings", "final", "rel camera = </witness>")
    assert [track.name for track in read_stage(*prims).cameras] == ["/witness"]
    assert [track.name for track in read_stage(*prims, selector=":/shot").cameras] == ["/shot"]


@pytest.mark.parametrize(
    ("metadata", "inputs", "irradiance"),
    [
        ('doc = "Blender v5.3.1"', "float inputs:intensity = 1\nbool inputs:normalize = 1", 4),
        ("", "float inputs:intensity = 1\nfloat inputs:exposure = 1\nbool inputs:normalize = 1", 2 * math.pi),
        ("", "", 50000 * math.pi * math.radians(0.265) ** 2),
        ("", "float inputs:intensity = 3", 3),
        ("", "float intensity = 3", 3),
    ],
)
def test_sun_and_dome_keep_their_ratio(read_stage, metadata, inputs, irradiance):
    sun = format_prim("DistantLight", "sun", inputs, "color3f inputs:color = (1, 0.5, 0.25)", rotateXYZ=(-90, 0, 0))
    scene = read_stage(CAMERA, sun, format_prim("DomeLight", "sky", "float inputs:intensity = 0.2"), metadata=metadata)
    ((direction, intensity, colour),) = map(parse_light, scene.light_direction)
    assert (direction, colour) == ((0, -1, 0), (1, 0.5, 0.25))
    assert intensity + scene.sky == pytest.approx(1, abs=1e-3)
    assert intensity / scene.sky == pytest.approx(irradiance / (4 * math.pi * 0.2), rel=2e-3)


@pytest.mark.parametrize(
    ("kind", "rotation", "expected"),
    [
        # Blender's export. Cycles maps this pixel to an azimuth of -47.8 and an elevation of 47.8 degrees.
        ("DomeLight", (90, 0, 90), (-0.451, 0.498, -0.741)),
        ("DomeLight_1", (0, 0, 90), (-0.451, 0.498, -0.741)),
        ("DomeLight", (0, 0, 0), (0.498, -0.741, -0.451)),
    ],
)
def test_sun_in_a_dome_texture_becomes_a_distant_light(read_stage, tmp_path, kind, rotation, expected):
    pixels = np.full((32, 64, 3), 0.1, np.float32)
    pixels[7, 40] += 2000
    assert oiio.ImageBuf(pixels).write(str(tmp_path / "sky.exr"))
    dome = format_prim(kind, "sky", "asset inputs:texture:file = @./sky.exr@", rotateXYZ=rotation)
    scene = read_stage(CAMERA, dome, metadata='upAxis = "Z"')
    ((direction, intensity, _),) = map(parse_light, scene.light_direction)
    assert_allclose(direction, expected, atol=2e-3)
    solid_angle = math.cos(math.radians(47.8)) * (math.pi / 32) ** 2
    assert intensity / scene.sky == pytest.approx(2000 * solid_angle / (4 * math.pi * 0.1), rel=0.01)


def test_lights_that_are_not_used_as_authored_are_reported(read_stage):
    scene = read_stage(
        format_prim("RectLight", "softbox"),
        format_prim("Xform", "off", 'token visibility = "invisible"', format_prim("DistantLight", "sun")),
        format_prim("DistantLight", "moving", rotateXYZ={1: (0, 0, 0), 9: (0, 90, 0)}),
        format_prim("DomeLight", "sky", "asset inputs:texture:file = @./lost.rat@"),
    )
    assert [parse_light(text)[0] for text in scene.light_direction] == [(0, 0, -1)]
    for notice, expected in zip(scene.notices, ["no camera", "lost.rat", "not /softbox", "/moving"], strict=True):
        assert expected in notice


@pytest.mark.parametrize(
    ("prim", "options", "message"),
    [
        (CAMERA, {"selector": ":/shoot"}, r"no camera or volume \"/shoot\". Try shot.usda:/shot"),
        (CAMERA, {"metadata": "metersPerUnit = 0"}, "metersPerUnit is 0"),
        (format_volume("smoke", "a.vdb", scale=(1, 0, 1)), {}, "singular"),
        (format_prim("DistantLight", "sun", "float inputs:exposure = 9000"), {}, "not finite"),
        ("def {", {}, r"damaged.*usda:5"),
    ],
    ids=range(5),
)
def test_invalid_stage_is_refused(read_stage, prim, options, message):
    with pytest.raises(SettingsError, match=message):
        read_stage(prim, **options)


@pytest.mark.parametrize(("name", "message"), [("a.json", "--camera"), ("a.abc", "USD stage"), ("a.usd", "no such")])
def test_invalid_path_is_refused(tmp_path, name, message):
    with pytest.raises(SettingsError, match=message):
        read_scene(str(tmp_path / name), [Path("a.vdb")])
