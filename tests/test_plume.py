"""Tests the smoke solver's operators and the sample plume."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from openvdb_reader import read_with_openvdb
from vfx_stylize.caches.sequence import find_frames
from vfx_stylize.caches.vdb import VdbCache
from vfx_stylize.errors import SettingsError
from vfx_stylize_sims import smoke_solver
from vfx_stylize_sims.plume import write_plume

RESOLUTION, FRAME_COUNT = 26, 48
BOX = ((0, 0, 0), (RESOLUTION - 1, RESOLUTION * 3 // 2 - 1, RESOLUTION - 1))


@pytest.fixture(scope="module", autouse=True)
def use_single_thread():
    """On grids this small, PyTorch's thread synchronisation dominates the run time on a loaded machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def frame_paths(tmp_path_factory):
    return find_frames(write_plume(tmp_path_factory.mktemp("plume"), resolution=RESOLUTION, frames=FRAME_COUNT))


def test_projection_removes_divergence_and_keeps_the_walls_closed():
    velocity = torch.randn((3, 12, 19, 10), generator=torch.Generator().manual_seed(0))
    velocity[0, 0] = velocity[1, :, 0] = velocity[2, :, :, 0] = 0

    def compute_outflow():
        return sum(np.diff(velocity[axis].numpy(), axis=axis, append=0) for axis in range(3))

    before, energy = abs(compute_outflow()).max(), velocity.square().sum()
    smoke_solver.project_velocity(velocity)
    assert abs(compute_outflow()).max() < 1e-5 * before
    assert not velocity[1, :, 0].any()
    # Of three components, the divergence accounts for one.
    assert velocity.square().sum() / energy == pytest.approx(2 / 3, abs=0.05)


def test_advection_translates_a_gaussian_and_preserves_its_peak():
    x, y, z = torch.meshgrid(torch.arange(32.0), torch.arange(16.0), torch.arange(12.0), indexing="ij")

    def make_gaussian(centre):
        return torch.exp(-((x - centre) ** 2 + (y - 8) ** 2 + (z - 6) ** 2) / 18)

    field, coarse_flow = make_gaussian(10), torch.tensor([0.5 / 32, 0, 0]).repeat(16, 8, 6, 1)
    for _ in range(20):
        field = smoke_solver.advect_field(field, coarse_flow, 1.0)
    # First-order advection would lose a fifth of the peak.
    assert (field - make_gaussian(20)).abs().max() < 0.1
    assert field.min() >= 0


def test_plume_is_developed_at_frame_1_and_stays_inside_the_domain(frame_paths):
    assert list(frame_paths) == list(range(1, FRAME_COUNT + 1))
    for path in frame_paths.values():
        density = VdbCache(path).read_volume(0)
        low, high = np.array(density.index_box())
        assert (low > 0).all()
        assert (high < BOX[1]).all()
        assert (high - low)[1] / RESOLUTION > 0.8
        assert density.values.min() == 0
        assert 0.5 < density.values.max() <= 1


def test_velocity_is_in_units_per_second(frame_paths):
    cache = VdbCache(frame_paths[10])
    density, faces = (cache.read_volume(index).to_dense(BOX) for index in (0, 1))
    next_density = VdbCache(frame_paths[11]).read_volume(0).to_dense(BOX)
    velocity = np.stack([faces[..., axis] + np.roll(faces[..., axis], -1, axis) for axis in range(3)]) / 2
    step = velocity * RESOLUTION / 24
    above_source = np.s_[:, RESOLUTION // 2 :]

    def compute_error(scale):
        advected = ndimage.map_coordinates(density, np.indices(density.shape) - scale * step)
        # Any grid scheme has phase error at the voxel scale, so compare low-pass filtered fields.
        return abs(ndimage.gaussian_filter(advected - next_density, 1.5))[above_source].sum()

    assert min([0, 0.5, 1, 1.5, 2], key=compute_error) == 1


def test_openvdb_reads_the_plume(frame_paths):
    [[density, velocity]] = read_with_openvdb(frame_paths[1])
    assert (density.name, density.metadata["class"]) == ("density", "fog volume")
    assert (velocity.name, velocity.metadata["class"]) == ("vel", "staggered")
    np.testing.assert_allclose(density.world_from_index @ [-0.5, -0.5, -0.5, 1], [-0.5, 0, -0.5, 1], atol=1e-12)
    assert density.voxel_count < velocity.voxel_count < 0.7 * 1.5 * RESOLUTION**3
    assert VdbCache(frame_paths[1]).up_axis == "y"


def test_output_depends_only_on_the_seed_and_progress_is_reported(tmp_path):
    calls = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_plume(
            tmp_path / name, resolution=11, frames=2, fps=10, seed=seed, on_frame=lambda *call: calls.append(call)
        )
    a, b, c = ((tmp_path / name / "plume.0002.vdb").read_bytes() for name in "abc")
    assert a == b != c
    assert calls == [(1, 2), (2, 2)] * 3


@pytest.mark.parametrize("setting", [{"resolution": 1}, {"frames": 0}, {"fps": 0}])
def test_invalid_settings_are_rejected(tmp_path, setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        write_plume(tmp_path, **setting)
