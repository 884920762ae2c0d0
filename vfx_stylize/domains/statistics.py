"""Defaults measured from the data. They are constant over the shot, so nothing jumps when the bounds change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from vfx_stylize.errors import CacheError, SettingsError
from vfx_stylize.fields.volume import BRICK_SIZE, Volume, compute_inlier_corners
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.notation import Curve
from vfx_stylize.render.camera import Camera, CameraRig, FixedRig, TrackedRig, Viewport
from vfx_stylize.render.factory import create_renderer
from vfx_stylize.render.renderer import Renderer
from vfx_stylize.render.unlit import compute_column_density
from vfx_stylize.resolved_settings import RenderSettings
from vfx_stylize.sources.measured_frames import select_measured_frames
from vfx_stylize.sources.model_file import STYLE_WIDTH_CELLS
from vfx_stylize.sources.source import FrameSource, Shot

if TYPE_CHECKING:
    from vfx_stylize.methods.network_layers import NetworkSpace

DENSITY_FRAME_COUNT = 3
MEASUREMENT_CELL_COUNT = 150_000
MAX_DIAGONAL_CELLS = 900
"""By default the cell size grows until the shot's diagonal is at most this many cells."""
MAX_STYLE_SIZE_GROWTH = 6
"""The maximum factor by which `MAX_DIAGONAL_CELLS` may enlarge the default style size."""
MIN_OPTICAL_DEPTH = 0.05
TARGET_OPTICAL_DEPTHS = {"unlit": 1.3, "lit": 8.0, "fire": 1.3, "liquid": 40.0}
"""The optical depth at the 90th percentile of the image under the default extinction, for each renderer."""
MAX_THICKNESS_RATIO = 3.0
"""The solver sees each frame as at most this many times thinner or thicker than the shot."""
MAX_DENSITY_SCALE = 1e20
STYLE_SIZE_FACTOR = 1.2
"""The default style size, relative to the square root of the largest silhouette's area."""
MIN_DEFAULT_STYLE_VOXELS = 96
MIN_DECAL_SILHOUETTE, MIN_DECAL_STYLE_VOXELS = 0.5, 64
"""Decals need a silhouette of this fraction of the style size. Lit smoke's default shrinks to fit, to a minimum."""
MIN_STYLE_VOXELS = 8
MAX_STYLE_SIZE_RATIO = 20
"""The maximum style size, relative to the default."""


@dataclass(frozen=True, kw_only=True)
class ShotStatistics:
    camera: Camera
    """The main camera. For a camera file, only its orientation at the first frame."""
    rig: CameraRig
    extinction: float
    peak_density: float
    """The maximum density, excluding outliers."""
    style_size: float
    """If animated, the geometric mean of its minimum and maximum."""
    style_size_curve: Curve
    voxel_size: float
    cell_size: float
    """The solver's cell size: for volumes, an integer multiple of the output's voxel size."""
    frame_indices: tuple[int, ...]
    """The frames that were measured. None of them is empty."""
    bounding_points: np.ndarray
    """(P, 3) world points that bound the density of those frames."""
    largest_index: int
    """The measured frame with the largest silhouette."""
    silhouette_size: float
    """The square root of that silhouette's area."""
    thickness_range: tuple[float, float]
    """The range of column density, at the 90th percentile, in which a frame shows the style under `extinction`."""
    density_scales: dict[int, float]
    """`compute_density_scale` of each measured frame."""

    def compute_density_scale(self, field: DensityField) -> float:
        """Return the factor on a frame's density that brings a flash or a wisp into `thickness_range`, or else 1.

        An edit does not depend on the density's unit, so one that is solved on the scaled density fits the frame.
        """
        if self.thickness_range == (0, math.inf) or not field.density.any():
            return 1.0
        columns, _ = _project_field(field, replace(self.camera, distance=math.inf))
        return _compute_density_scale(columns, self.thickness_range)

    def create_renderer(self, settings: RenderSettings) -> Renderer:
        return create_renderer(settings, self.camera, self.extinction, self.peak_density)


