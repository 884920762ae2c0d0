"""The histogram, nearest-neighbour, content and smoothness loss terms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.fixed_point import add_scattered
from vfx_stylize.losses.inputs import FeatureImage, LossInputs, get_weighted_rows, select_masked_rows
from vfx_stylize.sources.style_image import LUMA_WEIGHTS

HISTOGRAM_FEATURE_INDICES = (1, 3)
BIN_COUNT = 128
PIXEL_WEIGHT, FEATURE_WEIGHT = 4.0, 0.7
"""These make the gradient norm about equal to the Gram loss's. A larger `PIXEL_WEIGHT` flattens the shading."""

NEAREST_FEATURE_INDICES = (2, 3)
MAX_FEATURE_COUNT = 4096
"""The number of style features kept per layer, so that time is linear in the image's area."""
CHUNK_SIZE = 1024
"""The number of features matched at once, which bounds the size of the similarity matrix."""
CONTRAST_WEIGHT = 1.0
MIN_FEATURE_NORM = 1e-2
"""A feature closer than this to the mean has no reliable direction."""

CONTENT_FEATURE_INDEX = 3
CONTENT_SCALE = 0.01
SMOOTHNESS_SCALE = 3.0
"""This term's gradient does not decay over the steps, so at the Gram loss's gradient norm it would erase the style."""
CHARBONNIER_EPSILON = 0.02
"""The penalty on a pixel difference is quadratic below this and linear above, which preserves edges."""


class HistogramLoss:
    """Masked histogram matching (Risser et al. 2017), which matches the style's tones and contrast.

    The loss is the squared distance that each channel's values must move to have the style's distribution.
    """

    def __init__(self, style: FeatureImage, alpha: Tensor) -> None:
        """`style` and its (H, W) `alpha` have the same pixel size as the images that will be evaluated."""
        colour = style.pixels.detach().expand(-1, -1, 3)
        grey = colour @ colour.new_tensor(LUMA_WEIGHTS)[:, None] if style.pixels.shape[2] == 3 else colour[..., :1]
        self.pixel_histograms = {1: _TargetHistogram(grey, alpha), 3: _TargetHistogram(colour, alpha)}
        self.feature_histograms = {
            index: _TargetHistogram(style.features[index].detach(), alpha) for index in HISTOGRAM_FEATURE_INDICES
        }

    def __call__(self, inputs: LossInputs) -> Tensor:
        image, mask = inputs.image, inputs.mask
        pixel_distance = self.pixel_histograms[image.pixels.shape[2]].compute_distance(image.pixels, mask)
        feature_distances = [
            target.compute_distance(image.features[index], mask) / target.mean_square
            for index, target in self.feature_histograms.items()
        ]
        return PIXEL_WEIGHT * pixel_distance + FEATURE_WEIGHT * torch.stack(feature_distances).mean()


class _TargetHistogram:
    """One histogram per channel, from 0 to that channel's maximum. Binning is much faster than sorting."""

    def __init__(self, values: Tensor, mask: Tensor) -> None:
        rows, weights = select_masked_rows(values, mask)
        self.max_values = F.pad(rows, (0, 0, 0, 1)).amax(0).clamp_min(1e-6)
        self.mean_square = (weights @ rows.square()).mean().clamp_min(1e-6)
        self.cdf = F.pad(self._compute_histogram(self._compute_bin_indices(rows), weights).cumsum(1), (1, 0))
        """(C, BIN_COUNT + 1) fraction of the style's values below each bin edge."""

    def compute_distance(self, values: Tensor, mask: Tensor) -> Tensor:
        rows, weights = get_weighted_rows(values, mask)
        with torch.no_grad():
            bin_indices = self._compute_bin_indices(rows)
            matched = self._compute_bin_shifts(self._compute_histogram(bin_indices, weights)).T.gather(0, bin_indices)
            matched += torch.minimum(rows.clamp_min(0), self.max_values)
        return weights @ F.mse_loss(rows, matched, reduction="none").mean(1)

    def _compute_bin_indices(self, rows: Tensor) -> Tensor:
        return (rows * (BIN_COUNT / self.max_values)).nan_to_num_().clamp_(0, BIN_COUNT - 1).long()

    def _compute_histogram(self, bin_indices: Tensor, weights: Tensor) -> Tensor:
        """Return the (C, BIN_COUNT) total weight in each bin."""

        def scatter(sums: Tensor, amounts: Tensor) -> None:
            sums.scatter_add_(0, bin_indices, amounts.to(sums.dtype)[:, None].expand_as(bin_indices))

        return add_scattered(weights.new_zeros(BIN_COUNT, len(self.max_values)), weights, scatter).T

    def _compute_bin_shifts(self, histogram: Tensor) -> Tensor:
        """Return the (C, BIN_COUNT) offset from each bin's centre to the style's value at the same quantile."""
        quantiles = (histogram.cumsum(1) - histogram / 2).contiguous()
        upper_edge = torch.searchsorted(self.cdf, quantiles).clamp(1, BIN_COUNT)
        low, high = self.cdf.gather(1, upper_edge - 1), self.cdf.gather(1, upper_edge)
        position = upper_edge - 1 + ((quantiles - low) / (high - low).clamp_min(1e-12)).clamp(0, 1)
        bin_width = self.max_values[:, None] / BIN_COUNT
        return (position - 0.5 - torch.arange(BIN_COUNT, device=histogram.device)) * bin_width


