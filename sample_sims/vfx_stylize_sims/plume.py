"""Sample simulation: a buoyant smoke plume that rises and dissipates."""

import math
import os

import torch
import warp as wp
from torch import Tensor

from vfx_stylize_sims import running
from vfx_stylize_sims.smoke_solver import (
    GOLDEN_ANGLE,
    MAX_RESOLUTION,
    MIN_RESOLUTION,
    SmokeSolver,
    advect_field,
    clear_small_values,
)

SOURCE_CENTRE = (0.5, 0.19, 0.5)
"""Relative to the box's minimum corner."""
SOURCE_RADIUS = 0.15
SOURCE_ORBIT_RADIUS = 0.065
PUFF_PERIOD_SECONDS = 0.8
BUOYANCY = 2.0
CONFINEMENT = 1.0
COOLING, DRAG, DISSIPATION = 1.3, 0.4, 0.15
"""Decay rates per second of heat, velocity and density."""
PRE_ROLL_STEPS = 92


def write_plume(
    output_directory: str | os.PathLike[str],
    *,
    resolution: int = 64,
    frames: int = 24,
    fps: float = 24.0,
    seed: int = 0,
    device: str = "cpu",
    overwrite: bool = False,
    on_frame: running.FrameCallback | None = None,
) -> str:
    """Write frames from plume.0001.vdb, and return their path pattern.

    Each has `density` in 0..1 and `vel` in units per second. `resolution` is the grid width in voxels.
    """
    running.validate_range("resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)
    running.validate_timing(frames, fps)
    with running.lock_outputs(output_directory, "plume.####.vdb", frames, (resolution, fps, seed), overwrite):
        plume = Plume(resolution, seed, torch.device(device))
        plume.advance(PRE_ROLL_STEPS * plume.max_time_step)
        return running.write_frames(plume, output_directory, "plume.####.vdb", frames, fps, on_frame)


class Plume(SmokeSolver):
    """Heat, on the velocity grid, drives buoyancy. Density is a passive scalar."""

    max_time_step = 1 / 24

    def __init__(self, resolution: int, seed: int, device: torch.device) -> None:
        super().__init__(resolution, seed, device)
        self.heat = torch.zeros_like(self.velocity[0])
        self.dissipation = DISSIPATION + self.wall_dissipation

    def step(self, seconds: float) -> None:
        flow = self.compute_flow()
        self.density = advect_field(self.density, flow, seconds) * torch.exp(-seconds * self.dissipation)
        self.heat = advect_field(self.heat, flow, seconds) * math.exp(-seconds * COOLING)
        self.time += seconds
        self._emit_puff()
        self.step_velocity(flow, self.heat, seconds, buoyancy=BUOYANCY, confinement=CONFINEMENT, drag=DRAG)

    def get_fields(self) -> dict[str, Tensor]:
        return {"density": self.density}

    def _emit_puff(self) -> None:
        """Emit density, and heat in periodic pulses from an orbiting source. Each pulse forms a vortex."""
        phase = self.time / PUFF_PERIOD_SECONDS
        angle = GOLDEN_ANGLE * phase + self.seed
        centre = wp.vec3(*SOURCE_CENTRE) + SOURCE_ORBIT_RADIUS * wp.vec3(math.cos(angle), 0, math.sin(angle))
        self.emit_sphere(self.density, centre, SOURCE_RADIUS, 1.0)
        self.emit_sphere(self.heat, centre, SOURCE_RADIUS, math.cos(math.pi * phase) ** 6)
        clear_small_values(self.density, self.heat)
