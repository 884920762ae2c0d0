"""Applying an edit or a paint-over patch to a frame's grids, each at its own resolution."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.domains.conservation import EditedAmount, restore_amount
from vfx_stylize.domains.density_patch import (
    DensityPatch,
    compute_added_fraction,
    extend_cells_to_patch,
    extrapolate_values,
)
from vfx_stylize.domains.volume_upload import TEMPERATURE_NAMES, upload_density
from vfx_stylize.fields.volume import IndexBox, Volume
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.grid import Grid, get_shared_grid
from vfx_stylize.methods.edit import COLOUR_CHANNELS, Edit, decode_colour
from vfx_stylize.sources.conventions.producers import NOISE_SUFFIX, get_standard_name
from vfx_stylize.sources.selection import find_grid_indices
from vfx_stylize.sources.source import FrameChanges
from vfx_stylize.sources.volume_source import VolumeFrame

MIN_DENSITY_FRACTION = 1e-3
"""Outside the source's active voxels, density below this fraction of the mean is dropped."""
PREMULTIPLIED_GRIDS = ("color_r", "color_g", "color_b")
"""Mantaflow stores colour times density, so these take the gain as well."""
MAX_MARGIN = 32
HALF_TYPES, MAX_HALF = ("half", "vec3h", "float16"), 65504.0
COLOUR_GRID = "Cd"
COLOUR_PATTERN = re.compile(r"(cd|colou?r|albedo)([._]?[rgbxyz])?")
"""Scalar companions that are no amount, and so have no total to keep."""
MASS_RADIUS_CELLS = 24
"""Mass is restored over neighbourhoods of this radius, which is wider than a motif."""
TEMPERATURE_GAIN_EXPONENT = 0.25
"""A blackbody's power goes with the fourth power of temperature, so with this it takes the flame's gain."""


@dataclass(frozen=True, kw_only=True)
class EditLimits:
    margin: int
    """The edit's extent beyond the source, in cells."""
    max_gain: float
    is_fire: bool = False
    """Whether the stylized grid is flame, whose values a shader maps to colours."""
    colliders: Sequence[Volume] = ()
    """Level sets, negative inside."""


@dataclass(frozen=True)
class _DisplacedGrid:
    """A grid's voxels, dilated by the edit's maximum displacement, and the edit sampled at them."""

    volume: Volume
    domain: IndexBox | None
    grid: Grid
    cells: Cells
    displacement: Tensor
    """(M, 3) in world units."""
    gain: Tensor
    """(M,)."""
    strength: Tensor | float
    """(M,) each voxel's weight in the mass correction."""
    is_in_collider: Tensor | None
    max_value: float
    """The largest value that the grid's type can store."""

    def sample_displaced(self, grid: Grid | None = None) -> Tensor:
        return self.cells.sample_grid(grid or self.grid, -self.displacement)

    def to_amount(self, source: Tensor, edited: Tensor, limit: Tensor) -> EditedAmount:
        """Inside a collider, the limit is the source's value."""
        limit = limit if self.is_in_collider is None else torch.where(self.is_in_collider, source, limit)
        return EditedAmount(
            self.cells, source, edited, limit.clamp_max(self.max_value), self.strength, self.displacement
        )


