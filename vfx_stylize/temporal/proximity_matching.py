"""Matching particles by position and velocity alone. Lengths are in particle spacings.

The least ambiguous pairs are matched first. Their prediction errors correct the predictions of their neighbours, so
that matches propagate from laminar regions into turbulent ones.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

type RowIndices = NDArray[np.int64]
type FloatArray = NDArray[np.floating[Any]]
type RowPairs = tuple[RowIndices, RowIndices]
"""Rows of the earlier frame, and of the later one."""

VELOCITY_BLEND_WEIGHTS = (0.5, 1.0, 0.0)
"""The later velocity's weight in a step, for solvers with many substeps, with one, and explicit solvers."""
MAX_VELOCITY_FILL_SAMPLES = 50_000

RATIO_TEST_THRESHOLDS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.0)
"""In each round, a pair's distance is at most this fraction of that of its nearest competitor."""
CANDIDATE_COUNT = 4
ANCHOR_NEIGHBOUR_COUNT = 5
MAX_ANCHOR_COUNT = 200_000
DISPLACEMENT_WEIGHT = 0.5
"""The weight of a difference in displacement, relative to one in position."""
MAX_STATIC_RESIDUAL = 0.75
"""The maximum residual of a particle at rest."""
BASE_RESIDUAL_TOLERANCE = 0.25
"""The residual that is accepted even where the neighbours' residuals are zero."""
MAX_SEED_COUNT, PATTERN_NEIGHBOUR_COUNT, PATTERN_CANDIDATE_COUNT = 3000, 8, 40
"""For matching with no velocity: the seed count, the neighbours in each pattern, and the candidates per seed."""


@dataclass(frozen=True, eq=False)
class NormalisedState:
    """One frame's particles, with every length in spacings."""

    positions: FloatArray
    """(N, 3)"""
    displacements: FloatArray | None
    """(N, 3) finite: the velocity times the frame interval. None if the velocity is missing or all zero."""

    @classmethod
    def from_world_space(
        cls, positions: FloatArray, velocity: FloatArray | None, world_per_unit: float, spacing: float
    ) -> Self:
        """A velocity that is not finite is replaced with a neighbour's."""
        positions = np.multiply(positions, 1 / spacing, dtype=np.result_type(positions, np.float32))
        if velocity is None:
            return cls(positions, None)
        with np.errstate(over="ignore", invalid="ignore"):
            displacements = np.multiply(velocity, world_per_unit / spacing, dtype=positions.dtype)
            is_finite = compute_norms(displacements) < 1e9
        if not is_finite.all():
            finite_rows = np.flatnonzero(is_finite)
            if not len(finite_rows):
                return cls(positions, None)
            finite_rows = finite_rows[sample_indices(len(finite_rows), MAX_VELOCITY_FILL_SAMPLES)]
            displacements[~is_finite] = displacements[
                finite_rows[build_kd_tree(positions[finite_rows]).query(positions[~is_finite])[1]]
            ]
        return cls(positions, displacements if displacements.any() else None)

    def __len__(self) -> int:
        return len(self.positions)

    def select_rows(self, rows: RowIndices) -> Self:
        return type(self)(
            self.positions.take(rows, 0), None if self.displacements is None else self.displacements.take(rows, 0)
        )

    def advect_positions(self, fraction: float) -> FloatArray:
        """Return (N, 3) positions after `fraction` of a step."""
        if self.displacements is None or not fraction:
            return self.positions
        return self.positions + fraction * self.displacements


def get_velocity_blend_weights(previous: NormalisedState, current: NormalisedState) -> tuple[float, ...]:
    """Return the blend weights that are possible with the velocities that the frames have."""
    if current.displacements is None:
        return (0.0,)
    return (1.0,) if previous.displacements is None else VELOCITY_BLEND_WEIGHTS


def compute_residuals(previous: NormalisedState, current: NormalisedState) -> FloatArray:
    """Return the (N,) distance of each row's motion from the nearest blend of its two displacements."""
    motion = current.positions - previous.positions
    if previous.displacements is None or current.displacements is None:
        displacements = current.displacements if previous.displacements is None else previous.displacements
        return compute_norms(motion if displacements is None else motion - displacements)
    motion -= previous.displacements
    change = current.displacements - previous.displacements
    fraction = np.clip(
        compute_dot_products(motion, change) / np.maximum(compute_dot_products(change, change), 1e-30), 0, 1
    )
    change *= fraction[:, None]
    motion -= change
    return compute_norms(motion)


