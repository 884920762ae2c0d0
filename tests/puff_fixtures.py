"""Tiny shots of a puff of smoke, and helpers that open them."""

import gzip
import struct

import numpy as np

import vfx_stylize
from vfx_stylize import Settings, Volume
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.sources.shot_files import ShotFiles

QUICK = {"style": "swirls", "renderer": "unlit", "steps": 2, "style_size": 32, "threads": 1}
SHAPE = (20, 20, 20)
BOX = ((0, 0, 0), (19, 19, 19))
Y_AXIS, Z_AXIS = np.float32([0, 1, 0]), np.float32([0, 0, 1])


def make_puff(offset=(0, 0, 0), radius=5):
    x, y, z = np.indices(SHAPE) - 7 - np.reshape(offset, (3, 1, 1, 1))
    falloff = np.clip(2 - 2 * np.sqrt(x**2 + y**2 + z**2) / radius, 0, 1)
    return (falloff * (0.75 + 0.25 * np.sin(0.9 * x) * np.sin(0.8 * y) * np.cos(0.7 * z))).astype(np.float32)


def make_velocity(density, voxels_per_frame):
    return (density > 0)[..., None] * np.float32(24) * voxels_per_frame


def write_shot(directory, frames, name="smoke"):
    """Write mappings from grid names to arrays as frames from 1, and return their pattern."""
    for number, arrays in enumerate(frames, 1):
        grids = [(grid_name, Volume.from_dense(array)) for grid_name, array in arrays.items()]
        write_vdb(directory / f"{name}.{number:04d}.vdb", grids)
    return str(directory / f"{name}.####.vdb")


def open_pattern(pattern, notices=None, **settings):
    files, reporter = ShotFiles.from_pattern(pattern), ProgressReporter(on_notice=getattr(notices, "append", None))
    settings = Settings(style="swirls", **settings)
    return open_files(files, files.select_frames(settings.frames), settings, reporter)


def read_grid(path, name="density"):
    return vfx_stylize.read(path)[name].to_dense(BOX)


def write_blender_cache(directory):
    """Write a puff that rises one cell a frame in an Adaptive Domain of 32 cells of 0.125, centred on (10, 0, 2)."""
    for number, first_cell, side in ((1, (4, 5, 2), 14), (2, (4, 5, 3), 16)):
        world_from_object = [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 10, 0, 2, 1]
        values = [0, *[side] * 3, 1 / 32, 0.1, *[-2] * 3, *[2] * 3, *[-2] * 3, *[0] * 6, *world_from_object]
        values += [*[32] * 3, *first_cell, *np.add(first_cell, side), 0, 0, 0, number * 2.5 / 24]
        (directory / "config").mkdir(parents=True, exist_ok=True)
        config = gzip.compress(struct.pack("<4i11f3i19f9i4f", *values) + b"C01\0")
        (directory / f"config/config_{number:04d}.uni").write_bytes(config)
        density = make_puff()[:side, :side, :side]
        arrays = {"density": density, "velocity": make_velocity(density, Z_AXIS / 2.5)}
        grids = [(name, Volume.from_dense(array, voxel_size=4 / side)) for name, array in arrays.items()]
        write_vdb(directory / f"data/fluid_data_{number:04d}.vdb", grids, up_axis="z")
        fine = Volume.from_dense(np.kron(density, np.ones((2, 2, 2))), voxel_size=2 / side)
        write_vdb(directory / f"noise/fluid_noise_{number:04d}.vdb", [("density_noise", fine)], up_axis="z")
    return directory / "data/fluid_data_####.vdb"
