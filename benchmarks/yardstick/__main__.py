"""The yardstick's command line: `python -m benchmarks.yardstick --help`."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import torch
from torch import Tensor

from benchmarks.common import DIRECTORY
from benchmarks.yardstick import baseline, relief, tracer
from benchmarks.yardstick.compare import compare, seed_option, size_option, style_option
from benchmarks.yardstick.compare_relief import compare_relief
from benchmarks.yardstick.mitsuba_scene import render_lit
from benchmarks.yardstick.scores import measure_traced_flicker, score_shot, score_traced_frame
from benchmarks.yardstick.shot import Shot, save_image, write_result
from benchmarks.yardstick.speed import measure_speed
from benchmarks.yardstick.style import StyleDistance, compute_coverage, render_opacity

type Solver = Callable[[list[Tensor], list[Tensor], StyleDistance], list[Tensor]]


def load_shot(_context: click.Context, _parameter: click.Parameter, directory: Path) -> Shot:
    if not (directory / "shot.json").is_file():
        raise click.BadParameter(f"{directory} has no shot.json. Write a shot with `make`.")
    return Shot.load(directory)


def add_shot_parameters(command: Callable[..., None]) -> Callable[..., None]:
    command = click.argument("result_directory", metavar="RESULT", type=DIRECTORY)(style_option(command))
    return click.argument("shot", type=DIRECTORY, callback=load_shot)(command)


def print_scores(scores: dict[str, float]) -> None:
    click.echo(json.dumps({name: round(value, 3) for name, value in scores.items()}))


def run_solver(solver: Solver, shot: Shot, result_directory: Path, style: str) -> None:
    start = time.perf_counter()
    write_result(result_directory, solver(shot.read_densities(), shot.read_velocities(), StyleDistance(style)))
    print_scores({"seconds_per_frame": (time.perf_counter() - start) / shot.frame_count})


@click.group(commands=[compare, compare_relief, measure_speed])
def main() -> None:
    """The benchmark shot, the reference solvers and the scores. docs/figures.md defines each score."""


@main.command("make")
@click.argument("directory", metavar="SHOT", type=DIRECTORY)
@size_option
@click.option("--frames", "frame_count", type=click.IntRange(1), default=24, show_default=True)
@seed_option
def make_shot(directory: Path, size: str, frame_count: int, seed: int) -> None:
    """Simulate SHOT/smoke.####.vdb. SHOT/shot.json gives the --style-size that the scores assume."""
    Shot.create(directory, size, frame_count, seed)


@main.command("baseline")
@add_shot_parameters
@click.option("--cone", default=0.0, show_default=True, help="Half-angle of the cone of views, in degrees.")
def run_baseline(shot: Shot, result_directory: Path, style: str, cone: float) -> None:
    """Stylize SHOT into RESULT with the baseline. Prints the seconds per frame, files included."""
    run_solver(partial(baseline.stylize_shot, cone_degrees=cone), shot, result_directory, style)


@main.command("relief")
@add_shot_parameters
def run_relief(shot: Shot, result_directory: Path, style: str) -> None:
    """Stylize SHOT into RESULT with the relief reference. Prints the seconds per frame, files included."""
    run_solver(relief.stylize_shot, shot, result_directory, style)


@main.command("score")
@add_shot_parameters
def score_unlit(shot: Shot, result_directory: Path, style: str) -> None:
    """Print the unlit scores of RESULT. Renders its last frames into RESULT/sheet.png."""
    source, result = shot.read_densities(), shot.read_densities(result_directory)
    images = [render_opacity(density) for density in (source[-1], *result[-3:])]
    images += [render_opacity(result[-1], (yaw, 0)) for yaw in (20, 90)]
    save_image(torch.cat(images, 3)[0, 0], result_directory / "sheet.png")
    print_scores(score_shot(source, result, shot.read_velocities(), StyleDistance(style)))


@main.command("score-lit")
@add_shot_parameters
def score_lit(shot: Shot, result_directory: Path, style: str) -> None:
    """Print the style score of RESULT's last frame in Mitsuba. Renders it into RESULT/lit.png."""
    source, result = (shot.read_density(shot.frame_count, directory) for directory in (None, result_directory))
    before, after = render_lit(source), render_lit(result)
    save_image(torch.cat([before, after], 3)[0, 0], result_directory / "lit.png")
    distance, mask = StyleDistance(style), compute_coverage(render_opacity(source))
    print_scores({"style_lit": (distance(after, mask) / distance(before, mask)).item()})


@main.command("score-render")
@add_shot_parameters
@click.option("--extinction", default=tracer.EXTINCTION, show_default=True, help="Per unit density and domain width.")
def score_render(shot: Shot, result_directory: Path, style: str, extinction: float) -> None:
    """Print the path-traced scores of RESULT's last frame. Renders it into RESULT/render.png."""
    frame_numbers = shot.frame_numbers[-2:]
    source = [shot.read_density(number) for number in frame_numbers]
    result = [shot.read_density(number, result_directory) for number in frame_numbers]
    scores, sheet = score_traced_frame(source[-1], result[-1], StyleDistance(style), extinction=extinction)
    if len(frame_numbers) == 2:
        scores["flicker_lit"] = measure_traced_flicker(source, result, shot.read_velocity(frame_numbers[0]))
    save_image(sheet, result_directory / "render.png")
    print_scores(scores)


if __name__ == "__main__":
    main()
