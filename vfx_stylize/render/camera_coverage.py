"""How much of the smoke a shot's cameras see, and why a camera misses it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.errors import SettingsError

if TYPE_CHECKING:
    from vfx_stylize.sources.camera_track import CameraTrack

MAX_FRAME_COUNT, MAX_POINT_COUNT = 64, 1000
MIN_MISSED_FRACTION = 0.1
"""The fraction of the mass out of frame from which there is a notice."""
MIN_MISSED_FRACTION_FOR_UNITS = 0.8
MIN_IMAGE_FRACTION = 0.01
"""Smoke that never spans this much of the image, about 20 pixels of HD, shows no style."""
MIN_FRAMED_IMAGE_FRACTION = 0.05
"""Smoke that spans less is small, and a stated unit that would frame it is taken as the cause."""
MIN_FRAMED_MASS_FRACTION = 0.5
UNIT_SCALES = (0.01, 100.0, 0.1, 10.0, 0.001, 1000.0)
Z_UP_FROM_Y_UP = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])

type Sample = tuple[float, NDArray[np.floating[Any]], NDArray[np.floating[Any]]]
"""A frame number, (P, 3) world points, and their (P,) masses."""


@dataclass(frozen=True, eq=False)
class _Coverage:
    """Every frame has the same weight, so that a faint wisp counts as much as an explosion."""

    is_visible: NDArray[np.bool_]
    """(frames, points), where the points of a frame have equal masses."""
    behind_fraction: float
    image_fraction: float
    """The largest fraction of the image's width or height that the visible smoke spans in any frame."""

    @property
    def is_framed(self) -> bool:
        mass_fraction = float(self.is_visible.mean())
        return mass_fraction >= MIN_FRAMED_MASS_FRACTION and self.image_fraction >= MIN_FRAMED_IMAGE_FRACTION


def check_camera_coverage(
    tracks: Sequence[CameraTrack], samples: Iterable[Sample], notify: Callable[[str], None]
) -> None:
    """Raise `SettingsError` if no camera sees the smoke. Call `notify` if much of it is out of every camera's frame."""
    frames = _resample_frames(samples)
    if not frames or not tracks:
        return
    visible_masks, failures = [], []
    for track in tracks:
        coverage = _measure_coverage(track, frames, np.eye(4))
        if failure := _diagnose_failure(track, frames, coverage):
            failures.append((f'"{track.name}" {failure[0]}', failure[1]))
        else:
            visible_masks.append(coverage.is_visible)
    if not visible_masks:
        raise SettingsError("camera", *failures[0])
    for cause, _ in failures:
        notify(f"The camera {cause}")
    missed = 1 - np.any(visible_masks, axis=0).mean(axis=1)
    if missed.mean() >= MIN_MISSED_FRACTION or missed.max() >= MIN_FRAMED_MASS_FRACTION:
        worst = f" ({missed.max():.0%} at frame {list(frames)[missed.argmax()]:g})" if np.ptp(missed) >= 0.05 else ""
        scale = _find_framing_scale(tracks[0], frames) if missed.mean() >= MIN_MISSED_FRACTION_FOR_UNITS else None
        units = f", and {_describe_scale(scale)}" if scale else ""
        notify(
            f"{missed.mean():.0%} of the smoke{worst} is out of frame{units}. "
            "To style it, place the cache with --transform or --scene, or widen the camera"
        )


def _resample_frames(samples: Iterable[Sample]) -> dict[float, NDArray[np.float64]]:
    """Return `MAX_POINT_COUNT` points of equal mass for each of at most `MAX_FRAME_COUNT` non-empty frames."""
    frames: dict[float, NDArray[np.float64]] = {}
    stride = 1
    # Evenly spaced quantiles would alias with a grid's rows.
    quantiles = (np.arange(MAX_POINT_COUNT) + np.random.default_rng(0).random(MAX_POINT_COUNT)) / MAX_POINT_COUNT
    for index, (number, points, masses) in enumerate(sample for sample in samples if (sample[2] > 0).any()):
        if len(frames) == MAX_FRAME_COUNT and index % stride == 0:
            frames, stride = dict(list(frames.items())[::2]), 2 * stride
        if index % stride == 0:
            cumulative = np.cumsum(np.where(masses > 0, masses, 0), dtype=np.float64)
            frames[number] = points[np.searchsorted(cumulative, quantiles * cumulative[-1])].astype(np.float64)
    return frames


