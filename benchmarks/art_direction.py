"""The style under a path tracer, the cost of lighting, an orbiting camera and drafts. By default, every PART."""

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor

import vfx_stylize
from benchmarks.common import (
    COMMAND,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
    work_directory_argument,
)
from benchmarks.yardstick import mitsuba_scene
from benchmarks.yardstick.compare import get_baseline_directory, has_baseline_result, run_baseline, styles_option
from benchmarks.yardstick.scores import measure_style_ratio
from benchmarks.yardstick.shot import FILE_PATTERN, Shot, get_frame_path, save_image
from benchmarks.yardstick.style import FRONT, StyleDistance, compute_coverage, render_opacity
from benchmarks.yardstick.tracer import Lighting, trace_image

SUN_ERROR_DEGREES = 30
ORBIT_FRAME_COUNT, ORBIT_DEGREES = 48, 90
REPEAT_COUNT = 3


@dataclass(frozen=True)
class Options:
    work_directory: Path
    styles: list[str]
    use_mitsuba: bool
    baseline_frame_count: int


def stylize_shot(shot: Shot, name: str, **settings: Any) -> Path:
    directory = shot.get_result_directory(name)
    vfx_stylize.stylize(shot.directory / FILE_PATTERN, directory / FILE_PATTERN, device="cpu", force=True, **settings)
    return directory


def load_still(options: Options) -> Shot:
    """Return the last frame of the medium shot as a one-frame shot."""
    shot = Shot.load_or_create(options.work_directory, "medium")
    return shot.copy_frames(shot.frame_numbers[-1:])


def get_lit_settings(sun_error_degrees: float = 0) -> dict[str, Any]:
    """The Mitsuba scene's extinction and sun, with the sun rotated sideways toward the camera."""
    sun = np.array(mitsuba_scene.SUN_DIRECTION) / np.linalg.norm(mitsuba_scene.SUN_DIRECTION)
    side = np.cross(sun, (0, 1, 0)) / np.linalg.norm(np.cross(sun, (0, 1, 0)))
    angle = math.radians(sun_error_degrees)
    direction = ",".join(map(str, sun * math.cos(angle) + side * math.sin(angle)))
    return {"renderer": "lit", "extinction": mitsuba_scene.EXTINCTION, "light_direction": direction}


def trace_lit_scene(density: Tensor) -> Tensor:
    """Render the Mitsuba scene with the yardstick's tracer."""
    x, y, z = (-component for component in mitsuba_scene.SUN_DIRECTION)
    sun = math.degrees(math.atan2(x, z)), math.degrees(math.atan2(y, math.hypot(x, z)))
    return trace_image(density, FRONT, Lighting(sun, mitsuba_scene.SUN_IRRADIANCE, 0.0), mitsuba_scene.EXTINCTION)[0]


def measure_lit_style(options: Options) -> None:
    """The score of `score-lit`, with the source rendered only once."""
    shot = Shot.load_or_create(options.work_directory, "small")
    ending = shot.copy_frames(shot.frame_numbers[-options.baseline_frame_count :])
    render = mitsuba_scene.render_lit if options.use_mitsuba else trace_lit_scene
    source, sheet_rows = shot.read_density(shot.frame_count), []
    source_image, mask = render(source), compute_coverage(render_opacity(source))
    print_header("Style", "Baseline", "Ours", "Ratio", f"Ours, sun {SUN_ERROR_DEGREES} degrees off", "Ratio")
    for style in options.styles:
        if not has_baseline_result(ending, style, 0):
            run_baseline(ending, style, 0)
        results = [ending.read_density(ending.frame_count, get_baseline_directory(ending, style, 0))]
        settings = {"style": style, "cone": 0, "style_size": shot.style_size, "frames": str(shot.frame_count)}
        for error in (0, SUN_ERROR_DEGREES):
            directory = stylize_shot(shot, "lit", **settings, **get_lit_settings(error))
            results.append(shot.read_density(shot.frame_count, directory))
        images, distance = [render(density) for density in results], StyleDistance(style)
        baseline, matched, mismatched = (float(distance(i, mask) / distance(source_image, mask)) for i in images)
        print_row(Path(style).name, baseline, matched, matched / baseline, mismatched, mismatched / baseline)
        sheet_rows.append(torch.cat([source_image, *images], 3)[0, 0])
    save_image(torch.cat(sheet_rows), options.work_directory / "lit.png")


