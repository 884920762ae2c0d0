"""Corrupt files, oversized headers and unwritable outputs."""

import gzip
import resource
import signal
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from cache_samples import (
    assert_same_volume,
    exercise_cache,
    fuzz_file,
    make_grid,
    make_points,
    make_volume,
    save_and_open,
    write_and_open,
    write_native_volumes,
)
from vfx_stylize.caches import guards
from vfx_stylize.caches.formats import open_cache, save_cache
from vfx_stylize.caches.houdini import document, json_codec, volume_primitives
from vfx_stylize.caches.houdini.container import write_compressed
from vfx_stylize.errors import CacheError, OutputError
from vfx_stylize.fields.volume import Volume

EXTENSIONS = [".bgeo.sc", ".bgeo", ".bgeo.gz", ".geo", ".bhclassic", ".h5", ".npz", ".usda", ".usdc", ".abc"]


def write_sample(directory, extension, count=50):
    grids = [] if extension.startswith((".usd", ".bh", ".abc")) else [make_grid(make_volume((9, 3, count // 10)))]
    return write_and_open(
        directory / f"a{extension}", grids=grids, points=None if extension == ".npz" else make_points(count)
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"hello", "no known cache format"),
        (b"PGEOMETRY V5", "classic ASCII"),
        (gzip.compress(bytes(10**6)), "holds no Houdini geometry"),
        (b"[1, 2]", "damaged"),
        (b"[" * 10**5, "nests deeper"),
        (b"[" * 300 + b"]" * 300, "nests deeper"),
        (b"\x7fNSJb" + b"[" * 10**5, "nests deeper"),
        (b"\x7fNSJb[@\x19\xf8" + struct.pack("<Q", 2**40), "4,398,046,511,104 bytes are claimed"),
        # Partio reports 53 and 56: the byte count exceeds 32 bits while the point count does not.
        (b"BgeoV" + struct.pack(">9I", 5, 2**28, *[0] * 7) + b"\0\xff", "4,294,967,296 bytes are claimed"),
    ],
    ids=range(10),
)
def test_invalid_content_is_rejected(tmp_path, data, message):
    (tmp_path / "a.bgeo").write_bytes(data)
    with pytest.raises(CacheError, match=message):
        open_cache(tmp_path / "a.bgeo")


def test_invalid_paths_are_rejected(tmp_path):
    for path, message in [(tmp_path, "directory"), (tmp_path / "a.vdb", "no such file")]:
        with pytest.raises(CacheError, match=message):
            open_cache(path)
    cache = write_sample(tmp_path, ".bgeo")
    for path, message in [(tmp_path / "a.fbx", "names no format"), (cache.path, "is the input")]:
        with pytest.raises(OutputError, match=message):
            save_cache(cache, path, {})


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_truncated_file_is_rejected(tmp_path, extension):
    data = write_sample(tmp_path, extension).path.read_bytes()
    for length in (len(data) // 3, len(data) * 2 // 3, len(data) - 9):
        (tmp_path / f"cut{extension}").write_bytes(data[:length])
        with pytest.raises(CacheError):
            exercise_cache(tmp_path / f"cut{extension}", tmp_path)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_failed_write_leaves_no_file(tmp_path, extension):
    cache = write_sample(tmp_path, extension, 3000)
    with pytest.raises(OutputError, match="cannot be written"):
        save_cache(cache, cache.path / f"b{extension}", {})
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OutputError, match="cannot be written"):
            save_cache(cache, tmp_path / f"b{extension}", {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [cache.path]


def test_oversized_headers_are_rejected(tmp_path):
    geometry = document.read_document(write_sample(tmp_path, ".bgeo").path)
    document.write_document(tmp_path / "points.geo", geometry | {"pointcount": 10**12})
    write_native_volumes(tmp_path / "box.bgeo", ["constantarray", 1.0], (10**4,) * 3)
    write_native_volumes(tmp_path / "filled.bgeo", ["constantarray", 1.0], (1000,) * 3)
    with h5py.File(tmp_path / "dense.h5", "w") as file:
        file.create_dataset("density", (10**4,) * 3, "f4", chunks=(8, 8, 8))
    with h5py.File(write_sample(tmp_path, ".h5").path, "r+") as file:
        del file["points/P"]
        file.create_dataset("points/P", (10**12, 3), "f4", chunks=(8, 3))
    with zipfile.ZipFile(tmp_path / "dense.npz", "w") as archive, archive.open("density.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**4,) * 3})
    for name in ["points.geo", "box.bgeo", "filled.bgeo", "dense.h5", "a.h5", "dense.npz"]:
        with pytest.raises(CacheError, match="past the limit"):
            exercise_cache(tmp_path / name, tmp_path)


@pytest.mark.parametrize("extension", [".bgeo.sc", ".bgeo.gz"])
def test_decompression_bombs_are_rejected(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(json_codec, "BASE_VALUE_LIMIT", 1000)
    write_compressed(tmp_path / f"a{extension}", [b"\x7fNSJb[", b"[]" * 2**21])
    with pytest.raises(CacheError, match="more JSON values"):
        open_cache(tmp_path / f"a{extension}")
    monkeypatch.setattr(guards, "BASE_DECOMPRESSED_BYTE_LIMIT", 2**20)
    with pytest.raises(CacheError, match="would unpack to"):
        open_cache(tmp_path / f"a{extension}")


def test_distant_voxels_fit_only_sparse_formats(tmp_path):
    one = Volume.from_dense(np.ones((1, 1, 1)))
    far = Volume(np.int32([[0] * 3, [10**6] * 3]), one.values.repeat(2, 0), one.active.repeat(2, 0))
    cache = save_and_open(write_and_open(tmp_path / "a.h5", grids=[make_grid(far)]), tmp_path / "b.bgeo.sc")
    assert cache.read_volume(0).index_box() == far.index_box()
    with pytest.raises(OutputError, match="1000001 x 1000001 x 1000001"):
        save_cache(cache, tmp_path / "c.npz", {})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h5", "b.bgeo.sc"]


@pytest.mark.parametrize("extension", [".bgeo.sc", ".geo", ".h5"])
def test_non_finite_values_round_trip(tmp_path, extension):
    points, volume = make_points(3000), Volume.from_dense([[[np.nan, np.inf, 1]]])
    points.positions[:2] = [[np.nan], [np.inf]]
    cache = write_and_open(tmp_path / f"a{extension}", points=points, grids=[make_grid(volume)])
    assert_same_volume(cache.read_volume(0), volume)
    np.testing.assert_array_equal(cache.describe_points().world_box[1], points.positions[2:].max(axis=0))


@pytest.mark.parametrize("kind", ["link", "storage", "newer"])
def test_hdf5_external_data_and_newer_layout_are_rejected(tmp_path, kind):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["density"] = h5py.ExternalLink("other.h5", "density")
        elif kind == "storage":
            file.create_dataset("density", (2, 2, 2), "f4", external=[(str(tmp_path / "other.raw"), 0, 32)])
        else:
            file.attrs["vfx_stylize_format"] = 2
    with pytest.raises(CacheError, match="Upgrade" if kind == "newer" else "another file"):
        open_cache(tmp_path / "a.h5")


def test_npz_is_never_unpickled(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "a.npz", density=np.full((1, 1, 1), Touch()), vfx_stylize=np.array(Touch()))
    with pytest.raises(CacheError):
        open_cache(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_codecs_import_lazily_and_missing_usd_has_remedy(tmp_path):
    script = """
import sys
sys.modules["pxr"] = None
from vfx_stylize.caches.formats import open_cache
open_cache(sys.argv[1]).describe_points()
print({"h5py", "torch", "warp", "scipy"} & set(sys.modules))
open_cache(sys.argv[2])
"""
    paths = [write_sample(tmp_path, extension).path for extension in (".bgeo.sc", ".usda")]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.stdout == "set()\n"
    assert "pip install usd-core" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("extension", [".bgeo.sc", ".geo", ".bhclassic", ".npz", "native"])
def test_fuzzed_files_raise_only_stylize_error(tmp_path, extension):
    payload = volume_primitives.encode_voxel_tiles(make_volume((17, 2, 2)), (17, 2, 2))
    native = write_native_volumes(tmp_path / "native.bgeo", payload, (17, 2, 2), count=2)
    source = native if extension == "native" else write_sample(tmp_path, extension, 10).path
    assert fuzz_file(source, tmp_path, iteration_count=100, seed=0) > 20
