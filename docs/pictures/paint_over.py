"""Render paint-over.jpg, and print the factor by which the distance to the painting falls."""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from sheets import render_pair, render_preview, save_sheet

import vfx_stylize
from vfx_stylize_sims.plume import write_plume

FRAME_NUMBER, SIZE = 20, 360
VIEW: dict[str, Any] = {"renderer": "unlit", "extinction": 6}


def paint_strokes(preview: Image.Image) -> Image.Image:
    """Paint two horns, a face and a notch over `preview`."""
    layer = Image.new("RGBA", preview.size)
    draw = ImageDraw.Draw(layer)

    def to_pixels(*uv: float) -> list[float]:
        return [coordinate * preview.size[index % 2] for index, coordinate in enumerate(uv)]

    for side in (-1, 1):
        horn = [(0.1, 0.34), (0.3, 0.27), (0.38, 0.08), (0.24, 0.2), (0.08, 0.23)]
        draw.polygon(to_pixels(*(coordinate for x, y in horn for coordinate in (0.5 + side * x, y))), "#a0a0a0")
        draw.ellipse(to_pixels(0.46 + side * 0.08, 0.3, 0.54 + side * 0.08, 0.35), "black")
    draw.arc(to_pixels(0.36, 0.3, 0.64, 0.44), 25, 155, "#e0e0e0", 6)
    draw.ellipse(to_pixels(0.55, 0.55, 0.8, 0.67), "black")
    layer = layer.convert("RGBa").filter(ImageFilter.GaussianBlur(2)).convert("RGBA")
    return Image.alpha_composite(preview.convert("RGBA"), layer).convert("L")


def render_sheet(directory: Path) -> None:
    source, output = write_plume(directory, resolution=96, frames=FRAME_NUMBER + 6), directory / "output.####.vdb"

    def render_tile(frame_number: int, camera: str = "front") -> Image.Image:
        return render_pair(source, output, frames=str(frame_number), camera=camera, size=SIZE, **VIEW)[1]

    preview = render_preview(source, frames=str(FRAME_NUMBER), size=SIZE, **VIEW)
    (painting := paint_strokes(preview)).save(painting_path := directory / "painting.png")
    vfx_stylize.stylize(source, output, paint_over=[f"{FRAME_NUMBER}={painting_path}"], **VIEW)

    tiles = {"preview": preview, "painting": painting}
    tiles |= {f"frame {number}": render_tile(number) for number in (FRAME_NUMBER - 4, FRAME_NUMBER, FRAME_NUMBER + 6)}
    tiles[f"frame {FRAME_NUMBER}, 60 degrees"] = render_tile(FRAME_NUMBER, "60,0")
    save_sheet("paint-over", tiles.items())
    images = preview, tiles[f"frame {FRAME_NUMBER}"]
    before, after = (np.linalg.norm(np.asarray(painting, float) - image.convert("L")) for image in images)
    click.echo(f"The distance to the painting falls {before / after:.1f} times")


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        render_sheet(Path(directory))


if __name__ == "__main__":
    main()
