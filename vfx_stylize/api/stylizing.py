"""Reading, writing, stylizing, rendering and converting frames and shots."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.api.arguments import SIZE_SPEC, OnNotice, OnProgress, PathLike
from vfx_stylize.api.keywords import Keywords
from vfx_stylize.caches.frame import Frame
from vfx_stylize.errors import SettingsError
from vfx_stylize.progress import ProgressReporter, Report
from vfx_stylize.setting_spec import Spec
from vfx_stylize.settings import Settings, get_absolute_path

_WORKERS_SPEC = Spec(int, "", "", low=1, high=256)
_TURNTABLE_SPEC = Spec(int, "", "", low=0, high=3600)


def read(path: PathLike, *, grids: Collection[str] | None = None, points: bool = True) -> Frame:
    """Read one file's particles and `grids`, by default every float or vector grid."""
    from vfx_stylize.caches.formats import open_cache

    return Frame.read(open_cache(get_absolute_path(path)), [grids] if isinstance(grids, str) else grids, points)


def write(
    path: PathLike, frame: Any, *, voxel_size: float = 1.0, overwrite: bool = False, on_notice: OnNotice = None
) -> None:
    """Write any frame that `stylize` takes, in the format that the extension names.

    For a `Frame`, the rest of its file passes through. Data that the format cannot hold is reported to `on_notice`.
    """
    from vfx_stylize.pipeline.file_tools import write_frame

    write_frame(Path(get_absolute_path(path)), frame, voxel_size, ProgressReporter(None, on_notice).notify, overwrite)


def draw(
    frame: Any,
    *,
    like: Any = None,
    number: int = 1,
    size: int = 512,
    voxel_size: float = 1.0,
    **settings: Unpack[Keywords],
) -> NDArray[np.uint8]:
    """Render any frame that `stylize` takes, as (rows, columns, 3) pixels with `size` along the longer side.

    The framing, extinction and light are fitted to `like`, such as the frame's source, or else to `frame` itself.
    A camera file is evaluated at frame `number`. `quality="final"` path-traces lit smoke.
    """
    size, validated = SIZE_SPEC.validate_value("size", size), Settings.from_mapping(settings)
    from vfx_stylize.review.preview import render_frame

    return render_frame(frame, like, number, size, voxel_size, validated)


