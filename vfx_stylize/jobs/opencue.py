"""An OpenCue job specification, built by pyoutline. Its commands run directly, without pycuerun."""

import re
from pathlib import Path
from typing import Any

from vfx_stylize.errors import SettingsError
from vfx_stylize.jobs.command_line import CommandSyntax, is_safe_argument
from vfx_stylize.jobs.job import Job, Stage
from vfx_stylize.jobs.submission import (
    NoticeCallback,
    SubmitOptions,
    create_submission_error,
    get_stage_thread_count,
    sanitise_label,
)

FILE_HEADER = '<?xml version="1.0"?><!DOCTYPE spec '


def serialise_job(job: Job, options: SubmitOptions, file: Path) -> dict[Path, str]:
    if len(options.tags) > 1:
        cause = f"opencue would book a host with any one of {', '.join(options.tags)}, and cannot require them all"
        raise SettingsError("tags", cause, "Give one tag, or a --pool whose service has the tags")
    for tag in options.tags:
        if not re.fullmatch(r"[\w.]{3,}", tag):
            raise SettingsError("tags", f"Cuebot refuses {tag!r}", "Use three or more letters, digits, _ and .")
    try:
        import outline
        from outline.backend.cue import serialize_simple
        from outline.modules.shell import Shell
    except ImportError as error:
        remedy = "Install it with `pip install opencue-pyoutline`"
        raise SettingsError("scheduler", f"opencue needs pyoutline ({error})", remedy) from error

    job_outline, previous_layer = outline.Outline(_sanitise_name(job.name)), None
    for stage in job.stages:
        layer = Shell(_sanitise_name(stage.name), **_build_layer_arguments(stage, options))
        job_outline.add_layer(layer)
        if previous_layer:
            layer.depend_all(previous_layer)
        previous_layer = layer
    priority = {} if options.priority is None else {"priority": options.priority}
    # The launcher's own method would first make a session in the user's home, which only pycuerun reads.
    return {file: serialize_simple(outline.cuerun.OutlineLauncher(job_outline, **priority)) + "\n"}


def submit_job(file: Path, notify: NoticeCallback) -> None:
    import opencue

    try:
        jobs = opencue.api.launchSpecAndWait(file.read_text("utf-8"))
    except opencue.CueException as error:
        cause = f"OpenCue says: {str(error).strip().rstrip('.')}"
        raise create_submission_error(file, cause, "Check CUEBOT_HOSTS, SHOW and SHOT") from error
    for job in jobs:
        notify(f"Launched {job.name()}")


def _build_layer_arguments(stage: Stage, options: SubmitOptions) -> dict[str, Any]:
    # A worker writes the arguments into a script for sh or cmd.exe, which treat double quotes alike.
    arguments = CommandSyntax("opencue", _is_safe_opencue_argument).build_command(options.executable, stage)
    command = [f'"{argument}"' if " " in argument else argument for argument in arguments]
    cores, memory = get_stage_thread_count(stage), stage.memory_mib and f"{stage.memory_mib}m"
    optional = {
        "service": options.pool,
        "tags": list(options.tags),
        "cores": cores,
        "threadable": cores is not None and cores > 1,
        "memory": memory,
        "gpus": int(stage.gpu),
        "gpu_memory": stage.gpu and memory,
    }
    return {
        "command": command + ["--task=#IFRAME#"] * stage.numbered,
        "range": f"1-{len(stage.tasks) if stage.numbered else 1}",
        "chunk": 1,
    } | {name: value for name, value in optional.items() if value}


def _is_safe_opencue_argument(text: str) -> bool:
    return is_safe_argument(text) and not re.search(r"#[A-Z_]+#", text)


def _sanitise_name(text: str) -> str:
    """Cuebot requires three or more ASCII letters, digits, dots and underscores, and collapses repeated underscores."""
    name = re.sub(r"[^A-Za-z0-9.]+", "_", sanitise_label(text)).strip("_")
    return name if len(name) >= 3 else f"stylize_{name}".strip("_")
