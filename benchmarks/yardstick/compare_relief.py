"""The `compare-relief` subcommand: the default look's path-traced scores against the relief reference's."""

import json
from pathlib import Path

import click

from benchmarks.common import print_header, print_row, work_directory_argument
from benchmarks.yardstick import relief
from benchmarks.yardstick.compare import get_style_key, seed_option, size_option, styles_option
from benchmarks.yardstick.scores import TRACED_SETUPS, measure_traced_flicker, score_traced_frame
from benchmarks.yardstick.shot import Shot, save_image, write_result
from benchmarks.yardstick.style import StyleDistance

OTHER_EXTINCTIONS = (20, 120)
SCORE_NAMES = (
    *("style_camera", *(f"at extinction {extinction}" for extinction in OTHER_EXTINCTIONS)),
    *("style_relit", "style_side", "form_error", "flicker_lit"),
)
VARIANTS: dict[str, dict[str, str]] = {"default": {}, "front": {"camera": "front"}}


@click.command("compare-relief")
@work_directory_argument
@size_option
@click.option("--frames", "frame_count", type=click.IntRange(2), default=8, show_default=True)
@seed_option
@styles_option
@click.option("--variant", "variants", type=click.Choice([*VARIANTS, "none"]), multiple=True, default=list(VARIANTS))
def compare_relief(
    work_directory: Path, size: str, frame_count: int, seed: int, styles: list[str], variants: list[str]
) -> None:
    """Score `vfx-stylize run`, by default and with `--camera front`, as fractions of the relief reference's scores.

    The reference takes minutes, so its results and scores stay in WORK. `--variant none` computes only those.
    """
    shot = Shot.load_or_create(work_directory, size, frame_count, seed)
    numbers = shot.frame_numbers[-2:]
    source, velocity = [shot.read_density(number) for number in numbers], shot.read_velocity(numbers[0])

    def score_result(directory: Path, distance: StyleDistance) -> dict[str, float]:
        result = [shot.read_density(number, directory) for number in numbers]
        scores, sheet = score_traced_frame(source[1], result[1], distance)
        save_image(sheet, directory / "render.png")
        for extinction in OTHER_EXTINCTIONS:
            others, _ = score_traced_frame(
                source[1], result[1], distance, {"camera": TRACED_SETUPS["camera"]}, extinction
            )
            scores[f"at extinction {extinction}"] = others["style_camera"]
        return scores | {"flicker_lit": measure_traced_flicker(source, result, velocity)}

    print_header("Style", "Program", *SCORE_NAMES)
    for style in styles:
        distance, key = StyleDistance(style), get_style_key(style)
        directory = shot.get_result_directory(f"relief-{key}")
        if not (scores_path := directory / "scores.json").exists():
            write_result(directory, relief.stylize_shot(shot.read_densities(), shot.read_velocities(), distance))
            scores_path.write_text(json.dumps(score_result(directory, distance)))
        reference = json.loads(scores_path.read_text())
        print_row(Path(style).name, "reference", *(reference[name] for name in SCORE_NAMES))
        for variant in filter(VARIANTS.__contains__, variants):
            directory = shot.get_result_directory(f"{variant}-{key}")
            shot.run_command(directory, style=style, style_size=shot.style_size, **VARIANTS[variant])
            scores = score_result(directory, distance)
            print_row(Path(style).name, variant, *(f"{scores[name] / reference[name]:.2f}x" for name in SCORE_NAMES))
