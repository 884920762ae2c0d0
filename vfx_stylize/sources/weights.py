"""Pretrained weights: downloaded at a pinned revision, trimmed to the tensors in use, and verified at every load."""

import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.tensor_file import TensorFileError, read_arrays, write_arrays
from vfx_stylize.errors import DiskError, MachineError, SettingsError, StyleError

VGG_FILE_NAME = "vgg16-to-conv4_1.safetensors"
WEIGHTS_DIRECTORY_VARIABLE = "VFX_STYLIZE_WEIGHTS"
FORMAT_VERSION = "1"
VGG_LAYER_CHANNELS = {
    0: (3, 64),
    2: (64, 64),
    5: (64, 128),
    7: (128, 128),
    10: (128, 256),
    12: (256, 256),
    14: (256, 256),
    17: (256, 512),
}
"""Input and output channel counts, by the layer's index in VGG-16's `features`."""

type NetworkName = Literal["vgg", "inception", "clip"]
type Weights = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class PretrainedModel:
    title: str
    repository: str
    revision: str
    checkpoint_name: str = "model.safetensors"
    tensor_name_pattern: str
    """A regular expression for the names of the tensors that are used."""
    tensor_count: int
    sha256: str
    """The hash of those tensors' names, shapes and values as `dtype`. Trimming a checkpoint does not change it."""
    dtype: type[np.floating[Any]] = np.float32
    file_name: str


PRETRAINED_MODELS: dict[NetworkName, PretrainedModel] = {
    "vgg": PretrainedModel(
        title="VGG-16",
        repository="timm/vgg16.tv_in1k",
        revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        tensor_name_pattern=rf"features\.({'|'.join(map(str, VGG_LAYER_CHANNELS))})\.(weight|bias)",
        tensor_count=16,
        sha256="704a77fda4fdd54a1d0909a58d993728408c8112f30cebf90846e567187b1ba4",
        file_name=VGG_FILE_NAME,
    ),
    "inception": PretrainedModel(
        title="Inception v3",
        repository="timm/inception_v3.tv_in1k",
        revision="393d84cc85c467d8fbc0dc81a65c04e87a32572c",
        tensor_name_pattern=r"(Conv2d|Mixed_[56]).*\.(weight|bias|running_mean|running_var)",
        tensor_count=350,
        sha256="083f3a668da3b83a88311500f1955a71f243f11dca26424abb114cb45070f3f2",
        file_name="inception3-to-mixed_6e.safetensors",
    ),
    "clip": PretrainedModel(
        title="CLIP",
        repository="timm/vit_base_patch32_clip_224.openai",
        revision="a6f597a30f7b82c51704746581f9a4e41421e878",
        checkpoint_name="open_clip_model.safetensors",
        tensor_name_pattern=r"(visual|transformer|ln_final|token_embedding)\..*|positional_embedding|text_projection",
        tensor_count=301,
        sha256="387ad741eb21faa1d9d1b451988605c841056e3f6703cce10cd551e510694a4a",
        dtype=np.float16,
        file_name="clip-vit-b32.safetensors",
    ),
}


def fetch_weights(directory: str | os.PathLike[str], network: NetworkName = "vgg") -> Path:
    """Download the weights of `network` into `directory`, or validate them if they exist, and return their path."""
    if network not in PRETRAINED_MODELS:
        raise SettingsError("network", f"there is no network {network!r}", f"Use one of {', '.join(PRETRAINED_MODELS)}")
    path = Path(directory) / PRETRAINED_MODELS[network].file_name
    if path.exists():
        _read_weights(path, network)
    else:
        _download_weights(path, network)
    return path


def get_weights_path(directory: str | None, network: NetworkName) -> tuple[Path, bool]:
    """Return the file that `load_weights` reads, and whether it is in the user cache."""
    directory = directory or os.environ.get(WEIGHTS_DIRECTORY_VARIABLE)
    return Path(directory or user_cache_path("vfx-stylize")) / PRETRAINED_MODELS[network].file_name, not directory


def load_weights(directory: str | None, network: NetworkName = "vgg") -> Weights:
    """Read the weights from `directory`, the environment's directory or the user cache. Only the cache downloads."""
    model, (path, is_cached) = PRETRAINED_MODELS[network], get_weights_path(directory, network)
    if not path.is_file():
        if not is_cached:
            raise StyleError(path, f"{model.title}'s weights are not there", _format_offline_remedy(network))
        try:
            _download_weights(path, network)
        except DiskError as error:
            raise MachineError(path, f"the weights cache {error.cause}", _format_offline_remedy(network)) from error
    return _read_weights(path, network)


def _download_weights(path: Path, network: NetworkName) -> None:
    model = PRETRAINED_MODELS[network]
    metadata = {"version": FORMAT_VERSION, "source": model.repository, "revision": model.revision}
    # A full checkpoint is several times the size of the tensors in use, so it is not left in the hub's cache.
    # `atomic_path` creates the directory and reports an OSError from the temporary directory as a DiskError.
    with atomic_path(path) as partial, tempfile.TemporaryDirectory(prefix=".download-", dir=path.parent) as directory:
        write_arrays(partial, _read_weights(_fetch_checkpoint(network, directory), network), metadata)


def _fetch_checkpoint(network: NetworkName, download_directory: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    model = PRETRAINED_MODELS[network]
    cached_path = try_to_load_from_cache(model.repository, model.checkpoint_name, revision=model.revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        file_name, revision = model.checkpoint_name, model.revision
        return Path(hf_hub_download(model.repository, file_name, revision=revision, local_dir=download_directory))
    except Exception as error:  # The hub raises its HTTP client's exceptions as well as its own.
        cause = f"could not be downloaded from huggingface.co ({type(error).__name__})"
        raise StyleError(model.repository, cause, _format_offline_remedy(network)) from error


def _read_weights(path: Path, network: NetworkName) -> Weights:
    model, remedy = PRETRAINED_MODELS[network], f"Delete it and run `{_format_fetch_command(network)}` on its directory"
    is_used, stored_names = re.compile(model.tensor_name_pattern).fullmatch, list[str]()
    try:
        # `append` selects no array, so another network's file is normally refused from its header alone.
        _, metadata = read_arrays(path, stored_names.append)
        if (version := metadata.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise StyleError(path, f"has format {version}, and this release reads format {FORMAT_VERSION}", remedy)
        has_expected_count = len(list(filter(is_used, stored_names))) == model.tensor_count
        arrays = read_arrays(path, is_used)[0] if has_expected_count else {}
    except TensorFileError as error:
        raise StyleError(path, f"does not hold {model.title}'s weights ({error})", remedy) from error
    if not has_expected_count:
        raise StyleError(path, "holds another network's weights", remedy)
    weights = {name: array.astype(model.dtype, copy=False) for name, array in arrays.items()}
    if (digest := _hash_weights(weights)) != model.sha256:
        cause = f"is damaged, or holds another network's weights (SHA-256 {digest[:12]}; expected {model.sha256[:12]})"
        raise StyleError(path, cause, remedy)
    return weights


def _hash_weights(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(f"{name}{list(weights[name].shape)}".encode())
        digest.update(weights[name].data)
    return digest.hexdigest()


def _format_fetch_command(network: NetworkName) -> str:
    return "vfx-stylize fetch-weights" + ("" if network == "vgg" else f" --network {network}")


def _format_offline_remedy(network: NetworkName) -> str:
    return (
        f"Run `{_format_fetch_command(network)} DIRECTORY` on a machine with internet access, "
        f"and pass that directory with --weights or {WEIGHTS_DIRECTORY_VARIABLE}"
    )
