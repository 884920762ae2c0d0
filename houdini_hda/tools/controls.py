"""Houdini parameters and parameter folders, and their DialogScript and help text."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vfx_stylize.setting_spec import Spec

BRIDGE = "vfx_stylize_bridge"
LABELS = {
    "style_for": "More Styles",
    "light_direction": "More Lights",
    "scene": "USD Scene",
    "upres": "Up-res",
    "direction": "Picture Direction",
    "up": "Up Axis",
    "fov": "Field of View",
    "save_edits": "Save Edits for Apply Style",
    "weights": "Weights Folder",
    "gram": "Gram Weight",
    "nearest": "Nearest Weight",
    "histogram": "Histogram Weight",
    "content": "Content Weight",
}
_SOFT_MAXIMA = {"seed": 100, "steps": 200, "threads": 64, "minutes": 120}
_SOFT_MAXIMA |= {"checkpoint_every": 600, "preview_every": 2000}
_SOFT_MAXIMA |= dict.fromkeys(["gram", "nearest", "histogram", "content", "smoothness", "steadiness"], 4)
_INITIAL_VALUES = {"steps": 44, "smoothing": 0.5, "threads": 8, "minutes": 10, "width": 32}
"""The initial value of a number whose setting defaults to automatic, where it is not 1."""


def quote(text: object) -> str:
    return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def get_label(name: str) -> str:
    return LABELS.get(name) or name.replace("_", " ").title()


@dataclass(frozen=True)
class Expression:
    text: str
    language: str = "hscript-expr"


@dataclass(frozen=True)
class Parm:
    name: str
    label: str
    kind: str
    default: Any = ""
    """A tuple for several components."""
    help: str = ""
    range: str = ""
    choices: Mapping[str, str] = field(default_factory=dict)
    """Menu labels by token. With `allows_text` they are suggestions, and any other text is valid too."""
    allows_text: bool = False
    menu_kind: str = ""
    """The kind of menu that the bridge fills from the inputs."""
    layout: tuple[str, ...] = ()
    disabled: str = ""
    hidden: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)

    def iter_lines(self) -> Iterator[str]:
        defaults = self.default if isinstance(self.default, tuple) else (self.default,)
        texts = [f"[ {quote(d.text)} {d.language} ]" if isinstance(d, Expression) else quote(d) for d in defaults]
        body = [f"name    {quote(self.name)}", f"label   {quote(self.label)}", f"type    {self.kind}", *self.layout]
        body += [f"size    {len(defaults)}"] * (len(defaults) > 1)
        body.append(f"default {{ {' '.join(texts)} }}")
        optional = {"help   ": self.help, "disablewhen": self.disabled, "hidewhen": self.hidden}
        body += [f"{key} {quote(text)}" for key, text in optional.items() if text]
        if self.choices:
            items = (f"{quote(token)} {quote(label)}" for token, label in self.choices.items())
            body += format_block("menureplace" if self.allows_text else "menu", items)
        if self.menu_kind:
            script = f"import {BRIDGE}", f"return {BRIDGE}.menu(kwargs, '{self.menu_kind}')"
            body += format_block("menureplace", [*(f"[ {quote(line)} ]" for line in script), "language python"])
        body += [f"range   {{ {self.range} }}"] * bool(self.range)
        body += [f"parmtag {{ {quote(key)} {quote(value)} }}" for key, value in self.tags.items()]
        yield from format_block("parm", body)


@dataclass(frozen=True)
class Folder:
    name: str
    label: str
    controls: Sequence[Parm | Folder]
    kind: str = "groupsimple"
    help: str = ""

    def iter_lines(self) -> Iterator[str]:
        head = [f"name    {quote(self.name)}", f"label   {quote(self.label)}", ""]
        body = [line for control in self.controls for line in control.iter_lines()]
        yield from format_block(self.kind, [*head, *body])
        yield ""


type Control = Parm | Folder


def format_block(keyword: str, lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f"{keyword} {{".lstrip(), *(line and f"    {line}" for line in lines), "}"]


def make_button(name: str, label: str, help: str, *layout: str) -> Parm:
    tags = {"script_callback": f"import {BRIDGE}; {BRIDGE}.press(kwargs)", "script_callback_language": "python"}
    return Parm(name, label, "button", 0, help, layout=layout, tags=tags | {"takecontrol": "always"})


def format_tooltip(text: str) -> str:
    """Return a setting's help `text` with flags replaced by parameter labels."""
    return re.sub(r"--([a-z-]+)", lambda flag: get_label(flag[1].replace("-", "_")), text).replace("`", "")


def make_setting_parm(name: str, spec: Spec, default: Any) -> Parm:
    units = spec.metavar.lower().replace("_", " ") if spec.metavar and spec.kind in (int, float) else ""
    help_text = format_tooltip(spec.help)
    if units:
        help_text += f" Measured {'' if units.startswith('per') else 'in '}{units}."
    parm = Parm(name, get_label(name), "string", default or "", help_text)
    if spec.kind is bool:
        return replace(parm, kind="toggle", default=int(default))
    if spec.choices:
        automatic = {"auto": "Automatic"} if default is None else {}
        labels = {choice: choice.upper() if choice in ("cpu", "cuda") else choice.title() for choice in spec.choices}
        return replace(parm, default=default or "auto", choices=automatic | labels)
    if spec.kind is str:
        return parm
    value = min(max(_INITIAL_VALUES.get(name, 1), spec.low), spec.high) if default is None else default
    high = f"{spec.high:g}!" if math.isfinite(spec.high) else "10"
    if name in _SOFT_MAXIMA:
        high = f"{_SOFT_MAXIMA[name]:g}"
    low = f"{round(spec.low, 6):g}!"
    return replace(parm, kind="integer" if spec.kind is int else "float", default=f"{value:g}", range=f"{low} {high}")


def add_switch(parm: Parm, off_help: str) -> list[Parm]:
    """Return a use_NAME checkbox followed by `parm`. `off_help` is the checkbox's tooltip."""
    switch = Parm(f"use_{parm.name}", f"Set {parm.label}", "toggle", 0, off_help, layout=("nolabel", "joinnext"))
    return [switch, replace(parm, disabled=f"{{ {switch.name} == 0 }}")]


def iter_help_lines(controls: Sequence[Control]) -> Iterator[str]:
    for control in controls:
        if isinstance(control, Folder) and control.kind == "group":
            yield from (f"== {control.label} ==", "")
        if control.help and not control.name.startswith("use_"):
            yield from (f"{control.label}:", f"    #id: {control.name}", f"    {control.help}", "")
        if isinstance(control, Folder):
            yield from iter_help_lines(control.controls)
