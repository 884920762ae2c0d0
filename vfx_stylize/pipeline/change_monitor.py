"""Telling the user when a run changes nothing, or almost nothing, and why."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vfx_stylize.caches.sequence import format_frames
from vfx_stylize.domains.domain import Domain
from vfx_stylize.sources.source import FrameChanges
from vfx_stylize.sources.style_image import Style

MIN_VISIBLE_CHANGE = 0.01
"""In the units of `Domain.measure_change`."""
LOW_FACTOR = 0.2
"""A strength or a contrast up to this explains a small change."""
MIN_STYLE_DEVIATION = 0.01


@dataclass
class ChangeMonitor:
    domain: Domain
    styles: Sequence[Style | None]
    _numbers: list[int] = field(default_factory=list)
    _max_change: float | None = None
    """None while all frames are empty."""

    def record_frame(self, index: int, changes: FrameChanges) -> None:
        """Frames are measured only until one has changed visibly."""
        self._numbers.append(self.domain.shot.source.numbers[index])
        if not self._is_visible and (change := self.domain.measure_change(index, changes)) is not None:
            self._max_change = max(change, self._max_change or 0)

    def get_notice(self) -> str | None:
        if self._is_visible or not self._numbers:
            return None
        frames = f"frame{'s' * (len(self._numbers) > 1)} {format_frames(self._numbers)}"
        if self._max_change is None:
            return f"Nothing changes in {frames}: there is nothing to stylize, though there is in other frames"
        amount = f"Almost nothing (at most {self._max_change:.2%})" if self._max_change >= 5e-5 else "Nothing"
        return f"{amount} changes in {frames}: {self._find_cause()}"

    @property
    def _is_visible(self) -> bool:
        return (self._max_change or 0) >= MIN_VISIBLE_CHANGE

    def _find_cause(self) -> str:
        """Return the first cause that applies. Those that are certain come before those that are likely."""
        settings, statistics = self.domain.settings, self.domain.statistics
        controls, objective, solver = settings.controls, settings.objective, settings.solver
        strength, outline, interior, blend = (
            max(map(curve.evaluate, self._numbers))
            for curve in (controls.strength, controls.outline, controls.interior, objective.blend)
        )
        can_move = "position" in solver.attributes and solver.max_displacement > LOW_FACTOR
        can_scale = "density" in solver.attributes and solver.max_gain > 1 + LOW_FACTOR
        styles = [style for style in self.styles if style]
        is_flat = bool(styles) and all(style.grey[style.alpha > 0].std() < MIN_STYLE_DEVIATION for style in styles)
        causes = (
            (strength <= LOW_FACTOR, f"--strength is at most {strength:g} there"),
            (max(outline, interior) <= LOW_FACTOR, f"--outline is {outline:g} and --interior is {interior:g}"),
            (settings.edit_from, "little of it lies where the surface of --edit-from moved. Check --transform"),
            (not objective.has_style, "there is no style, and the paint-overs change little there"),
            (
                not (can_move or can_scale or "colour" in solver.attributes),
                f"--reach {solver.max_displacement:g} and --max-gain {solver.max_gain:g} allow almost no edit",
            ),
            (not objective.has_main_style and blend <= LOW_FACTOR, f"--blend is at most {blend:g} there"),
            (settings.values["mask"], "--mask is near 0 on almost all of the simulation. Check its range"),
            (not objective.has_main_style, "the masks of --style-for cover almost nothing. Check their ranges"),
            (is_flat, "the style image is one flat tone"),
            (objective.contrast is not None and objective.contrast <= LOW_FACTOR, "--contrast flattens the style"),
            (settings.render.camera_tracks, "the camera sees little of the simulation there"),
            (solver.step_count, f"--steps {solver.step_count} is too few for motifs to form"),
        )
        sizes = f"extinction {statistics.extinction:.4g} and style size {statistics.style_size:.4g}"
        default_cause = f"at {sizes} it is too faint or too small for the style's motifs. Change those, or --upres"
        return next((cause for applies, cause in causes if applies), default_cause)
