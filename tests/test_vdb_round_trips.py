"""Round trips of random grids through our codec, with every file also read by OpenVDB."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvdb_reader import read_with_openvdb, run_openvdb
from vdb_samples import EMPTY, assert_matches_openvdb, double_values, encode_as_type, make_exact_volume
from vfx_stylize.caches.vdb import VdbCache, encode_vdb, write_vdb
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.volume import Volume

# Bricks on both sides of each kind of node's edge, and at the ends of index space.
BRICK_COORDINATES = st.sampled_from([-(2**28), -513, -512, -17, -1, 0, 1, 15, 16, 511, 512, 2**28 - 1])
TRANSFORMS = {
    "uniform": [[0.1, 0, 0, 1], [0, 0.1, 0, 2], [0, 0, 0.1, -3]],
    "non-uniform": [[0.1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 0.5, 0]],
    "mirrored": [[-0.5, 0, 0, 4], [0, 0.5, 0, 0], [0, 0, 0.5, 0]],
    "rotated": [[0, -0.25, 0, 1], [0.25, 0, 0, 0], [0, 0, 0.25, 7]],
    "sheared": [[1, 0.3, 0, 0], [0, 1, 0.2, 5], [0, 0, 1, 0]],
}


@st.composite
def generate_volumes(draw):
    coordinates = draw(
        st.lists(st.tuples(BRICK_COORDINATES, BRICK_COORDINATES, BRICK_COORDINATES), max_size=4, unique=True)
    )
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    components = draw(st.sampled_from([(), (3,)]))
    background = draw(st.sampled_from([0.0, 1.0, -0.5, np.nan]))
    values = random.choice(
        np.float32([0, 0.25, -3, 6e-8, 65504, np.inf, np.nan]).astype("f2"), (len(coordinates), 8, 8, 8, *components)
    )
    active = random.random((len(coordinates), 8, 8, 8)) < random.choice([0, 0.01, 0.5, 1], (len(coordinates), 1, 1, 1))
    if draw(st.booleans()):
        values[~active] = background
    return Volume(
        8 * np.array(coordinates, np.int32).reshape(-1, 3),
        values.astype(np.float32, order=draw(st.sampled_from("CF"))),
        active,
        np.array([*draw(st.sampled_from(list(TRANSFORMS.values()))), [0, 0, 0, 1]], float),
        (background,) * 3 if components else background,
    )


def get_brick(volume, origin):
    return volume.to_dense((tuple(origin), tuple(origin + 7)))


def test_random_grids_round_trip_and_match_openvdb(tmp_path):
    outputs = []

    @settings(max_examples=120, derandomize=True, database=None, deadline=None)
    @given(generate_volumes(), st.sampled_from(["", "_HalfFloat"]), st.sampled_from([0, 1, 2, 3, 4, 6]), st.booleans())
    def round_trip(volume, half, compression, stream):
        kind = "vec3s" if volume.values.ndim == 5 else "float"
        blank = replace(volume, origins=volume.origins[:0], values=volume.values[:0], active=volume.active[:0])
        source = (
            encode_vdb([("density", blank)], stream=True)
            if stream
            else encode_as_type(blank, f"Tree_{kind}_5_4_3{half}", compression)
        )
        path = tmp_path / f"{len(outputs)}.vdb"
        VdbCache("source", source).save(path, {0: volume})
        decoded = VdbCache(path).read_volume(0)
        assert decoded.active.sum() == volume.active.sum()
        assert VdbCache(path).grids[0].index_box == volume.index_box()
        np.testing.assert_array_equal(decoded.world_from_index, volume.world_from_index)
        for origin, values in zip(volume.origins, volume.values, strict=True):
            np.testing.assert_array_equal(get_brick(decoded, origin), values)
        outputs.append((path, volume))

    round_trip()
    openvdb_files = read_with_openvdb(*(path for path, _ in outputs), probes=[volume.origins for _, volume in outputs])
    for [actual], (_, volume) in zip(openvdb_files, outputs, strict=True):
        assert actual.voxel_count == actual.metadata["file_voxel_count"] == volume.active.sum()
        np.testing.assert_array_equal(actual.values, volume.values)
        np.testing.assert_array_equal(actual.masks, volume.active)
        np.testing.assert_allclose(actual.world_from_index, volume.world_from_index, atol=1e-9)


def test_doubles_and_native_halves_round_trip_through_openvdb(tmp_path):
    """The binding does not expose these voxel types, so OpenVDB decodes and re-encodes the files."""
    kinds = [f"{name}_5_4_3{suffix}" for name in ("double", "half", "vec3d") for suffix in ("", "_HalfFloat")]
    sources = {kind: make_exact_volume(shape=(9, 10, 11, 3) if "vec" in kind else (9, 10, 11)) for kind in kinds}
    for kind, volume in sources.items():
        cache = VdbCache(kind, encode_as_type(volume, f"Tree_{kind}", 1, version=225))
        cache.save(tmp_path / kind, {0: double_values(cache.read_volume(0))})
    run_openvdb(f"for kind in {kinds}: vdb.write(kind + '.again', [vdb.read(kind, 'density')])", tmp_path)
    again = [VdbCache(tmp_path / f"{kind}.again") for kind in kinds]
    assert [cache.grids[0].value_type for cache in again] == ["double", "half", "half", "half", "vec3d", "vec3h"]
    for cache, volume in zip(again, sources.values(), strict=True):
        np.testing.assert_array_equal(cache.read_volume(0).to_dense(), 2 * volume.to_dense())


def test_a_new_file_keeps_names_classes_axis_and_provenance(tmp_path):
    grids = [
        ("", make_exact_volume(0)),
        ("a", make_exact_volume(1)),
        ("a", EMPTY),
        ("dichte ü", make_exact_volume(2)),
        ("v", make_exact_volume(3, (5, 6, 7, 3), staggered=True)),
    ]
    classes = ["fog", "level set", "fog", "unknown", "staggered"]
    write_vdb(tmp_path / "new" / "a.vdb", grids, provenance='{"seed": 1}', classes=classes, up_axis="z")
    cache = VdbCache(tmp_path / "new" / "a.vdb")
    assert (cache.format, cache.up_axis, cache.provenance) == ("VDB 224", "z", '{"seed": 1}')
    assert [grid.grid_class for grid in cache.grids] == classes
    assert cache.read_volume(4).staggered
    [openvdb_grids] = read_with_openvdb(cache.path)
    assert [actual.metadata["class"] for actual in openvdb_grids] == [
        "fog volume",
        "level set",
        "fog volume",
        "unknown",
        "staggered",
    ]
    for actual, (name, volume) in zip(openvdb_grids, grids, strict=True):
        assert (actual.name, actual.metadata["vfx_stylize"]) == (name, '{"seed": 1}')
        assert_matches_openvdb(actual, volume)


def test_file_without_grids(tmp_path):
    write_vdb(tmp_path / "a.vdb", [])
    assert VdbCache(tmp_path / "a.vdb").grids == ()
    assert read_with_openvdb(tmp_path / "a.vdb") == [[]]


def test_encoding_is_deterministic_and_uuid_depends_on_content():
    first, again, other = (encode_vdb([("density", make_exact_volume(seed))]) for seed in (0, 0, 1))
    assert first == again
    assert first[21:57] != other[21:57] != VdbCache("a", other).encode_with_edits({0: make_exact_volume(2)})[21:57]


@pytest.mark.parametrize(
    ("volume", "message"),
    [(make_exact_volume(shape=(2, 2, 2, 4)), "4 components"), (make_exact_volume(voxel_size=0), "flat or not finite")],
)
def test_unsupported_volume_is_rejected(tmp_path, volume, message):
    with pytest.raises(CacheError, match=message):
        write_vdb(tmp_path / "a.vdb", [("a", volume)])
    assert not list(tmp_path.iterdir())


def test_duplicate_bricks_raise_value_error():
    with pytest.raises(ValueError, match="distinct"):
        encode_vdb([("a", replace(make_exact_volume(), origins=make_exact_volume().origins * 0))])
