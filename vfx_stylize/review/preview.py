"""Preview images and videos of a shot beside its stylized version, and of a single frame in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from vfx_stylize.caches.formats import open_cache
from vfx_stylize.errors import CacheError, OutputError, SettingsError
from vfx_stylize.kernels.device import use_device
from vfx_stylize.outputs.images import PREVIEW, save_gif, save_image, save_mp4, to_image
from vfx_stylize.outputs.ownership import check_outputs
from vfx_stylize.outputs.provenance import read_provenance
from vfx_stylize.pipeline.resolve import open_files, open_shot
from vfx_stylize.pipeline.run_notes import RunNotes
from vfx_stylize.preview_renderer import Pixels, PreviewRenderer
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.review.recorded_settings import recover_settings
from vfx_stylize.settings import VIEW_SETTINGS, Settings, list_input_paths
from vfx_stylize.sources.memory_frame import MemoryFrame
from vfx_stylize.sources.particle_source import ParticleSource
from vfx_stylize.sources.shot_files import PathLike, ShotFiles
from vfx_stylize.sources.source import FrameSource, Shot

SHEET_FRAME_COUNT = 4
MAX_SHEET_VIEWS = 12


def write_preview(
    source: PathLike,
    stylized: PathLike | None,
    output: Path,
    size: int,
    turntable: int,
    overrides: Mapping[str, Any],
    reporter: ProgressReporter,
    overwrite: bool,
) -> None:
    """Settings that are not in `overrides` are those that the `stylized` shot was made with."""
    suffix = output.suffix.lower()
    if suffix not in (".png", ".gif", ".mp4"):
        cause = f"its extension is {output.suffix!r}, which is not a preview format"
        raise OutputError(output, cause, "End it with .png, .gif or .mp4")
    if suffix == ".png" and turntable > MAX_SHEET_VIEWS:
        cause = f"it is {turntable}, and a contact sheet holds up to {MAX_SHEET_VIEWS} views"
        raise SettingsError("turntable", cause, "Lower it, or write a .gif or .mp4")
    shots = [ShotFiles.from_pattern(path) for path in (source, stylized) if path]
    settings = Settings.from_mapping(overrides)
    if stylized and shots[0].has_frame_range and not shots[1].has_frame_range:
        shots[1] = _renumber_single_frame(shots[1], shots[0], settings.frames)
    numbers = shots[-1].select_frames(settings.frames)
    inputs = [file for shot in shots for file in shot.files.values()] + list_input_paths(settings)
    inputs += RunNotes(stylized).list_inputs() if stylized else []
    check_outputs([output], inputs, None if overwrite else PREVIEW)
    if stylized:
        provenance = read_provenance(open_cache(shots[-1].files[numbers[0]]))
        settings = recover_settings(stylized, provenance, VIEW_SETTINGS, overrides, reporter)
    # Two single files are a pair, whatever numbers their names hold.
    is_single_pair = not any(shot.has_frame_range for shot in shots)
    opened = [open_files(shot, shot.files if is_single_pair else numbers, settings, reporter) for shot in shots]
    sources = [match_source(each.source, opened[0].source) for each in opened]

    with use_device(settings.device, settings.threads) as device, torch.no_grad():
        renderer = PreviewRenderer(opened[0], device)
        indices = sources[0].sample_indices(SHEET_FRAME_COUNT) if suffix == ".png" else list(range(len(numbers)))
        viewports = renderer.get_turntable_viewports(turntable) if turntable else None
        labels = [str(numbers[index]) for index in indices]
        if turntable:
            indices = [step * len(numbers) // turntable for step in range(turntable)]
            labels = [f"{360 * step / turntable:.0f} degrees" for step in range(turntable)]
        reporter.set_total(len(indices))
        is_final = settings.quality == "final"

        def render_frames() -> Iterator[list[Pixels]]:
            for step, index in enumerate(indices):
                viewport = viewports[step] if viewports else renderer.get_viewport(index)
                if turntable:
                    renderer.orient_default_light(viewport.camera)
                yield [renderer.render_image(each, index, viewport, size, is_final=is_final) for each in sources]
                reporter.advance(1)

        if suffix == ".png":
            save_image(output, _compose_sheet(list(render_frames()), labels))
        else:
            fps = settings.fps / (1 if turntable else shots[0].step)
            (save_gif if suffix == ".gif" else save_mp4)(output, map(np.hstack, render_frames()), fps)


def _renumber_single_frame(stylized: ShotFiles, source: ShotFiles, frames: str | None) -> ShotFiles:
    """Number a file as the frame of `source` that its run read, or else as `frames` says, or else by its name."""
    ((name_number, path),) = stylized.files.items()
    numbers = RunNotes(path).list_manifest_frames(source.files) or source.select_frames(frames or str(name_number))
    return replace(stylized, files={numbers[0]: path})


def match_source(stylized: FrameSource, source: FrameSource) -> FrameSource:
    """Give `stylized` particles the statistics of `source`, so that both render at one radius despite their spacing."""
    if stylized.has_particles != source.has_particles:
        cause = f"only one of it and {source.path} holds particles"
        raise CacheError(stylized.path, cause, "Give the run's input as the source")
    if isinstance(stylized, ParticleSource) and isinstance(source, ParticleSource):
        return replace(stylized, statistics=source.statistics)
    return stylized.place_like(source)


def _compose_sheet(frames: Sequence[list[Pixels]], labels: Sequence[str]) -> Image.Image:
    """Lay frames out along the tiles' shorter side, and the source and its stylized version along the other."""
    height, width, _ = frames[0][0].shape
    is_horizontal = height >= width and len(frames) > 1
    lines = zip(*frames, strict=True) if is_horizontal else frames
    sheet = to_image(np.vstack([np.hstack(line) for line in lines]))
    # A single frame has no label, so that it can be painted on.
    for index, label in enumerate(labels if len(labels) > 1 else ()):
        position = (index * width + 6, 4) if is_horizontal else (6, index * height + 4)
        ImageDraw.Draw(sheet).text(position, label, fill="darkgray")
    return sheet


def render_frame(frame: Any, like: Any, number: int, size: int, voxel_size: float, settings: Settings) -> Pixels:
    """Render `frame` with the framing and statistics of `like`, or with its own if `like` is None."""

    def open_frame(data: Any) -> Shot:
        memory_frame = MemoryFrame(Path(f"frame {number}"), data, voxel_size)
        return open_shot({number: lambda: memory_frame}, settings, lambda _: None)

    shot = open_frame(frame if like is None else like)
    source = shot.source if like is None else match_source(open_frame(frame).source, shot.source)
    with use_device(settings.device, settings.threads) as device, torch.no_grad():
        renderer = PreviewRenderer(shot, device)
        return renderer.render_image(source, 0, renderer.get_viewport(0), size, is_final=settings.quality == "final")
