"""Bake a liquid in Blender, stylize its mesh and render both with Cycles, into blender-liquid.jpg.

It needs `blender` on PATH, and takes about five minutes on two cores. The bake stays in WORK.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import click
from PIL import Image
from sheets import save_sheet

import vfx_stylize

TILE_SIZE, FRAME = (400, 256), 14
MESH_PATTERN = "mesh/fluid_mesh_####.bobj.gz"
STYLES = "swirls", "cells"


def run_blender(action: str, directory: Path) -> None:
    script = Path(__file__).with_name("liquid_scene.py")
    command = ["blender", "--background", "--python-exit-code", "1", "--python", script, "--", action, directory]
    subprocess.run(command, env={"PATH": os.defpath, "HOME": str(directory)}, check=True, stdout=subprocess.DEVNULL)


@click.command(help=__doc__)
@click.argument("work_directory", metavar="WORK", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
def main(work_directory: Path) -> None:
    (directory := work_directory / "blender-liquid").mkdir(parents=True, exist_ok=True)
    if not (directory / "scene.blend").exists():
        run_blender("bake", directory)
    for style in STYLES:
        shutil.copytree(directory / "cache/config", directory / style / "config", dirs_exist_ok=True)
        paths = (directory / name / MESH_PATTERN for name in ("cache", style))
        vfx_stylize.stylize(*paths, style=style, frames=str(FRAME))
    tiles = {
        f"{label}, {material}": {"cache": cache, "material": material, "frame": FRAME, "size": TILE_SIZE}
        | {"output": str(directory / f"{label}-{material}.png")}
        for material in ("water", "opaque")
        for label, cache in {"source": "cache", **{style: style for style in STYLES}}.items()
    }
    (directory / "tiles.json").write_text(json.dumps(list(tiles.values())))
    run_blender("render", directory)
    save_sheet(
        "blender-liquid", ((label, Image.open(tile["output"])) for label, tile in tiles.items()), 1 + len(STYLES)
    )


if __name__ == "__main__":
    main()
