"""Frame patterns such as smoke.####.vdb, and frame ranges such as 1-9x2."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice, pairwise
from math import gcd
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vfx_stylize.errors import CacheError, SettingsError

if TYPE_CHECKING:
    from fileseq.frameset import FrameSet

MAX_FRAMES = 1_000_000
MAX_SUBFRAME_COUNT = 1000
SUBFRAME_TOLERANCE = 0.0051
"""Houdini's $FF has six digits, so it rounds to two decimals from frame 1000, as in 1001.33."""

type FrameNumber = int | Any
"""An int, or a float for a subframe. Code that only orders, prints and looks up frame numbers annotates them as int."""

_FRAME_TOKEN_PATTERN = re.compile(
    r"(?P<shortest>\$\{FF\}|\$FF(?![A-Za-z]))"
    r"|(?P<whole>#+|@+)\.(?P<decimals>#+|@+)"
    r"|\$\{F(?P<braced>[0-9]?)\}"
    r"|\$F(?P<houdini>[0-9]|(?![A-Za-z]))"
    r"|%(?P<printf>0?[0-9]{0,2})d(?![A-Za-z])"
    r"|#+|@+"
)
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_SUPPORTED_RANGE_PATTERN = re.compile(rf"(?P<first>-?{_NUMBER})(?:-(?P<last>-?{_NUMBER})(?:x{_NUMBER})?)?")
"""The documented subset of fileseq's syntax, which also has staggered and filled ranges."""


class FramePattern:
    """One file, or a sequence with a frame token in the file's name. Directory names never contain tokens."""

    def __init__(self, pattern: str | os.PathLike[str]) -> None:
        # Unlike Path's methods, these never raise. A pattern is quoted, so no shell has expanded its "~".
        is_literal = os.path.isfile(pattern)  # noqa: PTH113
        self._path = Path(pattern if is_literal else os.path.expanduser(pattern))  # noqa: PTH111
        token = None if os.path.isfile(self._path) else _find_frame_token(self._path.name)  # noqa: PTH113
        self.is_sequence = token is not None
        self._prefix = self._path.name[: token.start()] if token else ""
        self._suffix = self._path.name[token.end() :] if token else ""
        self._padding = _get_padding(token) if token else 0
        self._decimals = None if token and token["shortest"] else len(token["decimals"] or "") if token else 0
        """The digits after the point. None is as many as the number needs."""

    def __str__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"FramePattern({str(self)!r})"

    @property
    def name(self) -> str:
        """The file name, with the frame token normalised to `#` characters or $FF."""
        token = "${FF}" if self._decimals is None else f"{'#' * self._padding}.{'#' * self._decimals}".rstrip(".")
        return self._prefix + token + self._suffix if self.is_sequence else self._path.name

    @property
    def canonical_path(self) -> Path:
        return self._path.with_name(self.name)

    def get_path(self, frame: int) -> Path:
        """Return the path of `frame`, or the single file. Frame -3 of #### is -003, unless only -0003 exists."""
        if not self.is_sequence:
            return self._path
        variants = self._format_frame_variants(frame)
        usual, wide = (self._path.with_name(self._prefix + text + self._suffix) for text in variants)
        return wide if wide != usual and os.path.isfile(wide) and not os.path.isfile(usual) else usual  # noqa: PTH113

    def can_name(self, frame: FrameNumber) -> bool:
        """Return whether `frame` has a file name of its own. A token for whole frames cannot name a subframe."""
        return not self.is_sequence or float(self._format_frame_variants(frame)[0]) == frame

    def skips_subframes(self) -> bool:
        """Return whether the token is for whole frames, and the directory also has subframes of this sequence."""
        is_whole = self.is_sequence and self._decimals == 0
        return is_whole and any("." in text for text in self._scan_frame_strings())

    def list_frames(self) -> list[FrameNumber]:
        """Return the existing frame numbers in ascending order. An existing single file is frame 1."""
        if not self.is_sequence:
            return [1] if os.path.isfile(self._path) else []  # noqa: PTH113
        numbers = {text: to_frame_number(float(text)) for text in self._scan_frame_strings()}
        return sorted({number for text, number in numbers.items() if text in self._format_frame_variants(number)})

    def _format_frame_variants(self, frame: int) -> tuple[str, str]:
        """Format `frame` with the minus sign inside and outside the padding width; programs use both."""
        if self._decimals is None:
            return str(frame), str(frame)
        width = self._padding + self._decimals + bool(self._decimals)
        return f"{frame:0{width}.{self._decimals}f}", f"{frame:0{width + (frame < 0)}.{self._decimals}f}"

    def _scan_frame_strings(self) -> list[str]:
        """Return the frame number strings, with any padding, of the matching files in the directory."""
        name = re.compile(f"{re.escape(self._prefix)}(-?[0-9]{{1,15}}(?:\\.[0-9]+)?){re.escape(self._suffix)}")
        try:
            with os.scandir(self._path.parent) as entries:
                return [match[1] for entry in entries if (match := name.fullmatch(entry.name)) and entry.is_file()]
        except FileNotFoundError, NotADirectoryError:
            return []
        except OSError as error:
            cause = f"cannot be listed ({error.strerror})"
            raise CacheError(self._path.parent, cause, "Check the path and its permissions") from error

    def _make_not_found_error(self) -> CacheError:
        if not self.is_sequence:
            cause = "is a directory" if os.path.isdir(self._path) else "does not exist"  # noqa: PTH112
            return CacheError(self._path, cause, "Name one file, or a sequence in quotes, such as 'smoke.####.vdb'")
        if numbers := self._scan_frame_strings():
            token = re.sub("[-0-9]", "#", min(numbers, key=len))
            suggestion = self._prefix + token + self._suffix
            return CacheError(self._path, "matches no file, as the padding differs", f"Try '{suggestion}'")
        return CacheError(self._path, "matches no file", "Check the directory, the name and the extension")


