"""Planning farm jobs, running their tasks, and querying an output's status."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from vfx_stylize.api.arguments import SIZE_SPEC, OnNotice, OnProgress, PathLike
from vfx_stylize.api.keywords import Keywords
from vfx_stylize.errors import SettingsError
from vfx_stylize.jobs.job import Job
from vfx_stylize.progress import ProgressReporter, Status
from vfx_stylize.setting_spec import Spec
from vfx_stylize.settings import Settings, get_absolute_path

_CHUNK_SPEC = Spec(int, "", "", low=1, high=1_000_000)
_NAME_SPEC = Spec(str, "", "")
_MEMORY_SPEC = Spec(float, "", "", low=0.25, high=4096)


def _validate_chunk(chunk: int | None) -> int | None:
    return None if chunk is None else int(_CHUNK_SPEC.validate_value("chunk", chunk))


def plan(
    source: PathLike,
    output: PathLike,
    *,
    chunk: int | None = None,
    overwrite: bool = False,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> Job:
    """Validate a shot as `stylize` would, and split it into stages of tasks, each a command line.

    `chunk` is the approximate frame limit per task. By default tasks are as small as possible without more stages,
    but longer where frames are so cheap that start-up would dominate.
    """
    from vfx_stylize.jobs.planning import build_shot_job
    from vfx_stylize.pipeline.file_job import FileJob
    from vfx_stylize.sources.shot_files import ShotFiles

    chunk = _validate_chunk(chunk)
    files, reporter = ShotFiles.from_pattern(source), ProgressReporter(None, on_notice)
    return build_shot_job(FileJob(files, output, Settings.from_mapping(settings), reporter, overwrite), chunk)


def plan_apply(
    source: PathLike,
    solved: PathLike,
    output: PathLike,
    *,
    chunk: int | None = None,
    overwrite: bool = False,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> Job:
    """Validate the arguments of `apply`, and return them as a job for `farm`, with `chunk` frames per task."""
    from vfx_stylize.jobs.planning import build_apply_job
    from vfx_stylize.pipeline.reapply import ApplyJob

    chunk, reporter = _validate_chunk(chunk), ProgressReporter(None, on_notice)
    return build_apply_job(ApplyJob(source, solved, output, settings, reporter, overwrite), chunk)


def run_task(
    source: PathLike,
    output: PathLike,
    *,
    plan: str,
    stage: int,
    task: int = 1,
    solved: PathLike | None = None,
    chunk: int | None = None,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> None:
    """Run one task of a plan, as the `task` command does. The arguments are those of a `Stage`."""
    from vfx_stylize.jobs.planning import run_apply_task, run_planned_task
    from vfx_stylize.pipeline.file_job import FileJob
    from vfx_stylize.pipeline.reapply import ApplyJob
    from vfx_stylize.sources.shot_files import ShotFiles

    chunk, reporter = _validate_chunk(chunk), ProgressReporter(on_progress, on_notice)
    if solved is None:
        file_job = FileJob(ShotFiles.from_pattern(source), output, Settings.from_mapping(settings), reporter, overwrite)
        run_planned_task(file_job, plan, stage, task, chunk)
    else:
        run_apply_task(ApplyJob(source, solved, output, settings, reporter, overwrite), plan, stage, task, chunk)


def status(output: PathLike, source: PathLike | None = None, **settings: Unpack[Keywords]) -> Status:
    """Return the state of `output`'s frames, relative to `source` and `settings`, or else to those of its last run."""
    from vfx_stylize.pipeline.run_notes import get_status

    return get_status(output, source, settings)


def farm(
    source: PathLike | Job,
    output: PathLike | None = None,
    *,
    scheduler: Literal["openjd", "deadline", "tractor", "opencue"],
    job: PathLike,
    submit: bool = False,
    name: str | None = None,
    priority: int | None = None,
    pool: str | None = None,
    tags: Sequence[str] = (),
    gpu_group: str = "gpu",
    memory: float | None = None,
    dirmaps: Sequence[Sequence[str]] = (),
    executable: PathLike | None = None,
    on_notice: OnNotice = None,
    **settings: Any,
) -> Job:
    """Write a shot's plan to the file `job` in the scheduler's format, and return it.

    `settings` are those of `plan`, including `chunk` and `overwrite`. `source` may instead be a `Job` from `plan`,
    `plan_apply`, `plan_training` or `plan_wedge`. `executable` is the command's path on the workers, by default this
    installation's. `memory` replaces each task's estimate, in GiB. `dirmaps` are Tractor's (from, to, zone) rules.
    With `submit`, the scheduler's client submits the file, and its output lines go to `on_notice`.
    """
    from vfx_stylize.jobs.job_file import JobFile
    from vfx_stylize.jobs.submission import SubmitOptions, resolve_executable

    options = SubmitOptions(
        priority=priority,
        pool=pool,
        tags=(tags,) if isinstance(tags, str) else tuple(tags),
        gpu_group=gpu_group,
        dirmaps=tuple(map(tuple, dirmaps)),
        executable=resolve_executable(executable),
    )
    file = JobFile(job, scheduler, options)
    memory_mib = None if memory is None else round(1024 * _MEMORY_SPEC.validate_value("memory", memory))
    if isinstance(source, Job) == (output is not None) or (isinstance(source, Job) and settings):
        raise SettingsError(
            "output", "a shot requires it, and a Job takes no output or settings", "Give a shot, or a Job"
        )
    planned = source if isinstance(source, Job) else plan(source, output or "", on_notice=on_notice, **settings)
    planned = planned if name is None else replace(planned, name=_NAME_SPEC.validate_value("name", name))
    if memory_mib:
        planned = replace(planned, stages=tuple(replace(stage, memory_mib=memory_mib) for stage in planned.stages))
    file.write_job(planned)
    if submit:
        file.submit_job(on_notice or (lambda _: None))
    return planned


def plan_training(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    output: PathLike,
    overwrite: bool = False,
    on_notice: OnNotice = None,
    **options: Any,
) -> Job:
    """Validate the arguments of `train`, and return them as a job for `farm`."""
    from vfx_stylize.jobs.planning import build_training_job

    shots = [sources] if isinstance(sources, str | os.PathLike) else sources
    path, reporter = Path(get_absolute_path(output)), ProgressReporter(None, on_notice)
    return build_training_job(shots, path, options, reporter, overwrite)


def plan_wedge(
    source: PathLike,
    *,
    output: PathLike,
    vary: Mapping[str, Sequence[Any]],
    size: int = 400,
    overwrite: bool = False,
    on_notice: OnNotice = None,
    **settings: Any,
) -> Job:
    """Validate the arguments of `wedge`, and return them as a job for `farm`."""
    from vfx_stylize.jobs.planning import build_wedge_job

    path, size = Path(get_absolute_path(output)), SIZE_SPEC.validate_value("size", size)
    return build_wedge_job(source, path, vary, size, settings, ProgressReporter(None, on_notice), overwrite)
