"""From the settings and the files around a shot to its place in the world: the scene, the transform and side files."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vfx_stylize.notation import CAMERA_FILE_PATTERN, parse_transform, split_cache_reference
from vfx_stylize.settings import SPECS, Settings
from vfx_stylize.sources.conventions.blender_cache import get_config_path
from vfx_stylize.sources.conventions.inference import detect_producer
from vfx_stylize.sources.conventions.layout import ShotLayout, SideFiles
from vfx_stylize.sources.selection import FrameData

if TYPE_CHECKING:
    from vfx_stylize.sources.camera_track import CameraTrack


def apply_scene(
    settings: Settings, paths: Collection[Path], notify: Callable[[str], None]
) -> tuple[Settings, tuple[CameraTrack, ...]]:
    """Return `settings` with the scene's values for those that are not set, and the cameras of a file or the scene."""
    is_camera_file = bool(CAMERA_FILE_PATTERN.fullmatch(settings.camera or ""))
    if not (is_camera_file or settings.scene):
        return settings, ()
    from vfx_stylize.sources.camera_files import read_cameras, read_scene

    cameras = tuple(read_cameras(str(settings.camera))) if is_camera_file else ()
    if not settings.scene:
        return settings, cameras
    scene = read_scene(settings.scene, paths)
    for notice in scene.notices:
        notify(notice)
    matrix = scene.world_from_cache
    transform = None if matrix is None else ",".join(map(str, matrix.T.ravel().tolist()))
    settings = replace(
        settings,
        light_direction=settings.light_direction or scene.light_direction,
        sky=settings.sky or min(scene.sky, SPECS["sky"].high),
        up=settings.up or scene.up,
        transform=settings.transform or transform,
    )
    return settings, cameras if settings.camera else scene.cameras


def build_layout(
    settings: Settings, first: FrameData, numbers: Collection[int], paths: Mapping[int, Path]
) -> ShotLayout:
    """`numbers` are the frames that are opened, and `paths` all the sequence's files."""
    matrix, uses_conventions = parse_transform(settings.transform or "producer"), settings.transform != "none"
    config_paths = (get_config_path(path) for path in paths.values())
    has_domain = uses_conventions and any(path and path.is_file() for path in config_paths)
    producer, velocity = detect_producer(first), settings.velocity or ""
    masks = dict.fromkeys(mask for _, mask in settings.parse_masks() if mask.file)
    return ShotLayout(
        world_from_cache=None if matrix is None else np.array(matrix),
        uses_conventions=uses_conventions,
        domain_paths=paths if has_domain else {},
        has_reversed_axes=uses_conventions and bool(producer and producer.has_reversed_axes),
        velocity_name=settings.velocity,
        velocity_files=SideFiles.from_reference(velocity, numbers) if split_cache_reference(velocity) else None,
        mask_files=tuple((mask, SideFiles.from_reference(str(mask.name), numbers)) for mask in masks),
    )
