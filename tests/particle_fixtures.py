"""Small particle shots with known motion, and reference metrics for results."""

import numpy as np
from scipy import ndimage

from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import open_cache, write_cache
from vfx_stylize.fields.points import Points

FPS, RADIANS_PER_FRAME = 24, 0.04
SIDES = (40, 28, 10)
LOOK = {"style": "swirls", "cone": 0}
QUICK = LOOK | {"steps": 3}


def make_slab(sides=SIDES):
    """Return a block of liquid centred on the origin, with a spacing of 1."""
    lattice = np.indices(sides).reshape(3, -1).T - (np.array(sides) - 1) / 2
    return lattice + np.random.default_rng(0).uniform(-0.15, 0.15, lattice.shape)


def make_dust(count=20_000):
    return np.random.default_rng(0).normal(0, (12, 9, 4), (count, 3))


def make_shot(start, frames, shuffled=False):
    """Return frames in which the positions `start` rotate about z and translate along x."""
    shot = []
    for frame in range(frames):
        rotated = (start[:, 0] + 1j * start[:, 1]) * np.exp(1j * RADIANS_PER_FRAME * frame)
        rows = np.random.default_rng(frame).permutation(len(start)) if shuffled else np.arange(len(start))
        positions = np.stack([rotated.real + 0.3 * frame, rotated.imag, start[:, 2]], 1)
        displacements = np.stack(
            [0.3 - RADIANS_PER_FRAME * rotated.imag, RADIANS_PER_FRAME * rotated.real, 0 * rotated.real], 1
        )
        shot.append(
            {"P": positions[rows].astype("f4"), "v": (displacements * FPS)[rows].astype("f4"), "id": rows.astype("i4")}
        )
    return shot


def sort_by_id(frames, name="P"):
    return np.array([frame[name][np.argsort(frame["id"])] for frame in frames])


def write_frame(path, frame, **point_data):
    attributes = dict(frame)
    write_cache(path, CacheContents(points=Points(attributes.pop("P"), attributes, **point_data)))
    return path


def read_frame(path):
    points = open_cache(path).read_points()
    return {"P": points.positions, **points.attributes}


def compute_fill(positions):
    """Return the liquid fraction of each half-unit voxel under a Gaussian filter, as a mesher would compute it."""
    edges = [np.arange(-half, half + 0.1, 0.5) for half in (36, 30, 14)]
    return ndimage.gaussian_filter(np.histogramdd(positions, edges)[0] * 8, 1.5)


def measure_surface_roughness(positions):
    """Return the standard deviation of the front surface's depth, away from its edges."""
    inside = compute_fill(positions)[42:-42, 42:-42] > 0.5
    return (inside.shape[2] - inside[..., ::-1].argmax(2)).std() / 2


def render_column_image(positions, weights=None):
    """Return the particle count per unit square, with y up."""
    counts = np.histogram2d(*positions[:, :2].T, [np.arange(-40, 41), np.arange(-32, 33)], weights=weights)[0]
    return ndimage.gaussian_filter(counts, 0.6).T[::-1].astype("f4")
