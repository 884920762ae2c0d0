"""Scores of a stylized level set, rendered by Mitsuba as an opaque, diffuse surface. Lower is better.

Level sets are dense [x, y, z] arrays of distances in voxels, with y up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.yardstick.scores import remove_shading
from benchmarks.yardstick.simulation import make_index_grid, sample_field
from benchmarks.yardstick.style import PIXELS_PER_VOXEL, StyleDistance, View
from benchmarks.yardstick.tracer import compute_view_axes

ALBEDO, SUN_IRRADIANCE, FILL_IRRADIANCE = 0.7, 3.5, 0.5
"""The fill light is at the camera. Two directional lights leave no grain for a style score to count."""
SAMPLE_COUNT = 4
MARGIN_VOXELS = 6
OUTLINE_PIXELS = 2


@dataclass(frozen=True)
class Setup:
    view: View
    sun: View


SETUPS = {
    "front": Setup((0.0, 45.0), (-60.0, 30.0)),
    "right": Setup((115.0, 35.0), (200.0, 35.0)),
    "back": Setup((215.0, 50.0), (150.0, 25.0)),
}


@dataclass(frozen=True)
class Framing:
    """An orthographic camera. Lengths are in voxels."""

    axes: np.ndarray
    centre: np.ndarray
    size: np.ndarray

    @classmethod
    def from_level_set(cls, distances: Tensor, view: View) -> Framing:
        axes = compute_view_axes(view).double().numpy()
        points = (distances < 0).nonzero().numpy() @ axes.T
        size = np.ceil((np.ptp(points, axis=0) + 2 * MARGIN_VOXELS) / 4) * 4
        return cls(axes, (points.min(0) + points.max(0)) / 2 @ axes, size)


def extract_mesh(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices and triangles of a surface net (Gibson 1998). The array's border must be outside."""
    corners, crossings, is_reversed = [], [], []
    for axis, (step, u, v) in enumerate(np.roll(np.eye(3, dtype=int), -shift, 0) for shift in range(3)):
        starts = np.argwhere(np.diff(distances < 0, axis=axis))
        near, far = distances[*starts.T], distances[*(starts + step).T]
        corners.append(starts[:, None] - [0 * u, u, u + v, v])
        crossings.append((starts + np.outer(near / (near - far), step)).repeat(4, 0))
        is_reversed.append(near >= 0)
    keys = np.ravel_multi_index(np.concatenate(corners).reshape(-1, 3).T, distances.shape)
    indices = np.unique_inverse(keys).inverse_indices
    vertices = np.stack([np.bincount(indices, each) / np.bincount(indices) for each in np.concatenate(crossings).T], 1)
    quads = np.where(np.concatenate(is_reversed)[:, None], indices.reshape(-1, 4)[:, ::-1], indices.reshape(-1, 4))
    return vertices.astype(np.float32), np.concatenate([quads[:, :3], quads[:, [0, 2, 3]]]).astype(np.uint32)


def render_level_set(distances: Tensor, framing: Framing, sun: View) -> tuple[Tensor, Tensor, Tensor]:
    """Return the [1, 1, rows, columns] image (gamma 2.2) and coverage, and the [rows, columns, 3] hit positions."""
    import mitsuba as mi

    mi.set_variant("scalar_rgb")
    transform, (_, up, back), (width, height, depth) = mi.ScalarTransform4f, framing.axes, framing.size
    vertices, triangles = extract_mesh(distances.numpy())
    mesh = mi.Mesh("surface", faces=triangles, positions=vertices)
    mesh.set_bsdf(mi.load_dict({"type": "diffuse", "reflectance": ALBEDO}))
    film = {"width": int(PIXELS_PER_VOXEL * width), "height": int(PIXELS_PER_VOXEL * height), "pixel_format": "rgba"}
    origin = framing.centre + depth * back
    camera = {
        "type": "orthographic",
        "to_world": transform().look_at([*origin], [*framing.centre], [*up]).scale([width / 2, width / 2, 1]),
        "film": {"type": "hdrfilm", "rfilter": {"type": "box"}, **film},
        "sampler": {"type": "stratified", "sample_count": SAMPLE_COUNT, "jitter": False},
    }
    direct = {"type": "direct", "emitter_samples": 1, "bsdf_samples": 0}
    integrators = direct, {"type": "aov", "aovs": "position:position", "direct": direct}
    lights = (compute_view_axes(sun)[2].numpy(), SUN_IRRADIANCE), (back, FILL_IRRADIANCE)
    objects, passes = {"type": "scene", "shape": mesh, "camera": camera}, []
    for integrator, (direction, irradiance) in zip(integrators, lights, strict=True):
        light = {"type": "directional", "direction": (-direction).tolist(), "irradiance": irradiance}
        scene = mi.load_dict(objects | {"integrator": integrator, "light": light})
        passes.append(torch.from_numpy(np.array(mi.render(scene))))
    image, coverage = (passes[0][..., 0] + passes[1][..., 0]).clamp(0, 1) ** (1 / 2.2), passes[0][..., 3]
    return image[None, None], coverage[None, None], passes[1][..., -3:] / coverage.clamp_min(1e-6)[..., None]


@dataclass(frozen=True)
class SourceView:
    """An unstylized frame under one setup."""

    framing: Framing
    sun: View
    image: Tensor
    mask: Tensor
    free_mask: Tensor
    """The part of `mask` that touches no solid."""

    @classmethod
    def from_level_set(cls, distances: Tensor, is_free: Tensor, setup: Setup) -> SourceView:
        """`is_free` marks the voxels that are clear of the walls and the collider."""
        framing = Framing.from_level_set(distances, setup.view)
        image, coverage, positions = render_level_set(distances, framing, setup.sun)
        mask = (coverage > 0.9).float()
        return cls(framing, setup.sun, image, mask, mask * is_free[*positions.round().long().unbind(2)])

    def render_result(self, distances: Tensor) -> Tensor:
        return render_level_set(distances, self.framing, self.sun)[0]

    @torch.no_grad()
    def measure_distances(self, image: Tensor, distance: StyleDistance) -> np.ndarray:
        """Return the style distances of the free surface, and of all the liquid in view."""
        unshaded = remove_shading(image, self.mask, distance.style_mean)
        return np.array([distance(unshaded, mask).item() for mask in (self.free_mask, self.mask)])


def measure_flicker(
    source: Sequence[Tensor], result: Sequence[Tensor], offsets: Tensor, view: SourceView
) -> list[float]:
    """`measure_traced_flicker` for two consecutive level sets, of which `view` shows the second.

    The [3, x, y, z] `offsets` lead from the second frame's liquid to the same liquid in the first. The second
    score is for the free surface inside its outline, where a shift of half a pixel does not count as black to white.
    """
    first, outside = torch.stack([source[0], result[0]]), source[0].max()
    advected = sample_field(first - outside, make_index_grid(offsets.shape[1:], "cpu") + offsets) + outside
    expected = view.render_result(advected[1]) - view.render_result(advected[0])
    actual = view.render_result(result[1]) - view.image
    masks = 1, -F.max_pool2d(-view.free_mask, 2 * OUTLINE_PIXELS + 1, 1, OUTLINE_PIXELS)
    return [(((actual - expected) * mask).norm() / (actual * mask).norm().clamp_min(1e-9)).item() for mask in masks]
