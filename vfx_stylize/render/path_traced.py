"""Lit smoke by path tracing: the image that `LitRenderer` approximates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vfx_stylize.kernels.march import CameraRays
from vfx_stylize.kernels.path_trace import PATTERN_SIZE, PathLighting, trace_paths
from vfx_stylize.kernels.project import Projection
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.lit import LitRenderer
from vfx_stylize.render.renderer import Medium, Renderer, apply_tone_map


@dataclass(frozen=True)
class PathTracedRenderer(Renderer):
    """It has no gradient, and so serves only previews."""

    scene: LitRenderer
    """Gives the extinction, the albedo, the lights and the sky."""

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        return apply_tone_map(torch.stack([self.render_radiance(medium, viewport) for viewport in viewports]))

    def render_radiance(self, medium: Medium, viewport: Viewport) -> Tensor:
        """Return (rows, columns, 3) linear light."""
        scene, cells, to_tensor = self.scene, medium.cells, medium.density.new_tensor
        if not len(cells):
            return medium.density.new_zeros(viewport.row_count, viewport.column_count, 3)
        border = PATTERN_SIZE - 1
        shifted = replace(viewport, left=viewport.left - border / 2, top=viewport.top - border / 2)
        pixel_from_index = shifted.compute_pixel_from_world() @ cells.world_from_index
        projection = Projection(pixel_from_index, viewport.row_count + border, viewport.column_count + border)
        rays = CameraRays.from_projection(cells, projection, -viewport.camera.axes[2])
        powers = to_tensor([light.intensity / (4 * math.pi) for light in scene.lights])
        lighting = PathLighting(
            directions=-to_tensor([light.direction for light in scene.lights]).view(-1, 3),
            radiances=to_tensor([light.colour for light in scene.lights]).view(-1, 3) * powers[:, None],
            sky_radiance=scene.sky_radiance,
            multiple_scattering=scene.multiple_scattering,
        )
        albedo = to_tensor([[scene.albedo] * 3]) if medium.colour is None else medium.colour
        return trace_paths(cells, scene.extinction * medium.density.clamp_min(0), albedo, lighting, rays)
