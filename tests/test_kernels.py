"""Compares each kernel's values and gradients with a reference implementation, and checks its invariants."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from torch.testing import assert_close

import twins
import vfx_stylize_sims
from march_twins import run_with_thread_counts
from vfx_stylize import Volume, kernels
from vfx_stylize.kernels import adam, stencil
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.deform import GainLimit, deform_density, displace_field
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.kernels.launch import launch_kernel
from vfx_stylize.kernels.project import Projection, _project_backward_kernel, project_values

SHAPE = (21, 13, 18)
CPU = torch.device("cpu")
KERNEL_MODULES = [
    f"{package.__name__}.{path.stem}"
    for package in (kernels, vfx_stylize_sims)
    for path in sorted(Path(package.__file__).parent.glob("*.py"))
    if "@kernel" in path.read_text()
]


def make_normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def make_sparse_density(seed=0):
    """Return a random density with an empty border, empty bricks and empty voxels."""
    dense = torch.nn.functional.pad(make_normal(*(n - 2 for n in SHAPE), seed=seed).add(0.8).relu(), (1,) * 6)
    dense[8:16, :8] = 0
    dense[1, 1, 1] = 1
    return dense


def build_sparse_cells(device):
    mask = make_sparse_density() > 0
    cells = Cells.from_volume(Volume.from_dense(mask.float()), 0, device)
    return mask, cells, cells.positions.cpu().long().unbind(1)


@given(st.integers(0, 99), st.tuples(*[st.integers(-3_000_000, 3_000_000)] * 3), st.sampled_from([1, 3, 4, 8]))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_sample_matches_reference_anywhere_in_index_space(seed, first_index, components):
    dense = make_sparse_density(seed)[..., None] * torch.arange(1, components + 1)
    grid = Grid.from_volume(Volume.from_dense(dense.squeeze(-1), first_index=first_index), CPU)
    positions, world_from_positions = make_normal(500, 3, seed=seed) * 9 + 8, np.eye(4)
    positions[::2].round_()
    positions[::3, 1].round_()
    world_from_positions[:3, 3] = first_index
    assert_close(
        grid.sample(positions, world_from_positions), twins.sample_trilinear(dense, positions), atol=1e-4, rtol=0
    )


def test_samples_outside_the_bricks_return_the_background(device):
    volume = Volume(np.zeros((1, 3), np.int32), np.ones((1, 8, 8, 8), "f4"), np.ones((1, 8, 8, 8), bool), background=3)
    positions = torch.tensor([[3.0, 3, 3], [7.5, 3, 3], [-900, 4, 70]], device=device)
    assert Grid.from_volume(volume, device).sample(positions)[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("channels", [1, 3, 4, 8])
def test_splat_is_the_adjoint_of_sample(channels, device):
    field = make_normal(24, 24, 24, channels).abs() + 0.1
    positions, amounts = make_normal(300, 3, seed=1).sigmoid() * 22, make_normal(300, channels, seed=2)
    grid = Grid.from_volume(Volume.from_dense(field), device)
    weights = grid.values.clone()
    grid.values.zero_()
    grid.splat(amounts.to(device), positions.to(device), np.eye(4))
    expected = (twins.sample_trilinear(field, positions) * amounts).sum()
    assert_close((grid.values * weights).sum().cpu(), expected, atol=1e-4, rtol=0)


@given(st.integers(0, 99), st.integers(0, 11))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_cells_match_dense_dilation(seed, radius):
    dense = np.pad(make_normal(*SHAPE, seed=seed).numpy() > 3, 12)
    cells = Cells.from_volume(Volume.from_dense(dense, first_index=(-5, 3, 0)), radius, CPU)
    box = ((-5, 3, 0), tuple(np.add(dense.shape, (-6, 2, -1))))
    expected = ndimage.maximum_filter(dense, 2 * radius + 1)
    assert (cells.to_volume(torch.ones(len(cells))).to_dense(box) == expected).all()


@pytest.mark.parametrize("mass", [None, 700.0])
def test_deform_matches_reference(mass, device):
    dense, positions = make_sparse_density(), twins.make_lattice(SHAPE).reshape(-1, 3)
    edit = (make_normal(len(positions), 4) * torch.tensor([2, 2, 2, 0.4])).requires_grad_()
    weight = make_normal(len(positions), seed=1)
    grid, total = Grid.from_volume(Volume.from_dense(dense), device), mass and torch.tensor(mass, device=device)
    actual = deform_density(grid, positions.to(device), edit.to(device), total).cpu()
    expected = twins.deform_density(dense, positions, edit)
    expected = expected * (mass / expected.sum()) if mass else expected
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, edit, weight), torch.autograd.grad(expected, edit, weight), atol=1e-4, rtol=0
    )


def test_limited_and_gainless_deformations_match_reference(device):
    dense, positions = make_sparse_density(), twins.make_lattice(SHAPE).reshape(-1, 3)
    edit = (make_normal(len(positions), 4) * torch.tensor([1, 1, 1, 0.8])).requires_grad_()
    grid, source = Grid.from_volume(Volume.from_dense(dense), device), dense.reshape(-1)
    deformed, displaced = (twins.deform_density(dense, positions, edit * torch.tensor([1, 1, 1, k])) for k in (1, 0))
    expected = (deformed * source.sum() / deformed.sum()).minimum(1.5 * displaced.maximum(source))
    assert expected.sum() < 0.95 * source.sum()
    arguments, limit = (grid, positions.to(device), edit.to(device)), GainLimit(1.5, source.to(device))
    for actual, reference in [
        (deform_density(*arguments, source.sum().to(device), limit).cpu(), expected),
        (displace_field(*arguments).cpu(), displaced),
    ]:
        assert_close(actual, reference)
        weight = make_normal(len(positions), seed=1)
        gradients = (torch.autograd.grad(each, edit, weight, retain_graph=True) for each in (actual, reference))
        assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_runs_on_a_coarse_grid_match_reference(channel_count, device):
    dense = make_normal(*SHAPE, channel_count).requires_grad_()
    positions = twins.make_lattice((9, 11, 41)).reshape(-1, 3) / 4 + torch.tensor([6.5, 1, 0.5])
    grid = Grid.from_volume(Volume.from_dense(dense.detach()), device)
    expected, amounts = twins.sample_trilinear(dense, positions), make_normal(len(positions), channel_count).relu()
    assert_close(grid.sample(positions.to(device)).cpu(), expected)
    grid.values.zero_()
    grid.splat(amounts.to(device), positions.to(device))
    sums = grid.sample(twins.make_lattice(SHAPE).reshape(-1, 3).to(device)).cpu().view(dense.shape)
    assert_close(sums, torch.autograd.grad(expected, dense, amounts)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "matrix",
    [
        [[1.0, 0, 0, 2], [0, -1, 0, 15], [0, 0, 0, 1]],
        [[0.8, 0, 0.6, -3.3], [0.1, -2.5, 0.2, 30], [0, 0, 0, 1]],
        [[1.5, 0, -0.96, 9], [0, -1.5, -1.2, 36], [0, 0, -0.08, 1.3]],
        [[0.95, 0, 0.3, -2.3], [0.1, -0.9, 0.2, 14.4], [0, 0, -0.02, 1.2]],
    ],
    ids=["aligned", "oblique and clipped", "perspective with voxels behind the camera", "varying filter radius"],
)
def test_project_matches_reference(matrix, device):
    positions, values = twins.make_lattice(SHAPE).reshape(-1, 3), make_sparse_density().reshape(-1).requires_grad_()
    actual = project_values(values.to(device), positions.to(device), Projection(np.array(matrix), 30, 24)).cpu()
    expected = twins.project_values(values, positions, np.array(matrix), 30, 24).float()
    weight = make_normal(30, 24)
    assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    assert_close(*(torch.autograd.grad(output, values, weight) for output in (actual, expected)), atol=1e-4, rtol=1e-4)


def test_projection_from_inside_a_volume_has_no_artefact_where_the_lattice_is_edge_on():
    angle = np.radians(20)
    axes = np.array([[1, 0, 0], [0, np.cos(angle), np.sin(angle)], [0, -np.sin(angle), np.cos(angle)]])
    pixel_from_index = np.array([[40.0, 0, 32], [0, 40, 32], [0, 0, 1]]) / 30 @ axes
    positions = twins.make_lattice((81, 81, 41)).reshape(-1, 3) - torch.tensor([40.3, 40.3, 0])
    values = (1 - ((positions.norm(dim=1) - 25) / 15).square()).relu()
    rows = project_values(values, positions, Projection(np.pad(pixel_from_index, ((0, 0), (0, 1))), 64, 64))[
        :, 24:40
    ].mean(1)
    edge_on = rows[41:53]
    assert edge_on.diff(n=2).abs().max() < 0.02 * edge_on.mean()


def test_project_is_independent_of_thread_count():
    positions, values = make_normal(300_000, 3) * 9 + 30, make_normal(300_000, seed=1)
    projection = Projection(np.array([[0.9, 0, 0.4, 0], [0, 1, 0, 0], [0, 0, 0, 1]]), 64, 64)
    assert torch.equal(*run_with_thread_counts(lambda: project_values(values, positions, projection)))


def test_launch_split_into_ranges_processes_every_item():
    positions = torch.rand(1001, 3) * 5
    projection, gradient = Projection(np.eye(4)[[0, 1, 3]], 8, 8), torch.zeros(1001)
    arguments = positions, *projection.build_kernel_arguments(CPU), torch.ones(1, 8, 8)
    launch_kernel(_project_backward_kernel, 1001, *arguments, gradient, grain_size=7)
    assert_close(gradient, torch.ones(1001))


@pytest.mark.parametrize("channels", [1, 4])
def test_smoothing_matches_reference_and_conserves_sums(channels, device):
    mask, cells, indices = build_sparse_cells(device)
    dense = make_normal(*SHAPE, channels) * mask[..., None]
    actual = stencil.smooth_values(dense[indices].squeeze(1).to(device), cells, 2).cpu()
    assert_close(actual, twins.smooth_values(twins.smooth_values(dense, mask), mask)[indices].squeeze(1))
    assert_close(actual.sum(), dense.sum(), atol=1e-3, rtol=0)


def test_differences_match_reference_and_are_adjoint(device):
    mask, cells, indices = build_sparse_cells(device)
    scalars, vectors = make_normal(*SHAPE) * mask, make_normal(*SHAPE, 3, seed=1) * mask[..., None]
    gradient = stencil.compute_gradient(scalars[indices].to(device), cells).cpu()
    divergence = stencil.compute_divergence(vectors[indices].to(device), cells).cpu()
    assert_close(gradient, twins.compute_gradient(scalars)[indices])
    assert_close(divergence, twins.compute_divergence(vectors)[indices])
    assert_close((gradient * vectors[indices]).sum(), -divergence @ scalars[indices], atol=1e-3, rtol=0)


def test_subtracting_the_irrotational_component_removes_divergence(device):
    _, cells, _ = build_sparse_cells(device)
    vectors = make_normal(len(cells), 3).to(device)
    residual = stencil.compute_divergence(vectors - stencil.compute_irrotational_component(vectors, cells, 150), cells)
    assert residual.norm() < 1e-3 * stencil.compute_divergence(vectors, cells).norm()


def test_projected_adam_matches_reference(device):
    mask, cells, indices = build_sparse_cells(device)
    count, max_deviation, rates = len(cells), 0.2, torch.tensor([0.7, 0.7, 0.7, 0.2])
    max_displacement, diffusion = make_normal(count, seed=1).abs(), make_normal(count, seed=2).sigmoid()[:, None] ** 3
    bounds = adam.EditBounds(max_displacement.to(device), (-0.4, 0.2), diffusion[:, 0].to(device), max_deviation)
    solver = adam.ProjectedAdam(cells, bounds)

    def blur_values(values):
        return twins.smooth_values(torch.zeros(*SHAPE, 4).index_put(indices, values), mask)[indices]

    def pool_squares(squares):
        return torch.cat([squares[..., :3].sum(-1, keepdim=True).expand(*squares.shape[:-1], 3), squares[..., 3:]], -1)

    actual = expected = make_normal(count, 4, seed=3) * 0.3
    mean = square = torch.zeros(count, 4)
    for step_count in (1, 2, 3):
        gradient = make_normal(count, 4, seed=10 + step_count)
        actual = solver.step(actual.to(device), gradient.to(device, copy=True), 0.7, 0.2).cpu()

        mean, square = gradient.lerp(mean, 0.7), pool_squares(gradient**2).lerp(square, 0.95)
        denominator = (square / (1 - 0.95**step_count)).sqrt() + 0.3 * pool_squares(gradient.abs().mean(0) ** 2).sqrt()
        step, deviation = rates * mean / (1 - 0.7**step_count) / denominator, blur_values(expected) - expected
        weight = torch.maximum(diffusion, 1 - max_deviation / deviation[:, :3].norm(dim=1, keepdim=True))
        displacement = (expected + weight * deviation - blur_values(step))[:, :3]
        gain = (expected + diffusion * deviation - step.lerp(blur_values(step), diffusion))[:, 3:]
        displacement = displacement * (max_displacement / displacement.norm(dim=1)).clamp_max(1)[:, None]
        expected = torch.cat([displacement, gain.clamp(-0.4, 0.2)], 1)
        assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cell_size", [0.1, 0.5, 1.6])
def test_merging_volumes_conserves_mass_and_centre_of_mass(cell_size, device):
    rotated = np.array([[0, -0.3, 0, 9], [0.24, 0, 0.18, -2], [-0.18, 0, 0.24, 1], [0, 0, 0, 1]])
    pieces = [
        Volume.from_dense(make_sparse_density(1), voxel_size=0.5),
        Volume.from_dense(make_sparse_density(2), world_from_index=rotated),
    ]
    density_field = DensityField.from_volumes(pieces, cell_size, 1, device)

    def compute_moments(values, positions, matrix):
        weights = values.double().reshape(-1) * abs(np.linalg.det(matrix))
        return torch.tensor(matrix) @ (weights @ torch.nn.functional.pad(positions.double(), (0, 1), value=1))

    positions = twins.make_lattice(SHAPE).reshape(-1, 3)
    expected = sum(
        compute_moments(make_sparse_density(seed), positions, piece.world_from_index)
        for seed, piece in enumerate(pieces, 1)
    )
    actual = compute_moments(
        density_field.density.cpu(), density_field.cells.positions.cpu(), density_field.cells.world_from_index
    )
    assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", KERNEL_MODULES)
def test_kernels_compile_for_cuda(name, tmp_path):
    module = importlib.import_module(name)
    wp.compile_aot_module(module, arch=90, module_dir=tmp_path, use_ptx=True)
    assert ".entry" in next(tmp_path.glob("*.ptx")).read_text()
