"""The Lagrangian method on a dam break, against the LNST baseline in lnst.py."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import click
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

import vfx_stylize
from benchmarks import common, lnst
from benchmarks.common import COMMAND, Usage, measure_command, print_row, work_directory_argument
from benchmarks.yardstick.compare import get_style_key, style_option
from benchmarks.yardstick.shot import save_image
from benchmarks.yardstick.style import StyleDistance

MARGIN_CELLS = 8
STYLE_WIDTH_SPACINGS = 128
SCORED_FRAME_STRIDE = 2


@dataclass
class LiquidShot:
    directory: Path

    @classmethod
    def load_or_create(cls, work_directory: Path, particle_count: int, frame_count: int) -> Self:
        shot = cls(work_directory / f"liquid-{particle_count}-{frame_count}" / "shot")
        if len(shot.paths) < frame_count:
            measure_command(
                COMMAND, "sample", "liquid", shot.directory, "--particles", particle_count, "--frames", frame_count
            )
        return shot

    @property
    def paths(self) -> list[Path]:
        return sorted(self.directory.glob("liquid.*.bgeo.sc"))

    @cached_property
    def spacing(self) -> float:
        return 2 * float(vfx_stylize.read(self.paths[0])["pscale"][0])

    @cached_property
    def grid(self) -> tuple[np.ndarray, tuple[int, int, int]]:
        """The lowest corner and the shape of a grid that contains the whole shot, in cells one spacing wide."""
        frames = (vfx_stylize.read(path)["P"] for path in self.paths)
        bounds = np.array([(positions.min(0), positions.max(0)) for positions in frames], float) / self.spacing
        low, high = np.floor(bounds[:, 0].min(0)) - MARGIN_CELLS, np.ceil(bounds[:, 1].max(0)) + MARGIN_CELLS
        return low, tuple(int(side) for side in high - low)

    def read_positions(self, paths: list[Path]) -> Tensor:
        """Return (T, N, 3) positions in the cells of `grid`, sorted by id."""
        positions = np.array([frame["P"][np.argsort(frame["id"])] for frame in map(vfx_stylize.read, paths)])
        return torch.from_numpy(positions / self.spacing - self.grid[0]).float()

    def run_baseline(self, result_directory: Path, style: str, frame_stride: int = 1) -> float:
        """Return the seconds per frame, files included."""
        paths, shape = self.paths[frame_stride // 2 :: frame_stride], self.grid[1]
        start = time.perf_counter()
        distances = [StyleDistance(style, width_voxels=round(STYLE_WIDTH_SPACINGS / scale)) for scale in lnst.SCALES]
        offsets = lnst.solve_offsets(self.read_positions(paths), shape, distances).numpy() * self.spacing
        for path, frame_offsets in zip(paths, offsets, strict=True):
            frame = vfx_stylize.read(path)
            frame["P"] += frame_offsets[np.argsort(np.argsort(frame["id"]))]
            vfx_stylize.write(result_directory / path.name, frame, overwrite=True)
        return (time.perf_counter() - start) / len(paths)

    def run_command(self, result_directory: Path, **settings: object) -> Usage:
        patterns = (path / "liquid.####.bgeo.sc" for path in (self.directory, common.clear_directory(result_directory)))
        return measure_command(COMMAND, "run", *patterns, "--device", "cpu", *common.format_flags(settings))

    @torch.no_grad()
    def score_result(self, result_directory: Path, style: str) -> list[float]:
        """Return style, jitter, volume drift and new voids. Renders a few frames into sheet.png."""
        source = self.read_positions(self.paths)
        result = self.read_positions([result_directory / path.name for path in self.paths])
        rows, images, distance = [], [], StyleDistance(style, width_voxels=STYLE_WIDTH_SPACINGS)
        for index in range(0, len(source), SCORED_FRAME_STRIDE):
            before, after = (lnst.splat_particles(positions[index], self.grid[1]) for positions in (source, result))
            mask = lnst.compute_coverage(before)
            images.append(lnst.render_liquid(after))
            style_ratio = distance(images[-1], mask) / distance(lnst.render_liquid(before), mask)
            drift = abs(measure_volume(after) / measure_volume(before) - 1)
            rows.append([style_ratio, drift, count_voids(after) - count_voids(before)])
        save_image(torch.cat(images[:: max(1, len(images) // 6)], 3)[0, 0], result_directory / "sheet.png")
        style_ratios, drifts, void_counts = np.array(rows, float).T
        jitter = float((result - source).diff(2, dim=0).square().sum(2).mean().sqrt())
        return [style_ratios.mean(), jitter, drifts.max(), void_counts.mean()]


def measure_volume(grid: Tensor) -> float:
    """Return the volume inside the 0.5 isosurface, in cells."""
    return float(((grid - 0.5) * 4 + 0.5).clamp(0, 1).sum())


def count_voids(grid: Tensor) -> int:
    return ndimage.label(grid.numpy() < 0.5)[1] - 1


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("compare")
@work_directory_argument
@style_option
@click.option("--particles", "particle_count", default=200_000, show_default=True)
@click.option("--frames", "frame_count", type=click.IntRange(3), default=24, show_default=True)
@click.option("--cone", default=0.0, show_default=True, help="For vfx-stylize. The baseline has one view.")
def compare_with_baseline(work_directory: Path, style: str, particle_count: int, frame_count: int, cone: float) -> None:
    """Time both programs, and score both results in the baseline's renderer. This takes about 20 minutes.

    The baseline's result stays in WORK. If it exists, the baseline is timed on one frame in the whole shot's grid: it
    is dense, so every frame costs about the same.
    """
    shot = LiquidShot.load_or_create(work_directory, particle_count, frame_count)
    directory, baseline_directory = map(shot.directory.with_name, ("result", f"baseline-{get_style_key(style)}"))
    shot.run_command(directory, style=style, frames=1, steps=2)  # Fills the kernel cache.
    if (baseline_directory / shot.paths[-1].name).exists():
        baseline_seconds = shot.run_baseline(shot.directory.with_name("timed"), style, frame_count)
    else:
        baseline_seconds = shot.run_baseline(baseline_directory, style)
    usage = shot.run_command(directory, style=style, style_size=STYLE_WIDTH_SPACINGS * shot.spacing, cone=cone)
    common.print_header("Program", "Seconds a frame", "style", "Jitter", "Volume drift", "New voids")
    print_row("Baseline", baseline_seconds, *shot.score_result(baseline_directory, style), digits=4)
    print_row("Ours", usage.seconds / frame_count, *shot.score_result(directory, style), digits=4)


@main.command("memory")
@work_directory_argument
@style_option
def measure_memory(work_directory: Path, style: str) -> None:
    """Print the peak memory for 2 million particles."""
    # Memory peaks when a keyframe is solved on all its support frames at once, which six frames allow.
    shot = LiquidShot.load_or_create(work_directory, 2_000_000, 6)
    usage = shot.run_command(shot.directory.with_name("result"), style=style, keyframe_spacing=3, steps=2)
    click.echo(f"{usage.peak_gib:.2f} GiB at peak")


if __name__ == "__main__":
    main()
