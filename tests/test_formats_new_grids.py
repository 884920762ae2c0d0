"""Grids that a save adds, and grids on a finer lattice than those that they replace."""

import struct
from dataclasses import replace

import h5py
import numpy as np
import pytest

from cache_samples import (
    assert_same_points,
    assert_same_volume,
    make_grid,
    make_points,
    make_volume,
    to_builtin_types,
    write_and_open,
    write_native_volumes,
)
from openvdb_reader import read_with_openvdb, run_openvdb
from vdb_samples import EMPTY, assert_matches_openvdb, encode_as_type, get_tree_bytes, make_exact_volume, merge_files
from vfx_stylize.caches.formats import open_cache, save_cache
from vfx_stylize.caches.houdini import document
from vfx_stylize.caches.houdini.attributes import Attribute, decode_group
from vfx_stylize.caches.houdini.json_codec import parse_record
from vfx_stylize.caches.vdb import VdbCache
from vfx_stylize.caches.vdb.blocks import ZLIB
from vfx_stylize.errors import OutputError
from vfx_stylize.fields.volume import Volume

EXTENSIONS = [".vdb", ".bgeo.sc", ".geo", ".h5", ".npz"]
TILTED = np.array([[0, 0.5, 0, 1], [-0.25, 0, 0.1, 2], [0, 0, 0.5, 3], [0, 0, 0, 1]])
COLOUR = make_volume((5, 9, 4, 3), 1, voxel_size=0.5, first_index=(-2, 3, 0))
OFFSET = make_volume((4, 4, 10, 3), 2, world_from_index=TILTED)
HEAT = make_volume((9, 3, 3), 3)


def save_with_grids(cache, path, volumes=None, **added):
    save_cache(cache, path, volumes or {}, "record", added)
    return open_cache(path)


def read_volumes(cache):
    return {info.name: cache.read_volume(index) for index, info in enumerate(cache.grids)}


def upsample_volume(volume, factor, first_index=0):
    """Subdivide each voxel by `factor`. The first subvoxel of voxel 0 gets the index `first_index`."""
    low, _ = volume.index_box()
    coarse_from_fine = np.diag([1 / factor] * 3 + [1])
    coarse_from_fine[:3, 3] = (0.5 - first_index) / factor - 0.5
    values = volume.to_dense().repeat(factor, 0).repeat(factor, 1).repeat(factor, 2)
    first = tuple(factor * index + first_index for index in low)
    return Volume.from_dense(values, world_from_index=volume.world_from_index @ coarse_from_fine, first_index=first)


@pytest.mark.parametrize("target", EXTENSIONS)
@pytest.mark.parametrize("source", EXTENSIONS)
def test_grids_are_added_replaced_and_refined_in_and_between_formats(tmp_path, source, target):
    density, fuel = make_volume(world_from_index=TILTED, first_index=(-3, 0, 9)), make_volume(seed=4)
    grids = [
        make_grid(HEAT, "Cd"),
        make_grid(density, "surface", "level set"),
        make_grid(fuel, "Cd"),
        make_grid(fuel, "fuel"),
    ]
    cache = write_and_open(tmp_path / f"in{source}", grids=grids)
    added = {"Cd": COLOUR, "displacement": OFFSET, "heat/2": HEAT, "nothing": EMPTY}
    actual = save_with_grids(cache, tmp_path / f"out{target}", {0: fuel, 1: upsample_volume(density, 3)}, **added)
    assert [(info.name, info.grid_class) for info in actual.grids] == [
        *[("surface", "level set"), ("fuel", "fog")],
        *[("Cd", "unknown"), ("displacement", "unknown"), ("heat/2", "fog"), ("nothing", "fog")],
    ]
    for name, volume in {"surface": upsample_volume(density, 3), "fuel": fuel, **added}.items():
        assert_same_volume(read_volumes(actual)[name], volume)
    np.testing.assert_allclose(actual.grids[0].world_box, cache.grids[1].world_box)
    assert (actual.provenance, actual.read_points()) == ("record", None)


@pytest.mark.parametrize("name", ["a.bgeo.sc", "a.h5"])
def test_grid_is_added_to_particle_file(tmp_path, name):
    cache = write_and_open(tmp_path / name, points=make_points()).with_point_attributes(
        {"P": make_points(seed=1).positions}
    )
    actual = save_with_grids(cache, tmp_path / f"out{name}", Cd=COLOUR)
    assert_same_points(actual.read_points(), cache.read_points())
    assert_same_volume(actual.read_volume(0), COLOUR)
    assert [grid.name for grid in save_with_grids(cache, tmp_path / "out.vdb", Cd=COLOUR).grids] == ["Cd", "points"]


