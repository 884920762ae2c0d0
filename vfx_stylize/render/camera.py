"""Cameras, the viewports that renderers fill, and the rigs that give each frame its cameras."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.project import NEAR_CLIP

if TYPE_CHECKING:
    from vfx_stylize.sources.camera_track import CameraPose, CameraTrack

GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
FRONT_AXES = {"y": np.eye(3), "z": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])}
"""The front camera's axes for each up axis: from +z with y up, or from -y with z up."""


@dataclass(frozen=True, eq=False)
class Camera:
    axes: NDArray[np.float64] = field(default_factory=lambda: np.eye(3))
    """(3, 3) whose rows are the image's right, its up, and the direction toward the camera, in the world."""
    target: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))
    """The point in the world that the camera looks at. It lies in the plane of focus."""
    distance: float = math.inf
    """From the camera to the target in world units; infinite for an orthographic camera."""
    window: tuple[float, float, float, float] | None = None
    """Left, right, bottom and top of what it sees, in the plane of focus. None sees everything."""
    pivot: NDArray[np.float64] | None = None
    """The point that it orbits, where that is not the target."""

    @classmethod
    def from_up_axis(cls, up: Literal["y", "z"]) -> Self:
        return cls(FRONT_AXES[up])

    def rotate_yaw_pitch(self, yaw: float, pitch: float) -> Self:
        """Orbit the target by `yaw` degrees to the right, then by `pitch` degrees upward."""
        cy, sy, cp, sp = (round(f(math.radians(a)), 15) for a in (yaw, pitch) for f in (math.cos, math.sin))
        rotation = np.array([[1, 0, 0], [0, cp, -sp], [0, sp, cp]]) @ np.array([[cy, 0, -sy], [0, 1, 0], [sy, 0, cy]])
        axes, pivot = rotation @ self.axes, self.target if self.pivot is None else self.pivot
        return replace(self, axes=axes, target=pivot + axes.T @ self.axes @ (self.target - pivot))

    def rotate_about_axis(self, axis: NDArray[np.float64], degrees: float) -> Self:
        """Orbit to the right about a unit axis in the world through the target."""
        cross, angle = np.cross(np.eye(3), axis), math.radians(degrees)
        rotation = np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
        return replace(self, axes=self.axes @ rotation.T)

    def snap_to_lattice(self, world_from_index: NDArray[np.float64]) -> Self:
        """Translate an orthographic camera so that pixels are centred on voxels, which blurs least."""
        if math.isfinite(self.distance):
            return self
        x, y, _ = (self.axes @ (self.target - world_from_index[:3, 3])).tolist()
        window = self.window and (self.window[0] + x, self.window[1] + x, self.window[2] + y, self.window[3] + y)
        return replace(self, target=world_from_index[:3, 3], window=window)

    def compute_projection_matrix(self) -> NDArray[np.float64]:
        """(3, 4) giving (right * w, up * w, w): world units in the plane of focus, and depth over distance."""
        matrix = np.hstack([self.axes, -self.axes @ self.target[:, None]])
        matrix[2] = (0, 0, 0, 1) - matrix[2] / self.distance
        return matrix


def sample_cone_angles(count: int, half_angle: float, rng: np.random.Generator) -> list[tuple[float, float]]:
    """(yaw, pitch) in degrees, spread evenly over a cone, each far from those just before it."""
    start, offset = rng.uniform(0, math.tau), rng.random()
    views = []
    for index in range(count):
        # Equal areas of the sphere get equal numbers of views. Views at one height alone would grow horizontal plates.
        polar = 2 * math.asin(math.sin(math.radians(half_angle) / 2) * math.sqrt((offset + index * math.sqrt(2)) % 1))
        azimuth = start + index * GOLDEN_ANGLE
        right, up = math.sin(polar) * math.cos(azimuth), math.sin(polar) * math.sin(azimuth)
        views.append((math.degrees(math.atan2(right, math.cos(polar))), math.degrees(math.asin(up))))
    return views


MAX_PIXELS = 1 << 24
VIEWPORT_ALIGNMENT = 4
"""Viewports start and end on multiples of this, so the feature network's pooling does not shift with the bounds."""


