"""A volume path tracer for scoring: isotropic scattering, one sun and a uniform sky, on CPU or CUDA.

Every pixel uses the same random sequence, so the estimator's error is smooth and adds no grain to a style score.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import warp as wp
from torch import Tensor

from benchmarks.yardstick.style import PIXELS_PER_VOXEL, View, rotate_pair

EXTINCTION = 60.0  # per unit density, over one domain width
ALBEDO = 0.7
MAX_BOUNCES = 6
STEP_VOXELS = 0.6
OPAQUE_DEPTH = 7.0
SAMPLE_COUNT = 96


@dataclass(frozen=True)
class Lighting:
    sun: View  # yaw and pitch of the direction toward the sun, in the convention of `View`
    sun_irradiance: float
    sky_radiance: float


def compute_view_axes(view: View) -> Tensor:
    """Rows: the view's right, up and toward-the-viewer directions in the world."""
    x, y, z = torch.eye(3)
    y, z = rotate_pair(y, z, view[1])
    x, z = rotate_pair(x, z, view[0])
    return torch.stack([x, y, z], 1)


@wp.func
def sample_grid(grid: wp.array3d[float], p: wp.vec3) -> float:
    x, y, z = int(p[0]), int(p[1]), int(p[2])
    u, v, w = p[0] - float(x), p[1] - float(y), p[2] - float(z)
    a = wp.lerp(wp.lerp(grid[x, y, z], grid[x, y, z + 1], w), wp.lerp(grid[x, y + 1, z], grid[x, y + 1, z + 1], w), v)
    x += 1
    b = wp.lerp(wp.lerp(grid[x, y, z], grid[x, y, z + 1], w), wp.lerp(grid[x, y + 1, z], grid[x, y + 1, z + 1], w), v)
    return wp.lerp(a, b, u)


@wp.func
def march_ray(grid: wp.array3d[float], origin: wp.vec3, direction: wp.vec3, max_depth: float) -> wp.vec2:
    """Distance and optical depth where the ray reaches max_depth or leaves the grid."""
    upper = wp.vec3(float(grid.shape[0] - 1), float(grid.shape[1] - 1), float(grid.shape[2] - 1))
    distance, depth, p = float(0.0), float(0.0), origin + 0.5 * STEP_VOXELS * direction  # noqa: UP018
    while wp.min(p) >= 0.0 and wp.min(upper - p) > 0.0:
        increment = STEP_VOXELS * sample_grid(grid, p)
        if depth + increment > max_depth:
            return wp.vec2(distance + STEP_VOXELS * (max_depth - depth) / increment, max_depth)
        distance += STEP_VOXELS
        depth += increment
        p += STEP_VOXELS * direction
    return wp.vec2(distance, depth)


@wp.kernel(enable_backward=False)
def trace_pixels(
    grid: wp.array3d[float],
    origins: wp.array[wp.vec3],
    forward: wp.vec3,
    to_sun: wp.vec3,
    sun: float,
    sky: float,
    sample_count: int,
    result: wp.array[wp.vec2],
) -> None:
    origin = origins[wp.tid()]
    opacity = 1.0 - wp.exp(-march_ray(grid, origin, forward, OPAQUE_DEPTH)[1])
    radiance, depth = float(0.0), float(0.0)  # noqa: UP018
    if opacity > 0.002:
        for index in range(sample_count):
            next_depth = -wp.log(1.0 - opacity * (float(index) + 0.5) / float(sample_count))
            origin += forward * march_ray(grid, origin, forward, next_depth - depth)[0]
            depth = next_depth
            state, p, weight = wp.rand_init(1, index), wp.vec3(origin), float(1.0)  # noqa: UP018
            for _bounce in range(MAX_BOUNCES):
                weight *= ALBEDO
                radiance += weight * sun * wp.exp(-march_ray(grid, p, to_sun, OPAQUE_DEPTH)[1])
                direction = wp.sample_unit_sphere_surface(state)
                free_depth = -wp.log(1.0 - wp.randf(state))
                hit = march_ray(grid, p, direction, free_depth)
                if hit[1] < free_depth:
                    radiance += weight * sky
                    break
                p += hit[0] * direction
    result[wp.tid()] = wp.vec2(radiance * opacity / float(sample_count), opacity)


def trace_image(
    density: Tensor, view: View, lighting: Lighting, extinction: float = EXTINCTION
) -> tuple[Tensor, Tensor]:
    """Display-referred image (gamma 2.2) and opacity, each [1, 1, rows, columns], framed as `render_opacity`."""
    device, axes = density.device, compute_view_axes(view).to(density.device)
    grid = F.pad(density * extinction / len(density), (2, 2) * 3)
    occupied = grid.nonzero()
    lower, upper = occupied.amin(0) - 2, occupied.amax(0) + 2
    grid = grid[tuple(slice(a, b + 1) for a, b in zip(lower.tolist(), upper.tolist(), strict=True))].contiguous()
    centre = (density.new_tensor(density.shape) - 1) / 2 + 2 - lower
    columns, rows = (PIXELS_PER_VOXEL * n for n in density.shape[:2])
    x, y = ((torch.arange(n, device=device) - (n - 1) / 2) / PIXELS_PER_VOXEL for n in (columns, rows))
    points = (centre + x[None, :, None] * axes[0] - y[:, None, None] * axes[1]).reshape(-1, 3)
    slabs = torch.stack([0.5 - points, upper - lower - 0.5 - points]) / (1e-9 - axes[2])
    origins = (points - slabs.amin(0).amax(1, keepdim=True) * axes[2]).contiguous()
    result = origins.new_zeros(len(origins), 2)
    directions = [wp.vec3(*axis.tolist()) for axis in (-axes[2], compute_view_axes(lighting.sun)[2])]
    constants = [*directions, lighting.sun_irradiance / (4 * math.pi), lighting.sky_radiance, SAMPLE_COUNT]

    def trace_chunk(chunk_origins: Tensor, chunk_result: Tensor) -> None:
        inputs = [wp.from_torch(grid), wp.from_torch(chunk_origins, wp.vec3), *constants]
        stream = wp.stream_from_torch(device) if density.is_cuda else None
        outputs = [wp.from_torch(chunk_result, wp.vec2)]
        wp.launch(trace_pixels, len(chunk_origins), inputs, outputs, device=str(device), stream=stream)

    with wp.ScopedLogLevel(wp.LOG_WARNING):
        wp.init()
        wp.load_module(trace_pixels.module, device=str(device))
    if density.is_cuda:
        trace_chunk(origins, result)
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(trace_chunk, origins.chunk(16), result.chunk(16)))
    radiance, opacity = result.T.reshape(2, 1, 1, rows, columns)
    return radiance.clamp(0, 1) ** (1 / 2.2), opacity
