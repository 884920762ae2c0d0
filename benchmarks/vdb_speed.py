"""Time reading and writing a VDB against OpenVDB's own C++, each in a process of its own.

Each side reads the file that OpenVDB made into NumPy arrays, then writes those arrays to a new file.
Our time includes flushing the file to the disk, which OpenVDB does not do.
OPENVDB_PYTHON selects the interpreter that has OpenVDB; by default it is the one that `make setup` installs.
"""

# The OpenVDB interpreter runs this file too, so it imports only NumPy at module level.
import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

OPENVDB_PYTHON = os.environ.get("OPENVDB_PYTHON", str(Path(__file__).parents[1] / ".openvdb/bin/python"))


def make_source(path: Path, millions: float) -> None:
    """Write a noisy sphere of fog."""
    import openvdb

    width = round((millions * 1e6 * 6 / np.pi) ** (1 / 3)) + 2
    axis = np.linspace(-1, 1, width, dtype=np.float32)
    y, z = np.meshgrid(axis, axis, indexing="ij")
    grid = openvdb.FloatGrid()
    grid.name = "density"
    for start in range(0, width, 8):
        x = axis[start : start + 8, None, None]
        slab = np.maximum(1 - x * x - y * y - z * z, 0) * (1.2 + np.sin(9 * x + 4 * y) * np.cos(7 * y * z))
        grid.copyFromArray(slab, (start, 0, 0))
    openvdb.write(str(path), [grid])


def copy_with_openvdb(source: Path, output: Path) -> Iterator[int]:
    """Yield the active voxel count after reading, and again after writing."""
    import openvdb

    grid = openvdb.read(str(source), "density")
    low, _ = grid.evalActiveVoxelBoundingBox()
    dense = np.empty(grid.evalActiveVoxelDim(), np.float32)
    grid.copyToArray(dense, low)
    yield grid.activeVoxelCount()
    grid.clear()
    grid.copyFromArray(dense, low)
    openvdb.write(str(output), [grid])
    yield grid.activeVoxelCount()


def copy_with_vfx_stylize(source: Path, output: Path) -> Iterator[int]:
    from vfx_stylize.caches.vdb import VdbCache

    cache = VdbCache(source)
    volume = cache.read_volume(0)
    yield int(np.count_nonzero(volume.active))
    # A new Volume object counts as an edit, so every leaf is encoded again.
    cache.save(output, {0: replace(volume)})
    yield VdbCache(output).grids[0].voxel_count or 0


def measure_copy(copy_volume: Callable[[Path, Path], Iterator[int]], source: Path, repeats: int) -> dict[str, float]:
    """Return the fastest of `repeats` runs, after a warm-up run."""
    runs, output = [], source.with_name("output.vdb")
    for _ in range(1 + repeats):
        cpu_start, start = time.process_time(), time.perf_counter()
        (voxels, read), (written_count, end) = ((count, time.perf_counter()) for count in copy_volume(source, output))
        assert voxels == written_count
        runs.append(
            {"read": read - start, "write": end - read, "total": end - start, "cpu": time.process_time() - cpu_start}
        )
        size = output.stat().st_size
        output.unlink()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return min(runs[1:], key=lambda run: run["total"]) | {"voxels": voxels, "peak": peak / 2**20, "size": size / 2**20}


def compare_codecs(millions: float, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        options = [__file__, f"--millions={millions}", f"--repeats={repeats}", f"--source={directory}/source.vdb"]
        subprocess.run([OPENVDB_PYTHON, *options, "--side=make"], check=True)
        reference = json.loads(subprocess.check_output([OPENVDB_PYTHON, *options, "--side=openvdb"]))
        ours = json.loads(subprocess.check_output([sys.executable, *options, "--side=ours"]))
    assert ours["voxels"] == reference["voxels"]
    print(f"{ours['voxels']:,} active voxels")
    print(f"{'':12}{'read s':>9}{'write s':>9}{'total s':>9}{'CPU s':>9}{'peak MiB':>10}{'file MiB':>10}")
    for name, row in (("OpenVDB", reference), ("vfx-stylize", ours)):
        seconds = "".join(f"{row[key]:9.3f}" for key in ("read", "write", "total", "cpu"))
        print(f"{name:12}{seconds}{row['peak']:10.0f}{row['size']:10.1f}")
    wall_ratio, cpu_ratio = (ours[key] / reference[key] for key in ("total", "cpu"))
    print(f"ours / OpenVDB: {wall_ratio:.2f} in time, {cpu_ratio:.2f} in CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, default=10, help="active voxels, in millions")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--source", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side == "make":
        make_source(options.source, options.millions)
    elif options.side:
        copy_volume = copy_with_vfx_stylize if options.side == "ours" else copy_with_openvdb
        print(json.dumps(measure_copy(copy_volume, options.source, options.repeats)))
    else:
        compare_codecs(options.millions, options.repeats)


if __name__ == "__main__":
    main()
