"""Matching particles between consecutive frames, and fitting the scale of their velocity.

Candidate pairs from ids or rows are validated against the motion. Internally, lengths are in particle spacings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.temporal.proximity_matching import (
    FloatArray,
    NormalisedState,
    RowIndices,
    RowPairs,
    build_kd_tree,
    compute_dot_products,
    compute_norms,
    compute_residuals,
    find_nearest_neighbours,
    get_velocity_blend_weights,
    match_by_proximity,
    sample_indices,
)

AUTO_ACCEPT_RESIDUAL = 0.2
"""A candidate with a smaller residual is accepted without further tests."""
RESIDUAL_TOLERANCE = 3.0
"""The residual that is allowed in addition to the particle's displacement."""
MAX_SEGMENT_COUNT = 8
SAMPLES_PER_SEGMENT = 96
"""Uncertain candidates are tested in segments of rows or ids, each with this many samples."""
ALTERNATIVE_SEARCH_RADIUS = 1.5
ALTERNATIVE_COST_RATIO = 0.4
"""By chance, the nearest particle is this much nearer than the second 6% of the time in a volume, 16% in a sheet."""
SEGMENT_REJECTION_FRACTION = 0.35
"""A segment is rejected if more than this fraction of its samples has a clearly better alternative."""
VALIDATION_CHUNK_SIZE = 1 << 15

SCALE_SAMPLE_COUNT = 300
MIN_ALIGNMENT_COSINE = 0.8
"""The minimum cosine between a particle's motion and its velocity for the two to be aligned."""
SEARCH_DISPLACEMENTS = np.concatenate(
    [np.geomspace(0.02, 1, 14, endpoint=False), np.arange(1, 8, 0.15), np.geomspace(8, 40, 60)]
)
"""The median displacements that are searched when no pairs are known."""
SCORE_KERNEL_WIDTH = 0.2
MIN_SCORE_RATIO = 1.3

EXPECTED_SCALE_RATIO_RANGE = (0.82, 1.1)
"""A fit within these multiples of the expected scale confirms it: solvers' positions lag their velocity a little."""


type MatchStrategy = Literal["id", "row", "position"]


def match_by_id(previous: NDArray[Any] | None, current: NDArray[Any] | None) -> RowPairs:
    """Return the rows of the ids that each frame has exactly once, in order of id."""
    if previous is None or current is None:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    (previous_ids, previous_rows), (current_ids, current_rows) = _find_unique_ids(previous), _find_unique_ids(current)
    if not len(previous_ids) or not len(current_ids):
        return previous_rows[:0], current_rows[:0]
    if np.array_equal(previous_ids, current_ids):
        return previous_rows, current_rows
    if previous_ids.dtype != current_ids.dtype:
        previous_ids, current_ids = previous_ids.astype(np.float64), current_ids.astype(np.float64)
    indices = np.minimum(np.searchsorted(current_ids, previous_ids), len(current_ids) - 1)
    is_match = current_ids[indices] == previous_ids
    is_match[1:] &= previous_ids[1:] != previous_ids[:-1]
    return previous_rows[is_match], current_rows[indices[is_match]]


def has_sequential_ids(ids: NDArray[Any] | None) -> bool:
    """Return whether `ids` run from 0 or 1 with no gap, as ids that are reassigned in each frame do."""
    if ids is None or not len(valid_ids := ids[ids >= 0]):
        return False
    return bool(valid_ids.min() <= 1 and valid_ids.max() <= len(valid_ids))


