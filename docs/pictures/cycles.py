"""Render a frame of the sample plume in each built-in style with Blender's Cycles, into styles.jpg.

It needs `blender` on PATH, and takes about five minutes on two cores.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image
from sheets import PLUME_FRAME_COUNT, load_plume, save_sheet

import vfx_stylize

TILE_SIZE = 260, 400


def describe_view(source: str | Path, grid: str = "density") -> dict[str, Any]:
    """Return the framing of a tile of `source`, or of its stylized version, and the defaults of its other fields."""
    volume = vfx_stylize.read(source)[grid]
    low, high = np.array(volume.index_box()) @ volume.world_from_index[:3, :3].T + volume.world_from_index[:3, 3]
    framing = {"centre": ((low + high) / 2).tolist(), "extent": float((high - low).max()), "size": TILE_SIZE}
    return framing | {"up": "y", "yaw": 0, "sun_yaw": -55, "shader": "smoke", "peak": float(volume.values.max())}


def render_tiles(tiles: list[dict[str, Any]], directory: Path) -> list[Image.Image]:
    """Each tile has the fields of `describe_view`, a `path` and the shader's `density`."""
    tiles = [tile | {"output": str(directory / f"{index}.png")} for index, tile in enumerate(tiles)]
    (job := directory / "job.json").write_text(json.dumps(tiles, default=str))
    script = Path(__file__).with_name("cycles_scene.py")
    command = ["blender", "--background", "--python-exit-code", "1", "--python", script, "--", job]
    subprocess.run(command, env={"PATH": os.defpath, "HOME": str(directory)}, check=True, stdout=subprocess.DEVNULL)
    return [Image.open(tile["output"]).convert("RGB") for tile in tiles]


@click.command(help=__doc__)
@click.argument("work_directory", metavar="WORK", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
def main(work_directory: Path) -> None:
    source = load_plume(work_directory).replace("####", f"{PLUME_FRAME_COUNT:04d}")
    with tempfile.TemporaryDirectory() as name:
        directory, styles = Path(name), list(vfx_stylize.builtin_styles())
        paths = [source, *(directory / f"{style}.vdb" for style in styles)]
        for style, path in zip(styles, paths[1:], strict=True):
            report = vfx_stylize.stylize(source, path, style=style)
        view = describe_view(source) | {"density": report.extinction}
        images = render_tiles([view | {"path": path, "yaw": 45 * i} for i, path in enumerate(paths)], directory)
    save_sheet("styles", zip(["source", *styles], images, strict=True), 4)


if __name__ == "__main__":
    main()
