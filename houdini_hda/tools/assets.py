"""The assets: their settings, parameter layout and help."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from cache_controls import build_cache_tab, build_header
from controls import Control, Folder, Parm
from setting_controls import Entry, build_lights_parm, build_second_input_parm, build_setting
from vfx_stylize.pipeline.validation import NON_SURFACE_SETTINGS, PARTICLE_SETTINGS, VOLUME_SETTINGS
from vfx_stylize.setting_spec import Spec
from vfx_stylize.settings import AFTER_SOLVING, DEFAULTS, MAIN_GROUP, SPECS
from vfx_stylize.training_settings import TRAINING_DEFAULTS, TRAINING_SPECS, USED_SETTINGS

FROM_HOUDINI = {
    "frames": "Start/End/Inc gives the frames",
    "fps": "the scene gives the frame rate",
    "animate": "keys and expressions on the parameters replace it",
}
"""The settings that no node has a parameter for, each with its reason."""
_SECONDARY_TABS = {"view": "View", "masks": "Region", "secondinput": "Region"}
"""The tab of each control that supplements a setting of the first tab."""


@dataclass(frozen=True)
class Asset:
    name: str
    kind: str
    summary: str
    manual: str
    inputs: tuple[str, ...]
    command_specs: Mapping[str, Spec]
    """The settings of the command that it runs."""
    inapplicable: Mapping[str, str] = field(default_factory=dict)
    """The settings that do not apply to its kind of input, each with its reason."""
    promoted: tuple[str, ...] = ()
    """The controls that its first tab has besides the settings of `MAIN_GROUP`."""
    defaults: Mapping[str, Any] = field(default_factory=lambda: DEFAULTS)

    @property
    def operator(self) -> str:
        return f"vfx_stylize::{self.name}::1.0"

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").title()

    @property
    def specs(self) -> dict[str, Spec]:
        omitted = {*FROM_HOUDINI, *self.inapplicable}
        return {name: spec for name, spec in self.command_specs.items() if name not in omitted}

    def build_controls(self) -> list[Control]:
        cache_label = "Model" if self.kind == "train" else "Cache"
        tabs: dict[str, list[Control]] = {MAIN_GROUP: [], cache_label: build_cache_tab(self.kind)}
        tabs |= {spec.group: [] for spec in SPECS.values()}
        for name, group, control in self._list_setting_controls():
            label = MAIN_GROUP if name in self.promoted else _SECONDARY_TABS.get(control.name, group)
            tabs.setdefault(label, []).append(control)
        used_tabs = [(label, controls) for label, controls in tabs.items() if controls]
        folders = [Folder(f"tab_{index}" if index else "tab", *tab, "group") for index, tab in enumerate(used_tabs)]
        return [*build_header(self.kind), *folders]

    def build_table(self) -> dict[str, Entry]:
        """Return this asset's entries in assets.json."""
        return {name: build_setting(self.kind, name, spec, self.defaults[name])[1] for name, spec in self.specs.items()}

    def _list_setting_controls(self) -> list[tuple[str, str, Control]]:
        """Return each control after the name and the group of its setting."""
        items: list[tuple[str, str, Control]] = []
        if self.kind == "apply":
            help_text = "Empty below a Stylize node. Otherwise frames saved with edits; wire in their input."
            items.append(("solved", MAIN_GROUP, Parm("solved", "Solved Files", "geometry", "", help_text)))
        for name, spec in self.specs.items():
            controls = build_setting(self.kind, name, spec, self.defaults[name])[0]
            items += [(name, spec.group, control) for control in controls]
            if name == "camera":
                items.append(("lights", "Render", build_lights_parm(self.kind)))
            if name == "mask":
                items.append(("secondinput", spec.group, build_second_input_parm(self.kind)))
        return items


def _select_specs(names: Collection[str]) -> dict[str, Spec]:
    return {name: spec for name, spec in SPECS.items() if name in names}


_WORKFLOW_HELP = """\
# Pick a __Style__, a __Camera__ and __Lights__. The node shows a draft of this frame.
# Press __Keep the Draft's Scale__ once the motifs have the size that you want.
# On the __Cache__ tab, press __Save to Disk__, __Save to Disk in Background__ or __Send to Farm__.
# With __Load from Disk__ on, the node gives the saved shot, and warns when it is out of date.

Keys and expressions on Strength, Outline, Interior, Style Size, Blend and Angle carry over.

TIP:
    Houdini cooks this node's input even while it loads from disk, so put a File Cache node above it.
"""

_SECOND_INPUT = "Masks and Collider"
_SHADING_SETTINGS = ("renderer", "extinction", "albedo", "sky", "scattering", "ramp", "sharpness")

ASSETS = (
    Asset(
        "stylize_volume",
        "volume",
        "Gives smoke or fire the style of a picture.",
        f"{_WORKFLOW_HELP}\nNative volumes come out as VDBs. Other geometry passes through.\n",
        ("Volumes", _SECOND_INPUT),
        SPECS,
        dict.fromkeys(PARTICLE_SETTINGS, "it is for particles") | {"edit_from": "smoke cannot follow a surface"},
        ("lights",),
    ),
    Asset(
        "stylize_particles",
        "particles",
        "Gives a liquid or a cloud of particles the style of a picture.",
        f"{_WORKFLOW_HELP}\nBeside particles, meshes and packed pieces are not moved.\n",
        ("Particles", _SECOND_INPUT),
        SPECS,
        dict.fromkeys(VOLUME_SETTINGS, "it is for volumes")
        | dict.fromkeys(["method", "model"], "particles have only the Lagrangian method"),
        ("lights", "group"),
    ),
    Asset(
        "stylize_surface",
        "surface",
        "Gives a level set or a mesh the style of a picture, as relief.",
        f"{_WORKFLOW_HELP}\nA level set is preferred to polygons. No vertices are added, so subdivide a coarse mesh.\n",
        ("Level Set or Mesh", _SECOND_INPUT),
        SPECS,
        dict.fromkeys(NON_SURFACE_SETTINGS, "it is for smoke or particles")
        | dict.fromkeys(["method", "attributes", "mode", "max_gain"], "a surface changes only in position")
        | dict.fromkeys(_SHADING_SETTINGS, "a surface is always shaded as an opaque liquid"),
        ("lights",),
    ),
    Asset(
        "apply_style",
        "apply",
        "Changes the strength and the masks of a solved shot, with no new solve.",
        "Wire it below a Stylize node that has saved its shot with __Save Edits for Apply Style__ on.\n"
        "A control whose checkbox is off keeps its solved value.\n",
        ("Stylize Node", _SECOND_INPUT),
        _select_specs(AFTER_SOLVING),
        promoted=("secondinput", "outline", "interior", "collider"),
    ),
    Asset(
        "train_style",
        "train",
        "Trains a network that gives any smoke one look, with no solve.",
        "Wire in smoke like that of your shots; with none, a plume is simulated to learn from. Pick a __Style__, and\n"
        "press __Train__ on the __Model__ tab. Give the file that __Status__ names to Stylize Volume's __Model__.\n\n"
        "The input passes through.\n",
        ("Volumes to Learn From",),
        _select_specs(USED_SETTINGS) | TRAINING_SPECS,
        promoted=("start_from", "steps", "minutes", "cone"),
        defaults=DEFAULTS | TRAINING_DEFAULTS | {"camera": "front"},
    ),
)
