"""The objective for lit smoke: motifs are carved in relief, so that they read under any light and from any side.

Each step has another light. The style terms see the image with its large-scale shading divided out, and only where the
smoke faces the view, since grazing views tangle motifs. Two more terms keep that shading and the outline.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.device import get_constant
from vfx_stylize.kernels.elementwise import elementwise
from vfx_stylize.kernels.project import project_onto_axis
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.lit import LitRenderer
from vfx_stylize.render.renderer import Medium, apply_tone_map, composite_cells, composite_views

FORM_SIGMA_CELLS = 6.0
"""Shading that is wider than this is the simulation's form, and what is narrower is free to take the style."""
FORM_WEIGHT, OUTLINE_WEIGHT = 3.5, 0.4
MIN_SHADING = 0.1
MIN_FACING_COSINE, FULL_FACING_COSINE = 0.68, 0.9
"""Cosines between the view and the smoothed surface's normal, from which the style starts and is at full weight."""
MIN_OPACITY, FULL_OPACITY = 0.4, 0.65
"""The same for the smoothed opacity, which leaves wisps and the outline soft."""
MIN_WEIGHT = 0.55
"""The style's weight outside those ramps, so that smoke that is thin everywhere is still stylized."""
MIN_LIGHT_COSINE = 0.1
"""A view takes the lights that are at least this far in front of the smoke. Backlit relief is flat."""

type LightingSampler = Callable[[np.random.Generator], Sequence[LitRenderer]]


@dataclass(frozen=True)
class ReliefViews:
    """One step's V views of the unedited smoke, under one lighting. Tensors are (V, H, W, 1)."""

    renderer: LitRenderer
    viewports: Sequence[Viewport]
    blur_image: Callable[[Tensor], Tensor]
    source_images: Tensor
    source_opacities: Tensor
    style_weights: Tensor
    blurred_images: Tensor
    blurred_opacities: Tensor
    shade_fixed_medium: Callable[[Medium], tuple[Tensor, Tensor]]
    """Like `renderer.shade_cells`, computed once for each medium and lighting."""

    def render_layers(self, medium: Medium, is_fixed: bool = False) -> Tensor:
        """Return (V, H, W, 2) display values and opacities. A medium that `is_fixed` recurs in other steps."""
        shaded = self.shade_fixed_medium(medium) if is_fixed else self.renderer.shade_cells(medium)
        layers = composite_views(*shaded, medium.cells, self.viewports, with_opacity=True)
        planes = apply_tone_map(layers.flatten(0, 2).T, get_constant(((1,), (0,)), layers.device))
        return torch.unflatten(planes.T, 0, layers.shape[:3])

    def remove_shading(self, images: Tensor, target_mean: float) -> Tensor:
        """The result's gradient reaches `images` in proportion to `style_weights`."""
        images, masked = _weight_gradient(images, images.detach(), self.style_weights, self.source_opacities)
        return _divide_by_shading(images, self.blur_image(masked), self.blurred_opacities, target_mean)[0]

    def compute_form_losses(self, layers: Tensor) -> Tensor:
        """Return the (V,) losses on changes to the large-scale shading, and to the opacity where no style applies."""
        (images, opacities), dimensions = layers.split(1, 3), (1, 2, 3)
        norms = torch.linalg.vector_norm(self.blurred_images, dim=dimensions, keepdim=True)
        areas = self.source_opacities.sum(dimensions, keepdim=True)
        source = self.blurred_images, self.source_opacities, self.style_weights, norms, areas
        return _compute_form_loss(self.blur_image(images), opacities, *source)[0].sum(dimensions)


