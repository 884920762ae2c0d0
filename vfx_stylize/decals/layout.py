"""Placing decals on a surface, and advecting them (after Lagrangian texture advection, Yu et al. 2011).

A decal follows the smoke under it with a nearly rigid motion, so its motif stays whole. It shrinks away where the
surface is compressed or buried, and new ones grow where the surface stretches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from vfx_stylize.decals.surface import Surface, Vectors

SPACING, MIN_SPACING = 1.5, 1.15
"""A decal is added this far from all others, and removed nearer than the second to an older one."""
NORMAL_SPACING_WEIGHT = 0.7
"""Normals, times this, count in those distances, so the two sides of a thin shape each have a decal."""
SUPPORT_COUNT, SUPPORT_SIGMA = 160, 0.6
"""A decal is fitted to this many surface samples, with Gaussian weights."""
MAX_SURFACE_DISTANCE = 0.6
GROWTH_RATE = 0.2
"""The change of a decal's presence in one keyframe."""
ANCHOR_WEIGHT_RANGE = 0.25, 0.55
"""An anchor's decals grow in while its weight in a keyframe's initial edit crosses this range."""
TILT_RATE, RIGIDITY, TWIST_RATE = 0.5, 0.2, 0.04
"""The fractions by which one keyframe turns a decal to face outward, undoes its stretch and turns it upright."""
MAX_STRETCH = 1.3
PRIORITY_JITTER = 0.3
UPRIGHT_BIAS = np.array([1e-3, 2e-3, 3e-3])
"""Gives an orientation to a decal that faces straight up."""


@dataclass(frozen=True, eq=False)
class Decals:
    """K decals, the oldest first."""

    centres: Vectors
    """(K, 3) in the world."""
    axes: Vectors
    """(K, 3, 3) rows that take an offset from the centre to the right, up and outward. The last is a unit vector."""
    variants: Vectors
    """(K,) from 0 to 1. Selects the motif, and which of two overlapping decals is on top."""
    presence: Vectors
    """(K,) from 0, where every other decal covers it, to 1."""

    def __len__(self) -> int:
        return len(self.centres)

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros((0, 3)), np.zeros((0, 3, 3)), np.zeros(0), np.zeros(0))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        return cls(*(arrays[f"decal_{field.name}"] for field in fields(cls)))

    def to_arrays(self) -> dict[str, Vectors]:
        return {f"decal_{field.name}": getattr(self, field.name) for field in fields(self)}

    def select_rows(self, rows: NDArray[np.bool_]) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


