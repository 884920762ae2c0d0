"""The losses that only training has."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss, compute_gram_matrices
from vfx_stylize.losses.inputs import LossInputs
from vfx_stylize.losses.objective import BatchContext, Objective, build_style_image
from vfx_stylize.methods.views import PIXELS_PER_CELL, ViewBatch
from vfx_stylize.notation import Curve
from vfx_stylize.render.renderer import composite_views
from vfx_stylize.resolved_settings import ObjectiveSettings
from vfx_stylize.sources.style_image import Style

CURRENT_PATCH_WEIGHT = 0.3
"""The weight of the current patch's Gram matrices against the running means."""
GRAM_EMA_RATE = 0.12
GRADIENT_SATURATION = 0.2
SHADING_WINDOW_CELLS = 9
"""Tones that are constant over this width are shading, and no part of a motif."""


class RunningGramObjective(Objective):
    """An objective whose Gram loss uses running means over recent patches.

    One patch is too small to hold a whole style, so a per-patch Gram loss trains a low-contrast average of it.
    """

    def __init__(self, style: Style | None, settings: ObjectiveSettings, network: FeatureNetwork, cells: int) -> None:
        super().__init__([style], replace(settings, gram=0.0), network, Curve.from_constant(cells), False)
        self.gram_weight, self.running_grams, self.gram_loss = settings.gram, list[Tensor](), None
        if style and settings.gram:
            self.gram_loss = GramLoss(
                *build_style_image(style, settings, network, cells * PIXELS_PER_CELL, settings.angle.evaluate(0), False)
            )

    def compute_view_loss(self, inputs: LossInputs, context: BatchContext, view_index: int) -> Tensor:
        loss = super().compute_view_loss(inputs, context, view_index)
        if self.gram_loss is None:
            return loss
        patch_grams = compute_gram_matrices(inputs.image, inputs.mask)
        running_grams = self.running_grams or [gram.detach() for gram in patch_grams]
        self.running_grams = [
            mean.lerp(gram.detach(), GRAM_EMA_RATE) for mean, gram in zip(running_grams, patch_grams, strict=True)
        ]
        for mean, gram, target, norm in zip(
            running_grams, patch_grams, self.gram_loss.targets, self.gram_loss.squared_norms, strict=True
        ):
            # The value is the weighted mean of both matrices, and its gradient passes to `gram` unscaled.
            pooled = gram + (1 - CURRENT_PATCH_WEIGHT) * (mean - gram.detach())
            loss = loss + self.gram_weight / len(patch_grams) * (pooled - target).square().sum() / norm
        return loss


def compute_anisotropy(gradients: Tensor) -> Tensor:
    """Return 0 if the (M, 3) `gradients` are isotropic about the up axis, and 1 for parallel vertical sheets."""
    # Gradients are normalised, or one dense blob would outweigh any number of sheets.
    x, _, z = (gradients * (gradients.square().sum(1, keepdim=True) + GRADIENT_SATURATION**2).rsqrt()).T
    xx, zz, xz = x.dot(x), z.dot(z), x.dot(z)
    return torch.div((xx - zz).square() + 4 * xz.square(), (xx + zz).square().clamp_min(1e-24))


def compute_motif_loss(batch: ViewBatch, images: Tensor, tones: Tensor) -> Tensor:
    """Return 1 minus the correlation of the `images`' detail with that of the decals' (M,) `tones` on the surface.

    Gram matrices alone score fragments of a motif as well as whole ones.
    """
    frame = batch.stage.frame
    channels = torch.stack([tones, torch.ones_like(tones)], 1)
    layers = composite_views(frame.density * batch.stage.sampler.extinction, channels, frame.cells, batch.viewports)
    weighted_tones, opacities = layers.unbind(3)

    def blur_planes(planes: Tensor) -> Tensor:
        return F.avg_pool2d(planes, SHADING_WINDOW_CELLS, 1, SHADING_WINDOW_CELLS // 2)

    coverage = blur_planes(opacities).clamp_min(1e-3)
    actual, expected = (
        (planes - opacities * blur_planes(planes) / coverage) * coverage.square()
        for planes in (images[..., 0], weighted_tones)
    )
    return 1 - F.cosine_similarity(actual.flatten(), expected.flatten(), 0)
