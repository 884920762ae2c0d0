"""An Open Job Description template, of the 2023-09 specification and with no extensions."""

import json
import re
import sysconfig
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from vfx_stylize.errors import SettingsError
from vfx_stylize.jobs.command_line import CommandSyntax
from vfx_stylize.jobs.job import Job, Stage
from vfx_stylize.jobs.submission import (
    NoticeCallback,
    SubmitOptions,
    get_stage_thread_count,
    run_client,
    sanitise_label,
)

FILE_HEADER = '{\n  "specificationVersion": "jobtemplate-'
GRACE_PERIOD_SECONDS = 30
"""From SIGTERM to SIGKILL."""
MAX_STEP_NAME_LENGTH = 64
MAX_PATH_COUNT = 14
"""A step has at most 16 task parameters. The task's number and the executable take the others."""


def serialise_job(job: Job, options: SubmitOptions, file: Path) -> dict[Path, str]:
    if options.priority is not None:
        cause = "an Open Job Description template holds none"
        raise SettingsError("priority", cause, "Give it to the farm's own client when you submit the template")
    for setting, name in [("pool", options.pool), *(("tags", tag) for tag in options.tags)]:
        if name and not re.fullmatch(r"[A-Za-z_][\w-]*", name):
            raise SettingsError(setting, f"openjd takes no value {name!r}", "Start with a letter, and use no dots")
    steps: list[dict[str, Any]] = []
    for stage in job.stages:
        dependencies = {"dependencies": [{"dependsOn": steps[-1]["name"]}]} if steps else {}
        steps.append(_build_step(stage, options) | dependencies)
    template = {"specificationVersion": "jobtemplate-2023-09", "name": sanitise_label(job.name), "steps": steps}
    # JSON with no escaped surrogates is YAML too, so the file may have either extension.
    return {file: json.dumps(template, indent=2, ensure_ascii=False) + "\n"}


def submit_job(file: Path, notify: NoticeCallback) -> None:
    install_remedy = "Install it with `pip install openjd-cli`"
    run_client("openjd", ["run"], file, notify, sysconfig.get_path("scripts"), install_remedy)


def _build_step(stage: Stage, options: SubmitOptions) -> dict[str, Any]:
    # Paths are task parameters, because a job parameter's default cannot be an absolute path.
    parameter_names: dict[str, str] = {}

    def mark_path(path: str) -> str:
        return "{{Task.Param." + parameter_names.setdefault(path, f"Path{len(parameter_names) + 1}") + "}}"

    syntax = CommandSyntax("openjd", _is_safe_openjd_argument, mark_path, maps_unicode=True)
    executable, *arguments = syntax.build_command(options.executable, replace(stage, paths=_merge_paths(stage.paths)))
    parameters: list[dict[str, Any]] = []
    if stage.numbered:
        arguments.append("--task={{Task.Param.Task}}")
        numbers = f"1-{len(stage.tasks)}" if len(stage.tasks) > 1 else "1"
        parameters.append({"name": "Task", "type": "INT", "range": numbers})
    parameters += [{"name": name, "type": "PATH", "range": [path]} for path, name in parameter_names.items()]
    step: dict[str, Any] = {"name": sanitise_label(stage.name)[:MAX_STEP_NAME_LENGTH]}
    if parameters:
        step["parameterSpace"] = {"taskParameterDefinitions": parameters}
    if requirements := _build_host_requirements(stage, options):
        step["hostRequirements"] = requirements
    cancelation = {"mode": "NOTIFY_THEN_TERMINATE", "notifyPeriodInSeconds": GRACE_PERIOD_SECONDS}
    action = {"command": executable, "args": arguments, "cancelation": cancelation}
    return step | {"script": {"actions": {"onRun": action}}}


def _merge_paths(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Replace the deepest paths by their directories until at most `MAX_PATH_COUNT` remain."""
    merged = set(map(PurePosixPath, paths))
    while len(merged) > MAX_PATH_COUNT:
        depth = max(len(path.parts) for path in merged)
        merged = {path.parent if len(path.parts) == depth else path for path in merged}
    return tuple(str(path) for path in merged if path.name)


def _build_host_requirements(stage: Stage, options: SubmitOptions) -> dict[str, Any]:
    amounts = {
        "amount.worker.gpu": int(stage.gpu),
        "amount.worker.gpu.memory": stage.gpu and stage.memory_mib,
        "amount.worker.vcpu": get_stage_thread_count(stage),
        "amount.worker.memory": stage.memory_mib,
    }
    attributes = {"attr.pool": [options.pool] if options.pool else [], "attr.tags": list(options.tags)}
    requirements = {
        "amounts": [{"name": name, "min": minimum} for name, minimum in amounts.items() if minimum],
        "attributes": [{"name": name, "allOf": values} for name, values in attributes.items() if values],
    }
    return {kind: entries for kind, entries in requirements.items() if entries}


def _is_safe_openjd_argument(text: str) -> bool:
    return bool(text) and text.isprintable() and "{{" not in text and "}}" not in text
