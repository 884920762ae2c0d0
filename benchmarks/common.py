"""Timing, subprocesses and Markdown tables for the benchmarks."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import click

COMMAND = Path(sys.executable).with_name("vfx-stylize")
DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)

# A child's ru_maxrss starts at its parent's peak, so commands are started from this small process.
_LAUNCHER = """
import json, os, sys, time
start = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(pid, 0)
peak_gib = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
print(json.dumps([time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_gib]))
sys.exit(status != 0)
"""

work_directory_argument = click.argument("work_directory", metavar="WORK", type=DIRECTORY)


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_gib: float


def measure_command(*command: object) -> Usage:
    """Run `command` in the repository root. Its output is shown only if it fails."""
    arguments = [sys.executable, "-I", "-S", "-c", _LAUNCHER, *map(str, command)]
    process = subprocess.run(arguments, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if process.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{process.stderr}")
    return Usage(*json.loads(process.stdout))


def measure_seconds(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def format_flags(settings: Mapping[str, object]) -> list[str]:
    """Convert API keywords to command-line flags."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def clear_directory(directory: Path) -> Path:
    """Delete `directory`, so that a run finds no finished frames in it, and return its path."""
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def print_header(*titles: str) -> None:
    click.echo(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def print_row(*cells: object, digits: int = 3) -> None:
    click.echo(f"| {' | '.join(f'{cell:.{digits}f}' if isinstance(cell, float) else str(cell) for cell in cells)} |")
