"""Reading the collider's level set for each frame."""

from dataclasses import replace
from functools import partial

import numpy as np

from vfx_stylize.errors import CacheError
from vfx_stylize.fields.volume import Volume
from vfx_stylize.sources.conventions.layout import SideFiles
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameSource

DEFAULT_COLLIDER_NAMES = ("collider", "collision")
COLLIDER_NAMES = (*DEFAULT_COLLIDER_NAMES, "surface")
ABSENT_COLLIDER_DISTANCE = 1e15


def read_default_colliders(file: FrameData, stylized_name: str | None = None) -> list[Volume]:
    """Return the level sets that a volume frame names as colliders. A grid of another class may have either sign."""
    return [
        file.read_volume(index)
        for index, grid in enumerate(file.grids)
        if grid.name.lower() in DEFAULT_COLLIDER_NAMES and grid.grid_class == "level set" and not grid.refusal
        if grid.name != stylized_name
    ]


class ColliderSource:
    """A single file applies to every frame."""

    def __init__(self, source: FrameSource) -> None:
        collider, self.layout = str(source.fields.collider), source.layout
        self.name: str | None = collider
        self.openers, self.is_file = source.openers, source.fields.collider_is_file
        if self.is_file:
            files = SideFiles.from_reference(collider, source.numbers)
            self.name, self.openers = files.grid_name, [partial(files.open_file, number) for number in source.numbers]
        files_with_grids = (file for open_file in self.openers if self._has_collider(file := open_file()))
        self._find_grid_index(next(files_with_grids, None) or self.openers[0]())

    def read_level_set(self, index: int) -> Volume:
        """A frame without the collider gives a level set that is outside everywhere."""
        file = self.openers[index]()
        if self._has_collider(file):
            index = self._find_grid_index(file)
            return self.layout.place_world_file(file)[index].read_volume() if self.is_file else file.read_volume(index)
        return replace(Volume.from_dense(np.zeros((1, 1, 1))), background=ABSENT_COLLIDER_DISTANCE)

    def _has_collider(self, file: FrameData) -> bool:
        return any(self.name in (None, grid.name) for grid in file.grids)

    def _find_grid_index(self, file: FrameData) -> int:
        scalars = [(index, grid) for index, grid in enumerate(file.grids) if grid.components == 1 and not grid.refusal]
        if self.name:
            indices = [index for index, grid in scalars if grid.name == self.name and grid.grid_class != "fog"]
        else:
            level_sets = [index for index, grid in scalars if grid.grid_class == "level set"]
            by_name = [
                index
                for name in COLLIDER_NAMES
                for index, grid in scalars
                if grid.name == name and grid.grid_class != "fog"
            ]
            indices = level_sets if len(level_sets) == 1 else by_name[:1]
        if len(indices) != 1:
            actual = ", ".join(f"{grid.name!r} ({grid.grid_class})" for grid in file.grids) or "no grids"
            expected = f"one level set {self.name!r}" if self.name else "one level set to use as the collider"
            raise CacheError(file.path, f"expected {expected}; it has {actual}", "Export the solids as one SDF")
        return indices[0]
