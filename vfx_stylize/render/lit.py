"""Smoke under distant lights and a sky, with shadows and an approximation of multiple scattering.

Ambient light varies slowly, so it is transported between blocks of cells. Scattering within a block is approximated
by a softer shadow that fades out as the block's optical thickness falls. The constants are a least-squares fit to
path-traced images; docs/renderers.md gives its range and its errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.device import get_constant
from vfx_stylize.kernels.elementwise import Operand, elementwise
from vfx_stylize.kernels.scattering import (
    BLOCK_SIZE,
    BlockLattice,
    OrdinateLattice,
    interpolate_from_blocks,
    propagate_radiance,
    restrict_to_blocks,
)
from vfx_stylize.kernels.shadow import ShadowRays, compute_optical_depth
from vfx_stylize.notation import Triple
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import (
    Medium,
    Renderer,
    apply_tone_map,
    composite_cells,
    composite_views,
    compute_absorption_rate,
)

THICKNESS_EPSILON = 1e-4
"""Added to optical thicknesses that divide."""
LOCAL_HALF_WEIGHT_THICKNESS = 1.63
"""The optical thickness of a block at which scattering within it has half its greatest weight."""
TRANSPORT_WEIGHT, TRANSPORT_LOSS = 0.83, 0.45
"""The weight of light transported between clear blocks, and the fraction of that which opaque ones lose."""
SERIES_DAMPING = 0.98
"""Below 1, so that light in endless white smoke stays finite."""
LOCAL_DIRECT_WEIGHT, LOCAL_SKY_WEIGHT = 0.79, 0.79
"""The weights of scattering within a block."""
LOCAL_RESCATTER_FRACTION = 0.71
"""The fraction of the light scattered within a block that scatters there again."""
SOFT_SHADOW_DEPTH_SCALE = 0.67
"""The optical depth of the softer shadow, as a fraction of the true one's."""
SKY_BLOCK_GAIN, SKY_CELL_ATTENUATION = 0.41, 0.16
"""Blocks blur a thick surface and bury it, so a cell gains sky by its block's thickness and loses it by its own."""


# Light is radiance averaged over all directions. A thickness is the optical depth across a block.


@elementwise(differentiable_count=4)
def _add_light(depth: float, extinction: float, direct: float, soft: float, power: float, step: float) -> wp.vec3:
    """Return the direct light, the same under softer shadows, and the first times `extinction`."""
    shadow, self_shadow = wp.max(depth, 0.0), 0.5 * step * extinction
    # The fraction is close to the mean over a cell, which an opaque cell's centre would put far too low.
    total = direct + power * wp.exp(-shadow) / (1.0 + self_shadow)
    return wp.vec3(total, soft + power * wp.exp(-SOFT_SHADOW_DEPTH_SCALE * (shadow + self_shadow)), total * extinction)


@elementwise(differentiable_count=1)
def _compute_transport_coefficients(thickness: float, step_length: float, quadrature_weight: float) -> wp.vec2:
    """Return a block's transmittance along one direction, and the weight of the light that enters along it."""
    depth = (thickness + THICKNESS_EPSILON) * step_length
    return wp.vec2(wp.exp(-depth), 0.5 * quadrature_weight * compute_absorption_rate(depth))


@elementwise(differentiable_count=4)
def _compute_emission(
    weighted_light: float, thickness: float, occlusion: float, albedo: float, light_scale: float, sky: float
) -> float:
    """Return the light that a block scatters once. `weighted_light` is its mean times the thickness."""
    return weighted_light / (thickness + THICKNESS_EPSILON) * light_scale + albedo * sky * (1.0 - occlusion)


@elementwise(differentiable_count=4)
def _compute_block_light(
    gathered: float, thickness: float, occlusion: float, albedo: float, sky: float, multiple_scattering: float
) -> wp.vec3:
    """Return the light from other blocks, the weight of the softly shadowed light, and the light from the sky.

    `gathered` is scattered twice. Further orders are a geometric series.
    """
    local_weight = thickness / (thickness + LOCAL_HALF_WEIGHT_THICKNESS)
    weight = TRANSPORT_WEIGHT * (1.0 - TRANSPORT_LOSS * local_weight) / (1.0 - SERIES_DAMPING * albedo * occlusion)
    gain = multiple_scattering * local_weight * albedo / (1.0 - LOCAL_RESCATTER_FRACTION * albedo)
    local_sky = sky * (1.0 - occlusion) * (1.0 + SKY_BLOCK_GAIN * thickness * thickness)
    transported = multiple_scattering * gathered * weight
    return wp.vec3(transported, LOCAL_DIRECT_WEIGHT * gain, local_sky * (1.0 + LOCAL_SKY_WEIGHT * gain))


@elementwise(differentiable_count=7)
def _scatter_light(
    direct: float,
    soft: float,
    transported: float,
    soft_weight: float,
    sky: float,
    extinction: float,
    albedo: float,
    block_width: float,
) -> float:
    sky_light = sky / (1.0 + SKY_CELL_ATTENUATION * block_width * extinction)
    return albedo * (direct + transported + soft_weight * soft + sky_light)


WHITE = (1.0, 1.0, 1.0)

# No value here may refer to its key, or the two would never be freed.
_SHADOW_RAY_CACHE: WeakKeyDictionary[Cells, dict[Triple, ShadowRays]] = WeakKeyDictionary()
_LATTICE_CACHE: WeakKeyDictionary[Cells, tuple[BlockLattice, OrdinateLattice]] = WeakKeyDictionary()


