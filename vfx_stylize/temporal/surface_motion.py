"""Motion between a liquid's frames, corrected for its acceleration.

A solver with substeps stores an instantaneous velocity. Under gravity alone, one such step misses by half a voxel,
which is a visible fraction of a groove's width.
"""

from torch import Tensor

from vfx_stylize.kernels.velocity import append_coverage, divide_by_coverage
from vfx_stylize.methods.embossing import SurfaceFrame
from vfx_stylize.temporal.flow import FALLBACK_VELOCITY_WEIGHT
from vfx_stylize.temporal.motion import VolumeMotion

MAX_RESIDUAL_CELLS, MIN_CHANGE_CELLS = 1.5, 0.05
"""A larger residual is a change of topology, and a smaller change of it is noise."""


class SurfaceMotion(VolumeMotion):
    def _compute_offsets(self, index: int, direction: int) -> Tensor:
        """Blend toward the trapezoid rule as far as that brings the surface nearer to the other frame's."""
        offsets = super()._compute_offsets(index, direction)
        frame, neighbour = self.load_frame(index), self.load_frame(index + direction)
        if self.convention is None or frame.velocity is None or neighbour.velocity is None:
            return offsets
        assert isinstance(frame, SurfaceFrame)
        assert isinstance(neighbour, SurfaceFrame)
        cells, scale = frame.cells, direction * self.convention.world_per_unit * self.travel
        samples = cells.sample_grid(neighbour.cells.to_grid(append_coverage(neighbour.velocity)), offsets)
        arriving = divide_by_coverage(samples, append_coverage(frame.velocity), FALLBACK_VELOCITY_WEIGHT, scale)
        trapezoid = arriving.lerp(frame.velocity * scale, 0.5)
        distances = neighbour.cells.to_grid(neighbour.band.distances[:, None])
        before, after = (
            cells.sample_grid(distances, each + frame.band.surface_offsets)[:, 0] for each in (offsets, trapezoid)
        )
        weights = ((frame.band.distances.abs() < 1) & (before.abs() < MAX_RESIDUAL_CELLS)) * frame.wall_weights
        change = before - after
        fraction = weights.dot(before * change) / weights.dot(change.square() + MIN_CHANGE_CELLS**2).clamp_min(1e-30)
        return offsets.lerp(trapezoid, fraction.clamp(0, 1))
