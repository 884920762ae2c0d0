"""The style loss: the distance between coverage-masked Gram matrices (Gatys et al. 2016; masks as in LNST)."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.device import get_constant
from vfx_stylize.kernels.threads import parallel_map
from vfx_stylize.losses.feature_network import FEATURE_LAYERS, MAX_FEATURE_STRIDE, FeatureNetwork
from vfx_stylize.losses.inputs import MAX_TILE_PIXELS, FeatureImage, LossInputs, Tile

CORRECTION_INTERVAL_STEPS = 8
"""Views between measurements of the low-rank network's error."""
MIN_CORRECTED_VIEW_COUNT = 3
"""The error is not measured again for fewer remaining views than this."""
LAYER_AREA_FRACTIONS = tuple(0.25**layer for layer in range(len(FEATURE_LAYERS)))
MAX_RETAINED_PIXELS = {"cpu": 1 << 20, "cuda": 1 << 22}
"""The most pixels whose features are held at once, at about 1 KiB each."""


class GramLoss:
    """Each layer counts relative to the size of the style's own matrix, so that no layer needs a weight."""

    def __init__(self, style: FeatureImage, alpha: Tensor) -> None:
        """`style` and its (H, W) `alpha` are at the scale of the images that will be scored."""
        self.targets = compute_gram_matrices(style.with_full_network(), alpha)
        self.squared_norms = torch.stack([target.square().sum() for target in self.targets]).clamp_min(1e-12)
        self._layer_scales = (len(self.targets) * self.squared_norms).rsqrt()
        self._entry_layers = _list_entry_layers(tuple(target.numel() for target in self.targets), alpha.device)
        self._target_entries = _concatenate_entries(self.targets) * self._layer_scales[self._entry_layers]

    def __call__(self, inputs: LossInputs) -> Tensor:
        scales = (self._layer_scales / _sum_layer_weights(inputs.mask)).index_select(0, self._entry_layers)
        entries, targets = _concatenate_entries(_sum_products(inputs.image, inputs.mask)) * scales, self._target_entries
        if inputs.image.network.is_low_rank:
            # The targets are offset by the low-rank network's error, which a solver would otherwise exploit.
            age, targets = inputs.term_state.get(self, (0, None))
            remaining_count = inputs.remaining_view_count
            is_near_end = age and remaining_count is not None and remaining_count < MIN_CORRECTED_VIEW_COUNT
            if age % CORRECTION_INTERVAL_STEPS == 0 and not is_near_end:
                exact = _concatenate_entries(_sum_products(inputs.image.with_full_network(), inputs.mask)) * scales
                targets = self._target_entries - (exact - entries.detach())
            inputs.term_state[self] = age + 1, targets
        return F.mse_loss(entries, targets, reduction="sum")


def compute_gram_matrices(image: FeatureImage, mask: Tensor) -> list[Tensor]:
    """Each layer's (C, C) mean outer product of features, weighted by the (H, W) `mask`."""
    return [total / weight for total, weight in zip(_sum_products(image, mask), _sum_layer_weights(mask), strict=True)]


def _sum_products(image: FeatureImage, mask: Tensor) -> list[Tensor]:
    if image.tile_layout is None:
        sums = _sum_outer_products([image.features], [mask])
    elif sum(mask[tile.window].numel() for tile in image.tiles) <= MAX_RETAINED_PIXELS[mask.device.type]:
        sums = _sum_outer_products(image.tile_features, [tile.crop_mask(mask) for tile in image.tiles])
    else:
        sums = _DeferredOuterProductSums.apply(image.pixels, image.network, image.tiles, mask)
    pairs = zip(sums, image.network.reconstruction_matrices, strict=True)
    return [total if matrix is None else matrix.T @ total @ matrix for total, matrix in pairs]


