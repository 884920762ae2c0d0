"""The loss terms other than the Gram loss, with their networks and weights."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import save_file
from torch.testing import assert_close

from vfx_stylize.caches.tensor_file import read_arrays
from vfx_stylize.errors import SettingsError, StyleError
from vfx_stylize.losses import pattern, prompt, terms
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss, compute_gram_matrices
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.losses.pattern import InceptionChannel, PatternLoss
from vfx_stylize.losses.pattern_presets import LAYER_CHANNEL_COUNTS, PATTERN_PRESETS, Pattern, parse_pattern
from vfx_stylize.losses.prompt import (
    ImageEncoder,
    PromptLoss,
    build_patch_grids,
    draw_patches,
    embed_texts,
    tokenise_texts,
)
from vfx_stylize.losses.terms import HistogramLoss, NearestLoss, compute_content_loss, compute_smoothness_loss
from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES
from vfx_stylize.sources.weights import PRETRAINED_MODELS, VGG_FILE_NAME, fetch_weights, load_weights

CPU = torch.device("cpu")
TERM_NAMES = ["nearest", "histogram", "content", "smoothness", "pattern", "prompt"]


@pytest.fixture(scope="module")
def network():
    return FeatureNetwork(load_weights(None), CPU, torch.float32)


@pytest.fixture(scope="module")
def clip_weights():
    return load_weights(None, "clip")


@pytest.fixture(scope="module")
def images():
    """(128, 128, 1) images."""
    images = {name: torch.tensor(BUILTIN_STYLES[name]()) for name in ("swirls", "billows", "strokes")}
    return {name: F.avg_pool2d(image[None], 4).permute(1, 2, 0) for name, image in images.items()}


@pytest.fixture(scope="module")
def get_term(images):
    """A cached factory from a name and a device to the term and the feature network that a solve would use."""
    cache = {}

    def build_term(name, device=CPU):
        if (name, device) not in cache:
            network = FeatureNetwork(load_weights(None), device)
            style = FeatureImage(images["swirls"].to(device), network), torch.ones(128, 128, device=device)
            factories = {
                "gram": lambda: GramLoss(*style),
                "nearest": lambda: NearestLoss(*style),
                "histogram": lambda: HistogramLoss(*style),
                "content": lambda: compute_content_loss,
                "smoothness": lambda: compute_smoothness_loss,
                "pattern": lambda: PatternLoss("net", None, device),
                "prompt": lambda: PromptLoss("roses", None, device),
            }
            cache[name, device] = factories[name](), network
        return cache[name, device]

    return build_term


def make_inputs(network, pixels, mask=None, source=None, seed=0):
    mask = torch.ones_like(pixels[..., 0]) if mask is None else mask
    source = torch.full_like(pixels, 0.5) if source is None else source
    return LossInputs(
        FeatureImage(pixels.detach().requires_grad_(), network), mask, FeatureImage(source, network), seed
    )


def evaluate_term(term, inputs):
    """Return the loss and its gradient, from a new pass of the network."""
    inputs = replace(inputs, image=replace(inputs.image))
    value = term(inputs)
    return value.detach(), torch.autograd.grad(value, inputs.image.pixels)[0]


def optimise_image(term, inputs, steps):
    pixels = inputs.image.pixels.detach().clone().requires_grad_()
    adam = torch.optim.Adam([pixels], 0.03, (0.7, 0.95))
    for step in range(steps):
        pixels.grad = evaluate_term(term, replace(inputs, image=FeatureImage(pixels, inputs.image.network), seed=step))[
            1
        ]
        adam.step()
    return replace(inputs, image=FeatureImage(pixels, inputs.image.network))


def make_ramp_mask(rows, columns):
    return torch.linspace(-0.5, 1.5, columns).clamp(0, 1).expand(rows, columns)


def downsample_mask(mask, level):
    return F.avg_pool2d(mask[None], 2**level).flatten()


def make_chirp():
    """Return the (1, 3, 224, 224) input for which the published networks' outputs below were recorded."""
    y, x = torch.meshgrid(torch.arange(224.0), torch.arange(224.0), indexing="ij")
    return torch.stack([0.5 + 0.4 * torch.sin(x / period + (y / 23) ** 2) for period in (3, 4, 5)])[None]


