"""Liquid as an opaque surface, shaded from its normal and from its height above what lies around it.

LNST draws liquid by its thickness, in which a deep body is flat white and can take no style. Here ridges are bright
and hollows dark, so the style becomes a relief that reads under any light. Shading looks at the surface's depth
alone: shaded from the fill's own gradient, the solver would paint with density under a surface that stays flat.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.device import get_constant
from vfx_stylize.kernels.elementwise import elementwise
from vfx_stylize.kernels.project import project_onto_axis
from vfx_stylize.kernels.stencil import compute_gradient
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.lit import LitRenderer
from vfx_stylize.render.renderer import Medium, Renderer, composite_cells, encode_gamma

SURFACE_ISOVALUE = 0.5
"""The fill at which the surface lies."""
OPACITY_THRESHOLD = 0.3
"""The fill at which the image turns opaque. It is lower, as a mesher wraps even thinly spread particles."""
OPACITY_TRANSITION_WIDTH = 0.08
FULL_CELL_OPTICAL_DEPTH = 3.0
"""The optical depth across a full cell."""
DROPLET_OPTICAL_DEPTH = 0.2
"""The same for thinner liquid, in step with its fill, which keeps lone droplets in the image."""
AMBIENT_WEIGHT, DIFFUSE_WEIGHT, RIDGE_WEIGHT = 0.42, 0.15, 0.45
RIDGE_HEIGHT = 2.0
"""The height above its surroundings, in cells, at which a ridge is nearly white."""
RIDGE_BLURS = ((0.8, 1.0), (2.2, 3.5))
"""Sigmas in cells, and weights. Curvature under these blurs adds up to the height above a blur of 3 cells."""
MAX_HEIGHT_GRADIENT = 2.0
MIN_FILL_GRADIENT = 0.02
"""Normals shorten where the fill changes by less than this per cell."""


def _build_stencil(above: float = 0, left: float = 0, centre: float = 0, right: float = 0, below: float = 0) -> object:
    return (0, above, 0), (left, centre, right), (0, below, 0)


NEIGHBOUR_STENCILS = (
    (_build_stencil(centre=-1, below=1), _build_stencil()),
    (_build_stencil(centre=-1, right=1), _build_stencil()),
    (_build_stencil(), _build_stencil(centre=1)),
    (_build_stencil(), _build_stencil(below=1)),
    (_build_stencil(), _build_stencil(right=1)),
)
"""From the height and the opacity to the tensors of `_limit_differences`."""
DERIVATIVE_STENCILS = (
    (_build_stencil(above=0.5, centre=0.5), _build_stencil()),
    (_build_stencil(), _build_stencil(left=0.5, centre=0.5)),
    (_build_stencil(above=-1, centre=1), _build_stencil(left=-1, centre=1)),
)
"""From its results to the central gradient along rows and along columns, and their divergence."""


@dataclass(frozen=True)
class LiquidRenderer(Renderer):
    light_direction: tuple[float, float, float]
    """The direction in which light travels, in the world."""

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        return torch.stack([self._render_view(medium, viewport) for viewport in viewports])

    def _render_view(self, medium: Medium, viewport: Viewport) -> Tensor:
        cells, fill, axes = medium.cells, medium.density, viewport.camera.axes
        extinction = _compute_extinction(fill, cells.cell_size)
        heights = project_onto_axis(cells.positions, axes[2] @ cells.world_from_voxel[:3, :3] / cells.cell_size)
        layers = composite_cells(extinction, (heights - heights.mean())[:, None], cells, viewport, with_opacity=True)
        (weighted_height, opacity), pixel_cells = layers.unbind(2), viewport.pixel_size / cells.cell_size
        planes = torch.stack([_divide_by_opacity(weighted_height, opacity)[0], opacity])
        differences = _limit_differences(*_apply_stencils(planes, NEIGHBOUR_STENCILS), pixel_cells)
        dy, dx, laplacian = _apply_stencils(torch.stack(differences), DERIVATIVE_STENCILS)
        ridge_height = _blur_curvature(laplacian, pixel_cells)
        light = (axes @ -np.array(self.light_direction) / math.hypot(*self.light_direction)).tolist()
        if medium.colour is None:
            return _shade_surface(dx, dy, ridge_height, opacity, 0.0, *light)[0][..., None]
        colour = composite_cells(extinction, encode_gamma(medium.colour), cells, viewport).movedim(2, 0)
        return _shade_surface(dx, dy, ridge_height, colour, AMBIENT_WEIGHT, *light)[0].movedim(0, 2)


@dataclass(frozen=True)
class LitSurfaceRenderer(LitRenderer):
    """A diffuse surface under grey lights, with no shadows. Its fill must be a smooth function of a signed distance."""

    def shade_cells(self, medium: Medium) -> tuple[Tensor, Tensor]:
        cells, fill = medium.cells, medium.density
        along_x, along_y, along_z = compute_gradient(fill, cells).unbind(1)
        lengths = (along_x.square() + along_y.square() + along_z.square() + MIN_FILL_GRADIENT**2).sqrt()
        radiance = torch.full_like(fill, self.sky_radiance)
        for light in self.lights:
            axis = np.array(light.direction) @ cells.index_from_world_vectors
            x, y, z = (axis / np.linalg.norm(axis)).tolist()
            cosines = (x * along_x + y * along_y + z * along_z) / lengths
            radiance = radiance + light.intensity / (4 * math.pi) * cosines.clamp_min(0)
        return _compute_extinction(fill, cells.cell_size), self.albedo * radiance[:, None]


def _compute_extinction(fill: Tensor, cell_size: float) -> Tensor:
    return _convert_fill(fill, cell_size)[0]


@elementwise(differentiable_count=1)
def _convert_fill(fill: float, cell_size: float) -> float:
    solidity = 0.5 + 0.5 * wp.tanh(0.5 * (fill - OPACITY_THRESHOLD) / OPACITY_TRANSITION_WIDTH)
    return float((FULL_CELL_OPTICAL_DEPTH * solidity + DROPLET_OPTICAL_DEPTH) * fill / cell_size)


@elementwise(differentiable_count=2)
def _divide_by_opacity(value: float, opacity: float) -> float:
    return float(value / wp.max(opacity, 1e-3))


@elementwise(differentiable_count=5)
def _limit_differences(
    down: float, right: float, opacity: float, opacity_below: float, opacity_right: float, pixel_cells: float
) -> wp.vec2:
    """Return the height's gradient toward the next row and column. A discontinuity counts as a steep gradient."""
    scale = opacity / (pixel_cells * MAX_HEIGHT_GRADIENT)
    return MAX_HEIGHT_GRADIENT * wp.vec2(wp.tanh(down * opacity_below * scale), wp.tanh(right * opacity_right * scale))


