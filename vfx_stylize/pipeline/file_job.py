"""A shot from files to files: validated before any work, run whole or task by task, and resumed where it stopped."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager

from vfx_stylize.caches.sequence import format_frames
from vfx_stylize.errors import OutputError
from vfx_stylize.pipeline.cache_keys import CacheKeys
from vfx_stylize.pipeline.file_store import FileResultStore
from vfx_stylize.pipeline.resolve import build_keyframe_graph
from vfx_stylize.pipeline.run_notes import RunNotes
from vfx_stylize.pipeline.shot_defaults import open_with_defaults
from vfx_stylize.pipeline.tasks import Task, iter_dependent_frames, plan_tasks
from vfx_stylize.pipeline.validation import check_paintings, load_styles
from vfx_stylize.pipeline.writer import FrameWriter
from vfx_stylize.progress import ProgressReporter, Report
from vfx_stylize.settings import Settings
from vfx_stylize.sources.model_file import ModelFile
from vfx_stylize.sources.shot_files import PathLike, ShotFiles
from vfx_stylize.sources.source import Shot


class FileJob:
    """Frames are indices from 0, except where they are called numbers."""

    def __init__(
        self,
        files: ShotFiles,
        output: PathLike,
        settings: Settings,
        reporter: ProgressReporter,
        overwrite: bool = False,
        force: bool = False,
    ) -> None:
        """With `force`, the defaults that are stored with `output` are ignored."""
        numbers = files.select_frames(settings.frames)
        self.files, self.settings, self.reporter, self.styles = files, settings, reporter, load_styles(settings)
        check_paintings(settings, files.files)
        look = self.styles[0] or (ModelFile.from_path_or_name(settings.model) if settings.model else None)
        style_hash = look.digest if look else None
        cache_keys = CacheKeys(files, settings)

        def open_shot(shot_numbers: list[int]) -> Shot:
            stored = None if force else RunNotes(output).read_defaults(shot_numbers[0])
            shot, self.defaults = open_with_defaults(
                files, shot_numbers, set(numbers), settings, reporter, cache_keys, stored
            )
            return shot

        self.writer = FrameWriter(
            files, numbers, output, settings, open_shot, style_hash=style_hash, overwrite=overwrite
        )
        self.shot, self.notes, self.output_frames = self.writer.shot, self.writer.notes, self.writer.output_frames
        self.numbers, self.graph = self.shot.source.numbers, build_keyframe_graph(self.shot)
        self.store = FileResultStore(self.writer, self.graph, settings, cache_keys, self.defaults)
        if self.defaults.frame_count < len(self.numbers):
            frames = self.describe_frames(range(self.defaults.frame_count))
            reporter.notify(f"The defaults are kept from {frames}. `run --force` decides them again")

    def plan_stages(self, chunk: int | None, frames: Sequence[int] | None = None) -> list[list[Task]]:
        return plan_tasks(self.graph, self.output_frames if frames is None else frames, chunk)

    def lock_output(self) -> AbstractContextManager[None]:
        return self.writer.lock_output(f"{self.store.cache_keys.look_hash} {self.store.cache_keys.shot_hash}")

    def validate_pending_frames(self, force: bool = False) -> list[int]:
        """Validate and return the frames that are not current, or with `force` all of them."""
        self.notify_leftovers()
        frames = self.output_frames if force else self.find_pending_frames(self.output_frames)
        self.writer.validate_frames(frames)
        return frames

    def find_pending_frames(self, frames: Sequence[int]) -> list[int]:
        pending = [index for index in frames if not self.store.is_current(index)]
        if current := sorted(set(frames) - set(pending)):
            self.reporter.notify(f"Finished already, and kept: {self.describe_frames(current)}")
        return pending

    def invalidate_frames(self, frames: Sequence[int]) -> None:
        self.notes.invalidate_frames(self._get_numbers(frames), self._list_keyframe_numbers())

    def notify_leftovers(self) -> None:
        if numbers := self.notes.find_leftovers(self.files.files):
            frames = _describe_numbers(numbers)
            self.reporter.notify(f"Leftover in {self.notes.pattern}, with no input frame, and not deleted: {frames}")

    def run_task(self, task: Task, retained_keyframes: Collection[int]) -> None:
        """`retained_keyframes` are those that any task of the plan shares."""
        frames = self.find_pending_frames(task.frames)
        self.writer.validate_frames(frames)
        is_needed = not all(map(self.store.is_current, iter_dependent_frames(self.graph, task, self.output_frames)))
        with self.lock_output():
            self.run_frames(frames, sorted(task.shared_keyframes) if is_needed else (), retained_keyframes)

    def run_frames(
        self, frames: Sequence[int], shared_keyframes: Sequence[int] = (), retained_keyframes: Collection[int] = ()
    ) -> None:
        """Write `frames`, and solve `shared_keyframes`. Only `retained_keyframes` stay on disk afterwards."""
        shared_keyframes = [index for index in shared_keyframes if self.store.load_keyframe(index) is None]
        if frames or shared_keyframes:
            from vfx_stylize.pipeline.run import run_shot  # Loads PyTorch, which bad input should not wait for.

            measured_indices = self.defaults.measured_indices
            with self.store.open_for_writing(retained_keyframes):
                run_shot(self.shot, frames, self.styles, self.store, self.reporter, shared_keyframes, measured_indices)

    def finalise(self, unverified_frames: Iterable[int] = ()) -> Report:
        """Check that `unverified_frames` are current, complete the output, and remove keyframes and partial files."""
        if stale := [index for index in unverified_frames if not self.store.is_current(index)]:
            cause = f"it lacks {self.describe_frames(stale)}, or has them from other inputs, settings or releases"
            raise OutputError(str(self.notes.pattern), cause, "Run their tasks again, on one release of vfx-stylize")
        self.writer.merge_frames()
        frames, checkpoints = self._get_numbers(self.output_frames), self._get_numbers(self.store.checkpoints)
        self.notes.remove_temporary_files(frames, self._list_keyframe_numbers(), checkpoints, self.numbers[0])
        self.store.write_notes()
        return self.notes.read_report(self.numbers[self.output_frames[-1]])

    def describe_frames(self, frames: Sequence[int]) -> str:
        return _describe_numbers(self._get_numbers(frames))

    def _get_numbers(self, frames: Iterable[int]) -> list[int]:
        return [self.numbers[index] for index in frames]

    def _list_keyframe_numbers(self) -> list[int]:
        required = set().union(*map(self.graph.get_required_keyframes, self.output_frames))
        return self._get_numbers(self.graph.get_ancestors(required))


def _describe_numbers(numbers: Sequence[int]) -> str:
    return f"frame{'s' * (len(numbers) > 1)} {format_frames(numbers)}"
