"""Stylizing files, and frames in memory."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from vfx_stylize.caches.sequence import parse_frames
from vfx_stylize.errors import SettingsError
from vfx_stylize.pipeline.file_job import FileJob
from vfx_stylize.pipeline.resolve import open_shot
from vfx_stylize.pipeline.result_store import FrameResult, ResultStore
from vfx_stylize.pipeline.settings_file import write_settings_file
from vfx_stylize.pipeline.validation import check_paintings, load_styles
from vfx_stylize.pipeline.workers import run_workers
from vfx_stylize.progress import ProgressReporter, Report
from vfx_stylize.settings import Settings
from vfx_stylize.sources.conventions.assembled_frame import get_stored_file
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.shot_files import CACHED_FILE_COUNT, PathLike, ShotFiles


class MemoryResultStore(ResultStore):
    def __init__(self, displacement_name: str | None) -> None:
        self.displacement_name = displacement_name
        self.frames: list[Any] = []

    def write_frame(self, result: FrameResult) -> None:
        changes = result.changes.restore_to_file(result.file, self.displacement_name)
        self.frames.append(cast(MemoryFrame, get_stored_file(result.file)).apply_changes(changes))


def stylize_files(
    files: ShotFiles,
    output: PathLike,
    settings: Settings,
    reporter: ProgressReporter,
    worker_count: int = 1,
    force: bool = False,
    overwrite: bool = False,
    settings_path: Path | None = None,
) -> Report:
    job = FileJob(files, output, settings, reporter, overwrite, force)
    frames = job.validate_pending_frames(force)
    with job.lock_output():
        if force:
            job.invalidate_frames(frames)
        if worker_count > 1 and len(frames) > 1:
            run_workers(job, frames, worker_count)
        else:
            job.run_frames(frames)
        report = job.finalise()
    if settings_path:
        write_settings_file(settings_path, settings, job.shot.settings, report)
    return report


def stylize_memory(
    frames: Sequence[Any],
    voxel_size: float,
    settings: Settings,
    reporter: ProgressReporter,
    settings_path: Path | None = None,
) -> list[Any]:
    """`frames` are numbered from 1."""
    if settings.save_edits:
        raise SettingsError("save_edits", "edits are kept beside files, and there are none", "Leave it out")
    all_numbers = range(1, len(frames) + 1)
    numbers = parse_frames(settings.frames) if settings.frames else all_numbers
    if not frames or numbers[0] < 1 or numbers[-1] > len(frames) or any(number % 1 for number in numbers):
        raise SettingsError("frames", f"{len(frames)} frames were given", "Give frames, and count them from 1")
    styles = load_styles(settings)
    check_paintings(settings, all_numbers)

    @lru_cache(CACHED_FILE_COUNT)
    def open_frame(number: int) -> MemoryFrame:
        return MemoryFrame(Path(f"frame {number}"), frames[number - 1], voxel_size)

    shot = open_shot({number: partial(open_frame, number) for number in all_numbers}, settings, reporter.notify)
    indices, store = [number - 1 for number in numbers], MemoryResultStore(settings.displacement)
    for index in indices:
        shot.source.validate_frame(index)

    from vfx_stylize.pipeline.run import run_shot  # Loads PyTorch, which bad input should not wait for.

    report = run_shot(shot, indices, styles, store, reporter)
    if settings_path:
        write_settings_file(settings_path, settings, shot.settings, report)
    return store.frames
