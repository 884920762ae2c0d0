"""Prints vfx_stylize/api/keywords.py from the declaration of each setting. `make docs` runs it."""

from vfx_stylize.settings import DEFAULTS, SPECS

HEADER = '''\
"""The settings as typed keywords, for editors and type checkers. `make docs` generates it from settings.py."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

type Text = str | os.PathLike[str]
type Texts = Text | Iterable[Any] | Mapping[Any, Any]


class Keywords(TypedDict, total=False):'''


def generate_module() -> str:
    lines = [HEADER]
    for name, spec in SPECS.items():
        annotation = "Texts" if spec.many else "Text" if spec.kind is str else spec.kind.__name__
        if spec.choices:
            annotation = f"Literal{list(spec.choices)}".replace("'", '"')
        elif name == "frames":
            annotation = "str | int"
        lines.append(f"    {name}: {annotation}{' | None' * (DEFAULTS[name] is None or name == 'mask')}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(generate_module(), end="")
