"""A shot's cameras, lights, up axis and volume transform, from one USD stage. docs/cameras.md gives the rules."""

import math
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pxr import Usd, UsdGeom, UsdLux, UsdRender, UsdVol

from vfx_stylize.errors import SettingsError, StyleError
from vfx_stylize.sources.camera_track import MAX_MAGNITUDE, CameraTrack, find_closest_name
from vfx_stylize.sources.usd_camera import (
    collect_time_codes,
    find_prims,
    get_time_codes_per_frame,
    open_stage,
    read_meters_per_unit,
    read_poses,
)

MIN_SUN_DISC_CONTRAST = 1000
"""An unnormalised distant light this many times as intense as the domes, or as 1, gives the radiance of its disc.

Renderers differ on such lights, and some take the intensity as irradiance. The disc's reading would make a dimmer
light invisible, which its author cannot have seen.
"""
MIN_LIGHT_FRACTION = 0.01
"""A distant light with less of the total power is left out, as each costs a shadow pass."""
DOME_PIXEL_COUNT = 256 * 128

type Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False, kw_only=True)
class Scene:
    """World space is the stage's, or is in metres if the stage has no volume."""

    cameras: tuple[CameraTrack, ...]
    """They include the inverse of the volume's motion, so that `world_from_cache` is constant."""
    light_direction: tuple[str, ...]
    """In the notation of the setting. The intensities and `sky` sum to 1."""
    sky: float
    up: Literal["y", "z"] | None
    world_from_cache: Array | None
    """(4, 4), or None if the stage has no volume."""
    notices: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Emitter:
    power: Array
    """The RGB irradiance that it gives a small sphere's cross-section: for a dome, 4 pi times its mean radiance."""
    direction: Array | None = None
    """The direction of travel, or None for uniform light."""


def read_usd_scene(path: Path, prim_paths: Sequence[str], cache_paths: Collection[Path]) -> Scene:
    """`prim_paths` select cameras and a volume."""
    notices: list[str] = []
    with open_stage(path) as stage:
        cameras, volumes = find_prims(stage, UsdGeom.Camera), find_prims(stage, UsdVol.Volume)
        for name in prim_paths:
            if name not in (known := [*cameras, *volumes]):
                remedy = f"Try {path.name}:{find_closest_name(name, known)}" if known else "Export it with them"
                raise SettingsError(path, f'it has no camera or volume "{name}"', remedy)
        time = stage.GetStartTimeCode() if stage.HasAuthoredTimeCodeRange() else Usd.TimeCode.EarliestTime()
        volumes = {name: volumes[name] for name in prim_paths if name in volumes} or volumes
        volume = _select_volume(path, volumes, cache_paths, time, notices)
        unit = read_meters_per_unit(path, stage) or 1.0
        if volume is None and unit != 1:
            notices.append(f"{path.name} has no volume, so its units of {unit:g} m are converted to a cache in metres")
        names = [name for name in prim_paths if name in cameras] or _list_render_cameras(stage, cameras) or cameras
        if not names:
            notices.append(f"{path.name} has no camera")
        light_direction, sky = _format_lights(_read_emitters(path, stage, time, notices))
        up: Literal["y", "z"] = "z" if UsdGeom.GetStageUpAxis(stage) == "Z" else "y"
        return Scene(
            cameras=tuple(_read_track(path, cameras[name], volume, time, unit) for name in names),
            light_direction=light_direction,
            sky=sky,
            up=up if stage.HasAuthoredMetadata("upAxis") else None,
            world_from_cache=None if volume is None else _read_transform(path, volume, time),
            notices=tuple(notices),
        )


def _read_transform(path: Path, prim: Any, time: Any) -> Array:
    matrix = np.array(UsdGeom.Xformable(prim).ComputeLocalToWorldTransform(time)).T
    if not (np.abs(matrix) <= MAX_MAGNITUDE).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        cause = f"{prim.GetPath()} has a transform that is singular or not finite"
        raise SettingsError(path, cause, "Check it and its parents")
    return matrix


def _list_render_cameras(stage: Any, cameras: Collection[str]) -> list[str]:
    """Return the cameras of the stage's default render settings, or else of all its render settings."""
    default = UsdRender.Settings.GetStageRenderSettings(stage)
    prims = [default.GetPrim()] if default else find_prims(stage, UsdRender.Settings).values()
    targets = {
        str(target) for prim in prims for target in UsdRender.Settings(prim).GetCameraRel().GetForwardedTargets()
    }
    return [name for name in cameras if name in targets]


