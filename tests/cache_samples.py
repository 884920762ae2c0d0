"""Small caches, comparisons and a fuzzer for the tests of every format but VDB."""

import numpy as np

from vfx_stylize.caches.cache import CacheContents, GridInfo
from vfx_stylize.caches.formats import open_cache, save_cache, write_cache
from vfx_stylize.caches.houdini import document
from vfx_stylize.caches.houdini.container import read_decompressed, write_compressed
from vfx_stylize.errors import StylizeError
from vfx_stylize.fields.points import Points, StringAttribute
from vfx_stylize.fields.volume import Volume


def make_points(count=50, seed=0):
    random = np.random.default_rng(seed)
    return Points(
        random.normal(size=(count, 3)).astype("f4"),
        {"v": random.normal(size=(count, 3)).astype("f4"), "id": random.permutation(count).astype("i4")},
        {"fluid": StringAttribute(("oil", "wäter"), random.integers(0, 2, count).astype("i4"))},
        {"spray": random.random(count) < 0.3},
    )


def make_volume(shape=(9, 20, 5), seed=0, **options):
    random = np.random.default_rng(seed)
    return Volume.from_dense(random.random(shape) * (random.random(shape) < 0.6), **options)


def make_grid(volume, name="density", grid_class="fog"):
    return GridInfo(name=name, value_type="float", components=1, grid_class=grid_class), volume


def write_and_open(path, **contents):
    write_cache(path, CacheContents(**contents))
    return open_cache(path)


def save_and_open(cache, path, volumes=None, provenance=None):
    save_cache(cache, path, volumes or {}, provenance)
    return open_cache(path)


def write_native_volumes(path, payload, resolution, count=1, **fields):
    """Write a run of `count` volumes that share `payload`, each with the box (9, -2, -3) to (11, 2, 3)."""
    write_cache(path, CacheContents(points=Points(np.tile(np.float32([10, 0, 0]), (count, 1)))))
    uniform = {"transform": [1, 0, 0, 0, 2, 0, 0, 0, 3], "res": list(resolution), "sharedvoxels": "voxels:0x0"}
    header = ["type", "run", "runtype", "Volume", "varyingfields", ["vertex"], "uniformfields", uniform | fields]
    parts = {
        "vertexcount": count,
        "primitivecount": count,
        "topology": ["pointref", ["indices", list(range(count))]],
        "primitives": [[header, [[vertex] for vertex in range(count)]]],
        "sharedprimitivedata": ["Volume", ["geo:voxels", "voxels:0x0", payload]],
    }
    document.write_document(path, document.read_document(path) | parts)
    return path


def to_builtin_types(tree):
    if isinstance(tree, dict):
        return {key: to_builtin_types(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [to_builtin_types(item) for item in tree]
    return tree.tolist() if hasattr(tree, "tolist") else tree


def get_strings(attribute):
    return np.array([*attribute.table, ""], object)[attribute.indices].tolist()


def assert_same_points(actual, expected, groups=True):
    np.testing.assert_array_equal(actual.positions, expected.positions)
    assert set(actual.attributes) == set(expected.attributes)
    for name, values in expected.attributes.items():
        np.testing.assert_array_equal(actual.attributes[name], values, err_msg=name)
    assert set(actual.string_attributes) == set(expected.string_attributes)
    for name, attribute in expected.string_attributes.items():
        assert get_strings(actual.string_attributes[name]) == get_strings(attribute)
    assert not groups or to_builtin_types(dict(actual.groups)) == to_builtin_types(dict(expected.groups))


def assert_same_volume(actual, expected):
    assert actual.index_box() == expected.index_box()
    np.testing.assert_array_equal(actual.to_dense(), expected.to_dense())
    np.testing.assert_allclose(actual.world_from_index, expected.world_from_index, atol=1e-12)
    assert (actual.staggered, np.all(np.equal(actual.background, expected.background))) == (expected.staggered, True)


def exercise_cache(path, directory):
    """Read, edit, save and convert `path`, as a job does. This must raise nothing but `StylizeError`."""
    cache = open_cache(path)
    volumes = {index: cache.read_volume(index) for index, info in enumerate(cache.grids) if not info.refusal}
    if cache.describe_points():
        cache = cache.with_point_attributes({"P": cache.read_points().positions})
    extension = "".join(path.suffixes[-2:]) if path.suffix in (".sc", ".gz") else path.suffix
    save_cache(cache, directory / f"same{extension}", volumes, "x")
    save_cache(cache, directory / ("other.geo" if cache.format == "HDF5" else "other.h5"), volumes)


def fuzz_file(source, directory, iteration_count, seed):
    """Return how many corrupted copies of `source` are rejected. For .sc, half are corrupted before compression."""
    random, rejected_count, path = np.random.default_rng(seed), 0, directory / f"damaged-{source.name}"
    for iteration in range(iteration_count):
        corrupt_payload = source.suffix == ".sc" and iteration % 2
        data = bytearray(read_decompressed(source) if corrupt_payload else source.read_bytes())
        for _ in range(random.integers(1, 4)):
            offset, kind = random.integers(len(data)), random.integers(4)
            replacement = [random.bytes(1), b"\xff\xff\xff\x7f", b"", bytes([random.choice(list(b"019-[],\0"))])][kind]
            data[offset : offset + max(1, len(replacement))] = replacement
        write_compressed(path, [data]) if corrupt_payload else path.write_bytes(data)
        try:
            exercise_cache(path, directory)
        except StylizeError:
            rejected_count += 1
    return rejected_count