def measure_lit_cost(options: Options) -> None:
    shot = load_still(options)
    print_header("Style", "Unlit, CPU seconds", "Lit", "Ratio")
    for style in options.styles:
        seconds = []
        for render_settings in ({}, get_lit_settings()):
            settings = shot.get_view_settings() | render_settings | {"style": style, "cone": 0}
            stylize_shot(shot, "cost", **settings, steps=2)
            start = time.process_time()
            stylize_shot(shot, "cost", **settings)
            seconds.append(time.process_time() - start)
        print_row(Path(style).name, *seconds, seconds[1] / seconds[0])


def measure_orbit(options: Options) -> None:
    """Compare an orbiting orthographic camera with two fixed ones.

    One is aligned with the voxels. The other is halfway along the arc, where resampling blurs as it does in the orbit.
    """
    shot = Shot.load_or_create(options.work_directory, "small", ORBIT_FRAME_COUNT)
    centre = (np.array(shot.shape) - 1) / 2 / shot.shape[0]
    yaws = {number: ORBIT_DEGREES * (number - 1) / (ORBIT_FRAME_COUNT - 1) for number in shot.frame_numbers}
    keys = [
        {"frame": number, "position": (centre + 4 * np.array([math.sin(yaw), 0, math.cos(yaw)])).tolist()}
        for number, yaw in zip(yaws, map(math.radians, yaws.values()), strict=True)
    ]
    track = {"projection": "ortho", "ortho_width": 2, "resolution": [1, 1], "look_at": centre.tolist(), "keys": keys}
    (camera_path := options.work_directory / "orbit.json").write_text(json.dumps({"version": 1} | track))
    halfway = ORBIT_DEGREES / 2
    cameras = {"front": dict.fromkeys(yaws, 0.0), f"{halfway},0": dict.fromkeys(yaws, halfway), str(camera_path): yaws}
    print_header("Style", "Fixed in front", "Fixed halfway", "Orbiting", "Ratio to the first", "To the second")
    for style in options.styles:
        distance, scores = StyleDistance(style), []
        for camera, camera_yaws in cameras.items():
            settings = shot.get_view_settings() | {"style": style, "cone": 0, "camera": camera}
            directory, ratios = stylize_shot(shot, "orbit", **settings), []
            for number in shot.frame_numbers[::3]:
                source, result = shot.read_density(number), shot.read_density(number, directory)
                ratios.append(measure_style_ratio([source], [result], distance, (camera_yaws[number], 0.0)))
            scores.append(mean(ratios))
        print_row(Path(style).name, *scores, scores[2] / scores[0], scores[2] / scores[1])


def measure_draft_time(options: Options) -> None:
    shot = load_still(options)
    paths = get_frame_path(shot.directory, 1), get_frame_path(shot.get_result_directory("draft"), 1)
    print_header("Style", "Whole command, seconds", "Again in one process")
    for style in options.styles:
        settings = {"style": style, "renderer": "unlit", "quality": "draft"}
        api_seconds = [measure_seconds(stylize_shot, shot, "draft", **settings) for _ in range(1 + REPEAT_COUNT)]
        command = (
            COMMAND,
            "run",
            *paths,
            "--style",
            style,
            "--renderer=unlit",
            "--quality=draft",
            "--device=cpu",
            "--force",
        )
        command_seconds = [measure_command(*command).seconds for _ in range(REPEAT_COUNT)]
        print_row(Path(style).name, median(command_seconds), median(api_seconds[1:]))


def measure_draft_correlation(options: Options) -> None:
    """Correlate the change that a draft makes to the image with that of a standard solve."""
    shot = load_still(options)

    def compute_change(**settings: Any) -> Tensor:
        result = shot.read_density(1, stylize_shot(shot, "draft", renderer="unlit", **settings))
        return (render_opacity(result) - render_opacity(shot.read_density(1))).flatten()

    print_header("Style", "Draft against standard", "A draft with another seed")
    for style in options.styles:
        drafts = [compute_change(style=style, quality="draft", seed=seed) for seed in (0, 1)]
        print_row(Path(style).name, *torch.stack([compute_change(style=style), *drafts]).corrcoef()[0, 1:].tolist())


PARTS = {
    "lit": measure_lit_style,
    "cost": measure_lit_cost,
    "orbit": measure_orbit,
    "draft-time": measure_draft_time,
    "draft-correlation": measure_draft_correlation,
}


@click.command(help=__doc__)
@work_directory_argument
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@styles_option
@click.option("--mitsuba", "use_mitsuba", is_flag=True, help="Render `lit` with Mitsuba: 5 core-minutes an image.")
@click.option(
    "--baseline-frames",
    "baseline_frame_count",
    type=click.IntRange(1, 24),
    default=4,
    show_default=True,
    help="The number of final frames that the baseline solves for `lit`.",
)
def main(parts: list[str], **options: Any) -> None:
    for part in parts or PARTS:
        PARTS[part](Options(**options))


if __name__ == "__main__":
    main()
