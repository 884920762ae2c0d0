"""The vfx-stylize command: a thin caller of the public API."""

import signal
import sys
from typing import Any

import click

import vfx_stylize
from vfx_stylize import decode_arguments
from vfx_stylize.settings import AFTER_SOLVING, VIEW_SETTINGS
from vfx_stylize_cli import farm, houdini, options, review, sample, train
from vfx_stylize_cli.display import add_progress_flags, join_lines, print_failure, show_progress
from vfx_stylize_cli.options import drop_unset, merge_settings_file, parse_variations
from vfx_stylize_cli.process import configure_process, skip_interpreter_teardown

EXIT_CODES = {vfx_stylize.DiskError: 3, vfx_stylize.MachineError: 4, MemoryError: 4}
"""Failures that a retry or another machine may resolve. Every other failure exits with 1."""


class _CommandGroup(click.Group):
    command_class = options.GroupedCommand

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        configure_process()
        with skip_interpreter_teardown():
            return super().__call__(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, decode_arguments(args))
        except vfx_stylize.StylizeError as error:
            raise click.UsageError(str(error)) from error

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (vfx_stylize.StylizeError, MemoryError) as error:
            out_of_memory = "Out of memory. Lower --detail, or use a machine with more."
            failure = click.ClickException(out_of_memory if isinstance(error, MemoryError) else join_lines(str(error)))
            code = next((code for error_type, code in EXIT_CODES.items() if isinstance(error, error_type)), 1)
            print_failure(ctx, failure.message, code)
            failure.show()
            ctx.exit(code)


def _exit_on_signal(signal_number: int, _: object) -> None:
    """Raise SystemExit, so that partial files are deleted. Ignore a repeat, which schedulers may send."""
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vfx-stylize")
def main() -> None:
    """Restyle a smoke, particle or surface cache from a picture.

    A cache is one file, or a sequence in single quotes with a frame token: ####, $F4, %04d or @.
    """
    signal.signal(signal.SIGTERM, _exit_on_signal)


@main.command()
@click.argument("source", metavar="INPUT")
@click.argument("output")
@click.option("--workers", type=int, metavar="N", help="Split the work among N processes, assigned to GPUs in turn.")
@click.option("--force", is_flag=True, help="Recompute finished frames, and decide the defaults again.")
@click.option("--save-settings", metavar="FILE", help="Also write the settings and the decided defaults as TOML.")
@options.add_overwrite_flag
@add_progress_flags
@options.add_settings_file_flag
@options.add_setting_flags()
def run(source: str, output: str, settings_file: str | None, **flags: Any) -> None:
    """Stylize INPUT into OUTPUT. A repeated run keeps finished frames."""
    with show_progress("Stylizing") as callbacks:
        if settings_file and flags["save_settings"]:
            vfx_stylize.check_output(flags["save_settings"], frames="1", inputs=[settings_file], overwrite=True)
        vfx_stylize.stylize(source, output, **callbacks, **merge_settings_file(settings_file, flags))


@main.command()
@click.argument("source", metavar="INPUT")
@click.argument("solved")
@click.argument("output")
@options.add_overwrite_flag
@add_progress_flags
@options.add_setting_flags(AFTER_SOLVING)
def apply(source: str, solved: str, output: str, **flags: Any) -> None:
    """Write OUTPUT with other controls and no new solve. SOLVED is what `run --save-edits` made of INPUT.

    An omitted control keeps its value from that run.
    """
    with show_progress("Applying") as callbacks:
        vfx_stylize.apply(source, solved, output, **callbacks, **drop_unset(flags))


@main.command()
@click.argument("source", metavar="INPUT")
@click.option("--output", required=True, metavar="FILE", help="A .png or .jpg sheet.")
@click.option(
    "--vary",
    required=True,
    multiple=True,
    metavar="SETTING=A,B,...",
    help="Values to try. May be repeated, which is also how to give values that hold commas.",
)
@click.option("--size", type=int, metavar="PIXELS", help="The longer side of each image.  [default: 400]")
@options.add_overwrite_flag
@add_progress_flags
@options.add_settings_file_flag
@options.add_setting_flags()
def wedge(source: str, output: str, vary: tuple[str, ...], settings_file: str | None, **flags: Any) -> None:
    """Draw a labelled sheet of INPUT's middle frame, stylized with every combination of the varied settings."""
    with show_progress("Wedging") as callbacks:
        variations, settings = parse_variations(vary), merge_settings_file(settings_file, flags)
        vfx_stylize.wedge(source, output=output, vary=variations, **callbacks, **settings)


@main.command()
@click.argument("source", metavar="INPUT")
@click.argument("stylized", required=False)
@click.option("--output", required=True, metavar="FILE", help="A .png sheet, or a .gif or .mp4 video.")
@click.option("--size", type=int, metavar="PIXELS", help="The longer side of each image.  [default: 640]")
@click.option("--turntable", type=int, metavar="PICTURES", help="Orbit 360 degrees in this many images.")
@options.add_render_quality_flag
@options.add_overwrite_flag
@add_progress_flags
@options.add_setting_flags(["frames", *VIEW_SETTINGS, "device", "threads"])
def preview(source: str, stylized: str | None, output: str, **flags: Any) -> None:
    """Draw INPUT, beside STYLIZED if given. The view defaults to the one that STYLIZED was made for."""
    with show_progress("Drawing") as callbacks:
        vfx_stylize.preview(source, stylized, output=output, **callbacks, **drop_unset(flags))


@main.command()
@click.argument("source", metavar="INPUT")
@click.argument("output")
@options.add_overwrite_flag
@add_progress_flags
@options.add_setting_flags(["frames"])
def convert(source: str, output: str, frames: str | None, overwrite: bool) -> None:
    """Write INPUT in the format that OUTPUT's extension names."""
    with show_progress("Converting") as callbacks:
        vfx_stylize.convert(source, output, frames=frames, overwrite=overwrite, **callbacks)


@main.command()
@click.option("--export", "directory", metavar="DIRECTORY", help="Also write each style as NAME.png, to paint on.")
@options.add_overwrite_flag
def styles(directory: str | None, overwrite: bool) -> None:
    """List the built-in styles."""
    if directory:
        vfx_stylize.export_styles(directory, overwrite=overwrite)
    for name, description in vfx_stylize.builtin_styles().items():
        click.echo(f"{name:10}{description}")


@main.command()
def patterns() -> None:
    """List the presets of --pattern."""
    for name, description in vfx_stylize.builtin_patterns().items():
        click.echo(f"{name:10}{description}")


@main.command("fetch-weights")
@click.argument("directory", metavar="DIRECTORY")
@click.option(
    "--network",
    type=click.Choice(["vgg", "inception", "clip"]),
    default="vgg",
    help="Every run needs vgg; --pattern needs inception too, and --prompt clip.  [default: vgg]",
)
def fetch_weights(directory: str, network: Any) -> None:
    """Download a network into DIRECTORY, for use with --weights on offline machines."""
    click.echo(vfx_stylize.fetch_weights(directory, network))


for command in (farm.farm, farm.task, farm.status, review.report, review.doctor, review.info):
    main.add_command(command)
for command in (sample.sample, train.train, train.models, houdini.houdini):
    main.add_command(command)
