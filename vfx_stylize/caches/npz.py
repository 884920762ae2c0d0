"""NumPy archives of dense grids, with their transforms in a JSON member. Nothing is unpickled."""

import json
import math
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from vfx_stylize.caches import dense
from vfx_stylize.caches.cache import PROVENANCE_KEY, Cache, CacheContents, GridInfo
from vfx_stylize.caches.conversion import GridChanges
from vfx_stylize.caches.guards import (
    check_decompressed_size,
    check_grid_editable,
    translate_read_errors,
    write_atomically,
)
from vfx_stylize.errors import NewerFormatError
from vfx_stylize.fields.volume import IndexBox, Volume

LAYOUT_VERSION = 1
_METADATA_MEMBER = f"{PROVENANCE_KEY}.npy"


class NpzCache(Cache):
    format = "npz"

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_read_errors(path), zipfile.ZipFile(path) as archive:
            self._file_bytes = path.stat().st_size
            self._metadata = self._read_metadata(archive)
            NewerFormatError.check(path, "its layout", self._metadata["format"], LAYOUT_VERSION)
            self.has_own_signature = _METADATA_MEMBER in archive.namelist()
            self.provenance = str(self._metadata.get("provenance") or "") or None
            self.up_axis = self._metadata["up_axis"] if self._metadata.get("up_axis") in ("y", "z") else None
            headers = {}
            for member in archive.namelist():
                if member.endswith(".npy"):
                    with archive.open(member) as file:
                        headers[member] = _read_header(file)
            self._unit_axes = {member: _find_unit_axes(shape) for member, (shape, _, _) in headers.items()}
            layouts = {m: (_remove_unit_axes(shape), dtype) for m, (shape, _, dtype) in headers.items()}
            layouts = {member: layout for member, layout in layouts.items() if dense.is_grid_array(*layout)}
            if any(self._unit_axes[member] for member in layouts):
                self.producer_hints = frozenset({"channel axis"})
            self._grid_members = list(layouts)
            self._other_members = [
                member for member in archive.namelist() if member not in (*layouts, _METADATA_MEMBER)
            ]
            other_bytes = sum(archive.getinfo(member).file_size for member in self._other_members)
            check_decompressed_size(other_bytes, self._file_bytes)
            grids = [
                dense.describe_array(m.removesuffix(".npy"), *layouts[m], self._get_grid_metadata(m)) for m in layouts
            ]
            # An array with a stored first_index can move and grow, so it has no fixed domain.
            self.grids = tuple(
                replace(grid, domain=None) if "first_index" in self._get_grid_metadata(member) else grid
                for grid, member in zip(grids, layouts, strict=True)
            )

    def read_volume(self, index: int) -> Volume:
        check_grid_editable(self, index)
        member = self._grid_members[index]
        with translate_read_errors(self.path), zipfile.ZipFile(self.path) as archive, archive.open(member) as file:
            stored_shape, fortran_order, dtype = _read_header(file)
            shape = _remove_unit_axes(stored_shape)

            def read_values(count: int) -> NDArray[Any]:
                return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)

            if fortran_order:
                check_decompressed_size(math.prod(shape) * dtype.itemsize, self._file_bytes)
                array = read_values(math.prod(shape)).reshape(shape, order="F")

            def read_rows(start: int, stop: int) -> NDArray[Any]:
                if fortran_order:
                    return array[start:stop]
                return read_values((stop - start) * math.prod(shape[1:])).reshape(-1, *shape[1:])

            return dense.read_slabs(self.grids[index], self._get_grid_metadata(member), read_rows, self._file_bytes)

    def list_unconvertible_data(self) -> list[str]:
        return [f"the entries {', '.join(self._other_members)}"] if self._other_members else []

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        changes = GridChanges.from_volumes(self, path, volumes, added)
        grid_metadata = dict(self._metadata.get("grids", {}))
        edited = {self._grid_members[index]: index for index in changes.edited}
        replaced_members = [self._grid_members[index] for index in changes.replaced_indices]
        with write_atomically(path) as partial_path, _create_archive(partial_path) as archive:
            with translate_read_errors(self.path):
                source = zipfile.ZipFile(self.path)
            with source:
                for member in source.namelist():
                    if member in replaced_members:
                        grid_metadata.pop(member.removesuffix(".npy"), None)
                    elif member in edited:
                        if metadata := self._write_edited_grid(archive, edited[member], changes.edited[edited[member]]):
                            grid_metadata[member.removesuffix(".npy")] = metadata
                    elif member != _METADATA_MEMBER:
                        self._copy_member(source, archive, member)
            for grid, volume in changes.added:
                arrays = zip(self.grids, map(self._get_grid_metadata, self._grid_members), strict=True)
                grid_metadata |= _write_new_grid(archive, grid, volume, dense.choose_array_box(volume, arrays))
            if _METADATA_MEMBER in source.namelist() or provenance is not None or grid_metadata:
                new_provenance = self.provenance if provenance is None else provenance
                _write_metadata(archive, {**self._metadata, "grids": grid_metadata, "provenance": new_provenance})

    def _write_edited_grid(self, archive: zipfile.ZipFile, index: int, volume: Volume) -> dict[str, Any]:
        """Write `volume` as the member of grid `index`, and return its updated metadata."""
        check_grid_editable(self, index)
        grid, member = self.grids[index], self._grid_members[index]
        metadata = self._get_grid_metadata(member)
        box, updates = dense.fit_to_array(grid, metadata, volume)
        if "first_index" in metadata:
            box = dense.compute_stored_box(volume)
            updates["first_index"] = _write_grid(archive, member, volume, box, grid.value_type, self._unit_axes[member])
        else:
            _write_grid(archive, member, volume, box, grid.value_type, self._unit_axes[member])
        return metadata | updates

    def _copy_member(self, source: zipfile.ZipFile, archive: zipfile.ZipFile, member: str) -> None:
        """Copy `member` in blocks. Read errors name the input, and write errors the output."""
        with translate_read_errors(self.path):
            source_file = source.open(member)
        with source_file, archive.open(member, "w", force_zip64=True) as target_file:
            while True:
                with translate_read_errors(self.path):
                    block = source_file.read(2**20)
                if not target_file.write(block):
                    break

    def _get_grid_metadata(self, member: str) -> dict[str, Any]:
        return dict(self._metadata.get("grids", {}).get(member.removesuffix(".npy"), {}))

    def _read_metadata(self, archive: zipfile.ZipFile) -> dict[str, Any]:
        if _METADATA_MEMBER not in archive.namelist():
            return {"format": LAYOUT_VERSION}
        # Parsed JSON takes many times the memory of its text.
        check_decompressed_size(16 * archive.getinfo(_METADATA_MEMBER).file_size, self._file_bytes)
        with archive.open(_METADATA_MEMBER) as file:
            dtype = _read_header(file)[2]
            return dict(json.loads(np.frombuffer(file.read(), dtype).item()))


