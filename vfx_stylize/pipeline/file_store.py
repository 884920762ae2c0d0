"""Results on disk, with what a later task or a restarted run needs to tell that they are current."""

import json
import time
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from vfx_stylize.caches.tensor_file import NamedArrays, read_arrays, read_metadata, write_arrays
from vfx_stylize.errors import OutputError
from vfx_stylize.pipeline.cache_keys import CacheKey, CacheKeys
from vfx_stylize.pipeline.result_store import FrameResult, ResultStore
from vfx_stylize.pipeline.shot_defaults import ShotDefaults
from vfx_stylize.pipeline.writer import FrameWriter
from vfx_stylize.settings import Settings
from vfx_stylize.temporal.keyframes import KeyframeGraph

DAMAGED_FILE_ERRORS = (KeyError, TypeError, ValueError)


class FileResultStore(ResultStore):
    def __init__(
        self,
        writer: FrameWriter,
        graph: KeyframeGraph,
        settings: Settings,
        cache_keys: CacheKeys,
        defaults: ShotDefaults,
    ) -> None:
        self.writer, self.graph, self.settings, self.notes = writer, graph, settings, writer.notes
        self.numbers, self.cache_keys, self.defaults = writer.shot.source.numbers, cache_keys, defaults
        cache_keys.defaults_hashes[self.numbers[0]] = defaults.content_hash
        self.keeps_keyframes = graph.is_chained
        self.checkpoints = graph.find_checkpoints() if graph.is_chained else set()
        """The keyframes that outlive the job. Solving them again on a GPU would not match the frames that are kept."""
        self.writes_request = True
        self._used_keyframes: set[int] = set()

    @contextmanager
    def open_for_writing(self, retained_keyframes: Collection[int]) -> Iterator[None]:
        """Write each frame while the next is solved. Keyframes are deleted once passed, but for those retained."""
        self._retained_keyframes, self._last_write_time = retained_keyframes, time.monotonic()
        self._pending_write: Future[None] | None = None
        with ThreadPoolExecutor(1, "vfx-stylize-writer") as self._executor:
            yield
        self._wait_for_write()
        self._delete_keyframes_before(len(self.numbers))

    def begin(self) -> None:
        self.write_notes()

    def write_notes(self) -> None:
        if self.writes_request:
            self.notes.write_request(self.writer.files.pattern, self.settings)
        self.notes.write_defaults(self.numbers[0], self.defaults)

    def is_current(self, index: int) -> bool:
        return self.notes.get_elapsed_seconds(self.numbers[index], self.cache_keys) is not None

    def write_frame(self, result: FrameResult) -> None:
        self._wait_for_write()
        started, self._last_write_time = self._last_write_time, time.monotonic()
        self._pending_write = self._executor.submit(self._write_with_manifest, result, self._last_write_time - started)

    def has_keyframe(self, index: int) -> bool:
        with suppress(*DAMAGED_FILE_ERRORS):
            return self.keeps_keyframes and self._has_current_key(index, read_metadata(self._get_keyframe_path(index)))
        return False

    def load_keyframe(self, index: int) -> NamedArrays | None:
        if not self.has_keyframe(index):
            return None
        self._used_keyframes.add(index)
        with suppress(*DAMAGED_FILE_ERRORS):
            arrays, metadata = read_arrays(self._get_keyframe_path(index))
            if metadata["crc"] == _compute_checksum(arrays) and self._has_current_key(index, metadata):
                return arrays
        self.writer.shot.source.notify(f"{self._get_keyframe_path(index)} is damaged, so it is solved again")
        return None

    def save_keyframe(self, index: int, arrays: NamedArrays) -> None:
        metadata = {
            "stamp": json.dumps(self._compute_key(index, [index], is_frame=False)),
            "crc": _compute_checksum(arrays),
        }
        self._used_keyframes.add(index)
        try:
            write_arrays(self.notes.get_keyframe_path(self.numbers[index], index in self.checkpoints), arrays, metadata)
        except OutputError as error:
            self.writer.shot.source.notify(f"A keyframe is not kept, and may be solved twice: it {error.cause}")

    def _wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()

    def _write_with_manifest(self, result: FrameResult, solve_seconds: float) -> None:
        index, started = result.index, time.monotonic()
        try:
            self.writer.write_frame(result)
            key = self._compute_key(index, self.graph.get_required_keyframes(index), is_frame=True)
            seconds = solve_seconds + time.monotonic() - started
            self.notes.write_manifest(self.numbers[index], key, self.settings, result.report, seconds)
        except OutputError:
            if not self.is_current(index):  # Otherwise a duplicate task finished first, and removed our partial file.
                raise
        self._delete_keyframes_before(index - self.graph.lookback)

    def _delete_keyframes_before(self, limit: int) -> None:
        for index in self._used_keyframes.copy():
            if index < limit and index not in self._retained_keyframes:
                self._used_keyframes.discard(index)
                with suppress(OSError):
                    self.notes.get_keyframe_path(self.numbers[index], is_checkpoint=False).unlink()

    def _compute_key(self, index: int, keyframes: Collection[int], is_frame: bool) -> CacheKey:
        painted = [i for i, number in enumerate(self.numbers) if number in self.writer.shot.settings.paintings]
        indices = {*self.graph.get_input_range(keyframes, [index, *painted]), *self.defaults.input_indices}
        max_frame_count = self.graph.get_max_frame_count(keyframes, index if is_frame else None)
        return self.cache_keys.compute_key(self.numbers[index], (self.numbers[i] for i in indices), max_frame_count)

    def _has_current_key(self, index: int, metadata: dict[str, str]) -> bool:
        return self.cache_keys.is_current(self.numbers[index], json.loads(metadata["stamp"]))

    def _get_keyframe_path(self, index: int) -> Path:
        """A checkpoint from a shorter shot is read until a working keyframe supersedes it."""
        path = self.notes.get_keyframe_path(self.numbers[index], is_checkpoint=False)
        is_working = index not in self.checkpoints and path.is_file()
        return path if is_working else self.notes.get_keyframe_path(self.numbers[index], is_checkpoint=True)


def _compute_checksum(arrays: NamedArrays) -> str:
    contiguous = {name: np.ascontiguousarray(array) for name, array in sorted(arrays.items())}
    rows = [(name, array.dtype.str, array.shape, zlib.crc32(array.ravel().data)) for name, array in contiguous.items()]
    return repr(rows)
