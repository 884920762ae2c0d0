"""Caches that Houdini, Blender and others wrote."""

import numpy as np
import pytest

from openvdb_reader import read_with_openvdb
from vdb_samples import assert_matches_openvdb, double_values, get_tree_bytes
from vfx_stylize.caches.vdb import VdbCache


@pytest.fixture(scope="module")
def vdb_directory(shared):
    return shared / "caches" / "vdb"


def test_unedited_save_is_byte_identical(vdb_directory):
    paths = list(vdb_directory.glob("*/*.vdb"))
    assert len(paths) > 20
    for path in paths:
        assert VdbCache(path).encode_with_edits({}) == path.read_bytes()


def test_grids_match_openvdb_before_and_after_edit(vdb_directory, tmp_path):
    paths = [path for path in vdb_directory.glob("*/*.vdb") if "fluid_data_000" not in path.name]
    caches = [VdbCache(path) for path in paths]
    outputs = [tmp_path / f"{index}.vdb" for index in range(len(paths))]
    edited = [
        {i for i, grid in enumerate(c.grids) if grid.name in ("density", "velocity", "Cd", "vel", "")} for c in caches
    ]
    for cache, output, indices in zip(caches, outputs, edited, strict=True):
        cache.save(output, {index: double_values(cache.read_volume(index)) for index in indices})
    for cache, output, indices, before, after in zip(
        caches, outputs, edited, read_with_openvdb(*paths), read_with_openvdb(*outputs), strict=True
    ):
        source, result = cache.path.read_bytes(), output.read_bytes()
        for sorted_index, (index, grid) in enumerate(sorted(enumerate(cache.grids), key=lambda item: item[1].name)):
            assert grid.voxel_count == before[sorted_index].voxel_count == after[sorted_index].voxel_count
            if not grid.refusal:
                assert_matches_openvdb(before[sorted_index], cache.read_volume(index))
            if index in indices:
                assert_matches_openvdb(after[sorted_index], double_values(cache.read_volume(index)))
            else:
                assert get_tree_bytes(result, index) == get_tree_bytes(source, index)


def test_blender_cache_up_axis_domain_and_staggering(vdb_directory):
    cache = VdbCache(vdb_directory / "manta-c42" / "fluid_data_0010.vdb")
    density = next(grid for grid in cache.grids if grid.name == "density")
    assert (cache.up_axis, density.domain, density.value_type) == ("z", ((0, 0, 0), (124, 124, 59)), "half")
    np.testing.assert_allclose(density.voxel_size, 0.8, rtol=1e-6)
    assert cache.read_volume(0).staggered
    assert VdbCache(vdb_directory / "usd-smoke" / "smoke_000001.vdb").up_axis == "z"


def test_houdini_cache_is_y_up_and_point_grid_is_read_only(vdb_directory):
    cache = VdbCache(vdb_directory / "gaffer" / "smoke.vdb")
    assert (cache.format, cache.up_axis, cache.grids[0].domain) == ("VDB 222", "y", None)
    assert VdbCache(vdb_directory / "gaffer" / "points.vdb").grids[0].refusal == "it holds points"
