"""Scores of a stylized shot against its source, unlit and path-traced. Lower is better for every score."""

import math
from functools import lru_cache
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.yardstick.simulation import make_index_grid, sample_field
from benchmarks.yardstick.style import FRONT, PIXELS_PER_VOXEL, StyleDistance, View, compute_coverage, render_opacity
from benchmarks.yardstick.tracer import EXTINCTION, Lighting, trace_image

OFF_AXIS_VIEWS = ((17.0, 4.0), (-9.0, 9.0), (-3.0, -16.0), (8.0, -6.0))
ALL_ROUND_VIEWS = ((45.0, 20.0), (90.0, -15.0), (135.0, 5.0))
SPILL_MARGIN_VOXELS = 4

KEY_LIGHT = Lighting((-50.0, 35.0), 11.0, 0.15)
type Setups = dict[str, list[tuple[View, Lighting]]]
TRACED_SETUPS: Setups = {
    "camera": [(FRONT, KEY_LIGHT)],
    "relit": [(FRONT, Lighting((70.0, 20.0), 11.0, 0.15)), (FRONT, Lighting((10.0, 75.0), 6.0, 0.5))],
    "side": [((-45.0, 15.0), KEY_LIGHT), ((100.0, -5.0), Lighting((140.0, 40.0), 11.0, 0.15))],
}
FORM_SIGMA_VOXELS = 6.0
trace_source = lru_cache(16)(trace_image)
"""Tensors hash by identity, so results that are scored against one source tensor share its images."""


def measure_style_ratio(source: list[Tensor], result: list[Tensor], distance: StyleDistance, view: View) -> float:
    """The mean style distance of `result` from `view`, as a fraction of that of `source`."""
    ratios = []
    for before, after in zip(source, result, strict=True):
        source_opacity = render_opacity(before, view)
        mask = compute_coverage(source_opacity)
        ratios.append((distance(render_opacity(after, view), mask) / distance(source_opacity, mask)).item())
    return mean(ratios)


def measure_flicker(source: list[Tensor], result: list[Tensor], velocities: list[Tensor]) -> float:
    """The fraction of the visible edit that advection does not explain: about 1.4 if it is new in each frame."""
    positions = make_index_grid(source[0].shape, source[0].device)
    ratios = []
    for index in range(len(source) - 1):
        before, after = sample_field(torch.stack([source[index], result[index]]), positions - velocities[index])
        expected = render_opacity(after) - render_opacity(before)
        actual = render_opacity(result[index + 1]) - render_opacity(source[index + 1])
        ratios.append(((actual - expected).norm() / actual.norm().clamp_min(1e-9)).item())
    return mean(ratios) if ratios else math.nan


def measure_spill(before: Tensor, after: Tensor) -> float:
    """The fraction of the opacity of `after` that lies over SPILL_MARGIN_VOXELS outside the outline of `before`."""
    margin = SPILL_MARGIN_VOXELS * PIXELS_PER_VOXEL
    near = F.max_pool2d((render_opacity(before) > 0).float(), 2 * margin + 1, 1, margin)
    return ((render_opacity(after) * (1 - near)).sum() / render_opacity(after).sum()).item()


@torch.no_grad()
def score_shot(
    source: list[Tensor], result: list[Tensor], velocities: list[Tensor], distance: StyleDistance
) -> dict[str, float]:
    pairs = list(zip(source, result, strict=True))

    def measure_views(views: tuple[View, ...]) -> float:
        return mean(measure_style_ratio(source[::4], result[::4], distance, view) for view in views)

    return {
        "style": measure_style_ratio(source, result, distance, FRONT),
        "style_off_axis": measure_views(OFF_AXIS_VIEWS),
        "style_all_round": measure_views(ALL_ROUND_VIEWS),
        "flicker": measure_flicker(source, result, velocities),
        "mass_drift": max(abs((after.sum() / before.sum()).item() - 1) for before, after in pairs),
        "spill": max(measure_spill(before, after) for before, after in pairs),
    }


def blur_image(image: Tensor) -> Tensor:
    sigma = FORM_SIGMA_VOXELS * PIXELS_PER_VOXEL
    radius = int(3 * sigma)
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=image.device) / sigma) ** 2)
    kernel = (kernel / kernel.sum())[None, None, None]
    return F.conv2d(F.conv2d(image, kernel, padding=(0, radius)), kernel.transpose(2, 3), padding=(radius, 0))


def remove_shading(image: Tensor, mask: Tensor, target_mean: float) -> Tensor:
    """Divide out the large-scale shading, so that the style score measures motifs and not exposure."""
    shading = blur_image(image * mask) / blur_image(mask).clamp_min(1e-3)
    return image * target_mean / shading.clamp_min(0.1)


@torch.no_grad()
def score_traced_frame(
    source: Tensor,
    result: Tensor,
    distance: StyleDistance,
    setups: Setups = TRACED_SETUPS,
    extinction: float = EXTINCTION,
) -> tuple[dict[str, float], Tensor]:
    """Return the scores of one frame, and a contact sheet [rows, columns] with the source above the result."""
    scores, form_errors, tiles = {}, [], []
    for name, group in setups.items():
        ratios = []
        for view, lighting in group:
            before, opacity = trace_source(source, view, lighting, extinction)
            after, _ = trace_image(result, view, lighting, extinction)
            mask = (opacity > 0.3).float()
            normalised = (remove_shading(image, mask, distance.style_mean) for image in (after, before))
            result_distance, source_distance = (distance(image, mask) for image in normalised)
            ratios.append((result_distance / source_distance).item())
            form_errors.append((blur_image(after - before).norm() / blur_image(before).norm()).item())
            tiles.append(torch.cat([before, after], 2))
        scores[f"style_{name}"] = mean(ratios)
    return scores | {"form_error": max(form_errors)}, torch.cat(tiles, 3)[0, 0]


@torch.no_grad()
def measure_traced_flicker(source: list[Tensor], result: list[Tensor], velocity: Tensor) -> float:
    """`measure_flicker` for one pair of consecutive frames, path-traced under the key light."""
    positions = make_index_grid(source[0].shape, velocity.device)
    advected = sample_field(torch.stack([source[0], result[0]]), positions - velocity)
    images = [trace_image(density, FRONT, KEY_LIGHT)[0] for density in (*advected, source[1], result[1])]
    expected, actual = images[1] - images[0], images[3] - images[2]
    return ((actual - expected).norm() / actual.norm().clamp_min(1e-9)).item()
