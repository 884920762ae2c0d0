"""Farm jobs at default quality. Every process has one thread. By default, every PART."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

import vfx_stylize
from benchmarks.common import (
    COMMAND,
    Usage,
    clear_directory,
    format_flags,
    measure_command,
    print_header,
    print_row,
    work_directory_argument,
)
from benchmarks.over_time import score_frames
from benchmarks.yardstick.compare import style_option
from benchmarks.yardstick.scores import measure_flicker
from benchmarks.yardstick.shot import FILE_PATTERN, Shot, get_frame_path
from benchmarks.yardstick.style import render_opacity
from vfx_stylize.caches.sequence import parse_frames


def get_settings(shot: Shot, style: str) -> dict[str, object]:
    return shot.get_view_settings() | {"style": style, "device": "cpu", "threads": 1}


def plan_job(shot: Shot, style: str, directory: Path) -> vfx_stylize.Job:
    output = clear_directory(directory) / FILE_PATTERN
    return vfx_stylize.plan(shot.directory / FILE_PATTERN, output, **get_settings(shot, style))


def measure_scaling(shot: Shot, style: str) -> None:
    """Run each task's own command, two at a time, and count CPU seconds."""
    job, stage_seconds = plan_job(shot, style, directory := shot.get_result_directory("tasks")), []
    with ThreadPoolExecutor(2) as pool:
        for stage in job.stages:
            commands = [(COMMAND, *stage.arguments, f"--task={index + 1}") for index in range(len(stage.tasks))]
            stage_seconds.append(list(pool.map(lambda command: measure_command(*command).cpu_seconds, commands)))
            click.echo(f"{stage.name}: {' '.join(f'{seconds:.0f}' for seconds in stage_seconds[-1])} s")
    total, critical_path = sum(map(sum, stage_seconds)), sum(map(max, stage_seconds))
    click.echo(f"All tasks: {total:.0f} s. Critical path: {critical_path:.0f} s, 1/{total / critical_path:.1f}")

    titles = [title for stage in job.stages[:-1] for title in stage.tasks]
    task_by_frame = {number: title for title in titles for number in parse_frames(title.split()[1])}
    across, within = [], []
    for number in shot.frame_numbers[:-1]:
        source, result = ([shot.read_density(n, path) for n in (number, number + 1)] for path in (None, directory))
        flickers = within if task_by_frame[number] == task_by_frame[number + 1] else across
        flickers.append(measure_flicker(source, result, [shot.read_velocity(number)]))
    click.echo(f"Flicker across task boundaries {np.mean(across):.3f}, within tasks {np.mean(within):.3f}")


def measure_workers(shot: Shot, style: str) -> None:
    job = plan_job(shot, style, shot.get_result_directory("start-up"))
    for _ in range(2):  # The first run warms the caches.
        start, arguments = time.perf_counter(), [COMMAND, *job.stages[0].arguments, "--task=1", "--json"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if '"progress"' in line)
            start_seconds = time.perf_counter() - start
            process.terminate()
        stop_seconds = time.perf_counter() - start - start_seconds
    click.echo(f"A warm task starts solving after {start_seconds:.2f} s, and exits {stop_seconds:.2f} s after SIGTERM")
    for count in (1, 2):
        usage = shot.run_command(shot.get_result_directory("workers"), **get_settings(shot, style), workers=count)
        click.echo(f"--workers {count}: {usage.seconds:.1f} s, {usage.cpu_seconds:.1f} CPU seconds")


def measure_rounding(shot: Shot, style: str) -> None:
    """Change every density by one ULP, to model another processor's rounding."""
    perturbed = replace(shot, directory=shot.get_result_directory("perturbed"))
    for number in shot.frame_numbers:
        frame = vfx_stylize.read(get_frame_path(shot.directory, number))
        density = frame["density"]
        frame["density"] = replace(density, values=np.nextafter(density.values, density.values * 2))
        vfx_stylize.write(get_frame_path(perturbed.directory, number), frame, overwrite=True)
    directories = [shot.get_result_directory(name) for name in ("original-result", "perturbed-result")]
    for source, directory in zip((shot, perturbed), directories, strict=True):
        source.run_command(directory, **get_settings(shot, style))
        style_score, _, flicker = score_frames(shot, directory, style).mean(0)
        click.echo(f"{directory.name}: style {style_score:.3f}, flicker {flicker:.3f}")
    images = (torch.stack(list(map(render_opacity, shot.read_densities(path)))) for path in (None, *directories))
    unstylized, first, second = images
    click.echo(f"The images differ by {(first - second).norm() / (first - unstylized).norm():.2f} of the edit")


