"""A labelled contact sheet of one frame, over every combination of some settings."""

import itertools
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from vfx_stylize.errors import OutputError, SettingsError
from vfx_stylize.outputs.images import PREVIEW, save_image
from vfx_stylize.outputs.ownership import check_outputs
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.pipeline.stylize import stylize_files
from vfx_stylize.pipeline.validation import load_styles
from vfx_stylize.progress import Progress, ProgressReporter
from vfx_stylize.settings import VIEW_SETTINGS, Settings, list_input_paths, map_paths
from vfx_stylize.sources.shot_files import PathLike, ShotFiles

MAX_TILES = 64
LABEL_LINE_HEIGHT = 16
"""The height of a line of a label, in pixels."""
PROGRESS_PER_TILE = 100


def check_wedge(
    source: PathLike, output: Path, vary: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any], overwrite: bool
) -> tuple[ShotFiles, list[Settings]]:
    """Validate a wedge, and return the shot and each tile's settings."""
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise OutputError(output, f"its extension {output.suffix!r} is not an image format", "End it with .png or .jpg")
    tile_count = math.prod(len(values) for values in vary.values())
    if not vary or not 0 < tile_count <= MAX_TILES or any(isinstance(values, str) for values in vary.values()):
        cause = f"it gives {tile_count if vary else 'no'} combinations"
        raise SettingsError("vary", cause, f"Give lists of values for 1 to {MAX_TILES}, as in strength=0.5,1")
    tiles = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    tile_settings = [Settings.from_mapping({**overrides, **tile}) for tile in tiles]
    shot = ShotFiles.from_pattern(source)
    inputs = [*shot.files.values(), *(path for settings in tile_settings for path in list_input_paths(settings))]
    check_outputs([output], inputs, None if overwrite else PREVIEW)
    for settings in tile_settings:
        load_styles(settings)
    return shot, tile_settings


def get_middle_frame(shot: ShotFiles, settings: Settings) -> int:
    numbers = shot.select_frames(settings.frames)
    return numbers[len(numbers) // 2]


def write_wedge(
    source: PathLike,
    output: Path,
    vary: Mapping[str, Sequence[Any]],
    size: int,
    overrides: Mapping[str, Any],
    reporter: ProgressReporter,
    overwrite: bool,
) -> None:
    """The last setting in `vary` changes along each row. The frame is the middle one of `frames`, or of the shot."""
    shot, tile_settings = check_wedge(source, output, vary, overrides, overwrite)
    tile_count = len(tile_settings)
    reporter.set_total(PROGRESS_PER_TILE * tile_count)
    # One renderer draws all tiles, so that a wedge of `quality` compares only the solves.
    is_final = any(settings.quality == "final" for settings in tile_settings)
    images = [_render_tile(shot, settings, size, is_final, reporter) for settings in tile_settings]
    column_count = (
        len(list(vary.values())[-1]) if len(vary) > 1 else min(tile_count, math.ceil(math.sqrt(2 * tile_count)))
    )
    width, height = (max(sides) for sides in zip(*(image.size for image in images), strict=True))
    height += LABEL_LINE_HEIGHT * len(vary) + 8
    sheet = Image.new("RGB", (column_count * width, math.ceil(tile_count / column_count) * height))
    font = ImageFont.load_default(LABEL_LINE_HEIGHT - 3)
    for index, (settings, image) in enumerate(zip(tile_settings, images, strict=True)):
        left, top = index % column_count * width, index // column_count * height
        sheet.paste(image, (left, top))
        varied = map_paths({name: getattr(settings, name) for name in vary}, lambda path: Path(path).name)
        label = "\n".join(f"{name} {' '.join(v) if isinstance(v, list | tuple) else v}" for name, v in varied.items())
        ImageDraw.Draw(sheet).text((left + 6, top + image.height), label, "white", font)
    save_image(output, sheet)


def _render_tile(
    shot: ShotFiles, settings: Settings, size: int, is_final: bool, reporter: ProgressReporter
) -> Image.Image:
    import torch

    from vfx_stylize.kernels.device import use_device
    from vfx_stylize.preview_renderer import PreviewRenderer
    from vfx_stylize.review.preview import match_source

    number, done = get_middle_frame(shot, settings), 0
    frame_files = ShotFiles(shot.pattern, {number: shot.files[number]})
    paintings = [f"{frame}={image}" for frame, image in settings.parse_paintings().items() if frame == number]
    frame_settings = replace(settings, frames=None, save_edits=False, paint_over=tuple(paintings))

    def on_progress(progress: Progress) -> None:
        nonlocal done
        reporter.advance((tile_done := PROGRESS_PER_TILE * progress.done // progress.total) - done)
        done = tile_done

    with tempfile.TemporaryDirectory(prefix="vfx-stylize-") as directory:
        output = Path(directory, "tile" + "".join(shot.files[number].suffixes[-2:]))
        report = stylize_files(frame_files, output, frame_settings, ProgressReporter(on_progress))
        values = {name: getattr(settings, name) for name in (*VIEW_SETTINGS, "device", "threads")}
        view = Settings.from_mapping(values | {"renderer": report.renderer})
        before = open_files(frame_files, [number], view, reporter)
        after = open_files(ShotFiles(shot.pattern, {number: output}), [number], view, reporter)
        stylized = match_source(after.source, before.source)
        with use_device(view.device, view.threads) as device, torch.no_grad():
            renderer = PreviewRenderer(before, device)
            return Image.fromarray(
                renderer.render_image(stylized, 0, renderer.get_viewport(0), size, is_final=is_final)
            )
