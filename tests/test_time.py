"""Temporal coherence: keyframe weights, advection, velocity conventions, and the frame cache."""

import gc
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import twins
import volume_fixtures
from vfx_stylize import Volume, stylize
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.temporal.flow import (
    VelocityConvention,
    compute_velocity_offsets,
    estimate_optical_flow,
    fit_velocity_convention,
    sample_velocity,
)
from vfx_stylize.temporal.frame_cache import FrameCache
from vfx_stylize.temporal.keyframes import KeyframeGraph
from vfx_stylize.temporal.motion import VolumeMotion
from volume_fixtures import (
    FPS,
    LOOK,
    QUICK,
    get_densities,
    make_density,
    make_shot,
    measure_flicker,
    measure_style_ratio,
)

CPU = torch.device("cpu")


@cache
def stylize_shot(frames, has_velocity=True, **overrides):
    return get_densities(stylize(make_shot(frames, has_velocity), **(LOOK | {"steps": 12} | overrides)))


def make_densities(frames):
    return [make_density(frame) for frame in range(frames)]


def upload_frame(density, velocity, device=CPU):
    field = DensityField.from_volumes([Volume.from_dense(density)], 1, 2, device)
    return DeviceFrame(field, velocity=sample_velocity(field.cells, velocity, 2))


def get_voxel_indices(field):
    return field.cells.positions.cpu().long() + torch.tensor(field.cells.world_from_index[:3, 3]).long()


def get_true_displacement(field):
    return torch.tensor(volume_fixtures.make_velocity())[get_voxel_indices(field).unbind(1)]


@given(st.integers(1, 70), st.integers(1, 8), st.floats(0, 8))
@settings(deadline=None, derandomize=True)
def test_weights_sum_to_one_and_lead_back_to_anchors(count, spacing, smoothing):
    keyframes = KeyframeGraph(count, spacing, smoothing)
    for frame in range(count):
        weights = keyframes.get_blend_weights(frame)
        assert sum(weights.values()) == pytest.approx(1)
        for keyframe in weights:
            starts = keyframes.get_dependencies(keyframe)
            assert sum(starts.values()) == pytest.approx(0 if keyframes.is_anchor(keyframe) else 1)
            assert all(0 <= start < keyframe or (start < count and keyframes.is_anchor(start)) for start in starts)


def test_advection_reduces_flicker():
    advected, static = stylize_shot(5), stylize_shot(5, velocity_scale=0)
    assert measure_flicker(make_densities(5), advected).mean() < 0.4
    assert measure_flicker(make_densities(5), advected).mean() < 0.7 * measure_flicker(make_densities(5), static).mean()


def test_with_no_velocity_the_motion_is_estimated():
    def measure_mean_flicker(has_velocity, **overrides):
        return measure_flicker(make_densities(5), stylize_shot(5, has_velocity, **overrides)).mean()

    assert measure_mean_flicker(False, cone=0) < 1.2 * measure_mean_flicker(True, cone=0)
    assert measure_mean_flicker(False) < 0.7 * measure_mean_flicker(True, velocity_scale=0)


def test_smoothing_reduces_flicker():
    smoothed, unsmoothed = (
        measure_flicker(make_densities(5), stylize_shot(5, smoothing=amount)).mean() for amount in (2, 0)
    )
    assert smoothed < 0.8 * unsmoothed


@pytest.mark.parametrize("spacing", [1, 3])
def test_flicker_and_style_are_continuous_across_keyframes_and_anchors(spacing):
    results = stylize_shot(22, keyframe_spacing=spacing)
    steps = measure_flicker(make_densities(22), results)
    styles = np.array([measure_style_ratio(*pair) for pair in zip(make_densities(22), results, strict=True)])
    assert steps.max() < 1.6 * np.median(steps)
    assert np.abs(np.diff(styles)).max() < 0.1


