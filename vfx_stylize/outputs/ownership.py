"""The one rule for what a job may replace: never its own inputs, and by default only the product's own output."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from vfx_stylize.caches.formats import open_cache
from vfx_stylize.errors import NewerFormatError, OutputError, StylizeError
from vfx_stylize.outputs.provenance import CacheWriter, get_writer


@dataclass(frozen=True)
class OutputKind:
    """The existing files that one writer may replace."""

    description: str
    """Completes "it exists and is not ..."."""
    matches: Callable[[Path], bool]
    """May raise a `StylizeError` or an `OSError`, which counts as no match."""
    remedy: str = "Choose another name, or give --overwrite to replace it"


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], kind: OutputKind | None) -> None:
    """Refuse an output that is one of `inputs`, cannot be written, or is an existing file that is not of `kind`.

    `kind` is None for --overwrite, which never extends to `inputs`. An empty file holds nothing, and is replaceable.
    """
    input_paths = {_get_inode(path): path for path in inputs if os.path.isfile(path)}  # noqa: PTH113 (never raises)
    existing_files = {}
    for output in outputs:
        # Resolving detects "new/../input.vdb" even before the directory "new" exists.
        resolved = Path(os.path.realpath(output))
        nearest = next(path for path in (resolved, *resolved.parents) if os.path.exists(path))  # noqa: PTH110
        if nearest == resolved:
            if original := input_paths.get(_get_inode(resolved)):
                cause = f"it would overwrite the input {original}"
                raise OutputError(output, cause, "Choose another name or directory")
            if not resolved.is_file():
                raise OutputError(output, "it is a directory or a device", "Name a file, such as 'out/smoke.####.vdb'")
            existing_files[output], nearest = resolved, resolved.parent
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OutputError(output, f"{nearest} is not a writable directory", "Choose another directory")
    for output, resolved in existing_files.items():
        if kind and resolved.stat().st_size and not _matches(kind, output):
            raise OutputError(output, f"it exists and is not {kind.description}", kind.remedy)


def get_cache_kind(writer: CacheWriter) -> OutputKind:
    """Every writer may replace stylized and converted caches. Only `sample` and `write` may replace their own.

    Their output is source data, which swapped arguments must not destroy.
    """

    def matches(path: Path) -> bool:
        cache = open_cache(path)
        if previous_writer := get_writer(cache):
            return previous_writer in ("stylize", "convert", writer)
        # In format version 1, only stylized caches need to have a record.
        return (cache.has_own_signature and writer != "stylize") or (cache.format.startswith("VDB") and not cache.grids)

    prefix = {"sample": "a sample, or ", "write": "a file from `write`, or "}.get(writer, "")
    return OutputKind(f"{prefix}a cache that vfx-stylize stylized or converted", matches)


def _matches(kind: OutputKind, path: Path) -> bool:
    try:
        return kind.matches(path)
    except NewerFormatError:
        raise
    except StylizeError, OSError:
        return False


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
