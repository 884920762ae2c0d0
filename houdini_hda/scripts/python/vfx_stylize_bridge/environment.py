"""The environment of the processes that Houdini starts for us.

TOP tasks run this file as a script, which runs vfx-stylize with its arguments. So it imports only the standard library.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from types import ModuleType

PYTHON_FLAGS = ("-E", "-P")
"""Ignore PYTHON* variables, and do not import from the working directory."""
_SEARCH_PATH_SUFFIXES = ("PATH", "LD_PRELOAD", "DYLD_INSERT_LIBRARIES", "OCIO")
"""The name suffixes of environment variables that list paths to load from."""


def strip_houdini_environment(environment: Mapping[str, str], path_module: ModuleType = os.path) -> dict[str, str]:
    """Remove Houdini's Python, libraries and USD plug-ins. `path_module` is posixpath or ntpath."""

    def normalize_path(path: str) -> str:
        # On Windows this also expands the 8.3 names, such as PROGRA~1, that Houdini uses in $HFS.
        return str(path_module.normcase(path_module.realpath(path)).rstrip(path_module.sep) + path_module.sep)

    # On macOS $HFS is inside a framework, and the libraries are in a sibling directory.
    hfs = environment.get("HFS")
    houdini_root = normalize_path(hfs.partition("/Frameworks/Houdini.framework")[0]) if hfs else ""
    stripped = {}
    for name, value in environment.items():
        if name.upper().startswith(("PYTHON", "PXR_")):
            continue
        if houdini_root and name.upper().endswith(_SEARCH_PATH_SUFFIXES):
            entries = value.split(path_module.pathsep)
            entries = [entry for entry in entries if entry and not normalize_path(entry).startswith(houdini_root)]
            if not entries:
                continue
            value = path_module.pathsep.join(entries)
        stripped[name] = value
    return stripped


def main() -> None:
    command = [sys.executable, *PYTHON_FLAGS, "-m", "vfx_stylize_cli", *sys.argv[1:]]
    environment = strip_houdini_environment(os.environ)
    if sys.platform == "win32":  # There, exec starts a new process, and the scheduler sees this one exit.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


if __name__ == "__main__":
    main()
