"""Fitting a density patch to 2D strokes.

Each light stroke is inflated to a rounded body at the depth of the adjacent smoke. Dark strokes remove density at every
depth.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # loads ndimage on first use, so a shot with no painting starts sooner
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.domains.density_patch import (
    DensityPatch,
    FieldExtrapolator,
    build_cells_near_points,
    compute_added_fraction,
    extrapolate_values,
    get_cell_centres,
)
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.project import NEAR_CLIP
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.paint.strokes import Strokes
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import GAMMA, Medium, Renderer, composite_cells
from vfx_stylize.render.unlit import compute_column_density
from vfx_stylize.sources.style_image import LUMA_WEIGHTS

OCCLUSION_OPACITY = 0.5
"""The opacity from which smoke occludes what is painted behind it."""
MIN_SURFACE_OVERLAP = 0.9
"""A stroke with this fraction of its area over occluding smoke lies on the smoke's front surface."""
MIN_HALF_THICKNESS = 1.5
"""In pixels."""
MAX_HALF_WIDTH = 32
"""A stroke's half-width is clamped to this many pixels."""

FIT_STEP_COUNT = 24
FIT_LEARNING_RATE = 0.25
"""The initial step size, in log density."""
MAX_OPTICAL_DEPTH = {"unlit": 3.0, "fire": 4.0, "lit": 6.0}
"""The maximum optical depth that a stroke adds, since white would need infinite density."""
PROFILE_RADIUS_FACTOR = 1.8
"""A body's density falls to zero at this multiple of its half-thickness."""
NOISE_LOG_SIGMA, NOISE_BLUR_PASSES = 0.45, 14
"""The standard deviation of log density along a ray, and the blur that sets the noise's feature size."""
CUT_LUMA_FRACTION = 0.3
"""A stroke that leaves liquid below this fraction of its luma cuts through it; a lighter one is a groove."""
LIQUID_CELL_OPTICAL_DEPTH = 6.0
"""The optical depth across a full cell of liquid, high enough for the composited depth to be the surface's."""
STROKE_EXTENSION_PIXELS = 3
"""How far a stroke outside a liquid is extended into it."""
FULL_STRENGTH_LUMA_CHANGE = 0.15
"""The change in luma from which a stroke on liquid has its full size."""


@dataclass(frozen=True, eq=False)
class ProjectedCells:
    """The positions of cells in a viewport."""

    uv: Tensor
    """(M, 2) from -1 to 1 across the viewport."""
    depths: Tensor
    """(M,) toward the camera from the plane of focus, in pixels."""

    @classmethod
    def from_cells(cls, cells: Cells, viewport: Viewport) -> Self:
        points, matrix, camera = get_cell_centres(cells).numpy(), viewport.compute_pixel_from_world(), viewport.camera
        projected = points @ matrix[:, :3].T + matrix[:, 3]
        uv = (2 * projected[:, :2] / projected[:, 2:].clip(min=NEAR_CLIP) + 1) / (
            viewport.column_count,
            viewport.row_count,
        ) - 1
        uv[projected[:, 2] < NEAR_CLIP] = 2
        depths = (points - camera.target) @ camera.axes[2] / viewport.pixel_size
        return cls(cells.positions.new_tensor(uv), cells.positions.new_tensor(depths))

    def sample_image(self, image: Tensor) -> Tensor:
        """Return (M,) differentiable samples of a (rows, columns) `image`, which is zero outside its bounds."""
        return F.grid_sample(image[None, None], self.uv[None, None], align_corners=False)[0, 0, 0]


