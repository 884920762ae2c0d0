"""The report's HTML page. All data from a shot is embedded as JSON, which the page's script inserts as text only."""

import base64
import hashlib
import io
import json
import math
from dataclasses import asdict, dataclass
from importlib.resources import files
from string import Template
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

FORMAT_VERSION = 1
JPEG_QUALITY = 86

type FrameState = Literal["finished", "stale", "missing", "unreadable"]


@dataclass(frozen=True, kw_only=True)
class ReportFrame:
    number: int
    state: FrameState
    before: str
    """An image, as a data URL."""
    after: str | None = None
    style: float | None = None
    flicker: float | None = None
    mass: float | None = None
    """The change in mass, relative to the source's."""
    time: float | None = None


@dataclass(frozen=True, kw_only=True)
class ReportPage:
    title: str
    fps: float
    facts: dict[str, str]
    settings: dict[str, str]
    defaults: dict[str, str]
    """The settings that have their default values."""
    notes: list[str]
    style_picture: str | None
    frames: list[ReportFrame]

    def render_html(self) -> str:
        template, style, script = (
            files(__package__).joinpath(f"page.{extension}").read_text("utf-8") for extension in ("html", "css", "js")
        )
        shot = {"format": FORMAT_VERSION, **asdict(self)}
        for frame in shot["frames"]:
            frame |= {
                key: None for key, value in frame.items() if isinstance(value, float) and not math.isfinite(value)
            }
        data = json.dumps(shot).replace("<", "\\u003c")
        hashes = {"style_hash": _compute_csp_hash(style), "script_hash": _compute_csp_hash(script)}
        return Template(template).substitute(hashes, style=style, script=script, data=data)


def encode_jpeg_data_url(pixels: NDArray[np.uint8], size: int) -> str:
    """Encode (H, W, 3) `pixels` as a JPEG whose longer side is at most `size`."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((size, size), Image.Resampling.LANCZOS)
    image.save(buffer, "JPEG", quality=JPEG_QUALITY, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _compute_csp_hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
