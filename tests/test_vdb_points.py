"""VDB point grids: round trips, edits, codecs and bad input. test_blender.py has Blender as the client."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from cache_samples import get_strings, make_grid, make_volume, save_and_open, write_and_open
from commands import invoke_command, run_command
from openvdb_reader import run_openvdb
from puff_fixtures import open_pattern
from vfx_stylize.caches.formats import list_conversion_losses, open_cache
from vfx_stylize.caches.vdb.archive import Archive, GridRecord, Header, make_transform, serialize_archive
from vfx_stylize.caches.vdb.blocks import BLOSC, ZLIB, StorageFormat
from vfx_stylize.caches.vdb.metadata import make_string_entry, make_vec3i_entry
from vfx_stylize.caches.vdb.point_attributes import PointAttribute
from vfx_stylize.caches.vdb.point_tree import PointTree, encode_point_tree
from vfx_stylize.caches.vdb.points import POINT_TREE_TYPE_NAME
from vfx_stylize.errors import CacheError, OutputError
from vfx_stylize.fields.points import Points, StringAttribute


def make_points(count=3000):
    rng = np.random.default_rng(0)
    attributes = {
        "id": np.arange(count),
        "v": rng.normal(size=(count, 3)).astype(np.float32),
        "orient": rng.normal(size=(count, 4)).astype(np.float32),
        "weights": rng.normal(size=(count, 5)),
    }
    names = StringAttribute(("foam", "spray"), rng.integers(-1, 2, count, np.int32))
    groups = {f"group{index}": rng.random(count) < 0.5 for index in range(9)}
    return Points(rng.normal(0, 30, (count, 3)).astype(np.float32), attributes, {"name": names}, groups)


def assert_same_by_id(actual, expected):
    ids = actual.attributes["id"]
    np.testing.assert_array_equal(np.sort(ids), expected.attributes["id"])
    np.testing.assert_allclose(actual.positions, expected.positions[ids], atol=1e-5)
    for name, values in expected.attributes.items():
        np.testing.assert_array_equal(actual.attributes[name], values[ids], strict=True)
    for name, members in expected.groups.items():
        np.testing.assert_array_equal(actual.groups[name], members[ids])
    names = np.array(get_strings(expected.string_attributes["name"]), object)
    assert get_strings(actual.string_attributes["name"]) == names[ids].tolist()


def make_tree(**attributes):
    """Two points, at the centres of the voxels (2, 2, 2) and (2, 2, 3)."""
    offsets = PointAttribute(b"vec3s", b"trnc", np.zeros((2, 3), "<f2"))
    named = {name.encode(): attribute for name, attribute in attributes.items()}
    return PointTree(np.array([[2, 2, 2], [2, 2, 3]], np.int32), {b"P": offsets, **named})


def write_trees(path, trees, compression=BLOSC, metadata=(), stream=False):
    records = []
    for name, tree in trees.items():
        encoded, storage = encode_point_tree(tree, compression), StorageFormat(POINT_TREE_TYPE_NAME, compression)
        table = {b"name": make_string_entry(name), **encoded.stats, **dict(metadata)}
        transform = make_transform(np.diag([0.5, 0.5, 0.5, 1]))
        records.append(GridRecord(name.encode(), b"", storage, table, transform, encoded.topology, encoded.buffers))
    path.write_bytes(b"".join(serialize_archive(Archive(Header(224, 8, 0, not stream, b"0" * 36), {}, records))))
    return open_cache(path)


@pytest.mark.parametrize("count", [0, 1, 40_000])
def test_new_points_round_trip_through_openvdb(count, tmp_path):
    points = make_points(count)
    cache = write_and_open(tmp_path / "ours.vdb", points=points)
    run_openvdb("vdb.write('theirs.vdb', vdb.readAll('ours.vdb')[0])", tmp_path)
    for actual in (cache.read_points(), open_cache(tmp_path / "theirs.vdb").read_points()):
        assert len(actual) == count
        if count:
            assert_same_by_id(actual, points)


def test_moved_points_keep_their_attributes_and_the_other_grids(tmp_path):
    points = make_points()
    cache = write_and_open(tmp_path / "in.vdb", points=points, grids=[make_grid(make_volume())])
    ids, rng = cache.read_points().attributes["id"], np.random.default_rng(1)
    changes = {"P": points.positions + rng.normal(0, 20, (3000, 3)).astype("f4"), "Cd": rng.random((3000, 3), "f4")}
    output = save_and_open(cache.with_point_attributes({k: v[ids] for k, v in changes.items()}), tmp_path / "out.vdb")
    assert_same_by_id(output.read_points(), points.with_attributes(changes))
    np.testing.assert_array_equal(output.read_volume(0).values, cache.read_volume(0).values)
    assert not any("grid" in loss and "points" in loss for loss in list_conversion_losses(cache, "out.bgeo.sc"))


def test_an_edit_that_changes_nothing_keeps_the_bytes(tmp_path):
    cache = write_and_open(tmp_path / "in.vdb", points=make_points())
    output = save_and_open(cache.with_point_attributes({"P": cache.read_points().positions}), tmp_path / "out.vdb")
    assert output.path.read_bytes() == cache.path.read_bytes()


@pytest.mark.parametrize(("compression", "stream"), [(BLOSC, False), (ZLIB, False), (0, True)])
def test_codecs_are_decoded_and_widened_only_on_overflow(compression, stream, tmp_path):
    tree = make_tree(
        v=PointAttribute(b"vec3s", b"trnc", np.ones((2, 3), "<f2")),
        Cd=PointAttribute(b"vec3s", b"ufxpt8", np.array([[0, 51, 255]] * 2, "u1")),
        N=PointAttribute(b"vec3s", b"uvec", np.array([[0x2000], [1 << 7 | 127]], "<u2")),
    )
    cache = write_trees(tmp_path / "in.vdb", {"points": tree}, compression, stream=stream)
    points = cache.read_points()
    np.testing.assert_allclose(points.attributes["Cd"], [[0, 0.2, 1]] * 2)
    np.testing.assert_allclose(points.attributes["N"], [[0, 0, -1], [1, 0, 0]])
    changes = {"P": points.positions + 0.3, "v": points.attributes["v"] * 1e6, "Cd": points.attributes["Cd"] * 2}
    output = save_and_open(cache.with_point_attributes(changes), tmp_path / "out.vdb")
    after = output.read_points()
    for name, values in {**points.attributes, **changes}.items():
        np.testing.assert_allclose(after.positions if name == "P" else after.attributes[name], values, atol=2e-4)
    assert [output.path.read_bytes().count(codec) for codec in (b"trnc", b"ufxpt8", b"uvec")] == [1, 0, 1]


def test_several_grids_become_groups_and_are_edited_apart(tmp_path):
    cache = write_trees(tmp_path / "in.vdb", {"foam": make_tree(), "spray": make_tree()})
    points = cache.read_points()
    moved = points.positions + 5 * points.groups["spray"][:, None]
    after = save_and_open(cache.with_point_attributes({"P": moved}), tmp_path / "out.vdb").read_points()
    assert after.groups["foam"].tolist() == [True, True, False, False]
    assert after.positions[:, 0].tolist() == [1, 1, 6, 6]


def test_points_stay_inside_a_mantaflow_domain(tmp_path):
    domain = {b"file_base_resolution": make_vec3i_entry((8, 8, 8))}
    cache = write_trees(tmp_path / "in.vdb", {"particles": make_tree()}, metadata=domain)
    edited = cache.with_point_attributes({"P": np.array([[-9, 1, 1], [1, 1, 9]], np.float32)})
    assert save_and_open(edited, tmp_path / "out.vdb").read_points().positions.tolist() == [[0.5, 1, 1], [1, 1, 3.5]]


@pytest.mark.parametrize(
    ("attribute", "cause"),
    [
        (PointAttribute(b"float", b"studio", np.zeros((2, 1), "<f4")), "unknown type 'float_studio'"),
        (PointAttribute(b"float", b"null", np.zeros((2, 1), "<f4"), flags=0), "variable-length attribute 'custom'"),
    ],
)
def test_unsupported_attributes_are_named_and_pass_through(attribute, cause, tmp_path):
    cache = write_trees(tmp_path / "in.vdb", {"points": make_tree(custom=attribute)})
    result = invoke_command("run", cache.path, tmp_path / "out.vdb", "--style", "swirls")
    assert result.exit_code
    assert cause in result.stderr
    assert "it holds points" in run_command("info", cache.path).stdout
    assert save_and_open(cache, tmp_path / "copy.vdb").path.read_bytes() == cache.path.read_bytes()


def test_unstorable_points_are_refused(tmp_path):
    points = make_points(5)
    with pytest.raises(OutputError, match="would both be named 'a_b'"):
        write_and_open(tmp_path / "a.vdb", points=points.with_attributes({"a b": np.ones(5), "a.b": np.ones(5)}))
    points.positions[1] = np.nan
    with pytest.raises(OutputError, match="1 positions are not finite"):
        write_and_open(tmp_path / "a.vdb", points=points)
    assert not list(tmp_path.iterdir())


def test_damaged_points_raise_only_cache_errors(tmp_path):
    cache = write_and_open(tmp_path / "in.vdb", points=replace(make_points(20), positions=np.ones((20, 3), "f4")))
    data, rng, error_count = cache.path.read_bytes(), np.random.default_rng(0), 0
    for offset in rng.integers(data.index(b"vec3s") - 20, len(data) - 1000, 150).tolist():
        damaged = bytearray(data)
        damaged[offset] ^= 0xFF
        cache.path.write_bytes(damaged)
        try:
            open_cache(cache.path).read_points()
        except CacheError:
            error_count += 1
    assert error_count > 10


def test_houdini_points_lie_on_the_faces_of_a_cube(shared):
    positions = open_cache(shared / "caches/vdb/gaffer/points.vdb").read_points().positions
    assert positions.shape == (8, 3)
    np.testing.assert_allclose(np.abs(positions).max(axis=1), 0.5, atol=1e-4)


def test_blender_velocities_carry_particles_to_the_next_frame(shared):
    shot = open_pattern(shared / "caches/blender/liquid/data/fluid_data_####.vdb")
    before, after = shot.source.read_frame(1), shot.source.read_frame(2)
    step = after.get_attribute(after.velocity_name) * shot.settings.overrides.velocity_scale / 24
    distances = [np.median(KDTree(before.positions).query(after.positions - k * step)[0]) for k in (0.5, 1, 1.5)]
    assert np.argmin(distances) == 1
