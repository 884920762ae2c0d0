"""Sample simulation: a dam break in a tank 2 long, 2 high and 1 deep, with its base on the origin and y up."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import write_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.fields.points import Points
from vfx_stylize.fields.volume import Volume
from vfx_stylize.outputs.provenance import encode_marker
from vfx_stylize_sims import running
from vfx_stylize_sims.liquid_solver import PARTICLE_RADIUS, REST_SPACING, LiquidSolver
from vfx_stylize_sims.liquid_surface import NARROW_BAND_VOXELS, build_surface

TANK_SIZE = (2, 2, 1)
TANK_CORNER = (-1.0, 0.0, -0.5)
COLUMN_LENGTH, COLUMN_HEIGHT, POOL_DEPTH = 0.8, 0.8, 0.025
"""The pool slows the wave front, which on a dry floor would climb the far wall as a thin sheet."""
LIQUID_VOLUME = (COLUMN_LENGTH * COLUMN_HEIGHT + (TANK_SIZE[0] - COLUMN_LENGTH) * POOL_DEPTH) * TANK_SIZE[2]
OBSTACLE_X, OBSTACLE_RADIUS, OBSTACLE_HEIGHT, OBSTACLE_BEVEL = 0.25, 0.13, 0.17, 0.08
GRAVITY = 9.81
PRE_ROLL_SECONDS = 0.12
JITTER = 0.3
"""Maximum initial offset, as a fraction of the rest spacing. A regular lattice would stretch into stripes."""
MIN_PARTICLES, MAX_PARTICLES = 1_000, 100_000_000


def write_liquid(
    output_directory: str | os.PathLike[str],
    *,
    particles: int = 60_000,
    frames: int = 24,
    fps: float = 24.0,
    seed: int = 0,
    surface: bool = False,
    device: str = "cpu",
    overwrite: bool = False,
    on_frame: running.FrameCallback | None = None,
) -> str:
    """Write collider.vdb and frames from liquid.0001.bgeo.sc, with `v`, `id` and `pscale`. Return their pattern.

    With `surface`, each frame's level set and velocity are also written, from surface.0001.vdb.
    """
    running.validate_range("particles", particles, MIN_PARTICLES, MAX_PARTICLES)
    running.validate_timing(frames, fps)
    collider, name = Path(output_directory, "collider.vdb"), "liquid.####.bgeo.sc"
    surfaces = [Path(output_directory, f"surface.{frame:04d}.vdb") for frame in range(1, frames + 1) if surface]
    with running.lock_outputs(output_directory, name, frames, (particles, fps, seed), overwrite, collider, *surfaces):
        simulation = DamBreak(particles, seed, torch.device(device))

        def finish_frame(number: int, frame_count: int) -> None:
            if surface:
                simulation.write_surface(surfaces[number - 1])
            if on_frame:
                on_frame(number, frame_count)

        grids = [("collider", simulation.build_collider())]
        write_vdb(collider, grids, classes=["level set"], up_axis="y", provenance=encode_marker("sample"))
        simulation.advance(PRE_ROLL_SECONDS)
        return running.write_frames(simulation, output_directory, name, frames, fps, finish_frame)


class DamBreak:
    """A liquid column at the minimum x, and a cylindrical obstacle whose z position depends on `seed`."""

    def __init__(self, particle_count: int, seed: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(seed % 2**31)
        self.cells_per_unit: int = round(REST_SPACING * (particle_count / LIQUID_VOLUME) ** (1 / 3))
        self.obstacle_z = 0.3 * (float(torch.rand((), generator=generator)) - 0.5)
        x, y, z = (side * self.cells_per_unit for side in TANK_SIZE)
        self.solver = LiquidSolver(
            self._seed_particles(particle_count, generator).to(device),
            (x, y, z),
            lambda positions: self.compute_obstacle_distance(self.cells_to_world(positions)) * self.cells_per_unit,
            GRAVITY * self.cells_per_unit,
        )

    def advance(self, seconds: float) -> None:
        self.solver.advance(seconds)

    def write_frame(self, path: Path) -> None:
        attributes = {
            "v": (self.solver.velocities / self.cells_per_unit).cpu().numpy(),
            "id": self.solver.ids.cpu().numpy(),
            "pscale": np.full(len(self.solver.ids), PARTICLE_RADIUS / self.cells_per_unit, np.float32),
        }
        points = Points(self.cells_to_world(self.solver.positions).cpu().numpy(), attributes)
        write_cache(path, CacheContents(points=points, up_axis="y", provenance=encode_marker("sample")))

    def write_surface(self, path: Path) -> None:
        positions, spacing = self.cells_to_world(self.solver.positions), REST_SPACING / self.cells_per_unit
        level_set, velocity = build_surface(positions, self.solver.velocities / self.cells_per_unit, spacing)
        grids, marker = [("surface", level_set), ("vel", velocity)], encode_marker("sample")
        write_vdb(path, grids, classes=["level set", "unknown"], up_axis="y", provenance=marker)

    def cells_to_world(self, positions: Tensor) -> Tensor:
        return (positions - 0.5) / self.cells_per_unit + positions.new_tensor(TANK_CORNER)

    def compute_obstacle_distance(self, positions_world: Tensor) -> Tensor:
        """Return the signed distance to a vertical cylinder with a bevelled top, unbounded below."""
        x, y, z = positions_world.unbind(-1)
        radial = torch.hypot(x - OBSTACLE_X, z - self.obstacle_z) - OBSTACLE_RADIUS + OBSTACLE_BEVEL
        vertical = y - OBSTACLE_HEIGHT + OBSTACLE_BEVEL
        exterior = torch.hypot(radial.clamp(min=0), vertical.clamp(min=0))
        return exterior + torch.maximum(radial, vertical).clamp(max=0) - OBSTACLE_BEVEL

    def build_collider(self) -> Volume:
        """Return the level set of the obstacle and a floor slab wider than the tank. A voxel is the rest spacing."""
        voxel_size = REST_SPACING / self.cells_per_unit
        band, margin = NARROW_BAND_VOXELS * voxel_size, (2 * NARROW_BAND_VOXELS + 1) * voxel_size
        low = np.array(TANK_CORNER) - margin - band
        high = np.array([-TANK_CORNER[0], OBSTACLE_HEIGHT, -TANK_CORNER[2]]) + margin + band
        first, last = np.floor(low / voxel_size).astype(int), np.ceil(high / voxel_size).astype(int)
        axes = [torch.arange(start, end + 1) * voxel_size for start, end in zip(first, last, strict=True)]
        positions = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)

        half_size = torch.tensor(
            [TANK_SIZE[0] / 2 + margin, margin / 2, TANK_SIZE[2] / 2 + margin], dtype=torch.float32
        )
        exterior = (positions + torch.tensor([0, margin / 2, 0], dtype=torch.float32)).abs() - half_size
        slab = exterior.clamp(min=0).norm(dim=-1) + exterior.amax(dim=-1).clamp(max=0)
        cylinder = torch.maximum(self.compute_obstacle_distance(positions), -margin - positions[..., 1])
        distance = torch.minimum(slab, cylinder).clamp(-band, band).numpy()

        # Subtracting the background zeroes the voxels outside the narrow band, which from_dense then drops.
        background = np.float32(band)
        sparse = Volume.from_dense(distance - background, voxel_size=voxel_size, first_index=tuple(first))
        values = sparse.values + background
        return Volume(sparse.origins, values, abs(values) < background, sparse.world_from_index, float(background))

    def _seed_particles(self, particle_count: int, generator: torch.Generator) -> Tensor:
        """Return (N, 3) positions in cells. The column has whole layers, and surplus sites are dropped at random."""
        per_unit = self.cells_per_unit / REST_SPACING
        x_count, z_count, column_count = (
            round(length * per_unit) for length in (TANK_SIZE[0], TANK_SIZE[2], COLUMN_LENGTH)
        )
        pool = _make_lattice(x_count - column_count, round(POOL_DEPTH * per_unit), z_count)
        pool = pool + REST_SPACING * torch.tensor([column_count, 0, 0])
        distance = self.compute_obstacle_distance(self.cells_to_world(pool))
        pool = pool[distance > PARTICLE_RADIUS / self.cells_per_unit]
        y_count = math.ceil((particle_count - len(pool)) / (column_count * z_count))
        sites = torch.cat([pool, _make_lattice(column_count, y_count, z_count)])
        sites = sites[torch.randperm(len(sites), generator=generator)[:particle_count]]
        return sites + REST_SPACING * JITTER * (2 * torch.rand(sites.shape, generator=generator) - 1)


def _make_lattice(*counts: int) -> Tensor:
    """Return (N, 3) sites at the rest spacing, in cells, starting at the tank's minimum corner."""
    return 0.5 + REST_SPACING * (torch.cartesian_prod(*map(torch.arange, counts)) + 0.5)
