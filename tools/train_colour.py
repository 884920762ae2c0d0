"""Trains the colour network on plumes that it simulates into WORK, and on procedural style images.

python tools/train_colour.py WORK vfx_stylize/methods/colour.safetensors
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from generated_styles import SIDE, generate_style
from numpy.random import Generator
from torch import Tensor

from vfx_stylize.caches.formats import open_cache
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.resample import interpolate_to_points
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.methods.colour_features import (
    BLUR_LEVEL_COUNT,
    SCALAR_FEATURE_COUNT,
    SCALE_COUNT,
    VECTOR_FEATURE_COUNT,
    ColourStatistics,
    DensityFeatures,
)
from vfx_stylize.methods.colour_network import (
    FOURIER_FEATURE_COUNT,
    ColourNetwork,
    RandomProjection,
    write_colour_network,
)
from vfx_stylize.methods.views import COVERAGE_THRESHOLD, PIXELS_PER_CELL
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.renderer import composite_cells
from vfx_stylize.render.unlit import MIN_ALBEDO_OPACITY
from vfx_stylize.sources.weights import load_weights
from vfx_stylize.temporal.flow import sample_velocity
from vfx_stylize_sims.plume import write_plume

CPU = torch.device("cpu")
RESOLUTIONS = (48, 56, 64)
FRAME_COUNT, FRAME_STRIDE, FPS = 26, 6, 24
STYLE_COUNT = 96
OPTICAL_DEPTH_RANGE = (0.04, 0.25)
"""The range of a cell's optical depth, for a density of 1."""
LEARNING_RATE = 7e-3
DECAY_LENGTH = 1.1
"""The length of the cosine decay, as a multiple of the step count."""
BATCH_SIZE, FLICKER_INTERVAL = 2, 3
LOSS_WEIGHTS = {"style": 1.0, "histogram": 0.7, "palette": 0.03, "flicker": 3.0}
""""palette" is the squared distance of cell colours from the style's palette."""


@dataclass(frozen=True, eq=False)
class FramePair:
    """Two consecutive frames."""

    before: DensityFeatures
    after: DensityFeatures
    source_positions: Tensor
    """(N, 3) the position of each cell of `after`, advected back into the index space of `before`."""
    peak_density: float


@dataclass(frozen=True, eq=False)
class StyleTarget:
    statistics: ColourStatistics
    gram_loss: GramLoss


def iter_frame_pairs(work: Path) -> Iterator[FramePair]:
    for seed, resolution in enumerate(RESOLUTIONS, 1):
        directory = work / f"plume-{resolution}"
        if not (directory / f"plume.{FRAME_COUNT:04d}.vdb").exists():
            write_plume(directory, resolution=resolution, frames=FRAME_COUNT, fps=FPS, seed=seed)
        for number in range(1, FRAME_COUNT, FRAME_STRIDE):
            caches = [open_cache(directory / f"plume.{number + offset:04d}.vdb") for offset in (0, 1)]
            fields = [DensityField.from_volumes([each.read_volume(0)], 1 / resolution, 0, CPU) for each in caches]
            before, after = map(DensityFeatures.from_frame, fields)
            motion = sample_velocity(after.cells, [(caches[0].read_volume(1), None)], 1) * resolution / FPS
            shift = np.linalg.solve(before.cells.world_from_index, after.cells.world_from_index)[:3, 3]
            source_positions = after.cells.positions + motion.new_tensor(shift) - motion
            yield FramePair(before, after, source_positions, float(fields[1].density.max()))


