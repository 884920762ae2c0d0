"""The generated assets, their format checker, the mock's conformance to Houdini's stubs, and the installer."""

import ast
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import hou
import pytest
from hatchling.builders.wheel import WheelBuilder
from hou._nodes import load_assets

import vfx_stylize
from assets import ASSETS, FROM_HOUDINI
from commands import invoke_command, run_command
from generate import generate_files
from hda_format import check_library, parse_dialog
from vfx_stylize.settings import AFTER_SOLVING, MAIN_GROUP, SPECS
from vfx_stylize.training_settings import TRAINING_SPECS, USED_SETTINGS
from vfx_stylize_cli.houdini import find_package_directories

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "houdini_hda"
BRIDGE = PACKAGE / "scripts/python/vfx_stylize_bridge"
WRANGLE, DDS, THICKNESS = "Sop-cppwrangle.1.otl", "dds_file.hda", "calculate_thickness.1.0.hda"


def test_the_assets_are_current():
    files = [BRIDGE / "assets.json", *(path for path in (PACKAGE / "otls").rglob("*") if path.is_file())]
    committed = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in files}
    assert committed == generate_files(), "run: python houdini_hda/tools/generate.py"


def test_the_assets_pass_the_checker():
    libraries = sorted((PACKAGE / "otls").iterdir())
    assert [check_library(library) for library in libraries] == [[]] * 5


def list_controls(asset):
    return [control for control, _ in load_assets()[asset.operator][0].iter_controls()]


@pytest.mark.parametrize("asset", ASSETS, ids=lambda asset: asset.name)
def test_every_setting_has_a_parameter_or_a_reason_to_lack_one(asset):
    command_settings = {"apply": AFTER_SOLVING, "train": [*TRAINING_SPECS, *USED_SETTINGS]}.get(asset.kind, SPECS)
    missing = set(command_settings) - {control.get_text("name") for control in list_controls(asset)}
    assert missing == {*FROM_HOUDINI, *asset.inapplicable} & set(command_settings)
    assert set(asset.inapplicable) <= set(SPECS)


def test_only_the_settings_that_houdini_gives_are_on_no_node():
    names = {control.get_text("name") for asset in ASSETS for control in list_controls(asset)}
    assert set(SPECS) - names == set(FROM_HOUDINI) == {"frames", "fps", "animate"}


@pytest.mark.parametrize("asset", ASSETS, ids=lambda asset: asset.name)
def test_every_parameter_has_a_tooltip_and_the_first_tab_six_to_eight_settings(asset):
    parms = [entry for entry in list_controls(asset) if entry.words[0] == "parm"]
    tooltips = {parm.get_text("name"): parm.get_text("help") for parm in parms if not parm.find_children("invisible")}
    assert [name for name, text in tooltips.items() if not text or "--" in text] == []
    first_tab = next(entry for entry in list_controls(asset) if entry.words[0] == "group")
    names = [entry.get_text("name") for entry, _ in first_tab.iter_controls() if entry.get_text("type") != "button"]
    assert 6 <= len([name for name in names if not name.startswith("use_")]) <= 8


def test_menus_list_the_librarys_styles_and_models():
    expected = {"style": vfx_stylize.builtin_styles()} | dict.fromkeys(
        ["model", "start_from"], vfx_stylize.builtin_models()
    )
    controls = [control for asset in ASSETS for control in list_controls(asset) if control.get_text("name") in expected]
    assert {control.get_text("name") for control in controls} == set(expected)
    for control in controls:
        assert [token for token, _ in control.get_menu()[0]] == list(expected[control.get_text("name")])


def test_first_screen_of_the_help_has_only_the_main_settings():
    text = run_command("run", "--help").output
    main_flags = [f"--{name.replace('_', '-')}" for name, spec in SPECS.items() if spec.group == MAIN_GROUP]
    first_screen = "\n".join(text.splitlines()[:24])
    assert 6 <= len(main_flags) <= 8
    flags = re.findall(r"^  (--[a-z-]+)", first_screen, re.MULTILINE)
    assert [flag for flag in flags if flag[2:].replace("-", "_") in SPECS] == main_flags
    groups = list(dict.fromkeys(spec.group for spec in SPECS.values()))
    assert re.findall(r"^(\w+) settings:", text, re.MULTILINE) == groups


def check_example(shared, library):
    return check_library(library, json.loads((shared / "hda-examples/omitted.json").read_text())[library.name])


