"""A style image as a height map, and the positions on it from which decals are cropped."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from vfx_stylize.sources.style_image import Style

DECAL_RADIUS_FRACTION = 0.1
"""A decal's radius as a fraction of the style's width. Lengths in this package are in decal radii."""
RADIUS_PIXELS = 26
HIGH_PASS_SIGMA, CONTRAST_SIGMA = 0.16, 0.6
"""Tones that vary more slowly than the first are dropped, and contrast is half equalised over the second."""
LOW_PASS_SIGMA_CELLS = 0.35
MIN_DEVIATION = 0.01
"""Tones with a lower standard deviation are noise, and are not amplified to full relief."""
MOTIF_COUNT = 12
MIN_SCORE_FRACTION = 0.35
TILE_PIXELS = 72


@dataclass(frozen=True, eq=False)
class MotifAtlas:
    heights: NDArray[np.float32]
    """(H, W) with mean 0 and a standard deviation near 1. A decal's radius is `RADIUS_PIXELS`."""
    centres: NDArray[np.float64]
    """(N, 2) rows and columns, the best first."""
    mean_colour: NDArray[np.float32]
    """(3,) display values."""
    colour_offsets: NDArray[np.float32]
    """(3, H, W) display values less `mean_colour`. They are 0 where the style is transparent."""

    @classmethod
    def from_style(cls, style: Style, cell_size: float) -> Self:
        """`cell_size` is in decal radii. Finer detail than that would alias."""
        pixels, alpha = style.resize_to_width(round(RADIUS_PIXELS / DECAL_RADIUS_FRACTION))

        def blur_opaque(premultiplied: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
            values, weights = (ndimage.gaussian_filter(each, sigma * RADIUS_PIXELS) for each in (premultiplied, alpha))
            return np.asarray(values / weights.clip(1e-6), np.float32)

        grey = pixels[..., 0]
        detail = (blur_opaque(grey, LOW_PASS_SIGMA_CELLS * cell_size) - blur_opaque(grey, HIGH_PASS_SIGMA)) * alpha
        variance = (blur_opaque(detail**2, CONTRAST_SIGMA) + (detail**2).sum() / alpha.sum()) / 2
        heights = np.asarray(detail / np.sqrt(variance).clip(MIN_DEVIATION), np.float32)
        rgb, _ = style.resize_to_width(round(RADIUS_PIXELS / DECAL_RADIUS_FRACTION), colour=True)
        mean_colour = rgb.sum(axis=(0, 1)) / alpha.sum()
        offsets = np.moveaxis(rgb - mean_colour * alpha[..., None], 2, 0)
        offsets = ndimage.gaussian_filter(offsets, LOW_PASS_SIGMA_CELLS * cell_size * RADIUS_PIXELS, axes=(1, 2))
        return cls(heights, _find_motif_centres(heights, alpha), mean_colour, offsets)

    @classmethod
    def create_tiles(cls, count: int) -> Self:
        """Return a flat atlas of `count` square tiles in one column, with a motif at the centre of each."""
        heights = np.zeros((count * TILE_PIXELS, TILE_PIXELS), np.float32)
        centres = np.column_stack([np.arange(count) + 0.5, np.full(count, 0.5)]) * TILE_PIXELS
        return cls(heights, centres, np.zeros(3, np.float32), np.stack([heights] * 3))

    def crop_tiles(self, count: int) -> Self:
        """Return the best `count` motifs as in `create_tiles`. With too few, they repeat."""
        planes = np.concatenate([self.heights[None], self.colour_offsets])
        padded = np.pad(planes, [(0, 0), (TILE_PIXELS // 2,) * 2, (TILE_PIXELS // 2,) * 2], "reflect")
        corners = np.resize(self.centres, (count, 2)).astype(int)
        tiles = np.hstack([padded[:, y : y + TILE_PIXELS, x : x + TILE_PIXELS] for y, x in corners])
        return replace(
            self.create_tiles(count), heights=tiles[0], mean_colour=self.mean_colour, colour_offsets=tiles[1:]
        )


def _find_motif_centres(heights: NDArray[np.float32], alpha: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the positions around which edges are most nearly concentric or radial: those of self-contained motifs."""
    row_slopes, column_slopes = np.gradient(ndimage.gaussian_filter(heights, 1.5))
    # Squaring a complex slope doubles its angle, so opposite slopes add up.
    orientations = np.pad((column_slopes + 1j * row_slopes) ** 2, RADIUS_PIXELS)
    rows, columns = np.meshgrid(*(np.fft.fftfreq(count, 1 / count) for count in orientations.shape), indexing="ij")
    radii = np.hypot(rows, columns)
    template = (radii < 0.85 * RADIUS_PIXELS) * np.exp(-2j * np.arctan2(rows, columns)) / np.sqrt(radii.clip(4))
    scores = np.abs(fft.ifft2(fft.fft2(orientations) * fft.fft2(template)).real)
    coverage = ndimage.uniform_filter(alpha, 2 * RADIUS_PIXELS, mode="constant")
    scores = scores[RADIUS_PIXELS:-RADIUS_PIXELS, RADIUS_PIXELS:-RADIUS_PIXELS] * coverage**8
    is_peak = (scores == ndimage.maximum_filter(scores, RADIUS_PIXELS)) & (scores >= MIN_SCORE_FRACTION * scores.max())
    order = np.argsort(-scores[is_peak], stable=True)
    centres = np.argwhere(is_peak)[order[:MOTIF_COUNT]]
    return np.asarray(centres, np.float64)
