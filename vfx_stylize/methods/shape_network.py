"""The shape network, which maps a density field to an edit in one pass. After ENST (Aurand et al. 2022).

Unlike ENST, it is a U-net on sparse nodes, and only a small head runs at full resolution. The head reads interpolated
features at each cell, so it produces sharp sheets at any resolution, without stride artefacts.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.deform import deform_density
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.kernels.network import FEATURE_CHANNELS, sample_features
from vfx_stylize.kernels.threads import parallel_map
from vfx_stylize.losses.feature_network import select_fastest_dtype
from vfx_stylize.methods.network_layers import (
    NetworkSpace,
    NodePyramid,
    PyramidLevel,
    blur_features,
    convolve_features,
    downsample_features,
    upsample_features,
)

CHANNEL_MULTIPLIERS = (1.0, 1.5, 2.0, 2.0)
"""Each level's channel count, as a multiple of the network's width."""
ENCODER_BLOCK_COUNTS, DECODER_BLOCK_COUNTS = (0, 2, 2, 1), (0, 2, 2, 0)
HEAD_FEATURE_COUNT, HEAD_HIDDEN_SIZE = FEATURE_CHANNELS - 4, 16
"""The learnt features that the head reads for each cell, and the width of its hidden layer."""
LOG_DENSITY_SCALE = 0.1
"""Above this fraction of the typical density, the network's input is logarithmic in density."""
MEAN_SUBTRACTION_WEIGHT, CONTRAST_EPSILON = 0.9, 0.03
"""The fraction of the local mean that a block subtracts, and the contrast below which it stops normalising."""
DISPLACEMENT_SCALE = 0.3
"""Scales the displacement's outputs, so that they learn no faster than the gain's."""
HEAD_CHUNK_SIZE = {"cpu": 1 << 15, "cuda": 1 << 23}


class HeadOutput(NamedTuple):
    """Values on M cells."""

    displacement: Tensor
    """(M, 3) in cells."""
    log_gain: Tensor
    preactivations: Tensor
    """(4, M) the outputs before they are bounded. Far from zero, their gradients vanish."""


class _Convolution(nn.Module):
    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.zeros(output_channels, 27 * input_channels)),
            nn.Parameter(torch.zeros(output_channels)),
        )

    def forward(self, features: Tensor, level: PyramidLevel) -> Tensor:
        return (convolve_features(features, self.weight, level) + self.bias.to(features)) * level.gate.to(features)