def compute_dot_products(left: FloatArray, right: FloatArray) -> FloatArray:
    products: FloatArray = np.einsum("...i,...i->...", left, right)
    return products


def compute_norms(vectors: FloatArray) -> FloatArray:
    return np.sqrt(compute_dot_products(vectors, vectors))


def sample_indices(count: int, max_count: int) -> RowIndices:
    """Return at most `max_count` ascending indices below `count`. They are random, to avoid aliasing with a lattice."""
    if count <= max_count:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, max_count, replace=False))


def build_kd_tree(points: FloatArray) -> KDTree:
    return KDTree(points, balanced_tree=False, compact_nodes=False)


def find_nearest_neighbours(
    points: FloatArray, queries: FloatArray, count: int, search_radius: float = np.inf
) -> tuple[FloatArray, RowIndices]:
    """Return (Q, count) ascending distances and rows of `points`; infinity and row 0 beyond `search_radius`."""
    candidate_rows = None
    if search_radius < np.inf and len(points) > 100 * len(queries):
        candidate_rows = _prefilter_points(points, queries, search_radius)
        points = points.take(candidate_rows, 0)
    distances, rows = np.full((len(queries), count), np.inf), np.zeros((len(queries), count), np.int64)
    if not len(points) or not len(queries):
        return distances, rows
    # Queries are several times faster when both the tree's points and the queries are in spatial order.
    point_order, query_order = _argsort_by_cell(points), _argsort_by_cell(queries)
    result = build_kd_tree(points.take(point_order, 0)).query(
        queries.take(query_order, 0), np.arange(1, count + 1), distance_upper_bound=search_radius
    )
    distances[query_order] = result[0]
    rows[query_order] = np.append(point_order if candidate_rows is None else candidate_rows[point_order], 0)[result[1]]
    return distances, rows


def _compute_cell_keys(points: FloatArray, size: float) -> RowIndices:
    """Return (N,) 24-bit cell keys, which repeat every 256 cells along each axis."""
    cells = np.floor(np.clip(points[:, :3] * (1 / size), -2e9, 2e9)).astype(np.int32).astype(np.uint8)
    return np.asarray((cells[:, 0].astype(np.int64) << 16) | (cells[:, 1].astype(np.int64) << 8) | cells[:, 2])


def _argsort_by_cell(points: FloatArray) -> RowIndices:
    return np.sort(_compute_cell_keys(points, 4.0) << 32 | np.arange(len(points))) & 0xFFFFFFFF


def _prefilter_points(points: FloatArray, queries: FloatArray, search_radius: float) -> RowIndices:
    """Return a superset of the rows of `points` within `search_radius` of a query, without building a tree."""
    marked = np.zeros(1 << 24, bool)
    for corner in np.ndindex(2, 2, 2):
        corners = queries[:, :3] + (2 * np.array(corner) - 1) * search_radius
        marked[_compute_cell_keys(corners, 2 * search_radius)] = True
    return np.flatnonzero(marked[_compute_cell_keys(points, 2 * search_radius)])


