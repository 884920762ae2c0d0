"""Shots of several files: other sequences, subframes, transforms, scenes and Blender's cache directory."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import particle_fixtures
import vfx_stylize
from puff_fixtures import (
    BOX,
    QUICK,
    SHAPE,
    Y_AXIS,
    make_puff,
    make_velocity,
    open_pattern,
    read_grid,
    write_blender_cache,
    write_shot,
)
from vfx_stylize import CacheError, OutputError, Settings, SettingsError, Volume, stylize
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.sequence import format_frames, parse_frames
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.notation import parse_transform
from vfx_stylize.sources.shot_files import ShotFiles

X, Y, _ = np.indices(SHAPE, np.float32)
DENSITIES = [make_puff(time * Y_AXIS) for time in range(3)]


def compute_centre(volume):
    rows, *voxels = np.nonzero(volume.active)
    indices = volume.origins[rows] + np.stack(voxels, 1)
    return (volume.world_from_index @ [*np.average(indices, 0, volume.values[volume.active]), 1])[:3]


def test_velocity_from_another_sequence_gives_the_same_result(tmp_path):
    frames = [{"density": density, "vel": make_velocity(density, Y_AXIS)} for density in DENSITIES[:2]]
    stylize(write_shot(tmp_path, frames, "joined"), tmp_path / "expected.####.vdb", **QUICK)
    source = write_shot(tmp_path, [{"density": frame["density"]} for frame in frames])
    velocity = write_shot(tmp_path, [{"vel": frame["vel"]} for frame in frames], "velocity")
    stylize(source, output := tmp_path / "out.####.vdb", **QUICK, velocity=velocity, save_edits=True)
    assert np.array_equal(read_grid(tmp_path / "out.0002.vdb"), read_grid(tmp_path / "expected.0002.vdb"))
    assert list(vfx_stylize.read(tmp_path / "out.0002.vdb")) == ["density"]
    assert str(tmp_path) not in open_cache(tmp_path / "out.0002.vdb").provenance
    vfx_stylize.apply(source, output, tmp_path / "again.####.vdb")
    assert np.array_equal(read_grid(tmp_path / "again.0002.vdb"), read_grid(tmp_path / "out.0002.vdb"))

    with pytest.raises(OutputError, match="would overwrite the input"):
        stylize(source, velocity, **QUICK, velocity=velocity, overwrite=True)
    with pytest.raises(CacheError, match=r"velocity.####.vdb: it has no vector grid 'wind'"):
        open_pattern(source, velocity=f"{velocity}:wind")
    write_shot(tmp_path, [{"vel": 2 * frames[0]["vel"]}], "velocity")
    assert vfx_stylize.status(output).stale == (1, 2)
    (tmp_path / "velocity.0002.vdb").unlink()
    with pytest.raises(CacheError, match="frame 2 is missing"):
        open_pattern(source, velocity=velocity)


def test_masks_multiply_and_come_from_other_files(tmp_path):
    source = write_shot(tmp_path, [{"density": DENSITIES[0]}])
    masks = write_shot(tmp_path, [{"height": Y, "right": np.float32(X > 7)}], "masks")
    stylize(source, output := tmp_path / "out.####.vdb", **QUICK, mask=[f"{masks}:right", f"{masks}:height:7..8"])
    change = np.abs(read_grid(tmp_path / "out.0001.vdb") - DENSITIES[0])
    assert change[(X <= 7) | (Y <= 7)].max() < 1e-6 < 0.05 < change.max()
    assert vfx_stylize.status(output).finished == (1,)
    with pytest.raises(CacheError, match="ambiguous; it holds 'height', 'right'"):
        open_pattern(source, mask=masks)
    assert Settings(mask=None).mask == ()


def test_collider_is_a_named_grid_of_another_sequence(tmp_path):
    floor, roof = (replace(Volume.from_dense(distance), background=20.0) for distance in (Y - 5.5, 30.5 - Y))
    write_vdb(tmp_path / "solids.0001.vdb", [("roof", roof), ("floor", floor)], classes=["level set"] * 2)
    source = write_shot(tmp_path, [{"density": DENSITIES[0]}])
    stylize(source, tmp_path / "out.####.vdb", **QUICK, collider=f"{tmp_path}/solids.####.vdb:floor")
    gain = read_grid(tmp_path / "out.0001.vdb") - DENSITIES[0]
    assert gain[:, :6].max() < 1e-6 < 0.05 < gain.max()


def test_subframes_are_frames(tmp_path):
    for number, density in zip(("1", "1.5", "2"), DENSITIES, strict=True):
        arrays = {"density": density, "vel": make_velocity(density, 2 * Y_AXIS)}
        write_vdb(tmp_path / f"in.{number}.vdb", [(name, Volume.from_dense(each)) for name, each in arrays.items()])
    source, output, notices = tmp_path / "in.$FF.vdb", tmp_path / "out" / "smoke.####.##.vdb", []
    assert stylize(source, output, **QUICK, frames="1-2").velocity_scale == pytest.approx(1)
    names = [f"smoke.{number}.vdb" for number in ("0001.00", "0001.50", "0002.00")]
    assert sorted(path.name for path in output.parent.glob("*.vdb")) == names
    assert vfx_stylize.status(output, frames="1-2").finished == (1, 1.5, 2)
    with pytest.raises(OutputError, match=r"cannot name frame 1\.5"):
        stylize(source, tmp_path / "whole.####.vdb", **QUICK)
    assert open_pattern(tmp_path / "in.$F.vdb", notices).source.numbers == [1, 2]
    assert "skips the subframes" in notices[0]


@pytest.mark.parametrize(
    ("names", "step", "missing"),
    [
        (["1001", "1001.33", "1001.67", "1002"], 1 / 3, None),
        (["-0.5", "0", "0.5"], 0.5, None),
        (["1", "1.25", "1.75", "2"], 0.25, "1.5"),
    ],
)
def test_subframe_steps_and_gaps(names, step, missing, tmp_path):
    for name in names:
        (tmp_path / f"a.{name}.vdb").touch()
    files = ShotFiles.from_pattern(tmp_path / "a.$FF.vdb")
    assert (list(map(str, files.files)), files.step) == (names, step)
    assert parse_frames(format_frames(files.files)) == list(files.files)
    if missing:
        with pytest.raises(CacheError, match=f"frame {missing} is missing"):
            files.select_frames(None)
    else:
        assert files.get_contiguous_frames(files.select_frames(names[1])) == list(files.files)


def test_transform_notations_agree():
    expected = np.eye(4)
    expected[:3] = np.c_[Rotation.from_euler("xyz", [10, 20, 30], degrees=True).as_matrix() * [2, 3, 4], [5, 6, 7]]
    assert np.allclose(parse_transform("5,6,7:10,20,30:2,3,4"), expected)
    assert np.allclose(parse_transform(Settings(transform=expected.T.tolist()).transform), expected)
    for text, cause in ((expected.tolist(), "Transpose"), ("0,0,0:0,0,0:0", "scales volumes by 0"), ("1,2", "not 3")):
        with pytest.raises(SettingsError, match=cause):
            Settings(transform=text)


def test_transformed_cache_is_solved_in_the_world_and_written_in_its_own_space(tmp_path):
    frames = [{"density": density, "vel": make_velocity(density, Y_AXIS)} for density in DENSITIES[:2]]
    source, options = write_shot(tmp_path, frames), QUICK | {"displacement": "offset"}
    stylize(source, tmp_path / "expected.####.vdb", **options, mask="P.y:7..8")
    options |= {"transform": "100,0,50:90,0,0:2", "style_size": 64, "mask": "P.z:64..66"}
    report = stylize(source, tmp_path / "out.####.vdb", **options)
    assert (report.up, report.velocity_scale) == ("z", pytest.approx(1))
    result, expected = (vfx_stylize.read(tmp_path / f"{name}.0002.vdb") for name in ("out", "expected"))
    for name in ("density", "offset"):
        assert np.array_equal(result[name].world_from_index, np.eye(4))
        values, expected_values = result[name].to_dense(BOX), expected[name].to_dense(BOX)
        assert np.abs(values - expected_values).sum() < 0.05 * np.abs(expected_values).sum()


def test_transformed_particles_return_to_their_own_space():
    positions = particle_fixtures.make_slab((14, 10, 5)).astype(np.float32)
    middle, options = float(np.median(positions[:, 0])), QUICK | {"renderer": None, "style_size": None}
    mask = f"P.x:{2 * middle + 100}..{2 * middle + 100.01}"
    result = stylize({"P": positions}, **options, transform="100,0,0:0,0,0:2", mask=mask, displacement="offset")
    is_kept = positions[:, 0] < middle
    assert np.array_equal(result["P"][is_kept], positions[is_kept])
    assert np.abs(result["offset"]).max() > 0
    assert np.allclose(result["P"] - positions, result["offset"], atol=1e-4)


def test_scene_gives_camera_light_up_axis_and_transform(tmp_path):
    pytest.importorskip("pxr")
    source = write_shot(tmp_path, [{"density": DENSITIES[0]}])
    translate = 'double3 xformOp:translate = ({})\nuniform token[] xformOpOrder = ["xformOp:translate"]'.format
    (scene := tmp_path / "scene.usda").write_text(
        f'#usda 1.0\n(\nupAxis = "Y"\nmetersPerUnit = 1\n)\ndef Camera "shot" {{\n{translate("507, 7, 80")}\n}}\n'
        f'def DistantLight "sun" {{}}\ndef Volume "smoke" {{\n{translate("500, 0, 0")}\n}}\n'
    )
    shot = open_pattern(source, scene=scene)
    render = shot.settings.render
    assert (len(render.camera_tracks), render.lights[0][0], shot.settings.solver.cone) == (1, (0, 0, -1), 20)
    assert np.allclose(compute_centre(shot.source.read_density(0)[0]), [507, 7, 7], atol=0.3)
    explicit = open_pattern(source, scene=scene, camera="left", light_direction="1,0,0").settings.render
    assert (explicit.camera_tracks, explicit.lights[0][0]) == ((), (1, 0, 0))
    stylize(source, output := tmp_path / "out.####.vdb", **QUICK, scene=scene, save_edits=True)
    assert np.abs(read_grid(tmp_path / "out.0001.vdb") - DENSITIES[0]).max() > 0.05
    vfx_stylize.apply(source, output, tmp_path / "again.####.vdb")
    assert np.array_equal(read_grid(tmp_path / "again.0001.vdb"), read_grid(tmp_path / "out.0001.vdb"))


@pytest.mark.parametrize("name", ["data/fluid_data_####.vdb", "noise/fluid_noise_####.vdb"])
def test_adaptive_domain_is_placed_in_the_world(name, tmp_path):
    write_blender_cache(tmp_path)
    source = open_pattern(tmp_path / name).source
    assert (source.grid_name, source.velocity_scale) == ("density_noise", pytest.approx(0.125 * 2.5))
    local_centre = compute_centre(Volume.from_dense(make_puff()))
    for index in (0, 1):
        frame = source.read_frame(index)
        expected = np.add([8, -2, 0], 0.125 * (local_centre + [4, 5, 2 + index] + 0.5))
        for grid in (*frame.selection.density, *frame.selection.companions):
            assert np.allclose(compute_centre(frame.file.read_volume(grid)), expected, atol=1e-5)
        assert len(frame.selection.companions) == len(frame.selection.velocity) == 1
    (unplaced,) = open_pattern(tmp_path / name, transform="none").source.read_density(0)
    assert not unplaced.world_from_index[:3, 3].any()


def test_blender_output_is_a_whole_cache_directory(tmp_path):
    source, output = write_blender_cache(tmp_path / "in"), tmp_path / "out/data/fluid_data_####.vdb"
    options = QUICK | {"style_size": 2}
    assert stylize(source, output, **options).velocity_scale == pytest.approx(0.125 * 2.5)
    for name, grid in (("data/fluid_data_0002.vdb", "density"), ("noise/fluid_noise_0002.vdb", "density_noise")):
        before, after = (vfx_stylize.read(tmp_path / directory / name)[grid] for directory in ("in", "out"))
        assert np.array_equal(before.world_from_index, after.world_from_index)
        assert np.abs(after.to_dense(BOX) - before.to_dense(BOX)).max() > 0.05
        assert after.values.sum() == pytest.approx(before.values.sum(), rel=1e-3)
    name = "config/config_0002.uni"
    assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "in" / name).read_bytes()
    (tmp_path / "out/noise/fluid_noise_0001.vdb").unlink()
    assert vfx_stylize.status(output).stale == (1,)
    write_vdb(tmp_path / "out/noise/fluid_noise_0001.vdb", [("density_noise", Volume.from_dense(make_puff()))])
    with pytest.raises(OutputError, match=r"fluid_noise_0001.vdb: it exists"):
        stylize(source, output, **options)
    with pytest.raises(OutputError, match="would overwrite the input"):
        stylize(source, tmp_path / "in/noise/fluid_noise_####.vdb", **options, overwrite=True)


@pytest.mark.parametrize(
    ("options", "expected_notice"),
    [({"attributes": "position,density,colour"}, "ignores Cd"), ({"upres": 2}, "cannot load --upres")],
)
def test_results_that_blenders_domain_cannot_load_get_a_notice(options, expected_notice, tmp_path):
    source, notices = write_blender_cache(tmp_path / "in"), []
    output = tmp_path / "out/data/fluid_data_####.vdb"
    vfx_stylize.plan(source, output, model="petals", on_notice=notices.append, **options)
    assert [expected_notice in notice for notice in notices if "Volume object" in notice] == [True]


def test_blender_output_elsewhere_holds_the_noise_grids(tmp_path):
    source, notices = write_blender_cache(tmp_path / "in"), []
    stylize(source, tmp_path / "look.####.vdb", **QUICK | {"style_size": 2}, frames="1", on_notice=notices.append)
    assert any("DIRECTORY/data/fluid_data_####.vdb" in notice for notice in notices)
    before, after = open_pattern(source).source, open_pattern(tmp_path / "look.####.vdb").source
    assert after.grid_name == "density_noise"
    centres = [compute_centre(each.read_density(0)[0]) for each in (before, after.place_like(before))]
    assert np.allclose(*centres, atol=0.1)


def test_corrupt_blender_configuration_is_named(tmp_path):
    source = write_blender_cache(tmp_path)
    (tmp_path / "config/config_0001.uni").write_bytes(gzip.compress(bytes(30)))
    with pytest.raises(CacheError, match=r"config_0001.uni: it is not a Blender domain configuration"):
        open_pattern(source)


def test_edit_solved_without_a_domain_is_applied_without_it(tmp_path):
    source, solved = write_blender_cache(tmp_path / "in"), tmp_path / "solved.####.vdb"
    (tmp_path / "in/config").rename(tmp_path / "config")
    stylize(source, solved, **QUICK | {"style_size": 4}, frames="1", save_edits=True)
    assert "transform" not in vfx_stylize.info(solved)["record"]["settings"]
    (tmp_path / "config").rename(tmp_path / "in/config")
    vfx_stylize.apply(source, solved, tmp_path / "again.####.vdb")
    assert np.array_equal(read_grid(tmp_path / "again.0001.vdb"), read_grid(tmp_path / "solved.0001.vdb"))