@elementwise(differentiable_count=4)
def _shade_surface(
    dx: float, dy: float, ridge_height: float, colour: float, offset: float, x: float, y: float, z: float
) -> float:
    """(x, y, z) points toward the light, in the camera's axes."""
    diffuse = (z - x * dx + y * dy) / wp.length(wp.vec3(dx, dy, 1.0))
    shade = AMBIENT_WEIGHT + DIFFUSE_WEIGHT * diffuse + RIDGE_WEIGHT * wp.tanh(ridge_height / RIDGE_HEIGHT)
    return float(wp.clamp((shade + offset) * colour, 0.0, 1.0))


def _apply_stencils(planes: Tensor, stencils: tuple[object, ...]) -> tuple[Tensor, ...]:
    """Return an (H, W) plane for each stencil, from (2, H, W) `planes` that are zero outside the image."""
    return F.conv2d(planes, get_constant(stencils, planes.device), padding=1).unbind(0)


def _blur_curvature(differences: Tensor, pixel_cells: float) -> Tensor:
    """Return the (H, W) height above the surroundings, from the differences of its gradient between pixels."""
    radii = [math.ceil(2.5 * sigma / pixel_cells) for sigma, _ in RIDGE_BLURS]
    offsets, (sigmas, weights) = np.arange(-max(radii), max(radii) + 1), np.array(RIDGE_BLURS).T[..., None]
    taps = np.exp(-0.5 * (offsets * pixel_cells / sigmas) ** 2) * (np.abs(offsets) <= np.array(radii)[:, None])
    taps /= taps.sum(1, keepdims=True)
    rows, columns = (
        get_constant(tuple(map(tuple, each.tolist())), differences.device)
        for each in (taps, -taps * weights / pixel_cells)
    )
    blurred = F.conv2d(differences[None], rows[:, None, None], padding=(0, max(radii)))
    return F.conv2d(blurred, columns[None, :, :, None], padding=(max(radii), 0)).squeeze(0)


def compute_enclosed_volume(fill: Tensor) -> Tensor:
    """Return the number of cells inside the surface that a mesher would draw."""
    return (4 * (fill - SURFACE_ISOVALUE) + 0.5).clamp_(0, 1).sum()
