"""Images and videos with a marker that identifies them as the product's own output."""

import zlib
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.outputs.ownership import OutputKind

MARKER = "vfx-stylize preview"
STRUCTURAL_KEYS = {"jfif", "jfif_version", "jfif_unit", "jfif_density"}
STRUCTURAL_KEYS |= {"version", "background", "loop", "duration", "extension", "transparency"}
"""The keys that Pillow reports for a JPEG or GIF that it saved with no metadata."""
X264_OPTION = b"crf=16.0"
MIN_GIF_MILLISECONDS = 20
"""Browsers show a frame with a shorter duration for 100 milliseconds."""

type Pixels = NDArray[np.uint8]
"""(rows, columns, 3)."""


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if (pixels == pixels[..., :1]).all() else pixels)


def save_image(path: Path, image: Image.Image) -> None:
    """Write a PNG or a JPEG. A PNG's marker includes its pixels' checksum, so a paint-over is the artist's file."""
    text = PngImagePlugin.PngInfo()
    text.add_text(MARKER, _compute_checksum(image))
    with atomic_path(path) as temporary:
        image.save(temporary, pnginfo=text, comment=MARKER, quality=92)


def save_gif(path: Path, frames: Iterable[Pixels], fps: float) -> None:
    first, *rest = map(to_image, frames)
    with atomic_path(path) as temporary:
        duration = max(round(100 / fps) * 10, MIN_GIF_MILLISECONDS)
        first.save(temporary, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, comment=MARKER)


def save_mp4(path: Path, frames: Iterable[Pixels], fps: float) -> None:
    import av

    with atomic_path(path) as temporary, temporary.open("wb") as file, av.open(file, "w", "mp4") as video:
        video.metadata["comment"] = MARKER
        stream: Any = video.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "16"})
        for index, pixels in enumerate(frames):
            if index == 0:
                codec = stream.codec_context
                codec.pix_fmt, (codec.height, codec.width) = "yuv420p", pixels.shape[:2]
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())


def _is_preview(path: Path) -> bool:
    """A preview with no marker is recognised by its encoder's defaults and its black surround."""
    if path.suffix.lower() == ".mp4":
        return _is_preview_video(path)
    try:
        with Image.open(path) as image:
            if MARKER in image.info:
                return bool(image.info[MARKER] == _compute_checksum(image))
            if image.info.get("comment") == MARKER.encode():
                return True
            return image.info.keys() <= STRUCTURAL_KEYS and image.mode in ("L", "P", "RGB") and _has_black_border(image)
    except Image.DecompressionBombError, SyntaxError, ValueError:
        return False


def _is_preview_video(path: Path) -> bool:
    import av

    try:
        with path.open("rb") as file:
            has_our_options = X264_OPTION in file.read(4096)
            file.seek(0)
            with av.open(file, "r", "mp4") as video:
                if video.metadata.get("comment") == MARKER:
                    return True
                return has_our_options and _has_black_border(next(video.decode(video=0)).to_image())
    except av.FFmpegError, StopIteration:
        return False


def _has_black_border(image: Image.Image) -> bool:
    pixels = np.asarray(image.convert("L"))
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return bool((border < 8).mean() > 0.9)


def _compute_checksum(image: Image.Image) -> str:
    return f"{zlib.crc32(image.tobytes()):08x}"


PREVIEW = OutputKind("an unmodified preview from vfx-stylize", _is_preview)
