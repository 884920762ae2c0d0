"""Deterministic procedural styles, in which white is high density.

Each `draw_` function's docstring is the description that users see.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

IMAGE_SIZE = 512
PALETTES = {
    "swirls": ("061238", "12479e", "2fa6c9", "ffe27a"),
    "strokes": ("2b0a3d", "b3246b", "ff8a3c", "fff0c2"),
    "cells": ("04261f", "0f7d5a", "9bd14b", "fbffd6"),
    "flames": ("1c0000", "b81c00", "ff9d00", "fff7c4"),
    "billows": ("231942", "5e548e", "e58fb1", "fff1dc"),
    "facets": ("0b1d3a", "7a3fd1", "35d0d6", "ffffff"),
    "petals": ("12301c", "a3123f", "ff7fa6", "fff3ee"),
}
"""Each style's colour stops, from dark to light."""

type Float64Array = NDArray[np.float64]
type ImageArray = NDArray[np.float32]
type MotifFunction = Callable[[Float64Array, Float64Array], tuple[Float64Array, Float64Array]]
"""Maps (x, y), with y up and motif radius 1, to the tone and the signed distance to the edge (positive inside)."""


class _Canvas:
    def __init__(self, seed: int, tone: float) -> None:
        self.rng = np.random.default_rng(seed)
        self.pixels = np.full((IMAGE_SIZE, IMAGE_SIZE), tone)

    def sample_jittered_grid(self, spacing: float) -> Float64Array:
        """Return (N, 2) pixel positions (column, row) on a jittered grid that overlaps the edges, in random order."""
        coordinates = np.arange(-spacing / 2, IMAGE_SIZE + spacing, spacing)
        points = np.stack(np.meshgrid(coordinates, coordinates), -1)
        points[::2, :, 0] += spacing / 2
        jitter = self.rng.uniform(-0.3, 0.3, (coordinates.size**2, 2)) * spacing
        return np.asarray(self.rng.permutation(points.reshape(-1, 2) + jitter))

    def draw_motif(
        self, motif: MotifFunction, centre: Float64Array, radius: float, angle: float = 0, gain: float = 1
    ) -> None:
        """Composite a motif over the canvas, with a soft drop shadow."""
        low, high = (np.clip(centre + side * 1.3 * radius, 0, IMAGE_SIZE).astype(int) for side in (-1, 1))
        rows, columns = np.mgrid[low[1] : high[1], low[0] : high[0]]
        position = (columns - centre[0] + 1j * (centre[1] - rows)) * np.exp(-1j * angle) / radius
        tone, inside = motif(position.real, position.imag)
        region = self.pixels[low[1] : high[1], low[0] : high[0]]
        region *= 1 - 0.7 * np.clip(1 + inside * radius / min(10, 0.3 * radius), 0, 1) ** 2
        region += (gain * tone - region) * np.clip(inside * radius + 0.5, 0, 1)

    def to_image(self, contrast: float) -> ImageArray:
        """Centre the tones on 0.5 and scale them by `contrast`. High contrast drives the density to black and white."""
        pixels = self.pixels.clip(0, 1)
        return np.asarray(0.5 + contrast * (pixels - pixels.mean()), np.float32)


def draw_swirls() -> ImageArray:
    """Overlapping spirals."""

    def evaluate_spiral(x: Float64Array, y: Float64Array) -> tuple[Float64Array, Float64Array]:
        radius, turn = np.hypot(x, y), np.arctan2(y, x) / (2 * np.pi) % 1
        arm = (0.5 + 0.5 * np.cos(2 * np.pi * (2.6 * radius - turn - 0.3))) ** 1.5
        return 0.22 + 0.78 * arm, (1.6 + turn) / 2.6 - radius

    canvas = _Canvas(1, 0.2)
    for spacing, radii in ((70, (40, 48)), (88, (52, 62))):
        for centre in canvas.sample_jittered_grid(spacing):
            canvas.draw_motif(evaluate_spiral, centre, canvas.rng.uniform(*radii), canvas.rng.uniform(0, 7))
    return canvas.to_image(0.36)


def draw_strokes() -> ImageArray:
    """Short brush strokes that follow a gentle current."""

    def evaluate_stroke(x: Float64Array, y: Float64Array) -> tuple[Float64Array, Float64Array]:
        y = y - 0.18 * x**2
        width = 0.2 * np.sqrt(np.clip(1 - x**2, 0, 1)) * (1 - 0.35 * x)
        return (0.8 - 0.2 * x) * (1 + 0.08 * np.sin(45 * y)), np.minimum(width - np.abs(y), 1 - np.abs(x))

    canvas = _Canvas(2, 0.3)
    for centre in canvas.sample_jittered_grid(15):
        angle = 0.9 + 0.6 * np.sin(centre[0] / 95) + 0.5 * np.cos(centre[1] / 80) + canvas.rng.normal(0, 0.08)
        canvas.draw_motif(evaluate_stroke, centre, canvas.rng.uniform(30, 46), angle, canvas.rng.uniform(0.5, 1.1))
    return canvas.to_image(0.5)


