"""Splitting a file with time samples into one file for each frame, and merging such files into one."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pxr import Sdf, UsdGeom, UsdUtils

from vfx_stylize.caches.cache import PROVENANCE_KEY
from vfx_stylize.caches.guards import translate_read_errors
from vfx_stylize.caches.usd.layers import export_layer, open_layer, open_stage
from vfx_stylize.caches.usd.prims import find_particle_paths, open_particle_prim

_POSITION_NAMES = ("points", "positions")
_PER_POINT_INTERPOLATIONS = ("vertex", "varying")


def get_start_time(stage: Any) -> float:
    """Return the stage's start, or else its particles' earliest sample."""
    if stage.HasAuthoredTimeCodeRange():
        return float(stage.GetStartTimeCode())
    prims = (open_particle_prim(stage, path, 0) for path in find_particle_paths(stage))
    return min((time for prim in prims for time in prim.sample_times), default=0.0)


class SampleExtractor:
    """Copies a layer with one time sample of each array, in time that does not grow with the sample count."""

    def __init__(self, path: Path, stage: Any) -> None:
        self._path, self._stage = path, stage

    def extract_layer(self, time: float) -> tuple[Any, set[str]]:
        """Return what `open_layer` does. Transforms and other small values keep all their samples."""
        template, relative_assets = self._template
        layer = Sdf.Layer.CreateAnonymous()
        layer.TransferContent(template)
        layer.startTimeCode = layer.endTimeCode = time
        stage = open_stage(layer)
        for attribute in self._sampled_arrays:
            _set_sample(stage.GetAttributeAtPath(attribute.GetPath()), attribute.Get(time), time)
        return layer, relative_assets

    @cached_property
    def _sampled_arrays(self) -> list[Any]:
        attributes = (each for prim in self._stage.Traverse() for each in prim.GetAuthoredAttributes())
        return [each for each in attributes if each.GetTypeName().isArray and each.GetNumTimeSamples()]

    @cached_property
    def _template(self) -> tuple[Any, set[str]]:
        layer, relative_assets = open_layer(self._path)
        for attribute in self._sampled_arrays:
            _clear_samples(layer, attribute.GetPath())
        return layer, relative_assets


def merge_frames(path: Path, frames: Mapping[float, Path], source: Path | None, fps: float, edits_meshes: bool) -> None:
    """Write the USD files `frames` as the time samples of one file.

    If they were extracted from `source`, all but the arrays of its particles, or of its meshes, are copied from there.
    """
    base = source or next(iter(frames.values()))
    with translate_read_errors(base):
        layer, relative_assets = open_layer(base)
        animated_paths = (
            _find_edited_arrays(frames, edits_meshes) if source else _stitch_frames(layer, frames, relative_assets)
        )
        for attribute_path in animated_paths:
            _clear_samples(layer, attribute_path)
        if not (source and layer.HasStartTimeCode()):
            layer.startTimeCode, layer.endTimeCode = min(frames), max(frames)
        if not (source or layer.HasTimeCodesPerSecond() or layer.HasFramesPerSecond()):
            layer.timeCodesPerSecond = layer.framesPerSecond = fps
        provenance = _copy_samples(open_stage(layer), frames, animated_paths)
    export_layer(path, layer, provenance, relative_assets)


def _iter_frame_stages(frames: Mapping[float, Path]) -> Iterator[tuple[float, Any, set[str]]]:
    for number, path in frames.items():
        with translate_read_errors(path):
            layer, relative_assets = open_layer(path)
            stage = open_stage(layer)
        yield number, stage, relative_assets


def _find_edited_arrays(frames: Mapping[float, Path], edits_meshes: bool) -> dict[Any, bool]:
    """Map the path of each particle array with a sample in any frame to whether it is a per-point primvar there."""
    arrays: dict[Any, bool] = {}
    for _, stage, _ in _iter_frame_stages(frames):
        for prim in map(stage.GetPrimAtPath, find_particle_paths(stage, prefers_meshes=edits_meshes)):
            for attribute in prim.GetAuthoredAttributes():
                if attribute.GetTypeName().isArray and attribute.GetNumTimeSamples():
                    arrays[attribute.GetPath()] = arrays.get(attribute.GetPath(), False) or _is_per_point(attribute)
    return arrays


def _stitch_frames(layer: Any, frames: Mapping[float, Path], relative_assets: set[str]) -> dict[Any, bool]:
    """Add every frame's prims and assets. Return what `_find_edited_arrays` does, for attributes that ever change."""
    first_values: dict[Any, Any] | None = None
    animated, per_point = set(), set()
    for _, stage, assets in _iter_frame_stages(frames):
        time, values = get_start_time(stage), {}
        for attribute in (each for prim in stage.Traverse() for each in prim.GetAuthoredAttributes()):
            if attribute.GetVariability() == Sdf.VariabilityVarying:
                values[attribute.GetPath()] = attribute.Get(time)
                per_point |= {attribute.GetPath()} if _is_per_point(attribute) else set()
        first_values = values if first_values is None else first_values
        animated |= values.keys() ^ first_values.keys()
        animated |= {key for key, value in values.items() if key in first_values and value != first_values[key]}
        particle_paths = set(find_particle_paths(stage))
        animated |= {key for key in values if key.name in _POSITION_NAMES and str(key.GetPrimPath()) in particle_paths}
        relative_assets |= assets
        UsdUtils.StitchLayers(layer, stage.GetRootLayer())
    return {key: key in per_point for key in sorted(animated)}


