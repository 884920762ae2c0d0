"""The `farm` command and its subcommands, the `task` command that their jobs run, and `status`."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import vfx_stylize
from vfx_stylize import Job, plan_apply, plan_training, plan_wedge
from vfx_stylize.settings import AFTER_SOLVING
from vfx_stylize_cli import options
from vfx_stylize_cli.display import add_progress_flags, show_progress
from vfx_stylize_cli.options import Command, drop_unset, merge_settings_file, parse_variations
from vfx_stylize_cli.train import add_training_flags

_JOB_FLAGS: dict[str, dict[str, Any]] = {
    "scheduler": {"required": True, "type": click.Choice(["openjd", "deadline", "tractor", "opencue"])},
    "job": {"required": True, "metavar": "FILE", "help": "The job file to write."},
    "submit": {"is_flag": True, "help": "Submit the job file with the scheduler's client."},
    "name": {"help": "The job's name. By default the output's."},
    "priority": {"type": int, "help": "In the scheduler's own scale."},
    "pool": {"metavar": "NAME", "help": "Deadline's pool, or Tractor's or OpenCue's service."},
    "tags": {
        "multiple": True,
        "metavar": "NAME",
        "help": "A tag, or one of Deadline's limits. May be repeated, but not for OpenCue.",
    },
    "memory": {"type": float, "metavar": "GIB", "help": "Each task's memory. By default it is estimated."},
    "dirmaps": {
        "multiple": True,
        "nargs": 3,
        "metavar": "FROM TO ZONE",
        "help": "A path mapping rule for Tractor. May be repeated.",
    },
    "gpu_group": {
        "metavar": "NAME",
        "help": "Deadline's group or Tractor's service for --device cuda.  [default: gpu]",
    },
    "executable": {
        "metavar": "PATH",
        "help": "The path of this command on the workers. By default the local one.",
    },
}
_add_chunk_flag = click.option(
    "--chunk", type=int, metavar="FRAMES", help="The approximate maximum number of frames per task."
)


def _add_job_flags(command: Command) -> Command:
    command = options.add_overwrite_flag(add_progress_flags(command))
    for name, attributes in reversed(_JOB_FLAGS.items()):
        flag = f"--{name.removesuffix('s') if attributes.get('multiple') else name.replace('_', '-')}"
        command = click.option(flag, name, **attributes)(command)
    return command


def _write_job(
    flags: dict[str, Any], settings_file: str | None, planner: Callable[..., Job] | None = None, **inputs: Any
) -> None:
    submit_options = drop_unset({name: flags.pop(name) for name in _JOB_FLAGS})
    settings = merge_settings_file(settings_file, flags) | inputs
    with show_progress("Planning") as callbacks:
        on_notice = callbacks["on_notice"]
        if planner:
            job = vfx_stylize.farm(planner(on_notice=on_notice, **settings), on_notice=on_notice, **submit_options)
        else:
            job = vfx_stylize.farm(on_notice=on_notice, **submit_options, **settings)
        stages = ", ".join(f"{len(stage.tasks)} in {stage.name!r}" for stage in job.stages)
        on_notice(f"{'Submitted' if submit_options['submit'] else 'Wrote'} {submit_options['job']}. Tasks: {stages}")


@click.command(cls=options.GroupedCommand)
@click.argument("source", metavar="INPUT")
@click.option("--output", required=True, metavar="FILE", help="A .png or .jpg sheet.")
@click.option("--vary", required=True, multiple=True, metavar="SETTING=A,B,...", help="Values to try, as for `wedge`.")
@click.option("--size", type=int, metavar="PIXELS", help="The longer side of each image.  [default: 400]")
@_add_job_flags
@options.add_settings_file_flag
@options.add_setting_flags()
def wedge(source: str, vary: tuple[str, ...], settings_file: str | None, **flags: Any) -> None:
    """Validate a wedge, and write it as a farm job."""
    _write_job(flags, settings_file, plan_wedge, source=source, vary=parse_variations(vary))


@click.command(cls=options.GroupedCommand)
@click.argument("sources", metavar="[INPUT ...]", nargs=-1)
@click.option("--output", required=True, metavar="FILE", help="The .safetensors model to write.")
@_add_job_flags
@add_training_flags
def train(sources: tuple[str, ...], **flags: Any) -> None:
    """Validate a training run, and write it as a farm job."""
    _write_job(flags, None, plan_training, sources=sources)


@click.command(cls=options.GroupedCommand)
@click.argument("source", metavar="INPUT")
@click.argument("solved")
@click.argument("output")
@_add_job_flags
@_add_chunk_flag
@options.add_setting_flags(AFTER_SOLVING)
def apply(source: str, solved: str, output: str, **flags: Any) -> None:
    """Validate the arguments of `apply`, and write them as a farm job."""
    _write_job(flags, None, plan_apply, source=source, solved=solved, output=output)


class _FarmCommand(options.GroupedCommand):
    """Dispatches a first argument that names a subcommand. A cache path always has an extension."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        if subcommand := {"apply": apply, "train": train, "wedge": wedge}.get(args[0] if args else ""):
            return subcommand.make_context(f"{info_name} {args[0]}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@click.command(cls=_FarmCommand)
@click.argument("source", metavar="INPUT")
@click.argument("output")
@_add_job_flags
@_add_chunk_flag
@options.add_settings_file_flag
@options.add_setting_flags()
def farm(source: str, output: str, settings_file: str | None, **flags: Any) -> None:
    """Validate a shot, and write what `run` would do as a scheduler's job.

    `farm apply ...`, `farm train ...` and `farm wedge ...` do the same for those commands.
    """
    _write_job(flags, settings_file, source=source, output=output)


@click.command(cls=options.GroupedCommand)
@click.argument("source", metavar="INPUT")
@click.argument("output")
@click.option("--plan", required=True, metavar="DIGEST", help="Detects a change in the shot's frames since planning.")
@click.option("--stage", required=True, type=int)
@click.option("--task", type=int)
@click.option("--solved", help="Apply the edits saved with this output, and solve nothing.")
@click.option("--chunk", type=int)
@options.add_overwrite_flag
@add_progress_flags
@options.add_setting_flags()
def task(source: str, output: str, **flags: Any) -> None:
    """Run one task of a job that `farm` wrote."""
    with show_progress("Stylizing") as callbacks:
        vfx_stylize.run_task(source, output, **callbacks, **drop_unset(flags))


@click.command(cls=options.GroupedCommand)
@click.argument("output")
@click.option("--input", "source", help="Compare with this input and the given settings, not the last run's.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.add_settings_file_flag
@options.add_setting_flags()
def status(output: str, source: str | None, as_json: bool, settings_file: str | None, **flags: Any) -> None:
    """List OUTPUT's finished, stale and missing frames.

    A frame is stale if it is damaged, or if its inputs, style or settings have changed. `run` recomputes those.
    """
    output_status = vfx_stylize.status(output, source, **merge_settings_file(settings_file, flags))
    click.echo(json.dumps(asdict(output_status)) if as_json else str(output_status))
