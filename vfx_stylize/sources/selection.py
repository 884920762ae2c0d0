"""Selecting the density, the velocity and the companion fields among a frame's grids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from vfx_stylize.caches.cache import GridInfo
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import Volume
from vfx_stylize.notation import split_cache_reference
from vfx_stylize.resolved_settings import FieldSettings
from vfx_stylize.sources.conventions.producers import FLAME_NAMES, NOISE_SUFFIX, get_standard_name

VELOCITY_NAMES = ("vel", "v", "velocity", "velocities", "particles_velocity", "particles_velocity_secondary")
AXES = "xyz"
_COMPANION_PATTERN = re.compile(r"(temperature|flame|burn|heat|fuel|react|cd|colou?r|albedo)([._]?[rgbxyz])?")
"""Of standard names."""
_NON_DENSITY_PATTERN = re.compile(
    r"(vel|v|velocity|rest2?)[._]?[xyz]|phi.*|.*_inflow|.*sdf|shadow|emission|pressure|divergence|surface|collision|"
    r"obstacles|flags|active|mask|speed|input2.*"
)


class FrameHeader(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def grids(self) -> Sequence[GridInfo]: ...


class FrameData(FrameHeader, Protocol):
    """The interface to one frame: a cache file, or arrays in memory."""

    @property
    def up_axis(self) -> Literal["y", "z"] | None: ...
    @property
    def points_read_only_reason(self) -> str | None: ...
    def read_volume(self, index: int) -> Volume: ...
    def read_points(self) -> Points | None: ...


@dataclass(frozen=True)
class GridSelection:
    """Indices into a frame's grids. Grids that share a name are pieces of one field."""

    density: list[int]
    velocity: list[tuple[int, int | None]]
    """Each index is paired with its axis if the grid is scalar, or else None."""
    companions: list[int]
    stored_velocity: list[int]
    """The velocity grids, even where the solve does not use them. Those of another sequence are left out."""


def list_fog_names(frame: FrameHeader) -> list[str]:
    """Return the names of the grids that could be smoke or flame. A grid with Blender's Noise hides its base grid."""
    names = [name for name in _list_scalar_names(frame) if not _NON_DENSITY_PATTERN.fullmatch(name.lower())]
    return [name for name in names if name + NOISE_SUFFIX not in names]


def find_density_name(frame: FrameHeader, is_fire: bool = False) -> str:
    """Return the only grid that is likely to be the density, or the flame if `is_fire`."""
    scalars, fog_names = _list_scalar_names(frame), list_fog_names(frame)
    flames = [name for word in FLAME_NAMES for name in fog_names if get_standard_name(name) == word]
    if is_fire and flames:
        return flames[0]
    non_companions = [name for name in fog_names if not _COMPANION_PATTERN.fullmatch(get_standard_name(name))]
    exact_matches = [name for name in non_companions if name.lower() == "density"]
    standard_matches = [name for name in non_companions if get_standard_name(name) == "density"]
    candidates = exact_matches or standard_matches or non_companions or flames[:1] or fog_names
    if len(candidates) == 1:
        return candidates[0]
    if scalars:
        cause = f"the density grid is ambiguous; the candidates are {_format_names(candidates or scalars)}"
        raise CacheError(frame.path, cause, "Pick one with --grid")
    reasons = "; ".join(
        f"{grid.name or 'its unnamed grid'} is not fog, as {_explain_not_fog(grid)}" for grid in frame.grids[:6]
    )
    raise CacheError(frame.path, f"it holds no fog volume: {reasons}", "Export the smoke's density")