def _read_track(path: Path, camera: Any, volume: Any, start_time: Any, meters_per_unit: float) -> CameraTrack:
    """Return the camera as it sees a volume that stays where it is at `start_time`."""
    volume_times = [] if volume is None else collect_time_codes(volume)
    poses = read_poses(path, camera, volume_times)
    if volume is None:
        metres_from_stage = np.diag([meters_per_unit] * 3 + [1])
        poses = {frame: pose.apply_transform(metres_from_stage) for frame, pose in poses.items()}
    elif len(set(volume_times)) > 1:
        start, codes_per_frame = _read_transform(path, volume, start_time), get_time_codes_per_frame(camera.GetStage())
        poses = {
            frame: pose.apply_transform(start @ np.linalg.inv(_read_transform(path, volume, frame * codes_per_frame)))
            for frame, pose in poses.items()
        }
    return CameraTrack(str(camera.GetPath()), poses)


def _select_volume(
    path: Path, volumes: dict[str, Any], cache_paths: Collection[Path], time: Any, notices: list[str]
) -> Any:
    """Return the prim whose transform places the cache, or None if there is no volume."""
    if not volumes:
        return None
    sequences = {_remove_frame_number(Path(os.path.realpath(cache_path))) for cache_path in cache_paths}
    sequence_names = {_remove_frame_number(cache_path).name for cache_path in cache_paths}
    same_files: dict[str, Any] = {}
    same_names: dict[str, Any] = {}
    for name, volume in volumes.items():
        for field, sequence in _list_field_sequences(path, volume):
            # Renderers ignore the transform of a field outside its volume, which several volumes may share.
            prim = field if field.GetPath().HasPrefix(volume.GetPath()) else volume
            if sequence in sequences:
                same_files.setdefault(name, prim)
            if sequence.name in sequence_names:
                same_names.setdefault(name, prim)
    (name, prim), *others = (same_files or same_names or volumes).items()
    matrix = _read_transform(path, prim, time)
    for other_name, other in others:
        if not np.allclose(_read_transform(path, other, time), matrix):
            cause = f"the cache could be {name} or {other_name}, which have different transforms"
            raise SettingsError(path, cause, f"Select one, as in {path.name}:{name}")
    if not same_files and not same_names and cache_paths:
        notices.append(f"The cache takes the transform of {name} in {path.name}, which refers to other files")
    return prim


def _list_field_sequences(path: Path, volume: Any) -> Iterable[tuple[Any, Path]]:
    for field_path in UsdVol.Volume(volume).GetFieldPaths().values():
        field = volume.GetStage().GetPrimAtPath(field_path)
        attribute = field.GetAttribute("filePath") if field else None
        if attribute and (asset := attribute.Get(Usd.TimeCode.EarliestTime())):
            file = (asset.resolvedPath or asset.path).partition(":SDF_FORMAT_ARGS:")[0].replace("\\", "/")
            yield field, _remove_frame_number(Path(os.path.realpath(path.parent / file)))


def _remove_frame_number(path: Path) -> Path:
    return path.parent / re.sub(r"\d+(?=\D*$)", "#", path.name)


def _read_emitters(path: Path, stage: Any, time: Any, notices: list[str]) -> list[_Emitter]:
    suns, emitters, ignored, animated = [], [], [], []
    for prim in stage.Traverse(Usd.TraverseInstanceProxies()):
        if not prim.HasAPI(UsdLux.LightAPI) or UsdGeom.Imageable(prim).ComputeVisibility(time) == "invisible":
            continue
        if prim.IsA(UsdLux.DistantLight):
            suns.append(prim)
        elif prim.IsA(UsdLux.DomeLight) or prim.IsA(UsdLux.DomeLight_1):
            emitters += _read_dome(path, prim, time, notices)
        else:
            ignored.append(str(prim.GetPath()))
            continue
        times = collect_time_codes(prim, ("inputs:intensity", "inputs:exposure", "inputs:color")) or [time]
        states = [[*_read_emission(path, prim, at), *_read_transform(path, prim, at)[:3, :3].flat] for at in times]
        if not np.allclose(states, states[0], atol=1e-4):
            animated.append(str(prim.GetPath()))
    if ignored:
        notices.append(f"Only distant and dome lights are read from {path.name}, not {_format_names(ignored)}")
    if animated:
        notices.append(f"The animated lights of {path.name} are read at its first frame: {_format_names(animated)}")
    dome_radiance = sum(float(emitter.power.max()) for emitter in emitters) / (4 * math.pi)
    return [_read_sun(path, prim, time, dome_radiance) for prim in suns] + emitters


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _read_input(prim: Any, name: str, time: Any) -> Any:
    """Stages from before USD 21.02 have no "inputs:" prefix."""
    attribute, legacy = prim.GetAttribute(f"inputs:{name}"), prim.GetAttribute(name)
    return (legacy if legacy and not attribute.HasAuthoredValue() else attribute).Get(time)


