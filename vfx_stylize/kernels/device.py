"""Selects a job's device and thread count, and keeps small constants on that device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vfx_stylize.errors import MachineError
from vfx_stylize.kernels import threads

_JOB_DEVICE: ContextVar[torch.device] = ContextVar("job_device")
_JOB_UPLOADS: ContextVar[WeakKeyDictionary[Any, Any]] = ContextVar("job_uploads")


def get_job_device() -> torch.device:
    """Return the device of the enclosing `use_device` on this thread, or else the CPU."""
    return _JOB_DEVICE.get(torch.device("cpu"))


def get_job_uploads() -> WeakKeyDictionary[Any, Any]:
    """Return the enclosing job's device copies of host objects. A caller may change its arrays between jobs."""
    return _JOB_UPLOADS.get(WeakKeyDictionary())


@contextmanager
def use_device(requested: str | None, thread_count: int | None) -> Iterator[torch.device]:
    """Yield the `requested` device (default: CUDA if available). PyTorch's settings are restored on exit."""
    if requested == "cuda" and not torch.cuda.is_available():
        cause = f"PyTorch {torch.__version__} finds no CUDA device"
        raise MachineError("device", cause, "Install a CUDA build of PyTorch and a driver, or use --device cpu")
    on_cuda = requested != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_cuda else torch.device("cpu")
    try:
        with (
            _JOB_DEVICE.set(device),
            _JOB_UPLOADS.set(WeakKeyDictionary()),
            threads.use_threads(thread_count),
            _use_repeatable_convolutions(),
        ):
            yield device
    except torch.OutOfMemoryError as error:
        raise MachineError("device", "the GPU ran out of memory", "Lower --detail, or use --device cpu") from error


@contextmanager
def _use_repeatable_convolutions() -> Iterator[None]:
    """Benchmarking selects cuDNN's algorithms by their timing, and TF32 is too coarse for the renderers' filters."""
    cudnn: Any = torch.backends.cudnn  # Its `flags` raises where the caller has set `conv.fp32_precision`.
    previous = cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision
    cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision = False, True, "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision = previous


@lru_cache(256)
def get_constant(values: tuple[object, ...], device: torch.device) -> Tensor:
    """Return nested tuples of numbers as a shared float32 tensor. An upload in each step would wait for the device."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({threads.get_thread_count()} thread{'s' * (threads.get_thread_count() > 1)})"
