"""Run each page's examples in order, on small caches and with few solver steps, and check its links."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from platformdirs import user_cache_path

import particle_fixtures
import puff_fixtures
import vfx_stylize
import volume_fixtures
from commands import invoke_command
from vfx_stylize import plugins
from vfx_stylize.api import training

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"```(python|sh|toml)\n(.*?)```", re.DOTALL)
PAGES = [page for directory in (".", "docs", "houdini_hda") for page in sorted((ROOT / directory).glob("*.md"))]
EXTERNAL_COMMANDS = ("make", "python", "hython", "pip")
"""Setup, benchmark and Houdini commands. They are not run; the scripts that they name must exist."""
SIZE_FLAGS = {
    "sample plume": ["--frames=2", "--resolution=24"],
    "sample fire": ["--frames=2", "--resolution=24"],
    "sample liquid": ["--frames=2", "--particles=2000"],
    "train": ["--steps=2", "--patch=16", "--width=4"],
    "preview": ["--size=64"],
    "report": ["--size=64"],
}
MOCK_SCHEDULER_SCRIPTS = {"deadlinecommand": "for n in 1 2 3; do echo JobID=$n; done", "tractor-spool": "echo spooled"}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A directory with the caches, images, weights and scheduler clients that the examples assume."""
    directory = tmp_path_factory.mktemp("project")
    vfx_stylize.stylize(
        volume_fixtures.write_shot(directory / "sim", 2), directory / "out/smoke.####.vdb", **volume_fixtures.QUICK
    )
    for number, frame in enumerate(particle_fixtures.make_shot(particle_fixtures.make_slab((14, 10, 5)), 2), 1):
        particle_fixtures.write_frame(directory / f"sim/liquid.{number:04d}.bgeo.sc", frame)
    puff_fixtures.write_blender_cache(directory / "cache")
    for name in ("picture.jpg", "ink.png", "art/ink.png"):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.effect_mandelbrot((96, 96), (-2, -1, 1, 1), 20).save(directory / name)
    weights = vfx_stylize.fetch_weights(user_cache_path("vfx-stylize"))
    for name in ("weights", "vfx-stylize"):
        (directory / "studio" / name).mkdir(parents=True)
        (directory / "studio" / name / weights.name).symlink_to(weights)
    for name, script in MOCK_SCHEDULER_SCRIPTS.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    return directory


def validate_and_limit_steps(settings, validate=vfx_stylize.Settings.__post_init__):
    validate(settings)
    has_style = settings.style or settings.style_for or settings.pattern or settings.prompt or settings.loss
    if has_style and not settings.model and settings.method != "network":
        object.__setattr__(settings, "steps", 2)


def run_command_line(line, monkeypatch, directory):
    line = re.sub(r"--minutes \S+", "", line)
    arguments = [
        argument.replace("/studio", str(directory / "studio")) for argument in shlex.split(line, comments=True)
    ]
    while arguments and (arguments[0] == "export" or "=" in arguments[0]):
        name, _, value = arguments.pop(0).partition("=")
        if name.startswith("VFX_STYLIZE"):
            monkeypatch.setenv(name, value)
    if not arguments or arguments[0] in EXTERNAL_COMMANDS:
        assert all(
            (ROOT / argument).is_file() for argument in arguments if argument.endswith(".py") and "/" in argument
        ), line
        return
    assert arguments[0] == "vfx-stylize", line
    size_flags = [flags for prefix, flags in SIZE_FLAGS.items() if " ".join(arguments[1:]).startswith(prefix)]
    arguments = [argument if argument != "cuda" or torch.cuda.is_available() else "cpu" for argument in arguments]
    result = invoke_command(*arguments[1:], *(size_flags[0] if size_flags else ()))
    assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page_examples_run(page, project_directory, tmp_path, monkeypatch):
    shutil.copytree(project_directory, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "houdini21.0").mkdir()
    monkeypatch.setenv("HOUDINI_USER_PREF_DIR", str(tmp_path / "houdini__HVER__"))
    monkeypatch.delenv("DEADLINE_PATH", raising=False)
    monkeypatch.setattr(plugins, "_REGISTRY", {kind: {} for kind in plugins._REGISTRY})
    monkeypatch.setattr(vfx_stylize.Settings, "__post_init__", validate_and_limit_steps)
    monkeypatch.setattr(training, "SIMULATED_VOXELS", 32)
    monkeypatch.setattr(training, "SIMULATED_FRAMES", 3)
    namespace = {"vfx_stylize": vfx_stylize}
    for language, text in CODE_BLOCK.findall(page.read_text()):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                run_command_line(line, monkeypatch, tmp_path)
        elif language == "toml":
            Path("shot.toml").write_text(text)
            assert vfx_stylize.read_settings("shot.toml")
        else:
            exec(compile(text, page.name, "exec"), namespace)


def test_links_and_anchors_resolve():
    for page in PAGES:
        for name, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.is_file(), f"{page.name}: {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                page.name
            )
