"""Files that Houdini, Partio, SPlisHSPlasH and USD wrote, and the public bug reports about them."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from cache_samples import assert_same_points, assert_same_volume, get_strings, save_and_open, to_builtin_types
from vfx_stylize.caches.formats import list_conversion_losses, open_cache
from vfx_stylize.caches.houdini import document, volume_primitives
from vfx_stylize.caches.houdini.container import read_decompressed
from vfx_stylize.caches.houdini.json_codec import parse_record
from vfx_stylize.errors import CacheError, OutputError

SPLATTER = "labs-splatter-sequence/splatter_demoscene.15.bgeo.sc"
DAM_BREAK = "splashsurf/dam_break_frame_9_6859_particles.bgeo"
CLASSIC = [DAM_BREAK, "splishsplash/sphere.bgeo", "partio/scatter.bgeo", "cortex/particleTest.0004.bgeo"]


@pytest.fixture
def samples(shared):
    return shared / "caches/particles"


def remove_index(geometry):
    kept = {key: to_builtin_types(value) for key, value in geometry.items() if "index" not in key}
    for entry in kept.get("sharedprimitivedata", [])[1::2]:
        entry[2] = remove_index(parse_record(entry[2]))
    return kept


def test_houdini_samples_round_trip(samples, tmp_path):
    paths = sorted(path for path in samples.glob("[hl]*/*geo*"))
    # The sample directory grows independently of this repository, so check coverage rather than a file count.
    assert {path.suffix for path in paths} >= {".geo", ".bgeo", ".sc"}
    assert {samples / SPLATTER, samples / "laika/multivolume.geo"} <= set(paths)
    for index, path in enumerate(paths):
        extension = ".geo" if path.suffix == ".geo" else [".bgeo.sc", ".geo", ".bgeo", ".bgeo.gz"][index % 4]
        output = save_and_open(open_cache(path), tmp_path / f"out{extension}").path
        assert remove_index(document.read_document(output)) == remove_index(document.read_document(path)), path
        assert b"indexposition" not in bytes(read_decompressed(output))


@pytest.mark.parametrize("name", CLASSIC)
def test_classic_bgeo_is_byte_identical_and_gzipped_only_by_extension(samples, tmp_path, name):
    """SPlisHSPlasH reports 15, 93 and 279."""
    data = (samples / name).read_bytes()
    data = gzip.decompress(data) if data[0] == 0x1F else data
    cache = open_cache(samples / name)
    save_and_open(cache, tmp_path / "out.bgeo")
    save_and_open(cache, tmp_path / "out.bgeo.gz")
    assert (tmp_path / "out.bgeo").read_bytes() == gzip.decompress((tmp_path / "out.bgeo.gz").read_bytes()) == data
    assert save_and_open(cache, tmp_path / "out.bgeo.sc").format.startswith("Houdini")


@pytest.mark.parametrize("name", [*CLASSIC, SPLATTER, "laika/simple_partanim.0017.geo", "arnold-usd/test_0029.usda"])
def test_point_edit_preserves_other_data(samples, tmp_path, name):
    cache = open_cache(samples / name)
    before = cache.read_points()
    changes = {"P": before.positions + np.float32(2), "heat": np.arange(len(before), dtype="f4")}
    after = save_and_open(cache.with_point_attributes(changes), tmp_path / cache.path.name, provenance="made by")
    assert_same_points(after.read_points(), before.with_attributes(changes))
    assert (after.format, after.provenance) == (cache.format, "made by")
    assert after.list_unconvertible_data() == cache.list_unconvertible_data()
    assert_same_points(cache.read_points(), before)
    if cache.format.startswith("Houdini"):
        stored_bounds = document.get_stored_bounds(document.read_document(after.path))
        np.testing.assert_allclose(stored_bounds, after.read_points().compute_bounds())


def test_attached_mask_separates_particles_from_mesh(samples):
    """SPlisHSPlasH report 42: duplicate ids are preserved."""
    points = open_cache(samples / SPLATTER).read_points()
    np.testing.assert_array_equal(points.attached_mask, points.attributes["id"] == -1)
    assert (len(points), points.attached_mask.sum()) == (13883, 12874)
    np.testing.assert_allclose(points.positions[12874], [0.7076475, 2.498063, 0.01190581], rtol=1e-6)
    assert not points.groups["particles"][:12874].any()


def test_binary_and_text_encodings_match(samples):
    binary, text = (open_cache(samples / f"laika/simple_partanim.0017.{end}").read_points() for end in ("bgeo", "geo"))
    assert_same_points(binary, text)
    binary, text = (open_cache(samples / f"laika/atmos_vol_lo_16.0054.{end}") for end in ("bgeo", "geo"))
    assert_same_volume(binary.read_volume(0), text.read_volume(0))
    np.testing.assert_allclose(
        binary.grids[0].world_box, document.get_stored_bounds(document.read_document(binary.path)), rtol=1e-6
    )


def test_string_attribute_has_one_value_per_point(samples):
    """houio report 7."""
    points = open_cache(samples / "houdini20-stash/rbd_points_h20.bgeo").read_points()
    assert len(get_strings(points.string_attributes["name"])) == 10


def test_one_volume_of_a_run_is_edited(samples, tmp_path):
    cache = open_cache(samples / "laika/multivolume.geo")
    assert [grid.name for grid in cache.grids] == ["density", "vel.x", "vel.y", "vel.z", "temperature", "heat", "fuel"]
    assert cache.read_points() is None
    edited = replace(cache.read_volume(0), values=cache.read_volume(0).values * 2)
    after = save_and_open(cache, tmp_path / "out.bgeo.sc", {0: edited})
    for index in range(7):
        assert_same_volume(after.read_volume(index), cache.read_volume(index) if index else edited)


def test_heightfield_is_read_only_and_its_tiles_are_continuous(samples):
    cache = open_cache(samples / "labs-misc/hf_insert_mask_demoscene.1.bgeo.sc")
    assert {grid.refusal for grid in cache.grids} == {"it is a heightfield layer"}
    with pytest.raises(CacheError, match="heightfield"):
        cache.read_volume(0)
    geometry = document.read_document(cache.path)
    keys = [volume.fields["sharedvoxels"] for volume in document.find_primitives(geometry["primitives"], {"Volume"})]
    volumes = [
        volume_primitives.decode_voxel_tiles(document.get_shared_voxels(geometry)[key], (500, 500, 1), np.eye(4), 0, 0)
        for key in keys
    ]
    layer = max((volume.to_dense(((0, 0, 0), (499, 499, 0))) for volume in volumes), key=np.std)
    for steps in np.abs(np.diff(layer, axis=0)), np.abs(np.diff(layer.swapaxes(0, 1), axis=0)):
        assert 0 < steps[15::16].mean() < 2 * steps.mean()


@pytest.mark.parametrize("extension", [".h5", ".usdc", ".bhclassic"])
def test_conversion_lists_losses_and_preserves_other_data(samples, tmp_path, extension):
    cache, path = open_cache(samples / SPLATTER), tmp_path / f"out{extension}"
    losses = " ".join(list_conversion_losses(cache, path))
    assert "12,854 primitives" in losses
    assert "neighbors" in losses
    assert ("point groups" in losses) == (extension == ".bhclassic")
    assert_same_points(save_and_open(cache, path).read_points(), cache.read_points(), groups=extension != ".bhclassic")
    with pytest.raises(OutputError, match="can hold nothing"):
        list_conversion_losses(cache, tmp_path / "out.npz")


def test_level_set_class_survives_every_format(shared, tmp_path):
    cache = original = open_cache(shared / "caches/vdb/zeno/sphere.vdb")
    for name in ["a.bgeo.sc", "b.h5", "c.npz", "d.vdb"]:
        cache = save_and_open(cache, tmp_path / name)
        assert cache.grids[0].grid_class == original.grids[0].grid_class == "level set"
    box = original.grids[0].index_box
    np.testing.assert_array_equal(cache.read_volume(0).to_dense(box), original.read_volume(0).to_dense(box))


def test_empty_frame_converts_to_every_format(samples, tmp_path):
    for name in ["a.vdb", "a.npz", "a.h5", "a.usda", "a.bhclassic"]:
        cache = save_and_open(open_cache(samples / "laika/empty_16_5.bgeo"), tmp_path / name)
        assert [(grid.name, grid.voxel_count) for grid in cache.grids] == [("points", 0)] * (name == "a.vdb")
        assert not cache.read_points()


def test_usd_point_count_varies_and_edit_changes_one_sample(samples, tmp_path):
    """arnold-usd reports 2231 and 2267."""
    path = samples / "arnold-usd/test_0214.usda"
    assert [len(open_cache(path, time=time).read_points()) for time in (7, 7.5, 8)] == [1214, 1214, 1216]
    cache = open_cache(path, time=8)
    before = cache.read_points()
    moving = before.groups["pts_var_vel_points_0"] | before.groups["pts_var_trans_points_0"]
    changes = {"P": before.positions + moving[:, None], "v": before.attributes["v"] * 2}
    save_and_open(cache.with_point_attributes(changes), tmp_path / "out.usdc")
    after = open_cache(tmp_path / "out.usdc", time=8).read_points()
    np.testing.assert_allclose(after.positions, changes["P"], atol=1e-5)
    np.testing.assert_allclose(after.attributes["v"], changes["v"], atol=1e-4)
    assert_same_points(open_cache(tmp_path / "out.usdc", time=9).read_points(), open_cache(path, time=9).read_points())


def test_unsupported_format_is_named_in_error(samples):
    with pytest.raises(CacheError, match="PLY"):
        open_cache(samples / "splashsurf/cube_normals.ply")


def test_concurrent_reads_and_writes(samples, tmp_path):
    cache = open_cache(samples / DAM_BREAK)
    names = [f"{index}{extension}" for index in range(3) for extension in (".bgeo.sc", ".h5", ".usdc")]
    with ThreadPoolExecutor(2) as pool:
        for points in pool.map(lambda name: save_and_open(cache, tmp_path / name).read_points(), names):
            assert_same_points(points, cache.read_points())
