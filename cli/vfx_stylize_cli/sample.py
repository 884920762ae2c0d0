"""The `sample` commands, which simulate test caches."""

import os
from typing import Any, Literal

import click

import vfx_stylize
from vfx_stylize_cli.display import show_progress
from vfx_stylize_cli.options import Command, add_overwrite_flag, add_setting_flags, drop_unset

_add_resolution_flag = click.option("--resolution", default=96, show_default=True, help="Voxels across the domain.")


@click.group()
def sample() -> None:
    """Simulate a test cache."""


def _add_shot_flags(command: Command) -> Command:
    command = click.option("--seed", default=0, type=click.IntRange(0, 2**31 - 1), help="The random seed.")(command)
    command = add_setting_flags(["fps", "device", "threads"])(add_overwrite_flag(command))
    return click.option("--frames", default=24, show_default=True, help="How many frames to write.")(command)


def _simulate(kind: Literal["plume", "fire", "liquid"], directory: str, flags: dict[str, Any]) -> None:
    from vfx_stylize_sims.running import simulate

    settings = vfx_stylize.Settings(**drop_unset({name: flags.pop(name) for name in ("fps", "device", "threads")}))
    with show_progress("Simulating") as callbacks:
        pattern = simulate(kind, os.path.expanduser(directory), settings, callbacks["on_progress"], **flags)  # noqa: PTH111
    click.echo(pattern)


@sample.command()
@click.argument("directory", metavar="DIRECTORY")
@_add_resolution_flag
@_add_shot_flags
def plume(directory: str, **flags: Any) -> None:
    """Write a rising plume, with density and velocity, to DIRECTORY/plume.####.vdb."""
    _simulate("plume", directory, flags)


@sample.command()
@click.argument("directory", metavar="DIRECTORY")
@click.option("--particles", default=60_000, show_default=True, help="How many particles.")
@click.option("--surface", is_flag=True, help="Also write the level set and its velocity to surface.####.vdb.")
@_add_shot_flags
def liquid(directory: str, **flags: Any) -> None:
    """Write a dam break to DIRECTORY/liquid.####.bgeo.sc, and its floor and obstacle to DIRECTORY/collider.vdb."""
    _simulate("liquid", directory, flags)


@sample.command()
@click.argument("directory", metavar="DIRECTORY")
@_add_resolution_flag
@_add_shot_flags
def fire(directory: str, **flags: Any) -> None:
    """Write a campfire, with density, flame, temperature and velocity, to DIRECTORY/fire.####.vdb."""
    _simulate("fire", directory, flags)
