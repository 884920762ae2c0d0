"""The type and range of a setting, and validation against them."""

import difflib
import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from vfx_stylize.errors import SettingsError


@dataclass(frozen=True)
class Spec:
    kind: type[str] | type[int] | type[float] | type[bool]
    group: str
    help: str
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    metavar: str | None = None
    many: bool = False
    """Whether its flag may be repeated. Its value is then a tuple of strings."""

    def validate_value(self, name: str, value: Any) -> Any:
        if self.many:
            return tuple(self._validate_text(name, item) for item in _flatten_items(() if value is None else value))
        if name == "transform":
            value = ",".join(self._validate_text(name, item) for item in _flatten_items(value))
        if self.kind is bool:
            if not isinstance(value, bool):
                raise SettingsError(name, f"{value!r} is not a boolean", "Give true or false, without quotes")
            return value
        return self._validate_text(name, value) if self.kind is str else self._validate_number(name, value)

    def _validate_text(self, name: str, value: Any) -> str:
        if isinstance(value, os.PathLike) or (name == "frames" and type(value) is int):
            value = str(value)
        if not isinstance(value, str):
            raise SettingsError(name, f"{value!r} is not a string", "Give it in quotes")
        if self.choices and value not in self.choices:
            raise SettingsError(name, f"{value!r} is not a choice", f"Use {' or '.join(self.choices)}")
        return value

    def _validate_number(self, name: str, value: Any) -> float:
        expected = "a whole number" if self.kind is int else "a number"
        if isinstance(value, bool) or not isinstance(value, numbers.Integral if self.kind is int else numbers.Real):
            raise SettingsError(name, f"{value!r} is not {expected}", f"Give {expected}, without quotes")
        number: Any = value
        if not (self.low <= number <= self.high and abs(number) < 1e30):
            allowed = f"from {self.low:g} to {self.high:g}" if math.isfinite(self.high) else f"of {self.low:g} or more"
            raise SettingsError(name, f"{value} is out of range", f"Give {expected} {allowed}")
        return int(number) if self.kind is int else float(number)


def declare_setting(default: Any, *arguments: Any, **options: Any) -> Any:
    """Return a dataclass field. The other arguments are those of its `Spec`."""
    return field(default=default, metadata={"spec": Spec(*arguments, **options)})


def validate_fields(settings: Any) -> None:
    """Validate and normalise each field of the frozen dataclass `settings`."""
    for each in fields(settings):
        if (value := getattr(settings, each.name)) is not None or each.default is not None:
            object.__setattr__(settings, each.name, each.metadata["spec"].validate_value(each.name, value))


def check_names(names: Iterable[str], known_names: Collection[str], cause: str) -> None:
    for name in names:
        if name not in known_names:
            (nearest,) = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0)
            raise SettingsError(name, cause, f"Try {nearest}")


def _flatten_items(value: Any) -> list[Any]:
    """Return a flat list. A mapping becomes KEY=VALUE items, and a list of numbers one comma-separated item."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    items = list(value)
    if items and all(isinstance(item, numbers.Real) for item in items):
        return [",".join(map(str, items))]
    return [item for nested in items for item in _flatten_items(nested)]
