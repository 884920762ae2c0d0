"""The shape network's sparse, tiled layers against dense reference implementations."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import twins
from vfx_stylize import Volume
from vfx_stylize.kernels import threads
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.network import FEATURE_CHANNELS, sample_features
from vfx_stylize.methods import network_layers, shape_network
from vfx_stylize.methods.network_layers import (
    FULL_OCCUPANCY_DENSITY,
    MIN_OCCUPANCY,
    SUBSAMPLE_OFFSETS,
    NetworkSpace,
    NodePyramid,
)
from volume_fixtures import make_density

SPACE = NetworkSpace(np.eye(3), 1.0, 0.6)
BORDER = 3
"""The dense arrays extend this many coarsest-level nodes to each side of the origin."""
TRIANGLE_1D = torch.tensor([0.5, 1, 0.5])
TRIANGLE_3D = TRIANGLE_1D[:, None, None] * TRIANGLE_1D[:, None] * TRIANGLE_1D


def make_field(device, first_index=(0, 0, 0), density=None):
    """Return a field whose world position is independent of `first_index`."""
    world_from_index = np.eye(4)
    world_from_index[:3, 3] = -np.array(first_index) - 20
    density = make_density() if density is None else density
    return DensityField.from_volumes(
        [Volume.from_dense(density, world_from_index=world_from_index, first_index=first_index)], 1, 2, device
    )


def create_random_network(device, seed=0):
    network = shape_network.ShapeNetwork(8, 8.0)
    network.initialise_weights(np.random.default_rng(seed))
    for parameter in network.state_dict().values():
        parameter += 0.01
    return network.to(device)


@pytest.fixture
def float32_small_tiles(monkeypatch):
    """Compute in float32, with small tiles and chunks."""
    monkeypatch.setattr(shape_network, "select_fastest_dtype", lambda _: torch.float32)
    monkeypatch.setattr(network_layers, "NODES_PER_TILE", {"cpu": 256, "cuda": 256})
    monkeypatch.setattr(shape_network, "HEAD_CHUNK_SIZE", {"cpu": 5000, "cuda": 5000})


def get_dense_indices(level):
    spacing = level.nodes.cell_size
    return tuple(torch.tensor(level.nodes.compute_world_positions() / spacing + BORDER * 16 / spacing).round().long().T)


def to_dense(values, level):
    side = round(2 * BORDER * 16 / level.nodes.cell_size) + 1
    array = torch.zeros(side, side, side, values.shape[1]).index_put(
        get_dense_indices(level), values[: len(level.nodes)].cpu()
    )
    return array.movedim(3, 0)


def to_rows(array, level):
    return array.movedim(0, 3)[get_dense_indices(level)]


def convolve_dense(array, weight):
    return F.conv3d(array, weight.cpu().view(len(weight), 3, 3, 3, -1).movedim(4, 1), padding=1)


def blur_dense(array):
    return F.conv3d(array[:, None], TRIANGLE_3D[None, None] / 8, padding=1)[:, 0]


def downsample_dense(array):
    return blur_dense(array)[:, ::2, ::2, ::2]


def upsample_dense(array):
    return F.interpolate(array[None], [2 * n - 1 for n in array.shape[1:]], mode="trilinear", align_corners=True)[0]


def assert_matches_dense(sparse, dense, inputs, level):
    """Compare values, and gradients for a random output gradient that is zero in the padding rows, as after a gate."""
    actual, expected = sparse[: len(level.nodes)].cpu(), to_rows(dense, level)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weight = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1))
    gradients = [torch.autograd.grad(each, inputs, weight, retain_graph=True) for each in (actual, expected)]
    assert_close(*gradients, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("depth", range(3))
def test_layers_match_dense_reference(device, float32_small_tiles, depth):
    pyramid = NodePyramid.from_frame(make_field(device), SPACE)
    random = partial(torch.randn, generator=torch.Generator().manual_seed(depth))
    (fine, coarse), mapping = pyramid.levels[depth : depth + 2], pyramid.level_mappings[depth]
    inputs = [
        random(size).to(device).requires_grad_() for size in ((len(fine.gate), 3), (len(coarse.gate), 3), (2, 81))
    ]
    x, y, weight = inputs[0] * fine.gate, inputs[1] * coarse.gate, inputs[2]
    assert_matches_dense(
        network_layers.convolve_features(x, weight, fine), convolve_dense(to_dense(x, fine), weight), inputs[::2], fine
    )
    assert_matches_dense(network_layers.blur_features(x, fine), blur_dense(to_dense(x, fine)), inputs[:1], fine)
    assert_matches_dense(
        network_layers.downsample_features(x, mapping), downsample_dense(to_dense(x, fine)), inputs[:1], coarse
    )
    assert_matches_dense(
        network_layers.upsample_features(y, mapping), upsample_dense(to_dense(y, coarse)), inputs[1:2], fine
    )


def test_feature_sampling_matches_dense_reference(device):
    field = make_field(device)
    level = NodePyramid.from_frame(field, SPACE).levels[0]
    values = torch.randn(len(level.nodes), FEATURE_CHANNELS, generator=torch.Generator().manual_seed(0))
    values = values.to(device).requires_grad_()
    actual = sample_features(level.nodes.to_grid(values), field.cells.positions, field.cells.world_from_index).cpu()
    positions = torch.tensor(field.cells.compute_world_positions() / 2 + BORDER * 8).float()
    expected = (
        sum(twins.sample_trilinear(to_dense(values, level).movedim(0, 3), positions + side) for side in (-0.25, 0.25))
        / 2
    )
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_close(
        *(torch.autograd.grad(each, values, expected.detach())[0] for each in (actual, expected)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("seed", range(4))
def test_gates_are_open_only_above_min_occupancy(device, seed):
    rng = np.random.default_rng(seed)
    space = NetworkSpace(np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.uniform(0.7, 2), 0.6)
    level = NodePyramid.from_frame(make_field(device, tuple(rng.integers(-99, 99, 3))), space).levels[0]
    nodes = twins.make_lattice((41, 41, 41)) - 20
    cell_occupancy = torch.tensor(make_density() / 0.6 / FULL_OCCUPANCY_DENSITY).clamp_max(1)[..., None]
    world = (
        (nodes + torch.tensor(offset)) @ torch.tensor(space.axes) * 2 * space.cell_size for offset in SUBSAMPLE_OFFSETS
    )
    occupancy = sum(twins.sample_trilinear(cell_occupancy, (each + 20).float())[..., 0] for each in world) / 8
    positions = torch.tensor(level.nodes.compute_world_positions() @ space.axes.T / 2 / space.cell_size + 20)
    is_open = torch.zeros(41, 41, 41, dtype=torch.bool)
    is_open[tuple(positions.round().long().T)] = level.gate[: len(level.nodes), 0].cpu() > 0
    assert is_open[occupancy > MIN_OCCUPANCY + 1e-3].all()
    assert not is_open[occupancy < MIN_OCCUPANCY - 1e-3].any()


def test_tiled_network_matches_dense_reference(device, float32_small_tiles, monkeypatch):
    field, network = make_field(device), create_random_network(device)
    tiled, levels = network.predict_edit(field, SPACE, 4), NodePyramid.from_frame(field, SPACE).levels

    def to_padded_rows(array, level):
        return F.pad(to_rows(array, level), (0, 0, 0, len(level.gate) - len(level.nodes))).to(device)

    def find_levels(mapping):
        return next(
            (fine, coarse)
            for fine, coarse in pairwise(levels)
            if len(fine.gate) == len(mapping.parent_indices) and mapping.parent_indices.max() == len(coarse.nodes)
        )

    def downsample_features(x, mapping):
        fine, coarse = find_levels(mapping)
        return to_padded_rows(downsample_dense(to_dense(x, fine)), coarse)

    def upsample_features(x, mapping):
        fine, coarse = find_levels(mapping)
        return to_padded_rows(upsample_dense(to_dense(x, coarse)), fine)

    monkeypatch.setattr(
        shape_network,
        "convolve_features",
        lambda x, w, level: to_padded_rows(convolve_dense(to_dense(x, level), w), level),
    )
    monkeypatch.setattr(
        shape_network, "blur_features", lambda x, level: to_padded_rows(blur_dense(to_dense(x, level)), level)
    )
    monkeypatch.setattr(shape_network, "downsample_features", downsample_features)
    monkeypatch.setattr(shape_network, "upsample_features", upsample_features)
    monkeypatch.setattr(shape_network, "HEAD_CHUNK_SIZE", {"cpu": 10**9, "cuda": 10**9})
    assert tiled.std(0).min() > 0.01
    assert_close(tiled, network.predict_edit(field, SPACE, 4), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_edit_is_independent_of_bounds_and_distant_density(device, float32_small_tiles, seed):
    rng, network, field = np.random.default_rng(seed), create_random_network(device), make_field(device)
    wider = np.pad(make_density(), [(0, 400), (0, 0), (0, 0)])
    wider[-9:, :9, :9] = 1
    other = make_field(device, tuple(rng.integers(-5000, 5000, 3)), wider)
    actual = field.cells.sample_grid(other.cells.to_grid(network.predict_edit(other, SPACE, 4)))
    assert_close(actual, network.predict_edit(field, SPACE, 4), atol=1e-4, rtol=1e-4)


def test_edits_are_bounded_and_independent_of_thread_count():
    cpu, results = torch.device("cpu"), []
    field, network = make_field(cpu, density=np.tile(make_density(), (2, 2, 1))), create_random_network(cpu)
    for parameter in network.state_dict().values():
        parameter *= 3
    for count in (1, 3):
        with threads.use_threads(count):
            results.append(network.predict_edit(field, SPACE, 2.5))
    assert torch.equal(*results)
    assert 2 < results[0][:, :3].norm(dim=1).max() < 2.5001
    assert -2 * np.log(8) - 1e-5 < results[0][:, 3].min() < results[0][:, 3].max() < np.log(8) + 1e-5


def test_density_below_min_occupancy_gets_a_zero_edit(device):
    field = make_field(device, density=make_density() * 1e-6)
    assert not create_random_network(device).predict_edit(field, SPACE, 4).any()
