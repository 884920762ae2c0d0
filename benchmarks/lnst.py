"""The baseline for particles: LNST (Kim et al. 2020) on a liquid, as a plain, dense PyTorch port.

An offset for each particle and frame, a cubic spline over 27 cells by `index_add`, Adam, two scales, and updates
filtered along time after each sweep over every frame. Positions are (N, 3) in cells one particle spacing wide, in
the order of their ids. Two changes make its pictures comparable with ours: the loss is the yardstick's VGG-16
distance, and the liquid is shaded as ours is, since the paper's thickness picture of a deep body is flat white.
"""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

LIGHT_DIRECTION = (0.62, -0.62, -0.48)
SCALES = (1.8, 1.0)

type Distance = Callable[[Tensor, Tensor], Tensor]
"""Takes a (1, 1, H, W) image and its mask."""


# The first three are the paper's values. Its regulariser's weight applies to another loss.
ITERATION_COUNT = 20
LEARNING_RATE = 0.002
"""As a fraction of the domain's longest side."""
SMOOTHING_SIGMA_FRAMES = 9.0
REGULARISER_WEIGHT = 1.0
UNDERDENSITY_WEIGHT = 0.25
"""The regulariser's weight on density below 1, relative to that on density above 1."""


def splat_particles(positions: Tensor, shape: tuple[int, int, int], scale: float = 1.0) -> Tensor:
    """Return the fraction of each cell that is liquid, on cells `scale` spacings wide."""
    shape, coordinates = tuple(math.ceil(side / scale) for side in shape), positions / scale
    stencil = coordinates.new_tensor(list(itertools.product((-1, 0, 1), repeat=3)))
    cells = coordinates.detach().round()[:, None] + stencil
    q = (cells - coordinates[:, None]).square().sum(2).clamp_min(1e-12).sqrt() / 2
    weights = torch.where(q < 0.5, 6 * (q**3 - q**2) + 1, 2 * (1 - q).clamp_min(0) ** 3)
    weights = weights / weights.sum(1, keepdim=True) / scale**3
    x, y, z = torch.minimum(cells.long().clamp_min(0), torch.tensor(shape) - 1).unbind(2)
    indices = ((x * shape[1] + y) * shape[2] + z).flatten()
    grid = coordinates.new_zeros(math.prod(shape)).index_add(0, indices, weights.flatten()).view(shape)
    for axis in range(3):
        grid = (grid.roll(1, axis) + 3 * grid + grid.roll(-1, axis)) / 5
    return grid


def render_liquid(grid: Tensor, scale: float = 1.0) -> Tensor:
    """Return a (1, 1, H, W) image from +z, at two pixels per cell."""
    grid = grid.permute(1, 0, 2).flip(0, 2)
    depth = (3 * torch.sigmoid((grid - 0.3) / 0.08) + 0.2) * grid
    weights = (1 - torch.exp(-depth)) * torch.exp(depth - depth.cumsum(2))
    opacity = weights.sum(2)
    height = weights @ -torch.arange(grid.shape[2]).float() / opacity.clamp_min(1e-3)
    deltas = [
        2 * torch.tanh((height.roll(-1, axis) - height) * opacity.roll(-1, axis) * opacity / 2) for axis in (0, 1)
    ]
    down, right = ((delta + delta.roll(1, axis)) / 2 for axis, delta in enumerate(deltas))
    curvature = sum(delta - delta.roll(1, axis) for axis, delta in enumerate(deltas)) / scale
    kernels = [torch.softmax(-0.5 * (torch.arange(-6, 7) * scale / width) ** 2, 0) for width in (0.8, 2.2)]
    blur = kernels[0].outer(kernels[0]) + 3.5 * kernels[1].outer(kernels[1])
    ridge = -F.conv2d(curvature[None], blur[None, None], padding=6)[0]
    facing = F.normalize(torch.stack([-right, down, torch.ones_like(down)], 2), dim=2) @ -torch.tensor(LIGHT_DIRECTION)
    shade = 0.42 + 0.15 * facing + 0.45 * torch.tanh(ridge / 2)
    return F.interpolate((shade * opacity).clamp(0, 1)[None, None], scale_factor=2, mode="bilinear")


def compute_coverage(grid: Tensor) -> Tensor:
    return (render_liquid(grid) > 0.03).float()


def solve_offsets(frames: Tensor, shape: tuple[int, int, int], distances: list[Distance]) -> Tensor:
    """Return (T, N, 3) offsets for (T, N, 3) positions. `distances` has one entry for each of SCALES."""
    offsets = [torch.zeros_like(positions, requires_grad=True) for positions in frames]
    for scale, distance in zip(SCALES, distances, strict=True):
        optimisers = [torch.optim.Adam([offset], LEARNING_RATE * max(shape), eps=1e-12) for offset in offsets]
        masks = [compute_coverage(splat_particles(positions, shape, scale)) for positions in frames]
        for _ in range(ITERATION_COUNT):
            before = torch.stack(offsets).detach()
            for positions, offset, optimiser, mask in zip(frames, offsets, optimisers, masks, strict=True):
                grid = splat_particles(positions + offset, shape, scale)
                density_error = F.leaky_relu(grid[grid > 0.5] - 1, math.sqrt(UNDERDENSITY_WEIGHT)).square().mean()
                (distance(render_liquid(grid, scale), mask) + REGULARISER_WEIGHT * density_error).backward()
                optimiser.step()
                optimiser.zero_grad()
            with torch.no_grad():
                updates = (torch.stack(offsets) - before).numpy()
                updates = gaussian_filter1d(updates, SMOOTHING_SIGMA_FRAMES, axis=0)
                for offset, value in zip(offsets, before + torch.from_numpy(updates), strict=True):
                    offset.copy_(value)
    return torch.stack(offsets).detach()
