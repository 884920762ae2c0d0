"""In-memory frames of volumes or arrays, with the same interface as a cache file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vfx_stylize.caches.cache import GridInfo
from vfx_stylize.caches.frame import Frame, build_points, describe_volume
from vfx_stylize.caches.interop import convert_array_like, convert_volume_like, is_sparse, to_numpy, to_volume
from vfx_stylize.errors import CacheError, SettingsError
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import IndexBox, Volume, upsample_box
from vfx_stylize.sources.source import FrameChanges


@dataclass(frozen=True)
class MemoryFrame:
    path: Path
    """Identifies the frame in error messages."""
    data: Any
    """A density grid or array, or a mapping from names to grids, arrays or particle attributes."""
    voxel_size: float
    points_read_only_reason: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.voxel_size < float("inf"):
            raise SettingsError("voxel_size", f"{self.voxel_size} is out of range", "Give a positive number")

    @property
    def up_axis(self) -> Literal["y", "z"] | None:
        return self.data.up_axis if isinstance(self.data, Frame) else None

    @cached_property
    def fields(self) -> list[tuple[str, Volume | np.ndarray]]:
        """If the frame has "P", arrays are attributes, and not grids."""
        grids = {
            name: field
            for name, field in self._fields_by_name.items()
            if POSITION not in self._fields_by_name or is_sparse(field)
        }
        return [(name, self._validate_field(name, field)) for name, field in grids.items()]

    @cached_property
    def grids(self) -> list[GridInfo]:
        stored = {grid.name: grid for grid in self.data.cache.grids} if isinstance(self.data, Frame) else {}
        grids = []
        for name, field in self.fields:
            if not isinstance(field, Volume):
                components = (*field.shape[3:], 1)[0]
                grids.append(
                    GridInfo(name=name, value_type="float", components=components, domain=_get_array_box(field))
                )
            elif stored_grid := stored.get(name):
                grids.append(
                    replace(describe_volume(name, field), grid_class=stored_grid.grid_class, domain=stored_grid.domain)
                )
            else:
                grids.append(describe_volume(name, field))
        return grids

    def read_volume(self, index: int) -> Volume:
        field = self.fields[index][1]
        return field if isinstance(field, Volume) else Volume.from_dense(field, voxel_size=self.voxel_size)

    def read_points(self) -> Points | None:
        return self._points

    def apply_changes(self, changes: FrameChanges) -> Any:
        """Return `data` with `changes`, in its original type. A bare density becomes a mapping if grids are added."""
        fields = {
            name: convert_array_like(self._fields_by_name.get(name, self._fields_by_name[POSITION]), values)
            for name, values in changes.points.items()
        }
        volumes = {self.fields[index][0]: volume for index, volume in changes.volumes.items()}
        density_name = next(iter(volumes), "")
        for name, volume in {**volumes, **changes.added}.items():
            template = self._fields_by_name[name if name in volumes else density_name]
            if is_sparse(template):
                fields[name] = convert_volume_like(template, volume, None if name in volumes else name)
                continue
            if name not in volumes:
                from vfx_stylize.kernels.resample import resample_volume

                volume = resample_volume(volume, volumes[density_name])
            box = upsample_box(_get_array_box(to_numpy(template)), round(self.voxel_size / volume.voxel_size.max()))
            fields[name] = convert_array_like(template, volume.to_dense(box))
        if isinstance(self.data, Frame):
            return self.data | fields
        fields = {**self._fields_by_name, **fields}
        return fields if isinstance(self.data, Mapping) or changes.added else fields["density"]

    @cached_property
    def _fields_by_name(self) -> Mapping[str, Any]:
        return self.data if isinstance(self.data, Mapping) else {"density": self.data}

    @cached_property
    def _points(self) -> Points | None:
        if POSITION not in self._fields_by_name:
            return None
        arrays = {name: to_numpy(values) for name, values in self._fields_by_name.items() if not is_sparse(values)}
        return build_points(arrays, self.path, self.data.cache.read_points() if isinstance(self.data, Frame) else None)

    def _validate_field(self, name: str, field: Any) -> Volume | np.ndarray:
        if is_sparse(field):
            return to_volume(field)
        array = to_numpy(field)
        if array.dtype.kind != "f" or array.ndim < 3 or array.shape[3:] not in ((), (3,)) or not array.size:
            cause = f"{name!r} holds {array.dtype} values of shape {array.shape}"
            raise CacheError(self.path, cause, "Give floats of shape (X, Y, Z), or (X, Y, Z, 3) for vectors")
        return array


def _get_array_box(array: np.ndarray) -> IndexBox:
    """A result has the shape of its input array, so density is confined to this box."""
    return (0, 0, 0), (array.shape[0] - 1, array.shape[1] - 1, array.shape[2] - 1)
