"""The displacement that another shot's surface took, for the `edit_from` setting."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from vfx_stylize.errors import CacheError
from vfx_stylize.pipeline.edit_file import EditFile, get_edit_path
from vfx_stylize.pipeline.run_notes import RunNotes

if TYPE_CHECKING:
    from vfx_stylize.fields.volume import Volume


@dataclass(frozen=True)
class SolvedShot:
    pattern: str
    """The output of a run that saved its edits."""

    def open_edit(self, number: int) -> EditFile:
        path = get_edit_path(self._notes.get_frame_path(number))
        if not path.is_file():
            remedy = "Run the surface with --save-edits, on these frames and those beside them"
            raise CacheError(path, "there is no such edit", remedy)
        file = EditFile.from_path(path)
        file.check_provenance()
        if file.provenance["settings"].get("renderer") != "liquid" or "grid" not in file.provenance["settings"]:
            raise CacheError(path, "it is the edit of smoke or particles", "Give --edit-from a level set or a mesh")
        return file

    def read_offsets(self, number: int) -> Volume | None:
        return self.open_edit(number).read_surface_offsets()

    @cached_property
    def _notes(self) -> RunNotes:
        return RunNotes(self.pattern)