@pytest.mark.parametrize(("source", "target"), [("a.bhclassic", "b.bgeo"), ("a.usda", "b.usda"), ("a.h5", "b.usda")])
def test_points_only_format_rejects_added_grid(tmp_path, source, target):
    with pytest.raises(OutputError, match='cannot take the grid "Cd"'):
        save_with_grids(
            write_and_open(tmp_path / source, points=replace(make_points(), groups={})), tmp_path / target, Cd=COLOUR
        )
    assert not (tmp_path / target).exists()


@pytest.mark.parametrize("added", [{"": HEAT}, {"a\x1e0": HEAT}, {"uv": make_volume((2, 2, 2, 2))}])
def test_invalid_added_grid_is_rejected(tmp_path, added):
    with pytest.raises(OutputError, match=r"cannot name a grid|neither a scalar nor"):
        save_with_grids(write_and_open(tmp_path / "a.vdb", grids=[make_grid(HEAT)]), tmp_path / "b.vdb", **added)


def test_openvdb_reads_added_and_finer_grids_with_their_types(tmp_path):
    script = """
parent = vdb.FloatGrid()
parent.name = "Cd"
parent.fill((0, 0, 0), (9, 9, 9), 0.5)
instance, density = parent.copy(), parent.deepCopy()
instance.name, density.name, density.saveFloatAsHalf, density["shot"] = "copy", "density", True, "sq10"
density.gridClass, density.transform = vdb.GridClass.FOG_VOLUME, vdb.createLinearTransform(0.2)
vdb.write("in.vdb", [parent, instance, density])
"""
    run_openvdb(script, tmp_path)
    cache = open_cache(tmp_path / "in.vdb")
    fine = upsample_volume(cache.read_volume(2), 4)
    output = save_with_grids(cache, tmp_path / "out.vdb", {2: fine}, Cd=COLOUR, displacement=OFFSET)
    actual = {item.name: item for item in read_with_openvdb(output.path)[0]}
    for name, volume in {"Cd": COLOUR, "displacement": OFFSET, "density": fine, "copy": cache.read_volume(1)}.items():
        assert_matches_openvdb(actual[name], volume)
    types = [
        (actual[name].metadata["vector_type"], actual[name].metadata["is_local_space"])
        for name in ("Cd", "displacement")
    ]
    assert types == [("invariant", False), ("contravariant relative", False)]
    expected_metadata = {"shot": "sq10", "class": "fog volume", "is_saved_as_half_float": True}
    assert expected_metadata.items() <= actual["density"].metadata.items()


@pytest.mark.parametrize("stream", [False, True])
def test_grid_is_added_to_old_vdb_without_blosc(tmp_path, stream):
    data = merge_files(encode_as_type(make_exact_volume(), "Tree_float_5_4_3", ZLIB, version=222), stream=stream)
    VdbCache("old", data).save(tmp_path / "a.vdb", {}, added={"Cd": COLOUR})
    assert get_tree_bytes((tmp_path / "a.vdb").read_bytes(), 0) == get_tree_bytes(data, 0)
    assert_same_volume(open_cache(tmp_path / "a.vdb").read_volume(1), COLOUR)
    if not stream:
        [[actual]] = read_with_openvdb(tmp_path / "a.vdb", names=["Cd"])
        assert_matches_openvdb(actual, COLOUR)
        assert actual.metadata["file_compression"] == "zip + active values"


def test_upsampled_blender_grid_updates_resolution_metadata(shared, tmp_path):
    cache = open_cache(shared / "caches/vdb/manta-c42/fluid_data_0001.vdb")
    index = [info.name for info in cache.grids].index("density")
    fine = upsample_volume(cache.read_volume(index), 2)
    output = save_with_grids(cache, tmp_path / "a.vdb", {index: fine})
    [[actual]] = read_with_openvdb(output.path, names=["density"])
    assert_matches_openvdb(actual, fine)
    assert (output.grids[index].domain, output.up_axis) == (((0, 0, 0), (249, 249, 119)), "z")
    assert output._archive.records[index].metadata[b"file_voxel_size"] == (b"float", struct.pack("<f", 0.4))
    assert output.grids[index - 1] == cache.grids[index - 1]


