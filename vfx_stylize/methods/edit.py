"""An edit: the change to one frame, apart from the frame's data.

Its values are 4 or 8 numbers for each cell or particle, and edits blend linearly in them: the displacement in world
units, the gain's logarithm and, where colour changes, a display colour times its weight, then that weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.render.renderer import GAMMA
from vfx_stylize.sources.style_image import Style

if TYPE_CHECKING:
    from vfx_stylize.decals.layout import Decals

SHAPE_CHANNELS, COLOUR_CHANNELS = slice(0, 4), slice(4, 8)


class DecalSource(NamedTuple):
    """A keyframe that an edit was advected from."""

    decals: Decals
    offsets: Tensor
    """(M, 3) in the world, from the edit's cells to the same smoke in that keyframe."""
    weight: float


@dataclass(frozen=True, eq=False)
class Edit:
    """Density d(x) becomes gain * d(x - displacement). Away from the cells nothing changes."""

    values: Tensor
    """(N, 4 or 8), for each cell or each particle."""
    cells: Cells | None = None
    """None for particles."""
    outline: Tensor | None = None
    """(N,) from 0 well inside the silhouette to 1 at its edge. Only a finished edit has it, where controls use it."""
    patch: Edit | None = None
    """A paint-over's density patch, which is applied first. Its values are (K, 2), on its own cells."""
    is_mass_local: bool = True
    """Whether mass is restored in each neighbourhood under the gain's bound, or by one factor for the frame."""
    decals: Decals | None = None
    """Those that a keyframe's relief was carved from."""
    decal_sources: Sequence[DecalSource] = ()
    """For an advected edit: the previous keyframe, then any later one."""

    @property
    def previous_weight(self) -> float:
        """The previous keyframe's weight. Only that part is worth keeping: a distant anchor's arrives distorted."""
        return sum(source.weight for source in self.decal_sources[:1])

    def get_cells(self) -> Cells:
        assert self.cells is not None
        return self.cells

    def to_grid(self) -> Grid:
        return self.get_cells().to_grid(self.values)


def compute_mean_colours(styles: Sequence[Style | None]) -> Tensor:
    """Return each style's (S, 3) mean display colour."""
    means = [style.rgb.sum(axis=(0, 1)) / style.alpha.sum() if style else np.full(3, 0.6) for style in styles]
    return torch.tensor(np.array(means), dtype=torch.float32)


def fill_colour(values: Tensor, style_weights: Tensor | None, default_colours: Tensor | None) -> Tensor:
    """Return an edit's values with the styles' `default_colours` wherever their colour weight is below 1."""
    if default_colours is None:
        return values
    colour = F.pad(default_colours[0] if style_weights is None else style_weights @ default_colours, (0, 1), value=1)
    return torch.cat([values[:, SHAPE_CHANNELS], values[:, COLOUR_CHANNELS] + (1 - values[:, 7:]) * colour], 1)


def to_cell_units(values: Tensor, cells: Cells) -> Tensor:
    """An edit's values with the displacement in cells."""
    return values @ _build_index_from_world(cells, values.shape[1]).to(values)


def to_world_units(values: Tensor, cells: Cells) -> Tensor:
    return values @ _build_index_from_world(cells, values.shape[1]).inverse().to(values)


def decode_colour(weighted: Tensor) -> Tensor:
    """(N, 3) linear light from (N, 4) colour values."""
    return (weighted[:, :3] / weighted[:, 3:].clamp_min(1e-6)).clamp(0, 1) ** GAMMA


def _build_index_from_world(cells: Cells, channels: int) -> Tensor:
    matrix = torch.eye(channels, dtype=torch.float64)
    matrix[:3, :3] = torch.tensor(cells.index_from_world_vectors)
    return matrix
