"""What all schedulers share: submit options, labels, and running a scheduler's client."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path, PureWindowsPath

from vfx_stylize.errors import OutputError, SettingsError
from vfx_stylize.jobs.job import Stage
from vfx_stylize.setting_spec import Spec
from vfx_stylize.settings import get_absolute_path

EXECUTABLE_NAME = "vfx-stylize"
MAX_LABEL_LENGTH = 100
_NAME_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_STRING_SPEC = Spec(str, "", "")

type NoticeCallback = Callable[[str], None]


def resolve_executable(executable: str | os.PathLike[str] | None) -> str:
    """Return the command for workers, by default this installation's. A bare name is left to their PATH."""
    if executable is None:
        names = EXECUTABLE_NAME, f"{EXECUTABLE_NAME}.exe"
        scripts = (file.locate() for file in files(EXECUTABLE_NAME) or () if file.name in names)
        return next((Path(script).resolve().as_posix() for script in scripts), EXECUTABLE_NAME)
    text = _STRING_SPEC.validate_value("executable", executable)
    is_relative = "/" in text and not PureWindowsPath(text).anchor
    return Path(get_absolute_path(text)).as_posix() if is_relative else str(text)


@dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    """Validated on construction. None selects the farm's default."""

    priority: int | None = None
    pool: str | None = None
    tags: tuple[str, ...] = ()
    gpu_group: str = "gpu"
    """The group of GPU machines, for schedulers that have no GPU resource."""
    dirmaps: tuple[tuple[str, ...], ...] = ()
    """Tractor's path mapping rules, each a source prefix, a destination prefix and a zone."""
    executable: str
    """Its path or name on the workers."""

    def __post_init__(self) -> None:
        if self.priority is not None:
            Spec(int, "", "", low=0, high=1_000_000).validate_value("priority", self.priority)
        names = [("pool", self.pool), ("gpu_group", self.gpu_group), *(("tags", tag) for tag in self.tags)]
        for setting, name in names:
            if name is not None and not _NAME_PATTERN.fullmatch(_STRING_SPEC.validate_value(setting, name)):
                raise SettingsError(setting, f"{name!r} is not a name", "Use letters, digits, _, . and -")


def sanitise_label(text: str) -> str:
    """Return `text` as a display name that is safe in every scheduler's format."""
    return " ".join(re.sub(r"[^\w .,:=+-]+", "_", text)[:MAX_LABEL_LENGTH].split()) or "_"


def get_stage_thread_count(stage: Stage) -> int | None:
    """Return the value of --threads in the stage's arguments, if any."""
    matches = (re.fullmatch(r"--threads=([0-9]+)", argument) for argument in stage.arguments)
    return next((int(match[1]) for match in matches if match), None)


def run_client(
    name: str,
    arguments: list[str],
    file: Path,
    notify: NoticeCallback,
    directory: str | None = None,
    install_remedy: str = "Add its directory to the PATH",
) -> list[str]:
    """Run `name`, from `directory` or else the PATH. Pass each output line to `notify`, and return them all."""
    client = (directory and shutil.which(name, path=directory)) or shutil.which(name)
    if not client:
        raise create_submission_error(file, f"there is no {name} on the PATH", install_remedy)
    lines = []
    try:
        with subprocess.Popen(
            [client, *arguments, str(file)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in filter(None, map(str.rstrip, process.stdout or ())):
                    lines.append(line)
                    notify(line)
            except BaseException:
                process.terminate()
                process.communicate()
                raise
    except OSError as error:
        cause = f"{client} could not be run ({error.strerror})"
        raise create_submission_error(file, cause, "Check its installation") from error
    if process.returncode:
        last_line = f": {lines[-1].strip().rstrip('.')}" if lines else ""
        cause = f"{name} ended with code {process.returncode}{last_line}"
        raise OutputError(file, cause, "Fix that error, and try again")
    return lines


def create_submission_error(file: Path, cause: str, remedy: str) -> OutputError:
    return OutputError(file, f"it is written but not submitted, as {cause}", remedy)
