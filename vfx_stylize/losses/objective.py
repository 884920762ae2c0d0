"""The weighted sum of the loss terms that the settings ask for, over a batch of rendered views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from vfx_stylize import plugins
from vfx_stylize.errors import SettingsError
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss
from vfx_stylize.losses.inputs import FeatureImage, LossInputs, LossTerm, TileLayout
from vfx_stylize.losses.pattern import PatternLoss
from vfx_stylize.losses.prompt import PromptLoss
from vfx_stylize.losses.terms import HistogramLoss, NearestLoss, compute_content_loss, compute_smoothness_loss
from vfx_stylize.notation import Curve
from vfx_stylize.resolved_settings import ObjectiveSettings
from vfx_stylize.sources.style_image import Style

CACHED_TARGET_COUNT = 64
REFERENCE_STYLE_WIDTH = 256
"""The style size in pixels at which patterns and prompts have their native size."""
MIN_REGION_FRACTION = 0.015
"""A region with less than this fraction of a view's covered area is too small to show a style."""
DEFAULT_MEAN_LUMA = 0.5
"""For patterns and prompts, which have no image."""

type WeightedTerms = list[tuple[float, LossTerm]]


@dataclass(frozen=True)
class Region:
    """The part of an image that has one style at one rotation."""

    style_index: int = 0
    rotation_degrees: float | None = None
    """Anticlockwise. None where the style does not follow the flow."""


@dataclass(frozen=True, kw_only=True)
class BatchContext:
    """What a loss needs besides the V images and their masks."""

    network: FeatureNetwork
    terms: Sequence[WeightedTerms]
    """From `Objective.prepare_terms`, for each of R regions."""
    region_masks: Tensor | None
    """(V, R, H, W). None where the whole image is one region."""
    coverage: Tensor
    """(V, H, W) the unedited smoke's pixels, by which regions are weighted."""
    reference_images: Tensor | None
    """The unedited views, for the content and prompt terms."""
    tile_layout: TileLayout | None
    seed: int
    term_state: dict[object, Any]
    remaining_view_count: int


