"""Models whose motifs ride the surface and remember the previous keyframe."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import vfx_stylize
from benchmarks.yardstick.relief import LitRenderer
from benchmarks.yardstick.scores import remove_shading
from benchmarks.yardstick.style import StyleDistance
from test_decals import correlate, make_ball
from vfx_stylize import Volume
from vfx_stylize.decals.motifs import MotifAtlas
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.methods.decal_layout import DecalLayout
from vfx_stylize.methods.edit import DecalSource, Edit
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.methods.motif_network import MotifNetwork
from vfx_stylize.methods.stylizer import Stylizer
from vfx_stylize.notation import Curve
from vfx_stylize.render.camera import Camera, FixedRig
from vfx_stylize.sources.model_file import ModelFile
from vfx_stylize.sources.style_image import Style

CPU = torch.device("cpu")
SWIRLS = {"model": "swirls", "style_size": 64}


@pytest.fixture(scope="module")
def small_ball():
    """Return a frame, its decals' layout, and an empty edit."""
    volume = Volume.from_dense(make_ball(7, 8.5, (18, 18, 18)))
    frame = DeviceFrame(DensityField.from_volumes([volume], 1, 2, CPU))
    layout = DecalLayout(FixedRig(Camera(np.eye(3))), *map(Curve.from_constant, (48, 0)), False, 180, 0)
    return frame, layout, Edit(torch.zeros(len(frame.cells), 8))


@pytest.mark.parametrize("name", vfx_stylize.builtin_styles())
def test_builtin_model_lowers_lit_style_distance_from_behind(name):
    source = torch.from_numpy(make_ball(21)) * 0.4
    result = vfx_stylize.stylize(source, model=name, style_size=80)
    assert float(result.sum()) == pytest.approx(float(source.sum()), rel=1e-4)
    renderer, distance = LitRenderer(source), StyleDistance(name, width_voxels=80)
    (before, opacity), (after, _) = (
        renderer.render_view(each[renderer.crop], (170.0, 10.0), (220.0, 30.0), 0.2) for each in (source, result)
    )
    mask = (opacity > 0.3).float()
    distances = [distance(remove_shading(image, mask, distance.style_mean), mask) for image in (before, after)]
    assert distances[1] < 0.9 * distances[0]


def test_untrained_perceptron_gives_the_fitted_profile(small_ball):
    frame, layout, empty = small_ball
    atlas = MotifAtlas.from_style(Style.from_path_or_name("petals"), 0.2).crop_tiles(3)
    trainable, cover = MotifNetwork(atlas, CPU, is_trainable=True), layout.cover_smoke(frame, [])
    with torch.no_grad():
        trainable.initialise_weights(np.random.default_rng(0))
    actual, expected = (
        each.predict_values(cover, frame.density, empty) for each in (trainable, MotifNetwork(atlas, CPU))
    )
    assert expected[:, 3].std() > 0.5
    assert torch.allclose(actual, expected, atol=1e-5)


def test_tiles_are_the_picture_around_each_motif():
    atlas = MotifAtlas.from_style(Style.from_path_or_name("swirls"), 0.1)
    tiles = replace(atlas, centres=atlas.centres[:2]).crop_tiles(3)
    for (y, x), (row, column) in zip(atlas.centres[[0, 1, 0]].astype(int), tiles.centres.astype(int), strict=True):
        assert np.array_equal(tiles.heights[row - 9 : row + 9, column], atlas.heights[y - 9 : y + 9, x])
        assert np.array_equal(tiles.colour_offsets[:, row, column + 5], atlas.colour_offsets[:, y, x + 5])


@pytest.mark.parametrize("seed", range(2))
@torch.no_grad()
def test_memory_carries_the_previous_edit_and_forgets_it_geometrically(small_ball, seed):
    frame, layout, empty = small_ball
    stylizer = Stylizer.from_file(ModelFile.from_path_or_name("swirls"), CPU)
    clean = stylizer.add_motifs(frame, layout, empty, None)
    noise = torch.from_numpy(np.random.default_rng(seed).uniform(-2, 2, (len(frame.cells), 4))).float()
    edits, differences = [clean, replace(clean, values=clean.values + torch.nn.functional.pad(noise, (0, 4)))], []
    for _ in range(16):
        sources = [DecalSource(edits[0].decals, 0 * frame.cells.positions, 1)]
        edits = [stylizer.add_motifs(frame, layout, Edit(each.values, decal_sources=sources), None) for each in edits]
        differences.append(float((edits[0].values - edits[1].values).abs().mean()))
    assert differences[0] > 0.05
    assert differences[-1] < 1e-3 * differences[0]


def test_motifs_and_their_colours_ride_the_flow():
    shape, velocity = (50, 44, 44), np.float32([24, 0, 0])
    frames = [
        {"density": make_ball(19, (21.5 + index, 21.5, 21.5), shape), "vel": np.tile(velocity, (*shape, 1))}
        for index in range(4)
    ]
    results = vfx_stylize.stylize(frames, attributes="position,density,colour", **SWIRLS)
    inside = frames[0]["density"] > 0
    densities, colours = (
        [np.roll(result[name], -index, 0)[inside] for index, result in enumerate(results)] for name in ("density", "Cd")
    )
    tones = [each.sum(1) for each in colours]
    assert min(correlate(*pair) for values in (densities, tones) for pair in pairwise(values)) > 0.9
    # The grooves are the picture's dark lines.
    is_shell = make_ball(16, 21.5, shape)[inside] == 0
    assert correlate(densities[0][is_shell], tones[0][is_shell]) > 0.4


def test_frames_do_not_depend_on_the_requested_range_and_seed_moves_the_motifs(tmp_path):
    velocity = np.float32(np.indices((32, 32, 32)).transpose(1, 2, 3, 0) - 15.5)
    for number in range(1, 4):
        frame = {"density": make_ball(10 + number, 15.5, (32, 32, 32)), "vel": velocity}
        vfx_stylize.write(tmp_path / f"in.{number}.vdb", frame)
    for name, settings in {"whole": {}, "last": {"frames": "3"}, "seeded": {"seed": 1}}.items():
        vfx_stylize.stylize(tmp_path / "in.#.vdb", tmp_path / f"{name}.#.vdb", **SWIRLS, **settings)
    whole, last, seeded = (
        vfx_stylize.read(tmp_path / f"{name}.3.vdb")["density"].to_dense(((0, 0, 0), (31, 31, 31)))
        for name in ("whole", "last", "seeded")
    )
    assert np.array_equal(whole, last)
    assert np.abs(whole - seeded).sum() > 0.1 * whole.sum()