def validate_matches(
    previous: NormalisedState,
    current: NormalisedState,
    candidates: RowPairs,
    *,
    reject_ambiguous: bool,
    require_evidence: bool = False,
) -> RowPairs:
    """Return the `candidates` whose position residual is within tolerance.

    `reject_ambiguous` drops segments in which other pairs fit clearly better. `require_evidence` drops all candidates
    unless `_has_match_evidence` holds.
    """
    previous_rows, current_rows = candidates
    if not len(previous_rows):
        return candidates
    residuals = np.empty(len(previous_rows), np.float32)
    tolerances = np.full(len(previous_rows), RESIDUAL_TOLERANCE, np.float32)
    for first in range(0, len(previous_rows), VALIDATION_CHUNK_SIZE):
        chunk = slice(first, first + VALIDATION_CHUNK_SIZE)
        ends = previous.select_rows(previous_rows[chunk]), current.select_rows(current_rows[chunk])
        residuals[chunk] = compute_residuals(*ends)
        for end in ends:
            if end.displacements is not None:
                tolerances[chunk] += compute_norms(end.displacements)
    if previous.displacements is None and current.displacements is None:
        tolerances += 3 * _estimate_coherent_displacement(previous, current, candidates)
    is_valid = residuals <= tolerances
    if is_valid.mean() < 0.5:
        is_valid = residuals < AUTO_ACCEPT_RESIDUAL
        if is_valid.mean() < 0.05:
            is_valid[:] = False
    elif reject_ambiguous:
        uncertain_rows = np.flatnonzero(is_valid & (residuals >= AUTO_ACCEPT_RESIDUAL))
        is_valid &= ~_find_rejected_segments(previous, current, candidates, uncertain_rows)
    matches = previous_rows[is_valid], current_rows[is_valid]
    if require_evidence and not _has_match_evidence(previous, current, matches, residuals[is_valid]):
        return previous_rows[:0], current_rows[:0]
    return matches


def _find_unique_ids(ids: NDArray[Any]) -> tuple[NDArray[Any], RowIndices]:
    """Return the valid ids that occur once, in ascending order, and their rows."""
    if ids.dtype.kind == "f":
        rows = np.flatnonzero(np.isfinite(ids) & (ids != -1))
        values: NDArray[Any] = ids[rows].astype(np.float64)
        if (np.abs(values) < 2**62).all() and (values == np.rint(values)).all():
            values = values.astype(np.int64)
    else:
        values = ids.astype(np.int64)
        rows = np.flatnonzero(values != -1)
        values = values[rows]
    if (values[1:] > values[:-1]).all():
        return values, rows
    if values.dtype.kind == "i" and int(values.max()) - int(values.min()) < 2**31:
        # Sorting packed integers is several times faster than argsort.
        packed = np.sort((values - values.min()).astype(np.int64, copy=False) << 32 | rows)
        values, rows = (packed >> 32) + values.min(), packed & 0xFFFFFFFF
    else:
        order = np.argsort(values)
        values, rows = values[order], rows[order]
    differs = np.concatenate([[True], values[1:] != values[:-1], [True]])
    is_unique = differs[1:] & differs[:-1]
    return values[is_unique], rows[is_unique]


def _estimate_coherent_displacement(previous: NormalisedState, current: NormalisedState, candidates: RowPairs) -> float:
    """Return the 95th percentile displacement of the particles that move with their neighbours, or 0 if few do."""
    sample_rows = sample_indices(len(candidates[0]), 2000)
    starts = previous.positions[candidates[0][sample_rows]]
    motion = current.positions[candidates[1][sample_rows]] - starts
    distances, rows = find_nearest_neighbours(starts, starts, 2)
    is_coherent = np.isfinite(distances[:, 1]) & (compute_norms(motion - motion[rows[:, 1]]) <= distances[:, 1])
    return float(np.percentile(compute_norms(motion[is_coherent]), 95)) if is_coherent.mean() >= 0.5 else 0.0


