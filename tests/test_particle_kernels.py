"""Tests particle splatting, transfers between points and cells, colliders and the liquid renderer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import twins
from march_twins import make_random, run_with_thread_counts
from vfx_stylize import Volume
from vfx_stylize.kernels import particles
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.particles import MAX_HALF_WIDTH, Collider, DeviceParticles, splat_particles
from vfx_stylize.kernels.resample import average_to_cells, interpolate_to_points, upsample_volume
from vfx_stylize.kernels.stencil import compute_gradient, smooth_values
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.liquid import LiquidRenderer
from vfx_stylize.render.renderer import Medium

SHAPE = (24, 17, 20)
CPU = torch.device("cpu")


def build_box_cells(device):
    cells = Cells.from_volume(Volume.from_dense(np.ones(SHAPE)), 0, device)
    return cells, cells.positions.cpu().long().unbind(1)


def make_positions(count, seed=0):
    return 4 + make_random(count, 3, seed=seed) * (torch.tensor(SHAPE) - 9)


@pytest.mark.parametrize("channels", [1, 4])
def test_splat_matches_reference_on_values_and_gradients(channels, device):
    cells, indices = build_box_cells(device)
    amounts, positions = make_random(200, channels, seed=1).requires_grad_(), make_positions(200).requires_grad_()
    widths, output_gradient = (
        1 + make_random(200, seed=2) * (MAX_HALF_WIDTH - 1),
        make_random(len(cells), channels, seed=3),
    )
    actual = splat_particles(amounts.to(device), positions.to(device), widths.to(device), cells).cpu()
    expected = twins.splat_particles(amounts, positions, widths, SHAPE)[indices]
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(output, (amounts, positions), output_gradient) for output in (actual, expected))
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


@given(st.integers(0, 99), st.floats(0.01, 9), st.floats(-1e5, 1e5))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_splat_conserves_volume_and_centroid_at_any_radius_and_offset(seed, radius, shift):
    positions, volumes = make_random(60, 3, seed=seed).double().numpy() * 20 + shift, make_random(60, seed=1).numpy()
    widths = (radius * (0.5 + make_random(60, seed=2))).numpy()
    density_field = DeviceParticles.from_arrays(positions, volumes, widths, 0.7, 0, CPU).density_field
    assert float(density_field.density.sum()) * 0.7**3 == pytest.approx(volumes.sum(), rel=1e-4)
    centre = np.average(density_field.cells.compute_world_positions(), 0, density_field.density.double())
    assert centre == pytest.approx(np.average(positions, 0, volumes), abs=0.05)


def test_splat_standard_deviation_grows_with_radius():
    def compute_deviation(radius):
        arrays = np.zeros((1, 3)), np.ones(1, "f4"), np.full(1, radius, "f4")
        density_field = DeviceParticles.from_arrays(*arrays, 1, 0, CPU).density_field
        x = density_field.cells.compute_world_positions()[:, 0]
        return np.sqrt(np.average(x**2, weights=density_field.density))

    assert [compute_deviation(radius) for radius in (1, 3, 6)] == pytest.approx([0.5, 1.26, 2.47], rel=0.1)


def test_splat_is_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(particles, "LAYER_PARTICLES", 500)
    arguments = make_random(4000, 1), make_positions(4000), torch.ones(4000), build_box_cells(CPU)[0]
    assert torch.equal(*run_with_thread_counts(lambda: splat_particles(*arguments)))


def test_interpolation_to_points_matches_reference_on_values_and_gradients(device):
    (cells, indices), positions, output_gradient = (
        build_box_cells(device),
        make_positions(300),
        make_random(300, 4, seed=1),
    )
    dense = make_random(*SHAPE, 4, seed=2).requires_grad_()
    actual = interpolate_to_points(dense[indices].to(device), cells, positions.to(device)).cpu()
    expected = twins.sample_trilinear(dense, positions)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(output, dense, output_gradient) for output in (actual, expected)))


def test_averaging_to_cells_preserves_and_extrapolates_a_constant():
    (cells, _), positions = build_box_cells(CPU), make_positions(30)
    field = average_to_cells(torch.full((30, 2), 3.0), cells, positions, extrapolation_radius=3)
    assert_close(interpolate_to_points(field, cells, positions + 0.9), torch.full((30, 2), 3.0))


def test_smoothing_and_gradient_adjoints_match_reference(device):
    mask = torch.nn.functional.pad(make_random(*(n - 2 for n in SHAPE)) > 0.2, (1,) * 6)
    cells = Cells.from_volume(Volume.from_dense(mask.float()), 0, device)
    indices, dense = cells.positions.cpu().long().unbind(1), make_random(*SHAPE, seed=1).requires_grad_()
    actual = compute_gradient(smooth_values(dense[indices].to(device), cells, 2), cells).cpu()
    smoothed = twins.smooth_values(twins.smooth_values(dense[..., None], mask), mask)
    expected = twins.compute_gradient(smoothed[..., 0])[indices]
    output_gradient = make_random(len(cells), 3, seed=2)
    assert_close(*(torch.autograd.grad(output, dense, output_gradient) for output in (actual, expected)))


@pytest.mark.parametrize("factor", [2, 3])
def test_upsampling_is_trilinear_and_conserves_mass(factor):
    dense = make_random(9, 5, 7)
    fine = upsample_volume(Volume.from_dense(dense, voxel_size=0.5), factor, None)
    cells = Cells.from_volume(fine, 0, CPU)
    positions = torch.tensor(cells.compute_world_positions() / 0.5).float()
    expected = twins.sample_trilinear(dense[..., None], positions)[:, 0]
    assert_close(torch.tensor(fine.values[fine.active]).sort().values, expected.sort().values, atol=1e-5, rtol=0)
    assert fine.values.sum() * fine.voxel_volume == pytest.approx(float(dense.sum()) / 8, rel=1e-5)


def make_slab_level_set(thickness):
    """Return the level set of a slab centred on y = 10, with a narrow band of three voxels."""
    distance = (twins.make_lattice(SHAPE)[..., 1] - 10).abs() - thickness / 2
    volume = Volume.from_dense(distance.clamp(-3, 3) + 1e-6)
    volume.values[~volume.active] = 3
    return Volume(volume.origins, volume.values, volume.active, background=3.0)


@pytest.mark.parametrize("thickness", [1.5, 5])
def test_particles_slide_along_a_collider_without_tunnelling(thickness, device):
    start = np.array([[6.0, 10 + thickness / 2 + gap, 9] for gap in (0.2, 0.5, 1.5, 3)])
    offsets = torch.tensor([[2.0, -9, 1]] * 4)
    constrained = (
        Collider(make_slab_level_set(thickness), device).constrain_offsets(start, offsets.to(device), 0.5).cpu()
    )
    assert (start + constrained.numpy())[:, 1] - 10 - thickness / 2 == pytest.approx([0.2, 0.5, 0.5, 0.5], abs=0.35)
    assert ((start + constrained.numpy())[:, 1] - 10 - thickness / 2 > 0.18).all()
    if thickness > 2:
        assert_close(constrained[:, ::2], offsets[:, ::2], atol=1e-3, rtol=0)


def test_offsets_away_from_a_collider_are_unchanged():
    start, offsets = np.array([[6.0, 15, 9], [6, 11, 9], [-900, 4e9, 3]]), torch.tensor([[1.0, 1, 1]] * 3)
    assert_close(Collider(make_slab_level_set(4), CPU).constrain_offsets(start, offsets, 0.5), offsets)


def test_a_ridge_on_deep_liquid_is_bright_and_a_groove_dark(device):
    x, _, z = twins.make_lattice((48, 24, 30)).unbind(-1)
    surface = 20 + 2 * torch.exp(-((x - 14) ** 2) / 8) - 2 * torch.exp(-((x - 34) ** 2) / 8)
    dense = ((surface - z) / 2 + 0.5).clamp(1e-6, 1)
    cells = Cells.from_volume(Volume.from_dense(dense), 0, device)
    fill = dense[cells.positions.cpu().long().unbind(1)].to(device).requires_grad_()
    row = LiquidRenderer((0, 0, -1))(Medium(cells, fill), Viewport(Camera(), 1.0, 0, -23, 48, 24))[12, :, 0]
    assert row[14] > row[24] + 0.15 > row[34] + 0.3
    (gradient,) = torch.autograd.grad(row[24], fill)
    depths = cells.positions[gradient.abs() > 0.02 * gradient.abs().max()][:, 2]
    assert 16 <= depths.min() <= 20