def _sum_layer_weights(mask: Tensor) -> Tensor:
    """Return the sum of `mask` at each layer's resolution. Pooling drops the last row or column of an odd count."""
    if any(count % MAX_FEATURE_STRIDE for count in mask.shape):
        return torch.stack([level.sum() for level in _build_mask_pyramid(mask)]).clamp_min(1e-6)
    return (mask.sum() * get_constant(LAYER_AREA_FRACTIONS, mask.device)).clamp_min(1e-6)


def _concatenate_entries(matrices: Sequence[Tensor]) -> Tensor:
    return torch.cat([matrix.flatten() for matrix in matrices])


@cache
def _list_entry_layers(entry_counts: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(len(entry_counts)).repeat_interleave(torch.tensor(entry_counts)).to(device, torch.int32)


def _build_mask_pyramid(mask: Tensor) -> list[Tensor]:
    masks = [mask]
    for _ in FEATURE_LAYERS[1:]:
        masks.append(F.avg_pool2d(masks[-1][None], 2)[0])
    return masks


def _sum_outer_products(features_by_image: Sequence[tuple[Tensor, ...]], masks: Sequence[Tensor]) -> list[Tensor]:
    """For each layer, the weighted outer products of all the images' features."""
    weights = [each.reshape(-1, 1) for mask in masks for each in _build_mask_pyramid(mask)]
    matrices = _OuterProductSums.apply(
        weights, *(each.flatten(0, 1) for features in features_by_image for each in features)
    )
    return [reduce(torch.add, matrices[layer :: len(FEATURE_LAYERS)]) for layer in range(len(FEATURE_LAYERS))]


class _OuterProductSums(torch.autograd.Function):
    """A matrix is symmetric, so its backward pass needs one product, not two."""

    @staticmethod
    def forward(ctx: Any, masks: list[Tensor], *features: Tensor) -> tuple[Tensor, ...]:
        def compute_product(layer: int) -> tuple[Tensor, Tensor]:
            masked = features[layer] * masks[layer].to(features[layer].dtype)
            return (masked.T @ features[layer]).float(), masked

        matrices, masked = zip(*parallel_map(compute_product, range(len(masks)), masks[0].device), strict=True)
        ctx.save_for_backward(*masked)
        return matrices

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        masked = ctx.saved_tensors

        def compute_gradient(layer: int) -> Tensor:
            product: Tensor = masked[layer] @ (upstream[layer] + upstream[layer].T).to(masked[layer].dtype)
            return product

        return None, *parallel_map(compute_gradient, range(len(masked)), upstream[0].device)


class _DeferredOuterProductSums(torch.autograd.Function):
    """Deferred back-propagation (Zhang et al. 2022): each tile's features are recomputed for its gradient."""

    @staticmethod
    def forward(
        ctx: Any, pixels: Tensor, network: FeatureNetwork, tiles: list[Tile], mask: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(pixels, mask)
        size = max(MAX_RETAINED_PIXELS[mask.device.type] // MAX_TILE_PIXELS[mask.device.type], 1)
        ctx.network, ctx.batches = network, [tiles[first : first + size] for first in range(0, len(tiles), size)]
        totals = [pixels.new_zeros(())] * len(FEATURE_LAYERS)
        for batch in ctx.batches:
            sums = _sum_outer_products(
                network.extract_features([pixels[tile.window] for tile in batch]),
                [tile.crop_mask(mask) for tile in batch],
            )
            totals = [total + part for total, part in zip(totals, sums, strict=True)]
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None, None]:
        pixels, mask = ctx.saved_tensors
        gradient = torch.zeros_like(pixels)
        for batch in ctx.batches:
            with torch.enable_grad():
                crops = [pixels[tile.window].detach().requires_grad_() for tile in batch]
                sums = _sum_outer_products(
                    ctx.network.extract_features(crops), [tile.crop_mask(mask) for tile in batch]
                )
            for tile, tile_gradient in zip(batch, torch.autograd.grad(sums, crops, upstream), strict=True):
                gradient[tile.window] += tile_gradient
        return gradient, None, None, None
