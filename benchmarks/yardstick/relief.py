"""The relief reference: a dense, plain PyTorch solver whose style stays visible in path-traced views from any side.

It differs from baseline.py in four ways. It renders thick, lit smoke. Each step draws a new view, sun, sky and
extinction. The style loss sees the image with its large-scale shading divided out, while a second loss keeps that
shading. Displacement is short and the gain's range is wide, so the solver carves the visible surface.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.yardstick.scores import KEY_LIGHT, blur_image, remove_shading
from benchmarks.yardstick.simulation import make_index_grid, sample_field
from benchmarks.yardstick.style import FRONT, PIXELS_PER_VOXEL, StyleDistance, View
from benchmarks.yardstick.tracer import ALBEDO, EXTINCTION, compute_view_axes

FIRST_STEPS, FIRST_RATE = 200, 0.15
LATER_STEPS, LATER_RATE = 30, 0.06
MAX_DISPLACEMENT_VOXELS = 2.5
MIN_LOG_GAIN, MAX_LOG_GAIN = -6.0, 2.0
FORM_WEIGHT = 20.0
PYRAMID_RATES = {1: 1.0, 2: 0.7, 4: 0.35}  # by voxels per parameter
GOLDEN_ANGLE = 137.508


def blur_volume(volume: Tensor) -> Tensor:
    for axis in (-1, -2, -3):
        volume = (volume.roll(1, axis) + 2 * volume + volume.roll(-1, axis)) / 4
    return volume


class LitRenderer:
    """Single scattering, a softer shadow for multiple scattering, and six-direction sky visibility."""

    def __init__(self, density: Tensor) -> None:
        occupied = density.nonzero()
        lower, upper = (occupied.amin(0) - 8).clamp_min(0), occupied.amax(0) + 9
        self.crop = tuple(slice(a, b) for a, b in zip(lower.tolist(), upper.tolist(), strict=True))
        self.points = (occupied[:: max(1, len(occupied) // 5000)] - lower).float()
        self.extinction = EXTINCTION / len(density)

    def build_view_grid(self, view: View, jitter: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        axes = compute_view_axes(view).to(self.points.device)
        local = self.points @ axes.T
        lower = local.amin(0) - 6 + jitter
        shape = [-(-int(n) // 8) * 8 for n in (local.amax(0) + 7 - lower).tolist()]
        lower = lower.view(3, 1, 1, 1)
        return axes, lower, torch.einsum("ji,j...->i...", axes, make_index_grid(shape, lower.device) + lower)

    def render_view(
        self, density: Tensor, view: View, sun: View, sky: float, extinction_scale: float = 1.0, jitter: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        sigma = density * self.extinction * extinction_scale
        sun_axes, sun_lower, sun_positions = self.build_view_grid(sun)
        along_sun = sample_field(sigma[None], sun_positions)[0]
        sun_depth = along_sun.flip(2).cumsum(2).flip(2) - along_sun / 2
        depths = [d for axis in range(3) for d in (sigma.cumsum(axis), sigma.flip(axis).cumsum(axis).flip(axis))]
        visibility = blur_volume(sum(torch.exp(-0.8 * (depth - sigma / 2)) for depth in depths) / 6)
        positions = self.build_view_grid(view, jitter)[2]
        sigma, visibility = sample_field(torch.stack([sigma, visibility]), positions)
        sun_depth = sample_field(sun_depth[None], torch.einsum("ij,j...->i...", sun_axes, positions) - sun_lower)[0]
        sunlight = torch.exp(-sun_depth) + 0.45 * torch.exp(-0.25 * sun_depth)
        light = ALBEDO * ((1 - sky) * sunlight + sky * (visibility + 0.6 * visibility.clamp_min(1e-4).sqrt()))
        depth = sigma.flip(2).cumsum(2).flip(2)
        weight = torch.exp(sigma - depth) - torch.exp(-depth)
        planes = torch.stack([(weight * light).sum(2), weight.sum(2)]).transpose(1, 2).flip(1)[None]
        radiance, opacity = F.interpolate(planes, scale_factor=PIXELS_PER_VOXEL, mode="bilinear").split(1, 1)
        return (radiance + 2e-3) ** (1 / 2.2) - 2e-3 ** (1 / 2.2), opacity


def apply_edit(density: Tensor, edit: Tensor) -> Tensor:
    """`edit` is [4, x, y, z], unbounded: displacement, then log gain."""
    displacement = MAX_DISPLACEMENT_VOXELS * torch.tanh(0.6 * edit[:3])
    bound = torch.where(edit[3] > 0, MAX_LOG_GAIN, MIN_LOG_GAIN)
    moved = sample_field(density[None], make_index_grid(density.shape, density.device) - displacement)[0]
    moved = moved * torch.exp(bound * torch.tanh(2 * edit[3] / bound))
    moved = torch.lerp(moved, blur_volume(moved), 0.5)  # removes voxel stair-steps from carved edges
    return moved * density.sum() / moved.sum()


def solve_frame(
    density: Tensor, edit: Tensor, distance: StyleDistance, step_count: int, rate: float, seed: int
) -> Tensor:
    """Optimise `edit` in place, and return the stylized density."""
    rng, renderer = random.Random(seed), LitRenderer(density)
    source, start = density[renderer.crop], edit[:, *renderer.crop].clone()
    image, opacity = renderer.render_view(source, FRONT, KEY_LIGHT.sun, 0.2)
    mask = (opacity > 0.3).float()
    initial_distance = distance(remove_shading(image, mask, distance.style_mean), mask)
    levels = [source.new_zeros(1, 4, *(n // size for n in source.shape), requires_grad=True) for size in PYRAMID_RATES]
    groups = [{"params": [p], "lr": rate * scale} for p, scale in zip(levels, PYRAMID_RATES.values(), strict=True)]
    optimizer = torch.optim.Adam(groups, betas=(0.85, 0.98), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - 0.85 * step / step_count)

    def compose_edit() -> Tensor:
        upsampled = sum(F.interpolate(level, source.shape, mode="trilinear") for level in levels[1:])
        return start + blur_volume((levels[0] + upsampled)[0])

    for step in range(step_count):
        view = (math.fmod((31 * seed + step) * GOLDEN_ANGLE, 360), rng.uniform(-25, 40))
        sun = (view[0] + rng.uniform(-80, 80), rng.uniform(10, 75))
        setup = (view, sun, rng.uniform(0.1, 0.45), rng.uniform(0.7, 1.4), rng.random())
        before, opacity = renderer.render_view(source, *setup)
        after, new_opacity = renderer.render_view(apply_edit(source, compose_edit()), *setup)
        mask = (torch.maximum(opacity, new_opacity.detach()) > 0.3).float()
        style_loss = distance(remove_shading(after, mask, distance.style_mean), mask) / initial_distance
        form_loss = blur_image(after - before).square().sum() / blur_image(before).square().sum()
        optimizer.zero_grad()
        (style_loss + FORM_WEIGHT * form_loss).backward()
        optimizer.step()
        schedule.step()
    result = torch.zeros_like(density)
    with torch.no_grad():
        edit[:, *renderer.crop] = compose_edit()
        result[renderer.crop] = apply_edit(source, edit[:, *renderer.crop])
    return result


def stylize_shot(densities: list[Tensor], velocities: list[Tensor], distance: StyleDistance) -> list[Tensor]:
    """Each frame starts from the previous frame's edit, advected by the flow."""
    positions = make_index_grid(densities[0].shape, densities[0].device)
    edit = densities[0].new_zeros(4, *densities[0].shape)
    results = [solve_frame(densities[0], edit, distance, FIRST_STEPS, FIRST_RATE, 0)]
    for index in range(1, len(densities)):
        edit = sample_field(edit, positions - velocities[index - 1])
        results.append(solve_frame(densities[index], edit, distance, LATER_STEPS, LATER_RATE, index))
    return results
