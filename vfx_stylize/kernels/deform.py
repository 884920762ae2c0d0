"""Applies an edit to a density: ENST's single lookup d(x - v), multiplied by a gain."""

from typing import Any, NamedTuple

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.grid import CornerRows, Grid, find_corner_rows, floor_vec3, interpolate_trilinear
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel

MIN_MASS_FRACTION = 1e-3
"""Lower bound on the deformed total, as a fraction of `mass`. It limits the normalisation factor."""


class GainLimit(NamedTuple):
    """The result is at most `max_gain` times the larger of `source` and the displaced density."""

    max_gain: float
    source: Tensor
    """(M,) the density at the positions."""


def deform_density(
    density: Grid, positions_index: Tensor, edit: Tensor, mass: Tensor | None = None, limit: GainLimit | None = None
) -> Tensor:
    """Return the (M,) deformed density at (M, 3) `positions_index`. With `mass`, scale it to that sum, then `limit` it.

    Differentiable in the (M, 4) `edit`: displacement in voxels, then log gain.
    """
    deformed: Tensor = _DeformFunction.apply(edit, density, positions_index, mass, limit, 1.0)
    return deformed


def displace_field(field: Grid, positions_index: Tensor, edit: Tensor) -> Tensor:
    """Like `deform_density`, without the gain."""
    displaced: Tensor = _DeformFunction.apply(edit, field, positions_index, None, None, 0.0)
    return displaced


@kernel
def _deform_forward_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array2d[float],
    positions: wp.array[wp.vec3],
    edit: wp.array[wp.vec4],
    gain_exponent: float,
    deformed: wp.array[float],
    jacobians: wp.array[wp.vec4],
) -> None:
    i = first + wp.tid()
    cell_edit = edit[i]
    p = positions[i] - wp.vec3(cell_edit[0], cell_edit[1], cell_edit[2])
    corner_rows = find_corner_rows(keys, rows, floor_vec3(p))
    sample = wp.exp(gain_exponent * cell_edit[3]) * interpolate_trilinear(values, corner_rows, 0, p - floor_vec3(p))
    deformed[i] = sample[3]
    jacobians[i] = wp.vec4(-sample[0], -sample[1], -sample[2], gain_exponent * sample[3])


@device_function
def _select_smaller(a: float, b: float) -> float:
    """Return the derivative of min(a, b) by `a`. A tie is shared, so empty cells beside the smoke get a gradient."""
    return float(wp.where(a < b, 1.0, wp.where(a > b, 0.0, 0.5)))


@device_function
def _limit_density(deformed: float, scale: float, log_gain: float, max_gain: float, source: float) -> wp.vec3:
    """Return the density, then its derivatives by `scale * deformed`, and through the limit by `deformed`."""
    scaled = scale * deformed
    if scaled < max_gain * source:
        return wp.vec3(scaled, 1.0, 0.0)
    inverse_gain = wp.exp(-log_gain)
    displaced = deformed * inverse_gain
    limit = max_gain * wp.max(displaced, source)
    free_fraction = _select_smaller(scaled, limit)
    limit_derivative = (1.0 - free_fraction) * max_gain * _select_smaller(source, displaced) * inverse_gain
    return wp.vec3(wp.min(scaled, limit), free_fraction, limit_derivative)


@kernel
def _normalise_kernel(
    first: int,
    total: wp.array[float],
    mass: wp.array[float],
    edit: wp.array[wp.vec4],
    max_gain: float,
    source: wp.array[float],
    density: wp.array[float],
    free_density: wp.array[float],
) -> None:
    """Scale and limit `density` in place. `free_density` is the part under the limit; a `max_gain` of 0 is none."""
    i = first + wp.tid()
    scale = mass[0] / wp.max(total[0], MIN_MASS_FRACTION * mass[0])
    if max_gain == 0.0:
        density[i] = density[i] * scale
    else:
        limited = _limit_density(density[i], scale, edit[i][3], max_gain, source[i])
        density[i] = limited[0]
        free_density[i] = limited[0] * limited[1]


@kernel
def _deform_backward_kernel(
    first: int,
    total: wp.array[float],
    mass: wp.array[float],
    edit: wp.array[wp.vec4],
    max_gain: float,
    source: wp.array[float],
    scale_gradient: wp.array[float],
    output_gradient: wp.array[float],
    jacobians: wp.array[wp.vec4],
    edit_gradient: wp.array[wp.vec4],
) -> None:
    i = first + wp.tid()
    divisor, jacobian = wp.max(total[0], MIN_MASS_FRACTION * mass[0]), jacobians[i]
    scale, limited = mass[0] / divisor, wp.vec3(0.0, 1.0, 0.0)
    if max_gain != 0.0:
        limited = _limit_density(jacobian[3], scale, edit[i][3], max_gain, source[i])
    gain_factor = output_gradient[i] * limited[1] * scale - scale_gradient[0] / divisor
    factor = gain_factor + output_gradient[i] * limited[2]
    edit_gradient[i] = wp.cw_mul(jacobian, wp.vec4(factor, factor, factor, gain_factor))


class _DeformFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        edit: Tensor,
        grid: Grid,
        positions: Tensor,
        mass: Tensor | None,
        limit: GainLimit | None,
        gain_exponent: float,
    ) -> Tensor:
        density, jacobians = edit.new_empty(len(edit)), edit.new_empty(len(edit), 4)
        arguments = grid.table.keys, grid.table.rows, grid.values, positions, edit, gain_exponent
        launch_kernel(_deform_forward_kernel, len(edit), *arguments, density, jacobians)
        if mass is None:
            ctx.save_for_backward(jacobians)
            return density
        ctx.normalisation, ctx.limit = (density.sum()[None], mass[None]), limit or (0.0, mass[None])
        free_density = torch.empty_like(density) if limit else density
        launch_kernel(_normalise_kernel, len(edit), *ctx.normalisation, edit, *ctx.limit, density, free_density)
        ctx.save_for_backward(jacobians, edit, free_density)
        return density

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        jacobians, *normalised = ctx.saved_tensors
        if normalised:
            (edit, free_density), edit_gradient = normalised, torch.empty_like(jacobians)
            gradients = output_gradient.dot(free_density)[None], output_gradient
            arguments = *ctx.normalisation, edit, *ctx.limit, *gradients, jacobians, edit_gradient
            launch_kernel(_deform_backward_kernel, len(edit), *arguments)
        else:
            edit_gradient = jacobians * output_gradient[:, None]
        return edit_gradient, None, None, None, None, None