def check_grid_names(header: FrameHeader, density_name: str, fields: FieldSettings) -> None:
    """Raise `CacheError` if the settings name a grid that is not in `header`, which covers all frames."""
    required = [("--grid", density_name), *(("--companions", name) for name in fields.companion_names or ())]
    for flag, mask in fields.masks:
        if mask.name and mask.field != POSITION and not find_grid_indices(header, mask.name):
            required.append((flag, mask.field))
    names = _format_names([grid.name for grid in header.grids])
    for flag, name in required:
        if not find_grid_indices(header, name):
            if reference := split_cache_reference(name):
                cause = f"it has no grid {reference[1]!r}" if reference[1] else "it has no grids"
                raise CacheError(reference[0], cause, f"Give {flag} a grid that `info` lists")
            raise CacheError(header.path, f"it has no grid {name!r}; it holds {names}", f"Give {flag} one of them")
    if fields.velocity_name and not select_velocity(header, fields.velocity_name):
        if reference := split_cache_reference(fields.velocity_name):
            cause = f"it has no vector grid {reference[1]!r}" if reference[1] else "it has no single velocity grid"
            raise CacheError(reference[0], cause, "Give --velocity FILE:GRID, with a grid that `info` lists")
        cause = f"it has no vector grid {fields.velocity_name!r}; it holds {names}"
        raise CacheError(header.path, cause, "Give --velocity one of them, or 'estimate'")


def select_grids(
    frame: FrameHeader, density_name: str, fields: FieldSettings, expects_fog: bool = True
) -> GridSelection:
    """A grid that this frame lacks is empty in it."""
    pieces = find_grid_indices(frame, density_name)
    for index in pieces if expects_fog else ():
        if reason := _explain_not_fog(frame.grids[index]):
            raise CacheError(
                frame.path, f"{density_name!r} is not fog, as {reason}", "Convert it to a fog volume first"
            )
    for _, mask in fields.masks:
        for grid in frame.grids if mask.name else ():
            if grid.name in (mask.name, mask.field) and grid.refusal:
                cause = f"{mask.name!r} cannot be a mask, as {grid.refusal}"
                raise CacheError(frame.path, cause, "Convert it to floats")
    reads_velocity = fields.needs_motion and not fields.estimates_motion
    velocity = select_velocity(frame, fields.velocity_name)
    companions = _select_companions(frame, density_name, fields.companion_names)
    stored_velocity = [index for index, _ in velocity if index not in (*pieces, *companions)]
    stored_velocity = [] if fields.velocity_is_file else stored_velocity
    return GridSelection(pieces, velocity if reads_velocity else [], companions, stored_velocity)


def find_grid_indices(frame: FrameHeader, name: str) -> list[int]:
    return [index for index, grid in enumerate(frame.grids) if grid.name == name]


def select_velocity(frame: FrameHeader, requested: str | None) -> list[tuple[int, int | None]]:
    """Return the indices of the velocity's grids, each with its axis if it is scalar."""
    for name in [requested.lower()] if requested else VELOCITY_NAMES:
        vectors: list[tuple[int, int | None]] = []
        scalars: list[tuple[int, int | None]] = []
        for index, grid in enumerate(frame.grids):
            grid_name = grid.name.lower() if requested else get_standard_name(grid.name)
            match = re.fullmatch(f"{re.escape(name)}(?:[._]?([{AXES}]))?", grid_name)
            if match and not grid.refusal and grid.components == (1 if match[1] else 3):
                (scalars if match[1] else vectors).append((index, AXES.index(match[1]) if match[1] else None))
        if vectors or len({axis for _, axis in scalars}) == len(AXES):
            return vectors or scalars
    return []


def _list_scalar_names(frame: FrameHeader) -> list[str]:
    return list(dict.fromkeys(grid.name for grid in frame.grids if _explain_not_fog(grid) is None))


def _explain_not_fog(grid: GridInfo) -> str | None:
    if grid.grid_class == "level set":
        return "it is a level set"
    return grid.refusal or ("it holds vectors" if grid.components != 1 else None)


def _select_companions(frame: FrameHeader, density_name: str, names: Sequence[str] | None) -> list[int]:
    if names is None:
        indices = [
            index
            for index, grid in enumerate(frame.grids)
            if _COMPANION_PATTERN.fullmatch(name := get_standard_name(grid.name)) or name == "density"
            if not grid.refusal and grid.grid_class != "level set"
        ]
    else:
        indices = [index for name in names for index in find_grid_indices(frame, name)]
    for grid in (frame.grids[index] for index in indices):
        if grid.refusal or grid.grid_class == "level set":
            cause = f"{grid.name!r} cannot be a companion, as {_explain_not_fog(grid)}"
            raise CacheError(frame.path, cause, "Leave it out of --companions")
    return [index for index in indices if frame.grids[index].name != density_name]


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))
