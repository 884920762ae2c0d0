"""Metrics of a stylized frame, computed from the source and stylized caches alone: mass, flicker and style distance.

Flicker is the fraction of the change that advection of the previous frame's change does not explain. It is 0 for a
change that follows the flow, and about 1.4 for changes that are uncorrelated between frames.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.domains.particles import ParticleDomain
from vfx_stylize.domains.statistics import TARGET_OPTICAL_DEPTHS, ShotStatistics
from vfx_stylize.domains.volume_upload import sample_companion, upload_density
from vfx_stylize.domains.volumes import VolumeDomain
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.losses.feature_network import MAX_FEATURE_STRIDE, FeatureNetwork
from vfx_stylize.losses.gram import GramLoss
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.losses.objective import build_style_image
from vfx_stylize.methods.views import COVERAGE_THRESHOLD, PIXELS_PER_CELL, upsample_image
from vfx_stylize.preview_renderer import COLOUR_NAMES, PreviewRenderer
from vfx_stylize.render.camera import Viewport
from vfx_stylize.render.renderer import Medium
from vfx_stylize.render.unlit import UnlitRenderer
from vfx_stylize.sources.mesh_source import MeshSource
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.source import FrameSource, Shot
from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style
from vfx_stylize.sources.volume_source import VolumeSource
from vfx_stylize.sources.weights import load_weights
from vfx_stylize.temporal.frame_cache import FrameCache

MIN_RELATIVE_CHANGE = 1e-3
"""A change below this fraction of the image's norm is rounding error, and its flicker is undefined."""
EDITED_ATTRIBUTES = ("pscale", "density", "Cd")
MAX_IMAGE_SIZE = 640
"""In cells. A wider view is rendered at a lower resolution, to bound the feature network's memory."""


def compute_frame_mass(source: FrameSource, index: int) -> float:
    """A mesh may be open, so it has no mass."""
    if isinstance(source, MeshSource):
        return 0.0
    if isinstance(source, ParticleSource):
        return float(source.read_frame(index).compute_sizes()[0].sum(dtype=np.float64))
    return sum(float(piece.values.sum(dtype=np.float64)) * piece.voxel_volume for piece in source.read_density(index))


class VolumeFlickerMetric:
    """Advects the previous source and stylized frames, and compares the two changes in unlit images."""

    def __init__(self, shot: Shot, statistics: ShotStatistics, device: torch.device) -> None:
        domain = VolumeDomain(shot, FrameCache(), device)
        domain.prepare(statistics)
        self.source, self.motion, self.statistics, self.device = domain.source, domain.motion, statistics, device
        # At the lit renderer's extinction an unlit image saturates, and would show changes only at the outline.
        scale = TARGET_OPTICAL_DEPTHS["unlit"] / TARGET_OPTICAL_DEPTHS[shot.settings.render.renderer]
        self.renderer = UnlitRenderer(statistics.extinction * scale)
        self._previous_frame: tuple[int, list[Grid]] | None = None

    def __call__(self, index: int, stylized: FrameSource, stylized_index: int, viewport: Viewport) -> float | None:
        """Call with ascending `index`. Return None unless the previous call was for `index - 1`."""
        assert isinstance(stylized, VolumeSource)
        grids = [self._load_grid(self.source, index), self._load_grid(stylized, stylized_index)]
        previous, self._previous_frame = self._previous_frame, (index, grids)
        if previous is None or previous[0] != index - 1:
            return None
        self.motion.cache.evict_before(index - 1)
        cells, offsets = self.motion.load_frame(index).cells, self.motion.load_offsets(index, -1)
        viewport = viewport.scale_resolution(viewport.pixel_size / cells.cell_size)
        before, after = (self._render_unlit_image(cells, cells.sample_grid(grid), viewport) for grid in grids)
        advected_before, advected_after = (
            self._render_unlit_image(cells, cells.sample_grid(grid, offsets), viewport) for grid in previous[1]
        )
        change = after - before
        if change.norm() <= MIN_RELATIVE_CHANGE * before.norm():
            return None
        return float((change - (advected_after - advected_before)).norm() / change.norm())

    def _load_grid(self, source: VolumeSource, index: int) -> Grid:
        """Return a grid of the density, followed by any colour premultiplied by it."""
        frame = source.read_frame(index)
        field = upload_density(frame, self.statistics.cell_size, 0, self.device)
        values, colour = field.density[:, None], sample_companion(field.cells, frame, COLOUR_NAMES)
        if colour is not None and colour.shape[1] == 3:
            values = torch.cat([values, values * colour.clamp(0, 1)], 1)
        return field.cells.to_grid(values)

    def _render_unlit_image(self, cells: Cells, values: Tensor, viewport: Viewport) -> Tensor:
        colour = values[:, 1:] / values[:, :1].clamp_min(1e-30) if values.shape[1] > 1 else None
        return self.renderer(Medium(cells, values[:, 0], colour), viewport).expand(-1, -1, 3)


