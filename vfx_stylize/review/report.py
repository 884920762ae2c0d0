"""Renders and measures every frame of a stylized shot, and writes the results as an HTML report."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.sequence import FramePattern
from vfx_stylize.errors import CacheError, OutputError, StylizeError
from vfx_stylize.outputs.ownership import OutputKind, check_outputs
from vfx_stylize.outputs.provenance import read_provenance
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.pipeline.run_notes import RunNotes, get_status
from vfx_stylize.progress import ProgressReporter, Status
from vfx_stylize.review.page import FrameState, ReportFrame, ReportPage, encode_jpeg_data_url
from vfx_stylize.review.recorded_settings import recover_settings
from vfx_stylize.settings import DEFAULTS, VIEW_SETTINGS, Settings, list_input_paths
from vfx_stylize.sources.shot_files import PathLike, ShotFiles
from vfx_stylize.sources.source import FrameSource, Shot
from vfx_stylize.sources.style_image import Style

REPORT_SETTINGS = (
    *VIEW_SETTINGS,
    *("style", "style_size", "contrast", "angle", "animate", "attributes", "detail", "reach"),
    *("velocity", "velocity_scale", "travel", "weights"),
)
"""The settings that the report's images and metrics depend on."""
STYLE_THUMBNAIL_SIZE = 400


@dataclass(frozen=True)
class RunMetadata:
    """What the frames' provenance and the run notes say about a stylized shot."""

    frame_states: dict[int, FrameState]
    """The state of every frame in the report, by frame number."""
    readable_files: dict[int, Path]
    provenance: dict[str, Any]
    """That of a finished frame, or else of any readable one."""
    status: Status | None

    @classmethod
    def from_output(cls, shot: ShotFiles, stylized: PathLike, frames: str | None, reporter: ProgressReporter) -> Self:
        pattern, status = FramePattern(stylized), _read_run_status(shot, stylized, frames, reporter)
        numbers = shot.select_frames(frames) if frames else list(shot.files)
        if status and not pattern.is_sequence:
            numbers = sorted([*status.finished, *status.stale, *status.missing])
        result = ShotFiles.from_pattern(stylized)
        if result.sampled_path:
            numbers = shot.select_frames(frames) if frames else [n for n in shot.files if n in result.files]
        elif len(numbers) > 1 and not pattern.is_sequence:
            cause = f"it is one file, and there are {len(numbers)} frames"
            raise OutputError(stylized, cause, "Name the whole sequence, or give --frames its number")
        states: dict[int, FrameState] = {}
        records: dict[int, dict[str, Any] | None] = {}
        for number in numbers:
            try:
                if result.sampled_path and number not in result.files:
                    states[number] = "missing"
                    continue
                cache = result.open_frame(number) if result.sampled_path else open_cache(pattern.get_path(number))
                records[number] = read_provenance(cache)
                states[number] = "stale" if status and number in status.stale else "finished"
            except CacheError as error:
                states[number] = "unreadable" if pattern.get_path(number).exists() else "missing"
                if states[number] == "unreadable":
                    reporter.notify(str(error))
        if not records:
            cause = "none of its frames in the input's range can be read"
            raise CacheError(stylized, cause, "Check --frames, or stylize the shot")
        finished_first = sorted(records, key=lambda number: states[number] != "finished")
        record: dict[str, Any] = next(filter(None, map(records.get, finished_first)), {"settings": {}})
        return cls(states, {number: pattern.get_path(number) for number in records}, record, status)


def _read_run_status(
    shot: ShotFiles, stylized: PathLike, frames: str | None, reporter: ProgressReporter
) -> Status | None:
    """Return the frames' status for the last run's settings and the input `shot`, or None if it is unknown."""
    try:
        return get_status(stylized, str(shot.pattern), RunNotes(stylized).read_request()[1] | {"frames": frames})
    except StylizeError as error:
        reporter.notify(f"Stale frames cannot be detected ({error.subject}: {error.cause})")
        return None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>vfx-stylize report</title>" in file.read(1024)


REPORT = OutputKind("a report from vfx-stylize", _is_report)


