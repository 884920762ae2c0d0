"""The review page of a finished shot, and installation checks."""

from pathlib import Path
from typing import Any, Literal

from vfx_stylize.api.arguments import SIZE_SPEC, OnNotice, OnProgress, PathLike
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.review.doctor import Check, run_checks
from vfx_stylize.settings import Settings, get_absolute_path

__all__ = ["Check", "doctor", "report"]


def report(
    source: PathLike,
    stylized: PathLike,
    *,
    output: PathLike,
    size: int = 720,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **settings: Any,
) -> None:
    """Write one HTML page with a before-and-after player, and plots of each frame's style, flicker, mass and time.

    `size` is the longer side of each image in pixels. The `settings` of the view and the renderer apply, with
    `frames` and `style`; by default they are what the stylized shot was made with. `quality="final"` path-traces.
    """
    from vfx_stylize.review.report import write_report

    path, size = Path(get_absolute_path(output)), SIZE_SPEC.validate_value("size", size)
    write_report(source, stylized, path, size, settings, ProgressReporter(on_progress, on_notice), overwrite)


def doctor(
    *, device: Literal["cpu", "cuda"] | None = None, weights: PathLike | None = None, warm: bool = False
) -> list[Check]:
    """Check the libraries, the device, the weights and the kernels, without using the network.

    A run with these settings would fail if any check's state is "failed". `warm` compiles every kernel into the cache.
    """
    return list(run_checks(Settings.from_mapping({"device": device, "weights": weights}), warm))
