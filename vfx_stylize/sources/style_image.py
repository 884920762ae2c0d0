"""A style's pixels, from an image file or a built-in name."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vfx_stylize.errors import StyleError
from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES, apply_palette
from vfx_stylize.sources.image_file import RgbaImage, read_image

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
MAX_INK_DEVIATION = 0.05
"""The standard deviation of colour below which an image's drawing is all in its alpha."""
MAX_STROKE_WIDTH = 0.05
"""Relative to the image's size. Opaque regions narrower than this are strokes, and wider ones are cut-outs."""
MAX_CUTOUT_FRACTION = 0.25
"""The fraction of the alpha of line art that may lie in cut-outs."""
MAX_DARK_INK_LUMA = 0.7
MIN_IMAGE_SIZE = 8
MAX_ASPECT_RATIO = 4
"""A style's height is cropped to this multiple of its width."""
MAX_RMS_GRADIENT = 0.13
"""The RMS difference between neighbouring pixels above which a style's contrast is reduced."""


def _flatten_line_art(image: RgbaImage) -> RgbaImage:
    """Composite strokes on transparency over white, or light ones over black. A cut-out keeps its alpha as a mask."""
    alpha = image.alpha
    if alpha.min() == alpha.max():
        return image
    from scipy.ndimage import minimum_filter

    colours, weights = image.rgb[alpha > 0], alpha[alpha > 0].astype(np.float64)
    ink = np.average(colours, 0, weights)
    has_one_ink = np.average((colours - ink) ** 2, 0, weights).max() < MAX_INK_DEVIATION**2
    cutouts = minimum_filter(alpha, max(round(MAX_STROKE_WIDTH * math.sqrt(alpha.size)), 3))
    if not has_one_ink and cutouts.sum() > MAX_CUTOUT_FRACTION * alpha.sum():
        return image
    background = np.float32(ink @ LUMA_WEIGHTS < MAX_DARK_INK_LUMA)
    return RgbaImage(background + (image.rgb - background) * alpha[..., None], np.ones_like(alpha))


@dataclass(frozen=True, eq=False)
class Style:
    grey: NDArray[np.float32]
    """(H, W) in 0..1, where 1 is high density. Zero where the image is transparent."""
    alpha: NDArray[np.float32]
    rgb: NDArray[np.float32]
    """(H, W, 3) display-referred. Zero where the image is transparent."""

    @classmethod
    def from_path_or_name(cls, path_or_name: str) -> Self:
        """Load a style. A built-in name takes precedence over a file, unless written as a path, such as ./swirls."""
        if path_or_name in BUILTIN_STYLES:
            grey = BUILTIN_STYLES[path_or_name]().copy()
            return cls(grey, np.ones_like(grey), apply_palette(path_or_name, grey))
        path = Path(path_or_name)
        if not path.is_file():
            remedy = f"Check the path, or use one of {', '.join(BUILTIN_STYLES)}"
            raise StyleError(path, "there is no such picture or style", remedy)
        image = _flatten_line_art(read_image(path))
        grey = image.rgb @ np.array(LUMA_WEIGHTS, np.float32) * image.alpha
        return cls(grey, image.alpha, image.rgb * image.alpha[..., None])

    @property
    def digest(self) -> str:
        """SHA-256 of the pixels, which is independent of the file that they came from."""
        pixels = np.round(np.dstack([self.rgb, self.alpha]) * 255).astype(np.uint8)
        return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()

    def compute_safe_contrast(self, width: int) -> float:
        """Return a factor that limits fine contrast to a photograph's. More drives the density to black and white."""
        pixels, alpha = self.resize_to_width(width)
        grey = pixels[..., 0]
        squared_gradient = np.diff(grey, axis=0)[:, 1:] ** 2 + np.diff(grey, axis=1)[1:] ** 2
        neighbour_alpha = np.minimum(alpha[:-1, 1:], alpha[1:, :-1])
        min_alpha = np.minimum(alpha[1:, 1:], neighbour_alpha)
        weights = min_alpha**4 + 1e-9
        rms_gradient = np.float32(np.sqrt(np.average(squared_gradient, weights=weights)))
        return float(np.float32(MAX_RMS_GRADIENT) / np.maximum(rms_gradient, np.float32(MAX_RMS_GRADIENT)))

    def resize_to_width(
        self, width: int, contrast: float = 1.0, *, colour: bool = False, angle: float = 0.0
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the (H, W, 1 or 3) pixels and alpha, `width` pixels wide, rotated anticlockwise by `angle` degrees."""
        rows, columns = self.grey.shape
        crop_height = min(rows, MAX_ASPECT_RATIO * columns)
        size = (max(width, MIN_IMAGE_SIZE), max(round(width * crop_height / columns), MIN_IMAGE_SIZE))
        box = (0, (rows - crop_height) // 2, columns, (rows - crop_height) // 2 + crop_height)
        *planes, alpha = (
            np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.LANCZOS, box)).clip(0, 1)
            for plane in (*(np.moveaxis(self.rgb, 2, 0) if colour else [self.grey]), self.alpha)
        )
        pixels = np.dstack(planes)
        mean = pixels.sum(axis=(0, 1)) / max(alpha.sum(), 1e-9) * alpha[..., None]
        pixels = mean + np.float32(contrast) * (pixels - mean)
        if angle % 360:
            from scipy.ndimage import rotate

            # The corners that rotation adds have zero alpha, and are mirrored so that they add no edge.
            pixels, alpha = rotate(pixels, angle, mode="mirror"), rotate(alpha, angle, order=1)
        return pixels.clip(0, 1), alpha
