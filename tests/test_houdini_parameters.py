"""The requests that nodes build from their parameters, inputs and cameras. No worker is started."""

import json
import math

import hou
import numpy as np
import pytest

from houdini_scenes import (  # noqa: F401
    cook_geometry,
    create_asset,
    geo,
    get_error,
    get_status,
    make_half_mask,
    make_liquid,
    make_smoke,
    make_vdbs,
)
from vfx_stylize import Settings
from vfx_stylize.settings import DEFAULTS, SPECS, get_non_default_values
from vfx_stylize.sources.camera_files import read_cameras
from vfx_stylize.training_settings import split_options
from vfx_stylize_bridge import geometry
from vfx_stylize_bridge.input_statistics import InputStatistics
from vfx_stylize_bridge.parms import ASSET_TABLE
from vfx_stylize_bridge.shot import Shot

EXTRA_DEFAULTS = {"stylize_volume": {}, "stylize_surface": {}, "stylize_particles": {"group": "1", "camera": "front"}}


def get_settings(node):
    shot = Shot(node)
    return shot.build_request(shot.frames).settings


def test_new_nodes_request_the_defaults(geo):
    for name, expected in EXTRA_DEFAULTS.items():
        settings = Settings(**get_settings(create_asset(geo, name)))
        assert get_non_default_values(settings) == {"save_edits": True} | expected
    assert split_options(get_settings(create_asset(geo, "train_style"))) == split_options({})
    assert get_settings(create_asset(geo, "apply_style", create_asset(geo, "stylize_volume"))) == {}


@pytest.mark.parametrize("name", EXTRA_DEFAULTS)
def test_every_number_and_choice_reaches_its_setting(geo, name):
    node, expected = create_asset(geo, name), {}
    for setting, entry in ASSET_TABLE["settings"][name.removeprefix("stylize_")].items():
        spec = SPECS[setting]
        if spec.choices:
            expected[setting] = [token for token in node.parm(setting).menuItems() if token != DEFAULTS[setting]][-1]
        elif spec.kind in (int, float):
            expected[setting] = spec.kind(min(spec.high, 77) - (DEFAULTS[setting] == spec.high) * 0.25)
        if setting in expected:
            node.setParms({setting: expected[setting]} | ({f"use_{setting}": 1} if entry["switched"] else {}))
    if node.parm("method"):
        expected["method"] = "lagrangian"  # A network takes fewer settings.
        node.setParms({"method": "lagrangian"})
    settings = Settings(**get_settings(node))
    assert len(expected) > 20
    assert {setting: getattr(settings, setting) for setting in expected} == expected


def test_multiparms_and_sequences_convert_to_setting_syntax(geo):
    node = create_asset(
        geo, "stylize_particles", style_for=2, paint_over=1, light_direction=1, collider="/c/box.$F3.vdb"
    )
    node.setParms({"style_for_mask1": "top", "style_for_picture1": "cells", "view": "30,10"})
    node.setParms({"paint_over_frame1": 2, "paint_over_picture1": "/a=b.png", "light_direction_color1": (1, 0.5, 0)})
    settings = Settings(**get_settings(node))
    assert (settings.style_for, settings.parse_paintings()) == (("top=cells",), {2: "/a=b.png"})
    assert settings.light_direction == ("1.0,-1.0,-1.0:1.0:1.0,0.5,0.0",)
    assert (settings.collider, settings.parse_view_angles()) == ("/c/box.%03d.vdb", (30, 10))


def test_a_plugin_loss_alone_is_an_objective(geo):
    node = create_asset(geo, "stylize_volume", loss=1)
    assert not Shot(node).build_request([1]).has_objective
    node.setParms({"loss_item1": "bands"})
    assert Shot(node).build_request([1]).has_objective


