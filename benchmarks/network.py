"""Trained models on smoke that they were not trained on: speed, path-traced scores and a long shot.

A built-in --style uses the built-in model of its name. For any other, a model is trained with the default options, and
stays in WORK. The baseline is dense, so it is timed on one frame. By default, every PART.
"""

from pathlib import Path

import click
import numpy as np
import torch

import vfx_stylize
from benchmarks.common import COMMAND, format_flags, measure_command, print_header, print_row, work_directory_argument
from benchmarks.yardstick import tracer
from benchmarks.yardstick.compare import get_style_key, run_baseline, seed_option, size_option, styles_option
from benchmarks.yardstick.scores import measure_traced_flicker, score_traced_frame
from benchmarks.yardstick.shot import Shot, save_image
from benchmarks.yardstick.style import StyleDistance

PARTS = ("speed", "scores", "long")
SCORE_NAMES = ("style_camera", "style_relit", "style_side", "form_error", "flicker_lit")
SCORED_FRAMES = range(23, 25)
LONG_FRAME_COUNT, LONG_WINDOW, BALL_WIDTH, RADIANS_PER_FRAME = 1000, 100, 32, 0.05


def get_model(work_directory: Path, style: str, device: str) -> str:
    if style in vfx_stylize.builtin_models():
        return style
    path = work_directory / f"{get_style_key(style)}.safetensors"
    usage = measure_command(COMMAND, "train", *format_flags({"output": path, "style": style, "device": device}))
    click.echo(f"Training took {usage.seconds:.0f} s, and {usage.cpu_seconds:.0f} CPU seconds")
    return str(path)


def measure_speed(shot: Shot, style: str, model: str, device: str) -> None:
    settings = {"model": model, "style_size": shot.style_size, "device": device}
    directory = shot.get_result_directory("network")
    shot.run_command(directory, **settings, frames=1)  # Fills the kernel cache.
    usage = shot.run_command(directory, **settings)
    seconds = usage.seconds / shot.frame_count
    baseline_seconds = run_baseline(shot.copy_frames(shot.frame_numbers[:1]), style, 0).seconds
    click.echo(f"Whole command: {seconds:.3f} s a frame against {baseline_seconds:.1f}, ", nl=False)
    click.echo(f"{baseline_seconds / seconds:.0f}x, in {usage.peak_gib:.2f} GiB")


def measure_scores(shot: Shot, models: dict[str, str], device: str) -> None:
    """Print the last frame's scores with each style's model, and with `--style`."""
    source, velocity = [shot.read_density(number) for number in SCORED_FRAMES], shot.read_velocity(SCORED_FRAMES[0])
    settings = {"style_size": shot.style_size, "frames": "{}-{}".format(*SCORED_FRAMES), "device": device}
    print_header("Style", "Program", *SCORE_NAMES)
    for style, model in models.items():
        distance = StyleDistance(style)
        for program, look in {"default": {"style": style}, "model": {"model": model}}.items():
            directory = shot.get_result_directory(f"{program}-{get_style_key(style)}")
            shot.run_command(directory, **settings, **look)
            result = [shot.read_density(number, directory) for number in SCORED_FRAMES]
            scores, sheet = score_traced_frame(source[1], result[1], distance)
            save_image(sheet, directory / "render.png")
            scores["flicker_lit"] = measure_traced_flicker(source, result, velocity)
            print_row(Path(style).name, program, *(scores[name] for name in SCORE_NAMES))


def measure_long_shot(model: str, device: str) -> None:
    """Print the size of the edit, and the peak density, over a ball that spins and shears for a long time."""
    x, y, z = np.indices((BALL_WIDTH,) * 3, np.float32) - (BALL_WIDTH - 1) / 2
    ball = (0.42 * BALL_WIDTH - np.sqrt(x * x + y * y + z * z)).clip(0, 1)
    velocity = np.stack([z, 0 * y, -x], 3) * (24 * RADIANS_PER_FRAME * (1 + y / BALL_WIDTH))[..., None]
    frames = [{"density": ball, "vel": velocity}] * LONG_FRAME_COUNT
    results = vfx_stylize.stylize(frames, model=model, style_size=2 * BALL_WIDTH, velocity_scale=1, device=device)
    densities = torch.from_numpy(np.stack([result["density"] for result in results])).flatten(1)
    changes = (densities - torch.from_numpy(ball).flatten()).norm(dim=1) / float(np.linalg.norm(ball))
    print_header("Frames", "Mean relative change", "Peak density")
    for first in (0, LONG_FRAME_COUNT - LONG_WINDOW):
        window = slice(first, first + LONG_WINDOW)
        print_row(f"{first + 1}-{window.stop}", float(changes[window].mean()), float(densities[window].max()))


@click.command(help=__doc__)
@work_directory_argument
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@size_option
@seed_option
@styles_option
@click.option("--samples", "sample_count", default=tracer.SAMPLE_COUNT, show_default=True, help="For each pixel.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
def main(
    work_directory: Path, parts: list[str], size: str, seed: int, styles: list[str], sample_count: int, device: str
) -> None:
    shot, parts = Shot.load_or_create(work_directory, size, seed=seed), parts or PARTS
    models = {style: get_model(work_directory, style, device) for style in styles}
    tracer.SAMPLE_COUNT = sample_count
    if "speed" in parts:
        measure_speed(shot, styles[0], models[styles[0]], device)
    if "scores" in parts:
        measure_scores(shot, models, device)
    if "long" in parts:
        measure_long_shot(models[styles[0]], device)


if __name__ == "__main__":
    main()
