"""Reading and editing files that OpenVDB wrote. Links are to public reports of the bug that a test covers."""

import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from openvdb_reader import read_with_openvdb, run_openvdb
from vdb_samples import (
    EMPTY,
    assert_matches_openvdb,
    double_values,
    encode_as_type,
    get_tree_bytes,
    make_exact_volume,
    merge_files,
)
from vfx_stylize.caches.vdb import VdbCache, encode_vdb, write_vdb
from vfx_stylize.caches.vdb.blocks import BLOSC, StorageFormat
from vfx_stylize.errors import CacheError

CREATE_SAMPLES_SCRIPT = """
def make_fog(name, seed=0, origin=(-9, -20, 3), background=0.0):
    grid = vdb.FloatGrid(background)
    grid.name, grid.gridClass = name, vdb.GridClass.FOG_VOLUME
    grid.copyFromArray(np.random.default_rng(seed).integers(0, 8, (12, 17, 10)).astype("f4") / 8, origin)
    return grid

def make_transformed(name, matrix):
    grid = make_fog(name)
    grid.transform = vdb.createLinearTransform(matrix)
    return grid

def make_instance(grid, name):
    other = grid.copy()
    other.name, other.transform = name, vdb.createLinearTransform(0.5)
    return other

tiles = make_fog("tiles")
tiles.fill((100, -200, 0), (299, -61, 140), 0.5)
tiles.fill((40, 0, 0), (71, 31, 31), 0.25, False)
ball = vdb.createLevelSetSphere(30.0)
ball.name = "ball"
odd = vdb.FloatGrid(1.0)
odd.name = "inactive"
for leaf, (first, second) in enumerate([(1, 1), (-1, -1), (2, 2), (1, -1), (1, 2), (2, 3)]):
    odd.fill((8 * leaf, 0, 0), (8 * leaf + 7, 7, 7), first, False)
    odd.fill((8 * leaf, 0, 0), (8 * leaf + 7, 3, 7), second, False)
    odd.fill((8 * leaf, 0, 0), (8 * leaf, 7, 7), 9, True)
backgrounds = [make_fog("one", background=1.0), make_fog("nan", background=np.nan)]
vdb.write("kinds.vdb", [tiles, ball, odd, *backgrounds, vdb.FloatGrid()])

vdb.write("placed.vdb", [
    make_transformed("mirrored", np.diag([-0.5, 0.5, 0.5, 1]).tolist()),
    make_transformed("rotated", [[0, 0.5, 0, 0], [-0.5, 0, 0, 0], [0, 0, 0.5, 0], [1, 2, 3, 1]]),
    make_transformed("sheared", [[1, 0.3, 0, 0], [0, 1, 0.2, 0], [0, 0, 1, 0], [0, 5, 0, 1]]),
    make_transformed("stretched", [[1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 3, 0], [4, 5, 6, 1]]),
])
parent = make_fog("a")
vdb.write("instances.vdb", [parent, make_instance(parent, "b"), make_instance(parent, "c")])
vdb.write("pieces.vdb", [make_fog("heat"), make_fog("smoke", 1), make_fog("smoke", 2, (50, 0, 0)), make_fog("", 3)])

switch, frustum, half = vdb.BoolGrid(), make_fog("frustum"), make_fog("half")
switch.name, half.saveFloatAsHalf = "switch", True
switch.fill((0, 0, 0), (20, 9, 9), True)
frustum.transform = vdb.createFrustumTransform((0, 0, 0), (9, 9, 9), 0.5, 2.0)
half["shot"], half["scale"] = "sq10", 0.1
vdb.write("mixed.vdb", [switch, frustum, half], metadata={"creator": "Houdini 21.0"})
open("stream.vdb", "wb").write(make_fog("density").__getstate__()[-1])
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("openvdb")
    run_openvdb(CREATE_SAMPLES_SCRIPT, directory)
    return directory


def sort_grid_indices(cache):
    """Return the grid indices in the order of `read_with_openvdb`."""
    return sorted(range(len(cache.grids)), key=lambda index: cache.grids[index].name)


@pytest.mark.parametrize("name", ["kinds.vdb", "placed.vdb", "instances.vdb", "pieces.vdb", "stream.vdb"])
def test_reads_and_edits_match_openvdb(samples, tmp_path, name):
    # Active tiles: https://github.com/AcademySoftwareFoundation/openvdb/issues/1397
    # A NaN background: https://github.com/AcademySoftwareFoundation/openvdb/issues/1910
    # Negative indices: https://github.com/mitsuba-renderer/mitsuba2-vdb-converter/issues/1
    # A negative scale: https://github.com/eidosmontreal/unreal-vdb/issues/78
    cache = VdbCache(samples / name)
    volumes = {index: cache.read_volume(index) for index in sort_grid_indices(cache)}
    cache.save(tmp_path / name, {index: double_values(volume) for index, volume in volumes.items()})
    for before, after, volume in zip(
        *read_with_openvdb(samples / name, tmp_path / name), volumes.values(), strict=True
    ):
        assert_matches_openvdb(before, volume)
        assert_matches_openvdb(after, double_values(volume))


def test_level_set_interior_survives_conversion(samples, tmp_path):
    cache = VdbCache(samples / "kinds.vdb")
    assert cache.grids[1].grid_class == "level set"
    write_vdb(tmp_path / "a.vdb", [("ball", cache.read_volume(1))], classes=["level set"])
    [[actual]] = read_with_openvdb(tmp_path / "a.vdb")
    assert actual.values[tuple(np.array(actual.values.shape) // 2)] == -actual.background == -3


def test_integer_indices_are_voxel_centres(tmp_path):
    # https://github.com/MDAnalysis/GridDataFormats/pull/148
    # https://github.com/GPUOpen-LibrariesAndSDKs/RadeonProRenderMayaPlugin/pull/274
    cache = VdbCache("a", encode_vdb([("density", make_exact_volume(voxel_size=2))]))
    cache.save(tmp_path / "a.vdb", {0: make_exact_volume(voxel_size=2, first_index=(-30, 7, 100))})
    [[actual]] = read_with_openvdb(tmp_path / "a.vdb")
    np.testing.assert_array_equal(actual.world_from_index, np.diag([2, 2, 2, 1]))
    assert VdbCache(tmp_path / "a.vdb").grids[0].world_box == ((-61, 13, 199), (-39, 31, 225))


def test_voxel_size_is_the_length_of_a_basis_vector(samples):
    # https://github.com/ZibraAI/ZibraVDBForHoudini/pull/26
    mirrored, rotated, *_ = VdbCache(samples / "placed.vdb").grids
    assert mirrored.voxel_size == rotated.voxel_size == (0.5, 0.5, 0.5)


def test_emptied_grid_is_kept_without_box(samples, tmp_path):
    # https://github.com/AcademySoftwareFoundation/openvdb/pull/1185
    # https://github.com/Traverse-Research/vdb-rs/pull/40
    VdbCache(samples / "pieces.vdb").save(tmp_path / "a.vdb", {1: EMPTY})
    grids = VdbCache(tmp_path / "a.vdb").grids
    assert [grid.name for grid in grids] == ["heat", "smoke", "smoke", ""]
    assert (grids[1].voxel_count, grids[1].index_box, grids[1].world_box) == (0, None, None)
    assert [bool(actual.voxel_count) for actual in read_with_openvdb(tmp_path / "a.vdb")[0]] == [
        True,
        True,
        False,
        True,
    ]


def test_editing_instance_or_parent_leaves_other_instances_unchanged(samples, tmp_path):
    cache = VdbCache(samples / "instances.vdb")
    assert get_tree_bytes(cache.encode_with_edits({}), 1) == b""
    assert cache.grids[1].voxel_count == cache.grids[0].voxel_count
    for edited in range(3):
        cache.save(tmp_path / f"{edited}.vdb", {edited: double_values(cache.read_volume(edited))})
    for edited, openvdb_grids in enumerate(read_with_openvdb(*(tmp_path / f"{edited}.vdb" for edited in range(3)))):
        for index, actual in enumerate(openvdb_grids):
            assert_matches_openvdb(
                actual, double_values(cache.read_volume(index)) if index == edited else cache.read_volume(index)
            )


@pytest.mark.parametrize("stream", [False, True])
def test_read_only_grids_are_reported_and_copied(samples, tmp_path, stream):
    integers = encode_as_type(double_values(make_exact_volume()), "Tree_int32_5_4_3_HalfFloat", name="flags")
    source = merge_files(integers, (samples / "mixed.vdb").read_bytes(), stream=stream)
    cache = VdbCache("mixed", source)
    for index, reason in enumerate(["integers", "on and off", "frustum"]):
        assert reason in cache.grids[index].refusal
        with pytest.raises(CacheError, match=f'mixed: grid "{cache.grids[index].name}".*{reason}'):
            cache.read_volume(index)
    cache.save(tmp_path / "a.vdb", {3: make_exact_volume(5)}, "provenance")
    result = (tmp_path / "a.vdb").read_bytes()
    assert result == cache.encode_with_edits({3: make_exact_volume(5)}, "provenance")
    untouched = slice(57, source.index(b"\4\0\0\0half\x1a"))
    assert (result[:21], result[untouched]) == (source[:21], source[untouched])
    [[actual]] = read_with_openvdb(tmp_path / "a.vdb", names=["half"])
    assert_matches_openvdb(actual, make_exact_volume(5))


def test_grid_of_unknown_length_must_be_last_in_stream():
    density = encode_vdb([("density", make_exact_volume())])
    unknown = encode_vdb([("other", make_exact_volume(1))]).replace(b"Tree_float", b"Tree_ptidx")
    source = merge_files(density, unknown, stream=True)
    assert VdbCache("a", source).encode_with_edits({0: EMPTY}).endswith(get_tree_bytes(unknown, 0))
    with pytest.raises(CacheError, match=r"stream.*holds points"):
        VdbCache("a", merge_files(unknown, density, stream=True))


def test_an_edit_keeps_metadata_but_refreshes_statistics(samples, tmp_path):
    cache = VdbCache(samples / "mixed.vdb")
    cache.save(tmp_path / "a.vdb", {2: make_exact_volume()}, "provenance")
    before, after = (VdbCache(path)._archive for path in (cache.path, tmp_path / "a.vdb"))
    assert before.metadata == after.metadata
    changed = {name for name, _ in before.records[2].metadata.items() ^ after.records[2].metadata.items()}
    stats = {b"file_bbox_max", b"file_bbox_min", b"file_mem_bytes", b"file_voxel_count"}
    assert changed == stats | {b"file_delayed_load", b"vfx_stylize"}
    assert b"file_delayed_load" not in after.records[2].metadata
    reopened = VdbCache(tmp_path / "a.vdb")
    assert (reopened.provenance, reopened.up_axis, reopened.grids[2].value_type) == ("provenance", "y", "half")


def test_unmodified_volume_keeps_its_bytes(samples):
    source = (samples / "kinds.vdb").read_bytes()
    cache = VdbCache("a", source)
    volume = cache.read_volume(0)
    result = cache.encode_with_edits({0: volume}, "provenance")
    assert (get_tree_bytes(result, 0), VdbCache("a", result).provenance) == (get_tree_bytes(source, 0), "provenance")
    volume.values[:] = 7
    assert (VdbCache("a", cache.encode_with_edits({0: volume})).read_volume(0).values == 7).all()


@pytest.mark.parametrize("type_name", ["Tree_float_5_4_3_HalfFloat", "Tree_half_5_4_3"])
def test_float16_overflow_is_rejected(tmp_path, type_name):
    cache = VdbCache("a", encode_as_type(make_exact_volume(), type_name))
    with pytest.raises(CacheError, match="16-bit"):
        cache.save(tmp_path / "a.vdb", {0: replace(make_exact_volume(), values=make_exact_volume().values * 1e5)})
    assert not list(tmp_path.iterdir())


def test_format_version_is_preserved(tmp_path):
    # https://github.com/ChaosGroup/vray-for-houdini/issues/184
    paths = {version: tmp_path / f"{version}.vdb" for version in range(222, 226)}
    for version, path in paths.items():
        VdbCache("a", encode_as_type(make_exact_volume(), "Tree_float_5_4_3", 3, version=version)).save(
            path, {0: make_exact_volume(1)}
        )
        assert VdbCache(path).format == f"VDB {version}"
    for [actual] in read_with_openvdb(*paths.values()):
        assert_matches_openvdb(actual, make_exact_volume(1))


@pytest.mark.parametrize("count", [100, 127, 128, 512, 1536])
def test_blosc_chunks_are_split_as_old_readers_expect(count):
    # https://github.com/AcademySoftwareFoundation/openvdb/issues/226
    chunk = StorageFormat(b"Tree_float_5_4_3", BLOSC).compress_block(np.ones(count, "f4").tobytes())
    version, flags, type_size, block_size = struct.unpack_from("<8xBxBB4xI", chunk)
    is_lz4, is_split = flags >> 5 == 1, not flags & 0x10
    assert (version, is_lz4, is_split) == (2, True, block_size // type_size >= 128)


def test_cache_is_thread_safe(samples):
    cache = VdbCache(samples / "pieces.vdb")

    def encode_edit(index):
        return cache.encode_with_edits({index: double_values(cache.read_volume(index))})

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode_edit, [0, 1, 2, 3] * 10)) == [encode_edit(index) for index in range(4)] * 10
