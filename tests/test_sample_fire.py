"""Compares combustion with a reference integration, and checks the sample fire's invariants."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy import ndimage
from torch.testing import assert_close

from openvdb_reader import read_with_openvdb
from vfx_stylize.caches.sequence import find_frames
from vfx_stylize.caches.vdb import VdbCache
from vfx_stylize.errors import SettingsError
from vfx_stylize_cli.main import main
from vfx_stylize_sims import fire, smoke_solver

RESOLUTION, FRAME_COUNT = 28, 16
BOX = ((0, 0, 0), (RESOLUTION - 1, RESOLUTION * 3 // 2 - 1, RESOLUTION - 1))


@pytest.fixture(scope="module", autouse=True)
def use_single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def frame_paths(tmp_path_factory):
    return find_frames(fire.write_fire(tmp_path_factory.mktemp("fire"), resolution=RESOLUTION, frames=FRAME_COUNT))


@pytest.fixture(scope="module")
def frames(frame_paths):
    caches = map(VdbCache, frame_paths.values())
    return [
        {grid.name: cache.read_volume(index).to_dense(BOX) for index, grid in enumerate(cache.grids)}
        for cache in caches
    ]


def test_combustion_matches_euler_integration():
    fuel = remaining = torch.linspace(0, 1, 50)
    for _ in range(1000):
        remaining = (remaining - 0.3 / 1000 * 2 * remaining.sqrt() / fire.BURN_SECONDS).clamp(min=0)
    assert_close(fire.burn_fuel(fuel, 0.3), remaining, atol=1e-3, rtol=0)
    assert not fire.burn_fuel(fuel, fire.BURN_SECONDS).any()


def test_burnt_fuel_produces_heat_soot_and_buoyancy(device):
    campfire = fire.Fire(24, 0, device)
    campfire.step(1 / 48)
    burning = campfire.fuel > 0.01
    burnt = ((campfire.fuel.sqrt() + 1 / 48 / fire.BURN_SECONDS) ** 2 - campfire.fuel)[burning]
    assert burning.sum() > 100
    assert_close(campfire.temperature[burning], fire.HEAT_YIELD * burnt)
    assert_close(campfire.density[burning], fire.SOOT_YIELD * burnt)
    assert campfire.velocity[1][burning].mean() > 0
    assert smoke_solver.compute_divergence(campfire.velocity).abs().max() < 1e-4 * campfire.velocity.abs().max()


def test_fire_is_developed_at_frame_1_and_stays_inside_the_domain(frames):
    assert len(frames) == FRAME_COUNT
    for frame in frames:
        assert 0.8 < frame["flame"].max() <= 1
        assert frame["flame"].any(axis=2).mean() > 0.3
        assert frame["flame"][:, RESOLUTION * 3 // 4 :].any()
        for name in ("density", "flame", "temperature"):
            assert 0 == frame[name].min() < frame[name].max() < 2
            assert not frame[name][[0, -1]].any()
            assert not frame[name][:, -1].any()
            assert not frame[name][:, :, [0, -1]].any()


def test_heat_and_soot_lie_above_the_flame_and_the_flame_varies_over_time(frames):
    heights = [ndimage.center_of_mass(frames[-1][name])[1] for name in ("flame", "temperature", "density")]
    assert heights == sorted(heights)
    assert abs(frames[0]["flame"] - frames[6]["flame"]).sum() > 0.3 * frames[0]["flame"].sum()


def test_velocity_is_in_units_per_second_and_includes_the_updraft(frames):
    current, following = frames[7], frames[8]
    faces = (current["vel"] + following["vel"]) / 2
    velocity = np.stack([faces[..., axis] + np.roll(faces[..., axis], -1, axis) for axis in range(3)]) / 2
    step = velocity * RESOLUTION / 24
    above_embers = np.s_[:, RESOLUTION // 2 : RESOLUTION]

    def compute_mismatch(scale):
        advected = ndimage.map_coordinates(current["density"], np.indices(step.shape[1:]) - scale * step)
        pair = (ndimage.gaussian_filter(field, 1)[above_embers].ravel() for field in (advected, following["density"]))
        return -np.corrcoef(*pair)[0, 1]

    assert min([0, 0.5, 1, 1.5, 2], key=compute_mismatch) == 1
    under_embers = current["vel"][:, 0, :, 1]
    np.testing.assert_allclose(under_embers[under_embers != 0], fire.Fire.updraft_speed, atol=1e-6)
    assert under_embers.any()


def test_openvdb_reads_the_fire(frame_paths):
    [grids] = read_with_openvdb(frame_paths[1])
    classes = {grid.name: grid.metadata["class"] for grid in grids}
    assert classes == dict.fromkeys(["density", "flame", "temperature"], "fog volume") | {"vel": "staggered"}


def test_command_prints_the_pattern_and_output_depends_only_on_the_seed(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        flags = f"--resolution 9 --frames 1 --seed {seed} --device cpu --threads 1".split()
        result = CliRunner().invoke(main, ["sample", "fire", str(tmp_path / name), *flags])
        assert result.stdout == f"{tmp_path / name / 'fire.####.vdb'}\n"
    a, b, c = ((tmp_path / name / "fire.0001.vdb").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("setting", [{"resolution": 1}, {"resolution": 10**6}, {"frames": -1}, {"fps": 0}])
def test_invalid_settings_are_rejected(tmp_path, setting):
    with pytest.raises(SettingsError, match=f"^{next(iter(setting))}: "):
        fire.write_fire(tmp_path, **setting)