class Objective:
    def __init__(
        self,
        styles: Sequence[Style | None],
        settings: ObjectiveSettings,
        network: FeatureNetwork,
        style_size: Curve,
        uses_colour: bool,
    ) -> None:
        """`styles` are the main one, if any, and then each of `style_for`. `style_size` is their width in the world."""
        self.settings, self.network, self.style_size, self.uses_colour = settings, network, style_size, uses_colour
        means = [float((style.grey * style.alpha).sum() / style.alpha.sum()) for style in styles if style]
        self.mean_luma = sum(means) / len(means) if means else DEFAULT_MEAN_LUMA
        terms: WeightedTerms = [
            (settings.content, compute_content_loss),
            (settings.smoothness, compute_smoothness_loss),
        ]
        terms += [(weight, partial(_compute_plugin_loss, name)) for name, weight in settings.plugin_losses.items()]
        self._global_terms = [(weight, term) for weight, term in terms if weight]
        self._main_terms: list[PatternLoss | PromptLoss] = []
        if settings.pattern:
            self._main_terms.append(PatternLoss(settings.pattern, settings.weights_directory, network.device))
        if settings.prompt:
            self._main_terms.append(PromptLoss(settings.prompt, settings.weights_directory, network.device))
        build_terms = partial(_build_style_terms, styles, settings, network, uses_colour)
        self._get_style_terms = lru_cache(CACHED_TARGET_COUNT)(build_terms)

    def prepare_terms(
        self, regions: Sequence[Region] | None, frame_number: int, pixel_size: float, scale: int
    ) -> list[WeightedTerms]:
        """Return each region's terms, for images whose pixels are `scale` times as wide as `pixel_size`."""
        width, terms = round(self.style_size.evaluate(frame_number) / pixel_size), []
        for region in regions or [Region()]:
            angle = round(self.settings.angle.evaluate(frame_number) + (region.rotation_degrees or 0)) % 360
            terms.append(list(self._get_style_terms(region.style_index, width, scale, angle)))
            if region.style_index == 0:
                terms[-1] += [
                    (1.0, term.scale_motifs(width / REFERENCE_STYLE_WIDTH / scale)) for term in self._main_terms
                ]
        return terms

    def compute_loss(self, images: Tensor, masks: Tensor, context: BatchContext) -> Tensor:
        """Return the (V,) losses of (V, H, W, C) `images`, whose pixels are weighted by (V, H, W) `masks`."""
        losses = []
        for index, (pixels, mask) in enumerate(zip(images, masks, strict=True)):
            reference = pixels.detach() if context.reference_images is None else context.reference_images[index]
            image, seed = FeatureImage(pixels, context.network, context.tile_layout), context.seed + index
            state = context.term_state, context.remaining_view_count
            inputs = LossInputs(image, mask, FeatureImage(reference, self.network), seed, *state)
            losses.append(self.compute_view_loss(inputs, context, index))
        return torch.stack(losses)

    def compute_view_loss(self, inputs: LossInputs, context: BatchContext, view_index: int) -> Tensor:
        losses = [weight * term(inputs) for weight, term in self._global_terms]
        if context.region_masks is None:
            losses += [term(inputs) if weight == 1 else weight * term(inputs) for weight, term in context.terms[0]]
        else:
            coverage = context.coverage[view_index]
            for region_mask, terms in zip(context.region_masks[view_index], context.terms, strict=True):
                fraction = (coverage * region_mask).sum() / coverage.sum().clamp_min(1)
                fraction, masked = (
                    fraction * (fraction > MIN_REGION_FRACTION),
                    replace(inputs, mask=inputs.mask * region_mask),
                )
                losses += [fraction * weight * term(masked) for weight, term in terms]
        # Where nothing in view has a style, the loss is a zero whose gradient is defined.
        return reduce(torch.add, losses) if losses else 0 * inputs.image.pixels[0, 0, 0]


def build_style_image(
    style: Style,
    settings: ObjectiveSettings,
    network: FeatureNetwork,
    width: int,
    angle: float,
    colour: bool,
    scale: int = 1,
) -> tuple[FeatureImage, Tensor]:
    """Return a style that is `width` fine pixels across, in pixels `scale` times as wide, and its (H, W) alpha."""
    contrast = style.compute_safe_contrast(width) if settings.contrast is None else settings.contrast
    planes = style.resize_to_width(width // scale, contrast, colour=colour, angle=angle)
    pixels, alpha = (torch.tensor(plane, device=network.device) for plane in planes)
    return FeatureImage(pixels, network), alpha


def _build_style_terms(
    styles: Sequence[Style | None],
    settings: ObjectiveSettings,
    network: FeatureNetwork,
    colour: bool,
    index: int,
    width: int,
    scale: int,
    angle: int,
) -> WeightedTerms:
    if (style := styles[index]) is None:
        return []
    image, alpha = build_style_image(style, settings, network, width, angle, colour, scale)
    classes = (settings.gram, GramLoss), (settings.nearest, NearestLoss), (settings.histogram, HistogramLoss)
    return [(weight, term_class(image, alpha)) for weight, term_class in classes if weight]


def _compute_plugin_loss(name: str, inputs: LossInputs) -> Tensor:
    loss = plugins.get_plugin("loss", name).functions[0](inputs.image.pixels, inputs.mask)
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
        # Reading a value waits for the device, so all steps are checked together.
        total = inputs.term_state[name] = inputs.term_state.get(name, 0) + loss.detach()
        if inputs.remaining_view_count or total.isfinite():
            return loss.reshape(())
    cause = f"{name!r} did not give one finite number that depends on the pixels"
    raise SettingsError("loss", cause, "Return a scalar tensor, made with PyTorch's operations")