@dataclass(frozen=True, eq=False)
class StrokeDepth:
    """(rows, columns) depth maps in pixels, valid slightly beyond the strokes."""

    viewport: Viewport
    stroke_mask: Tensor
    centre_depth: Tensor
    """The depth of the body's centre."""
    half_thickness: Tensor
    """Its half-thickness, which at a stroke's centre is the stroke's half-width."""

    @classmethod
    def from_strokes(cls, strength: Tensor, field: DensityField, viewport: Viewport, extinction: float | None) -> Self:
        """`strength` is zero outside strokes. With an `extinction` the smoke is opaque, and strokes may lie on it."""
        strength_array = strength.cpu().numpy()
        stroke_mask = strength_array > 0
        core = strength_array > 0.3 * scipy.ndimage.maximum_filter(strength_array, 5)
        edge_distances = np.minimum(_compute_distance_transform(np.pad(core, 1))[1:-1, 1:-1], MAX_HALF_WIDTH)
        half_thickness = np.maximum(
            scipy.ndimage.gaussian_filter(_compute_inflation_height(edge_distances), 0.7), MIN_HALF_THICKNESS
        )

        depths = ProjectedCells.from_cells(field.cells, viewport).depths
        columns = compute_column_density(field.density, field.cells, viewport)
        mean = compute_column_density(field.density * depths, field.cells, viewport) / columns.clamp_min(1e-20)
        centre_depth = _extrapolate_image(mean, columns)
        if extinction is not None:
            ones = torch.ones_like(depths)
            composite = composite_cells(
                extinction * field.density, torch.stack([depths, ones], 1), field.cells, viewport
            )
            depth_sum, opacity = F.avg_pool2d(composite.movedim(2, 0), 3, 1, 1)
            front = depth_sum / opacity.clamp_min(1e-6)
            is_on_surface = _find_surface_strokes(stroke_mask, (composite[..., 1] > OCCLUSION_OPACITY).cpu().numpy())
            centre_depth = torch.where(torch.from_numpy(is_on_surface).to(centre_depth.device), front, centre_depth)
        return cls(viewport, strength > 0, centre_depth, strength.new_tensor(half_thickness))

    def sample_interior_points(self, thickness_scale: float) -> Tensor:
        """Return (P, 3) world points, one pixel apart, that fill the bodies scaled by `thickness_scale` in depth."""
        viewport, camera = self.viewport, self.viewport.camera
        rows, columns = self.stroke_mask.nonzero().cpu().T
        centre_depth = self.centre_depth[self.stroke_mask].to("cpu", torch.float64)
        half_thickness = (self.half_thickness * thickness_scale)[self.stroke_mask].to("cpu", torch.float64)
        steps = torch.arange(-math.ceil(half_thickness.max()), math.ceil(half_thickness.max()) + 1)
        pixel, step = (steps.abs() <= half_thickness[:, None]).nonzero().T
        depths = (centre_depth[pixel] + steps[step]) * viewport.pixel_size
        scale = (1 - depths / camera.distance) * viewport.pixel_size
        camera_points = torch.stack(
            [(viewport.left + columns[pixel]) * scale, -(viewport.top + rows[pixel]) * scale, depths], 1
        )
        return camera_points @ torch.tensor(camera.axes).double() + torch.tensor(camera.target)

    def compute_depth_offsets(self, projected: ProjectedCells) -> tuple[Tensor, Tensor]:
        """Return each cell's (M,) depth from the body's centre, and the body's (M,) half-thickness there."""
        coverage = projected.sample_image(torch.ones_like(self.half_thickness)).clamp_min(1e-6)
        offsets = projected.depths - projected.sample_image(self.centre_depth) / coverage
        return offsets, (projected.sample_image(self.half_thickness) / coverage).clamp_min(MIN_HALF_THICKNESS)


