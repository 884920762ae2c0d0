"""The colour network, which colours a density field in any style in one pass. After SKPN (Guo et al. 2021).

It predicts patterns from local density features, and matches them to the style's colour statistics. Unlike SKPN, it
predicts no kernels from the style, its density-weighted normalisation is local, and it uses VGG only in training.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vfx_stylize.caches.tensor_file import TensorFileError, read_arrays, write_arrays
from vfx_stylize.errors import StyleError
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.kernels.threads import parallel_map
from vfx_stylize.methods.colour_features import (
    BLUR_LEVEL_COUNT,
    SCALAR_FEATURE_COUNT,
    VECTOR_FEATURE_COUNT,
    ColourStatistics,
    DensityFeatures,
)
from vfx_stylize.sources.style_image import Style

COLOUR_WEIGHTS_PATH = Path(__file__).with_name("colour.safetensors")
COLOUR_WEIGHTS_FORMAT = "vfx-stylize colour network 1"
"""Ends with the version. Increment it when the architecture or the input features change."""
FOURIER_FEATURE_COUNT, HIDDEN_SIZE = 32, 32
CHUNK_SIZE = 16384
MAX_LOG_BAND_WEIGHT = 3.0
"""Without this limit, a density spike would dominate the local statistics."""
GAMUT_MARGIN = 0.1
"""How far a channel may overshoot 0..1 before clamping, so that one saturated channel does not limit the others."""
LOG_OPTICAL_DEPTH_RANGE = (-4.5, -1.0)
"""The logarithm of a cell's optical depth is clamped to this range."""
EXTRAPOLATION_CELLS = 4
"""Colour is extrapolated this many cells into empty space, so that interpolating it leaves no fringe."""


@dataclass(frozen=True, eq=False)
class RandomProjection:
    """The part of the Fourier features that depends on the seed."""

    rotation: Tensor
    """(3, 3)."""
    phases: Tensor
    """(FOURIER_FEATURE_COUNT,)."""

    @classmethod
    def from_rng(cls, rng: np.random.Generator, device: torch.device) -> Self:
        parts = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.uniform(0, math.tau, FOURIER_FEATURE_COUNT)
        return cls(*(torch.tensor(part, dtype=torch.float32, device=device) for part in parts))


@dataclass(frozen=True, eq=False)
class PatternBands:
    """The network's output on N cells, which is independent of the style."""

    density_features: DensityFeatures
    bands: Tensor
    """(N, levels, 3) from fine to coarse, each with a local mean of 0 and a local deviation of about 1."""
    gains: Tensor
    """(N, 2 * levels + 2), which compensate for the contrast lost by integration along view rays."""

    def compute_colours(self, statistics: ColourStatistics) -> tuple[Tensor, Tensor]:
        """Return (N, 3) display colours, and the palette colours before the contrast boost."""
        log_weights, boosts, contrast, brightness = self.gains.split([BLUR_LEVEL_COUNT, BLUR_LEVEL_COUNT, 1, 1], 1)
        band_weights = log_weights.clamp_max(MAX_LOG_BAND_WEIGHT).exp(), boosts
        codes, detail = (
            (self.bands * weights[..., None]).flatten(1) @ statistics.band_factors.flatten(0, 1)
            for weights in band_weights
        )
        base = statistics.look_up_colours(self.density_features.whiten_values(codes))
        offset = (detail + F.pad(brightness, (0, 2))) @ statistics.colour_from_code + contrast * (
            base - statistics.mean
        )
        # Scaling the whole offset keeps its hue, whereas clipping each channel would desaturate it.
        headroom = torch.where(offset > 0, 1 - base, base) + GAMUT_MARGIN
        return (base + offset * ((offset / headroom).square().sum(1, keepdim=True) + 1).rsqrt()).clamp(0, 1), base


