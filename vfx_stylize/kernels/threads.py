"""Thread-level parallelism whose results do not depend on the thread count.

PyTorch partitions reductions and vectorised loops by thread count, and the optimiser amplifies the resulting last-bit
differences into a different pattern. A job therefore gives PyTorch one thread, and distributes fixed work items here.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

_THREAD_COUNT: ContextVar[int] = ContextVar("thread_count")


def get_thread_count() -> int:
    return _THREAD_COUNT.get(0) or torch.get_num_threads()


@contextmanager
def use_threads(thread_count: int | None) -> Iterator[None]:
    """Set the job's thread count (default: the current one), and limit PyTorch to one thread until exit."""
    previous_count, token = torch.get_num_threads(), _THREAD_COUNT.set(thread_count or get_thread_count())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        _THREAD_COUNT.reset(token)
        torch.set_num_threads(previous_count)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], device: torch.device | None = None
) -> list[Result]:
    """Map `function` over `items`, one thread per item, without gradients. CUDA work stays on the calling thread."""
    thread_count = get_thread_count() if device is None or device.type == "cpu" else 1
    pending, results = iter(enumerate(items)), dict[int, Result]()

    def process_items() -> None:
        token = _THREAD_COUNT.set(1)
        try:
            with torch.no_grad():
                for index, item in pending:
                    results[index] = function(item)
        finally:
            _THREAD_COUNT.reset(token)
            for _ in pending:  # Drain the iterator, so that no new item starts after a failure.
                pass

    futures = [
        _get_thread_pool(thread_count - 1, 1).submit(process_items) for _ in range(min(thread_count, len(items)) - 1)
    ]
    try:
        process_items()
    finally:
        wait(futures)
    for future in futures:
        future.result()
    return [results[index] for index in range(len(items))]


def map_with_intraop_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    """Map `function` over `items`, with `thread_count // len(items)` PyTorch threads each.

    Use only for convolutions and exact operations, whose results do not depend on the partitioning.
    """
    intraop_count = max(get_thread_count() // len(items), 1)
    if device.type != "cpu" or torch.get_num_threads() > 1 or intraop_count == 1:
        return parallel_map(function, items, device)
    return list(_get_thread_pool(len(items), intraop_count).map(torch.no_grad()(function), items))


@cache
def _get_thread_pool(worker_count: int, intraop_count: int) -> ThreadPoolExecutor:
    def initialise_thread() -> None:
        # A thread's first get_num_threads() resets its count to the process's, so it must precede the setter.
        torch.get_num_threads()
        torch.set_num_threads(intraop_count)

    return ThreadPoolExecutor(worker_count, "vfx-stylize", initialise_thread)
