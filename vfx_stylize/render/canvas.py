"""What a plug-in renderer draws with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.device import get_constant
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import Medium, Renderer, composite_cells
from vfx_stylize.render.unlit import compute_column_density


class Canvas:
    """One view of M cells. Every method is differentiable, and gives (H, W, C) pixels."""

    def __init__(self, medium: Medium, viewport: Viewport, base_renderer: Renderer, extinction: float) -> None:
        self._medium, self._viewport, self._base_renderer = medium, viewport, base_renderer
        self.density = medium.density
        """(M,)."""
        self.colour = medium.colour
        """(M, 3) linear albedo, where there is any."""
        self.extinction = extinction
        """For each world unit, at a density of 1."""

    @property
    def positions(self) -> Tensor:
        """(M, 3) in the world."""
        cells = self._medium.cells
        matrix = get_constant(tuple(map(tuple, cells.world_from_index[:3].T.tolist())), self.density.device)
        return torch.addmm(matrix[3], cells.positions, matrix[:3])

    def draw(self, density: Tensor | None = None) -> Tensor:
        """The image that the `renderer` setting gives, of the density or of (M,) values in its place."""
        return self._base_renderer(
            self._medium if density is None else replace(self._medium, density=density), self._viewport
        )

    def project(self, values: Tensor) -> Tensor:
        """The integral of (M,) values along each ray, in world units."""
        return compute_column_density(values, self._medium.cells, self._viewport)[..., None]

    def composite(self, colour: Tensor) -> Tensor:
        """What is seen, front to back, where each cell has this (M, 1 to 4) colour."""
        return composite_cells(self.extinction * self.density, colour, self._medium.cells, self._viewport)


@dataclass(frozen=True)
class CustomRenderer(Renderer):
    function: Callable[[Canvas], Tensor]
    base_renderer: Renderer
    extinction: float

    def render_views(self, medium: Medium, viewports: Sequence[Viewport]) -> Tensor:
        return torch.stack([self._render_view(medium, viewport) for viewport in viewports])

    def _render_view(self, medium: Medium, viewport: Viewport) -> Tensor:
        pixels = self.function(Canvas(medium, viewport, self.base_renderer, self.extinction))
        rows, columns = viewport.row_count, viewport.column_count
        if not torch.is_tensor(pixels) or pixels.shape not in [(rows, columns, 1), (rows, columns, 3)]:
            cause = f"it gave {tuple(pixels.shape) if torch.is_tensor(pixels) else type(pixels).__name__}"
            raise SettingsError("custom_renderer", cause, f"Return a tensor of ({rows}, {columns}, 1 or 3)")
        return pixels