def test_keys_and_expressions_become_animation_curves(geo):
    node = create_asset(
        geo, "stylize_volume", make_smoke, f=(-4, 40, 1), angle="min(max($F, 0), 10) * 3", blend="$F * 0 + 0.5"
    )
    node.setParms({"strength": "1 + sin($F * 20)", "use_style_size": 1, "style_size": "50 + $F", "seed": "$F + 9"})
    settings = Settings(**get_settings(node))
    curves = settings.parse_curves()
    assert curves["angle"].frames == (-4, 0, 10, 40)
    assert (settings.blend, settings.seed, curves["style_size"].evaluate(7)) == (0.5, 5, 57)
    for frame in range(-4, 41):
        assert curves["strength"].evaluate(frame) == pytest.approx(1 + math.sin(math.radians(frame * 20)), abs=1e-5)
    cook_geometry(node)
    assert "Seed cannot be animated. The value at frame -4 holds." in node.warnings()


def test_paths_match_file_cache(geo):
    node = create_asset(geo, "stylize_particles", basedir="/geo", basename="look", version=3)
    assert Shot(node).output.format_name(12) == "/geo/look/v3/look_v3.0012.bgeo.sc"
    node.setParms({"enableversion": 0})
    assert Shot(node).output.text == "/geo/look/look.%04d.bgeo.sc"
    node.setParms({"filemethod": "explicit", "file": "/geo/1/$OS.$F.bgeo.sc"})
    assert Shot(node).output.text == "/geo/1/stylize_particles1.%01d.bgeo.sc"


@pytest.mark.parametrize(
    ("parms", "message"),
    [
        ({"filemethod": "explicit", "file": "/geo/$F/a.vdb"}, "only the frame number may change"),
        ({"filemethod": "explicit", "file": "/geo/a.$F.abc"}, "must end in .vdb or .bgeo.sc"),
        ({"f": (1, 3, 0.5)}, "not an ascending range of integers"),
        ({"basename": ""}, "may not be empty"),
    ],
)
def test_bad_paths_and_ranges_show_in_the_status(geo, parms, message):
    assert message in get_status(create_asset(geo, "stylize_volume", make_smoke, **parms))


def test_menus_list_the_inputs(geo):
    def make_split_velocity(frame):
        volumes = make_vdbs(**{name: np.ones((2, 2, 2)) for name in ("density", "vel.x", "vel.y", "vel.z")})
        volumes.createPolygon()
        return volumes

    volume = create_asset(geo, "stylize_volume", make_split_velocity, make_smoke)
    particles = create_asset(geo, "stylize_particles", make_liquid, make_half_mask)
    assert volume.parm("grid").menuItems() == ("density", "vel.x", "vel.y", "vel.z")
    assert volume.parm("velocity").menuItems() == ("density", "vel", "estimate")
    assert volume.parm("mask").menuItems()[:3] == ("input2", "input2_vel", "density")
    assert particles.parm("group").menuItems() == ("top",)
    assert particles.parm("velocity").menuItems() == ("v", "estimate")
    assert particles.parm("collider").menuItems() == ("input2",)
    assert create_asset(geo, "stylize_volume").parm("grid").menuItems() == ()


def test_wrong_wiring_is_an_error_on_the_node(geo):
    assert "Use Stylize Particles" in get_error(create_asset(geo, "stylize_volume", make_liquid, style="swirls"))
    node = create_asset(geo, "stylize_volume", make_smoke, make_liquid, style="swirls")
    assert "VDB from Polygons" in get_error(node)
    assert "Nothing is wired" in get_error(create_asset(geo, "stylize_particles", style="swirls"))
    assert "below a Stylize node" in get_error(create_asset(geo, "apply_style", make_smoke))