class ColourNetwork(nn.Module):
    """Fourier features of local density descriptors move with the density; those of position would not."""

    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.ones(FOURIER_FEATURE_COUNT))
        self.waves = nn.Linear(SCALAR_FEATURE_COUNT + 3 * VECTOR_FEATURE_COUNT, FOURIER_FEATURE_COUNT, bias=False)
        self.first = nn.Linear(SCALAR_FEATURE_COUNT + 1 + FOURIER_FEATURE_COUNT, HIDDEN_SIZE)
        self.second = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.bands = nn.Linear(HIDDEN_SIZE + FOURIER_FEATURE_COUNT, 3 * BLUR_LEVEL_COUNT, bias=False)
        self.gains = nn.Sequential(
            nn.Linear(SCALAR_FEATURE_COUNT + 1, 16), nn.SiLU(), nn.Linear(16, 2 * BLUR_LEVEL_COUNT + 2)
        )

    def forward(self, features: DensityFeatures, extinction: float, projection: RandomProjection) -> PatternBands:
        depth = (features.log_thickness + math.log(extinction)).clamp(*LOG_OPTICAL_DEPTH_RANGE)[:, None] + 2

        def evaluate_chunk(rows: slice) -> tuple[Tensor, Tensor]:
            scalars, vectors = features.scalars[rows], features.vectors[rows] @ projection.rotation
            angles = self.waves(torch.cat([scalars, vectors.flatten(1)], 1))
            fourier = torch.addcmul(projection.phases, angles, self.frequencies).sin()
            invariants = torch.cat([scalars, depth[rows]], 1)
            hidden = F.silu(self.first(torch.cat([invariants, fourier], 1)))
            return self.bands(torch.cat([hidden + F.silu(self.second(hidden)), fourier], 1)), self.gains(invariants)

        chunks = [slice(start, start + CHUNK_SIZE) for start in range(0, len(depth), CHUNK_SIZE)]
        parts = (
            map(evaluate_chunk, chunks)
            if torch.is_grad_enabled()
            else parallel_map(evaluate_chunk, chunks, depth.device)
        )
        bands, gains = map(torch.cat, zip(*parts, strict=True))
        return PatternBands(features, features.normalise_bands(bands.view(-1, BLUR_LEVEL_COUNT, 3)), gains)


def write_colour_network(path: Path, network: ColourNetwork) -> None:
    arrays = {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}
    write_arrays(path, arrays, {"format": COLOUR_WEIGHTS_FORMAT})


def load_colour_network(path: Path, device: torch.device) -> ColourNetwork:
    remedy = "Reinstall vfx-stylize"
    try:
        arrays, metadata = read_arrays(path)
    except TensorFileError as error:
        raise StyleError(path, "the colour network is missing or damaged", remedy) from error
    if metadata.get("format") != COLOUR_WEIGHTS_FORMAT:
        raise StyleError(path, f"its format is {metadata.get('format')!r}; expected {COLOUR_WEIGHTS_FORMAT!r}", remedy)
    # On the meta device, initialisation does not advance the caller's random number generator.
    with torch.device("meta"):
        network = ColourNetwork()
    network.load_state_dict({name: torch.tensor(array, device=device) for name, array in arrays.items()}, assign=True)
    return network


def create_colouriser(
    style: Style, *, style_size: float, extinction: float, seed: int, device: torch.device
) -> Callable[[DensityField], Tensor]:
    """Return a function from a field to (M, 3) display colours on its cells. Frames are coloured independently."""
    network = load_colour_network(COLOUR_WEIGHTS_PATH, device)
    projection = RandomProjection.from_rng(np.random.default_rng(seed), device)
    statistics_by_width: dict[int, ColourStatistics] = {}

    @torch.no_grad()
    def colourise(field: DensityField) -> Tensor:
        if (width := round(style_size / field.cells.cell_size)) not in statistics_by_width:
            statistics_by_width[width] = ColourStatistics.from_style(style, width, device)
        statistics = statistics_by_width[width]
        if not (field.density > 0).any():
            return statistics.mean.repeat(len(field.cells), 1)
        features = DensityFeatures.from_frame(field)
        colours, _ = network(features, extinction, projection).compute_colours(statistics)
        samples = field.cells.sample_grid(features.cells.to_grid(F.pad(colours, (0, 1), value=1)))
        blurred = smooth_values(samples, field.cells, EXTRAPOLATION_CELLS)
        extrapolated = (blurred[:, :3] + 1e-6 * statistics.mean) / (blurred[:, 3:] + 1e-6)
        return torch.where(samples[:, 3:] > 0.5, samples[:, :3], extrapolated).clamp(0, 1)

    return colourise
