"""Rendering one frame of a shot to an 8-bit preview image."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.domains.meshes import MeshProjection
from vfx_stylize.domains.statistics import measure_shot
from vfx_stylize.domains.volume_upload import FireScales, sample_companion, upload_density
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.volume import make_index_cube
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.distance import compute_fill
from vfx_stylize.kernels.project import Projection, project_values
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.lit import LitRenderer
from vfx_stylize.render.path_traced import PathTracedRenderer
from vfx_stylize.render.renderer import Medium, encode_gamma
from vfx_stylize.render.unlit import compute_opacity
from vfx_stylize.sources.mesh_source import MeshSource
from vfx_stylize.sources.particle_source import ParticleFrame, ParticleSource
from vfx_stylize.sources.source import FrameSource, Shot
from vfx_stylize.sources.volume_source import VolumeSource

MARGIN_FRACTION = 0.05
"""The margin around the bounding box, as a fraction of its longest side."""
COLOUR_NAMES = ("cd",)
MARCHED_PIXELS_PER_CELL = 2
"""The resolution at which surfaces and shadows are ray marched."""
TRACED_CELLS_PER_PIXEL = 2
"""The path tracer averages voxels only beyond this resolution, since averaging fills grooves."""
MESH_SHELL_CELLS = 3

type Pixels = NDArray[np.uint8]
"""(H, W, 3)."""


class PreviewRenderer:
    """Renders a source, and any stylized version of it, with the source's framing, lighting and scales."""

    def __init__(self, shot: Shot, device: torch.device) -> None:
        self.shot, self.settings, source = shot, shot.settings.render, shot.source
        statistics = measure_shot(shot, device)
        if statistics is None:
            raise CacheError(
                source.path, "it has no density to render", "Pick other frames with --frames, or another --grid"
            )
        self.source, self.statistics, self.device = source, statistics, device
        self.renderer, self.bounding_points = statistics.create_renderer(self.settings), self._compute_bounding_points()
        self.fire_scales = None
        if isinstance(source, VolumeSource) and self.settings.renderer == "fire":
            self.fire_scales = FireScales.measure(source, statistics, device)

    def get_viewport(self, index: int) -> Viewport:
        """Return the view of a camera file's first camera, or else one fixed viewport around the whole shot."""
        statistics = self.statistics
        if not self.settings.camera_tracks:
            return Viewport.from_points(
                self.bounding_points, statistics.camera, statistics.voxel_size, max_pixels=math.inf
            )
        medium = self._load_medium(self.source, index, statistics.cell_size)
        camera = statistics.rig.get_cameras(self.source.numbers[index], DensityField(medium.cells, medium.density))[0]
        return Viewport.from_camera_window(camera, statistics.voxel_size)

    def get_turntable_viewports(self, count: int) -> list[Viewport]:
        """Return `count` viewports of equal size on a full orbit about the up axis."""
        statistics = self.statistics
        up = np.eye(3)["xyz".index(self.settings.up)]
        start = replace(
            statistics.camera, target=(self.bounding_points.min(axis=0) + self.bounding_points.max(axis=0)) / 2
        )
        cameras: list[Camera] = [start.rotate_about_axis(up, 360 * step / count) for step in range(count)]
        viewports = [
            Viewport.from_points(self.bounding_points, camera, statistics.voxel_size, max_pixels=math.inf)
            for camera in cameras
        ]
        left, top = min(viewport.left for viewport in viewports), min(viewport.top for viewport in viewports)
        columns = max(viewport.left + viewport.column_count for viewport in viewports) - left
        rows = max(viewport.top + viewport.row_count for viewport in viewports) - top
        return [
            replace(viewport, left=left, top=top, column_count=int(columns), row_count=int(rows))
            for viewport in viewports
        ]

    def orient_default_light(self, camera: Camera) -> None:
        """Light later images from above the left of `camera`. Given lights stay fixed in the world."""
        self.renderer = replace(self.statistics, camera=camera).create_renderer(self.settings)

    def render_image(
        self, source: FrameSource, index: int, viewport: Viewport, size: int, *, is_final: bool = False
    ) -> Pixels:
        """The longer side has `size` pixels. Both sides are even, as video codecs require.

        With `is_final`, lit smoke is path-traced. The other renderers have no scattering to approximate.
        """
        zoom = size / max(viewport.row_count, viewport.column_count)
        # A camera's window keeps its aspect ratio as the focus moves; the viewport's rounded size does not.
        sides: tuple[float, float] = (viewport.row_count, viewport.column_count)
        if window := viewport.camera.window:
            sides = (window[3] - window[2], window[1] - window[0])
        shape = [max(2, round(side * size / max(sides) / 2) * 2) for side in sides]
        if isinstance(source, ParticleSource) and self.settings.renderer == "unlit":
            pixels = self._render_points(source.read_frame(index), viewport.scale_resolution(zoom))
        else:
            renderer, cell_size = self.renderer, viewport.pixel_size / zoom
            if is_final and isinstance(renderer, LitRenderer):
                renderer, cell_size = PathTracedRenderer(renderer), cell_size / TRACED_CELLS_PER_PIXEL
            medium = self._load_medium(source, index, cell_size)
            is_projection = self.settings.renderer == "unlit" and medium.colour is None
            max_zoom = viewport.pixel_size / medium.cells.cell_size * (1 if is_projection else MARCHED_PIXELS_PER_CELL)
            pixels = renderer(medium, viewport.scale_resolution(min(zoom, max_zoom)))
        pixels = F.interpolate(pixels.movedim(2, 0)[None], shape, mode="bicubic", antialias=True)[0].movedim(0, 2)
        return (pixels.clamp(0, 1) * 255).round().byte().expand(-1, -1, 3).cpu().numpy()

    def _load_medium(self, source: FrameSource, index: int, cell_size: float) -> Medium:
        if isinstance(source, ParticleSource):
            frame = source.read_frame(index)
            particles = frame.upload_particles(max(cell_size, self.statistics.voxel_size), 0, self.device)
            if (colours := self._upload_colours(frame)) is None:
                return Medium(particles.cells, particles.density_field.density)
            splats = particles.splat_density_and_colour(
                particles.masses, particles.positions, colours[particles.source_indices]
            )
            return Medium(particles.cells, *splats)
        if isinstance(source, MeshSource):
            cell_size = max(cell_size, self.statistics.voxel_size)
            band = MeshProjection.from_mesh(source.read_frame(index), cell_size, MESH_SHELL_CELLS, self.device).band
            return Medium(band.cells, compute_fill(band.distances))
        assert isinstance(source, VolumeSource)
        grids = source.read_frame(index)
        field = upload_density(grids, cell_size, 1, self.device)
        colour = sample_companion(field.cells, grids, COLOUR_NAMES)
        colour = None if colour is None or colour.shape[1] != 3 else colour.clamp(0, 1)
        fire_fields = self.fire_scales.sample_fields(field.cells, grids) if self.fire_scales else (None, None)
        return Medium(field.cells, field.density, colour, *fire_fields)

    def _render_points(self, frame: ParticleFrame, viewport: Viewport) -> Tensor:
        """Project the particles directly onto the image, each as a dot of the median radius."""
        statistics = frame.source.get_statistics()
        radius, origin = statistics.radius or statistics.spacing / 2, viewport.camera.target
        world_from_index = np.vstack([np.column_stack([np.eye(3) * radius, origin]), [0, 0, 0, 1]])
        projection = Projection(
            viewport.compute_pixel_from_world() @ world_from_index, viewport.row_count, viewport.column_count
        )
        positions, volumes = (
            torch.tensor(array, dtype=torch.float32, device=self.device)
            for array in ((frame.positions - origin) / radius, frame.compute_sizes()[0] / viewport.pixel_size**2)
        )
        columns = project_values(volumes, positions, projection)[..., None]
        opacity, colours = compute_opacity(columns, self.statistics.extinction), self._upload_colours(frame)
        if colours is None:
            return opacity
        sums = torch.stack([project_values(volumes * channel, positions, projection) for channel in colours.T], 2)
        return opacity * encode_gamma(sums / columns.clamp_min(1e-30))

    def _upload_colours(self, frame: ParticleFrame) -> Tensor | None:
        colours = frame.get_attribute("Cd")
        if colours is None or colours.shape[1:] < (3,):
            return None
        return torch.tensor(np.nan_to_num(colours[:, :3]).clip(0, 1), dtype=torch.float32, device=self.device)

    def _compute_bounding_points(self) -> NDArray[np.float64]:
        """Return points that bound every frame, with a margin."""
        source, measured_points = self.source, self.statistics.bounding_points
        frames = map(source.read_frame, range(len(source))) if isinstance(source, VolumeSource) else ()
        boxes = [
            frame.file.grids[index].world_box
            for frame in frames
            for index in frame.selection.density
            if frame.file.grids[index].voxel_count != 0
        ]
        points = [np.array(box)[make_index_cube(0, 1), (0, 1, 2)] for box in boxes if box]
        corners = np.concatenate(points if boxes and all(boxes) else [*points, measured_points])
        # A file's bounding box includes outlier voxels, which the statistics exclude.
        max_excess = np.ptp(measured_points, axis=0).max() / 2
        corners = corners.clip(measured_points.min(axis=0) - max_excess, measured_points.max(axis=0) + max_excess)
        longest = float(np.ptp(corners, axis=0).max())
        offsets = (2 * make_index_cube(0, 1) - 1) * MARGIN_FRACTION * longest
        return np.asarray((corners[:, None] + offsets).reshape(-1, 3))
