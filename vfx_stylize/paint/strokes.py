"""Extracting strokes as the difference between a painting and a new render of its preview."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # loads ndimage on first use, so a shot with no painting starts sooner
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.errors import CacheError, SettingsError, StyleError
from vfx_stylize.preview_renderer import PreviewRenderer
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.lit import LitRenderer
from vfx_stylize.sources.image_file import read_image
from vfx_stylize.sources.source import Shot
from vfx_stylize.sources.style_image import LUMA_WEIGHTS

ASPECT_RATIO_TOLERANCE = 0.01
SIZE_TOLERANCE_PIXELS = 2
"""An additional tolerance on each side, since previews have even dimensions."""
MAX_PREVIEW_SIZE = 1024
"""The preview is rendered at the painting's size up to this, and also at this size in case it was downscaled."""
LOW_STROKE_THRESHOLD, HIGH_STROKE_THRESHOLD = 0.015, 0.06
"""Hysteresis thresholds on the difference in luma. Resampling alone differs by less."""
EDGE_CONTRAST_TOLERANCE = 0.25
"""At the preview's edges, the high threshold rises by this fraction of the local contrast."""
MIN_OPAQUE_FRACTION = 0.9
"""A painting that covers less of the smoke is a layer of strokes, and does not show which preview was under it."""


@dataclass(frozen=True, eq=False)
class Strokes:
    """The (rows, columns) luma of the preview and the painting. They are equal outside the strokes."""

    preview_renderer: PreviewRenderer
    """The renderer of the preview that was painted on."""
    viewport: Viewport
    preview_luma: Tensor
    painted_luma: Tensor


class StrokeExtractor:
    """Each of `shots` is the painted frame alone, so that its framing and defaults are those of `preview`.

    They differ only in their renderer. The one whose preview matches most of the painting is used, or else the first.
    """

    def __init__(self, shots: Sequence[Shot], path: str, device: torch.device) -> None:
        self.source, number = shots[0].source, shots[0].source.numbers[0]
        try:
            self.preview_renderers = [PreviewRenderer(shot, device) for shot in shots]
        except CacheError as error:
            cause = f"frame {number} has no preview to paint on: {error.cause}"
            raise SettingsError("paint_over", cause, "Paint on another frame") from error
        self.path, self.viewport = path, self.preview_renderers[0].get_viewport(0)
        rows, columns = read_image(path).alpha.shape
        zoom = max(rows, columns) / max(self.viewport.row_count, self.viewport.column_count)
        sides = np.array([self.viewport.column_count, self.viewport.row_count]) * zoom
        tolerance = ASPECT_RATIO_TOLERANCE * sides + SIZE_TOLERANCE_PIXELS + self._window_rounding_tolerance * zoom
        if (np.abs(sides - (columns, rows)) > tolerance).any():
            cause = f"it is {columns} by {rows}, and frame {number}'s preview would be {sides[0]:.0f} by {sides[1]:.0f}"
            raise StyleError(path, cause, f"Paint on `preview --frames {number}` with this run's view, and do not crop")

    @property
    def _window_rounding_tolerance(self) -> float:
        """In viewport pixels, since a camera's window is rounded to whole pixels."""
        return 0.5 if self.viewport.camera.window else 0.0

    def extract_strokes(self, cell_size: float) -> Strokes | None:
        """Return the strokes with one pixel per cell, or None if nothing was painted."""
        # An editor may convert the untagged preview to its working profile, or only assign that profile.
        paintings = [read_image(self.path, apply_profile=apply_profile) for apply_profile in (True, False)]
        luma_weights, alpha = torch.tensor(LUMA_WEIGHTS), torch.from_numpy(paintings[0].alpha)
        lumas = [torch.from_numpy(painting.rgb) @ luma_weights for painting in paintings]
        # Differences are clamped, so that the unpainted pixels decide and not the paint's own luma.
        renderer, preview, luma = min(
            ((*candidate, luma) for candidate in self._render_candidates(alpha) for luma in lumas),
            key=lambda match: float(((match[1] - match[2]).abs().clamp_max(HIGH_STROKE_THRESHOLD) * alpha).sum()),
        )
        painted = preview.lerp(luma, alpha)
        viewport = self.viewport.scale_resolution(self.viewport.pixel_size / cell_size)
        before, after = (_resize_image(each, viewport.row_count, viewport.column_count) for each in (preview, painted))
        change = (after - before).numpy()
        stroke_mask = np.zeros(change.shape, np.bool_)
        contrast = scipy.ndimage.morphological_gradient(before.numpy(), (3, 3))
        high_threshold = HIGH_STROKE_THRESHOLD + EDGE_CONTRAST_TOLERANCE * contrast
        for signed in (change, -change):
            stroke_mask |= scipy.ndimage.binary_propagation(signed > high_threshold, mask=signed > LOW_STROKE_THRESHOLD)
        if not stroke_mask.any():
            self.source.notify(f"{self.path} does not differ from the preview of frame {self.source.numbers[0]}")
            return None
        after = torch.where(torch.from_numpy(stroke_mask), after, before)
        return Strokes(renderer, viewport, before.to(renderer.device), after.to(renderer.device))

    def _render_candidates(self, alpha: Tensor) -> Iterator[tuple[PreviewRenderer, Tensor]]:
        """Yield the renderer and the luma of each preview that may be under a painting with this `alpha`."""
        size = min(max(alpha.shape), MAX_PREVIEW_SIZE)

        def render_luma(renderer: PreviewRenderer, size: int, is_final: bool = False) -> Tensor:
            image = renderer.render_image(renderer.source, 0, self.viewport, size, is_final=is_final)
            return _resize_image(torch.tensor(image) / 255 @ torch.tensor(LUMA_WEIGHTS), *alpha.shape)

        for renderer in self.preview_renderers:
            yield renderer, (preview := render_luma(renderer, size))
            if (preview * alpha).sum() < MIN_OPAQUE_FRACTION * preview.sum():
                return
            if size < MAX_PREVIEW_SIZE:
                yield renderer, render_luma(renderer, MAX_PREVIEW_SIZE)
            if isinstance(renderer.renderer, LitRenderer):
                yield renderer, render_luma(renderer, size, is_final=True)


def _resize_image(pixels: Tensor, rows: int, columns: int) -> Tensor:
    return F.interpolate(pixels[None, None], (rows, columns), mode="bilinear", antialias=True)[0, 0]
