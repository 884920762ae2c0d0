"""Open a cache in the format detected from its content, and save it in the format of the output's extension.

Codec modules are imported lazily, to keep the command's start-up fast.
"""

import filecmp
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from vfx_stylize import plugins
from vfx_stylize.caches import conversion
from vfx_stylize.caches.cache import Cache, CacheContents
from vfx_stylize.caches.conversion import FileFormat, GridChanges, reject_added_grids
from vfx_stylize.caches.guards import translate_encode_errors, translate_read_errors
from vfx_stylize.caches.plugin_format import PLUGIN_FORMAT
from vfx_stylize.caches.sequence import FramePattern
from vfx_stylize.caches.unsupported import EXPORT_REMEDY, reject_contained_format, reject_unsupported_format
from vfx_stylize.errors import CacheError, OutputError, StylizeError
from vfx_stylize.fields.volume import Volume

VDB = FileFormat(
    name="VDB",
    writer="vdb.writer:write_contents",
    supports_grids=True,
    supports_points=True,
    supports_double_positions=False,
    supports_up_axis=True,
)
HOUDINI = FileFormat(
    name="Houdini geometry", writer="houdini.cache:write_houdini", supports_grids=True, supports_points=True
)
CLASSIC_BGEO = FileFormat(
    name="classic BGEO",
    writer="houdini.classic:write_classic",
    supports_points=True,
    supports_groups=False,
    supports_double_positions=False,
    supports_64_bit_attributes=False,
)
HDF5 = FileFormat(
    name="HDF5", writer="hdf5:write_hdf5", supports_grids=True, supports_points=True, supports_up_axis=True
)
NPZ = FileFormat(
    name="npz", writer="npz:write_npz", supports_grids=True, supports_active_masks=False, supports_up_axis=True
)
USD = FileFormat(
    name="USD",
    writer="usd.cache:write_usd",
    supports_points=True,
    supports_double_positions=False,
    supports_up_axis=True,
    merger="usd.samples:merge_frames",
)
ALEMBIC = FileFormat(
    name="Alembic",
    writer="alembic.cache:write_alembic",
    supports_points=True,
    supports_triangles=True,
    supports_double_positions=False,
    supports_64_bit_attributes=False,
    merger="alembic.samples:merge_frames",
)
BOBJ = FileFormat(name="Blender mesh", writer="bobj:write_bobj", supports_points=True, supports_up_axis=True)

FORMATS_BY_EXTENSION: dict[str, tuple[FileFormat, ...]] = {
    ".vdb": (VDB,),
    **dict.fromkeys([".bgeo.sc", ".bgeosc", ".geo", ".geo.sc", ".geosc", ".geo.gz", ".geogz"], (HOUDINI,)),
    **dict.fromkeys([".bgeo", ".bgeo.gz", ".bgeogz"], (HOUDINI, CLASSIC_BGEO)),
    **dict.fromkeys([".bhclassic", ".bhclassic.gz"], (CLASSIC_BGEO,)),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], (HDF5,)),
    ".npz": (NPZ,),
    ".bobj.gz": (BOBJ,),
    **dict.fromkeys([".usd", ".usda", ".usdc"], (USD,)),
    ".abc": (ALEMBIC,),
}
"""A new file uses the first format of its extension."""

_COMPRESSION_MAGICS = (b"\x1f\x8b", b"scf1")
_USD_MAGIC, _ALEMBIC_MAGIC = rb"#usda|PXR-USDC", rb"Ogawa"
_OPTIONAL_MODULES = {
    "pxr": ("USD", "usd-core"),
    "alembic3d": ("Alembic", "alembic3d"),
    "imath": ("Alembic", "alembic3d"),
}
"""The format that needs each, and the package that has it."""
_GEOMETRY_READERS = {
    rb"\x7f(NSJb|bJSN)|(\xef\xbb\xbf)?\s*\[": "houdini.cache:HoudiniCache",
    rb"BgeoV": "houdini.classic:ClassicCache",
}
_READERS = {
    rb" BDV": "vdb:VdbCache",
    **_GEOMETRY_READERS,
    rb"PK\x03\x04|PK\x05\x06": "npz:NpzCache",
    _USD_MAGIC: "usd.cache:UsdCache",
    _ALEMBIC_MAGIC: "alembic.cache:AlembicCache",
    # HDF5 allows a user block before the signature.
    rb"(?s)(|.{512}|.{1024}|.{2048})\x89HDF": "hdf5:Hdf5Cache",
}


