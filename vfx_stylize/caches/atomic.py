"""Atomic file writes: write to a temporary file, then rename it."""

import os
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vfx_stylize.errors import DiskError


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the directory and last suffix of `path`, and rename it on success."""
    partial_path = path.with_name(f"{_get_partial_prefix(path)}{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial_path
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise DiskError(path, cause, "Choose a writable directory with free space") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def remove_partial_files(paths: Iterable[Path]) -> None:
    """Delete the temporary files of `paths` that killed writers left. A concurrent writer of one of `paths` fails."""
    prefixes = {(path.parent, _get_partial_prefix(path)) for path in paths}
    for directory in {path for path, _ in prefixes}:
        for partial_path in directory.glob(".partial-*"):
            if (directory, partial_path.name[: partial_path.name.rindex("-") + 1]) in prefixes:
                with suppress(OSError):
                    partial_path.unlink()


def _get_partial_prefix(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"