def draw_flames() -> ImageArray:
    """Pointed tongues that lick upward."""

    def build_flame(side: float) -> MotifFunction:
        def evaluate_flame(x: Float64Array, y: Float64Array) -> tuple[Float64Array, Float64Array]:
            height = np.clip((y + 1) / 2, 0, 1)
            width = 0.95 * np.sqrt(height) * (1 - height) ** 1.5
            inside = np.minimum(width - np.abs(x - side * 0.2 * height * np.sin(7 * height)), 1 - np.abs(y))
            return (0.3 + 0.7 * np.exp(-9 * np.abs(inside))) * (0.6 + 0.6 * height), inside

        return evaluate_flame

    canvas = _Canvas(3, 0.2)
    for centre in sorted(canvas.sample_jittered_grid(33), key=lambda centre: centre[1]):
        motif = build_flame(canvas.rng.choice([-1.0, 1.0]))
        canvas.draw_motif(motif, centre, canvas.rng.uniform(48, 74), canvas.rng.normal(0, 0.18))
    return canvas.to_image(0.4)


def draw_billows() -> ImageArray:
    """Cauliflower clouds, lit from above."""

    def evaluate_puff(x: Float64Array, y: Float64Array) -> tuple[Float64Array, Float64Array]:
        radius = np.hypot(x, y)
        return 0.5 + 0.42 * y - 0.12 * x + 0.12 * np.sqrt(np.clip(1 - radius**2, 0, 1)), 1 - radius

    canvas = _Canvas(4, 0.2)
    for centre in sorted(canvas.sample_jittered_grid(80), key=lambda centre: centre[1]):
        radius = canvas.rng.uniform(42, 56)
        for angle in canvas.rng.permutation(np.linspace(0, np.pi, 5)) + canvas.rng.normal(0, 0.15, 5):
            lobe_centre = centre + 0.85 * radius * np.array([np.cos(angle), -np.sin(angle)])
            canvas.draw_motif(evaluate_puff, lobe_centre, radius * canvas.rng.uniform(0.4, 0.62))
        canvas.draw_motif(evaluate_puff, centre + np.array([0, 0.25 * radius]), 0.8 * radius, gain=0.9)
    return canvas.to_image(0.5)


def draw_petals() -> ImageArray:
    """Daisies with long petals."""

    def evaluate_flower(x: Float64Array, y: Float64Array) -> tuple[Float64Array, Float64Array]:
        radius, lobe = np.hypot(x, y), np.abs(np.sin(7 * np.arctan2(y, x)))
        petal = 0.6 + 0.35 * radius - 0.75 * (1 - lobe) ** 2 * np.clip(3 * radius, 0, 1)
        return np.where(radius < 0.17, 0.05, petal), 0.82 + 0.18 * lobe - radius

    canvas = _Canvas(5, 0.15)
    for spacing in (80, 112):
        for centre in canvas.sample_jittered_grid(spacing):
            canvas.draw_motif(evaluate_flower, centre, canvas.rng.uniform(58, 72), canvas.rng.uniform(0, 7))
    return canvas.to_image(0.33)


def draw_cells() -> ImageArray:
    """Bright walls round dark rooms, as in foam."""
    from scipy.spatial import KDTree

    canvas = _Canvas(6, 0)
    pixels: Float64Array = np.indices((IMAGE_SIZE, IMAGE_SIZE), np.float64).T
    distances = np.asarray(KDTree(canvas.sample_jittered_grid(42)).query(pixels, 4)[0])
    # A soft minimum over the other seeds rounds each cell's corners.
    edge_distance = -4 * np.log(np.exp((distances[..., :1] - distances[..., 1:]) / 4).sum(-1))
    canvas.pixels = 0.14 + 0.3 * np.exp(-edge_distance.clip(0) / 14) + 0.5 * np.clip((5 - edge_distance) / 3, 0, 1)
    return canvas.to_image(0.5)


def draw_facets() -> ImageArray:
    """Flat shards with cracks between them."""
    from scipy.ndimage import grey_dilation, grey_erosion
    from scipy.spatial import Delaunay

    canvas = _Canvas(7, 0)
    mesh = Delaunay(canvas.sample_jittered_grid(62) * 1.1 - 25)
    pixels = np.indices((2 * IMAGE_SIZE, 2 * IMAGE_SIZE)).T / 2
    triangle_indices = mesh.find_simplex(pixels)
    tones = canvas.rng.uniform(0.5, 0.85, len(mesh.simplices))
    gradients = canvas.rng.normal(0, 0.003, (len(mesh.simplices), 2))
    offsets = pixels - mesh.points[mesh.simplices].mean(1)[triangle_indices]
    supersampled = tones[triangle_indices] + (offsets * gradients[triangle_indices]).sum(-1)
    cracks = grey_dilation(triangle_indices, 15) != grey_erosion(triangle_indices, 15)
    canvas.pixels = np.where(cracks, 0.1, supersampled).reshape(IMAGE_SIZE, 2, IMAGE_SIZE, 2).mean((1, 3))
    return canvas.to_image(0.45)


BUILTIN_STYLES: dict[str, Callable[[], ImageArray]] = {
    draw.__name__.removeprefix("draw_"): cache(draw)
    for draw in (draw_swirls, draw_strokes, draw_cells, draw_flames, draw_billows, draw_facets, draw_petals)
}


def apply_palette(name: str, grey: ImageArray) -> ImageArray:
    """Map `grey` to (H, W, 3) colours with the palette of built-in style `name`."""
    stops = np.array([list(bytes.fromhex(stop)) for stop in PALETTES[name]]) / 255
    levels = np.linspace(np.quantile(grey, 0.02), np.quantile(grey, 0.98), len(stops))
    return np.dstack([np.interp(grey, levels, channel) for channel in stops.T]).astype(np.float32)
