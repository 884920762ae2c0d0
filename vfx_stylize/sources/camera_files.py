"""Reading camera files. The JSON format has Houdini's conventions, and docs/cameras.md describes it."""

import json
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from vfx_stylize.errors import SettingsError
from vfx_stylize.notation import CAMERA_FILE_PATTERN
from vfx_stylize.sources.camera_track import (
    MAX_MAGNITUDE,
    CameraPose,
    CameraTrack,
    build_orthonormal_axes,
    compute_window_bounds,
    find_closest_name,
    select_camera_names,
)

if TYPE_CHECKING:
    from vfx_stylize.sources.usd_scene import Scene

FORMAT_VERSION = 1
MAX_JSON_BYTES = 32 << 20

_COMPONENT_COUNTS = {
    **dict.fromkeys(["focal", "aperture", "pixel_aspect", "ortho_width"], 1),
    **dict.fromkeys(["resolution", "window_offset", "window_size"], 2),
    **dict.fromkeys(["translate", "rotate", "position", "look_at", "up"], 3),
    "transform": 16,
}
"""The numeric parameters of a camera or a keyframe, with their component counts."""
_POSITIVE_PARAMETERS = {"focal", "aperture", "pixel_aspect", "ortho_width", "resolution", "window_size"}
_DEFAULTS = {
    "focal": 50,
    "aperture": 41.4214,
    "resolution": (1920, 1080),
    "pixel_aspect": 1,
    "window_offset": (0, 0),
    "window_size": (1, 1),
    "translate": (0, 0, 0),
    "rotate": (0, 0, 0),
    "up": (0, 1, 0),
}
_CHOICES = {
    "projection": ("perspective", "ortho", "orthographic"),
    "rotate_order": ("xyz", "xzy", "yxz", "yzx", "zxy", "zyx"),
}
"""The first of each is the default."""
_CAMERA_KEYS = ("name", "keys", *_CHOICES, *_COMPONENT_COUNTS)
_TRANSFORM_KEY_GROUPS = (("transform",), ("translate", "rotate"), ("position", "look_at", "up"))
_HOUDINI_NAMES = {
    "res": "resolution",
    "aspect": "pixel_aspect",
    "win": "window_offset",
    "t": "translate",
    "r": "rotate",
}

type JsonObject = dict[str, Any]
type CameraParameters = dict[str, NDArray[np.float64]]


class _CameraFileError(Exception):
    """A cause and a remedy, raised where the file's path is not known."""


def read_json_cameras(path: Path, camera_name: str | None) -> list[CameraTrack]:
    try:
        tracks = [
            _parse_track(camera, number) for number, camera in enumerate(_get_camera_objects(_load_json(path)), 1)
        ]
        if duplicates := _find_duplicates([track.name for track in tracks]):
            raise _CameraFileError(f'two cameras are named "{duplicates[0]}"', "Give each a unique name")
    except _CameraFileError as error:
        raise SettingsError(path, *error.args) from None
    names = set(select_camera_names(path, [track.name for track in tracks], camera_name))
    return [track for track in tracks if track.name in names]


