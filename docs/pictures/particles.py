"""Render the pictures of particles.md. By default, all of them."""

import tempfile
from pathlib import Path

import click
import numpy as np
from sheets import render_pair, save_sheet

import vfx_stylize
from vfx_stylize_sims.liquid import write_liquid
from vfx_stylize_sims.plume import write_plume


def render_liquid(directory: Path) -> None:
    source, tiles = write_liquid(directory, particles=150_000, frames=1).replace("####", "0001"), {}
    output, collider = directory / "output.bgeo.sc", str(directory / "collider.vdb")
    for style, attributes in (("swirls", "position"), ("cells", "position"), ("flames", "position,colour")):
        vfx_stylize.stylize(source, output, style=style, attributes=attributes, collider=collider, cone=0)
        tiles["source"], tiles[f"{style}: {attributes}"] = render_pair(source, output, size=640)
    save_sheet("liquid", tiles.items(), 2)


def render_dust(directory: Path) -> None:
    """The source is a ring of points that is denser on one side."""
    rng, tiles = np.random.default_rng(0), {}
    angles = rng.vonmises(1, 0.5, 150_000)
    positions = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1) + rng.normal(0, 0.24, (len(angles), 3))
    source, output = directory / "dust.bgeo.sc", directory / "output.bgeo.sc"
    vfx_stylize.write(source, {"P": positions.astype(np.float32)})
    for attributes in ("position", "colour", "position,colour"):
        vfx_stylize.stylize(source, output, style="flames", attributes=attributes, cone=0)
        tiles["source"], tiles[attributes] = render_pair(source, output, size=380)
    save_sheet("dust", tiles.items())


def render_smoke(directory: Path) -> None:
    source, output, tiles = write_plume(directory, resolution=96, frames=20), directory / "output.####.vdb", {}
    for number in range(1, 16):
        Path(source.replace("####", f"{number:04d}")).unlink()
    vfx_stylize.stylize(source, output, style="swirls", method="lagrangian", renderer="unlit", cone=0)
    for number in (16, 18, 20):
        tiles["source"], tiles[f"frame {number}"] = render_pair(source, output, size=480, frames=str(number))
    save_sheet("lagrangian-smoke", tiles.items())


SHEETS = {"liquid": render_liquid, "dust": render_dust, "smoke": render_smoke}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SHEETS)))
def main(names: list[str]) -> None:
    for name in names or SHEETS:
        with tempfile.TemporaryDirectory() as directory:
            SHEETS[name](Path(directory))


if __name__ == "__main__":
    main()
