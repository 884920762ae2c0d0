"""Command-line options generated from the setting specs, and their conversion to API keywords."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from vfx_stylize import SettingsError, check_output, read_settings
from vfx_stylize.settings import DEFAULTS, MAIN_GROUP, SPECS, Spec

type Command = Callable[..., Any]
_MAX_UNGROUPED_SETTINGS, _MAX_FLAG_COLUMNS = 12, 24
_SETTINGS_WITH_COMMAS = ("attributes", "camera", "companions", "frames", "prompt", "ramp", "transform")

add_settings_file_flag = click.option(
    "--settings", "settings_file", metavar="FILE", help="A TOML file of settings, which flags override."
)
add_overwrite_flag = click.option(
    "--overwrite", is_flag=True, help="Replace existing files that are not vfx-stylize's own output. Never an input."
)
add_render_quality_flag = click.option(
    "--quality", type=click.Choice(SPECS["quality"].choices), help="final path-traces lit smoke.  [default: standard]"
)


class _SettingOption(click.Option):
    def __init__(self, *arguments: Any, group: str, **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        self.group = group


class GroupedCommand(click.Command):
    """Its help lists the main settings, then its own options, then the other settings by group."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        if sum(isinstance(parameter, _SettingOption) for parameter in parameters) <= _MAX_UNGROUPED_SETTINGS:
            super().format_options(ctx, formatter)
            return
        sections: dict[str, list[tuple[str, str]]] = {f"{MAIN_GROUP} settings": [], "Options": []}
        for parameter in parameters:
            title = f"{parameter.group} settings" if isinstance(parameter, _SettingOption) else "Options"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=_MAX_FLAG_COLUMNS)


def add_setting_flags(
    names: Iterable[str] = SPECS, specs: Mapping[str, Spec] = SPECS, defaults: Mapping[str, Any] = DEFAULTS
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag per name. An omitted flag is None, so a settings file or default applies."""

    def decorate(command: Command) -> Command:
        for name in reversed(list(names)):
            spec, default = specs[name], defaults[name]
            command = click.option(
                f"--{name.replace('_', '-')}",
                cls=_SettingOption,
                group=spec.group,
                is_flag=spec.kind is bool or None,
                default=None,
                multiple=spec.many,
                type=click.Choice(spec.choices) if spec.choices else spec.kind,
                metavar=spec.metavar,
                help=_format_help(spec, default),
            )(command)
        return command

    return decorate


def _format_help(spec: Spec, default: Any) -> str:
    if spec.many:
        return f"{spec.help} May be repeated."
    return spec.help if default is None or spec.kind is bool else f"{spec.help}  [default: {default}]"


def drop_unset(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def merge_settings_file(settings_file: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    values = read_settings(settings_file) if settings_file else {}
    output = click.get_current_context().params.get("output")
    if settings_file and output and flags.get("overwrite"):
        check_output(output, inputs=[settings_file], overwrite=True)
    return values | drop_unset(flags)


def parse_variations(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Return the values of the --vary `texts`, by setting name. The library rejects unknown names."""
    variations: dict[str, list[Any]] = {}
    for flag, _, text in (text.partition("=") for text in texts):
        if not text:
            raise SettingsError("vary", f"{flag!r} is not of the form SETTING=VALUES", "Write it as in strength=0.5,1")
        spec = SPECS.get(name := flag.strip().replace("-", "_"))
        has_commas = not spec or (spec.many and name != "mask") or name in _SETTINGS_WITH_COMMAS
        is_single_value = has_commas or Path(text).is_file()
        value_type = click.types.convert_type(spec.kind if spec else str)
        values = [text] if is_single_value else text.split(",")
        variations.setdefault(name, []).extend(value_type.convert(value, None, None) for value in values)
    return variations
