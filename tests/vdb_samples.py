"""Small VDBs of the kinds that `write_vdb` does not make, and checks that the VDB tests share."""

from dataclasses import replace

import numpy as np

from vfx_stylize.caches.vdb import VdbCache, encode_vdb
from vfx_stylize.caches.vdb.archive import serialize_archive
from vfx_stylize.caches.vdb.blocks import ACTIVE_ONLY, BLOSC, StorageFormat
from vfx_stylize.caches.vdb.tree import encode_tree
from vfx_stylize.fields.volume import Volume

EMPTY = Volume.from_dense(np.zeros((0, 0, 0)))


def make_exact_volume(seed=0, shape=(11, 9, 13), **placement):
    """Return a random volume with some empty voxels. Values are multiples of 1/8, exact in every float type."""
    return Volume.from_dense(np.random.default_rng(seed).integers(0, 8, shape) / 8, **placement)


def encode_as_type(volume, type_name, compression=BLOSC | ACTIVE_ONLY, *, name="density", version=224):
    """Return the bytes of a file with one grid of type `type_name`."""
    archive = VdbCache("sample", encode_vdb([(name, volume)]))._archive
    storage = StorageFormat(type_name.encode(), compression)
    tree = encode_tree(volume, storage, np.full(storage.component_count, volume.background, storage.full_dtype))
    half_flag = {b"is_saved_as_half_float": (b"bool", bytes([type_name.endswith("_HalfFloat")]))}
    [record] = archive.records
    metadata = record.metadata | half_flag
    record = replace(record, storage=storage, metadata=metadata, topology=tree.topology, buffers=tree.buffers)
    header = archive.header._replace(format_version=version)
    return b"".join(serialize_archive(replace(archive, header=header, records=[record])))


def merge_files(*files, stream=False):
    """Return one file with the grids of all `files`, which are bytes."""
    records = []
    for data in files:
        archive = VdbCache("sample", data)._archive
        for record in archive.records:
            topology, buffers = ([data[part.start : part.stop]] for part in (record.topology, record.buffers))
            records.append(replace(record, topology=topology, buffers=buffers))
    header = archive.header._replace(has_offsets=not stream)
    return b"".join(serialize_archive(replace(archive, header=header, records=records)))


def get_tree_bytes(data, index):
    record = VdbCache("sample", data)._archive.records[index]
    return data[record.topology.start : record.buffers.stop]


def double_values(volume):
    values = volume.values.copy()
    values[volume.active] *= 2
    return replace(volume, values=values)


def assert_matches_openvdb(actual, volume):
    """Assert that `actual`, a grid from `read_with_openvdb`, equals `volume`."""
    assert (actual.voxel_count, actual.index_box) == (volume.active.sum(), volume.index_box())
    np.testing.assert_array_equal(actual.values, volume.to_dense())
    np.testing.assert_array_equal(actual.background, volume.background)
    np.testing.assert_allclose(actual.world_from_index, volume.world_from_index, atol=1e-9)