def measure_network_space(source: FrameSource, statistics: ShotStatistics) -> NetworkSpace:
    """The typical density is the mass-weighted mean. It is constant over the shot, so the look does not pulse."""
    from vfx_stylize.methods.network_layers import NetworkSpace

    mass = moment = 0.0
    spaced_indices = statistics.frame_indices[:: -math.ceil(len(statistics.frame_indices) / DENSITY_FRAME_COUNT)]
    for index in dict.fromkeys([*spaced_indices, statistics.largest_index]):
        for volume in source.read_density(index):
            values, scale = volume.values[volume.active], statistics.density_scales[index]
            mass += float(values.sum(dtype=np.float64)) * volume.voxel_volume * scale
            moment += float(np.square(values, dtype=np.float64).sum()) * volume.voxel_volume * scale**2
    return NetworkSpace(statistics.camera.axes, statistics.style_size / STYLE_WIDTH_CELLS, moment / mass)


def measure_shot(shot: Shot, device: torch.device, indices: Sequence[int] | None = None) -> ShotStatistics | None:
    """Measure the frames `indices`, by default those of `select_measured_frames`. Return None if all are empty."""
    source, settings, overrides = shot.source, shot.settings.render, shot.settings.overrides
    fields, voxel_size, lattice = {}, 0.0, np.eye(4)
    for index in select_measured_frames(source) if indices is None else indices:
        if not (pieces := [piece for piece in source.read_density(index) if piece.values[piece.active].any()]):
            continue
        frame_voxel_size = max(piece.voxel_volume for piece in pieces) ** (1 / 3)
        lattice = pieces[0].world_from_index
        occupied_volume = sum(piece.active.sum() * piece.voxel_volume for piece in pieces)
        cell_size = max(
            (occupied_volume / MEASUREMENT_CELL_COUNT) ** (1 / 3), _compute_diagonal(pieces) / MAX_DIAGONAL_CELLS
        )
        fields[index] = DensityField.from_volumes(pieces, cell_size, 0, device)
        voxel_size = max(voxel_size, frame_voxel_size)
    if not fields:
        return None
    corners = np.concatenate([field.bounding_points for field in fields.values()])
    low, high = corners.min(axis=0), corners.max(axis=0)
    radius = float(np.linalg.norm(high - low)) / 2
    distance = radius / math.sin(math.radians(settings.fov) / 2) if settings.fov else math.inf
    camera = replace(Camera.from_up_axis(settings.up), target=(low + high) / 2, distance=distance)
    camera = camera.rotate_yaw_pitch(*settings.view_angles).snap_to_lattice(lattice)
    rig: CameraRig = FixedRig(camera)
    if settings.camera_tracks:
        rig = TrackedRig(settings.camera_tracks, source.numbers[0])
        pose = settings.camera_tracks[0].interpolate_pose(source.numbers[0])
        camera = replace(camera, axes=pose.axes, distance=math.inf)

    projections = {index: _project_field(field, camera) for index, field in fields.items()}
    areas = {index: len(columns) * pixel_area for index, (columns, pixel_area) in projections.items()}
    column_density, area = _pool_column_densities(list(projections.values())), max(areas.values())
    max_diagonal = max(float(np.linalg.norm(np.ptp(field.bounding_points, axis=0))) for field in fields.values())
    curve, optical_depth = overrides.style_size, TARGET_OPTICAL_DEPTHS[settings.renderer]
    requested_sizes = curve.values if curve else [None]
    sizes = [_resolve_style_size(shot, size, area, max_diagonal, voxel_size) for size in requested_sizes]
    style_size = math.sqrt(min(sizes) * max(sizes)) if curve else sizes[0]
    output_voxel_size = voxel_size / source.fields.upres
    factor = max(1.0, style_size / shot.settings.solver.detail / voxel_size)
    if overrides.extinction and overrides.extinction * column_density < MIN_OPTICAL_DEPTH:
        cause = f"at {overrides.extinction:g} the smoke of {source.path} is too faint to see"
        raise SettingsError("extinction", cause, f"Try {optical_depth / column_density:.3g}")
    extinction = overrides.extinction or optical_depth / column_density
    thinner, thicker = sorted([column_density, optical_depth / extinction])
    thickness_range = thinner / MAX_THICKNESS_RATIO, thicker * MAX_THICKNESS_RATIO
    if settings.renderer == "liquid":  # Its density is a fill fraction, which has no free unit.
        thickness_range = 0, math.inf
    scales = {index: _compute_density_scale(columns, thickness_range) for index, (columns, _) in projections.items()}
    return ShotStatistics(
        camera=camera,
        rig=rig,
        extinction=extinction,
        peak_density=max(
            scales[index] * float(np.quantile(field.density[field.density > 0].cpu().numpy(), 0.995))
            for index, field in fields.items()
        ),
        style_size=style_size,
        style_size_curve=curve or Curve.from_constant(style_size),
        voxel_size=voxel_size,
        cell_size=output_voxel_size * (factor if source.has_particles else round(factor)),
        frame_indices=tuple(fields),
        bounding_points=corners,
        largest_index=max(areas, key=lambda index: (areas[index], index)),
        silhouette_size=math.sqrt(area),
        thickness_range=thickness_range,
        density_scales=scales,
    )


