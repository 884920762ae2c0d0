"""The `train` and `models` commands."""

from typing import Any

import click

import vfx_stylize
from vfx_stylize.training_settings import TRAINING_DEFAULTS, TRAINING_SPECS, USED_SETTINGS
from vfx_stylize_cli.display import add_progress_flags, show_progress
from vfx_stylize_cli.options import Command, add_overwrite_flag, add_setting_flags, drop_unset


def add_training_flags(command: Command) -> Command:
    command = add_setting_flags(TRAINING_SPECS, TRAINING_SPECS, TRAINING_DEFAULTS)(command)
    return add_setting_flags(USED_SETTINGS)(command)


@click.command()
@click.argument("sources", metavar="[INPUT ...]", nargs=-1)
@click.option("--output", required=True, metavar="FILE", help="The .safetensors model to write.")
@add_overwrite_flag
@add_progress_flags
@add_training_flags
def train(sources: tuple[str, ...], output: str, **flags: Any) -> None:
    """Train a network for `run --model` on the INPUT shots, or else on a built-in simulation.

    A repeated run resumes from its last checkpoint.
    """
    with show_progress("Training") as callbacks:
        vfx_stylize.train(sources, output=output, **callbacks, **drop_unset(flags))


@click.command()
def models() -> None:
    """List the built-in models."""
    for name, description in vfx_stylize.builtin_models().items():
        click.echo(f"{name:10}{description}")