class ParticleFlickerMetric:
    """Compares each particle's change with its change in the previous frame, averaged over changed attributes."""

    def __init__(self, shot: Shot, device: torch.device) -> None:
        domain = ParticleDomain(shot, FrameCache(), device)
        self.source, self.correspondences = domain.source, domain.correspondences
        self.attribute_defaults = {"pscale": domain.spacing / 2, "density": 1.0, "Cd": 1.0}
        self._previous_frame: tuple[int, dict[str, NDArray[np.float32]]] | None = None

    def __call__(self, index: int, stylized: FrameSource, stylized_index: int, viewport: Viewport) -> float | None:
        assert isinstance(stylized, ParticleSource)
        frame, result = self.source.read_frame(index), stylized.read_frame(stylized_index)
        points, result_rows = result.points, frame.rows
        if len(points) != len(frame.points):
            return None
        if any(grid.value_type == "ptdataidx32" for grid in result.file.grids):
            # A VDB sorts its points by voxel, so only unique ids say which row is which particle.
            ids, result_ids = frame.points.attributes.get("id"), points.attributes.get("id")
            if ids is None or result_ids is None or len(np.unique(ids)) != len(ids):
                return None
            result_rows = np.argsort(result_ids)[np.argsort(np.argsort(ids))][frame.rows]
        changes = {"P": points.positions[result_rows] - frame.positions}
        for name in (name for name in EDITED_ATTRIBUTES if name in points.attributes):
            values = frame.get_attribute(name)
            source_values = self.attribute_defaults[name] if values is None else values
            changes[name] = points.attributes[name][result_rows] - source_values
        previous, self._previous_frame = self._previous_frame, (index, changes)
        if previous is None or previous[0] != index - 1:
            return None
        self.correspondences.cache.evict_before(index - 1)
        rows = self.correspondences.load_indices(index, -1).cpu().numpy()
        matched = rows >= 0
        pairs = [(changes[name][matched], old[rows[matched]]) for name, old in previous[1].items() if name in changes]
        ratios = [float(np.linalg.norm(new - old) / np.linalg.norm(new)) for new, old in pairs if new.any()]
        return sum(ratios) / len(ratios) if ratios else None


def create_flicker_metric(
    shot: Shot, statistics: ShotStatistics, device: torch.device
) -> VolumeFlickerMetric | ParticleFlickerMetric | None:
    if isinstance(shot.source, MeshSource):
        return None
    if shot.source.has_particles:
        return ParticleFlickerMetric(shot, device)
    return VolumeFlickerMetric(shot, statistics, device)


class StyleMetric:
    """Renders frames as the solver does: at one pixel per cell, and then upsampled."""

    def __init__(self, style: Style, preview_renderer: PreviewRenderer) -> None:
        settings = preview_renderer.shot.settings
        self.style, self.preview_renderer, self.settings = style, preview_renderer, settings.objective
        self.uses_colour = "colour" in settings.fields.attributes
        self.network = FeatureNetwork(load_weights(settings.objective.weights_directory), preview_renderer.device)
        self._cached_loss: tuple[tuple[int, int], GramLoss] | None = None

    def __call__(self, index: int, stylized: FrameSource, stylized_index: int, viewport: Viewport) -> float | None:
        """Return the stylized frame's Gram distance divided by the source's, or None if nothing is visible."""
        source, statistics = self.preview_renderer.source, self.preview_renderer.statistics
        extent, number = max(viewport.row_count, viewport.column_count) * viewport.pixel_size, source.numbers[index]
        size = min(2 * round(extent / statistics.cell_size / 2), MAX_IMAGE_SIZE)
        images = (
            self._render_image(source, index, viewport, size),
            self._render_image(stylized, stylized_index, viewport, size),
        )
        covered = images[0].amax(2) > COVERAGE_THRESHOLD
        if not covered.any() or min(covered.shape) < MAX_FEATURE_STRIDE:
            return None
        crop = _compute_crop_slice(covered.any(1)), _compute_crop_slice(covered.any(0))
        style_width = round(PIXELS_PER_CELL * statistics.style_size_curve.evaluate(number) * size / extent)
        loss = self._get_gram_loss(style_width, round(self.settings.angle.evaluate(number)))
        features = [FeatureImage(image[crop], self.network) for image in images]
        before, after = (float(loss(LossInputs(each, covered[crop].float(), features[0]))) for each in features)
        return after / before if before else None

    def _render_image(self, source: FrameSource, index: int, viewport: Viewport, size: int) -> Tensor:
        image = self.preview_renderer.render_image(source, index, viewport, size)
        pixels = upsample_image(torch.tensor(image, device=self.network.device) / 255)
        return pixels if self.uses_colour else pixels @ pixels.new_tensor([LUMA_WEIGHTS]).T

    def _get_gram_loss(self, width: int, angle: int) -> GramLoss:
        if self._cached_loss is None or self._cached_loss[0] != (width, angle):
            target = build_style_image(self.style, self.settings, self.network, width, angle, self.uses_colour)
            self._cached_loss = (width, angle), GramLoss(*target)
        return self._cached_loss[1]


def _compute_crop_slice(covered: Tensor) -> slice:
    """Return the range of the true values in the 1-D `covered`, padded and aligned to the deepest features."""
    first_block, last_block = (int(index) // MAX_FEATURE_STRIDE for index in covered.nonzero()[[0, -1], 0])
    return slice(max(first_block - 1, 0) * MAX_FEATURE_STRIDE, (last_block + 2) * MAX_FEATURE_STRIDE)
