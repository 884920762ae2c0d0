"""Merging archives of one frame each into one archive with time samples."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from vfx_stylize.caches.alembic.archive import ROOT, Archive, Key, Metadata, Sample, build_sampling, write_archive
from vfx_stylize.caches.alembic.cache import AlembicCache, find_geometry_paths
from vfx_stylize.caches.alembic.geometry import CONSTANT_SCOPES, GEOMETRY, INDICES, expand_constant
from vfx_stylize.caches.alembic.hierarchy import CHILD_BOUNDS, join_boxes
from vfx_stylize.errors import CacheError


def merge_frames(path: Path, frames: Mapping[float, Path], source: Path | None, fps: float, edits_meshes: bool) -> None:
    """Write the archives `frames` as the time samples of one.

    If they were extracted from `source`, all but the geometry of its particles, or of its meshes, is copied from there.
    """
    paths, numbers = list(frames.values()), list(frames)

    @lru_cache(1)
    def open_frame(index: int) -> AlembicCache:
        return AlembicCache(paths[index])

    if source:
        archive = AlembicCache(source).archive
        fps, edited_paths = archive.get_fps(), set(find_geometry_paths(archive, prefers_meshes=edits_meshes))
    else:
        archive, edited_paths = Archive({ROOT: open_frame(0).archive.objects[ROOT]}), set()
        fps = archive.get_stated_fps() or fps
    archive.set_fps(fps)

    def is_animated(key: Key) -> bool:
        return not source or (key[0] in edited_paths and key[1] == GEOMETRY and ".userProperties" not in key)

    sampling, merged_keys, bounds = build_sampling(numbers, fps), set[Key](), dict[Key, dict[int, Any]]()
    for index, number in enumerate(numbers):
        frame = open_frame(index)
        archive.objects |= {name: each for name, each in frame.archive.objects.items() if name not in archive.objects}
        archive.instances |= frame.archive.instances
        for key, metadata in frame.archive.compounds.items():
            archive.compounds[key] = _select_metadata(archive.compounds.get(key), metadata)
        for key, stored in frame.archive.properties.items():
            if is_animated(key) and stored.sample_count:
                if key not in merged_keys:
                    merged_keys.add(key)
                    value = stored.read_value(frame.seconds)
                    default = Sample(type(value)(0) if stored.is_array else value)
                    read_sample = partial(_read_frame_sample, archive, open_frame, key, default)
                    archive.properties[key] = replace(
                        stored, sampling=sampling, sample_count=len(numbers), read_sample=read_sample
                    )
                merged = archive.properties[key]
                if str(merged.data_type) != str(stored.data_type):
                    cause = f"{key[-1]} of {key[0]} is {stored.data_type}, and {merged.data_type} in an earlier frame"
                    raise CacheError(frame.path, cause, "Give it one type in all frames, or write a sequence")
                archive.properties[key] = replace(merged, metadata=_select_metadata(merged.metadata, stored.metadata))
            elif source and key[-1] == CHILD_BOUNDS and stored.sample_count:
                kept, boxes = archive.properties[key], bounds.setdefault(key, {})
                old = boxes.get(kept_index := kept.find_index(number / fps), kept.read_value(number / fps))
                boxes[kept_index] = join_boxes(old, stored.read_value(frame.seconds))
    for key, boxes in bounds.items():
        archive.properties[key] = archive.properties[key].with_values(boxes)
    write_archive(path, archive, frame.provenance)


def _select_metadata(known: Metadata | None, other: Metadata) -> Metadata:
    """An attribute that is constant in some frames takes the scope of the others."""
    return other if known is None or known.get("geoScope") in CONSTANT_SCOPES else known


def _read_frame_sample(
    merged: Archive, open_frame: Callable[[int], AlembicCache], key: Key, default: Sample, index: int
) -> Sample:
    frame = open_frame(index)
    stored = frame.archive.properties.get(key)
    if not (stored and stored.sample_count):
        return default
    sample = stored.read_sample(stored.find_index(frame.seconds))
    scopes = [
        (each.compounds[key[:-1]] if key[-1] == INDICES else each.properties[key].metadata).get("geoScope")
        for each in (frame.archive, merged)
    ]
    if scopes[0] in CONSTANT_SCOPES and scopes[1] not in CONSTANT_SCOPES:
        return expand_constant(sample, len(frame.archive.read_value((key[0], GEOMETRY, "P"), frame.seconds)))
    return sample
