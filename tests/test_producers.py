"""Producers' conventions, and what is inferred from every frame of a shot."""

from dataclasses import replace

import numpy as np
import pytest

import vfx_stylize
from commands import run_command
from puff_fixtures import (
    BOX,
    QUICK,
    SHAPE,
    Y_AXIS,
    Z_AXIS,
    make_puff,
    make_velocity,
    open_pattern,
    read_grid,
    write_shot,
)
from vfx_stylize import CacheError, Volume
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.vdb import write_vdb


def test_flame_in_a_later_frame_makes_the_shot_fire(tmp_path):
    frames = [{"density": make_puff()}, {"density": make_puff(), "flame": make_puff(radius=4)}]
    source = write_shot(tmp_path, frames)
    report = vfx_stylize.stylize(source, tmp_path / "out.####.vdb", **QUICK | {"renderer": None})
    assert (report.renderer, report.grid) == ("fire", "flame")
    assert np.allclose(read_grid(tmp_path / "out.0001.vdb"), make_puff(), atol=1e-6)
    assert np.abs(read_grid(tmp_path / "out.0002.vdb", "flame") - frames[1]["flame"]).max() > 0.05
    assert open_pattern(source, frames="1").source.grid_name == "flame"
    assert open_pattern(source, grid="density").settings.render.renderer == "lit"


@pytest.mark.parametrize("grids", [{"flame": 0 * make_puff()}, {"heat": make_puff()}])
def test_empty_flame_and_heat_are_not_fire(grids, tmp_path):
    shot = open_pattern(write_shot(tmp_path, [{"density": make_puff(), **grids}] * 2))
    assert (shot.settings.render.renderer, shot.source.grid_name) == ("lit", "density")


def test_named_grids_need_only_one_frame(tmp_path):
    later = {"soot": make_puff(), "keep": make_puff(), "wind": make_velocity(make_puff(), Y_AXIS)}
    source = write_shot(tmp_path, [{"soot": make_puff()}, later])
    shot = open_pattern(source, grid="soot", mask="keep", velocity="wind", companions="keep")
    assert [shot.source.read_frame(index).selection.companions for index in (0, 1)] == [[], [1]]
    with pytest.raises(CacheError, match="no grid 'kept'; it holds 'soot', 'keep', 'wind'"):
        open_pattern(source, grid="soot", mask="kept")


def test_negative_noise_in_faded_smoke_counts_as_empty(tmp_path):
    faded, residue = make_puff() * 1e-5, np.zeros(SHAPE, np.float32)
    faded[16:18, 16:18, 16:18] = residue[10:, 10:, 10:] = -0.002
    still = open_pattern(write_shot(tmp_path, [{"density": faded}], "still")).source
    assert np.array_equal(still.read_density(0)[0].to_dense(BOX), faded.clip(0))
    source = open_pattern(write_shot(tmp_path, [{"density": residue}, {"density": make_puff()}])).source
    assert not source.read_density(0)[0].active.any()


def test_half_floats_stay_below_their_limit(tmp_path):
    density = (make_puff() * 65000).astype(np.float16)
    np.savez(tmp_path / "in.npz", density=density, color_r=density)
    vfx_stylize.stylize(tmp_path / "in.npz", tmp_path / "out.npz", **QUICK | {"steps": 4})
    result = np.load(tmp_path / "out.npz")
    assert (result["density"].max(), np.isfinite(result["color_r"]).all()) == (65504, True)
    assert result["density"].sum(dtype=float) == pytest.approx(density.sum(dtype=float), rel=0.01)


@pytest.mark.parametrize(
    ("names", "renderer", "up"),
    [
        (("voxel_fog_density", "voxel_temperature", "voxel_velocity"), "lit", "y"),
        (("Smoke_phx", "Temperature_phx", "vel"), "lit", "z"),
        (("flames", "temperature", "velocity"), "fire", "z"),
        (("fire", "smoke", "velocity"), "fire", "y"),
    ],
)
def test_producers_grid_names_are_found(names, renderer, up, tmp_path):
    arrays = make_puff(), make_puff(), make_velocity(make_puff(), np.float32([1, 0, 0]))
    shot = open_pattern(write_shot(tmp_path, [dict(zip(names, arrays, strict=True))]))
    selection = shot.source.read_frame(0).selection
    assert (selection.density, selection.companions, selection.velocity) == ([0], [1], [(2, None)])
    assert (shot.settings.render.renderer, shot.settings.render.up) == (renderer, up)


