"""File operations that solve nothing: converting a shot, and writing a frame from memory."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import (
    detect_sampled_format,
    get_frame_file_name,
    get_sampled_output_format,
    is_same_output,
    list_conversion_losses,
    merge_frames,
    open_cache,
    save_cache,
    write_cache,
)
from vfx_stylize.caches.frame import Frame
from vfx_stylize.caches.sequence import FramePattern
from vfx_stylize.errors import OutputError
from vfx_stylize.fields.points import POSITION
from vfx_stylize.fields.volume import Volume
from vfx_stylize.outputs.lock import lock_output
from vfx_stylize.outputs.ownership import check_outputs, get_cache_kind
from vfx_stylize.outputs.provenance import encode_marker
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.settings import Settings
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.shot_files import FileCache, PathLike, ShotFiles

DETACH_REMEDY = "Write dict(frame), which omits everything in the file that the mapping does not hold"


def convert_files(
    source: PathLike, output: PathLike, frames: str | None, reporter: ProgressReporter, overwrite: bool
) -> None:
    files = ShotFiles.from_pattern(source)
    sampled_path = files.sampled_path
    if sampled_path and not frames and detect_sampled_format(sampled_path) is get_sampled_output_format(output):
        # One copy of the file has every sample.
        files, open_frame = ShotFiles(files.pattern, {1: sampled_path}), FileCache(lambda _: open_cache(sampled_path))
    else:
        files.notify_skipped_subframes(reporter.notify)
        open_frame = FileCache(files.open_frame)
    outputs, kind = files.get_output_paths(output, files.select_frames(frames)), get_cache_kind("convert")
    sources = {path: files.files[number] for number, path in outputs.items()}
    output_kind = replace(kind, matches=lambda path: kind.matches(path) or _is_conversion_of(sources[path], path))
    check_outputs(sources, files.files.values(), None if overwrite else output_kind)
    for number, path in outputs.items():
        for notice in list_conversion_losses(open_frame(number), path):
            reporter.notify(notice)
    reporter.set_total(len(outputs))

    def convert_frames(paths: Mapping[int, Path]) -> None:
        for number, path in paths.items():
            cache = open_frame(number)
            save_cache(cache, path, {}, encode_marker("convert", cache))
            reporter.advance(1)

    name = FramePattern(output).canonical_path
    with lock_output(name, sources, os.path.realpath(files.pattern.canonical_path)):
        if len(sources) == len(outputs):
            convert_frames(outputs)
            return
        with tempfile.TemporaryDirectory(prefix=".vfx-stylize-", dir=name.parent) as directory:
            convert_frames(
                frame_paths := {number: Path(directory, get_frame_file_name(output, number)) for number in outputs}
            )
            merge_frames(name, frame_paths, files.sampled_path, Settings().fps)


def _is_conversion_of(source: Path, path: Path) -> bool:
    """Identify a converted file with neither record nor signature by reproducing its bytes."""
    with tempfile.TemporaryDirectory(prefix="vfx-stylize-") as directory:
        save_cache(open_cache(source), expected := Path(directory, path.name), {})
        return is_same_output(expected, path)


def write_frame(path: Path, data: Any, voxel_size: float, notify: Callable[[str], None], overwrite: bool) -> None:
    frame = MemoryFrame(path, data, voxel_size)
    volumes = {grid.name: frame.read_volume(index) for index, grid in enumerate(frame.grids)}
    points, inputs = frame.read_points(), [data.cache.path] if isinstance(data, Frame) else []
    check_outputs([path], inputs, None if overwrite else get_cache_kind("write"))
    if not isinstance(data, Frame):
        grids = [(grid, volumes[grid.name]) for grid in frame.grids]
        write_cache(path, CacheContents(grids=grids, points=points, provenance=encode_marker("write")))
        return
    # Only what has changed is encoded again, so that the rest keeps its bytes and its precision.
    cache = data.cache
    if deleted := [name for name in data.names if name not in data]:
        raise OutputError(path, f"{deleted[0]!r} was deleted, and would pass through from {cache.path}", DETACH_REMEDY)
    grid_indices = {grid.name: index for index, grid in enumerate(cache.grids) if grid.name in data.names}
    edited = {
        i: volumes[name]
        for name, i in grid_indices.items()
        if name in volumes and not _volumes_equal(volumes[name], cache.read_volume(i))
    }
    added = {name: volume for name, volume in volumes.items() if name not in grid_indices}
    if points is not None:
        original = cache.read_points()
        before = {POSITION: original.positions, **original.attributes} if original else {}
        after = {POSITION: points.positions, **points.attributes}
        changed = {name: after[name] for name in after if not np.array_equal(before.get(name, np.nan), after[name])}
        try:
            cache = cache.with_point_attributes(changed) if changed else cache
        except (ValueError, TypeError) as error:
            raise OutputError(path, f"its particles no longer fit {cache.path}: {error}", DETACH_REMEDY) from error
    for notice in list_conversion_losses(cache, path, added):
        notify(notice)
    save_cache(cache, path, edited, encode_marker("write", cache), added)


def _volumes_equal(volume: Volume, original: Volume) -> bool:
    return all(np.array_equal(value, vars(original)[name]) for name, value in vars(volume).items())
