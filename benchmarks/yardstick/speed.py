"""The `speed` subcommand: the default look's time and memory against the baseline's."""

from pathlib import Path

import click

from benchmarks.common import print_header, print_row, work_directory_argument
from benchmarks.yardstick.compare import run_baseline, seed_option, size_option, style_option
from benchmarks.yardstick.compare_relief import VARIANTS
from benchmarks.yardstick.shot import Shot

BASELINE_CONE = 20


@click.command("speed")
@work_directory_argument
@size_option
@seed_option
@style_option
@click.option("--timed-frames", "timed_frame_count", type=click.IntRange(1), default=1, show_default=True)
def measure_speed(work_directory: Path, size: str, seed: int, style: str, timed_frame_count: int) -> None:
    """Time `vfx-stylize run` on 24 frames, and a draft of the last one, as whole commands.

    The baseline is dense, so its time per frame is constant, and it runs only on the first --timed-frames frames.
    """
    shot = Shot.load_or_create(work_directory, size, seed=seed)
    settings, still = {"style": style, "style_size": shot.style_size}, shot.copy_frames(shot.frame_numbers[-1:])
    shot.run_command(shot.get_result_directory("warm-up"), frames="1", steps=2, **settings)  # Fills the kernel cache.
    usage = run_baseline(shot.copy_frames(shot.frame_numbers[:timed_frame_count]), style, BASELINE_CONE)
    baseline_seconds = usage.seconds / timed_frame_count
    print_header("Program", "Seconds a frame", "Speed", "Peak GiB")
    print_row("baseline", baseline_seconds, "", usage.peak_gib, digits=2)
    runs = [(name, shot, variant) for name, variant in VARIANTS.items()] + [("draft", still, {"quality": "draft"})]
    for name, source, variant in runs:
        usage = source.run_command(source.get_result_directory(name), **settings, **variant)
        seconds = usage.seconds / source.frame_count
        print_row(name, seconds, f"{baseline_seconds / seconds:.0f}x", usage.peak_gib, digits=2)
