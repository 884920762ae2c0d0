"""Process-wide start-up and exit settings. The library itself never changes its caller's process."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress

_MALLOC_OPTIONS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 1 << 28),
    "MALLOC_MMAP_THRESHOLD_": (-3, 1 << 25),
    "MALLOC_ARENA_MAX": (-8, 1),
}
"""(mallopt parameter, value) by environment variable. A single arena reuses one solver step's blocks in the next."""


def configure_process() -> None:
    """Call before importing PyTorch. Variables that are already set take precedence; child processes inherit all."""
    use_booked_resources(os.environ)
    # PyTorch's idle threads otherwise spin for milliseconds, on the cores that our kernels need next.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Without huge pages, page faults take a third of a large frame's time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Cyclic garbage collection while PyTorch is imported takes a tenth of a short command's time.
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":
        for name, (option, value) in _MALLOC_OPTIONS.items():
            if name not in os.environ:
                os.environ[name] = str(value)
                ctypes.CDLL(None).mallopt(option, value)


def use_booked_resources(environment: MutableMapping[str, str]) -> None:
    """Limit PyTorch and Warp to the cores and GPUs that OpenCue booked, which it reports only in its own variables."""
    if thread_count := environment.get("CUE_THREADS"):
        environment.setdefault("OMP_NUM_THREADS", thread_count)
    if booked := environment.get("CUE_GPU_CORES"):
        visible = environment.get("CUDA_VISIBLE_DEVICES", booked)
        if set(booked.split(",")) <= set(visible.split(",")):
            environment["CUDA_VISIBLE_DEVICES"] = booked
            environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # OpenCue numbers GPUs as nvidia-smi does.


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """On SystemExit, join threads and run the exit handlers registered in the block, then call `os._exit`.

    Finalizing PyTorch's modules takes a fifth of a short command's time.
    """
    exit_code = None

    def exit_immediately() -> None:
        if isinstance(exit_code, int):
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(exit_code)

    atexit.register(exit_immediately)
    try:
        yield
    except SystemExit as exit_request:
        exit_code = exit_request.code
        raise
