"""Parsers for the text formats in settings: masks, curves, lights and pairs. Each error names its setting."""

import math
import re
from bisect import bisect
from dataclasses import dataclass
from typing import Self

from vfx_stylize.errors import SettingsError

type Triple = tuple[float, float, float]
CAMERA_FILE_PATTERN = re.compile(r"(.+?\.(?:json|usd[ac]?|abc))(:.+)?", re.IGNORECASE)
"""A camera file, optionally followed by :CAMERA_NAME."""
CACHE_FILE_PATTERN = re.compile(r"(.+?\.(?:vdb|b?geo(?:\.?(?:sc|gz))?|npz|h5|hdf5?))(:.+)?", re.IGNORECASE)
"""A file or sequence of grids, optionally followed by a colon and what is read from it."""
NAMED_TRANSFORMS = ("producer", "none")


def split_cache_reference(text: str) -> tuple[str, str | None] | None:
    """Return the path and the rest of FILE or FILE:REST, or None if `text` names no file of grids."""
    match = CACHE_FILE_PATTERN.fullmatch(text)
    return match and (match[1], match[2] and match[2][1:])


def parse_numbers(text: str, count: int, setting: str, example: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.split(",")))
    except ValueError:
        values = ()
    if len(values) != count or not all(map(math.isfinite, values)):
        expected = f"{count} comma-separated numbers" if count > 1 else "a number"
        raise SettingsError(setting, f"{text!r} is not {expected}", f"Write it as in {example}")
    return values