def test_the_digest_of_a_real_file_ignores_only_its_date(shared):
    class FileGeometry:
        def __init__(self, data):
            self.data = lambda: data

    data = (shared / "caches/particles/houdini21-stash/curve_points_h21.bgeo").read_bytes()
    date, last = data.index(b" ", data.index(b"date")) + 1, len(data) // 2
    assert data[date + 2 : date + 3] == b":"
    corrupted = (data[:offset] + b"\xfe" + data[offset + 1 :] for offset in (date, last))
    same, other = (geometry.compute_digest(FileGeometry(content)) for content in corrupted)
    assert geometry.compute_digest(FileGeometry(data)) == same != other


def project_point(node, tmp_path, frame, point):
    """Project `point` with the library's camera, to (u, v) in [0, 1] with v up."""
    shot = Shot(node)
    call = shot.build_request(shot.frames).prepare_call(tmp_path, shot.output, InputStatistics(shot.secondary_prefix))
    (track,) = read_cameras(call.options["camera"])
    pose = track.interpolate_pose(frame)
    x, y, z = pose.axes @ (np.array(point) - pose.position)
    (left, right, bottom, top), depth = pose.window, 1 if pose.orthographic else -z
    return (x / depth - left) / (right - left), (y / depth - bottom) / (top - bottom)


def test_camera_projection_matches_the_analytic_values(geo, tmp_path):
    """The object is moved 10 along x and doubled, so its point (0, 0.25, -0.5) is at (10, 0.5, -1) in the world.

    At frame 3 the camera is at (14, 0, 0) and turned 90 degrees, so it looks along -x and its right is -z. The point
    is then 4 away, 1 to the right and 0.5 up. The image is 4 * 40 / 50 = 3.2 wide there, and 1.6 high:
    u = 0.5 + 1 / 3.2 and v = 0.5 + 0.5 / 1.6. At frame 1 it is 2 away, and the lens has half the focal length.
    """
    geo.setParms({"t": (10, 0, 0), "scale": 2})
    camera = hou.node("/obj").createNode("cam")
    camera.setParms({"t": ("11 + $F", 0, 0), "r": (0, 90, 0), "focal": "12.5 + 12.5 * $F", "aperture": 40})
    camera.setParms({"res": (2000, 1000)})
    node, point = create_asset(geo, "stylize_volume", camera="../../cam1"), (0, 0.25, -0.5)
    for frame in (1, 3):
        assert project_point(node, tmp_path, frame, point) == pytest.approx((0.8125, 0.8125))
    # Pixels twice as wide halve the height, to 0.8. The window is moved 0.1 to the right, and is twice as large.
    camera.setParms({"aspect": 2, "win": (0.1, 0), "winsize": (2, 2)})
    assert project_point(node, tmp_path, 3, point) == pytest.approx((0.5 + (0.3125 - 0.1) / 2, 0.5 + 0.625 / 2))
    # An orthographic image is 5 by 2.5 in the world, at any distance.
    camera.setParms({"aspect": 1, "win": (0, 0), "winsize": (1, 1), "projection": "ortho", "orthowidth": 5})
    assert project_point(node, tmp_path, 2, point) == pytest.approx((0.7, 0.7))


def test_stereo_and_unusable_cameras(geo, tmp_path):
    left, right = (hou.node("/obj").createNode("cam") for _ in range(2))
    right.setParms({"t": (0.1, 0, 0)})
    node = create_asset(geo, "stylize_volume", make_smoke, style="swirls", camera="/obj/cam1 /obj/cam2")
    Shot(node).build_request([1, 2]).prepare_call(tmp_path, Shot(node).output, InputStatistics())
    assert [len(item["keys"]) for item in json.loads((tmp_path / "camera.json").read_text())["cameras"]] == [1, 1]
    assert len(read_cameras(str(tmp_path / "camera.json"))) == 2
    left.setParms({"projection": "lens"})
    assert "a lens projection" in get_error(node)
    left.setParms({"projection": "ortho", "focalunits": "in"})
    assert "not millimeters" in get_error(node)
    for path, message in (("/obj/gone", "there is no node"), (geo.path(), "not a camera object")):
        node.setParms({"camera": path})
        assert message in get_error(node)