def _compare_with_alternatives(
    previous: NormalisedState, current: NormalisedState, previous_rows: RowIndices, current_rows: RowIndices
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return, for each candidate, whether it is the best fit, and whether an alternative is clearly better."""
    starts = previous.select_rows(previous_rows)
    blend_weight = get_velocity_blend_weights(previous, current)[0]
    # Positions are compared at the middle of the step, and velocity separates the streams that cross there.
    distances, rows = find_nearest_neighbours(
        current.advect_positions(-blend_weight), starts.advect_positions(1 - blend_weight), 6, ALTERNATIVE_SEARCH_RADIUS
    )
    ends = current.select_rows(rows.ravel())
    costs = compute_residuals(starts.select_rows(np.repeat(np.arange(len(previous_rows)), 6)), ends).reshape(-1, 6)
    costs = np.where(np.isfinite(distances), costs, np.inf)
    order = np.argsort(costs, axis=1, kind="stable")
    costs, rows = np.take_along_axis(costs, order, 1), np.take_along_axis(rows, order, 1)
    candidate_costs = compute_residuals(starts, current.select_rows(current_rows))
    alternative_costs = np.minimum(costs[:, 1], candidate_costs)
    max_costs = ALTERNATIVE_COST_RATIO * alternative_costs.clip(max=1)
    has_better = costs[:, 0] < max_costs
    return np.isfinite(costs[:, 0]) & (rows[:, 0] == current_rows), has_better


def _find_rejected_segments(
    previous: NormalisedState, current: NormalisedState, candidates: RowPairs, uncertain_rows: RowIndices
) -> NDArray[np.bool_]:
    """Deleting a particle shifts every later row, so wrong candidates occur in contiguous segments."""
    is_rejected = np.zeros(len(candidates[0]), bool)
    if not len(uncertain_rows):
        return is_rejected
    segments = np.array_split(uncertain_rows, min(MAX_SEGMENT_COUNT, 1 + len(uncertain_rows) // SAMPLES_PER_SEGMENT))
    samples = [segment[sample_indices(len(segment), SAMPLES_PER_SEGMENT)] for segment in segments]
    rows = np.concatenate(samples)
    _, has_better = _compare_with_alternatives(previous, current, candidates[0][rows], candidates[1][rows])
    flags_by_segment = np.split(has_better, np.cumsum([len(sample) for sample in samples])[:-1])
    for segment, flags in zip(segments, flags_by_segment, strict=True):
        is_rejected[segment] = flags.mean() > SEGMENT_REJECTION_FRACTION
    return is_rejected


def _has_match_evidence(
    previous: NormalisedState, current: NormalisedState, candidates: RowPairs, residuals: FloatArray
) -> bool:
    """Return whether most `candidates` are the best fit, or keep their offset to their nearest neighbour."""
    if not len(residuals):
        return False
    sample_rows = sample_indices(len(residuals), MAX_SEGMENT_COUNT * SAMPLES_PER_SEGMENT)
    previous_rows, current_rows = candidates[0][sample_rows], candidates[1][sample_rows]
    best, _ = _compare_with_alternatives(previous, current, previous_rows, current_rows)
    if (best | (residuals[sample_rows] == 0)).mean() > 0.5:
        return True
    starts = previous.positions.take(candidates[0], 0)
    distances, rows = find_nearest_neighbours(starts, starts[sample_rows], 2, 2 * ALTERNATIVE_SEARCH_RADIUS)
    neighbour_offsets = starts[rows[:, 1]] - starts[sample_rows]
    next_offsets = current.positions[candidates[1][rows[:, 1]]] - current.positions[current_rows]
    is_rigid = compute_norms(next_offsets - neighbour_offsets) < 0.3 * distances[:, 1]
    return bool((np.isfinite(distances[:, 1]) & is_rigid).mean() > 0.6)


def estimate_scales_from_pairs(previous: NormalisedState, current: NormalisedState, pairs: RowPairs) -> FloatArray:
    """Return the ratio of motion to predicted displacement for a sample of `pairs`. Empty unless the two align."""
    sample_rows = sample_indices(len(pairs[0]), 10 * SCALE_SAMPLE_COUNT)
    starts, ends = previous.select_rows(pairs[0][sample_rows]), current.select_rows(pairs[1][sample_rows])
    motion = ends.positions - starts.positions
    fits = []
    for blend_weight in get_velocity_blend_weights(previous, current):
        displacements = _blend_displacements(starts, ends, blend_weight)
        speeds = compute_norms(displacements)
        fast = (speeds > 0) & (speeds >= 0.25 * np.percentile(speeds, 90)) if len(speeds) else speeds > 0
        along = compute_dot_products(motion[fast], displacements[fast]) / speeds[fast]
        aligned = along > MIN_ALIGNMENT_COSINE * compute_norms(motion[fast])
        if not aligned.any() or aligned.mean() < 0.6:
            continue
        scales = along / speeds[fast]
        scale = np.median(scales[aligned])
        error = np.median(compute_norms(motion[fast] / scale - displacements[fast]) / speeds[fast])
        if error < 0.35:
            fits.append((error, scales[aligned]))
    return min(fits, key=lambda fit: fit[0])[1] if fits else np.zeros(0)


def estimate_scales_by_search(previous: NormalisedState, current: NormalisedState) -> FloatArray:
    """Search for the scale that advects particles onto those of `current`. Empty unless one clearly scores best."""
    if previous.displacements is None:
        if current.displacements is None:
            return np.zeros(0)
        return estimate_scales_by_search(
            NormalisedState(current.positions, -current.displacements), NormalisedState(previous.positions, None)
        )
    speeds = compute_norms(previous.displacements)
    fast = np.flatnonzero(speeds >= 0.25 * np.percentile(speeds[speeds > 0], 90))
    fast = fast[sample_indices(len(fast), SCALE_SAMPLE_COUNT)]
    starts, tree, count = previous.select_rows(fast), build_kd_tree(current.positions), min(4, len(current))
    repeated = previous.select_rows(np.repeat(fast, count))

    def score_scale(scale: float) -> tuple[float, RowPairs]:
        rows = np.ravel(tree.query(starts.advect_positions(scale), count)[1]).astype(np.int64)
        ends = current.select_rows(rows)
        motion = ends.positions - repeated.positions
        trials = [
            compute_norms(motion - scale * _blend_displacements(repeated, ends, blend_weight))
            for blend_weight in get_velocity_blend_weights(previous, current)
        ]
        trials = [trial.reshape(-1, count) for trial in trials]
        residuals = max(trials, key=lambda trial: _score_residuals(trial.min(axis=1)))
        close = residuals.min(axis=1) < 2 * SCORE_KERNEL_WIDTH
        partners = rows.reshape(-1, count)[np.arange(len(fast)), residuals.argmin(axis=1)]
        return _score_residuals(residuals.min(axis=1)), (fast[close], partners[close])

    trials = [score_scale(scale) for scale in SEARCH_DISPLACEMENTS / np.median(speeds[fast])]
    score, pairs = max(trials, key=lambda trial: trial[0])
    unit_score, unit_pairs = score_scale(1.0)
    baseline_score = np.median([trial[0] for trial in trials])
    if score < MIN_SCORE_RATIO * baseline_score + 3:
        return np.zeros(0)
    return estimate_scales_from_pairs(previous, current, pairs if score > MIN_SCORE_RATIO * unit_score else unit_pairs)


def compute_pooled_median(scales: Sequence[FloatArray]) -> float | None:
    """Return the median over all frames, or None with fewer than 3 values."""
    joined = np.concatenate([np.zeros(0), *scales])
    return float(np.median(joined)) if len(joined) >= 3 else None


def _blend_displacements(starts: NormalisedState, ends: NormalisedState, blend_weight: float) -> FloatArray:
    blend = np.zeros_like(starts.positions)
    for frame, weight in ((starts, 1 - blend_weight), (ends, blend_weight)):
        if frame.displacements is not None:
            blend += weight * frame.displacements
    return blend


def _score_residuals(residuals: FloatArray) -> float:
    return float(np.exp(-((residuals / SCORE_KERNEL_WIDTH) ** 2)).sum())


@dataclass(frozen=True, eq=False)
class ParticleState:
    """The attributes that identify a frame's particles."""

    positions: NDArray[np.floating[Any]]
    """(N, 3) finite, in world space."""
    velocity: NDArray[np.floating[Any]] | None = None
    """(N, 3) in the cache's own units. It may hold NaN."""
    ids: NDArray[Any] | None = None
    """(N,) of any numeric type. -1 and NaN mean no id."""


@dataclass(frozen=True, eq=False)
class ParticleMatches:
    forward: NDArray[np.int64]
    """(N_before,) each particle's row in the later frame, or -1."""
    backward: NDArray[np.int64]
    """(N_after,) each particle's row in the earlier frame, or -1."""
    strategy: MatchStrategy
    """The strategy that matched the most particles; "position" if none is matched."""


def match_particles(
    previous: ParticleState, current: ParticleState, world_per_unit: float, spacing: float
) -> ParticleMatches:
    """Match particles one to one: by id, then by row, where the motion confirms those, and the rest by proximity.

    `world_per_unit` is the distance that a velocity of 1 covers between the frames, and `spacing` the typical distance
    between neighbours.
    """
    earlier, later = _normalise_states(previous, current, world_per_unit, spacing)
    forward, backward = np.full(len(earlier), -1, np.int64), np.full(len(later), -1, np.int64)
    counts: dict[MatchStrategy, int] = {"position": 0}

    def record_matches(strategy: MatchStrategy, previous_rows: RowIndices, current_rows: RowIndices) -> None:
        forward[previous_rows], backward[current_rows] = current_rows, previous_rows
        counts[strategy] = len(previous_rows)

    candidates = match_by_id(previous.ids, current.ids)
    is_sequential = has_sequential_ids(previous.ids) and has_sequential_ids(current.ids)
    record_matches("id", *validate_matches(earlier, later, candidates, reject_ambiguous=is_sequential))

    # Reliable ids also reveal deletions and emissions: an id that only one frame has, or that reappears far away.
    is_open_previous, is_open_current = np.ones(len(earlier), bool), np.ones(len(later), bool)
    if not is_sequential and counts["id"] > 0.75 * len(candidates[0]):
        is_open_previous[match_by_id(previous.ids, previous.ids)[0]] = False
        is_open_current[match_by_id(current.ids, current.ids)[0]] = False
    common_count = min(len(earlier), len(later))
    is_unmatched = (forward[:common_count] < 0) & (backward[:common_count] < 0)
    rows = np.flatnonzero(is_unmatched & (is_open_previous[:common_count] | is_open_current[:common_count]))
    record_matches("row", *validate_matches(earlier, later, (rows, rows), reject_ambiguous=True, require_evidence=True))

    if (is_open_previous & (forward < 0)).any() or (is_open_current & (backward < 0)).any():
        paired = np.flatnonzero(forward >= 0)
        first, second = match_by_proximity(earlier, later, (paired, forward[paired]))
        is_open = is_open_previous[first] | is_open_current[second]
        record_matches("position", first[is_open], second[is_open])
    return ParticleMatches(forward, backward, max(counts, key=lambda strategy: counts[strategy]))


def fit_world_per_unit(pairs: Sequence[tuple[ParticleState, ParticleState]], expected: float, spacing: float) -> float:
    """Return the distance that a velocity of 1 covers between consecutive frames.

    The result is `expected` if the particles agree with it, or do not determine it.
    """
    scales = []
    for previous, current in pairs:
        earlier, later = _normalise_states(previous, current, expected, spacing)
        if not len(earlier) or not len(later) or (earlier.displacements is None and later.displacements is None):
            continue
        pair_scales = estimate_scales_from_pairs(earlier, later, match_by_id(previous.ids, current.ids))
        if not len(pair_scales) or (has_sequential_ids(previous.ids) and len(earlier) != len(later)):
            searched = estimate_scales_by_search(earlier, later)
            pair_scales = searched if len(searched) else pair_scales
        if not len(pair_scales):
            rows = np.arange(min(len(earlier), len(later)))
            pair_scales = estimate_scales_from_pairs(earlier, later, (rows, rows))
        scales.append(pair_scales)
    scale = compute_pooled_median(scales)
    low, high = EXPECTED_SCALE_RATIO_RANGE
    return expected if scale is None or low < scale < high else expected * scale


def _normalise_states(
    previous: ParticleState, current: ParticleState, world_per_unit: float, spacing: float
) -> tuple[NormalisedState, NormalisedState]:
    if not 0 < spacing < np.inf:
        raise ValueError(f"spacing is {spacing}; expected a positive, finite number")
    earlier, later = (
        NormalisedState.from_world_space(frame.positions, frame.velocity, world_per_unit, spacing)
        for frame in (previous, current)
    )
    return earlier, later
