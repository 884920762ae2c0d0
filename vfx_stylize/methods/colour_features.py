"""The colour network's inputs.

`DensityFeatures` are translation-invariant local descriptors of a density field, built from the wide blurs of a
`BlurPyramid`. `ColourStatistics` are a style image's palette and its colour covariance at each scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SIZE, Indices, dilate_mask, voxels_to_bricks
from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.stencil import compute_divergence, compute_gradient, smooth_values
from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style

BLUR_LEVEL_COUNT = 4
SMOOTHING_PASSES = 2
FINE_SMOOTHING_PASSES = 4 * SMOOTHING_PASSES + 6
"""The passes that give the same blur on cells half as wide."""
BLUR_SIGMAS = tuple(
    ((4**level - 1) / 2 + 4**level * SMOOTHING_PASSES / 4) ** 0.5 for level in range(1, BLUR_LEVEL_COUNT + 1)
)
"""Each level's blur, as a standard deviation in cells."""
ORIGIN_ROUNDING_BIAS = 0.27
"""Added before a lattice's origin is floored. Origins are usually whole or half voxels, and this is far from both."""

MARGIN_CELLS = 3
FINEST_BLUR_SIGMA = 0.7
"""The standard deviation of two passes of `smooth_values`."""
SCALE_COUNT = BLUR_LEVEL_COUNT + 1
CURVATURE_SCALE_COUNT = 3
"""The number of scales with a curvature feature. At wider scales the curvature has grid artefacts."""
SCALAR_FEATURE_COUNT = 1 + 3 * SCALE_COUNT + CURVATURE_SCALE_COUNT
VECTOR_FEATURE_COUNT = 2 * SCALE_COUNT
GRADIENT_EPSILON = 0.25
"""Gradients well below this, relative to the density and the blur's width, are not normalised to unit length."""
DENSITY_OFFSET = 0.1
"""The fraction of the local typical density that is added before density ratios are taken."""
WHITENING_EPSILON = 0.02
"""Whitening does not amplify variances below this, such as that of a grey image's hue."""
DENSITY_EPSILON = 1e-12
MAX_NORMALISED_VALUE = 2.5
"""Bounds normalised values. Low-density cells have almost no weight in the variance, so nothing else bounds them."""

LUT_SIZE, LUT_RADIUS = 15, 3.0
"""The entries along each axis of the palette's look-up table, and its extent in standard deviations."""
PALETTE_SAMPLE_COUNT = 512
SINKHORN_REGULARISATION = 0.06
"""How widely a table entry mixes the image's colours, as a fraction of the variance of its tone."""
SINKHORN_ITERATIONS = 60
COVARIANCE_EPSILON = 1e-6
"""Added to every variance, so that a constant or grey image has an invertible covariance."""

type Float64Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class BlurPyramid:
    """Wide blurs of values on cells, through successively coarser lattices that are fixed in world space."""

    level_cells: tuple[Cells, ...]
    """The cells of the input values, followed by those of each level."""

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        level_cells = [cells]
        for _ in range(BLUR_LEVEL_COUNT):
            level_cells.append(_downsample_cells(level_cells[-1]))
        return cls(tuple(level_cells))

    def blur_values(self, values: Tensor, levels: Sequence[int]) -> Tensor:
        """Blur (M, K, C) `values` at the K non-decreasing `levels`. Differentiable."""
        channel_levels = np.repeat(levels, values.shape[2])
        blurred: Tensor = _PyramidBlur.apply(values.flatten(1), self.level_cells, channel_levels)
        return blurred.view(values.shape)

    def blur_values_oversampled(self, values: Tensor) -> list[Tensor]:
        """Blur (M,) `values` at every level, on cells half as wide, which keeps grid artefacts out of gradients."""
        channels, levels = values[:, None].repeat(1, BLUR_LEVEL_COUNT - 1), np.arange(BLUR_LEVEL_COUNT - 1)
        wide = _blur_channels(channels, self.level_cells, levels, FINE_SMOOTHING_PASSES)
        return [smooth_values(values, self.level_cells[0], round(4 * BLUR_SIGMAS[0] ** 2)), *wide.T]


