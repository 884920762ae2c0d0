"""The papers' unlit smoke image.

The integral of density times transmittance along a ray is 1 - exp(-optical depth), so the image is a
projection followed by a tone curve, and nothing is kept for each sample.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.elementwise import elementwise
from vfx_stylize.kernels.project import Projection, project_values
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import Medium, Renderer, composite_views, compute_absorption_rate, encode_gamma

MIN_ALBEDO_OPACITY = 0.05
"""The opacity below which `AlbedoRenderer` fades to black."""


@dataclass(frozen=True)
class UnlitRenderer(Renderer):
    extinction: float

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        if medium.colour is not None:
            return composite_views(
                self.extinction * medium.density, encode_gamma(medium.colour), medium.cells, viewports
            )
        columns = torch.stack([compute_column_density(medium.density, medium.cells, each) for each in viewports])
        return compute_opacity(columns, self.extinction)[..., None]


@dataclass(frozen=True)
class AlbedoRenderer(Renderer):
    """The visible colour, however thin the smoke is and however it is lit."""

    extinction: float

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        assert medium.colour is not None
        extinction, colour = self.extinction * medium.density, encode_gamma(medium.colour)
        premultiplied = composite_views(extinction, colour, medium.cells, viewports, with_opacity=True)
        return premultiplied[..., :3] / premultiplied[..., 3:].clamp_min(MIN_ALBEDO_OPACITY)


def compute_column_density(density: Tensor, cells: Cells, viewport: Viewport) -> Tensor:
    """(rows, columns) integral of (M,) density along each pixel's ray, in world units. Differentiable."""
    projection = Projection(
        viewport.compute_pixel_from_world() @ cells.world_from_index, viewport.row_count, viewport.column_count
    )
    sums, scale = project_values(density, cells.positions, projection), cells.cell_size**3 / viewport.pixel_size**2
    if math.isinf(viewport.camera.distance):
        return sums * scale
    indices = torch.arange(max(sums.shape), dtype=torch.float32, device=sums.device)
    pixels = indices[: viewport.column_count], indices[: viewport.row_count, None], viewport.left, viewport.top
    return _scale_by_ray_length(sums, *pixels, viewport.pixel_size / viewport.camera.distance, scale)[0]


@elementwise(differentiable_count=1)
def _scale_by_ray_length(
    value: float, column: float, row: float, left: float, top: float, pixel_angle: float, scale: float
) -> float:
    return float(value * scale * wp.length(wp.vec3((left + column) * pixel_angle, (top + row) * pixel_angle, 1.0)))


def compute_opacity(columns: Tensor, extinction: float) -> Tensor:
    return _compute_opacity(columns, extinction)[0]


@elementwise(differentiable_count=1)
def _compute_opacity(column_density: float, extinction: float) -> float:
    depth = extinction * column_density
    return float(wp.where(depth < 0.1, depth * compute_absorption_rate(depth), 1.0 - wp.exp(-depth)))
