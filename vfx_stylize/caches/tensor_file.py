"""Safetensors files, which hold named arrays and text metadata, and no code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vfx_stylize.caches.atomic import atomic_path

type NamedArrays = Mapping[str, NDArray[Any]]


class TensorFileError(ValueError):
    """The file is missing, damaged or holds a type that NumPy lacks."""


def read_metadata(path: Path) -> dict[str, str]:
    """Read only the header."""
    with _open_file(path) as file:
        return dict(file.metadata() or {})


def read_arrays(
    path: Path, is_selected: Callable[[str], object] = lambda _: True
) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """Return the arrays whose names pass `is_selected`, and the metadata from the same open file."""
    with _open_file(path) as file:
        return {name: file.get_tensor(name) for name in filter(is_selected, file.keys())}, dict(file.metadata() or {})


def write_arrays(path: Path, arrays: NamedArrays, metadata: Mapping[str, str]) -> None:
    contiguous = {name: np.require(array, None, "C") for name, array in arrays.items()}
    with atomic_path(path) as partial_path:
        partial_path.write_bytes(save(contiguous, dict(metadata)))


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError, TypeError, AttributeError) as error:
        raise TensorFileError(str(error)) from error