def _measure_coverage(
    track: CameraTrack, frames: dict[float, NDArray[np.float64]], camera_transform: NDArray[np.float64]
) -> _Coverage:
    visible_masks, behind_masks, image_fraction = [], [], 0.0
    for number, points in frames.items():
        pose = track.interpolate_pose(number).apply_transform(camera_transform)
        right, up, back = ((points - pose.position) @ pose.axes.T).T
        # An orthographic camera has no near plane.
        depth = np.ones_like(back) if pose.orthographic else -back
        low, high = np.reshape(pose.window, (2, 2)).T
        uv = (np.column_stack([right, up]) / np.where(depth > 0, depth, np.nan)[:, None] - low) / (high - low)
        is_visible = ((uv >= 0) & (uv <= 1)).all(axis=1)
        if is_visible.any():
            # Smoke that the frame cuts is not small, however little of it shows.
            extent = np.ptp(uv[depth > 0], axis=0).max()
            image_fraction = max(image_fraction, float(extent) if extent > 0 else MIN_FRAMED_IMAGE_FRACTION)
        visible_masks.append(is_visible)
        behind_masks.append(depth <= 0)
    return _Coverage(np.array(visible_masks), float(np.mean(behind_masks)), image_fraction)


def _find_framing_scale(
    track: CameraTrack, frames: dict[float, NDArray[np.float64]], scales: Sequence[float] = UNIT_SCALES
) -> float | None:
    """Return the first of `scales` at which the camera would frame the smoke."""
    return next((s for s in scales if _measure_coverage(track, frames, np.diag([s, s, s, 1])).is_framed), None)


def _describe_scale(camera_scale: float) -> str:
    return f"the units may differ (the cache would be in frame if scaled by {1 / camera_scale:g})"


def _diagnose_failure(
    track: CameraTrack, frames: dict[float, NDArray[np.float64]], coverage: _Coverage
) -> tuple[str, str] | None:
    """Return the cause and the remedy if the camera sees no smoke, or too small an image of it."""
    if coverage.image_fraction >= MIN_FRAMED_IMAGE_FRACTION:
        return None
    is_visible = coverage.is_visible.any()
    symptom = f"sees the smoke across only {coverage.image_fraction:.1%} of its image"
    symptom = symptom if is_visible else "sees none of the smoke"
    if (unit := track.meters_per_unit) and unit != 1 and _find_framing_scale(track, frames, [unit]):
        stated = "centimetres" if np.isclose(unit, 0.01) else f"units of {unit:g} m"
        cause = f"{symptom}, as the units differ: its stage is in {stated}, and the cache seems to be in metres"
        return cause, "Give the file as --scene, which converts units, or scale the cache with --transform"
    if coverage.image_fraction >= MIN_IMAGE_FRACTION:
        return None
    number, points = list(frames.items())[len(frames) // 2]
    camera_at, smoke_at = (
        ", ".join(f"{value:g}" for value in point.round(2) + 0.0)
        for point in (track.interpolate_pose(number).position, np.median(points, axis=0))
    )
    positions = f"at frame {number:g} it is at ({camera_at}), and the smoke is around ({smoke_at})"
    remedy = "Check the camera and its frame numbers, or place the cache with --transform or --scene"
    if coverage.behind_fraction == 1:
        return f"faces away from the smoke: {positions}", remedy
    causes = [_describe_scale(scale)] if (scale := _find_framing_scale(track, frames)) else []
    causes += [
        f"the camera may be {camera_up} up and the cache {cache_up} up"
        for rotation, camera_up, cache_up in ((Z_UP_FROM_Y_UP, "y", "z"), (Z_UP_FROM_Y_UP.T, "z", "y"))
        if _measure_coverage(track, frames, rotation).is_framed
    ]
    return f"{symptom}{', and ' if causes else ''}{', or '.join(causes)}: {positions}", remedy
