"""Restoring the amount of an edited field, locally and under a limit for each cell."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vfx_stylize.kernels.cells import Cells, create_coarse_cells
from vfx_stylize.kernels.stencil import smooth_values

LOCAL_PASS_COUNT = 2
NODES_PER_RADIUS, NODE_BLUR_PASSES = 3, 5
MAX_GLOBAL_PASSES = 12
RELATIVE_TOLERANCE = 1e-6
MAX_LOCAL_CORRECTION = 4.0
"""The most that one local pass adds, as a multiple of the value. It bounds the factor where nearly nothing is left."""


@dataclass(frozen=True)
class EditedAmount:
    """One grid of a non-negative field. Tensors are (M,) on `cells`."""

    cells: Cells
    source: Tensor
    edited: Tensor
    limit: Tensor
    weight: Tensor | float
    """Each cell's fraction of the correction. Where it is 0, the cell keeps its `edited` value."""
    displacement: Tensor
    """(M, 3) in world units. It moves `source` to the neighbourhood in which that amount is expected."""


def restore_amount(pieces: Sequence[EditedAmount], radius: float | None) -> list[Tensor]:
    """Return the pieces' values, scaled smoothly so that each neighbourhood of world `radius` has its source's amount.

    No value exceeds its limit. What the limits keep out of one neighbourhood is shared among all the others.
    A `radius` of None restores only the total.
    """
    values = [piece.edited.minimum(piece.limit) for piece in pieces]
    if radius:
        values = _restore_neighbourhoods(pieces, values, radius)
    expected_total = _compute_total(pieces, [piece.source for piece in pieces])
    for _ in range(MAX_GLOBAL_PASSES):
        deficit = expected_total - _compute_total(pieces, values)
        if abs(deficit) <= RELATIVE_TOLERANCE * expected_total:
            break
        pairs = zip(pieces, values, strict=True)
        adjustable = [value * piece.weight * (value < piece.limit if deficit > 0 else 1) for piece, value in pairs]
        if not (adjustable_total := _compute_total(pieces, adjustable)):
            break
        values = _add_corrections(pieces, values, [part * (deficit / adjustable_total) for part in adjustable])
    return values


def _restore_neighbourhoods(pieces: Sequence[EditedAmount], values: list[Tensor], radius: float) -> list[Tensor]:
    """Amounts are compared on a coarse lattice. It is blurred, so the result barely depends on where its nodes fall."""
    device, spacing = values[0].device, radius / NODES_PER_RADIUS / pieces[0].cells.cell_size
    nodes = create_coarse_cells([piece.cells for piece in pieces], spacing)

    def splat_amounts(amounts: Sequence[Tensor], is_displaced: bool = False) -> Tensor:
        grid = nodes.to_grid(torch.zeros(len(nodes), 1, device=device))
        for piece, amount in zip(pieces, amounts, strict=True):
            positions = piece.cells.displace_positions(piece.displacement) if is_displaced else piece.cells.positions
            grid.splat(amount * piece.cells.cell_size**3, positions, piece.cells.world_from_index)
        return smooth_values(grid.values[nodes.grid_rows, 0], nodes, NODE_BLUR_PASSES)

    expected = splat_amounts([piece.source for piece in pieces], is_displaced=True)
    for _ in range(LOCAL_PASS_COUNT):
        adjustable = [value * piece.weight for piece, value in zip(pieces, values, strict=True)]
        actual = splat_amounts(values)
        available = splat_amounts(adjustable) if isinstance(pieces[0].weight, Tensor) else actual
        factors = ((expected - actual) / available.clamp_min(1e-30)).clamp(-1, MAX_LOCAL_CORRECTION)
        grid = nodes.to_grid(smooth_values(factors, nodes, NODE_BLUR_PASSES)[:, None])
        pairs = zip(pieces, adjustable, strict=True)
        values = _add_corrections(pieces, values, [part * piece.cells.sample_grid(grid)[:, 0] for piece, part in pairs])
    return values


def _compute_total(pieces: Sequence[EditedAmount], amounts: Sequence[Tensor]) -> float:
    pairs = zip(pieces, amounts, strict=True)
    return sum(float(amount.sum(dtype=torch.float64)) * piece.cells.cell_size**3 for piece, amount in pairs)


def _add_corrections(pieces: Sequence[EditedAmount], values: list[Tensor], corrections: list[Tensor]) -> list[Tensor]:
    triples = zip(pieces, values, corrections, strict=True)
    return [(value + correction).clamp_min_(0).minimum(piece.limit) for piece, value, correction in triples]