def write_report(
    source: PathLike,
    stylized: PathLike,
    output: Path,
    size: int,
    overrides: Mapping[str, Any],
    reporter: ProgressReporter,
    overwrite: bool,
) -> None:
    if output.suffix.lower() not in (".html", ".htm"):
        raise OutputError(output, f"its extension is {output.suffix!r}, and a report is HTML", "End it with .html")
    notes: list[str] = []

    def add_note(message: str) -> None:
        notes.append(message)
        reporter.notify(message)

    page_reporter, frames = ProgressReporter(on_notice=add_note), Settings.from_mapping(overrides).frames
    shot, result = ShotFiles.from_pattern(source), ShotFiles.from_pattern(stylized)
    metadata = RunMetadata.from_output(shot, stylized, frames, page_reporter)
    settings = recover_settings(stylized, metadata.provenance, REPORT_SETTINGS, overrides, page_reporter)
    inputs = [*shot.files.values(), *result.files.values(), *list_input_paths(settings)]
    check_outputs([output], inputs, None if overwrite else REPORT)
    style = Style.from_path_or_name(settings.style) if settings.style else None
    # Without a recorded style, `style_sha256` is the model's digest.
    style_hash = metadata.provenance.get("style_sha256") if "style" in metadata.provenance["settings"] else None
    if style and style_hash not in (None, style.digest):
        add_note(
            f"Style is measured against {Path(str(settings.style)).name}, which differs from the run's style image"
        )
    source_shot = open_files(shot, list(metadata.frame_states), settings, reporter)
    readable = replace(result, files=metadata.readable_files)
    after = open_files(readable, list(readable.files), settings, reporter).source

    reporter.set_total(len(source_shot.source))
    report_frames = list(
        _build_report_frames(source_shot, after, metadata, style, shot.step, size, reporter, page_reporter)
    )
    recorded = metadata.provenance["settings"]
    default_names = {name for name, value in recorded.items() if name in DEFAULTS and value == DEFAULTS[name]}
    renderer, camera = source_shot.settings.render.renderer, Path(settings.camera or "front").name
    facts = {
        "Input": str(shot.pattern),
        "Output": str(result.pattern),
        "Drawn as": f"{source_shot.source.grid_name}, {renderer}, from {camera}",
        "Made by": f"vfx-stylize {metadata.provenance.get('version', 'of an unknown release')}",
        "Reported": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    }
    style_pixels = np.round(style.rgb * 255).astype(np.uint8) if style else None
    page = ReportPage(
        title=Path(str(result.pattern)).name,
        fps=settings.fps / shot.step,
        facts=facts,
        settings={name: _format_setting_value(value) for name, value in recorded.items() if name not in default_names},
        defaults={name: _format_setting_value(value) for name, value in recorded.items() if name in default_names},
        notes=notes,
        style_picture=None if style_pixels is None else encode_jpeg_data_url(style_pixels, STYLE_THUMBNAIL_SIZE),
        frames=report_frames,
    )
    with atomic_path(output) as temporary:
        temporary.write_text(page.render_html(), "utf-8", newline="\n")


def _build_report_frames(
    shot: Shot,
    after: FrameSource,
    metadata: RunMetadata,
    style: Style | None,
    step: int,
    size: int,
    reporter: ProgressReporter,
    page_reporter: ProgressReporter,
) -> Iterator[ReportFrame]:
    """`step` is the interval between frame numbers. `page_reporter` also adds its notices to the page."""
    import torch

    from vfx_stylize.kernels.device import use_device
    from vfx_stylize.preview_renderer import PreviewRenderer
    from vfx_stylize.review.metrics import StyleMetric, compute_frame_mass, create_flicker_metric
    from vfx_stylize.review.preview import match_source

    settings, before = shot.settings, shot.source
    after, is_final = match_source(after, before), settings.solver.quality == "final"
    stylized_indices = {number: index for index, number in enumerate(after.numbers)}
    with use_device(settings.device, settings.thread_count) as device, torch.no_grad():
        renderer = PreviewRenderer(shot, device)
        style_metric = StyleMetric(style, renderer) if style else None
        flicker_metric = create_flicker_metric(shot, renderer.statistics, device)
        for index, number in enumerate(before.numbers):
            viewport = renderer.get_viewport(index)
            source_image = renderer.render_image(before, index, viewport, size, is_final=is_final)
            seconds = metadata.status.seconds.get(number) if metadata.status else None
            state = metadata.frame_states[number]
            frame = ReportFrame(
                number=number, state=state, before=encode_jpeg_data_url(source_image, size), time=seconds
            )
            if (stylized_index := stylized_indices.get(number)) is not None:
                try:
                    stylized_image = renderer.render_image(after, stylized_index, viewport, size, is_final=is_final)
                    source_mass = compute_frame_mass(before, index)
                except CacheError as error:
                    page_reporter.notify(str(error))
                    frame = replace(frame, state="unreadable")
                else:
                    flicker = flicker_metric(index, after, stylized_index, viewport) if flicker_metric else None
                    frame = replace(
                        frame,
                        after=encode_jpeg_data_url(stylized_image, size),
                        style=style_metric(index, after, stylized_index, viewport) if style_metric else None,
                        flicker=flicker if number - step in stylized_indices else None,
                        mass=compute_frame_mass(after, stylized_index) / source_mass - 1 if source_mass else None,
                    )
            yield frame
            reporter.advance(1)


def _format_setting_value(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_format_setting_value, value))
    return value if isinstance(value, str) else f"{value:.4g}" if isinstance(value, float) else json.dumps(value)
