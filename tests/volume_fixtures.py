"""Small volume shots with known motion, and reference metrics for results."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

import twins
from vfx_stylize import Volume
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.weights import load_weights

SHAPE = (44, 48, 28)
BOX = ((0, 0, 0), tuple(n - 1 for n in SHAPE))
EXTINCTION, STYLE_SIZE, FPS = 0.12, 96, 24
LOOK = {"style": "swirls", "renderer": "unlit", "extinction": EXTINCTION, "style_size": STYLE_SIZE}
QUICK = {"style": "swirls", "renderer": "unlit", "steps": 3}
RADIANS_PER_FRAME = 0.1
"""The angular velocity about the z axis through the centre."""


def make_density(frame=0):
    """Return a noisy ellipsoid that rotates about its centre."""
    x, y, z = np.moveaxis(twins.make_lattice(SHAPE).numpy() - np.array(SHAPE) / 2, -1, 0)
    rotated = (x + 1j * y) * np.exp(-1j * RADIANS_PER_FRAME * frame)
    x, y = rotated.real, rotated.imag
    noise = np.sin(x / 2.5) * np.cos(y / 3.1) + np.sin(z / 2.2 + y / 4)
    radius = np.sqrt((x / 16) ** 2 + (y / 14) ** 2 + (z / 9) ** 2)
    return (np.clip((1 + 0.06 * noise - radius) * 4, 0, 1) * (0.7 + 0.15 * noise)).astype(np.float32)


def make_velocity():
    """Return (X, Y, Z, 3) voxels per frame, such that one backward look-up gives the next frame."""
    x, y, z = np.moveaxis(twins.make_lattice(SHAPE).numpy() - np.array(SHAPE) / 2, -1, 0)
    displacement = (x + 1j * y) * (1 - np.exp(-1j * RADIANS_PER_FRAME))
    return np.stack([displacement.real, displacement.imag, 0 * z], -1).astype(np.float32)


def make_shot(frames, velocity=True):
    """Return `frame_count` frames with a voxel size of 1. Velocity is stored only where there is density."""
    densities = [make_density(frame) for frame in range(frames)]
    return [
        {"density": d, "vel": make_velocity() * FPS * (d > 0)[..., None]} if velocity else {"density": d}
        for d in densities
    ]


def write_shot(directory, frames, first=1):
    directory.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(make_shot(frames), first):
        write_vdb(directory / f"smoke.{number:04d}.vdb", [(name, Volume.from_dense(d)) for name, d in frame.items()])
    return str(directory / "smoke.####.vdb")


def read_density(path, name="density", box=BOX):
    cache = open_cache(path)
    return sum(cache.read_volume(index).to_dense(box) for index, grid in enumerate(cache.grids) if grid.name == name)


def render_image(density, yaw=0):
    rotated = ndimage.rotate(density, yaw, (0, 2), reshape=False, order=1) if yaw else density
    return 1 - np.exp(-EXTINCTION * rotated.sum(2).T[::-1])


@cache
def _build_gram_loss(style, size, angle):
    grey, alpha = Style.from_path_or_name(style).resize_to_width(2 * size, angle=angle)
    network = FeatureNetwork(load_weights(None), torch.device("cpu"))
    gram_loss = GramLoss(FeatureImage(torch.tensor(grey), network), torch.tensor(alpha))
    return lambda pixels, mask: gram_loss(LossInputs(image := FeatureImage(pixels[..., None], network), mask, image))


def measure_style_ratio(source, result, yaw=0, **style):
    """Return the style loss of `result` divided by that of `source`."""
    return measure_image_style_ratio(render_image(source, yaw), render_image(result, yaw), **style)


def measure_image_style_ratio(source, result, style=LOOK["style"], size=STYLE_SIZE, angle=0):
    images, loss = torch.tensor(np.stack([source, result])).float(), _build_gram_loss(style, size, angle)
    before, after = F.interpolate(images[None], scale_factor=2, mode="bilinear")[0]
    mask = (before > 0.03).float()
    return float(loss(after, mask) / loss(before, mask))


def measure_flicker(sources, results):
    """Return, for each pair of frames, the fraction of the visible change that advection does not explain."""
    origins, errors = twins.make_lattice(SHAPE) - torch.tensor(make_velocity()), []
    for frame in range(len(sources) - 1):
        pair = torch.tensor(np.stack([sources[frame], results[frame]], -1))
        before, after = twins.sample_trilinear(pair, origins).movedim(-1, 0).numpy()
        change = render_image(results[frame + 1]) - render_image(sources[frame + 1])
        errors.append(np.linalg.norm(change - render_image(after) + render_image(before)) / np.linalg.norm(change))
    return np.array(errors)


def measure_ratio_slope(actual, expected):
    """Return the largest step of log(actual / expected) between neighbouring voxels, which restoring mass keeps small.

    Faint voxels are left out, and those at the maximum, where a limit may apply.
    """
    is_measured = (expected > 0.02 * expected.max()) & (actual < 0.999 * actual.max())
    log_ratio = np.log(np.divide(actual, expected, out=np.full_like(actual, np.nan), where=is_measured))
    return max(np.nanmax(np.abs(np.diff(log_ratio, axis=axis))) for axis in range(3))


def get_densities(frames):
    return [frame["density"] for frame in frames]
