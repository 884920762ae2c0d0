"""The feature network, the Gram loss, the weights and the styles."""

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file
from torch.testing import assert_close

import twins
import vfx_stylize
from vfx_stylize import StyleError
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss, compute_gram_matrices
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.weights import VGG_FILE_NAME, load_weights


@pytest.fixture(scope="module")
def weights():
    return load_weights(None)


def crop_style(name, rows=40, columns=56):
    return torch.tensor(Style.from_path_or_name(name).resize_to_width(128)[0][:rows, :columns, 0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.2)])
def test_gram_matrices_and_gradient_match_the_reference_network(weights, dtype, tolerance, device):
    pixels, mask = crop_style("swirls").requires_grad_(), (crop_style("cells") > 0.3).float()
    image = FeatureImage(pixels.to(device)[..., None], FeatureNetwork(weights, device, dtype))
    actual_grams = [gram.cpu() for gram in compute_gram_matrices(image, mask.to(device))]
    expected_grams = twins.compute_gram_matrices(weights, pixels, mask)
    for actual, expected in zip(actual_grams, expected_grams, strict=True):
        assert (actual - expected).norm() < tolerance / 5 * expected.norm()
    asymmetric_gradients = [gram.detach().tril() / gram.detach().square().sum() for gram in expected_grams]
    actual, expected = (
        torch.autograd.grad(grams, pixels, asymmetric_gradients)[0] for grams in (actual_grams, expected_grams)
    )
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_gram_loss_is_zero_on_the_style_and_ignores_unmasked_pixels(weights):
    style = crop_style("swirls", 64, 128)
    network = FeatureNetwork(weights, torch.device("cpu"), torch.float32)
    term = GramLoss(FeatureImage(style[..., None], network), torch.ones_like(style))

    def compute_loss(pixels, mask):
        return term(LossInputs(image := FeatureImage(pixels[..., None], network), mask, image))

    assert compute_loss(style, torch.ones_like(style)) == 0
    mask, modified = torch.zeros_like(style), style.clone()
    mask[:, :32], modified[:, 90:] = 1, 0
    assert_close(compute_loss(modified, mask), compute_loss(style, mask))
    assert compute_loss(crop_style("facets", 64, 128), mask) > 3 * compute_loss(style, mask)


def test_fetched_weights_are_trimmed_and_load_offline(weights, tmp_path, monkeypatch):
    checkpoint_path = tmp_path / "model.safetensors"
    save_file(weights | {"classifier": np.zeros(5_000_000, np.float32)}, checkpoint_path)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(checkpoint_path))
    weights_path = vfx_stylize.fetch_weights(tmp_path / "new" / "directory")
    assert [path.name for path in weights_path.parent.iterdir()] == [VGG_FILE_NAME]
    assert weights_path.stat().st_size < 12e6

    checkpoint_path.unlink()
    monkeypatch.setenv("VFX_STYLIZE_WEIGHTS", str(weights_path.parent))
    assert vfx_stylize.fetch_weights(weights_path.parent) == weights_path
    assert all(np.array_equal(array, weights[name]) for name, array in load_weights(None).items())


def test_failed_download_raises_and_leaves_no_files(tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(StyleError, match=r"could not be downloaded.*fetch-weights"):
        vfx_stylize.fetch_weights(tmp_path)
    assert not list(tmp_path.iterdir())


def test_missing_or_corrupt_weights_raise_errors(tmp_path):
    with pytest.raises(StyleError, match="not there"):
        load_weights(str(tmp_path))
    (tmp_path / VGG_FILE_NAME).write_bytes(b"half a download")
    with pytest.raises(StyleError, match="Delete it"):
        load_weights(str(tmp_path))


def test_builtin_styles_are_distinct_and_deterministic():
    styles = {name: Style.from_path_or_name(name) for name in vfx_stylize.builtin_styles()}
    assert len({style.digest for style in styles.values()}) == len(styles) >= 6
    for name, style in styles.items():
        assert 0 <= style.grey.min() < style.grey.max() <= 1
        assert style.grey.std() > 0.06
        assert Style.from_path_or_name(name).digest == style.digest


def test_colour_of_transparent_pixels_is_ignored(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    pixels[..., 3] = np.arange(32) // 16 * 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    pixels[:, :16, :3] = 200
    Image.fromarray(pixels).save(tmp_path / "b.png")
    first, second = (Style.from_path_or_name(str(tmp_path / name)) for name in ("a.png", "b.png"))
    assert first.digest == second.digest
    assert first.resize_to_width(64)[1].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2)])
def test_resized_height_is_bounded_for_any_aspect_ratio(shape):
    grey, _ = Style(np.ones(shape, np.float32), np.ones(shape, np.float32), None).resize_to_width(64)
    assert 8 <= grey.shape[0] <= 256


def test_unknown_style_error_lists_builtin_styles():
    with pytest.raises(StyleError, match=r"swirlz.*swirls"):
        Style.from_path_or_name("swirlz")
