"""Joining the point sets of one file, such as its USD prims or its VDB grids."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.fields.points import Points, StringAttribute


def concatenate_points(parts: Sequence[tuple[str, Points]]) -> Points:
    """Join the named `parts` in order. With several, each becomes a group; equal names take their part's index."""
    pieces, name_counts = [piece for _, piece in parts], Counter(name for name, _ in parts)
    if len(pieces) == 1:
        return pieces[0]
    counts = [len(piece) for piece in pieces]

    def concatenate_arrays(arrays: list[NDArray[Any] | None], fill: int) -> NDArray[Any]:
        """Concatenate `arrays`, with `fill` for a part that lacks the attribute or has another tuple size."""
        template = next(array for array in arrays if array is not None)
        is_compatible = [array is not None and array.shape[1:] == template.shape[1:] for array in arrays]
        blanks = (np.full((count, *template.shape[1:]), fill).astype(template.dtype) for count in counts)
        candidates = zip(arrays, is_compatible, blanks, strict=True)
        return np.concatenate([array if array is not None and ok else blank for array, ok, blank in candidates])

    def concatenate_strings(name: str) -> StringAttribute:
        attributes = [piece.string_attributes.get(name) for piece in pieces]
        table = tuple(sorted({string for item in attributes if item for string in item.table}))
        rows = {string: row for row, string in enumerate(table)}
        indices = [np.array([*map(rows.get, x.table), -1], np.int32)[x.indices] if x else None for x in attributes]
        return StringAttribute(table, concatenate_arrays(indices, -1))

    def merge_keys(mappings: Iterable[Mapping[str, Any]]) -> Iterable[str]:
        return dict.fromkeys(name for mapping in mappings for name in mapping)

    masks = [piece.attached_mask for piece in pieces]
    part_indices = np.repeat(np.arange(len(pieces)), counts)
    groups = {
        name: concatenate_arrays([p.groups.get(name) for p in pieces], 0)
        for name in merge_keys(p.groups for p in pieces)
    }
    for index, (name, _) in enumerate(parts):
        groups[name if name_counts[name] == 1 else f"{name}_{index}"] = part_indices == index
    return Points(
        np.concatenate([piece.positions for piece in pieces]),
        {
            k: concatenate_arrays([p.attributes.get(k) for p in pieces], -(k == "id"))
            for k in merge_keys(p.attributes for p in pieces)
        },
        {name: concatenate_strings(name) for name in merge_keys(p.string_attributes for p in pieces)},
        groups,
        concatenate_arrays(masks, 0) if any(mask is not None for mask in masks) else None,
    )
