"""Sample simulation: a campfire. Embers emit fuel, which burns into heat and soot as it rises."""

import math
import os

import torch
import warp as wp
from torch import Tensor
from torch.nn import functional

from vfx_stylize_sims import running
from vfx_stylize_sims.smoke_solver import (
    GOLDEN_ANGLE,
    MAX_RESOLUTION,
    MIN_RESOLUTION,
    SmokeSolver,
    advect_field,
    clear_small_values,
)

EMBER_COUNT, EMBER_RADIUS = 21, 0.085
BED_HEIGHT, BED_RADIUS = 0.1, 0.29
"""The embers' centres fill a disc at this height."""
FLICKER_SECONDS = 0.6
BURN_SECONDS = 0.75
"""Time for a fuel concentration of 1 to burn completely."""
HEAT_YIELD, SOOT_YIELD = 2.0, 0.5
"""Temperature and density produced per unit of burnt fuel."""
FUEL_BUOYANCY = 0.5
"""The temperature whose buoyancy equals that of one unit of fuel."""
BUOYANCY = 5.0
GUST_ACCELERATION, GUST_SECONDS, GUST_WAVELENGTH = 7.0, 0.42, 0.55
"""Gust acceleration per unit of heat, gust period, and gust wavelength."""
CONFINEMENT = 2.0
COOLING, DRAG, DISSIPATION = 3.0, 1.5, 1.2
"""Decay rates per second of temperature, velocity and density."""
PRE_ROLL_SECONDS = 2.0


def write_fire(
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
    """Write frames from fire.0001.vdb, and return their path pattern.

    Each has `density`, `flame`, `temperature` and `vel`. `resolution` is the grid width in voxels.
    """
    running.validate_range("resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)
    running.validate_timing(frames, fps)
    with running.lock_outputs(output_directory, "fire.####.vdb", frames, (resolution, fps, seed), overwrite):
        fire = Fire(resolution, seed, torch.device(device))
        fire.advance(PRE_ROLL_SECONDS)
        return running.write_frames(fire, output_directory, "fire.####.vdb", frames, fps, on_frame)


def burn_fuel(fuel: Tensor, seconds: float) -> Tensor:
    """Return the remaining `fuel`. The rate scales with sqrt(fuel), so it ends in finite time and flames have tips."""
    return (fuel.sqrt() - seconds / BURN_SECONDS).clamp(min=0).square()


class Fire(SmokeSolver):
    max_time_step = 1 / 48
    updraft_speed = 0.55
    """Stretches the flames vertically. In still air they would roll up into vortices."""

    def __init__(self, resolution: int, seed: int, device: torch.device) -> None:
        super().__init__(resolution, seed, device)
        self.fuel, self.temperature = torch.zeros_like(self.density), torch.zeros_like(self.density)

    def step(self, seconds: float) -> None:
        flow, decay = self.compute_flow(), torch.exp(-seconds * self.wall_dissipation)
        fuel, temperature, density = (
            advect_field(field, flow, seconds) * decay for field in (self.fuel, self.temperature, self.density)
        )
        self.time += seconds
        self._emit_fuel(fuel)
        self.fuel = burn_fuel(fuel, seconds)
        burnt = fuel - self.fuel
        self.temperature = temperature * math.exp(-seconds * COOLING) + HEAT_YIELD * burnt
        self.density = density * math.exp(-seconds * DISSIPATION) + SOOT_YIELD * burnt
        clear_small_values(self.temperature, self.density)
        effective_temperature = self.temperature + FUEL_BUOYANCY * self.fuel
        heat = functional.interpolate(effective_temperature[None, None], flow.shape[:3], mode="trilinear")[0, 0]
        self._apply_gusts(heat, seconds)
        self.step_velocity(flow, heat, seconds, buoyancy=BUOYANCY, confinement=CONFINEMENT, drag=DRAG)

    def get_fields(self) -> dict[str, Tensor]:
        """`flame` is the burn rate, relative to that of a fuel concentration of 1."""
        return {"density": self.density, "flame": self.fuel.sqrt(), "temperature": self.temperature}

    def _emit_fuel(self, fuel: Tensor) -> None:
        """Emit from embers on a golden-angle spiral. Each pulses with its own period, which separates the flames."""
        layer_count = math.ceil((BED_HEIGHT + EMBER_RADIUS) * len(fuel))
        bed = fuel[:, :layer_count].contiguous()
        for ember in range(EMBER_COUNT):
            angle, radius = GOLDEN_ANGLE * ember + self.seed, BED_RADIUS * math.sqrt(ember / (EMBER_COUNT - 1))
            centre = wp.vec3(0.5 + radius * math.cos(angle), BED_HEIGHT, 0.5 + radius * math.sin(angle))
            intensity = math.sin(math.pi * self.time / (FLICKER_SECONDS * (1 + ember / EMBER_COUNT)) + angle) ** 2
            self.emit_sphere(bed, centre, EMBER_RADIUS, 0.15 + 0.85 * intensity, source=ember)
        fuel[:, :layer_count] = bed

    def _apply_gusts(self, heat: Tensor, seconds: float) -> None:
        """Apply horizontal gusts. The x and z periods have an irrational ratio, so the motion never repeats."""
        spatial_phase = 2 * math.pi / GUST_WAVELENGTH * torch.arange(len(heat), device=heat.device) / len(heat)
        phase = 2 * math.pi * self.time / GUST_SECONDS + self.seed % 7
        self.velocity[0] += seconds * GUST_ACCELERATION * heat * torch.sin(spatial_phase + phase)
        self.velocity[2] += (
            seconds * GUST_ACCELERATION * heat * torch.sin(spatial_phase[:, None, None] - phase / math.sqrt(2))
        )
