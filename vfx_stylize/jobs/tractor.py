"""A Tractor job script."""

import re
from collections.abc import Iterable
from pathlib import Path

from vfx_stylize.errors import SettingsError
from vfx_stylize.jobs.command_line import CommandSyntax, is_safe_argument
from vfx_stylize.jobs.job import Job, Stage
from vfx_stylize.jobs.submission import (
    NoticeCallback,
    SubmitOptions,
    get_stage_thread_count,
    run_client,
    sanitise_label,
)

FILE_HEADER = "##AlfredToDo 3.0\n"
DEFAULT_SERVICE = "PixarRender"
"""Every command must request a service, and blades offer this one by default."""


def serialise_job(job: Job, options: SubmitOptions, file: Path) -> dict[Path, str]:
    for rule in options.dirmaps:
        if len(rule) != 3 or not all(isinstance(text, str) and is_safe_argument(text) for text in rule):
            remedy = "Give two plain paths in forward slashes and a zone, as in Z:/ /mnt/show/ NFS"
            raise SettingsError("dirmaps", f"{rule!r} is not a source, a destination and a zone", remedy)
    job_options = f"-title {{{sanitise_label(job.name)}}}"
    job_options += "" if options.priority is None else f" -priority {options.priority}"
    job_options += f" -dirmaps {{{_format_list(map(_format_list, options.dirmaps))}}}" if options.dirmaps else ""
    stages = "".join(_serialise_stage(stage, options) for stage in job.stages)
    return {file: f"{FILE_HEADER}Job {job_options} -serialsubtasks 1 -subtasks {{\n{stages}}}\n"}


def submit_job(file: Path, notify: NoticeCallback) -> None:
    run_client("tractor-spool", [], file, notify)


def _serialise_stage(stage: Stage, options: SubmitOptions) -> str:
    syntax = CommandSyntax("tractor", _is_safe_tractor_argument, "%D({})".format)
    command = _format_list(syntax.build_command(options.executable, stage))
    keys = [options.pool or DEFAULT_SERVICE, *[options.gpu_group] * stage.gpu]
    keys += [f"@.nCPUs >= {count}"] if (count := get_stage_thread_count(stage)) else []
    keys += [f"@.mem >= {stage.memory_mib / 1024:g}"] if stage.memory_mib else []
    service = " && ".join(keys)
    command_options = f"-service {{{service}}}" + (f" -tags {{{' '.join(options.tags)}}}" if options.tags else "")
    numbers = [f" {{--task={number}}}" for number in range(1, len(stage.tasks) + 1)] if stage.numbered else [""]
    tasks = "".join(
        f"    Task -title {{{sanitise_label(title)}}} -cmds {{\n"
        f"      RemoteCmd {{{command}{number}}} {command_options}\n    }}\n"
        for title, number in zip(stage.tasks, numbers, strict=False)
    )
    return f"  Task -title {{{sanitise_label(stage.name)}}} -subtasks {{\n{tasks}  }}\n"


def _format_list(words: Iterable[str]) -> str:
    return " ".join(f"{{{word}}}" for word in words)


def _is_safe_tractor_argument(text: str) -> bool:
    """A blade splits the executable's path at a space before a hyphen or a slash."""
    return is_safe_argument(text) and not re.search(" [-/]", text)