def _downsample_cells(cells: Cells) -> Cells:
    """Return cells twice as wide that cover a blur of `cells`. Their lattice is independent of a cache's bounds."""
    axes = cells.world_from_voxel[:3, :3]
    origin = np.linalg.solve(axes, cells.world_from_voxel[:3, 3])
    shift = np.floor(origin + ORIGIN_ROUNDING_BIAS).astype(np.int64)
    world_from_coarse = np.eye(4)
    world_from_coarse[:3, :3], world_from_coarse[:3, 3] = 2 * axes, axes @ (origin - shift + 0.5)
    brick, *voxels = np.nonzero(cells.mask)
    coarse = (cells.brick_coordinates[brick] * BRICK_SIZE + np.stack(voxels, 1) + shift) >> 1
    return Cells.from_bricks(*dilate_mask(*voxels_to_bricks(coarse), 2), world_from_coarse, cells.positions.device)


class _PyramidBlur(torch.autograd.Function):
    """Downsampling is the adjoint of upsampling, so the blur is self-adjoint."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, cells: tuple[Cells, ...], levels: Indices) -> Tensor:
        ctx.arguments = cells, levels
        return _blur_channels(values, cells, levels)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return _blur_channels(output_gradient, *ctx.arguments), None, None


def _blur_channels(values: Tensor, cells: tuple[Cells, ...], levels: Indices, passes: int = SMOOTHING_PASSES) -> Tensor:
    """Blur (M, C) `values`: channels of level 0 on the next coarser cells, and the others recursively."""
    fine, coarse = cells[:2]
    count, padding = len(levels), -len(levels) % 4 * (len(levels) > 1)  # Grids are fastest with 4n channels.
    grid = coarse.to_grid(values.new_zeros(len(coarse), count + padding))
    grid.splat(F.pad(values, (0, padding)) if padding else values, fine.positions, fine.world_from_index)
    shallow, deeper = (grid.values[coarse.grid_rows, :count] / 8).tensor_split([int((levels == 0).sum())], 1)
    # Without this smoothing the coarse lattice would show, as a static pattern in the moving density.
    parts = [smooth_values(channel.contiguous(), coarse, passes)[:, None] for channel in shallow.T]
    if deeper.shape[1]:
        parts.append(_blur_channels(deeper, cells[1:], levels[levels > 0] - 1, passes))
    return fine.sample_grid(coarse.to_grid(F.pad(torch.cat(parts, 1), (0, padding))))[:, :count].contiguous()


@dataclass(frozen=True, eq=False)
class DensityFeatures:
    """Values are on the N cells with non-zero density."""

    pyramid: BlurPyramid
    density: Tensor
    """(N,) as a fraction of the peak."""
    log_thickness: Tensor
    """(N,) the logarithm of the local typical density times a cell's width."""
    scalars: Tensor
    """(N, SCALAR_FEATURE_COUNT), invariant to rotation and to scaling of the density."""
    vectors: Tensor
    """(N, VECTOR_FEATURE_COUNT, 3), equivariant to rotation."""

    @classmethod
    def from_frame(cls, field: DensityField) -> Self:
        peak = field.density.max()
        volume = field.cells.to_volume(field.density, field.density > DENSITY_EPSILON * peak)
        cells, padded = (Cells.from_volume(volume, margin, peak.device) for margin in (0, MARGIN_CELLS))
        padded_pyramid, density = BlurPyramid.from_cells(padded), padded.sample_grid(field.grid)[:, 0] / peak
        inside = padded.compute_active_mask(volume).nonzero()[:, 0]
        blurs = padded_pyramid.blur_values_oversampled(density)
        squares = padded_pyramid.blur_values_oversampled(density.square())
        typical = squares[-1] / blurs[-1].clamp_min(DENSITY_EPSILON) + DENSITY_EPSILON
        ratios = [each / typical + DENSITY_OFFSET for each in (density, smooth_values(density, padded, 2), *blurs)]
        scalars, vectors, finer_normal = [ratios[0][inside] - 1], [], None
        for sigma, finer, ratio in zip((FINEST_BLUR_SIGMA, *BLUR_SIGMAS), ratios, ratios[1:], strict=False):
            gradient = compute_gradient(ratio.log(), padded) * sigma
            magnitude = (gradient.square().sum(1, keepdim=True) + GRADIENT_EPSILON**2).sqrt()
            normal = gradient / magnitude
            if sigma < BLUR_SIGMAS[CURVATURE_SCALE_COUNT - 1]:
                scalars.append((compute_divergence(normal, padded)[inside] * sigma / 2).tanh())
            gradient, magnitude, normal = gradient[inside], magnitude[inside, 0], normal[inside]
            alignment = (normal * (normal if finer_normal is None else finer_normal)).sum(1)
            scalars += [2 * (finer / ratio)[inside].log(), 2 * magnitude - 1, 2 * alignment - 1]
            vectors += [gradient, normal]
            finer_normal = normal
        thickness = typical[inside].log() + peak.log() + torch.tensor(cells.cell_size).log()
        pyramid = BlurPyramid((cells, *padded_pyramid.level_cells[1:]))
        return cls(pyramid, density[inside], thickness, torch.stack(scalars, 1), torch.stack(vectors, 1))

    @property
    def cells(self) -> Cells:
        return self.pyramid.level_cells[0]

    def compute_local_means(self, values: Tensor, levels: Sequence[int]) -> Tensor:
        """Return density-weighted local means of (N, K, C) `values`, at the K `levels`.

        With these weights, neither thin haze nor distant density changes a cell's colour.
        """
        sums = self.pyramid.blur_values(self.density[:, None, None] * values, levels)
        return sums / self._blurred_density[:, list(levels)]

    def normalise_bands(self, values: Tensor) -> Tensor:
        """Subtract each level's local mean from (N, levels, C) `values`, and divide by the next level's deviation."""
        detail = values - self.compute_local_means(values, range(BLUR_LEVEL_COUNT))
        squares = detail.square()
        variance = self.compute_local_means(squares, [*range(1, BLUR_LEVEL_COUNT), BLUR_LEVEL_COUNT - 1])
        return detail * (variance + squares / MAX_NORMALISED_VALUE**2 + 1e-4).rsqrt()

    def whiten_values(self, values: Tensor) -> Tensor:
        """Decorrelate (N, 3) `values` to a mean square of 1 within the widest blur. Channel 0 is only scaled."""
        x, y, z = values.unbind(1)
        products = torch.stack([x * x, x * y, x * z, y * y, y * z, z * z], 1)
        xx, xy, xz, yy, yz, zz = self.compute_local_means(products[:, None], [BLUR_LEVEL_COUNT - 1])[:, 0].unbind(1)
        xx = xx + WHITENING_EPSILON
        y, yy, yz = y - xy / xx * x, (yy - xy * xy / xx).relu() + WHITENING_EPSILON, yz - xy * xz / xx
        z, zz = z - xz / xx * x - yz / yy * y, (zz - xz * xz / xx - yz * yz / yy).relu() + WHITENING_EPSILON
        return torch.stack([x, y, z], 1) * torch.stack([xx, yy, zz], 1).rsqrt()

    @cached_property
    def _blurred_density(self) -> Tensor:
        density = self.density[:, None, None].expand(-1, BLUR_LEVEL_COUNT, 1)
        return self.pyramid.blur_values(density, range(BLUR_LEVEL_COUNT))


