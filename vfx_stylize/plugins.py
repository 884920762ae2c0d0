"""The registry of plug-in losses, renderers and cache formats.

Settings and files only name a plug-in, and never load one. Its code comes from the caller, from the modules listed in
VFX_STYLIZE_PLUGINS, or from installed packages with a `vfx_stylize.plugins` entry point.
"""

import importlib
import inspect
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vfx_stylize.errors import SettingsError

if TYPE_CHECKING:
    from torch import Tensor

    from vfx_stylize.render.canvas import Canvas

__all__ = ["add_format", "add_loss", "add_renderer"]

PLUGINS_VARIABLE = "VFX_STYLIZE_PLUGINS"

type Kind = Literal["loss", "renderer", "format"]


@dataclass(frozen=True)
class Plugin:
    functions: tuple[Callable[..., Any], ...]
    identity: str
    """Part of the cache key, so that frames go stale when the plug-in's code changes."""


_REGISTRY: dict[Kind, dict[str, Plugin]] = {"loss": {}, "renderer": {}, "format": {}}
_IMPORT_STACK: list[str] = []


def add_loss[Loss: Callable[[Tensor, Tensor], Tensor]](name: str) -> Callable[[Loss], Loss]:
    """Register a function from (H, W, C) pixels in 0..1 and their (H, W) mask to a scalar, for the `loss` setting."""
    return lambda function: _register_plugin("loss", name, function)[0]


def add_renderer[Renderer: Callable[[Canvas], Tensor]](name: str) -> Callable[[Renderer], Renderer]:
    """Register a function from a `Canvas` to (H, W, 1 or 3) pixels in 0..1, for the `custom_renderer` setting."""
    return lambda function: _register_plugin("renderer", name, function)[0]


def add_format(
    extension: str, *, read: Callable[[Path], Mapping[str, Any]], write: Callable[[Path, dict[str, Any]], None]
) -> None:
    """Register a format whose frames map names to `Volume`s, and "P" and other attributes to NumPy arrays.

    `write` receives a temporary path, which is renamed to the output when it returns.
    """
    _register_plugin("format", "." + extension.lower().removeprefix("."), read, write)


def get_plugin(kind: Kind, name: str) -> Plugin:
    _load_plugins()
    if name not in _REGISTRY[kind]:
        cause = f"there is no such {kind} as {name!r}; there are {', '.join(_REGISTRY[kind]) or 'none'}"
        remedy = f"For the command, workers and farms, list the module that adds it in {PLUGINS_VARIABLE}"
        raise SettingsError("loss" if kind == "loss" else "custom_renderer", cause, remedy)
    return _REGISTRY[kind][name]


def find_format_plugin(path: Path) -> Plugin | None:
    _load_plugins()
    name = path.name.lower()
    return next((plugin for extension, plugin in _REGISTRY["format"].items() if name.endswith(extension)), None)


def _register_plugin(kind: Kind, name: str, *functions: Any) -> tuple[Any, ...]:
    # An imported module defines the same function in every process. A caller's closure may capture any state.
    module = inspect.getmodule(functions[0]) if _IMPORT_STACK else None
    file = getattr(module, "__file__", None)
    _REGISTRY[kind][name] = Plugin(functions, Path(file).read_bytes().hex() if file else uuid.uuid4().hex)
    return functions


def _load_plugins() -> None:
    if not _IMPORT_STACK:
        _import_modules(os.environ.get(PLUGINS_VARIABLE, ""))


@cache
def _import_modules(module_names: str) -> None:
    installed = [entry_point.module for entry_point in entry_points(group=__name__)]
    for module in [*installed, *filter(None, map(str.strip, module_names.split(",")))]:
        _IMPORT_STACK.append(module)
        try:
            importlib.import_module(module)
        except ImportError as error:
            cause = f"the plug-in {module!r} cannot be imported ({error})"
            raise SettingsError(PLUGINS_VARIABLE, cause, "Add its directory to PYTHONPATH, or remove it") from error
        finally:
            _IMPORT_STACK.pop()
