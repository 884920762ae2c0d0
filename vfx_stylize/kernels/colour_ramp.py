"""Differentiable colour ramp lookup."""

from typing import Any

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel


def sample_colour_ramp(values: Tensor, stops: Tensor) -> Tensor:
    """Map (M,) `values` to (M, 3) colours, with (S, 3) `stops` evenly spaced over 0..1. Differentiable in `values`."""
    colours: Tensor = _ColourRampFunction.apply(values, stops)
    return colours


@device_function
def _get_lower_stop_index(position: float, last: int) -> int:
    return int(wp.clamp(int(position), 0, wp.max(last - 1, 0)))


@kernel
def _ramp_forward_kernel(
    first: int, values: wp.array[float], stops: wp.array[wp.vec3], colours: wp.array[wp.vec3]
) -> None:
    i, last = first + wp.tid(), stops.shape[0] - 1
    position = wp.clamp(values[i], 0.0, 1.0) * float(last)
    low = _get_lower_stop_index(position, last)
    colours[i] = wp.lerp(stops[low], stops[wp.min(low + 1, last)], position - float(low))


@kernel
def _ramp_backward_kernel(
    first: int,
    values: wp.array[float],
    stops: wp.array[wp.vec3],
    output_gradient: wp.array[wp.vec3],
    input_gradient: wp.array[float],
) -> None:
    i, last = first + wp.tid(), stops.shape[0] - 1
    clamped = wp.clamp(values[i], 0.0, 1.0)
    low = _get_lower_stop_index(clamped * float(last), last)
    gradient = wp.dot(stops[wp.min(low + 1, last)] - stops[low], output_gradient[i]) * float(last)
    input_gradient[i] = wp.where(clamped == values[i], gradient, 0.0)


class _ColourRampFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, stops: Tensor) -> Tensor:
        ctx.save_for_backward(values, stops)
        colours = values.new_empty(len(values), 3)
        launch_kernel(_ramp_forward_kernel, len(values), values, stops, colours)
        return colours

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        input_gradient = output_gradient.new_empty(len(output_gradient))
        launch_kernel(_ramp_backward_kernel, len(input_gradient), *ctx.saved_tensors, output_gradient, input_gradient)
        return input_gradient, None
