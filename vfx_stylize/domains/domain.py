"""What the pipeline needs from one kind of cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from vfx_stylize.domains.statistics import ShotStatistics
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameChanges, Shot
from vfx_stylize.temporal.frame_cache import FrameCache

MIN_KEYFRAME_COVERAGE = 0.25
"""A keyframe with less than this fraction of a frame's cells or particles has no edit for most of that frame."""

type WeightedEdits = Mapping[int, tuple[Edit, float]]
"""Keyframes' edits and their weights, by frame index."""


class PaintOver(Protocol):
    def compute_change(self, index: int) -> Any:
        """Return a frame's `DensityPatch` or its offsets, or None if no painting affects it."""

    def evict_before(self, index: int) -> None: ...


class Domain(ABC):
    """Frames are indexed from 0. Everything that a domain loads is held in the `cache` that it is given."""

    statistics: ShotStatistics
    paint_over: PaintOver | None = None
    world_per_unit: float | None = None
    """The distance that a stored velocity of 1 covers in one frame, where a velocity is used."""

    def __init__(self, shot: Shot, cache: FrameCache, device: torch.device) -> None:
        self.shot, self.settings, self.cache, self.device = shot, shot.settings, cache, device
        self.channel_count = 8 if "colour" in shot.settings.fields.attributes else 4

    def prepare(self, statistics: ShotStatistics, default_colours: Tensor | None = None) -> None:
        """Set up everything but `apply_edit`, which needs no statistics.

        `default_colours` is (S, 3): for each style, the colour that an edit starts from where it has none.
        """
        self.statistics, self.default_colours = statistics, default_colours

    def evict_before(self, index: int) -> None:
        self.cache.evict_before(index)
        if self.paint_over:
            self.paint_over.evict_before(index)

    def find_solved_frame(self, keyframe: int) -> int:
        """Return the frame on which `keyframe` is solved, and to which its edit belongs."""
        return keyframe

    def scale_density(self, frame: DeviceFrame) -> DeviceFrame:
        """Return `frame` as the solver sees it. See `ShotStatistics.compute_density_scale`."""
        if (scale := self.statistics.compute_density_scale(frame.density_field)) == 1:
            return frame
        if frame.particles is not None:
            particles = replace(frame.particles, masses=frame.particles.masses * scale)
            return replace(frame, density_field=particles.density_field, particles=particles)
        soot = None if frame.soot is None else frame.soot * min(scale, 1)
        return replace(frame, density_field=DensityField(frame.cells, frame.density * scale), soot=soot)

    @abstractmethod
    def load_frame(self, index: int) -> DeviceFrame:
        """Read a frame and upload it, with any paint-over."""

    @abstractmethod
    def advect_edits(self, index: int, keyframes: WeightedEdits) -> Edit:
        """Return the weighted sum of `keyframes`, each advected to frame `index`. With none, it changes nothing."""

    @abstractmethod
    def load_support_frames(self, index: int, initial_edit: Edit) -> list[SupportFrame]:
        """Return the frames that a solve of frame `index` renders, its own first."""

    def finish_keyframe(self, edit: Edit, rng: np.random.Generator) -> Edit:
        """Make a solved edit ready to be advected."""
        return edit

    @abstractmethod
    def finish_edit(self, index: int, edit: Edit) -> Edit:
        """Add what applying a frame's blended edit takes: its outline weights and its paint-over."""

    @abstractmethod
    def apply_edit(self, index: int, edits: Mapping[int, Edit | None]) -> tuple[FrameData, FrameChanges]:
        """Return frame `index` and its new fields. `edits` has those of `KeyframeGraph.get_edit_frames`."""

    @abstractmethod
    def measure_change(self, index: int, changes: FrameChanges) -> float | None:
        """Return the size of a result of `apply_edit`, from 0 to about 1, or None if frame `index` is empty."""

    def pack_keyframe(self, edit: Edit) -> dict[str, Tensor]:
        """Return all of a keyframe that cannot be rebuilt from its frame."""
        return {"values": edit.values}

    @abstractmethod
    def unpack_keyframe(self, index: int, tensors: Mapping[str, Tensor]) -> Edit: ...
