"""Scattered sums that do not depend on the order of their additions.

CUDA's atomics run in no fixed order, and the optimiser amplifies the last-bit differences of float sums into another
pattern. Integer addition is associative, so on CUDA a scatter sums in 64-bit fixed point. On CPU its order is fixed.
"""

from collections.abc import Callable
from typing import Any

import torch
import warp as wp
from torch import Tensor

from vfx_stylize.kernels.device import get_constant

FIXED_POINT_RANGE = 2.0**62
"""Half of int64's, which leaves a margin for the rounding of the bound."""
SUM_TYPES: dict[torch.dtype, Any] = {torch.float32: wp.float32, torch.int64: wp.int64}
"""A scatter kernel has an overload for each, and converts its terms with `sums.dtype(term)`."""


def add_scattered(
    sums: Tensor, amounts: Tensor, scatter: Callable[[Tensor, Tensor], object], max_weight: float = 1.0
) -> Tensor:
    """Add `amounts` to `sums` with `scatter(sums, amounts)`, which is linear and accepts float32 or int64 sums.

    `amounts` are (N,), or (N, C) where `sums` are (..., C). None contributes more than `max_weight` times its value
    to one sum. Return `sums`.
    """
    if sums.is_cpu:
        scatter(sums, amounts)
        return sums
    min_unit = get_constant((torch.finfo(torch.float32).tiny,), sums.device)
    units = min_unit.add(amounts.norm(1, 0), alpha=max_weight / FIXED_POINT_RANGE)
    integers = torch.zeros_like(sums, dtype=torch.int64)
    scatter(integers, amounts / units)
    return sums.addcmul_(integers, units)