@pytest.mark.parametrize("name", TERM_NAMES)
@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 43, 3), (37, 15, 1)])
def test_loss_and_gradient_are_finite_and_zero_for_an_empty_mask(get_term, name, shape, device):
    term, network = get_term(name, device)
    noise, mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)), make_ramp_mask(*shape[:2]).to(device)
    for pixels in (noise, 0 * noise):
        value, gradient = evaluate_term(term, make_inputs(network, pixels.to(device), mask))
        assert (value.shape, value.dtype) == ((), torch.float32)
        assert value.isfinite()
        assert gradient.isfinite().all()
    value, gradient = evaluate_term(term, make_inputs(network, noise.to(device), 0 * mask))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", TERM_NAMES)
def test_gradient_depends_on_the_seed_and_not_on_the_global_rng(get_term, images, name):
    before = torch.get_rng_state(), np.random.get_state()
    term, network = get_term(name)
    first, again, other = (
        evaluate_term(term, make_inputs(network, images["billows"][:32, :48], seed=seed))[1] for seed in (1, 1, 2**62)
    )
    assert torch.equal(first, again)
    assert torch.equal(first, other) == (name not in ("pattern", "prompt"))
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_equal(before[1], np.random.get_state())


@pytest.mark.parametrize("name", TERM_NAMES)
def test_gradient_norm_is_comparable_to_the_gram_loss(get_term, images, name):
    (term, network), (gram, _) = get_term(name), get_term("gram")
    soft = F.interpolate(images["billows"][None, None, :16, :16, 0], 96, mode="bilinear")[0].permute(1, 2, 0)
    inputs = optimise_image(gram, make_inputs(network, soft, source=soft), 6)
    assert 0.1 < evaluate_term(term, inputs)[1].norm() / evaluate_term(gram, inputs)[1].norm() < 4


@pytest.mark.parametrize("name", TERM_NAMES)
def test_gradient_is_zero_far_from_the_mask(get_term, images, name):
    (term, network), mask = get_term(name), torch.zeros(32, 256)
    mask[:, :32] = 1
    gradient = evaluate_term(term, make_inputs(network, images["billows"][:32].repeat(1, 2, 1), mask))[1]
    assert gradient[:, :32].any()
    assert not gradient[:, 140:].any()


def test_nearest_loss_matches_brute_force_search(network, images, monkeypatch):
    style, alpha = FeatureImage(images["swirls"][:64], network), (make_ramp_mask(64, 128) > 0.5).float()

    def compute_expected(inputs):
        total = 0
        for level in terms.NEAREST_FEATURE_INDICES:
            rows, weights = inputs.image.features[level].flatten(0, 1), downsample_mask(inputs.mask, level)
            style_rows = style.features[level].flatten(0, 1)[downsample_mask(alpha, level) > 0]
            rows, style_rows = rows - weights @ rows / weights.sum(), style_rows - style_rows.mean(0)
            distances = 1 - F.cosine_similarity(rows[:, None], style_rows[None], dim=2)
            mean_norms = weights @ rows.norm(dim=1) / weights.sum(), style_rows.norm(dim=1).mean()
            contrast = ((mean_norms[0] - mean_norms[1]) / (sum(mean_norms) / 2)) ** 2
            total = total + weights @ distances.amin(1) / weights.sum() + terms.CONTRAST_WEIGHT * contrast
        return total / len(terms.NEAREST_FEATURE_INDICES)

    monkeypatch.setattr(terms, "CHUNK_SIZE", 50)
    term, inputs = NearestLoss(style, alpha), make_inputs(network, images["billows"][:40, :56], make_ramp_mask(40, 56))
    assert_close(evaluate_term(term, inputs), evaluate_term(compute_expected, inputs))
    assert term(make_inputs(network, style.pixels, alpha)).abs() < 1e-5


def test_nearest_loss_bounds_the_style_feature_count(network, images, monkeypatch):
    monkeypatch.setattr(terms, "MAX_FEATURE_COUNT", 100)
    term = NearestLoss(FeatureImage(images["swirls"], network), torch.ones(128, 128))
    assert [len(bank.directions) for bank in term.feature_banks.values()] == [100, 100]
    assert term(make_inputs(network, images["swirls"])) < 0.8 * term(make_inputs(network, images["strokes"]))