def run_tasks(job: vfx_stylize.Job) -> list[Usage]:
    return [
        measure_command(COMMAND, *stage.arguments, f"--task={number}")
        for stage in job.stages
        for number in range(1, len(stage.tasks) + 1)
    ]


def measure_overhead(shot: Shot, style: str) -> None:
    """Compare the default look's CPU time in one process and as a job, including its planning."""
    settings, source = {"style": style, "device": "cpu", "threads": 1}, shot.directory / FILE_PATTERN
    directory = shot.get_result_directory("overhead")
    shot.run_command(directory, **settings, frames=1)  # Warms the caches.
    single_seconds = shot.run_command(directory, **settings).cpu_seconds
    print_header("Run", "Tasks", "CPU seconds", "Ratio", "Peak GiB", "Declared GiB")
    print_row("One process", 1, single_seconds, 1.0, "", "", digits=2)
    for flags in ({}, {"chunk": 10}):
        output = clear_directory(directory) / FILE_PATTERN
        job_flags = format_flags(settings | flags | {"scheduler": "openjd", "job": directory / "job.json"})
        planning = measure_command(COMMAND, "farm", source, output, *job_flags)
        usages = run_tasks(job := vfx_stylize.plan(source, output, **settings, **flags))
        seconds, peak_gib = sum(each.cpu_seconds for each in (planning, *usages)), max(each.peak_gib for each in usages)
        title = " ".join(["farm", *format_flags(flags)])
        print_row(
            title, len(usages), seconds, seconds / single_seconds, peak_gib, job.stages[0].memory_mib / 1024, digits=2
        )


def measure_memory(shot: Shot, style: str) -> None:
    """Compare each task's declared memory with its peak, on four frames of smoke and of the sample liquid."""
    smoke, liquid = shot.copy_frames(range(29, 33)).directory / FILE_PATTERN, shot.get_result_directory("liquid")
    if not liquid.exists():
        measure_command(COMMAND, "sample", "liquid", liquid, "--frames=4", "--particles=200000", "--surface")
    cases = [
        (smoke, {"upres": 2}),
        (smoke, {"camera": "front", "steps": 4}),
        (smoke, {"style": None, "model": "swirls", "upres": 2}),
        (liquid / "liquid.####.bgeo.sc", {"steps": 4}),
        (liquid / "surface.####.vdb", {}),
    ]
    print_header("Input", "Flags", "Peak GiB", "Declared GiB", "Finish: peak", "Declared")
    for source, flags in cases:
        output = clear_directory(shot.get_result_directory("memory")) / source.name
        job = vfx_stylize.plan(source, output, chunk=100, **{"style": style, "device": "cpu", "threads": 1} | flags)
        pairs = zip(run_tasks(job), job.stages, strict=True)
        sizes = [gib for usage, stage in pairs for gib in (usage.peak_gib, stage.memory_mib / 1024)]
        print_row(source.name, " ".join(format_flags({k: v for k, v in flags.items() if v})), *sizes, digits=2)


PARTS = {
    "scaling": (measure_scaling, "small", 240),
    "workers": (measure_workers, "small", 32),
    "rounding": (measure_rounding, "small", 6),
    "overhead": (measure_overhead, "medium", 32),
    "memory": (measure_memory, "medium", 32),
}
"""Each part's function, shot size and frame count."""


@click.command(help=__doc__)
@work_directory_argument
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@style_option
def main(work_directory: Path, parts: list[str], style: str) -> None:
    for part in parts or PARTS:
        measure_part, size, frame_count = PARTS[part]
        measure_part(Shot.load_or_create(work_directory, size, frame_count), style)


if __name__ == "__main__":
    main()
