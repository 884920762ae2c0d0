"""Progress, notices and results that a job reports to its caller. The library itself prints nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vfx_stylize.caches.sequence import format_frames
from vfx_stylize.errors import Cancelled


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    """In steps of about equal length."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The settings that a job used, with its measured defaults. Those are None if it had nothing to solve."""

    device: str
    grid: str | None
    """None for particles."""
    up: str
    method: str = "transport"
    renderer: str = "unlit"
    extinction: float | None = None
    style_size: float | None = None
    cell_size: float | None = None
    velocity_scale: float | None = None
    """Also None for a single frame, and where the motion is estimated from the density."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """The state of an output's frames, by frame number, relative to `source` and `settings`."""

    source: str
    settings: Mapping[str, Any]
    finished: tuple[int, ...]
    stale: tuple[int, ...]
    """On disk, but corrupt, or computed from other inputs or settings, or by a release with other results."""
    missing: tuple[int, ...]
    seconds: Mapping[int, float]
    """The elapsed time of each finished frame."""
    leftover: tuple[int, ...] = ()
    """On disk, but with no input frame, as after a shorter take of the simulation."""

    def __str__(self) -> str:
        rows = {"finished": self.finished, "stale": self.stale, "missing": self.missing}
        rows |= {"leftover": self.leftover} if self.leftover else {}
        return "\n".join(f"{name:9}{len(row):6}  {format_frames(row)}".rstrip() for name, row in rows.items())


class Cancellation:
    """An `on_progress` callback through which any thread can cancel the job at its next step."""

    def __init__(self, on_progress: Callable[[Progress], None] | None = None) -> None:
        self._on_progress, self.cancelled = on_progress, False

    def cancel(self) -> None:
        self.cancelled = True

    def __call__(self, progress: Progress) -> None:
        if self._on_progress:
            self._on_progress(progress)
        if self.cancelled:
            raise Cancelled


class ProgressReporter:
    """A caller's optional callbacks. An exception raised in one stops the job."""

    def __init__(
        self, on_progress: Callable[[Progress], None] | None = None, on_notice: Callable[[str], None] | None = None
    ) -> None:
        self._on_progress, self._on_notice = on_progress, on_notice
        self._sent_notices: set[str] = set()
        self._done = self._total = 0

    def set_total(self, total: int) -> None:
        self._done, self._total = 0, max(total, 1)
        self.advance(0)

    def advance(self, steps: int) -> None:
        self._done = min(self._done + steps, self._total)
        if self._on_progress:
            self._on_progress(Progress(self._done, self._total))

    def notify(self, notice: str) -> None:
        """Send `notice`, unless it was already sent."""
        if self._on_notice and notice not in self._sent_notices:
            self._sent_notices.add(notice)
            self._on_notice(notice)
