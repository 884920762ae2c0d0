"""The conventions of a volume shot: what the settings give, and otherwise what its files and its producer do."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vfx_stylize.errors import CacheError
from vfx_stylize.settings import Settings
from vfx_stylize.sources.conventions import inference
from vfx_stylize.sources.conventions.layout import ShotLayout
from vfx_stylize.sources.conventions.producers import NOISE_SUFFIX, Producer, UpAxis, get_standard_name
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.selection import FrameData, find_grid_indices, select_velocity


@dataclass(frozen=True, kw_only=True)
class ShotConventions:
    producer: Producer | None
    is_fire: bool
    grid_name: str
    up: UpAxis
    up_evidence: str
    """Either "setting", or that of `UpAxisInference`."""
    velocity_scale: float
    """The cache units per second that a stored velocity of 1 is expected to be."""
    is_velocity_scale_stated: bool
    """Whether the files give that scale, so that it needs no fit."""


def infer_conventions(
    settings: Settings,
    layout: ShotLayout,
    first_file: FrameData,
    first_number: int,
    file_openers: Mapping[int, Callable[[], FrameData]],
    notify: Callable[[str], None],
) -> ShotConventions:
    """Each setting that is given saves reading the frames that would decide it."""
    cache_layout = replace(layout, world_from_cache=None, mask_files=())
    first, producer = cache_layout.assemble_frame(first_file, first_number), inference.detect_producer(first_file)
    openers = assemble_openers(cache_layout, file_openers)
    is_fire = settings.renderer == "fire" if settings.renderer else _is_fire(settings, openers, producer)
    grid_name = inference.choose_grid_name(first, openers, is_fire, settings.grid)
    if is_fire and not settings.renderer and settings.grid is None:
        notify(f"The cache is fire, as {grid_name!r} is not empty. To stylize its smoke instead, give --renderer lit")
    up, evidence = settings.up, "setting"
    if up is None and isinstance(first_file, MemoryFrame):
        up, evidence = layout.map_up_axis(first_file.up_axis or "y"), "file"
    elif up is None:
        velocity_name = None if settings.velocity == "estimate" else settings.velocity
        inferred = inference.infer_up_axis(first, openers, producer, grid_name, velocity_name)
        up, evidence = layout.map_up_axis(inferred.axis), inferred.evidence
        if evidence == "none":
            notify(f"The files state no up axis and the smoke does not clearly rise, so {up} is assumed. Give --up")
    if producer and producer.origin == "domain corner" and not layout.domain_paths and _changes_voxel_size(openers):
        cause = "The voxel size changes between frames, as with Blender's Adaptive Domain, so the pattern will slide"
        notify(f"{cause}. Read the files in Blender's cache directory, beside its config/")
    stated_scale = None if layout.velocity_files else layout.read_velocity_scale(settings.fps)
    return ShotConventions(
        producer=producer,
        is_fire=is_fire,
        grid_name=grid_name,
        up=up,
        up_evidence=evidence,
        velocity_scale=stated_scale or _get_default_velocity_scale(first, producer, grid_name, settings.fps),
        is_velocity_scale_stated=stated_scale is not None,
    )


def assemble_openers(layout: ShotLayout, file_openers: Mapping[int, Callable[[], FrameData]]) -> inference.Openers:
    def open_frame(number: int) -> FrameData:
        return layout.assemble_frame(file_openers[number](), number)

    return [partial(open_frame, number) for number in file_openers]


def _is_fire(settings: Settings, openers: inference.Openers, producer: Producer | None) -> bool:
    """Fire's colour comes from its ramp, and plug-ins expect opacity, so those settings keep a cache smoke."""
    if "colour" in settings.get_attributes(False) or settings.loss or settings.custom_renderer:
        return False
    if settings.grid is not None:
        return get_standard_name(settings.grid) == "flame"
    return inference.find_flame_name(openers, producer) is not None


def _changes_voxel_size(openers: inference.Openers) -> bool:
    with suppress(CacheError):
        sizes = [grid.voxel_size for index in (0, -1) for grid in openers[index]().grids[:1] if grid.voxel_size]
        return bool(sizes) and not np.allclose(sizes[0], sizes[-1], rtol=1e-3, atol=0)
    return False


def _get_default_velocity_scale(frame: FrameData, producer: Producer | None, grid_name: str, fps: float) -> float:
    indices = [index for index, _ in select_velocity(frame, None)]
    indices += [] if grid_name.endswith(NOISE_SUFFIX) else find_grid_indices(frame, grid_name)
    if not (producer and producer.velocity_unit and indices and (size := frame.grids[indices[0]].voxel_size)):
        return 1.0
    voxel_count, time_unit = producer.velocity_unit
    return voxel_count * max(size) * (fps if time_unit == "frame" else 1)