def test_a_long_shot_has_stable_style_stable_noise_and_bounded_memory():
    frame_counts = []

    def count_frames(progress):
        if progress.done % 150 == 0:
            frame_counts.append(sum(type(each) is DeviceFrame for each in gc.get_objects()))

    results = get_densities(stylize(make_shot(240), **LOOK, steps=5, on_progress=count_frames))
    # Three full rotations apart, so both ranges stylize the same densities.
    early, late = ([(make_density(i), results[i]) for i in range(start, start + 48, 3)] for start in (4, 192))

    def measure_roughness(pairs):
        return np.mean([np.abs(ndimage.laplace(result)).sum() for _, result in pairs])

    early_ratio, late_ratio = (np.mean([measure_style_ratio(*pair) for pair in pairs]) for pairs in (early, late))
    assert late_ratio < 1.1 * early_ratio
    assert measure_roughness(late) < 1.1 * measure_roughness(early)
    assert 0 < max(frame_counts) <= 16


@pytest.mark.parametrize("overrides", [{}, {"keyframe_spacing": 2, "smoothing": 1}], ids=str)
def test_a_frame_subset_equals_the_same_frames_of_the_full_shot(overrides):
    options, progress = QUICK | overrides | {"device": "cpu"}, []
    whole = get_densities(stylize(make_shot(19), **options))
    part = get_densities(stylize(make_shot(19), **options, frames="2,15-18", on_progress=progress.append))
    assert all(
        np.array_equal(actual, whole[number - 1]) for actual, number in zip(part, (2, 15, 16, 17, 18), strict=True)
    )
    assert progress[-1].done == progress[-1].total


def test_empty_frames_within_a_shot_stay_empty():
    frames = make_shot(5)
    for index in (0, 1, 3):
        frames[index] = {name: np.zeros_like(field) for name, field in frames[index].items()}
    results = get_densities(stylize(frames, **QUICK))
    assert [result.sum() for result in results] == pytest.approx([d.sum() for d in get_densities(frames)], rel=1e-4)
    assert not np.array_equal(results[2], frames[2]["density"])


@pytest.mark.parametrize("unit", [1 / 24, 0.104, 37.0, 1e-4])
def test_the_velocity_scale_is_fitted_in_any_units(unit, device):
    velocity = [(Volume.from_dense(volume_fixtures.make_velocity() / unit), None)]
    pair = tuple(upload_frame(make_density(frame), velocity, device) for frame in (0, 1))
    assert fit_velocity_convention([pair], 1.0, 1 / 24, is_scale_fixed=False).world_per_unit == pytest.approx(
        unit, rel=0.04
    )
    assert fit_velocity_convention([pair], 1.0, 0.5, is_scale_fixed=True).world_per_unit == 0.5


def test_constant_density_keeps_the_expected_velocity_scale():
    frame = upload_frame(make_density(), [(Volume.from_dense(volume_fixtures.make_velocity() * 25), None)])
    assert fit_velocity_convention([(frame, frame)], 1.0, 1 / 25, is_scale_fixed=False).world_per_unit == 1 / 25


@pytest.mark.parametrize("stored_after", [False, True])
def test_velocity_timing_is_fitted(stored_after):
    right, wrong = ([(Volume.from_dense(volume_fixtures.make_velocity() * sign), None)] for sign in (1, -1))
    pair = (
        upload_frame(make_density(0), wrong if stored_after else right),
        upload_frame(make_density(1), right if stored_after else wrong),
    )
    assert fit_velocity_convention([pair], 1.0, 1.0, is_scale_fixed=False) == VelocityConvention(1.0, stored_after)


@pytest.mark.parametrize(("fps", "expected"), [(FPS, 1), (30, 30 / FPS)])
def test_the_scale_is_reported_for_the_frame_rate_given(fps, expected, tmp_path):
    report = stylize(volume_fixtures.write_shot(tmp_path, 2), tmp_path / "out.#.vdb", **QUICK, fps=fps)
    assert report.velocity_scale == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("kind", ["staggered", "three scalars", "coarse"])
def test_velocity_is_sampled_correctly_in_each_layout(kind, device):
    jacobian = np.array([[0.3, -0.2, 0.1], [0.05, 0.4, 0], [-0.1, 0, -0.25]], np.float32)
    points = twins.make_lattice(volume_fixtures.SHAPE).numpy()
    faces = points @ jacobian.T - np.diag(jacobian) / 2 + 99
    if kind == "staggered":
        velocity = [(Volume.from_dense(faces, staggered=True), None)]
    elif kind == "three scalars":
        velocity = []
        for axis in range(3):
            matrix = np.eye(4)
            matrix[axis, 3] = -0.5
            velocity.append((Volume.from_dense(faces[..., axis], world_from_index=matrix), axis))
    else:
        velocity = [(Volume.from_dense((2 * points) @ jacobian.T + 99, voxel_size=2), None)]
    frame = upload_frame(make_density(), velocity, device)
    expected = get_voxel_indices(frame.density_field).float() @ torch.tensor(jacobian).T + 99
    assert (frame.velocity.cpu() - expected)[frame.density_field.density.cpu() > 0].abs().max() < 0.01


