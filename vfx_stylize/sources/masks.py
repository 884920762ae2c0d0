"""Evaluating a mask to weights from 0 to 1, at particles or at arbitrary points in a frame's grids."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.errors import SettingsError
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.notation import Mask, parse_numbers
from vfx_stylize.sources.selection import FrameData, find_grid_indices

type MaskWeights = NDArray[np.float32]


def has_field(file: FrameData, points: Points, mask: Mask) -> bool:
    names = {POSITION, *points.attributes, *points.groups, *points.string_attributes}
    names |= {grid.name for grid in file.grids}
    return not names.isdisjoint({mask.name, mask.field})


def evaluate_mask_on_points(file: FrameData, points: Points, mask: Mask) -> MaskWeights:
    """Return (N,) weights. A missing field gives zeros, since files omit fields that no particle has yet."""
    if mask.name and mask.name in points.string_attributes:
        strings = points.string_attributes[mask.name]
        matches = [text == mask.equals if mask.equals else bool(text) for text in strings.table]
        indices = strings.indices if strings.indices.ndim == 1 else strings.indices[:, 0]
        return np.array([*matches, False], np.float32)[indices]
    fields: dict[str | None, NDArray[Any]] = {**points.attributes, **points.groups}  # type: ignore[dict-item]
    for name, axis in ((mask.name, None), (mask.field, mask.axis)):
        if name in fields:
            return _map_to_weights(fields[name], axis, mask)
    return evaluate_mask_in_space(file, lambda: points.positions, len(points), mask)


def evaluate_mask_in_space(
    file: FrameData, get_world_positions: Callable[[], NDArray[Any]], count: int, mask: Mask
) -> MaskWeights:
    """Return (N,) weights from a constant, a grid or the position. With no range, a level set's interior is 1."""
    if mask.name is None:
        return np.full(count, mask.weight, np.float32)
    exact_matches = find_grid_indices(file, mask.name)
    indices = exact_matches or find_grid_indices(file, mask.field)
    if not indices:
        if mask.field == POSITION:
            return _map_to_weights(get_world_positions(), mask.axis, mask)
        return np.zeros(count, np.float32)
    from vfx_stylize.kernels.resample import sample_volume

    volumes = [file.read_volume(index) for index in indices]
    values = [sample_volume(volume, get_world_positions()) for volume in volumes]
    if file.grids[indices[0]].grid_class != "level set":
        return _map_to_weights(np.sum(values, axis=0), None if exact_matches else mask.axis, mask)
    if mask == Mask(mask.name):
        half_voxel = float(volumes[0].voxel_size.max()) / 2
        mask = Mask(mask.name, ramp=(half_voxel, -half_voxel))
    return _map_to_weights(np.min(values, axis=0), None, mask)


def _map_to_weights(values: NDArray[Any], axis: int | None, mask: Mask) -> MaskWeights:
    """For vector `values`, use the component `axis`, or the length if it is None."""
    if values.ndim == 2 and values.shape[1] > 1:
        if axis is not None and axis >= values.shape[1]:
            cause = f"{mask.name} is out of range: {mask.field!r} has {values.shape[1]} components"
            raise SettingsError("mask", cause, "Use a component that it has")
        values = np.linalg.norm(values, axis=1) if axis is None else values[:, axis]
    values = values.reshape(-1)
    if mask.equals is not None:
        (expected,) = parse_numbers(mask.equals, 1, f"mask {mask.name}", f"{mask.name}:2")
        return np.asarray(np.isclose(values, expected, rtol=1e-6 * (values.dtype.kind == "f"), atol=0), np.float32)
    low, high = mask.ramp
    return np.asarray(np.nan_to_num((values - np.float64(low)) / (high - low)).clip(0, 1), np.float32)
