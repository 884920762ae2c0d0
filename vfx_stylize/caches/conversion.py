"""Conversion between file formats: the grid changes of a save, and the data that the target format loses."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vfx_stylize.caches.cache import Cache, CacheContents, GridClass, GridInfo, PointsInfo
from vfx_stylize.errors import OutputError
from vfx_stylize.fields.volume import Volume


@dataclass(frozen=True)
class GridChanges:
    """The grids that one save edits, removes and adds."""

    edited: Mapping[int, Volume]
    """Keyed by index in `Cache.grids`; disjoint from `replaced_indices`."""
    replaced_indices: frozenset[int]
    """The indices of the grids that an added grid of the same name replaces."""
    added: list[tuple[GridInfo, Volume]]

    @classmethod
    def from_volumes(cls, cache: Cache, path: Path, volumes: Mapping[int, Volume], added: Mapping[str, Volume]) -> Self:
        replaced_indices = frozenset(index for index, grid in enumerate(cache.grids) if grid.name in added)
        edited = {index: volume for index, volume in volumes.items() if index not in replaced_indices}
        return cls(
            edited, replaced_indices, [(_describe_added_grid(cache, path, *item), item[1]) for item in added.items()]
        )


def reject_added_grids(path: Path, format_name: str, added: Mapping[str, Volume]) -> None:
    """Raise `OutputError` if `added` is not empty, for a format that supports no grids."""
    if added:
        cause = f'{format_name} files hold only points, and cannot take the grid "{next(iter(added))}"'
        raise OutputError(path, cause, "Choose .bgeo.sc or .h5, which hold both")


def _describe_added_grid(cache: Cache, path: Path, name: str, volume: Volume) -> GridInfo:
    if not name or not name.isprintable():
        raise OutputError(path, f"{name!r} cannot name a grid", "Use a name of printable characters")
    if volume.values.shape[4:] not in ((), (3,)):
        cause = f'"{name}" is neither a scalar nor a 3-vector grid'
        raise OutputError(path, cause, "Split it into grids of one or three components")
    if volume.values.ndim == 5:
        return GridInfo(name=name, value_type="vec3s", components=3)
    was_level_set = any(grid.name == name and grid.grid_class == "level set" for grid in cache.grids)
    grid_class: GridClass = "level set" if was_level_set else "fog"
    return GridInfo(name=name, value_type="float", components=1, grid_class=grid_class)


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """The capabilities of a file format."""

    name: str
    """The prefix of `Cache.format` for a file of this format."""
    writer: str
    """The function that takes a path and `CacheContents`, as "module:name" so that it is imported lazily."""
    supports_grids: bool = False
    supports_active_masks: bool = True
    supports_points: bool = False
    supports_triangles: bool = False
    supports_groups: bool = True
    supports_double_positions: bool = True
    supports_64_bit_attributes: bool = True
    supports_up_axis: bool = False
    merger: str | None = None
    """In a format with time samples, the function that writes single frames as one file, named as `writer` is."""


def collect_contents(cache: Cache, target: FileFormat, changes: GridChanges, provenance: str | None) -> CacheContents:
    """Return the data of `cache` that `target` supports, with `changes` applied."""
    grids = [
        (grid, changes.edited[index] if index in changes.edited else cache.read_volume(index))
        for index, grid in enumerate(cache.grids)
        if target.supports_grids and not grid.refusal and index not in changes.replaced_indices
    ]
    return CacheContents(
        grids=grids + changes.added,
        points=cache.read_points() if target.supports_points and not cache.points_read_only_reason else None,
        triangles=cache.read_triangles() if target.supports_triangles else None,
        up_axis=cache.up_axis,
        provenance=cache.provenance if provenance is None else provenance,
    )


def describe_losses(cache: Cache, target: FileFormat, added: Collection[str]) -> tuple[list[str], bool]:
    """Return messages on the data that `target` drops, and whether it drops all of a non-empty `cache`."""
    info = cache.describe_points()
    points = info if info and info.count else None
    grids = [grid for index, grid in enumerate(cache.grids) if not (info and index in cache.point_grid_indices)]
    messages = [message for grid in grids if grid.name not in added for message in _describe_grid_losses(grid, target)]
    if points:
        messages += _describe_point_losses(points, target)
    keeps_grids = target.supports_grids and (added or any(not grid.refusal for grid in cache.grids))
    keeps_points = target.supports_points and points and not points.refusal
    if not keeps_grids and not keeps_points and (grids or points):
        return messages, True
    if keeps_grids and not target.supports_active_masks:
        messages.append("Active masks are dropped: a voxel reads back as active where it differs from the background.")
    if cache.up_axis == "z" and not target.supports_up_axis:
        messages.append("The z-up metadata is dropped; nothing is rotated.")
    if target.supports_triangles and len(cache.read_triangles()):
        messages.append("Triangles replace the polygons.")
    if unconvertible := cache.list_unconvertible_data():
        messages.append(f"This data cannot be converted to another format, and is dropped: {'; '.join(unconvertible)}.")
    return messages, False


def _describe_grid_losses(grid: GridInfo, target: FileFormat) -> Iterator[str]:
    subject = f'The grid "{grid.name}"' if grid.name else "An unnamed grid"
    if not target.supports_grids:
        yield f"{subject} is dropped: {target.name} files hold only points."
    elif grid.refusal:
        yield f"{subject} is dropped: {grid.refusal}."
    elif grid.value_type in ("double", "vec3d", "float64"):
        yield f"{subject} is rounded from 64-bit to 32-bit floats."


def _describe_point_losses(points: PointsInfo, target: FileFormat) -> Iterator[str]:
    if not target.supports_points or points.refusal:
        yield f"The {points.count:,} points are dropped: {points.refusal or f'{target.name} files take only grids'}."
        return
    wide_names = [attribute.name for attribute in points.attributes if attribute.value_type.endswith(("64", "uint32"))]
    narrowed = [
        name
        for name in wide_names
        if not (target.supports_double_positions if name == "P" else target.supports_64_bit_attributes)
    ]
    if narrowed:
        yield f"These point attributes are narrowed to 32 bits: {', '.join(narrowed)}."
    if points.groups and not target.supports_groups:
        yield f"These point groups are dropped: {', '.join(points.groups)}."
