"""The docs and the wheel."""

import re
import runpy
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == runpy.run_path(ROOT / "docs/settings_page.py")["generate_page"]()


def test_typed_keywords_are_current():
    generated = runpy.run_path(ROOT / "docs/keywords_module.py")["generate_module"]()
    assert (ROOT / "vfx_stylize/api/keywords.py").read_text() == generated


def test_relative_links_in_the_docs_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("houdini_hda/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_wheel_contains_only_the_packages_and_the_entry_point(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        entry_points = archive.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"vfx_stylize", "vfx_stylize_cli", "vfx_stylize_houdini", "vfx_stylize_sims"}
    assert "vfx-stylize = vfx_stylize_cli.main:main" in entry_points
