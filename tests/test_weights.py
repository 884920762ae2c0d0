"""Pretrained weights are pinned by revision, verified by hash, and named in NOTICE."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from vfx_stylize import StyleError, fetch_weights
from vfx_stylize.sources.weights import PRETRAINED_MODELS, VGG_FILE_NAME, load_weights

ROOT = Path(__file__).parents[1]


@pytest.fixture
def altered_path(tmp_path):
    """VGG-16's weights with one value changed by one ULP."""
    weights = load_weights(None)
    bias = weights["features.17.bias"].copy()
    bias[-1] = np.nextafter(bias[-1], np.float32(np.inf))
    save_file(weights | {"features.17.bias": bias}, tmp_path / VGG_FILE_NAME)
    return tmp_path / VGG_FILE_NAME


def test_stored_weights_with_other_values_are_refused(altered_path):
    with pytest.raises(StyleError, match=r"SHA-256.*Delete it"):
        load_weights(str(altered_path.parent))


def test_download_requests_the_pinned_revision_and_stores_no_other_values(altered_path, tmp_path, monkeypatch):
    revisions = []

    def download_checkpoint(*_, revision, local_dir):
        revisions.append(revision)
        return str(altered_path)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, revision: revisions.append(revision))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_checkpoint)
    with pytest.raises(StyleError, match="SHA-256"):
        fetch_weights(tmp_path / "studio")
    assert revisions == [PRETRAINED_MODELS["vgg"].revision] * 2
    assert not list((tmp_path / "studio").iterdir())


def test_notice_names_every_downloaded_and_shipped_network():
    notice = (ROOT / "NOTICE").read_text()
    for model in PRETRAINED_MODELS.values():
        assert f"{model.repository}\n    Revision {model.revision}" in notice
    patterns = [line for line in notice.splitlines() if line.endswith(".safetensors")]
    listed_paths = {path for pattern in patterns for path in ROOT.glob(pattern)}
    assert listed_paths == set(ROOT.glob("vfx_stylize/**/*.safetensors"))