def build_target(number: int, features: FeatureNetwork) -> StyleTarget:
    style = generate_style(np.random.default_rng(number))
    pixels, alpha = map(torch.tensor, style.resize_to_width(SIDE, style.compute_safe_contrast(SIDE), colour=True))
    statistics = ColourStatistics.from_style(style, SIDE // PIXELS_PER_CELL, CPU)
    return StyleTarget(statistics, GramLoss(FeatureImage(pixels, features), alpha))


def iter_losses(
    network: ColourNetwork,
    pair: FramePair,
    batch: list[StyleTarget],
    features: FeatureNetwork,
    with_flicker: bool,
    rng: Generator,
) -> Iterator[tuple[str, Tensor]]:
    """Yield named losses, from one random view per target. `with_flicker` adds the first target's flicker loss."""
    frame, projection = pair.after, RandomProjection.from_rng(rng, CPU)
    extinction = (
        OPTICAL_DEPTH_RANGE[0]
        * (OPTICAL_DEPTH_RANGE[1] / OPTICAL_DEPTH_RANGE[0]) ** rng.random()
        / frame.cells.cell_size
    )
    patterns, thickness = network(frame, extinction, projection), extinction * pair.peak_density * frame.density
    for target in batch:
        camera, statistics = Camera().rotate_yaw_pitch(rng.uniform(0, 360), rng.uniform(-50, 50)), target.statistics
        viewport = Viewport.from_points(frame.cells.compute_world_positions(), camera, frame.cells.cell_size)
        (colours, palette_colours), variance = (
            patterns.compute_colours(statistics),
            statistics.colour_from_code.square().sum(),
        )
        radiance, opacity = composite_cells(thickness, F.pad(colours, (0, 1), value=1), frame.cells, viewport).split(
            [3, 1], 2
        )
        opacity = opacity.detach()
        albedo = radiance / opacity.clamp_min(MIN_ALBEDO_OPACITY)
        pixels, mask = (
            F.interpolate(each.movedim(2, 0)[None], scale_factor=PIXELS_PER_CELL, mode="bilinear")[0].movedim(0, 2)
            for each in (albedo, opacity)
        )
        image = FeatureImage(pixels, features)
        # The logarithm keeps styles that no volume can match from dominating the gradient.
        inputs = LossInputs(image, (mask[..., 0] > COVERAGE_THRESHOLD).float(), image)
        yield "style", target.gram_loss(inputs).log()
        visible_colours = albedo[opacity[..., 0] > 2 * MIN_ALBEDO_OPACITY]
        yield "histogram", compute_histogram_distance(visible_colours, statistics, rng) / variance
        yield "palette", (colours - palette_colours).square().sum(1).mean() / variance
        if with_flicker and target is batch[0]:
            previous_colours = network(pair.before, extinction, projection).compute_colours(statistics)[0]
            advected = interpolate_to_points(
                F.pad(previous_colours, (0, 1), value=1), pair.before.cells, pair.source_positions
            )
            change = composite_cells(thickness, colours * advected[:, 3:] - advected[:, :3], frame.cells, viewport)
            yield "flicker", change.square().sum() / opacity.square().sum() / variance


def compute_histogram_distance(colours: Tensor, statistics: ColourStatistics, rng: Generator) -> Tensor:
    """The squared sliced Wasserstein distance from (N, 3) colours to the palette."""
    expected = statistics.look_up_colours(torch.tensor(rng.normal(size=colours.shape), dtype=torch.float32))
    directions = F.normalize(torch.tensor(rng.normal(size=(3, 12)), dtype=torch.float32), dim=0)
    return 3 * ((colours @ directions).sort(0).values - (expected @ directions).sort(0).values).square().mean()


def train_network(
    network: ColourNetwork, pairs: list[FramePair], targets: list[StyleTarget], features: FeatureNetwork, steps: int
) -> None:
    rng, optimiser = np.random.default_rng(0), torch.optim.Adam(network.parameters(), betas=(0.9, 0.98))
    # Small plumes cost less, so they are sampled more often.
    weights, recent_losses = np.array([len(pair.after.cells) for pair in pairs]) ** -2.0, defaultdict(list)
    for step in range(1, steps + 1):
        decay = 0.51 + 0.49 * math.cos(math.pi * step / (DECAY_LENGTH * steps))
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 20, decay)
        pair = pairs[rng.choice(len(pairs), p=weights / weights.sum())]
        batch = [targets[(BATCH_SIZE * step + each) % len(targets)] for each in range(BATCH_SIZE)]
        losses = list(iter_losses(network, pair, batch, features, step % FLICKER_INTERVAL == 0, rng))
        sum(LOSS_WEIGHTS[name] * loss for name, loss in losses).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        optimiser.zero_grad()
        for name, loss in losses:
            recent_losses[name].append(loss.item())
        if BATCH_SIZE * step % len(targets) == 0:
            click.echo(
                f"{step}: " + ", ".join(f"{name} {np.mean(values):.3f}" for name, values in recent_losses.items())
            )
            recent_losses.clear()


@torch.no_grad()
def create_initial_network() -> ColourNetwork:
    """Each Fourier feature starts on the gradients of one scale. Bands start correlated, so their edges align."""
    torch.manual_seed(0)
    network = ColourNetwork()
    scales = torch.arange(FOURIER_FEATURE_COUNT) % BLUR_LEVEL_COUNT + 1
    scale_mask = F.one_hot(scales, SCALE_COUNT).repeat_interleave(3 * VECTOR_FEATURE_COUNT // SCALE_COUNT, 1)
    network.waves.weight.normal_(0, 0.02)[:, SCALAR_FEATURE_COUNT:] += 0.4 * scale_mask * torch.randn(scale_mask.shape)
    network.waves.weight[:, 0].normal_(0, 0.15)
    network.frequencies.copy_(torch.logspace(0, 0.7, FOURIER_FEATURE_COUNT) * (1 + scales))
    network.bands.weight.mul_(0.5).add_(network.bands.weight[:3].repeat(BLUR_LEVEL_COUNT, 1) * 2)
    network.gains[-1].weight.zero_()
    network.gains[-1].bias.copy_(torch.tensor([-0.5, -0.3, 0, 0, 1.2, 0.6, 0.2, 0, 0.3, 0]))
    return network


@click.command(help=__doc__)
@click.argument("work", type=click.Path(file_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--steps", default=1200, show_default=True)
def main(work: Path, output: Path, steps: int) -> None:
    network, features = create_initial_network(), FeatureNetwork(load_weights(None), CPU)
    pairs, targets = list(iter_frame_pairs(work)), [build_target(number, features) for number in range(STYLE_COUNT)]
    train_network(network, pairs, targets, features, steps)
    write_colour_network(output, network)


if __name__ == "__main__":
    main()