def apply_volume_edit(
    frame: VolumeFrame, edit: Edit, weight: Tensor | float, limits: EditLimits, displacement_name: str | None
) -> FrameChanges:
    """`weight` is the strength: a scalar, or (M, 1) per cell of `edit`.

    The displacement is added as a grid named `displacement_name`, if that is given.
    """
    scaled = edit if isinstance(weight, float) and weight == 1 else replace(edit, values=edit.values * weight)
    edit_cells, margin, device = edit.get_cells(), limits.margin, edit.values.device
    get_edit_grid = cache(lambda: edit_cells.to_grid(scaled.values[:, :4]))
    weight_grid = edit_cells.to_grid(weight) if isinstance(weight, Tensor) else None
    colliders = [get_shared_grid(collider, device) for collider in limits.colliders]
    mass_radius = MASS_RADIUS_CELLS * edit_cells.cell_size

    def displace_grid(index: int, volume: Volume) -> _DisplacedGrid:
        domain = frame.get_domain(index)
        ratio = edit_cells.cell_size / volume.voxel_volume ** (1 / 3)
        radius = margin if math.isclose(ratio, 1) else min(math.ceil((margin + 1) * ratio), MAX_MARGIN)
        cells = Cells.from_volume(volume, radius, device, domain, edit_cells)
        values = scaled.values[:, :4] if cells is edit_cells else cells.sample_grid(get_edit_grid())
        strength = cells.sample_grid(weight_grid)[:, 0] if weight_grid else 1.0
        is_inside = (torch.cat([cells.sample_grid(each) for each in colliders], 1) < 0).any(1) if colliders else None
        grid, gain, max_value = get_shared_grid(volume, device), values[:, 3].exp(), _get_max_value(frame, index)
        return _DisplacedGrid(volume, domain, grid, cells, values[:, :3], gain, strength, is_inside, max_value)

    pieces = {index: displace_grid(index, volume) for index, volume in frame.density.items()}
    if edit.is_mass_local:
        changed = _displace_density(pieces, limits.max_gain, limits.is_fire, mass_radius)
    else:
        changed = _displace_density(pieces, None, False, None)
    densities, density_names = list(changed.values()), {frame.file.grids[index].name for index in pieces}
    for index in frame.selection.companions:
        companion, name = displace_grid(index, frame.read_finite_volume(index)), frame.file.grids[index].name
        if name + NOISE_SUFFIX in density_names or name.removesuffix(NOISE_SUFFIX) in density_names:
            # Blender's base grid and its Noise grid are the same smoke, so both take the whole edit.
            changed |= _displace_density({index: companion}, limits.max_gain, limits.is_fire, mass_radius)
            continue
        values, name = companion.sample_displaced(), get_standard_name(name)
        if name in PREMULTIPLIED_GRIDS:
            values *= _compute_final_gain(companion, pieces.values(), densities)
        elif values.shape[1] == 1 and not COLOUR_PATTERN.fullmatch(name):
            takes_gain = limits.is_fire and name in TEMPERATURE_NAMES
            gain = companion.gain**TEMPERATURE_GAIN_EXPONENT if takes_gain else 1.0
            values = _restore_companion(companion, values[:, 0], gain, mass_radius)[:, None]
        values = values.clamp(-companion.max_value, companion.max_value)
        differs = (values != values.new_tensor(companion.volume.background)).any(1)
        active = differs | companion.cells.compute_active_mask(companion.volume)
        changed[index] = companion.cells.to_volume_like(companion.volume, values, active)
    added: dict[str, Volume] = {}
    if displacement_name and pieces:
        added[displacement_name] = edit_cells.to_volume(scaled.values[:, :3])
    if edit.values.shape[1] > 4 and pieces:
        stored_colours = [
            changed.pop(index) if index in changed else frame.read_finite_volume(index)
            for index in find_grid_indices(frame.file, COLOUR_GRID)
        ]
        cells = next(iter(pieces.values())).cells if len(pieces) == 1 else edit_cells
        added[COLOUR_GRID] = _blend_colour(cells, scaled, stored_colours)
    return FrameChanges(changed, added)


def _get_max_value(frame: VolumeFrame, index: int) -> float:
    return MAX_HALF if frame.file.grids[index].value_type in HALF_TYPES else math.inf


def _compute_final_gain(
    companion: _DisplacedGrid, sources: Iterable[_DisplacedGrid], densities: Sequence[Volume]
) -> Tensor:
    """Return the (M, 1) ratio of the output's density to the displaced source's, at the companion's voxels."""
    before = after = torch.zeros_like(companion.gain)[:, None]
    for source, density in zip(sources, densities, strict=True):
        before = before + companion.sample_displaced(source.grid)
        after = after + companion.cells.sample_grid(Grid.from_volume(density, before.device))
    return torch.where(before > 0, after / before, 1)


def _restore_companion(companion: _DisplacedGrid, displaced: Tensor, gain: Tensor | float, radius: float) -> Tensor:
    """Return (M,) values with the source's amounts above and below the background, and within the source's range."""
    background, source = companion.volume.background, companion.cells.sample_grid(companion.grid)[:, 0]
    assert not isinstance(background, tuple)
    values = torch.full_like(source, background)
    for sign in (1, -1):
        source_excess, excess = ((sign * (each - background)).clamp_min(0) for each in (source, displaced))
        if source_excess.any():
            amount = companion.to_amount(source_excess, excess * gain, source_excess.max().expand_as(excess))
            values += sign * restore_amount([amount], radius)[0]
    # Adding the background again rounds, which must not change a voxel that the edit leaves alone.
    return torch.where(companion.strength == 0, source, values) if isinstance(companion.strength, Tensor) else values


def _blend_colour(cells: Cells, edit: Edit, stored_colours: list[Volume]) -> Volume:
    """Blend the colour of `edit` over the sum of `stored_colours`, or over white if there are none."""
    # The last channel distinguishes a weak edit from the falloff beyond its outermost cells.
    samples = cells.sample_grid(edit.get_cells().to_grid(F.pad(edit.values[:, COLOUR_CHANNELS], (0, 1), value=1)))
    layers = [cells.sample_grid(Grid.from_volume(volume, samples.device)) for volume in stored_colours]
    base = sum(layers) if layers else 1.0
    weight = (samples[:, 3:4] / samples[:, 4:].clamp_min(1e-6)).clamp_max(1)
    return cells.to_volume(base + weight * (decode_colour(samples[:, :4]) - base))