def _compute_distance_transform(mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    return np.asarray(scipy.ndimage.distance_transform_edt(mask), np.float64)


def _compute_inflation_height(edge_distances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the height of the union of a shape's inscribed spheres, from each pixel's distance to its edge."""
    squared = np.zeros_like(edge_distances)
    for radius in np.arange(1, edge_distances.max() + 0.5, 1.0):
        if (fits := edge_distances >= radius).any():
            squared = np.maximum(squared, radius**2 - _compute_distance_transform(~fits) ** 2)
    return np.sqrt(squared)


def _extrapolate_image(values: Tensor, weights: Tensor) -> Tensor:
    """Smooth `values` where `weights` is positive, and extrapolate them over the rest of the image."""
    if not weights.any():
        return torch.zeros_like(values)
    pixels = F.pad(torch.ones(values.shape).nonzero().double(), (0, 1))
    return FieldExtrapolator(pixels, values.reshape(-1, 1), weights.flatten(), pixels, 1)(pixels).reshape(values.shape)


def _find_surface_strokes(stroke_mask: NDArray[np.bool_], is_occluding: NDArray[np.bool_]) -> NDArray[np.bool_]:
    dilated = scipy.ndimage.binary_dilation(stroke_mask, np.ones((3, 3), np.bool_))
    labels, count = scipy.ndimage.label(dilated)
    overlaps = scipy.ndimage.mean(is_occluding, labels, np.arange(1, count + 1))
    return np.asarray(np.append(False, overlaps > MIN_SURFACE_OVERLAP)[labels])


def fit_smoke_patch(
    strokes: Strokes, frame: DeviceFrame, renderer: Renderer, renderer_name: str, extinction: float
) -> DensityPatch | None:
    """Initialise the density under each pixel as if the smoke were unlit, then optimise it through `renderer`."""
    viewport, before, after, field = strokes.viewport, strokes.preview_luma, strokes.painted_luma, frame.density_field
    lighter = (after - before).clamp_min(0)
    stroke_depth, cells = None, field.cells
    if lighter.any():
        surface_extinction = extinction if renderer_name == "lit" else None
        stroke_depth = StrokeDepth.from_strokes(lighter, field, viewport, surface_extinction)
        points = stroke_depth.sample_interior_points(PROFILE_RADIUS_FACTOR)
        cells = build_cells_near_points([points], 1, cells, include_lattice_cells=True)
    projected, density = ProjectedCells.from_cells(cells, viewport), cells.sample_grid(field.grid)[:, 0]
    profile = torch.zeros_like(density)
    if stroke_depth:
        profile = _compute_density_profile(stroke_depth, projected, cells) / extinction
    fire_fields = [
        None if values is None else _sample_and_extrapolate_field(values, frame, cells, profile > 0)
        for values in (frame.temperature, frame.soot)
    ]

    def render_luma(added: Tensor, retained: Tensor) -> Tensor:
        added_fraction = compute_added_fraction(added, density * retained, field)[:, 0]
        temperature, soot = (None if ends is None else torch.lerp(*ends, added_fraction) for ends in fire_fields)
        pixels = renderer(Medium(cells, density * retained + added, None, temperature, soot), viewport)
        return pixels[..., 0] if pixels.shape[2] == 1 else pixels @ pixels.new_tensor(LUMA_WEIGHTS)

    # The preview has colour and draws particles as dots, so this render is fitted only to its relative change.
    unpainted = render_luma(torch.zeros_like(density), torch.ones_like(density))
    target = torch.where(after < before, unpainted * after / before.clamp_min(1e-6), unpainted + lighter)
    initial_depth, target_depth = (_compute_optical_depth(each, renderer_name) for each in (before, after))
    depth = (target_depth - initial_depth).clamp_min(0)
    attenuation = -(target_depth / initial_depth.clamp_min(1e-9)).clamp(1e-4, 1).log()
    attenuation = torch.where(after < before, attenuation, 0)

    def compute_patch_values(log_scales: Tensor) -> tuple[Tensor, Tensor]:
        scale = log_scales.lerp(F.avg_pool2d(log_scales, 3, 1, 1), 0.7).exp()[0]
        added = projected.sample_image((depth * scale).clamp_max(MAX_OPTICAL_DEPTH[renderer_name])) * profile
        return added, 1 - projected.sample_image(-torch.expm1(-attenuation * scale))

    log_scales = before.new_zeros(1, *before.shape, requires_grad=True)
    mean, square = torch.zeros_like(log_scales), torch.zeros_like(log_scales)
    for step in range(FIT_STEP_COUNT):
        with torch.enable_grad():
            loss = ((render_luma(*compute_patch_values(log_scales)) - target) * (after != before)).square().sum()
            (gradient,) = torch.autograd.grad(loss, log_scales)
        mean, square = mean.lerp(gradient, 0.5), torch.maximum(0.9 * square, gradient.square())
        log_scales.sub_(FIT_LEARNING_RATE * (1 - step / FIT_STEP_COUNT) * mean / (square.sqrt() + 1e-3))
    added, retained = compute_patch_values(log_scales.detach())
    return _build_pruned_patch(cells, added, 1 - retained)


def fit_liquid_patch(strokes: Strokes, frame: DeviceFrame) -> DensityPatch | None:
    """A liquid's luma does not depend on its thickness, so strokes are taken as shapes: ridges, grooves and cuts."""
    viewport, before, after, field = strokes.viewport, strokes.preview_luma, strokes.painted_luma, frame.density_field
    lighter, darker = (_normalise_stroke_strength(change.clamp_min(0)) for change in (after - before, before - after))
    thickness = compute_column_density(field.density, field.cells, viewport) / field.cells.cell_size
    extensions = _extend_strokes_inward(lighter, thickness)
    # A protrusion that is painted across a bright rim darkens the rim, and a groove there would detach it.
    lighter, darker = torch.maximum(lighter, extensions), darker * (1 - _dilate_strokes(extensions))
    cut = ((2 * CUT_LUMA_FRACTION - after / before.clamp_min(1e-6)) / CUT_LUMA_FRACTION).clamp(0, 1) * (after < before)
    extinction = LIQUID_CELL_OPTICAL_DEPTH / field.cells.cell_size
    ridges, grooves = (
        StrokeDepth.from_strokes(each, field, viewport, extinction) if each.any() else None
        for each in (lighter, darker)
    )
    cells = field.cells
    if ridges:
        cells = build_cells_near_points([ridges.sample_interior_points(1)], 1, cells, include_lattice_cells=True)
    projected = ProjectedCells.from_cells(cells, viewport)

    def rasterise_body(stroke_depth: StrokeDepth | None, strength: Tensor) -> Tensor:
        if stroke_depth is None:
            return torch.zeros_like(projected.depths)
        depth_offsets, half_thickness = stroke_depth.compute_depth_offsets(projected)
        return (half_thickness - depth_offsets.abs() + 0.5).clamp(0, 1) * projected.sample_image(strength)

    added = (rasterise_body(ridges, lighter) - cells.sample_grid(field.grid)[:, 0]).clamp_min(0)
    removed = torch.maximum(projected.sample_image(cut), rasterise_body(grooves, darker))
    return _build_pruned_patch(cells, added, removed)


def _extend_strokes_inward(strength: Tensor, thickness: Tensor) -> Tensor:
    """Paint of the liquid's own luma leaves no stroke on it, so strokes outside it are extended inward to join it."""
    inside = thickness > 1
    return _dilate_strokes(strength * ~inside) * inside


def _dilate_strokes(strength: Tensor) -> Tensor:
    return F.max_pool2d(strength[None], 2 * STROKE_EXTENSION_PIXELS + 1, 1, STROKE_EXTENSION_PIXELS)[0]


def _normalise_stroke_strength(change: Tensor) -> Tensor:
    return change / F.max_pool2d(change[None], 3, 1, 1)[0].clamp_min(FULL_STRENGTH_LUMA_CHANGE)


def _compute_optical_depth(luma: Tensor, renderer_name: str) -> Tensor:
    """Return the optical depth at which white smoke renders with `luma`."""
    opacity = luma.clamp(0, 1) ** (1 if renderer_name == "unlit" else GAMMA)
    return -torch.log1p(-opacity.clamp_max(0.995))


def _compute_density_profile(stroke_depth: StrokeDepth, projected: ProjectedCells, cells: Cells) -> Tensor:
    """Return (M,) smooth, noisy densities whose world-space integral along each ray is 1."""
    depth_offsets, half_thickness = stroke_depth.compute_depth_offsets(projected)
    noise = depth_offsets.new_tensor(np.random.default_rng(0).standard_normal(len(cells)))
    noise = smooth_values(noise, cells, NOISE_BLUR_PASSES)
    shape = (1 - (depth_offsets / (PROFILE_RADIUS_FACTOR * half_thickness)).square()).clamp_min(0).square()
    shape = shape * (NOISE_LOG_SIGMA * (noise / noise.std()).clamp(-2.5, 2.5)).exp()
    shape = shape * (projected.sample_image(stroke_depth.stroke_mask.float()) > 0)
    integrals = projected.sample_image(compute_column_density(shape, cells, stroke_depth.viewport))
    return shape / integrals.clamp_min(cells.cell_size)


def _sample_and_extrapolate_field(
    values: Tensor, frame: DeviceFrame, cells: Cells, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a field of `frame` on `cells`: (M,) as sampled, and (M,) extrapolated for added density within `mask`."""
    samples = cells.sample_grid(frame.density_field.cells.to_grid(values[:, None]))
    return samples[:, 0], extrapolate_values(values[:, None], frame.density_field, cells, mask)[:, 0]


def _build_pruned_patch(cells: Cells, added: Tensor, removed: Tensor) -> DensityPatch | None:
    return DensityPatch(cells, torch.stack([added, removed], 1)).prune_cells()
