"""The colour network: its blurs against a dense reference, and the invariants of the shipped weights."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from scipy import ndimage
from torch.testing import assert_close

import twins
from vfx_stylize import Volume
from vfx_stylize.errors import StyleError
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.threads import use_threads
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.methods import colour_network
from vfx_stylize.methods.colour_features import (
    BLUR_LEVEL_COUNT,
    BLUR_SIGMAS,
    SMOOTHING_PASSES,
    BlurPyramid,
    ColourStatistics,
    DensityFeatures,
)
from vfx_stylize.methods.colour_network import (
    COLOUR_WEIGHTS_PATH,
    create_colouriser,
    load_colour_network,
    write_colour_network,
)
from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style
from vfx_stylize.sources.weights import load_weights
from volume_fixtures import BOX, EXTINCTION, SHAPE, STYLE_SIZE, make_density, make_velocity

CPU = torch.device("cpu")
load_style = cache(Style.from_path_or_name)


def make_field(density, margin=0, device=CPU, **transform):
    return DensityField.from_volumes([Volume.from_dense(density, **transform)], 0, margin, device)


def make_style(rgb, alpha=1.0):
    alpha = np.broadcast_to(np.float32(alpha), rgb.shape[:2]).copy()
    rgb = (rgb * alpha[..., None]).astype(np.float32)
    return Style(rgb @ np.array(LUMA_WEIGHTS, np.float32), alpha, rgb)


@cache
def get_colouriser(style="swirls", size=STYLE_SIZE, extinction=EXTINCTION, seed=0, device=CPU):
    style = load_style(style) if isinstance(style, str) else style
    return create_colouriser(style, style_size=size, extinction=extinction, seed=seed, device=device)


def compute_colours(density, colourise=None, margin=0, first_index=(0, 0, 0), **transform):
    """Return dense (X, Y, Z, 3) colours, which are zero outside the cells."""
    field = make_field(density, margin, first_index=first_index, **transform)
    box = first_index, tuple(np.add(first_index, density.shape) - 1)
    return field.cells.to_volume((colourise or get_colouriser())(field)).to_dense(box)


def render_colours(density, colours, axis=2):
    """Return the unpremultiplied image along `axis`, and its coverage mask."""
    depth = EXTINCTION * density
    weights = -np.expm1(-depth) * np.exp(depth - depth.cumsum(axis))
    opacity = weights.sum(axis)
    return (weights[..., None] * colours).sum(axis) / opacity[..., None].clip(1e-6), opacity > 0.2


def blur_dense(grid, level):
    line = torch.tensor([1, 3, 3, 1]) / 8
    kernel = torch.einsum("i,j,k->ijk", line, line, line)[None, None]
    grid = F.conv3d(grid, kernel, stride=2, padding=1)
    for _ in range(0 if level else SMOOTHING_PASSES):
        grid = (2 * grid + sum(grid.roll(shift, axis) for shift in (-1, 1) for axis in (2, 3, 4))) / 8
    return F.conv_transpose3d(blur_dense(grid, level - 1) if level else grid, 8 * kernel, stride=2, padding=1)


def test_blurs_match_dense_reference_in_values_and_gradients(device):
    rng = np.random.default_rng(0)
    mask = np.pad(rng.random((9, 6, 7)) < 0.6, ((28, 27), (29, 29), (27, 30)))
    cells = make_field(mask, device=device).cells
    indices = tuple(torch.tensor(cells.compute_world_positions().round()).long().T)
    values, output_gradient = torch.tensor(rng.normal(size=(2, len(cells), 3, 1)), dtype=torch.float32, device=device)
    levels = (0, 1, 1)
    actual = BlurPyramid.from_cells(cells).blur_values(values.requires_grad_(), levels)
    grids = [torch.zeros(mask.shape).index_put(indices, each[:, 0].cpu())[None, None] for each in values.unbind(1)]
    expected = torch.stack([blur_dense(*each)[0, 0][indices] for each in zip(grids, levels, strict=True)], 1)[..., None]
    assert_close(actual.cpu(), expected)
    assert_close(
        torch.autograd.grad(actual, values, output_gradient),
        torch.autograd.grad(expected, values, output_gradient.cpu()),
    )


def test_blur_levels_have_their_stated_sigmas():
    cells = make_field(np.ones((128, 1, 1))).cells
    offsets = cells.positions[:, 0] - 64
    blurs = BlurPyramid.from_cells(cells).blur_values(
        (offsets == 0).float()[:, None, None].expand(-1, BLUR_LEVEL_COUNT, 1), range(BLUR_LEVEL_COUNT)
    )
    weights = blurs[..., 0] / blurs[..., 0].sum(0)
    assert (offsets.square() @ weights).sqrt().tolist() == pytest.approx(BLUR_SIGMAS, rel=0.12)


def test_normalisation_is_weighted_by_density():
    density = np.where(make_density() > 0.1, make_density(), 1e-6)
    features, rng = DensityFeatures.from_frame(make_field(density)), np.random.default_rng(0)
    values, thick = (
        torch.tensor(rng.normal(size=(len(features.cells), BLUR_LEVEL_COUNT, 3))).float(),
        features.density > 0.01,
    )
    hazy = torch.where(thick[:, None, None], 7 * values + 3, 20)
    assert_close(features.normalise_bands(hazy)[thick], features.normalise_bands(values)[thick], atol=0.02, rtol=0)
    white = features.whiten_values(values[:, 0] @ torch.tensor([[2.0, 1, -1], [0, 1, 2], [0, 0, 3]]))
    assert_close(white.T.cov(aweights=features.density), torch.eye(3), atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["swirls", "flames", "facets"])
def test_palette_matches_style_histogram(name):
    pixels = torch.tensor(load_style(name).resize_to_width(96, colour=True)[0]).flatten(0, 1)
    codes = torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0))
    colours = ColourStatistics.from_style(load_style(name), 96, CPU).look_up_colours(codes)
    quantiles = torch.linspace(0.1, 0.9, 9)
    assert (colours.quantile(quantiles, 0) - pixels.quantile(quantiles, 0)).abs().mean() < 0.03


@pytest.mark.parametrize("name", ["swirls", "flames", "petals"])
def test_colour_statistics_match_the_style_along_every_axis(name):
    colours, expected = compute_colours(make_density(), get_colouriser(name)), load_style(name).rgb.reshape(-1, 3)
    for axis in range(3):
        pixels, covered = render_colours(make_density(), colours, axis)
        assert np.abs(pixels[covered].mean(0) - expected.mean(0)).max() < 0.13
        assert 0.35 < np.linalg.norm(pixels[covered].std(0)) / np.linalg.norm(expected.std(0)) < 1.3


def test_colour_is_not_a_function_of_density():
    density = make_density()
    tone = (compute_colours(density) @ LUMA_WEIGHTS)[density > 0.1]
    density_bins = np.array_split(tone[np.argsort(density[density > 0.1])], 32)
    assert np.mean([part.var() for part in density_bins]) > 0.6 * tone.var()


def test_finer_style_gives_finer_colour_detail():
    def measure_detail(width):
        noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(96, 96)), width)
        style = make_style((0.5 + 0.1 * noise / noise.std())[..., None] * np.ones(3))
        pixels, covered = render_colours(make_density(), compute_colours(make_density(), get_colouriser(style)))
        return ndimage.laplace(pixels[..., 0])[ndimage.binary_erosion(covered)].std() / pixels[covered].std()

    assert measure_detail(0.7) > 1.5 * measure_detail(8)


def test_constant_grey_and_masked_styles_add_no_hues():
    rng, density = np.random.default_rng(0), make_density()
    half = np.arange(32)[:, None] < 16
    masked = make_style(np.where(half[..., None], (0.8, 0.4, 0.1), rng.random((32, 32, 3))), half)
    for style in (make_style(np.full((8, 8, 3), (0.8, 0.4, 0.1))), masked):
        assert np.abs(compute_colours(density, get_colouriser(style, 32))[density > 0] - (0.8, 0.4, 0.1)).max() < 0.02
    grey = compute_colours(density, get_colouriser(make_style(rng.random((96, 96, 1)) * np.ones(3))))[density > 0]
    assert np.ptp(grey, axis=1).max() < 0.01 < grey.std()


@pytest.mark.parametrize("first_index", [(1, -3, 6), (-1003, 5, 20_001)])
def test_colours_are_independent_of_index_space(first_index):
    centred, moved = np.eye(4), np.eye(4)
    centred[:3, 3], moved[:3, 3] = 0.5, 0.5 - np.array(first_index)
    actual = compute_colours(make_density(), first_index=first_index, world_from_index=moved)
    assert np.abs(actual - compute_colours(make_density(), world_from_index=centred)).max() < 2e-3


def test_colours_follow_translation_relative_to_the_lattice():
    density = make_density()
    static = render_colours(density, compute_colours(density))
    moved, _ = render_colours(density, compute_colours(density, first_index=(1, 3, 5)))
    assert (moved - static[0])[static[1]].std() < 0.15 * static[0][static[1]].std(0).mean()


@cache
def measure_rotation_errors():
    """Return the differences from the previous frame's colours, advected and static, relative to the contrast."""
    before, after = (compute_colours(make_density(frame), margin=2) for frame in (0, 1))
    advected = twins.sample_trilinear(
        torch.tensor(before), twins.make_lattice(SHAPE) - torch.tensor(make_velocity())
    ).numpy()
    pixels, covered = render_colours(make_density(1), after)
    contrast = pixels[covered].std(0).mean()
    return [
        (pixels - render_colours(make_density(1), each)[0])[covered].std() / contrast for each in (advected, before)
    ]