def _displace_density(
    pieces: dict[int, _DisplacedGrid], max_gain: float | None, keeps_peak: bool, mass_radius: float | None
) -> dict[int, Volume]:
    """Return the edited pieces, with the source's mass in each neighbourhood of `mass_radius`."""
    peak = max((float(piece.grid.values.max()) for piece in pieces.values()), default=0)
    amounts, source_masks = [], []
    for piece in pieces.values():
        displaced = piece.sample_displaced()[:, 0]
        for other in pieces.values():
            if other is not piece and other.domain and not other.volume.background:
                # Tiles cannot grow, so density that crosses into a neighbouring tile is assigned to that tile.
                is_outside = ~piece.cells.compute_box_mask(other.domain, other.volume)
                displaced += piece.sample_displaced(other.grid)[:, 0] * is_outside
        was_active = piece.cells.compute_active_mask(piece.volume)
        source, edited = piece.cells.sample_grid(piece.grid)[:, 0] * was_active, displaced * piece.gain
        threshold = MIN_DENSITY_FRACTION * source.sum() / was_active.sum().clamp_min(1)
        # Fog with a background fills all space, and renderers draw its active part. That part must not grow.
        edited *= was_active if piece.volume.background else was_active | (edited > threshold)
        limit = max_gain * displaced.maximum(source) if max_gain else torch.full_like(source, math.inf)
        limit = limit.clamp_max(peak) if keeps_peak else limit
        amounts.append(piece.to_amount(source, edited, limit))
        source_masks.append(was_active)
    if not any(amount.edited.any() for amount in amounts):
        return {index: piece.volume for index, piece in pieces.items()}
    volumes, results = {}, restore_amount(amounts, mass_radius)
    for (index, piece), values, was_active in zip(pieces.items(), results, source_masks, strict=True):
        active = was_active if piece.volume.background else values > 0
        volumes[index] = piece.cells.to_volume_like(piece.volume, values[:, None], active)
    return volumes


@dataclass(frozen=True)
class PatchedFrame(VolumeFrame):
    """A frame with a paint-over in its density and companions. An edit conserves the patched mass."""

    patched_volumes: dict[int, Volume] = field(default_factory=dict)

    def read_finite_volume(self, index: int) -> Volume:
        return self.patched_volumes[index] if index in self.patched_volumes else super().read_finite_volume(index)


def apply_patch_to_grids(frame: VolumeFrame, patch: DensityPatch) -> PatchedFrame:
    device = patch.values.device
    volumes: dict[int, Volume] = {}
    density_field = upload_density(frame, patch.cells.cell_size, 0, device)

    def extend_grid(index: int, volume: Volume) -> tuple[Cells, Grid]:
        extended = extend_cells_to_patch(patch, Cells.from_volume(volume, 0, device))
        if domain := frame.get_domain(index):
            extended = Cells.from_volume(extended.to_volume(extended.positions[:, 0]), 0, device, domain)
        return extended, get_shared_grid(volume, device)

    for index, volume in frame.density.items():
        cells, grid = extend_grid(index, volume)
        added, retained = patch.sample_at_cells(cells)
        for earlier in volumes:
            # Pieces are summed, so only the first whose domain contains a voxel receives its added density.
            if domain := frame.get_domain(earlier):
                added = added * ~cells.compute_box_mask(domain, frame.density[earlier])
            else:
                added = torch.zeros_like(added)
        values = cells.sample_grid(grid) * retained[:, None] + added[:, None]
        values = values.clamp_max(_get_max_value(frame, index))
        # Fog with a background fills all space, and renderers draw its active part. That part must not grow.
        active = cells.compute_active_mask(volume) if volume.background else values[:, 0] > 0
        volumes[index] = cells.to_volume_like(volume, values, active)

    for index in frame.selection.companions:
        volume = frame.read_finite_volume(index)
        cells, grid = extend_grid(index, volume)
        added, retained = patch.sample_at_cells(cells)
        values, source_values = cells.sample_grid(grid), density_field.cells.sample_grid(grid)
        if get_standard_name(frame.file.grids[index].name) in PREMULTIPLIED_GRIDS:
            source_colour = source_values / density_field.density[:, None].clamp_min(1e-20)
            colour = extrapolate_values(source_colour, density_field, cells, added > 0)
            values = values * retained[:, None] + colour * added[:, None]
        else:
            density = cells.sample_grid(density_field.grid)[:, 0] * retained
            added_fraction = compute_added_fraction(added, density, density_field)
            values = values.lerp(extrapolate_values(source_values, density_field, cells, added > 0), added_fraction)
        volumes[index] = cells.to_volume_like(volume, values, cells.compute_active_mask(volume) | (added > 0))
    return PatchedFrame(frame.file, frame.selection, frame.notify, frame.upres, volumes, is_fog=frame.is_fog)
