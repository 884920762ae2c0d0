"""Launches Warp kernels on PyTorch tensors: on PyTorch's stream for CUDA, and on the job's threads for CPU.

Warp runs a CPU launch on one thread but releases the GIL, so each launch is split into ranges. Every kernel therefore
takes `first: int` as its first argument and processes item `first + wp.tid()`.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
import warp as wp

from vfx_stylize.errors import MachineError
from vfx_stylize.kernels import threads

Function = TypeVar("Function", bound=Callable[..., Any])

# Typed Warp decorators. Adjoints are explicit: Warp's generated ones are wrong for loops of dynamic length.
kernel: Callable[..., Any] = partial(wp.kernel, enable_backward=False)
device_function: Callable[[Function], Function] = wp.func

INDEX_MASK = (1 << 30) - 1
"""Masking an index proves to the compiler that it is non-negative, which removes Warp's negative-index branch."""

_LOAD_LOCK = threading.Lock()


@cache
def load_kernel_module(module: Any, device: str) -> None:
    with _LOAD_LOCK, wp.ScopedLogLevel(wp.LOG_WARNING):
        try:
            initialise_warp()
            wp.load_module(module, device=device)
        except OSError as error:
            cause = f"the kernel cache cannot be written ({error.strerror or error})"
            remedy = "Set WARP_CACHE_PATH to a writable directory"
            raise MachineError(error.filename or "WARP_CACHE_PATH", cause, remedy) from error


@cache
def initialise_warp() -> None:
    """Call `wp.init()`. Without CUDA, discard its native missing-driver warning, which no option disables."""
    with open(os.devnull, "w") as sink:  # noqa: PTH123
        stderr = os.dup(2)
        try:
            os.dup2(stderr if torch.cuda.is_available() else sink.fileno(), 2)
            wp.init()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _make_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous tensor. PyTorch accepts any strides on an empty tensor, but Warp validates them."""
    return tensor.detach().contiguous() if tensor.numel() else tensor.new_empty(tensor.shape)


def launch_kernel(
    compiled: Any, count: int, *arguments: object, grain_size: int = 32768, device: torch.device | None = None
) -> None:
    """Run the `compiled` kernel on `count` items, on `device` or else that of the tensors in `arguments`.

    Output tensors must be contiguous. A CPU thread processes at least `grain_size` items. Warp's atomics are plain
    additions on CPU, so items in different ranges must not write to the same element.
    """
    if count == 0:
        return
    device = device or next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    load_kernel_module(compiled.module, str(device))
    inputs = [
        wp.from_torch(_make_contiguous(argument), parameter.type.dtype, requires_grad=False, return_ctype=True)
        if isinstance(argument, torch.Tensor)
        else argument
        for argument, parameter in zip(arguments, compiled.adj.args[1:], strict=True)
    ]
    if device.type == "cuda":
        wp.launch(compiled, count, [0, *inputs], stream=wp.stream_from_torch(device), record_tape=False)
        return

    thread_count = threads.get_thread_count()
    range_size = max(grain_size, -(-count // (2 * thread_count))) if thread_count > 1 else count

    def launch_range(first: int) -> None:
        wp.launch(compiled, min(range_size, count - first), [first, *inputs], device="cpu", record_tape=False)

    threads.parallel_map(launch_range, range(0, count, range_size))
