"""Compares the liquid solver's kernels with reference implementations, and checks the dam break's invariants."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import warp as wp
from click.testing import CliRunner
from scipy import ndimage
from scipy.spatial import KDTree
from torch.testing import assert_close

from march_twins import make_random
from openvdb_reader import read_with_openvdb
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.sequence import find_frames
from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.launch import launch_kernel
from vfx_stylize_cli.main import main
from vfx_stylize_sims import liquid_solver
from vfx_stylize_sims.liquid import GRAVITY, write_liquid
from vfx_stylize_sims.liquid_solver import LiquidSolver, PressureSolver, sort_by_cell

SHAPE = (7, 6, 5)
CENTRES = torch.cartesian_prod(*map(torch.arange, SHAPE)).float()
FACES = CENTRES - 0.5 * torch.eye(3)[:, None]
PARTICLE_COUNT, FRAME_COUNT = 15_000, 30


@pytest.fixture(scope="module", autouse=True)
def use_single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return Path(write_liquid(tmp_path_factory.mktemp("liquid"), particles=PARTICLE_COUNT, frames=FRAME_COUNT)).parent


@pytest.fixture(scope="module")
def frames(output_directory):
    return [
        open_cache(path).read_points() for path in find_frames(str(output_directory / "liquid.####.bgeo.sc")).values()
    ]


def make_sorted_particles():
    positions = 0.75 + make_random(300, 3) * (torch.tensor(SHAPE) - 2.5)
    order, starts = sort_by_cell(positions, SHAPE)
    return positions[order], starts


def run_kernel(kernel, count, device, *arguments):
    """Launch `kernel` on `device`, and return `arguments` copied back to the CPU."""
    device_arguments = [argument.to(device) if torch.is_tensor(argument) else argument for argument in arguments]
    launch_kernel(kernel, count, *device_arguments)
    return [argument.cpu() if torch.is_tensor(argument) else argument for argument in device_arguments]


def compute_trilinear_weights(sites, positions):
    """Return (sites, particles) weights."""
    return (1 - (sites[:, None] - positions).abs()).clamp(min=0).prod(dim=-1)


def test_particles_to_grid_matches_reference(device):
    positions, starts = make_sorted_particles()
    velocities, gradients = make_random(300, 3, seed=1), make_random(300, 3, 3, seed=2)
    outputs = torch.empty(SHAPE), torch.empty(*SHAPE, 3), torch.empty(*SHAPE, 3)
    *_, fill, weights, flow = run_kernel(
        liquid_solver._particles_to_grid_kernel,
        len(CENTRES),
        device,
        starts,
        positions,
        velocities,
        gradients,
        *outputs,
    )
    assert_close(fill.flatten(), compute_trilinear_weights(CENTRES, positions).sum(dim=1) / 8)
    assert fill.sum() == pytest.approx(300 / 8)
    for axis, faces in enumerate(FACES):
        face_weights = compute_trilinear_weights(faces, positions)
        face_velocities = velocities[:, axis] + ((faces[:, None] - positions) * gradients[:, axis]).sum(dim=-1)
        assert_close(weights[..., axis].flatten(), face_weights.sum(dim=1))
        assert_close((weights * flow)[..., axis].flatten(), (face_weights * face_velocities).sum(dim=1))
    assert_close((weights * flow).sum(dim=(0, 1, 2)), velocities.sum(dim=0), atol=1e-3, rtol=0)


def test_grid_to_particles_matches_reference(device):
    positions, flow, shift = make_sorted_particles()[0], make_random(*SHAPE, 3, seed=1), make_random(*SHAPE, 3, seed=2)
    outputs = torch.empty(300, 3), torch.empty(300, 3, 3), torch.empty(300, 3)
    *_, velocities, gradients, shifts = run_kernel(
        liquid_solver._grid_to_particles_kernel, 300, device, flow, shift, positions, *outputs
    )
    positions.requires_grad_()
    for axis, faces in enumerate(FACES):
        speeds = flow[..., axis].flatten() @ compute_trilinear_weights(faces, positions)
        assert_close(velocities[:, axis], speeds)
        assert_close(gradients[:, axis], torch.autograd.grad(speeds.sum(), positions)[0])
        assert_close(shifts[:, axis], shift[..., axis].flatten() @ compute_trilinear_weights(faces, positions))


def test_overlap_matches_reference(device):
    positions, starts = make_sorted_particles()
    *_, overlaps = run_kernel(
        liquid_solver._overlap_kernel, 300, device, starts, wp.vec3i(*SHAPE), positions, torch.empty(300, 3)
    )
    offsets = positions[:, None] - positions
    depth = (0.5 - offsets.norm(dim=-1, keepdim=True)).clamp(min=0)
    assert_close(overlaps, (depth * torch.nn.functional.normalize(offsets, dim=-1)).sum(dim=1))
    assert overlaps.any(dim=1).sum() > 200


def test_the_laplacian_matches_reference(device):
    neighbours, conductances, pressure = (
        (make_random(20, 6) * 21).int() - 1,
        make_random(20, 6, seed=1),
        make_random(20, seed=2),
    )
    *_, outflow = run_kernel(
        liquid_solver._laplacian_kernel, 20, device, neighbours, conductances, pressure, torch.empty(20)
    )
    assert (neighbours == -1).any()
    padded_pressure = torch.cat([pressure, torch.zeros(1)])
    assert_close(outflow, (conductances * (pressure[:, None] - padded_pressure[neighbours])).sum(dim=1))


def test_face_extrapolation_matches_reference(device):
    field, known, required = (
        make_random(*SHAPE, 3),
        make_random(*SHAPE, 3, seed=1) < 0.1,
        make_random(*SHAPE, 3, seed=2) < 0.7,
    )
    masks = known.float(), required.float()
    *_, extrapolated = run_kernel(
        liquid_solver._extrapolate_faces_kernel, len(CENTRES), device, field, *masks, torch.empty_like(field)
    )
    total, count = (
        torch.from_numpy(ndimage.convolve(values.numpy(), np.ones((3, 3, 3, 1)), mode="constant"))
        for values in (field * known, known.float())
    )
    assert_close(extrapolated, torch.where(required & ~known, total / count.clamp(min=1), field))


def test_pressure_solve_produces_the_requested_outflow_with_fractional_faces(device):
    depth, open_fractions = (make_random(*SHAPE) - 0.3).to(device), make_random(*SHAPE, 3, seed=1).to(device)
    pressure = PressureSolver(depth, open_fractions)
    liquid_mask = (depth > 0)[1:-1, 1:-1, 1:-1]
    expected_outflow = make_random(int(liquid_mask.sum()), seed=2).to(device)
    flux = open_fractions * pressure.solve_flow(expected_outflow, tolerance=1e-6)
    outflow = sum(flux[..., axis].roll(-1, axis) - flux[..., axis] for axis in range(3))
    assert_close(outflow[1:-1, 1:-1, 1:-1][liquid_mask], expected_outflow, atol=1e-4, rtol=0)


def get_constant_distance(positions):
    return torch.full_like(positions[..., 0], 9.0)


def test_hydrostatic_pool_stays_at_rest(device):
    start = (0.75 + 0.5 * torch.cartesian_prod(*map(torch.arange, (12, 8, 10)))).to(device)
    pool = LiquidSolver(start.clone(), (6, 9, 5), get_constant_distance, gravity=100)
    pool.advance(1.0)
    assert (pool.positions - start[pool.ids]).abs().max() < 0.05
    assert pool.velocities.abs().max() < 0.1


def test_a_block_falls_freely(device):
    start = 0.5 * torch.cartesian_prod(*map(torch.arange, (24, 24, 24))) + torch.tensor([2.75, 8.75, 2.75])
    block = LiquidSolver(start.to(device), (16, 22, 16), get_constant_distance, gravity=100)
    block.advance(0.2)
    # Air drag slightly slows the corners.
    assert_close(block.velocities.mean(dim=0).cpu(), torch.tensor([0, -20.0, 0]), atol=0.4, rtol=0)


def test_every_frame_is_a_permutation_of_the_same_particles(frames):
    assert len(frames) == FRAME_COUNT
    for before, after in itertools.pairwise(frames):
        assert np.array_equal(np.sort(after.attributes["id"]), np.arange(PARTICLE_COUNT))
        assert (before.attributes["id"] != after.attributes["id"]).mean() > 0.5


def test_volume_and_spacing_are_conserved(frames):
    for points in frames:
        spacing, tree = 2 * points.attributes["pscale"][0], KDTree(points.positions)
        nearest = tree.query(points.positions[::10], k=2)[0][:, 1] / spacing
        assert np.percentile(nearest, 2) > 0.55
        assert 0.85 < np.median(nearest) < 1.05
        # Probe spheres below the surface, away from the walls and the obstacle.
        probe_centres = [(x, 2.5 * spacing, z) for x in (-0.8, -0.6, -0.4) for z in (-0.3, -0.1, 0.1, 0.3)]
        counts = tree.query_ball_point(probe_centres, 2 * spacing, return_length=True)
        assert counts.mean() / (4 / 3 * np.pi * 2**3) == pytest.approx(1, abs=0.08)


def test_the_liquid_touches_the_collider_and_stays_out_of_it_and_in_the_tank(frames, output_directory):
    collider = open_cache(output_directory / "collider.vdb").read_volume(0)
    box, radius = collider.index_box(), frames[0].attributes["pscale"][0]
    positions = np.concatenate([points.positions for points in frames])
    indices = positions / collider.voxel_size - box[0]
    distance = ndimage.map_coordinates(collider.to_dense(box), indices.T, order=1, cval=collider.background)
    # Interpolation rounds off the crease at the foot of the obstacle.
    assert distance.min() > 0.25 * radius
    assert distance[positions[:, 1] > 0.15].min() < 1.2 * radius
    assert (abs(positions - [0, 1, 0]) < [1, 1, 0.5]).all()


def test_the_wave_climbs_the_far_wall_and_gains_no_energy(frames):
    energy = [(0.5 * (p.attributes["v"] ** 2).sum(axis=1) + GRAVITY * p.positions[:, 1]).mean() for p in frames]
    assert np.diff(energy).max() < 0.002 * energy[0]
    assert 0.6 * energy[0] < energy[-1] < energy[0]
    far_corner_fractions = [(points.positions[:, :2] > [0.7, 0.5]).all(axis=1).mean() for points in frames]
    assert far_corner_fractions[0] == 0
    assert max(far_corner_fractions) > 0.08


def test_velocity_matches_particle_displacement(frames):
    by_id = [np.hstack([p.positions, p.attributes["v"]])[p.attributes["id"].argsort()] for p in frames]
    for before, after in itertools.pairwise(by_id):
        displacement_rate, velocity = (after - before)[:, :3] * 24, (after + before)[:, 3:] / 2
        assert (
            np.linalg.norm(displacement_rate - velocity, axis=1).mean() < 0.2 * np.linalg.norm(velocity, axis=1).mean()
        )
        assert (displacement_rate * velocity).sum() / (velocity**2).sum() == pytest.approx(1, abs=0.08)


def test_openvdb_reads_the_collider_as_a_level_set(output_directory):
    [[grid]] = read_with_openvdb(output_directory / "collider.vdb")
    assert (grid.name, grid.metadata["class"]) == ("collider", "level set")
    collider = open_cache(output_directory / "collider.vdb").read_volume(0)
    voxel = collider.voxel_size[0]
    through_floor = collider.to_dense(((-15, -4, 0), (-15, 4, 0)))[0, :, 0]
    np.testing.assert_allclose(through_floor / voxel, np.arange(-4, 5).clip(-3, 3), atol=1e-4)
    assert abs(collider.values[collider.active]).max() < collider.background


def test_command_prints_the_pattern_and_output_depends_only_on_the_seed(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        flags = f"--particles 1000 --frames 2 --fps 10 --seed {seed} --device cpu --threads 1".split()
        result = CliRunner().invoke(main, ["sample", "liquid", str(tmp_path / name), *flags])
        assert result.stdout == f"{tmp_path / name / 'liquid.####.bgeo.sc'}\n"
    a, b, c = ((tmp_path / name / "liquid.0002.bgeo.sc").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("setting", [{"particles": 5}, {"particles": 10**12}, {"frames": 0}, {"fps": float("nan")}])
def test_invalid_settings_are_rejected_before_any_write(tmp_path, setting):
    with pytest.raises(SettingsError, match=f"^{next(iter(setting))}: "):
        write_liquid(tmp_path, **setting)
    assert not any(tmp_path.iterdir())
