"""Stylize the sample plume with default settings, and path-trace a turntable of it into path-traced.webp."""

from pathlib import Path

import click
from PIL import Image, ImageSequence
from sheets import PICTURE_DIRECTORY, load_plume

import vfx_stylize

VIEW_COUNT, FPS, SIZE = 48, 12, 420


@click.command(help=__doc__)
@click.argument("directory", metavar="WORK", type=click.Path(file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    source, result, animation = load_plume(directory), directory / "swirls.####.vdb", directory / "turntable.gif"
    vfx_stylize.stylize(source, result, style="swirls")
    vfx_stylize.preview(source, result, output=animation, quality="final", albedo=0.5, turntable=VIEW_COUNT, size=SIZE)
    first, *others = (frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(animation)))
    first.save(PICTURE_DIRECTORY / "path-traced.webp", append_images=others, duration=1000 // FPS, quality=80)


if __name__ == "__main__":
    main()