def test_colours_follow_rotation():
    advected_error, static_error = measure_rotation_errors()
    assert advected_error < static_error


def test_rotation_error_is_under_half_the_contrast():
    assert measure_rotation_errors()[0] < 0.5


def test_distant_density_changes_no_colour_and_stays_sparse():
    volumes = [Volume.from_dense(make_density()), Volume.from_dense(50 * make_density(5), first_index=(10**5,) * 3)]
    parts = (np.concatenate([getattr(volume, name) for volume in volumes]) for name in ("origins", "values", "active"))
    field = DensityField.from_volumes([Volume(*parts, np.eye(4))], 0, 0, CPU)
    actual = field.cells.to_volume(get_colouriser()(field)).to_dense(BOX)
    assert np.abs(actual - compute_colours(make_density())).max() < 2e-3


def test_colours_are_independent_of_units():
    colourise = get_colouriser(size=STYLE_SIZE / 100, extinction=EXTINCTION * 1e8)
    rescaled = compute_colours(make_density() * 1e-6, colourise, voxel_size=0.01)
    assert np.abs(rescaled - compute_colours(make_density())).max() < 2e-3


def test_margin_extrapolates_colour_and_changes_no_occupied_cell():
    density = make_density()
    unpadded, padded = compute_colours(density), compute_colours(density, margin=6)
    assert np.array_equal(unpadded[density > 0], padded[density > 0])
    border = ndimage.binary_dilation(density > 0) & (density == 0)
    nearest = unpadded[tuple(ndimage.distance_transform_edt(density == 0, return_indices=True)[1])]
    assert (
        np.abs(padded - nearest)[border].mean() < 0.7 * np.abs(unpadded[density > 0].mean(0) - nearest)[border].mean()
    )