@pytest.mark.parametrize("has_velocity", [True, False])
@pytest.mark.parametrize(("direction", "expected"), [(Y_AXIS, "y"), (Z_AXIS, "z"), (Y_AXIS + Z_AXIS, None)])
def test_up_axis_is_where_the_smoke_rises(direction, expected, has_velocity, tmp_path):
    frames, notices = [{"density": make_puff(time * direction)} for time in range(3)], []
    if has_velocity:
        frames = [{"density": make_puff(), "vel": make_velocity(make_puff(), direction)}]
    assert open_pattern(write_shot(tmp_path, frames), notices).settings.render.up == (expected or "y")
    assert any("Give --up" in notice for notice in notices) == (expected is None)


def test_stated_up_axis_overrides_the_motion(tmp_path):
    grids = [("density", make_puff()), ("vel", make_velocity(make_puff(), Z_AXIS))]
    write_vdb(tmp_path / "in.vdb", [(name, Volume.from_dense(array)) for name, array in grids], up_axis="y")
    assert open_pattern(tmp_path / "in.vdb").settings.render.up == "y"


def test_collider_may_be_absent_from_a_frame(tmp_path):
    floor = replace(Volume.from_dense(np.indices(SHAPE)[1] - 5.5), background=20.0)
    source = write_shot(tmp_path, [{"density": make_puff()}])
    grids = [("density", Volume.from_dense(make_puff())), ("floor", floor)]
    write_vdb(tmp_path / "smoke.0002.vdb", grids, classes=["fog", "level set"])
    vfx_stylize.stylize(source, tmp_path / "out.####.vdb", **QUICK, collider="floor")
    gains = [(read_grid(tmp_path / f"out.000{n}.vdb") - make_puff())[:, :6].max() for n in (1, 2)]
    assert gains[0] > 0.01
    assert gains[1] < 1e-6
    assert len(open_cache(tmp_path / "out.0001.vdb").grids) == 1


def test_up_axis_of_a_still_points_away_from_its_heat(tmp_path):
    frame = {"density": make_puff(3 * Z_AXIS), "heat": make_puff()}
    assert open_pattern(write_shot(tmp_path, [frame])).settings.render.up == "z"


def test_research_arrays_are_indexed_z_y_x(tmp_path):
    for number in (1, 2):
        density = make_puff((3 * number, number, 0))
        np.savez(tmp_path / f"d_{number}.npz", x=density.T, y=np.zeros(3))
        velocity = make_velocity(density.T, np.float32([3, 1, 0]) / 24)
        np.savez(tmp_path / f"v_{number}.npz", arr_0=velocity[None])
    options = QUICK | {"velocity": tmp_path / "v_#.npz", "mask": "P.x:12..13"}
    report = vfx_stylize.stylize(tmp_path / "d_#.npz", tmp_path / "out_#.npz", **options)
    assert report.velocity_scale == pytest.approx(24)
    change = np.abs(np.load(tmp_path / "out_2.npz")["x"].T - density)
    assert change[:12].max() < 1e-6 < 0.05 < change[13:].max()


def test_info_shows_what_was_inferred(tmp_path):
    frames = [{"temperature": make_puff(time * Z_AXIS), "flames": make_puff(time * Z_AXIS)} for time in range(3)]
    inferred = vfx_stylize.info(pattern := write_shot(tmp_path, frames))["inferred"]
    expected = {"producer": "EmberGen", "kind": "fire", "grid": "flames", "up": "z", "up_evidence": "motion"}
    assert inferred.items() >= (expected | {"companions": ["temperature"]}).items()
    assert "z, as the smoke rises along it" in run_command("info", pattern).output