def open_cache(path: str | PathLike[str], *, time: float | None = None) -> Cache:
    """Open `path` in the format detected from its content. `time` selects a USD or Alembic sample."""
    path = Path(path)
    with translate_read_errors(path):
        name = _detect_reader(path)
        reader = _import_codec(name, path, CacheError)
        cache: Cache = reader(path, time) if name.startswith(("usd", "alembic")) else reader(path)
    return cache


def save_cache(
    cache: Cache,
    path: str | PathLike[str],
    volumes: Mapping[int, Volume],
    provenance: str | None = None,
    added: Mapping[str, Volume] = {},
    *,
    up_axis: Literal["y", "z"] | None = None,
) -> None:
    """Write `cache` in the format of the extension of `path`, replacing the grids at the indices in `volumes`.

    Each grid in `added` replaces all grids with its name. Saving in the same format is lossless; otherwise
    `list_conversion_losses` lists the dropped data. A new USD file must state an up axis: `up_axis`, or else the
    cache's, or else y.
    """
    path = Path(path)
    _reject_input_path(path, cache.path, cache.referenced_paths)
    if _is_same_format(cache, path):
        cache.save(path, volumes, provenance, added)
    else:
        target = _get_output_formats(path)[0]
        if not target.supports_grids:
            reject_added_grids(path, target.name, added)
        list_conversion_losses(cache, path, added)
        changes = GridChanges.from_volumes(cache, path, volumes, added)
        contents = conversion.collect_contents(cache, target, changes, provenance)
        write_cache(path, replace(contents, up_axis=up_axis) if up_axis and target is USD else contents)


def detect_sampled_format(path: Path) -> FileFormat | None:
    """Return the format of `path` if it is one with time samples, without importing its library."""
    with translate_read_errors(path), path.open("rb") as file:
        prefix = b"" if plugins.find_format_plugin(path) else file.read(8)
    return USD if re.match(_USD_MAGIC, prefix) else ALEMBIC if re.match(_ALEMBIC_MAGIC, prefix) else None


def list_referenced_files(path: Path, *, skips_outputs: bool = False) -> set[Path]:
    """Return the real paths of the other files of a USD stage. `skips_outputs` omits those that this product wrote.

    There are none for another format, or for an unreadable file, whose error is left to its reader.
    """
    with suppress(CacheError), translate_read_errors(path):
        if detect_sampled_format(path) is USD:
            return set(_import_codec("usd.dependencies:list_file_dependencies", path, CacheError)(path, skips_outputs))
    return set()


def get_sampled_output_format(output: str | PathLike[str]) -> FileFormat | None:
    """Return the format of `output` if that names one file, in a format that holds several frames."""
    pattern = FramePattern(output)
    formats = FORMATS_BY_EXTENSION.get(Path(pattern.name).suffix.lower(), ())
    if pattern.is_sequence or not formats or not formats[0].merger:
        return None
    return None if plugins.find_format_plugin(pattern.canonical_path) else formats[0]


def can_hold_samples(output: str | PathLike[str]) -> bool:
    return get_sampled_output_format(output) is not None


def get_frame_file_name(output: str | PathLike[str], number: int) -> str:
    """Return the name of the file that holds frame `number` until `merge_frames` writes `output`."""
    return f"{number}.{'abc' if get_sampled_output_format(output) is ALEMBIC else 'usdc'}"


def merge_frames(
    path: Path, frames: Mapping[int, Path], source: Path | None, fps: float, edits_meshes: bool = False
) -> None:
    """Write the files `frames` as the time samples of `path`. `source` is the one file they all came from.

    `edits_meshes` means that its meshes are taken from `frames`, instead of its particles.
    """
    target = _get_output_formats(path)[0]
    if source:
        _reject_input_path(path, source, list_referenced_files(source))
    source = source if source and detect_sampled_format(source) is target else None
    _import_codec(str(target.merger), path, OutputError)(path, frames, source, fps, edits_meshes)