def test_result_depends_on_seed_but_not_on_threads_or_global_rng(monkeypatch):
    monkeypatch.setattr(colour_network, "CHUNK_SIZE", 1000)
    field, state, actual = make_field(make_density(), 2), torch.get_rng_state(), []
    for threads, seed in ((1, 0), (3, 0), (1, 1)):
        with use_threads(threads):
            actual.append(get_colouriser.__wrapped__(seed=seed)(field))
    assert torch.equal(actual[0], actual[1])
    assert (actual[0] - actual[2]).abs().mean() > 0.02
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("seed", range(6))
def test_colours_are_in_range_for_any_density(seed, device):
    rng = np.random.default_rng(seed)
    shape = (1, 1, 1) if seed == 0 else rng.integers(1, 24, 3)
    density = 10 ** rng.uniform(-30, 10, shape) * (rng.random(shape) < (1, 0, 0.01, 0.3, 0.9, 1)[seed])
    field = make_field(density, seed, device)
    colours = get_colouriser(size=(1, 96)[seed % 2], device=device)(field)
    assert colours.shape == (len(field.cells), 3)
    assert ((colours >= 0) & (colours <= 1)).all()


def test_empty_field_gets_the_mean_colour():
    cells = make_field(np.ones((2, 2, 2))).cells
    actual = get_colouriser()(DensityField(cells, torch.zeros(len(cells))))
    assert np.abs(actual.numpy() - load_style("swirls").rgb.mean((0, 1))).max() < 0.01


def test_weights_are_small_and_round_trip_and_invalid_files_are_rejected(tmp_path):
    assert COLOUR_WEIGHTS_PATH.stat().st_size < 3e6
    write_colour_network(tmp_path / "copy", load_colour_network(COLOUR_WEIGHTS_PATH, CPU))
    assert (tmp_path / "copy").read_bytes() == COLOUR_WEIGHTS_PATH.read_bytes()
    (tmp_path / "truncated").write_bytes(COLOUR_WEIGHTS_PATH.read_bytes()[:999])
    save_file({"a": torch.zeros(1)}, tmp_path / "newer", {"format": "vfx-stylize colour network 99"})
    for name, cause in (("truncated", "damaged"), ("absent", "missing"), ("newer", "network 99")):
        with pytest.raises(StyleError, match=cause):
            load_colour_network(tmp_path / name, CPU)


def test_training_lowers_its_losses(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tools")
    import train_colour

    before, after = (DensityFeatures.from_frame(make_field(make_density(frame)[::2, ::2, ::2])) for frame in (0, 1))
    pair = train_colour.FramePair(before, after, after.cells.positions, 1.0)
    features = FeatureNetwork(load_weights(None), CPU)
    network, targets = train_colour.create_initial_network(), [train_colour.build_target(0, features)]

    def compute_loss():
        losses = train_colour.iter_losses(network, pair, 4 * targets, features, True, np.random.default_rng(1))
        return sum(train_colour.LOSS_WEIGHTS[name] * value.item() for name, value in losses)

    initial_loss = compute_loss()
    train_colour.train_network(network, [pair], targets, features, 20)
    assert compute_loss() < initial_loss - 0.1
