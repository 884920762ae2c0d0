"""Matching the particles of consecutive frames, against ground truth."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from vfx_stylize.caches.formats import open_cache
from vfx_stylize.temporal.matching import ParticleState, fit_world_per_unit, match_particles

SPACING, FRAME_SECONDS = 0.05, 1 / 24


def compute_velocity(positions):
    x, y, z = (2.5 * positions).T
    return np.stack([np.sin(z) + np.cos(y), np.sin(x) + np.cos(z), np.sin(y) + np.cos(x)], axis=1)


def make_frame_pair(side=14, speed=2.0, jitter=0.3, seed=0):
    """Return a block of particles in lattice order, before and after a step of about 3 spacings."""
    lattice = np.indices((side,) * 3).reshape(3, -1).T
    start = SPACING * (lattice + np.random.default_rng(seed).uniform(-jitter, jitter, lattice.shape))
    end = start
    for _ in range(4):
        end = end + speed * compute_velocity(end) * FRAME_SECONDS / 4
    ids = np.arange(len(start))
    return ParticleState(start, speed * compute_velocity(start), ids), ParticleState(
        end, speed * compute_velocity(end), ids
    )


def select_rows(frame, rows):
    return ParticleState(
        *(None if part is None else part[rows] for part in (frame.positions, frame.velocity, frame.ids))
    )


def delete_and_shuffle(before, after, *, shuffle=True, deleted_fraction=0.05, seed=1):
    """Return both frames with some particles deleted from each, and each earlier row's true later row."""
    rng, count = np.random.default_rng(seed), len(before.positions)
    old, new = (np.flatnonzero(rng.random(count) >= deleted_fraction) for _ in range(2))
    new = rng.permutation(new) if shuffle else new
    later_rows = np.full(count, -1)
    later_rows[new] = np.arange(len(new))
    return select_rows(before, old), select_rows(after, new), later_rows[old]


def drop_attributes(frames, *names):
    return [replace(frame, **dict.fromkeys(names)) for frame in frames]


def match_and_check(before, after, world_per_unit=FRAME_SECONDS, spacing=SPACING):
    matches = match_particles(before, after, world_per_unit, spacing)
    assert (len(matches.forward), len(matches.backward)) == (len(before.positions), len(after.positions))
    assert matches.forward.dtype == matches.backward.dtype == np.int64
    paired = np.flatnonzero(matches.forward >= 0)
    assert np.array_equal(matches.backward[matches.forward[paired]], paired)
    assert (matches.backward >= 0).sum() == len(paired)
    return matches


@pytest.mark.parametrize(
    "convert_ids",
    [
        lambda ids: ids.astype(np.int32),
        lambda ids: ids.astype(np.float32),
        lambda ids: ids + 0.5,
        lambda ids: ids + 2**60,
        lambda ids: ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15),
    ],
)
@pytest.mark.parametrize("missing", [(), ("velocity",)])
def test_unique_ids_match_exactly(convert_ids, missing):
    *frames, truth = delete_and_shuffle(*make_frame_pair())
    matches = match_and_check(
        *(replace(frame, ids=convert_ids(frame.ids)) for frame in drop_attributes(frames, *missing))
    )
    assert matches.strategy == "id"
    assert np.array_equal(matches.forward, truth)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "corrupt_ids", [lambda ids: None, np.zeros_like, lambda ids: ids * 0 - 1, lambda ids: np.arange(len(ids))]
)
def test_invalid_ids_fall_back_to_position(corrupt_ids, shuffle):
    *frames, truth = delete_and_shuffle(*make_frame_pair(), shuffle=shuffle)
    matches = match_and_check(*(replace(frame, ids=corrupt_ids(frame.ids)) for frame in frames))
    assert matches.strategy == "position"
    assert (matches.forward == truth)[truth >= 0].mean() > 0.998
    assert (matches.forward[truth < 0] < 0).mean() > 0.8


def test_partial_ids_are_used_where_present():
    *frames, truth = delete_and_shuffle(*make_frame_pair())
    matches = match_and_check(*(replace(frame, ids=np.where(frame.ids % 3, frame.ids, -1)) for frame in frames))
    assert matches.strategy == "id"
    assert np.array_equal(matches.forward[truth >= 0], truth[truth >= 0])


@pytest.mark.parametrize("missing", [(), ("velocity",)])
def test_an_id_reused_far_away_is_not_matched(missing):
    before, after = drop_attributes(make_frame_pair(), *missing)
    after.positions[::50] += 3.0
    expected = np.where(before.ids % 50, before.ids, -1)
    assert np.array_equal(match_and_check(before, after).forward, expected)


@pytest.mark.parametrize("missing", [("ids",), ("ids", "velocity")])
def test_stable_rows_are_used_when_particles_are_appended(missing):
    before, after = drop_attributes(make_frame_pair(), *missing)
    matches = match_and_check(select_rows(before, slice(2500)), after)
    assert matches.strategy == "row"
    assert np.array_equal(matches.forward, np.arange(2500))


@pytest.mark.parametrize("jitter", [0.0, 0.3])
@pytest.mark.parametrize("deleted_id", [0, 1400, 2730])
@pytest.mark.parametrize("renumbered", [False, True])
def test_one_deletion_does_not_match_later_rows_to_their_neighbours(deleted_id, jitter, renumbered):
    before, after = make_frame_pair(jitter=jitter)
    after = select_rows(after, before.ids != deleted_id)
    truth = np.where(before.ids == deleted_id, -1, before.ids - (before.ids > deleted_id))
    frames = (before, replace(after, ids=before.ids[:-1])) if renumbered else drop_attributes((before, after), "ids")
    assert np.array_equal(match_and_check(*frames).forward, truth)


