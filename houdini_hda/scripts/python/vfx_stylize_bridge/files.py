"""Frame patterns, atomic writes and file checksums."""

import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

_PROBE_FRAME = 98765


@dataclass(frozen=True)
class FramePattern:
    prefix: str
    width: int = 0
    """The zero-padded width of the frame number, or 0 for a path with no frame number."""
    suffix: str = ""

    @classmethod
    def from_samples(cls, eval_at_frame: Callable[[float], str]) -> "FramePattern":
        """Infer the pattern from a path parameter's values at two frames, so that any expression is supported."""
        first, probed = eval_at_frame(1), eval_at_frame(_PROBE_FRAME)
        if first == probed:
            return cls(first)
        prefix, separator, suffix = probed.rpartition(str(_PROBE_FRAME))
        pattern = cls(prefix, max(1, len(first) - len(prefix) - len(suffix)), suffix)
        if not separator or pattern.format_name(1) != first or "/" in suffix.replace("\\", "/"):
            raise ValueError("only the frame number may change, and only in the file's name. Use $F4")
        return pattern

    @property
    def text(self) -> str:
        """The pattern in printf syntax, which the library accepts."""
        return f"{self.prefix}%0{self.width}d{self.suffix}" if self.width else self.prefix

    def format_name(self, frame: int) -> str:
        return f"{self.prefix}{frame:0{self.width}d}{self.suffix}" if self.width else self.prefix

    def get_path(self, frame: int) -> Path:
        return Path(self.format_name(frame))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the same extensions, and rename it to `path` if the block succeeds."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content), "utf-8")


def get_mtime(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return None


def compute_checksum(text: str) -> int | None:
    """Return the CRC-32 of the file at `text`, or None if `text` is not the path of a file."""
    return _compute_checksum(text, get_mtime(Path(text))) if os.path.isfile(text) else None  # noqa: PTH113


@lru_cache(64)
def _compute_checksum(path: str, mtime: int | None) -> int:
    return zlib.crc32(Path(path).read_bytes())
