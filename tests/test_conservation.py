"""An applied edit respects the simulation: gain bound, local mass, companions, velocity and colliders."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import vfx_stylize
from vfx_stylize import Volume
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.domains.velocity_extension import extend_velocity
from vfx_stylize.domains.volume_apply import EditLimits, apply_volume_edit
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.methods.edit import Edit
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.settings import Settings
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.selection import select_grids
from vfx_stylize.sources.volume_source import VolumeFrame
from volume_fixtures import BOX, QUICK, make_density, read_density

CPU, MARGIN, MAX_GAIN = torch.device("cpu"), 2, 3.5
SEEDS = range(3)


def make_frame(**grids):
    file = MemoryFrame(Path("frame"), grids, 1.0)
    return VolumeFrame(file, select_grids(file, next(iter(grids)), resolve_settings(Settings()).fields), print)


def make_random_edit(frame, seed, mean_log_gain=0.0):
    """Return a smooth edit that displaces by up to `MARGIN` voxels along each axis, with a wide range of gains."""
    volume, rng = frame.density[0], np.random.default_rng(seed)
    cells = Cells.from_volume(volume, MARGIN, CPU, frame.get_domain(0))
    phases = cells.compute_world_positions() @ rng.normal(0, 0.3, (3, 4)) + rng.uniform(0, 6, 4)
    values = np.sin(phases) * [MARGIN, MARGIN, MARGIN, 2] + [0, 0, 0, mean_log_gain]
    return Edit(torch.tensor(values, dtype=torch.float32), cells)


def apply_edit(frame, edit, **limits):
    changes = apply_volume_edit(frame, edit, 1.0, EditLimits(margin=MARGIN, max_gain=MAX_GAIN, **limits), None)
    velocity = extend_velocity(frame, {0: changes.volumes[0]}, MARGIN, CPU)
    return frame.file.apply_changes(replace(changes, volumes={**changes.volumes, **velocity}))


@pytest.mark.parametrize("seed", SEEDS)
def test_max_gain_bounds_the_density_after_mass_is_restored(seed):
    frame = make_frame(density=(source := make_density()))
    result = apply_edit(frame, make_random_edit(frame, seed, mean_log_gain=-3))["density"]
    assert (result <= MAX_GAIN * ndimage.maximum_filter(source, 2 * MARGIN + 1) * 1.00001).all()
    assert result.sum() == pytest.approx(source.sum(), rel=1e-4)
    assert result.max() > 2 * source.max()


def test_separate_puffs_each_keep_their_mass():
    puff = make_density()
    frame = make_frame(density=np.concatenate([puff, np.zeros((50, *puff.shape[1:]), np.float32), puff]))
    edit = make_random_edit(frame, 0)
    edit.values[:, 3] += torch.tensor(edit.cells.compute_world_positions()[:, 0] > 70) * -2
    result = apply_edit(frame, edit)["density"]
    assert [result[:70].sum(), result[70:].sum()] == pytest.approx([puff.sum()] * 2, rel=0.02)


@pytest.mark.parametrize("seed", SEEDS)
def test_companions_keep_their_totals_and_ranges(seed):
    density = make_density()
    companions = {"temperature": 900 * density**3, "flame": (density - 0.7).clip(0), "heat": density * (density - 0.6)}
    frame = make_frame(density=density, **companions)
    result = apply_edit(frame, make_random_edit(frame, seed))
    for name, source in companions.items():
        assert np.abs(result[name] - source).sum() > 0.1 * np.abs(source).sum()
        assert result[name].sum() == pytest.approx(source.sum(), rel=1e-3)
        assert source.min() <= result[name].min() <= result[name].max() <= source.max()


def test_flame_stays_in_its_range_and_temperature_shows_its_gain():
    flame = make_density() ** 3
    frame = make_frame(flame=flame, temperature=make_density())
    edit = make_random_edit(frame, 0)
    edit.values[:, :3] = 0
    result, is_burning = apply_edit(frame, edit, is_fire=True), flame > 0.05
    assert result["flame"].max() <= flame.max()
    assert result["flame"].sum() == pytest.approx(flame.sum(), rel=1e-3)
    ratios = (
        result["flame"][is_burning] / flame[is_burning],
        result["temperature"][is_burning] / make_density()[is_burning],
    )
    assert np.corrcoef(ratios)[0, 1] > 0.8


@pytest.mark.parametrize("seed", SEEDS)
def test_velocity_reaches_all_smoke_and_is_unchanged_elsewhere(seed):
    density = make_density()
    velocity = (density > 0)[..., None] * np.float32([1, 24, -3])
    frame = make_frame(density=density, vel=velocity)
    result = apply_edit(frame, make_random_edit(frame, seed))
    is_new = (result["density"] > 0) & (density == 0)
    assert is_new.sum() > 500
    assert np.allclose(result["vel"][is_new], [1, 24, -3])
    assert np.array_equal(result["vel"][~is_new], velocity[~is_new])


def test_velocity_that_already_covers_the_smoke_is_not_rewritten():
    frame = make_frame(density=make_density(), vel=np.ones((*make_density().shape, 3), np.float32))
    assert apply_edit(frame, make_random_edit(frame, 0))["vel"] is frame.file.data["vel"]


def test_coarse_staggered_velocity_covers_both_faces_of_new_smoke():
    density = make_density()
    is_moving = ndimage.maximum_filter(density, 3)[::2, ::2, ::2] > 0
    velocity = Volume.from_dense(is_moving[..., None] * np.float32([2, 5, 1]), voxel_size=2, staggered=True)
    frame = make_frame(density=density, vel=velocity)
    result = apply_edit(frame, make_random_edit(frame, 0))
    new_voxels = np.argwhere((result["density"] > 0) & (density == 0))
    for axis, expected in enumerate([2, 5, 1]):
        component = result["vel"].to_dense(((0, 0, 0), (30, 30, 30)))[..., axis]
        samples = ndimage.map_coordinates(component, (new_voxels / 2 + np.eye(3)[axis] / 2).T, order=1)
        assert samples == pytest.approx(expected)


@pytest.mark.parametrize("is_separate_file", [False, True])
def test_smoke_stays_out_of_a_collider(tmp_path, is_separate_file):
    floor_height = 20
    heights = np.indices(make_density().shape)[1]
    source = make_density() * (heights >= floor_height)
    floor = replace(Volume.from_dense((heights - floor_height + 0.5).clip(-3, 3)), background=3.0)
    grids = [("density", Volume.from_dense(source))]
    write_vdb(tmp_path / "floor.vdb", [("solid", floor)], classes=["level set"])
    write_vdb(tmp_path / "free.vdb", grids)
    name = "unused" if is_separate_file else "collision"
    write_vdb(tmp_path / "in.vdb", [*grids, (name, floor)], classes=["fog", "level set"])
    collider = str(tmp_path / "floor.vdb") if is_separate_file else None
    vfx_stylize.stylize(tmp_path / "free.vdb", tmp_path / "free_out.vdb", **QUICK, cone=0)
    vfx_stylize.stylize(tmp_path / "in.vdb", tmp_path / "out.vdb", **QUICK, cone=0, collider=collider)
    assert read_density(tmp_path / "free_out.vdb")[:, :floor_height].any()
    result = open_cache(tmp_path / "out.vdb").read_volume(0).to_dense(BOX)
    assert not result[:, :floor_height].any()
    assert result.sum() == pytest.approx(source.sum(), rel=1e-4)
