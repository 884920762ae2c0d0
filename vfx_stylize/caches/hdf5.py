"""HDF5 files: our layout of sparse grids and particles, and dense 3D datasets from other programs."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import h5py
import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches import dense
from vfx_stylize.caches.cache import PROVENANCE_KEY, Cache, CacheContents, GridInfo
from vfx_stylize.caches.conversion import GridChanges
from vfx_stylize.caches.guards import (
    check_decompressed_size,
    check_grid_editable,
    translate_encode_errors,
    translate_read_errors,
    write_atomically,
)
from vfx_stylize.errors import CacheError, NewerFormatError
from vfx_stylize.fields.points import POSITION, Points, StringAttribute
from vfx_stylize.fields.volume import BRICK_SHAPE, BRICK_SIZE, IndexBox, Volume

LAYOUT_VERSION = 1
_VERSION_KEY = f"{PROVENANCE_KEY}_format"
_COMPRESSION_OPTIONS = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
_CHUNK_BYTES = 2**20
_CHUNK_CACHE_BYTES = 2**28
"""Holds the chunks that one slab of a dense grid intersects, so that each is decompressed once."""


class Hdf5Cache(Cache):
    """Keeps no file open between calls."""

    format = "HDF5"

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_file() as file:
            self._file_bytes = path.stat().st_size
            datasets = self._list_datasets(file)
            metadata = _read_metadata(file)
            self.has_own_signature = _VERSION_KEY in metadata
            NewerFormatError.check(path, "its layout", metadata.get(_VERSION_KEY, LAYOUT_VERSION), LAYOUT_VERSION)
            self.provenance = str(metadata.get(PROVENANCE_KEY, "")) or None
            self.up_axis = metadata["up_axis"] if metadata.get("up_axis") in ("y", "z") else None
            self._has_points = self.has_own_signature and "points" in file
            sparse_paths, foreign_paths = [], datasets
            if self.has_own_signature:
                sparse_paths = [f"grids/{key}" for key in sorted(file.get("grids", []), key=int)]
                foreign_paths = [name for name in datasets if not name.startswith(("grids/", "points/"))]
            self._grid_paths = sparse_paths + [
                name for name in foreign_paths if dense.is_grid_array(file[name].shape, file[name].dtype)
            ]
            self._other_entries = [name for name in foreign_paths if name not in self._grid_paths]
            self._other_entries += [
                f"@{key}" for key in metadata if key not in (_VERSION_KEY, PROVENANCE_KEY, "up_axis")
            ]
            self.grids = tuple(self._describe_grid(file[hdf5_path]) for hdf5_path in self._grid_paths)

    def read_volume(self, index: int) -> Volume:
        check_grid_editable(self, index)
        with self._open_file() as file:
            node, grid = file[self._grid_paths[index]], self.grids[index]
            metadata = _read_metadata(node)
            if isinstance(node, h5py.Dataset):
                return dense.read_slabs(grid, metadata, lambda start, stop: node[start:stop], self._file_bytes)
            self._check_size(node["values"], node["active"], node["origins"])
            origins, values = np.asarray(node["origins"], np.int32), np.asarray(node["values"], np.float32)
            active = np.asarray(node["active"], np.bool_)
            has_valid_shapes = origins.shape[1:] == (3,) and active.shape == values.shape[:4] == (
                len(origins),
                *BRICK_SHAPE,
            )
            if not has_valid_shapes or (origins % BRICK_SIZE).any() or len(np.unique(origins, axis=0)) != len(origins):
                shapes = f"origins {origins.shape}, values {values.shape}, active {active.shape}"
                raise ValueError(f"{node.name} has misaligned, duplicate or inconsistent bricks: {shapes}")
            return dense.build_volume(grid, metadata, origins, values, active)

    def read_stored_points(self) -> Points | None:
        if not self._has_points:
            return None
        with self._open_file() as file:
            node = file["points"]
            attributes, string_attributes, groups = (
                {unquote(key): item for key, item in node.get(part, {}).items()}
                for part in ("attributes", "labels", "groups")
            )
            columns = [
                node[POSITION],
                *attributes.values(),
                *groups.values(),
                *(x["indices"] for x in string_attributes.values()),
            ]
            self._check_size(*columns, *(item["table"] for item in string_attributes.values()))
            count, tuple_size = node[POSITION].shape
            if tuple_size != 3 or any(len(c) != count or c.ndim > 2 or c.dtype.kind not in "biuf" for c in columns):
                raise ValueError(f"P must have shape ({count}, 3), and each attribute {count} numeric rows")
            return Points(
                _read_native_endian(node[POSITION]),
                {name: _read_native_endian(item) for name, item in attributes.items()},
                {name: _read_string_attribute(item) for name, item in string_attributes.items()},
                {name: np.asarray(item, np.bool_) for name, item in groups.items()},
            )

    def list_unconvertible_data(self) -> list[str]:
        return [f"the datasets and attributes {', '.join(self._other_entries)}"] if self._other_entries else []

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        changes = GridChanges.from_volumes(self, path, volumes, added)
        with translate_read_errors(self.path):
            image = io.BytesIO(self.path.read_bytes())
            with h5py.File(image, "r+", rdcc_nbytes=_CHUNK_CACHE_BYTES) as file:
                arrays = [
                    (grid, _read_metadata(file[hdf5_path]))
                    for grid, hdf5_path in zip(self.grids, self._grid_paths, strict=True)
                ]
                for index, volume in changes.edited.items():
                    check_grid_editable(self, index)
                    with translate_encode_errors(path):
                        _edit_grid(file, self._grid_paths[index], self.grids[index], volume)
                with translate_encode_errors(path):
                    self._add_grids(file, changes, arrays)
                for name, values in self.point_edits.items():
                    hdf5_path = name if name == POSITION else f"attributes/{_escape_name(name)}"
                    _store_dataset(file["points"], hdf5_path, values)
                if provenance is not None:
                    file.attrs[PROVENANCE_KEY] = provenance
        _write_file_image(path, image)

    def _add_grids(self, file: Any, changes: GridChanges, arrays: list[tuple[GridInfo, dict[str, Any]]]) -> None:
        """Add sparse grids to a file in our layout, and dense arrays, which its producer can read, to any other."""
        freed_paths = {
            self.grids[index].name: self._grid_paths[index] for index in sorted(changes.replaced_indices, reverse=True)
        }
        for index in changes.replaced_indices:
            del file[self._grid_paths[index]]
        for grid, volume in changes.added:
            if self.has_own_signature:
                _add_sparse_grid(file, grid, volume)
                continue
            hdf5_path = freed_paths.get(grid.name, _escape_name(grid.name))
            while hdf5_path in file or hdf5_path == ".":
                hdf5_path += "_"
            box = dense.choose_array_box(volume, arrays)
            shape = dense.get_array_shape(volume, box)
            node = file.create_dataset(hdf5_path, shape, np.float32, **_COMPRESSION_OPTIONS if box else {})
            node.attrs.update(dense.make_grid_metadata(grid, volume), first_index=box[0] if box else (0, 0, 0))
            _fill_dataset(node, volume, box)

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        # Network file systems often reject file locks, and a reader needs none.
        with (
            translate_read_errors(self.path),
            h5py.File(self.path, locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES) as file,
        ):
            yield file

    def _list_datasets(self, file: Any) -> list[str]:
        """Return the dataset paths. Reject external references, which could copy any file into the output."""
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        nodes = {name: file[name] for name, link in links.items() if isinstance(link, h5py.HardLink)}
        datasets = {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
        external = [name for name, link in links.items() if isinstance(link, h5py.ExternalLink)]
        external += [name for name, dataset in datasets.items() if dataset.external or dataset.is_virtual]
        if external:
            raise CacheError(self.path, f'"{external[0]}" is stored in another file', "Copy the data into one file")
        for dataset in datasets.values():
            check_decompressed_size(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize, self._file_bytes)
        return list(datasets)

    def _describe_grid(self, node: Any) -> GridInfo:
        metadata = _read_metadata(node)
        if isinstance(node, h5py.Dataset):
            return dense.describe_array(node.name.rpartition("/")[2], node.shape, node.dtype, metadata)
        values = node["values"]
        if values.shape[4:] not in ((), (3,)):
            raise ValueError(f"{values.name} has the shape {values.shape}")
        box = tuple(map(tuple, np.reshape(metadata["index_box"], (2, 3)).tolist())) if "index_box" in metadata else None
        grid = dense.describe_grid("", math.prod(values.shape[4:]), values.dtype, metadata, box)
        return replace(grid, voxel_count=int(metadata["voxel_count"]) if "voxel_count" in metadata else None)

    def _check_size(self, *datasets: Any) -> None:
        check_decompressed_size(sum(math.prod(item.shape) * item.dtype.itemsize for item in datasets), self._file_bytes)


def write_hdf5(path: Path, contents: CacheContents) -> None:
    image = io.BytesIO()
    with translate_encode_errors(path), h5py.File(image, "w") as file:
        metadata = {_VERSION_KEY: LAYOUT_VERSION, "up_axis": contents.up_axis, PROVENANCE_KEY: contents.provenance}
        file.attrs.update({key: value for key, value in metadata.items() if value is not None})
        for grid, volume in contents.grids:
            _add_sparse_grid(file, grid, volume)
        if contents.points is not None:
            _store_points(file.create_group("points"), contents.points)
    _write_file_image(path, image)


def _write_file_image(path: Path, image: io.BytesIO) -> None:
    """Write `image` to `path`. Files are built in memory because the HDF5 library cannot recover from a full disk."""
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(image.getbuffer())


def _add_sparse_grid(file: Any, grid: GridInfo, volume: Volume) -> None:
    node = file.create_group(f"grids/{1 + max(map(int, file.get('grids', [])), default=-1)}")
    node.attrs.update(dense.make_grid_metadata(grid, volume))
    _store_bricks(node, volume)


def _edit_grid(file: Any, hdf5_path: str, grid: GridInfo, volume: Volume) -> None:
    node = file[hdf5_path]
    box, updates = dense.fit_to_array(grid, _read_metadata(node), volume)
    if not isinstance(node, h5py.Dataset):
        _store_bricks(node, volume)
    else:
        if updates and (shape := dense.get_array_shape(volume, box)) != node.shape:
            node = _recreate_dataset(file, hdf5_path, shape)
        _fill_dataset(node, volume, box)
    node.attrs.update(updates)


def _recreate_dataset(file: Any, hdf5_path: str, shape: dense.Shape) -> Any:
    """Replace the dataset at `hdf5_path` with one of `shape`. Detach its dimension scales, whose lengths are stale."""
    old = file[hdf5_path]
    for axis in old.dims:
        for scale in axis.values():
            axis.detach_scale(scale)
    filters = {key: getattr(old, key) for key in ("compression", "compression_opts", "shuffle", "fletcher32")}
    dtype, attributes = old.dtype, dict(old.attrs)
    del file[hdf5_path]
    new = file.create_dataset(hdf5_path, shape, dtype, **filters)
    new.attrs.update(attributes)
    return new


def _fill_dataset(node: Any, volume: Volume, box: IndexBox | None) -> None:
    start = 0
    for slab in dense.iter_slabs(volume, box):
        node[start : start + len(slab)] = slab
        start += len(slab)


def _store_bricks(node: Any, volume: Volume) -> None:
    for name in ("origins", "values", "active"):
        _store_dataset(node, name, getattr(volume, name))
    node.attrs["voxel_count"] = np.count_nonzero(volume.active)
    node.attrs.pop("index_box", None)
    if box := volume.index_box():
        node.attrs["index_box"] = box


def _store_points(node: Any, points: Points) -> None:
    _store_dataset(node, POSITION, points.positions)
    attributes, string_attributes, groups = (
        node.create_group(part, track_order=True) for part in ("attributes", "labels", "groups")
    )
    for name, values in points.attributes.items():
        _store_dataset(attributes, _escape_name(name), values)
    for name, members in points.groups.items():
        _store_dataset(groups, _escape_name(name), members)
    for name, attribute in points.string_attributes.items():
        _store_dataset(string_attributes, f"{_escape_name(name)}/indices", attribute.indices)
        table = np.array([string.encode("utf-8", "surrogateescape") for string in attribute.table], object)
        string_attributes.create_dataset(f"{_escape_name(name)}/table", data=table, dtype=h5py.string_dtype())


def _store_dataset(group: Any, name: str, values: NDArray[Any]) -> None:
    """Create or replace a dataset, keeping its attributes."""
    attributes = dict(group[name].attrs) if name in group else {}
    group.pop(name, None)
    if values.size:
        chunk_rows = min(len(values), max(1, _CHUNK_BYTES // values[:1].nbytes))
        options = {"chunks": (chunk_rows, *values.shape[1:]), **_COMPRESSION_OPTIONS}
    group.create_dataset(name, data=values, **options if values.size else {}).attrs.update(attributes)


def _escape_name(name: str) -> str:
    return quote(name, safe="")


def _read_string_attribute(node: Any) -> StringAttribute:
    table, indices = tuple(node["table"].asstr("utf-8", "surrogateescape")), np.asarray(node["indices"], np.int32)
    if ((indices < -1) | (indices >= len(table))).any():
        raise ValueError(f"{node.name} has an index outside its table of {len(table)} strings")
    return StringAttribute(table, indices)


def _read_native_endian(dataset: Any) -> NDArray[Any]:
    return np.asarray(dataset, dataset.dtype.newbyteorder("="))


def _read_metadata(node: Any) -> dict[str, Any]:
    return {key: value.decode() if isinstance(value, bytes) else value for key, value in node.attrs.items()}