def _copy_samples(target_stage: Any, frames: Mapping[float, Path], animated_paths: Mapping[Any, bool]) -> str | None:
    """Return the last frame's provenance."""
    missing_numbers: dict[Any, list[float]] = {key: [] for key in animated_paths}
    for number, stage, _ in _iter_frame_stages(frames):
        time = get_start_time(stage)
        for key, is_per_point in animated_paths.items():
            if not (attribute := stage.GetAttributeAtPath(key)):
                missing_numbers[key].append(number)
                continue
            value = attribute.Get(time)
            prim = target_stage.GetPrimAtPath(key.GetPrimPath())
            target = prim.CreateAttribute(key.name, attribute.GetTypeName(), attribute.IsCustom())
            if is_per_point and not _is_per_point(target):
                target.SetMetadata("interpolation", "vertex")
            if is_per_point and not _is_per_point(attribute):
                value = _repeat_for_points(attribute, value, time)
            if attribute.HasAuthoredMetadata("elementSize"):
                target.SetMetadata("elementSize", attribute.GetMetadata("elementSize"))
            _set_sample(target, value, number)
    for key, numbers in missing_numbers.items():
        for number in numbers:
            _set_sample(target_stage.GetAttributeAtPath(key), None, number)
    UsdGeom.SetStageUpAxis(target_stage, UsdGeom.GetStageUpAxis(stage))
    UsdGeom.SetStageMetersPerUnit(target_stage, UsdGeom.GetStageMetersPerUnit(stage))
    provenance: str | None = stage.GetRootLayer().customLayerData.get(PROVENANCE_KEY)
    return provenance


def _is_per_point(attribute: Any) -> bool:
    return attribute.GetMetadata("interpolation") in _PER_POINT_INTERPOLATIONS


def _repeat_for_points(attribute: Any, value: Any, time: float) -> Any:
    """Expand a constant `value`, since an attribute has one interpolation for all times."""
    if not value or len(value) > 1:
        return value
    positions = next(filter(None, map(attribute.GetPrim().GetAttribute, _POSITION_NAMES)), None)
    count = len(positions.Get(time) or []) if positions else 1
    is_numeric = hasattr(value, "FromNumpy")
    return value.FromNumpy(np.array(value).repeat(count, axis=0)) if is_numeric else [value[0]] * count


def _set_sample(attribute: Any, value: Any, time: float) -> None:
    """A missing array is empty, and another missing value is blocked."""
    if value is None:
        value = [] if attribute.GetTypeName().isArray else Sdf.ValueBlock()
    attribute.Set(value, time)


def _clear_samples(layer: Any, attribute_path: Any) -> None:
    if spec := layer.GetAttributeAtPath(attribute_path):
        spec.ClearInfo("timeSamples")
