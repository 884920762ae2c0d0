"""Decals: the motifs that are cut from a style, their layout and motion, and the relief that they carve."""

import re
from dataclasses import replace
from itertools import pairwise, starmap
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import vfx_stylize
from benchmarks.yardstick.scores import KEY_LIGHT, score_traced_frame
from benchmarks.yardstick.style import StyleDistance
from benchmarks.yardstick.tracer import Lighting
from vfx_stylize import Volume
from vfx_stylize.decals import layout
from vfx_stylize.decals.layout import DecalPlacer
from vfx_stylize.decals.motifs import MotifAtlas
from vfx_stylize.decals.surface import Surface
from vfx_stylize.domains.statistics import MIN_DECAL_SILHOUETTE, measure_shot
from vfx_stylize.kernels import decals as kernels
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.pipeline.resolve import open_shot
from vfx_stylize.settings import Settings
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.style_image import Style

RADIUS = 7.0
CENTRE = np.full(3, 23.5)
LOOK = {"style": "swirls", "style_size": 64}


def make_ball(radius=19, centre=CENTRE, shape=(48, 48, 48)):
    distances = np.linalg.norm(np.indices(shape).transpose(1, 2, 3, 0) - centre, axis=3)
    return (radius - distances).clip(0, 1).astype(np.float32)


def create_placer(density, toward_camera=(0, 0, 0), seed=0):
    field = DensityField.from_volumes([Volume.from_dense(density)], 1, 2, torch.device("cpu"))
    surface = Surface.from_density(field, RADIUS)
    uprights = np.broadcast_to([0.0, 1, 0], surface.positions.shape)
    return DecalPlacer(surface, RADIUS, uprights, np.array(toward_camera, float), seed), surface.positions


def make_style(grey, alpha=None):
    alpha = np.ones_like(grey, np.float32) if alpha is None else alpha
    return Style(np.float32(grey * alpha), alpha, np.float32(np.dstack([grey * alpha] * 3)))