def write_npz(path: Path, contents: CacheContents) -> None:
    grid_metadata: dict[str, Any] = {}
    with write_atomically(path) as partial_path, _create_archive(partial_path) as archive:
        for grid, volume in contents.grids:
            grid_metadata |= _write_new_grid(archive, grid, volume, dense.compute_stored_box(volume))
        metadata = {"format": LAYOUT_VERSION, "grids": grid_metadata, "up_axis": contents.up_axis}
        _write_metadata(archive, {**metadata, "provenance": contents.provenance})


def _create_archive(path: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the negative shape {shape}")
    return shape, fortran_order, dtype


def _find_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the batch and channel axes of size 1 around a grid, as machine learning code stores it."""
    has_batch_axis = len(shape) == 5 and shape[0] == 1
    grid_shape = shape[has_batch_axis:]
    if len(grid_shape) != 4 or min(grid_shape[:3]) < 2:
        return ()
    return (0,) * has_batch_axis + (len(shape) - 1,) * (shape[-1] == 1)


def _remove_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in _find_unit_axes(shape))


def _write_new_grid(archive: zipfile.ZipFile, grid: GridInfo, volume: Volume, box: IndexBox | None) -> dict[str, Any]:
    """Write `volume` under an unused key, and return `{key: metadata}`."""
    key = grid.name if grid.name.replace(".", "_").isidentifier() else "grid"
    while f"{key}.npy" in (*archive.namelist(), _METADATA_MEMBER):
        key += f"_{len(archive.namelist())}"
    first_index = _write_grid(archive, f"{key}.npy", volume, box, "float32")
    return {key: {**dense.make_grid_metadata(grid, volume), "first_index": first_index}}


def _write_grid(
    archive: zipfile.ZipFile,
    member: str,
    volume: Volume,
    box: IndexBox | None,
    dtype: str,
    unit_axes: tuple[int, ...] = (),
) -> tuple[int, ...]:
    """Write the values inside `box`, and return the index of the first voxel."""
    shape = list(dense.get_array_shape(volume, box))
    for axis in unit_axes:
        shape.insert(axis, 1)
    _write_array(archive, member, tuple(shape), np.dtype(dtype), dense.iter_slabs(volume, box))
    return box[0] if box else (0, 0, 0)


def _write_metadata(archive: zipfile.ZipFile, metadata: dict[str, Any]) -> None:
    text = np.array(json.dumps(metadata))
    _write_array(archive, _METADATA_MEMBER, (), text.dtype, [text])


def _write_array(
    archive: zipfile.ZipFile, member: str, shape: tuple[int, ...], dtype: np.dtype[Any], parts: Iterable[NDArray[Any]]
) -> None:
    with archive.open(member, "w", force_zip64=True) as file:
        npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        file.writelines(part.astype(dtype, copy=False).tobytes() for part in parts)