def find_frames(pattern: FramePattern | str | os.PathLike[str]) -> dict[int, Path]:
    """Return the path of each existing frame, in ascending order. `find_missing_frames` detects gaps."""
    pattern = pattern if isinstance(pattern, FramePattern) else FramePattern(pattern)
    frames = pattern.list_frames()
    if not frames:
        raise pattern._make_not_found_error()
    return {frame: pattern.get_path(frame) for frame in frames}


def find_missing_frames(frames: Iterable[int]) -> list[int]:
    """Return up to `MAX_FRAMES` frames missing at the largest common step: none in 1, 3, 5, but 5 in 1, 3, 7."""
    numbers = sorted(set(frames))
    subframe_count = count_subframes(numbers)
    neighbours = list(pairwise(round(number * subframe_count) for number in numbers))
    step = gcd(*(later - earlier for earlier, later in neighbours))
    gaps = chain.from_iterable(range(earlier + step, later, step) for earlier, later in neighbours)
    return [to_frame_number(round(tick / subframe_count, 6)) for tick in islice(gaps, MAX_FRAMES)]


def count_subframes(frames: Collection[FrameNumber]) -> int:
    """Return the fewest equal divisions of a frame on which all `frames` lie, but for the rounding in file names."""
    fractions = {round(frame % 1, 6) for frame in frames} - {0}
    for count in range(1, MAX_SUBFRAME_COUNT):
        ticks = {each: round(each * count) for each in fractions}
        if all(0 < tick < count and abs(each - tick / count) <= SUBFRAME_TOLERANCE for each, tick in ticks.items()):
            return count
    return MAX_SUBFRAME_COUNT


def to_frame_number(value: float) -> FrameNumber:
    return int(value) if value.is_integer() else value


def parse_frames(text: str) -> list[int]:
    """Parse inclusive ranges such as "7", "1-24", "1-9x2", "-2-5" or "1,3-5" to sorted, unique frame numbers."""
    from fileseq.exceptions import MaxSizeException

    with suppress(MaxSizeException):
        # One FrameSet for each range has a constant-time length; fileseq enumerates frames to merge overlapping ranges.
        frame_sets = [_parse_range(part.strip()) for part in text.split(",")]
        if sum(map(len, frame_sets)) <= MAX_FRAMES:
            return sorted({to_frame_number(float(frame)) for frame_set in frame_sets for frame in frame_set})
    raise SettingsError("frames", f"{text!r} is more than {MAX_FRAMES:,} frames", "Give a shorter range")


def format_frames(frames: Iterable[int]) -> str:
    """Format `frames` as ranges that `parse_frames` accepts."""
    from fileseq.frameset import FrameSet

    numbers: list[FrameNumber] = list(frames)
    text: str = FrameSet.framesToFrameRange([Decimal(str(n)) if n % 1 else n for n in numbers], compress=True)
    # A range has one exact step, which rounded subframes such as 1.33 and 1.67 do not.
    is_exact = not any(number % 1 for number in numbers) or parse_frames(text) == sorted(set(numbers))
    return text if is_exact else ",".join(map(str, numbers))


def _parse_range(text: str) -> FrameSet:
    from fileseq.exceptions import ParseException
    from fileseq.frameset import FrameSet

    match = _SUPPORTED_RANGE_PATTERN.fullmatch(text)
    if match and float(match["first"]) <= float(match["last"] or match["first"]):
        with suppress(ParseException):
            return FrameSet(text)
    raise SettingsError("frames", f"{text!r} is not a rising range of frames", "Write it as 7, 1-24, 1-9x2 or 1,3-5")


def _find_frame_token(name: str) -> re.Match[str] | None:
    """Return the longest token, or the last of equal length, so that the first # in take#2.####.vdb is literal."""
    return max(_FRAME_TOKEN_PATTERN.finditer(name), key=lambda token: (len(token[0]), token.start()), default=None)


def _get_padding(token: re.Match[str]) -> int:
    if token["shortest"] or token["whole"]:
        return len(token["whole"] or "#")
    return int(token[token.lastgroup] or 1) if token.lastgroup else len(token[0])