@pytest.mark.parametrize("name", [WRANGLE, DDS, THICKNESS])
def test_houdinis_own_assets_pass_the_checker(shared, name):
    assert check_example(shared, shared / "hda-examples" / name) == []


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        (DDS, "Sections.list", '""\n', "", "a file, a tab"),
        (DDS, "Sections.list", "dds__file\t", "dds_file\t", "escaped name"),
        (DDS, "INDEX__SECTION", "Table:        ", "Table: ", "not padded"),
        (DDS, "INDEX__SECTION", "2022\n\n", "2022\n", "no blank line"),
        (DDS, "INDEX__SECTION", "Subnet:       false\n", "", "its keys"),
        (DDS, "INDEX__SECTION", "oplib:/labs::Cop2/", "oplib:/Cop2/labs::", "its Path"),
        (DDS, "INDEX__SECTION", "0 to 0", "2 to 1", "not a range"),
        (DDS, "INDEX__SECTION", "?IconSVG", "?icon.svg", "icon.svg is needed"),
        (DDS, "*/Sections.list", "PythonCook\tPythonCook\n", "", "PythonCook is needed"),
        (DDS, "*/Sections.list", "Help\tHelp", "Help Help", "a file, a tab"),
        (DDS, "*/Help", "", None, "Help is listed"),
        (DDS, "houdini.hdalibrary", "", None, "hdalibrary is listed"),
        (DDS, "*/DialogScript", "    }\n}", "    }", "not one closed block"),
        (DDS, "*/DialogScript", '"Image"', '"Image', "open quote"),
        (DDS, "*/DialogScript", "{ -1 1 }", "{ -1 1", "do not match"),
        (DDS, "*/DialogScript", "labs::dds_file\n", "labs::dds\n", "its name is not"),
        (DDS, "*/DialogScript", "type    toggle", "type    checkbox", "not a parameter type"),
        (DDS, "*/DialogScript", "joinnext", "joinwithnext", "not a keyword"),
        (DDS, "*/DialogScript", '"0" "0"', '"0"', "each component"),
        (DDS, "*/DialogScript", "{ override_size ==", "{ override ==", "not a condition"),
        (DDS, "*/DialogScript", '"script_callback" ""', '"script_callback" "press("', "not Python"),
        (DDS, "*/ExtraFileOptions", '"type":"bool",', "", "lacks its type"),
        (DDS, "*/Tools.shelf", "</tool>", "", "mismatched tag"),
        (THICKNESS, "*/TypePropertiesOptions", "UseDSParms := 1;", "UseDSParms = 1", "14 options"),
        (THICKNESS, "*/DialogScript", '"mindist"', '"maxdist"', "declared twice"),
        (THICKNESS, "*/DialogScript", "{ 0! 90 }", "{ 0! 45! }", "excludes its default"),
        (THICKNESS, "*/DialogScript", '"1" "Input Normal"', '"1"', "token and a label"),
        (WRANGLE, "*/DialogScript", 'default { "temp" }', 'default { "tmp" }', "not in its menu"),
        (WRANGLE, "*/DialogScript", '"function#"', '"function"', "one # for each"),
    ],
)
def test_broken_copies_fail_the_checker(shared, tmp_path, name, file, old, new, message):
    library = shutil.copytree(shared / "hda-examples" / name, tmp_path / name, copy_function=shutil.copyfile)
    (path,) = library.glob(file)
    path.parent.chmod(0o755)
    assert old in path.read_text()
    path.unlink() if new is None else path.write_text(path.read_text().replace(old, new, 1))
    assert message in "".join(check_example(shared, library))


def test_dialog_parser_unescapes_quotes():
    text = '{\n parm {\n  help "a \\"{b}\\" \\\\ c"\n  default { [ "$F" hscript-expr ] "1" }\n }\n}'
    (parm,) = parse_dialog(text).children
    assert (parm.get_text("help"), parm.get_defaults()) == ('a "{b}" \\ c', [("$F", "hscript-expr"), ("1", None)])


def test_the_bridge_imports_only_hou_and_the_standard_library():
    for path in [*BRIDGE.glob("*.py"), PACKAGE / "selftest.py"]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"), feature_version=(3, 10))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                assert name.split(".")[0] in {"hou", BRIDGE.name, *sys.stdlib_module_names} - {"tomllib"}, path


