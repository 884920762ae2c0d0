"""Time each feature at its default quality, through the API, the command and the Houdini bridge.

Times are CPU seconds on one thread. The API and the bridge are timed warm, and the command from its start. The floor
is the part of a run that is spent in our kernels, convolutions, matrix products and Blosc. The samples stay in WORK.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import blosc
import click
import warp as wp
from torch.utils._python_dispatch import TorchDispatchMode

import vfx_stylize
from benchmarks import common
from benchmarks.common import COMMAND, format_flags, measure_command
from benchmarks.houdini_bridge import import_houdini_mock, measure_cpu_seconds
from vfx_stylize_cli.process import configure_process

FRAME_COUNT = 2
SAMPLE_FLAGS = {
    "plume": ("--resolution", 96),
    "fire": ("--resolution", 64),
    "liquid": ("--particles", 64000, "--surface"),
}
STYLE_SETTINGS = {"style": "cells"}
UNLIT_SETTINGS = STYLE_SETTINGS | {"renderer": "unlit"}
FLOOR_OPERATIONS = {"convolution", "convolution_backward", "mkldnn_convolution", "conv2d", "mm", "addmm", "bmm"}


class FloorTimer(TorchDispatchMode):
    """Sums the time of `FLOOR_OPERATIONS`, and of the functions that it wraps."""

    seconds = 0.0

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: object, **keywords: object) -> Any:
            start = time.thread_time()
            result = function(*arguments, **keywords)
            self.seconds += time.thread_time() - start
            return result

        return call_function

    def __torch_dispatch__(self, function: Any, types: object, arguments: Any = (), keywords: Any = None) -> Any:
        is_timed = function.overloadpacket.__name__ in FLOOR_OPERATIONS
        return (self.wrap_function(function) if is_timed else function)(*arguments, **keywords or {})


@dataclass(frozen=True)
class Feature:
    sample: str
    settings: dict[str, Any] = field(default_factory=dict)
    function_name: str = "stylize"
    output_name: str | None = None
    """By default the input's file name."""

    def get_arguments(self, source: Path, directory: Path) -> tuple[list[Path], dict[str, Any]]:
        output = directory / (self.output_name or source.name)
        if self.function_name == "convert":
            return [source, output], self.settings
        settings = self.settings | {"threads": 1, "device": "cpu"}
        return (
            ([source, output], settings)
            if self.function_name == "stylize"
            else ([source], settings | {"output": output})
        )

    def time_api(self, source: Path, directory: Path) -> float:
        (paths, settings), start = self.get_arguments(source, directory), time.process_time()
        getattr(vfx_stylize, self.function_name)(*paths, **settings)
        return time.process_time() - start

    def time_floor(self, source: Path, directory: Path) -> float:
        with FloorTimer() as timer, ExitStack() as stack:
            for module, name in (wp, "launch"), (blosc, "compress"), (blosc, "decompress"):
                stack.enter_context(patch.object(module, name, timer.wrap_function(getattr(module, name))))
            self.time_api(source, directory)
        return timer.seconds

    def time_command(self, source: Path, directory: Path) -> float:
        paths, settings = self.get_arguments(source, directory)
        subcommand = self.function_name.replace("stylize", "run")
        return measure_command(COMMAND, subcommand, *paths, *format_flags(settings)).cpu_seconds

    def time_bridge(self, source: Path, directory: Path) -> float | None:
        """Time Save to Disk or Train, with the export of the input. Other features have no button."""
        if self.function_name not in ("stylize", "train"):
            return None
        hou, scenes = import_houdini_mock()
        frames = [hou.Geometry() for _ in range(FRAME_COUNT)]
        for frame_number, frame in enumerate(frames, 1):
            frame.loadFromFile(str(source).replace("####", f"{frame_number:04d}"))
        asset_name = "stylize_particles" if self.sample == "liquid" else "stylize_volume"
        asset_name = "train_style" if self.function_name == "train" else asset_name
        parent = scenes.start_session(directory)
        node = scenes.create_asset(parent, asset_name, lambda number: frames[round(number) - 1])
        settings = self.settings | {"threads": 1, "device": "cpu"}
        toggles = {f"use_{name}": 1 for name in settings if node.parm(f"use_{name}")}
        node.setParms(settings | toggles | {"f": (1, FRAME_COUNT, 1)})
        seconds = measure_cpu_seconds(scenes.press_button, node, "execute")
        if not (status := scenes.get_status(node)).startswith("Current"):
            raise click.ClickException(status)
        return seconds


