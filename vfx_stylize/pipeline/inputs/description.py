"""What `info` reports: a shot's frames, one frame's contents, and what a run would infer."""

from dataclasses import asdict
from functools import partial
from typing import Any

from vfx_stylize.caches.sequence import find_missing_frames
from vfx_stylize.errors import CacheError
from vfx_stylize.outputs.provenance import read_provenance
from vfx_stylize.pipeline.inputs.conventions import infer_conventions
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.pipeline.inputs.placement import build_layout
from vfx_stylize.pipeline.resolve import find_first_nonempty_frame
from vfx_stylize.settings import Settings
from vfx_stylize.sources.selection import select_grids
from vfx_stylize.sources.shot_files import PathLike, ShotFiles


def describe_shot(source: PathLike, frame: int | None) -> dict[str, Any]:
    files = ShotFiles.from_pattern(source)
    number = min(files.files) if frame is None else files.select_frames(str(frame))[0]
    cache = files.open_frame(number)
    points = cache.describe_points()
    return {
        "frames": {
            "first": min(files.files),
            "last": max(files.files),
            "step": files.step,
            "count": len(files.files),
            "missing": find_missing_frames(files.files),
            **({"skips_subframes": True} if files.pattern.skips_subframes() else {}),
        },
        "frame": number,
        "file": str(cache.path),
        "format": cache.format,
        "up_axis": cache.up_axis,
        "grids": [asdict(grid) for grid in cache.grids],
        "points": asdict(points) if points else None,
        "record": read_provenance(cache),
        "inferred": _describe_conventions(files, number),
    }


def _describe_conventions(files: ShotFiles, number: int) -> dict[str, Any] | None:
    """Return what a run with default settings would infer, or None if it would not stylize a volume."""
    openers = {each: partial(files.open_frame, each) for each in files.files}
    settings, notices = Settings(), list[str]()
    try:
        index, first, has_particles = find_first_nonempty_frame(list(openers.values()), settings)
        if has_particles:
            return None
        layout, first_number = build_layout(settings, first, (), files.files), list(openers)[index]
        conventions = infer_conventions(settings, layout, first, first_number, openers, notices.append)
        frame, config = layout.assemble_frame(openers[number](), number), layout.read_config(number)
        selection = select_grids(frame, conventions.grid_name, resolve_settings(settings).fields)
    except CacheError:
        return None
    return {
        "producer": conventions.producer and conventions.producer.name,
        "kind": "fire" if conventions.is_fire else "smoke",
        "grid": conventions.grid_name,
        "velocity": [frame.grids[index].name for index, _ in selection.velocity],
        "velocity_scale": conventions.velocity_scale,
        "companions": [frame.grids[index].name for index in selection.companions],
        "up": conventions.up,
        "up_evidence": conventions.up_evidence,
        "domain_config": config and str(config.path),
        "world_box": next((frame.grids[index].world_box for index in selection.density), None),
        "notices": notices,
    }
