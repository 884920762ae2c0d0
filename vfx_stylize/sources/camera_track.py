"""A camera's pose and window at any frame, and the selection of cameras by name."""

import bisect
import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from vfx_stylize.errors import SettingsError
from vfx_stylize.fields.affine import compute_mean_scale

MAX_MAGNITUDE = 1e12
"""The upper bound on every camera parameter. Its inverse is the lower bound on sizes."""
Z_UP_FROM_Y_UP = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]], np.float64)


@dataclass(frozen=True, eq=False)
class CameraPose:
    axes: NDArray[np.float64]
    """(3, 3) orthonormal rows: the image's right and up vectors, and the direction toward the camera."""
    position: NDArray[np.float64]
    """(3,) in world space."""
    window: tuple[float, float, float, float]
    """The image's left, right, bottom and top: tangents in perspective, and world units when orthographic."""
    orthographic: bool

    def apply_transform(self, matrix: NDArray[np.float64]) -> CameraPose:
        """Return the pose moved by a (4, 4) `matrix` of rotation, uniform scale and translation."""
        linear = matrix[:3, :3]
        scale = compute_mean_scale(matrix)
        left_vectors, _, right_vectors = np.linalg.svd(linear)
        left, right, bottom, top = (edge * (scale if self.orthographic else 1) for edge in self.window)
        axes = self.axes @ (left_vectors @ right_vectors).T
        return CameraPose(axes, linear @ self.position + matrix[:3, 3], (left, right, bottom, top), self.orthographic)


class CameraTrack:
    def __init__(
        self,
        name: str,
        keys: Mapping[float, CameraPose],
        meters_per_unit: float | None = None,
        *,
        is_rotated_to_y_up: bool = False,
    ) -> None:
        """`keys` maps at least one frame to its pose. All poses have the same projection.

        `meters_per_unit` is the unit that the file states. It is not applied, and only explains a camera that misses.
        `is_rotated_to_y_up` means that the exporter rotated a scene with z up, and not that scene's fluid caches.
        """
        self._is_rotated_to_y_up = is_rotated_to_y_up
        self.name, self.meters_per_unit = name, meters_per_unit
        self.frames = tuple(sorted(keys))
        self._poses = [keys[frame] for frame in self.frames]

    def align_up_axis(self, up_axis: str | None) -> CameraTrack:
        """Return this track for a shot with `up_axis`, which undoes an exporter's rotation if that is z."""
        if not (self._is_rotated_to_y_up and up_axis == "z"):
            return self
        poses = (pose.apply_transform(Z_UP_FROM_Y_UP) for pose in self._poses)
        return CameraTrack(self.name, dict(zip(self.frames, poses, strict=True)), self.meters_per_unit)

    def interpolate_pose(self, frame: float) -> CameraPose:
        """Interpolate linearly between keys, rotating along the shortest arc. Beyond them the pose is constant."""
        later = bisect.bisect_right(self.frames, frame)
        if later in (0, len(self.frames)) or frame == self.frames[later - 1]:
            return self._poses[max(later - 1, 0)]
        first, second = self._poses[later - 1 : later + 1]
        fraction = (frame - self.frames[later - 1]) / (self.frames[later] - self.frames[later - 1])
        rotation = Rotation.from_matrix(second.axes @ first.axes.T).as_rotvec()
        left, right, bottom, top = (a + fraction * (b - a) for a, b in zip(first.window, second.window, strict=True))
        return CameraPose(
            Rotation.from_rotvec(fraction * rotation).as_matrix() @ first.axes,
            first.position + fraction * (second.position - first.position),
            (left, right, bottom, top),
            first.orthographic,
        )


def build_orthonormal_axes(back: ArrayLike, up: ArrayLike) -> NDArray[np.float64] | None:
    """Return axes with `back` as the third row and the second nearest to `up`, or None if the two are parallel."""
    back, up = np.asarray(back, np.float64), np.asarray(up, np.float64)
    right = np.cross(up, back)
    if not np.linalg.norm(right) > 1e-9 * np.linalg.norm(up) * np.linalg.norm(back):
        return None
    right, back = right / np.linalg.norm(right), back / np.linalg.norm(back)
    return np.array([right, np.cross(back, right), back])


def compute_window_bounds(centre: ArrayLike, size: ArrayLike) -> tuple[float, float, float, float]:
    (left, bottom), (right, top) = (np.add(centre, side * np.asarray(size)).tolist() for side in (-0.5, 0.5))
    return left, right, bottom, top


def find_closest_name(name: str, candidates: Collection[str]) -> str:
    return difflib.get_close_matches(name[:200], candidates, n=1, cutoff=0)[0]


def select_camera_names(path: Path, names: list[str], name: str | None) -> list[str]:
    """Return `[name]`, or all `names` if `name` is None."""
    if not names:
        raise SettingsError(path, "it has no camera", "Export the camera again")
    if name is None:
        return names
    if name not in names:
        raise SettingsError(path, f'it has no camera "{name}"', f"Try {path.name}:{find_closest_name(name, names)}")
    return [name]