def test_slow_particles_need_no_velocity():
    *frames, truth = delete_and_shuffle(*make_frame_pair(speed=0.3))
    assert (match_and_check(*drop_attributes(frames, "ids", "velocity")).forward == truth)[truth >= 0].mean() > 0.98


def test_velocity_may_hold_nan_or_be_in_one_frame_only():
    *frames, truth = delete_and_shuffle(*make_frame_pair())
    before, after = drop_attributes(frames, "ids")
    before.velocity[::7], after.velocity[::5, 1] = np.nan, np.inf
    for pair in [(before, after), (before, replace(after, velocity=None)), (replace(before, velocity=None), after)]:
        assert (match_and_check(*pair).forward == truth)[truth >= 0].mean() > 0.98


def test_velocity_separates_crossing_streams():
    rng = np.random.default_rng(0)
    start, velocity = rng.uniform(0, 0.6, (2000, 3)), rng.normal(0, 4, (2000, 3))
    later = velocity + np.array([0, -9.8 * FRAME_SECONDS, 0])
    *frames, truth = delete_and_shuffle(
        ParticleState(start, velocity), ParticleState(start + later * FRAME_SECONDS, later)
    )
    assert np.array_equal(match_and_check(*frames).forward[truth >= 0], truth[truth >= 0])


def test_distant_particles_are_not_matched():
    before, after = drop_attributes(make_frame_pair(6), "ids")
    assert (match_and_check(before, replace(after, positions=after.positions + 5)).forward == -1).all()


def test_coincident_particles_are_all_matched():
    frame = ParticleState(np.ones((500, 3)))
    assert (match_and_check(frame, frame).forward >= 0).all()


@pytest.mark.parametrize("seed", range(60))
def test_matching_is_deterministic_on_random_frames(seed):
    rng = np.random.default_rng(seed)

    def make_frame():
        count = rng.choice([0, 1, 2, 5, 40, 300])
        positions = np.round(rng.normal(0, 0.1, (count, 3)), rng.choice([1, 6])).astype(rng.choice(["f2", "f4", "f8"]))
        velocity = rng.choice([0, 1, -2, np.nan, 1e38], (count, 3), p=[0.5, 0.2, 0.2, 0.05, 0.05]).astype("f4")
        ids = rng.integers(-1, 2 * count + 1, count).astype(rng.choice(["i4", "u8", "f4"]))
        return ParticleState(positions, velocity if rng.random() < 0.7 else None, ids if rng.random() < 0.7 else None)

    frames = make_frame(), make_frame()
    assert np.array_equal(match_and_check(*frames).forward, match_and_check(*frames).forward)
    assert 0 < fit_world_per_unit([frames], FRAME_SECONDS, SPACING) < np.inf


@pytest.mark.parametrize("missing", [(), ("ids",)])
@pytest.mark.parametrize("unit", [1 / 24, 0.4, 2.5, 100])
def test_the_velocity_scale_is_fitted(unit, missing):
    frames = [
        replace(frame, velocity=frame.velocity * unit)
        for frame in drop_attributes(delete_and_shuffle(*make_frame_pair())[:2], *missing)
    ]
    assert fit_world_per_unit([frames], FRAME_SECONDS, SPACING) == pytest.approx(FRAME_SECONDS / unit, rel=0.02)


@pytest.mark.parametrize("missing", [(), ("ids",)])
def test_the_expected_scale_is_kept_when_confirmed_or_undetermined(missing):
    before, after = drop_attributes(delete_and_shuffle(*make_frame_pair())[:2], *missing)
    unrelated = replace(after, positions=np.random.default_rng(0).uniform(0, 0.7, after.positions.shape))
    assert fit_world_per_unit([(before, after)], 1.1 * FRAME_SECONDS, SPACING) == 1.1 * FRAME_SECONDS
    for pairs in ([], [(before, before)], [(before, unrelated)], [drop_attributes((before, after), "velocity")]):
        assert fit_world_per_unit(pairs, 0.3, SPACING) == 0.3


def test_a_houdini_splash_is_matched_with_and_without_ids(shared):
    frames = []
    for path in sorted((shared / "caches/particles/labs-splatter-sequence").glob("*.bgeo.sc")):
        points = open_cache(path).read_points()
        frames.append(
            select_rows(
                ParticleState(points.positions, points.attributes["v"], points.attributes["id"]), ~points.attached_mask
            )
        )
    assert len(frames) == 6
    for pair in pairwise(frames):
        *shuffled, truth = delete_and_shuffle(*pair, deleted_fraction=0)
        assert np.array_equal(match_and_check(*shuffled, spacing=0.12).forward, truth)
        assert np.array_equal(match_and_check(*drop_attributes(pair, "ids"), spacing=0.12).forward, np.arange(1009))
        assert (match_and_check(*drop_attributes(shuffled, "ids"), spacing=0.12).forward == truth).mean() > 0.9
        assert fit_world_per_unit([shuffled], FRAME_SECONDS, 0.12) == FRAME_SECONDS
        assert fit_world_per_unit([drop_attributes(shuffled, "ids")], 1.0, 0.12) == pytest.approx(
            FRAME_SECONDS, rel=0.03
        )
