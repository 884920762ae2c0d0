"""The interface of a renderer, and what renderers share: compositing, tone mapping and gamma."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.elementwise import elementwise
from vfx_stylize.kernels.launch import device_function
from vfx_stylize.kernels.march import CameraRays, march_rays
from vfx_stylize.kernels.project import Projection
from vfx_stylize.render.camera import Viewport

GAMMA = 2.2
GAMMA_LINEAR_THRESHOLD = 1e-3
"""The display curve is linear below this much light, where a power's gradient would grow without bound."""


@dataclass(frozen=True, eq=False)
class Medium:
    """Smoke, flame or splatted particles, as values on cells."""

    cells: Cells
    density: Tensor
    """(M,) the field that is stylized: smoke, flame, or the fraction of a cell that liquid fills."""
    colour: Tensor | None = None
    """(M, 3) linear albedo in 0..1."""
    temperature: Tensor | None = None
    """(M,) for fire: 0 is cold and 1 is the shot's hottest flame."""
    soot: Tensor | None = None
    """(M,) for fire: the extinction of its smoke, for each world unit."""


class Renderer(ABC):
    @abstractmethod
    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        """Return (V, H, W, 1 or 3) display values over black, differentiable in the medium's values.

        The viewports have one size. What does not depend on the view, such as lighting, is computed once.
        """

    def __call__(self, medium: Medium, viewport: Viewport) -> Tensor:
        return self.render_views(medium, [viewport])[0]


def encode_gamma(light: Tensor) -> Tensor:
    """Convert linear light to display values."""
    return torch.where(
        light > GAMMA_LINEAR_THRESHOLD,
        light.clamp_min(GAMMA_LINEAR_THRESHOLD) ** (1 / GAMMA),
        light * GAMMA_LINEAR_THRESHOLD ** (1 / GAMMA - 1),
    )


TONE_MAP_KNEE = 0.75
"""Linear light up to this is shown as it is."""


def apply_tone_map(light: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """Convert linear light to display values. Highlights bend toward 1, where clipping would leave them no gradient.

    Where the broadcast `weight` is 0, values are kept.
    """
    return _map_tones(light, weight)[0]


@elementwise(differentiable_count=1)
def _map_tones(light: float, weight: float) -> float:
    excess = wp.max(light - TONE_MAP_KNEE, 0.0) / (1.0 - TONE_MAP_KNEE)
    compressed = light + (1.0 - TONE_MAP_KNEE) * (excess / wp.sqrt(1.0 + excess * excess) - excess)
    encoded = compressed * wp.pow(wp.max(compressed, GAMMA_LINEAR_THRESHOLD), 1.0 / GAMMA - 1.0)
    return float(wp.where(weight == 0.0, light, encoded))


@device_function
def compute_absorption_rate(depth: float) -> float:
    """Return (1 - exp(-depth)) / depth, which is accurate near 0."""
    series = 1.0 + depth * (-0.5 + depth * (1.0 / 6.0 - depth / 24.0))
    return float(wp.where(depth < 0.1, series, (1.0 - wp.exp(-depth)) / wp.max(depth, 0.05)))


MAX_RAY_SPACING = 1.25
"""Rays are at most this many cells apart in the plane of focus, or some cells would go unseen."""
OVERSAMPLING_PIXEL_SIZE = 0.75
"""With pixels smaller than this many cells, a ray takes two samples in each cell."""
MAX_STEP_LENGTH = 1.55
"""It does so too where samples would be more than this many cells apart, which is near the lattice's diagonals."""


def composite_cells(
    extinction: Tensor, colour: Tensor, cells: Cells, viewport: Viewport, with_opacity: bool = False
) -> Tensor:
    """(rows, columns, C) integral of extinction times colour times transmittance along each pixel's ray.

    `extinction` is (M,), for each world unit and not negative; `colour` is (M, C), with C from 1 to 4.
    Differentiable in both. `with_opacity` appends the opacity, which counts as one of those channels.
    """
    if not len(cells):
        return (extinction @ F.pad(colour, (0, int(with_opacity)))).repeat(viewport.row_count, viewport.column_count, 1)
    pixel_cells = viewport.pixel_size / cells.cell_size
    factor = math.ceil(pixel_cells / MAX_RAY_SPACING)
    supersampled = _supersample_viewport(viewport, factor)
    projection = Projection(
        supersampled.compute_pixel_from_world() @ cells.world_from_index,
        supersampled.row_count,
        supersampled.column_count,
    )
    rays = CameraRays.from_projection(cells, projection, -viewport.camera.axes[2])
    direction = np.abs(viewport.camera.axes[2] @ cells.index_from_world_vectors)
    samples_per_cell = (
        2
        if pixel_cells < OVERSAMPLING_PIXEL_SIZE or np.linalg.norm(direction) > MAX_STEP_LENGTH * direction.max()
        else 1
    )
    light = march_rays(extinction, colour, cells, rays, samples_per_cell, with_opacity)
    if factor == 1:
        return light
    weights = (factor - torch.arange(1 - factor, factor, device=light.device).abs()) / factor**2
    return F.conv2d(light.permute(2, 0, 1)[:, None], weights.outer(weights)[None, None], stride=factor)[:, 0].permute(
        1, 2, 0
    )


def composite_views(
    extinction: Tensor, colour: Tensor, cells: Cells, viewports: Sequence[Viewport], with_opacity: bool = False
) -> Tensor:
    return torch.stack([composite_cells(extinction, colour, cells, each, with_opacity) for each in viewports])


def _supersample_viewport(viewport: Viewport, factor: int) -> Viewport:
    """A viewport `factor` times as fine that holds the triangle filter around each pixel of `viewport`."""
    left, top = ((start - 1) * factor + 1 for start in (viewport.left, viewport.top))
    columns, rows = ((count + 1) * factor - 1 for count in (viewport.column_count, viewport.row_count))
    return replace(
        viewport, pixel_size=viewport.pixel_size / factor, left=left, top=top, column_count=columns, row_count=rows
    )