def _resolve_style_size(shot: Shot, size: float | None, area: float, max_diagonal: float, voxel_size: float) -> float:
    source = shot.source
    silhouette_size = max(STYLE_SIZE_FACTOR * math.sqrt(area), MIN_DEFAULT_STYLE_VOXELS * voxel_size)
    decal_size = 0.99 * math.sqrt(area) / MIN_DECAL_SILHOUETTE  # So that the printed, rounded size fits too.
    if (
        shot.settings.render.renderer == "lit"
        and not source.has_particles
        and decal_size >= MIN_DECAL_STYLE_VOXELS * voxel_size
    ):
        silhouette_size = min(silhouette_size, decal_size)
    default = max(silhouette_size, max_diagonal / MAX_DIAGONAL_CELLS * shot.settings.solver.detail)
    if size is None and default > MAX_STYLE_SIZE_GROWTH * silhouette_size:
        cause = f"it has small components up to {max_diagonal / voxel_size:,.0f} voxels apart, too far for one picture"
        raise CacheError(source.path, cause, "Stylize each component from a separate cache")
    if size and size < MIN_STYLE_VOXELS * voxel_size:
        cause = f"{size:g} world units is under {MIN_STYLE_VOXELS} voxels of {source.path}, too few to resolve a style"
        raise SettingsError("style_size", cause, f"Try {default:.3g}")
    if size and size > MAX_STYLE_SIZE_RATIO * default:
        cause = f"{size:g} world units is over {MAX_STYLE_SIZE_RATIO} times the default for {source.path}"
        raise SettingsError("style_size", cause, f"Try {default:.3g}")
    return size or default


def _compute_diagonal(pieces: list[Volume]) -> float:
    corners = [
        compute_inlier_corners(
            piece.origins // np.int64(BRICK_SIZE), piece.values.sum(axis=(1, 2, 3)), piece.world_from_index
        )
        for piece in pieces
    ]
    return float(np.linalg.norm(np.ptp(np.concatenate(corners), axis=0)))


def _project_field(field: DensityField, camera: Camera) -> tuple[np.ndarray, float]:
    """Return the column density of each pixel in the silhouette, and a pixel's area."""
    viewport = Viewport.from_points(field.bounding_points, camera, field.cells.cell_size)
    columns = compute_column_density(field.density, field.cells, viewport).cpu().numpy()
    columns = columns[columns > 0]
    return columns[columns > 0.02 * np.quantile(columns, 0.98)] if len(columns) else columns, viewport.pixel_size**2


def _pool_column_densities(projections: Sequence[tuple[np.ndarray, float]]) -> float:
    """Return the 90th percentile by area."""
    values = np.concatenate([columns for columns, _ in projections])
    weights = np.concatenate([np.full(len(columns), pixel_area) for columns, pixel_area in projections])
    return float(np.quantile(values, 0.9, weights=weights, method="inverted_cdf"))


def _compute_density_scale(columns: np.ndarray, thickness_range: tuple[float, float]) -> float:
    if not len(columns):
        return 1.0
    thickness = float(np.quantile(columns, 0.9))
    return min(min(max(thickness, thickness_range[0]), thickness_range[1]) / thickness, MAX_DENSITY_SCALE)
