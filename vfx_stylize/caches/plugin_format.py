"""The `Cache` adapter for file formats that plug-ins register."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from vfx_stylize import plugins
from vfx_stylize.caches import conversion
from vfx_stylize.caches.cache import Cache, CacheContents
from vfx_stylize.caches.conversion import FileFormat, GridChanges
from vfx_stylize.caches.frame import build_points, contents_to_fields, describe_volume
from vfx_stylize.caches.guards import write_atomically
from vfx_stylize.errors import CacheError, OutputError
from vfx_stylize.fields.points import Points
from vfx_stylize.fields.volume import Volume

PLUGIN_FORMAT = FileFormat(
    name="plug-in",
    writer="plugin_format:write_plugin_format",
    supports_grids=True,
    supports_points=True,
    supports_groups=False,
)


class PluginCache(Cache):
    format = PLUGIN_FORMAT.name

    def __init__(self, path: Path) -> None:
        plugin = plugins.find_format_plugin(path)
        assert plugin
        self.path, fields = path, dict(plugin.functions[0](path))
        volumes: dict[str, Volume] = {
            name: fields.pop(name) for name, field in fields.copy().items() if isinstance(field, Volume)
        }
        self._volumes = list(volumes.values())
        self._points = build_points({name: np.asarray(field) for name, field in fields.items()}, path)
        if fields and self._points is None:
            cause = f"its plug-in returned {next(iter(fields))!r}, which is neither a Volume nor accompanied by 'P'"
            raise CacheError(path, cause, "Have it return Volume.from_dense(array, voxel_size=...)")
        self.grids = tuple(describe_volume(name, volume) for name, volume in volumes.items())
        with suppress(OSError, ValueError):
            digest, provenance = _get_provenance_path(path).read_text().split("\n", 1)
            self.provenance = provenance if digest == _hash_file(path) else None

    def read_volume(self, index: int) -> Volume:
        return self._volumes[index]

    def read_stored_points(self) -> Points | None:
        return self._points

    def list_unconvertible_data(self) -> list[str]:
        return []

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        changes = GridChanges.from_volumes(self, path, volumes, added)
        write_plugin_format(path, conversion.collect_contents(self, PLUGIN_FORMAT, changes, provenance))


def write_plugin_format(path: Path, contents: CacheContents) -> None:
    plugin, fields, points = plugins.find_format_plugin(path), contents_to_fields(contents), contents.points
    assert plugin
    field_count = len(contents.grids) + (1 + len(points.attributes) if points else 0)
    if len(fields) < field_count or (points and points.string_attributes):
        cause = "a plug-in's format supports neither text attributes nor duplicate field names"
        raise OutputError(path, cause, "Choose .bgeo.sc or .h5")
    with write_atomically(path) as partial_path:
        plugin.functions[1](partial_path, fields)
        digest = _hash_file(partial_path)
    if contents.provenance:
        with write_atomically(_get_provenance_path(path)) as partial_path:
            partial_path.write_text(f"{digest}\n{contents.provenance}")


def _get_provenance_path(path: Path) -> Path:
    """Return the sidecar path for the file's SHA-256 and provenance. Plug-in formats have no field for them."""
    return path.parent / ".vfx-stylize" / f"{path.name}.record"


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