class NearestLoss:
    """The mean cosine distance from each feature to the nearest style feature (ARF, Zhang et al. 2022).

    It copies strokes, where Gram matrices blend them. Unlike in ARF, each side's mean feature is subtracted first, or
    a featureless image would match the style's flattest region. Cosine distance is invariant to contrast, so the
    mean norm of the centred features is matched too.
    """

    def __init__(self, style: FeatureImage, alpha: Tensor) -> None:
        """`style` and its (H, W) `alpha` have the same pixel size as the images that will be evaluated."""
        self.feature_banks = {
            index: _FeatureBank(style.features[index].detach(), alpha) for index in NEAREST_FEATURE_INDICES
        }

    def __call__(self, inputs: LossInputs) -> Tensor:
        features = inputs.image.features
        distances = [bank.compute_distance(features[index], inputs.mask) for index, bank in self.feature_banks.items()]
        return torch.stack(distances).mean()


class _FeatureBank:
    """The style's features at one layer, from where `alpha` is at least half of its maximum."""

    def __init__(self, features: Tensor, alpha: Tensor) -> None:
        rows, weights = select_masked_rows(features, alpha)
        if not len(rows):
            rows, weights = select_masked_rows(features, torch.ones_like(alpha))
        directions, self.mean_norm = _normalise_features(rows, weights)
        directions = directions[weights >= weights.max() / 2]
        indices = torch.randperm(len(directions), generator=torch.Generator().manual_seed(0))[:MAX_FEATURE_COUNT]
        self.directions = directions[indices.to(features.device)].to(features.dtype)

    def compute_distance(self, features: Tensor, mask: Tensor) -> Tensor:
        rows, weights = get_weighted_rows(features, mask)
        directions, mean_norm = _normalise_features(rows, weights)
        chunks = directions.detach().to(self.directions.dtype).split(CHUNK_SIZE)
        nearest = self.directions[torch.cat([(chunk @ self.directions.T).argmax(1) for chunk in chunks])]
        contrast = CONTRAST_WEIGHT * (2 * (mean_norm - self.mean_norm) / (mean_norm + self.mean_norm)).square()
        return weights @ (1 - (directions * nearest).sum(1) + contrast)


def _normalise_features(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's direction from the weighted mean, and the rows' mean distance from it."""
    centred = rows - weights @ rows
    norms = centred.norm(dim=1).clamp_min(MIN_FEATURE_NORM)
    return centred / norms[:, None], weights @ norms


def compute_content_loss(inputs: LossInputs) -> Tensor:
    """Return the mean squared distance from the reference's features at relu4_1 (Gatys et al. 2016)."""
    rows, weights = get_weighted_rows(inputs.image.features[CONTENT_FEATURE_INDEX], inputs.mask)
    reference_rows, _ = get_weighted_rows(inputs.reference.features[CONTENT_FEATURE_INDEX].detach(), inputs.mask)
    return CONTENT_SCALE * weights @ (rows - reference_rows).square().mean(1)


def compute_smoothness_loss(inputs: LossInputs) -> Tensor:
    """Return the total variation over the masked pixels whose right and lower neighbours are also in the mask."""
    pixels, mask = inputs.image.pixels.float(), inputs.mask.detach()
    top_left = pixels[:-1, :-1]
    squared_gradient = ((pixels[1:, :-1] - top_left).square() + (pixels[:-1, 1:] - top_left).square()).mean(2)
    penalty = (squared_gradient + CHARBONNIER_EPSILON**2).sqrt() - CHARBONNIER_EPSILON
    weights = torch.minimum(mask[:-1, :-1], torch.minimum(mask[1:, :-1], mask[:-1, 1:]))
    return SMOOTHNESS_SCALE * (weights * penalty).sum() / weights.sum().clamp_min(1e-6)
