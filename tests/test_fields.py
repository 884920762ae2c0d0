"""Grid selection, and stylization of companion, split and irregular grids."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

import volume_fixtures
from openvdb_reader import read_with_openvdb
from vfx_stylize import CacheError, Settings, SettingsError, Volume, stylize
from vfx_stylize.caches.cache import GridInfo
from vfx_stylize.caches.formats import open_cache, save_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.domains.volume_apply import EditLimits, apply_volume_edit
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.methods.edit import Edit
from vfx_stylize.pipeline.inputs import parsing
from vfx_stylize.sources.selection import check_grid_names, find_density_name, select_grids
from vfx_stylize.sources.volume_source import VolumeFrame
from volume_fixtures import BOX, LOOK, QUICK, make_density, read_density


def make_stub_cache(*names, **extra):
    """Return a stub cache with grids `names`. A name that ends in * is a vector grid."""
    grids = [GridInfo(name=n.rstrip("*"), value_type="float", components=3 if "*" in n else 1) for n in names]
    grids += [GridInfo(name=name, value_type="float", components=1, **fields) for name, fields in extra.items()]
    return SimpleNamespace(path=Path("frame.vdb"), grids=grids)


def resolve_fields(**settings):
    return parsing.resolve_fields(Settings(**settings), has_particles=False)


def stylize_grids(directory, grids, **settings):
    write_vdb(directory / "in.vdb", grids)
    stylize(directory / "in.vdb", directory / "out.vdb", **(QUICK | settings))
    return directory / "out.vdb"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["vel*", "temperature", "dust", "Density"], "Density"),
        (["vel.x", "vel.y", "vel.z", "heat", "shadow", "soot", "soot"], "soot"),
        (["flame_noise", "color_r_noise", "density_noise", "uv_grid_0*"], "density_noise"),
        (["flame", "v*"], "flame"),
        ([""], ""),
    ],
)
def test_single_candidate_grid_is_selected_as_density(names, expected):
    assert find_density_name(make_stub_cache(*names, collider={"grid_class": "level set"})) == expected


def test_ambiguous_density_error_lists_candidates():
    with pytest.raises(CacheError, match=r"frame.vdb.*'soot', 'steam'\. Pick one with --grid"):
        find_density_name(make_stub_cache("soot", "temperature", "steam"))


@pytest.mark.parametrize(
    ("fields", "cause"), [({"grid_class": "level set"}, "level set"), ({"refusal": "it is a frustum grid"}, "frustum")]
)
def test_non_fog_density_is_rejected(fields, cause):
    frame = make_stub_cache(density=fields)
    with pytest.raises(CacheError, match=f"density.*{cause}"):
        find_density_name(frame)
    with pytest.raises(CacheError, match=f"density.*{cause}"):
        select_grids(frame, "density", resolve_fields())


def test_unmarked_level_set_is_rejected():
    with pytest.raises(CacheError, match="as a level set is"):
        stylize(0.3 - make_density(), **QUICK)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Cd*", "velocity_previous*", "velocity*"], [(2, None)]),
        (["v*", "v*"], [(0, None), (1, None)]),
        (["vel.z", "vel.x", "vel.y"], [(0, 2), (1, 0), (2, 1)]),
        (["velocity_x", "velocity_y", "velocity_z"], [(0, 0), (1, 1), (2, 2)]),
        (["vel.x", "Cd*"], []),
    ],
)
def test_velocity_is_detected_by_conventional_names(names, expected):
    assert select_grids(make_stub_cache(*names, "density"), "density", resolve_fields()).velocity == expected


def test_settings_select_velocity_and_companions():
    frame = make_stub_cache("density", "temperature", "Cd*", "rest*", "flame_inflow", "wind*", "vel*")
    assert select_grids(frame, "density", resolve_fields()).companions == [1, 2]
    assert select_grids(frame, "temperature", resolve_fields()).companions == [0, 2]
    selection = select_grids(frame, "density", resolve_fields(companions="rest, Cd", velocity="wind"))
    assert (selection.companions, selection.velocity) == ([3, 2], [(5, None)])
    empty_selection = select_grids(frame, "density", resolve_fields(companions="none", velocity="estimate"))
    assert (empty_selection.companions, empty_selection.velocity) == ([], [])
    for invalid_settings in ({"companions": "temprature"}, {"velocity": "temperature"}):
        with pytest.raises(CacheError, match="it holds 'density', 'temperature'"):
            check_grid_names(frame, "density", resolve_fields(**invalid_settings))


def test_companions_are_displaced_on_their_own_transforms(tmp_path):
    fine = ndimage.zoom(make_density(), 2, order=1, grid_mode=True, mode="grid-constant")
    halved = np.diag([0.5, 0.5, 0.5, 1])
    halved[:3, 3] = -0.25
    grids = [
        ("density", Volume.from_dense(make_density())),
        ("temperature", replace(Volume.from_dense(make_density() * 900), background=0.0)),
        ("flame", Volume.from_dense(fine, world_from_index=halved)),
        ("Cd", Volume.from_dense(make_density()[..., None] * [1, 0.5, 0.25])),
        ("rest", Volume.from_dense(make_density())),
    ]
    output = stylize_grids(tmp_path, grids, mode="displace", steps=6)
    density, temperature = read_density(output), read_density(output, "temperature") / 900
    colour = read_density(output, "Cd")
    assert np.abs(density - make_density()).sum() > 0.1 * make_density().sum()
    assert volume_fixtures.measure_ratio_slope(temperature, density) < 0.03
    assert volume_fixtures.measure_ratio_slope(colour[..., 0], density) < 0.03
    assert np.allclose(colour, colour[..., :1] * [1, 0.5, 0.25], atol=1e-5)
    flame = read_density(output, "flame", ((0, 0, 0), tuple(n - 1 for n in fine.shape)))
    flame = flame.reshape([n for side in volume_fixtures.SHAPE for n in (side, 2)]).mean((1, 3, 5))
    assert np.abs(flame - density).sum() < 0.4 * np.abs(make_density() - density).sum()
    assert np.array_equal(read_density(output, "rest"), make_density())


def test_companion_background_is_preserved(tmp_path):
    hot = Volume.from_dense(make_density() * 900)
    hot = replace(hot, values=hot.values + 300, background=300.0)
    output = stylize_grids(tmp_path, [("density", Volume.from_dense(make_density())), ("heat", hot)])
    temperature = read_density(output, "heat")
    assert temperature.min() == pytest.approx(300)
    assert temperature.max() <= hot.values.max()


@pytest.mark.parametrize("extension", ["vdb", "npz"])
def test_grids_with_equal_names_form_one_volume(extension, tmp_path):
    left, right = make_density(), make_density()
    left[22:], right[:22] = 0, 0
    write_vdb(tmp_path / "in.vdb", [("density", Volume.from_dense(piece)) for piece in (left, right)])
    source, options = tmp_path / f"pieces.{extension}", LOOK | {"steps": 4, "device": "cpu"}
    save_cache(open_cache(tmp_path / "in.vdb"), source, {})
    stylize(source, tmp_path / f"out.{extension}", **options)
    whole = stylize(make_density(), **options)
    assert np.abs(read_density(tmp_path / f"out.{extension}") - whole).sum() < 0.02 * whole.sum()


def test_rotated_mirrored_grid_is_stylized_in_world_space():
    matrix = np.array([[0, 0, -0.5, 20], [0.5, 0, 0, -3], [0, 0.5, 0, 7], [0, 0, 0, 1]])
    stored = Volume.from_dense(make_density().transpose(1, 2, 0)[..., ::-1], world_from_index=matrix)
    result = stylize(stored, **LOOK | {"extinction": 2 * volume_fixtures.EXTINCTION, "style_size": 48}, steps=6)
    upright = result.to_dense(((0, 0, 0), (47, 27, 43)))[..., ::-1].transpose(2, 0, 1)
    expected = volume_fixtures.measure_style_ratio(make_density(), stylize(make_density(), **LOOK, steps=6))
    assert volume_fixtures.measure_style_ratio(make_density(), upright) == pytest.approx(expected, rel=0.25)


def test_density_moves_between_fixed_domain_tiles():
    halves = [Volume.from_dense(make_density()[:22]), Volume.from_dense(make_density()[22:], first_index=(22, 0, 0))]
    boxes = [((0, 0, 0), (21, 47, 27)), ((22, 0, 0), BOX[1])]
    grids = [GridInfo(name="density", value_type="float", components=1, domain=box) for box in boxes]
    file = SimpleNamespace(path=Path("tiles"), grids=grids, read_volume=halves.__getitem__)
    frame = VolumeFrame(file, select_grids(file, "density", resolve_fields()), print)
    cells = Cells.from_volume(Volume.from_dense(make_density()), 4, torch.device("cpu"))
    edit = Edit(torch.tensor([3.0, 0, 0, 0]).repeat(len(cells), 1), cells)
    moved = apply_volume_edit(frame, edit, 1.0, EditLimits(margin=4, max_gain=3.5), None).volumes
    assert [moved[tile].index_box()[side][0] for tile, side in ((0, 1), (1, 0))] == [21, 22]
    assert np.allclose(moved[0].to_dense(BOX) + moved[1].to_dense(BOX), np.roll(make_density(), 3, 0), atol=1e-3)


def test_grid_setting_is_rejected_for_particles(shared, tmp_path):
    with pytest.raises(SettingsError, match="grid: it is for volumes"):
        stylize(shared / "caches/particles/partio/scatter.bgeo", tmp_path / "out.bgeo", **QUICK, grid="density")


def test_fog_background_and_active_voxels_are_preserved(tmp_path):
    block = Volume.from_dense(np.ones((30, 30, 12)))
    output = stylize_grids(tmp_path, [("density", replace(block, values=block.values * 0 + 1, background=1.0))])
    ((actual,),) = read_with_openvdb(output)
    assert (actual.background, actual.voxel_count) == (1, 30 * 30 * 12)
    assert actual.values.std() > 0.05
    assert actual.values.mean() == pytest.approx(1, rel=1e-4)


def test_non_finite_and_slightly_negative_voxels_are_zeroed():
    invalid, clean, notices = make_density(), make_density(), []
    invalid[20, 20, 12:16], clean[20, 20, 12:16] = (np.nan, np.inf, -np.inf, -0.1), 0
    options = QUICK | {"device": "cpu"}
    assert np.array_equal(stylize(invalid, **options, on_notice=notices.append), stylize(clean, **options))
    assert sum("3 values of 'density' are NaN or infinite" in notice for notice in notices) == 1


@pytest.mark.parametrize("far", [(1_000_000, 0, 0), (10**6, 10**6, 10**6), (0, 0, 10**6)])
def test_voxels_a_million_apart_are_rejected(far):
    values = np.zeros((2, 8, 8, 8), np.float32)
    values[:, 0, 0, 0] = 1
    with pytest.raises(CacheError, match="voxels apart, too far for one picture"):
        stylize(Volume(np.array([(0, 0, 0), far], np.int32), values, values > 0), **QUICK)


def test_outlier_voxel_does_not_change_style_ratio():
    volume = Volume.from_dense(make_density())
    outlier = Volume.from_dense(np.full((1, 1, 1), 0.01), first_index=(40_000, 9000, 0))
    parts = {
        name: np.concatenate([getattr(volume, name), getattr(outlier, name)])
        for name in ("origins", "values", "active")
    }
    without_outlier, with_outlier = (
        stylize(source, **QUICK, device="cpu").to_dense(BOX) for source in (volume, Volume(**parts))
    )
    expected = volume_fixtures.measure_style_ratio(make_density(), without_outlier)
    assert volume_fixtures.measure_style_ratio(make_density(), with_outlier) == pytest.approx(expected, rel=0.1)


def test_blender_cache_keeps_domain_and_other_grids(shared, tmp_path):
    directory = shared / "caches/vdb/manta-c42"
    report = stylize(directory / "fluid_data_####.vdb", tmp_path / "out.####.vdb", **QUICK, frames="3")
    assert (report.up, report.grid) == ("z", "density")
    assert 0.05 < report.velocity_scale / 24 / 0.8 < 0.12
    before, after = read_with_openvdb(directory / "fluid_data_0003.vdb", tmp_path / "out.0003.vdb")
    moved = {"density", "temperature", "color_r", "color_g", "color_b", "velocity"}
    for old, new in zip(before, after, strict=True):
        assert np.array_equal(old.values, new.values) == (old.name not in moved)
        if old.name in moved:
            assert min(new.index_box[0]) >= 0
            assert (np.array(new.index_box[1]) < (125, 125, 60)).all()


def test_mass_is_conserved_at_array_boundary():
    half = make_density()[22:]
    assert stylize(half, **QUICK).sum() == pytest.approx(half.sum(), rel=1e-4)


@pytest.mark.parametrize(
    "name",
    ["arnold/grids", "gaffer/fog_sphere", "vpt/box", "usd-smoke/densityAndHeat", "usd-smoke/smoke_000002"],
)
def test_mass_is_conserved_in_real_vdbs(name, shared, tmp_path):
    source = shared / f"caches/vdb/{name}.vdb"
    stylize(source, tmp_path / "out.vdb", **QUICK)
    before, after = read_with_openvdb(source, tmp_path / "out.vdb", names=["density"])
    assert sum(g.values.sum() for g in after) == pytest.approx(sum(g.values.sum() for g in before), rel=2e-3)
    assert all(grid.values.min() >= 0 for grid in after)
    assert not all(np.array_equal(old.values, new.values) for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize(("name", "cause"), [("oiio/sphereCd", "vectors")])
def test_real_files_without_fog_are_rejected(name, cause, shared, tmp_path):
    with pytest.raises(CacheError, match=f"no fog volume.*{cause}"):
        stylize(shared / f"caches/vdb/{name}.vdb", tmp_path / "out.vdb", **QUICK)
    assert not list(tmp_path.iterdir())