@dataclass(frozen=True, eq=False)
class ColourStatistics:
    """A code is a colour minus the mean, in standard deviations along the principal axes. The first is tone."""

    mean: Tensor
    """(3,) display-referred colour."""
    colour_from_code: Tensor
    """(3, 3), which multiplies row vectors."""
    band_factors: Tensor
    """(levels, 3, 3) Cholesky factors, for row vectors, of the codes' covariance in each frequency band."""
    lut: Tensor
    """(3, LUT_SIZE, LUT_SIZE, LUT_SIZE), which maps normally distributed codes to the image's colour distribution."""

    @classmethod
    def from_style(cls, style: Style, width: int, device: torch.device) -> Self:
        """`width` is the width of the style image in cells."""
        pixels, alpha = (plane.astype(np.float64) for plane in style.resize_to_width(width, colour=True))
        colours, alpha = (pixels / alpha[..., None].clip(1e-3)).clip(0, 1), alpha + 1e-12
        mean = np.average(colours, (0, 1), alpha)
        variances, axes = np.linalg.eigh(_compute_covariance(colours - mean, alpha) + COVARIANCE_EPSILON * np.eye(3))
        axes = (axes * np.where(LUMA_WEIGHTS @ axes < 0, -1, 1) * np.sqrt(variances)).T[::-1]
        codes = (colours - mean) @ np.linalg.inv(axes)
        blurs = [codes, *(_blur_masked_image(codes, alpha, each) for each in BLUR_SIGMAS[:-1]), 0 * codes]
        bands = [
            np.linalg.cholesky(_compute_covariance(a - b, alpha) + COVARIANCE_EPSILON * np.eye(3)).T
            for a, b in pairwise(blurs)
        ]
        parts = mean, axes, np.stack(bands), _build_lut(_sample_palette(colours, alpha, codes[..., 0]), mean, axes)
        return cls(*(torch.tensor(part.copy(), dtype=torch.float32, device=device) for part in parts))

    def look_up_colours(self, codes: Tensor) -> Tensor:
        """Map (N, 3) `codes` to palette colours. Differentiable."""
        coordinates = codes.flip(1)[None, None, None] / LUT_RADIUS
        return F.grid_sample(self.lut[None], coordinates, padding_mode="border", align_corners=True)[0, :, 0, 0].T


