"""One frame on the device, as methods take it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from vfx_stylize.kernels.cells import Cells, DensityField
from vfx_stylize.kernels.resample import downsample_cells
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.render.renderer import Medium

if TYPE_CHECKING:
    from vfx_stylize.kernels.particles import DeviceParticles


@dataclass(frozen=True, eq=False)
class DeviceFrame:
    """Tensors are values on the smoke's cells."""

    density_field: DensityField
    number: int = 1
    """The frame's number, which cameras and keys are looked up by."""
    velocity: Tensor | None = None
    """(M, 3) in the cache's own units."""
    style_weights: Tensor | None = None
    """(M, S) each style's weight, summing to 1. None where there is only one."""
    temperature: Tensor | None = None
    soot: Tensor | None = None
    particles: DeviceParticles | None = None
    """The particles that `density_field` was splatted from."""

    @property
    def cells(self) -> Cells:
        return self.density_field.cells

    @property
    def density(self) -> Tensor:
        return self.density_field.density

    def get_particles(self) -> DeviceParticles:
        assert self.particles is not None
        return self.particles

    @property
    def medium(self) -> Medium:
        return Medium(self.density_field.cells, self.density_field.density, None, self.temperature, self.soot)

    def downsample(self) -> DeviceFrame:
        """Return the same frame on cells twice as wide."""
        fine, cells = self.density_field.cells, downsample_cells(self.density_field.cells)

        def resample_values(values: Tensor) -> Tensor:
            return cells.sample_grid(fine.to_grid(values.reshape(len(fine), -1))).reshape(len(cells), *values.shape[1:])

        fields = self.velocity, self.style_weights, self.temperature, self.soot
        field = DensityField(cells, resample_values(smooth_values(self.density_field.density, fine, 2)))
        velocity, style_weights, temperature, soot = (
            None if values is None else resample_values(values) for values in fields
        )
        return DeviceFrame(field, self.number, velocity, style_weights, temperature, soot)


@dataclass(frozen=True, eq=False)
class SupportFrame:
    """A frame in which a keyframe's edit is rendered. The tensors are for particles, in the file's order."""

    frame: DeviceFrame
    keyframe_indices: Tensor | None = None
    """(N,) each particle's index in the keyframe, or -1."""
    initial_values: Tensor | None = None
    """(N, 4 or 8). They count only for particles that the keyframe lacks."""
    clearance: Tensor | None = None
    """(N,) each particle's distance from the collider, if there is one."""