def test_mock_api_is_a_subset_of_the_houdini_stubs():
    """Every public name is in the stubs, on the same class, with the same first arguments."""
    text = Path(sysconfig.get_path("purelib"), "hou-stubs/__init__.pyi").read_text("utf-8")

    def get_members(body):
        nodes = _list_declarations(body)
        by_name = {getattr(node, "name", None) or getattr(node.target, "id", ""): node for node in nodes}
        return {name: node for name, node in by_name.items() if name != "__init__" or not node.args.vararg}

    stubs = get_members(ast.parse(re.sub(r'(?s)""".*?"""', "...", text)).body)

    def get_ancestors(stub):
        bases = [stubs[base.id] for base in stub.bases if getattr(base, "id", "") in stubs]
        return [*(ancestor for base in bases for ancestor in get_ancestors(base)), stub]

    def compare(mock, stub, qualified_name):
        assert stub is not None, f"Houdini has no {qualified_name}"
        if inspect.isfunction(mock):
            names = list(inspect.signature(mock).parameters)
            assert names == [argument.arg for argument in stub.args.args][: len(names)], qualified_name
            assert len(names) >= len(stub.args.args) - len(stub.args.defaults), qualified_name
        elif inspect.isclass(mock):
            ancestors, base_names = get_ancestors(stub), {base.__name__ for base in mock.__mro__}
            assert base_names & set(stubs) <= {ancestor.name for ancestor in ancestors}, qualified_name
            stub_members = {name: node for item in ancestors for name, node in get_members(item.body).items()}
            is_constructed = qualified_name in ("Geometry", "Selection", "BoundingBox", "InterruptableOperation")
            for name in set(dir(mock)) - set(dir(Exception)) | ({"__init__"} if is_constructed else set()):
                if name == "__init__" or not name.startswith("_"):
                    compare(getattr(mock, name), stub_members.get(name), f"{qualified_name}.{name}")

    public = [name for name in vars(hou) if not name.startswith("_")]
    assert len(public) > 30
    for name in public:
        compare(getattr(hou, name), stubs.get(name), name)


def _list_declarations(body):
    return [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)]


@pytest.mark.parametrize(
    ("platform", "environment", "expected"),
    [
        ("linux", {}, ["houdini20.5", "houdini22.0"]),
        ("darwin", {}, ["Library/Preferences/houdini/21.0"]),
        ("win32", {}, ["Documents/houdini21.0"]),
        ("win32", {"OneDrive": "cloud"}, ["cloud/Documents/houdini20.5", "Documents/houdini21.0"]),
        ("linux", {"HOUDINI_USER_PREF_DIR": "prefs/h22.0"}, ["houdini20.5", "houdini22.0"]),
        ("linux", {"HOUDINI_USER_PREF_DIR": "prefs/h__HVER__/me"}, ["prefs/h21.0/me"]),
    ],
)
def test_preferences_are_found_on_each_system(tmp_path, platform, environment, expected):
    directories = ["houdini19.5", "houdini20.5", "houdini22.0", "houdini_projects"]
    directories += ["Library/Preferences/houdini/21.0"]
    directories += ["Documents/houdini21.0", "cloud/Documents/houdini20.5", "prefs/h21.0/me", "prefs/h22.0"]
    for directory in directories:
        (tmp_path / directory).mkdir(parents=True)
    by_name = {name: str(tmp_path / value) for name, value in environment.items()}
    paths = find_package_directories(by_name, tmp_path, platform)
    assert paths == [tmp_path / directory / "packages" for directory in expected]


def test_uninstall_deletes_only_its_own_package_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOUDINI_USER_PREF_DIR", str(tmp_path / "houdini__HVER__"))
    assert "Start it once" in invoke_command("houdini", "install").output
    (tmp_path / "houdini21.0").mkdir()
    run_command("houdini", "install")
    (file,) = (tmp_path / "houdini21.0/packages").iterdir()
    variables = [{"VFX_STYLIZE": PACKAGE.as_posix()}, {"VFX_STYLIZE_PYTHON": Path(sys.executable).as_posix()}]
    assert json.loads(file.read_text())["env"] == variables
    run_command("houdini", "uninstall")
    assert not file.exists()
    file.write_text("{}")
    assert invoke_command("houdini", "uninstall").exit_code
    assert file.read_text() == "{}"
    monkeypatch.setattr(sys, "executable", "/opt/$HOME/python")
    assert "interprets the character $" in invoke_command("houdini", "install", "--packages", tmp_path).output


def test_install_works_from_the_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    command = [sys.executable, "-m", "vfx_stylize_cli", "houdini", "install", "--packages", tmp_path / "packages"]
    subprocess.run(command, cwd=site, env=os.environ | {"PYTHONPATH": str(site)}, check=True, capture_output=True)
    root = Path(json.loads((tmp_path / "packages/vfx_stylize.json").read_text())["env"][0]["VFX_STYLIZE"])
    assert root == site / "vfx_stylize_houdini"
    assert {path: (root / path).read_text("utf-8") for path in generate_files()} == generate_files()
    assert sorted(path.name for path in root.iterdir()) == ["otls", "scripts", "selftest.py"]
