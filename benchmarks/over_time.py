"""Temporal stability over a long shot, across anchors and keyframes, and without velocity. By default, every PART."""

from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor

from benchmarks.common import print_header, print_row, work_directory_argument
from benchmarks.yardstick.compare import style_option
from benchmarks.yardstick.scores import measure_flicker, measure_style_ratio, score_shot
from benchmarks.yardstick.shot import Shot
from benchmarks.yardstick.style import FRONT, StyleDistance
from vfx_stylize.temporal.keyframes import ANCHOR_FRAMES

SCORED_FRAME_COUNT = 24
STEP_COUNT = 16
CONE = 20


def measure_noise(density: Tensor) -> Tensor:
    return sum(density.diff(2, axis).abs().sum() for axis in range(3))


@torch.no_grad()
def score_frames(shot: Shot, result_directory: Path, style: str) -> np.ndarray:
    """Return (frame_count - 1, 3): each frame's style, its noise over the source's, and the flicker to the next."""
    distance, rows = StyleDistance(style), []
    for number in shot.frame_numbers[:-1]:
        source = [shot.read_density(n) for n in (number, number + 1)]
        result = [shot.read_density(n, result_directory) for n in (number, number + 1)]
        style_ratio = measure_style_ratio(source[:1], result[:1], distance, FRONT)
        noise_ratio = float(measure_noise(result[0]) / measure_noise(source[0]))
        rows.append((style_ratio, noise_ratio, measure_flicker(source, result, [shot.read_velocity(number)])))
    return np.array(rows)


def measure_long_shot(work_directory: Path, style: str, frame_count: int) -> None:
    whole = Shot.load_or_create(work_directory, "small", frame_count)
    ending, directory = whole.copy_frames(whole.frame_numbers[-SCORED_FRAME_COUNT:]), work_directory / "over-time"
    runs = {
        f"The end of {frame_count} frames": (whole, {}),
        f"Those {SCORED_FRAME_COUNT} frames alone": (ending, {}),
        "The same, `--keyframe-spacing 3`": (ending, {"keyframe_spacing": 3}),
    }
    print_header("Run", "Peak GiB", "style", "Noise", "flicker", "Worst flicker", "Worst change of style")
    run_scores = []
    for label, (shot, overrides) in runs.items():
        settings = shot.get_view_settings() | {"style": style, "cone": CONE, "steps": STEP_COUNT} | overrides
        usage = shot.run_command(directory, **settings)
        run_scores.append(score_frames(shot, directory, style))
        scores = run_scores[-1][1 - SCORED_FRAME_COUNT :]
        worst = scores[:, 2].max(), np.abs(np.diff(scores[:, 0])).max()
        print_row(label, usage.peak_gib, *scores.mean(0), *worst, digits=2)
    flickers = [run_scores[0][phase::ANCHOR_FRAMES, 2].mean() for phase in range(ANCHOR_FRAMES)]
    click.echo(f"\nMean flicker by frames since an anchor: {' '.join(f'{flicker:.2f}' for flicker in flickers)}")


def measure_estimated_velocity(work_directory: Path, style: str) -> None:
    shot, directory = Shot.load_or_create(work_directory, "medium"), work_directory / "over-time"
    source, velocities, distance = shot.read_densities(), shot.read_velocities(), StyleDistance(style)
    print_header("Velocity", "flicker", "style")
    for label, overrides in {"From the cache": {}, "Estimated": {"velocity": "estimate"}}.items():
        shot.run_command(directory, **shot.get_view_settings(), style=style, cone=CONE, **overrides)
        scores = score_shot(source, shot.read_densities(directory), velocities, distance)
        print_row(label, scores["flicker"], scores["style"])


@click.command(help=__doc__)
@work_directory_argument
@click.argument("parts", nargs=-1, type=click.Choice(["long", "no-velocity"]))
@style_option
@click.option("--frames", "frame_count", default=240, show_default=True, help="The length of the long shot.")
def main(work_directory: Path, parts: list[str], style: str, frame_count: int) -> None:
    if not parts or "long" in parts:
        measure_long_shot(work_directory, style, frame_count)
    if not parts or "no-velocity" in parts:
        measure_estimated_velocity(work_directory, style)


if __name__ == "__main__":
    main()