def is_same_output(path: Path, other: Path) -> bool:
    """Return whether two files are equal, apart from USD's units and up axis, which earlier releases left out."""
    if _get_output_formats(path) == (USD,):
        return bool(_import_codec("usd.layers:has_same_prims", path, OutputError)(path, other))
    return filecmp.cmp(path, other, shallow=False)


def list_conversion_losses(cache: Cache, path: str | PathLike[str], added: Collection[str] = ()) -> list[str]:
    """Return messages on the data that `save_cache` would drop. Raise `OutputError` if it would drop everything.

    `added` holds the names of the grids that the save adds.
    """
    path = Path(path)
    if _is_same_format(cache, path):
        return []
    target = _get_output_formats(path)[0]
    _import_codec(target.writer, path, OutputError)
    messages, drops_everything = conversion.describe_losses(cache, target, added)
    if drops_everything:
        cause = f"it can hold nothing of {cache.path.name}. {' '.join(messages).rstrip('.')}"
        raise OutputError(path, cause, "Choose another extension, such as the input's own")
    return messages


def write_cache(path: str | PathLike[str], contents: CacheContents) -> None:
    """Write `contents` to a new file in the format of the extension of `path`."""
    path = Path(path)
    target = _get_output_formats(path)[0]
    if (contents.grids and not target.supports_grids) or (contents.points is not None and not target.supports_points):
        cause = f"{target.name} files take only {'grids' if target.supports_grids else 'points'}"
        raise OutputError(path, cause, "Choose .bgeo.sc or .h5, which hold both")
    write = _import_codec(target.writer, path, OutputError)
    with translate_encode_errors(path):
        write(path, contents)


def _reject_input_path(path: Path, source: Path, referenced_paths: Collection[Path]) -> None:
    real_path, remedy = Path(os.path.realpath(path)), "Choose another name or directory"
    if real_path == Path(os.path.realpath(source)):
        raise OutputError(path, "it is the input, which is never changed", remedy)
    if real_path in referenced_paths:
        raise OutputError(path, f"it is a layer of the input {source.name}, which is never changed", remedy)


def _import_codec(name: str, path: Path, error_type: type[StylizeError]) -> Any:
    try:
        return resolve_name(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        if error.name not in _OPTIONAL_MODULES:
            raise
        format_name, package = _OPTIONAL_MODULES[error.name]
        raise error_type(path, f"{format_name} support is not installed", f"Run pip install {package}") from error


def _detect_reader(path: Path) -> str:
    if path.is_dir():
        raise CacheError(path, "it is a directory", "Name a cache file or a sequence inside it")
    if not path.is_file():
        raise CacheError(path, "there is no such file", "Check the path and the frame number")
    with path.open("rb") as file:
        prefix = file.read(4096)
    if plugins.find_format_plugin(path):
        return "plugin_format:PluginCache"
    if not prefix:
        raise CacheError(path, "the file is empty", "Write or copy it again")
    reject_contained_format(path, prefix)
    is_compressed = prefix.startswith(_COMPRESSION_MAGICS)
    if is_compressed and path.name.lower().endswith(".bobj.gz"):  # It has no signature.
        return "bobj:BobjCache"
    if is_compressed:
        prefix = _import_codec("houdini.container:read_decompressed_prefix", path, CacheError)(path)
    for pattern, reader in (_GEOMETRY_READERS if is_compressed else _READERS).items():
        if re.match(pattern, prefix):
            return reader
    reject_unsupported_format(path, prefix)
    if is_compressed:
        raise CacheError(path, "it is compressed, and holds no Houdini geometry", "Decompress it first")
    raise CacheError(path, f"it is in no known cache format (it starts with {prefix[:8]!r})", EXPORT_REMEDY)


def _get_output_formats(path: Path) -> tuple[FileFormat, ...]:
    if plugins.find_format_plugin(path):
        return (PLUGIN_FORMAT,)
    for extension, formats in FORMATS_BY_EXTENSION.items():
        if path.name.lower().endswith(extension):
            return formats
    raise OutputError(path, "its extension names no format", f"End it with one of {', '.join(FORMATS_BY_EXTENSION)}")


def _is_same_format(cache: Cache, path: Path) -> bool:
    return any(cache.format.startswith(candidate.name) for candidate in _get_output_formats(path))
