"""Stylizing particle caches through the command."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import particle_fixtures
import twins
from commands import invoke_command, run_command
from particle_fixtures import make_dust, make_shot, make_slab, read_frame, write_frame
from vfx_stylize import Volume, info
from vfx_stylize.caches.cache import CacheContents, GridInfo
from vfx_stylize.caches.formats import open_cache, write_cache
from vfx_stylize.caches.houdini import document
from vfx_stylize.caches.houdini.attributes import Attribute
from vfx_stylize.fields.points import Points, StringAttribute

QUICK = ("--style", "swirls", "--steps", "3", "--cone", "0")
SPLATTER = "caches/particles/labs-splatter-sequence/splatter_demoscene.$F.bgeo.sc"


def make_floor(height):
    """Return a level set that is solid below y = `height`."""
    distance = twins.make_lattice((72, 24, 40))[..., 1].numpy() - 28 - height
    volume = Volume.from_dense(distance.clip(-3, 3) + 1e-6, first_index=(-36, -28, -20))
    volume.values[~volume.active] = 3
    return replace(volume, background=3.0)


def describe_level_set(name="collider"):
    return GridInfo(name=name, value_type="float", components=1, grid_class="level set")


def test_only_free_particles_of_a_houdini_shot_change(shared, tmp_path):
    stderr = run_command("run", shared / SPLATTER, tmp_path / "out.$F.bgeo.sc", *QUICK).stderr
    assert "followed by id" in stderr
    for frame in (15, 20):
        files = str(shared / SPLATTER).replace("$F", str(frame)), tmp_path / f"out.{frame}.bgeo.sc"
        (before, after), caches = map(read_frame, files), [open_cache(file) for file in files]
        mesh = before["id"] < 0
        assert before.keys() == after.keys()
        for name, values in before.items():
            rows = mesh if name in ("P", "v") else slice(None)
            assert np.array_equal(values[rows], after[name][rows]), name
        assert (before["P"] != after["P"]).any(1)[~mesh].mean() > 0.9
        assert caches[0].list_unconvertible_data() == caches[1].list_unconvertible_data()
        assert np.array_equal(*(cache.read_points().groups["particles"] for cache in caches))
    assert info(tmp_path / "out.15.bgeo.sc")["record"]["settings"]["method"] == "lagrangian"


@pytest.mark.parametrize(
    "name", ["splashsurf/dam_break_frame_9_6859_particles.bgeo", "partio/scatter.bgeo", "arnold-usd/test_0029.usda"]
)
def test_other_producers_files_take_position_and_colour(name, shared, tmp_path):
    source = shared / "caches/particles" / name
    run_command("run", source, output := tmp_path / source.name, *QUICK, "--attributes", "position,colour")
    before, after = read_frame(source), read_frame(output)
    assert not np.allclose(before["P"], after["P"])
    assert after["Cd"].shape == after["P"].shape
    run_command("preview", source, output, "--output", tmp_path / "look.png", "--size", 64)
    assert Image.open(tmp_path / "look.png").mode == "RGB"


def test_a_group_or_a_string_attribute_selects_the_particles(tmp_path):
    (frame,) = make_shot(make_slab(), 1)
    right = frame["P"][:, 0] > 0
    names = {"name": StringAttribute(("oil", "water"), right.astype(np.int32))}
    source = write_frame(tmp_path / "in.bgeo.sc", frame, groups={"right": right}, string_attributes=names)
    for group in ("right", "name:water"):
        run_command(
            "run", source, tmp_path / "out.bgeo.sc", *QUICK, "--group", group, "--attributes", "position,colour"
        )
        result = read_frame(tmp_path / "out.bgeo.sc")
        assert np.array_equal((result["P"] != frame["P"]).any(1), right)
        assert np.array_equal((result["Cd"] != 1).any(1), right)
    stderr = invoke_command("run", source, tmp_path / "none.bgeo.sc", *QUICK, "--group", "rihgt").stderr
    assert "no frame has a group or an attribute 'rihgt'; there are 'right'" in stderr


@pytest.mark.parametrize("inside", [False, True], ids=["own file", "in the cache"])
def test_a_collider_keeps_particles_out_of_solids_at_any_strength(inside, tmp_path):
    positions, grids = make_slab().astype("f4"), [(describe_level_set(), make_floor(-14))]
    write_cache(source := tmp_path / "in.bgeo.sc", CacheContents(points=Points(positions), grids=grids * inside))
    write_cache(tmp_path / "floor.vdb", CacheContents(grids=grids))
    run_command("run", source, tmp_path / "free.bgeo.sc", *QUICK, "--strength", 2)
    assert read_frame(tmp_path / "free.bgeo.sc")["P"][:, 1].min() < -15
    collider = "collider" if inside else tmp_path / "floor.vdb"
    run_command("run", source, tmp_path / "out.bgeo.sc", *QUICK, "--strength", 2, "--collider", collider)
    result = read_frame(tmp_path / "out.bgeo.sc")["P"]
    assert result[:, 1].min() > -13.7
    assert particle_fixtures.measure_surface_roughness(result) > 0.3


def test_a_collider_that_is_not_a_level_set_or_is_the_output_is_rejected(tmp_path):
    source = write_frame(tmp_path / "in.h5", {"P": make_dust(100)})
    write_cache(
        tmp_path / "fog.vdb", CacheContents(grids=[(replace(describe_level_set("a"), grid_class="fog"), make_floor(0))])
    )
    stderr = invoke_command("run", source, tmp_path / "out.h5", *QUICK, "--collider", tmp_path / "fog.vdb").stderr
    assert "expected one level set" in stderr
    write_cache(solid := tmp_path / "solid.h5", CacheContents(grids=[(describe_level_set(), make_floor(0))]))
    assert "would overwrite the input" in invoke_command("run", source, solid, *QUICK, "--collider", solid).stderr


def test_a_fluid_compress_cache_is_rejected_with_a_remedy(shared, tmp_path):
    geometry = document.read_document(shared / "caches/particles/labs-misc/retime_demoscene.10.bgeo.sc")
    geometry = document.merge_attributes(
        geometry, "global", [Attribute.from_values("fluidcompress_particlesep", np.ones(1, "f4"))]
    )
    document.write_document(tmp_path / "packed.bgeo.sc", geometry)
    result = invoke_command("run", tmp_path / "packed.bgeo.sc", tmp_path / "out.bgeo.sc", *QUICK)
    assert "Fluid Compress packed them. Put an Unpack node before the File Cache." in result.stderr
    assert not (tmp_path / "out.bgeo.sc").exists()


def test_a_cache_with_only_packed_primitives_is_rejected(shared, tmp_path):
    source = shared / "caches/particles/labs-misc/retime_demoscene.10.bgeo.sc"
    assert "no free particles" in invoke_command("run", source, tmp_path / "out.bgeo.sc", *QUICK).stderr


def test_the_sample_liquid_can_be_stylized_and_previewed(tmp_path):
    source = run_command("sample", "liquid", tmp_path, "--particles", 4000, "--frames", 3).stdout.strip()
    result, collider = tmp_path / "out.####.bgeo.sc", tmp_path / "collider.vdb"
    assert "for the liquid renderer" in run_command("run", source, result, *QUICK, "--collider", collider).stderr
    assert read_frame(tmp_path / "out.0003.bgeo.sc")["P"][:, 1].min() > 0
    run_command("preview", source, result, "--frames", 3, "--output", tmp_path / "look.png", "--size", 96)
    before, after = np.hsplit(np.array(Image.open(tmp_path / "look.png"), float), 2)
    assert 0.1 < (before > 40).mean() < 0.9
    assert np.abs(before - after).mean() > 2


def test_apply_repeats_a_particle_run_and_changes_its_strength(tmp_path):
    for number, frame in enumerate(frames := make_shot(make_dust(2000), 4, shuffled=True), 1):
        write_frame(tmp_path / f"in.{number}.bgeo.sc", frame)
    source, solved = tmp_path / "in.#.bgeo.sc", tmp_path / "solved.#.bgeo.sc"
    run_command("run", source, solved, *QUICK, "--keyframe-spacing", 2, "--save-edits")
    run_command("apply", source, solved, tmp_path / "same.#.bgeo.sc")
    run_command("apply", source, solved, tmp_path / "half.#.bgeo.sc", "--strength", 0.5, "--displacement", "offset")
    full, same, half = (read_frame(tmp_path / f"{name}.2.bgeo.sc") for name in ("solved", "same", "half"))
    for name in ("P", "v"):
        assert np.allclose(full[name], same[name], atol=1e-5)
        assert np.allclose(half[name] - frames[1][name], (full[name] - frames[1][name]) / 2, atol=1e-4)
    assert np.allclose(half["offset"], half["P"] - frames[1]["P"], atol=1e-5)


def write_instances(path, kinds, get_parameters):
    """Write 20 points, of which the first have one primitive each of `kinds`. Return the opened file."""
    write_cache(path, CacheContents(points=Points(np.arange(60, dtype=np.float32).reshape(20, 3))))
    entries = [
        document.make_primitive_entry(kind, {"vertex": index, "parameters": get_parameters(index)})
        for index, kind in enumerate(kinds)
    ]
    counts = dict.fromkeys(["vertexcount", "primitivecount"], len(kinds))
    topology = ["pointref", ["indices", list(range(len(kinds)))]]
    document.write_document(path, document.read_document(path) | counts | {"topology": topology, "primitives": entries})
    return open_cache(path)


@pytest.mark.parametrize(
    ("kinds", "get_parameters", "attached_count"),
    [
        (["Sphere"] * 20, lambda _: {}, 0),
        (["PackedGeometry"] * 20, lambda index: {"embedded": f"embed:{index % 3}"}, 0),
        (["PackedDisk"] * 19 + ["PackedFragment"], lambda _: {"filename": "rock.bgeo"}, 1),
        (["PackedGeometry"] * 20, lambda index: {"embedded": f"embed:{index}"}, 20),
        (["PackedFragment"] * 20, lambda _: {"embedded": "embed:0"}, 20),
        (["Sphere"] * 9, lambda _: {}, 9),
    ],
)
def test_instances_are_particles_and_pieces_and_colliders_are_not(kinds, get_parameters, attached_count, tmp_path):
    points = write_instances(tmp_path / "in.bgeo", kinds, get_parameters).read_points()
    assert points.attached_mask.sum() == attached_count


def test_houdini_spheres_move_with_their_points(shared, tmp_path):
    cache = open_cache(shared / "caches/particles/hinape/Akinci2012.SAVE_TO_DISK.1.bgeo.sc")
    points = cache.read_points()
    assert (len(points), points.attached_mask.sum()) == (39_933, 0)
    cache.with_point_attributes({"P": points.positions * 2}).save(tmp_path / "out.bgeo.sc", {})
    before, after = (document.read_document(path) for path in (cache.path, tmp_path / "out.bgeo.sc"))
    np.testing.assert_equal(after["primitives"], before["primitives"])
    np.testing.assert_allclose(document.get_stored_bounds(after), [[-2.01] * 3, [2.01] * 3], atol=1e-4)
