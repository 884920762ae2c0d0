"""Camera files, against analytically derived projections."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from vfx_stylize.errors import SettingsError
from vfx_stylize.sources.camera_files import MAX_JSON_BYTES, read_cameras, split_camera_spec

LENS = {"focal": 50, "aperture": 25, "resolution": [200, 100]}
FRONT = {"position": [0, 0, 8], "look_at": [0, 0, 0]}
SIDE_AXES = [[0, 0, -1], [0, 1, 0], [1, 0, 0]]
"""Of a camera on +X that looks at the origin."""


def project_point(pose, point):
    """Return the image coordinates of `point`, from 0 to 1, with y up."""
    x, y, z = pose.axes @ (np.array(point) - pose.position)
    depth = 1 if pose.orthographic else -z
    left, right, bottom, top = pose.window
    return (x / depth - left) / (right - left), (y / depth - bottom) / (top - bottom)


@pytest.fixture
def read_json(tmp_path):
    def write_and_read(selector="", **entries):
        (tmp_path / "shot.json").write_text(json.dumps({"version": 1, **entries}))
        return read_cameras(f"{tmp_path / 'shot.json'}{selector}")

    return write_and_read


@pytest.fixture
def read_usd(tmp_path):
    def write_and_read(text, selector=""):
        (tmp_path / "shot.usda").write_text(f"#usda 1.0\n{text}\n")
        return read_cameras(f"{tmp_path / 'shot.usda'}{selector}")

    return write_and_read


@pytest.mark.parametrize(
    "transform",
    [
        {"position": [8, 1, 0], "look_at": [0, 1, 0]},
        {"translate": [8, 1, 0], "rotate": [0, 90, 0]},
        {"transform": [0, 0, -1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 8, 1, 0, 1]},
        {"transform": [[0, 0, -2, 0], [0, 3, 0, 0], [0.1, 0, 0, 0], [8, 1, 0, 1]]},
        {"transform": [[0, 0, 1, 0], [0.5, 1, 0, 0], [1, 0, 0, 0], [8, 1, 0, 1]]},
    ],
)
def test_equivalent_transforms_give_the_same_projection(read_json, transform):
    (track,) = read_json(**LENS, **transform)
    assert_allclose(track.interpolate_pose(7).axes, SIDE_AXES, atol=1e-12)
    # At a depth of 8 the image is 4 wide and 2 high.
    assert_allclose(project_point(track.interpolate_pose(7), (0, 1.5, -1)), (0.75, 0.75))


@pytest.mark.parametrize(
    ("order", "axes"), [("xyz", [[0, 0, -1], [1, 0, 0], [0, -1, 0]]), ("yxz", [[0, 1, 0], [0, 0, 1], [1, 0, 0]])]
)
def test_rotations_apply_in_their_order(read_json, order, axes):
    assert_allclose(read_json(rotate=[90, 90, 0], rotate_order=order)[0].interpolate_pose(1).axes, axes, atol=1e-12)


@pytest.mark.parametrize(
    ("lens", "expected"),
    [
        ({"pixel_aspect": 2}, (0.75, 1.0)),
        ({"window_offset": [0.25, -0.25]}, (0.5, 1.0)),
        ({"window_offset": [0.125, 0], "window_size": [0.5, 2]}, (0.75, 0.625)),
        ({"projection": "ortho", "ortho_width": 10}, (0.6, 0.6)),
    ],
)
def test_lens_parameters_set_the_window(read_json, lens, expected):
    assert_allclose(project_point(read_json(**FRONT, **LENS, **lens)[0].interpolate_pose(1), (1, 0.5, 0)), expected)


def test_keys_are_interpolated_and_clamped(read_json):
    keys = [{"frame": 20, "translate": [4, 0, 0], "rotate": [0, -150, 0], "focal": 25}, {"frame": 10}]
    (track,) = read_json(**LENS, translate=[0, 0, 0], rotate=[0, 170, 0], keys=keys)
    pose = track.interpolate_pose(12.5)
    assert_allclose(pose.axes, np.diag([-1, 1, -1]), atol=1e-12)
    assert_allclose([*pose.position, *pose.window], [1, 0, 0, -0.3125, 0.3125, -0.15625, 0.15625])
    assert (track.interpolate_pose(-5), track.interpolate_pose(99)) == (
        track.interpolate_pose(10),
        track.interpolate_pose(20),
    )
    assert track.interpolate_pose(99).position[0] == 4


def test_a_tilted_camera_rotates_about_one_axis(read_json):
    (track,) = read_json(keys=[{"frame": frame, "rotate": [-30, 45 * frame, 0]} for frame in (0, 2)])
    assert_allclose(
        track.interpolate_pose(1).axes, read_json(rotate=[-30, 45, 0])[0].interpolate_pose(1).axes, atol=1e-12
    )


def test_a_stereo_pair_is_two_cameras_or_one_by_name(read_json):
    pair = [{"name": "left", "translate": [-1, 0, 0]}, {"name": "rig:right", "translate": [1, 0, 0]}]
    assert [track.name for track in read_json(cameras=pair)] == ["left", "rig:right"]
    assert [track.interpolate_pose(1).position[0] for track in read_json(":rig:right", cameras=pair)] == [1]
    with pytest.raises(SettingsError, match=r"Try shot\.json:left"):
        read_json(":lfet", cameras=pair)


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        (r"C:\shots\a.JSON", (r"C:\shots\a.JSON", None)),
        (r"C:\a.usd\cam.json:left", (r"C:\a.usd\cam.json", "left")),
        ("D:/a b.usdc:/rig/cam", ("D:/a b.usdc", "/rig/cam")),
    ],
)
def test_a_drive_letter_is_not_a_name(spec, parts):
    assert split_camera_spec(spec) == parts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_common_text_encodings_are_read(tmp_path, encoding):
    text = json.dumps({"version": 1, "name": "caméra", **FRONT}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "é.json").write_bytes(text.encode(encoding))
    assert read_cameras(f"{tmp_path}/é.json:caméra")[0].interpolate_pose(1).position.tolist() == [0, 0, 8]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({**FRONT, "version": 2}, "version 2"),
        ({**FRONT, "focal_length": 35}, 'Try "focal"'),
        ({**FRONT, "res": [1, 1]}, 'Try "resolution"'),
        ({"camera": [FRONT]}, 'Try "cameras"'),
        ({"cameras": [FRONT], "focal": 3}, "Move it into each camera"),
        ({"cameras": []}, "at least one"),
        ({"cameras": [3]}, "camera 1 is 3"),
        ({"cameras": [{"name": "a", **FRONT}] * 2}, 'two cameras are named "a"'),
        ({**FRONT, "name": 4}, "has the name 4"),
        *(({**FRONT, "focal": bad}, "a positive number") for bad in (0, "35", True, None, [35], np.nan, 10**400)),
        ({**FRONT, "position": [1, 2]}, "a list of 3 numbers"),
        ({**FRONT, "projection": "lens"}, "perspective, ortho"),
        ({**FRONT, "projection": "ortho"}, "ortho_width"),
        ({**FRONT, "rotate": [0, 0, 0]}, "more than one transform"),
        ({"position": [0, 0, 1]}, "no complete transform"),
        ({}, "no complete transform"),
        ({**FRONT, "position": [0, 5, 0]}, 'another "up"'),
        ({**FRONT, "position": [0, 0, 0]}, "its own position"),
        ({"transform": [1, 0, 0, 5, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]}, "Transpose"),
        ({"transform": [0] * 15 + [1]}, "singular"),
        ({"keys": [FRONT]}, "no frame"),
        ({**FRONT, "keys": [{"frame": 1}, {"frame": 1.0}]}, "two keys at frame 1"),
        ({**FRONT, "keys": [{"frame": 1, "projection": "ortho"}]}, "once, on the camera"),
        ({**FRONT, "keys": [{"frame": 1, "focal": 35}, {"frame": 2}]}, '"focal" in some keys but not at frame 2'),
    ],
)
def test_an_invalid_entry_is_named_in_the_error(read_json, entries, message):
    with pytest.raises(SettingsError, match=rf"shot\.json: .*{message}"):
        read_json(**entries)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b"", "not valid JSON"),
        ("a.json", b'{"version": 1,}', "line 1"),
        pytest.param("a.json", b"[" * 100_000, "not valid JSON", id="deep"),
        ("a.json", b"[]", "no version"),
        ("a.json", b'{"version": 1, "focal": 1, "focal": 2}', '"focal" twice'),
        ("a.json", '{"name": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.abc", b"Ogawa", "damaged"),
        ("a.fbx", b"Kaydara", "JSON, USD or Alembic"),
        ("a.usd", b"", "not USD"),
        ("a.usdc", b"PXR-USDC\0\0", "not USD"),
        ("a.usda", b"#usda 1.0\ndef \xe9 {", "not USD"),
        ("a.usda", "#usda 1.0\n".encode("utf-16"), "UTF-8"),
        ("a.usda", b"#usda 1.0\n", "no camera"),
    ],
)
def test_an_invalid_file_raises_a_settings_error(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SettingsError, match=f"{name}: .*{message}"):
        read_cameras(str(tmp_path / name))


def test_missing_and_oversized_files_are_rejected(tmp_path):
    (tmp_path / "directory.usd").mkdir()
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    for name, message in {
        "none.json": "no such file",
        "directory.usd": "a directory",
        "huge.json": "over 32 MiB",
    }.items():
        with pytest.raises(SettingsError, match=message):
            read_cameras(str(tmp_path / name))


def test_the_documented_examples_are_read(tmp_path):
    page, names = (Path(__file__).parents[1] / "docs/cameras.md").read_text(), []
    for example in re.findall(r"```json\n(.*?)```", page, re.DOTALL):
        (tmp_path / "a.json").write_text(example)
        names += [track.name for track in read_cameras(str(tmp_path / "a.json"))]
    assert names == ["camera1", "main", "top"]


RIG = """
def Xform "rig" {
    double xformOp:rotateY%s
    double3 xformOp:scale = (2, 2, 2)
    uniform token[] xformOpOrder = ["xformOp:rotateY", "xformOp:scale"]
    def Camera "main" {
        float focalLength = 50
        float horizontalAperture = 25
        float verticalAperture = 12.5
        float horizontalApertureOffset = 2.5
        double3 xformOp:translate = (0, 0, 4)
        uniform token[] xformOpOrder = ["xformOp:translate"]
    }
}
def Camera "flat" {
    token projection = "orthographic"
    float horizontalAperture.timeSamples = {1: 100, 3: 300}
    float verticalAperture = 50
    float verticalApertureOffset = -10
}
"""
ORBIT = RIG % ".timeSamples = {0: 0, 40: 360}"


@pytest.mark.parametrize("text", [ORBIT, RIG % ".spline = {0: 0; post linear, 40: 360}"])
def test_a_usd_camera_orbits_with_its_parent(read_usd, text):
    main, flat = read_usd(text)
    assert (main.name, flat.name) == ("/rig/main", "/flat")
    assert_allclose(
        [*main.interpolate_pose(10).axes, main.interpolate_pose(10).position], [*SIDE_AXES, (8, 0, 0)], atol=1e-12
    )
    assert_allclose(project_point(main.interpolate_pose(10), (0, 0.5, -1)), (0.65, 0.75))
    assert_allclose(project_point(flat.interpolate_pose(2), (5, 0, -3)), (0.75, 0.7))


def test_projection_matches_the_usd_frustum(read_usd, tmp_path):
    from pxr import Usd, UsdGeom

    read_usd(ORBIT)
    stage = Usd.Stage.Open(str(tmp_path / "shot.usda"))
    stage.Export(str(tmp_path / "shot.usdc"))
    for track in read_cameras(str(tmp_path / "shot.usdc")):
        frustum = UsdGeom.Camera.Get(stage, track.name).GetCamera(3).frustum
        clip = np.array([1, 0.5, -2, 1]) @ np.array(frustum.ComputeViewMatrix() * frustum.ComputeProjectionMatrix())
        assert_allclose(project_point(track.interpolate_pose(3), (1, 0.5, -2)), (clip[:2] / clip[3] + 1) / 2, atol=1e-6)


@pytest.mark.parametrize(("rates", "frame"), [("", 10), ("framesPerSecond = 24", 2)])
def test_time_codes_become_frames(read_usd, rates, frame):
    (track,) = read_usd(f"(\ntimeCodesPerSecond = 120\n{rates}\n)\n{ORBIT}", ":/rig/main")
    assert_allclose(track.interpolate_pose(frame).position, (8, 0, 0), atol=1e-12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"main"', '"mian"', r"Try shot\.usda:/rig/mian"),
        ("focalLength = 50", "focalLength = 0", "an invalid lens"),
        ("focalLength = 50", "focalLength = nan", "an invalid lens"),
        ("float focalLength = 50", 'token projection = "fisheye"', "fisheye"),
        ("float focalLength = 50", 'token projection.timeSamples = {0: "perspective", 5: "orthographic"}', "changes"),
        ("(2, 2, 2)", "(2, 0, 2)", "singular"),
        ("40: 360", "1e9: 360", "100,000 frames"),
    ],
)
def test_an_invalid_usd_camera_is_named_in_the_error(read_usd, old, new, message):
    with pytest.raises(SettingsError, match=message):
        read_usd(ORBIT.replace(old, new), ":/rig/main")


def test_missing_usd_is_explained_and_torch_is_not_loaded(tmp_path):
    (tmp_path / "a.usda").write_text("#usda 1.0\n")
    script = f"""
import sys
sys.modules["pxr"] = None
from vfx_stylize.sources.camera_files import read_cameras
assert "torch" not in sys.modules
read_cameras({str(tmp_path / "a.usda")!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "SettingsError" in result.stderr.splitlines()[-1]
    assert "pip install usd-core" in result.stderr.splitlines()[-1]
