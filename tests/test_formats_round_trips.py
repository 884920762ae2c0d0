"""Random geometry and grids through each codec, and the kinds of content that no sample has."""

import struct
import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pxr import Sdf, Usd, UsdGeom

import openvdb_reader
from cache_samples import (
    assert_same_points,
    assert_same_volume,
    get_strings,
    make_grid,
    make_points,
    make_volume,
    save_and_open,
    to_builtin_types,
    write_and_open,
    write_native_volumes,
)
from vfx_stylize.caches.formats import list_conversion_losses, open_cache
from vfx_stylize.caches.houdini import document, json_codec, volume_primitives
from vfx_stylize.caches.houdini.attributes import Attribute, decode_group
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.points import StringAttribute

quick_settings = settings(max_examples=12, derandomize=True, deadline=None, database=None)
sides = st.tuples(*[st.integers(1, 35)] * 3)
seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("extension", [".bgeo.sc", ".bgeo", ".geo", ".bhclassic", ".h5", ".usda", ".usdc"])
@quick_settings
@given(count=st.sampled_from([0, 1, 3, 1025]), size=st.integers(1, 9), dtype=st.sampled_from("efdbiq"), seed=seeds)
def test_points_round_trip(tmp_path_factory, extension, count, size, dtype, seed):
    extra = np.random.default_rng(seed).integers(-99, 99, (count, size) if size > 1 else count).astype(dtype)
    points = make_points(count, seed).with_attributes({"extra": extra})
    cache = write_and_open(tmp_path_factory.mktemp("points") / f"a{extension}", points=points, provenance="é\n")
    assert_same_points(cache.read_points(), points, groups=extension != ".bhclassic")
    assert (cache.provenance, cache.describe_points().count) == ("é\n", count)


@pytest.mark.parametrize("extension", [".bgeo.sc", ".geo", ".h5", ".npz"])
@quick_settings
@given(shape=sides, first=st.tuples(*[st.integers(-999, 999)] * 3), vector=st.booleans(), seed=seeds)
def test_grids_round_trip_with_edits(tmp_path_factory, extension, shape, first, vector, seed):
    directory, transform = tmp_path_factory.mktemp("grids"), np.eye(4)
    transform[:3] += np.random.default_rng(seed).normal(size=(3, 4)) / 5
    options = {"shape": (*shape, 3) if vector else shape, "world_from_index": transform, "staggered": vector}
    volume, edited = make_volume(seed=seed, first_index=first, **options), make_volume(seed=seed + 1, **options)
    cache = write_and_open(
        directory / f"a{extension}", grids=[make_grid(volume), make_grid(volume), make_grid(make_volume((0, 0, 0)), "")]
    )
    after = save_and_open(cache, directory / f"b{extension}", {1: edited}, "made by")
    assert ([info.name for info in after.grids], after.provenance) == (["density", "density", ""], "made by")
    assert_same_volume(after.read_volume(0), volume)
    assert_same_volume(after.read_volume(1), edited)
    assert after.read_volume(2).index_box() is None


@settings(quick_settings, max_examples=60)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.text(), inner, max_size=4),
    )
    | st.lists(st.integers(-(2**40), 2**40), min_size=16)
    | st.lists(st.booleans(), min_size=1, max_size=70).map(np.array)
)
def test_binary_json_round_trips(tree):
    assert to_builtin_types(
        json_codec.decode_binary(memoryview(b"".join(json_codec.encode_binary(tree))), 10**6)
    ) == to_builtin_types(tree)


def test_big_endian_json_with_redefined_string_tokens():
    data = b"\x7fbJSN[+\x00\x01a&\x00-\x00+\x00\x01b@&\x02\x00\x00@\x12\x02\x01\x00\x00\x02@\x10\x02\x00\x00\x00\x02]"
    assert to_builtin_types(json_codec.decode_binary(memoryview(data), 99)) == [
        "a",
        ["b", "b"],
        [256, 2],
        [False, True],
    ]


