"""Parse and validate expanded asset libraries, against the conventions of Houdini's own.

python houdini_hda/tools/hda_format.py LIBRARY.hda ...
"""

import ast
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

INDEX_KEYS = (
    *("Operator", "Label", "Path", "Icon", "Table", "License", "Extra", "User"),
    *("Inputs", "Subnet", "Python", "Empty", "Modified"),
)
KEY_WIDTH = 14
OPTIONS = {
    **dict.fromkeys(["CheckExternal", "ContentsCompressionType", "ForbidOutsideParms", "GzipContents"], 1),
    **dict.fromkeys(["LockContents", "MakeDefault", "SaveIcon", "UseDSParms"], 1),
    **dict.fromkeys(["ParmsFromVfl", "PrefixDroppedParmLabel", "PrefixDroppedParmName", "SaveCachedCode"], 0),
    **dict.fromkeys(["SaveSpareParms", "UnlockOnCreate"], 0),
}
FOLDER_KEYWORDS = ("group", "groupsimple", "groupcollapsible", "multiparm")
MENU_KEYWORDS = ("menu", "menureplace", "menutoggle")
NUMBER_TYPES = ("float", "integer", "vector", "color", "intvector2")
TEXT_TYPES = ("string", "file", "image", "directory", "geometry", "oppath", "oplist", "label")
_TYPES = (*NUMBER_TYPES, *TEXT_TYPES, "toggle", "ordinal", "button", "ramp_flt", "separator")
_CONDITIONS = ("disablewhen", "hidewhen")
_PARM_KEYS = (
    *("name", "label", "type", "size", "default", "range", "help", "parmtag"),
    *("joinnext", "nolabel", "invisible", *_CONDITIONS, *MENU_KEYWORDS),
)
_FOLDER_KEYS = ("name", "label", "default", "parmtag", "grouptag", "parm", *_CONDITIONS, *FOLDER_KEYWORDS)
_TOP_LEVEL_KEYS = ("name", "script", "label", "help", "inputlabel", "outputlabel", "parmtag", "parm", *FOLDER_KEYWORDS)
_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"|([{}\[\]]|[^\s"{}\[\]]+)|(")')


class FormatError(Exception):
    pass


@dataclass
class Entry:
    """A line of a DialogScript, with the lines of the block that it opens."""

    words: list[str]
    """The tokens, without quotes or braces. Square brackets are kept as "[" and "]" tokens."""
    children: list[Entry] = field(default_factory=list)

    def find_children(self, *keys: str) -> list[Entry]:
        return [child for child in self.children if child.words[0] in keys]

    def get(self, key: str) -> list[str]:
        return next((child.words[1:] for child in self.find_children(key)), [])

    def get_text(self, key: str) -> str:
        return " ".join(self.get(key))

    def get_tag(self, name: str) -> str:
        tags = (tag.words for tag in self.find_children("parmtag"))
        return next((words[2] for words in tags if words[1:2] == [name] and words[2:]), "")

    def get_defaults(self) -> list[tuple[str, str | None]]:
        """Each component's value, with its language where it is an expression."""
        values: list[tuple[str, str | None]] = []
        words = self.get("default")
        while words:
            expression = words[0] == "[" and words[3:4] == ["]"]
            values.append((words[1], words[2]) if expression else (words[0], None))
            words = words[4 if expression else 1 :]
        return values

    def get_menu(self) -> tuple[list[list[str]], str]:
        """Return the menu's static items and its Python script."""
        lines = [line.words for menu in self.find_children(*MENU_KEYWORDS) for line in menu.children]
        python = ["language", "python"] in lines
        script = "\n".join(words[1] for words in lines if words[0] == "[" and python)
        return [words for words in lines if words[0] != "[" and words != ["language", "python"]], script

    def iter_controls(self, depth: int = 0) -> Iterator[tuple[Entry, int]]:
        """Yield every nested parameter and folder, with its number of enclosing multiparms."""
        for child in self.find_children("parm", *FOLDER_KEYWORDS):
            yield child, depth
            yield from child.iter_controls(depth + (child.words[0] == "multiparm"))


def parse_dialog(text: str) -> Entry:
    stack = [Entry([])]
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip().startswith("#") or not (tokens := list(_TOKEN.finditer(line))):
            continue
        if any(token[3] for token in tokens):
            raise FormatError(f"line {number} has an open quote")
        brackets = [token[2] for token in tokens if token[2] in ("{", "}", "[", "]")]
        words = [token[2] or _unescape(token[1]) for token in tokens if token[2] not in ("{", "}")]
        opens = tokens[-1][2] == "{"
        if brackets == ["}"] and not words and len(stack) > 1:
            stack.pop()
        elif re.fullmatch(r"(\[])*|\{(\[])*}", "".join(brackets[:-1] if opens else brackets)):
            stack[-1].children.append(entry := Entry(words or [""]))
            stack += [entry] * opens
        else:
            raise FormatError(f"the brackets of line {number} do not match")
    if len(stack) > 1 or len(stack[0].children) != 1:
        raise FormatError("it is not one closed block")
    return stack[0].children[0]


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text)


