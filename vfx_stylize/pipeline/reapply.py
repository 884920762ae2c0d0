"""Writing a solved shot again with other controls, from the edits that were saved beside it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from vfx_stylize.caches.sequence import format_frames
from vfx_stylize.errors import CacheError, OutputError, SettingsError
from vfx_stylize.notation import split_cache_reference
from vfx_stylize.outputs.ownership import check_outputs
from vfx_stylize.pipeline.edit_file import EditFile, get_edit_path
from vfx_stylize.pipeline.resolve import build_keyframe_graph, open_files
from vfx_stylize.pipeline.result_store import FrameResult
from vfx_stylize.pipeline.run_notes import RunNotes
from vfx_stylize.pipeline.writer import FrameWriter
from vfx_stylize.progress import ProgressReporter, Report
from vfx_stylize.settings import AFTER_SOLVING, Settings, is_file_name, map_paths
from vfx_stylize.sources.shot_files import PathLike, ShotFiles

if TYPE_CHECKING:
    from vfx_stylize.methods.edit import Edit


class ApplyJob:
    """Frames are indices from 0, except where they are called numbers."""

    def __init__(
        self,
        source: PathLike,
        solved: PathLike,
        output: PathLike,
        values: Mapping[str, Any],
        reporter: ProgressReporter,
        overwrite: bool,
    ) -> None:
        requested = Settings.from_mapping(values)
        for name in [*values, *requested.parse_curves()]:
            if name not in AFTER_SOLVING:
                raise SettingsError(name, "changing it takes a new solve", "Use `run`")
        files, notes = ShotFiles.from_pattern(source), RunNotes(solved)
        with_edits = [number for number in files.files if get_edit_path(notes.get_frame_path(number)).is_file()]
        written = [number for number in files.files if number in with_edits or notes.get_frame_path(number).is_file()]
        numbers = files.select_frames(requested.frames) if requested.frames or not written else written
        if len(files.files) > 1 and not (notes.pattern.is_sequence or notes.is_merged):
            cause = "it is one file, and the input a sequence"
            raise CacheError(solved, cause, "Name the input's frame that it came from")
        self.solved, self.reporter = solved, reporter
        self.values = {name: getattr(requested, name) for name in values}
        self._edit_files = {
            n: EditFile.from_path(get_edit_path(notes.get_frame_path(n))) for n in sorted({*numbers, *with_edits})
        }
        self.record = self._edit_files[numbers[0]].provenance
        self._edit_files[numbers[0]].check_provenance()
        self._settings = settings = _merge_controls(self.record["settings"], requested, values)
        style_hash = self.record.get("style_sha256")
        open_shot = partial(open_files, files, settings=settings, reporter=reporter, is_recorded=True)
        self.writer = FrameWriter(
            files, numbers, output, settings, open_shot, style_hash=style_hash, overwrite=overwrite
        )
        inputs = [path for n, file in self._edit_files.items() for path in (notes.get_frame_path(n), file.path)]
        check_outputs(self.writer.outputs.values(), inputs, None)

    def run(self) -> Report:
        self.validate_frames(self.writer.output_frames)
        with self.lock_output():
            report = self.write_frames(self.writer.output_frames)
            self.merge_frames()
        return report

    def validate_frames(self, frames: Sequence[int]) -> None:
        source = self.writer.shot.source
        for index in frames:
            self._edit_files[source.numbers[index]].check_provenance(self.record)
        self.writer.validate_frames(frames)
        for index in frames:
            if (file := self._edit_files[source.numbers[index]]).input_hash != source.hash_frame(index):
                cause = f"it is not the frame that {file.path} was solved for"
                path = self.writer.files.files[source.numbers[index]]
                raise CacheError(path, cause, "Name the run's own input, or run it again")

    def lock_output(self) -> AbstractContextManager[None]:
        """The key omits directories, which differ between the workers of one job."""
        values = map_paths(asdict(self._settings), os.path.basename)
        return self.writer.lock_output(repr((values, [file.input_hash for file in self._edit_files.values()])))

    def find_largest_frame(self) -> int:
        numbers = self.writer.shot.source.numbers
        return max(self.writer.output_frames, key=lambda index: self._edit_files[numbers[index]].path.stat().st_size)

    def write_frames(self, frames: Sequence[int]) -> Report:
        from vfx_stylize.pipeline.setup import open_domain, start_report  # Loads PyTorch.

        writer = self.writer
        source, graph = writer.shot.source, build_keyframe_graph(writer.shot)
        with open_domain(writer.shot, self.reporter) as domain:

            def load_edit(index: int) -> Edit | None:
                """A neighbour's edit counts only if it was solved by the same run, for this input."""
                file = self._edit_files.get(source.numbers[index])
                if (
                    file
                    and file.provenance == self.record
                    and (index in frames or file.input_hash == source.hash_frame(index))
                ):
                    return file.load_edit(domain.device)
                return None

            report = start_report(domain)
            self.reporter.set_total(len(frames))
            for index in frames:
                domain.evict_before(index - graph.frame_radius)
                edits = {other: domain.cache.load(load_edit, other) for other in graph.get_edit_frames(index)}
                writer.write_frame(FrameResult(index, *domain.apply_edit(index, edits), None, report))
                self.reporter.advance(1)
            return report

    def merge_frames(self) -> None:
        if missing := [number for number, path in self.writer.outputs.items() if not path.is_file()]:
            cause = f"it lacks frames {format_frames(missing)}"
            raise OutputError(str(self.writer.notes.pattern), cause, "Run their tasks again")
        self.writer.merge_frames()


def _merge_controls(recorded: Mapping[str, Any], requested: Settings, values: Mapping[str, Any]) -> Settings:
    """Return the run's settings with the requested controls, each of which also replaces its animation keys."""
    # The edits already include the camera's effect, and the record does not say where its file is.
    stored = Settings.from_mapping({**recorded, "camera": "front", "save_edits": False})
    if stored.collider and is_file_name(stored.collider) and "collider" not in values:
        cause = f"the shot was solved with {stored.collider}"
        raise SettingsError("collider", cause, "Give --collider that file again")
    for flag, mask in () if "mask" in values else stored.parse_masks():
        if flag == "--mask" and mask.file:
            raise SettingsError("mask", f"the shot was solved with {mask.file}", "Give --mask that file again")
    replaced = {*values, *requested.parse_curves()}
    kept = [text for text in stored.animate if replaced.isdisjoint(Settings(animate=(text,)).parse_curves())]
    changes: dict[str, Any] = {name: getattr(requested, name) for name in values}
    changes["animate"] = (*kept, *requested.animate)
    return _drop_solve_inputs(replace(stored, **changes))


def _drop_solve_inputs(settings: Settings) -> Settings:
    """A record has only the names of the scene and of the solve's other files, and saved edits need none of them."""
    velocity = None if split_cache_reference(settings.velocity or "") else settings.velocity
    masked_styles = zip(settings.style_for, settings.parse_masked_styles(), strict=True)
    style_for = tuple(f"1={style}" if mask.file else text for text, (mask, style) in masked_styles)
    return replace(settings, scene=None, edit_from=None, velocity=velocity, style_for=style_for)
