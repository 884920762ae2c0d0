"""Runs a sample simulation: parameter validation, output locking, device selection and the frame loop."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, Protocol

from vfx_stylize import Progress, Settings
from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.device import use_device
from vfx_stylize.outputs.lock import lock_output
from vfx_stylize.outputs.ownership import check_outputs, get_cache_kind

type FrameCallback = Callable[[int, int], None]
"""Called with the number of frames written and the total frame count."""


class Simulation(Protocol):
    def advance(self, seconds: float) -> None: ...

    def write_frame(self, path: Path) -> None: ...


def validate_timing(frame_count: int, fps: float) -> None:
    if frame_count < 1:
        raise SettingsError("frames", f"the frame count is {frame_count}", "Use 1 or more")
    if not 0 < fps < math.inf:
        raise SettingsError("fps", f"{fps} is not a valid frame rate", "Use a positive number, such as 24")


def validate_range(name: str, value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        raise SettingsError(
            name, f"{value} is too {'low' if value < minimum else 'high'}", f"Use {minimum} to {maximum}"
        )


def lock_outputs(
    directory: str | os.PathLike[str],
    name: str,
    frame_count: int,
    parameters: object,
    overwrite: bool,
    *extra_paths: Path,
) -> AbstractContextManager[None]:
    """Verify that the frames of pattern `name` and `extra_paths` may be replaced, and lock them for `parameters`."""
    paths = [Path(directory, name.replace("####", f"{frame:04d}")) for frame in range(1, frame_count + 1)]
    paths += extra_paths
    check_outputs(paths, [], None if overwrite else get_cache_kind("sample"))
    return lock_output(Path(directory, name), paths, repr(parameters))


def write_frames(
    simulation: Simulation,
    output_directory: str | os.PathLike[str],
    name: str,
    frame_count: int,
    fps: float,
    on_frame: FrameCallback | None,
) -> str:
    """Write frames 1 to `frame_count`, substituting each number for #### in `name`. Return the path pattern."""
    for frame in range(1, frame_count + 1):
        simulation.advance(1 / fps)
        simulation.write_frame(Path(output_directory, name.replace("####", f"{frame:04d}")))
        if on_frame:
            on_frame(frame, frame_count)
    return str(Path(output_directory, name))


def simulate(
    kind: Literal["plume", "fire", "liquid"],
    output_directory: str,
    settings: Settings,
    on_progress: Callable[[Progress], None],
    **options: Any,
) -> str:
    """Run `write_<kind>(**options)` on the device and threads in `settings`. Return the path pattern of the frames."""
    write_sample: Callable[..., str] = resolve_name(f"{__package__}.{kind}:write_{kind}")
    with use_device(settings.device, settings.threads) as device:
        options |= {"fps": settings.fps, "device": str(device)}
        return write_sample(
            output_directory, on_frame=lambda completed, total: on_progress(Progress(completed, total)), **options
        )
