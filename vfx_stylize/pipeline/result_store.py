"""Where a run's frames and keyframes go."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vfx_stylize.caches.tensor_file import NamedArrays
from vfx_stylize.progress import Report
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameChanges

if TYPE_CHECKING:
    from vfx_stylize.methods.edit import Edit


@dataclass(frozen=True)
class FrameResult:
    index: int
    file: FrameData
    changes: FrameChanges
    edit: Edit | None
    report: Report


class ResultStore(ABC):
    """By default it stores no keyframes. They only save work: a missing one is solved again, to the same values."""

    keeps_keyframes = False

    @abstractmethod
    def write_frame(self, result: FrameResult) -> None: ...

    def begin(self) -> None:  # noqa: B027
        """Called once the shot's defaults are measured, before any frame is solved."""

    def has_keyframe(self, index: int) -> bool:
        return False

    def load_keyframe(self, index: int) -> NamedArrays | None:
        return None

    def save_keyframe(self, index: int, arrays: NamedArrays) -> None:  # noqa: B027
        """Called only if `keeps_keyframes`."""
