"""Invalid files and unwritable outputs give a correct result or a prompt error, and leave no temporary files."""

import resource
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from openvdb_reader import read_with_openvdb, run_openvdb
from vdb_samples import encode_as_type, make_exact_volume
from vfx_stylize.caches.vdb import VdbCache, encode_vdb, write_vdb
from vfx_stylize.errors import CacheError, OutputError
from vfx_stylize.fields.volume import Volume

VALID_VDB = encode_vdb([("density", make_exact_volume())])


def test_fuzzed_files_decode_or_raise_cache_error():
    fuzzer = Path(__file__).with_name("vdb_fuzzer.py")
    result = subprocess.run([sys.executable, fuzzer, "0", "1500"], capture_output=True, text=True, check=False)
    assert result.stderr == ""
    assert 300 < int(result.stdout) < 1400


@pytest.mark.parametrize("stream", [False, True])
def test_truncated_file_is_rejected_on_open(stream):
    # Skipping a bad frame would shift the shot's timing: https://github.com/eidosmontreal/unreal-vdb/issues/92
    data = encode_vdb([("density", make_exact_volume()), ("heat", make_exact_volume(1))], stream=stream)
    for size in [*range(300), *range(300, len(data), 97), len(data) - 1]:
        with pytest.raises(CacheError, match=r"^cut\.vdb: is "):
            VdbCache("cut.vdb", data[:size])


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"\x89PNG", "not a VDB"),
        (8, struct.pack("<I", 221), "format 221"),
        (8, struct.pack("<I", 226), "format 226"),
        (57, b"\xff" * 4, "metadata entries"),
        (61, b"\xff" * 4, "bytes in a string"),
        (VALID_VDB.index(b"density") - 8, b"\xff\xff\xff\x7f", "grids"),
        (VALID_VDB.index(b"5_4_3") + 25, struct.pack("<q", 1 << 44), "cut short"),
    ],
)
def test_invalid_header_is_rejected(offset, patch, message):
    with pytest.raises(CacheError, match=message):
        VdbCache("a", VALID_VDB[:offset] + patch + VALID_VDB[offset + len(patch) :])


def test_oversized_chunk_is_not_decompressed():
    data = encode_vdb([("density", Volume.from_dense(np.ones((8, 8, 8))))])
    with pytest.raises(CacheError, match="wrong size"):
        VdbCache("a", data.replace(struct.pack("<II", 2048, 2048), struct.pack("<II", 2**31 - 99, 2048))).read_volume(0)


def test_singular_transform_makes_grid_read_only():
    data = encode_vdb([("density", make_exact_volume(voxel_size=0.3))]).replace(struct.pack("<d", 0.3), bytes(8))
    assert "flat" in VdbCache("a", data).grids[0].refusal


def test_huge_tiles_are_rejected_and_distant_voxels_stay_sparse(tmp_path):
    run_openvdb(
        """
huge, far = vdb.FloatGrid(), vdb.FloatGrid()
huge.name, far.name = "huge", "far"
huge.fill((0, 0, 0), (8191, 8191, 8191), 1.0)
for voxel in [(0, 0, 0), (10**6, -(10**6), 10**6)]:
    far.getAccessor().setValueOn(voxel, 2.0)
vdb.write("a.vdb", [huge, far])
""",
        tmp_path,
    )
    cache = VdbCache(tmp_path / "a.vdb")
    with pytest.raises(CacheError, match="tiles cover more than"):
        cache.read_volume(0)
    far = cache.read_volume(1)
    assert far.values.shape == (2, 8, 8, 8)
    far.values[far.active] = 3
    cache.save(tmp_path / "b.vdb", {1: far})
    [[actual_far, actual_huge]] = read_with_openvdb(tmp_path / "b.vdb", probes=[far.origins])
    assert (actual_far.values.sum(), actual_huge.voxel_count) == (6, 8192**3)


def test_memory_error_becomes_cache_error(tmp_path):
    run_openvdb("g = vdb.FloatGrid(); g.fill((0, 0, 0), (1023, 1023, 511), 1.0); vdb.write('a.vdb', [g])", tmp_path)
    code = (
        "import resource; from vfx_stylize.caches.vdb import VdbCache\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)); VdbCache('a.vdb').read_volume(0)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "CacheError: a.vdb: holds more voxels than fit in memory" in result.stderr


def test_double_overflow_becomes_infinity_without_warning(recwarn):
    data = encode_as_type(Volume.from_dense([[[0.625]]]), "Tree_double_5_4_3", 2)
    volume = VdbCache("a", data.replace(struct.pack("<d", 0.625), struct.pack("<d", 1e300))).read_volume(0)
    assert (volume.to_dense().tolist(), len(recwarn)) == ([[[np.inf]]], 0)


def test_missing_or_changed_file_is_named_in_error(tmp_path):
    with pytest.raises(CacheError, match=r"a\.vdb: cannot be read"):
        VdbCache(tmp_path / "a.vdb")
    (tmp_path / "a.vdb").write_bytes(VALID_VDB)
    cache = VdbCache(tmp_path / "a.vdb")
    write_vdb(tmp_path / "a.vdb", [("other", make_exact_volume(1))])
    with pytest.raises(CacheError, match="changed"):
        cache.read_volume(0)


@pytest.fixture(params=["save", "write_vdb"])
def write_output(request):
    if request.param == "save":
        return lambda path: VdbCache("a", VALID_VDB).save(path, {0: make_exact_volume(1)})
    return lambda path: write_vdb(path, [("density", make_exact_volume(1))])


def test_full_disk_preserves_existing_output(tmp_path, write_output):
    (tmp_path / "a.vdb").write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # A file size limit makes a write fail part way, as a full disk does.
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OutputError, match=r"a\.vdb: cannot be written"):
            write_output(tmp_path / "a.vdb")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_unwritable_directory_leaves_no_file(tmp_path, write_output):
    # Permissions do not stop root, but a regular file at the directory's path does.
    (tmp_path / "directory").touch()
    with pytest.raises(OutputError, match="cannot be written"):
        write_output(tmp_path / "directory" / "a.vdb")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]