@dataclass(frozen=True)
class DistantLight:
    direction: Triple
    """The direction in which the light travels in the world. Any length but zero."""
    intensity: float
    """Irradiance on a surface that faces it. Lit from the camera, thick white smoke scatters 1 / 8π of it once."""
    colour: Triple = WHITE
    """Linear RGB."""

    def __post_init__(self) -> None:
        if not 0 < math.hypot(*self.direction) < math.inf:
            raise ValueError(f"direction is {self.direction}; a light cannot travel along a zero or infinite vector")


@dataclass(frozen=True)
class LitRenderer(Renderer):
    """Smoke with isotropic scattering."""

    extinction: float
    """For each world unit, at a density of 1."""
    albedo: float
    """From 0 to 1. A medium's colour takes its place."""
    lights: tuple[DistantLight, ...]
    sky_radiance: float
    """Radiance from all round. It lights the smoke, and is not drawn behind it."""
    multiple_scattering: float = 1.0
    """Scales the light that scatters more than once."""

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        return apply_tone_map(composite_views(*self.shade_cells(medium), medium.cells, viewports))

    def render_radiance(self, medium: Medium, viewport: Viewport) -> Tensor:
        """(rows, columns, C) linear light, where C is 3 if the medium or a light has a colour, and else 1."""
        return composite_cells(*self.shade_cells(medium), medium.cells, viewport)

    def shade_cells(self, medium: Medium) -> tuple[Tensor, Tensor]:
        """Return the cells' (M,) extinction and the (M, C) radiance that leaves them."""
        cells, extinction = medium.cells, medium.density * self.extinction
        albedo = self.albedo if medium.colour is None else medium.colour.T.contiguous()
        is_tinted = any(len(set(light.colour)) > 1 for light in self.lights)
        if not len(cells):
            return extinction, extinction.new_zeros(0, 3 if is_tinted or medium.colour is not None else 1)
        direct: Operand = 0.0
        soft: Operand = 0.0
        weighted, row = None, extinction[None]
        for light in self.lights:
            rays = _get_shadow_rays(cells, light.direction)
            powers = tuple(each * light.intensity / (4 * math.pi) for each in light.colour)
            power = get_constant(powers, extinction.device)[:, None] if is_tinted else powers[0]
            depth = compute_optical_depth(extinction, rays)[None]
            direct, soft, weighted = _add_light(depth, row, direct, soft, power, rays.step_length)
        ambient: Sequence[Operand] = 0.0, 0.0, 0.0
        if self.sky_radiance or self.multiple_scattering:
            ambient = self._compute_ambient_light(row, 0 * row if weighted is None else weighted, albedo, cells)
        return extinction, _scatter_light(direct, soft, *ambient, row, albedo, BLOCK_SIZE * cells.cell_size)[0].T

    def _compute_ambient_light(
        self, extinction: Tensor, weighted_light: Tensor, albedo: Operand, cells: Cells
    ) -> Sequence[Tensor]:
        """Return the (C, M) results of `_compute_block_light`, from the extinction and the direct light times it."""
        (blocks, ordinates), fields, light_scale = _get_lattices(cells), [extinction, weighted_light], albedo
        if isinstance(albedo, Tensor):
            fields, light_scale = [extinction, weighted_light * albedo, extinction * albedo], 1.0
        means = restrict_to_blocks(torch.cat(fields), blocks, BLOCK_SIZE * cells.cell_size)
        thickness, weighted_light, *weighted_albedo = means.split([len(field) for field in fields])
        if weighted_albedo:
            albedo = (weighted_albedo[0] / (thickness + THICKNESS_EPSILON)).clamp(0, 1)
        transmittance, weights = _compute_transport_coefficients(
            thickness, ordinates.step_lengths, ordinates.quadrature_weights
        )
        occlusion = propagate_radiance(transmittance, weights, torch.ones_like(thickness), ordinates)
        gathered: Operand = 0.0
        if self.multiple_scattering:
            (emission,) = _compute_emission(
                weighted_light, thickness, occlusion, albedo, light_scale, self.sky_radiance
            )
            gathered = propagate_radiance(transmittance, weights, emission, ordinates)
        light = _compute_block_light(
            gathered, thickness, occlusion, albedo, self.sky_radiance, self.multiple_scattering
        )
        return interpolate_from_blocks(torch.cat(light), blocks).chunk(len(light))


def release_shadow_rays(cells: Cells) -> None:
    """Free the rays that were cached for `cells`, which take about 70 bytes for each cell and light."""
    _SHADOW_RAY_CACHE.pop(cells, None)


def _get_shadow_rays(cells: Cells, direction: Triple) -> ShadowRays:
    cached = _SHADOW_RAY_CACHE.setdefault(cells, {})
    if direction not in cached:
        cached[direction] = ShadowRays.from_direction(cells, np.array(direction, np.float64))
    return cached[direction]


def _get_lattices(cells: Cells) -> tuple[BlockLattice, OrdinateLattice]:
    if cells not in _LATTICE_CACHE:
        blocks = BlockLattice.from_cells(cells)
        _LATTICE_CACHE[cells] = (
            blocks,
            OrdinateLattice.from_coordinates(
                blocks.block_coordinates, cells.world_from_voxel[:3, :3] / cells.cell_size
            ),
        )
    return _LATTICE_CACHE[cells]