def _read_emission(path: Path, prim: Any, time: Any) -> Array:
    intensity, exposure, colour = (_read_input(prim, name, time) for name in ("intensity", "exposure", "color"))
    with np.errstate(all="ignore"):
        emission = np.array(colour, np.float64) * intensity * np.exp2(exposure)
    if _read_input(prim, "enableColorTemperature", time):
        emission *= np.array(UsdLux.BlackbodyTemperatureAsRgb(_read_input(prim, "colorTemperature", time)))
    if not np.isfinite(emission).all():
        raise SettingsError(path, f"{prim.GetPath()} has an intensity that is not finite", "Check its inputs")
    return np.asarray(emission.clip(0))


def _read_sun(path: Path, prim: Any, time: Any, dome_radiance: float) -> _Emitter:
    emission, angle = _read_emission(path, prim, time), _read_input(prim, "angle", time)
    scale = 1.0
    if prim.GetStage().GetRootLayer().documentation.startswith("Blender"):
        scale = 4  # Blender exports a quarter of a sun's irradiance.
    elif _read_input(prim, "normalize", time):
        scale = math.pi  # As Karma renders it.
    elif angle > 0 and emission.max() >= MIN_SUN_DISC_CONTRAST * (dome_radiance or 1):
        scale = math.pi * math.sin(math.radians(min(angle, 180)) / 2) ** 2
    return _Emitter(emission * scale, -_read_transform(path, prim, time)[:3, 2])


def _read_dome(path: Path, prim: Any, time: Any, notices: list[str]) -> list[_Emitter]:
    """Return a uniform light and a distant one that have the texture's total power and mean direction."""
    emission, asset = _read_emission(path, prim, time), _read_input(prim, "texture:file", time)
    uniform = [_Emitter(4 * math.pi * emission)]
    if not asset or not asset.path:
        return uniform
    from vfx_stylize.sources.image_file import read_radiance

    try:
        radiance = read_radiance(Path(asset.resolvedPath or path.parent / asset.path), DOME_PIXEL_COUNT) * emission
    except StyleError as error:
        notices.append(f"{prim.GetPath()} is taken as uniform, without its texture {asset.path}: {error.cause}")
        return uniform
    rows, columns = radiance.shape[:2]
    if min(rows, columns) < 2 or _read_input(prim, "texture:format", time) not in ("automatic", "latlong"):
        return [_Emitter(4 * math.pi * radiance.mean(axis=(0, 1)))]
    # OpenEXR's layout: the top row is +Y, the centre is +Z, and +X is a quarter of the width from the left.
    latitude, longitude = np.meshgrid(
        math.pi * (0.5 - (np.arange(rows) + 0.5) / rows),
        math.tau * (0.5 - (np.arange(columns) + 0.5) / columns),
        indexing="ij",
    )
    radius = np.cos(latitude)
    directions = np.dstack([radius * np.sin(longitude), np.sin(latitude), radius * np.cos(longitude)])
    power = radiance * (4 * math.pi * radius / radius.sum())[..., None]
    moments = np.einsum("rck,rcd->kd", power, directions)
    x, y, z = toward_light = moments.sum(axis=0) / max(float(np.linalg.norm(moments.sum(axis=0))), 1e-30)
    directed = (moments @ toward_light).clip(0)
    pole_axis = prim.GetAttribute("poleAxis").Get() if prim.IsA(UsdLux.DomeLight_1) else "Y"
    if (UsdGeom.GetStageUpAxis(prim.GetStage()) if pole_axis == "scene" else pole_axis) == "Z":
        y, z = -z, y
    direction = -_read_transform(path, prim, time)[:3, :3] @ (x, y, z)
    return [_Emitter((power.sum(axis=(0, 1)) - directed).clip(0)), _Emitter(directed, direction)]


def _format_lights(emitters: list[_Emitter]) -> tuple[tuple[str, ...], float]:
    """Return the `light_direction` and `sky` settings, exposed so that their intensities sum to 1."""
    total = sum(float(emitter.power.max()) for emitter in emitters)
    if not total:
        return (), 0.0
    lights, sky = [], 0.0
    for emitter in sorted(emitters, key=lambda emitter: -emitter.power.max()):
        fraction = float(emitter.power.max()) / total
        if emitter.direction is None:
            sky += fraction
        elif fraction >= MIN_LIGHT_FRACTION:
            vectors = emitter.direction / np.linalg.norm(emitter.direction), emitter.power / emitter.power.max()
            direction, colour = (",".join(f"{value:g}" for value in vector.round(4) + 0.0) for vector in vectors)
            lights.append(f"{direction}:{fraction:.4g}:{colour}")
    return tuple(lights), round(sky, 4)