def match_by_proximity(previous: NormalisedState, current: NormalisedState, known_pairs: RowPairs) -> RowPairs:
    """Return new pairs among the particles that are not in `known_pairs`."""
    forward, is_matched = np.full(len(previous), -1, np.int64), np.zeros(len(current), bool)
    forward[known_pairs[0]], is_matched[known_pairs[1]] = known_pairs[1], True
    unmatched_rows = np.flatnonzero(forward < 0)
    if not len(unmatched_rows) or is_matched.all():
        return unmatched_rows[:0], unmatched_rows[:0]
    blend_weight = _estimate_velocity_blend_weight(previous, current, known_pairs)
    if previous.displacements is None and current.displacements is None and len(known_pairs[0]) < len(unmatched_rows):
        first, second = _match_by_neighbour_pattern(previous.positions[unmatched_rows], current.positions[~is_matched])
        second = np.flatnonzero(~is_matched)[second]
        forward[unmatched_rows[first]], is_matched[second] = second, True
    for round_index, max_ratio in enumerate(RATIO_TEST_THRESHOLDS):
        previous_rows, current_rows = np.flatnonzero(forward < 0), np.flatnonzero(~is_matched)
        if not len(previous_rows) or not len(current_rows):
            break
        starts, ends = previous.select_rows(previous_rows), current.select_rows(current_rows)
        queries, targets = _compute_match_coordinates(starts, ends, blend_weight)
        bias, error_range = _estimate_prediction_bias(previous, current, forward, starts.positions, blend_weight)
        queries = queries + bias
        if round_index == 0 and len(current_rows) > MAX_ANCHOR_COUNT:
            # Most pairs are unambiguous in three dimensions, where the search is much faster than in six.
            distances, rows = find_nearest_neighbours(targets[:, :3], queries[:, :3], 2, 2.0)
            distances[:, 0] += compute_norms(targets[rows[:, 0], 3:] - queries[:, 3:])
        else:
            search_radius = 3.0 + 2 * _estimate_high_speed(starts) + 2 * _estimate_high_speed(ends)
            distances, rows = find_nearest_neighbours(targets, queries, CANDIDATE_COUNT, search_radius)
        first, second = _select_mutual_matches(distances, rows, len(current_rows), max_ratio)
        is_valid = _is_within_tolerance(
            starts.select_rows(first), ends.select_rows(second), bias[first, :3], error_range[first]
        )
        forward[previous_rows[first[is_valid]]] = current_rows[second[is_valid]]
        is_matched[current_rows[second[is_valid]]] = True
    paired = unmatched_rows[forward[unmatched_rows] >= 0]
    return paired, forward[paired]


def _estimate_high_speed(frame: NormalisedState) -> float:
    if frame.displacements is None:
        return 0.0
    return float(np.percentile(compute_norms(frame.displacements[sample_indices(len(frame), 2000)]), 90))


def _compute_match_coordinates(
    previous: NormalisedState, current: NormalisedState, blend_weight: float
) -> tuple[FloatArray, FloatArray]:
    """Return (N, 3 or 6) and (M, 3 or 6) coordinates in which a particle coincides with itself in the next frame."""
    queries, targets = previous.advect_positions(1 - blend_weight), current.advect_positions(-blend_weight)
    if previous.displacements is None or current.displacements is None:
        return queries, targets
    queries = np.hstack([queries, DISPLACEMENT_WEIGHT * previous.displacements])
    return queries, np.hstack([targets, DISPLACEMENT_WEIGHT * current.displacements])


def _estimate_velocity_blend_weight(
    previous: NormalisedState, current: NormalisedState, known_pairs: RowPairs
) -> float:
    """Return the later velocity's weight in a step, from a sample of `known_pairs` or else of nearest neighbours."""
    if previous.displacements is None or current.displacements is None:
        return get_velocity_blend_weights(previous, current)[0]
    if len(known_pairs[0]) >= 100:
        sample_rows = sample_indices(len(known_pairs[0]), 1000)
        starts = previous.select_rows(known_pairs[0][sample_rows])
        ends = current.select_rows(known_pairs[1][sample_rows])
    else:
        starts = previous.select_rows(sample_indices(len(previous), 500))
        trials = [
            find_nearest_neighbours(current.advect_positions(-weight), starts.advect_positions(1 - weight), 1, 1.0)
            for weight in get_velocity_blend_weights(previous, current)
        ]
        costs = [trial[0].clip(max=1) + 0.01 for trial in trials]
        totals = [float(np.log(cost).sum()) for cost in costs]
        distances, rows = trials[totals.index(min(totals))]
        close = np.flatnonzero(distances[:, 0] < 0.5)
        starts, ends = starts.select_rows(close), current.select_rows(rows[close, 0])
    assert starts.displacements is not None
    assert ends.displacements is not None
    change = ends.displacements - starts.displacements
    is_informative = compute_norms(change) > 1e-3
    if not is_informative.any():
        return 0.5
    projections = compute_dot_products(ends.positions - starts.advect_positions(1), change)
    weights = projections[is_informative] / compute_dot_products(change, change)[is_informative]
    return float(np.clip(np.median(weights), 0, 1))