def test_velocity_is_extrapolated_beyond_its_active_voxels():
    uniform = np.array([1, 2, 3], np.float32) * (make_density() > 0)[..., None]
    volume = Volume.from_dense(uniform)
    with_nan = replace(volume, values=np.where(volume.active[..., None], volume.values, np.float32("nan")))
    frame = upload_frame(make_density(), [(with_nan, None)])
    near = ndimage.binary_dilation(make_density() > 0, iterations=2)[get_voxel_indices(frame.density_field).unbind(1)]
    offsets = compute_velocity_offsets(frame, frame, -1, VelocityConvention(0.5))[near]
    assert (offsets - torch.tensor([-0.5, -1, -1.5])).abs().max() < 0.01


def test_estimated_motion_is_near_the_true_motion(device):
    before, after = (
        DensityField.from_volumes([Volume.from_dense(make_density(frame))], 1, 2, device) for frame in (0, 1)
    )
    errors = (estimate_optical_flow(after, before).cpu() + get_true_displacement(after)).norm(dim=1)
    assert errors @ after.density.cpu() < 0.4 * get_true_displacement(after).norm(dim=1) @ after.density.cpu()


def test_optical_flow_recovers_a_large_translation():
    padded = np.pad(make_density(), ((0, 0), (0, 8), (0, 0)))
    before, after = (
        DensityField.from_volumes([Volume.from_dense(np.roll(padded, shift, 1))], 1, 2, CPU) for shift in (0, 7)
    )
    errors = (estimate_optical_flow(after, before) - torch.tensor([0, -7, 0])).norm(dim=1)
    assert errors @ after.density < 0.7 * after.density.sum()


def test_a_path_to_a_far_anchor_follows_the_flow_and_keeps_few_frames():
    def load_frame(frame):
        field = DensityField.from_volumes([Volume.from_dense(np.ones((4, 30, 4), "f4"))], 1, 0, CPU)
        return DeviceFrame(field, velocity=torch.tensor([0, frame / 10, 0]).expand(len(field.cells), 3))

    motion = VolumeMotion(FrameCache(), load_frame, VelocityConvention(1.0))
    low = motion.load_frame(1).cells.positions[:, 1] < 20
    for frame in (1, 4):
        ((end, offsets),) = motion.iter_paths(frame, [11])
        assert end == 11
        assert offsets[low, 1].numpy() == pytest.approx(sum(range(frame, 11)) / 10, abs=1e-4)
        assert len(motion.cache._tables[load_frame,]) <= 5


def test_frame_cache_loads_once_per_loader_index_and_arguments():
    frame_cache, first, second = FrameCache(), Mock(side_effect=lambda *key: key), Mock(return_value=None)
    for _ in range(2):
        assert [frame_cache.load(first, *key) for key in [(0,), (1,), (0, -1)]] == [(0,), (1,), (0, -1)]
        assert frame_cache.load(second, 0) is None
    assert (first.call_count, second.call_count) == (3, 1)


def test_frame_cache_capacity_evicts_the_least_recently_used_frame():
    frame_cache, loaded = FrameCache(), []
    for index in (0, 1, 0, 2, 0, 1):
        frame_cache.load(loaded.append, index, capacity=2)
    assert loaded == [0, 1, 2, 1]


@pytest.mark.parametrize(("operation", "expected"), [("discard", [1]), ("evict_before", [0, 1]), ("clear", [0, 1, 2])])
def test_frame_cache_reloads_only_the_removed_frames(operation, expected):
    frame_cache, loaded = FrameCache(), []
    for index in range(3):
        frame_cache.load(loaded.append, index)
    getattr(frame_cache, operation)(*{"discard": (loaded.append, 1), "evict_before": (2,), "clear": ()}[operation])
    for index in range(3):
        frame_cache.load(loaded.append, index)
    assert loaded[3:] == expected
