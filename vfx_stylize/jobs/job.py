"""A scheduler-independent job, and settings as command-line arguments for another machine."""

import base64
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vfx_stylize.errors import SettingsError
from vfx_stylize.settings import get_absolute_path, map_paths

ENCODED_PREFIX = "--encoded="
APPEND_PREFIX = "--append="


@dataclass(frozen=True)
class Stage:
    """Tasks that may run concurrently, in any order, and more than once."""

    name: str
    arguments: tuple[str, ...]
    """Arguments of vfx-stylize, with absolute paths. If `numbered`, each task appends --task=N, counted from 1."""
    tasks: tuple[str, ...]
    """Each task's title."""
    gpu: bool = False
    numbered: bool = True
    paths: tuple[str, ...] = ()
    """The files, sequences and directories in `arguments`, which a scheduler may map to a worker's own."""
    memory_mib: int | None = None
    """An estimate of a task's peak memory."""


@dataclass(frozen=True)
class Job:
    name: str
    stages: tuple[Stage, ...]
    """Each starts when every task of the one before has finished."""


class ArgumentBuilder:
    """Collects a stage's arguments, and the paths in them."""

    def __init__(self, command: str, *paths: str | os.PathLike[str]) -> None:
        self._paths: dict[str, None] = {}
        self.arguments = [command, *map(self.register_path, paths)]

    def register_path(self, path: str | os.PathLike[str]) -> str:
        """Return `path` for use in an argument: absolute, and with the forward slashes that every system reads."""
        text = Path(get_absolute_path(path)).as_posix()
        self._paths[text] = None
        return text

    def add_flags(self, values: Mapping[str, Any]) -> None:
        """Format validated `values` as --name=value, so that no value can be parsed as a flag."""
        for name, value in map_paths(values, self.register_path).items():
            flag = f"--{name.replace('_', '-')}"
            if isinstance(value, bool):
                self.arguments += [flag] * value
            elif value is not None:
                items = value if isinstance(value, list | tuple) else [value]
                self.arguments += [f"{flag}={item}" for item in items]

    def build_stage(
        self, name: str, titles: Iterable[str], *flags: str, memory_mib: int, gpu: bool = False, numbered: bool = True
    ) -> Stage:
        return Stage(name, (*self.arguments, *flags), tuple(titles), gpu, numbered, tuple(self._paths), memory_mib)


def encoded(argument: str) -> str:
    """Encode `argument` as URL-safe base64, which no scheduler or shell interprets."""
    return ENCODED_PREFIX + base64.urlsafe_b64encode(argument.encode(errors="surrogateescape")).decode()


def decoded(argument: str) -> str:
    """Invert `encoded`. Any other argument is returned unchanged."""
    if not argument.startswith(ENCODED_PREFIX):
        return argument
    try:
        data = base64.b64decode(argument.removeprefix(ENCODED_PREFIX), b"-_", validate=True)
        return data.decode(errors="surrogateescape")
    except ValueError as error:
        raise SettingsError("encoded", f"{argument!r} is not base64", "Write the job again") from error


def decode_arguments(arguments: Iterable[str]) -> list[str]:
    """Decode a task's command line. `--append=TEXT` continues the previous argument, and TEXT may be encoded."""
    joined: list[str] = []
    for argument in arguments:
        if joined and argument.startswith(APPEND_PREFIX):
            joined[-1] += decoded(argument.removeprefix(APPEND_PREFIX))
        else:
            joined.append(decoded(argument))
    return joined
