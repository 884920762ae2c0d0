"""Generate the assets, and the bridge's assets.json, from the setting specs.

python houdini_hda/tools/generate.py
"""

import json
import shutil
from pathlib import Path

from assets import ASSETS, FROM_HOUDINI, Asset
from cache_controls import JOB_SUFFIXES
from controls import BRIDGE, format_block, iter_help_lines, quote
from hda_format import INDEX_KEYS, KEY_WIDTH, OPTIONS, escape_section_name, get_section_name
from setting_controls import NOT_FOR_NETWORKS
from vfx_stylize.notation import CACHE_FILE_PATTERN
from vfx_stylize.pipeline.validation import LOOK_SETTINGS
from vfx_stylize.settings import SPECS, VIEW_SETTINGS
from vfx_stylize.sources.collider_source import DEFAULT_COLLIDER_NAMES
from vfx_stylize.sources.level_set_source import SURFACE_NAMES

ROOT = Path(__file__).parents[1]
MODIFIED = "Mon Jan  4 12:00:00 2027"
"""Fixed, so that the same settings give the same files."""
SHELF = """\
<?xml version="1.0" encoding="UTF-8"?>
<shelfDocument>
  <tool name="$HDA_DEFAULT_TOOL" label="$HDA_LABEL" icon="$HDA_ICON">
    <toolMenuContext name="viewer">
      <contextNetType>SOP</contextNetType>
    </toolMenuContext>
    <toolMenuContext name="network">
      <contextOpType>$HDA_TABLE_AND_NAME</contextOpType>
    </toolMenuContext>
    <toolSubmenu>Stylize</toolSubmenu>
    <script scriptType="python"><![CDATA[import soptoolutils

soptoolutils.genericTool(kwargs, '$HDA_NAME')]]></script>
  </tool>
</shelfDocument>
"""


def generate_files() -> dict[str, str]:
    """Return each file's text, by its path relative to houdini_hda."""
    table = {
        "kinds": {asset.operator: asset.kind for asset in ASSETS},
        "machine": [name for name, spec in SPECS.items() if spec.group == "Machine"],
        "view": [*VIEW_SETTINGS, "device", "threads"],
        "objective": [*LOOK_SETTINGS, "start_from", "edit_from"],
        "not_for_networks": NOT_FOR_NETWORKS,
        "cache_file_pattern": CACHE_FILE_PATTERN.pattern,
        "surface_names": SURFACE_NAMES,
        "collider_names": DEFAULT_COLLIDER_NAMES,
        "schedulers": JOB_SUFFIXES,
        "settings": {asset.kind: asset.build_table() for asset in ASSETS},
    }
    files = {f"scripts/python/{BRIDGE}/assets.json": json.dumps(table, indent=1) + "\n"}
    for asset in ASSETS:
        directory = f"otls/vfx_stylize.{asset.name}.1.0.hda"
        files |= {f"{directory}/{name}": text for name, text in _build_library(asset).items()}
    return files


def _build_library(asset: Asset) -> dict[str, str]:
    section = get_section_name(asset.operator, "Sop")
    sections = {
        "DialogScript": _format_dialog(asset),
        "PythonCook": f"import hou\nimport {BRIDGE}\n\n{BRIDGE}.cook(hou.pwd())\n",
        "TypePropertiesOptions": "".join(f"{name} := {value};\n" for name, value in sorted(OPTIONS.items())),
        "Tools.shelf": SHELF,
        "Help": _format_help(asset),
        "IconSVG": (ROOT / "tools/icons" / f"{asset.name}.svg").read_text("utf-8"),
    }
    index = dict.fromkeys(INDEX_KEYS, "") | {
        "Operator": asset.operator,
        "Label": asset.label,
        "Path": f"oplib:/{section}?{section}",
        "Icon": f"opdef:/{section}?IconSVG",
        "Table": "Sop",
        "Inputs": f"0 to {len(asset.inputs)}",
        "Subnet": "false",
        "Python": "true",
        "Empty": "false",
        "Modified": MODIFIED,
    }
    library_sections = "INDEX_SECTION", "houdini.hdalibrary", section
    sections["Sections.list"] = _format_section_list({name: name for name in sections})
    return {
        "houdini.hdalibrary": "",
        "INDEX__SECTION": "".join(f"{key + ':':{KEY_WIDTH}}{value}\n" for key, value in index.items()) + "\n",
        "Sections.list": _format_section_list({name: escape_section_name(name) for name in library_sections}),
        **{f"{escape_section_name(section)}/{name}": text for name, text in sections.items()},
    }


def _format_section_list(files: dict[str, str]) -> str:
    return '""\n' + "".join(f"{file}\t{section}\n" for section, file in files.items())


def _format_dialog(asset: Asset) -> str:
    lines = [f"name\t{asset.operator}", f"script\t{asset.operator}", f"label\t{quote(asset.label)}", ""]
    lines += [f"inputlabel\t{number}\t{quote(label)}" for number, label in enumerate(asset.inputs, 1)]
    lines += ["", *(line for control in asset.build_controls() for line in control.iter_lines())]
    return "\n".join(["# Made by houdini_hda/tools/generate.py. Do not edit it.", "", *format_block("", lines), ""])


def _format_help(asset: Asset) -> str:
    lines = [f"= {asset.label} =", "", "#type: node", "#context: sop", f"#internal: {asset.operator}"]
    lines += [f"#icon: opdef:/{get_section_name(asset.operator, 'Sop')}?IconSVG", "", f'"""{asset.summary}"""', ""]
    omitted = {**FROM_HOUDINI, **asset.inapplicable}
    reasons = [f"* `{name}`: {reason}." for name, reason in omitted.items() if name in asset.command_specs]
    lines += [asset.manual, "These settings of the command have no parameter here:", "", *reasons, ""]
    lines += ["@parameters", "", *iter_help_lines(asset.build_controls()), "@related", ""]
    lines += [f"* [Node:sop/vfx_stylize--{other.name}-1.0]" for other in ASSETS if other is not asset]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    texts = generate_files()
    shutil.rmtree(ROOT / "otls", ignore_errors=True)
    for path, text in texts.items():
        (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / path).write_text(text, "utf-8", newline="\n")
