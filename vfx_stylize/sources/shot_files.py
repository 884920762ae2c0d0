"""The input and output paths of a shot, validated before any work starts, and a cache of open files."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, pairwise, takewhile
from math import ceil, floor, gcd
from pathlib import Path
from typing import Self

from vfx_stylize.caches.cache import Cache
from vfx_stylize.caches.formats import can_hold_samples, detect_sampled_format, open_cache
from vfx_stylize.caches.sequence import (
    FrameNumber,
    FramePattern,
    count_subframes,
    find_frames,
    find_missing_frames,
    parse_frames,
    to_frame_number,
)
from vfx_stylize.errors import CacheError, OutputError

CACHED_FILE_COUNT = 3

type PathLike = str | os.PathLike[str]


class FileCache:
    """The most recently opened files. A frame is read several times, and some formats are slow to open."""

    def __init__(self, open_frame: Callable[[int], Cache]) -> None:
        self._open, self._lock = lru_cache(CACHED_FILE_COUNT)(open_frame), threading.Lock()

    def __call__(self, number: int) -> Cache:
        with self._lock:
            return self._open(number)


@dataclass(frozen=True)
class ShotFiles:
    pattern: FramePattern
    files: dict[int, Path]
    """Every frame on disk, by number. The time samples of one file all have its path."""

    @classmethod
    def from_pattern(cls, source: PathLike) -> Self:
        """A single file's frames are its time samples. With fewer than two, it takes the number in its name, or 1."""
        pattern = FramePattern(source)
        files = find_frames(pattern)
        if pattern.is_sequence:
            return cls(pattern, files)
        path, match = files[1], re.search(r"[._](-?\d{1,9})(\.[A-Za-z]\w*)+$", files[1].name)
        cache = open_cache(path) if detect_sampled_format(path) else None
        # The one sample of a stylized or converted frame states which frame it is.
        if cache and (len(cache.sample_times) > 1 or (cache.sample_times and cache.provenance and not match)):
            return cls(pattern, dict.fromkeys(_select_sample_numbers(cache.sample_times), path))
        return cls(pattern, {int(match[1]) if match else 1: path})

    def open_frame(self, number: int) -> Cache:
        return self._sampled_file.select_sample(number) if self._sampled_file else open_cache(self.files[number])

    @property
    def has_frame_range(self) -> bool:
        """False for a single file that is one frame."""
        return self.pattern.is_sequence or self._sampled_file is not None

    @property
    def sampled_path(self) -> Path | None:
        """The file whose time samples are the frames, if there is one."""
        return self._sampled_file.path if self._sampled_file else None

    @cached_property
    def _sampled_file(self) -> Cache | None:
        path = next(iter(self.files.values()))
        cache = open_cache(path) if not self.pattern.is_sequence and detect_sampled_format(path) else None
        return cache if cache and len(cache.sample_times) > 1 else None

    def select_frames(self, frames: str | None) -> list[int]:
        """Return the numbers in the range `frames`, or all numbers. Raise `CacheError` if a file is missing."""
        numbers = parse_frames(frames) if frames else sorted([*self.files, *find_missing_frames(self.files)])
        self.require_frames(numbers)
        return self.add_subframes(numbers)

    def add_subframes(self, numbers: Iterable[int]) -> list[int]:
        """Return `numbers` with the subframes between any two consecutive whole frames among them."""
        selected = set(numbers)
        return sorted(selected | {number for number in self.files if {floor(number), ceil(number)} <= selected})

    def notify_skipped_subframes(self, notify: Callable[[str], None]) -> None:
        if self.pattern.skips_subframes():
            notify(f"{self.pattern} skips the subframes in its directory. To include them, write $FF or ####.##")
        if self._sampled_file and _select_sample_numbers(times := self._sampled_file.sample_times) != list(times):
            notify(f"{self.pattern} has unevenly spaced time samples, so those between whole frames are dropped")

    def require_frames(self, numbers: Iterable[int]) -> None:
        if missing := [number for number in numbers if number not in self.files]:
            listing = ", ".join(map(str, missing[:8])) + (f" and {len(missing) - 8} more" if len(missing) > 8 else "")
            cause = f"frame {listing} is missing" if len(missing) == 1 else f"frames {listing} are missing"
            remedy = f"The files run from {min(self.files)} to {max(self.files)}: restore it, or avoid it with --frames"
            raise CacheError(self.pattern.get_path(missing[0]), cause, remedy)

    @property
    def step(self) -> FrameNumber:
        return to_frame_number(self._tick_step / self._subframe_count)

    def get_contiguous_frames(self, numbers: list[int]) -> list[int]:
        """Return `numbers` extended in both directions up to the first missing frame."""
        self.require_frames(numbers[:1])
        span = self.get_contiguous_ranges()[numbers[0]]
        if numbers[-1] > span[-1]:
            self.require_frames(each for each in find_missing_frames(self.files) if numbers[0] < each < numbers[-1])
        return list(span)

    def get_contiguous_ranges(self) -> dict[int, tuple[int, ...]]:
        """Map each frame number to the numbers of the gap-free range that contains it."""
        ranges: dict[int, tuple[int, ...]] = {}
        numbers, step = self._numbers_by_tick, self._tick_step
        for first in (tick for tick in numbers if tick - step not in numbers):
            span = tuple(numbers[tick] for tick in takewhile(numbers.__contains__, count(first, step)))
            ranges |= dict.fromkeys(span, span)
        return ranges

    @cached_property
    def _subframe_count(self) -> int:
        return count_subframes(self.files)

    @cached_property
    def _numbers_by_tick(self) -> dict[int, int]:
        """A tick is one subframe. Without subframes, it is the frame number."""
        return {round(number * self._subframe_count): number for number in self.files}

    @property
    def _tick_step(self) -> int:
        return gcd(*(later - earlier for earlier, later in pairwise(self._numbers_by_tick))) or 1

    def get_output_paths(self, output: PathLike, numbers: list[int]) -> dict[int, Path]:
        """Several frames have one path only in a format with time samples."""
        pattern = FramePattern(output)
        if len(numbers) > 1 and not pattern.is_sequence and not can_hold_samples(output):
            cause = f"it is one file, and there are {len(numbers)} frames"
            raise OutputError(output, cause, "Put a frame token in the name, such as 'smoke.####.vdb'")
        if subframe := next((number for number in numbers if not pattern.can_name(number)), None):
            raise OutputError(output, f"its frame token cannot name frame {subframe}", "Use $FF, or the input's token")
        return {number: pattern.get_path(number) for number in numbers}


def _select_sample_numbers(times: Sequence[float]) -> list[FrameNumber]:
    """Return `times` if they are evenly spaced. Shutter samples around each frame are not, and are left out."""
    numbers = [to_frame_number(float(time)) for time in times]
    whole_numbers = [number for number in numbers if not number % 1]
    return whole_numbers if whole_numbers and find_missing_frames(numbers) else numbers
