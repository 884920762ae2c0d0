"""The views that a solve renders: cameras in a cone, cropped to the smoke, and the objective's loss on their images.

Viewports, tiles, style targets and noise are prepared before a stage's first step, so its steps have static shapes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.kernels.device import get_constant
from vfx_stylize.losses.inputs import TileLayout
from vfx_stylize.losses.objective import BatchContext, Objective
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.methods.regions import compute_region_masks, find_visible_regions
from vfx_stylize.methods.relief import LightingSampler, ReliefLighting, ReliefViews
from vfx_stylize.methods.schedule import StepSchedule
from vfx_stylize.render.camera import (
    VIEWPORT_ALIGNMENT,
    Camera,
    CameraRig,
    Viewport,
    check_viewport_size,
    sample_cone_angles,
)
from vfx_stylize.render.lit import release_shadow_rays
from vfx_stylize.render.renderer import Medium, Renderer
from vfx_stylize.render.unlit import UnlitRenderer
from vfx_stylize.sources.style_image import LUMA_WEIGHTS

PIXELS_PER_CELL = 2
"""The feature network sees two pixels for each cell, which lets it draw lines one cell wide."""
UPSAMPLING_WEIGHTS = tuple(tuple(a * b / 16 for b in (1, 3, 3, 1)) for a in (1, 3, 3, 1))
"""The bilinear weights with which a cell contributes to its pixels."""
COVERAGE_THRESHOLD = 0.03
"""The opacity from which a pixel counts as smoke."""
MAX_PIXELS, MAX_TILED_PIXELS = 1 << 21, 1 << 23
"""The feature network needs about 4 KiB for each pixel, unless the Gram term, which is tiled, is the only one."""
CROP_MARGIN = 3
CROP_MULTIPLE = 8
"""Few distinct image sizes mean few convolution plans to build."""
FINE, COARSE = 1, 2
"""Cells per rendered pixel."""
UNSMOOTHED_GRADIENT_FRACTION = 0.6
ON_AXIS_INTERVAL = 6
"""One view in this many is the camera's own, which matters most."""
SIDE_VIEW_INTERVAL = 4
"""In relief, one view in this many is from a side. Otherwise the smoke behind is thinned to feed the front."""
MAX_DIRECTED_CONE = 90
"""A cone wider than this favours no view."""
ORBIT_PITCH_OFFSET, ORBIT_PITCH_SCALE = 6, 0.55
"""Relief is carved all round from views nearer the horizon, as shots rarely look straight up or down."""
COARSE_NOISE_SIGMA, COARSE_NOISE_TILE_SIZE = 0.04, 64
"""Coarse images are multiplied by a fixed noise, which gives motifs seeded positions to start from."""
RENDER_NOISE_SIGMA = 0.012
"""Lit images with a fixed light get a path tracer's noise, so motifs grow bold enough to show through it."""
RENDER_NOISE_FADE_LUMA = 0.125
RENDER_NOISE_PADDING = 64
"""Each view takes another window on one noise image, which is this many pixels larger."""


