"""The parameters of one setting, and its entry in assets.json, which tells the bridge how to read them."""

from dataclasses import replace
from typing import Any

import vfx_stylize
from controls import Control, Folder, Parm, add_switch, format_tooltip, get_label, make_button, make_setting_parm
from vfx_stylize.pipeline.validation import OPTIMISER_SETTINGS, TRAINING_TIME_SETTINGS
from vfx_stylize.setting_spec import Spec
from vfx_stylize.settings import ANIMATED, NAMED_VIEWS, SPECS

NOT_FOR_NETWORKS = [name for name in (*TRAINING_TIME_SETTINGS, *OPTIMISER_SETTINGS) if not SPECS[name].many]
"""The library rejects these settings with a network, so they are disabled and not sent."""
_WITH_NETWORK = '{ method == network } { method == auto model != "" }'
_MENUS = {"grid": "grids", "companions": "grids", "velocity": "velocities", "group": "groups"}
_MENUS |= {"mask": "masks", "collider": "colliders"}
_TYPES = {"style": "image", "weights": "directory"} | dict.fromkeys(["model", "start_from", "scene"], "file")
_SEQUENCES = ("collider", "edit_from")
_AUTOMATIC_VALUES = {"cone": 20.0, "max_gain": 0.0}
"""The value that selects the library's default. A use_NAME checkbox would be off in scenes saved without one."""

type Entry = dict[str, Any]


def build_setting(kind: str, name: str, spec: Spec, default: Any) -> tuple[list[Control], Entry]:
    """`kind` is the asset's. A parameter at its entry's default is not sent to the library."""
    if default is None and name in _AUTOMATIC_VALUES:
        default = _AUTOMATIC_VALUES[name]
        spec = replace(spec, low=0, help=f"{spec.help} The value {default:g} selects the default.")
    if name == "mask":
        spec, default = replace(spec, many=False), None
    is_switched = (default is None and spec.kind in (int, float)) or (kind == "apply" and spec.group != "Machine")
    entry: Entry = {"default": default, "animated": name in ANIMATED and kind != "train", "switched": is_switched}
    if spec.many:
        return _build_list(name, spec, entry)
    if name == "transform":
        return _build_transform(entry)
    entry["form"] = "choice" if spec.choices else "sequence" if name in _SEQUENCES else spec.kind.__name__
    parm = _build_parm(kind, name, spec, default)
    if name == "camera":
        return _build_camera_parms(parm, kind), entry | {"parm": "view"}
    parms = [parm]
    if is_switched:
        parms = add_switch(parm, f"When off, {'the solved value is used' if kind == 'apply' else 'it is automatic'}.")
    if name in NOT_FOR_NETWORKS and kind == "volume":
        parms = [replace(item, disabled=f"{item.disabled} {_WITH_NETWORK}".strip()) for item in parms]
    controls: list[Control] = [*parms]
    if name == "style_size" and kind != "train":
        help_text = "Sets Style Size and Extinction to the draft's automatic values, so that the shot matches."
        controls.append(make_button("keepscale", "Keep the Draft's Scale", help_text))
    if name == "mask":
        item = replace(parms[-1], name="masks_item#")
        controls.append(Folder("masks", "More Masks", [item], "multiparm", "They multiply with Mask."))
        entry |= {"form": "masks", "label": parm.label}
    if name == "edit_from":
        help_text = "A Stylize Surface node that has saved its shot. The input moves with it, and needs no style."
        tags = {"opfilter": "!!SOP!!", "oprelative": "."}
        picker = Parm("edit_from_node", "Follow Surface", "oppath", "", help_text, tags=tags)
        controls = [picker, replace(parm, disabled='{ edit_from_node != "" }')]
    return controls, entry


def build_lights_parm(kind: str) -> Parm:
    help_text = (
        "Light objects, as they are at the first frame. A local light acts as a distant one toward the input's centre, "
        "and an environment light as uniform Sky. If empty, the look is made for any light."
    )
    tags = {"opfilter": "!!OBJ/LIGHT!!", "oprelative": "."}
    return Parm("lights", "Lights", "oplist", "", help_text, tags=tags, disabled=_get_scene_condition(kind))


def build_second_input_parm(kind: str) -> Parm:
    prefix = "input2_apply" if kind == "apply" else "input2"
    help_text = (
        "Automatic makes an SDF the collider and each other scalar volume a mask, unless a parameter names it. "
        f"Mask and Collider use only the first volume. It is named {prefix}, and others {prefix}_NAME."
    )
    labels = {"mask": "Mask", "collider": "Collider", "named": "By Name", "auto": "Automatic"}
    # Scripts may select a menu item by index, so new items go last.
    first_tokens = {"volume": ["mask", "named"], "particles": ["collider", "mask"]}.get(kind, [])
    choices = {token: labels[token] for token in (*first_tokens, *labels)}
    return Parm("secondinput", "Second Input", "string", "auto", help_text, choices=choices)