def get_section_name(operator: str, table: str) -> str:
    """ns::name::1.0 is ns::Sop/name::1.0."""
    namespace, separator, rest = operator.partition("::")
    return f"{namespace}::{table}/{rest}" if separator and not rest[:1].isdigit() else f"{table}/{operator}"


def escape_section_name(section: str) -> str:
    return section.replace("_", "__").replace("/", "_1").replace(":", "_8")


def read_index(text: str) -> list[dict[str, str]]:
    if not text.strip() or not text.endswith("\n\n"):
        raise FormatError("it is empty, or no blank line ends it")
    entries = []
    for block in text[:-2].split("\n\n"):
        entry = {}
        for line in block.split("\n"):
            key = line.partition(":")[0]
            if line[:KEY_WIDTH] != f"{key}:".ljust(KEY_WIDTH) or line[KEY_WIDTH:].startswith(" "):
                raise FormatError(f"{key} is not padded to {KEY_WIDTH} columns")
            entry[key] = line[KEY_WIDTH:]
        if tuple(key for key in entry if key != "Outputs") != INDEX_KEYS:
            raise FormatError(f"its keys are not {', '.join(INDEX_KEYS)}")
        entries.append(entry)
    return entries


def read_sections(text: str) -> dict[str, str]:
    """File names by section."""
    first, *lines = text.splitlines() or [""]
    rows = [line.split("\t") for line in lines]
    if first != '""' or any(len(row) != 2 or not all(row) for row in rows):
        raise FormatError('it is not "" and then lines of a file, a tab and a section')
    return {section: file for file, section in rows}


def check_library(library: Path, absent: Collection[str] = ()) -> list[str]:
    """Return the format errors in `library`. `absent` lists relative paths that are known to be omitted."""
    errors: list[str] = []
    current_path = library

    def read(path: Path) -> str:
        nonlocal current_path
        return (current_path := path).read_text("utf-8")

    def add_errors(messages: Iterator[str]) -> None:
        errors.extend(f"{current_path.relative_to(library.parent)}: {message}" for message in messages)

    try:
        sections = read_sections(read(library / "Sections.list"))
        index = read_index(read(library / "INDEX__SECTION"))
        for entry in index:
            add_errors(_check_index(entry))
        current_path = library / "Sections.list"
        names = [get_section_name(entry["Operator"], entry["Table"]) for entry in index]
        expected_names = "INDEX_SECTION", "houdini.hdalibrary", *names
        if sections != {name: escape_section_name(name) for name in expected_names}:
            raise FormatError("it does not list the index, houdini.hdalibrary and each asset by its escaped name")
        add_errors(_check_listing(library, sections, []))
        for entry, name in zip(index, names, strict=True):
            directory = library / escape_section_name(name)
            asset_sections = read_sections(read(directory / "Sections.list"))
            missing = [path.split("/")[1] for path in absent if path.startswith(f"{directory.name}/")]
            add_errors(_check_listing(directory, asset_sections, missing))
            add_errors(_check_required_sections(entry, asset_sections))
            for section, file in asset_sections.items():
                if (directory / file).is_file():
                    add_errors(_check_section(section, read(directory / file), entry))
    except (FormatError, OSError, ValueError, SyntaxError) as error:
        add_errors(iter([str(error)]))
    return errors


def _check_index(entry: dict[str, str]) -> Iterator[str]:
    section = get_section_name(entry["Operator"], entry["Table"])
    if entry["Path"] != f"oplib:/{section}?{section}":
        yield f"its Path is not that of {section}"
    inputs = re.fullmatch(r"(\d+) to (\d+)", entry["Inputs"])
    if not inputs or int(inputs[1]) > int(inputs[2]):
        yield "its Inputs are not a range"
    if entry["Icon"].startswith("opdef:") and not re.match(rf"opdef:/?{re.escape(section)}\?", entry["Icon"]):
        yield "its Icon is another asset's"
    yield from (f"{key} is not true or false" for key in INDEX_KEYS[-4:-1] if entry[key] not in ("true", "false"))


def _check_listing(directory: Path, sections: dict[str, str], absent: list[str]) -> Iterator[str]:
    # A network is listed under its packed name.
    names = [*(path.name for path in directory.iterdir()), *absent]
    present = {name.replace("Contents.dir", "Contents.gz") for name in names}
    yield from (f"{name} is listed but does not exist" for name in sorted(set(sections.values()) - present))
    yield from (f"{name} is not listed" for name in sorted(present - {*sections.values(), "Sections.list"}))