@pytest.mark.parametrize(("name", "levels"), [("nearest", [3]), ("histogram", [1, 2, 3])])
def test_optimisation_reduces_the_gram_distance_to_the_style(get_term, images, name, levels):
    """Gram matrices are the independent measure. The nearest loss does not use the shallow layers."""
    (term, network), (gram, _) = get_term(name), get_term("gram")
    start = make_inputs(network, images["strokes"][:48, :48])
    end = optimise_image(term, start, 20)
    assert term(end) < 0.6 * term(start)
    for level in levels:
        before, after = (
            (compute_gram_matrices(inputs.image, inputs.mask)[level] - gram.targets[level]).square().sum()
            for inputs in (start, end)
        )
        assert after < 0.6 * before


def test_histogram_loss_matches_sorting(network, images):
    style, mask = FeatureImage(images["swirls"], network), (make_ramp_mask(128, 128) > 0.5).float()

    def compute_distance(rows, style_rows, level):
        rows, style_rows = (
            values.flatten(0, 1)[downsample_mask(mask, level) > 0].T.contiguous().sort().values
            for values in (rows, style_rows)
        )
        # Equal values, such as a ReLU's zeros, get their mid-rank.
        ranks = sum(torch.searchsorted(rows, rows, side=side) for side in ("left", "right")) // 2
        return (rows - style_rows.gather(1, ranks)).square().mean(), style_rows.square().mean()

    def compute_expected(inputs):
        layer_distances = [
            compute_distance(inputs.image.features[level], style.features[level], level)
            for level in terms.HISTOGRAM_FEATURE_INDICES
        ]
        features = sum(error / power for error, power in layer_distances) / len(layer_distances)
        pixel_distance, _ = compute_distance(inputs.image.pixels, style.pixels, 0)
        return terms.PIXEL_WEIGHT * pixel_distance + terms.FEATURE_WEIGHT * features

    term, inputs = HistogramLoss(style, mask), make_inputs(network, images["strokes"], mask)
    (value, gradient), (expected, expected_gradient) = (
        evaluate_term(term, inputs),
        evaluate_term(compute_expected, inputs),
    )
    assert value.item() == pytest.approx(expected.item(), rel=0.05)
    assert (gradient - expected_gradient).norm() < 0.15 * expected_gradient.norm()
    assert term(make_inputs(network, style.pixels, mask)) < 1e-6


def test_histogram_loss_matches_each_colour_channel_or_luma(network, images, monkeypatch):
    monkeypatch.setattr(terms, "FEATURE_WEIGHT", 0)
    grey, tint = images["swirls"][:32, :32], torch.tensor([1.0, 0.6, 0.2])
    term = HistogramLoss(FeatureImage(grey * tint, network), torch.ones(32, 32))
    for channels, expected in ((3, tint), (1, torch.tensor([0.674]))):
        end = optimise_image(term, make_inputs(network, images["strokes"][:32, :32].repeat(1, 1, channels)), 30)
        assert_close(end.image.pixels.mean((0, 1)), grey.mean() * expected, atol=0.01, rtol=0)


def test_content_loss_is_the_masked_distance_from_the_reference(network, images):
    def compute_expected(inputs):
        squares = (inputs.image.features[3] - inputs.reference.features[3]).square().mean(2).flatten()
        return (
            terms.CONTENT_SCALE
            * (squares * downsample_mask(inputs.mask, 3)).sum()
            / downsample_mask(inputs.mask, 3).sum()
        )

    source = images["swirls"][:40, :56]
    inputs = make_inputs(network, (source + images["strokes"][:40, :56]) / 2, make_ramp_mask(40, 56), source)
    assert_close(evaluate_term(compute_content_loss, inputs), evaluate_term(compute_expected, inputs))
    assert compute_content_loss(make_inputs(network, source, source=source)) == 0
    assert compute_content_loss(optimise_image(compute_content_loss, inputs, 15)) < 0.3 * compute_content_loss(inputs)


def test_smoothness_loss_matches_closed_form_and_preserves_edges(network):
    ramp = (0.03 * torch.arange(12.0) + 0.04 * torch.arange(9.0)[:, None])[..., None]
    expected = terms.SMOOTHNESS_SCALE * (np.hypot(0.05, terms.CHARBONNIER_EPSILON) - terms.CHARBONNIER_EPSILON)
    assert compute_smoothness_loss(make_inputs(network, ramp, make_ramp_mask(9, 12))).item() == pytest.approx(
        expected, rel=1e-4
    )
    edge = (make_ramp_mask(32, 32) > 0.5).float()[..., None]
    noise = 0.05 * torch.randn(edge.shape, generator=torch.Generator().manual_seed(0))
    end = edge + noise
    for _ in range(20):
        end -= 1.5 * evaluate_term(compute_smoothness_loss, make_inputs(network, end))[1]
    assert end[:, :12].std() < 0.4 * noise.std()
    assert (end[:, 16] - end[:, 15]).mean() > 0.9


