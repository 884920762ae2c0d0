"""A rendered image as loss terms take it: its pixels, its features, and the tiles in which those are computed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.losses.feature_network import FeatureNetwork

TILE_ALIGNMENT = 16
"""Tiles start and end on multiples of this. Few distinct sizes mean few convolution plans to build."""
TILE_HALO, LOW_RANK_TILE_HALO = 32, 16
"""No feature depends on pixels farther than the first from its own, and hardly any on those past the second."""
MAX_TILE_PIXELS = {"cpu": 1 << 17, "cuda": 1 << 22}
SPLIT_THRESHOLD_PIXELS = {"cpu": 1 << 15, "cuda": MAX_TILE_PIXELS["cuda"]}
"""In pixels. Two threads with half an image each are quicker than two that share every layer."""

Window = tuple[slice, slice]


@dataclass(frozen=True)
class Tile:
    window: Window
    """The pixels that the network is given."""
    interior: Window
    """The pixels whose features count. Interiors do not overlap."""

    def crop_mask(self, mask: Tensor) -> Tensor:
        """The window on an (H, W) mask, with zeros in the halo."""
        interior, padding = mask[self.interior], list[int]()
        for axis in (1, 0):
            before = self.interior[axis].start - self.window[axis].start
            padding += [before, mask[self.window].shape[axis] - interior.shape[axis] - before]
        return F.pad(interior, padding)


def compute_tiles(mask: Tensor, halo: int) -> list[Tile]:
    """Return one or more tiles whose interiors cover an (H, W) mask."""
    covered = F.max_pool2d(mask[None].float(), TILE_ALIGNMENT, ceil_mode=True)[0].cpu().numpy() > 0
    covered[0, 0] |= not covered.any()
    device_type, tiles = mask.device.type, []
    for low, high in _split_blocks(
        np.argwhere(covered), SPLIT_THRESHOLD_PIXELS[device_type], MAX_TILE_PIXELS[device_type]
    ):
        rows, columns = (
            slice(int(a) * TILE_ALIGNMENT, int(b) * TILE_ALIGNMENT) for a, b in zip(low, high, strict=True)
        )
        row_window, column_window = (
            slice(max(interior.start - halo, 0), interior.stop + halo) for interior in (rows, columns)
        )
        tiles.append(Tile((row_window, column_window), (rows, columns)))
    return tiles


class TileLayout:
    """The tiles over one (H, W) mask, for either network. Computing them reads the mask on the host."""

    def __init__(self, mask: Tensor) -> None:
        self.full, self.low_rank = compute_tiles(mask, TILE_HALO), compute_tiles(mask, LOW_RANK_TILE_HALO)


def _split_blocks(
    blocks: NDArray[np.intp], max_pixels: int, max_child_pixels: int
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield boxes on (N, 2) blocks. One over `max_pixels`, or mostly empty, is split to minimise the larger half."""
    low, high = blocks.min(0), blocks.max(0) + 1
    area = (high - low).prod()
    if area * TILE_ALIGNMENT**2 <= (max_pixels if area <= 2 * len(blocks) else min(max_pixels, max_child_pixels // 4)):
        yield low, high
        return
    axis = (high - low).argmax()
    split_indices = range(low[axis] + 1, high[axis], 1 + (high - low)[axis] // 32)
    halves = ((blocks[blocks[:, axis] < split], blocks[blocks[:, axis] >= split]) for split in split_indices)
    for half in min(halves, key=lambda pair: max((np.ptp(half, axis=0) + 3).prod() for half in pair)):
        yield from _split_blocks(half, max_child_pixels, max_child_pixels)


def select_masked_rows(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, C) rows of (h, w, C) `values` that the (H, W) `mask` covers, in float32, and their (N,) fractions of it.

    `values` are pixels or a layer's features. The fractions add up to 1, and an empty mask gives no rows.
    """
    weights = _downsample_mask(mask, values)
    rows = weights.nonzero()[:, 0]
    weights = weights[rows]
    return values.flatten(0, 1).index_select(0, rows).float(), weights / weights.sum()


def get_weighted_rows(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Like `select_masked_rows`, for a solver step. CUDA keeps the rows of weight 0, as counting them would wait."""
    if values.is_cpu:
        return select_masked_rows(values, mask)
    weights = _downsample_mask(mask, values)
    return values.flatten(0, 1).float(), weights / weights.sum().clamp_min(1e-30)


def _downsample_mask(mask: Tensor, values: Tensor) -> Tensor:
    mask = mask.detach().float()
    while mask.shape != values.shape[:2]:
        mask = F.avg_pool2d(mask[None], 2)[0]
    return mask.flatten()


@dataclass(frozen=True, eq=False)
class FeatureImage:
    """Pixels and their features. Terms share one pass of the network, which runs only if one asks."""

    pixels: Tensor
    """(H, W, 1 or 3) on a display's scale, with H and W of 8 or more."""
    network: FeatureNetwork
    tile_layout: TileLayout | None = None
    """Give it if only Gram matrices are needed, which can be summed tile by tile. Pixels outside it do not count."""

    @cached_property
    def features(self) -> tuple[Tensor, ...]:
        return self.network(self.pixels)

    @property
    def tiles(self) -> list[Tile]:
        assert self.tile_layout is not None
        return self.tile_layout.low_rank if self.network.is_low_rank else self.tile_layout.full

    @cached_property
    def tile_features(self) -> list[tuple[Tensor, ...]]:
        return self.network.extract_features([self.pixels[tile.window] for tile in self.tiles])

    def with_full_network(self) -> FeatureImage:
        """Return the same pixels under the full network, detached if that is not this image's network."""
        return (
            FeatureImage(self.pixels.detach(), self.network.full_network, self.tile_layout)
            if self.network.is_low_rank
            else self
        )


@dataclass(frozen=True, eq=False)
class LossInputs:
    image: FeatureImage
    mask: Tensor
    """(H, W) how much each pixel counts, from 0 to 1."""
    reference: FeatureImage
    """The same view with no edit."""
    seed: int = 0
    """For a term that draws random numbers. It differs from step to step."""
    term_state: dict[object, Any] = field(default_factory=dict)
    """What terms keep from one step of a solve to the next, keyed by the term."""
    remaining_view_count: int | None = None
    """The views of later steps that share `term_state`, if known. With none, a term may wait for the device."""


LossTerm = Callable[[LossInputs], Tensor]
"""A scalar to minimise."""
