"""Recognising a shot of surfaces, and the defaults that it implies."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vfx_stylize.settings import Settings
from vfx_stylize.sources.conventions.inference import ShotHeader, detect_producer
from vfx_stylize.sources.conventions.layout import ShotLayout
from vfx_stylize.sources.level_set_source import find_level_set_name
from vfx_stylize.sources.mesh_source import MESH_NAME, read_triangles
from vfx_stylize.sources.selection import FrameData, find_grid_indices, list_fog_names

SURFACE_SMOOTHING = 0.5


def is_mesh_selected(first: FrameData, settings: Settings) -> bool:
    is_requested = settings.grid == MESH_NAME or (settings.grid is None and not first.grids)
    return is_requested and len(read_triangles(first)) > 0


def select_level_set(first: FrameData, openers: Sequence[Callable[[], FrameData]], settings: Settings) -> str | None:
    """Return the name of the level set to stylize, or None for smoke. Beside smoke, --grid selects one."""
    if (name := settings.grid) is not None:
        header = ShotHeader.read(first, openers, lambda header: bool(find_grid_indices(header, name)))
        return name if any(grid.name == name and grid.grid_class == "level set" for grid in header.grids) else None
    mask_names = {name for _, mask in settings.parse_masks() for name in (mask.name, mask.field)}
    if "density" in (fog_names := list_fog_names(first)) or set(fog_names) - mask_names:
        return None
    return find_level_set_name(first, {settings.collider, *mask_names})


def resolve_surface_settings(
    settings: Settings, first: FrameData, layout: ShotLayout, notify: Callable[[str], None]
) -> Settings:
    """A liquid does not rise as smoke does, so only its files can tell its up axis."""
    stated = first.up_axis or ((producer := detect_producer(first)) and producer.up) or None
    if not (settings.up or stated):
        notify("The files state no up axis, so y is assumed. Give --up")
    up = settings.up or layout.map_up_axis(stated or "y")
    smoothing = SURFACE_SMOOTHING if settings.smoothing is None else settings.smoothing
    return replace(settings, renderer="liquid", up=up, smoothing=smoothing)
