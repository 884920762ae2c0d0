"""Size limits for input files, and translation of codec exceptions to `CacheError` and `OutputError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.cache import Cache
from vfx_stylize.errors import CacheError, OutputError, StylizeError

BASE_DECOMPRESSED_BYTE_LIMIT = 2**30
"""The decompressed size allowed for a file of any size."""
MAX_COMPRESSION_RATIO = 64
"""The ratio allowed above `BASE_DECOMPRESSED_BYTE_LIMIT`. Simulation data compresses less than tenfold."""


class LimitError(ValueError):
    """A file exceeds a limit. The message is a predicate, to which the caller prepends "it "."""


def check_decompressed_size(decompressed_bytes: int, file_bytes: int) -> None:
    if decompressed_bytes > max(BASE_DECOMPRESSED_BYTE_LIMIT, MAX_COMPRESSION_RATIO * file_bytes):
        raise LimitError(
            f"would unpack to {decompressed_bytes / 2**30:,.1f} GiB or more from {file_bytes:,} bytes, "
            f"past the limit of {MAX_COMPRESSION_RATIO} times a file's size"
        )


def check_grid_editable(cache: Cache, index: int) -> None:
    grid = cache.grids[index]
    if grid.refusal:
        raise CacheError(cache.path, f'grid "{grid.name}" cannot be used, as {grid.refusal}', "Choose another grid")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise any exception in the block as a `CacheError` for `path`.

    Decoders index parsed data without validating each access, and each library raises its own exception types.
    """
    try:
        with np.errstate(all="ignore"):
            yield
    except StylizeError:
        raise
    except LimitError as error:
        raise CacheError(path, f"it {error}", "If the file is valid, split it into smaller files") from error
    except MemoryError as error:
        raise CacheError(path, "it does not fit in memory", "Use more memory or a smaller cache") from error
    except Exception as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise CacheError(path, f"it cannot be opened ({error.strerror})", "Check the path") from error
        detail = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CacheError(path, f"it is damaged or cut short ({detail[:200]})", "Write or copy it again") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Combine `atomic_path` and `translate_encode_errors`."""
    with translate_encode_errors(path), atomic_path(path) as partial_path:
        yield partial_path


@contextmanager
def translate_encode_errors(path: Path) -> Iterator[None]:
    """Raise an `OutputError` for `path` if the data exceeds the format's limits or the available memory."""
    try:
        with np.errstate(all="ignore"):
            yield
    except LimitError as error:
        raise OutputError(path, f"it {error}", "Choose another format, such as .vdb or .h5") from error
    except MemoryError as error:
        raise OutputError(path, "it does not fit in memory", "Use more memory or a smaller cache") from error
    except (ValueError, OverflowError, TypeError, RuntimeError) as error:
        raise OutputError(path, f"this format cannot hold the data ({error})", "Choose another format") from error