def test_large_level_set_interior_stays_negative(tmp_path):
    run_openvdb("vdb.write('ball.vdb', [vdb.createLevelSetSphere(120.0, (64, 64, 64))])", tmp_path)
    ball = open_cache(tmp_path / "ball.vdb").read_volume(0)
    row = ball.to_dense(((-66, 64, 64), (194, 64, 64))).ravel()
    np.testing.assert_allclose(row, np.clip(abs(np.arange(-130, 131)) - 120, -3, 3), atol=1e-4)


@pytest.mark.parametrize("first_index", [0, -1])
def test_upsampled_native_volume_keeps_world_box(tmp_path, first_index):
    cache = open_cache(write_native_volumes(tmp_path / "in.geo", ["constantarray", 1.0], (7, 9, 3), count=2))
    fine = upsample_volume(
        make_volume((7, 9, 3), world_from_index=cache.read_volume(0).world_from_index), 3, first_index
    )
    actual = save_with_grids(cache, tmp_path / "out.bgeo", {0: fine})
    assert actual.grids[0].domain == ((0, 0, 0), (20, 26, 8))
    np.testing.assert_allclose(actual.grids[0].world_box, ((9, -2, -3), (11, 2, 3)))
    np.testing.assert_array_equal(actual.read_volume(0).to_dense(), fine.to_dense())
    assert_same_volume(actual.read_volume(1), cache.read_volume(1))


def test_fixed_box_rejects_misaligned_lattice(tmp_path):
    np.savez(tmp_path / "in.npz", density=np.ones((4, 4, 4)))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["density"] = np.ones((4, 4, 4))
    write_native_volumes(tmp_path / "in.geo", ["constantarray", 1.0], (4, 4, 4))
    for extension in (".npz", ".h5", ".geo"):
        with pytest.raises(OutputError, match="fill this box"):
            save_with_grids(
                open_cache(tmp_path / f"in{extension}"), tmp_path / f"out{extension}", {0: make_volume(voxel_size=0.37)}
            )
        assert not (tmp_path / f"out{extension}").exists()


def test_foreign_dense_arrays_stay_dense(tmp_path):
    old = np.arange(1, 61, dtype=np.float64).reshape(3, 4, 5)
    np.savez(tmp_path / "in.npz", density=old, Cd=np.arange(3))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("density", data=old, compression="gzip").attrs.update(voxel_size=0.5, unit="kg")
        file["Cd"] = np.arange(3)
        file["Cd"].make_scale()
        file["density"].dims[0].attach_scale(file["Cd"])
    for extension in (".npz", ".h5"):
        cache = open_cache(tmp_path / f"in{extension}")
        fine = upsample_volume(cache.read_volume(0), 2)
        colour = Volume.from_dense(np.ones((2, 2, 2, 3)), world_from_index=fine.world_from_index, first_index=(1, 1, 1))
        actual = save_with_grids(cache, tmp_path / f"out{extension}", {0: fine}, Cd=colour)
        assert_same_volume(read_volumes(actual)["density"], fine)
        assert_same_volume(read_volumes(actual)["Cd"], colour)
        assert {info.index_box for info in actual.grids} == {((0, 0, 0), (5, 7, 9))}
        with h5py.File(actual.path) if extension == ".h5" else np.load(actual.path) as file:
            assert (file["density"].dtype, list(file["Cd"])) == (np.float64, [0, 1, 2])
    with h5py.File(tmp_path / "out.h5") as file:
        node = file["density"]
        assert (node.attrs["voxel_size"], node.attrs["unit"], node.compression) == (0.25, "kg", "gzip")


def get_anchor_positions(geometry):
    positions = document.get_attributes(geometry, "point")["P"].decode_numbers(geometry["pointcount"])
    vertices = [primitive.fields["vertex"] for primitive in document.find_primitives(geometry["primitives"], {"VDB"})]
    return positions[document.get_vertex_points(geometry)[vertices]]


@pytest.mark.parametrize("points", [[0, 1], [0, 0]])
def test_vdb_anchor_point_follows_transform(tmp_path, points):
    path = write_and_open(tmp_path / "in.geo", grids=[make_grid(HEAT), make_grid(HEAT, "heat")]).path
    document.write_document(path, document.read_document(path) | {"topology": ["pointref", ["indices", points]]})
    actual = save_with_grids(open_cache(path), tmp_path / "out.geo", {1: upsample_volume(HEAT, 2)}, displacement=OFFSET)
    np.testing.assert_array_equal(
        get_anchor_positions(document.read_document(actual.path)), [[0, 0, 0], [-0.25] * 3, [1, 2, 3]]
    )


