"""Where each cell's smoke, or each particle, is in other frames."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.temporal.flow import VelocityConvention, compute_velocity_offsets, estimate_optical_flow
from vfx_stylize.temporal.frame_cache import FrameCache

RETAINED_FRAMES_AHEAD = 2
"""Frames farther ahead on the path to an anchor are dropped, and uploaded again when their turn comes."""


@dataclass(frozen=True, eq=False)
class VolumeMotion:
    cache: FrameCache
    upload_frame: Callable[[int], DeviceFrame]
    convention: VelocityConvention | None
    """None estimates the motion from the density."""
    travel: float = 1.0
    """Scales every offset."""

    def load_frame(self, index: int) -> DeviceFrame:
        return self.cache.load(self.upload_frame, index)

    def load_offsets(self, index: int, direction: int) -> Tensor:
        """Return (M, 3) world offsets from a frame's cells to the same smoke in the previous (-1) or next (1) frame."""
        return self.cache.load(self._compute_offsets, index, direction)

    def discard_frame(self, index: int) -> None:
        self.cache.discard(self.upload_frame, index)
        for direction in (-1, 1):
            self.cache.discard(self._compute_offsets, index, direction)

    def iter_paths(self, index: int, targets: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each of `targets` but `index`, with the (M, 3) offsets from this frame's cells to their smoke there."""
        remaining, cells = {index, *targets}, self.load_frame(index).cells
        if len(later := [target for target in remaining if target > index]) == 1 and later[0] > index + 1:
            remaining.remove(later[0])
            yield later[0], self._load_path_to_anchor(index, later[0])
        for direction, farthest in ((-1, min(remaining)), (1, max(remaining))):
            path = None
            for current in range(index, farthest, direction):
                offsets = self.load_offsets(current, direction)
                if path is not None:
                    offsets = path + cells.sample_grid(self.load_frame(current).cells.to_grid(offsets), path)
                path = offsets
                if current + direction in remaining:
                    yield current + direction, path

    def _load_path_to_anchor(self, index: int, anchor: int) -> Tensor:
        """Composing backward from `anchor` yields the path of every frame between, with few frames in memory."""
        for current in reversed(range(index, anchor)):
            path = self.cache.load(self._extend_path, current, anchor)
            if index + RETAINED_FRAMES_AHEAD < current + 1 < anchor:
                self.discard_frame(current + 1)
        return path

    def _extend_path(self, index: int, anchor: int) -> Tensor:
        offsets, next_cells = self.load_offsets(index, 1), self.load_frame(index + 1).cells
        if index + 1 < anchor:
            next_path = next_cells.to_grid(self.cache.load(self._extend_path, index + 1, anchor))
            offsets = offsets + self.load_frame(index).cells.sample_grid(next_path, offsets)
        next_cells.release_neighbours()
        return offsets

    def _compute_offsets(self, index: int, direction: int) -> Tensor:
        frame, neighbour = self.load_frame(index), self.load_frame(index + direction)
        if self.convention is None or frame.velocity is None or neighbour.velocity is None:
            return estimate_optical_flow(frame.density_field, neighbour.density_field) * self.travel
        return compute_velocity_offsets(frame, neighbour, direction, self.convention) * self.travel


@dataclass(frozen=True, eq=False)
class Correspondences:
    cache: FrameCache
    match_frames: Callable[[int], tuple[Tensor, int]]
    """Returns each particle's index in the next frame or -1, and that frame's particle count."""

    def load_indices(self, index: int, direction: int) -> Tensor:
        """Return each particle's (N,) index in the previous (-1) or next (1) frame, or -1."""
        if direction > 0:
            return self.cache.load(self.match_frames, index)[0]
        forward, particle_count = self.cache.load(self.match_frames, index - 1)
        backward = forward.new_full((particle_count + 1,), -1)
        backward[forward] = torch.arange(len(forward), dtype=forward.dtype, device=forward.device)
        return backward[:-1]

    def iter_paths(self, index: int, targets: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each of `targets` but `index`, with each particle's index there."""
        remaining = {index, *targets}
        for direction, farthest in ((-1, min(remaining)), (1, max(remaining))):
            path = None
            for current in range(index, farthest, direction):
                indices = self.load_indices(current, direction)
                path = indices if path is None else gather_rows(indices, path, -1)
                if current + direction in remaining:
                    yield current + direction, path


def gather_rows(values: Tensor, indices: Tensor, fill_value: float) -> Tensor:
    """Return `values[indices]`, with `fill_value` for each index of -1."""
    return torch.cat([values.new_full((1, *values.shape[1:]), fill_value), values]).index_select(0, indices + 1)
