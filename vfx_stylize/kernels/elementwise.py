"""Elementwise operators that take one launch, and one more for their gradient, where PyTorch takes one per operation.

An operator is a device function of floats. It has no loops, so Warp's generated adjoint is correct for it.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, get_type_hints

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel

MAX_OPERAND_COUNT = 24
"""Arguments, results and gradients together."""
CPU_RUN_LENGTH = 256

Layouts: Any = wp.types.matrix((MAX_OPERAND_COUNT, 3), wp.int64)
"""Each operand's address, or 0 if it is a scalar, then its row stride and its column stride in bytes."""
Scalars: Any = wp.types.vector(MAX_OPERAND_COUNT, wp.float32)

type Operand = Tensor | float

_BUILD_LOCK = threading.Lock()


class ElementwiseOperator:
    def __init__(self, function: Callable[..., Any], differentiable_count: int) -> None:
        """`function` returns a float or a vector. Only its first `differentiable_count` arguments get gradients."""
        self.function, self.differentiable_count = function, differentiable_count
        *argument_types, result_type = get_type_hints(function).values()
        self.argument_count, self.result_count = len(argument_types), getattr(result_type, "_length_", 1)

    def __call__(self, *arguments: Operand) -> tuple[Tensor, ...]:
        """Return a tensor for each result. Arguments are numbers, or float32 tensors, which are broadcast."""
        results: tuple[Tensor, ...] = _ElementwiseFunction.apply(self, *arguments)
        return results

    @cached_property
    def kernels(self) -> tuple[Any, Any]:
        """The forward and the backward kernel. They have their own module, so only operators in use are compiled."""
        function, module = device_function(self.function), f"{self.function.__module__}.{self.function.__name__}"
        argument_count, result_count = self.argument_count, self.result_count
        gradient_count = self.differentiable_count
        Arguments, Results = (wp.types.vector(count, wp.float32) for count in (argument_count, result_count))

        def weight_results(arguments, weights):  # type: ignore[no-untyped-def]
            return wp.dot(Results(function(*arguments)), weights)

        weight_results.__annotations__ = {"arguments": Arguments, "weights": Results}
        weighted_sum = device_function(weight_results)

        def run_forward(first: int, shape: wp.vec3i, layouts: Layouts, scalars: Scalars) -> None:
            row, start, stop = _find_run(first + wp.tid(), shape)
            for column in range(start, stop):
                arguments = Arguments()
                for k in range(wp.static(argument_count)):
                    arguments[k] = _load(layouts[k], row, column, scalars[k])
                results = Results(function(*arguments))
                for k in range(wp.static(result_count)):
                    _store(layouts[argument_count + k], row, column, results[k])

        def run_backward(first: int, shape: wp.vec3i, layouts: Layouts, scalars: Scalars) -> None:
            row, start, stop = _find_run(first + wp.tid(), shape)
            for column in range(start, stop):
                arguments, weights = Arguments(), Results()
                for k in range(wp.static(argument_count)):
                    arguments[k] = _load(layouts[k], row, column, scalars[k])
                for k in range(wp.static(result_count)):
                    weights[k] = _load(layouts[argument_count + k], row, column, 0.0)
                gradients, _ = wp.grad(weighted_sum)(arguments, weights)
                for k in range(wp.static(gradient_count)):
                    _store(layouts[argument_count + result_count + k], row, column, gradients[k])

        return kernel(run_forward, module=module), kernel(run_backward, module=module)


def elementwise(differentiable_count: int) -> Callable[[Callable[..., Any]], ElementwiseOperator]:
    return partial(ElementwiseOperator, differentiable_count=differentiable_count)


@device_function
def _find_run(item: int, shape: wp.vec3i) -> tuple[int, int, int]:
    """Return a work item's row and its range of columns. `shape` is the columns, the runs in a row and their length."""
    start = item % shape[1] * shape[2]
    return item // shape[1], start, wp.min(start + shape[2], shape[0])


@device_function
def _get_address(layout: wp.vec3l, row: int, column: int) -> wp.uint64:
    return wp.uint64(layout[0] + layout[1] * wp.int64(row) + layout[2] * wp.int64(column))


@device_function
def _load(layout: wp.vec3l, row: int, column: int, scalar: float) -> float:
    if layout[0] == wp.int64(0):
        return scalar
    return float(wp.array(ptr=_get_address(layout, row, column), shape=(1,), dtype=float)[0])


@device_function
def _store(layout: wp.vec3l, row: int, column: int, value: float) -> None:
    if layout[0] != wp.int64(0):
        element = wp.array(ptr=_get_address(layout, row, column), shape=(1,), dtype=float)
        element[0] = value


def _launch_on_operands(compiled: Any, operands: Sequence[Operand | None], like: Tensor) -> None:
    """Tensors are broadcast to the shape of `like`, whose first dimension becomes the rows."""
    if not like.numel():
        return
    is_flat = all(each.shape == like.shape and each.is_contiguous() for each in operands if isinstance(each, Tensor))
    row_count = 1 if is_flat or like.ndim < 2 else len(like)
    column_count, run_length = like.numel() // row_count, CPU_RUN_LENGTH if like.is_cpu else 1
    layouts, scalars, matrices = Layouts(), Scalars(), []
    for index, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            scalars[index] = operand or 0.0
            continue
        if (operand.dtype, operand.device) != (torch.float32, like.device):
            raise TypeError(
                f"operand {index} is {operand.dtype} on {operand.device}; expected float32 on {like.device}"
            )
        matrices.append(matrix := operand.expand_as(like).reshape(row_count, column_count))  # A copy must stay alive.
        layouts[index] = matrix.data_ptr(), 4 * matrix.stride(0), 4 * matrix.stride(1)
    run_count = -(-column_count // run_length)
    arguments = wp.vec3i(column_count, run_count, run_length), layouts, scalars
    launch_kernel(compiled, row_count * run_count, *arguments, grain_size=128, device=like.device)


class _ElementwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: ElementwiseOperator, *arguments: Operand) -> tuple[Tensor, ...]:
        if len(arguments) != operator.argument_count:
            raise TypeError(f"{len(arguments)} arguments were given; expected {operator.argument_count}")
        like = torch.broadcast_tensors(*(each for each in arguments if isinstance(each, Tensor)))[0]
        results = tuple(like.new_empty(like.shape) for _ in range(operator.result_count))
        with _BUILD_LOCK:  # Defining a kernel twice would unload its module under another thread.
            compiled = operator.kernels[0]
        _launch_on_operands(compiled, (*arguments, *results), like)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in arguments))
        ctx.operator, ctx.scalars = operator, [None if isinstance(each, Tensor) else each for each in arguments]
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        """Autograd sums the gradient of an argument that was broadcast."""
        operator, like = ctx.operator, next((each for each in upstream if each is not None), None)
        if like is None:
            return (None,) * (1 + int(operator.argument_count))
        arguments = [
            scalar if each is None else each for each, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)
        ]
        is_needed = ctx.needs_input_grad[1 : 1 + operator.differentiable_count]
        gradients = [like.new_empty(like.shape) if each else None for each in is_needed]
        _launch_on_operands(operator.kernels[1], (*arguments, *upstream, *gradients), like)
        return None, *gradients, *[None] * (len(arguments) - len(gradients))
