"""The JSON record, stored in each cache that the product writes, of what produced it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from vfx_stylize.caches.cache import Cache
from vfx_stylize.errors import CacheError, NewerFormatError
from vfx_stylize.progress import Report
from vfx_stylize.settings import SPECS, map_paths

FORMAT_VERSION = 1

type CacheWriter = Literal["stylize", "convert", "sample", "write"]


def encode_provenance(settings: Mapping[str, Any], style_hash: str | None, report: Report) -> str:
    """Encode the settings with their measured defaults. Paths are reduced to file names, as caches leave studios."""
    values = {name: value for name, value in settings.items() if SPECS[name].group != "Machine"}
    values |= {name: value for name, value in asdict(report).items() if name in values and value is not None}
    values = map_paths(values, lambda path: Path(path).name) | {"frames": None}
    values = {name: value for name, value in values.items() if value not in (None, ())}
    return _encode({"style_sha256": style_hash, "settings": values})


def encode_marker(writer: CacheWriter, source: Cache | None = None) -> str:
    """Encode the record of a cache that has no settings. The record of a stylized `source` is kept instead."""
    return (
        source.provenance if source and source.provenance and read_provenance(source) else _encode({"writer": writer})
    )


def get_writer(cache: Cache) -> str | None:
    """Return the `CacheWriter` that produced `cache`, or None if it has no record."""
    return _decode(cache.provenance, cache.path).get("writer", "stylize") if cache.provenance else None


def read_provenance(cache: Cache) -> dict[str, Any] | None:
    """Return the record of a stylized cache, or None for any other."""
    return (
        parse_provenance(cache.provenance, cache.path) if cache.provenance and get_writer(cache) == "stylize" else None
    )


def parse_provenance(text: str, path: Path) -> dict[str, Any]:
    record = _decode(text, path)
    if not isinstance(record.get("settings"), dict):
        raise CacheError(path, "its vfx_stylize record is damaged: it has no settings", "Stylize the frame again")
    return record


def _encode(fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "version": version("vfx-stylize"), **fields})


def _decode(text: str, path: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(text))
        NewerFormatError.check(path, "its vfx_stylize record", record["format"], FORMAT_VERSION)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CacheError(path, "its vfx_stylize record is damaged", "Stylize the frame again") from error
    return record
