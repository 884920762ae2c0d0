"""Small shots for tests that run many times, and readers of a run's files."""

import numpy as np

import particle_fixtures
import volume_fixtures
from vfx_stylize import Volume
from vfx_stylize.caches.vdb import write_vdb

QUICK = {"style": "swirls", "renderer": "unlit", "steps": 2, "style_size": 32, "threads": 1}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]


def write_smoke(directory, frames, gain=1):
    """Write the frame numbers `frames`, and return their pattern."""
    directory.mkdir(parents=True, exist_ok=True)
    for number in frames:
        density = volume_fixtures.make_density(number)[::2, ::2, ::2] * np.float32(gain)
        velocity = volume_fixtures.make_velocity()[::2, ::2, ::2] * np.float32(volume_fixtures.FPS / 2)
        grids = [("density", Volume.from_dense(density)), ("vel", Volume.from_dense(velocity))]
        write_vdb(directory / f"smoke.{number:04d}.vdb", grids)
    return str(directory / "smoke.####.vdb")


def write_liquid(directory, frames):
    shot = particle_fixtures.make_shot(particle_fixtures.make_slab((14, 10, 5)), frames, shuffled=True)
    for number, frame in enumerate(shot, 1):
        particle_fixtures.write_frame(directory / f"liquid.{number:04d}.h5", frame)
    return str(directory / "liquid.####.h5")


def read_frame_bytes(directory):
    """Return each frame's voxels or particles as bytes, by file name."""
    readers = {
        ".vdb": volume_fixtures.read_density,
        ".h5": lambda path: np.stack([particle_fixtures.read_frame(path)[name] for name in "Pv"]),
    }
    return {path.name: readers[path.suffix](path).tobytes() for path in directory.glob("[!.]*")}


def list_temporary_files(directory):
    return [path.name for path in directory.rglob("*") if "partial" in path.name or path.suffix == ".keyframe"]


def get_modification_times(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob("[!.]*")}