def _compute_covariance(values: Float64Array, alpha: Float64Array) -> Float64Array:
    return np.asarray(np.einsum("hwi,hwj,hw->ij", values, values, alpha) / alpha.sum())


def _blur_masked_image(values: Float64Array, alpha: Float64Array, sigma: float) -> Float64Array:
    return gaussian_filter(values * alpha[..., None], (sigma, sigma, 0)) / gaussian_filter(alpha, sigma)[..., None]


def _sample_palette(colours: Float64Array, alpha: Float64Array, tone: Float64Array) -> Float64Array:
    """Return (PALETTE_SAMPLE_COUNT, 3) colours at evenly spaced quantiles of `tone`."""
    order = np.argsort(tone, axis=None, kind="stable")
    cumulative = np.cumsum(alpha.ravel()[order]) / alpha.sum()
    quantiles = (np.arange(PALETTE_SAMPLE_COUNT) + 0.5) / PALETTE_SAMPLE_COUNT
    return np.asarray(colours.reshape(-1, 3)[order[np.searchsorted(cumulative, quantiles)]])


def _build_lut(colours: Float64Array, mean: Float64Array, axes: Float64Array) -> Float64Array:
    """Optimal transport from a normal distribution to the colours, by Sinkhorn's iteration (Cuturi 2013)."""
    codes = np.linspace(-LUT_RADIUS, LUT_RADIUS, LUT_SIZE)[np.indices((LUT_SIZE,) * 3).reshape(3, -1).T]
    weights = np.exp(-0.5 * np.square(codes).sum(1))
    regularisation = SINKHORN_REGULARISATION * np.square(axes[0]).sum()
    costs = np.square((codes @ axes + mean)[:, None] - colours).sum(2) / regularisation
    affinity, scales = np.exp((costs.min(1, keepdims=True) - costs).clip(-200)), np.ones(len(colours))
    # einsum sums in one order, whatever threads the linear algebra library has.
    for _ in range(SINKHORN_ITERATIONS):
        scales = 1 / np.einsum("ij,i->j", affinity, weights / np.einsum("ij,j->i", affinity, scales))
        scales /= scales.max()
    plan = affinity * scales
    return np.asarray(np.einsum("ij,jc->ci", plan, colours) / plan.sum(1)).reshape(3, LUT_SIZE, LUT_SIZE, LUT_SIZE)
