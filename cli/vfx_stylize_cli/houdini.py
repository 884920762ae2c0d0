"""`houdini install` and `uninstall`: the package file that gives Houdini the assets and this environment's Python."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from vfx_stylize import OutputError, atomic_path
from vfx_stylize.settings import get_absolute_path

_PACKAGE_NAME = "vfx_stylize.json"
_MIN_VERSION = (20, 5)
_VERSION_TOKEN = "__HVER__"
"""The placeholder for a version, such as 20.5, in HOUDINI_USER_PREF_DIR. Houdini ignores a value without it."""


_add_packages_flag = click.option(
    "--packages",
    multiple=True,
    type=click.Path(file_okay=False, path_type=Path),
    callback=lambda _context, _parameter, paths: tuple(Path(get_absolute_path(path)) for path in paths),
    metavar="DIRECTORY",
    help="A Houdini package directory, such as a studio's. By default the user's, for each Houdini from 20.5 on.",
)


@click.group()
def houdini() -> None:
    """Install or uninstall the Houdini nodes."""


@houdini.command()
@_add_packages_flag
def install(packages: tuple[Path, ...]) -> None:
    """Write the package file that gives Houdini the nodes and this environment."""
    directories = packages or find_package_directories(os.environ, Path.home(), sys.platform)
    if not directories:
        raise click.ClickException("Found no preferences of Houdini 20.5 or later. Start it once, or give --packages.")
    for file in write_package_files(directories):
        click.echo(f"Wrote {file}")
    click.echo("Restart Houdini; the nodes are under Stylize in the Tab menu. To test them, run:")
    click.echo(f'hython "{get_package_root() / "selftest.py"}"')


@houdini.command()
@_add_packages_flag
def uninstall(packages: tuple[Path, ...]) -> None:
    """Delete the package file. Nothing else was written."""
    directories = packages or find_package_directories(os.environ, Path.home(), sys.platform)
    lines = [f"Deleted {file}" for file in delete_package_files(directories)]
    click.echo("\n".join(lines) or "There is no package file to delete.")


def get_package_root() -> Path:
    """Return houdini_hda in a checkout, or its installed copy, vfx_stylize_houdini."""
    parent = Path(__file__).absolute().parents[1]
    return parent.parent / "houdini_hda" if parent.name == "cli" else parent / "vfx_stylize_houdini"


def find_package_directories(environment: Mapping[str, str], home: Path, platform: str) -> list[Path]:
    """Return a `packages` path for each existing preferences directory of _MIN_VERSION or later."""
    if _VERSION_TOKEN in (override := environment.get("HOUDINI_USER_PREF_DIR", "")):
        templates = [Path(override)]
    elif platform == "darwin":
        templates = [home / "Library/Preferences/houdini" / _VERSION_TOKEN]
    elif platform == "win32":
        # Houdini uses HOME where it is set, and else Documents, which OneDrive may have moved.
        variables = {"HOME": "", "OneDrive": "Documents"}
        homes = [Path(environment[name]) / part for name, part in variables.items() if name in environment]
        templates = [directory / f"houdini{_VERSION_TOKEN}" for directory in (*homes, home / "Documents")]
    else:
        templates = [home / f"houdini{_VERSION_TOKEN}"]
    return list(dict.fromkeys(path / "packages" for template in templates for path in _expand_versions(template)))


def _expand_versions(template: Path) -> list[Path]:
    prefix = template.as_posix().partition(_VERSION_TOKEN)[0]
    parent, _, name_prefix = prefix.rpartition("/")
    names = (path.name for path in Path(parent or "/").glob("*"))
    matches = filter(None, (re.match(rf"{re.escape(name_prefix)}((\d+)\.(\d+))", name) for name in names))
    versions = {match[1] for match in matches if (int(match[2]), int(match[3])) >= _MIN_VERSION}
    return sorted(
        filter(Path.is_dir, (Path(template.as_posix().replace(_VERSION_TOKEN, version)) for version in versions))
    )


def write_package_files(directories: Sequence[Path]) -> list[Path]:
    variables = {"VFX_STYLIZE": get_package_root().as_posix(), "VFX_STYLIZE_PYTHON": Path(sys.executable).as_posix()}
    for path in variables.values():
        if special := re.search(r"[$`\";]|(?<!^[A-Za-z]):", path):
            cause = f"Houdini interprets the character {special[0]} in this path"
            raise OutputError(path, cause, "Install in a path without that character")
    _check_python()
    package = {
        "load_package_once": True,
        "enable": f"houdini_version >= '{_MIN_VERSION[0]}.{_MIN_VERSION[1]}'",
        "env": [{name: path} for name, path in variables.items()],
        "hpath": "$VFX_STYLIZE",
    }
    files = [_check_package_file(directory / _PACKAGE_NAME) for directory in directories]
    for file in files:
        with atomic_path(file) as partial:
            partial.write_text(json.dumps(package, indent=4, ensure_ascii=False) + "\n", "utf-8")
    return files


def delete_package_files(directories: Sequence[Path]) -> list[Path]:
    paths = (directory / _PACKAGE_NAME for directory in directories)
    files = [_check_package_file(path) for path in paths if path.exists()]
    for file in files:
        try:
            file.unlink()
        except OSError as error:
            raise OutputError(file, f"cannot be deleted ({error.strerror})", "Check its permissions") from error
    return files


def _check_package_file(file: Path) -> Path:
    if file.exists() and not (file.is_file() and b'"VFX_STYLIZE_PYTHON"' in file.read_bytes()):
        raise OutputError(file, "it is not a package file of vfx-stylize", "Move it away first")
    return file


def _check_python() -> None:
    """Check that the worker can be imported with the flags and environment that the bridge uses."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    command = [sys.executable, "-E", "-P", "-c", "import vfx_stylize_cli.houdini_worker"]
    if subprocess.run(command, env=environment, capture_output=True).returncode:
        cause = "it finds vfx-stylize only through PYTHONPATH, which Houdini's worker is not given"
        raise OutputError(sys.executable, cause, "Install vfx-stylize into a virtual environment")