FEATURES = {
    "Default look": Feature("plume", STYLE_SETTINGS),
    "From a camera": Feature("plume", STYLE_SETTINGS | {"camera": "front"}),
    "Level set": Feature("surface", STYLE_SETTINGS),
    "Unlit": Feature("plume", UNLIT_SETTINGS),
    "Lagrangian smoke": Feature("plume", UNLIT_SETTINGS | {"method": "lagrangian"}),
    "Fire": Feature("fire", STYLE_SETTINGS | {"renderer": "fire"}),
    "Liquid": Feature("liquid", STYLE_SETTINGS),
    "Colour": Feature("plume", STYLE_SETTINGS | {"attributes": "colour"}),
    "Nearest": Feature("plume", UNLIT_SETTINGS | {"nearest": 1}),
    "Histogram": Feature("plume", UNLIT_SETTINGS | {"histogram": 1}),
    "Content": Feature("plume", UNLIT_SETTINGS | {"content": 1}),
    "Pattern": Feature("plume", {"pattern": "net", "renderer": "unlit"}),
    "Prompt": Feature("plume", {"prompt": "roses", "renderer": "unlit"}),
    "Trained model": Feature("plume", {"model": "cells"}),
    "Colour network": Feature("plume", {"style": "cells", "method": "network", "attributes": "colour"}),
    "Training": Feature("plume", {"style": "cells", "steps": 8, "preview_every": 0}, "train", "output.safetensors"),
    "Preview, unlit": Feature("plume", {"renderer": "unlit"}, "preview", "output.mp4"),
    "Preview, lit": Feature("plume", {"renderer": "lit"}, "preview", "output.mp4"),
    "Preview, liquid": Feature("liquid", {}, "preview", "output.mp4"),
    "VDB to .bgeo.sc": Feature("plume", {}, "convert", "plume.####.bgeo.sc"),
    "VDB to HDF5": Feature("plume", {}, "convert", "plume.####.h5"),
    "VDB to npz": Feature("plume", {}, "convert", "plume.####.npz"),
    "Points to classic": Feature("liquid", {}, "convert", "liquid.####.bhclassic"),
    "Points to USD": Feature("liquid", {}, "convert", "liquid.####.usdc"),
}


def create_sample(work_directory: Path, name: str) -> Path:
    solver = name.replace("surface", "liquid")
    if not (directory := work_directory / solver).exists():
        flags = *SAMPLE_FLAGS[solver], "--frames", FRAME_COUNT, "--seed", 5
        measure_command(COMMAND, "sample", solver, directory, *flags)
    return directory / f"{name}.####.{'bgeo.sc' if name == 'liquid' else 'vdb'}"


def measure_feature(feature: Feature, source: Path, output_root: Path) -> list[str]:
    """Each run writes into a new directory, so that it finds no finished frames. The floor's run warms the API."""

    def measure_run(timer: Callable[[Path, Path], float | None]) -> str:
        seconds = timer(source, Path(tempfile.mkdtemp(dir=output_root)))
        return "" if seconds is None else f"{seconds:.2f}"

    measure_run(replace(feature, settings=feature.settings | {"steps": 2}).time_bridge)
    return list(map(measure_run, (feature.time_floor, feature.time_api, feature.time_command, feature.time_bridge)))


@click.command(help=__doc__)
@common.work_directory_argument
@click.argument("names", nargs=-1, type=click.Choice(list(FEATURES)))
def main(work_directory: Path, names: list[str]) -> None:
    configure_process()
    work_directory.mkdir(parents=True, exist_ok=True)
    common.print_header("Feature", "Floor", "API", "Command", "Bridge")
    with tempfile.TemporaryDirectory(dir=work_directory) as output_root:
        for name in names or FEATURES:
            source = create_sample(work_directory, FEATURES[name].sample)
            common.print_row(name, *measure_feature(FEATURES[name], source, Path(output_root)))


if __name__ == "__main__":
    main()
