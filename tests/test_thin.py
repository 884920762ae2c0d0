"""The low-rank feature network, and Gram matrices summed over tiles."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import twins
from vfx_stylize.kernels.threads import use_threads
from vfx_stylize.losses import gram
from vfx_stylize.losses.feature_network import FeatureNetwork, LowRankFactors
from vfx_stylize.losses.gram import CORRECTION_INTERVAL_STEPS, GramLoss, compute_gram_matrices
from vfx_stylize.losses.inputs import MAX_TILE_PIXELS, TILE_HALO, FeatureImage, LossInputs, TileLayout, compute_tiles
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.weights import load_weights

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def low_rank():
    return FeatureNetwork(load_weights(None), CPU, torch.float32, low_rank=True)


def load_style_pixels(name, width=128):
    return torch.tensor(Style.from_path_or_name(name).resize_to_width(width)[0])


def make_diagonal_mask(side, half_width):
    line = torch.arange(side)
    return ((line[:, None] - line).abs() < half_width).float()


def evaluate_term(term, pixels, network, mask, term_state=None):
    image = FeatureImage(pixels := pixels.clone().requires_grad_(), network, TileLayout(mask > 0))
    loss = term(LossInputs(image, mask, image, term_state={} if term_state is None else term_state))
    return loss.detach(), torch.autograd.grad(loss, pixels)[0]


def test_full_rank_factorisation_equals_the_convolution():
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 4, 3, 3), (5,), (1, 2, 9, 11), (2, 4), (9, 9)
    weight, bias, x, reconstruction, basis = (torch.randn(shape, generator=generator) for shape in shapes)
    kept, basis = torch.tensor([0, 2, 3]), torch.linalg.qr(basis).Q
    (first, second), kept_bias = LowRankFactors(basis, basis.T, kept).factorise_weights(weight, bias, reconstruction)
    actual = torch.conv2d(torch.conv2d(x, first, padding=(1, 0)), second, kept_bias, padding=(0, 1))
    expected = torch.conv2d(torch.einsum("nkhw,kc->nchw", x, reconstruction), weight, bias, padding=1)[:, kept]
    assert_close(actual, expected, atol=1e-4, rtol=0)


def test_corrected_low_rank_loss_is_exact_and_its_gradient_is_aligned(low_rank):
    style, pixels = load_style_pixels("swirls"), load_style_pixels("cells")
    mask = torch.ones(pixels.shape[:2])
    term = GramLoss(FeatureImage(style, low_rank), torch.ones(style.shape[:2]))
    actual, gradient = evaluate_term(term, pixels, low_rank, mask)
    expected, expected_gradient = evaluate_term(term, pixels, low_rank.full_network, mask)
    assert_close(actual, expected, rtol=1e-3, atol=0)
    assert torch.cosine_similarity(gradient.flatten(), expected_gradient.flatten(), 0) > 0.6


def test_low_rank_correction_is_refreshed_at_its_interval(low_rank):
    style, first, later = (load_style_pixels(name, 48)[:32] for name in ("swirls", "cells", "facets"))
    mask, term_state = torch.ones(32, 48), {}
    term = GramLoss(FeatureImage(style, low_rank), mask)
    evaluate_term(term, first, low_rank, mask, term_state)
    steps = range(CORRECTION_INTERVAL_STEPS)
    losses = [float(evaluate_term(term, later, low_rank, mask, term_state)[0]) for _ in steps]
    expected = pytest.approx(float(evaluate_term(term, later, low_rank.full_network, mask)[0]), rel=1e-4)
    assert [loss == expected for loss in losses] == [False] * (CORRECTION_INTERVAL_STEPS - 1) + [True]


@pytest.mark.parametrize(("remaining_view_count", "is_measured"), [(0, False), (CORRECTION_INTERVAL_STEPS, True)])
def test_low_rank_correction_is_not_refreshed_for_the_last_views(low_rank, remaining_view_count, is_measured):
    style, image = (FeatureImage(load_style_pixels(name, 48)[:32], low_rank) for name in ("swirls", "cells"))
    mask, stale_targets = torch.ones(32, 48), torch.zeros(sum(count**2 for count in (64, 128, 256, 512)))
    term = GramLoss(style, mask)
    term_state = {term: (CORRECTION_INTERVAL_STEPS, stale_targets)}
    term(LossInputs(image, mask, image, 0, term_state, remaining_view_count))
    assert (term_state[term][1] is not stale_targets) == is_measured


@pytest.mark.parametrize("max_retained_pixels", [1 << 20, 1], ids=["retained", "deferred"])
def test_tiled_gram_matrices_and_gradient_match_the_reference_network(low_rank, max_retained_pixels, monkeypatch):
    monkeypatch.setitem(gram.MAX_RETAINED_PIXELS, "cpu", max_retained_pixels)
    pixels, mask = load_style_pixels("swirls", 256)[:200, :200, 0].requires_grad_(), make_diagonal_mask(200, 30)
    image = FeatureImage(pixels[..., None], low_rank.full_network, TileLayout(mask > 0))
    actual_grams = compute_gram_matrices(image, mask)
    expected_grams = twins.compute_gram_matrices(load_weights(None), pixels, mask)
    assert len(image.tiles) > 1
    for actual, expected in zip(actual_grams, expected_grams, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()
    asymmetric_gradients = [matrix.detach().tril() / matrix.detach().square().sum() for matrix in expected_grams]
    actual, expected = (
        torch.autograd.grad(grams, pixels, asymmetric_gradients)[0] for grams in (actual_grams, expected_grams)
    )
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_tiled_gradient_is_bitwise_independent_of_thread_count():
    network, style = FeatureNetwork(load_weights(None), CPU, low_rank=True), load_style_pixels("swirls", 64)
    pixels, gradients = load_style_pixels("cells", 256)[:192], []
    for thread_count in (1, 2, 5):
        with use_threads(thread_count):
            term = GramLoss(FeatureImage(style, network), torch.ones(style.shape[:2]))
            gradients.append(evaluate_term(term, pixels, network, torch.ones(192, 256))[1])
    assert torch.equal(gradients[0], gradients[1])
    assert torch.equal(gradients[0], gradients[2])


@given(st.integers(0, 999), st.integers(1, 120), st.integers(1, 120), st.integers(0, 5))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_tiles_partition_any_mask(seed, rows, columns, patch_count):
    rng, mask = np.random.default_rng(seed), torch.zeros(8 * rows, 8 * columns)
    for top, left, height, width in rng.integers(0, [*mask.shape] * 2, (patch_count, 4)):
        mask[top : top + height, left : left + width] = rng.random()
    total = torch.zeros_like(mask)
    for tile in compute_tiles(mask, TILE_HALO):
        total[tile.window] += tile.crop_mask(mask)
        assert mask[tile.interior].numel() <= MAX_TILE_PIXELS["cpu"]
    assert torch.equal(total, mask)


def test_tile_area_is_linear_in_the_length_of_a_diagonal_mask():
    masks = make_diagonal_mask(1024, 30), make_diagonal_mask(4096, 30)
    short, long = (sum(mask[tile.window].numel() for tile in compute_tiles(mask, TILE_HALO)) for mask in masks)
    assert long < 4.5 * short


@pytest.mark.parametrize("is_low_rank", [False, True])
def test_features_and_gradients_do_not_depend_on_the_thread_count(is_low_rank):
    network = FeatureNetwork(load_weights(None), torch.device("cpu"), torch.float32, low_rank=is_low_rank)
    for size in [(24, 24), (32, 48), (112, 64)]:
        pixels, results = torch.rand(*size, 1, generator=torch.Generator().manual_seed(0), requires_grad=True), []
        for thread_count in (1, 2, 3):
            with use_threads(thread_count):
                features = network(pixels)
                results.append([*features, *torch.autograd.grad(features, pixels, features)])
        assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))
