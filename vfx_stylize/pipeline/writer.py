"""Writing a shot's frames, once everything that can be validated beforehand has been."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import cast

from vfx_stylize.caches.cache import Cache
from vfx_stylize.caches.formats import list_conversion_losses, save_cache
from vfx_stylize.outputs.lock import lock_output
from vfx_stylize.outputs.ownership import check_outputs
from vfx_stylize.outputs.provenance import encode_provenance
from vfx_stylize.pipeline.edit_file import get_edit_path, write_edit
from vfx_stylize.pipeline.inputs.side_files import (
    check_side_outputs,
    get_side_outputs,
    list_shot_inputs,
    write_side_outputs,
)
from vfx_stylize.pipeline.inputs.solved_shot import SolvedShot
from vfx_stylize.pipeline.resolve import build_keyframe_graph
from vfx_stylize.pipeline.result_store import FrameResult
from vfx_stylize.pipeline.run_notes import RunNotes
from vfx_stylize.settings import Settings
from vfx_stylize.sources.collider_source import ColliderSource
from vfx_stylize.sources.conventions.assembled_frame import get_stored_file
from vfx_stylize.sources.shot_files import PathLike, ShotFiles
from vfx_stylize.sources.source import Shot
from vfx_stylize.sources.volume_source import VolumeSource


class FrameWriter:
    def __init__(
        self,
        files: ShotFiles,
        output_numbers: list[int],
        output: PathLike,
        settings: Settings,
        open_shot: Callable[[list[int]], Shot],
        *,
        style_hash: str | None,
        overwrite: bool,
    ) -> None:
        """`open_shot` is called with the contiguous frames around `output_numbers`, once the paths are validated."""
        numbers = files.get_contiguous_frames(output_numbers)
        self.files, self.style_hash, self.overwrite = files, style_hash, overwrite
        self.outputs, self.notes = files.get_output_paths(output, output_numbers), RunNotes(output, len(output_numbers))
        paths = [self.notes.pattern.canonical_path] if self.notes.is_merged else []
        self.outputs = {number: self.notes.get_frame_path(number) for number in self.outputs}
        paths += self.outputs.values()
        paths += [get_edit_path(path) for path in paths if settings.save_edits]
        paths += [path for n, each in self.outputs.items() for path in get_side_outputs(files.files[n], each)]
        check_outputs(paths, list_shot_inputs(files, settings), None)
        self.shot = open_shot(numbers)
        if settings.collider:
            ColliderSource(self.shot.source)  # Validates it.
        self.output_frames = [index for index, number in enumerate(numbers) if number in self.outputs]

    def lock_output(self, look_key: str) -> AbstractContextManager[None]:
        return lock_output(self.notes.pattern.canonical_path, self.outputs.values(), look_key)

    def validate_frames(self, frames: Sequence[int]) -> None:
        source, settings = self.shot.source, self.shot.settings
        if not self.overwrite:
            self.notes.check_replaceable([source.numbers[index] for index in frames], settings.controls.save_edits)
        names = ["Cd" if "colour" in settings.fields.attributes else None, settings.fields.displacement_name]
        added_grids = list(filter(None, names)) if isinstance(source, VolumeSource) else []
        if settings.edit_from:
            solved, graph = SolvedShot(settings.edit_from), build_keyframe_graph(self.shot)
            for index in sorted(set[int]().union(*map(graph.get_edit_frames, frames))):
                solved.open_edit(source.numbers[index])
        for index in frames:
            source.validate_frame(index)
            cache = cast(Cache, source.file_openers[index]())
            if source.layout.domain_paths:
                check_side_outputs(cache.path, self.outputs[source.numbers[index]], self.overwrite, source.notify)
                if "Cd" in added_grids:
                    source.notify("Blender's fluid domain ignores Cd. Import a Volume object, with Color Attribute Cd")
                if settings.fields.upres > 1:
                    source.notify("Blender's fluid domain cannot load --upres. Import a Volume object")
            for notice in list_conversion_losses(cache, self.outputs[source.numbers[index]], added_grids):
                source.notify(notice)

    def merge_frames(self) -> None:
        """Once all frames are written, complete an output that holds them as time samples."""
        if self.notes.is_merged:
            fps, edits_meshes = self.shot.settings.temporal.fps, self.shot.source.is_surface
            self.notes.merge_frames(list(self.outputs), self.files.sampled_path, fps, edits_meshes)

    def write_frame(self, result: FrameResult) -> None:
        source, settings = self.shot.source, self.shot.settings
        changes = result.changes.restore_to_file(result.file, settings.fields.displacement_name)
        cache = cast(Cache, get_stored_file(result.file))
        path = self.outputs[source.numbers[result.index]]
        provenance = encode_provenance(settings.values, self.style_hash, result.report)
        if settings.controls.save_edits:
            input_hash = source.hash_frame(result.index)
            write_edit(get_edit_path(path), result.edit, provenance, input_hash, result.changes.surface_offsets)
        cache = cache.with_point_attributes(changes.points) if changes.points else cache
        added = write_side_outputs(result.file, result.changes.volumes, path, provenance)
        save_cache(cache, path, changes.volumes, provenance, {**added, **changes.added}, up_axis=settings.render.up)