def _check_required_sections(entry: dict[str, str], sections: dict[str, str]) -> Iterator[str]:
    required = ["DialogScript", "TypePropertiesOptions"]
    required += ["PythonCook"] * (entry["Python"] == "true") + ["Contents.gz"] * (entry["Subnet"] == "true")
    required += entry["Icon"].split("?")[1:]
    yield from (f"the section {name} is needed" for name in required if name not in sections)


def _check_section(section: str, text: str, entry: dict[str, str]) -> Iterator[str]:
    if section == "DialogScript":
        yield from _check_dialog(parse_dialog(text), entry["Operator"])
    elif section == "TypePropertiesOptions":
        options = [re.fullmatch(r"(\w+) := \d+;", line) for line in text.splitlines()]
        if sorted(option[1] if option else "" for option in options) != sorted(OPTIONS):
            yield f"it is not the {len(OPTIONS)} options, each as NAME := NUMBER;"
    elif section in ("PythonCook", "PythonModule"):
        yield from _check_python(text, section)
    elif section.endswith("FileOptions"):
        if any(not isinstance(item, dict) or set(item) != {"type", "value"} for item in json.loads(text).values()):
            yield "an option lacks its type or its value"
    elif section == "IconSVG":
        ElementTree.fromstring(text)
    elif section == "Tools.shelf":
        tools = ElementTree.fromstring(text).findall("tool")
        if not tools or any(tool.find(part) is None for tool in tools for part in ("toolMenuContext", "script")):
            yield "it has no tool with a context and a script"
        for script in (script for tool in tools for script in tool.findall("script[@scriptType='python']")):
            yield from _check_python(script.text or "", "its script")


def _check_python(code: str, description: str) -> Iterator[str]:
    try:
        ast.parse(code, feature_version=(3, 10))
    except SyntaxError as error:
        yield f"{description} is not Python ({error.msg})"


def _check_dialog(dialog: Entry, operator: str) -> Iterator[str]:
    if dialog.get_text("name") != operator:
        yield f"its name is not {operator}"
    controls = list(dialog.iter_controls())
    names = Counter(control.get_text("name") for control, _ in controls)
    yield from (f"{name} is declared twice" for name, count in names.items() if count > 1)
    top_keys = (line.words[0] for line in dialog.children)
    yield from (f"{key} is not a keyword" for key in top_keys if key not in _TOP_LEVEL_KEYS)
    for control, depth in controls:
        name, is_parm = control.get_text("name"), control.words[0] == "parm"
        keys = _PARM_KEYS if is_parm else _FOLDER_KEYS
        errors = [f"{line.words[0]} is not a keyword" for line in control.children if line.words[0] not in keys]
        if not re.fullmatch(r"[A-Za-z_][\w#]*", name) or name.count("#") != depth or not control.find_children("label"):
            errors.append("it needs a label, and a name with one # for each enclosing multiparm")
        for condition in (line.words[-1] for line in control.find_children(*_CONDITIONS)):
            compared_names = re.findall(r"([\w#]+) (?:[=!<>]=|[<>]) (?:\"[^\"]*\"|[^\s{}]+)", condition)
            is_well_formed = compared_names and re.fullmatch(r"(\{[^{}]+} ?)+", condition)
            if not is_well_formed or not set(compared_names) <= set(names):
                errors.append(f"{condition} is not a condition on these parameters")
        yield from (f"{name}: {message}" for message in (*errors, *(_check_parm(control) if is_parm else ())))


def _check_parm(parm: Entry) -> Iterator[str]:
    kind, defaults, (items, script) = parm.get_text("type"), parm.get_defaults(), parm.get_menu()
    if kind not in _TYPES:
        yield f"{kind!r} is not a parameter type"
    if len(defaults) != int(parm.get_text("size") or 1):
        yield "it needs one default for each component"
    if any(len(item) != 2 for item in items):
        yield "a menu item is not a token and a label"
    elif items and parm.find_children("menu") and defaults:
        allowed = [token for token, _ in items] + [str(n) for n in range(len(items) * (kind == "ordinal"))]
        yield from ["its default is not in its menu"] * (defaults[0][0] not in allowed)
    if bounds := parm.get("range"):
        if len(bounds) != 2 or not all(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?!?", bound) for bound in bounds):
            yield "its range is not two numbers"
        else:
            low, high = (float(bound.rstrip("!")) for bound in bounds)
            values = [float(text) for text, language in defaults if kind in NUMBER_TYPES and not language]
            outside = any((v < low and "!" in bounds[0]) or (v > high and "!" in bounds[1]) for v in values)
            yield from ["its range is reversed, or excludes its default"] * (low > high or outside)
    yield from _check_python(script, "its menu's script")
    for text in (text for text, language in defaults if language == "python"):
        yield from _check_python(text, "its default")
    if parm.get_tag("script_callback_language") == "python":
        yield from _check_python(parm.get_tag("script_callback"), "its callback")


if __name__ == "__main__":
    sys.exit("\n".join(message for library in sys.argv[1:] for message in check_library(Path(library))) or None)