def _load_json(path: Path) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
        if duplicates := _find_duplicates([key for key, _ in pairs]):
            raise _CameraFileError(f"it has the key {_format_value(duplicates[0])} twice in one object", "Delete one")
        return dict(pairs)

    if path.stat().st_size > MAX_JSON_BYTES:
        raise _CameraFileError(f"it is over {MAX_JSON_BYTES >> 20} MiB, too large for a camera file", "Check the path")
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except UnicodeDecodeError:
        raise _CameraFileError("it is not UTF-8 or UTF-16 text", "Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        remedy = "Use straight double quotes, and no comments or commas before a closing bracket"
        raise _CameraFileError(f"it is not valid JSON ({error})", remedy) from None


def _get_camera_objects(document: Any) -> list[Any]:
    if not isinstance(document, dict) or "version" not in document:
        raise _CameraFileError(
            "it has no version", f'Start it with {{"version": {FORMAT_VERSION}, and give the camera there'
        )
    if (version := document.pop("version")) != FORMAT_VERSION or version is True:
        remedy = f'Write "version": {FORMAT_VERSION}, or upgrade vfx-stylize'
        raise _CameraFileError(f"it has version {_format_value(version)}", remedy)
    _check_keys(document, ("cameras", *_CAMERA_KEYS), "it")
    if "cameras" not in document:
        return [document]
    if others := [key for key in document if key != "cameras"]:
        raise _CameraFileError(f'it has "{others[0]}" beside "cameras"', "Move it into each camera")
    return _require_nonempty_list(document["cameras"], '"cameras"')


def _parse_track(camera: Any, number: int) -> CameraTrack:
    _check_keys(camera, _CAMERA_KEYS, f"camera {number}")
    name = camera.get("name", f"camera{number}")
    if not isinstance(name, str) or not name or not name.isprintable():
        raise _CameraFileError(
            f"camera {number} has the name {_format_value(name)}", "Give a name of printable characters, in quotes"
        )
    context = f'camera "{name}"'
    choices = {key: camera.get(key, allowed[0]) for key, allowed in _CHOICES.items()}
    for key, choice in choices.items():
        if choice not in _CHOICES[key]:
            raise _CameraFileError(
                f"{context} has the {key} {_format_value(choice)}", f"Use one of {', '.join(_CHOICES[key])}"
            )
    shared = _parse_parameters(camera, context)
    if "keys" not in camera:
        return CameraTrack(name, {0.0: _build_pose(shared, context, **choices)})
    keys = _parse_keyframes(camera["keys"], shared, context)
    poses = {frame: _build_pose(values, f"{context} at frame {frame:g}", **choices) for frame, values in keys.items()}
    return CameraTrack(name, poses)


def _parse_keyframes(key_objects: Any, shared: CameraParameters, context: str) -> dict[float, CameraParameters]:
    keys: dict[float, CameraParameters] = {}
    for number, key in enumerate(_require_nonempty_list(key_objects, f'"keys" of {context}'), 1):
        key_context = f"key {number} of {context}"
        _check_keys(key, ("frame", *_COMPONENT_COUNTS), key_context)
        if "frame" not in key:
            raise _CameraFileError(f"{key_context} has no frame", 'Add "frame"')
        frame = float(_parse_numbers(key["frame"], "frame", 1, key_context))
        if frame in keys:
            raise _CameraFileError(f"{context} has two keys at frame {frame:g}", "Delete one")
        keys[frame] = shared | _parse_parameters(key, key_context)
    specified = {name for values in keys.values() for name in values}
    for frame, values in keys.items():
        # A default would make the camera jump, and holding the previous value may not be what was intended.
        if missing := sorted(specified - set(values)):
            cause = f'{context} has "{missing[0]}" in some keys but not at frame {frame:g}'
            raise _CameraFileError(cause, "Give it in every key, or once on the camera")
    return keys


def _build_pose(specified: CameraParameters, context: str, projection: str, rotate_order: str) -> CameraPose:
    values = {name: np.array(value, np.float64) for name, value in _DEFAULTS.items()} | specified
    orthographic = projection != "perspective"
    if orthographic and "ortho_width" not in specified:
        raise _CameraFileError(f"{context} is orthographic and has no width", 'Add "ortho_width"')
    width = values["ortho_width"] if orthographic else values["aperture"] / values["focal"]
    column_count, row_count = values["resolution"]
    size = width * np.array([1, row_count / (column_count * values["pixel_aspect"])])
    window = compute_window_bounds(size * values["window_offset"], size * values["window_size"])
    key_groups = [key_group for key_group in _TRANSFORM_KEY_GROUPS if any(name in specified for name in key_group)]
    if len(key_groups) != 1 or ("look_at" in key_groups[0] and not {"position", "look_at"} <= set(specified)):
        cause = f"{context} has {'more than one' if len(key_groups) > 1 else 'no complete'} transform"
        raise _CameraFileError(cause, 'Give "transform", or "translate" and "rotate", or "position" and "look_at"')
    if "transform" in specified:
        return CameraPose(*_decompose_transform(values["transform"].reshape(4, 4), context), window, orthographic)
    if "look_at" in specified:
        axes = build_orthonormal_axes(values["position"] - values["look_at"], values["up"])
        if axes is None:
            cause = f"{context} looks at its own position, or straight along its up direction"
            raise _CameraFileError(cause, 'Move "look_at", or give another "up"')
        return CameraPose(axes, values["position"], window, orthographic)
    angles = [values["rotate"]["xyz".index(axis)] for axis in rotate_order]
    axes = Rotation.from_euler(rotate_order, angles, degrees=True).as_matrix().T
    return CameraPose(axes, values["translate"], window, orthographic)


def _decompose_transform(rows: NDArray[np.float64], context: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    if not np.allclose(rows[:, 3], (0, 0, 0, 1), atol=1e-5):
        cause = f"the transform of {context} does not end its rows with 0, 0, 0 and 1"
        raise _CameraFileError(cause, "Transpose it, so that the translation is in the last row")
    axes = build_orthonormal_axes(rows[2, :3], rows[1, :3])
    if axes is None:
        raise _CameraFileError(f"the transform of {context} is singular", "Remove the scale of 0")
    return axes, rows[3, :3]


def _parse_parameters(json_object: JsonObject, context: str) -> CameraParameters:
    return {
        name: _parse_numbers(json_object[name], name, count, context)
        for name, count in _COMPONENT_COUNTS.items()
        if name in json_object
    }


def _parse_numbers(value: Any, name: str, count: int, context: str) -> NDArray[np.float64]:
    items = value if count > 1 and isinstance(value, list) else [value]
    if count == 16 and all(isinstance(row, list) and len(row) == 4 for row in items):
        items = [item for row in items for item in row]
    minimum = 1 / MAX_MAGNITUDE if name in _POSITIVE_PARAMETERS else -MAX_MAGNITUDE
    is_valid = all(type(item) in (int, float) and minimum <= item <= MAX_MAGNITUDE for item in items)
    if len(items) != count or not is_valid:
        kind = "positive number" if name in _POSITIVE_PARAMETERS else "number"
        expected = f"a {kind}" if count == 1 else f"a list of {count} {kind}s"
        remedy = f"Give {expected}, without quotes and at most {MAX_MAGNITUDE:g}"
        raise _CameraFileError(f"{context} has the {name} {_format_value(value)}", remedy)
    return np.array(items if count > 1 else items[0], np.float64)


def _check_keys(json_object: Any, allowed_keys: Collection[str], context: str) -> None:
    if not isinstance(json_object, dict):
        raise _CameraFileError(f"{context} is {_format_value(json_object)}", 'Write it as {"name": value, ...}')
    for key in json_object:
        if key not in allowed_keys:
            suggestion = _HOUDINI_NAMES.get(key) or find_closest_name(key.lower(), {*allowed_keys, *_CAMERA_KEYS})
            remedy = f'Try "{suggestion}"' if suggestion in allowed_keys else f'Give "{suggestion}" once, on the camera'
            if key not in _HOUDINI_NAMES and not get_close_matches(key.lower()[:200], [suggestion], cutoff=0.55):
                remedy = f"Delete it, or use one of {', '.join(allowed_keys)}"
            raise _CameraFileError(f"{context} has the unknown entry {_format_value(key)}", remedy)


def _require_nonempty_list(value: Any, context: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise _CameraFileError(f"{context} is {_format_value(value)}", "Give a list of at least one, as [{...}, {...}]")
    return value


def _find_duplicates(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _format_value(value: Any) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, list | dict) for item in value)):
        return "{...}" if isinstance(value, dict) else "[...]"
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def split_camera_spec(spec: str) -> tuple[str, str | None]:
    """Return the path and the optional camera name. Only a colon after the extension separates them."""
    if not (match := CAMERA_FILE_PATTERN.fullmatch(spec)):
        remedy = "Give FILE.json, FILE.json:NAME, FILE.usd, FILE.abc, or either of those with :/path/to/camera"
        raise SettingsError(spec, "it does not name a JSON, USD or Alembic camera file", remedy)
    return match[1], match[2] and match[2][1:]


def read_cameras(spec: str) -> list[CameraTrack]:
    """Return all cameras of a JSON, USD or Alembic `FILE` in order, or that of `FILE.json:NAME` or `FILE:/path`."""
    file, name = split_camera_spec(spec)
    path = Path(file)
    _check_readable(path)
    if file.lower().endswith(".json"):
        return read_json_cameras(path, name)
    if file.lower().endswith(".abc"):
        _check_support(path, "Alembic", "alembic3d", "Run pip install alembic3d, or export the camera as JSON")
        from vfx_stylize.sources.alembic_camera import read_alembic_cameras

        return read_alembic_cameras(path, name)
    _check_support(path, "USD", "pxr", "Run pip install usd-core, or export the camera as JSON")
    from vfx_stylize.sources.usd_camera import read_usd_cameras

    return read_usd_cameras(path, name)


def read_scene(spec: str, cache_paths: Collection[Path] = ()) -> Scene:
    """Read `FILE.usd[:/camera/prim][:/volume/prim]`. `cache_paths`, the shot's files, select among several volumes."""
    match = CAMERA_FILE_PATTERN.fullmatch(spec)
    if not match or match[1].lower().endswith((".json", ".abc")):
        remedy = "Export the scene as .usd, .usda or .usdc; a JSON or Alembic camera goes to --camera"
        raise SettingsError(spec, "it does not name a USD stage", remedy)
    path = Path(match[1])
    _check_readable(path)
    _check_support(path, "USD", "pxr", "Run pip install usd-core")
    from vfx_stylize.sources.usd_scene import read_usd_scene

    return read_usd_scene(path, (match[2] or "").split(":")[1:], cache_paths)


def _check_readable(path: Path) -> None:
    try:
        if not path.is_file():
            cause = "it is a directory" if path.is_dir() else "there is no such file"
            raise SettingsError(path, cause, "Check the path")
        path.open("rb").close()
    except OSError as error:
        raise SettingsError(path, f"it cannot be read ({error.strerror})", "Check the path") from error


def _check_support(path: Path, format_name: str, module: str, remedy: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        raise SettingsError(path, f"{format_name} support is not installed", remedy) from error