class ReliefLighting:
    """A few lightings of one frame. Each one's shadow rays and unedited shading are computed once."""

    def __init__(
        self, sample_lightings: LightingSampler, source: Medium, size: Sequence[int], scale: float, seed: int
    ) -> None:
        """Images are `size` rows and columns of pixels, each `scale` fine cells wide."""
        self.source, self.rng = source, np.random.default_rng(seed)
        self.renderers = sample_lightings(self.rng)
        self._shaded_cells: dict[tuple[int, Medium], tuple[Tensor, Tensor]] = {}
        self._blur_matrices = [_build_blur_matrix(count, FORM_SIGMA_CELLS / scale, source.density) for count in size]
        self._gradient_matrices = [torch.gradient(torch.eye(count), dim=0)[0].to(source.density) for count in size]

    def blur_image(self, images: Tensor) -> Tensor:
        rows, columns = self._blur_matrices
        return (rows @ images.movedim(3, 1) @ columns).movedim(1, 3)

    def prepare_lightings(self, cameras: Iterable[Camera]) -> None:
        """Shade the source as `prepare_views` will for these first `cameras`. Shadow rays are built with the host."""
        rng = deepcopy(self.rng)
        for camera in cameras:
            self._get_shaded_cells(self._select_lighting(camera, rng), self.source)

    def prepare_views(self, viewports: Sequence[Viewport]) -> ReliefViews:
        index, cells = self._select_lighting(viewports[0].camera, self.rng), self.source.cells
        extinction, radiance = self._get_shaded_cells(index, self.source)
        layers = []
        for viewport in viewports:
            axis = viewport.camera.axes[2] @ cells.world_from_index[:3, :3] / viewport.pixel_size
            channels = torch.stack([radiance[:, 0], project_onto_axis(cells.positions, axis)], 1)
            layers.append(composite_cells(extinction, channels, cells, viewport, with_opacity=True))
        stacked = torch.stack(layers)
        planes = apply_tone_map(stacked.flatten(0, 2).T, get_constant(((1,), (0,), (0,)), stacked.device))
        stacked = torch.unflatten(planes.T, 0, stacked.shape[:3])
        images, _, opacities = stacked.split(1, 3)
        blurred_images, weighted_depths, blurred_opacities = self.blur_image(stacked).split(1, 3)
        depths, (rows, columns) = (weighted_depths / blurred_opacities.clamp_min(1e-3))[..., 0], self._gradient_matrices
        (weights,) = _compute_style_weight(rows @ depths, depths @ columns.T, blurred_opacities[..., 0], MIN_WEIGHT)
        return ReliefViews(
            renderer=self.renderers[index],
            viewports=viewports,
            blur_image=self.blur_image,
            source_images=images,
            source_opacities=opacities,
            style_weights=weights[..., None],
            blurred_images=blurred_images,
            blurred_opacities=blurred_opacities,
            shade_fixed_medium=partial(self._get_shaded_cells, index),
        )

    def _get_shaded_cells(self, index: int, medium: Medium) -> tuple[Tensor, Tensor]:
        if (index, medium) not in self._shaded_cells:
            self._shaded_cells[index, medium] = self.renderers[index].shade_cells(medium)
        return self._shaded_cells[index, medium]

    def _select_lighting(self, camera: Camera, rng: np.random.Generator) -> int:
        directions = np.array([renderer.lights[0].direction for renderer in self.renderers])
        cosines = -directions @ camera.axes[2] / np.linalg.norm(directions, axis=1)
        candidates = np.flatnonzero(cosines >= MIN_LIGHT_COSINE)
        return int(rng.choice(candidates if len(candidates) else len(cosines)))


@elementwise(differentiable_count=0)
def _compute_style_weight(row_gradient: float, column_gradient: float, opacity: float, min_weight: float) -> float:
    cosine = 1.0 / wp.length(wp.vec3(row_gradient, column_gradient, 1.0))
    facing = wp.clamp((cosine - MIN_FACING_COSINE) / (FULL_FACING_COSINE - MIN_FACING_COSINE), 0.0, 1.0)
    opaque = wp.clamp((opacity - MIN_OPACITY) / (FULL_OPACITY - MIN_OPACITY), 0.0, 1.0)
    return float(wp.lerp(min_weight, 1.0, facing * opaque))


@elementwise(differentiable_count=1)
def _weight_gradient(value: float, detached: float, weight: float, mask: float) -> wp.vec2:
    """Return `value` with its gradient times `weight`, and that times `mask`."""
    weighted = detached + weight * (value - detached)
    return wp.vec2(weighted, weighted * mask)


@elementwise(differentiable_count=2)
def _divide_by_shading(value: float, blurred: float, blurred_mask: float, target_mean: float) -> float:
    return float(value * target_mean / wp.max(blurred / wp.max(blurred_mask, 1e-3), MIN_SHADING))


@elementwise(differentiable_count=2)
def _compute_form_loss(
    shading: float,
    opacity: float,
    source_shading: float,
    source_opacity: float,
    weight: float,
    norm: float,
    area: float,
) -> float:
    form, outline = (shading - source_shading) / wp.max(norm, 1e-3), opacity - source_opacity
    return float(FORM_WEIGHT * form * form + OUTLINE_WEIGHT * (1.0 - weight) * outline * outline / wp.max(area, 1.0))


def _build_blur_matrix(count: int, sigma: float, like: Tensor) -> Tensor:
    """Return the symmetric matrix of a Gaussian blur of `count` pixels, with zeros outside them."""
    indices = torch.arange(count).to(like)
    distances = (indices - indices[:, None]) / sigma
    return torch.exp(-0.5 * distances.square().clamp_max(25)) * (distances.abs() < 4) / (sigma * math.sqrt(math.tau))
