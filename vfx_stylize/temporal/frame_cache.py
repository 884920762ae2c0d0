"""Device data for a sliding window of frames."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any


class FrameCache:
    """Results of per-frame loaders. Its owner decides when they are evicted."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, dict[int, Any]] = defaultdict(dict)

    def load[T](self, loader: Callable[..., T], index: int, *arguments: Hashable, capacity: int | None = None) -> T:
        """Return `loader(index, *arguments)`, computed once. `capacity` limits it to the most recently used frames."""
        table = self._tables[loader, *arguments]
        value: T = table.pop(index) if index in table else loader(index, *arguments)
        table[index] = value
        for oldest in list(table)[:-capacity] if capacity else ():
            del table[oldest]
        return value

    def discard(self, loader: Callable[..., object], index: int, *arguments: Hashable) -> None:
        self._tables[loader, *arguments].pop(index, None)

    def evict_before(self, first_index: int) -> None:
        for table in self._tables.values():
            for index in [index for index in table if index < first_index]:
                del table[index]

    def clear(self) -> None:
        """Loaders refer back to the cache, so without this the frames would wait for the garbage collector."""
        self._tables.clear()
