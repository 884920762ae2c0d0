"""Per-cell and per-particle weights on an edit. Changing them needs no new solve."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.domains.statistics import ShotStatistics
from vfx_stylize.kernels.project import NEAR_CLIP
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.notation import Mask
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.unlit import compute_column_density, compute_opacity
from vfx_stylize.resolved_settings import ControlSettings, ObjectiveSettings
from vfx_stylize.sources.masks import MaskWeights

SILHOUETTE_OPACITY = 0.15
"""The opacity from which a pixel is fully inside the silhouette."""
OUTLINE_WIDTH_CELLS = 7
"""The outline fades into the interior over about this many cells."""


type EvaluateMask = Callable[[Mask], MaskWeights]


def compute_strength(edit: Edit, controls: ControlSettings, number: int, evaluate_mask: EvaluateMask) -> Tensor | float:
    """Return the factor on the edit's values at frame `number`: a scalar, or (N, 1)."""
    outline, interior = controls.outline.evaluate(number), controls.interior.evaluate(number)
    weight: Tensor | float = interior
    if outline != interior:
        assert edit.outline is not None
        weight = interior + (outline - interior) * edit.outline[:, None]
    for mask in controls.masks:
        weight = weight * torch.from_numpy(evaluate_mask(mask)).to(edit.values.device)[:, None]
    return weight * float(controls.strength.evaluate(number))


def compute_style_weights(objective: ObjectiveSettings, number: int, evaluate_mask: EvaluateMask) -> Tensor:
    """Return (N, S) weights that sum to 1: the main style takes what `style_masks`, one or more, leave."""
    masked = np.stack([evaluate_mask(mask) for mask in objective.style_masks], 1)
    masked *= objective.blend.evaluate(number) / masked.sum(axis=1, keepdims=True).clip(min=1)
    return torch.from_numpy(np.hstack([(1 - masked.sum(axis=1, keepdims=True)).clip(min=0), masked]))


def compute_outline_weights(frame: DeviceFrame, statistics: ShotStatistics) -> Tensor:
    """Return each cell's (M,) proximity to the silhouette's edge, from 0 to 1: the maximum over the cameras."""
    field, cells = frame.density_field, frame.density_field.cells
    weights = torch.zeros_like(field.density)
    for camera in statistics.rig.get_cameras(frame.number, field) if field.density.any() else []:
        viewport = Viewport.from_points(field.bounding_points, camera, cells.cell_size)
        opacity = compute_opacity(compute_column_density(field.density, cells, viewport), statistics.extinction)
        coverage = (opacity / SILHOUETTE_OPACITY).clamp_max(1)[None, None]
        for _ in range(2):
            coverage = F.avg_pool2d(coverage, 2 * OUTLINE_WIDTH_CELLS + 1, 1, OUTLINE_WIDTH_CELLS)
        matrix = cells.positions.new_tensor(viewport.compute_pixel_from_world() @ cells.world_from_index)
        projected = torch.addmm(matrix[:, 3], cells.positions, matrix[:, :3].T)
        size = projected.new_tensor([viewport.column_count, viewport.row_count])
        uv = (projected[:, :2] / projected[:, 2:].clamp_min(NEAR_CLIP) + 0.5) / size
        cell_coverage = F.grid_sample(coverage, 2 * uv[None, None] - 1, align_corners=False)[0, 0, 0]
        weights = torch.maximum(weights, (4 * (0.97 - cell_coverage)).clamp(0, 1))
    return weights
