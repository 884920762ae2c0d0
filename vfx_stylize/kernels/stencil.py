"""Smoothing and finite differences on a set of cells. `smooth_values` and `compute_gradient` are differentiable."""

from typing import Any

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.cells import Cells, NeighbourIndices
from vfx_stylize.kernels.launch import INDEX_MASK, device_function, kernel, launch_kernel


def smooth_values(values: Tensor, cells: Cells, passes: int) -> Tensor:
    """Blur (M,) or (M, 4) `values`, conserving their sum. Each pass adds 0.25 cells squared to the variance."""
    smoothed: Tensor = _SmoothFunction.apply(values, cells, passes)
    return smoothed


def compute_divergence(vectors: Tensor, cells: Cells) -> Tensor:
    """Return the (M,) central-difference divergence of (M, 3) `vectors`, which are zero outside the cells."""
    divergence = vectors.new_empty(len(cells))
    launch_kernel(_divergence_kernel, len(cells), cells.neighbours, vectors, divergence)
    return divergence


def compute_gradient(values: Tensor, cells: Cells) -> Tensor:
    """Return the (M, 3) central-difference gradient of (M,) `values`: the negated adjoint of `compute_divergence`."""
    gradient: Tensor = _GradientFunction.apply(values, cells)
    return gradient


def compute_irrotational_component(vectors: Tensor, cells: Cells, iterations: int) -> Tensor:
    """Return the gradient field whose subtraction makes (M, 3) `vectors` divergence-free, by conjugate gradients."""
    residual = compute_divergence(vectors, cells)
    direction, component, error = residual.clone(), torch.zeros_like(vectors), residual.dot(residual)
    for _ in range(iterations):
        gradient = compute_gradient(direction, cells)
        step_size = error / gradient.square().sum().clamp_min(1e-30)
        component -= step_size * gradient
        residual += step_size * compute_divergence(gradient, cells)
        previous, error = error, residual.dot(residual)
        direction = residual + error / previous.clamp_min(1e-30) * direction
    return component


class _SmoothFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cells: Cells, passes: int) -> Tensor:
        ctx.arguments, compiled = (cells, passes), _smooth_scalar_kernel if values.ndim == 1 else _smooth_vec4_kernel
        for _ in range(passes):
            blurred = values.new_empty(values.shape)
            launch_kernel(compiled, len(cells), cells.neighbours, values, blurred)
            values = blurred
        return values

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return smooth_values(output_gradient, *ctx.arguments), None, None


class _GradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cells: Cells) -> Tensor:
        ctx.cells, gradient = cells, values.new_empty(len(cells), 3)
        launch_kernel(_gradient_kernel, len(cells), cells.neighbours, values, gradient)
        return gradient

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return compute_divergence(output_gradient, ctx.cells).neg_(), None


@device_function
def blur_cell(values: wp.array[Any], indices: NeighbourIndices, i: int) -> Any:
    total = 2.0 * values[i]
    for side in range(6):
        total += values[indices[side] & INDEX_MASK]
    return 0.125 * total


@kernel
def _smooth_scalar_kernel(
    first: int, neighbours: wp.array[NeighbourIndices], values: wp.array[float], smoothed: wp.array[float]
) -> None:
    i = first + wp.tid()
    smoothed[i] = blur_cell(values, neighbours[i], i)


@kernel
def _smooth_vec4_kernel(
    first: int, neighbours: wp.array[NeighbourIndices], values: wp.array[wp.vec4], smoothed: wp.array[wp.vec4]
) -> None:
    i = first + wp.tid()
    smoothed[i] = blur_cell(values, neighbours[i], i)


@kernel
def _divergence_kernel(
    first: int, neighbours: wp.array[NeighbourIndices], vectors: wp.array[wp.vec3], divergence: wp.array[float]
) -> None:
    i = first + wp.tid()
    indices = neighbours[i]
    total = 0.0
    for axis in range(3):
        below, above = indices[2 * axis], indices[2 * axis + 1]
        total += wp.where(above == i, 0.0, vectors[above][axis]) - wp.where(below == i, 0.0, vectors[below][axis])
    divergence[i] = 0.5 * total


@kernel
def _gradient_kernel(
    first: int, neighbours: wp.array[NeighbourIndices], values: wp.array[float], gradient: wp.array[wp.vec3]
) -> None:
    i = first + wp.tid()
    indices = neighbours[i]
    difference = wp.vec3()
    for axis in range(3):
        below, above = indices[2 * axis], indices[2 * axis + 1]
        difference[axis] = wp.where(above == i, 0.0, values[above]) - wp.where(below == i, 0.0, values[below])
    gradient[i] = 0.5 * difference
