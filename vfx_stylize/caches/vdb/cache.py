"""Reading and editing VDB files and streams. An edit splices re-encoded grids between the unchanged bytes."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.cache import (
    Cache,
    is_same_lattice,
)
from vfx_stylize.caches.conversion import GridChanges
from vfx_stylize.caches.guards import translate_encode_errors, translate_read_errors
from vfx_stylize.caches.point_parts import concatenate_points
from vfx_stylize.caches.vdb.archive import (
    Archive,
    GridRecord,
    make_transform,
    read_archive,
    regenerate_uuid,
    serialize_archive,
)
from vfx_stylize.caches.vdb.blocks import BLOSC
from vfx_stylize.caches.vdb.grid_info import (
    collect_producer_hints,
    describe_grid,
    detect_up_axis,
    rescale_mantaflow_metadata,
)
from vfx_stylize.caches.vdb.metadata import (
    PROVENANCE_KEY,
    Metadata,
    add_provenance,
    get_string,
    remove_delayed_load_table,
)
from vfx_stylize.caches.vdb.point_tree import PointTree, UnsupportedPointsError, encode_point_tree, read_point_tree
from vfx_stylize.caches.vdb.points import POINT_TREE_TYPE_NAME, decode_points, edit_point_tree
from vfx_stylize.caches.vdb.stream import BinaryReader, VdbError, make_corruption_error, translate_vdb_errors
from vfx_stylize.caches.vdb.tree import encode_tree, read_background, read_tree
from vfx_stylize.caches.vdb.writer import POINT_GRID_NAME, create_grid_record
from vfx_stylize.fields.points import Points
from vfx_stylize.fields.volume import Volume

FIRST_BLOSC_VERSION = 223
COPY_CHUNK_BYTES = 1 << 22
STATS_KEYS = (b"file_bbox_max", b"file_bbox_min", b"file_mem_bytes", b"file_voxel_count")


class VdbCache(Cache):
    """Keeps no file open between calls, and may be used from several threads at once.

    With `data`, the VDB is those bytes, and `path` only names it in errors.
    """

    def __init__(self, path: str | os.PathLike[str], data: bytes | None = None) -> None:
        self.path = Path(path)
        self._absolute_path, self._data = self.path.absolute(), data
        self._file_signature: tuple[int, int] | None = None
        self._decoded_volumes: WeakSet[Volume] = WeakSet()
        with self._open_reader() as reader:
            self._archive = archive = read_archive(reader)
            self._tree_owner_indices = _find_tree_owners(archive)
        self.format = f"VDB {archive.header.format_version}"
        self.grids = tuple(
            describe_grid(record, archive.records[owner], archive.metadata)
            for record, owner in zip(archive.records, self._tree_owner_indices, strict=True)
        )
        self.point_grid_indices = tuple(
            index
            for index, each in enumerate(archive.records)
            if each.storage.type_name.startswith(POINT_TREE_TYPE_NAME)
        )
        self.up_axis = detect_up_axis(archive)
        self.producer_hints = collect_producer_hints(archive)
        self.has_own_signature = get_string(archive.metadata, b"creator") == "vfx-stylize"
        tables = [archive.metadata, *(record.metadata for record in archive.records)]
        self.provenance = next(filter(None, (get_string(table, PROVENANCE_KEY) for table in tables)), None)

    def read_volume(self, index: int) -> Volume:
        """Decode grid `index`. Inactive voxels keep their stored values, which a level set's interior requires."""
        with self._open_reader() as reader:
            volume = self._decode_grid(reader, index)
        self._decoded_volumes.add(volume)
        return volume

    @property
    def points_read_only_reason(self) -> str | None:  # type: ignore[override]
        return self._point_trees if isinstance(self._point_trees, str) else None

    def read_stored_points(self) -> Points | None:
        """Return the points of all point grids, each in voxel order. With several grids, each becomes a group."""
        if isinstance(trees := self._point_trees, str) or not trees:
            return None
        with translate_read_errors(self.path), translate_vdb_errors(self.path):
            parts = [
                (self.grids[index].name or POINT_GRID_NAME, decode_points(tree, self.get_world_from_index(index)))
                for index, tree in trees.items()
            ]
            return concatenate_points(parts)

    def get_world_from_index(self, index: int) -> NDArray[np.float64]:
        """Return the transform of the editable grid `index`."""
        return self._archive.records[index].transform.to_matrix()

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        """See `Cache.save`. An unmodified volume from `read_volume` keeps the original bytes of its grid."""
        with self._open_reader() as reader:
            changes = GridChanges.from_volumes(self, Path(path), volumes, added)
            archive = self._apply_changes(reader, changes, provenance)
            with translate_encode_errors(Path(path)):
                archive = self._apply_point_edits(archive, provenance) if self.point_edits else archive
            with atomic_path(Path(path)) as partial, partial.open("wb") as file:
                file.writelines(_iter_file_chunks(reader, archive))

    def encode_with_edits(self, volumes: Mapping[int, Volume], provenance: str | None = None) -> bytes:
        """Return the bytes that `save` would write. A stream is encoded as a stream."""
        with self._open_reader() as reader:
            archive = self._apply_changes(reader, GridChanges(volumes, frozenset(), []), provenance)
            return b"".join(_iter_file_chunks(reader, archive))

    @contextmanager
    def _open_reader(self) -> Iterator[BinaryReader]:
        with translate_vdb_errors(self.path):
            if self._data is not None:
                yield BinaryReader(io.BytesIO(self._data), len(self._data))
                return
            with self._absolute_path.open("rb", buffering=1 << 16) as file:
                status = os.fstat(file.fileno())
                self._file_signature = self._file_signature or (status.st_size, status.st_mtime_ns)
                if self._file_signature != (status.st_size, status.st_mtime_ns):
                    raise VdbError("changed while it was in use", "Wait until the cache is written, then run again")
                yield BinaryReader(file, status.st_size)

    @cached_property
    def _point_trees(self) -> dict[int, PointTree] | str:
        """The tree of each point grid, by its index; or else why they cannot be read."""
        trees = {}
        for index in self.point_grid_indices:
            record = self._archive.records[index]
            with translate_read_errors(self.path), self._open_reader() as reader:
                try:
                    if record.instance_parent or record.transform.get_read_only_reason():
                        raise UnsupportedPointsError("is an instance, or has no invertible linear transform")
                    reader.seek(cast(range, record.topology).start)
                    trees[index] = read_point_tree(reader, record.storage.compression, cast(range, record.buffers).stop)
                except UnsupportedPointsError as error:
                    return f'grid "{record.name}" {error}; convert it to Houdini points, and save them as .bgeo.sc'
        return trees

    def _apply_point_edits(self, archive: Archive, provenance: str | None) -> Archive:
        edited, start = {}, 0
        for index, old in cast(dict[int, PointTree], self._point_trees).items():
            rows, record = slice(start, start := start + len(old.voxels)), self._archive.records[index]
            edits = {name: values[rows] for name, values in self.point_edits.items()}
            new = edit_point_tree(old, self.get_world_from_index(index), edits, self.grids[index].domain)
            if new is not old:
                tree = encode_point_tree(new, record.storage.compression)
                metadata: Metadata = {**remove_delayed_load_table(record.metadata), **tree.stats}
                metadata = add_provenance(metadata, provenance if PROVENANCE_KEY in metadata else None)
                edited[record.unique_name] = replace(
                    record, metadata=metadata, topology=tree.topology, buffers=tree.buffers
                )
        records = [edited.get(record.unique_name, record) for record in archive.records]
        return regenerate_uuid(replace(archive, records=records)) if edited else archive

    def _seek_tree(self, reader: BinaryReader, index: int) -> GridRecord:
        """Seek `reader` to the tree of the editable grid `index`, and return the record that owns the tree."""
        grid, owner = self.grids[index], self._archive.records[self._tree_owner_indices[index]]
        if grid.refusal:
            cause = f'grid "{grid.name}" cannot be used, as {grid.refusal}'
            raise VdbError(cause, "Choose another grid, or resample this one to floats on a linear transform")
        reader.seek(cast(range, owner.topology).start)
        return owner

    def _decode_grid(self, reader: BinaryReader, index: int) -> Volume:
        owner, grid = self._seek_tree(reader, index), self.grids[index]
        return replace(
            read_tree(reader, owner.storage, cast(range, owner.buffers)),
            world_from_index=self.get_world_from_index(index),
            staggered=grid.grid_class == "staggered" and grid.components == 3,
        )

    def _apply_changes(self, reader: BinaryReader, changes: GridChanges, provenance: str | None) -> Archive:
        volumes = changes.edited
        if not volumes and not changes.added:
            if provenance in (None, self.provenance):
                return self._archive
            return regenerate_uuid(replace(self._archive, metadata=add_provenance(self._archive.metadata, provenance)))
        records = list(self._archive.records)
        edited = {index for index, volume in volumes.items() if not self._is_unchanged(reader, index, volume)}
        for index, owner in enumerate(self._tree_owner_indices):
            if index in edited:
                records[index] = self._encode_grid(reader, index, volumes[index])
            elif owner in edited or owner in changes.replaced_indices:
                records[index] = _detach_instance(records[index], self._archive.records[owner])
            if index in volumes or PROVENANCE_KEY in records[index].metadata:
                records[index] = replace(records[index], metadata=add_provenance(records[index].metadata, provenance))
        records = [record for index, record in enumerate(records) if index not in changes.replaced_indices]
        # In a stream, a grid whose end cannot be found has to stay last.
        has_unknown_length = records and not (records[-1].storage.is_standard_tree and records[-1].transform.payload)
        insert_index = len(records) - bool(has_unknown_length and not self._archive.header.has_offsets)
        use_blosc = self._should_use_blosc()
        records[insert_index:insert_index] = [
            create_grid_record(grid.name.encode(), grid.name, volume, grid.grid_class, provenance, use_blosc=use_blosc)
            for grid, volume in changes.added
        ]
        # The provenance is stored in the file's metadata only if no grid stores it.
        file_metadata = {
            k: entry for k, entry in self._archive.metadata.items() if k != PROVENANCE_KEY or not provenance
        }
        return regenerate_uuid(replace(self._archive, metadata=file_metadata, records=records))

    def _should_use_blosc(self) -> bool:
        """Return whether readers of the input must support Blosc; OpenVDB can be built without it."""
        if self._archive.records:
            return any(record.storage.compression & BLOSC for record in self._archive.records)
        return self._archive.header.format_version >= FIRST_BLOSC_VERSION

    def _is_unchanged(self, reader: BinaryReader, index: int, volume: Volume) -> bool:
        if volume not in self._decoded_volumes:
            return False
        # The arrays are mutable, so object identity does not prove that they are unchanged.
        original = self._decode_grid(reader, index)
        return (
            is_same_lattice(original.world_from_index, volume.world_from_index)
            and np.array_equal(volume.origins, original.origins)
            and np.array_equal(volume.active, original.active)
            and np.array_equal(volume.values.view(np.uint32), original.values.view(np.uint32))
        )

    def _encode_grid(self, reader: BinaryReader, index: int, volume: Volume) -> GridRecord:
        """Encode `volume` with the compression of grid `index`, so that any reader of the input can read the output."""
        record, storage = self._archive.records[index], self._seek_tree(reader, index).storage
        tree = encode_tree(volume, storage, read_background(reader, storage))
        metadata: Metadata = {**remove_delayed_load_table(record.metadata), **tree.stats}
        transform, old, new = record.transform, self.get_world_from_index(index), volume.world_from_index
        if not is_same_lattice(old, new):
            transform, metadata = make_transform(new), rescale_mantaflow_metadata(metadata, old, new)
        return GridRecord(record.unique_name, b"", storage, metadata, transform, tree.topology, tree.buffers)


def _find_tree_owners(archive: Archive) -> list[int]:
    """Return, for each grid, the index of the record that owns its tree."""
    records = archive.records
    owners = {record.unique_name: index for index, record in enumerate(records) if not record.instance_parent}
    if any(record.instance_parent and record.instance_parent not in owners for record in records):
        raise make_corruption_error("the parent of an instanced grid is missing")
    return [owners[record.instance_parent] if record.instance_parent else index for index, record in enumerate(records)]


def _detach_instance(instance: GridRecord, parent: GridRecord) -> GridRecord:
    """Return `instance` with its own copy of the unedited tree of `parent`."""
    stats = {name: entry for name, entry in parent.metadata.items() if name in STATS_KEYS}
    metadata = {**remove_delayed_load_table(instance.metadata), **stats}
    return replace(parent, unique_name=instance.unique_name, metadata=metadata, transform=instance.transform)


def _iter_file_chunks(reader: BinaryReader, archive: Archive) -> Iterator[bytes]:
    for part in serialize_archive(archive):
        if isinstance(part, range):
            reader.seek(part.start)
            yield from (
                reader.read_bytes(min(COPY_CHUNK_BYTES, part.stop - start)) for start in part[::COPY_CHUNK_BYTES]
            )
        else:
            yield part
