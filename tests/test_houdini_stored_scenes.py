"""Scenes saved with the nodes of commit 0084167. A scene stores every parameter's value, including the defaults.

stored/v1/houdini_nodes.json was written by that commit's code. It has each parameter's type, defaults and menu, and
for some scenes the values that were changed, the resulting settings, and the signature in the cache's manifest.
"""

import json
from pathlib import Path

import hou
import pytest
from hou._nodes import load_assets

from houdini_scenes import create_asset, geo, make_half_mask, make_smoke  # noqa: F401
from vfx_stylize_bridge.parms import ASSET_TABLE
from vfx_stylize_bridge.shot import Shot

STORED = json.loads((Path(__file__).parent / "stored/v1/houdini_nodes.json").read_text())
SCENES = [(name, scene) for name, asset in STORED.items() for scene in asset["scenes"]]


@pytest.mark.parametrize("name", STORED)
def test_parameters_keep_their_names_types_sizes_and_menu_indices(name):
    dialog, _, _ = load_assets()[f"vfx_stylize::{name}::1.0"]
    entries = {entry.get_text("name"): entry for entry, _ in dialog.iter_controls()}
    for parm_name, (parm_type, defaults, tokens) in STORED[name]["parms"].items():
        entry = entries[parm_name]
        assert (entry.get_text("type") or entry.words[0], len(entry.get_defaults())) == (parm_type, len(defaults))
        assert [token for token, _ in entry.get_menu()[0]][: len(tokens)] == tokens, parm_name


@pytest.mark.parametrize(("name", "scene"), SCENES)
def test_scene_requests_its_settings_and_its_cache_stays_current(geo, name, scene):
    hou.node("/obj").createNode("cam")
    first_input = create_asset(geo, "stylize_volume") if name == "apply_style" else make_smoke
    node = create_asset(geo, name, first_input, *[make_half_mask] * (name != "train_style"))
    for parm_name, (parm_type, defaults, _) in STORED[name]["parms"].items():
        if defaults and "#" not in parm_name and parm_type not in ("label", "button"):
            node.setParms({parm_name: tuple(defaults)})
    node.setParms(scene["values"])

    shot = Shot(node)
    request = shot.build_request(shot.frames)
    defaults = {setting: entry["default"] for setting, entry in ASSET_TABLE["settings"][shot.kind].items()}
    settings = defaults | request.settings
    assert {setting: settings[setting] for setting in scene["settings"]} == scene["settings"]
    assert [setting for setting, value in request.settings.items() if value and setting not in scene["settings"]] == []
    if shot.kind != "train":
        assert request.compute_signature() == scene["signature"]
