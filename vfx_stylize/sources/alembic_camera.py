"""Cameras in an Alembic archive."""

from pathlib import Path
from typing import Any

import numpy as np
from alembic3d import Abc, AbcGeom

from vfx_stylize.caches.alembic.archive import ROOT, Archive, iter_objects, open_reader
from vfx_stylize.caches.alembic.hierarchy import compute_world_from_local, iter_transforms
from vfx_stylize.caches.guards import translate_read_errors
from vfx_stylize.errors import CacheError, SettingsError
from vfx_stylize.sources.camera_track import (
    MAX_MAGNITUDE,
    CameraPose,
    CameraTrack,
    build_orthonormal_axes,
    compute_window_bounds,
    select_camera_names,
)

_MILLIMETRES_PER_APERTURE_UNIT = 10


def read_alembic_cameras(path: Path, camera_name: str | None) -> list[CameraTrack]:
    """A camera is named by its own path, or by that of the transform above it."""
    try:
        with translate_read_errors(path):
            archive = Archive.from_reader(path, reader := open_reader(path))
            objects = (each for each in iter_objects(reader.getTop()) if AbcGeom.ICamera.matches(each.getMetaData()))
            cameras = {each.getFullName(): each for each in objects}
            children = [name for name in cameras if name.rpartition("/")[0] == camera_name]
            names = select_camera_names(path, list(cameras), children[0] if len(children) == 1 else camera_name)
            return [_read_track(path, reader, archive, cameras[name]) for name in names]
    except CacheError as error:
        raise SettingsError(path, error.cause, error.remedy) from error


def _read_track(path: Path, reader: Any, archive: Archive, camera: Any) -> CameraTrack:
    name, schema = camera.getFullName(), AbcGeom.ICamera(camera, Abc.WrapExistingFlag.kWrapExisting).getSchema()
    animated = [each for each in (schema, *iter_transforms(reader, name)) if each.getNumSamples() > 1]
    times = {each.getTimeSampling().getSampleTime(index) for each in animated for index in range(each.getNumSamples())}
    is_from_blender, poses = "blender_version" in archive.objects[ROOT], {}
    for seconds in times or {0.0}:
        frame = archive.convert_to_frame(seconds)
        resolution = [archive.read_value((name, ".geom", ".userProperties", key), seconds) for key in ("resx", "resy")]
        window = _compute_window(schema.getValue(Abc.ISampleSelector(seconds)), resolution if is_from_blender else [])
        if window is None:
            cause = f"{name} at frame {frame:g} has an invalid lens"
            raise SettingsError(path, cause, "Give it a positive focal length and apertures")
        matrix = compute_world_from_local(reader, name, seconds)
        axes = build_orthonormal_axes(matrix[:3, 2], matrix[:3, 1]) if (abs(matrix) <= MAX_MAGNITUDE).all() else None
        if axes is None:
            cause = f"{name} at frame {frame:g} has a transform that is singular or not finite"
            raise SettingsError(path, cause, "Check it and its parents")
        poses[frame] = CameraPose(axes, matrix[:3, 3], window, orthographic=False)
    return CameraTrack(name, poses, is_rotated_to_y_up=is_from_blender)


def _compute_window(sample: Any, resolution: list[float | None]) -> tuple[float, float, float, float] | None:
    """Blender stores its sensor, whose width it fits to the longer side of `resolution`, and not the image's frame."""
    focal_length, aperture = sample.getFocalLength(), sample.getHorizontalAperture()
    if not all(1 / MAX_MAGNITUDE < value < MAX_MAGNITUDE for value in (focal_length, aperture)):
        return None
    edges, scale = sample.getScreenWindow(), _MILLIMETRES_PER_APERTURE_UNIT * aperture / (2 * focal_length)
    low, high = scale * np.array([[edges["left"], edges["bottom"]], [edges["right"], edges["top"]]])
    size = high - low
    if resolution and all(resolution):
        pixel_counts = np.array(resolution, np.float64)
        size = size[0] * pixel_counts / pixel_counts.max()
    return compute_window_bounds((low + high) / 2, size) if ((size > 0) & (size < MAX_MAGNITUDE)).all() else None
