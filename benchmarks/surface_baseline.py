"""The baseline for surfaces: Paparazzi's loop (Liu et al. 2018) on a level set, in plain, dense PyTorch.

The unknown is a height for every voxel of the shot's box. Each Adam step resamples the level set into one random view,
shades it under one random sun, and takes the yardstick's VGG-16 distance. Arrays are [x, y, z], in voxels.
"""

import random

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.surface_scores import ALBEDO, FILL_IRRADIANCE, SUN_IRRADIANCE, Framing
from benchmarks.yardstick.relief import blur_volume
from benchmarks.yardstick.scores import remove_shading
from benchmarks.yardstick.simulation import make_index_grid, sample_field
from benchmarks.yardstick.style import PIXELS_PER_VOXEL, StyleDistance, View
from benchmarks.yardstick.tracer import compute_view_axes

STEP_COUNT, LEARNING_RATE = 40, 0.2
MAX_HEIGHT = 0.7
"""Near the height of our relief. With 2.5, its soft, shadowless render leads it to twice the source's distance."""
BACKGROUND = 3.0
SURFACE_WIDTH = 0.3


def render_surface(distances: Tensor, framing: Framing, sun: View) -> tuple[Tensor, Tensor]:
    """Return the [1, 1, rows, columns] image, which has no shadows, and the opacity."""
    axes, centre, size = (distances.new_tensor(array) for array in (framing.axes, framing.centre, framing.size))
    local = make_index_grid(size.long().tolist(), "cpu") - (size.view(3, 1, 1, 1) - 1) / 2
    positions = torch.einsum("ji,j...->i...", axes, local) + centre.view(3, 1, 1, 1)
    channels = torch.stack([distances - BACKGROUND, *torch.gradient(distances)])
    samples = sample_field(channels, positions).flip(3)
    alphas = torch.sigmoid(-(samples[0] + BACKGROUND) / SURFACE_WIDTH) * (samples[0] < -0.5)
    weights = alphas * F.pad((1.000001 - alphas).cumprod(2), (1, -1), value=1)
    normals, opacity = F.normalize((weights * samples[1:]).sum(3).movedim(0, 2), dim=2, eps=1e-3), weights.sum(2)
    lights = (compute_view_axes(sun)[2], SUN_IRRADIANCE), (axes[2], FILL_IRRADIANCE)
    radiance = sum(ALBEDO / torch.pi * irradiance * (normals @ axis).clamp_min(0) for axis, irradiance in lights)
    planes = torch.stack([(radiance * opacity + 1e-3) ** (1 / 2.2), opacity]).mT.flip(1)[:, None]
    return F.interpolate(planes, scale_factor=PIXELS_PER_VOXEL, mode="bilinear").split(1)


def stylize_level_set(source: Tensor, is_free: Tensor, distance: StyleDistance, step_count: int = STEP_COUNT) -> Tensor:
    """Return `source`, moved along its normals where `is_free`. It is no longer a distance field."""
    rng, weights = random.Random(0), MAX_HEIGHT * blur_volume(blur_volume(is_free.float()))
    unknowns = torch.zeros_like(source, requires_grad=True)
    optimiser = torch.optim.Adam([unknowns], LEARNING_RATE, eps=1e-12)

    def displace_surface() -> Tensor:
        return source - weights * torch.tanh(blur_volume(unknowns) / MAX_HEIGHT)

    for _ in range(step_count):
        view = rng.uniform(0, 360), rng.uniform(20, 70)
        framing, sun = Framing.from_level_set(source, view), (view[0] + rng.uniform(-90, 90), rng.uniform(15, 60))
        image, opacity = render_surface(displace_surface(), framing, sun)
        mask = (opacity > 0.9).float()
        distance(remove_shading(image, mask, distance.style_mean), mask).backward()
        optimiser.step()
        optimiser.zero_grad()
    return displace_surface().detach()
