"""Time a repeated default-look draft of the VDB file FRAME through Stylize Volume's cook, against a warm API call.

Times are CPU seconds on one thread, of this process and the worker together; reading the worker's needs Linux.
Houdini is the tests' mock `hou` module, which reads and writes files with our own codecs. That time is reported too.
"""

import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from types import ModuleType

import click

import vfx_stylize
from vfx_stylize_cli.process import configure_process

ROOT = Path(__file__).parents[1]


@cache
def import_houdini_mock() -> tuple[ModuleType, ModuleType]:
    """Return the tests' `hou` and `houdini_scenes` modules, whose workers will use this interpreter."""
    sys.path[:0] = [str(ROOT / path) for path in ("tests", "houdini_hda/scripts/python", "houdini_hda/tools")]
    os.environ["VFX_STYLIZE_PYTHON"] = sys.executable
    return importlib.import_module("hou"), importlib.import_module("houdini_scenes")


def read_cpu_seconds() -> float:
    """Return the CPU time of this process and of the bridge's workers."""
    workers = importlib.import_module("vfx_stylize_bridge.worker")._live_workers
    statistics = [Path(f"/proc/{worker.process.pid}/stat").read_text().rpartition(")")[2].split() for worker in workers]
    tick_count = sum(int(user) + int(system) for user, system in (fields[11:13] for fields in statistics))
    return time.process_time() + tick_count / os.sysconf("SC_CLK_TCK")


def measure_cpu_seconds(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    start = read_cpu_seconds()
    function(*arguments, **keywords)
    return read_cpu_seconds() - start


def record_seconds(function: Callable[..., None], durations: list[float]) -> Callable[..., None]:
    return lambda *arguments: durations.append(measure_cpu_seconds(function, *arguments))


@click.command(help=__doc__)
@click.argument("frame_path", metavar="FRAME", type=click.Path(exists=True, dir_okay=False))
@click.option("--repeats", "repeat_count", type=click.IntRange(1), default=5, show_default=True)
def main(frame_path: str, repeat_count: int) -> None:
    configure_process()
    hou, scenes = import_houdini_mock()
    geometry, io_durations, rows = hou.Geometry(), [], []
    geometry.loadFromFile(frame_path)
    for name in ("loadFromFile", "saveToFile"):
        setattr(hou.Geometry, name, record_seconds(getattr(hou.Geometry, name), io_durations))

    with tempfile.TemporaryDirectory() as directory:
        node = scenes.create_asset(
            scenes.start_session(directory),
            "stylize_volume",
            lambda _: geometry,
            style="swirls",
            use_threads=1,
            threads=1,
        )
        for seed in range(repeat_count + 1):  # A new seed invalidates the previous draft.
            node.setParms({"seed": seed})
            io_durations.clear()
            cook = measure_cpu_seconds(scenes.cook_geometry, node)
            settings = {"style": "swirls", "threads": 1, "quality": "draft", "seed": seed}
            output = Path(directory, str(seed), "draft.vdb")
            api = measure_cpu_seconds(vfx_stylize.stylize, frame_path, output, **settings)
            rows.append((cook, api, cook / api - 1))
            click.echo(f"Draft {seed}: cook {cook:.2f} s, of which mock I/O {sum(io_durations):.2f} s; API {api:.2f} s")

    cook, api, overhead = map(median, zip(*rows[1:], strict=True))
    click.echo(f"Median after the first: cook {cook:.2f} s, API {api:.2f} s, overhead {overhead:.1%}")


if __name__ == "__main__":
    main()
