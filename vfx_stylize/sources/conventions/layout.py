"""Which files make up each frame of a shot, and where each lies in the world."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Self

import numpy as np

from vfx_stylize.caches.cache import Matrix, get_box_shape
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.errors import CacheError
from vfx_stylize.notation import Mask, split_cache_reference
from vfx_stylize.sources.conventions.assembled_frame import AssembledFrame, PlacedGrid
from vfx_stylize.sources.conventions.blender_cache import (
    DomainConfig,
    get_config_path,
    get_sibling_path,
    make_affine_matrix,
)
from vfx_stylize.sources.conventions.producers import NOISE_SUFFIX, UpAxis, get_standard_name
from vfx_stylize.sources.selection import AXES, FrameData, select_velocity
from vfx_stylize.sources.shot_files import ShotFiles

REVERSED_AXES = np.eye(4)[[2, 1, 0, 3]]
TIMED_FRAME_COUNT = 4


@dataclass(frozen=True)
class SideFiles:
    """A sequence beside the input, or one file for every frame. A setting names it as FILE or FILE:GRID."""

    reference: str
    files: ShotFiles
    grid_name: str | None

    @classmethod
    def from_reference(cls, reference: str, numbers: Collection[int]) -> Self:
        """Raise `CacheError` if a sequence lacks one of the frames `numbers`."""
        pattern, grid_name = split_cache_reference(reference) or (reference, None)
        files = ShotFiles.from_pattern(pattern)
        if files.pattern.is_sequence:
            files.require_frames(numbers)
        return cls(reference, files, grid_name)

    def open_file(self, number: int) -> FrameData:
        return open_cache(self.files.pattern.get_path(number))


@dataclass(frozen=True, kw_only=True, eq=False)
class ShotLayout:
    """The default reads each frame's file as it is."""

    world_from_cache: Matrix | None = None
    """From the settings. It replaces the placement of a Blender domain."""
    uses_conventions: bool = False
    """Whether Blender's cache directory is read around a file."""
    domain_paths: Mapping[int, Path] = field(default_factory=dict)
    """By frame number, the VDBs whose Blender configurations place the frames."""
    has_reversed_axes: bool = False
    velocity_name: str | None = None
    velocity_files: SideFiles | None = None
    mask_files: tuple[tuple[Mask, SideFiles], ...] = ()

    @property
    def is_placed_by_producer(self) -> bool:
        return bool(self.domain_paths) or self.has_reversed_axes

    def assemble_frame(self, file: FrameData, number: int) -> FrameData:
        has_side_files = self.velocity_files or self.mask_files
        if self.world_from_cache is None and not (self.is_placed_by_producer or has_side_files):
            return file
        config = self.read_config(number)
        world_from_cache = config.world_from_cache if config else np.eye(4)
        world_from_cache = world_from_cache if self.world_from_cache is None else self.world_from_cache
        sibling_path = get_sibling_path(file.path) if config else None
        sibling = open_cache(sibling_path) if sibling_path and sibling_path.is_file() else None
        world_from_array = world_from_cache @ REVERSED_AXES if self.has_reversed_axes else world_from_cache
        grids = _place_grids(file, world_from_array, config)
        grids += _place_grids(sibling, world_from_array, config) if sibling else []
        if self.velocity_files:
            placed = _place_grids(self.velocity_files.open_file(number), world_from_array, config)
            grids += _rename_velocity_grids(placed, self.velocity_files)
        for mask, files in self.mask_files:
            renamed = _rename_mask_grids(self.place_world_file(files.open_file(number)), mask, files)
            grids += [grid for grid in renamed if grid.name not in {each.name for each in grids}]
        if config:
            # Mantaflow's particles start at the domain's corner, and its grids at the first cell's centre.
            world_from_cache = world_from_cache @ make_affine_matrix(1.0, -config.cell_size / 2)
            if file.path.name.endswith(".bobj.gz"):
                world_from_cache = world_from_cache @ config.corner_from_mesh
        return AssembledFrame(file, sibling, grids, world_from_cache, self.velocity_name, is_in_domain=bool(config))

    def place_world_file(self, file: FrameData) -> list[PlacedGrid]:
        """Return the grids of a mask's or a collider's file, which is in world space unless Blender wrote it."""
        path = get_config_path(file.path) if self.uses_conventions else None
        config = DomainConfig.read(path) if path and path.is_file() else None
        return _place_grids(file, config.world_from_cache if config else np.eye(4), config)

    def read_config(self, number: int) -> DomainConfig | None:
        path = get_config_path(self.domain_paths[number]) if number in self.domain_paths else None
        return DomainConfig.read(path) if path else None

    def read_velocity_scale(self, fps: float, *, is_mesh: bool = False) -> float | None:
        """Return the file's units per second of a stored velocity of 1, if Blender's configurations give it."""
        configs: dict[int, DomainConfig] = {}
        for number in islice(self.domain_paths, TIMED_FRAME_COUNT):
            with suppress(CacheError):
                configs |= {number: config} if (config := self.read_config(number)) else {}
        steps = [(configs[b].solver_time - configs[a].solver_time) / (b - a) for a, b in pairwise(configs)]
        if not steps or median(steps) <= 0:
            return None
        first = configs[min(configs)]
        return (1 / int(first.resolution.max()) if is_mesh else first.cell_size) * median(steps) * fps

    def map_up_axis(self, axis: UpAxis) -> UpAxis:
        """Return the world's axis that is nearest to the cache's up `axis`."""
        if self.world_from_cache is None:
            return axis
        _, y, z = np.abs(self.world_from_cache[:3, AXES.index(axis)])
        return axis if np.isclose(y, z) else "y" if y > z else "z"


