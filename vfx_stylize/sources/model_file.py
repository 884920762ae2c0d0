"""A trained model as one safetensors file, with its format version, style and settings inside."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vfx_stylize.caches.tensor_file import NamedArrays, TensorFileError, read_arrays, read_metadata, write_arrays
from vfx_stylize.errors import NewerFormatError, SettingsError, StyleError
from vfx_stylize.settings import Settings, is_file_name
from vfx_stylize.training_settings import TrainingSettings, split_options

FORMAT_VERSION = 2
METADATA_KEY = "vfx_stylize.shape_network"
"""The only metadata entry, because safetensors writes several entries in no fixed order."""
BUILTIN_MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "shape"
MODEL_SUFFIX = ".safetensors"
STYLE_IMAGE_KEY = "style"
"""The name of the tensor that holds a thumbnail of the style image."""
STYLE_WIDTH_CELLS = 128
"""The width of the style image, in network cells."""
VERSION_1_OPTIONS = {"motifs": 0, "width": 32}
UNPREFIXED_WEIGHTS = ("stem.", "down.", "up.", "widen.", "narrow.", "last.", "head_weights.")
"""Version 1 held only a U-net. Its weights now have the prefix "shape."."""
MODEL_REMEDY = "Give a file made by `vfx-stylize train`"


class NewerModelError(NewerFormatError, StyleError):
    """Every failure to load a model is a `StyleError`."""


def list_builtin_model_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUILTIN_MODEL_DIRECTORY.glob(f"*{MODEL_SUFFIX}"))}


def write_model(path: Path, arrays: NamedArrays, metadata: Mapping[str, Any]) -> None:
    """`metadata` holds the "options" of `train`, and any other provenance."""
    write_arrays(path, arrays, {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **metadata}, sort_keys=True)})


@dataclass(frozen=True)
class ModelFile:
    """A model's header. Opening it reads no weights and does not import PyTorch."""

    path: Path
    metadata: dict[str, Any]
    training_settings: TrainingSettings
    settings: Settings

    @classmethod
    def from_path_or_name(cls, file_or_name: str) -> Self:
        """`file_or_name` is a path if it has a suffix, and otherwise the name of a built-in model."""
        files = list_builtin_model_files()
        path = Path(file_or_name).expanduser() if is_file_name(file_or_name) else files.get(file_or_name)
        if path is None or not path.is_file():
            raise StyleError(file_or_name, "there is no such model", f"{MODEL_REMEDY}, or one of {', '.join(files)}")
        return cls.from_path(path)

    @classmethod
    def from_path(cls, path: Path) -> Self:
        try:
            metadata = dict(json.loads(read_metadata(path)[METADATA_KEY]))
            NewerModelError.check(path, "this model", metadata["format"], FORMAT_VERSION)
            options = (VERSION_1_OPTIONS if metadata["format"] == 1 else {}) | dict(metadata["options"])
            if not (options["width"] or options["motifs"]):
                raise ValueError("width and motifs are both 0")
            return cls(path, metadata, *split_options(options))
        except (TensorFileError, SettingsError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise StyleError(path, "it is damaged, or is no model", MODEL_REMEDY) from error

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def read_arrays(self) -> NamedArrays:
        try:
            arrays = read_arrays(self.path)[0]
        except TensorFileError as error:
            raise StyleError(self.path, "it is damaged", MODEL_REMEDY) from error
        return {f"shape.{name}" if name.startswith(UNPREFIXED_WEIGHTS) else name: each for name, each in arrays.items()}
