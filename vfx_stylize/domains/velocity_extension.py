"""Extending a frame's velocity to the smoke that an edit puts outside it, so that all smoke gets motion blur."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from vfx_stylize.fields.volume import BRICK_SHAPE, BRICK_SIZE, Volume, deduplicate_coordinates, look_up_brick_rows
from vfx_stylize.kernels.cells import Cells, merge_volumes
from vfx_stylize.kernels.grid import get_shared_grid
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.sources.volume_source import VolumeFrame

MAX_EXTENSION_PASSES = 64
"""Each pass extends the velocity by one voxel along an axis."""


def extend_velocity(
    frame: VolumeFrame, density: Mapping[int, Volume], margin: int, device: torch.device
) -> dict[int, Volume]:
    """Return those velocity grids of `frame` that miss some of the edited `density`, extended to it.

    Only inactive voxels outside the source's smoke change. `margin` is the widest gap to bridge, in voxels.
    """
    new_smoke = [subtract_active(volume, frame.density[index]) for index, volume in density.items()]
    new_smoke = [volume for volume in new_smoke if len(volume.origins)]
    extended = {}
    for index in frame.selection.stored_velocity if new_smoke else ():
        velocity = frame.read_validated_volume(index)
        # Each component of a staggered grid is read half a voxel further along its own axis.
        offsets = velocity.world_from_index[:3, :3].T / 2 if velocity.staggered else np.zeros((1, 3))
        samples = [_translate_volume(volume, offset) for volume in new_smoke for offset in offsets]
        is_aligned = len(samples) == 1 and np.array_equal(samples[0].world_from_index, velocity.world_from_index)
        missing = subtract_active(samples[0] if is_aligned else merge_volumes(samples, velocity, 1, device), velocity)
        if len(missing.origins) and (added := _extrapolate_velocity(frame, index, velocity, missing, margin, device)):
            extended[index] = overlay_volume(velocity, added)
    return extended


def _extrapolate_velocity(
    frame: VolumeFrame, index: int, velocity: Volume, missing: Volume, margin: int, device: torch.device
) -> Volume | None:
    cells = Cells.from_volume(missing, margin + 1, device, frame.file.grids[index].domain)
    values = cells.sample_grid(get_shared_grid(velocity, device))
    is_known = cells.compute_active_mask(velocity)
    for piece in frame.density.values():  # Smoke with no active velocity is at rest.
        is_known |= cells.sample_grid(get_shared_grid(piece, device))[:, 0] > values.new_tensor(piece.background)
    is_known &= values.isfinite().all(1)
    is_missing, component_count = cells.compute_active_mask(missing) & ~is_known, values.shape[1]
    weighted = F.pad(F.pad(values.nan_to_num(0, 0, 0), (0, 3 - component_count)), (0, 1), value=1) * is_known[:, None]
    for _ in range(MAX_EXTENSION_PASSES):
        smoothed = smooth_values(weighted, cells, 1)
        (front,) = ((smoothed[:, 3] > 0) & ~is_known).nonzero(as_tuple=True)
        weighted[front], is_known[front] = smoothed[front] / smoothed[front, 3:], True
        if not len(front) or is_known[is_missing].all():
            break
    values = weighted[:, :component_count]
    is_added = is_missing & is_known & (values != values.new_tensor(velocity.background)).any(1)
    return cells.to_volume_like(velocity, values, is_added) if is_added.any() else None


def _translate_volume(volume: Volume, offset_world: np.ndarray) -> Volume:
    world_from_index = volume.world_from_index.copy()
    world_from_index[:3, 3] += offset_world
    return replace(volume, world_from_index=world_from_index)


def subtract_active(volume: Volume, other: Volume) -> Volume:
    """Return a mask of the voxels that are active in `volume` and not in `other`, which shares its lattice."""
    rows = look_up_brick_rows(volume.origins // np.int64(BRICK_SIZE), other.origins // np.int64(BRICK_SIZE))
    active = volume.active & ~np.concatenate([other.active, np.zeros((1, *BRICK_SHAPE), np.bool_)])[rows]
    is_occupied = active.any(axis=(1, 2, 3))
    active = active[is_occupied]
    return Volume(volume.origins[is_occupied], active.astype(np.float32), active, volume.world_from_index)


def overlay_volume(base: Volume, overlay: Volume, is_active: NDArray[np.bool_] | bool = True) -> Volume:
    """Return `base` with the active voxels of `overlay`. All other values are kept, inactive ones too.

    `is_active` is the new state of each of those voxels.
    """
    base_bricks, overlay_bricks = (volume.origins // np.int64(BRICK_SIZE) for volume in (base, overlay))
    bricks = deduplicate_coordinates(np.concatenate([base_bricks, overlay_bricks]))
    values = np.full((len(bricks), *base.values.shape[1:]), base.background, np.float32)
    active = np.zeros((len(bricks), *BRICK_SHAPE), np.bool_)
    base_rows, overlay_rows = (look_up_brick_rows(each, bricks) for each in (base_bricks, overlay_bricks))
    values[base_rows], active[base_rows] = base.values, base.active
    rows, x, y, z = overlay.active.nonzero()
    values[overlay_rows[rows], x, y, z] = overlay.values[overlay.active]
    active[overlay_rows[rows], x, y, z] = is_active
    return replace(base, origins=(bricks * BRICK_SIZE).astype(np.int32), values=values, active=active)
