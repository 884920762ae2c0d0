"""Random training styles for the colour network and the low-rank factors: strokes, discs, veins and clouds."""

import colorsys
import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, map_coordinates

from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style

SIDE = 256

type Plane = NDArray[np.float64]


def generate_style(rng: Generator) -> Style:
    """Colour a random pair of planes: one sets the tone, and the other blends between two colour ramps."""
    tone, hue_blend = GENERATORS[rng.integers(len(GENERATORS))](rng)
    tone = _standardise_plane(tone) + rng.uniform(0, 0.9) * _sample_noise(rng, 2, 60)
    tone += rng.uniform(0, 0.25) * _sample_noise(rng, 0.6, 20)
    hue_blend = _standardise_plane(hue_blend) + rng.uniform(0, 1.5) * _sample_noise(rng, 2, 40)
    level = 1 / (1 + np.exp(-rng.uniform(0.9, 2) * _standardise_plane(tone) + rng.normal(0, 0.6)))
    hue, hue_range, saturation = rng.random(), rng.normal(0, 0.2), rng.uniform(0.1, 1.1)
    lightness_range = rng.uniform(0, 0.3), rng.uniform(0.7, 1)
    base = _apply_ramp(level, hue, hue_range, saturation, lightness_range)
    shifted = _apply_ramp(level, hue + rng.normal(0, 0.2), hue_range, saturation, lightness_range)
    rgb = base + (shifted - base) / (1 + np.exp(rng.uniform(0, 2) - 2 * hue_blend))[..., None]
    rgb = gaussian_filter(rgb, (0.5, 0.5, 0)).clip(0, 1).astype(np.float32)
    return Style(rgb @ np.array(LUMA_WEIGHTS, np.float32), np.ones((SIDE, SIDE), np.float32), rgb)


def draw_strokes(rng: Generator) -> tuple[Plane, Plane]:
    """Draw strokes along a smooth direction field."""
    width = _sample_log_uniform(rng, 1.5, 9)
    angles = rng.uniform(0, math.pi) + rng.uniform(0.2, 1.2) * _sample_noise(rng, 3, 60)
    length, canvas = width * _sample_log_uniform(rng, 1.5, 9), Image.new("RGB", (2 * SIDE,) * 2, (128, 128, 0))
    draw = ImageDraw.Draw(canvas)
    for x, y, size, tone, hue_blend in rng.random((min(int(2.5 * SIDE**2 / width / length), 9000), 5)).tolist():
        half_vector = np.exp(1j * angles[int(y * SIDE), int(x * SIDE)]) * length * (0.5 + size)
        ends = [2 * SIDE * complex(x, y) + side * half_vector for side in (-1, 1)]
        colour = int(255 * tone), int(255 * hue_blend), 0
        draw.line([(end.real, end.imag) for end in ends], colour, round(2 * width * (0.5 + size)))
    tone, hue_blend, _ = np.moveaxis(np.asarray(canvas.reduce(2), float), 2, 0)
    return tone, hue_blend


def draw_discs(rng: Generator) -> tuple[Plane, Plane]:
    """Draw shaded or ringed discs with drop shadows."""
    min_radius = _sample_log_uniform(rng, 3, 14)
    ring_count, light_angle = rng.choice([0, 0, 0.8, 1.6]), rng.uniform(0, math.tau)
    tone, hue_blend, tone_deviation = np.zeros((SIDE, SIDE)), np.zeros((SIDE, SIDE)), rng.uniform(0, 0.4)
    radii = min_radius * (1 + rng.pareto(2.5, int(0.6 * (SIDE / min_radius) ** 2))).clip(max=4)
    for radius, (x, y) in zip(radii, rng.uniform(0, SIDE, (len(radii), 2)), strict=True):
        box = tuple(
            slice(max(int(centre - 1.4 * radius), 0), min(int(centre + 1.4 * radius) + 1, SIDE)) for centre in (y, x)
        )
        rows, columns = np.ogrid[box]
        position = (columns - x + 1j * (rows - y)) * np.exp(1j * light_angle) / radius
        inside = ((1 - np.abs(position)) * radius + 0.5).clip(0, 1)
        shade = 0.6 + 0.3 * position.real + 0.3 * np.cos(math.tau * ring_count * (1 - np.abs(position)))
        shade += tone_deviation * rng.normal()
        tone[box] *= 1 - 0.5 * ((1.4 - np.abs(position)) / 0.4).clip(0, 1) ** 2
        tone[box] += inside * (shade - tone[box])
        hue_blend[box] += inside * (rng.normal() - hue_blend[box])
    return tone, hue_blend


def draw_veins(rng: Generator) -> tuple[Plane, Plane]:
    """Draw ridges, valleys or stripes in stretched, domain-warped noise."""
    field = _warp_plane(rng, _sample_noise(rng, rng.uniform(1.8, 3), _sample_log_uniform(rng, 12, 60)))
    if rng.random() < 0.5:
        folded = np.sin(field * _sample_log_uniform(rng, 1, 6))
    else:
        folded = np.exp(-rng.uniform(1, 4) * np.abs(field))
    return rng.choice([-1, 1]) * folded + rng.uniform(0, 0.4) * field, field


def draw_clouds(rng: Generator) -> tuple[Plane, Plane]:
    """Draw a side-lit noise height field, or its quantised levels."""
    wavelengths = _sample_log_uniform(rng, 6, 16) * 2.0 ** np.arange(3)
    field = sum(np.abs(_sample_noise(rng, 3, wavelength)) * wavelength for wavelength in wavelengths)
    field = _standardise_plane(_warp_plane(rng, field))
    is_lit = rng.random() < 0.7
    tone = _standardise_plane(np.gradient(field, axis=rng.integers(2))) if is_lit else np.round(1.5 * field)
    return tone + rng.uniform(0, 1) * field, _sample_noise(rng, 2, 20)


GENERATORS: tuple[Callable[[Generator], tuple[Plane, Plane]], ...] = (draw_strokes, draw_discs, draw_veins, draw_clouds)


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _standardise_plane(plane: Plane) -> Plane:
    return (plane - plane.mean()) / plane.std()


def _sample_noise(rng: Generator, exponent: float, cutoff_wavelength: float) -> Plane:
    """Return noise whose amplitude falls as frequency ** -`exponent` below `cutoff_wavelength` (in pixels)."""
    frequency = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE))
    amplitude = (1 + (frequency * cutoff_wavelength) ** 2) ** (-exponent / 2)
    spectrum = np.fft.rfft2(rng.normal(size=(SIDE, SIDE))) * amplitude
    return _standardise_plane(np.fft.irfft2(spectrum))


def _warp_plane(rng: Generator, plane: Plane) -> Plane:
    coordinates = np.indices(plane.shape) * rng.permutation([1, rng.uniform(0.35, 1)])[:, None, None]
    offsets = rng.uniform(0, 7) * np.stack([_sample_noise(rng, 4, 70) for _ in coordinates])
    return map_coordinates(plane, coordinates + offsets, mode="grid-wrap")


def _apply_ramp(
    level: Plane, hue: float, hue_range: float, saturation: float, lightness_range: tuple[float, float]
) -> Plane:
    steps = np.linspace(0, 1, 6)
    hues, lightnesses = hue + hue_range * steps, np.interp(steps, (0, 1), lightness_range)
    stops = [colorsys.hls_to_rgb(*pair, min(saturation, 1)) for pair in zip(hues, lightnesses, strict=True)]
    return np.dstack([np.interp(level, steps, channel) for channel in np.transpose(stops)])
