"""A task's command line, in which the scheduler maps paths and interprets nothing else.

Text stays readable if the scheduler interprets none of its characters. Any other is encoded as base64, so that nothing
relies on a scheduler's escaping. A path stays readable up to its first component that is not, since path mapping
replaces leading directories. `decode_arguments` joins the pieces on the worker.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from vfx_stylize.errors import SettingsError
from vfx_stylize.jobs.job import APPEND_PREFIX, ENCODED_PREFIX, Stage, encoded

_SAFE_ARGUMENT_PATTERN = re.compile(r"[\w/.:=,+-][\w/.:=,+@#-]*( [\w/.:=,+@-][\w/.:=,+@#-]*)*")


def is_safe_argument(text: str) -> bool:
    """Return whether `text` has no character special to Tcl, sh, cmd.exe, Deadline or Tractor, except single spaces."""
    return bool(_SAFE_ARGUMENT_PATTERN.fullmatch(text))


@dataclass(frozen=True)
class CommandSyntax:
    scheduler: str
    is_safe: Callable[[str], bool] = is_safe_argument
    mark_path: Callable[[str], str] = str
    """Returns the text that makes the scheduler map a path."""
    maps_unicode: bool = False
    """Whether a path may have non-ASCII characters. Other such text is encoded, as a worker's locale is unknown."""

    def build_command(self, executable: str, stage: Stage) -> list[str]:
        """Return a task's command without --task."""
        if not executable or not self.is_safe(executable):
            cause = f"{self.scheduler} would interpret characters in {executable!r}"
            raise SettingsError("executable", cause, "Name a link or a script with a plain path, in forward slashes")
        arguments = [piece for text in stage.arguments for piece in self._format_argument(text, stage.paths)]
        command = self.mark_path(executable) if "/" in executable else executable
        return [command, *arguments, f"--progress={self.scheduler}"]

    def _format_argument(self, argument: str, paths: Sequence[str]) -> list[str]:
        """Return pieces that are each plain or encoded. Tractor maps only one path in a piece."""
        pieces: list[str] = []
        is_piece_plain = piece_has_path = False
        for text, is_path in self._split_argument(argument, paths):
            is_plain = is_path or (text.isascii() and self.is_safe(text))
            is_plain &= not text.startswith((ENCODED_PREFIX, APPEND_PREFIX))
            formatted = self.mark_path(text) if is_path else text if is_plain else encoded(text)
            if is_piece_plain and is_plain and not (piece_has_path and is_path):
                pieces[-1] += formatted
                piece_has_path |= is_path
            else:
                pieces.append(APPEND_PREFIX * bool(pieces) + formatted)
                is_piece_plain, piece_has_path = is_plain, is_path
        return pieces or [encoded("")]

    def _split_argument(self, argument: str, paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
        """Yield the consecutive non-empty parts of `argument`, each with whether it is a path to map."""
        alternatives = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
        position = 0
        for match in re.finditer(rf"(?<![^=])(?:{alternatives})(?![^/:=])", argument) if paths else ():
            if not (prefix := self._find_mappable_prefix(match[0])):
                continue
            if match.start() > position:
                yield argument[position : match.start()], False
            position = match.start() + len(prefix)
            # A rule may end in a separator, but a piece must not: Windows reads \" as a literal quote.
            yield prefix if prefix == match[0] else f"{prefix}/.", True
        if position < len(argument):
            yield argument[position:], False

    def _find_mappable_prefix(self, path: str) -> str | None:
        """Return `path` or its longest ancestor that the scheduler can map, other than the root."""
        candidates = (each for each in (path, *map(str, PurePosixPath(path).parents)) if PurePosixPath(each).name)
        return next((text for text in candidates if self.is_safe(text) and (self.maps_unicode or text.isascii())), None)
