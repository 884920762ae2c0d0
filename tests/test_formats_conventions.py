"""Refusals of the formats that are not read, producers' layouts, and the units of the USD that is written."""

import gzip
from dataclasses import replace

import numpy as np
import pytest

import vfx_stylize
from vfx_stylize.caches.formats import list_conversion_losses, open_cache, save_cache
from vfx_stylize.errors import CacheError, OutputError

POINTS_PRIM = 'def Points "dust" {\npoint3f[] points = [(1, 2, 3)]\n}'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.nvdb", b"NanoVDB0", "NanoVDB.*nanovdb_convert"),
        ("a.vdb", b"NanoVDB2", "NanoVDB.*nanovdb_convert"),
        ("a.dat", b"# vtk DataFile Version 4.1\n", "VTK.*vfx_stylize.write"),
        ("a.xml", b'<?xml version="1.0"?>\n<VTKFile type="ImageData">', "VTK"),
        ("a.prt", b"\xc0PRT\r\n\x1a\n", "PRT.*partconvert"),
        ("a.bin", b"\xda\xba\xfa\x00", "RealFlow.*partconvert"),
        ("a.0001.AUR", b"", "empty"),
        ("a.0001.AUR", b"data", r"Phoenix.*\.vdb"),
        ("a.fxd", b"data", "FumeFX"),
        ("a.f3d", b"\x89HDF\r\n\x1a\n", "Field3D"),
        ("a.f3d", b"Ogawa", "Field3D"),
        ("a.abc", b"\x89HDF\r\n\x1a\n", "Alembic"),
        ("a.usdz", b"PK\x03\x04", "USDZ"),
        ("a.uni", gzip.compress(b"MNT3"), "Mantaflow.*OpenVDB"),
        ("a.npy", b"\x93NUMPY", "numpy.savez"),
        ("a.vdb", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.png", b"\x89PNG", "image.*--style"),
        ("a.usda", b'#usda 1.0\ndef Volume "smoke" {\n}', r"\.vdb files.*--scene"),
    ],
    ids=range(18),
)
def test_refusal_names_the_format_and_a_conversion(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CacheError, match=message):
        open_cache(tmp_path / name)


def test_supported_content_is_read_under_another_extension(tmp_path):
    vfx_stylize.write(tmp_path / "a.vdb", {"density": np.ones((4, 4, 4), np.float32)})
    assert open_cache((tmp_path / "a.vdb").rename(tmp_path / "a.raw")).grids[0].name == "density"


@pytest.mark.parametrize("shape", [(4, 9, 6, 1), (1, 4, 9, 6, 1), (1, 4, 9, 6, 3)])
@pytest.mark.parametrize("order", "CF")
def test_npz_batch_and_channel_axes_are_kept(tmp_path, shape, order):
    array = np.random.default_rng(0).random(shape, np.float32).copy(order)
    np.savez(tmp_path / "a.npz", x=array, y=np.ones((1, 1, 1, 1)))
    cache = open_cache(tmp_path / "a.npz")
    assert ([grid.name for grid in cache.grids], cache.producer_hints) == (["x"], {"channel axis"})
    volume = cache.read_volume(0)
    np.testing.assert_array_equal(volume.to_dense(cache.grids[0].index_box), array.squeeze())
    save_cache(cache, tmp_path / "b.npz", {0: replace(volume, values=2 * volume.values)})
    np.testing.assert_array_equal(np.load(tmp_path / "b.npz")["x"], 2 * array, strict=True)


def test_vdb_hints_hold_the_creator_and_metadata_names(tmp_path):
    vfx_stylize.write(tmp_path / "a.vdb", {"density": np.ones((4, 4, 4), np.float32)})
    assert {"vfx-stylize", "creator", "file_bbox_min"} <= open_cache(tmp_path / "a.vdb").producer_hints


def read_stated_conventions(path):
    layer = pytest.importorskip("pxr.Sdf").Layer.OpenAsAnonymous(str(path))
    return tuple(layer.pseudoRoot.HasInfo(key) and layer.pseudoRoot.GetInfo(key) for key in ("metersPerUnit", "upAxis"))


def test_new_usd_states_metres_and_the_up_axis(tmp_path):
    vfx_stylize.write(tmp_path / "a.bgeo", {"P": np.ones((4, 3), np.float32)})
    for up_axis, expected in ((None, "Y"), ("z", "Z")):
        save_cache(open_cache(tmp_path / "a.bgeo"), tmp_path / "a.usdc", {}, up_axis=up_axis)
        assert read_stated_conventions(tmp_path / "a.usdc") == (1, expected)


@pytest.mark.parametrize(
    ("metadata", "expected"), [('metersPerUnit = 0.1\nupAxis = "Z"', (0.1, "Z")), ("", (0.01, "Y"))]
)
def test_edited_usd_states_the_conventions_of_its_source(tmp_path, metadata, expected):
    (tmp_path / "a.usda").write_text(f"#usda 1.0\n(\n{metadata}\n)\n{POINTS_PRIM}")
    cache = open_cache(tmp_path / "a.usda")
    save_cache(cache, tmp_path / "b.usdc", {})
    assert read_stated_conventions(tmp_path / "b.usdc") == expected
    assert ("unit of 0.1 m" in " ".join(list_conversion_losses(cache, tmp_path / "b.bgeo"))) == bool(metadata)


def test_conversion_without_units_is_replaced_but_other_usd_is_not(tmp_path):
    source, output = tmp_path / "a.bgeo", tmp_path / "a.usda"
    save_cache(open_cache(write_points(tmp_path / "in.usda")), source, {})
    save_cache(open_cache(source), output, {})
    output.write_text(output.read_text().replace("metersPerUnit = 1", ""))
    vfx_stylize.convert(source, output)
    assert read_stated_conventions(output) == (1, "Y")
    with pytest.raises(OutputError):
        vfx_stylize.convert(source, write_points(output))


def write_points(path):
    path.write_text(f"#usda 1.0\n{POINTS_PRIM}")
    return path
