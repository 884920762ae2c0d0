"""Writing a job in a scheduler's format, and submitting it."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.errors import SettingsError
from vfx_stylize.jobs import deadline, opencue, openjd, tractor
from vfx_stylize.jobs.job import Job, Stage
from vfx_stylize.jobs.submission import NoticeCallback, SubmitOptions
from vfx_stylize.outputs.ownership import OutputKind, check_outputs
from vfx_stylize.setting_spec import Spec
from vfx_stylize.settings import get_absolute_path


class Scheduler(Protocol):
    FILE_HEADER: str
    """The prefix of each of its job files."""

    def serialise_job(self, job: Job, options: SubmitOptions, file: Path) -> dict[Path, str]:
        """Return the text of each file to write, in order, with `file` last."""

    def submit_job(self, file: Path, notify: NoticeCallback) -> None: ...


SCHEDULERS: dict[str, Scheduler] = {"openjd": openjd, "deadline": deadline, "tractor": tractor, "opencue": opencue}
_VALIDATION_JOB = Job("trial", (Stage("trial", (), ("trial",)),))
"""Serialised to validate the submit options before a shot is validated and planned."""


def _is_job(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(256).startswith(tuple(scheduler.FILE_HEADER.encode() for scheduler in SCHEDULERS.values()))


JOB_KIND = OutputKind("a job, so it is not overwritten", _is_job, "Choose another name")
"""--overwrite is for the job's outputs, so the job file never replaces an input of any kind."""


class JobFile:
    def __init__(self, path: str | os.PathLike[str], scheduler: str, options: SubmitOptions) -> None:
        """Validate everything that does not depend on the job."""
        self.scheduler = SCHEDULERS[Spec(str, "", "", tuple(SCHEDULERS)).validate_value("scheduler", scheduler)]
        self.path, self.submit_options = Path(os.path.realpath(get_absolute_path(path))), options
        if options.dirmaps and self.scheduler is not tractor:
            raise SettingsError("dirmaps", f"a job for {scheduler} holds none", "Set the rules up on the farm")
        check_outputs([self.path], [], JOB_KIND)
        self.scheduler.serialise_job(_VALIDATION_JOB, options, self.path)

    def write_job(self, job: Job) -> None:
        """Write `job` without its empty stages. On failure, remove the files that were created."""
        job = replace(job, stages=tuple(stage for stage in job.stages if stage.tasks))
        if not job.stages:
            raise SettingsError("job", f"{job.name!r} has no tasks", "Give it a stage with one or more")
        texts = self.scheduler.serialise_job(job, self.submit_options, self.path)
        new_paths = [path for path in texts if not path.exists()]
        try:
            for path, text in texts.items():
                with atomic_path(path) as temporary_path:
                    temporary_path.write_text(text, "utf-8", newline="\n")
        except BaseException:
            for path in new_paths:
                with suppress(OSError):
                    path.unlink()
            raise

    def submit_job(self, notify: NoticeCallback) -> None:
        self.scheduler.submit_job(self.path, notify)