def correlate(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_projection_matches_plain_twin(device):
    rng, count, max_depth = np.random.default_rng(0), 4, 0.9
    occupancy = make_ball(4, 4.5, (10, 10, 10)) * rng.uniform(0.5, 1, (10, 10, 10)).astype(np.float32)
    field = DensityField.from_volumes([Volume.from_dense(occupancy, voxel_size=0.5)], 0.5, 1, device)
    cells, radius = field.cells, 2.0
    voxels = cells.compute_world_positions() / 0.5
    points = cells.positions.cpu().numpy() * 0.5 / radius
    normals = rng.normal(size=points.shape)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    centres, axes = rng.permutation(points)[:count], Rotation.random(count, rng=rng).as_matrix()
    costs, matrices, image = rng.random(count), rng.uniform(-4, 4, (count, 3, 3)), rng.random((30, 24))
    arrays = kernels.DecalArrays(
        centres=field.density.new_tensor(centres),
        axes=field.density.new_tensor(axes),
        costs=field.density.new_tensor(costs),
        image_from_decal=field.density.new_tensor(matrices),
        candidates=torch.arange(count, dtype=torch.int32, device=device).repeat(len(cells.brick_coordinates), 1),
    )
    inputs = field.density.new_tensor(normals), field.density, arrays, image.shape
    projection = kernels.project_decals(cells, *inputs, radius, max_depth)
    pixels = field.density.new_tensor(image[..., None]).requires_grad_()
    heights, upstream = projection.sample_image(pixels)[:, 0], rng.normal(size=len(points))
    (gradient,) = torch.autograd.grad(heights, pixels, field.density.new_tensor(upstream))

    u, v, w = np.einsum("kij,kmj->ikm", axes, points - centres[:, None])
    cell_costs = costs[:, None] + np.sqrt(u**2 + v**2 + kernels.HEIGHT_COST * w**2)
    cell_costs += kernels.NORMAL_COST * (1 - axes[:, 2] @ normals.T) ** 2
    weights = np.exp(kernels.SEAM_SHARPNESS * (kernels.MAX_COST - cell_costs).clip(0))
    weights = (weights - np.sort(weights, 0)[-3]).clip(0)

    def sample_image(values):
        coordinates = np.einsum("kij,jkm->ikm", matrices[:, :2], [u, v, u * 0 + 1])
        samples = ndimage.map_coordinates(values, coordinates, order=1, mode="mirror")
        return (weights * samples).sum(0) / (weights.sum(0) + 1)

    step, directions = max_depth / kernels.DEPTH_STEP_COUNT, normals + weights.T @ axes[:, 2]
    directions *= step * radius / 0.5 / np.linalg.norm(directions, axis=1, keepdims=True)
    samples = [
        ndimage.map_coordinates(occupancy, (voxels + index * directions).T, order=1, mode="grid-constant")
        for index in range(kernels.DEPTH_STEP_COUNT + 1)
    ]
    depths, empty_counts = samples[0] / 2, np.zeros(len(points))
    for values in samples[1:]:
        is_marching = empty_counts < kernels.MAX_EMPTY_STEPS
        depths += values * is_marching
        empty_counts = np.where(is_marching & (values > 0), 0, empty_counts + 1)
    assert np.allclose(heights.detach().cpu(), sample_image(image), atol=2e-3)
    assert np.allclose(projection.depths.cpu(), step * depths, atol=1e-3)
    probe = rng.normal(size=image.shape)
    assert (gradient[..., 0].cpu().numpy() * probe).sum() == pytest.approx(upstream @ sample_image(probe), abs=0.05)


def test_motifs_are_cut_around_their_centres_and_only_where_opaque():
    centres = np.array([[60, 70], [190, 80], [130, 200]])
    distances = KDTree(centres).query(np.indices((260, 260)).T)[0].T
    grey = 0.5 + 0.4 * np.cos(distances / 1.5) * (distances < 24)
    atlas = MotifAtlas.from_style(make_style(grey), 0.08)
    assert KDTree(centres).query(atlas.centres[:3])[0].max() < 2
    alpha = np.float32(np.indices(grey.shape)[1] < 140)
    assert MotifAtlas.from_style(make_style(grey, alpha), 0.08).centres[:, 1].max() < 130


def test_heights_ignore_exposure_and_contrast():
    grey = Style.from_path_or_name("swirls").grey
    first, second = (MotifAtlas.from_style(make_style(each), 0.08).heights for each in (grey, 0.1 + 0.5 * grey))
    assert np.allclose(first, second, atol=0.01)
    assert first.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_decals_cover_the_surface_face_outward_and_keep_apart(seed):
    placer, positions = create_placer(make_ball(), seed=seed)
    _, decals = placer.place_decals([])
    outward = (decals.centres - CENTRE) / np.linalg.norm(decals.centres - CENTRE, axis=1, keepdims=True)
    assert KDTree(decals.centres).query(positions)[0].max() <= layout.SPACING * RADIUS
    assert KDTree(decals.centres).query(decals.centres, [2])[0].min() > 1.3 * RADIUS
    assert (decals.axes[:, 2] * outward).sum(1).min() > 0.98
    assert np.allclose(decals.axes @ decals.axes.mT, np.eye(3))
    assert np.abs(decals.axes[:, 0, 1]).max() < 0.1


def test_decals_on_the_cameras_side_lean_toward_it():
    _, decals = create_placer(make_ball(), (0, 0, 1.5))[0].place_decals([])
    cosines = (decals.centres[:, 2] - CENTRE[2]) / np.linalg.norm(decals.centres - CENTRE, axis=1)
    assert decals.axes[cosines > 0.4, 2, 2].min() > 0.9
    assert np.allclose(decals.axes[cosines < -0.1, 2, 2], cosines[cosines < -0.1], atol=0.1)


def test_decals_follow_a_rigid_motion():
    placer, positions = create_placer(make_ball())
    before, _ = placer.place_decals([])
    rotation = Rotation.from_euler("y", 6, degrees=True)
    after, _ = placer.place_decals([(before, rotation.inv().apply(positions - CENTRE) + CENTRE - positions, 1)])
    after = after.select_rows(np.arange(len(after)) < len(before))
    tangential_errors = np.einsum("kij,kj->ki", after.axes[:, :2], rotation.apply(before.centres - CENTRE) + CENTRE)
    tangential_errors -= np.einsum("kij,kj->ki", after.axes[:, :2], after.centres)
    assert np.abs(tangential_errors).max() < 0.2
    assert np.allclose(after.axes, before.axes @ rotation.as_matrix().T, atol=0.12)
    assert np.array_equal(after.variants, before.variants)


@pytest.mark.parametrize("radii", [range(10, 22), range(22, 10, -1)], ids=["growing", "shrinking"])
def test_decal_count_follows_the_area_and_presence_changes_gradually(radii):
    decals, _ = create_placer(make_ball(radii[0]))[0].place_decals([])
    for radius in radii[1:]:
        placer, positions = create_placer(make_ball(radius))
        presence = dict(zip(decals.variants, decals.presence, strict=True))
        decals, _ = placer.place_decals([(decals, (CENTRE - positions) * radii.step / radius, 1)])
        for variant, value in zip(decals.variants, decals.presence, strict=True):
            assert abs(value - presence.pop(variant, 0)) <= layout.GROWTH_RATE + 1e-9
        assert max(presence.values(), default=0) <= layout.GROWTH_RATE + 1e-9
    max_ratio = (layout.SPACING / layout.MIN_SPACING) ** 2
    assert 0.7 < decals.presence.sum() / len(placer.place_decals([])[0]) < max_ratio


def test_anchors_decals_grow_in_and_are_not_inherited():
    placer, positions = create_placer(make_ball())
    previous, anchor = placer.place_decals([])[0], create_placer(make_ball(), seed=1)[0].place_decals([])[0]
    for weight, expected_presence in ((0.31, 0.2), (0.6, 1)):
        inherited, shown = placer.place_decals([(previous, 0 * positions, 1 - weight), (anchor, 0 * positions, weight)])
        assert np.allclose(shown.presence[: len(anchor)], expected_presence)
        assert len(shown) == len(anchor) + len(inherited)
        assert inherited.presence.mean() < 0.85


def test_default_look_on_wide_smoke_shows_in_a_path_tracer():
    source = torch.from_numpy(make_ball(21))
    result = vfx_stylize.stylize(source, style="swirls", style_size=72)
    setups = {"front": [((0.0, 0.0), KEY_LIGHT)], "back": [((170.0, 10.0), Lighting((220.0, 30.0), 11.0, 0.15))]}
    scores, _ = score_traced_frame(source, result, StyleDistance("swirls", width_voxels=72), setups, extinction=24)
    assert max(scores["style_front"], scores["style_back"]) < 0.7
    assert scores["form_error"] < 0.1
    assert float(result.sum()) == pytest.approx(float(source.sum()), rel=1e-4)
    assert result.max() <= 8


def test_smoke_too_narrow_for_decals_names_a_style_size_that_takes_them():
    source, narrow_notices, wide_notices = make_ball(8, 9.5, (20, 20, 20)), [], []
    vfx_stylize.stylize(source, on_notice=narrow_notices.append, quality="draft", steps=2, **LOOK)
    size = float(re.search(r"--style-size under ([\d.]+)", " ".join(narrow_notices))[1])
    vfx_stylize.stylize(source, on_notice=wide_notices.append, style="swirls", style_size=0.99 * size)
    assert not any("optimiser" in notice for notice in wide_notices)


@pytest.mark.parametrize(("radius", "renderer", "expected"), [(21, "lit", 75), (21, "unlit", 96), (12, "lit", 96)])
def test_default_style_size_shrinks_so_that_lit_smoke_takes_decals(radius, renderer, expected):
    frame = MemoryFrame(Path("frame"), make_ball(radius), 1.0)
    statistics = measure_shot(open_shot({1: lambda: frame}, Settings(renderer=renderer), print), torch.device("cpu"))
    assert statistics.style_size == pytest.approx(expected, rel=0.04)
    assert (statistics.silhouette_size >= MIN_DECAL_SILHOUETTE * statistics.style_size) == (expected < 96)


def test_relief_rides_the_flow_across_an_anchor():
    shape, velocity = (64, 44, 44), np.float32([24, 0, 0])
    frames = [
        {"density": make_ball(19, (21.5 + index, 21.5, 21.5), shape), "vel": np.tile(velocity, (*shape, 1))}
        for index in range(18)
    ]
    results = vfx_stylize.stylize(frames, **LOOK)
    edits = [
        np.roll(new["density"] - old["density"], -i, 0)
        for i, (new, old) in enumerate(zip(results, frames, strict=True))
    ]
    assert min(starmap(correlate, pairwise(edits))) > 0.9
    assert min(edit.std() for edit in edits) > 0.7 * edits[0].std()


def test_frames_do_not_depend_on_the_requested_range(tmp_path):
    velocity = np.float32(np.indices((48, 48, 48)).transpose(1, 2, 3, 0) - CENTRE)
    for number in range(1, 5):
        vfx_stylize.write(tmp_path / f"in.{number}.vdb", {"density": make_ball(15 + number), "vel": velocity})
    vfx_stylize.stylize(tmp_path / "in.#.vdb", tmp_path / "whole.#.vdb", **LOOK)
    for frames in ("1-2", "4"):
        vfx_stylize.stylize(tmp_path / "in.#.vdb", tmp_path / "parts.#.vdb", frames=frames, **LOOK)
    whole, parts = (vfx_stylize.read(tmp_path / f"{name}.4.vdb")["density"] for name in ("whole", "parts"))
    assert np.array_equal(whole.values, parts.values)


def test_angle_rotates_the_motifs_and_a_flat_style_changes_nothing(tmp_path, monkeypatch):
    stripes = make_style(0.5 + 0.4 * np.sin(np.indices((128, 128)).sum(0) / 3))
    styles = {"swirls": stripes, "cells": replace(stripes, grey=np.full((128, 128), 0.5, np.float32))}
    monkeypatch.setattr(Style, "from_path_or_name", styles.get)
    source = make_ball()

    def measure_slope_product(angle):
        """Negative for stripes that rise to the right, as those of the style do."""
        result = vfx_stylize.stylize(source, angle=angle, **LOOK)
        slopes = np.gradient(result[16:32, 16:32, 36:].sum(2))
        return correlate(*slopes)

    assert measure_slope_product(0) < -0.5
    assert measure_slope_product(90) > 0.5
    assert np.allclose(vfx_stylize.stylize(source, **LOOK | {"style": "cells"}), source, atol=0.01)
