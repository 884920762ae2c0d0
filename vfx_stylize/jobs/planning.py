"""Building the jobs of `run`, `apply`, `wedge` and `train`, each validated as its command would, and their tasks."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from platformdirs import user_cache_path

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.sequence import format_frames
from vfx_stylize.errors import CacheError, SettingsError
from vfx_stylize.jobs.job import ArgumentBuilder, Job, Stage
from vfx_stylize.jobs.resources import Workload, estimate_training_mib
from vfx_stylize.pipeline.cache_keys import hash_json
from vfx_stylize.pipeline.camera_check import check_cameras
from vfx_stylize.pipeline.file_job import FileJob
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.pipeline.reapply import ApplyJob
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.pipeline.run_notes import NOTES_DIRECTORY, RunNotes
from vfx_stylize.pipeline.tasks import INDEPENDENT_CHUNK_SIZE, Task
from vfx_stylize.pipeline.writer import FrameWriter
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.resolved_settings import ResolvedSettings
from vfx_stylize.review.wedge import check_wedge, get_middle_frame
from vfx_stylize.settings import SPECS, Settings, get_non_default_values, is_file_name, map_paths
from vfx_stylize.sources import weights
from vfx_stylize.sources.measured_frames import select_measured_frames
from vfx_stylize.sources.shot_files import PathLike
from vfx_stylize.training.config import TrainingConfig
from vfx_stylize.training_settings import TRAINING_SPECS, split_options

REMOVABLE_CONTROLS = ("mask", "collider", "displacement")


def build_shot_job(job: FileJob, chunk: int | None) -> Job:
    job.writer.validate_frames(job.output_frames)
    check_cameras(job.shot, job.defaults.measured_indices)
    job.notify_leftovers()
    device = _choose_device(job.settings.device, job.reporter)
    workload = Workload.measure(job.shot, job.defaults.measured_indices or job.output_frames[-1:])
    chunk = chunk or workload.choose_chunk()
    stages = job.plan_stages(chunk)
    weights_directory = prepare_worker_weights(job.shot.settings, job.notes.directory.parent)
    settings = replace(job.settings, device=device, weights=weights_directory)
    with job.lock_output():
        job.notes.write_request(job.files.pattern, settings)
        job.notes.write_defaults(job.numbers[0], job.defaults)
    builder = ArgumentBuilder("task", str(job.files.pattern), str(job.notes.pattern))
    plan_values = {"overwrite": job.writer.overwrite, "chunk": chunk, "plan": _hash_plan(job, stages)}
    builder.add_flags(get_non_default_values(settings) | plan_values)

    def describe_task(task: Task) -> str:
        return job.describe_frames(task.frames) if task.frames else f"key{job.describe_frames(task.keyframes)}"

    job_stages, memory_mib = [], workload.estimate_solve_mib()
    for number, tasks in enumerate(stages, 1):
        name, titles = f"{'solve' if tasks[0].keyframes else 'write'} {number}", map(describe_task, tasks)
        flag = f"--stage={number}"
        job_stages.append(builder.build_stage(name, titles, flag, memory_mib=memory_mib, gpu=device == "cuda"))
    job_stages.append(_build_finish_stage(builder, len(stages) + 1, workload, job.writer))
    return Job(_get_job_name(job.notes), tuple(job_stages))


def run_planned_task(job: FileJob, plan_hash: str, stage: int, task: int, chunk: int | None) -> None:
    """`stage` and `task` are counted from 1."""
    stages = job.plan_stages(chunk)
    _check_plan_hash(job.writer, plan_hash, _hash_plan(job, stages))
    # The submitter's paths stay in the notes, so that `status` works there.
    job.store.writes_request = not job.notes.has_mapped_request(job.files.pattern, job.settings)
    if stage == len(stages) + 1:
        with job.lock_output():
            job.finalise(job.output_frames)
    elif 0 < stage <= len(stages) and 0 < task <= len(stages[stage - 1]):
        shared = {keyframe for tasks in stages for other in tasks for keyframe in other.shared_keyframes}
        job.run_task(stages[stage - 1][task - 1], shared)
    else:
        raise SettingsError("task", f"the plan has no task {task} in stage {stage}", "Write the job again")


def build_apply_job(job: ApplyJob, chunk: int | None) -> Job:
    writer = job.writer
    job.validate_frames(writer.output_frames)
    device = _choose_device(job.values.get("device"), job.reporter)
    builder = ArgumentBuilder("task", str(writer.files.pattern), str(writer.notes.pattern))
    # An empty control removes that of the solve, which an omitted flag would keep.
    values = {
        name: "" if value in (None, ()) and name in REMOVABLE_CONTROLS else value for name, value in job.values.items()
    }
    plan_values = {"overwrite": writer.overwrite, "chunk": chunk, "plan": _hash_apply_plan(job)}
    builder.add_flags(values | plan_values | {"solved": builder.register_path(job.solved), "device": device})
    workload = Workload.measure(writer.shot, [job.find_largest_frame()])
    titles = (
        f"frames {format_frames(numbers)}"
        for numbers in batched(writer.outputs, chunk or INDEPENDENT_CHUNK_SIZE, strict=False)
    )
    stages = [
        builder.build_stage(
            "apply", titles, "--stage=1", memory_mib=workload.estimate_apply_mib(), gpu=device == "cuda"
        )
    ]
    stages += [_build_finish_stage(builder, 2, workload, writer)] * writer.notes.is_merged
    return Job(_get_job_name(writer.notes), tuple(stages))


def run_apply_task(job: ApplyJob, plan_hash: str, stage: int, task: int, chunk: int | None) -> None:
    """`stage` and `task` are counted from 1."""
    _check_plan_hash(job.writer, plan_hash, _hash_apply_plan(job))
    tasks = list(batched(job.writer.output_frames, chunk or INDEPENDENT_CHUNK_SIZE, strict=False))
    if stage == 2:
        with job.lock_output():
            job.merge_frames()
    elif stage == 1 and 0 < task <= len(tasks):
        job.validate_frames(tasks[task - 1])
        with job.lock_output():
            job.write_frames(tasks[task - 1])
    else:
        raise SettingsError("task", f"the plan has no task {task} in stage {stage}", "Write the job again")


def _choose_device(requested: Literal["cpu", "cuda"] | None, reporter: ProgressReporter) -> Literal["cpu", "cuda"]:
    """A job fixes the device, since CPU and GPU results differ and a sequence must not mix them."""
    if not requested:
        reporter.notify("The job runs on CPUs. Give --device cuda for GPUs")
    return requested or "cpu"


def _build_finish_stage(builder: ArgumentBuilder, number: int, workload: Workload, writer: FrameWriter) -> Stage:
    memory_mib = workload.estimate_finish_mib(len(writer.outputs) if writer.notes.is_merged else 0)
    return builder.build_stage("finish", ["check and tidy"], f"--stage={number}", memory_mib=memory_mib, numbered=False)


def _get_job_name(notes: RunNotes) -> str:
    return notes.pattern.name.split("#")[0].rstrip("._-") or "stylize"


def _check_plan_hash(writer: FrameWriter, expected: str, actual: str) -> None:
    if actual != expected:
        cause = "its frames are not those that the job was planned for"
        raise CacheError(str(writer.files.pattern), cause, "Write the job again")


def _hash_apply_plan(job: ApplyJob) -> str:
    return hash_json([list(job.writer.outputs), job.record])[:12]


def prepare_worker_weights(settings: ResolvedSettings, shared_directory: Path) -> str | None:
    """Return a validated weights directory. Workers download nothing, so cached weights are copied by default."""
    if settings.solver.method == "network":
        return None
    is_used: dict[weights.NetworkName, object] = {
        "vgg": True,
        "inception": settings.objective.pattern,
        "clip": settings.objective.prompt,
    }
    directory = settings.objective.weights_directory or os.environ.get(weights.WEIGHTS_DIRECTORY_VARIABLE)
    for network in filter(is_used.get, is_used):
        weights.load_weights(directory, network)
        if not directory:
            cached_path = user_cache_path("vfx-stylize") / weights.PRETRAINED_MODELS[network].file_name
            with atomic_path(shared_directory / "weights" / cached_path.name) as partial:
                shutil.copyfile(cached_path, partial)
    return directory or str(shared_directory / "weights")


def _hash_plan(job: FileJob, stages: list[list[Task]]) -> str:
    return hash_json([job.numbers, [[(task.keyframes, task.frames) for task in tasks] for tasks in stages]])[:12]


def build_wedge_job(
    source: PathLike,
    output: Path,
    vary: Mapping[str, Sequence[Any]],
    size: int,
    values: Mapping[str, Any],
    reporter: ProgressReporter,
    overwrite: bool,
) -> Job:
    files, variants = check_wedge(source, output, vary, values, overwrite)
    workloads = []
    for variant in variants:
        frame = open_files(files, [get_middle_frame(files, variant)], variant, reporter)
        frame.source.validate_frame(0)
        workloads.append(Workload.measure(frame, [0]))
    builder = ArgumentBuilder("wedge", str(files.pattern))
    builder.add_flags({"vary": [_format_wedge_value(builder, name, value) for name in vary for value in vary[name]]})
    fixed = {name: getattr(variants[0], name) for name in values if name not in vary}
    fixed |= {"size": size, "overwrite": overwrite}
    resolved, memory_mib = [each.shot.settings for each in workloads], max(map(Workload.estimate_solve_mib, workloads))
    return _build_single_task_job(builder, output, fixed, resolved, memory_mib, reporter)


def build_training_job(
    sources: Sequence[PathLike], output: Path, options: Mapping[str, Any], reporter: ProgressReporter, overwrite: bool
) -> Job:
    config = TrainingConfig.from_request(sources, output, options, reporter, overwrite)
    training, settings = split_options(options)
    values = {name: getattr(training if name in TRAINING_SPECS else settings, name) for name in options}
    values["overwrite"] = overwrite
    builder = ArgumentBuilder("train", *(str(shot.pattern) for shot in config.shots))
    if training.start_from and is_file_name(training.start_from):
        values["start_from"] = builder.register_path(training.start_from)
    memory_mib = estimate_training_mib(
        Workload.measure(shot, select_measured_frames(shot.source)) for shot in config.sources
    )
    return _build_single_task_job(builder, output, values, [resolve_settings(settings)], memory_mib, reporter)


def _build_single_task_job(
    builder: ArgumentBuilder,
    output: Path,
    values: Mapping[str, Any],
    variants: Iterable[ResolvedSettings],
    memory_mib: int,
    reporter: ProgressReporter,
) -> Job:
    """`values` become flags, and `variants` decide the weights."""
    command, device = builder.arguments[0], _choose_device(values.get("device"), reporter)
    by_networks = {}
    for variant in variants:
        objective = variant.objective
        by_networks[variant.solver.method == "network", bool(objective.pattern), bool(objective.prompt)] = variant
    directories = [prepare_worker_weights(variant, output.parent / NOTES_DIRECTORY) for variant in by_networks.values()]
    machine_values = {"device": device, "weights": next(filter(None, directories), None)}
    builder.add_flags({**values, **machine_values, "output": builder.register_path(output)})
    stage = builder.build_stage(command, [output.name], memory_mib=memory_mib, gpu=device == "cuda", numbered=False)
    return Job(f"{command} {output.stem}", (stage,))


def _format_wedge_value(builder: ArgumentBuilder, name: str, value: Any) -> str:
    validated = map_paths({name: getattr(Settings.from_mapping({name: value}), name)}, builder.register_path)[name]
    items = validated if SPECS[name].many else [validated]
    if len(items) != 1 or items[0] is None or SPECS[name].group == "Machine":
        remedy = "Vary the look, by one value for each tile"
        raise SettingsError("vary", f"a job cannot try {value!r} for {name}", remedy)
    return f"{name}={items[0]}"