@overload
def stylize(
    source: PathLike,
    output: PathLike,
    *,
    workers: int = 1,
    force: bool = False,
    overwrite: bool = False,
    save_settings: PathLike | None = None,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> Report: ...
@overload
def stylize[Frames](
    source: Frames,
    *,
    voxel_size: float = 1.0,
    save_settings: PathLike | None = None,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> Frames: ...
def stylize(
    source: Any,
    output: PathLike | None = None,
    *,
    workers: int = 1,
    force: bool = False,
    overwrite: bool = False,
    voxel_size: float = 1.0,
    save_settings: PathLike | None = None,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> Any:
    """Give smoke, particles or a surface the style of an image. `settings` are the fields of `Settings`.

    With a file or a frame pattern as `source`, write `output` and return a `Report`. Finished frames and decided
    defaults are kept, unless `force` is set. `workers` processes share the work, and get GPUs round-robin. An existing
    file that is not a stylized or converted cache is replaced only with `overwrite`.

    `save_settings` is a TOML file to write for `read_settings`, with `settings` and the defaults that were decided.

    Otherwise `source` is one frame, or a list of frames, and the result has the same form. A frame is a density, or
    a mapping from grid names to fields, such as {"density": ..., "vel": ...}. A field is a `Volume`, an OpenVDB
    grid, or a NumPy, PyTorch or Warp array indexed [x, y, z] whose voxels are `voxel_size` wide. A frame of particles
    is a mapping from "P" and any other attributes, such as "v" and "id", to such arrays.
    """
    from vfx_stylize.pipeline.settings_file import check_settings_path
    from vfx_stylize.pipeline.stylize import stylize_files, stylize_memory
    from vfx_stylize.sources.shot_files import ShotFiles

    validated, reporter = Settings.from_mapping(settings), ProgressReporter(on_progress, on_notice)
    workers = _WORKERS_SPEC.validate_value("workers", workers)
    is_path = isinstance(source, str | os.PathLike)
    if is_path != (output is not None):
        cause = "a source path requires it, and frames in memory take none"
        raise SettingsError("output", cause, "Give both paths, or neither")
    settings_path = None if save_settings is None else Path(get_absolute_path(save_settings))
    if settings_path:
        check_settings_path(settings_path, validated, overwrite)
    if output is not None:
        files = ShotFiles.from_pattern(source)
        return stylize_files(files, output, validated, reporter, workers, force, overwrite, settings_path)
    if workers > 1:
        raise SettingsError("workers", "they require files, and the source is in memory", "Leave it out")
    if isinstance(source, list | tuple):
        return type(source)(stylize_memory(source, voxel_size, validated, reporter, settings_path))
    return stylize_memory([source], voxel_size, validated, reporter, settings_path)[0]


def apply(
    source: PathLike,
    solved: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> Report:
    """Write a shot again with other controls, without solving it. `solved` is the output of a run with `save_edits`.

    The `settings` that may change are strength, mask, outline, interior, keys for those, collider and displacement.
    """
    from vfx_stylize.pipeline.reapply import ApplyJob

    return ApplyJob(source, solved, output, settings, ProgressReporter(on_progress, on_notice), overwrite).run()


def preview(
    source: PathLike,
    stylized: PathLike | None = None,
    *,
    output: PathLike,
    size: int = 640,
    turntable: int = 0,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> None:
    """Render a shot, beside its stylized version if given, as a PNG sheet, a GIF or an MP4.

    `size` is the longer side of each image in pixels. With `turntable`, the camera orbits once in that many images.
    The view and renderer `settings` apply, with `frames`, `grid`, `group`, `extinction` and `fps`. They default to
    those recorded in `stylized`. `quality="final"` path-traces lit smoke.
    """
    path, size = Path(get_absolute_path(output)), SIZE_SPEC.validate_value("size", size)
    turntable = _TURNTABLE_SPEC.validate_value("turntable", turntable)
    from vfx_stylize.review.preview import write_preview

    write_preview(
        source, stylized, path, size, turntable, settings, ProgressReporter(on_progress, on_notice), overwrite
    )


def wedge(
    source: PathLike,
    *,
    output: PathLike,
    vary: Mapping[str, Sequence[Any]],
    size: int = 400,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Unpack[Keywords],
) -> None:
    """Stylize one frame with every combination in `vary`, which lists values by setting, and draw a labelled sheet."""
    path, size = Path(get_absolute_path(output)), SIZE_SPEC.validate_value("size", size)
    from vfx_stylize.review.wedge import write_wedge

    write_wedge(source, path, vary, size, settings, ProgressReporter(on_progress, on_notice), overwrite)


def info(source: PathLike, *, frame: int | None = None) -> Mapping[str, Any]:
    """Return a shot's frame range and gaps, and the contents of `frame` (by default the first), as JSON types."""
    from vfx_stylize.pipeline.inputs.description import describe_shot

    return describe_shot(source, frame)


def convert(
    source: PathLike,
    output: PathLike,
    *,
    frames: str | None = None,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
) -> None:
    """Write a shot in the format that `output`'s extension names. Lost data is reported to `on_notice`."""
    from vfx_stylize.pipeline.file_tools import convert_files

    convert_files(source, output, frames, ProgressReporter(on_progress, on_notice), overwrite)


def check_output(
    output: PathLike, *, frames: str | None = None, inputs: Sequence[PathLike] = (), overwrite: bool = False
) -> None:
    """Raise the `OutputError` that `stylize` would for the existing files of `output`, if it read `inputs`."""
    from vfx_stylize.caches.sequence import parse_frames
    from vfx_stylize.outputs.ownership import check_outputs
    from vfx_stylize.pipeline.run_notes import RunNotes

    notes = RunNotes(output)
    numbers = parse_frames(frames) if frames else notes.pattern.list_frames()
    check_outputs(map(notes.pattern.get_path, numbers), map(Path, map(get_absolute_path, inputs)), None)
    if not overwrite:
        notes.check_replaceable(numbers, with_edits=False)


def fetch_weights(folder: PathLike, network: Literal["vgg", "inception", "clip"] = "vgg") -> Path:
    """Store a network's weights in the directory `folder`, for the `weights` setting, and return their path.

    Every run needs VGG; `pattern` needs Inception as well, and `prompt` CLIP.
    """
    from vfx_stylize.sources import weights

    return weights.fetch_weights(get_absolute_path(folder), network)


def builtin_styles() -> dict[str, str]:
    """Return the description of each built-in style, by name."""
    from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES

    return {name: str(generator.__doc__) for name, generator in BUILTIN_STYLES.items()}


def export_styles(directory: PathLike, *, overwrite: bool = False) -> list[Path]:
    """Write each built-in style as the grey image `directory`/NAME.png, and return the paths."""
    from PIL import Image

    from vfx_stylize.outputs.images import PREVIEW, save_image
    from vfx_stylize.outputs.ownership import check_outputs
    from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES

    paths = {name: Path(get_absolute_path(directory), f"{name}.png") for name in BUILTIN_STYLES}
    check_outputs(paths.values(), [], None if overwrite else PREVIEW)
    for name, path in paths.items():
        save_image(path, Image.fromarray(np.round(255 * BUILTIN_STYLES[name]().clip(0, 1)).astype(np.uint8)))
    return list(paths.values())


def builtin_patterns() -> dict[str, str]:
    """Return the description of each preset of the `pattern` setting, by name."""
    from vfx_stylize.losses.pattern_presets import PATTERN_PRESETS

    return {name: pattern.description for name, pattern in PATTERN_PRESETS.items()}