@pytest.mark.parametrize(
    ("layer", "means"),
    [
        ("Mixed_5b", {3: 1.21567, 100: 0.40539, 200: 0.03574, 250: 0.06751}),
        ("Mixed_6a", {250: 0.70987, 400: 0.59975, 700: 0.85779}),
        ("Mixed_6e", {3: 0.03262, 250: 0.25775, 400: 0.00028, 700: 0.06367}),
    ],
)
def test_inception_matches_recorded_activations(layer, means):
    """The means are from timm 1.0's network, with every layer padded and the first stride 1."""
    weights = load_weights(None, "inception")
    for channel, expected in means.items():
        activation = InceptionChannel(weights, layer, channel, CPU, torch.float32)(make_chirp()[..., :48, :64])
        assert activation.relu().mean().item() == pytest.approx(expected, abs=2e-5)


def test_inception_has_each_last_channel_and_keeps_only_required_convolutions():
    weights = load_weights(None, "inception")
    assert list(LAYER_CHANNEL_COUNTS) == sorted({key.split(".")[0] for key in weights if key.startswith("Mixed")})
    for layer, count in LAYER_CHANNEL_COUNTS.items():
        channel = InceptionChannel(weights, layer, count - 1, CPU)
        assert channel(make_chirp()[..., :8, :8]).isfinite().all()
        required_keys = [key for key in weights if key < layer or key.startswith(f"{layer}.branch_pool")]
        convolution_count = sum(isinstance(module, torch.nn.Conv2d) for module in channel.layers.modules())
        assert convolution_count == sum(key.endswith("conv.weight") for key in required_keys)
        channel.channel_index += 1
        with pytest.raises(IndexError):
            channel(make_chirp()[..., :8, :8])


def test_each_preset_reduces_its_own_loss_most(network, images):
    losses = [PatternLoss(name, None, CPU) for name in PATTERN_PRESETS]
    start = make_inputs(network, 0.5 + 0.1 * (images["billows"][:64, :64] - 0.5))
    results = [replace(optimise_image(loss, start, 10), seed=99) for loss in losses]
    with torch.no_grad():
        gains = torch.tensor([[loss(start) - loss(inputs) for inputs in results] for loss in losses])
    assert gains.argmax(1).tolist() == list(range(len(PATTERN_PRESETS)))
    assert gains.diagonal().min() > 0.1


def test_pattern_gradient_matches_finite_differences(network, images, monkeypatch):
    monkeypatch.setattr(pattern, "select_fastest_dtype", lambda _: torch.float32)
    term, inputs = (
        PatternLoss("beads", None, CPU),
        make_inputs(network, images["billows"][:40, :56], make_ramp_mask(40, 56)),
    )
    gradient = evaluate_term(term, inputs)[1]
    step = 0.01 * gradient / gradient.norm()
    above, below = (term(make_inputs(network, inputs.image.pixels + sign * step, inputs.mask)) for sign in (1, -1))
    assert (above - below).item() == pytest.approx(0.02 * gradient.norm().item(), rel=0.05)


@pytest.mark.parametrize("name", ["pattern", "prompt"])
def test_scale_motifs_is_equivalent_to_resizing_the_image(get_term, images, name):
    (term, network), small = get_term(name), images["billows"][:60, :60]
    large = F.interpolate(small.permute(2, 0, 1)[None], scale_factor=2, mode="bilinear")[0].permute(1, 2, 0)
    expected = F.avg_pool2d(evaluate_term(term, make_inputs(network, large))[1][None, ..., 0], 4).flatten()
    resized, unchanged = (
        F.avg_pool2d(evaluate_term(loss, make_inputs(network, small))[1][None, ..., 0], 2).flatten()
        for loss in (term.scale_motifs(0.5), term)
    )
    assert F.cosine_similarity(resized, expected, dim=0) > 0.7
    assert F.cosine_similarity(unchanged, expected, dim=0) < 0.4


