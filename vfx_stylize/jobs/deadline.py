"""Deadline 10: a batch of CommandLine jobs, one for each stage.

The job's file lists deadlinecommand's arguments, and names a job info and a plug-in info file for each stage.
"""

import hashlib
import os
from pathlib import Path

from vfx_stylize.errors import OutputError, SettingsError
from vfx_stylize.jobs.command_line import CommandSyntax
from vfx_stylize.jobs.job import Job, Stage
from vfx_stylize.jobs.submission import NoticeCallback, SubmitOptions, run_client, sanitise_label

FILE_HEADER = "-SubmitMultipleJobs\n-dependent\n"
MAX_PRIORITY = 100
MACOS_LOCATION_FILE = Path("/Users/Shared/Thinkbox/DEADLINE_PATH")
"""Holds the client's directory on macOS, where the installer sets no variable."""


def serialise_job(job: Job, options: SubmitOptions, file: Path) -> dict[Path, str]:
    if (options.priority or 0) > MAX_PRIORITY:
        raise SettingsError("priority", f"{options.priority} is out of range", f"Give deadline 0 to {MAX_PRIORITY}")
    if not str(file).isprintable():
        raise OutputError(file, "deadlinecommand takes no unprintable characters in a path", "Choose another path")
    texts, listing = {}, FILE_HEADER
    for stage in job.stages:
        listing += "-job\n"
        infos = {"job": _build_job_info(job, stage, options), "plugin": _build_plugin_info(stage, options)}
        for kind, keys in infos.items():
            text = "".join(f"{key}={value}\n" for key, value in keys.items() if value not in (None, ""))
            # Content addressing keeps the parts of an earlier listing unchanged.
            part = file.with_name(f"{file.name}.parts") / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.{kind}"
            texts[part], listing = text, f"{listing}{part}\n"
    return texts | {file: listing}


def submit_job(file: Path, notify: NoticeCallback) -> None:
    expected_count = file.read_text("utf-8").splitlines().count("-job")
    directory = os.environ.get("DEADLINE_PATH")
    if not directory and MACOS_LOCATION_FILE.is_file():
        directory = MACOS_LOCATION_FILE.read_text("utf-8").strip()
    lines = run_client("deadlinecommand", [], file, notify, directory)
    if (submitted_count := sum(line.startswith("JobID=") for line in lines)) < expected_count:
        cause = f"deadlinecommand took {submitted_count} of its {expected_count} jobs"
        raise OutputError(file, cause, "Fix the errors that it printed, delete the submitted jobs, and try again")


def _build_job_info(job: Job, stage: Stage, options: SubmitOptions) -> dict[str, object]:
    return {
        "Plugin": "CommandLine",
        "BatchName": sanitise_label(job.name),
        "Name": f"{sanitise_label(job.name)}: {sanitise_label(stage.name)}",
        "Comment": stage.memory_mib and f"Each task needs about {stage.memory_mib} MiB of memory",
        "Frames": f"1-{len(stage.tasks)}" if stage.numbered else 1,
        "ChunkSize": 1,
        "Priority": options.priority,
        "Pool": options.pool,
        "Group": options.gpu_group if stage.gpu else None,
        "LimitGroups": ",".join(options.tags),
    }


def _build_plugin_info(stage: Stage, options: SubmitOptions) -> dict[str, object]:
    executable, *arguments = CommandSyntax("deadline").build_command(options.executable, stage)
    # Mapping can put a space into any path.
    quoted = [f"<QUOTE>{text}<QUOTE>" if " " in text or "/" in text else text for text in arguments]
    quoted += ["--task=<STARTFRAME>"] * stage.numbered
    return {"Executable": executable, "Arguments": " ".join(quoted), "ShellExecute": False, "SingleFramesOnly": True}
