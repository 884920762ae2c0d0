"""Conversion of NumPy, PyTorch and Warp arrays and OpenVDB grids. Types are detected without importing libraries."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from vfx_stylize.fields.volume import Volume


def to_numpy(array: Any) -> np.ndarray:
    if _is_tensor(array):
        array = array.detach().cpu()
        return np.asarray(array.float() if array.dtype.is_floating_point and array.itemsize < 4 else array)
    return np.asarray(array.numpy() if _is_warp_array(array) else array)


def convert_array_like(template: Any, values: np.ndarray) -> Any:
    """Return `values` with the array type, dtype and device of `template`."""
    if _is_tensor(template):
        return template.new_tensor(values)
    values = values.astype(to_numpy(template).dtype)
    if not _is_warp_array(template):
        return values
    # A Warp vector dtype represents the last axis.
    return type(template)(
        values, template.dtype if values.ndim == template.numpy().ndim else Any, device=template.device
    )


def is_sparse(value: Any) -> bool:
    return isinstance(value, Volume) or hasattr(value, "evalActiveVoxelBoundingBox")


def to_volume(grid: Any) -> Volume:
    """Convert `grid` through a temporary file: OpenVDB's binding offers only per-voxel and dense access."""
    if isinstance(grid, Volume):
        return grid
    from vfx_stylize.caches.vdb import VdbCache

    with tempfile.TemporaryDirectory(prefix="vfx-stylize-") as directory:
        _get_openvdb_module(grid).write(path := str(Path(directory, "grid.vdb")), [grid])
        return VdbCache(path).read_volume(0)


def convert_volume_like(template: Any, volume: Volume, name: str | None = None) -> Any:
    """Return `volume` as the type of `template`. An OpenVDB grid keeps its metadata unless `name` is given."""
    if isinstance(template, Volume):
        return volume
    from vfx_stylize.caches.vdb import VdbCache, write_vdb

    with tempfile.TemporaryDirectory(prefix="vfx-stylize-") as directory:
        input_path, output_path = Path(directory, "before.vdb"), Path(directory, "after.vdb")
        if name is None:
            _get_openvdb_module(template).write(str(input_path), [template])
            VdbCache(input_path).save(output_path, {0: volume})
        else:
            write_vdb(output_path, [(name, volume)])
        return _get_openvdb_module(template).readAll(str(output_path))[0][0]


def _get_openvdb_module(grid: Any) -> Any:
    return sys.modules[type(grid).__module__]


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "new_tensor")


def _is_warp_array(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "warp"
