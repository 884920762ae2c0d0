"""Writing a run's settings, with the defaults that it decided, as a file that `--settings` reads."""

from collections.abc import Iterable
from pathlib import Path

import tomlkit

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.errors import OutputError
from vfx_stylize.outputs.ownership import OutputKind, check_outputs
from vfx_stylize.progress import Report
from vfx_stylize.resolved_settings import ResolvedSettings
from vfx_stylize.settings import (
    SETTINGS_FORMAT_VERSION,
    SPECS,
    Settings,
    get_absolute_path,
    get_non_default_values,
    list_input_paths,
    map_paths,
)

HEADER = "# Written by vfx-stylize.\n"
SIMULATION_COMMENT = "\n# Decided for this simulation. Delete these lines to use the look on another.\n"


def check_settings_path(path: Path, settings: Settings, overwrite: bool) -> None:
    if path.suffix.lower() != ".toml":
        raise OutputError(path, "a settings file is TOML", "End its name with .toml")
    kind = OutputKind("a settings file that vfx-stylize wrote", _has_header)
    check_outputs([path], list_input_paths(settings), None if overwrite else kind)


def write_settings_file(path: Path, settings: Settings, resolved: ResolvedSettings, report: Report) -> None:
    """Paths are written absolute. The frame range and the machine's settings are no part of a look, and are omitted."""
    requested = map_paths(get_non_default_values(settings), get_absolute_path)
    requested = {name: value for name, value in requested.items() if SPECS[name].group != "Machine"} | {"frames": None}
    look = {
        "version": SETTINGS_FORMAT_VERSION,
        "renderer": report.renderer,
        "extinction": report.extinction,
        "style_size": None if resolved.overrides.style_size else report.style_size,
    }
    simulation = {
        "up": report.up,
        "velocity_scale": report.velocity_scale,
        "keyframe_spacing": resolved.temporal.keyframe_spacing,
        "smoothing": resolved.temporal.smoothing,
    }
    simulation_text = _format_values(item for item in simulation.items() if item[0] not in requested)
    with atomic_path(path) as temporary_path:
        text = HEADER + _format_values((look | requested).items()) + SIMULATION_COMMENT + simulation_text
        temporary_path.write_text(text, "utf-8")


def _format_values(items: Iterable[tuple[str, object]]) -> str:
    return tomlkit.dumps({name: value for name, value in items if value is not None})


def _has_header(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(HEADER)) == HEADER