@quick_settings
@given(count=st.integers(1, 40), seed=seeds)
def test_constant_pages_and_packing(count, seed):
    random = np.random.default_rng(seed)
    rows, flags, data = random.random((count, 4)), random.random((2, -(-count // 4))) < 0.5, []
    for page in range(flags.shape[1]):
        for constant, columns in zip(flags[:, page], [slice(0, 3), slice(3, 4)], strict=True):
            part = rows[4 * page : 4 * page + 4, columns]
            part[:] = part[0] if constant else part
            data += part[: 1 if constant else 4].ravel().tolist()
    block = {"storage": "fpreal64", "pagesize": 4, "packing": [3, 1], "constantpageflags": flags, "rawpagedata": data}
    attribute = Attribute({"name": "P", "type": "numeric"}, {"size": 4, "values": block})
    np.testing.assert_array_equal(attribute.decode_numbers(count), rows)


@pytest.mark.parametrize("selection", [["ordered", [2, 1]], ["unordered", ["boolRLE", [1, False, 2, True]]]])
def test_group_encodings(selection):
    assert decode_group(["selection", selection], 3).tolist() == [False, True, True]


@quick_settings
@given(shape=sides, seed=seeds)
def test_editing_native_volume_keeps_box_and_unshares_payload(tmp_path_factory, shape, seed):
    directory, values = tmp_path_factory.mktemp("native"), np.random.default_rng(seed).random(shape, "f4")
    corners = [
        (x, y, z) for z in range(0, shape[2], 16) for y in range(0, shape[1], 16) for x in range(0, shape[0], 16)
    ]
    tiles = [["compression", 0, "data", values[x : x + 16, y : y + 16, z : z + 16].ravel("F")] for x, y, z in corners]
    payload = ["tiledarray", ["version", 1, "compressiontypes", ["raw"], "tiles", tiles]]
    cache = open_cache(write_native_volumes(directory / "a.bgeo", payload, shape, count=2))
    np.testing.assert_allclose(cache.grids[0].world_box, [[9, -2, -3], [11, 2, 3]])
    larger, box = make_volume((40, 40, 40), seed, first_index=(-2, -2, -2)), cache.grids[0].domain
    larger = replace(larger, world_from_index=cache.read_volume(0).world_from_index)
    after = save_and_open(cache, directory / "b.bgeo.sc", {0: larger})
    np.testing.assert_array_equal(after.read_volume(0).to_dense(box), larger.to_dense(box))
    np.testing.assert_array_equal(after.read_volume(1).to_dense(box), values)
    output = save_and_open(after, directory / "c.geo", {1: larger}).path
    assert len(document.get_shared_voxels(document.read_document(output))) == 2


def test_native_volume_class_and_read_only_reasons(tmp_path):
    def describe_native_volume(payload=("constantarray", 1.0), **fields):
        return open_cache(write_native_volumes(tmp_path / "a.bgeo", list(payload), (2, 2, 2), **fields)).grids[0]

    assert describe_native_volume(visualization={"mode": "iso"}).grid_class == "level set"
    assert "tapered" in describe_native_volume(taperx=0.5).refusal
    assert "vectors" in describe_native_volume(["constantarray", [0.0, 1.0, 0.0]]).refusal
    payload = volume_primitives.encode_voxel_tiles(make_volume((2, 2, 2)), (2, 2, 2))
    payload[1][-1][0][1] = 4
    assert "FP32Range" in describe_native_volume(payload).refusal


def test_moving_particles_does_not_move_volume_anchor(tmp_path):
    volume, points = make_volume(voxel_size=0.1), make_points()
    cache = write_and_open(tmp_path / "a.bgeo.sc", points=points, grids=[make_grid(volume)])
    changes = {"P": points.positions + np.float32(5), "Cd": points.positions}
    after = save_and_open(cache.with_point_attributes(changes), tmp_path / "b.bgeo")
    assert_same_points(after.read_points(), points.with_attributes(changes))
    assert not document.get_attributes(document.read_document(after.path), "point")["P"].decode_numbers(51)[50].any()
    assert any("50 points" in message for message in list_conversion_losses(cache, tmp_path / "c.npz"))


def test_openvdb_reads_the_stream_inside_a_primitive(tmp_path):
    volume = make_volume((30, 30, 30))
    cache = write_and_open(tmp_path / "a.bgeo.sc", grids=[make_grid(volume)])
    (primitive,) = document.find_primitives(document.read_document(cache.path)["primitives"], {"VDB"})
    (tmp_path / "stream.vdb").write_bytes(b"".join(tile.tobytes() for tile in primitive.fields["vdb"][1:]))
    ((actual,),) = openvdb_reader.read_with_openvdb(tmp_path / "stream.vdb")
    np.testing.assert_array_equal(actual.values, volume.to_dense())


def test_fluid_compress_is_rejected_with_remedy(tmp_path):
    geometry = document.read_document(write_and_open(tmp_path / "a.bgeo", points=make_points()).path)
    geometry = document.merge_attributes(
        geometry, "global", [Attribute.from_values("fluidcompress_particlesep", np.ones(1))]
    )
    document.write_document(
        tmp_path / "b.bgeo", geometry | {"primitives": [document.make_primitive_entry("PackedGeometry", {})]}
    )
    with pytest.raises(CacheError, match="Unpack"):
        open_cache(tmp_path / "b.bgeo").with_point_attributes({})


@pytest.mark.parametrize(
    ("name", "magic"),
    [("a.1.BGEO.SC", b"scf1"), ("a.bgeosc", b"scf1"), ("a.geo.sc", b"scf1"), ("a.bgeogz", b"\x1f"), ("a.USDA", b"#")],
)
def test_extension_variants(tmp_path, name, magic):
    """OpenPype report 3098."""
    cache = write_and_open(tmp_path / name, points=make_points())
    assert cache.path.read_bytes().startswith(magic)
    assert_same_points(cache.read_points(), make_points())


def test_sc_index_has_offset_of_each_chunk(tmp_path):
    data = write_and_open(tmp_path / "a.bgeo.sc", points=make_points(80_000)).path.read_bytes()
    *offsets, chunk, last, length = struct.unpack(">5Q", data[-44:-4])
    assert (chunk, length) == (2**20, 32)
    assert [struct.unpack_from("<4xI", data, 12 + offset)[0] for offset in [0, *offsets]] == [chunk, chunk, last]


def test_repeated_reads_do_not_leak_memory(tmp_path):
    path = write_and_open(tmp_path / "a.bgeo.sc", points=make_points(80_000)).path
    tracemalloc.start()
    for _ in range(3):
        open_cache(path).read_points()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < path.stat().st_size / 10


@pytest.mark.parametrize("order", ["C", "F"])
def test_foreign_npz_keeps_shape_dtype_and_other_arrays(tmp_path, order):
    density = np.asarray(make_volume().to_dense(((0, 0, 0), (11, 20, 6))), "f8", order=order)
    np.savez(tmp_path / "a.npz", density=density, steps=np.arange(3), flags=np.ones((2, 2, 2), int))
    cache = open_cache(tmp_path / "a.npz")
    assert [info.refusal for info in cache.grids] == [None, "it holds integers"]
    save_and_open(
        cache, tmp_path / "b.npz", {0: replace(cache.read_volume(0), values=cache.read_volume(0).values * 2)}, "made by"
    )
    with np.load(tmp_path / "b.npz") as arrays:
        np.testing.assert_array_equal(arrays["density"], density * 2, strict=True)
        assert arrays["steps"].tolist() == [0, 1, 2]


def test_foreign_hdf5_keeps_other_content(tmp_path):
    density = make_volume().to_dense()
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["fields/density"], file["log"] = density, "stable"
        file["fields/density"].attrs["voxel_size"] = 0.25
    cache = open_cache(tmp_path / "a.h5")
    assert (cache.grids[0].name, cache.grids[0].voxel_size) == ("density", (0.25,) * 3)
    save_and_open(cache, tmp_path / "b.h5", {0: replace(cache.read_volume(0), values=cache.read_volume(0).values * 2)})
    with h5py.File(tmp_path / "b.h5") as file:
        np.testing.assert_array_equal(file["fields/density"], density * 2)
        assert file["log"][()] == b"stable"


def test_hdf5_point_edits_round_trip(tmp_path):
    points = replace(make_points(3), string_attributes={"a/b": StringAttribute(("",), np.int32([0, -1, 0]))})
    changes = {"P": points.positions * 2, "Cd": points.positions}
    cache = write_and_open(tmp_path / "a.h5", points=points).with_point_attributes(changes)
    assert_same_points(save_and_open(cache, tmp_path / "b.h5").read_points(), points.with_attributes(changes))
    with pytest.raises(ValueError, match="do not fit"):
        cache.with_point_attributes({"v": np.zeros(3)})


def test_usd_transforms_indexed_primvars_and_references(tmp_path):
    inner = Usd.Stage.CreateNew(str(tmp_path / "inner.usda"))
    points = UsdGeom.Points.Define(inner, "/fluid")
    for time in (1, 2):
        points.GetPointsAttr().Set([(time, 0, 0), (0, 1, 0)], time)
    points.GetWidthsAttr().Set([1])
    points.CreateDisplayColorPrimvar("vertex").Set([(1, 0, 0)])
    points.GetDisplayColorPrimvar().SetIndices([0, 0])
    UsdGeom.PrimvarsAPI(points).CreateIndexedPrimvar(
        "kind", Sdf.ValueTypeNames.StringArray, ["b", "a"], [1, 0], "vertex"
    )
    inner.Save()
    outer = Usd.Stage.CreateNew(str(tmp_path / "a.usda"))
    UsdGeom.Xform.Define(outer, "/world").AddScaleOp().Set((2, 2, 2))
    outer.DefinePrim("/world/fluid").GetReferences().AddReference("./inner.usda", "/fluid")
    outer.Save()
    cache = open_cache(tmp_path / "a.usda")
    before = cache.read_points()
    assert (before.positions.tolist(), before.attributes["pscale"].tolist()) == ([[2, 0, 0], [0, 2, 0]], [1, 1])
    assert (get_strings(before.string_attributes["kind"]), cache.sample_times) == (["a", "b"], (1, 2))
    changes = {"P": before.positions + 1, "Cd": np.eye(2, 3, dtype="f4")}
    after = save_and_open(cache.with_point_attributes(changes), tmp_path / "out/b.usda")
    assert_same_points(after.read_points(), before.with_attributes(changes))
    assert_same_points(open_cache(after.path, time=2).read_points(), open_cache(cache.path, time=2).read_points())
    assert "@../inner.usda@" in after.path.read_text()