def parse_pair(text: str, setting: str, example: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not key.strip() or not value:
        raise SettingsError(setting, f"{text!r} is not a KEY=VALUE pair", f"Write it as in {example}")
    return key.strip(), value


def parse_colour(text: str, setting: str, example: str) -> Triple:
    red, green, blue = parse_numbers(text, 3, setting, example)
    if min(red, green, blue) < 0:
        raise SettingsError(setting, f"the colour {text} is negative", f"Write it as in {example}")
    return red, green, blue


@dataclass(frozen=True)
class Mask:
    """A spatially varying weight from 0 to 1, written as a number, NAME, NAME:LOW..HIGH or NAME:VALUE.

    NAME may be FILE or FILE:GRID.
    """

    name: str | None
    """A grid, an attribute or a group; None for the same `weight` everywhere."""
    weight: float = 1.0
    ramp: tuple[float, float] = (0.0, 1.0)
    """The values that give 0 and 1."""
    equals: str | None = None

    @property
    def file(self) -> str | None:
        """The file or sequence that holds the grid, if it is not the input."""
        reference = split_cache_reference(self.name or "")
        return reference and reference[0]

    @classmethod
    def parse(cls, text: str, setting: str) -> Self:
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", text):
            if not 0 <= float(text) <= 1:
                raise SettingsError(setting, f"the weight {text} is out of range", "Give a number from 0 to 1")
            return cls(None, float(text))
        name, _, rest = text.removeprefix("@").partition(":")
        if reference := split_cache_reference(text):
            name, rest = reference[0], reference[1] or ""
            if rest and not re.match(r"[-+.0-9]", rest):
                grid_name, _, rest = rest.partition(":")
                name = f"{name}:{grid_name}"
        if not name:
            raise SettingsError(setting, f"{text!r} has an empty name", "Write NAME, NAME:LOW..HIGH or NAME:VALUE")
        if ".." not in rest:
            return cls(name, equals=rest or None)
        low, high = (parse_numbers(end, 1, setting, "temperature:0.2..0.8")[0] for end in rest.split("..", 1))
        if low == high:
            raise SettingsError(setting, f"the range in {text!r} is empty", "Give two different numbers")
        return cls(name, ramp=(low, high))

    @property
    def axis(self) -> int | None:
        """The component index of a name such as P.y, or None."""
        match = re.fullmatch(r".+\.([xyzrgb])", self.name or "")
        return "xyzrgb".index(match[1]) % 3 if match else None

    @property
    def field(self) -> str:
        """The name without its component."""
        return (self.name or "") if self.axis is None else (self.name or "")[:-2]


@dataclass(frozen=True)
class Curve:
    """A piecewise-linear function of the frame number, constant before the first key and after the last."""

    frames: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        items = [item.replace(":", ",") for item in text.split(",")]
        keys = sorted(parse_numbers(item, 2, "animate", "strength=1:0,24:1") for item in items)
        frames, values = zip(*keys, strict=True)
        if len(set(frames)) < len(frames):
            raise SettingsError("animate", f"{text!r} has two keys at one frame", "Delete one")
        return cls(frames, values)

    @classmethod
    def from_constant(cls, value: float) -> Self:
        return cls((0.0,), (value,))

    def evaluate(self, frame: float) -> float:
        after = bisect(self.frames, frame)
        if after in (0, len(self.frames)):
            return self.values[max(after - 1, 0)]
        (start, end), (first, second) = self.frames[after - 1 : after + 1], self.values[after - 1 : after + 1]
        return first + (second - first) * (frame - start) / (end - start)


def parse_light(text: str) -> tuple[Triple, float, Triple]:
    """Return the direction, intensity and colour of X,Y,Z[:INTENSITY[:R,G,B]]."""
    setting, example = "light_direction", "-1,-1,0 or 1,0,0:0.5 or 1,0,0:0.5:1,0.6,0.3"
    parts = text.split(":", 2)
    direction_text, intensity_text, colour_text = [*parts, *["1", "1,1,1"][len(parts) - 1 :]]
    x, y, z = parse_numbers(direction_text, 3, setting, example)
    (intensity,) = parse_numbers(intensity_text, 1, setting, example)
    if not math.hypot(x, y, z) or intensity < 0:
        raise SettingsError(setting, f"{text!r} has no direction, or a negative intensity", f"Write it as in {example}")
    return (x, y, z), intensity, parse_colour(colour_text, setting, example)


def parse_transform(text: str) -> tuple[tuple[float, ...], ...] | None:
    """Return the rows of the matrix, for column vectors, of X,Y,Z[:RX,RY,RZ[:SCALE]] or of 16 numbers.

    The scale applies first, then the rotations about x, y and z. Return None for one of `NAMED_TRANSFORMS`.
    """
    if text in NAMED_TRANSFORMS:
        return None
    setting, example = "transform", "-1.5,0,2 or 0,0,0:90,0,0:0.01, or give a matrix's 16 numbers"
    if ":" not in text and text.count(",") > 2:
        numbers = parse_numbers(text, 16, setting, example)
        if numbers[3::4] != (0, 0, 0, 1):
            cause = f"numbers 4, 8, 12 and 16 are {numbers[3::4]}; expected (0, 0, 0, 1)"
            raise SettingsError(setting, cause, "Transpose the matrix: its translation is numbers 13 to 15, as in USD")
        rows = [list(numbers[axis::4]) for axis in range(3)]
    else:
        parts = text.split(":", 2)
        translation_text, angles_text, scale_text = [*parts, *["0,0,0", "1"][len(parts) - 1 :]]
        scale = parse_numbers(scale_text, 3 if "," in scale_text else 1, setting, example) * 3
        rows = [[scale[row] * (row == column) for column in range(3)] for row in range(3)]
        for axis, degrees in enumerate(parse_numbers(angles_text, 3, setting, example)):
            cosine, sine = (round(function(math.radians(degrees)), 15) for function in (math.cos, math.sin))
            pairs = list(zip(rows[axis - 2], rows[axis - 1], strict=True))
            rows[axis - 2] = [cosine * a - sine * b for a, b in pairs]
            rows[axis - 1] = [sine * a + cosine * b for a, b in pairs]
        translation = parse_numbers(translation_text, 3, setting, example)
        rows = [[*row, offset] for row, offset in zip(rows, translation, strict=True)]
    x, y, z = (row[:3] for row in rows)
    determinant = sum(x[i] * (y[i - 2] * z[i - 1] - y[i - 1] * z[i - 2]) for i in range(3))
    if not 1e-27 < abs(determinant) < 1e27:
        cause = f"{text!r} scales volumes by {abs(determinant):g}"
        raise SettingsError(setting, cause, "Give each axis a scale from 1e-9 to 1e9")
    return (*map(tuple, rows), (0.0, 0.0, 0.0, 1.0))