def _build_parm(kind: str, name: str, spec: Spec, default: Any) -> Parm:
    parm = make_setting_parm(name, spec, True if name == "save_edits" else default)
    parm_type = "geometry" if name in _SEQUENCES else _TYPES.get(name, parm.kind)
    parm = replace(parm, kind=parm_type, menu_kind=_MENUS.get(name, ""))
    if name == "renderer" and kind != "particles":
        return replace(parm, choices={token: label for token, label in parm.choices.items() if token != "liquid"})
    if name == "fov":
        return replace(parm, disabled='{ camera != "" }')
    suggestions = _get_suggestions(name)
    return replace(parm, choices=suggestions, allows_text=True) if suggestions else parm


def _get_suggestions(name: str) -> dict[str, str]:
    listers = {"style": vfx_stylize.builtin_styles, "pattern": vfx_stylize.builtin_patterns}
    listers |= dict.fromkeys(["model", "start_from"], vfx_stylize.builtin_models)
    return {key: key.title() for key in listers[name]()} if name in listers else {}


def _get_scene_condition(kind: str) -> str:
    return "" if kind == "train" else '{ scene != "" }'


def _build_camera_parms(view: Parm, kind: str) -> list[Control]:
    help_text = "The shot's camera, with its animation. Pick several for stereo. If empty, View is used."
    tags, with_scene = {"opfilter": "!!OBJ/CAMERA!!", "oprelative": "."}, _get_scene_condition(kind)
    is_all_round = kind in ("volume", "surface")
    views = ({"": "All Round"} if is_all_round else {}) | {name: name.title() for name in NAMED_VIEWS}
    view = replace(view, name="view", label="View", default="" if is_all_round else "front", choices=views)
    return [
        Parm("camera", "Camera", "oplist", "", help_text, tags=tags, disabled=with_scene),
        replace(view, allows_text=True, disabled=f'{{ camera != "" }} {with_scene}'.strip()),
    ]


def _build_transform(entry: Entry) -> tuple[list[Control], Entry]:
    help_text = "Places the input for the solve only, as a Transform node below this one would."
    parms = [
        Parm("transform_translate", "Translate", "vector", (0, 0, 0), help_text, "-1 1"),
        Parm("transform_rotate", "Rotate", "vector", (0, 0, 0), help_text, "0 360"),
        Parm("transform_scale", "Scale", "vector", (1, 1, 1), help_text, "-1 1"),
    ]
    parts = {"form": "transform", "label": "Transform", "parts": [parm.name for parm in parms]}
    return [Folder("transform", "Transform", parms)], entry | parts


def _build_list(name: str, spec: Spec, entry: Entry) -> tuple[list[Control], Entry]:
    parts, separator = _build_item_parms(name, spec)
    controls: list[Control] = [Folder(name, get_label(name), parts, "multiparm", format_tooltip(spec.help))]
    if name == "paint_over":
        help_text = "Renders this frame to a PNG beside the cache."
        controls.append(make_button("drawframe", "Draw Frame to Paint", help_text))
    part_names = [part.name[:-1] for part in parts]
    return controls, entry | {"form": "list", "label": get_label(name), "parts": part_names, "between": separator}


def _build_item_parms(name: str, spec: Spec) -> tuple[list[Parm], str]:
    """Return the parameters of one multiparm item, and the separator that joins their values."""
    image = Parm(f"{name}_picture#", "Picture", "image", "")
    if name == "style_for":
        mask = Parm(f"{name}_mask#", "Mask", "string", "0.5", "A mask, or a weight from 0 to 1.", menu_kind="masks")
        image = replace(image, help="Or a built-in style.", choices=_get_suggestions("style"), allows_text=True)
        return [mask, image], "="
    if name == "paint_over":
        frame = Parm(f"{name}_frame#", "Frame", "integer", 1, "The frame that was painted on.", "1 240")
        return [frame, replace(image, help="What Draw Frame to Paint wrote, with your strokes.")], "="
    if name == "light_direction":
        return [
            Parm(f"{name}_way#", "Direction", "vector", (1, -1, -1), "In the geometry's space.", "-1 1"),
            Parm(f"{name}_intensity#", "Intensity", "float", 1, "Relative to the other lights and sky.", "0! 4"),
            Parm(f"{name}_color#", "Color", "color", (1, 1, 1), "Linear.", "0! 1"),
        ], ":"
    return [Parm(f"{name}_item#", get_label(name), "string", "", f"Written as {spec.metavar or 'text'}.")], ""
