"""Previews and labelled contact sheets for the picture scripts."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import vfx_stylize
from vfx_stylize_sims.plume import write_plume

PICTURE_DIRECTORY = Path(__file__).parent
PLUME_RESOLUTION, PLUME_FRAME_COUNT = 128, 24
FONT_SIZE, LINE_HEIGHT, LABEL_MARGIN = 15, 18, 6

type Tiles = dict[str, Image.Image]
"""Images by label."""


def load_plume(directory: Path) -> str:
    """Return the frame pattern of a sample plume in `directory`, and simulate it if it is not there."""
    if not (directory / f"plume.{PLUME_FRAME_COUNT:04d}.vdb").exists():
        write_plume(directory, resolution=PLUME_RESOLUTION, frames=PLUME_FRAME_COUNT)
    return str(directory / "plume.####.vdb")


def render_preview(source: str | Path, stylized: str | Path | None = None, **settings: Any) -> Image.Image:
    with tempfile.TemporaryDirectory() as directory:
        vfx_stylize.preview(source, stylized, output=(path := Path(directory, "preview.png")), **settings)
        return Image.open(path).convert("RGB")


def render_pair(source: str | Path, stylized: str | Path, **settings: Any) -> tuple[Image.Image, Image.Image]:
    """Return the source half and the stylized half of a one-frame preview."""
    preview = render_preview(source, stylized, **settings)
    width, height = preview.size
    return preview.crop((0, 0, width // 2, height)), preview.crop((width // 2, 0, width, height))


def save_sheet(name: str, tiles: Iterable[tuple[str, Image.Image]], column_count: int | None = None) -> None:
    """Write NAME.jpg, with each image centred above its label. By default the sheet has one row."""
    tiles = list(tiles)
    column_count = column_count or len(tiles)
    widths = [max(image.width for _, image in tiles[column::column_count]) for column in range(column_count)]
    lefts = [0, *itertools.accumulate(widths)]
    image_height = max(image.height for _, image in tiles)
    row_height = image_height + LABEL_MARGIN + LINE_HEIGHT * max(len(label.splitlines()) for label, _ in tiles)
    sheet = Image.new("RGB", (lefts[-1], row_height * -(-len(tiles) // column_count)))
    draw = ImageDraw.Draw(sheet)
    for index, (label, image) in enumerate(tiles):
        row, column = divmod(index, column_count)
        centre, top = lefts[column] + widths[column] // 2, row * row_height
        sheet.paste(image, (centre - image.width // 2, top + (image_height - image.height) // 2))
        draw.text((centre, top + image_height + 2), label, "silver", anchor="ma", align="center", font_size=FONT_SIZE)
    save_picture(name, sheet)


def save_picture(name: str, image: Image.Image) -> None:
    image.convert("RGB").save(PICTURE_DIRECTORY / f"{name}.jpg", quality=88)
