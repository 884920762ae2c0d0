"""Render each built-in model with Blender's Cycles into network.jpg, from shots that none was trained on.

It needs `blender` on PATH, and takes about five minutes on two cores. The shots stay in WORK.
"""

from pathlib import Path

import click
from cycles import describe_view, render_tiles
from sheets import PLUME_FRAME_COUNT, load_plume, save_sheet

import vfx_stylize
from vfx_stylize_sims.fire import write_fire


@click.command(help=__doc__)
@click.argument("directory", metavar="WORK", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
def main(directory: Path) -> None:
    plume, number, tiles = load_plume(directory), f"{PLUME_FRAME_COUNT:04d}", {}
    view = describe_view(plume.replace("####", number))
    for index, model in enumerate(vfx_stylize.builtin_styles()):
        report = vfx_stylize.stylize(plume, directory / f"model-{model}.####.vdb", model=model, frames=number)
        path = directory / f"model-{model}.{number}.vdb"
        tiles[model] = view | {"path": path, "density": report.extinction, "yaw": 50 * index}
    fire = write_fire(directory, frames=1).replace("####", "0001")
    vfx_stylize.stylize(fire, result := directory / "model-fire.vdb", model="fire")
    view = describe_view(fire, "flame") | {"shader": "ramp", "density": 1}
    tiles |= {"source fire": view | {"path": fire}, "fire": view | {"path": result}}
    tiles["fire, from the side"] = view | {"path": result, "yaw": 90}
    save_sheet("network", zip(tiles, render_tiles(list(tiles.values()), directory), strict=True), 5)


if __name__ == "__main__":
    main()
