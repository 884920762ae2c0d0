"""Particles: positions with named attributes and groups, in file order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

POSITION = "P"
"""The attribute name of the positions."""


@dataclass(frozen=True, eq=False)
class StringAttribute:
    """A string table, and each point's index into it."""

    table: tuple[str, ...]
    indices: NDArray[np.int32]
    """(N,) or (N, C); -1 where a point has no string."""


@dataclass(frozen=True, eq=False)
class Points:
    """The arrays may be read-only views of a file's bytes: copy one to change it."""

    positions: NDArray[np.floating[Any]]
    """(N, 3) in world space."""
    attributes: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Numbers, (N,) or (N, C), in the type that the file stores."""
    string_attributes: Mapping[str, StringAttribute] = field(default_factory=dict)
    groups: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    """(N,) each."""
    attached_mask: NDArray[np.bool_] | None = None
    """(N,) true where a mesh, curve or packed piece would move with the point; None when all are free particles."""

    def __len__(self) -> int:
        return len(self.positions)

    def with_attributes(self, changes: Mapping[str, NDArray[Any]]) -> Self:
        """Return these points with the numeric attributes in `changes` replaced or added; "P" sets the positions."""
        attributes = {**self.attributes, **changes}
        return replace(self, positions=attributes.pop(POSITION, self.positions), attributes=attributes)

    def compute_bounds(self) -> NDArray[np.float64] | None:
        """Return the (2, 3) minimum and maximum of the finite positions, or None if there are none."""
        return compute_finite_bounds(self.positions)


def compute_finite_bounds(rows: NDArray[Any]) -> NDArray[np.float64] | None:
    """Return the (2, C) minimum and maximum of each column over the finite rows, or None if there are none."""
    if not len(rows):
        return None
    # NumPy reduces a long, narrow array many times faster when it is reshaped to wide rows first.
    block_rows = 1024
    blocked_count = len(rows) // block_rows * block_rows
    candidates = [rows[blocked_count:]]
    if blocked_count:
        wide = rows[:blocked_count].reshape(-1, block_rows * rows.shape[1])
        candidates += [wide.min(axis=0).reshape(block_rows, -1), wide.max(axis=0).reshape(block_rows, -1)]
    reduced = np.concatenate(candidates)
    if not np.isfinite(reduced).all():
        return compute_finite_bounds(rows[np.isfinite(rows).all(axis=1)])
    return np.array([reduced.min(axis=0), reduced.max(axis=0)], np.float64)