@dataclass(frozen=True)
class Viewport:
    """A rectangle of pixels in a camera's plane of focus. Pixel (0, 0) is centred on the camera's target."""

    camera: Camera
    pixel_size: float
    """In world units."""
    left: float
    top: float
    """Rows count downward."""
    column_count: int
    row_count: int

    @classmethod
    def from_points(
        cls, points_world: NDArray[np.float64], camera: Camera, pixel_size: float, max_pixels: float = MAX_PIXELS
    ) -> Self:
        """The smallest aligned viewport that shows those of (P, 3) points that the camera sees."""
        matrix = camera.compute_projection_matrix()
        x, y, w = (points_world @ matrix[:, :3].T + matrix[:, 3]).T
        projected = (
            np.stack([x, -y])[:, w > NEAR_CLIP] / (w[w > NEAR_CLIP] * pixel_size)
            if (w > NEAR_CLIP).any()
            else [[0], [0]]
        )
        if camera.window:
            left, right, bottom, top = np.array(camera.window) / pixel_size
            edges = np.array([[left, right], [-top, -bottom]])
            # Points on both sides of the camera can fill any part of its image.
            straddles_camera = (w > NEAR_CLIP).any() and not (w > NEAR_CLIP).all()
            projected = edges if straddles_camera else np.clip(projected, edges[:, :1], edges[:, 1:])
        # Counted upward, as voxels are, the bottom row is the aligned one.
        offset = np.array([0, 1])
        low = np.floor((np.min(projected, axis=1) - offset) / VIEWPORT_ALIGNMENT) * VIEWPORT_ALIGNMENT + offset
        columns, rows = (
            np.floor((np.max(projected, axis=1) + 1 - low) / VIEWPORT_ALIGNMENT + 1) * VIEWPORT_ALIGNMENT
        ).tolist()
        check_viewport_size(int(columns), int(rows), max_pixels)
        return cls(camera, pixel_size, int(low[0]), int(low[1]), int(columns), int(rows))

    @classmethod
    def from_camera_window(cls, camera: Camera, pixel_size: float) -> Self:
        """All that a camera with a window sees, in pixels of about this size."""
        assert camera.window
        left, right, bottom, top = camera.window
        columns = max(round((right - left) / pixel_size), 256)
        size = (right - left) / columns
        return cls(camera, size, left / size + 0.5, -top / size + 0.5, columns, max(round((top - bottom) / size), 1))

    def scale_resolution(self, factor: float) -> Self:
        """The same rectangle in about `factor` times as many pixels across."""
        columns, rows = max(1, round(self.column_count * factor)), max(1, round(self.row_count * factor))
        left, top = ((start - 0.5) * factor + 0.5 for start in (self.left, self.top))
        return replace(
            self, pixel_size=self.pixel_size / factor, left=left, top=top, column_count=columns, row_count=rows
        )

    def compute_pixel_from_world(self) -> NDArray[np.float64]:
        scale = 1 / self.pixel_size
        pixel_from_plane: NDArray[np.float64] = np.array([[scale, 0, -self.left], [0, -scale, -self.top], [0, 0, 1]])
        return np.asarray(pixel_from_plane @ self.camera.compute_projection_matrix())


def check_viewport_size(columns: int, rows: int, max_pixels: float) -> None:
    if columns * rows > max_pixels:
        cause = f"the smoke spans {columns:,} by {rows:,} cells from the camera, over {max_pixels:,} in all"
        raise SettingsError("style_size", cause, "Raise --style-size, or lower --detail")


FOCUS_SAMPLE_COUNT = 20_000
OFFSCREEN_WEIGHT = 1e-3
"""The weight of smoke off screen, which then decides the focus only when there is none on screen."""
MIN_FOCUS_DISTANCE = 16
"""In cells."""
SAME_VIEWPOINT_DEGREES = 15
"""Cameras that look within this many degrees of each other, as a stereo pair does, share one look."""


class CameraRig(Protocol):
    @property
    def viewpoint_count(self) -> int: ...
    def get_cameras(self, frame_number: int, field: DensityField) -> Sequence[Camera]: ...


@dataclass(frozen=True)
class FixedRig:
    camera: Camera
    viewpoint_count = 1

    def get_cameras(self, frame_number: int, field: DensityField) -> Sequence[Camera]:
        return [self.camera.snap_to_lattice(field.cells.world_from_voxel)]


@dataclass(frozen=True)
class TrackedRig:
    """Each camera is focused on the smoke that it sees. A pixel is one cell wide there, so motifs keep their size."""

    tracks: Sequence[CameraTrack]
    first_frame: int

    @property
    def viewpoint_count(self) -> int:
        axes = np.array([track.interpolate_pose(self.first_frame).axes[2] for track in self.tracks])
        is_similar = axes @ axes.T > math.cos(math.radians(SAME_VIEWPOINT_DEGREES))
        return int((~np.tril(is_similar, -1).any(axis=1)).sum())

    def get_cameras(self, frame_number: int, field: DensityField) -> Sequence[Camera]:
        return [
            _focus_camera(track.interpolate_pose(frame_number), field).snap_to_lattice(field.cells.world_from_voxel)
            for track in self.tracks
        ]


def _focus_camera(pose: CameraPose, field: DensityField) -> Camera:
    cells, subset = field.cells, slice(None, None, 1 + len(field.cells) // FOCUS_SAMPLE_COUNT)
    positions, masses = (values[subset].to("cpu", torch.float64).numpy() for values in (cells.positions, field.density))
    points = positions @ cells.world_from_index[:3, :3].T + cells.world_from_index[:3, 3]
    right, up, back = ((points - pose.position) @ pose.axes.T).T
    left_edge, right_edge, bottom, top = np.array(pose.window)[:, None] * (1 if pose.orthographic else -back)
    weights = masses * np.where(
        (left_edge < right) & (right < right_edge) & (bottom < up) & (up < top), 1, OFFSCREEN_WEIGHT
    )
    centre = np.average(points, 0, weights) if weights.any() else pose.position
    depth = max(float((pose.position - centre) @ pose.axes[2]), MIN_FOCUS_DISTANCE * cells.cell_size)
    a, b, c, d = np.array(pose.window) * (1 if pose.orthographic else depth)
    target = pose.position - depth * pose.axes[2]
    return Camera(pose.axes, target, math.inf if pose.orthographic else depth, (a, b, c, d), centre)