class DecalPlacer:
    """Lays decals out on one frame's surface, which must have samples."""

    def __init__(self, surface: Surface, radius: float, uprights: Vectors, toward_camera: Vectors, seed: int) -> None:
        """A decal's up axis leans to the (S, 3) `uprights`, and `toward_camera` is added to its normal."""
        self.positions, self.slopes, self.radius = surface.positions / radius, surface.slopes, radius
        self.uprights, self.toward_camera, self.seed = uprights, toward_camera, seed
        self.normals = self._lean_to_camera(_normalise(self.slopes))

    def place_decals(self, sources: Sequence[tuple[Decals, Vectors, float]]) -> tuple[Decals, Decals]:
        """Return the decals that the next keyframe inherits, and those that this one shows.

        `sources` are the previous keyframe, if any, and then any anchor ahead: each one's decals, offsets and weight.
        An anchor's decals are advected afresh for each keyframe, so that they arrive at the anchor exactly.
        """
        decals, is_on_surface = Decals.create_empty(), np.zeros(0, np.bool_)
        arriving = Decals.create_empty()
        if sources:
            decals, is_on_surface = self.advect_decals(*sources[0][:2])
        low, high = ANCHOR_WEIGHT_RANGE
        if len(sources) > 1 and (weight := sources[1][2]) > low:
            arriving = Decals.select_rows(*self.advect_decals(*sources[1][:2]))
            arriving = replace(arriving, presence=arriving.presence * min((weight - low) / (high - low), 1))
        decals = self._update_decals(decals, is_on_surface, arriving, GROWTH_RATE if sources else 1)
        return decals, Decals.concatenate([arriving, decals])

    def advect_decals(self, decals: Decals, offsets: Vectors) -> tuple[Decals, NDArray[np.bool_]]:
        """Return another frame's `decals` on this surface, and which of them it still reaches.

        The (S, 3) `offsets` lead from each sample to the same smoke in that frame.
        """
        origins, centres = self.positions + offsets / self.radius, decals.centres / self.radius
        distances, indices, weights = self._find_support(origins, centres, decals.axes[:, 2])
        coordinates = np.einsum("kij,ksj->ksi", decals.axes[:, :2], origins[indices] - centres[:, None])
        mean_coordinates, means = (_average(each, weights) for each in (coordinates, self.positions[indices]))
        outward = self._lean_to_camera(_normalise(_average(self.slopes[indices], weights)))
        axes = self._build_axes(_normalise(decals.axes[:, 2] * (1 - TILT_RATE) + outward * TILT_RATE), indices, weights)

        # The least-squares map from the new tangent plane to the decal's image. The prior decides degenerate fits.
        planar = np.einsum("kij,ksj->ksi", axes[:, :2], self.positions[indices] - means[:, None])
        weighted, prior = planar * weights[..., None], 1e-3 * decals.axes[:, :2] @ axes[:, :2].mT
        covariance = (coordinates - mean_coordinates[:, None]).mT @ weighted + prior
        left, stretch, right = np.linalg.svd(covariance @ np.linalg.inv(planar.mT @ weighted + 1e-3 * np.eye(2)))
        stretch = stretch.clip(1 / MAX_STRETCH, MAX_STRETCH) ** (1 - RIGIDITY)
        rotations = left @ right
        angles = (1 - TWIST_RATE) * np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])
        rotations = np.stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)], 1).reshape(-1, 2, 2)
        axes[:, :2] = rotations @ right.mT * stretch[:, None] @ right @ axes[:, :2]
        centres = means - np.einsum("kij,kj->ki", np.linalg.inv(axes)[..., :2], mean_coordinates)
        return replace(decals, centres=centres * self.radius, axes=axes), distances[:, 0] < MAX_SURFACE_DISTANCE

    def _update_decals(
        self, decals: Decals, is_on_surface: NDArray[np.bool_], arriving: Decals, growth: float
    ) -> Decals:
        """Change each decal's presence by `growth`, down if it is buried or crowded, and add new ones in the gaps."""
        both = Decals.concatenate([arriving, decals])
        keys = np.hstack([both.centres / self.radius, NORMAL_SPACING_WEIGHT * both.axes[:, 2]])
        is_kept = _thin_points(keys, np.pad(is_on_surface, (len(arriving), 0), constant_values=True), MIN_SPACING)
        changes = np.where(is_kept[len(arriving) :], growth, -growth)
        decals = replace(decals, presence=np.minimum(decals.presence + changes, 1))

        # A hash of the position, so that two anchors lay out still smoke alike.
        lattice = np.round(self.positions * 4)
        noise = np.sin(lattice @ (12.9898, 78.233, 37.719) + self.seed) * 43758.5453 % 1
        priorities = np.linalg.norm(self.slopes, axis=1) * (1 + PRIORITY_JITTER * noise)
        order = np.argsort(-priorities * (1 + self.normals @ self.toward_camera / 4), stable=True)
        candidates = np.hstack([self.positions, NORMAL_SPACING_WEIGHT * self.normals])[order]
        is_gap = np.isinf(KDTree(keys[is_kept]).query(candidates, distance_upper_bound=SPACING)[0])
        added = order[_thin_points(candidates, is_gap, SPACING)]
        _, indices, weights = self._find_support(self.positions, self.positions[added], self.normals[added])
        normals = self._lean_to_camera(_normalise(_average(self.slopes[indices], weights)))
        axes, variants = self._build_axes(normals, indices, weights), noise[added] * 1000 % 1
        new = Decals(self.positions[added] * self.radius, axes, variants, np.full(len(added), growth))
        return Decals.concatenate([decals.select_rows(decals.presence > 1e-6), new])

    def _find_support(
        self, positions: Vectors, centres: Vectors, normals: Vectors
    ) -> tuple[Vectors, NDArray[np.intp], Vectors]:
        """Return the (K, N) distances, indices and normalised weights of the samples under each decal."""
        distances, indices = KDTree(positions).query(centres, list(range(1, min(SUPPORT_COUNT, len(positions)) + 1)))
        facing = np.einsum("ksj,kj->ks", self.normals[indices], normals).clip(0) ** 2 + 1e-3
        weights = facing * np.exp((distances[:, :1] ** 2 - distances**2) / (2 * SUPPORT_SIGMA**2))
        return distances, indices, weights / weights.sum(1, keepdims=True)

    def _build_axes(self, normals: Vectors, indices: NDArray[np.intp], weights: Vectors) -> Vectors:
        rights = np.cross(_normalise(_average(self.uprights[indices], weights)) + UPRIGHT_BIAS, normals)
        return np.stack([_normalise(rights), _normalise(np.cross(normals, rights)), normals], 1)

    def _lean_to_camera(self, normals: Vectors) -> Vectors:
        facing = normals @ _normalise(self.toward_camera)
        return _normalise(normals + (3 * facing[:, None]).clip(0, 1) * self.toward_camera)


def _thin_points(points: Vectors, is_candidate: NDArray[np.bool_], spacing: float) -> NDArray[np.bool_]:
    """Return a mask of the candidates that are at least `spacing` from every earlier one in the mask."""
    is_kept, tree = is_candidate.copy(), KDTree(points)
    for index in np.flatnonzero(is_candidate):
        if is_kept[index]:
            is_kept[tree.query_ball_point(points[index], spacing)] = False
            is_kept[index] = True
    return is_kept


def _average(values: Vectors, weights: Vectors) -> Vectors:
    return np.asarray(np.einsum("ksj,ks->kj", values, weights))


def _normalise(vectors: Vectors) -> Vectors:
    vectors = vectors + 1e-12
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
