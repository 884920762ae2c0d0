"""Progress and notice output: a terminal bar, plain log lines, a scheduler's progress format, or JSON events."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from vfx_stylize import Progress
from vfx_stylize_cli.options import Command

if TYPE_CHECKING:
    from rich.console import Console

LOG_LINE_COUNT = 10
HEARTBEAT_SECONDS = 60
"""Schedulers kill a task whose log is silent for too long."""
PERCENT_FORMATS = {
    "openjd": "openjd_progress: {}",
    "deadline": "Progress: {}%",
    "tractor": "TR_PROGRESS {}%",
    "opencue": "Progress: {}%",
    "alfred": "ALF_PROGRESS {}%",
}
_FORMAT_KEY = "vfx_stylize.progress"

type OnProgress = Callable[[Progress], None]


def add_progress_flags(command: Command) -> Command:
    """Add --progress and --json. They are stored in `context.meta` for `show_progress`, not passed to `command`."""

    def store_format(context: click.Context, _: click.Parameter, value: str | bool | None) -> None:
        if value:
            context.meta[_FORMAT_KEY] = "json" if value is True or context.meta.get(_FORMAT_KEY) == "json" else value

    shared: dict[str, Any] = {"expose_value": False, "callback": store_format}
    formats = click.Choice(["plain", *PERCENT_FORMATS])
    command = click.option("--json", is_flag=True, help="Print one JSON event a line.", **shared)(command)
    return click.option("--progress", type=formats, help="Print progress as a scheduler reads it.", **shared)(command)


@contextmanager
def show_progress(label: str) -> Iterator[dict[str, Any]]:
    """Yield the `on_progress` and `on_notice` arguments of a job."""
    progress_format = click.get_current_context().meta.get(_FORMAT_KEY)
    if progress_format == "json":
        on_progress = _throttle(100, lambda step: _print_event("progress", done=step.done, total=step.total))
        yield {"on_progress": on_progress, "on_notice": lambda text: _print_event("notice", text=text)}
        _print_event("done")
    elif progress_format in PERCENT_FORMATS:
        format_line = PERCENT_FORMATS[progress_format].format
        on_progress = _throttle(100, lambda progress: click.echo(format_line(100 * progress.done // progress.total)))
        yield {"on_progress": on_progress, "on_notice": _print_log_line}
    elif progress_format == "plain" or not _create_console().is_terminal:
        yield {"on_progress": _create_log_callback(label), "on_notice": _print_log_line}
    else:
        with _show_bar(label) as callbacks:
            yield callbacks


def print_failure(context: click.Context, text: str, code: int) -> None:
    progress_format = context.meta.get(_FORMAT_KEY)
    if progress_format == "json":
        _print_event("error", text=text, code=code)
    elif progress_format == "openjd":
        click.echo(f"openjd_fail: {join_lines(text)}")


def join_lines(text: str) -> str:
    """Replace line breaks with spaces, so that a file name in `text` cannot inject a scheduler's log directive."""
    return " ".join(text.splitlines())


def _print_log_line(text: str) -> None:
    click.echo(join_lines(text), err=True)


def _print_event(name: str, **fields: Any) -> None:
    click.echo(json.dumps({"event": name, **fields}))


def _throttle(interval_count: int, print_progress: OnProgress, first_interval: int = 0) -> OnProgress:
    """Call `print_progress` once in each of `interval_count` intervals, and after HEARTBEAT_SECONDS of silence."""
    shown_interval, shown_time = first_interval - 1, time.monotonic()

    def on_progress(progress: Progress) -> None:
        nonlocal shown_interval, shown_time
        interval = interval_count * progress.done // progress.total
        if interval > shown_interval or time.monotonic() - shown_time > HEARTBEAT_SECONDS:
            shown_interval, shown_time = interval, time.monotonic()
            print_progress(progress)

    return on_progress


def _create_log_callback(label: str) -> OnProgress:
    """The rate is measured from the first nonzero `done`, since resumed training jumps to its checkpoint's step."""
    start_time, first_done = 0.0, 0

    def print_progress(progress: Progress) -> None:
        remaining = ""
        if progress.done > first_done:
            step_seconds = (time.monotonic() - start_time) / (progress.done - first_done)
            remaining = f", {timedelta(seconds=round(step_seconds * (progress.total - progress.done)))} left"
        _print_log_line(f"{label} {progress.done / progress.total:.0%}{remaining}")

    throttled = _throttle(LOG_LINE_COUNT, print_progress, 1)

    def on_progress(progress: Progress) -> None:
        nonlocal start_time, first_done
        if not first_done:
            start_time, first_done = time.monotonic(), progress.done
        throttled(progress)

    return on_progress


def _create_console() -> Console:
    from rich.console import Console

    return Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)


@contextmanager
def _show_bar(label: str) -> Iterator[dict[str, Any]]:
    from rich import progress as rich_progress  # `Progress` is also a name of vfx_stylize

    console = _create_console()
    time_column = rich_progress.TimeRemainingColumn(elapsed_when_finished=True)
    columns = (label, rich_progress.BarColumn(), rich_progress.TaskProgressColumn(), time_column)
    bar = rich_progress.Progress(*columns, console=console, speed_estimate_period=600)
    task = bar.add_task(label, start=False)

    def on_progress(progress: Progress) -> None:
        bar.start_task(task)
        bar.start()
        bar.update(task, completed=progress.done, total=progress.total)

    try:
        yield {"on_progress": on_progress, "on_notice": console.print}
    finally:
        bar.stop()