def _estimate_prediction_bias(
    previous: NormalisedState, current: NormalisedState, forward: RowIndices, positions: FloatArray, blend_weight: float
) -> tuple[FloatArray, FloatArray]:
    """Return the (N, 3 or 6) median and (N,) range of the prediction errors of matched particles near `positions`."""
    anchors = np.flatnonzero(forward >= 0)
    anchors = anchors[sample_indices(len(anchors), MAX_ANCHOR_COUNT)]
    starts = previous.select_rows(anchors)
    queries, targets = _compute_match_coordinates(starts, current.select_rows(forward[anchors]), blend_weight)
    if len(anchors) < 4 * ANCHOR_NEIGHBOUR_COUNT:
        return np.zeros((len(positions), queries.shape[1]), queries.dtype), np.full(len(positions), np.inf)
    _, rows = find_nearest_neighbours(starts.positions, positions, ANCHOR_NEIGHBOUR_COUNT)
    errors = np.sort((targets - queries)[rows], axis=1)
    # A component is used only where nearly all anchors agree on its sign.
    bias = errors[:, ANCHOR_NEIGHBOUR_COUNT // 2] * ((errors[:, 1] > 0) | (errors[:, -2] < 0))
    return bias, compute_norms(errors[:, -1, :3] - errors[:, 0, :3])


def _match_by_neighbour_pattern(previous: FloatArray, current: FloatArray) -> RowPairs:
    """Match a few seeds by the translation that also maps their neighbours onto particles."""
    if min(len(previous), len(current)) <= PATTERN_CANDIDATE_COUNT:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    seeds = sample_indices(len(previous), min(MAX_SEED_COUNT, len(previous) // 4))
    neighbours = find_nearest_neighbours(previous, previous[seeds], PATTERN_NEIGHBOUR_COUNT + 1)[1][:, 1:]
    patterns = previous[neighbours] - previous[seeds, None]
    candidates = find_nearest_neighbours(current, previous[seeds], PATTERN_CANDIDATE_COUNT)[1]
    predictions = current[candidates][:, :, None] + patterns[:, None]
    distances = find_nearest_neighbours(current, predictions.reshape(-1, 3), 1, 1.0)[0]
    residuals = np.minimum(distances, 1).reshape(predictions.shape[:3])
    costs = np.sort(residuals, axis=2)[..., : PATTERN_NEIGHBOUR_COUNT - 2].mean(axis=2) + 0.02
    order = np.argsort(costs, axis=1, kind="stable")
    first, second = _select_mutual_matches(
        np.take_along_axis(costs, order, 1), np.take_along_axis(candidates, order, 1), len(current), 0.6
    )
    return seeds[first], second


def _select_mutual_matches(distances: FloatArray, rows: RowIndices, target_count: int, max_ratio: float) -> RowPairs:
    """Return the queries and targets that are each other's nearest, and pass the ratio test at `max_ratio`."""
    query_rows = np.flatnonzero(np.isfinite(distances[:, 0]))
    target_rows, nearest_distances = rows[query_rows, 0], distances[query_rows, 0]
    min_distances = np.full(target_count, np.inf)
    np.minimum.at(min_distances, target_rows, nearest_distances)
    nearest_query = np.full(target_count, len(distances))
    is_nearest = nearest_distances == min_distances[target_rows]
    np.minimum.at(nearest_query, target_rows[is_nearest], query_rows[is_nearest])
    is_mutual = nearest_query[target_rows] == query_rows
    other_distances = distances.copy()
    other_distances[query_rows[is_mutual], 0] = np.inf
    second_distances = np.full(target_count, np.inf)
    np.minimum.at(second_distances, rows.ravel(), other_distances.ravel())
    is_unambiguous = is_mutual & (
        nearest_distances <= max_ratio * np.minimum(second_distances[target_rows], distances[query_rows, 1])
    )
    return query_rows[is_unambiguous], target_rows[is_unambiguous]


def _is_within_tolerance(
    starts: NormalisedState, ends: NormalisedState, bias: FloatArray, error_range: FloatArray
) -> NDArray[np.bool_]:
    residuals = np.minimum(
        compute_residuals(starts, ends),
        compute_residuals(NormalisedState(starts.positions + bias, starts.displacements), ends),
    )
    speeds = [compute_norms(end.displacements) for end in (starts, ends) if end.displacements is not None]
    tolerances = BASE_RESIDUAL_TOLERANCE + 3 * error_range
    if starts.displacements is not None and ends.displacements is not None:
        tolerances += 0.25 * compute_norms(ends.displacements - starts.displacements)
    limit = MAX_STATIC_RESIDUAL + (0.25 * np.max(speeds, 0) if speeds else MAX_STATIC_RESIDUAL)
    limits = np.minimum(tolerances, limit)
    return np.asarray(residuals <= limits)
