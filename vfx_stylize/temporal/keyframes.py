"""Which frames are solved, what each starts from, and how they blend. Frames are indexed from 0.

Anchors are keyframes solved from a zero edit, so no result depends on more than one segment of the shot. Every other
keyframe starts from the previous one, advected by the flow, and blended toward the next anchor as that approaches.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace

ANCHOR_FRAMES = 16
BRIDGE_FRAMES = 10
HALFWAY_FRAMES = 5
"""An anchor this many frames ahead has half the weight in a keyframe's start. With fewer, the pattern pops."""
BSPLINE_ANCHOR_KEYFRAMES, BSPLINE_BRIDGE_KEYFRAMES = 8, 4
"""Keyframes from one anchor to the next, and how many of them are blended toward it."""


@dataclass(frozen=True)
class KeyframeGraph:
    frame_count: int
    spacing: int
    smoothing: float
    frame_radius: int = 0
    """Applying a frame's edit also takes the edits of this many frames on each side."""
    is_solved: bool = True
    """False where the shot has nothing to solve."""

    def is_anchor(self, index: int) -> bool:
        return index % self._anchor_spacing == 0

    def get_dependencies(self, keyframe: int) -> dict[int, float]:
        """Return the keyframes that `keyframe` starts from, with their weights."""
        if self.is_anchor(keyframe):
            return {}
        distance = -keyframe % self._anchor_spacing
        if distance > max(BRIDGE_FRAMES, 4 * self.spacing) or keyframe + distance >= self.frame_count:
            return {keyframe - self.spacing: 1.0}
        weight = HALFWAY_FRAMES / (distance + HALFWAY_FRAMES)
        return {keyframe - self.spacing: 1 - weight, keyframe + distance: weight}

    def get_blend_weights(self, index: int) -> dict[int, float]:
        """Return the keyframes that blend into a frame, with their weights under a triangle filter."""
        width = self.spacing + self.smoothing
        window = range(max(0, index - self.radius), min(self.frame_count, index + self.radius + 1))
        return _normalise({other: width - abs(other - index) for other in window if other % self.spacing == 0})

    def get_edit_frames(self, index: int) -> range:
        """Return the frames whose edits are needed to write frame `index`."""
        return range(max(index - self.frame_radius, 0), min(index + self.frame_radius + 1, self.frame_count))

    def get_required_keyframes(self, index: int) -> set[int]:
        return {keyframe for other in self.get_edit_frames(index) for keyframe in self.get_blend_weights(other)}

    def get_ancestors(self, keyframes: Iterable[int]) -> set[int]:
        """Return `keyframes` and their transitive dependencies."""
        ancestors, pending = set(), list(keyframes)
        while pending:
            if (keyframe := pending.pop()) not in ancestors:
                ancestors.add(keyframe)
                pending += self.get_dependencies(keyframe)
        return ancestors

    def get_input_range(self, keyframes: Iterable[int], frames: Iterable[int] = ()) -> range:
        """Return a range around every frame that is read for these. A solve reads up to `spacing` to each side."""
        indices, margin = [*self.get_ancestors(keyframes), *frames], self.spacing + self.frame_radius
        return range(max(min(indices) - margin, 0), min(max(indices) + margin + 1, self.frame_count))

    def get_max_frame_count(self, keyframes: Iterable[int], frame: int | None = None) -> int | None:
        """Return the length up to which the shot can grow with no change to these results, or None for any length."""
        ancestors, unbounded = self.get_ancestors(keyframes), replace(self, frame_count=sys.maxsize)
        last_read = [keyframe + self._support_radius for keyframe in ancestors]
        last_read += [] if frame is None else [frame + self.frame_radius + self.radius]
        if max([1, *last_read]) >= self.frame_count:
            return self.frame_count
        dependencies = (other for keyframe in ancestors for other in unbounded.get_dependencies(keyframe))
        return min((anchor for anchor in dependencies if anchor >= self.frame_count), default=None)

    def find_checkpoints(self) -> set[int]:
        """Return the keyframes from which solving continues if the shot grows, by one frame or past the next anchor."""
        checkpoints: set[int] = set()
        tail = range(max(self.frame_count - 2 * self._anchor_spacing, 0), self.frame_count)
        for count in (self.frame_count + 1, self.frame_count + self._anchor_spacing):
            grown = replace(self, frame_count=count)
            limits = {index: self.get_max_frame_count(self.get_required_keyframes(index), index) for index in tail}
            frames = [self.frame_count, *(index for index, limit in limits.items() if (limit or count) < count)]
            pending, visited = set().union(*map(grown.get_required_keyframes, frames)), set[int]()
            while pending:
                visited.add(keyframe := pending.pop())
                if keyframe < self.frame_count and (self.get_max_frame_count([keyframe]) or count) >= count:
                    checkpoints.add(keyframe)
                else:
                    pending |= grown.get_dependencies(keyframe).keys() - visited
        return checkpoints

    @property
    def radius(self) -> int:
        """The distance to the farthest keyframe that blends into a frame."""
        return math.ceil(self.spacing + self.smoothing) - 1

    @property
    def lookback(self) -> int:
        """Once the previous frame is written, a frame depends on no keyframe farther back than this."""
        return self.radius + self.frame_radius + self.spacing

    @property
    def is_chained(self) -> bool:
        """Whether keyframes depend on each other, which makes them worth storing."""
        return self.is_solved and self.frame_count > 1 and self._anchor_spacing > self.spacing

    @property
    def _support_radius(self) -> int:
        """The distance to the farthest frame that a keyframe's solve renders."""
        return 0

    @property
    def _anchor_spacing(self) -> int:
        return self.spacing * max(4, round(ANCHOR_FRAMES / self.spacing))


@dataclass(frozen=True)
class IndependentKeyframeGraph(KeyframeGraph):
    """For a network that needs no initial edit: every keyframe is an anchor."""

    @property
    def _anchor_spacing(self) -> int:
        return self.spacing


@dataclass(frozen=True)
class BSplineKeyframeGraph(KeyframeGraph):
    """For particles, whose paths show every discontinuity: a cubic B-spline filter, with anchors far apart."""

    def get_dependencies(self, keyframe: int) -> dict[int, float]:
        distance = -keyframe % self._anchor_spacing
        if not distance:
            return {}
        if distance > BSPLINE_BRIDGE_KEYFRAMES * self.spacing or keyframe + distance >= self.frame_count:
            return {keyframe - self.spacing: 1.0}
        weight = self.spacing / (distance + self.spacing)
        return {keyframe - self.spacing: 1 - weight, keyframe + distance: weight}

    def get_blend_weights(self, index: int) -> dict[int, float]:
        """The first and last keyframes take the weights of those beyond the shot."""
        last, weights = (self.frame_count - 1) // self.spacing * self.spacing, dict[int, float]()
        for other in range(index - self.radius, index + self.radius + 1):
            if other % self.spacing == 0:
                distance, keyframe = abs(other - index) / (self.spacing + self.smoothing), min(max(other, 0), last)
                weights[keyframe] = weights.get(keyframe, 0) + (2 - distance) ** 3 - 4 * max(1 - distance, 0) ** 3
        return _normalise(weights)

    @property
    def radius(self) -> int:
        return math.ceil(2 * (self.spacing + self.smoothing)) - 1

    @property
    def _support_radius(self) -> int:
        return self.spacing

    @property
    def _anchor_spacing(self) -> int:
        return self.spacing * BSPLINE_ANCHOR_KEYFRAMES


def _normalise(weights: dict[int, float]) -> dict[int, float]:
    return {keyframe: weight / sum(weights.values()) for keyframe, weight in weights.items()}
