"""Splitting a view into regions with different styles, or with one style at different rotations."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.project import project_onto_axis
from vfx_stylize.losses.objective import MIN_REGION_FRACTION, Region
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import composite_cells

ORIENTATION_COUNT = 12
FLOW_BLUR_PIXELS = 9
"""The width over which the flow's direction is averaged."""


def find_visible_regions(
    frame: DeviceFrame, views: Iterable[tuple[Viewport, Tensor]], extinction: float, follows_flow: bool
) -> list[Region] | None:
    """Return the regions that show in any of `views`, each with its (H, W) coverage. None if the frame is not split."""
    style_count = 1 if frame.style_weights is None else frame.style_weights.shape[1]
    orientations = range(ORIENTATION_COUNT) if follows_flow and frame.velocity is not None else [None]
    regions = [
        Region(style, None if orientation is None else orientation * 360 / ORIENTATION_COUNT)
        for style in range(style_count)
        for orientation in orientations
    ]
    if len(regions) == 1:
        return None
    fractions = [
        (compute_region_masks(frame, viewport, extinction, covered.shape, regions) * covered).sum((1, 2))
        / covered.sum().clamp_min(1)
        for viewport, covered in views
    ]
    largest = torch.stack(fractions).amax(0).tolist()
    return [
        region for region, fraction in zip(regions, largest, strict=True) if fraction > MIN_REGION_FRACTION
    ] or regions[:1]


def compute_region_masks(
    frame: DeviceFrame, viewport: Viewport, extinction: float, size: Sequence[int], regions: Sequence[Region]
) -> Tensor:
    """Return (R, *size): the fraction of each pixel that belongs to each region."""

    def composite_values(values: Tensor) -> Tensor:
        """Return (C, *size) from (M, C) values, weighted by each cell's visibility."""
        parts = [
            composite_cells(extinction * frame.density, part, frame.cells, viewport) for part in values.split(4, 1)
        ]
        return F.interpolate(torch.cat(parts, 2).permute(2, 0, 1)[None], tuple(size), mode="bilinear")[0]

    styles = frame.density.new_ones(1, *size)
    if frame.style_weights is not None:
        styles = composite_values(frame.style_weights)
        styles = styles / styles.sum(0).clamp_min(1e-6)
    masks = torch.stack([styles[region.style_index] for region in regions])
    if frame.velocity is None or regions[0].rotation_degrees is None:
        return masks
    components = [project_onto_axis(frame.velocity, axis) for axis in viewport.camera.axes[:2]]
    screen_velocity = composite_values(torch.stack(components, 1))
    right, up = F.avg_pool2d(screen_velocity, FLOW_BLUR_PIXELS, 1, FLOW_BLUR_PIXELS // 2)
    degrees = torch.rad2deg(torch.atan2(-right, up))
    distances = torch.stack([(degrees - (region.rotation_degrees or 0) + 180) % 360 - 180 for region in regions]).abs()
    return masks * (1 - distances * (ORIENTATION_COUNT / 360)).clamp_min(0)
