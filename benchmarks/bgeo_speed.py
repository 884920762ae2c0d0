"""Time reading and writing a .bgeo.sc file of particles against its Blosc compression alone."""

import os
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import blosc
import click
import numpy as np

import vfx_stylize
from benchmarks.common import DIRECTORY, measure_seconds, print_header, print_row
from vfx_stylize.caches.formats import open_cache, save_cache
from vfx_stylize.caches.houdini.container import CHUNK_BYTES, read_decompressed


def make_particles(point_count: int) -> dict[str, np.ndarray]:
    """As a FLIP solver writes them: sorted in space, with a smooth velocity and shuffled ids."""
    rng = np.random.default_rng(0)
    positions = rng.random((point_count, 3), np.float32)
    positions[:, 0] = np.linspace(0, 4, point_count, dtype=np.float32)
    ids = np.arange(point_count, dtype=np.int32)
    rng.shuffle(ids)
    return {"P": positions, "v": np.sin(positions), "id": ids, "pscale": np.full(point_count, 0.02, np.float32)}


def measure_fastest(function: Callable[[], object], repeat_count: int, output: Path | None = None) -> float:
    """Return the minimum wall seconds. `output` is deleted between runs."""
    seconds = []
    for _ in range(repeat_count):
        seconds.append(measure_seconds(function))
        if output:
            output.unlink()
    return min(seconds)


def measure_codec(source: Path, repeat_count: int) -> tuple[float, float]:
    """Time decoding every attribute; then saving new positions, with new bounds and an fsync."""
    read_seconds = measure_fastest(lambda: open_cache(source).read_points(), repeat_count)
    cache, output = open_cache(source), source.with_name("output.bgeo.sc")
    positions = cache.read_points().positions + np.float32(0.01)

    def write_positions() -> None:
        save_cache(cache.with_point_attributes({"P": positions}), output, {})

    return read_seconds, measure_fastest(write_positions, repeat_count, output)


def measure_blosc(source: Path, repeat_count: int) -> tuple[float, float]:
    """Time the same chunks from memory to memory, discarding each result."""

    def compress_chunk(chunk: bytes) -> bytes:
        return blosc.compress(chunk, 4, 9, blosc.SHUFFLE, "lz4")

    data = read_decompressed(source)
    chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
    compressed = list(map(compress_chunk, chunks))
    read_seconds = measure_fastest(lambda: sum(map(len, map(blosc.decompress, compressed))), repeat_count)
    return read_seconds, measure_fastest(lambda: sum(map(len, map(compress_chunk, chunks))), repeat_count)


def measure_disk(source: Path, repeat_count: int) -> float:
    data, output = source.read_bytes(), source.with_suffix(".raw")

    def write_data() -> None:
        with output.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())

    return measure_fastest(write_data, repeat_count, output)


@click.command(help=__doc__)
@click.option("--millions", default=5.0, show_default=True, help="Points, in millions.")
@click.option("--repeats", "repeat_count", default=9, show_default=True)
@click.option("--directory", type=DIRECTORY, help="Where to write; by default the system's temporary directory.")
def main(millions: float, repeat_count: int, directory: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as work_directory:
        source, point_count = Path(work_directory, "source.bgeo.sc"), round(millions * 1e6)
        vfx_stylize.write(source, make_particles(point_count))
        codec_seconds = measure_codec(source, repeat_count)
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        blosc_seconds = measure_blosc(source, repeat_count)
        click.echo(f"{point_count:,} points, {source.stat().st_size / 2**20:.0f} MiB on disk, peak {peak_mib:.0f} MiB")
        click.echo(f"A plain write and fsync of as many bytes takes {measure_disk(source, repeat_count):.3f} s")
    print_header("Operation", "Ours, seconds", "Blosc alone", "Ratio")
    columns = ((*seconds, sum(seconds)) for seconds in (codec_seconds, blosc_seconds))
    for name, codec, floor in zip(("read", "write", "both"), *columns, strict=True):
        print_row(name, codec, floor, codec / floor)


if __name__ == "__main__":
    main()
