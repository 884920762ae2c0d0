"""Cameras on a USD stage."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pxr import Tf, Usd, UsdGeom

from vfx_stylize.caches.usd.dependencies import reload_changed_layers
from vfx_stylize.caches.usd.layers import describe_usd_error
from vfx_stylize.errors import SettingsError
from vfx_stylize.sources.camera_track import (
    MAX_MAGNITUDE,
    CameraPose,
    CameraTrack,
    build_orthonormal_axes,
    compute_window_bounds,
    select_camera_names,
)

MAX_FRAMES = 100_000
"""The maximum span from a camera's first sample to its last."""
_LENS_ATTRIBUTES = (
    "horizontalAperture",
    "verticalAperture",
    "horizontalApertureOffset",
    "verticalApertureOffset",
    "focalLength",
)
_WORLD_PER_APERTURE = 0.1


@contextmanager
def open_stage(path: Path) -> Iterator[Any]:
    """Yield the composed stage, and raise USD's errors in the block as a `SettingsError`."""
    try:
        reload_changed_layers(stage := Usd.Stage.Open(str(path)))
        yield stage
    except (Tf.ErrorException, UnicodeError, TypeError) as error:
        remedy = "Export it again; a .usda file must be UTF-8 with no byte order mark"
        detail = f" ({describe_usd_error(error)})" if isinstance(error, Tf.ErrorException) else ""
        raise SettingsError(path, f"it is damaged, or is not USD{detail}", remedy) from error


def find_prims(stage: Any, schema: Any) -> dict[str, Any]:
    """Return the active prims of `schema` by path, including instanced ones."""
    return {str(prim.GetPath()): prim for prim in stage.Traverse(Usd.TraverseInstanceProxies()) if prim.IsA(schema)}


def read_usd_cameras(path: Path, camera_name: str | None) -> list[CameraTrack]:
    with open_stage(path) as stage:
        cameras, unit = find_prims(stage, UsdGeom.Camera), read_meters_per_unit(path, stage)
        return [
            CameraTrack(name, read_poses(path, cameras[name]), unit)
            for name in select_camera_names(path, list(cameras), camera_name)
        ]


def read_meters_per_unit(path: Path, stage: Any) -> float | None:
    """Return None if the stage does not state its unit."""
    unit = float(UsdGeom.GetStageMetersPerUnit(stage))
    if not 1 / MAX_MAGNITUDE < unit < MAX_MAGNITUDE:
        raise SettingsError(path, f"its metersPerUnit is {unit:g}", "Set it to 1 for metres, or 0.01 for centimetres")
    return unit if UsdGeom.StageHasAuthoredMetersPerUnit(stage) else None


def get_time_codes_per_frame(stage: Any) -> float:
    """Return 1 unless the stage authors both of its rates."""
    rates = stage.GetTimeCodesPerSecond(), stage.GetFramesPerSecond()
    is_authored = all(stage.HasAuthoredMetadata(key) for key in ("timeCodesPerSecond", "framesPerSecond"))
    is_valid = is_authored and all(1 / MAX_MAGNITUDE < rate < MAX_MAGNITUDE for rate in rates)
    return float(rates[0] / rates[1]) if is_valid else 1.0


def read_poses(path: Path, prim: Any, extra_time_codes: Iterable[float] = ()) -> dict[float, CameraPose]:
    """Return the camera's pose by frame: at its samples, at `extra_time_codes`, and at each whole frame between."""
    codes_per_frame = get_time_codes_per_frame(prim.GetStage())
    time_codes = [*collect_time_codes(prim, (*_LENS_ATTRIBUTES, "projection")), *extra_time_codes]
    frames = [time / codes_per_frame for time in time_codes] or [0.0]
    if not all(map(math.isfinite, frames)) or max(frames) - min(frames) > MAX_FRAMES:
        cause = f"{prim.GetPath()} is animated over more than {MAX_FRAMES:,} frames"
        raise SettingsError(path, cause, "Export only the shot's frames")
    # USD interpolates each transform operation separately, so two samples can describe a full orbit.
    frames += range(math.ceil(min(frames)), math.ceil(max(frames)))
    keys = {float(frame): _read_pose(path, prim, frame, frame * codes_per_frame) for frame in set(frames)}
    if len({pose.orthographic for pose in keys.values()}) > 1:
        raise SettingsError(path, f"{prim.GetPath()} changes its projection", "Keep one projection through the shot")
    return keys


def collect_time_codes(prim: Any, attribute_names: Iterable[str] = ()) -> list[float]:
    """Return the times of the samples and spline knots of the named attributes, and of the world transform."""
    attributes = [prim.GetAttribute(name) for name in attribute_names]
    while prim:
        if xformable := UsdGeom.Xformable(prim):
            attributes += [operation.GetAttr() for operation in xformable.GetOrderedXformOps()]
            if xformable.GetResetXformStack():
                break
        prim = prim.GetParent()
    splines = [attribute.GetSpline() for attribute in attributes if attribute.HasSpline()]
    knots = [time for spline in splines for time in spline.GetKnots().keys()]  # noqa: SIM118
    return knots + [time for attribute in attributes for time in attribute.GetTimeSamples()]


def _read_pose(path: Path, prim: Any, frame: float, time: float) -> CameraPose:
    context = f"{prim.GetPath()} at frame {frame:g}"
    projection = prim.GetAttribute("projection").Get(time)
    if projection not in ("perspective", "orthographic"):
        raise SettingsError(path, f"{context} has the projection {projection!r}", "Use perspective or orthographic")
    orthographic = projection == "orthographic"
    lens = np.array([prim.GetAttribute(name).Get(time) for name in _LENS_ATTRIBUTES], np.float64)
    divisor = 1 / _WORLD_PER_APERTURE if orthographic else lens[4]
    if not (np.abs(lens) <= MAX_MAGNITUDE).all() or min(*lens[:2], divisor) < 1 / MAX_MAGNITUDE:
        raise SettingsError(path, f"{context} has an invalid lens", "Give it a positive focal length and apertures")
    matrix = np.array(UsdGeom.Xformable(prim).ComputeLocalToWorldTransform(time))
    axes = build_orthonormal_axes(matrix[2, :3], matrix[1, :3]) if (np.abs(matrix) <= MAX_MAGNITUDE).all() else None
    if axes is None:
        raise SettingsError(
            path, f"{context} has a transform that is singular or not finite", "Check it and its parents"
        )
    return CameraPose(axes, matrix[3, :3], compute_window_bounds(lens[2:4] / divisor, lens[:2] / divisor), orthographic)
