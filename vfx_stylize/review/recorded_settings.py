"""Recovers the settings that a stylized shot was made with.

A frame's provenance holds file names without directories. The absolute paths are only in the run notes.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vfx_stylize.errors import StylizeError
from vfx_stylize.pipeline.run_notes import RunNotes
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.settings import Settings, list_input_paths, map_paths
from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES
from vfx_stylize.sources.model_file import ModelFile
from vfx_stylize.sources.shot_files import PathLike


def recover_settings(
    stylized: PathLike,
    provenance: Mapping[str, Any] | None,
    names: Collection[str],
    overrides: Mapping[str, Any],
    reporter: ProgressReporter,
) -> Settings:
    """Return the settings in `names` that `stylized` was made with, updated with `overrides`.

    `provenance` is that of one of its frames. A style or camera file that is not found is dropped, with a notice.
    """
    recorded, requested = provenance["settings"] if provenance else {}, dict[str, Any]()
    with suppress(StylizeError):
        requested = RunNotes(stylized).read_request()[1]
    values = {name: value for name, value in recorded.items() if name in names and name not in overrides}
    for name in ("style", "camera", "scene"):
        if name in values and _list_files(name, values[name]):
            file_name = values.pop(name)
            if _is_path_of(name, requested.get(name), file_name):
                values[name] = requested[name]
            else:
                cause = f"The {name} was {file_name}, which was not found through the run notes"
                reporter.notify(f"{cause} and is ignored. Give --{name} that file")
    if "velocity" in values and _list_files("velocity", values["velocity"]):
        values["velocity"] = requested.get("velocity", "estimate")
    if "style" in names and "style" not in recorded:
        values |= _read_model_style((requested or recorded).get("model"))
    if "weights" in names and isinstance(weights := requested.get("weights"), str) and Path(weights).is_dir():
        values["weights"] = weights
    # The extinction was measured for the recorded renderer.
    if overrides.get("renderer", recorded.get("renderer")) != recorded.get("renderer", "unlit"):
        values.pop("extinction", None)
    return Settings.from_mapping({**values, **overrides})


def _list_files(name: str, value: object) -> list[Path]:
    return list_input_paths(Settings.from_mapping({name: value}))


def _is_path_of(name: str, value: object, file_name: str) -> bool:
    """Return whether `value`, of the setting `name`, is the path of an existing file recorded as `file_name`."""
    if not isinstance(value, str) or map_paths({name: value}, lambda path: Path(path).name)[name] != file_name:
        return False
    return all(path.is_file() for path in _list_files(name, value))


def _read_model_style(model: object) -> dict[str, str]:
    """Return the style that `model` was trained on, if it is built in. Of any other, a model has only a thumbnail."""
    with suppress(StylizeError):
        if isinstance(model, str) and (style := ModelFile.from_path_or_name(model).settings.style) in BUILTIN_STYLES:
            return {"style": str(style)}
    return {}
