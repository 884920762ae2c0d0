"""Camera files, saved edits, wedges and previews, through the library and the command."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

import shot_fixtures
from commands import invoke_command, run_command
from openvdb_reader import read_with_openvdb
from vfx_stylize import SettingsError, Volume, info, read_settings, stylize
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.render.camera import TrackedRig, sample_cone_angles
from vfx_stylize.sources.camera_files import read_cameras
from volume_fixtures import (
    LOOK,
    SHAPE,
    get_densities,
    make_density,
    measure_style_ratio,
    read_density,
    render_image,
    write_shot,
)

QUICK = ("--style", "swirls", "--steps", "2", "--cone", "0")
CENTRE = np.array(SHAPE) / 2
STATIC_FRAME = {"density": make_density(), "vel": np.zeros((*SHAPE, 3), "f4")}


def make_pose(yaw, distance=150):
    position = CENTRE + distance * np.array([np.sin(np.radians(yaw)), 0, np.cos(np.radians(yaw))])
    return {"position": position.tolist(), "look_at": CENTRE.tolist(), "resolution": [100, 100]}


def write_cameras(directory, *poses):
    (directory / "camera.json").write_text(json.dumps({"version": 1, "cameras": poses}))
    return str(directory / "camera.json")


def measure_side_style_ratio(result):
    return measure_style_ratio(*(each.transpose(2, 1, 0)[::-1] for each in (make_density(), result)))


def test_style_follows_a_moving_camera(tmp_path):
    file = write_cameras(tmp_path, {"keys": [{"frame": n + 1} | make_pose(30 * n) for n in range(4)]})
    first, *_, last = get_densities(stylize([STATIC_FRAME] * 4, **LOOK, camera=file, cone=0, steps=10))
    assert measure_style_ratio(make_density(), first) < 0.6 * measure_side_style_ratio(first)
    assert measure_side_style_ratio(last) < 0.6 * measure_side_style_ratio(first)


def test_style_is_solved_for_every_camera(tmp_path):
    both = stylize(
        make_density(), **LOOK, camera=write_cameras(tmp_path, make_pose(0), make_pose(90)), cone=0, steps=10
    )
    front = stylize(make_density(), **LOOK, camera=f"{tmp_path}/camera.json:camera1", cone=0, steps=10)
    assert measure_style_ratio(make_density(), both) < 0.6
    assert measure_side_style_ratio(both) < 0.7 * measure_side_style_ratio(front)


def test_orthographic_camera_centres_pixels_on_voxels_and_keeps_its_window(tmp_path):
    file = write_cameras(tmp_path, make_pose(0) | {"projection": "ortho", "ortho_width": 50})
    field = DensityField.from_volumes([Volume.from_dense(make_density())], 1, 0, torch.device("cpu"))
    (camera,) = TrackedRig(read_cameras(file), 1).get_cameras(1, field)
    assert not camera.target.any()
    assert camera.window == pytest.approx((CENTRE[:2, None] + [-25, 25]).ravel())


def test_stereo_pair_is_one_viewpoint(tmp_path):
    rigs = [TrackedRig(read_cameras(write_cameras(tmp_path, make_pose(0), make_pose(yaw))), 1) for yaw in (3, 60)]
    assert [rig.viewpoint_count for rig in rigs] == [1, 2]


def test_motif_world_size_is_independent_of_camera_distance(tmp_path):
    def measure_detail(distance):
        result = stylize(
            make_density(), **LOOK, camera=write_cameras(tmp_path, make_pose(0, distance)), cone=0, steps=8
        )
        change = render_image(result) - render_image(make_density())
        return np.diff(change).std() / change.std()

    assert measure_detail(120) == pytest.approx(measure_detail(1200), rel=0.15)
    field = DensityField.from_volumes([Volume.from_dense(make_density())], 1, 0, torch.device("cpu"))
    (camera,) = TrackedRig(read_cameras(write_cameras(tmp_path, make_pose(40, 300))), 1).get_cameras(1, field)
    assert camera.distance == pytest.approx(300, abs=1)


@pytest.mark.parametrize("renderer", ["unlit", "lit"])
def test_camera_inside_the_volume_stylizes_density_in_front_of_it(renderer, tmp_path):
    fog = np.pad(np.full((36, 36, 64), 0.3, "f4"), 4)
    file = write_cameras(
        tmp_path, {"position": [22, 22, 48], "look_at": [22, 22, 0], "focal": 25, "resolution": [9, 9]}
    )
    settings = LOOK | {"camera": file, "cone": 0, "steps": 4, "renderer": renderer}
    changed = np.abs(stylize(fog, **settings) - fog)[8:-8, 8:-8]
    assert changed[..., 10:40].mean() > 0.03
    # Lit smoke behind the camera still casts shadows.
    assert renderer == "lit" or changed[..., 56:64].std() < 0.1 * changed[..., 10:40].std()


def test_camera_facing_away_is_refused(tmp_path):
    file = write_cameras(tmp_path, make_pose(0) | {"look_at": [0, 0, 9000]})
    with pytest.raises(SettingsError, match="faces away from the smoke"):
        stylize(make_density(), **LOOK, camera=file, cone=0, steps=2)


def test_full_cone_samples_the_sphere_and_gives_isotropic_detail():
    yaw, pitch = np.radians(sample_cone_angles(400, 180, np.random.default_rng(0))).T
    directions = np.stack([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)])
    assert directions @ directions.T / 400 == pytest.approx(np.eye(3) / 3, abs=0.02)
    ball = np.clip(4 - np.linalg.norm(np.indices((40,) * 3) - 19.5, axis=0) / 4, 0, 1).astype("f4") * 0.5
    result = stylize(ball, **LOOK, cone=180, steps=30)
    assert max(measure_style_ratio(ball, result, yaw) for yaw in (0, 90, 135)) < 0.75
    x_detail, y_detail, z_detail = (np.diff(result - ball, axis=axis).std() for axis in range(3))
    assert y_detail < 1.2 * min(x_detail, z_detail)


@pytest.fixture
def solved(tmp_path):
    source = write_shot(tmp_path / "sim", 3)
    run_command("run", source, tmp_path / "solved.#.vdb", *QUICK, "--save-edits", "--animate", "interior=1:0.5,3:1")
    return source, tmp_path / "solved.#.vdb"


@pytest.mark.parametrize(
    "flags", [(), ("--strength", 0.4), ("--mask", "P.y:20..30", "--outline", 0), ("--animate", "strength=1:0,3:2")]
)
def test_apply_equals_a_new_run_and_never_solves(flags, solved, tmp_path, monkeypatch):
    run_command("run", solved[0], tmp_path / "run.#.vdb", *QUICK, "--animate", "interior=1:0.5,3:1", *flags)
    monkeypatch.setenv("VFX_STYLIZE_WEIGHTS", str(tmp_path / "nowhere"))
    run_command("apply", *solved, tmp_path / "applied.#.vdb", *flags)
    for frame in (1, 2, 3):
        assert np.array_equal(
            read_density(tmp_path / f"applied.{frame}.vdb"), read_density(tmp_path / f"run.{frame}.vdb")
        )
    assert info(tmp_path / "applied.2.vdb")["record"] == info(tmp_path / "run.2.vdb")["record"]


def test_apply_keeps_the_other_curves_when_one_was_given_twice(tmp_path):
    source, curves = write_shot(tmp_path, 1), ["strength=1:0.2", "strength=1:0.5", "outline=1:0"]
    stylize(source, tmp_path / "solved.#.vdb", style="swirls", steps=2, animate=curves, save_edits=True)
    run_command("apply", source, tmp_path / "solved.#.vdb", tmp_path / "out.#.vdb", "--strength=1")
    assert info(tmp_path / "out.1.vdb")["record"]["settings"]["animate"] == ["outline=1:0"]


def test_apply_exports_the_displacement_as_a_vector_grid(solved, tmp_path):
    run_command("apply", *solved, tmp_path / "out.#.vdb", "--displacement", "displacement", "--frames", 2)
    (grids,) = read_with_openvdb(tmp_path / "out.2.vdb")
    assert [grid.name for grid in grids] == ["density", "displacement", "vel"]
    assert grids[1].values.shape[3:] == (3,)
    assert 0.3 < np.abs(grids[1].values).max() <= 4


def test_apply_rejects_missing_stale_damaged_and_foreign_edits(solved, tmp_path):
    def get_apply_error(source=solved[0], output="out.#.vdb", *flags):
        result = invoke_command("apply", source, solved[1], tmp_path / output, *flags)
        assert result.exit_code == 1
        return result.stderr

    assert "would overwrite the input" in get_apply_error(solved[0], "solved.#.vdb")
    assert "is not the frame that" in get_apply_error(write_shot(tmp_path / "other", 4, first=0))
    assert "takes a new solve" in get_apply_error(solved[0], "out.#.vdb", "--animate", "angle=1:0")
    run_command("run", solved[0], solved[1], *QUICK, "--frames", 3, "--seed", 1)
    assert "left from another run" in get_apply_error()
    save_file({}, tmp_path / "solved.1.vdb.edit", {"format": "3"})
    assert "Upgrade vfx-stylize" in get_apply_error()
    (tmp_path / "solved.1.vdb.edit").write_bytes(b"half a file")
    assert "damaged" in get_apply_error()
    (tmp_path / "solved.1.vdb.edit").unlink()
    assert "no such edit. Run the shot again with --save-edits" in get_apply_error()
    assert not list(tmp_path.glob("out.*"))


def test_colour_and_upres_appear_in_the_vdb_and_its_preview(tmp_path):
    source = write_shot(tmp_path, 1).replace("####", "0001")
    run_command("run", source, tmp_path / "out.vdb", *QUICK, "--upres", 2, "--attributes", "density,colour")
    grids = {grid["name"]: grid for grid in info(tmp_path / "out.vdb")["grids"]}
    assert {name: grid["voxel_size"][0] for name, grid in grids.items()} == {"density": 0.5, "vel": 1, "Cd": 0.5}
    assert read_with_openvdb(tmp_path / "out.vdb")[0][1].values.sum() / 8 == pytest.approx(
        make_density().sum(), rel=1e-3
    )
    run_command("preview", source, tmp_path / "out.vdb", "--output", tmp_path / "look.png", "--size", 64)
    before, after = np.hsplit(np.array(Image.open(tmp_path / "look.png"), float), 2)
    assert before.std(2).max() == 0
    assert after.std(2).max() > 20


def test_wedge_renders_each_combination(tmp_path):
    source, sheet = write_shot(tmp_path, 3), tmp_path / "wedge.png"
    vary = ("--vary", "style=swirls,cells", "--vary", "strength=0,0.5,1")
    run_command("wedge", source, "--output", sheet, "--size", 96, *QUICK[2:], *vary)
    tiles = [np.hsplit(row, 3) for row in np.vsplit(np.array(Image.open(sheet).convert("L"), float), 2)]
    assert np.array_equal(tiles[0][0][:80], tiles[1][0][:80])
    for none, half, full in tiles:
        assert np.abs(full - none)[:80].mean() > 1.4 * np.abs(half - none)[:80].mean() > 0.5
        assert (full[-36:] > 128).sum() > 20
    assert np.abs(tiles[0][2] - tiles[1][2])[:80].mean() > 0.5
    assert "Try strength" in invoke_command("wedge", source, "--output", sheet, "--vary", "strenght=1").stderr


def test_preview_pairs_a_single_file_with_its_frame_of_the_sequence(tmp_path):
    source, still = write_shot(tmp_path / "sim", 3), tmp_path / "still.vdb"

    def assert_halves_equal(*flags):
        run_command("preview", source, still, "--output", tmp_path / "look.png", "--size=32", *flags)
        assert np.array_equal(*np.hsplit(np.array(Image.open(tmp_path / "look.png")), 2))

    stylize(source, still, style="swirls", renderer="unlit", strength=0, frames=3)
    assert_halves_equal()
    shutil.rmtree(tmp_path / ".vfx-stylize")
    assert_halves_equal("--frames=3")


def test_video_of_every_second_frame_plays_in_real_time(tmp_path):
    source = shot_fixtures.write_smoke(tmp_path, (1, 3, 5))
    run_command("preview", source, "--output", tmp_path / "look.mp4", "--size=32", "--renderer=unlit")
    with av.open(tmp_path / "look.mp4") as video:
        assert [frame.time for frame in video.decode(video=0)] == pytest.approx([0, 2 / 24, 4 / 24])


def test_turntable_covers_360_degrees(tmp_path):
    source = write_shot(tmp_path, 1)
    run_command(
        "preview", source, "--output", tmp_path / "turn.mp4", "--turntable", 4, "--size", 96, "--renderer=unlit"
    )
    with av.open(tmp_path / "turn.mp4") as video:
        front, side, back, _ = (frame.to_ndarray(format="gray").astype(float) for frame in video.decode(video=0))
    assert np.corrcoef(front.ravel(), back[:, ::-1].ravel())[0, 1] > 0.95
    assert (side > 20).sum() < 0.8 * (front > 20).sum()


def test_preview_uses_lights_ramp_and_camera_window(tmp_path):
    def render_preview(*flags):
        run_command("preview", write_shot(tmp_path, 1), "--output", tmp_path / "a.png", "--size", 64, *flags)
        return np.array(Image.open(tmp_path / "a.png").convert("RGB"), float)

    red, _, blue = render_preview(
        "--renderer=lit", "--light-direction=1,0,0:1:1,0,0", "--light-direction=-1,0,0:1:0,0,1"
    ).T
    assert red[:24].sum() > 1.5 * red[-24:].sum()
    assert blue[-24:].sum() > 1.5 * blue[:24].sum()
    dark, sky = (
        render_preview("--renderer", "lit", "--light-direction=0,1,0", *flags) for flags in ((), ("--sky", 0.5))
    )
    assert sky[:32].mean() > 1.2 * dark[:32].mean()
    assert render_preview("--renderer", "fire", "--ramp", "0,0,0:0,1,0").sum((0, 1)).argmax() == 1
    wide = render_preview(
        "--camera", write_cameras(tmp_path, make_pose(0) | {"resolution": [200, 100], "window_offset": [0.25, 0]})
    )
    assert wide.shape[:2] == (32, 64)
    assert np.average(np.arange(64), weights=wide.sum((0, 2))) == pytest.approx(15.5, abs=1)


def test_preview_finds_the_camera_file_through_run_notes_or_gives_a_notice(tmp_path):
    def render_preview(stylized, *flags):
        result = run_command("preview", source, stylized, "--output", tmp_path / "a.png", "--size", 64, *flags)
        return np.array(Image.open(tmp_path / "a.png")), result.output

    source, output = write_shot(tmp_path, 1), tmp_path / "out.1.vdb"
    camera = write_cameras(tmp_path, make_pose(0), make_pose(70)) + ":camera2"
    run_command("run", source, output, *QUICK, "--camera", camera)
    expected, _ = render_preview(output, "--camera", camera)
    recovered, log = render_preview(output)
    assert np.array_equal(recovered, expected)
    assert "Give --camera" not in log

    copy = shutil.copy(output, tmp_path / "copy.1.vdb")  # It has no run notes.
    assert "Give --camera" not in render_preview(copy, "--camera", camera)[1]
    (tmp_path / "camera.json").unlink()
    for stylized in (copy, output):
        front, log = render_preview(stylized)
        assert not np.array_equal(front, expected)
        assert "The camera was camera.json:camera2" in " ".join(log.split())


def test_settings_paths_are_relative_to_the_file_and_recorded_without_directories(tmp_path):
    Image.fromarray((render_image(make_density()) * 255).astype("u1")).save(tmp_path / "ink.png")
    write_cameras(tmp_path, make_pose(0))
    (tmp_path / "shot.toml").write_text('camera = "camera.json:camera1"\nstyle_for = ["0.5=ink.png", "0.2=cells"]')
    assert read_settings(tmp_path / "shot.toml")["style_for"] == [f"0.5={tmp_path}/ink.png", "0.2=cells"]
    run_command("run", write_shot(tmp_path, 1), tmp_path / "out.vdb", *QUICK, "--settings", tmp_path / "shot.toml")
    recorded = info(tmp_path / "out.vdb")["record"]["settings"]
    assert (recorded["camera"], recorded["style_for"]) == ("camera.json:camera1", ["0.5=ink.png", "0.2=cells"])