def test_presets_are_documented_and_parse_without_torch():
    assert parse_pattern("Mixed_6b:767") == Pattern("Mixed_6b", 767)
    page = (Path(__file__).parents[1] / "docs/losses.md").read_text()
    for name, preset in PATTERN_PRESETS.items():
        assert parse_pattern(name) == preset
        assert f"| `{name}` | `{preset.layer}:{preset.channel}` | {preset.description} |" in page
    code = "import sys, vfx_stylize.losses.pattern_presets; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "curls"),
        ("curl", "curls"),
        ("Mixed_6b:x", "LAYER:CHANNEL"),
        ("Mixed_7a:1", "Mixed_6e"),
        ("Mixed_5b:256", "0 to 255"),
        ("Mixed_5b:-1", "0 to 255"),
    ],
)
def test_invalid_pattern_error_lists_valid_values(text, hint):
    with pytest.raises(SettingsError, match=f"^pattern: .*{hint}"):
        parse_pattern(text)


def test_clip_matches_recorded_tokens_and_embeddings(clip_weights):
    """The numbers are from open_clip 4.3. The stored weights are float16."""
    texts = tokenise_texts(["a photo of smoke", "Van Gogh's  swirling, 3D fleur-de-lis!", "crème 煙 a_b 19"])
    assert texts[1] == [49406, 2451, 19697, 568, 1220, 26493, 267, 274, 323, 28593, 268, 654, 268, 12749, 256, 49407]
    assert texts[2][1:-1] == [1075, 12138, 614, 163, 227, 503, 320, 318, 321, 272, 280]
    text, image = (
        embed_texts(clip_weights, texts)[0],
        ImageEncoder(clip_weights, 7, CPU, torch.float32)(make_chirp())[0],
    )
    assert text[:5].tolist() == pytest.approx([0.01197, -0.01101, -0.02171, 0.02524, 0.00790], abs=3e-4)
    assert image[:5].tolist() == pytest.approx([-0.00865, -0.00646, 0.00170, -0.01773, 0.00797], abs=3e-4)


def test_prompt_gradient_matches_finite_differences(network, images, monkeypatch):
    monkeypatch.setattr(prompt, "select_fastest_dtype", lambda _: torch.float32)
    term, inputs = PromptLoss("roses", None, CPU), make_inputs(network, images["billows"], source=images["billows"])
    value, gradient = evaluate_term(term, inputs)
    assert value == prompt.LOSS_SCALE
    step = 0.005 * gradient / gradient.norm()
    images = (FeatureImage(inputs.image.pixels.detach() + sign * step, network) for sign in (1, -1))
    above, below = (term(replace(inputs, image=image)) for image in images)
    assert (above - below).item() == pytest.approx(0.01 * gradient.norm().item(), rel=0.05)


def test_prompt_raises_clip_similarity_to_its_text_only(get_term, images, clip_weights):
    term, network = get_term("prompt")
    token_ids = tokenise_texts([f"a photo of {name}" for name in ("roses", "clouds", "fish scales", "smoke")])
    texts = embed_texts(clip_weights, token_ids)
    encoder, start = (
        ImageEncoder(clip_weights, 7, CPU),
        make_inputs(network, images["billows"], source=images["billows"]),
    )
    before, after = (
        encoder(F.interpolate(inputs.image.pixels.detach().permute(2, 0, 1)[None], 224, mode="bilinear"))[0] @ texts.T
        for inputs in (start, optimise_image(term, start, 24))
    )
    # Compare gains: "fish scales" starts 0.08 ahead of "roses", so their ranks cross at about this step count.
    # Measured gains: 0.059 to 0.071 for "roses", at most -0.008 for the rest (3 seeds; float32 and bfloat16).
    gains = after - before
    assert gains[0] > 0.035
    assert gains[1:].max() < 0.015


def test_patch_centres_are_in_the_mask_and_their_count_is_bounded():
    mask = torch.zeros(300, 500)
    mask[20:40, 400:480] = mask[250:270, 10:90] = 1
    for seed in range(5):
        columns, rows = (
            (
                (build_patch_grids(draw_patches(mask, 20, 0)[seed], mask, 4).mean((1, 2)) + 1)
                / 2
                * torch.tensor([500, 300])
            )
            .long()
            .T
        )
        assert mask[rows, columns].all()
        assert (rows < 150).sum() == (rows > 150).sum() == 10
    assert len(draw_patches(torch.ones(1000, 1000), 20, 0)[0]) == prompt.MAX_PATCH_COUNT


