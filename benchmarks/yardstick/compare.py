"""The `compare` subcommand, and the options and baseline runs that other benchmarks share with it."""

import os
import sys
import zlib
from pathlib import Path

import click

import vfx_stylize
from benchmarks.common import COMMAND, Usage, measure_command, print_header, print_row, work_directory_argument
from benchmarks.yardstick.scores import score_shot
from benchmarks.yardstick.shot import Shot, get_frame_path
from benchmarks.yardstick.simulation import SIZES
from benchmarks.yardstick.style import StyleDistance, load_style_image

DEFAULT_STYLE = "swirls"
SCORE_NAMES = ("style", "style_off_axis", "style_all_round", "flicker", "mass_drift", "spill")
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
COMMAND_WITHOUT_BFLOAT16 = """
from vfx_stylize_cli.process import configure_process
configure_process()
import runpy, torch
torch.cpu.get_capabilities = dict
runpy.run_module("vfx_stylize_cli", run_name="__main__")
"""


class StyleType(click.ParamType):
    """A built-in style's name, or a picture's path, which is made absolute."""

    name = "name_or_path"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value in vfx_stylize.builtin_styles():
            return value
        if not Path(value).is_file():
            self.fail(f"{value!r} is neither a file nor one of {', '.join(vfx_stylize.builtin_styles())}", param, ctx)
        return str(Path(value).resolve())


style_option = click.option("--style", type=StyleType(), default=DEFAULT_STYLE, show_default=True)
styles_option = click.option(
    "--style", "styles", type=StyleType(), multiple=True, default=[DEFAULT_STYLE], show_default=True, help="Repeatable."
)
size_option = click.option("--size", type=click.Choice(list(SIZES)), default="medium", show_default=True)
seed_option = click.option("--seed", default=0, show_default=True, help="The simulation's seed.")


def get_style_key(style: str) -> str:
    """Return a file name component that differs between styles with different pixels."""
    return f"{Path(style).stem}-{zlib.crc32(load_style_image(style).tobytes()):08x}"


def run_baseline(shot: Shot, style: str, cone: float) -> Usage:
    """Run the baseline as a whole command, into `get_baseline_directory`."""
    directories = shot.directory, get_baseline_directory(shot, style, cone)
    command = sys.executable, "-m", "benchmarks.yardstick", "baseline"
    return measure_command(*command, *directories, "--style", style, "--cone", cone)


def get_baseline_directory(shot: Shot, style: str, cone: float) -> Path:
    return shot.get_result_directory(f"baseline-{get_style_key(style)}-cone{cone:g}")


def has_baseline_result(shot: Shot, style: str, cone: float) -> bool:
    return get_frame_path(get_baseline_directory(shot, style, cone), shot.frame_count).exists()


@click.command()
@work_directory_argument
@size_option
@click.option("--frames", "frame_count", type=click.IntRange(2), default=24, show_default=True)
@seed_option
@styles_option
@click.option("--cone", "cones", type=float, multiple=True, default=[0, 20], show_default=True, help="Repeatable.")
@click.option("--timed-frames", "timed_frame_count", type=click.IntRange(1), default=3, show_default=True)
@click.option("--score-baseline/--no-score-baseline", default=True, show_default=True)
@click.option(
    "--method",
    type=click.Choice(["transport", "lagrangian", "network"]),
    default="transport",
    show_default=True,
    help="network runs the built-in model that has the style's name.",
)
@click.option("--avx2", is_flag=True, help="Limit both programs' libraries to AVX2, and vfx-stylize to float32.")
def compare(
    work_directory: Path,
    size: str,
    frame_count: int,
    seed: int,
    styles: list[str],
    cones: list[float],
    timed_frame_count: int,
    score_baseline: bool,
    method: str,
    avx2: bool,
) -> None:
    """Time and score `vfx-stylize run` against the baseline, as whole commands, and print a Markdown table.

    The baseline takes about a minute for each medium frame, style and cone, so its results stay in WORK. Where a
    result exists, or with --no-score-baseline, it runs only on the first --timed-frames frames, once for each cone.
    It is dense, so its time per frame depends on neither the frame nor the style.
    """
    shot, program = Shot.load_or_create(work_directory, size, frame_count, seed), (COMMAND,)
    source, velocities = shot.read_densities(), shot.read_velocities()
    if avx2:
        os.environ |= AVX2_ENVIRONMENT
        program = sys.executable, "-c", COMMAND_WITHOUT_BFLOAT16

    def run_product(name: str, style: str, cone: float, **settings: object) -> Usage:
        if method == "network":
            settings = {"model": style, "style_size": shot.style_size}
        else:
            settings |= shot.get_view_settings() | {"method": method, "style": style, "cone": cone}
        return shot.run_command(shot.get_result_directory(name), program, **settings)

    run_product("warm-up", styles[0], cones[-1], frames="1-2", steps=2)  # Fills the kernel cache.
    click.echo(f"{size}, {frame_count} frames, seed {seed}, {method}. Each cell is vfx-stylize / the baseline.")
    print_header("Style", "Cone", "Speed", "Seconds a frame", "Peak GiB", *SCORE_NAMES)
    for cone in cones:
        baseline_seconds = None
        for style in styles:
            baseline_peak = "-"
            if score_baseline and not has_baseline_result(shot, style, cone):
                usage = run_baseline(shot, style, cone)
                baseline_seconds, baseline_peak = usage.seconds / frame_count, f"{usage.peak_gib:.2f}"
            elif baseline_seconds is None:
                timed_shot = shot.copy_frames(shot.frame_numbers[:timed_frame_count])
                baseline_seconds = run_baseline(timed_shot, style, cone).seconds / timed_shot.frame_count
            name = f"{method}{'-avx2' * avx2}-{get_style_key(style)}-cone{cone:g}"
            usage = run_product(name, style, cone)
            seconds, distance = usage.seconds / frame_count, StyleDistance(style)
            directories = [shot.get_result_directory(name)]
            directories += [get_baseline_directory(shot, style, cone)] * score_baseline
            scores = [score_shot(source, shot.read_densities(path), velocities, distance) for path in directories]
            cells = [f"{baseline_seconds / seconds:.1f}x", f"{seconds:.2f} / {baseline_seconds:.1f}"]
            cells += [f"{usage.peak_gib:.2f} / {baseline_peak}"]
            cells += [" / ".join(f"{values[score]:.3f}" for values in scores) for score in SCORE_NAMES]
            print_row(Path(style).name, f"{cone:g}", *cells)