class ShapeNetwork(nn.Module):
    def __init__(self, width: int, max_gain: float) -> None:
        super().__init__()
        self.max_log_gain = math.log(max_gain)
        widths = [round(width * multiplier) for multiplier in CHANNEL_MULTIPLIERS]
        self.stem = _Convolution(4, widths[0])
        self.down, self.up = (
            nn.ModuleList(
                nn.ModuleList(_Convolution(each, each) for _ in range(count))
                for each, count in zip(widths, counts, strict=True)
            )
            for counts in (ENCODER_BLOCK_COUNTS, DECODER_BLOCK_COUNTS)
        )
        pairs = list(pairwise(widths))
        self.widen = nn.ParameterList(torch.zeros(coarse, fine) for fine, coarse in pairs)
        self.narrow = nn.ParameterList(torch.zeros(fine, coarse) for fine, coarse in pairs)
        self.last = _Convolution(widths[0], 3 + HEAD_FEATURE_COUNT)
        input_size = HEAD_FEATURE_COUNT + 2
        shapes = (HEAD_HIDDEN_SIZE, input_size), (HEAD_HIDDEN_SIZE,), (1, HEAD_HIDDEN_SIZE + input_size), (1,)
        self.head_weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def initialise_weights(self, rng: np.random.Generator) -> None:
        """Draw each matrix from a normal distribution with a variance of 1 / fan-in."""
        for weight in self.state_dict().values():
            if weight.ndim == 2:
                weight.copy_(torch.from_numpy(rng.normal(0, weight.shape[1] ** -0.5, tuple(weight.shape))))

    def compute_features(self, pyramid: NodePyramid) -> Grid:
        """Return the head's input: 3 displacement channels, `HEAD_FEATURE_COUNT` features, and the occupancy."""
        (finest, *_), (density, occupancy) = pyramid.levels, pyramid.input_features.T
        log_density = _compress_density(density)[:, None] * finest.gate
        mean = blur_features(log_density, finest)
        bands = [log_density - 0.7 * mean, 4 * (log_density - mean)]
        inputs = torch.cat([*bands, density[:, None].clamp_max(4), occupancy[:, None] / 2], 1)
        x, skips = self.stem((inputs * finest.gate).to(select_fastest_dtype(inputs.device)), finest), []
        for depth, level in enumerate(pyramid.levels):
            if depth:
                skips.append(x)
                x = downsample_features(F.silu(x), pyramid.level_mappings[depth - 1])
                x = F.linear(x, self.widen[depth - 1].to(x)) * level.gate.to(x)
            x = _apply_residual_blocks(x, self.down[depth], level)
        for depth, level in reversed(list(enumerate(pyramid.levels[:-1]))):
            upsampled = upsample_features(F.linear(x, self.narrow[depth].to(x)), pyramid.level_mappings[depth])
            x = _apply_residual_blocks(skips.pop().addcmul(upsampled, level.gate.to(x)), self.up[depth], level)
        x = torch.cat([self.last(F.silu(x), finest).float(), occupancy[:, None] * finest.gate], 1)
        # Without the blur, the gradient is discontinuous at every node, which shows as a grid in axis-aligned views.
        return finest.nodes.to_grid(blur_features(x, finest)[: len(finest.nodes)])

    def apply_head(
        self,
        features: Grid,
        field: DensityField,
        space: NetworkSpace,
        max_displacement: float,
        rows: slice = slice(None),
    ) -> HeadOutput:
        """Evaluate the head on the cells in `rows`. `max_displacement` is in world units.

        The displacement fades at the outline, so no density leaves the cells of `field`.
        """
        positions = field.cells.positions[rows]
        samples = sample_features(features, positions, field.cells.world_from_index)
        # With channels first, each operation is vectorised over cells, which is several times faster.
        direction, learnt, occupancy = samples.T.contiguous().split([3, HEAD_FEATURE_COUNT, 1])
        direction, occupancy = direction * DISPLACEMENT_SCALE, occupancy.detach()
        scale = torch.tanh(10 * occupancy.square()) * max_displacement * (1 + direction.square().sum(0)).rsqrt()
        cells_from_network = F.pad(direction.new_tensor(space.axes @ field.cells.index_from_world_vectors), (0, 1))
        displacement = (direction * scale).T @ cells_from_network
        displaced = deform_density(field.grid, positions, displacement)
        # With the displaced density as an input, the gain can cancel the source's fine detail.
        inputs = torch.cat([learnt, 2 * _compress_density(displaced / space.typical_density)[None] - 2, occupancy])
        inner, inner_bias, outer, outer_bias = self.head_weights
        hidden = torch.addmm(inner_bias[:, None], inner, inputs).relu_()
        logit = outer[:, :HEAD_HIDDEN_SIZE] @ hidden + outer[:, HEAD_HIDDEN_SIZE:] @ inputs + outer_bias
        log_gain = self.max_log_gain * (3 * torch.sigmoid(logit + math.log(2)) - 2) * torch.tanh(12 * occupancy)
        return HeadOutput(displacement[:, :3], log_gain[0], torch.cat([direction, logit / 2]))

    @torch.no_grad()
    def predict_edit(self, field: DensityField, space: NetworkSpace, max_displacement: float) -> Tensor:
        """Return an edit's (M, 4) values on the cells of `field`."""
        cells, device = field.cells, field.density.device
        values = cells.positions.new_zeros(len(cells), 4)
        if not field.density.any():
            return values
        features, chunk_size = self.compute_features(NodePyramid.from_frame(field, space)), HEAD_CHUNK_SIZE[device.type]
        world_from_cells = values.new_tensor(cells.world_from_voxel[:3, :3].T)
        _ = field.grid  # Fill the cached property before the threads read it.

        def process_chunk(start: int) -> None:
            output = self.apply_head(features, field, space, max_displacement, rows := slice(start, start + chunk_size))
            values[rows, :3], values[rows, 3] = output.displacement @ world_from_cells, output.log_gain

        parallel_map(process_chunk, range(0, len(cells), chunk_size), device)
        return values


def _compress_density(density: Tensor) -> Tensor:
    return torch.log1p(density / LOG_DENSITY_SCALE) / 2


def _apply_residual_blocks(x: Tensor, blocks: nn.Module, level: PyramidLevel) -> Tensor:
    """Each block normalises local contrast, so that it still has an input signal where the density is smooth."""
    for convolution in blocks.children():
        detail = x - MEAN_SUBTRACTION_WEIGHT * blur_features(x, level)
        contrast = F.rms_norm(detail, x.shape[1:], eps=CONTRAST_EPSILON**2)
        x = x + convolution(F.silu(contrast) * level.gate.to(x), level)
    return x
