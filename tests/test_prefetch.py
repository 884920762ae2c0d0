"""Decoding overlaps the solve."""

import threading
from collections import Counter

import vfx_stylize
import volume_fixtures
from vfx_stylize.caches.vdb.cache import VdbCache
from vfx_stylize.pipeline import run


def test_each_grid_is_decoded_once_on_the_reader_thread(tmp_path, monkeypatch):
    for number, frame in enumerate(volume_fixtures.make_shot(6), 1):
        vfx_stylize.write(tmp_path / f"in.{number}.vdb", {name: grid[::2, ::2, ::2] for name, grid in frame.items()})
    reads, read_volume, count_steps = [], VdbCache.read_volume, run._count_steps

    def record_read(cache, index):
        reads.append((cache.path.name, index, threading.current_thread().name))
        return read_volume(cache, index)

    monkeypatch.setattr(VdbCache, "read_volume", record_read)
    # Frames are also decoded to measure the shot, which ends before the steps are counted.
    monkeypatch.setattr(run, "_count_steps", lambda *arguments: reads.clear() or count_steps(*arguments))
    settings = volume_fixtures.QUICK | {"quality": "draft", "style_size": 24, "smoothing": 0.5}
    vfx_stylize.stylize(tmp_path / "in.#.vdb", tmp_path / "out.#.vdb", **settings)
    assert set(Counter(read[:2] for read in reads).values()) == {1}
    assert all(thread.startswith("vfx-stylize-reader") for *_, thread in reads)