@dataclass(frozen=True)
class ViewSampler:
    objective: Objective
    renderer: Renderer
    renderer_name: str
    rig: CameraRig
    cone: float
    """Half-angle in degrees."""
    cell_size: float
    extinction: float
    sample_lightings: LightingSampler | None = None
    """Selects the relief objective, whose lightings take the place of `renderer`."""
    orbit_pitch: float = ORBIT_PITCH_OFFSET
    """The mean pitch of the relief objective's views all round, in degrees."""

    def sample_cameras(self, frame: DeviceFrame, counts: Sequence[int], rng: np.random.Generator) -> list[list[Camera]]:
        """Return `counts` cameras for each stage, cycling through the rig's and ending on its first one's axis."""
        cameras = self.rig.get_cameras(frame.number, frame.density_field)
        angles = iter(sample_cone_angles(sum(counts), self.cone, rng))

        def select_camera(remaining_count: int) -> Camera:
            (cycle, index), yaw_pitch = divmod(remaining_count, len(cameras)), next(angles)
            if self.sample_lightings and self.cone > MAX_DIRECTED_CONE:
                yaw_pitch = yaw_pitch[0], self.orbit_pitch + ORBIT_PITCH_SCALE * yaw_pitch[1]
            elif self.sample_lightings and self.cone and cycle % SIDE_VIEW_INTERVAL == SIDE_VIEW_INTERVAL - 1:
                yaw_pitch = yaw_pitch[0] + 90 * (-1) ** (cycle // SIDE_VIEW_INTERVAL), yaw_pitch[1]
            is_on_axis = not self.cone or (self.cone <= MAX_DIRECTED_CONE and cycle % ON_AXIS_INTERVAL == 0)
            return cameras[index] if is_on_axis else cameras[index].rotate_yaw_pitch(*yaw_pitch)

        return [[select_camera(remaining) for remaining in reversed(range(count))] for count in counts]

    def prepare_steps(
        self, frame: DeviceFrame, schedule: StepSchedule, rng: np.random.Generator
    ) -> Iterator[ViewBatch]:
        """Yield a batch of `schedule.view_count` views for each step, the coarse steps first."""
        counts = schedule.coarse_steps * schedule.view_count, schedule.fine_steps * schedule.view_count
        stages, seed = self.sample_cameras(frame, counts, rng), int(rng.integers(2**62))
        for scale, cameras in zip((COARSE, FINE), stages, strict=True):
            if cameras:
                stage = ViewStage(self, frame, cameras, scale, seed)
                try:
                    if stage.relief:
                        stage.relief.prepare_lightings(cameras[:: schedule.view_count])
                    yield from map(stage.get_batch, batched(cameras, schedule.view_count, strict=True))
                finally:
                    release_shadow_rays(frame.cells)


class ViewStage:
    """All views of one frame at one `scale`. They share an image size, a tile layout and the style targets."""

    def __init__(
        self, sampler: ViewSampler, frame: DeviceFrame, cameras: Sequence[Camera], scale: int, seed: int
    ) -> None:
        self.sampler, self.frame, self.scale, self.seed = sampler, frame, scale, seed
        objective, device = sampler.objective, frame.density.device
        self.viewports, self.opacities = self._crop_views(list(dict.fromkeys(cameras)))
        size = next(iter(self.opacities.values())).shape[:2]
        self.tile_layout = None
        if objective.settings.uses_only_gram:
            covered = torch.zeros(size, dtype=torch.bool, device=device)
            for opacity in self.opacities.values():
                covered |= opacity[..., 0] > COVERAGE_THRESHOLD
            self.tile_layout = TileLayout(upsample_image(covered[..., None].float())[..., 0] > 0)
        views = ((self.viewports[camera], self.get_coverage(camera)) for camera in self.viewports)
        self.regions = find_visible_regions(frame, views, sampler.extinction, objective.settings.follows_flow)
        self.terms = objective.prepare_terms(self.regions, frame.number, sampler.cell_size / PIXELS_PER_CELL, scale)
        # The low-rank network would lay motifs out at another angle, and a coarse step is cheap.
        self.network = objective.network if scale == FINE else objective.network.full_network
        self.term_state: dict[object, Any] = {}
        self.luma_weights = frame.density.new_tensor([LUMA_WEIGHTS]).T
        taps = np.outer(*[np.array([1, 4, 6, 4, 1]) / 16] * 2) * (1 - UNSMOOTHED_GRADIENT_FRACTION)
        taps[2, 2] += UNSMOOTHED_GRADIENT_FRACTION
        self.gradient_filter = frame.density.new_tensor(taps)[None, None]
        self.noise, self._noise_rng = None, np.random.default_rng(seed)
        if scale == COARSE:
            tile = self._noise_rng.normal(1, COARSE_NOISE_SIGMA, (COARSE_NOISE_TILE_SIZE,) * 2)
            rows, columns = (np.arange(count + 2 * len(tile)) // 2 % len(tile) for count in size)
            self.noise = frame.density.new_tensor(tile[rows[:, None], columns, None])
        elif sampler.renderer_name == "lit" and not sampler.sample_lightings:
            shape = [PIXELS_PER_CELL * count + RENDER_NOISE_PADDING for count in size]
            self.noise = frame.density.new_tensor(self._noise_rng.standard_normal((*shape, 1), np.float32))
        lightings = sampler.sample_lightings
        self.relief = lightings and ReliefLighting(lightings, frame.medium, size, scale, seed)
        self._on_axis = {camera for camera in self.viewports if cameras.count(camera) > 1}
        self.last_seed = seed + len(cameras)
        """That of the stage's last batch."""
        self._batches: dict[tuple[Camera, ...], _BatchCache] = {}

    def get_batch(self, cameras: tuple[Camera, ...]) -> ViewBatch:
        """Only the caches of batches that recur are kept, so memory does not grow with the step count."""
        cache = self._batches.setdefault(cameras, _BatchCache()) if self._on_axis >= set(cameras) else _BatchCache()
        self.seed += len(cameras)
        if self.relief:
            views = self.relief.prepare_views([self.viewports[camera] for camera in cameras])
            return ReliefBatch(self, cameras, self.seed, replace(cache, initial_images=None), views)
        return ViewBatch(self, cameras, self.seed, cache)

    def get_coverage(self, camera: Camera) -> Tensor:
        """Return the (H, W) mask of the unedited smoke, at the feature network's resolution."""
        return upsample_image(self.opacities[camera].float())[..., 0] > COVERAGE_THRESHOLD

    def sample_coarse_noise(self, viewport: Viewport) -> Tensor:
        assert self.noise is not None
        top, left = (int(start) % (2 * COARSE_NOISE_TILE_SIZE) for start in (viewport.top, viewport.left))
        return self.noise[top : top + viewport.row_count, left : left + viewport.column_count]

    def sample_render_noise(self) -> Tensor:
        assert self.noise is not None
        top, left = self._noise_rng.integers(RENDER_NOISE_PADDING, size=2).tolist()
        return self.noise[top : top - RENDER_NOISE_PADDING, left : left - RENDER_NOISE_PADDING]

    def _crop_views(self, cameras: list[Camera]) -> tuple[dict[Camera, Viewport], dict[Camera, Tensor]]:
        """Return viewports of one size, each centred on the smoke, and the unedited (H, W, 1) opacity in them."""
        sampler, frame, crops = self.sampler, self.frame, []
        for camera in cameras:
            viewport = Viewport.from_points(frame.density_field.bounding_points, camera, sampler.cell_size * self.scale)
            opacity = UnlitRenderer(sampler.extinction)(frame.medium, viewport)[..., 0].half()
            covered = (opacity > COVERAGE_THRESHOLD).cpu()
            crops.append((viewport, opacity, _compute_crop_range(covered.any(1)), _compute_crop_range(covered.any(0))))
        row_count, column_count = max(crop[2][1] for crop in crops), max(crop[3][1] for crop in crops)
        max_pixels = MAX_TILED_PIXELS if sampler.objective.settings.uses_only_gram else MAX_PIXELS
        check_viewport_size(column_count, row_count, max_pixels)
        viewports, opacities = {}, {}
        for camera, (viewport, opacity, rows, columns) in zip(cameras, crops, strict=True):
            top, left = _centre_range(*rows, row_count), _centre_range(*columns, column_count)
            padding = -left, left + column_count - viewport.column_count, -top, top + row_count - viewport.row_count
            opacities[camera] = F.pad(opacity, padding)[..., None]
            viewports[camera] = replace(
                viewport,
                left=viewport.left + left,
                top=viewport.top + top,
                column_count=column_count,
                row_count=row_count,
            )
        return viewports, opacities


@dataclass
class _BatchCache:
    coverage: Tensor | None = None
    region_masks: Tensor | None = None
    reference_images: Tensor | None = None
    initial_images: Tensor | None = None


@dataclass(frozen=True, eq=False)
class ViewBatch:
    """The V views of one step. Images are (V, H, W, C)."""

    stage: ViewStage
    cameras: tuple[Camera, ...]
    seed: int
    cache: _BatchCache

    @cached_property
    def viewports(self) -> list[Viewport]:
        return [self.stage.viewports[camera] for camera in self.cameras]

    def render_images(self, medium: Medium) -> Tensor:
        sampler = self.stage.sampler
        images = sampler.renderer.render_views(medium, self.viewports)
        return images if sampler.objective.uses_colour or images.shape[3] == 1 else images @ self.stage.luma_weights

    def compute_losses(self, images: Tensor) -> Tensor:
        """Return the objective's (V,) losses on images from `render_images`."""
        return self._compute_style_losses(images, None)

    def _compute_style_losses(self, images: Tensor, weights: Tensor | None) -> Tensor:
        stage, masks = self.stage, self._get_coverage()
        if stage.scale == COARSE:
            images = images * torch.stack([stage.sample_coarse_noise(viewport) for viewport in self.viewports])
        images = images.view_as(images)
        images.register_hook(self._smooth_gradient)
        images = upsample_image(images)
        # Smoke that leaves the source's outline counts too, or it would be free to fray there. A liquid has cohesion.
        if stage.sampler.renderer_name != "liquid":
            masks = masks | (images.detach().amax(3) > COVERAGE_THRESHOLD)
        if stage.scale == FINE and stage.noise is not None:
            noise = torch.stack([stage.sample_render_noise() for _ in self.cameras])
            images = images + RENDER_NOISE_SIGMA * noise * (images.detach() / RENDER_NOISE_FADE_LUMA).clamp_max(1)
        context = BatchContext(
            network=stage.network,
            terms=stage.terms,
            region_masks=self._get_region_masks(),
            coverage=self._get_coverage(),
            reference_images=self._get_reference_images(),
            tile_layout=stage.tile_layout,
            seed=self.seed,
            term_state=stage.term_state,
            remaining_view_count=max(stage.last_seed - self.seed, 0),
        )
        return stage.sampler.objective.compute_loss(
            images, masks.float() if weights is None else masks * weights, context
        )

    def compute_change_losses(self, images: Tensor, initial_medium: Medium) -> Tensor:
        """Return the (V,) mean squared differences, over the smoke, from the images of `initial_medium`."""
        if self.cache.initial_images is None:
            with torch.no_grad():
                self.cache.initial_images = self._render_fixed_medium(initial_medium)
        squares = F.mse_loss(images, self.cache.initial_images, reduction="none").sum((1, 2, 3))
        return squares / (self._get_coverage().sum((1, 2)).clamp_min(1) / PIXELS_PER_CELL**2)

    def _render_fixed_medium(self, medium: Medium) -> Tensor:
        return self.render_images(medium)

    def _get_coverage(self) -> Tensor:
        if self.cache.coverage is None:
            self.cache.coverage = torch.stack([self.stage.get_coverage(camera) for camera in self.cameras])
        return self.cache.coverage

    def _get_region_masks(self) -> Tensor | None:
        stage, size = self.stage, self._get_coverage().shape[1:]
        if self.cache.region_masks is None and stage.regions is not None:
            extinction = stage.sampler.extinction
            masks = [
                compute_region_masks(stage.frame, each, extinction, size, stage.regions) for each in self.viewports
            ]
            self.cache.region_masks = torch.stack(masks)
        return self.cache.region_masks

    def _get_reference_images(self) -> Tensor | None:
        """The unedited frame is rendered only for the two terms that use it."""
        settings = self.stage.sampler.objective.settings
        if self.cache.reference_images is None and (settings.content or settings.prompt):
            with torch.no_grad():
                self.cache.reference_images = upsample_image(self._render_reference_images())
        return self.cache.reference_images

    def _render_reference_images(self) -> Tensor:
        frame, uses_colour = self.stage.frame, self.stage.sampler.objective.uses_colour
        white = frame.density.new_ones(1, 3).expand(len(frame.cells), 3) if uses_colour else None
        return self.render_images(replace(frame.medium, colour=white))

    def _smooth_gradient(self, gradient: Tensor) -> Tensor:
        """The network's gradient is mostly pixel noise. Damping that lets the motifs form in fewer steps."""
        planes = gradient.movedim(3, 1)
        blurred = F.conv2d(planes.flatten(0, 1)[:, None], self.stage.gradient_filter, padding=2)
        return blurred.view(planes.shape).movedim(1, 3)


@dataclass(frozen=True, eq=False)
class ReliefBatch(ViewBatch):
    """Its images have a second channel, the opacity."""

    views: ReliefViews

    def render_images(self, medium: Medium) -> Tensor:
        return self.views.render_layers(medium)

    def _render_fixed_medium(self, medium: Medium) -> Tensor:
        return self.views.render_layers(medium, is_fixed=True)

    def compute_losses(self, images: Tensor) -> Tensor:
        unshaded = self.views.remove_shading(images[..., :1], self.stage.sampler.objective.mean_luma)
        weights = upsample_image(self.views.style_weights)[..., 0]
        return self._compute_style_losses(unshaded, weights) + self.views.compute_form_losses(images)

    def _render_reference_images(self) -> Tensor:
        return self.views.remove_shading(self.views.source_images, self.stage.sampler.objective.mean_luma)


def upsample_image(pixels: Tensor) -> Tensor:
    """Upsample (H, W, C) or (V, H, W, C) pixels by `PIXELS_PER_CELL`."""
    if pixels.ndim == 3:
        return upsample_image(pixels[None])[0]
    upsampled: Tensor = _UpsampleFunction.apply(pixels.movedim(3, 1))
    return upsampled.movedim(1, 3)


class _UpsampleFunction(torch.autograd.Function):
    """Its adjoint is a gather. On CUDA, that of `F.interpolate` sums in no fixed order."""

    @staticmethod
    def forward(ctx: Any, planes: Tensor) -> Tensor:
        ctx.weights = get_constant(UPSAMPLING_WEIGHTS, planes.device)[None, None]
        return F.interpolate(planes, scale_factor=PIXELS_PER_CELL, mode="bilinear")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        planes = F.pad(gradient.flatten(0, 1)[:, None], (1, 1, 1, 1), "replicate")
        return torch.unflatten(F.conv2d(planes, ctx.weights, stride=PIXELS_PER_CELL)[:, 0], 0, gradient.shape[:2])


def _compute_crop_range(covered: Tensor) -> tuple[int, int]:
    """Return the aligned start and the length of a range around the covered pixels of a row or a column."""
    indices = covered.nonzero()[:, 0].tolist() or [0]
    start = (indices[0] - CROP_MARGIN) // VIEWPORT_ALIGNMENT * VIEWPORT_ALIGNMENT
    return start, -((start - indices[-1] - 1 - CROP_MARGIN) // CROP_MULTIPLE) * CROP_MULTIPLE


def _centre_range(start: int, length: int, new_length: int) -> int:
    """Lengths differ by multiples of `CROP_MULTIPLE`, so the new start is still aligned."""
    return start - (new_length - length) // 2