def _place_grids(file: FrameData, world_from_cache: Matrix, config: DomainConfig | None) -> list[PlacedGrid]:
    placed = []
    for index, grid in enumerate(file.grids):
        world_from_file = world_from_cache @ config.cache_from_file if config else world_from_cache
        if config and grid.domain and (np.array(get_box_shape(grid.domain)) % config.resolution).any():
            cause = f"its resolution {config.resolution.tolist()} is not that of {grid.name!r} in {file.path}"
            raise CacheError(config.path, cause, "Bake the cache again, or give --transform none")
        if config and grid.voxel_size and grid.name.endswith(NOISE_SUFFIX):
            world_from_file = world_from_file @ config.compute_noise_shift(grid.voxel_size[0])
        placed.append(PlacedGrid(file, index, grid.name, world_from_file))
    return placed


def _rename_velocity_grids(grids: list[PlacedGrid], files: SideFiles) -> Iterator[PlacedGrid]:
    """Yield the velocity's grids under the setting's text. Without a known name, it is the file's only vector grid."""
    if not grids:
        return
    file = grids[0].file
    vectors = [index for index, grid in enumerate(file.grids) if grid.components == 3 and not grid.refusal]
    selected = select_velocity(file, files.grid_name)
    for index, axis in selected or [(index, None) for index in vectors if len(vectors) == 1 and not files.grid_name]:
        yield replace(grids[index], name=files.reference + ("" if axis is None else f".{AXES[axis]}"))


def _rename_mask_grids(grids: list[PlacedGrid], mask: Mask, files: SideFiles) -> list[PlacedGrid]:
    """Return the mask's grids under its name. With no grid named, that is the only one, or else `mask` or `density`."""
    names = list(dict.fromkeys(grid.name for grid in grids))
    if files.grid_name:
        renamed = [replace(grid, name=f"{mask.file}:{grid.name}") for grid in grids]
        return [grid for grid in renamed if grid.name in (mask.name, mask.field)]
    by_role = [name for role in ("mask", "density") for name in names if get_standard_name(name) == role]
    if len(names) > 1 and not by_role:
        cause = f"the mask's grid is ambiguous; it holds {', '.join(map(repr, names))}"
        raise CacheError(grids[0].file.path, cause, "Name one after the file, as in 'mask.####.vdb:NAME'")
    return [replace(grid, name=files.reference) for grid in grids if grid.name == [*by_role, *names][0]]