@pytest.mark.parametrize(("text", "cause"), [(" ", "empty"), ("rose " * 80, "longer"), ("Smoke", "away from")])
def test_invalid_prompt_raises_settings_error(text, cause):
    with pytest.raises(SettingsError, match=f"^prompt: .*{cause}"):
        PromptLoss(text, None, CPU)


@pytest.mark.parametrize("name", ["inception", "clip"])
def test_fetched_weights_are_trimmed_and_load_offline(name, tmp_path, monkeypatch):
    weights, model = load_weights(None, name), PRETRAINED_MODELS[name]
    save_file(weights | {"fc.weight": np.zeros(9, np.float32)}, tmp_path / model.checkpoint_name)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: str(tmp_path / file))
    file = fetch_weights(tmp_path / "studio", name)
    assert list(file.parent.iterdir()) == [file]
    with file.open("rb") as stream:
        assert b"fc.weight" not in stream.read(100_000).replace(b"c_fc", b"")

    (tmp_path / model.checkpoint_name).unlink()
    monkeypatch.setenv("VFX_STYLIZE_WEIGHTS", str(file.parent))
    loaded = load_weights(None, name)
    assert loaded.keys() == weights.keys()
    assert all(loaded[key].tobytes() == array.tobytes() for key, array in weights.items())
    file.unlink()


def test_missing_foreign_or_newer_weights_raise_errors(tmp_path):
    with pytest.raises(StyleError, match=r"CLIP's weights are not there.*--network clip"):
        PromptLoss("roses", str(tmp_path), CPU)
    save_file(load_weights(None), tmp_path / PRETRAINED_MODELS["inception"].file_name)
    with pytest.raises(StyleError, match=r"another network's.*--network inception"):
        PatternLoss("net", str(tmp_path), CPU)
    save_file(load_weights(None), tmp_path / VGG_FILE_NAME, {"version": "2"})
    with pytest.raises(StyleError, match="has format 2"):
        load_weights(str(tmp_path))
    with pytest.raises(SettingsError, match="vgg, inception, clip"):
        fetch_weights(tmp_path, "resnet")


def test_foreign_weights_are_refused_from_the_header_or_by_shape(tmp_path, monkeypatch):
    weights, loaded_names = load_weights(None), []

    def record_read(*arguments):
        arrays, metadata = read_arrays(*arguments)
        loaded_names.extend(arrays)
        return arrays, metadata

    monkeypatch.setattr("vfx_stylize.sources.weights.read_arrays", record_read)
    save_file({"features.0.weight": weights["features.0.weight"]}, tmp_path / VGG_FILE_NAME)
    with pytest.raises(StyleError, match="another network's"):
        load_weights(str(tmp_path))
    assert not loaded_names
    save_file(weights | {"features.0.bias": np.zeros(3, np.float32)}, tmp_path / VGG_FILE_NAME)
    with pytest.raises(StyleError, match="another network's"):
        load_weights(str(tmp_path))


def test_clip_weights_with_a_stored_vocabulary_load(clip_weights, tmp_path):
    path = tmp_path / PRETRAINED_MODELS["clip"].file_name
    save_file(clip_weights | {"merges.txt": np.zeros(9, np.uint8)}, path, {"version": "1"})
    assert load_weights(str(tmp_path), "clip").keys() == clip_weights.keys()
    path.unlink()


@pytest.mark.parametrize(("term_class", "text"), [(PatternLoss, "sparks"), (PromptLoss, "roses")])
def test_building_a_bfloat16_term_preserves_the_global_rng(term_class, text, images, monkeypatch):
    monkeypatch.setattr(f"{term_class.__module__}.select_fastest_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(prompt, "TOKEN_GRID_SIZE", 1)  # Emulated bfloat16 is slow.
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    term = term_class(text, None, CPU)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert python_state == random.getstate()
    _, gradient = evaluate_term(term, make_inputs(None, images["billows"][:16, :16]))
    assert 0 < gradient.norm() < torch.inf


def test_importing_the_objective_imports_neither_timm_nor_open_clip():
    code = "import sys, vfx_stylize.losses.objective; sys.exit('timm' in sys.modules or 'open_clip' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