def test_replacing_volume_preserves_mesh_topology(tmp_path):
    path = write_and_open(tmp_path / "in.geo", grids=[make_grid(HEAT, "Cd")]).path
    geometry = document.read_document(path)
    geometry |= {
        "pointcount": 4,
        "vertexcount": 10,
        "primitivecount": 4,
        "topology": ["pointref", ["indices", [0, 1, 2, 3, 3, 2, 1, 2, 3, 1]]],
        "attributes": [],
        "primitives": [
            *geometry["primitives"],
            [["type", "Poly"], ["vertex", [1, 2, 3], "closed", True]],
            [["type", "p_r"], ["s_v", 4, "n_p", 1, "r_v", [3, 1]]],
            [["type", "run", "runtype", "Poly", "varyingfields", ["vertex"]], [[[7, 8, 9]]]],
        ],
        "pointgroups": [[["name", "path"], ["selection", ["ordered", [3, 0, 1]]]]],
        "primitivegroups": [[["name", "wall"], ["selection", ["unordered", ["i8", [0, 1, 0, 1]]]]]],
        "edgegroups": [[["name", "seam"], {"points": [1, 3]}]],
    }
    geometry = document.merge_attributes(
        geometry, "point", [Attribute.from_values("P", np.arange(12, dtype="f4").reshape(4, 3))]
    )
    document.write_document(
        path, document.merge_attributes(geometry, "vertex", [Attribute.from_values("u", np.arange(10, dtype="f4"))])
    )
    cache = open_cache(path)
    actual = save_with_grids(cache, tmp_path / "out.bgeo", Cd=COLOUR)
    geometry = document.read_document(actual.path)
    assert_same_points(actual.read_points(), cache.read_points())
    assert list(read_volumes(actual)) == ["Cd"]
    assert document.get_vertex_points(geometry).tolist() == [0, 1, 2, 2, 1, 0, 1, 2, 0, 3]
    bodies = [to_builtin_types(body) for _, body in geometry["primitives"]]
    assert [bodies[0][1], bodies[1][1], bodies[2], bodies[3][1]] == [[0, 1, 2], 3, [[[6, 7, 8]]], 9]
    assert document.get_attributes(geometry, "vertex")["u"].decode_numbers(10).tolist() == [*range(1, 10), 0]
    assert to_builtin_types(geometry["pointgroups"][0][1]) == ["selection", ["ordered", [2, 0]]]
    assert decode_group(geometry["primitivegroups"][0][1], 4).tolist() == [True, False, True, False]
    assert to_builtin_types(parse_record(geometry["edgegroups"][0][1])) == {"points": [0, 2]}


def test_unknown_attribute_type_prevents_adding_grid(tmp_path):
    path = write_and_open(tmp_path / "in.geo", points=make_points()).path
    capture = Attribute({"type": "indexpair", "name": "boneCapture"}, {"size": 2})
    document.write_document(path, document.merge_attributes(document.read_document(path), "point", [capture]))
    with pytest.raises(OutputError, match='indexpair attribute "boneCapture"'):
        save_with_grids(open_cache(path), tmp_path / "out.geo", Cd=COLOUR)


def test_adding_grid_preserves_real_houdini_files(shared, tmp_path):
    directory = shared / "caches/particles"
    paths = [
        *directory.glob("laika/*geo"),
        *directory.glob("labs-misc/[hr]*.sc"),
        *directory.glob("labs-splatter*/*.15.*"),
    ]
    assert len(paths) == 9
    for path in paths:
        cache = open_cache(path)
        actual = save_with_grids(cache, tmp_path / "out.bgeo", density=HEAT, Cd=COLOUR)
        assert actual.grids[:-2] == tuple(info for info in cache.grids if info.name != "density")
        assert_same_volume(actual.read_volume(len(actual.grids) - 1), COLOUR)
        if cache.read_points():
            assert_same_points(actual.read_points(), cache.read_points())
        geometry = document.read_document(actual.path)
        for owner, count in document.COUNT_KEYS.items():
            arrays = [item for item in document.get_attributes(geometry, owner).values() if item.kind == "arraydata"]
            assert all(len(item.body["values"]) == geometry[count] for item in arrays)
            assert all(
                len(decode_group(body, geometry[count])) == geometry[count]
                for _, body in geometry.get(f"{owner}groups", [])
            )
        used = {
            item.fields.get("sharedvoxels") for item in document.find_primitives(geometry["primitives"], {"Volume"})
        }
        assert set(document.get_shared_voxels(geometry)) == used - {None}
